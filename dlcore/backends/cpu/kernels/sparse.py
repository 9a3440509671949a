"""The weights' gradient behind max pooling, where at most one pixel in a window has any.

Each pooled value scales the one patch that won, and adds it to its own map's weights. The totals
of one or a few maps stay in registers, as vectors along the patch's runs; the patches come from a
band of the image in L1. That is one load for each multiply-add, but a quarter as many of them.
"""

import math

import numpy as np

from dlcore.backends.cpu.builder import INDEX, Index, Variable, View, unravel
from dlcore.backends.cpu.kernels.direct import batch_parts
from dlcore.backends.cpu.kernels.layer import Layer
from dlcore.backends.cpu.kernels.matmul import sum_parts
from dlcore.backends.cpu.kernels.move import copy_matrix, zero
from dlcore.backends.cpu.kernels.output import Output
from dlcore.backends.cpu.kernels.pool import Unpooling
from dlcore.backends.cpu.plan import Plan, even_size, extent
from dlcore.core.spec import FLOAT32, ceil_div, round_up

BAND_FLOATS = 5000  # most of L1


def cycles(k: Plan, layer: Layer, maps: Unpooling) -> float:
    down, across, length = layer.runs
    vectors = ceil_div(length, k.lanes)
    if across > 1 or vectors > k.target.registers - 3:
        return math.inf
    return math.prod(maps.values.shape) * (0.8 * down * vectors + 2)


def weight_gradient(k: Plan, layer: Layer, images: View, maps: Unpooling, out: Output) -> None:
    k.name = "sparse"
    pool, (_, height, width, _) = maps.window, maps.values.shape
    down, _, length = layer.runs
    padded_run, room = round_up(length, k.lanes), (k.target.registers - 3) * k.lanes
    runs = even_size(down, room // padded_run)  # of a patch, in one pass
    together = min(room // (runs * padded_run), 4)  # maps in one pass
    band = even_size(height, BAND_FLOATS // layer.patch_offset(pool.stride[0], 0))
    bands = ceil_div(height, band)
    parts, size = batch_parts(layer, bands)
    partial = k.shared(parts * layer.groups, layer.patch, layer.outs)
    rows, columns = np.indices(pool.size).reshape(2, -1) * np.reshape(pool.dilation, (2, 1))
    offset = k.table(layer.patch_offset(rows, columns - pool.before[1]))

    def rows_read(pooled: Index) -> Index:
        return (pooled - 1) * pool.stride[0] + pool.span[0]

    with k.stage(parts, layer.groups) as (part, group):
        padded = k.scratch(layer.image_rows(rows_read(band)), layer.padded_width, layer.ins)
        sums = k.scratch(layer.outs, down, padded_run)
        zero(k, sums, math.prod(sums.shape))
        with k.loop(extent(part * size, size, layer.batch * bands)) as turn:
            n, number = unravel(part * size + turn, (layer.batch, bands))
            top, count = number * band, extent(number * band, band, height)
            layer.load_padded(
                k, padded, images, n, group, top * pool.stride[0] - pool.before[0], rows_read(count)
            )
            for first_run, run_count in k.blocks(down, runs):
                patches = layer.patch_view(padded).at(first_run)
                places = [
                    (run, 0, at) for run in range(run_count) for at in range(0, padded_run, k.lanes)
                ]
                for first, channels in k.blocks(layer.outs, together):
                    totals = [
                        [Variable(k.constant(0, FLOAT32, k.lanes)) for _ in places]
                        for _ in range(channels)
                    ]
                    with k.loops(count, width) as (y, x):
                        window = patches.moved(
                            layer.patch_offset(y * pool.stride[0], x * pool.stride[1])
                        )
                        cell = (n, top + y, x, group * layer.outs + first)
                        for channel, line in enumerate(totals):
                            value = maps.values[cell].moved(channel).load().splat(k.lanes)
                            patch = window.moved(
                                offset(maps.places[cell].moved(channel).load().astype(INDEX))
                            )
                            for place, total in zip(places, line):
                                total.value = patch[place].load(k.lanes).fma(value, total.value)
                    for channel, line in enumerate(totals):
                        for (run, _, at), total in zip(places, line):
                            sums.at(first, first_run)[channel, run, at].add(total.value)
        with k.loop(down) as run:
            target = partial[part * layer.groups + group].at(run * length)
            copy_matrix(k, target, sums.transposed(1, 2, 0)[run], length, layer.outs)
    sum_parts(k, partial, out, layer.groups)
