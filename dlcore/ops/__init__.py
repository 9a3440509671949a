"""The operations, a family to a file: each has a shape rule, a reference and a gradient rule."""

from dlcore.ops import conv, image, matmul, pointwise, pool, random, reduce, shape

__all__ = ["conv", "image", "matmul", "pointwise", "pool", "random", "reduce", "shape"]
