"""The forward pass and both gradients.

When the spread weights are small, each task takes whole rounds from spreading to collecting, so
its tiles never leave its core. When they are large, all cores work on one round, each with its
own points and so its own share of the weights.
"""

import math
from dataclasses import dataclass

from dlcore.backends.cpu.builder import Index, Val, View, minimum
from dlcore.backends.cpu.kernels.layer import Layer, Maps, Stored
from dlcore.backends.cpu.kernels.output import Output
from dlcore.backends.cpu.kernels.tile import MOST_ROWS, Tile, multiply
from dlcore.backends.cpu.kernels.winograd.tiling import Tiling
from dlcore.backends.cpu.kernels.winograd.transforms import Transform
from dlcore.backends.cpu.kernels.winograd.weights import collect_weights, spread_weights
from dlcore.backends.cpu.plan import Plan, even_size, extent, odd_lines
from dlcore.backends.threads import available_cores
from dlcore.core.spec import ceil_div, round_up

SMALL_WEIGHTS = 1 << 20  # floats
# The weights' gradient is summed in parts of the batch, chosen by shape alone.
FEWEST_PARTS, MOST_PARTS = 4, 16
PARTS_FLOATS = 1 << 22
PART_ROWS = 256  # that make a part worth adding up afterwards
# The transforms amplify the products' rounding errors, the more the more points there are. Sums
# in shorter slabs keep a layer's error under 1e-5.
SLABS = {7: 128, 8: 64}
LONGEST_SLAB = 192


@dataclass
class Winograd:
    tiling: Tiling

    def forward(self, k: Plan, layer: Layer, images: View, weights: View, out: Output) -> None:
        tile = Tile.choose(k, self.tiling.rows, layer.outs)
        with k.preparing():
            filters = spread_weights(k, self.tiling, tile, _by_group(layer, weights))
        first, last = Transform.of_images(k, self.tiling), Transform.of_maps(k, self.tiling)
        self._through_weights(k, tile, first, Stored(images), filters, last, out)

    def input_gradient(self, k: Plan, layer: Layer, maps: Maps, weights: View, out: Output) -> None:
        tile = Tile.choose(k, self.tiling.rows, layer.ins)
        transposed = _by_group(layer, weights).transposed(0, 1, 2, 4, 3)
        filters = spread_weights(k, self.tiling, tile, transposed)
        first, last = Transform.of_maps(k, self.tiling), Transform.of_images(k, self.tiling)
        self._through_weights(k, tile, first, maps, filters, last, out)

    def _through_weights(
        self,
        k: Plan,
        tile: Tile,
        first: Transform,
        source: Maps,
        filters: View,
        last: Transform,
        out: Output,
    ) -> None:
        tiling, groups = self.tiling, self.tiling.layer.groups
        k.name = self._name
        is_private = tiling.weights <= SMALL_WEIGHTS and groups * tiling.rounds >= available_cores()
        with k.rounds(groups, tiling.rounds, per_task=1 if is_private else None):
            inputs, sums = self._matrices(k, first.channels), self._matrices(k, last.channels)
            first.spread(source, inputs)
            with k.stage(*tiling.points) as (i, j):
                sizes = (self._rows(k, i, j), last.channels, first.channels)
                b = filters[tiling.round(k)[0], i, j]
                self._multiply(k, tile, inputs[i, j], b, sums[i, j], sizes, resume=False)
            last.collect(sums, out)

    def weight_gradient(self, k: Plan, layer: Layer, images: View, maps: Maps, out: Output) -> None:
        tiling, tile = self.tiling, Tile.choose(k, layer.ins, layer.outs)
        k.name = self._name
        most = min(MOST_PARTS, tiling.rounds, PARTS_FLOATS // (layer.groups * tiling.weights))
        most = min(most, max(tiling.rounds * tiling.rows // PART_ROWS, FEWEST_PARTS))
        is_private = most >= FEWEST_PARTS
        each = ceil_div(tiling.rounds, 2 ** int(math.log2(most)) if is_private else 1)
        parts = ceil_div(tiling.rounds, each)
        sums = self._padded(k, parts * layer.groups, layer.ins, layer.outs)
        with k.rounds(layer.groups, tiling.rounds, per_task=each if is_private else None):
            inputs, grads = self._matrices(k, layer.ins), self._matrices(k, layer.outs)
            Transform.of_images(k, tiling).spread(Stored(images), inputs)
            Transform.of_maps(k, tiling).spread(maps, grads)
            with k.stage(*tiling.points) as (i, j):
                group, first, _ = tiling.round(k)
                number = first // tiling.images
                a, b = inputs[i, j].transposed(1, 0), tile.split(grads[i, j])
                sizes = (layer.ins, layer.outs, self._rows(k, i, j))
                total = sums[number // each * layer.groups + group, i, j]
                self._multiply(k, tile, a, b, total, sizes, resume=number % each > 0)
        collect_weights(k, tiling, sums, out)

    @property
    def _name(self) -> str:
        return f"winograd {self.tiling.down.step}x{self.tiling.across.step}"

    def _padded(self, k: Plan, count: int, rows: int, columns: int) -> View:
        stride = odd_lines(round_up(columns, k.lanes))
        return self.tiling.at_points(k, count, (rows + MOST_ROWS, columns), (stride, 1))

    def _matrices(self, k: Plan, channels: int) -> View:
        """(point down, point across, tile, channel) for one round."""
        return self._padded(k, 1, self.tiling.rows, channels)[0]

    def _rows(self, k: Plan, i: Index, j: Index) -> Index:
        return self.tiling.round(k)[2] * self.tiling.down.users(i) * self.tiling.across.users(j)

    def _multiply(
        self,
        k: Plan,
        tile: Tile,
        a: View,
        b: View,
        sums: View,
        sizes: tuple[Index, int, Index],
        resume: Val | bool,
    ) -> None:
        rows, columns, depth = sizes
        slab = even_size(b.shape[1], SLABS.get(max(self.tiling.points), LONGEST_SLAB), 4)
        with k.loop(depth, step=slab) as first:
            length = (
                extent(first, slab, depth)
                if isinstance(depth, int)
                else minimum(depth - first, slab)
            )
            multiply(
                k,
                tile,
                a.at(0, first),
                b.at(0, first),
                sums,
                (rows, columns, length),
                (first > 0) | resume,
            )


def _by_group(layer: Layer, weights: View) -> View:
    """(group, row, column, in, out)"""
    shape = (*weights.shape[:3], layer.groups, layer.outs)
    return weights.reshaped(*shape).transposed(3, 0, 1, 2, 4)
