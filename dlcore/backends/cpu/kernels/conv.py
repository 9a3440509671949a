"""Choosing a convolution's algorithm, from its shape and each one's estimated cycles."""

from dlcore.backends.cpu.builder import View
from dlcore.backends.cpu.kernels import direct
from dlcore.backends.cpu.kernels.layer import Layer, Maps, Stored
from dlcore.backends.cpu.kernels.output import Output
from dlcore.backends.cpu.kernels.pool import Unpooling
from dlcore.backends.cpu.kernels.unpooled import Unpooled
from dlcore.backends.cpu.plan import Plan
from dlcore.ops.conv import Conv, ConvInputGrad, ConvWeightGrad


def forward(k: Plan, op: Conv, out: Output) -> None:
    images, weights = out.operands
    direct.forward(k, Layer.of(op, images.shape, weights.shape[3]), images, weights, out)


def _input_gradient(k: Plan, op: ConvInputGrad, maps: Maps, weights: View, out: Output) -> None:
    direct.input_gradient(k, Layer.of(op.conv, op.shape, weights.shape[3]), maps, weights, out)


def _weight_gradient(k: Plan, op: ConvWeightGrad, images: View, maps: Maps, out: Output) -> None:
    direct.weight_gradient(k, Layer.of(op.conv, images.shape, maps.shape[3]), images, maps, out)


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
