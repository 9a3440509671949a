"""The register tile, which does nearly all of the arithmetic in every product and convolution.

               b: vectors, loaded once a step
               [ . . . . ][ . . . . ]
    a: [ . ]   [ totals  ][ totals  ]     each total gains a * b at every step of the depth,
       [ . ]   [ totals  ][ totals  ]     and never leaves its register
    scalars, broadcast

A panel is the columns of b that one tile covers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from dlcore.backends.cpu.builder import Index, Val, Variable, View, where
from dlcore.backends.cpu.plan import Plan
from dlcore.core.spec import FLOAT32, ceil_div, round_up

MOST_ROWS = 10  # each may need a register for its address
LATENCY = 4  # cycles of a multiply-add; two start in each cycle, and so do two loads
UNROLL = 4


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int

    @classmethod
    def choose(cls, k: Plan, rows: int, columns: int) -> Tile:
        """The tile that covers a result of this size soonest."""
        return cls._best(k.lanes, k.target.registers, rows, columns)

    @classmethod
    @cache
    def _best(cls, lanes: int, registers: int, rows: int, columns: int) -> Tile:
        tiles = [
            cls(height, vectors, lanes)
            for vectors in range(1, min(ceil_div(columns, lanes), 8) + 1)
            for height in range(1, min(rows, MOST_ROWS) + 1)
            if height * vectors + (vectors if height > 1 else 0) + 1 <= registers
        ]
        return min(tiles, key=lambda tile: tile.cycles(rows, columns))

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def cycles(self, rows: int, columns: int) -> float:
        """For one step of the depth over a whole result."""

        def step(vectors: int) -> float:
            loads = self.rows + 1.5 * vectors  # b often comes from L2
            return max(self.rows * vectors / 2, loads / 2, LATENCY) + 0.06 * loads if vectors else 0

        panels, rest = divmod(ceil_div(columns, self.lanes), self.vectors)
        return ceil_div(rows, self.rows) * (panels * step(self.vectors) + step(rest))

    def panels(self, k: Plan, columns: int) -> Iterator[tuple[Index, int]]:
        """(number, width in whole vectors) of each panel, for a `for` statement."""
        whole, rest = divmod(round_up(columns, self.lanes), self.width)
        for panel in k.each(whole, 1):
            yield panel, self.width
        if rest:
            yield whole, rest

    def split(self, matrix: View) -> View:
        """(..., columns) as (panel, ..., a panel's columns)."""
        shape = (ceil_div(matrix.shape[-1], self.width), *matrix.shape[:-1], self.width)
        return matrix.strided(shape, (self.width, *matrix.strides))


def product(
    k: Plan, a: Sequence[View], b: View, width: int, depth: Sequence[Index]
) -> list[list[Val]]:
    """totals[row][vector] = sum over i in `depth` of a[row][i] * b[i, vector]."""
    k.free_registers()
    offsets = range(0, width, k.lanes)
    totals = [[Variable(k.constant(0, FLOAT32, k.lanes)) for _ in offsets] for _ in a]
    *outer, inner = depth
    unroll = inner if isinstance(inner, int) and inner <= 2 * UNROLL else UNROLL
    with k.loops(*outer) as index:
        a, b = [row[index] for row in a], b[index]
        for first, count in k.runs(inner, unroll):
            rows, columns = [row.at(first) for row in a], b.at(first)
            for step in range(count):
                vectors = [columns[step, offset].load(k.lanes) for offset in offsets]
                for row, line in zip(rows, totals):
                    scalar = row[step].load().splat(k.lanes)
                    for vector, total in zip(vectors, line):
                        total.value = scalar.fma(vector, total.value)
    return [[total.value for total in line] for line in totals]


def store(k: Plan, rows: Sequence[View], totals: list[list[Val]], add: Val | bool = False) -> None:
    """Put a tile's totals in its rows, or with `add` add them to what is there."""
    for row, line in zip(rows, totals):
        for number, total in enumerate(line):
            target = row.moved(number * k.lanes)
            target.store(total if add is False else where(add, target.load(k.lanes) + total, total))


def multiply(
    k: Plan,
    tile: Tile,
    a: View,
    b: View,
    result: View,
    sizes: tuple[Index, int, Index],
    add: Val | bool,
) -> None:
    """result (rows, columns) = a (rows, depth) @ b (panel, depth, columns), for these `sizes`.

    A panel of b stays in L1 while a passes by from L2. All must be padded to whole tiles.
    """
    rows, columns, depth = sizes
    for panel, width in tile.panels(k, columns):
        with k.loop(rows, step=tile.rows) as top:
            totals = product(
                k, [a.at(top)[row] for row in range(tile.rows)], b[panel], width, [depth]
            )
            corner = result.at(top, panel * tile.width)
            store(k, [corner[row] for row in range(tile.rows)], totals, add)
