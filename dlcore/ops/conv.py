"""Convolution of NHWC images with (height, width, in / groups, out) weights, and its gradients."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dlcore.core.checks import check_counts
from dlcore.core.composite import composite
from dlcore.core.errors import InputError
from dlcore.core.op import Op
from dlcore.core.spec import Array, Shape, Spec
from dlcore.core.tensor import Tensor, apply, as_tensor
from dlcore.ops.matmul import as_floats
from dlcore.ops.pointwise import Operand
from dlcore.ops.window import Size, Window, check_images, pair


@dataclass(frozen=True)
class Conv(Op):
    """(images, weights) -> maps."""

    window: Window
    groups: int = 1

    def infer(self, *inputs: Spec) -> Spec:
        images, weights = inputs
        check_images("Conv2d", images.shape, weights.shape[2] * self.groups)
        shape = (images.shape[0], *self.window.output(images.shape), weights.shape[3])
        return Spec(shape, images.dtype)

    def products(self, images: Shape, maps: int) -> Iterator[tuple[Any, Any, Any]]:
        """For each tap and group, the indices into padded images, weights and maps that meet."""
        ins, outs = images[3] // self.groups, maps // self.groups
        for tap, pixels in self.window.taps(images):
            for group in range(self.groups):
                own = slice(group * outs, (group + 1) * outs)
                channels = slice(group * ins, (group + 1) * ins)
                yield (*pixels, channels), (*tap, slice(None), own), (..., own)

    def reference(self, xp: Any, *inputs: Array) -> Array:
        images, weights = inputs
        padded = self.window.pad(xp, images)
        maps = xp.zeros(*self.infer(*(Spec(a.shape, a.dtype) for a in inputs)))
        for x, w, y in self.products(images.shape, weights.shape[3]):
            maps[y] += xp.tensordot(padded[x], weights[w], 1)
        return maps

    def gradient(
        self, index: int, grad: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Tensor | None:
        images, weights = inputs
        if index == 0:
            return apply(ConvInputGrad(self, images.shape), grad, weights)
        return apply(ConvWeightGrad(self), images, grad)


@dataclass(frozen=True)
class ConvInputGrad(Op):
    """(gradient of the maps, weights) -> gradient of images of `shape`."""

    conv: Conv
    shape: Shape

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(self.shape, inputs[0].dtype)

    def reference(self, xp: Any, *inputs: Array) -> Array:
        grad, weights = inputs
        padded = self.conv.window.pad(xp, xp.zeros(self.shape, grad.dtype))
        for x, w, y in self.conv.products(self.shape, grad.shape[3]):
            padded[x] += xp.tensordot(grad[y], weights[w].T, 1)
        return self.conv.window.crop(padded, self.shape)


@dataclass(frozen=True)
class ConvWeightGrad(Op):
    """(images, gradient of the maps) -> gradient of the weights."""

    conv: Conv

    def infer(self, *inputs: Spec) -> Spec:
        images, grad = inputs
        shape = (*self.conv.window.size, images.shape[3] // self.conv.groups, grad.shape[3])
        return Spec(shape, grad.dtype)

    def reference(self, xp: Any, *inputs: Array) -> Array:
        images, grad = inputs
        padded = self.conv.window.pad(xp, images)
        weights = xp.zeros(*self.infer(*(Spec(a.shape, a.dtype) for a in inputs)))
        for x, w, y in self.conv.products(images.shape, grad.shape[3]):
            weights[w] = xp.tensordot(padded[x], grad[y], ((0, 1, 2), (0, 1, 2)))
        return weights


def conv_window(size: Size, stride: Size, padding: Size | str, dilation: Size) -> Window:
    sizes, strides = pair("kernel_size", size), pair("stride", stride)
    dilations = pair("dilation", dilation)
    if padding == "same":
        if strides != (1, 1):
            raise InputError('padding="same" needs a stride of 1: give the padding as a number')
        down, across = (span - 1 for span in Window(sizes, dilation=dilations).span)
        before, after = (down // 2, across // 2), (down - down // 2, across - across // 2)
    else:
        before = after = pair("padding", 0 if padding == "valid" else padding, least=0)
    return Window(sizes, strides, before, after, dilations)


def conv2d(
    images: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    images, weight = as_floats("Conv2d", images, weight)
    check_counts(groups=groups)
    if weight.ndim != 4 or weight.shape[3] % groups:
        raise InputError(
            "convolution weights are (height, width, in / groups, out), with out a multiple of "
            f"groups, but got shape {weight.shape} and groups={groups}"
        )
    window = conv_window(weight.shape[:2], stride, padding, dilation)
    if bias is not None and (bias := as_tensor(bias)).shape != weight.shape[3:]:
        raise InputError(f"the bias needs shape {weight.shape[3:]}, but has {bias.shape}")
    conv = Conv(window, int(groups))
    return apply(conv, images, weight) if bias is None else _biased(images, weight, bias, conv=conv)


@composite
def _biased(images: Tensor, weight: Tensor, bias: Tensor, *, conv: Conv) -> Tensor:
    return apply(conv, images, weight) + bias
