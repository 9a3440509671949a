"""Kernels that only move elements, and the copy with which others pack their operands."""

import math

from dlcore.backends.cpu.builder import INDEX, Index, Val, View, maximum, minimum, unravel
from dlcore.backends.cpu.kernels.output import Output
from dlcore.backends.cpu.plan import Plan, even_size, extent
from dlcore.core.spec import ceil_div, round_up
from dlcore.ops.reduce import WindowSum
from dlcore.ops.shape import Place, Slice, Take, TakeGrad, Transpose

TABLE_FLOATS = 1 << 16


def zero(k: Plan, row: View, length: int) -> None:
    for start, lanes in k.vectors(length):
        row.moved(start).store(k.constant(0, row.dtype, lanes))


def copy_row(k: Plan, target: View, source: View, length: int, pad: bool = False) -> None:
    """With `pad`, the last vector is stored whole, filled with zeros."""
    for start, lanes in k.vectors(length, unroll=4):
        vector = source.moved(start).load(lanes)
        target.moved(start).store(vector.resized(k.lanes) if pad else vector)


def _transposed(vectors: list[Val]) -> list[Val]:
    """Swap ever smaller squares across the diagonal: log2(n) shuffles for each vector."""
    size = len(vectors)
    half = size // 2
    while half:
        low = [size + i - half if i & half else i for i in range(size)]
        high = [size + i if i & half else i + half for i in range(size)]
        for row in (row for row in range(size) if not row & half):
            a, b = vectors[row], vectors[row + half]
            vectors[row], vectors[row + half] = a.shuffle(low, b), a.shuffle(high, b)
        half //= 2
    return vectors


def copy_matrix(
    k: Plan, target: View, source: View, rows: int, columns: int, pad: bool = False
) -> None:
    """Copy into contiguous rows, from a source that is contiguous along either axis."""
    if source.strides[1] == 1:
        with k.loop(rows) as row:
            copy_row(k, target[row], source[row], columns, pad)
        return
    side = k.lanes
    for left, width in k.blocks(columns, side):
        for top, height in k.blocks(rows, side):
            square = source.at(top, left)
            lines = [square[0, i].load(height).resized(side) for i in range(width)]
            lines += [k.constant(0, source.dtype, side)] * (side - width)
            corner = target.at(top, left)
            for row, line in enumerate(_transposed(lines)[:height]):
                corner[row].store(line if pad else line.resized(width))


def _merged(target: View, source: View) -> tuple[View, View]:
    """The same copy over as few axes as possible."""
    axes: list[tuple[int, int, int]] = [(1, 1, 1)]
    for length, to, of in zip(target.shape, target.strides, source.strides):
        if length > 1 and (axes[-1][0] == 1 or axes[-1][1:] == (to * length, of * length)):
            axes[-1] = (axes[-1][0] * length, to, of)
        elif length > 1:
            axes.append((length, to, of))
    shape, target_strides, source_strides = zip(*axes)
    return target.strided(shape, target_strides), source.strided(shape, source_strides)


def _copy_stage(k: Plan, target: View, source: View) -> None:
    target, source = _merged(target, source)
    *outer, columns = target.shape
    if target.strides[-1] == 1 and 1 in source.strides[:-1]:
        across = source.strides.index(1)
        order = [*(axis for axis in range(len(outer)) if axis != across), across, len(outer)]
        target, source = target.transposed(*order), source.transposed(*order)
        *outer, rows, _ = target.shape
        size = even_size(rows, 64, k.lanes)
        with k.parallel(*outer, ceil_div(rows, size), cycles=size * columns) as (*index, block):
            for top, height in k.block(block, rows, size):
                corner = (*index, top)
                matrices = [view.at(*corner)[(0,) * len(outer)] for view in (target, source)]
                copy_matrix(k, matrices[0], matrices[1], height, columns)
    elif target.strides[-1] == source.strides[-1] == 1:
        size = even_size(columns, 1 << 14, k.lanes)
        with k.parallel(*outer, ceil_div(columns, size), cycles=size / 2) as (*index, block):
            for start, length in k.block(block, columns, size):
                copy_row(k, target[(*index, start)], source[(*index, start)], length)
    else:
        with k.parallel(*outer, cycles=columns) as index, k.loop(columns) as column:
            target[(*index, column)].store(source[(*index, column)].load())


def gather(k: Plan, op: Slice | Transpose) -> None:
    """The offset is not in the code, so a loop over `x[i : i + n]` compiles once."""
    k.name = "copy"
    (whole,), (result,) = k.inputs, k.outputs
    offset, strides = op.layout(whole.shape)
    with k.moving(whole, offset) as source:
        _copy_stage(k, result, source.strided(result.shape, strides))


def place(k: Plan, op: Place) -> None:
    k.name = "copy"
    (result,), total = k.outputs, math.prod(op.shape)
    if sum(math.prod(part.shape) for part in k.inputs) < total:
        size = round_up(k.share(total, 0.25), k.lanes)
        with k.stage(ceil_div(total, size)) as (block,):
            for start, length in k.block(block, total, size):
                zero(k, result.moved(start), length)
    for where, part in zip(op.slices, k.inputs):
        offset, strides = where.layout(op.shape)
        with k.moving(result, offset) as target:
            _copy_stage(k, target.strided(part.shape, strides), part)


def clamped(index: Index, length: int) -> Index:
    return minimum(maximum(index, 0), length - 1)


def take(k: Plan, op: Take, out: Output) -> None:
    k.name = "take"
    table, rows = out.operands
    length = math.prod(table.shape[1:])
    inner = out.flat_tail(len(rows.shape))
    with k.parallel(*rows.shape, cycles=length * out.cycles + 50) as index:
        source = table[clamped(rows[index].load().astype(INDEX), table.shape[0])]
        with k.loops(*inner[:-1]) as middle:
            out.write_row((*index, *middle, 0), source.reshaped(*inner)[middle], inner[-1])


def take_gradient(k: Plan, op: TakeGrad, out: Output) -> None:
    """A task keeps some of the table's rows in L2, and adds their gradients in order."""
    k.name = "take"
    grads, rows = out.operands
    count, length = math.prod(rows.shape), math.prod(op.shape[1:])
    size = even_size(op.shape[0], min(TABLE_FLOATS / length, k.share(op.shape[0], length)))
    inner = out.flat_tail(1) if len(op.shape) > 1 else ()
    with k.stage(ceil_div(op.shape[0], size)) as (block,):
        totals = k.scratch(size, length)
        zero(k, totals, size * length)
        with k.loop(count) as i:
            row = clamped(rows.moved(i).load().astype(INDEX), op.shape[0]) - block * size
            with k.when((row >= 0) & (row < size)):
                source, total = grads.moved(i * length), totals[row]
                for column, lanes in k.vectors(length):
                    total[column].add(source.moved(column).load(lanes))
        with k.loops(extent(block * size, size, op.shape[0]), *inner[:-1]) as (row, *middle):
            start = (block * size + row, *middle, 0)[: 1 + len(inner)]
            out.write_row(start, totals[row].reshaped(*inner)[tuple(middle)], math.prod(inner[-1:]))


def window_sum(k: Plan, op: WindowSum, out: Output) -> None:
    """Rows are laid in scratch with zeros between them, so that every shift is a plain load.

    Many rows are copied before any is read: a load that straddles two recent stores stalls.
    """
    k.name = "window sum"
    (x,), reach = out.operands, op.size // 2
    *outer, length = x.shape
    count = math.prod(outer)
    size = even_size(count, 2048 // length + 2)
    with k.parallel(ceil_div(count, size), cycles=size * length * (out.cycles + 1)) as (block,):
        padded = k.scratch(size, round_up(length, k.lanes) + 2 * reach)
        rows = extent(block * size, size, count)
        with k.loop(rows) as row:
            zero(k, padded[row], reach)
            zero(k, padded[row, reach + length], reach)
            copy_row(k, padded[row, reach], x.reshaped(count, length)[block * size + row], length)
        with k.loop(rows) as row:
            index = unravel(block * size + row, outer)
            for start, lanes in k.vectors(length):
                terms = [padded[row, start].moved(shift).load(k.lanes) for shift in range(op.size)]
                out.write((*index, start), sum(terms[1:], terms[0]).resized(lanes))
