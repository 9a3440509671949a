"""The matrix product.

A task owns a block of the result, which it keeps in L2. It takes the depth a slab at a time,
packing that slab of b into panels, and finishes the block through the epilogue. So a dense
layer's gradient goes from cache straight into the optimizer's update.
"""

import math

from dlcore.backends.cpu.builder import Index, Variable, View, unravel
from dlcore.backends.cpu.kernels.move import copy_matrix, copy_row
from dlcore.backends.cpu.kernels.output import Output
from dlcore.backends.cpu.kernels.tile import Tile, multiply
from dlcore.backends.cpu.plan import Plan, even_size, extent, odd_lines, wanted_tasks
from dlcore.core.spec import ceil_div, round_up
from dlcore.ops.matmul import MatMul

SLAB = 256  # of the depth: a panel then takes half of L1
BLOCK_FLOATS = 1 << 15  # of the result, and of a packed slab: each a quarter of a small L2
MOST_ROWS = 192
# A small result with a long depth is summed in parts, chosen by shape alone.
MOST_PARTS = 16


def matmul(k: Plan, op: MatMul, out: Output) -> None:
    a, b = out.operands
    a = a.transposed(1, 0) if op.transpose_a else a
    b = b.transposed(1, 0) if op.transpose_b else b
    matrix_product(k, a, b, out)


def _block_size(tile: Tile, rows: int, columns: int, slab: int, tasks: int) -> tuple[int, int]:
    """Split columns first: splitting rows makes several tasks pack the same part of b."""
    height = even_size(rows, MOST_ROWS, tile.rows)
    panels = ceil_div(columns, tile.width)
    across = ceil_div(panels, max(BLOCK_FLOATS // max(height, slab) // tile.width, 1))
    across = min(max(across, ceil_div(tasks, ceil_div(rows, height))), panels)
    width = ceil_div(panels, across) * tile.width
    down = ceil_div(tasks, ceil_div(columns, width))
    return min(
        height, even_size(rows, max(ceil_div(rows, down) + tile.rows - 1, 24), tile.rows)
    ), width


def matrix_product(k: Plan, a: View, b: View, out: Output) -> None:
    """a (rows, depth) @ b (depth, columns). The result's leading axes may be several."""
    k.name = "matmul"
    (rows, depth), columns = a.shape, b.shape[1]
    tile = Tile.choose(k, rows, columns)
    slab = even_size(depth, SLAB if rows > tile.rows else 32, 8)
    slabs = ceil_div(depth, slab)
    parts = max(1, min(MOST_PARTS, depth // (4 * SLAB), 8 * BLOCK_FLOATS // (rows * columns)))
    span = ceil_div(slabs, parts)
    parts = ceil_div(slabs, span)
    tasks = wanted_tasks(tile.cycles(rows, columns) * depth / 8)
    height, width = _block_size(tile, rows, columns, slab, ceil_div(tasks, parts))
    partial = k.shared(parts, rows, round_up(columns, k.lanes)) if parts > 1 else None

    with k.stage(parts, ceil_div(rows, height), ceil_div(columns, width)) as (part, down, across):
        top = down * height
        count = extent(top, height, rows)
        block = k.scratch(height, odd_lines(width))
        panels = k.scratch(width // tile.width, slab, tile.width)
        packed = k.scratch(slab, odd_lines(height))
        for left, length in k.block(across, columns, width):
            with k.loop(extent(part * span, span, slabs)) as number:
                for first, thickness in k.block(part * span + number, depth, slab):
                    lines, is_padded = a.at(top, first), rows % tile.rows == 0
                    if a.strides[1] != 1:
                        _pack_transposed(k, packed, a.at(0, first), down, height, thickness)
                        lines, is_padded = packed.transposed(1, 0), True
                    source = b.at(first, left)
                    if rows <= tile.rows and b.strides[1] == 1 and length % k.lanes == 0:
                        right = tile.split(source)  # each element is used once: packing cannot pay
                    else:
                        right = panels
                        pack_panels(k, tile, panels, source, thickness, length)
                    add = number > 0 if span > 1 else False
                    multiply(
                        k, tile, lines, right, block, (count, length, thickness), add, is_padded
                    )
            with k.loop(count) as row:
                if partial:
                    copy_row(k, partial[part, top + row, left], block[row], length, pad=True)
                else:
                    out.write_row((*unravel(top + row, out.shape[:-1]), left), block[row], length)
    if partial:
        sum_parts(k, partial, out)


def _pack_transposed(k: Plan, packed: View, a: View, block: Index, height: int, depth: int) -> None:
    """Rows of a transposed matrix lie a large stride apart, and would evict each other."""
    for top, count in k.block(block, a.shape[0], height):
        copy_matrix(k, packed, a.at(top).transposed(1, 0), depth, count)


def pack_panels(k: Plan, tile: Tile, panels: View, source: View, depth: int, columns: int) -> None:
    """source (depth, columns) into (panel, depth, columns), reading memory in its own order."""
    rows = 1 if source.strides[1] == 1 else depth
    with k.loop(depth, step=rows) as row:
        whole, rest = divmod(columns, tile.width)
        for panel in k.each(whole, 1):
            copy_matrix(
                k, panels[panel].at(row), source.at(row, panel * tile.width), rows, tile.width
            )
        if rest:
            copy_matrix(
                k, panels[whole].at(row), source.at(row, whole * tile.width), rows, rest, pad=True
            )


def sum_parts(k: Plan, partial: View, out: Output, groups: int = 1) -> None:
    """Add partial results (part * group, row, column) in order, and finish them."""
    parts, rows = partial.shape[0] // groups, math.prod(out.shape[:-1])
    columns = out.shape[-1] // groups
    with k.parallel(groups, rows, cycles=columns * (parts / 4 + out.cycles)) as (group, row):
        index = unravel(row, out.shape[:-1])
        for column, lanes in k.vectors(columns):
            total = Variable(partial[group, row, column].load(lanes, partial.strides[2]))
            with k.loop(parts, 1) as part:
                total.value += partial[part * groups + group, row, column].load(
                    lanes, partial.strides[2]
                )
            out.write((*index, group * columns + column), total.value)
