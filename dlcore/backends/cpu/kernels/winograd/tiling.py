"""How a layer is cut into tiles, and its batch into rounds whose tiles stay in cache."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from dlcore.backends.cpu.builder import Index, View, unravel
from dlcore.backends.cpu.kernels.layer import Layer
from dlcore.backends.cpu.kernels.tile import Tile
from dlcore.backends.cpu.kernels.winograd.toom_cook import Axis
from dlcore.backends.cpu.plan import LINE, Plan, even_size, extent, odd_lines
from dlcore.core.spec import Shape, ceil_div

MOST_TAPS = 5  # longer filters are split (see `phases`)
ROUND_FLOATS = 1 << 16  # spread in one round, unless the weights call for more
FAR_FLOATS = 1 << 20  # spread weights that come from memory in every round
FETCHING = 12  # cycles for a line of those, which small batches wait for
LEAST_ROWS = 36  # of a round's products, which read all of the weights again


@dataclass(frozen=True)
class Tiling:
    layer: Layer
    down: Axis
    across: Axis

    @property
    def points(self) -> tuple[int, int]:
        return self.down.points, self.across.points

    @property
    def weights(self) -> int:
        """Floats of one group's spread weights."""
        return math.prod(self.points) * self.layer.ins * self.layer.outs

    @cached_property
    def images(self) -> int:
        """In one round."""
        layer = self.layer
        each = self.down.products * self.across.products * (layer.ins + layer.outs)
        least = LEAST_ROWS / (self.down.tiles * self.across.tiles)
        most = max(max(ROUND_FLOATS, self.weights) / each, least, 1)
        # A power of two of rounds shares out evenly.
        return even_size(
            layer.batch, layer.batch / 2 ** max(round(math.log2(layer.batch / most)), 0) + 0.99
        )

    @property
    def rounds(self) -> int:
        """For each group."""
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
        weights = layer.ins * vectors[1] * (self.rounds + (2 if k.has_fixed_weights else 6))
        fetching = FETCHING * layer.outs / LINE if self.weights > FAR_FLOATS else 0
        at_point = self.rounds * max(step, fetching) * (layer.ins + 6) + weights
        transforms = layer.batch * products * 4 * sum(vectors)
        return layer.groups * (math.prod(self.points) * at_point + transforms)

    def round(self, k: Plan) -> tuple[Index, Index, Index]:
        """The running round's group, first image and number of images."""
        group, number = unravel(k.round, (self.layer.groups, self.rounds))
        first = number * self.images
        return group, first, extent(first, self.images, self.layer.batch)

    def at_points(self, k: Plan, count: int, shape: Shape, strides: Shape) -> View:
        """(count, point down, point across, *shape), with the points in different cache sets."""
        memory = k.shared(count, *self.points, odd_lines(shape[0] * strides[0] + LINE))
        return memory.strided(memory.shape[:3] + shape, memory.strides[:3] + strides)


def tilings(layer: Layer) -> Iterator[Tiling]:
    window = layer.window

    def axes(length: int, taps: int) -> list[Axis]:
        # Eight points are worth their error only for the longer filters.
        points = 1 if taps == 1 else 8 if taps > 3 else 7
        longest = min(points - taps + 1, length)
        # Short steps spread the weights less, which matters only where those are large.
        shortest = max(longest - 1, 1)
        if points**2 * layer.ins * layer.outs > FAR_FLOATS:
            shortest = min(shortest, 2)
        return [Axis(length, taps, step) for step in range(shortest, longest + 1)]

    if window.stride == window.dilation == (1, 1) and 1 < max(window.size) <= MOST_TAPS:
        for down in axes(layer.rows, window.size[0]):
            for across in axes(layer.columns, window.size[1]):
                yield Tiling(layer, down, across)
