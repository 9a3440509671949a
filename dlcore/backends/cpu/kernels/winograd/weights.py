"""Taking weights to the points, and their gradient back. A filter's square stays in registers."""

import math

import numpy as np

from dlcore.backends.cpu.builder import View
from dlcore.backends.cpu.kernels.matmul import pack_panels
from dlcore.backends.cpu.kernels.output import Output
from dlcore.backends.cpu.kernels.tile import Tile
from dlcore.backends.cpu.kernels.winograd.tiling import Tiling
from dlcore.backends.cpu.kernels.winograd.toom_cook import transform
from dlcore.backends.cpu.plan import Plan, even_size, extent
from dlcore.core.spec import ceil_div, round_up, strides_of

ROWS = 16  # of the depth, packed and transformed at a time


def _transform_square(
    k: Plan, down: np.ndarray, across: np.ndarray, source: View, target: View
) -> None:
    """target = down @ source @ across.T, where each element is a vector."""
    columns = [
        transform(down, [source[i, j].load(k.lanes) for i in range(down.shape[1])])
        for j in range(across.shape[1])
    ]
    for i, row in enumerate(zip(*columns)):
        for j, value in enumerate(transform(across, row)):
            target[i, j].store(value)


def spread_weights(k: Plan, tiling: Tiling, tile: Tile, weights: View) -> View:
    """(group, row, column, depth, columns) as (group, point, point, panel, depth, columns)."""
    groups, *taps, depth, columns = weights.shape
    shape = (ceil_div(columns, tile.width), depth, tile.width)
    filters = tiling.at_points(k, groups, shape, strides_of(shape))
    size = even_size(depth, ROWS, k.lanes)
    cycles = math.prod(tiling.points) * size * columns / 2
    with k.parallel(groups, ceil_div(depth, size), cycles=cycles) as (group, block):
        packed = k.scratch(*taps, shape[0] + 1, size, tile.width)
        for first, rows in k.block(block, depth, size):
            with k.loops(*taps) as tap:
                pack_panels(k, tile, packed[tap], weights[(group, *tap)].at(first), rows, columns)
        floats = extent(block * size, size, depth) * tile.width
        with k.loop(shape[0]) as panel, k.loop(floats, step=k.lanes) as at:
            source, target = (
                packed.at(0, 0, panel, 0, at),
                filters[group].at(0, 0, panel, block * size, at),
            )
            _transform_square(
                k, tiling.down.of_weights(), tiling.across.of_weights(), source, target
            )
    return filters


def collect_weights(k: Plan, tiling: Tiling, sums: View, out: Output) -> None:
    """`sums` is (part * group, point, point, in, out). The parts are added in order."""
    layer, parts = tiling.layer, sums.shape[0] // tiling.layer.groups
    padded = round_up(layer.outs, k.lanes)
    cycles = math.prod(tiling.points) * layer.outs * (parts + 1) / 4
    with k.parallel(layer.groups, layer.ins, cycles=cycles) as (group, row):
        total, taps = sums[group].at(0, 0, row), k.scratch(*layer.window.size, padded)
        with k.loop(parts, 1) as part, k.loops(*tiling.points) as point:
            other = sums[part * layer.groups + group][point][row]
            with k.loop(padded, step=k.lanes) as column:
                total[point].moved(column).add(other[column].load(k.lanes))
        with k.loop(padded, step=k.lanes) as column:
            down, across = tiling.down.of_weights().T, tiling.across.of_weights().T
            _transform_square(k, down, across, total.moved(column), taps.moved(column))
        with k.loops(*layer.window.size) as tap:
            out.write_row((*tap, row, group * layer.outs), taps[tap], layer.outs)
