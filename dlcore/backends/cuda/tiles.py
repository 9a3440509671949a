"""Jobs for kernels/conv.cu, and the tiles that suit a product on a card."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from dlcore.backends.cuda.driver import Card
from dlcore.backends.cuda.job import THREADS, Arithmetic, Job, block, constants
from dlcore.backends.cuda.layout import View
from dlcore.backends.cuda.parts import Part, product_in
from dlcore.backends.cuda.products import Gemm
from dlcore.backends.cuda.storage import HALVES, c_type
from dlcore.core.spec import FLOAT32, ceil_div
from dlcore.ops.fused import Chain

WARPS = THREADS // 32
# (rows, columns, how many of the warps lie down the rows)
SHAPES = (
    *[(256, 128, 4), (128, 256, 2), (128, 192, 2), (256, 96, 4), (128, 128, 2), (256, 64, 4)],
    *[(128, 96, 4), (128, 64, 4), (64, 128, 2), (64, 64, 2), (128, 32, 4), (128, 16, 8)],
    *[(64, 32, 4), (32, 64, 2), (64, 16, 4), (32, 32, 2)],
)
SPEEDUP = {"fp32": 1, "tf32": 4, "bf16": 8, "fp16": 8}  # of a multiply-add, roughly
BYTE_COST = 10  # float32 multiply-adds in the time that a byte of the card's memory takes


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int
    warps_down: int
    stages: int
    shared: int  # bytes
    resident: int  # blocks on a multiprocessor

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.depth}"


@dataclass(frozen=True)
class Operand:
    """How a matrix is copied to shared memory: see `TileCopy` in kernels/tile.cuh."""

    view: View
    source: Any  # its dtype in global memory
    deep: bool
    run: int
    is_async: bool

    @classmethod
    def of(cls, view: View, source: Any, element: Any, card: Card) -> Operand:
        longest = 16 // source.itemsize
        along, across = (math.gcd(run, longest) * bool(run) for run in _runs(view))
        run = max(along, across, 1)
        is_async = card.arch >= 80 and source == element and run * element.itemsize >= 4
        return cls(view, source, along >= across, run, is_async)

    def registers(self, span: int, depth: int, element_size: int) -> int:
        """For the places that a thread keeps, and for the runs that pass through it."""
        runs = ceil_div(span * depth, self.run * THREADS)
        panels = span // min(span & -span, 128 // element_size)
        places = (runs if self.deep else panels) * (1 + sum(map(bool, self.view.bounds)))
        held = 0 if self.is_async else runs * ceil_div(self.run * self.source.itemsize, 4)
        return places + runs + held

    def code(self, name: str) -> list[str]:
        members = [
            f"using View = ::{self.view.code()};",
            f"using Source = {c_type(self.source)};",
            constants(DEEP=self.deep, RUN=self.run, ASYNC=self.is_async),
        ]
        return block(f"struct {name}", members, "};")


def _runs(view: View) -> tuple[int, int]:
    return view.run(), view.transposed.run()


class Multiplication:
    """One `Gemm` of a part, on a card and in a precision."""

    def __init__(self, part: Part, gemm: Gemm, card: Card, precision: str) -> None:
        product = product_in(part.op)
        assert product and isinstance(part.op, Chain)
        self.part, self.product, self.gemm = part, product, gemm
        self.card, self.precision = card, precision
        self.pool = math.prod(part.op.pool.window.size) if part.op.pool else 1
        self.element = HALVES.get(precision, FLOAT32)
        self.a = Operand.of(gemm.a, part.inputs[0].dtype, self.element, card)
        self.b = Operand.of(gemm.b, part.inputs[1].dtype, self.element, card)

    def tiles(self) -> list[Tile]:
        """All that fit, from the most promising."""
        tiles = [tile for shape in SHAPES if (tile := self._fit(*shape))]
        return sorted(tiles, key=self.cost)

    def _fit(self, rows: int, columns: int, warps_down: int) -> Tile | None:
        """The deepest steps, and the most stages, that registers and shared memory allow."""
        size, is_plain = self.element.itemsize, self.precision == "fp32"
        down, across = rows // warps_down, columns * warps_down // WARPS  # of one warp
        fragments = down // 2 + across if is_plain else (down + across) // 2
        if self.precision == "tf32":  # to round them, and to address those that `ldmatrix` cannot
            fragments += 8 * (3 - self.a.deep - self.b.deep)
        slabs = 4 * WARPS * (min(down, 32) * (across + 4) if is_plain else 16 * (across + 8))
        least, most = (3, 4) if self.a.is_async or self.b.is_async else (2, 2)
        # A small product shares its launch, and must leave room for the other jobs' blocks.
        most_registers = (224 if is_plain else 248) if self.product.is_large else 104
        for depth in (128 // size, 64 // size):
            copies = self.a.registers(rows, depth, size) + self.b.registers(columns, depth, size)
            registers = rows * columns // THREADS + fragments + copies + 24
            resident = 2 if registers <= 128 else 1
            room, stage = self.card.shared_for(resident), (rows + columns) * depth * size
            stages = min(most, room // stage)
            is_wasteful = depth * size == 128 and self.gemm.depth <= depth // 2
            if (
                registers <= most_registers
                and slabs <= room
                and stages >= least
                and not is_wasteful
            ):
                shared = max(stages * stage, slabs)
                return Tile(rows, columns, depth, warps_down, stages, shared, resident)
        return None

    def blocks(self, tile: Tile) -> int:
        groups, rows, columns, _ = self.gemm.sizes
        tiles = ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
        return groups * self.product.splits * tiles

    def cost(self, tile: Tile) -> float:
        """The busiest multiprocessor's work, as the time of so many float32 multiply-adds."""
        arithmetic = tile.rows * tile.columns / SPEEDUP[self.precision]
        traffic = sum(
            span * (4 * operand.source.itemsize + 10 / operand.run)
            for span, operand in ((tile.rows, self.a), (tile.columns, self.b))
        )
        loop = (arithmetic + traffic) * self.gemm.per_split(self.product.splits)
        turns = ceil_div(self.blocks(tile), self.card.multiprocessors)
        # While one block waits for its epilogue's memory, only another can multiply.
        arrays = (*self.part.inputs[2:], *self.part.outputs)
        moved = sum(spec.nbytes for spec in arrays) / self.part.outputs[0].size / self.pool
        epilogue = BYTE_COST * moved * tile.rows * tile.columns / min(tile.resident, turns)
        return turns * (loop + epilogue)

    def job(self, tile: Tile) -> Job:
        arithmetic, splits = Arithmetic(self.part), self.product.splits
        vector = arithmetic.vector(self.gemm.c.run() or 1)
        # A split's terms lie one whole result apart, and its vectors must stay aligned.
        split_stride = self.part.outputs[0].size // splits
        vector = math.gcd(vector, split_stride)
        members = [
            f"using Element = {c_type(self.element)};",
            *self.a.code("A"),
            *self.b.code("B"),
            f"using C = {self.gemm.c.code()};",
            constants(DEPTH=self.gemm.depth, TENSOR_CORES=self.precision != "fp32"),
            constants(SPLITS=splits, PER_SPLIT=self.gemm.per_split(splits)),
            constants(SPLIT_STRIDE=split_stride, POOL=self.pool, V=vector),
            constants(TILE_ROWS=tile.rows, TILE_COLUMNS=tile.columns, TILE_DEPTH=tile.depth),
            constants(WARPS_DOWN=tile.warps_down, STAGES=tile.stages, SHARED=tile.shared),
            constants(BATCH=_batch(arithmetic.loaded_words(vector), tile)),
            *arithmetic.members(),
        ]
        name = f"{self.precision} {tile}"
        blocks = self.blocks(tile)
        return Job(name, "conv.cu", "product", members, blocks, tile.shared, tile.resident)


def _batch(words: int, tile: Tile) -> int:
    """How many vectors' inputs an epilogue can hold in registers beside the sums."""
    spare = 256 // tile.resident - tile.rows * tile.columns // THREADS - 32
    return next(count for count in (4, 2, 1) if count == 1 or count * (words + 1) <= spare)
