"""The sliding window that convolution and pooling share."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlcore.core.errors import InputError
from dlcore.core.spec import Array, Shape

Pair = tuple[int, int]
Size = int | Sequence[int]  # one number for both axes, or (height, width)


def pair(name: str, value: Any, least: int = 1) -> Pair:
    both = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(both) != 2 or not all(isinstance(n, int | np.integer) and n >= least for n in both):
        raise InputError(f"{name} must be one or two integers of at least {least}, got {value!r}")
    return int(both[0]), int(both[1])


def check_images(name: str, shape: Shape, channels: int | None = None) -> None:
    if len(shape) != 4:
        raise InputError(
            f"{name} takes images as (batch, height, width, channels), but got shape {shape}: "
            "add the missing axis, as in x[..., None] for grey images or x[None] for one image"
        )
    if channels is not None and shape[3] != channels:
        fix = "give the layer as many input channels as the images have"
        if shape[1] == channels:
            fix = "this looks like NCHW, so use x.transpose(0, 2, 3, 1)"
        raise InputError(
            f"{name} takes NHWC images with {channels} channels last, but got shape {shape}: {fix}"
        )


@dataclass(frozen=True)
class Window:
    """Each field is (height, width)."""

    size: Pair
    stride: Pair = (1, 1)
    before: Pair = (0, 0)  # padding above and to the left
    after: Pair = (0, 0)
    dilation: Pair = (1, 1)

    @property
    def span(self) -> Pair:
        """The extent that one window covers."""
        height, width = ((size - 1) * step + 1 for size, step in zip(self.size, self.dilation))
        return height, width

    def padded(self, shape: Shape) -> Pair:
        height, width = map(sum, zip(shape[1:3], self.before, self.after))
        return height, width

    def output(self, shape: Shape) -> Pair:
        """How many windows fit down and across NHWC images of `shape`."""
        fits = zip(self.padded(shape), self.span, self.stride)
        height, width = ((length - span) // stride + 1 for length, span, stride in fits)
        if min(height, width) < 1:
            raise InputError(
                f"a {self.span[0]} x {self.span[1]} window does not fit in images of shape {shape} "
                "(batch, height, width, channels): use larger images or more padding, "
                "or x.transpose(0, 2, 3, 1) if they are NCHW"
            )
        return height, width

    # For references

    def pad(self, xp: Any, images: Array, value: float = 0) -> Array:
        widths = [(0, 0), *zip(self.before, self.after), (0, 0)]
        return xp.pad(images, widths, constant_values=value)

    def crop(self, padded: Array, shape: Shape) -> Array:
        top, left = self.before
        return padded[:, top : top + shape[1], left : left + shape[2]]

    def taps(self, shape: Shape) -> Iterator[tuple[Pair, tuple[slice, ...]]]:
        """Each place in the window, with the slice of the padded images that it meets."""
        counts = self.output(shape)
        for tap in itertools.product(range(self.size[0]), range(self.size[1])):
            axes = zip(tap, self.dilation, self.stride, counts)
            spans = [slice(i * d, i * d + (count - 1) * s + 1, s) for i, d, s, count in axes]
            yield tap, (slice(None), *spans)
