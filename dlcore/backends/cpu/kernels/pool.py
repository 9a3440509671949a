"""Pooling and its gradients, a vector of channels at a time.

Tables worked out in Python say which pixels meet, so the loops hold no tests for the edges.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from dlcore.backends.cpu.builder import Index, Val, Variable, View, minimum, where
from dlcore.backends.cpu.kernels.output import Output, window_max
from dlcore.backends.cpu.plan import Plan
from dlcore.core.spec import FLOAT32, INT32
from dlcore.ops.pool import AvgPool, AvgPoolGrad, MaxPool, Spans, Unpool
from dlcore.ops.window import Window

NOWHERE = -(1 << 28)  # a tap that matches no place, whatever is added to it
LONGEST_PIECE = 256  # pixels that are added one after another
# Loads the vector of `lanes` channels from `channel` on, of one pixel.
Pixel = Callable[[Index, int], Val]


def _taps(window: Window, axis: int, length: int, count: int) -> list[list[tuple[int, int]]]:
    """For each window along an axis, the (tap, pixel) pairs that lie inside the image."""
    starts = (i * window.stride[axis] - window.before[axis] for i in range(count))
    pairs = (
        [(t, start + t * window.dilation[axis]) for t in range(window.size[axis])]
        for start in starts
    )
    return [[(tap, pixel) for tap, pixel in row if 0 <= pixel < length] for row in pairs]


def _filled(rows: Sequence[list[tuple[int, int]]], length: int) -> list[list[tuple[int, int]]]:
    """Rows made equal in length by repeating their last pair."""
    return [row + row[-1:] * (length - len(row)) for row in rows]


def max_pool(k: Plan, op: MaxPool) -> None:
    """A window at an edge reads its last real pixel again in place of the padding."""
    k.name = "max pool"
    (images,), (pooled, places), size = k.inputs, k.outputs, op.window.size
    down, across = (
        k.table(_filled(_taps(op.window, a, images.shape[1 + a], pooled.shape[1 + a]), size[a]))
        for a in range(2)
    )
    batch, height, width, channels = pooled.shape
    with k.parallel(batch, height, cycles=width * channels * math.prod(size) / 3) as (n, y):
        with k.loop(width) as x:
            for channel, lanes in k.vectors(channels):

                def tap(i: Index, j: Index) -> tuple[Val, Index]:
                    pixel = images[n, down(y, i, 1), across(x, j, 1), channel]
                    return pixel.load(lanes), down(y, i, 0) * size[1] + across(x, j, 0)

                best, place = window_max(k, size, tap)
                pooled[n, y, x, channel].store(best)
                places[n, y, x, channel].store(place)


class Unpooling:
    """Reads unpooled maps that are never stored: each pixel asks the windows that cover it."""

    def __init__(self, k: Plan, op: Unpool, values: View, places: View) -> None:
        self.k, self.values, self.places = k, values, places
        self.shape, self.window = op.shape, op.window
        self.tables, self.counts = [], []
        for axis, length in enumerate(op.shape[1:3]):
            covers: list[list[tuple[int, int]]] = [[] for _ in range(length)]
            for window, taps in enumerate(_taps(op.window, axis, length, values.shape[1 + axis])):
                for tap, pixel in taps:
                    covers[pixel].append((tap * (1 if axis else op.window.size[1]), window))
            most = max(map(len, covers))
            self.counts.append(most)
            self.tables.append(
                k.table([row + [(NOWHERE, 0)] * (most - len(row)) for row in covers])
            )

    def pixel(self, n: Index, y: Index, x: Index) -> Pixel:
        k, (down, across) = self.k, self.tables

        def window(i: Index, j: Index) -> tuple[View, View, Val]:
            index = (n, down(y, i, 1), across(x, j, 1))
            place = (down(y, i, 0) + across(x, j, 0)).astype(INT32)
            return self.values[index], self.places[index], place

        # The usual few windows are looked up once for all channels.
        few = math.prod(self.counts) <= 4
        known = [window(i, j) for i in range(self.counts[0]) for j in range(self.counts[1]) if few]

        def load(channel: Index, lanes: int) -> Val:
            def part(values: View, places: View, place: Val) -> Val:
                hit = places[channel].load(lanes).astype(INT32) == place
                return where(hit, values[channel].load(lanes), 0)

            if known:
                first, *others = (part(*found) for found in known)
                return sum(others, first)
            total = Variable(k.constant(0, FLOAT32, lanes))
            with k.loops(*self.counts) as (i, j):
                total.value += part(*window(i, j))
            return total.value

        return load


def unpool(k: Plan, op: Unpool, out: Output) -> None:
    k.name = "unpool"
    source = Unpooling(k, op, *out.operands)
    batch, height, width, channels = op.shape
    with k.parallel(batch, height, cycles=width * channels) as (n, y), k.loop(width) as x:
        load = source.pixel(n, y, x)
        for channel, lanes in k.vectors(channels):
            out.write((n, y, x, channel), load(channel, lanes))


@contextmanager
def _pieces(k: Plan, left: Index, right: Index, widest: int) -> Iterator[tuple[Index, Index]]:
    """A loop over (start, stop) of the pieces of a row, for boxes as long as a recording."""
    if widest <= LONGEST_PIECE:
        yield left, right
        return
    size = math.isqrt(widest)
    with k.loop(right, left, size) as start:
        yield start, minimum(start + size, right)


def _box_sums(
    k: Plan, out: Output, rows: Spans, columns: Spans, term: Callable[[Val, Index, Index], Val]
) -> None:
    (source,), (batch, height, width, channels) = out.operands, out.shape
    down, across = k.table(rows), k.table(columns)
    widest = max(stop - start for start, stop, _ in columns)
    cycles = math.prod(source.shape[1:]) / height + width * channels
    with k.parallel(batch, height, cycles=cycles) as (n, y), k.loop(width) as x:
        top, bottom, left, right = down(y, 0), down(y, 1), across(x, 0), across(x, 1)
        scale = 1 / (down(y, 2) * across(x, 2)).astype(FLOAT32)
        # Four vectors at a time hide the latency of adding.
        for first, length in k.blocks(channels, 4 * k.lanes):
            vectors = list(k.vectors(length, unroll=4))
            totals = [Variable(k.constant(0, FLOAT32, lanes)) for _, lanes in vectors]
            # Each piece of a row has its own total, so that a large box keeps its digits.
            with k.loop(bottom, top) as i, _pieces(k, left, right, widest) as (start, stop):
                partial = [Variable(k.constant(0, FLOAT32, lanes)) for _, lanes in vectors]
                with k.loop(stop, start) as j:
                    pixel = source[n, i, j, first]
                    for (channel, lanes), total in zip(vectors, partial):
                        total.value += term(pixel.moved(channel).load(lanes), i, j)
                for total, row in zip(totals, partial):
                    total.value += row.value
            for (channel, _), total in zip(vectors, totals):
                out.write((n, y, x, first + channel), total.value * scale)


def average(k: Plan, op: AvgPool, out: Output) -> None:
    k.name = "average pool"
    _box_sums(k, out, op.rows, op.columns, lambda value, i, j: value)


def average_gradient(k: Plan, op: AvgPoolGrad, out: Output) -> None:
    """The boxes that hold a pixel form a box of their own."""
    k.name = "average pool"

    def holders(spans: Spans, length: int) -> Spans:
        starts, stops, _ = zip(*spans)
        return tuple((bisect_right(stops, i), bisect_right(starts, i), 1) for i in range(length))

    down, across = k.table(op.pool.rows), k.table(op.pool.columns)

    def term(value: Val, i: Index, j: Index) -> Val:
        return value * (1 / (down(i, 2) * across(j, 2)).astype(FLOAT32))

    rows, columns = holders(op.pool.rows, op.shape[1]), holders(op.pool.columns, op.shape[2])
    _box_sums(k, out, rows, columns, term)
