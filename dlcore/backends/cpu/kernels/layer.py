"""What all convolution algorithms know of a layer, and how they read its images and maps."""

import math
from dataclasses import dataclass

from dlcore.backends.cpu.builder import Index, View
from dlcore.backends.cpu.kernels.move import copy_row, zero
from dlcore.backends.cpu.kernels.pool import Pixel, Unpooling
from dlcore.backends.cpu.plan import Plan
from dlcore.core.spec import Shape
from dlcore.ops.conv import Conv
from dlcore.ops.window import Window


@dataclass(frozen=True)
class Layer:
    window: Window
    groups: int
    batch: int
    height: int  # of the images
    width: int
    ins: int  # channels of one group
    rows: int  # of the maps
    columns: int
    outs: int

    @classmethod
    def of(cls, conv: Conv, images: Shape, maps: int) -> "Layer":
        batch, height, width, channels = images
        rows, columns = conv.window.output(images)
        groups = conv.groups
        return cls(
            conv.window,
            groups,
            batch,
            height,
            width,
            channels // groups,
            rows,
            columns,
            maps // groups,
        )

    @property
    def patch(self) -> int:
        """The inputs that one output reads."""
        return math.prod(self.window.size) * self.ins

    @property
    def pixels(self) -> int:
        return self.rows * self.columns

    @property
    def padded_width(self) -> int:
        return self.width + self.window.before[1] + self.window.after[1]

    def image_rows(self, rows: Index) -> Index:
        """Padded rows that so many rows of maps read."""
        return (rows - 1) * self.window.stride[0] + self.window.span[0]

    @property
    def runs(self) -> tuple[int, int, int]:
        """A patch as (down, across, length) runs that are contiguous in a padded image."""
        down, across = self.window.size
        if self.window.dilation[1] == 1:
            return down, 1, across * self.ins
        return down, across, self.ins

    def patch_view(self, padded: View) -> View:
        """The runs of the patch at the origin of a padded image (row, column, channel)."""
        down, across = (d * stride for d, stride in zip(self.window.dilation, padded.strides))
        return padded.strided(self.runs, (down, across, 1))

    def patch_offset(self, row: Index, column: Index) -> Index:
        """Where the patch of a pixel of the maps starts in a padded image."""
        down, across = self.window.stride
        return (row * down * self.padded_width + column * across) * self.ins

    def load_padded(
        self, k: Plan, padded: View, images: View, n: Index, group: Index, top: Index, rows: Index
    ) -> None:
        """Copy what `rows` rows of maps from `top` on read of one group, with zeros around it."""
        (above, left), right = self.window.before, self.window.after[1]
        with k.loop(self.image_rows(rows)) as row:
            y, line = k.index(top * self.window.stride[0] + row - above), padded[row]
            is_inside = (y >= 0) & (y < self.height)
            with k.when(~is_inside):
                zero(k, line, self.padded_width * self.ins)
            with k.when(is_inside):
                zero(k, line, left * self.ins)
                if self.groups == 1:
                    copy_row(k, line[left], images[n, y], self.width * self.ins)
                else:
                    with k.loop(self.width) as x:
                        copy_row(k, line[left + x], images[n, y, x, group * self.ins], self.ins)
                zero(k, line[left + self.width], right * self.ins)


class Stored:
    """Maps that lie in memory, read through the same call as `Unpooling`."""

    def __init__(self, maps: View) -> None:
        self.maps, self.shape = maps, maps.shape

    def pixel(self, n: Index, y: Index, x: Index) -> Pixel:
        channels = self.maps[n, y, x]
        return lambda channel, lanes: channels[channel].load(lanes)


Maps = Stored | Unpooling


def load_maps(
    k: Plan,
    target: View,
    maps: Maps,
    n: Index,
    top: Index,
    rows: Index,
    first: Index,
    channels: int,
) -> None:
    """Copy rows of some channels into (pixel, channel), padded to whole vectors."""
    columns = maps.shape[2]
    with k.loops(rows, columns) as (y, x):
        load, pixel = maps.pixel(n, top + y, x), target[y * columns + x]
        for channel, lanes in k.vectors(channels):
            pixel[channel].store(load(first + channel, lanes).resized(k.lanes))
