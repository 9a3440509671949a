"""The CPU's kernels. Each is a function that writes its stages into a Plan."""

from collections.abc import Callable
from typing import Any

from dlcore.backends.cpu.kernels import conv, maps, matmul, move, pool, sample
from dlcore.backends.cpu.kernels.output import Output
from dlcore.backends.cpu.plan import Plan
from dlcore.backends.cpu.rewrites import FixedWeights, Unpooled
from dlcore.backends.cpu.target import Target
from dlcore.core.op import Op, output_specs
from dlcore.core.spec import Spec
from dlcore.ops.conv import Conv, ConvInputGrad, ConvWeightGrad
from dlcore.ops.fused import MAPPABLE, Chain, Map
from dlcore.ops.image import Sample
from dlcore.ops.matmul import MatMul
from dlcore.ops.pool import AvgPool, AvgPoolGrad, MaxPool, Unpool
from dlcore.ops.reduce import WindowSum
from dlcore.ops.shape import Place, Slice, Take, TakeGrad, Transpose

# These write through an Output, so any of them can have an epilogue.
HEADS: dict[type[Op], Callable[[Plan, Any, Output], None]] = {
    Conv: conv.forward,
    ConvInputGrad: conv.input_gradient,
    ConvWeightGrad: conv.weight_gradient,
    Unpooled: conv.behind_pooling,
    MatMul: matmul.matmul,
    Unpool: pool.unpool,
    AvgPool: pool.average,
    AvgPoolGrad: pool.average_gradient,
    WindowSum: move.window_sum,
    Take: move.take,
    TakeGrad: move.take_gradient,
    Sample: sample.sample,
}
OTHERS: dict[type[Op], Callable[[Plan, Any], None]] = {
    MaxPool: pool.max_pool,
    Slice: move.gather,
    Transpose: move.gather,
    Place: move.place,
}


def can_chain(chain: Chain) -> bool:
    if chain.pool is None:
        return type(chain.head) in HEADS
    window = chain.pool.window
    is_plain = isinstance(chain.head, Conv) and chain.head.window.dilation == (1, 1)
    return is_plain and not any(window.before + window.after)


def plan(op: Op, inputs: tuple[Spec, ...], target: Target) -> Plan | None:
    """None if there is no kernel for the operation."""
    k = Plan(target, inputs, output_specs(op, inputs))
    if isinstance(op, FixedWeights):
        k.has_fixed_weights, op = True, op.op
    if isinstance(op, (Map, *MAPPABLE)):
        maps.map_kernel(k, Map.of(op, inputs))
    elif type(op) in OTHERS:
        OTHERS[type(op)](k, op)
    elif type((chain := Chain.of(op, inputs)).head) in HEADS:
        HEADS[type(chain.head)](k, chain.head, Output(k, chain, k.inputs, k.outputs))
    else:
        return None
    return k
