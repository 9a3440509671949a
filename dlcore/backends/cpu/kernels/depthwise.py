"""Convolution with one channel to a group. No sum runs over channels, so they fill the vectors.

A few multiply-adds for each element leave it bound by memory; a band of the image stays in L2.
"""

from dataclasses import replace

from dlcore.backends.cpu.builder import Index, Variable, View, unravel
from dlcore.backends.cpu.kernels.direct import BAND_FLOATS, batch_parts
from dlcore.backends.cpu.kernels.layer import Layer, Maps
from dlcore.backends.cpu.kernels.matmul import sum_parts
from dlcore.backends.cpu.kernels.move import zero
from dlcore.backends.cpu.kernels.output import Output
from dlcore.backends.cpu.plan import Plan, even_size, extent
from dlcore.core.spec import FLOAT32, ceil_div

PIXELS = 4  # that share each load of a weight


def _as_one_group(k: Plan, layer: Layer) -> Layer:
    k.name = "depthwise"
    return replace(layer, groups=1, ins=layer.groups, outs=layer.groups)


def _taps(layer: Layer, padded: View, y: Index, x: Index, channel: Index) -> View:
    """(row, column) of the window of one pixel of the maps."""
    strides = [d * stride for d, stride in zip(layer.window.dilation, padded.strides)]
    return padded.moved(layer.patch_offset(y, x) + channel).strided(layer.window.size, strides)


def forward(k: Plan, layer: Layer, images: View, weights: View, out: Output) -> None:
    layer = _as_one_group(k, layer)
    total, (down, across) = out.shape[1], layer.window.size
    band = even_size(total, BAND_FLOATS // 2 // layer.patch_offset(out.window.stride[0], 0))
    rows = out.rows_needed(band)
    cycles = rows * layer.columns * layer.patch / k.lanes
    with k.parallel(layer.batch, ceil_div(total, band), cycles=cycles) as (n, number):
        padded = k.scratch(layer.image_rows(rows), layer.padded_width, layer.ins)
        maps = k.scratch(rows, layer.columns, layer.outs)
        count = extent(number * band, band, total)
        layer.load_padded(
            k, padded, images, n, 0, number * band * out.window.stride[0], out.rows_needed(count)
        )
        with k.loop(out.rows_needed(count)) as y:
            for x, pixels in k.blocks(layer.columns, PIXELS):
                for channel, lanes in k.vectors(layer.outs):
                    totals = [Variable(k.constant(0, FLOAT32, lanes)) for _ in range(pixels)]
                    taps = _taps(layer, padded, y, x, channel)
                    with k.loop(down) as i:
                        for j in k.each(across, min(across, 7)):
                            weight = weights[i, j, 0, channel].load(lanes)
                            for pixel, each in enumerate(totals):
                                tap = taps[i, j].moved(layer.patch_offset(0, pixel))
                                each.value = tap.load(lanes).fma(weight, each.value)
                    for pixel, each in enumerate(totals):
                        maps.at(y, x, channel)[0, pixel].store(each.value)
        out.write_maps(maps, n, number * band, count, 0, layer.outs)


def input_gradient(k: Plan, layer: Layer, maps: Maps, weights: View, out: Output) -> None:
    layer = _as_one_group(k, layer)
    down, across = layer.window.size
    height = max(layer.image_rows(layer.rows), layer.window.before[0] + layer.height)
    with k.parallel(layer.batch, cycles=layer.pixels * layer.patch / 4) as (n,):
        padded = k.scratch(height, layer.padded_width, layer.ins)
        zero(k, padded, height * padded.strides[0])
        with k.loops(layer.rows, layer.columns) as (y, x):
            load = maps.pixel(n, y, x)
            for channel, lanes in k.vectors(layer.outs):
                grad, taps = load(channel, lanes), _taps(layer, padded, y, x, channel)
                for i in k.each(down, 3):
                    for j in k.each(across, min(across, 7)):
                        taps[i, j].add(grad * weights[i, j, 0, channel].load(lanes))
        out.write_maps(padded.at(*layer.window.before), n, 0, layer.height, 0, layer.ins)


def weight_gradient(k: Plan, layer: Layer, images: View, maps: Maps, out: Output) -> None:
    """The totals of up to three rows of the window stay in registers over a row of maps."""
    band = even_size(layer.rows, BAND_FLOATS // 2 // (layer.groups * layer.patch_offset(1, 0)))
    bands = ceil_div(layer.rows, band)
    parts, size = batch_parts(layer, bands)
    layer = _as_one_group(k, layer)
    down, across = layer.window.size
    partial = k.shared(parts, down * across, layer.outs)
    with k.stage(parts) as (part,):
        padded = k.scratch(layer.image_rows(band), layer.padded_width, layer.ins)
        zero(k, partial[part], down * across * layer.outs)
        with k.loop(extent(part * size, size, layer.batch * bands)) as turn:
            n, number = unravel(part * size + turn, (layer.batch, bands))
            rows = extent(number * band, band, layer.rows)
            layer.load_padded(k, padded, images, n, 0, number * band, rows)
            with k.loop(rows) as y:
                for channel, lanes in k.vectors(layer.outs):
                    for top, count in k.blocks(down, max(12 // across, 1)):
                        places = [(i, j) for i in range(count) for j in range(across)]
                        totals = [Variable(k.constant(0, FLOAT32, lanes)) for _ in places]
                        with k.loop(layer.columns) as x:
                            grad = maps.pixel(n, number * band + y, x)(channel, lanes)
                            taps = _taps(layer, padded, y, x, channel).at(top)
                            for place, total in zip(places, totals):
                                total.value = taps[place].load(lanes).fma(grad, total.value)
                        for (i, j), total in zip(places, totals):
                            partial[part, top * across, channel].moved(
                                (i * across + j) * layer.outs
                            ).add(total.value)
    sum_parts(k, partial, out)
