"""The forward pass with a different image in each lane, for maps too few to fill a vector.

A tile's rows are maps, whose weights are broadcast, and its vectors are neighbouring pixels. A
task transposes a band of its images on the way in, and of their maps on the way out; both bands
stay in L1 if the rows are short.
"""

import math

from dlcore.backends.cpu.builder import Index, View
from dlcore.backends.cpu.kernels.layer import Layer
from dlcore.backends.cpu.kernels.move import copy_matrix, zero
from dlcore.backends.cpu.kernels.output import Output
from dlcore.backends.cpu.kernels.tile import Tile, product
from dlcore.backends.cpu.plan import Plan, even_size, extent, odd_lines
from dlcore.core.spec import ceil_div

BAND_FLOATS = 6000  # of maps
TRANSPOSING = 3  # cycles for a vector


def cycles(k: Plan, layer: Layer) -> float:
    if layer.groups > 1:
        return math.inf
    width = layer.columns * k.lanes
    row = Tile.choose(k, layer.outs, width).cycles(layer.outs, width) * (layer.patch + 4)
    moved = 2 * layer.height * layer.width * layer.ins + layer.pixels * layer.outs
    return ceil_div(layer.batch, k.lanes) * (layer.rows * row + TRANSPOSING * moved)


def forward(k: Plan, layer: Layer, images: View, weights: View, out: Output) -> None:
    k.name = "batch in lanes"
    total, step = out.shape[1], out.window.stride[0]
    line = layer.columns * layer.outs
    overlap = out.window.span[0] - step  # rows that two bands both compute
    band = even_size(total, max(BAND_FLOATS // (line * k.lanes * step), 8 * overlap))
    rows, grid = out.rows_needed(band), (ceil_div(layer.batch, k.lanes), ceil_div(total, band))
    with k.parallel(*grid, cycles=cycles(k, layer) / math.prod(grid)) as (block, number):
        padded = k.scratch(layer.image_rows(rows), layer.padded_width * layer.ins, k.lanes)
        maps = k.scratch(rows, layer.columns, layer.outs, k.lanes)
        apart = k.scratch(k.lanes, odd_lines(rows * line))
        count = extent(number * band, band, total)
        for first, size in k.block(block, layer.batch, k.lanes):
            _load(k, layer, padded, images.at(first), size, number * band * step)
        with k.loop(out.rows_needed(count)) as y:
            _multiply_row(k, layer, padded.at(y * layer.window.stride[0]), weights, maps[y])
        together = maps.strided((k.lanes, rows * line), (1, k.lanes))
        copy_matrix(k, apart, together, k.lanes, rows * line)
        with k.loop(extent(block * k.lanes, k.lanes, layer.batch)) as lane:
            own = apart[lane].reshaped(rows, layer.columns, layer.outs)
            out.write_maps(own, block * k.lanes + lane, number * band, count, 0, layer.outs)


def _load(k: Plan, layer: Layer, padded: View, images: View, size: int, top: Index) -> None:
    """Rows of `size` images, for maps from row `top` on, into (row, column and channel, image)."""
    (above, left), length = layer.window.before, layer.width * layer.ins
    zero(k, padded, math.prod(padded.shape))
    with k.loop(padded.shape[0]) as row:
        y = k.index(top * layer.window.stride[0] + row - above)
        with k.when((y >= 0) & (y < layer.height)):
            source = images[0, y].strided((length, size), (1, images.strides[0]))
            copy_matrix(k, padded[row].at(left * layer.ins), source, length, size, pad=True)


def _multiply_row(k: Plan, layer: Layer, padded: View, weights: View, maps: View) -> None:
    tile, pixel = Tile.choose(k, layer.outs, layer.columns * k.lanes), layer.patch_offset(0, 1)
    image = padded.strided(layer.runs, (padded.strides[0], layer.ins * k.lanes))
    strides = (*layer.patch_view(image).strides[:2], k.lanes, pixel)
    filters = weights.reshaped(*layer.runs, layer.outs).transposed(3, 0, 1, 2)
    for first, channels in k.blocks(layer.outs, tile.rows):
        for x, pixels in k.blocks(layer.columns, tile.vectors):
            a = [filters.at(first)[channel] for channel in range(channels)]
            b = padded.moved(x * pixel * k.lanes).strided((*layer.runs, pixels * k.lanes), strides)
            corner = maps.at(x, first)
            for channel, totals in enumerate(product(k, a, b, pixels * k.lanes, layer.runs)):
                for column, total in enumerate(totals):
                    corner[column, channel].store(total)
