"""Matrices that exist only as index arithmetic over an array, as kernels/layout.cuh reads them.

A row or column number is made of digits, such as (image, y, x). Each digit moves through the array
by a stride, and may move the pixel (y, x) that is checked against the image's edges.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from dlcore.core.spec import Shape, strides_of
from dlcore.ops.window import Pair


class Digit(NamedTuple):
    size: int
    stride: int
    dy: int = 0
    dx: int = 0


Axis = tuple[Digit, ...]  # the slowest digit first


def merged(digits: Iterable[Digit]) -> Axis:
    """The same axis in as few digits as possible, since each costs a division."""
    axis: list[Digit] = []
    for digit in digits:
        if axis and axis[-1][1:] == tuple(step * digit.size for step in digit[1:]):
            axis[-1] = digit._replace(size=axis[-1].size * digit.size)
        elif digit.size != 1:
            axis.append(digit)
    return tuple(axis)


def length(axis: Axis) -> int:
    return math.prod(digit.size for digit in axis)


@dataclass(frozen=True)
class View:
    """A stack of matrices. Elements whose pixel is outside `bounds` are zero; 0 is no bound."""

    rows: Axis
    columns: Axis
    groups: Axis = ()
    offset: int = 0
    corner: Pair = (0, 0)  # the pixel of the first element
    bounds: Pair = (0, 0)

    @property
    def transposed(self) -> View:
        return replace(self, rows=self.columns, columns=self.rows)

    def run(self) -> int:
        """Rows are made of aligned runs this long, each contiguous and all inside or all outside.

        It is 0 if neighbouring columns are not neighbours in memory.
        """
        if not self.columns or self.columns[-1].stride != 1:
            return 0
        *slower, last = self.columns
        strides = [digit.stride for digit in (*self.rows, *slower, *self.groups)]
        return 1 if last.dy or last.dx else math.gcd(last.size, self.offset, *strides)

    def code(self) -> str:
        axes = [
            f"Axis<{', '.join(f'Digit<{n}, {s}, {dy}, {dx}>' for n, s, dy, dx in axis)}>"
            for axis in (self.rows, self.columns, self.groups)
        ]
        return f"View<{', '.join(map(str, [*axes, self.offset, *self.corner, *self.bounds]))}>"


class Indexer:
    """Makes views of a C-ordered array in which axis `down` is y and the next is x."""

    def __init__(self, shape: Shape, down: int) -> None:
        self.shape, self.strides, self.down = shape, strides_of(shape), down

    def __call__(self, axis: int, size: int | None = None, step: int = 1) -> Digit:
        """A digit that takes `size` steps along an axis: by default, all of it."""
        size = self.shape[axis] if size is None else size
        dy, dx = step * (axis == self.down), step * (axis == self.down + 1)
        return Digit(size, step * self.strides[axis], dy, dx)

    def view(
        self, rows: list[Digit], columns: list[Digit], groups: list[Digit], corner: Pair = (0, 0)
    ) -> View:
        digits = [*rows, *columns, *groups]
        height = self._bound(corner[0], [(d.size - 1) * d.dy for d in digits], self.down)
        width = self._bound(corner[1], [(d.size - 1) * d.dx for d in digits], self.down + 1)
        axes = [
            merged(d._replace(dy=d.dy * bool(height), dx=d.dx * bool(width)) for d in axis)
            for axis in (rows, columns, groups)
        ]
        offset = corner[0] * self.strides[self.down] + corner[1] * self.strides[self.down + 1]
        return View(axes[0], axes[1], axes[2], offset, corner, (height, width))

    def _bound(self, start: int, reaches: list[int], axis: int) -> int:
        lowest = start + sum(min(reach, 0) for reach in reaches)
        highest = start + sum(max(reach, 0) for reach in reaches)
        return 0 if lowest >= 0 and highest < self.shape[axis] else self.shape[axis]
