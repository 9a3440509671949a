"""Fused pointwise code and reductions: one streaming pass, with vectors along the last axis."""

import math
from collections.abc import Sequence
from functools import reduce

from dlcore.backends.cpu.builder import Index, Val, Variable, View, unravel
from dlcore.backends.cpu.plan import Plan, even_size, extent
from dlcore.backends.cpu.vector_math import VectorMath
from dlcore.core.spec import FLOAT64, INT32, Shape, Spec, broadcast_strides, ceil_div, round_up
from dlcore.ops.fused import Map
from dlcore.ops.pointwise import Iota
from dlcore.ops.reduce import Reduce

# A long sum is split into parts by these two numbers alone, so its bits never depend on threads.
PART_ELEMENTS = 1 << 14
MOST_PARTS = 64
MOST_COLUMNS = 2048  # that a task sums at once: their totals stay in L1


class Elements:
    """A Map's inputs and results, all indexed by one shape."""

    def __init__(self, k: Plan, op: Map, inputs: Sequence[View], results: Sequence[View]) -> None:
        self.k, self.op = k, op
        shapes = [view.shape for view in (*inputs, *results)]
        shapes += [step.op.shape for step in op.steps if isinstance(step.op, Iota)]
        self.strides = {shape: broadcast_strides(shape, op.shape) for shape in shapes}
        self.shape = op.shape
        self._inputs, self._results = inputs, results

    @property
    def inputs(self) -> list[View]:
        return [view.strided(self.shape, self.strides[view.shape]) for view in self._inputs]

    @property
    def results(self) -> list[View]:
        return [view.strided(self.shape, self.strides[view.shape]) for view in self._results]

    def _merged(self, first: int) -> tuple[Shape, dict[Shape, Shape]]:
        """The shape and strides with neighbouring axes joined, from axis `first` on."""
        lengths: list[int] = []
        columns: list[Shape] = []  # for each axis, every operand's stride
        for length, column in list(zip(self.shape, zip(*self.strides.values())))[first:]:
            if length > 1 and columns and columns[-1] == tuple(length * s for s in column):
                lengths[-1], columns[-1] = lengths[-1] * length, column
            elif length > 1:
                lengths.append(length)
                columns.append(column)
        tails = zip(*columns or [(1,) * len(self.strides)])
        strides = {key: old[:first] + tail for (key, old), tail in zip(self.strides.items(), tails)}
        return self.shape[:first] + (tuple(lengths) or (1,)), strides

    def merge_axes(self) -> None:
        self.shape, self.strides = self._merged(0)

    def flatten(self, first: int) -> bool:
        """Join all axes from `first` on, if that is possible."""
        shape, strides = self._merged(first)
        if len(shape) == first + 1:
            self.shape, self.strides = shape, strides
        return len(shape) == first + 1

    def compute(self, index: Sequence[Index], lanes: int, *given: Val) -> list[Val]:
        """Compute and store `lanes` elements from `index` on. Returns the reductions' terms."""

        def position(shape: Shape) -> Val:
            strides = self.strides[shape]
            first = self.k.index(sum(i * stride for i, stride in zip(index, strides))).astype(INT32)
            return first + self.k.lane_numbers(lanes) if strides[-1] else first

        loaded = [view[tuple(index)].load(lanes, view.strides[-1]) for view in self.inputs]
        values = self.op.emit(VectorMath(self.k), [*given, *loaded], position)
        reductions = self.op.reductions
        for number, (view, value) in enumerate(zip(self.results, values)):
            if number not in reductions:
                view[tuple(index)].store(value.splat(lanes))
        return [values[number].splat(lanes) for number in reductions]

    @property
    def cycles(self) -> float:
        """Roughly, for one element."""
        return (len(self.op.steps) + 2 * len(self.inputs) + 2 * len(self.results)) / self.k.lanes


def map_kernel(k: Plan, op: Map) -> None:
    elements = Elements(k, op, k.inputs, k.outputs)
    elements.merge_axes()
    k.name = "reduce" if op.reductions else "pointwise"
    if op.reductions:
        Reduction(k, elements).emit()
        return
    *rows, columns = elements.shape
    size = k.share(math.prod(elements.shape), elements.cycles)
    size = even_size(columns, size + k.lanes, k.lanes)
    with k.parallel(*rows, ceil_div(columns, size), cycles=size * elements.cycles) as (*row, block):
        for first, length in k.block(block, columns, size):
            for column, lanes in k.vectors(length):
                elements.compute((*row, first + column), lanes)


class Reduction:
    """Totals are float64, which costs little beside the memory traffic and loses no digits."""

    def __init__(self, k: Plan, elements: Elements) -> None:
        self.k, self.elements = k, elements
        self.ops: list[Reduce] = list(elements.op.reductions.values())
        self.results = [elements.results[number] for number in elements.op.reductions]
        self.dtypes = [
            FLOAT64 if op.kind == "sum" and view.dtype.kind == "f" else view.dtype
            for op, view in zip(self.ops, self.results)
        ]
        *lengths, self.columns = elements.shape
        *strides, last = self.results[0].strides
        self.along_rows = last == 0  # the vectors' own axis is reduced
        self.is_summed = [stride == 0 for stride in strides]
        self.kept = [n for n, summed in zip(lengths, self.is_summed) if not summed]
        self.summed = [n for n, summed in zip(lengths, self.is_summed) if summed]

        terms = math.prod(self.summed)
        parts = min(
            ceil_div(math.prod(elements.shape), math.prod(self.kept) * PART_ELEMENTS), MOST_PARTS
        )
        most = self.columns * terms / parts + k.lanes if self.along_rows else MOST_COLUMNS
        self.width = even_size(self.columns, most, k.lanes)
        self.blocks = ceil_div(self.columns, self.width)
        self.depth = (
            ceil_div(terms, parts)
            if self.along_rows
            else max(ceil_div(terms, parts), min(terms, 64))
        )
        self.parts = ceil_div(terms, self.depth)

    def combine(self, number: int, a: Val, b: Val) -> Val:
        return self.ops[number].combine.formula(VectorMath(self.k), a, b)

    def emit(self) -> None:
        k, rows = self.k, math.prod(self.kept)
        pieces = self.parts * (self.blocks if self.along_rows else 1)
        width = 1 if self.along_rows else self.columns
        results = [view.reshaped(1, rows, width) for view in self.results]
        partial = (
            results
            if pieces == 1
            else [k.shared(pieces, rows, width, dtype=d) for d in self.dtypes]
        )
        cycles = self.depth * self.width * 2 * self.elements.cycles
        with k.parallel(rows, self.parts, self.blocks, cycles=cycles) as (row, part, block):
            piece = part * self.blocks + block if self.along_rows else part
            for first, length in k.block(block, self.columns, self.width):
                self._sum_part([view[piece, row] for view in partial], row, part, first, length)
        if pieces > 1:
            self._join(partial, results)

    def _index(self, row: Index, term: Index) -> list[Index]:
        kept, summed = iter(unravel(row, self.kept)), iter(unravel(term, self.summed))
        return [next(summed if is_summed else kept) for is_summed in self.is_summed]

    def _sum_part(
        self, targets: list[View], row: Index, part: Index, first: Index, length: int
    ) -> None:
        k = self.k
        # Along rows, all whole vectors share one total, and the last short one has its own.
        slots = min(length, k.lanes + length % k.lanes) if self.along_rows else length
        unroll = 4 if slots <= 4 * k.lanes else 1  # few totals stay in registers
        padded = round_up(slots, k.lanes)  # so that totals are whole registers
        totals = [k.local(Spec((padded,), dtype)) for dtype in self.dtypes]
        for slot, lanes in k.vectors(padded, unroll):
            for op, total in zip(self.ops, totals):
                total[slot].store(k.constant(op.identity(total.dtype), total.dtype, lanes))
        with k.loop(extent(part * self.depth, self.depth, math.prod(self.summed))) as term:
            index = self._index(row, part * self.depth + term)
            for column, lanes in k.vectors(length, 1 if self.along_rows else unroll):
                slot = column if not self.along_rows else 0 if lanes == k.lanes else slots - lanes
                terms = self.elements.compute((*index, first + column), lanes)
                for number, value in enumerate(terms):
                    total = totals[number][slot]
                    value = value.resized(k.lanes).astype(total.dtype)
                    total.store(self.combine(number, total.load(k.lanes), value))
        for number, (total, target) in enumerate(zip(totals, targets)):
            if self.along_rows:
                vectors = [total[slot].load(k.lanes) for slot in range(0, slots, k.lanes)]
                scalars = [vectors[i // k.lanes].lane(i % k.lanes) for i in range(slots)]
                target.store(reduce(lambda a, b: self.combine(number, a, b), scalars))
            else:
                for slot, lanes in k.vectors(slots, unroll):
                    target[first + slot].store(total[slot].load(k.lanes).resized(lanes))

    def _join(self, partial: list[View], results: list[View]) -> None:
        k = self.k
        pieces, size = partial[0].shape[0], math.prod(results[0].shape)
        with k.parallel(ceil_div(size, k.lanes), cycles=4 * pieces) as (block,):
            for start, lanes in k.block(block, size, k.lanes):
                for number, (source, result) in enumerate(zip(partial, results)):
                    total = Variable(source.moved(start).load(lanes))
                    with k.loop(pieces, 1) as piece:
                        total.value = self.combine(
                            number, total.value, source[piece].moved(start).load(lanes)
                        )
                    result.moved(start).store(total.value)
