"""From stored pixels to a model's input, as tensor operations that join the compiled step.

Crop, resize, flip and affine distortion are one map for each image, so its pixels are resampled
once. Every random number is a function of the image's own key, not of its place in a batch.
"""

import math
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from dlcore.core.errors import InputError
from dlcore.core.spec import FLOAT32, UINT8
from dlcore.core.tensor import Tensor, apply, stored
from dlcore.data.dataset import Pixels
from dlcore.ops.image import Sample
from dlcore.ops.pointwise import Iota, broadcast_to, cos, exp, minimum, sin, sqrt, where
from dlcore.ops.pool import avg_pool2d
from dlcore.ops.random import fold, rand, randn
from dlcore.ops.shape import Take

LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)  # ITU-R 601, as Pillow makes grey
CENTRE = 0.875  # 224 of 256 pixels
MAX_STRETCH = 4 / 3  # of a random crop's aspect
SAMPLED_PIXELS = 1 << 19
# (down, across, mirror): the centre and the corners, and their mirror images.
TEN_VIEWS = [
    (down, across, mirror)
    for mirror in (1, -1)
    for down, across in ((0, 0), (-1, -1), (-1, 1), (1, -1), (1, 1))
]

Value = Any  # a number, or a Tensor with one for each image
View = tuple[Value, Value, Value]


@dataclass(frozen=True)
class Preprocessing:
    """What a model expects. Images are scaled to cover `size`, and cropped about the centre."""

    size: tuple[int, int]
    channels: int
    centre: float = 1.0  # the share of each side that is kept
    mean: tuple[float, ...] = (0.0,)  # of each channel, after 8-bit pixels are divided by 255
    std: tuple[float, ...] = (1.0,)
    float_range: tuple[float, float] | None = None  # of the training images, if they were floats
    brightness: float | None = None  # their mean, if they were grey

    @property
    def decoded_size(self) -> tuple[int, int]:
        """The size at which to decode image files."""
        return round(self.size[0] / self.centre), round(self.size[1] / self.centre)


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """Random changes to each training image, drawn afresh in every epoch."""

    crop: float = 1.0
    """Crop at random to at least this share of the area, and resize. 1 is off."""
    flip: bool = False
    """Mirror half of the images, left to right."""
    shift: float = 0.0
    """Move by up to this share of each side."""
    rotate: float = 0.0
    """Turn by up to this many degrees."""
    zoom: float = 0.0
    """Stretch or shrink each axis by up to this share."""
    shear: float = 0.0
    """Slant by up to this many degrees."""
    elastic: float = 0.0
    """The scale of elastic distortion (Simard et al., 2003), such as 36."""
    elastic_blur: float = 6.0
    """The sigma, in pixels, of the blur that smooths elastic distortion."""
    color_noise: float = 0.0
    """The deviation of AlexNet's noise along the colours' principal axes, such as 0.1."""

    def in_use(self) -> dict[str, Any]:
        """The changes that are switched on."""
        changes = [field for field in fields(Augmentation) if field.name != "elastic_blur"]
        return {
            f.name: getattr(self, f.name) for f in changes if getattr(self, f.name) != f.default
        }


def sample_colors(pixels: Pixels, channels: int) -> np.ndarray:
    """(count, channels): enough pixels, from images all through the set, for its statistics."""
    count = len(pixels)
    images = pixels[np.linspace(0, count - 1, min(count, 512)).astype(int)]
    colors = images.reshape(-1, images.shape[-1])
    # An odd stride, so that it does not keep to the same columns.
    colors = colors[:: len(colors) // SAMPLED_PIXELS | 1].astype(np.float64)
    colors /= 255 if pixels.dtype == UINT8 else 1
    return colors @ LUMA if (colors.shape[1], channels) == (3, 1) else colors


def _color_axes(colors: np.ndarray) -> np.ndarray:
    """The principal axes as rows, each as long as its variance (Krizhevsky et al., 2012)."""
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(colors, rowvar=False, bias=True)))
    return (axes * variances).T


def _blur_matrix(length: int, sigma: float) -> np.ndarray:
    """A Gaussian blur along one axis, as a matrix to multiply by."""
    distances = np.arange(length)[:, None] - np.arange(length)
    weights = np.exp(-0.5 * (distances / sigma) ** 2)
    return weights / weights.sum(axis=0)


class Pipeline:
    """Makes batches from a table of images that have the shape and dtype of `pixels`."""

    def __init__(
        self, pixels: Pixels, wanted: Preprocessing, changes: Augmentation | None = None
    ) -> None:
        self.wanted, self.changes = wanted, changes or Augmentation()
        *self.source, channels = pixels.shape[1:]
        if channels != wanted.channels and {channels, wanted.channels} != {1, 3}:
            raise InputError(
                f"the model takes {wanted.channels} channels, but the images have {channels}: "
                "convert the images, or build the model for them"
            )
        # Stored pixels for each of the model's, when the whole image is shown.
        self.scale = min(have / want for have, want in zip(self.source, wanted.size))
        # Bilinear sampling skips pixels when it shrinks by 2 or more: sample finer, and average.
        self.fineness = max(1, int(self.scale * wanted.centre))
        self.grid = [length * self.fineness for length in wanted.size]
        self.unit = 1 / 255 if pixels.dtype == UINT8 else 1.0
        self.luma = stored(LUMA[:, 0], FLOAT32)
        # Repeated along a row, so that kernels take whole vectors and not three values at a time.
        row = (wanted.size[1], wanted.channels)
        self.mean = stored(np.broadcast_to(wanted.mean, row), FLOAT32)
        self.gain = stored(1 / np.broadcast_to(wanted.std, row), FLOAT32)
        if self.changes.color_noise:
            self.color_axes = stored(_color_axes(sample_colors(pixels, wanted.channels)), FLOAT32)
        if self.changes.elastic:
            sigma = self.changes.elastic_blur * self.fineness
            self.blurs = [stored(_blur_matrix(length, sigma), FLOAT32) for length in self.grid]

    def plain(self, table: Tensor, rows: Tensor, view: View | None = None) -> Tensor:
        """The centre of each image, or one of TEN_VIEWS."""
        share = self.wanted.centre if view is None else min(self.wanted.centre, CENTRE)
        if share == 1 and tuple(self.source) == self.wanted.size:
            return self._normalized(self._converted(apply(Take(), table, rows)))
        down, across, mirror = view or (0, 0, 1)
        height, width = (self.scale * share * length for length in self.wanted.size)
        centre = self._place(0, height, down), self._place(1, width, across)
        maps = self._maps(len(rows), [[height, 0], [0, width * mirror]], centre)
        return self._normalized(self._converted(self._sample(table, rows, maps)))

    def augmented(self, table: Tensor, rows: Tensor, keys: Tensor) -> Tensor:
        """Each image, changed as its uint32 key decides."""
        if not self.changes.in_use():
            return self.plain(table, rows)
        points = [self._random_maps(fold(keys, 0).reshape(-1, 1, 1))]
        if self.changes.elastic:
            points.append(self._elastic_shifts(fold(keys, 1).reshape(-1, 1, 1, 1)))
        images = self._converted(self._sample(table, rows, *points))
        if self.changes.color_noise:
            amounts = randn(len(self.color_axes), fold(keys, 2).reshape(-1, 1))
            images = images + (amounts @ self.color_axes * self.changes.color_noise)[:, None, None]
        return self._normalized(images)

    # Geometry, in stored pixels

    def _place(self, axis: int, extent: Value, position: Value) -> Value:
        """The centre of a window that touches the first edge at position -1, and the last at 1."""
        return (self.source[axis] - 1 + position * (self.source[axis] - extent)) / 2

    def _maps(self, count: int, sides: list[list[Value]], centre: tuple[Value, Value]) -> Tensor:
        """Sample's maps for a window. The columns of `sides` are its left and its top edge."""
        entries = []
        for side, middle in zip(sides, centre):
            steps = [extent / length for extent, length in zip(side, self.grid)]
            start = middle - sum(step * ((n - 1) / 2) for step, n in zip(steps, self.grid))
            entries += [*steps, start]
        # Choosing by position fuses into one kernel, as stacking would not.
        maps, positions = entries[0], apply(Iota((2, 3)))
        for position, entry in enumerate(entries[1:], 1):
            maps = where(positions == position, entry, maps)
        return broadcast_to(maps, (count, 2, 3))

    def _random_maps(self, keys: Tensor) -> Tensor:
        changes = self.changes

        def spread(number: int, limit: float = 1.0) -> Value:
            """Uniform from -limit to limit."""
            return (rand(1, fold(keys, number)) - 0.5) * (2 * limit) if limit else 0.0

        height: Value = self.scale * self.wanted.size[0]
        width: Value = self.scale * self.wanted.size[1]
        if changes.crop < 1:
            side = sqrt((1 + changes.crop) / 2 + spread(0, (1 - changes.crop) / 2))
            stretch = exp(spread(1, math.log(MAX_STRETCH) / 2))
            height = minimum(height * side / stretch, self.source[0])
            width = minimum(width * side * stretch, self.source[1])
            y, x = self._place(0, height, spread(2)), self._place(1, width, spread(3))
        else:
            height, width = height * self.wanted.centre, width * self.wanted.centre
            y, x = self._place(0, height, 0), self._place(1, width, 0)
        y, x = y + height * spread(4, changes.shift), x + width * spread(5, changes.shift)
        height, width = (
            height / (1 + spread(6, changes.zoom)),
            width / (1 + spread(7, changes.zoom)),
        )
        if changes.flip:
            width = where(spread(8) < 0, -width, width)
        sides: list[list[Value]] = [[height, 0], [0, width]]
        if changes.rotate or changes.shear:
            turn = spread(9, math.radians(changes.rotate))
            lean = turn + spread(10, math.radians(changes.shear))
            sides = [
                [height * cos(lean), -width * sin(turn)],
                [height * sin(lean), width * cos(turn)],
            ]
        return self._maps(len(keys), sides, (y, x))

    def _elastic_shifts(self, keys: Tensor) -> Tensor:
        """Uniform noise from -1 to 1, blurred along both axes and scaled."""
        height, width = self.grid
        noise = rand((2, width, height), keys) * 2 - 1
        field = (noise @ self.blurs[0]).transpose(0, 1, 3, 2) @ self.blurs[1]
        # A wider blur leaves less of the noise.
        return field.transpose(0, 2, 3, 1) * (self.changes.elastic * self.fineness * self.scale)

    def _sample(self, table: Tensor, rows: Tensor, *points: Tensor) -> Tensor:
        images = apply(Sample(self.grid[0], self.grid[1], clamp=True), table, rows, *points)
        return images if self.fineness == 1 else avg_pool2d(images, self.fineness)

    # Values

    def _converted(self, images: Tensor) -> Tensor:
        """Floats with the model's channels."""
        images = images.astype(FLOAT32) * self.unit
        if images.shape[3] > self.wanted.channels:
            return (images * self.luma).sum(3, keepdims=True)
        return broadcast_to(images, (*images.shape[:3], self.wanted.channels))

    def _normalized(self, images: Tensor) -> Tensor:
        return (images - self.mean) * self.gain
