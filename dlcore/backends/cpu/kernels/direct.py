"""Direct convolution: any window, stride, dilation and groups.

Think of each pixel's patch as a row of a matrix P that is never built. Then maps = P @ weights,
dP = dmaps @ weights.T and dweights = P.T @ dmaps. A task copies a band of one image into
scratch with its padding, so that a row of P is an offset from a table and a few contiguous runs.
"""

import numpy as np

from dlcore.backends.cpu.builder import View, unravel
from dlcore.backends.cpu.kernels.layer import Layer, Maps, load_maps
from dlcore.backends.cpu.kernels.matmul import pack_panels, sum_parts
from dlcore.backends.cpu.kernels.move import zero
from dlcore.backends.cpu.kernels.output import Output
from dlcore.backends.cpu.kernels.tile import Tile, product, store
from dlcore.backends.cpu.plan import Plan, even_size, extent, odd_lines
from dlcore.core.spec import ceil_div, round_up

BAND_FLOATS = 1 << 16  # of images and maps together: half of a small L2
SUMMED_PIXELS = 384  # at a time for the weights' gradient, so that a panel of maps stays in L1
SPACING = 16  # pixels between the rows of a tile that adds into overlapping patches
# The weights' gradient is summed in parts of the batch, chosen by shape alone.
MOST_PARTS = 16
PARTS_FLOATS = 1 << 21


def cycles(k: Plan, layer: Layer) -> float:
    """An estimate for the forward pass or either gradient."""
    step = Tile.choose(k, layer.pixels, layer.outs).cycles(layer.pixels, layer.outs)
    return layer.batch * layer.groups * step * (layer.patch + 6)


def batch_parts(layer: Layer, bands: int) -> tuple[int, int]:
    """How many parts the (image, band) pairs are summed in, and how many go to each."""
    weights = layer.groups * layer.patch * layer.outs
    pairs = layer.batch * bands
    size = ceil_div(pairs, max(1, min(MOST_PARTS, PARTS_FLOATS // weights)))
    return ceil_div(pairs, size), size


def forward(k: Plan, layer: Layer, images: View, weights: View, out: Output) -> None:
    """A tile's rows are pixels and its vectors are maps. Each panel passes over the band."""
    k.name = "direct"
    total = out.shape[1]
    tasks = ceil_div(k.wanted_tasks(cycles(k, layer)), layer.batch * layer.groups)
    row_floats = layer.patch_offset(1, 0) + layer.columns * layer.outs
    fitting = max(BAND_FLOATS // row_floats, ceil_div(96, layer.columns)) // out.window.stride[0]
    overlap = out.window.span[0] - out.window.stride[0]  # rows that two bands both compute
    band = even_size(total, max(fitting, 16 * overlap))
    tile = Tile.choose(k, out.rows_needed(band) * layer.columns, layer.outs)
    panels = ceil_div(layer.outs, tile.width)
    width = ceil_div(panels, ceil_div(tasks, ceil_div(total, band))) * tile.width
    band = min(band, ceil_div(total, ceil_div(tasks, ceil_div(layer.outs, width))))
    rows, bands = out.rows_needed(band), ceil_div(total, band)

    matrix = weights.reshaped(layer.patch, layer.groups, layer.outs).transposed(1, 0, 2)
    with k.preparing():
        packed = k.shared(layer.groups, panels, layer.patch, tile.width)
        with k.parallel(layer.groups, layer.patch, cycles=layer.outs / 2) as (group, row):
            pack_panels(k, tile, packed[group].at(0, row), matrix[group].at(row), 1, layer.outs)
    _, across, length = layer.runs
    step = packed.strides[2]
    run_strides = (across * length * step, length * step, step, 1)

    pixels = np.minimum(
        np.arange(round_up(rows * layer.columns, tile.rows)), rows * layer.columns - 1
    )
    offset = k.table(layer.patch_offset(*divmod(pixels, layer.columns)))
    grid = (layer.batch, layer.groups, bands, ceil_div(layer.outs, width))
    with k.parallel(*grid, cycles=cycles(k, layer) / np.prod(grid)) as (n, group, number, block):
        padded = k.scratch(layer.image_rows(rows), layer.padded_width, layer.ins)
        maps = k.scratch(len(pixels), odd_lines(width))
        count = extent(number * band, band, total)
        top = number * band * out.window.stride[0]
        layer.load_padded(k, padded, images, n, group, top, out.rows_needed(count))
        for first, channels in k.block(block, layer.outs, width):
            for panel, span in tile.panels(k, channels):
                b = packed[group, first // tile.width + panel].strided(
                    (*layer.runs, span), run_strides
                )
                with k.loop(out.rows_needed(count) * layer.columns, step=tile.rows) as pixel:
                    a = [
                        layer.patch_view(padded.moved(offset(pixel + i))) for i in range(tile.rows)
                    ]
                    corner = maps.at(pixel, panel * tile.width)
                    store(
                        k, [corner[i] for i in range(tile.rows)], product(k, a, b, span, layer.runs)
                    )
            grid_view = maps.strided(
                (rows, layer.columns, width), (layer.columns * maps.strides[0], *maps.strides)
            )
            out.write_maps(grid_view, n, number * band, count, group * layer.outs + first, channels)


def input_gradient(k: Plan, layer: Layer, maps: Maps, weights: View, out: Output) -> None:
    """A tile's rows are pixels and its vectors lie along a run, which it adds into the image.

    So no work goes on the zeros that a stride or padding would bring, and few channels still fill
    the vectors. The lanes past a run's end add zeros.
    """
    k.name = "direct"
    down, across, length = layer.runs
    tile = Tile.choose(k, layer.pixels, length)
    packed = k.shared(
        layer.groups, down * across, ceil_div(length, tile.width), layer.outs, tile.width
    )
    runs = weights.reshaped(down * across, length, layer.groups, layer.outs).transposed(2, 0, 3, 1)
    with k.parallel(layer.groups, down * across, cycles=length * layer.outs) as (group, run):
        pack_panels(k, tile, packed[group, run], runs[group, run], layer.outs, length)

    # A load that straddles a recent store stalls, so the rows of a tile are kept apart.
    spacing = even_size(ceil_div(layer.pixels, tile.rows), SPACING)
    pixels = np.arange(round_up(layer.pixels, spacing * tile.rows))
    height = max(layer.image_rows(layer.rows), layer.window.before[0] + layer.height)
    spare = height * layer.padded_width * layer.ins + k.lanes  # takes the tiles' unused rows
    offsets = layer.patch_offset(*divmod(pixels, layer.columns))
    offset = k.table(np.where(pixels < layer.pixels, offsets, spare))
    with k.parallel(
        layer.batch, layer.groups, cycles=layer.pixels * layer.patch * layer.outs / 16
    ) as (n, group):
        padded = k.scratch(
            height + layer.window.span[0] + 2 * k.lanes, layer.padded_width, layer.ins
        )
        grads = k.scratch(len(pixels), odd_lines(round_up(layer.outs, k.lanes)))
        zero(k, padded, spare)
        load_maps(k, grads, maps, n, 0, layer.rows, group * layer.outs, layer.outs)
        with (
            k.loop(len(pixels), step=spacing * tile.rows) as first,
            k.loops(down, across) as (i, j),
        ):
            for panel, span in tile.panels(k, length):
                b, run = (
                    packed[group, i * across + j, panel],
                    layer.patch_view(padded)[i, j, panel * tile.width],
                )
                with k.loop(first + spacing, first) as pixel:
                    a = [grads.at(pixel)[row * spacing] for row in range(tile.rows)]
                    totals = product(k, a, b, span, [layer.outs])
                    targets = [run.moved(offset(pixel + row * spacing)) for row in range(tile.rows)]
                    store(k, targets, totals, add=True)
        out.write_maps(
            padded.at(*layer.window.before), n, 0, layer.height, group * layer.ins, layer.ins
        )


def weight_gradient(k: Plan, layer: Layer, images: View, maps: Maps, out: Output) -> None:
    """A tile's rows are places in the patch, its vectors are maps, and its depth is the band."""
    k.name = "direct"
    tile = Tile.choose(k, layer.patch, layer.outs)
    band = even_size(layer.rows, SUMMED_PIXELS // layer.columns)
    bands = ceil_div(layer.rows, band)
    parts, size = batch_parts(layer, bands)
    blocks = ceil_div(k.wanted_tasks(cycles(k, layer)), parts * layer.groups)
    blocks = max(blocks, ceil_div(layer.patch * layer.outs, BAND_FLOATS))  # totals stay in L2
    width = ceil_div(ceil_div(layer.outs, tile.width), blocks) * tile.width
    places = np.minimum(np.arange(round_up(layer.patch, tile.rows)), layer.patch - 1)
    partial = k.shared(parts * layer.groups, len(places), odd_lines(round_up(layer.outs, k.lanes)))

    with k.stage(parts, layer.groups, ceil_div(layer.outs, width)) as (part, group, block):
        padded = k.scratch(layer.image_rows(band), layer.padded_width, layer.ins)
        grads = k.scratch(band * layer.columns, odd_lines(width))
        strides = layer.patch_view(padded).strides
        offset = k.table(np.dot(strides, np.unravel_index(places, layer.runs)))
        walk = padded.strided(
            (band, layer.columns), (layer.patch_offset(1, 0), layer.patch_offset(0, 1))
        )
        with k.loop(extent(part * size, size, layer.batch * bands)) as turn:
            n, number = unravel(part * size + turn, (layer.batch, bands))
            rows = extent(number * band, band, layer.rows)
            layer.load_padded(k, padded, images, n, group, number * band, rows)
            for first, channels in k.block(block, layer.outs, width):
                load_maps(
                    k, grads, maps, n, number * band, rows, group * layer.outs + first, channels
                )
                for panel, span in tile.panels(k, channels):
                    b = grads.at(0, panel * tile.width)
                    b = b.strided(
                        (band, layer.columns, span), (layer.columns * b.strides[0], *b.strides)
                    )
                    with k.loop(len(places), step=tile.rows) as place:
                        a = [walk.moved(offset(place + i)) for i in range(tile.rows)]
                        totals = product(k, a, b, span, [rows, layer.columns])
                        corner = partial[part * layer.groups + group].at(
                            place, first + panel * tile.width
                        )
                        store(k, [corner[i] for i in range(tile.rows)], totals, add=turn > 0)
    sum_parts(k, partial, out, layer.groups)
