"""Max and average pooling of NHWC images, and their gradients."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dlcore.core import faults
from dlcore.core.errors import InputError
from dlcore.core.op import Op
from dlcore.core.spec import INT32, UINT8, UINT16, Array, Shape, Spec, ceil_div
from dlcore.core.tensor import Tensor, apply, apply_all, as_tensor
from dlcore.ops import shape as shapes
from dlcore.ops.matmul import as_floats
from dlcore.ops.pointwise import Operand, maximum, minimum, ones, where
from dlcore.ops.window import Size, Window, check_images, pair

# Along one axis, each output's (first input, one past its last, divisor).
Spans = tuple[tuple[int, int, int], ...]


@dataclass(frozen=True)
class MaxPool(Op):
    """images -> (maxima, each one's place in its window: row * window width + column).

    The first maximum wins, or the last NaN. Padding never does.
    """

    window: Window

    def infer(self, *inputs: Spec) -> list[Spec]:
        images, dtype = inputs[0]
        shape = (images[0], *self.window.output(images), images[3])
        places = math.prod(self.window.size)
        narrowest = UINT8 if places <= 2**8 else UINT16 if places <= 2**16 else INT32
        return [Spec(shape, dtype), Spec(shape, narrowest)]

    def reference(self, xp: Any, *inputs: Array) -> list[Array]:
        (images,) = inputs
        padded = self.window.pad(xp, images)
        real = self.window.pad(xp, xp.ones((1, *images.shape[1:3], 1), bool))
        best, places = xp.asarray(-np.inf, images.dtype), xp.asarray(-1)
        for place, (_, pixels) in enumerate(self.window.taps(images.shape)):
            x = padded[pixels]
            wins = real[pixels] & ((x > best) | (x != x) | (places < 0))
            best, places = xp.where(wins, x, best), xp.where(wins, place, places)
        return [best, places]

    def gradient(
        self, index: int, grad: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Tensor | None:
        return apply(Unpool(self.window, inputs[0].shape), grad, outputs[1])


@dataclass(frozen=True)
class Unpool(Op):
    """(values, places) -> images of `shape`, with each value added at its window's place."""

    window: Window
    shape: Shape

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(self.shape, inputs[0].dtype)

    def reference(self, xp: Any, *inputs: Array) -> Array:
        values, places = inputs
        padded = self.window.pad(xp, xp.zeros(self.shape, values.dtype))
        for place, (_, pixels) in enumerate(self.window.taps(self.shape)):
            padded[pixels] += xp.where(places == place, values, 0)
        return self.window.crop(padded, self.shape)

    def gradient(
        self, index: int, grad: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Tensor | None:
        window, places = self.window, inputs[1]
        if any(window.before + window.after):
            grad = shapes.pad(grad, [(0, 0), *zip(window.before, window.after), (0, 0)])
        picked: Any = 0
        for place, (_, pixels) in enumerate(window.taps(self.shape)):
            picked = where(places == place, grad[pixels], picked)
        return picked


@dataclass(frozen=True)
class AvgPool(Op):
    """Sums over boxes, each divided by its row's and its column's divisor.

    Listing the boxes covers padding, `ceil_mode` and adaptive pooling with one kernel.
    Along an axis, neither end of a span ever moves backwards.
    """

    rows: Spans
    columns: Spans

    def boxes(self) -> Iterator[tuple[Any, Any, int]]:
        """(index into the images, index into the result, divisor) of each box."""
        both = itertools.product(enumerate(self.rows), enumerate(self.columns))
        for (i, (top, bottom, down)), (j, (left, right, across)) in both:
            yield np.s_[:, top:bottom, left:right], np.s_[:, i : i + 1, j : j + 1], down * across

    def infer(self, *inputs: Spec) -> Spec:
        shape, dtype = inputs[0]
        return Spec((shape[0], len(self.rows), len(self.columns), shape[3]), dtype)

    def reference(self, xp: Any, *inputs: Array) -> Array:
        (images,) = inputs
        means = xp.empty(*self.infer(Spec(images.shape, images.dtype)))
        for box, cell, divisor in self.boxes():
            means[cell] = images[box].sum(axis=(1, 2), keepdims=True) / divisor
        return means

    def gradient(
        self, index: int, grad: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Tensor | None:
        return apply(AvgPoolGrad(self, inputs[0].shape), grad)


@dataclass(frozen=True)
class AvgPoolGrad(Op):
    pool: AvgPool
    shape: Shape

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(self.shape, inputs[0].dtype)

    def reference(self, xp: Any, *inputs: Array) -> Array:
        (grad,) = inputs
        images = xp.zeros(self.shape, grad.dtype)
        for box, cell, divisor in self.pool.boxes():
            images[box] += grad[cell] / divisor
        return images


def pool_window(size: Size, stride: Size | None, padding: Size, dilation: Size = 1) -> Window:
    sizes, pads = pair("kernel_size", size), pair("padding", padding, least=0)
    if any(2 * pad > length for pad, length in zip(pads, sizes)):
        raise InputError(f"pooling's padding {padding} must be at most half of the kernel {size}")
    strides = sizes if stride is None else pair("stride", stride)
    return Window(sizes, strides, pads, pads, pair("dilation", dilation))


def _rounded_up(window: Window, shape: Shape) -> Window:
    """`ceil_mode` as more padding after the images. No window may start in that padding."""
    after = []
    for length, pad, span, stride in zip(shape[1:3], window.before, window.span, window.stride):
        last = min(ceil_div(length + 2 * pad - span, stride), (length + pad - 1) // stride)
        after.append(max(pad, last * stride + span - length - pad))
    return replace(window, after=(after[0], after[1]))


def _images(name: str, images: Operand) -> Tensor:
    (images,) = as_floats(name, images)
    check_images(name, images.shape)
    return images


def max_pool2d(
    images: Operand,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
) -> Tensor:
    return max_pool2d_with_indices(images, kernel_size, stride, padding, dilation, ceil_mode)[0]


def max_pool2d_with_indices(
    images: Operand,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    """The maxima, and each one's place in its window: row * window width + column."""
    images = _images("MaxPool2d", images)
    window = pool_window(kernel_size, stride, padding, dilation)
    if any(
        step > n and pad for step, n, pad in zip(window.dilation, images.shape[1:], window.before)
    ):
        raise InputError(f"dilation {dilation} could step over images of shape {images.shape}")
    window = _rounded_up(window, images.shape) if ceil_mode else window
    maxima, places = apply_all(MaxPool(window), images)
    return maxima, places


def _unpooled_size(window: Window, reach: Shape, wanted: Sequence[int] | None) -> Shape:
    """`wanted` is (height, width), or the whole shape of the images that were pooled."""
    usual = tuple(length - 2 * cut for length, cut in zip(reach, window.before))
    if wanted is None:
        return pair("the unpooled size", usual)
    size = pair("output_size", wanted[1:3] if np.shape(wanted) == (4,) else wanted)
    if any(abs(a - b) >= stride for a, b, stride in zip(size, usual, window.stride)):
        raise InputError(f"output_size {size} must be within a stride of {usual}")
    return size


def max_unpool2d(
    values: Operand,
    indices: Operand,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Zeros, with each value back at the place in its window that `indices` gives.

    Where overlapping windows chose one pixel, it gets the mean of their values.
    """
    values, indices = _images("MaxUnpool2d", values), as_tensor(indices)
    window = pool_window(kernel_size, stride, padding)
    bare = Window(window.size, window.stride)
    reach = tuple((n - 1) * s + k for n, s, k in zip(values.shape[1:3], bare.stride, bare.size))
    shape, places = (len(values), *reach, values.shape[3]), math.prod(bare.size)
    if indices.spec != MaxPool(bare).infer(Spec(shape, values.dtype))[1]:
        raise InputError(
            "MaxUnpool2d takes the indices that MaxPool2d(return_indices=True) gave, with the "
            f"same kernel_size, but got {indices.spec} for values of shape {values.shape}"
        )
    faults.check_range(indices, 0, places, faults.BAD_INDEX)
    indices, unpool = minimum(indices, places - 1), Unpool(bare, shape)
    images = apply(unpool, values, indices)
    if any(stride < size for stride, size in zip(bare.stride, bare.size)):
        images = images / maximum(apply(unpool, ones(values.shape, values.dtype), indices), 1)
    (top, left), (height, width) = window.before, _unpooled_size(window, reach, output_size)
    images = images[:, top : top + height, left : left + width]
    missing = [(0, 0), (0, height - images.shape[1]), (0, width - images.shape[2]), (0, 0)]
    return images if images.shape[1:3] == (height, width) else shapes.pad(images, missing)


def avg_pool2d(
    images: Operand,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    images = _images("AvgPool2d", images)
    window = pool_window(kernel_size, stride, padding)
    counts = (_rounded_up(window, images.shape) if ceil_mode else window).output(images.shape)

    def spans(axis: int) -> Iterator[tuple[int, int, int]]:
        length, pad = images.shape[1 + axis], window.before[axis]
        for position in range(counts[axis]):
            start = position * window.stride[axis] - pad
            stop = min(start + window.size[axis], length + pad)
            first, last = max(start, 0), min(stop, length)
            yield first, last, stop - start if count_include_pad else last - first

    return apply(AvgPool(tuple(spans(0)), tuple(spans(1))), images)


def adaptive_avg_pool2d(images: Operand, output_size: Size) -> Tensor:
    images = _images("AdaptiveAvgPool2d", images)
    counts = pair("output_size", output_size)
    if counts == images.shape[1:3]:
        return images

    def spans(length: int, count: int) -> Spans:
        ends = [(i * length // count, ceil_div((i + 1) * length, count)) for i in range(count)]
        return tuple((start, stop, stop - start) for start, stop in ends)

    return apply(AvgPool(*map(spans, images.shape[1:3], counts)), images)
