"""Each of dlcore's operations in ONNX's operators.

A rule takes the writer, the operation, its node, and the same operation at the other batch size.
"""

import math
from functools import singledispatch
from typing import Any

import numpy as np

from dlcore.core.errors import InputError
from dlcore.core.graph import Node
from dlcore.core.op import Op
from dlcore.core.spec import BOOL, INT32
from dlcore.interop.onnx_writer import BATCHES, TO_NCHW, Writer
from dlcore.ops.conv import Conv, ConvInputGrad
from dlcore.ops.matmul import MatMul
from dlcore.ops.pointwise import Broadcast, Cast, Constant, Iota, Pointwise
from dlcore.ops.pool import AvgPool, MaxPool, Spans
from dlcore.ops.reduce import Reduce, WindowSum
from dlcore.ops.shape import Place, Reshape, Slice, Take, Transpose
from dlcore.ops.window import Window

POINTWISE = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "power": "Pow",
    "negative": "Neg", "abs": "Abs", "maximum": "Max", "minimum": "Min", "where": "Where",
    "floor": "Floor", "sqrt": "Sqrt", "exp": "Exp", "log": "Log", "sin": "Sin", "cos": "Cos",
    "tanh": "Tanh", "sigmoid": "Sigmoid", "relu": "Relu",
    "less": "Less", "less_equal": "LessOrEqual", "equal": "Equal", "not_equal": "Equal",
    "and": "And", "or": "Or", "xor": "Xor", "invert": "Not",
}  # fmt: skip
TO_OIHW = (3, 2, 0, 1)


def cannot_export(what: str) -> InputError:
    return InputError(f"cannot export the model: it uses {what}, which has no ONNX form here")


def _integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


@singledispatch
def translate(op: Op, w: Writer, node: Node, twin: Any) -> None:
    raise cannot_export(f"the operation {op.label}")


# Elements


@translate.register
def _pointwise(op: Pointwise, w: Writer, node: Node, twin: Pointwise) -> None:
    if op.name not in POINTWISE:
        raise cannot_export("random numbers" if op.name == "hash" else op.name)
    kind, last = POINTWISE[op.name], node.inputs[-1]
    if kind in ("And", "Or", "Xor", "Not") and last.spec.dtype != BOOL:
        kind = f"Bitwise{kind}"
    varying = [x for x in node.inputs if x not in w.known]
    nchw = any(map(w.is_nchw, varying)) and all(len(x.spec.shape) == 4 for x in varying)
    nchw = nchw and len(node.outputs[0].spec.shape) == 4
    if kind == "Sub" and last in w.known and last.spec.dtype.kind == "f":
        # Runtimes fold Add into a convolution, but not Sub: this lets all of batch norm vanish.
        kind, last = "Add", w.define(-w.known[last])
    result = w.node(kind, *(w.read(x, nchw) for x in (*node.inputs[:-1], last)))
    w.write(node.outputs[0], w.node("Not", result) if op.name == "not_equal" else result, nchw)


@translate.register
def _cast(op: Cast, w: Writer, node: Node, twin: Cast) -> None:
    nchw = w.is_nchw(node.inputs[0])
    w.write(node.outputs[0], w.cast(w.read(node.inputs[0], nchw), op.dtype), nchw)


@translate.register
def _constant(op: Constant, w: Writer, node: Node, twin: Constant) -> None:
    """One that differs with the batch, such as the divisor of a mean over it."""
    if op.value % 1 or (twin.value - op.value) % (BATCHES[1] - BATCHES[0]):
        raise cannot_export("a Python number that is computed from the batch size")
    count = w.node("Squeeze", w.lengths([op.value], [twin.value]))
    w.write(node.outputs[0], w.cast(count, op.dtype))


@translate.register
def _iota(op: Iota, w: Writer, node: Node, twin: Iota) -> None:
    shape = w.lengths(op.shape, twin.shape)
    count = w.node("ReduceProd", shape, keepdims=0)
    positions = w.node("Range", np.array(0, np.int64), count, np.array(1, np.int64))
    w.write(node.outputs[0], w.cast(w.node("Reshape", positions, shape), INT32))


@translate.register
def _broadcast(op: Broadcast, w: Writer, node: Node, twin: Broadcast) -> None:
    shape = w.lengths(op.shape, twin.shape)
    w.write(node.outputs[0], w.node("Expand", w.read(node.inputs[0]), shape))


# Shapes


@translate.register
def _reshape(op: Reshape, w: Writer, node: Node, twin: Reshape) -> None:
    lengths = [a if a == b else -1 for a, b in zip(op.shape, twin.shape)]
    shape = w.lengths(op.shape, twin.shape) if lengths.count(-1) > 1 else _integers(*lengths)
    w.write(node.outputs[0], w.node("Reshape", w.read(node.inputs[0]), shape))


@translate.register
def _transpose(op: Transpose, w: Writer, node: Node, twin: Transpose) -> None:
    w.write(node.outputs[0], w.transposed(node.inputs[0], op.axes))


def _stops(op: Slice) -> list[int]:
    """ONNX would count a stop of -1 from the end."""
    return [r.stop if r.stop >= 0 else -(2**31) for r in op.ranges]


@translate.register
def _slice(op: Slice, w: Writer, node: Node, twin: Slice) -> None:
    starts = w.lengths(*([r.start for r in each.ranges] for each in (op, twin)))
    stops = w.lengths(_stops(op), _stops(twin))
    axes, steps = _integers(*range(len(op.ranges))), _integers(*(r.step for r in op.ranges))
    w.write(node.outputs[0], w.node("Slice", w.read(node.inputs[0]), starts, stops, axes, steps))


def _margins(op: Place) -> list[int]:
    ranges = op.slices[0].ranges
    return [r.start for r in ranges] + [length - r.stop for r, length in zip(ranges, op.shape)]


@translate.register
def _place(op: Place, w: Writer, node: Node, twin: Place) -> None:
    """A forward pass places one input to pad it, and several to join them."""
    if len(node.inputs) == 1:
        margins = w.lengths(_margins(op), _margins(twin))
        w.write(node.outputs[0], w.node("Pad", w.read(node.inputs[0]), margins))
        return
    axis = next(axis for axis, r in enumerate(op.slices[1].ranges) if r.start)
    nchw = any(map(w.is_nchw, node.inputs))
    parts = [w.read(x, nchw) for x in node.inputs]
    axis = TO_NCHW.index(axis) if nchw else axis
    w.write(node.outputs[0], w.node("Concat", *parts, axis=axis), nchw)


@translate.register
def _take(op: Take, w: Writer, node: Node, twin: Take) -> None:
    w.write(node.outputs[0], w.node("Gather", *map(w.read, node.inputs)))


# Sums and products


@translate.register
def _reduce(op: Reduce, w: Writer, node: Node, twin: Reduce) -> None:
    nchw = w.is_nchw(node.inputs[0])
    axes = _integers(*(sorted(map(TO_NCHW.index, op.axes)) if nchw else op.axes))
    kind = f"Reduce{op.kind.title()}"
    w.write(node.outputs[0], w.node(kind, w.read(node.inputs[0], nchw), axes), nchw)


@translate.register
def _window_sum(op: WindowSum, w: Writer, node: Node, twin: WindowSum) -> None:
    (x,) = node.inputs
    nchw, length = w.is_nchw(x), x.spec.shape[-1]
    axis, margins = _integers(1 if nchw else -1), np.zeros((2, len(x.spec.shape)), np.int64)
    margins[:, axis] = op.size // 2
    padded = w.node("Pad", w.read(x, nchw), margins.ravel())
    ends = [(_integers(shift), _integers(shift + length)) for shift in range(op.size)]
    shifted = [w.node("Slice", padded, start, stop, axis) for start, stop in ends]
    w.write(node.outputs[0], w.node("Sum", *shifted), nchw)


@translate.register
def _matmul(op: MatMul, w: Writer, node: Node, twin: MatMul) -> None:
    sides = zip(node.inputs, (op.transpose_a, op.transpose_b))
    matrices = [w.transposed(x, (1, 0)) if is_turned else w.read(x) for x, is_turned in sides]
    w.write(node.outputs[0], w.node("MatMul", *matrices))


# Windows


def _geometry(window: Window) -> dict[str, Any]:
    return {
        "kernel_shape": window.size,
        "strides": window.stride,
        "pads": window.before + window.after,
        "dilations": window.dilation,
    }


@translate.register
def _conv(op: Conv, w: Writer, node: Node, twin: Conv) -> None:
    inputs = w.read(node.inputs[0], True), w.transposed(node.inputs[1], TO_OIHW)
    w.write(node.outputs[0], w.node("Conv", *inputs, group=op.groups, **_geometry(op.window)), True)


@translate.register
def _conv_transpose(op: ConvInputGrad, w: Writer, node: Node, twin: ConvInputGrad) -> None:
    window = op.conv.window
    axes = zip(window.padded(op.shape), window.span, window.stride)
    extra = [(length - span) % stride for length, span, stride in axes]
    inputs = w.read(node.inputs[0], True), w.transposed(node.inputs[1], TO_OIHW)
    settings = {"group": op.conv.groups, "output_padding": extra, **_geometry(window)}
    w.write(node.outputs[0], w.node("ConvTranspose", *inputs, **settings), True)


@translate.register
def _max_pool(op: MaxPool, w: Writer, node: Node, twin: MaxPool) -> None:
    images, geometry = w.read(node.inputs[0], True), _geometry(op.window)
    if max(geometry["pads"]) >= min(op.window.size):  # more than onnxruntime's pooling allows
        margins = _integers(0, 0, *op.window.before, 0, 0, *op.window.after)
        images = w.node("Pad", images, margins, np.array(-math.inf, node.specs[0].dtype))
        del geometry["pads"]
    w.write(node.outputs[0], w.node("MaxPool", images, **geometry), True)


def _regular(spans: Spans, length: int) -> tuple[int, int] | None:
    """The size and stride of an unpadded window that gives these spans, if there is one."""
    size, stride = spans[0][1], spans[1][0] if len(spans) > 1 else length
    starts = range(0, length - size + 1, stride or length)
    return (size, stride) if spans == tuple((i, i + size, size) for i in starts) else None


def _averages(spans: Spans, length: int, dtype: np.dtype) -> np.ndarray:
    """The means along one axis, as a matrix to multiply by."""
    matrix = np.zeros((len(spans), length), dtype)
    for row, (start, stop, divisor) in zip(matrix, spans):
        row[start:stop] = 1 / divisor
    return matrix


@translate.register
def _avg_pool(op: AvgPool, w: Writer, node: Node, twin: AvgPool) -> None:
    images, ((_, height, width, _), dtype) = w.read(node.inputs[0], True), node.specs[0]
    down, across = _regular(op.rows, height), _regular(op.columns, width)
    if down and across:
        size, strides = zip(down, across)
        means = w.node("AveragePool", images, kernel_shape=size, strides=strides)
    else:
        means = w.node("MatMul", images, _averages(op.columns, width, dtype).T)
        means = w.node("MatMul", _averages(op.rows, height, dtype), means)
    w.write(node.outputs[0], means, True)
