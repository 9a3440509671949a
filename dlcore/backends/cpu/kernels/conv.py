"""Choosing a convolution's algorithm, from its shape and each one's estimated cycles."""

import math
from typing import Any

from dlcore.backends.cpu.builder import View
from dlcore.backends.cpu.kernels import batched, depthwise, direct, sparse, winograd
from dlcore.backends.cpu.kernels.layer import Layer, Maps, Stored
from dlcore.backends.cpu.kernels.matmul import Product
from dlcore.backends.cpu.kernels.output import Output
from dlcore.backends.cpu.kernels.pool import Unpooling
from dlcore.backends.cpu.plan import Plan
from dlcore.backends.cpu.rewrites import Unpooled
from dlcore.ops.conv import Conv, ConvInputGrad, ConvWeightGrad
from dlcore.ops.window import Window


def _fastest(k: Plan, layer: Layer) -> tuple[float, Any]:
    """(cycles, an object with `forward`, `input_gradient` and `weight_gradient`)"""
    if layer.ins == layer.outs == 1 and layer.groups > 1:
        return 0, depthwise
    options = [(direct.cycles(k, layer), direct), *winograd.options(k, layer)]
    return min(options, key=lambda option: option[0])


def _is_matrix_product(layer: Layer) -> bool:
    return layer.window == Window((1, 1)) and layer.groups == 1


def _as_matrix(array: View) -> View:
    return array.reshaped(math.prod(array.shape[:-1]), array.shape[-1])


def forward(k: Plan, op: Conv, out: Output) -> None:
    images, weights = out.operands
    layer = Layer.of(op, images.shape, weights.shape[3])
    cycles, algorithm = _fastest(k, layer)
    if _is_matrix_product(layer) and not out.is_pooled:
        Product(k, _as_matrix(images), _as_matrix(weights), out).emit()
    elif batched.cycles(k, layer) < cycles:
        batched.forward(k, layer, images, weights, out)
    else:
        algorithm.forward(k, layer, images, weights, out)


def _input_gradient(k: Plan, op: ConvInputGrad, maps: Maps, weights: View, out: Output) -> None:
    layer = Layer.of(op.conv, op.shape, weights.shape[3])
    if _is_matrix_product(layer) and isinstance(maps, Stored):
        Product(k, _as_matrix(maps.maps), _as_matrix(weights).transposed(1, 0), out).emit()
    else:
        _fastest(k, layer)[1].input_gradient(k, layer, maps, weights, out)


def _weight_gradient(k: Plan, op: ConvWeightGrad, images: View, maps: Maps, out: Output) -> None:
    layer = Layer.of(op.conv, images.shape, maps.shape[3])
    cycles, algorithm = _fastest(k, layer)
    if _is_matrix_product(layer) and isinstance(maps, Stored):
        Product(k, _as_matrix(images).transposed(1, 0), _as_matrix(maps.maps), out).emit()
    elif isinstance(maps, Unpooling) and sparse.cycles(k, layer, maps) < cycles:
        sparse.weight_gradient(k, layer, images, maps, out)
    else:
        algorithm.weight_gradient(k, layer, images, maps, out)


def input_gradient(k: Plan, op: ConvInputGrad, out: Output) -> None:
    maps, weights = out.operands
    _input_gradient(k, op, Stored(maps), weights, out)


def weight_gradient(k: Plan, op: ConvWeightGrad, out: Output) -> None:
    images, maps = out.operands
    _weight_gradient(k, op, images, Stored(maps), out)


def behind_pooling(k: Plan, op: Unpooled, out: Output) -> None:
    other, values, places = out.operands
    maps = Unpooling(k, op.unpool, values, places)
    if isinstance(op.then, ConvInputGrad):
        _input_gradient(k, op.then, maps, other, out)
    else:
        _weight_gradient(k, op.then, other, maps, out)
