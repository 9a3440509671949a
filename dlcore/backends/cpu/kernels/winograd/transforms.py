"""Taking images or maps to the points of their tiles, and back.

Each goes down the columns and along the rows separately, a vector of channels at a time. One row
of tiles waits in scratch between the two, so overlapping tiles share the work on the columns.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dlcore.backends.cpu.builder import Index, Val, View, where
from dlcore.backends.cpu.kernels.layer import Maps
from dlcore.backends.cpu.kernels.move import clamped, zero
from dlcore.backends.cpu.kernels.output import Output
from dlcore.backends.cpu.kernels.winograd.tiling import Tiling
from dlcore.backends.cpu.kernels.winograd.toom_cook import Axis, transform
from dlcore.backends.cpu.plan import LINE, Plan, even_size, extent, odd_lines
from dlcore.core.spec import ceil_div, round_up
from dlcore.ops.window import Pair

IMAGE_FLOATS = 1 << 15  # collected at a time


@dataclass
class Transform:
    k: Plan
    tiling: Tiling
    matrix: Callable[[Axis, int], np.ndarray]  # for a tile with so many outputs
    channels: int  # of a group
    padding: Pair
    overlap: Pair  # pixels that neighbouring tiles share

    @classmethod
    def of_images(cls, k: Plan, tiling: Tiling) -> "Transform":
        layer, overlap = tiling.layer, (tiling.down.taps - 1, tiling.across.taps - 1)
        return cls(k, tiling, Axis.of_images, layer.ins, layer.window.before, overlap)

    @classmethod
    def of_maps(cls, k: Plan, tiling: Tiling) -> "Transform":
        return cls(k, tiling, Axis.of_maps, tiling.layer.outs, (0, 0), (0, 0))

    @property
    def size(self) -> Pair:
        """With the padding."""
        return self.tiling.down.length + self.overlap[0], self.tiling.across.length + self.overlap[
            1
        ]

    def _lines(self, count: int, channels: int) -> View:
        """Scratch of (line, pixel, channel), with the lines in different cache sets."""
        stride = odd_lines(self.size[1] * channels)
        lines = self.k.scratch(count, stride)
        return lines.strided((count, self.size[1], channels), (stride, channels, 1))

    def _tile_rows(self, matrices: View, image: Index, row: Index, i: Index) -> list[View]:
        """For each point across, the (tile, channel) matrix of one row of tiles."""
        across, before = self.tiling.across, image * self.tiling.down.users(i) + row
        starts = {n: matrices[i].at(0, before * n) for n in (across.tiles, across.tiles - 1)}
        return [starts[across.users(j)][j] for j in range(across.points)]

    def spread(self, source: Maps, matrices: View) -> None:
        k, down, left = self.k, self.tiling.down, self.padding[1]
        padded, width = round_up(self.channels, k.lanes), source.shape[2]
        cycles = down.points * self.tiling.across.products * padded / 2
        with k.parallel(self.tiling.images, down.tiles, cycles=cycles) as (image, row):
            group, first, count = self.tiling.round(k)
            lines = self._lines(down.points, padded)
            with k.when(image < count):
                for top, outputs in k.block(row, down.length, down.step):
                    self._spread_columns(
                        source, first + image, group, top, outputs, lines.at(0, left)
                    )
                with k.loop(extent(row * down.step, down.step, down.length) + down.taps - 1) as i:
                    zero(k, lines[i], left * padded)
                    zero(k, lines[i, left + width], (self.size[1] - width - left) * padded)
                    self._spread_line(lines[i], self._tile_rows(matrices, image, row, i))

    def _spread_columns(
        self, source: Maps, n: Index, group: Index, top: Index, outputs: int, lines: View
    ) -> None:
        k, matrix, (_, height, width, _) = (
            self.k,
            self.matrix(self.tiling.down, outputs),
            source.shape,
        )
        ys = [k.index(top + y - self.padding[0]) for y in range(matrix.shape[1])]
        rows, are_real = [clamped(y, height) for y in ys], [(y >= 0) & (y < height) for y in ys]
        with k.loop(width) as x:
            loads = [source.pixel(n, y, x) for y in rows]
            for channel, lanes in k.vectors(self.channels):
                column = [load(group * self.channels + channel, lanes) for load in loads]
                column = [value.resized(k.lanes) for value in column]
                if self.size[0] > height:
                    column = [where(real, value, 0) for real, value in zip(are_real, column)]
                _put(lines.at(0, x, channel), transform(matrix, column))

    def _spread_line(self, line: View, targets: list[View]) -> None:
        k, across = self.k, self.tiling.across
        for left, outputs in k.blocks(across.length, across.step):
            matrix = self.matrix(across, outputs)
            with k.loop(line.shape[1], step=k.lanes) as channel:
                source = line.at(left, channel)
                values = [source[x].load(k.lanes) for x in range(matrix.shape[1])]
                for target, value in zip(targets, transform(matrix, values)):
                    target[left // across.step, channel].store(value)

    def collect(self, matrices: View, out: Output) -> None:
        """The transpose of `spread`. Where tiles overlap, they add up."""
        k, tiling, channels = self.k, self.tiling, self.channels
        cycles = tiling.down.products * tiling.across.products * channels / 2
        blocks = ceil_div(k.wanted_tasks(cycles * tiling.images), tiling.images)
        most = min(IMAGE_FLOATS / (self.size[0] * self.size[1]), channels / blocks + LINE)
        size = min(even_size(channels, most, LINE), round_up(channels, k.lanes))
        blocks = ceil_div(channels, size)
        with k.parallel(tiling.images, blocks, cycles=cycles / blocks) as (image, block):
            group, first, count = tiling.round(k)
            result = self._lines(self.size[0], size)
            with k.when(image < count):
                used = extent(block * size, size, round_up(channels, k.lanes))
                self._collect_image(matrices.at(0, 0, 0, block * size), image, used, result)
                maps = result.at(*self.padding)
                for start, length in k.block(block, channels, size):
                    out.write_maps(
                        maps, first + image, 0, out.shape[1], group * channels + start, length
                    )

    def _collect_image(self, matrices: View, image: Index, channels: Index, result: View) -> None:
        k, down, (_, width, size) = self.k, self.tiling.down, result.shape
        lines = self._lines(down.points, size)
        zero(k, result, self.overlap[0] * result.strides[0])
        for top, outputs in k.blocks(down.length, down.step):
            matrix = self.matrix(down, outputs).T
            with k.loop(matrix.shape[1]) as i:
                zero(k, lines[i], self.overlap[1] * size)
                self._collect_line(
                    self._tile_rows(matrices, image, top // down.step, i), channels, lines[i]
                )
            with k.loop(width * size, step=k.lanes) as at:
                values = [lines.at(0, 0, at)[i].load(k.lanes) for i in range(matrix.shape[1])]
                _put(result.at(top, 0, at), transform(matrix, values), self.overlap[0])

    def _collect_line(self, sources: list[View], channels: Index, line: View) -> None:
        k, across = self.k, self.tiling.across
        for left, outputs in k.blocks(across.length, across.step):
            matrix = self.matrix(across, outputs).T
            with k.loop(channels, step=k.lanes) as channel:
                used = sources[: matrix.shape[1]]
                values = [source[left // across.step, channel].load(k.lanes) for source in used]
                _put(line.at(left, channel), transform(matrix, values), self.overlap[1])


def _put(target: View, values: list[Val], overlap: int = 0) -> None:
    """Store down the first axis, adding to what the tile before left in the first few."""
    for position, value in enumerate(values):
        if position < overlap:
            target[position].add(value)
        else:
            target[position].store(value)
