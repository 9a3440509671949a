"""Resampling images: the one heavy operation behind cropping, flipping, resizing and warping."""

from dataclasses import dataclass
from typing import Any

from dlcore.core.errors import InputError
from dlcore.core.op import Op
from dlcore.core.spec import FLOAT32, INT32, UINT8, Array, Spec


@dataclass(frozen=True)
class Sample(Op):
    """(images, rows, maps[, shifts]) -> float32 (batch, height, width, channels), bilinearly.

    images: uint8 or float32 (count, any height, any width, channels)
    rows: int32 (batch,), which image each result reads; out of range, the nearest one
    maps: float32 (batch, 2, 3); result pixel (i, j) reads the point (y, x) = map @ (i, j, 1),
        where whole numbers are the centres of pixels
    shifts: float32 (batch, height, width, 2), added to (y, x)

    Outside the image is zero, or with `clamp` the nearest edge. A NaN point is outside, top left.
    """

    height: int
    width: int
    clamp: bool = False

    def infer(self, *inputs: Spec) -> Spec:
        images, rows, *points = inputs
        batch = rows.size
        wanted = [(batch, 2, 3), (batch, self.height, self.width, 2)][: len(points)]
        if (
            len(images.shape) != 4
            or images.dtype not in (UINT8, FLOAT32)
            or rows != Spec((batch,), INT32)
            or points != [Spec(shape, FLOAT32) for shape in wanted]
        ):
            raise InputError(f"cannot sample images from {', '.join(map(str, inputs))}")
        return Spec((batch, self.height, self.width, images.shape[3]), FLOAT32)

    def reference(self, xp: Any, *inputs: Array) -> Array:
        images, rows, maps, *shifts = inputs
        i = xp.arange(self.height, dtype=FLOAT32)[:, None, None]
        j = xp.arange(self.width, dtype=FLOAT32)[:, None]
        maps = maps[:, None, None]
        points = maps[..., 0] * i + maps[..., 1] * j + maps[..., 2] + sum(shifts)
        rows = xp.clip(rows, 0, len(images) - 1)[:, None, None]
        down = self._neighbours(xp, points[..., 0], images.shape[1])
        across = self._neighbours(xp, points[..., 1], images.shape[2])
        return sum(images[rows, y, x] * (a * b)[..., None] for y, a in down for x, b in across)

    def _neighbours(self, xp: Any, points: Array, length: int) -> list[tuple[Array, Array]]:
        """The two pixels around each point along one axis, each with its weight."""
        points = xp.fmin(xp.fmax(points, -1), length)
        low = xp.floor(points)
        found = []
        for pixel, weight in ((low, 1 - (points - low)), (low + 1, points - low)):
            nearest = xp.clip(pixel, 0, length - 1)
            found.append((nearest.astype(INT32), weight * (self.clamp | (nearest == pixel))))
        return found
