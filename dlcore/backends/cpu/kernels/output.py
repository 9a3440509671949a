"""Where a heavy kernel's results go: through the Chain's pooling and epilogue, while in cache."""

import math
from collections.abc import Callable, Sequence

from dlcore.backends.cpu.builder import Index, Val, Variable, View, where
from dlcore.backends.cpu.kernels.maps import Elements
from dlcore.backends.cpu.plan import Plan
from dlcore.core.op import Op
from dlcore.core.spec import FLOAT32, INT32, Shape
from dlcore.ops.fused import Chain
from dlcore.ops.window import Pair, Window

UNROLLED_TAPS = 3  # along each axis of a pooling window


def window_max(
    k: Plan, size: Pair, tap: Callable[[Index, Index], tuple[Val, Index]]
) -> tuple[Val, Val]:
    """The maximum and its place, where `tap(i, j)` gives a vector and its place.

    Places are floats meanwhile: LLVM would narrow integers to bytes, and repack every comparison.
    """
    first, place = tap(0, 0)
    best, places = Variable(first), Variable(k.index(place).astype(FLOAT32).splat(first.lanes))
    for i in k.each(size[0], size[0] if size[0] <= UNROLLED_TAPS else 1):
        for j in k.each(size[1], size[1] if size[1] <= UNROLLED_TAPS else 1):
            if isinstance(i, int) and isinstance(j, int) and i == j == 0:
                continue
            x, place = tap(i, j)
            wins = (x > best.value) | (x != x)
            best.value = where(wins, x, best.value)
            places.value = where(wins, k.index(place).astype(FLOAT32), places.value)
    return best.value, places.value.astype(INT32)


class Output:
    def __init__(
        self, k: Plan, chain: Chain, inputs: Sequence[View], outputs: Sequence[View]
    ) -> None:
        self.k = k
        self.operands = inputs[: chain.arity]  # the head's inputs
        self.shape = outputs[0].shape  # after any pooling
        self.is_pooled = chain.pool is not None
        self.window = chain.pool.window if chain.pool else Window((1, 1))
        self._result, self._places = outputs[0], outputs[-1]
        results, extra = outputs[: len(outputs) - self.is_pooled], inputs[chain.arity :]
        self._elements = chain.epilogue and Elements(k, chain.epilogue, extra, results)
        # What is worth prefetching: the full-size inputs, or else the result.
        full = [view for view in extra if view.shape == self.shape] or [self._result]
        self.streams = [view for view in full if view.dtype == FLOAT32]

    @classmethod
    def into(cls, k: Plan, view: View) -> "Output":
        """Plain stores, for a result that a later stage reads."""
        return cls(k, Chain(Op(), 0), [], [view])

    @property
    def cycles(self) -> float:
        """Roughly, for one element."""
        return self._elements.cycles if self._elements else 2 / self.k.lanes

    def write(self, index: Sequence[Index], value: Val) -> None:
        """Finish the elements that start at `index` and run along the last axis."""
        if self._elements:
            self._elements.compute(index, value.lanes, value)
        else:
            self._result[tuple(index)].store(value)

    def flat_tail(self, axis: int) -> Shape:
        """Make the axes from `axis` on into one, if the epilogue allows. Returns their shape.

        Vectors then run across pixels, which matters when there are few channels.
        """
        tail = self.shape[axis:]
        if self._elements and not self._elements.flatten(axis):
            return tail
        self.shape = (*self.shape[:axis], math.prod(tail))
        self._result = self._result.reshaped(*self.shape)
        return self.shape[axis:]

    def write_row(self, index: Sequence[Index], row: View, length: int) -> None:
        *outer, first = index
        for column, lanes in self.k.vectors(length):
            self.write((*outer, first + column), row.moved(column).load(lanes))

    def rows_needed(self, rows: Index) -> Index:
        """Rows of maps from which that many rows of the result come."""
        return (rows - 1) * self.window.stride[0] + self.window.span[0]

    def write_maps(
        self, maps: View, image: Index, top: Index, rows: Index, first: Index, channels: int
    ) -> None:
        """Finish `rows` rows from `top` on, given maps (row, column, channel) that start there.

        If they are to be pooled, the maps' channels must be padded to whole vectors.
        """
        k, window = self.k, self.window
        with k.loops(rows, self.shape[2]) as (y, x):
            pixel = (image, top + y, x)
            if not self.is_pooled:
                self.write_row((*pixel, first), maps[y, x], channels)
                return
            corner = maps.at(y * window.stride[0], x * window.stride[1])
            for channel, lanes in k.vectors(channels):

                def tap(i: Index, j: Index) -> tuple[Val, Index]:
                    at = corner.at(0, 0, channel)[i * window.dilation[0], j * window.dilation[1]]
                    return at.load(k.lanes), i * window.size[1] + j

                best, places = window_max(k, window.size, tap)
                self.write((*pixel, first + channel), best.resized(lanes))
                self._places[(*pixel, first + channel)].store(places.resized(lanes))
