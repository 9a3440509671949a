"""Winograd convolution at stride 1: up to 6 times fewer multiplications (see `toom_cook`).

    images  --spread-->  V  \\                            maps     = collect(V @ U)
    weights --spread-->  U   >  one product a point       dimages  = collect(dM @ U.T)
    dmaps   --spread--> dM  /                             dweights = collect(V.T @ dM)

The batch goes through in rounds of a few images, so that what is spread stays in the shared
cache. Both transforms go down the columns and along the rows separately, a vector of channels at
a time, with one row of tiles in scratch between the two.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dlcore.backends.cpu.builder import Index, Val, View, minimum, unravel, where
from dlcore.backends.cpu.kernels.layer import Layer, Maps, Stored
from dlcore.backends.cpu.kernels.matmul import pack_panels
from dlcore.backends.cpu.kernels.move import clamped, zero
from dlcore.backends.cpu.kernels.output import Output
from dlcore.backends.cpu.kernels.tile import MOST_ROWS, Tile, multiply
from dlcore.backends.cpu.kernels.toom_cook import Axis, transform, transform_square
from dlcore.backends.cpu.plan import LINE, Plan, even_size, extent, odd_lines, wanted_tasks
from dlcore.core.spec import ceil_div, round_up, strides_of

ROUND_FLOATS = 1 << 19  # spread in one round, unless the weights are larger still
IMAGE_FLOATS = 1 << 15  # collected by one task
# The transforms amplify the products' rounding errors, the more the more points there are. Sums
# in shorter slabs keep a layer's error under 1e-5.
SLABS = {7: 128, 8: 64}
LONGEST_SLAB = 192
MOST_TAPS = 5  # longer filters are split (see `phases`)
WEIGHT_ROWS = 16  # transformed by one task at a time


@dataclass(frozen=True)
class Tiling:
    layer: Layer
    down: Axis
    across: Axis

    @property
    def points(self) -> tuple[int, int]:
        return self.down.points, self.across.points

    @cached_property
    def images(self) -> int:
        """In one round. Each round reads all of the weights, so large ones call for many."""
        layer = self.layer
        budget = max(ROUND_FLOATS, math.prod(self.points) * layer.ins * layer.outs)
        each = self.down.products * self.across.products * (layer.ins + layer.outs)
        return even_size(
            layer.batch, max(budget / each, 48 / (self.down.tiles * self.across.tiles))
        )

    @property
    def rounds(self) -> int:
        return ceil_div(self.layer.batch, self.images)

    @property
    def rows(self) -> int:
        """Of the tallest matrix at a point."""
        return self.images * self.down.tiles * self.across.tiles

    def cycles(self, k: Plan) -> float:
        """An estimate for the forward pass or either gradient."""
        layer, products = self.layer, self.down.products * self.across.products
        rows = ceil_div(self.images * products, math.prod(self.points))
        step = Tile.choose(k, rows, layer.outs).cycles(rows, layer.outs)
        vectors = ceil_div(layer.ins, k.lanes), ceil_div(layer.outs, k.lanes)
        weights = layer.ins * vectors[1] * (self.rounds + (2 if k.has_fixed_weights else 4))
        at_point = self.rounds * step * (layer.ins + 6) + weights
        return layer.groups * (
            math.prod(self.points) * at_point + layer.batch * products * 4 * sum(vectors)
        )


def tilings(layer: Layer) -> Iterator[Tiling]:
    window = layer.window
    if window.stride != (1, 1) or window.dilation != (1, 1) or window.size == (1, 1):
        return

    def axes(length: int, taps: int) -> list[Axis]:
        # Eight points are worth their error only for the longer filters.
        points = 1 if taps == 1 else 8 if taps in (4, 5) else 7
        longest = min(max(points - taps + 1, 1), length)
        return [Axis(length, taps, step) for step in range(max(longest - 1, 1), longest + 1)]

    if max(window.size) <= MOST_TAPS:
        for down in axes(layer.rows, window.size[0]):
            yield from (
                Tiling(layer, down, across) for across in axes(layer.columns, window.size[1])
            )


class Winograd:
    def __init__(self, k: Plan, tiling: Tiling) -> None:
        self.k, self.tiling, self.layer = k, tiling, tiling.layer
        self.down, self.across = tiling.down, tiling.across
        self.name = f"winograd {self.down.step}x{self.across.step}"

    def forward(self, k: Plan, layer: Layer, images: View, weights: View, out: Output) -> None:
        k.name = self.name
        tile = Tile.choose(k, self.tiling.rows, layer.outs)
        with k.preparing():
            filters = self._spread_weights(tile, self._by_group(weights))
        inputs, sums = self._matrices(layer.ins), self._matrices(layer.outs)
        with k.rounds(layer.groups * self.tiling.rounds):
            self._spread(Stored(images), inputs, Axis.of_images, layer.window.before)
            self._multiply(tile, inputs, filters, sums)
            self._collect(sums, out, Axis.of_maps, (0, 0))

    def input_gradient(self, k: Plan, layer: Layer, maps: Maps, weights: View, out: Output) -> None:
        k.name = self.name
        tile = Tile.choose(k, self.tiling.rows, layer.ins)
        filters = self._spread_weights(tile, self._by_group(weights).transposed(0, 1, 2, 4, 3))
        grads, sums = self._matrices(layer.outs), self._matrices(layer.ins)
        with k.rounds(layer.groups * self.tiling.rounds):
            self._spread(maps, grads, Axis.of_maps, (0, 0))
            self._multiply(tile, grads, filters, sums)
            self._collect(sums, out, Axis.of_images, layer.window.before)

    def weight_gradient(self, k: Plan, layer: Layer, images: View, maps: Maps, out: Output) -> None:
        k.name = self.name
        tile = Tile.choose(k, layer.ins, layer.outs)
        inputs, grads = self._matrices(layer.ins), self._matrices(layer.outs)
        sums = self._at_points(layer.ins, layer.outs, layer.groups)
        with k.rounds(layer.groups * self.tiling.rounds):
            self._spread(Stored(images), inputs, Axis.of_images, layer.window.before)
            self._spread(maps, grads, Axis.of_maps, (0, 0))
            with k.stage(*self.tiling.points) as (i, j):
                group, first, _ = self._round()
                a, b = inputs[i, j].transposed(1, 0), tile.split(grads[i, j])
                sizes = (layer.ins, layer.outs, self._rows_at(i, j))
                self._slabs(tile, a, b, sums[group, i, j], sizes, resume=first > 0)
        self._collect_weights(sums, out)

    # Memory

    def _by_group(self, weights: View) -> View:
        """(group, row, column, in, out)"""
        shape = (*weights.shape[:3], self.layer.groups, self.layer.outs)
        return weights.reshaped(*shape).transposed(3, 0, 1, 2, 4)

    def _blocks(self, groups: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> View:
        """(group, point down, point across, *shape), with the points in different cache sets."""
        size = odd_lines(shape[0] * strides[0] + LINE)
        memory = self.k.shared(groups, *self.tiling.points, size)
        return memory.strided(memory.shape[:3] + shape, memory.strides[:3] + strides)

    def _at_points(self, rows: int, columns: int, groups: int) -> View:
        stride = odd_lines(round_up(columns, self.k.lanes))
        return self._blocks(groups, (rows + MOST_ROWS, columns), (stride, 1))

    def _matrices(self, channels: int) -> View:
        """(point down, point across, tile, channel) for one round."""
        return self._at_points(self.tiling.rows, channels, 1)[0]

    def _round(self) -> tuple[Index, Index, Index]:
        """The round's group, first image and number of images."""
        tiling = self.tiling
        group, number = unravel(self.k.round, (self.layer.groups, tiling.rounds))
        first = number * tiling.images
        return group, first, extent(first, tiling.images, self.layer.batch)

    def _rows_at(self, i: Index, j: Index) -> Index:
        return self._round()[2] * self.down.users(i) * self.across.users(j)

    def _tile_rows(self, matrices: View, image: Index, row: Index, i: Index) -> list[View]:
        """For each point across, the (tile, channel) matrix of one row of tiles."""
        before = image * self.down.users(i) + row
        starts = {
            n: matrices[i].at(0, before * n) for n in (self.across.tiles, self.across.tiles - 1)
        }
        return [starts[self.across.users(j)][j] for j in range(self.across.points)]

    # Products

    def _multiply(self, tile: Tile, a: View, b: View, sums: View) -> None:
        with self.k.stage(*self.tiling.points) as (i, j):
            sizes = (self._rows_at(i, j), sums.shape[-1], a.shape[-1])
            self._slabs(tile, a[i, j], b[self._round()[0], i, j], sums[i, j], sizes, resume=False)

    def _slabs(
        self,
        tile: Tile,
        a: View,
        b: View,
        sums: View,
        sizes: tuple[Index, int, Index],
        resume: Val | bool,
    ) -> None:
        rows, columns, depth = sizes
        slab = even_size(b.shape[1], SLABS.get(max(self.tiling.points), LONGEST_SLAB), 4)
        with self.k.loop(depth, step=slab) as first:
            length = (
                extent(first, slab, depth)
                if isinstance(depth, int)
                else minimum(depth - first, slab)
            )
            part = (rows, columns, length)
            multiply(self.k, tile, a.at(0, first), b.at(0, first), sums, part, (first > 0) | resume)

    # Transforms of images and maps

    def _spread(
        self,
        source: Maps,
        matrices: View,
        matrix: Callable[[Axis, int], np.ndarray],
        padding: tuple[int, int],
    ) -> None:
        k, down, across = self.k, self.down, self.across
        channels = matrices.shape[-1]
        padded = round_up(channels, k.lanes)
        height, width = source.shape[1:3]
        full_height, full_width = (
            axis.length + matrix(axis, axis.step).shape[1] - axis.step for axis in (down, across)
        )
        cycles = down.points * across.products * padded / 2
        with k.parallel(self.tiling.images, down.tiles, cycles=cycles) as (image, row):
            group, first, count = self._round()
            lines = k.scratch(down.points, odd_lines(full_width * padded))
            lines = lines.strided((down.points, full_width, padded), (lines.strides[0], padded, 1))
            with k.when(image < count):
                for top, outputs in k.block(row, down.length, down.step):
                    vertical = matrix(down, outputs)
                    ys = [k.index(top + y - padding[0]) for y in range(vertical.shape[1])]
                    with k.loop(width) as x:
                        loads = [source.pixel(first + image, clamped(y, height), x) for y in ys]
                        for channel, lanes in k.vectors(channels):
                            column = [
                                load(group * channels + channel, lanes).resized(k.lanes)
                                for load in loads
                            ]
                            if full_height > height:
                                column = [
                                    where((y >= 0) & (y < height), v, 0) for y, v in zip(ys, column)
                                ]
                            target = lines.at(0, x + padding[1], channel)
                            for i, value in enumerate(transform(vertical, column)):
                                target[i].store(value)
                with k.loop(extent(row * down.step, down.step, down.length) + down.taps - 1) as i:
                    zero(k, lines[i], padding[1] * padded)
                    zero(
                        k, lines[i, padding[1] + width], (full_width - width - padding[1]) * padded
                    )
                    self._spread_line(lines[i], self._tile_rows(matrices, image, row, i), matrix)

    def _spread_line(
        self, line: View, targets: list[View], matrix: Callable[[Axis, int], np.ndarray]
    ) -> None:
        k, across = self.k, self.across
        for left, outputs in k.blocks(across.length, across.step):
            horizontal = matrix(across, outputs)
            with k.loop(line.shape[1], step=k.lanes) as channel:
                source = line.at(left, channel)
                values = [source[x].load(k.lanes) for x in range(horizontal.shape[1])]
                for target, value in zip(targets, transform(horizontal, values)):
                    target[left // across.step, channel].store(value)

    def _collect(
        self,
        matrices: View,
        out: Output,
        matrix: Callable[[Axis, int], np.ndarray],
        padding: tuple[int, int],
    ) -> None:
        """The transpose of `_spread`. Where tiles overlap, as images' do, they add up."""
        k, down, across = self.k, self.down, self.across
        channels = matrices.shape[-1]
        overlap = [matrix(axis, axis.step).shape[1] - axis.step for axis in (down, across)]
        height, width = down.length + overlap[0], across.length + overlap[1]
        cycles = down.products * across.products * channels / 2
        blocks = ceil_div(wanted_tasks(cycles * self.tiling.images), self.tiling.images)
        size = even_size(
            channels, min(IMAGE_FLOATS / (height * width), channels / blocks + LINE), LINE
        )
        size = min(size, round_up(channels, k.lanes))
        blocks = ceil_div(channels, size)
        with k.parallel(self.tiling.images, blocks, cycles=cycles / blocks) as (image, block):
            group, first, count = self._round()
            stride = odd_lines(width * size)
            lines, result = k.scratch(down.points, stride), k.scratch(height, stride)
            used = extent(block * size, size, round_up(channels, k.lanes))
            with k.when(image < count):
                zero(k, result, overlap[0] * stride)
                for top, outputs in k.blocks(down.length, down.step):
                    vertical = matrix(down, outputs).T
                    with k.loop(vertical.shape[1]) as i:
                        sources = self._tile_rows(
                            matrices.at(0, 0, 0, block * size), image, top // down.step, i
                        )
                        zero(k, lines[i], overlap[1] * size)
                        self._collect_line(lines[i].reshaped(width, size), sources, matrix, used)
                    with k.loop(width * size, step=k.lanes) as at:
                        values = [
                            lines.at(0, at)[i].load(k.lanes) for i in range(vertical.shape[1])
                        ]
                        _put(result.at(top, at), transform(vertical, values), overlap[0])
                maps = result.strided((height, width, size), (stride, size, 1)).at(*padding)
                for start, length in k.block(block, channels, size):
                    out.write_maps(
                        maps, first + image, 0, out.shape[1], group * channels + start, length
                    )

    def _collect_line(
        self,
        line: View,
        sources: list[View],
        matrix: Callable[[Axis, int], np.ndarray],
        channels: Index,
    ) -> None:
        k, across = self.k, self.across
        for left, outputs in k.blocks(across.length, across.step):
            horizontal = matrix(across, outputs).T
            with k.loop(channels, step=k.lanes) as channel:
                used = sources[: horizontal.shape[1]]
                values = [source[left // across.step, channel].load(k.lanes) for source in used]
                _put(
                    line.at(left, channel), transform(horizontal, values), len(horizontal) - outputs
                )

    # Transforms of weights

    def _spread_weights(self, tile: Tile, weights: View) -> View:
        """(group, row, column, depth, columns) as (group, point, point, panel, depth, columns)."""
        k = self.k
        groups, *taps, depth, columns = weights.shape
        shape = (ceil_div(columns, tile.width), depth, tile.width)
        filters = self._blocks(groups, shape, strides_of(shape))
        size = even_size(depth, WEIGHT_ROWS, k.lanes)
        cycles = math.prod(self.tiling.points) * size * columns / 2
        with k.parallel(groups, ceil_div(depth, size), cycles=cycles) as (group, block):
            packed = k.scratch(*taps, shape[0] + 1, size, tile.width)
            for first, rows in k.block(block, depth, size):
                with k.loops(*taps) as tap:
                    pack_panels(
                        k, tile, packed[tap], weights[(group, *tap)].at(first), rows, columns
                    )
            rows = extent(block * size, size, depth)
            with k.loop(shape[0]) as panel, k.loop(rows * tile.width, step=k.lanes) as at:
                source = packed.at(0, 0, panel).moved(at)
                values = [
                    [source[y, x].load(k.lanes) for x in range(taps[1])] for y in range(taps[0])
                ]
                target = filters[group].at(0, 0, panel, block * size).moved(at)
                spread = transform_square(self.down.of_weights(), self.across.of_weights(), values)
                for i, line in enumerate(spread):
                    for j, value in enumerate(line):
                        target[i, j].store(value)
        return filters

    def _collect_weights(self, sums: View, out: Output) -> None:
        k, layer, points = self.k, self.layer, self.tiling.points
        cycles = math.prod(points) * layer.outs / 2
        with k.parallel(layer.groups, layer.ins, cycles=cycles) as (group, row):
            taps = k.scratch(*layer.window.size, round_up(layer.outs, k.lanes))
            with k.loop(layer.outs, step=k.lanes) as column:
                source = sums[group].at(0, 0, row, column)
                values = [
                    [source[i, j].load(k.lanes) for j in range(points[1])] for i in range(points[0])
                ]
                collected = transform_square(
                    self.down.of_weights().T, self.across.of_weights().T, values
                )
                for y, line in enumerate(collected):
                    for x, value in enumerate(line):
                        taps[y, x, column].store(value)
            with k.loops(*layer.window.size) as tap:
                out.write_row((*tap, row, group * layer.outs), taps[tap], layer.outs)


def _put(target: View, values: list[Val], overlap: int) -> None:
    """Store down the first axis, adding to what the tile before left in the first few."""
    for position, value in enumerate(values):
        if position < overlap:
            target[position].add(value)
        else:
            target[position].store(value)
