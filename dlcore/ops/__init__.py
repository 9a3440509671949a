"""The operations, a family to a file: each has a shape rule, a reference and a gradient rule."""

from dlcore.ops import conv, exchange, image, matmul, pointwise, pool, random, reduce, shape

__all__ = ["conv", "exchange", "image", "matmul", "pointwise", "pool", "random", "reduce", "shape"]
