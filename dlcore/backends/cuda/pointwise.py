"""Jobs for kernels/pointwise.cu: Maps, pooling, sampling and copies, each with its epilogue."""

import bisect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from dlcore.backends.cuda.job import THREADS, Arithmetic, Job, block, constants
from dlcore.backends.cuda.parts import Gather, Part, SumParts
from dlcore.core.spec import FLOAT32, Shape, Spec, ceil_div
from dlcore.ops.fused import Chain
from dlcore.ops.image import Sample
from dlcore.ops.pointwise import Pointwise
from dlcore.ops.pool import AvgPool, AvgPoolGrad, MaxPool, Spans, Unpool
from dlcore.ops.reduce import WindowSum
from dlcore.ops.shape import Place, Take, TakeGrad
from dlcore.ops.window import Window

Specs = tuple[Spec, ...]


@dataclass
class Head:
    """What comes before an epilogue: a function from kernels/, and what it asks of the job."""

    file: str
    function: str
    members: list[str]
    run: int  # its vectors' length must divide this; 0 allows any
    moves: bool = False  # whether its result has its first input's dtype, and not float32
    body: list[str] | None = None  # of `head`, if that is more than a call of `function`


def _sizes(images: Shape, maps: Shape) -> str:
    return constants(H=images[1], W=images[2], C=images[3], OUT_H=maps[1], OUT_W=maps[2])


def _window(window: Window) -> list[str]:
    pairs = {"SIZE": window.size, "STRIDE": window.stride, "DILATION": window.dilation}
    numbers = {f"{name}_{axis}": n for name, pair in pairs.items() for axis, n in zip("YX", pair)}
    (top, left), padded = window.before, any(window.before + window.after)
    return [constants(**numbers), constants(TOP=top, LEFT=left, PADDED=padded)]


def _max_pool(op: MaxPool, inputs: Specs, shape: Shape) -> Head:
    members = [_sizes(inputs[0].shape, shape), *_window(op.window)]
    return Head("pool.cu", "max_pool", members, shape[3])


def _unpool(op: Unpool, inputs: Specs, shape: Shape) -> Head:
    members = [_sizes(shape, inputs[0].shape), *_window(op.window)]
    return Head("pool.cu", "unpool", members, shape[3])


def _table(name: str, spans: Iterable[tuple[int, int, int]]) -> list[str]:
    entries = ", ".join(f"{{{first}, {last}, {divisor}}}" for first, last, divisor in spans)
    lines = [f"static const Span spans[] = {{{entries}}};", "return spans[n];"]
    return block(f"static DEV Span {name}(int n)", lines)


def _covers(spans: Spans, length: int) -> list[tuple[int, int, int]]:
    """For each position, the run of spans that hold it."""
    firsts, lasts, _ = zip(*spans)
    return [(bisect.bisect(lasts, n), bisect.bisect(firsts, n), 1) for n in range(length)]


def _avg_pool(op: AvgPool, inputs: Specs, shape: Shape) -> Head:
    tables = _table("rows", op.rows) + _table("columns", op.columns)
    return Head("pool.cu", "avg_pool", [_sizes(inputs[0].shape, shape), *tables], shape[3])


def _avg_pool_grad(op: AvgPoolGrad, inputs: Specs, shape: Shape) -> Head:
    members = [_sizes(shape, inputs[0].shape)]
    for name, spans, length in zip(("rows", "columns"), (op.pool.rows, op.pool.columns), shape[1:]):
        members += _table(name, spans) + _table(f"{name}_over", _covers(spans, length))
    return Head("pool.cu", "avg_pool_grad", members, shape[3])


def _window_sum(op: WindowSum, inputs: Specs, shape: Shape) -> Head:
    return Head("pool.cu", "window_sum", [constants(C=shape[-1], REACH=op.size // 2)], shape[-1])


def _sample(op: Sample, inputs: Specs, shape: Shape) -> Head:
    images = inputs[0].shape
    options = constants(COUNT=images[0], CLAMP=op.clamp, SHIFTED=len(inputs) == 4)
    return Head("sample.cu", "sample", [_sizes(images, shape), options], shape[3])


def _gather(op: Gather, inputs: Specs, shape: Shape) -> Head:
    members = [
        f"using Source = {op.source.code()};",
        f"static constexpr int RUN = smaller(+V, {math.gcd(op.source.run() or 1, 8)});",
    ]
    return Head("copy.cu", "gather", members, 0, moves=True)


def _place(op: Place, inputs: Specs, shape: Shape) -> Head:
    body, run = ["decltype(load<V>(x0)) values = {};"], shape[-1] if shape else 1
    for n, part in enumerate(op.slices):
        axes = list(zip(shape, part.ranges))[::-1]
        ranges = ", ".join(f"Range<{size}, {r.start}, {r.step}, {len(r)}>" for size, r in axes)
        body.append(f"place_slice<{ranges}>(values, x{n}, i);")
        for last in part.ranges[-1:]:
            run = math.gcd(run, last.start, len(last)) if last.step == 1 else 1
    return Head("copy.cu", "place", [], run, moves=True, body=[*body, "return values;"])


def _take(op: Take, inputs: Specs, shape: Shape) -> Head:
    rows, width = inputs[0].shape[0], math.prod(inputs[0].shape[1:])
    return Head("copy.cu", "take", [constants(ROWS=rows, WIDTH=width)], width, moves=True)


def _take_grad(op: TakeGrad, inputs: Specs, shape: Shape) -> Head:
    width = math.prod(shape[1:])
    members = [constants(ROWS=shape[0], WIDTH=width, COUNT=inputs[1].size)]
    return Head("copy.cu", "take_grad", members, width)


def _sum_parts(op: SumParts, inputs: Specs, shape: Shape) -> Head:
    return Head("copy.cu", "sum_parts", [constants(PARTS=inputs[0].shape[0])], 0)


def _relu(op: Pointwise, inputs: Specs, shape: Shape) -> Head:
    return Head("relu.cu", op.name, [], 0)


HEADS: dict[type, Callable[[Any, Specs, Shape], Head]] = {
    MaxPool: _max_pool,
    Unpool: _unpool,
    AvgPool: _avg_pool,
    AvgPoolGrad: _avg_pool_grad,
    WindowSum: _window_sum,
    Sample: _sample,
    Gather: _gather,
    Place: _place,
    Take: _take,
    TakeGrad: _take_grad,
    SumParts: _sum_parts,
    Pointwise: _relu,
}


def pointwise_job(part: Part, blocks: int | None) -> Job:
    """With `blocks`, each takes an equal and contiguous share of the elements."""
    op, arithmetic = part.op, Arithmetic(part)
    shape, size = arithmetic.map.shape, math.prod(arithmetic.map.shape)
    head = Head("pointwise.cu", "pointwise", [], 0, body=["return 0;"])
    if isinstance(op, Chain):
        head = HEADS[type(op.head)](op.head, part.inputs[: op.arity], shape)
    vector = arithmetic.vector(head.run, size // (blocks or 1))
    if head.function == "sample" and shape[3] == 3:
        vector = 3  # a whole pixel, though its accesses are then of single elements
    vectors = size // vector
    per_block = vectors // blocks if blocks else THREADS * (1 if vector > 1 else 2)
    members = [
        constants(V=vector, VECTORS=vectors, PER_BLOCK=per_block),
        *head.members,
        *arithmetic.members(part.inputs[0].dtype if head.moves else FLOAT32),
        *block("DEV auto head(u32 i) const", head.body or [f"return {head.function}(*this, i);"]),
    ]
    return Job(head.function, head.file, "pointwise", members, ceil_div(vectors, per_block))
