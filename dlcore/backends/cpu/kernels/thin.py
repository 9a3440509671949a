"""The matrix product of very few rows, as in a dense layer at batch 1.

Each weight is used about once, so the time goes in reading them. A task owns a block of columns,
whose totals stay in L1, and streams several rows of b at once. It passes over the rows that a
multiplies by zero, which behind a ReLU is half of them or more.
"""

import math
from collections.abc import Callable
from functools import reduce
from operator import add, or_

from dlcore.backends.cpu.builder import INDEX, Val, Variable, View, unravel
from dlcore.backends.cpu.kernels.move import zero
from dlcore.backends.cpu.kernels.output import Output
from dlcore.backends.cpu.plan import LINE, Plan, even_size, extent
from dlcore.backends.threads import available_cores
from dlcore.core.spec import FLOAT32, INT32, ceil_div

MOST_ROWS = 4
MOST_DEPTH = 1 << 15  # a longer sum is better split into parts
FACTORS = 8  # elements of a that stay in registers
BLOCK_FLOATS = 4096
CACHED_FLOATS = 1 << 18  # weights that stay in L2 are read sooner from a packed copy


def suits(k: Plan, a: View, b: View) -> bool:
    if k.has_fixed_weights and math.prod(b.shape) <= CACHED_FLOATS:
        return False
    return a.shape[0] <= MOST_ROWS and a.shape[1] <= MOST_DEPTH and b.strides[1] == 1


def _negligible(k: Plan, b: View) -> Callable[[], Val]:
    """The factor whose products can be left out: 0, or NaN, which nothing equals.

    Zero times an infinite or NaN weight is NaN, so only weights known to be finite are skipped.
    """
    if not k.has_fixed_weights:
        return lambda: k.constant(math.nan, FLOAT32)
    (depth, columns), size = b.shape, ceil_div(b.shape[0], FACTORS)
    with k.preparing():
        found = k.shared(ceil_div(depth, size))
        with k.stage(*found.shape) as (part,):
            total = Variable(k.constant(0, FLOAT32, k.lanes))
            with k.loop(extent(part * size, size, depth)) as row:
                for column, lanes in k.vectors(columns):
                    total.value += b[part * size + row, column].load(lanes).resized(k.lanes) * 0
            found[part].store(reduce(add, map(total.value.lane, range(k.lanes))))
    return lambda: reduce(add, (found[part].load() for part in range(found.shape[0])))


def _list_needed(k: Plan, a: View, negligible: Val, needed: View) -> Val:
    """Write the places along the depth that count, with no branch to mispredict. How many?"""
    count = Variable(k.index(0))
    with k.loop(a.shape[1]) as place:
        counts = reduce(or_, (a[row, place].load() != negligible for row in range(a.shape[0])))
        needed[count.value].store(k.index(place))
        count.value += counts.astype(INDEX)
    return count.value


def product(k: Plan, a: View, b: View, out: Output) -> None:
    k.name = "thin matmul"
    (rows, depth), columns = a.shape, b.shape[1]
    negligible = _negligible(k, b)
    tasks = min(k.wanted_tasks(depth * columns / 4), available_cores())
    width = even_size(columns, min(BLOCK_FLOATS // rows, columns / tasks + LINE), LINE)
    with k.stage(ceil_div(columns, width)) as (block,):
        needed, totals = k.scratch(depth, dtype=INT32), k.scratch(rows, width)
        count = _list_needed(k, a, negligible(), needed)
        zero(k, totals, rows * width)
        for left, length in k.block(block, columns, width):
            for first, together in k.runs(count, FACTORS // rows):
                places = [needed[first + i].load().astype(INDEX) for i in range(together)]
                factors = [[a[r, p].load().splat(k.lanes) for p in places] for r in range(rows)]
                lines = [b[place, left] for place in places]
                for column, lanes in k.vectors(length):
                    weights = [line.moved(column).load(lanes).resized(k.lanes) for line in lines]
                    for row in range(rows):
                        total = weights[0] * factors[row][0]
                        for weight, factor in zip(weights[1:], factors[row][1:]):
                            total = weight.fma(factor, total)
                        totals[row, column].add(total)
            for row in range(rows):
                out.write_row((*unravel(row, out.shape[:-1]), left), totals[row], length)
