"""The matrix product.

A task owns a block of the result. It takes the depth a slab at a time, packing that slab of b
into panels that stay in L2, while a strip of a stays in L1. Each strip goes through the epilogue
as soon as it is complete, so a dense layer's gradient goes from L1 straight into the update.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from dlcore.backends.cpu.builder import Index, Variable, View, minimum, unravel
from dlcore.backends.cpu.kernels import thin
from dlcore.backends.cpu.kernels.move import copy_matrix, copy_row
from dlcore.backends.cpu.kernels.output import Output
from dlcore.backends.cpu.kernels.tile import Tile, product, store
from dlcore.backends.cpu.plan import LINE, Plan, even_size, extent, finishing_time, odd_lines
from dlcore.core.spec import ceil_div, round_up
from dlcore.ops.matmul import MatMul

SLAB = 192
BLOCK_FLOATS = 40_000  # of the result, and of a packed slab: each under a third of a small L2
# A small result with a long depth is summed in parts, chosen by shape alone.
MOST_PARTS = 16
NEAR_FLOATS = 1 << 18  # a matrix that stays in L2, so that prefetching it only costs time
LARGE_FLOATS = 1 << 22  # a matrix that no cache holds


def matmul(k: Plan, op: MatMul, out: Output) -> None:
    a, b = out.operands
    a = a.transposed(1, 0) if op.transpose_a else a
    b = b.transposed(1, 0) if op.transpose_b else b
    if thin.suits(k, a, b):
        thin.product(k, a, b, out)
    else:
        Product(k, a, b, out).emit()


@dataclass(frozen=True)
class Blocking:
    tile: Tile
    height: int
    width: int


class Product:
    """a (rows, depth) @ b (depth, columns). The result's leading axes may be several."""

    def __init__(self, k: Plan, a: View, b: View, out: Output) -> None:
        self.k, self.a, self.b, self.out = k, a, b, out
        (self.rows, self.depth), self.columns = a.shape, b.shape[1]
        is_large = self.depth * self.columns > LARGE_FLOATS
        self.packs_once = k.has_fixed_weights and not is_large
        self.slab = even_size(self.depth, SLAB, 4)
        self.slabs = ceil_div(self.depth, self.slab)
        most = 8 * BLOCK_FLOATS // (self.rows * self.columns)
        self.span = ceil_div(self.slabs, max(1, min(MOST_PARTS, self.depth // 1024, most)))
        self.parts = ceil_div(self.slabs, self.span)
        blocking = min(self._blockings(), key=self._cycles)
        self.tile, self.height, self.width = blocking.tile, blocking.height, blocking.width

    def _blockings(self) -> list[Blocking]:
        found = []
        widest = BLOCK_FLOATS // self.slab
        for width in _sizes(self.columns, widest, self.k.lanes):
            tile = Tile.choose(self.k, min(self.rows, 120), width)
            # Between slabs the block waits in scratch, and so does a transposed a.
            waiting = max(width * (self.slabs > 1), self.slab * (self.a.strides[1] != 1), 16)
            heights = _sizes(self.rows, max(BLOCK_FLOATS // waiting, tile.rows), tile.rows)
            found += [Blocking(tile, height, width) for height in heights]
        return found

    def _cycles(self, blocking: Blocking) -> float:
        tile, height, width = blocking.tile, blocking.height, blocking.width
        tasks = self.parts * ceil_div(self.rows, height) * ceil_div(self.columns, width)
        fetching = (height * (2 if self.a.strides[1] == 1 else 4) + width * 3) / self.k.lanes
        step = tile.cycles(height, width) + fetching
        return finishing_time(tasks, step * self.slab * self.span)

    def emit(self) -> None:
        k, rows, columns = self.k, self.rows, self.columns
        k.name = "matmul"
        grid = (self.parts, ceil_div(rows, self.height), ceil_div(columns, self.width))
        self.partial = (
            k.shared(self.parts, rows, round_up(columns, k.lanes)) if self.parts > 1 else None
        )
        self.panels = (ceil_div(self.width, self.tile.width), self.slab, self.tile.width)
        self.packed = self._pack_all(grid[2]) if self.packs_once else None
        with k.stage(*grid) as (part, down, across):
            self.block = k.scratch(
                self.height if self.span > 1 else self.tile.rows, odd_lines(self.width)
            )
            self.own_a = (
                k.scratch(self.slab, odd_lines(self.height)) if self.a.strides[1] != 1 else None
            )
            self.own_b = k.scratch(*self.panels)
            slabs = extent(part * self.span, self.span, self.slabs)
            for left, length in k.block(across, columns, self.width):
                with k.loop(slabs) as turn:
                    for first, thickness in k.block(part * self.span + turn, self.depth, self.slab):
                        a = self._slab_of_a(down, first, thickness)
                        b = self._slab_of_b(across, first, thickness, length)
                        slab = Slab(
                            part, down * self.height, left, length, first, thickness, turn, slabs
                        )
                        self._multiply(slab, a, b)
        if self.partial:
            sum_parts(k, self.partial, self.out)

    def _pack_all(self, blocks: int) -> View:
        k = self.k
        with k.preparing():
            packed = k.shared(blocks, self.slabs, *self.panels)
            with k.stage(blocks, self.slabs) as (across, slab):
                for left, length in k.block(across, self.columns, self.width):
                    for first, thickness in k.block(slab, self.depth, self.slab):
                        source = self.b.at(first, left)
                        pack_panels(k, self.tile, packed[across, slab], source, thickness, length)
        return packed

    def _slab_of_a(self, down: Index, first: Index, thickness: int) -> View:
        if self.own_a is None:
            return self.a.at(down * self.height, first)
        # The rows of a transposed matrix lie a large stride apart, and would evict each other.
        for top, count in self.k.block(down, self.rows, self.height):
            copy_matrix(
                self.k, self.own_a, self.a.at(top, first).transposed(1, 0), thickness, count
            )
        return self.own_a.transposed(1, 0)

    def _slab_of_b(self, across: Index, first: Index, thickness: int, length: int) -> View:
        if self.packed:
            return self.packed[across, first // self.slab]
        source = self.b.at(first, across * self.width)
        pack_panels(self.k, self.tile, self.own_b, source, thickness, length)
        return self.own_b

    def _multiply(self, slab: "Slab", a: View, b: View) -> None:
        k, tile = self.k, self.tile
        count = extent(slab.top, self.height, self.rows)
        is_last = slab.turn == slab.turns - 1
        with k.loop(count, step=tile.rows) as top:
            lines = [a.at(top)[row] for row in range(tile.rows)]
            if self.rows % tile.rows and self.own_a is None:
                lines = [a[minimum(top + row, count - 1)] for row in range(tile.rows)]
            strip = self.block.at(top) if self.span > 1 else self.block
            for panel, width in tile.panels(k, slab.length):
                self._prefetch(slab, top, panel)
                totals = product(k, lines, b[panel], width, [slab.thickness])
                corner = strip.at(0, panel * tile.width)
                store(k, [corner[row] for row in range(tile.rows)], totals, add=slab.turn > 0)
            with k.when(is_last), k.loop(extent(slab.top + top, tile.rows, self.rows)) as row:
                self._finish(slab, slab.top + top + row, strip[row])

    def _prefetch(self, slab: "Slab", top: Index, panel: Index) -> None:
        """Before each tile, ask for its share of what comes next from memory."""
        k, tile = self.k, self.tile
        if self.span == 1 and self.parts == 1 and self.rows * self.columns > NEAR_FLOATS:
            for stream in self.out.streams:
                corner = stream.reshaped(self.rows, self.columns).at(
                    slab.top + top, slab.left + panel * tile.width
                )
                for row, column in itertools.product(range(tile.rows), range(0, tile.width, LINE)):
                    corner[row, column].prefetch(soon=True)
        elif self.span > 1 and not self.packed and self.depth * self.columns > NEAR_FLOATS:
            source = self.b.at(slab.first + self.slab, slab.left)
            source, length = (
                (source, slab.length)
                if source.strides[1] == 1
                else (source.transposed(1, 0), self.slab)
            )
            lines, panels = ceil_div(length, LINE), ceil_div(slab.length, tile.width)
            each = ceil_div(
                self.slab * slab.length // length * lines, panels * self.height // tile.rows
            )
            with k.loop(each) as i:
                row, line = unravel(
                    (top // tile.rows * panels + panel) * each + i, (self.depth, lines)
                )
                source[row, line * LINE].prefetch()

    def _finish(self, slab: "Slab", row: Index, values: View) -> None:
        if self.partial:
            copy_row(self.k, self.partial[slab.part, row, slab.left], values, slab.length, pad=True)
        else:
            self.out.write_row((*unravel(row, self.out.shape[:-1]), slab.left), values, slab.length)


class Slab(NamedTuple):
    """Where a task is: which block of the result, and which slab of the depth."""

    part: Index
    top: Index
    left: Index
    length: int
    first: Index
    thickness: int
    turn: Index
    turns: Index


def _sizes(count: int, most: int, unit: int) -> set[int]:
    """Block sizes worth trying."""
    fewest = ceil_div(count, most)
    splits = {*range(fewest, fewest + 4), *(fewest * 2**power for power in range(8))}
    return {round_up(ceil_div(count, split), unit) for split in splits}


def pack_panels(k: Plan, tile: Tile, panels: View, source: View, depth: int, columns: int) -> None:
    """source (depth, columns) into (panel, depth, columns), reading memory in its own order."""
    rows = 1 if source.strides[1] == 1 else depth
    with k.loop(depth, step=rows) as row:
        whole, rest = divmod(columns, tile.width)
        for panel in k.each(whole, 1):
            copy_matrix(
                k, panels[panel].at(row), source.at(row, panel * tile.width), rows, tile.width
            )
        if rest:
            copy_matrix(
                k, panels[whole].at(row), source.at(row, whole * tile.width), rows, rest, pad=True
            )


def sum_parts(k: Plan, partial: View, out: Output, groups: int = 1) -> None:
    """Add partial results (part * group, row, column) in order, and finish them."""
    parts, rows = partial.shape[0] // groups, math.prod(out.shape[:-1])
    columns = out.shape[-1] // groups
    with k.parallel(groups, rows, cycles=columns * (parts / 4 + out.cycles)) as (group, row):
        index = unravel(row, out.shape[:-1])
        for column, lanes in k.vectors(columns):
            total = Variable(partial[group, row, column].load(lanes, partial.strides[2]))
            with k.loop(parts, 1) as part:
                total.value += partial[part * groups + group, row, column].load(
                    lanes, partial.strides[2]
                )
            out.write((*index, group * columns + column), total.value)
