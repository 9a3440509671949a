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
from dlcore.ops.shape import pad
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
    """(gradient of the maps, weights) -> gradient of images of `shape`: the transposed Conv."""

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

    def gradient(
        self, index: int, grad: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Tensor | None:
        maps, weights = inputs
        if index == 0:
            return apply(self.conv, grad, weights)
        return apply(ConvWeightGrad(self.conv), grad, maps)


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
    name = padding if isinstance(padding, str) else None
    if name == "same":
        if strides != (1, 1):
            raise InputError('padding="same" needs a stride of 1: give the padding as a number')
        down, across = (span - 1 for span in Window(sizes, dilation=dilations).span)
        before, after = (down // 2, across // 2), (down - down // 2, across - across // 2)
    else:
        before = after = pair("padding", 0 if name == "valid" else padding, least=0)
    return Window(sizes, strides, before, after, dilations)


def _check_weight(weight: Tensor, groups: int, third: str, last: str) -> None:
    check_counts(groups=groups)
    if weight.ndim != 4 or weight.shape[3] % groups:
        raise InputError(
            f"convolution weights are (height, width, {third} / groups, {last}), with {last} a "
            f"multiple of groups, but got shape {weight.shape} and groups={groups}"
        )


@composite
def _biased(images: Tensor, weight: Tensor, bias: Tensor, *, conv: Op) -> Tensor:
    return apply(conv, images, weight) + bias


def _convolved(conv: Op, images: Tensor, weight: Tensor, bias: Operand, maps: int) -> Tensor:
    if bias is None:
        return apply(conv, images, weight)
    if (bias := as_tensor(bias)).shape != (maps,):
        raise InputError(f"the bias needs shape {(maps,)}, but has {bias.shape}")
    return _biased(images, weight, bias, conv=conv)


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
    _check_weight(weight, groups, "in", "out")
    window = conv_window(weight.shape[:2], stride, padding, dilation)
    return _convolved(Conv(window, int(groups)), images, weight, bias, weight.shape[3])


def transposed_window(
    size: Size, stride: Size, padding: Size, output_padding: Size, dilation: Size
) -> Window:
    window = conv_window(size, stride, pair("padding", padding, least=0), dilation)
    extras = pair("output_padding", output_padding, least=0)
    if any(extra >= max(steps) for extra, *steps in zip(extras, window.stride, window.dilation)):
        raise InputError(
            f"output_padding must be below the stride or the dilation, got {output_padding}"
        )
    return window


def conv_transpose2d(
    images: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Tensor:
    """The transpose of `conv2d` with this weight, (height, width, out / groups, in)."""
    images, weight = as_floats("ConvTranspose2d", images, weight)
    _check_weight(weight, groups, "out", "in")
    check_images("ConvTranspose2d", images.shape, weight.shape[3])
    window = transposed_window(weight.shape[:2], stride, padding, output_padding, dilation)
    extras = pair("output_padding", output_padding, least=0)
    axes = zip(images.shape[1:3], window.stride, window.span, window.before, extras)
    size = [(length - 1) * step + span - 2 * cut + extra for length, step, span, cut, extra in axes]
    if min(size) < 1:
        raise InputError(f"padding {padding} leaves nothing of images of shape {images.shape}")
    # Output padding of a whole stride makes room for windows that have no input.
    unfed = [(0, extra // step) for extra, step in zip(extras, window.stride)]
    if unfed != [(0, 0), (0, 0)]:
        images = pad(images, [(0, 0), *unfed, (0, 0)])
    shape = (len(images), *size, weight.shape[2] * int(groups))
    conv = ConvInputGrad(Conv(window, int(groups)), shape)
    return _convolved(conv, images, weight, bias, shape[3])
