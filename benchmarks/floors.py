"""Each CPU kernel of a training step beside its floor, as a Markdown table.

    python benchmarks/floors.py lenet5 alexnet

A floor is the longer of two times: the direct algorithm's multiply-adds at this machine's peak,
and the kernel's inputs and results at the speed of memory, if they are too large for the cache.
Winograd and the sparse gradient do less arithmetic, so they can go under it.
"""

import math
import sys
import timeit

from nets import NETS
from peers import dlcore_step

import dlcore as dl
from dlcore.backends.cpu.builder import Variable
from dlcore.backends.cpu.launch import NativeKernel
from dlcore.backends.cpu.plan import Plan
from dlcore.backends.cpu.rewrites import Unpooled
from dlcore.backends.cpu.target import host_target
from dlcore.core.graph import Node
from dlcore.core.spec import FLOAT32, Spec
from dlcore.ops.conv import Conv, ConvInputGrad, ConvWeightGrad
from dlcore.ops.fused import Chain
from dlcore.ops.matmul import MatMul

CACHE_BYTES = 16 << 20
LEAST_SHARE = 0.01  # smaller kernels share one row


def peak_multiply_adds() -> float:
    """In a second, on all threads, from registers."""
    tasks, turns, chains, target = 16 * dl.get_threads(), 200_000, 12, host_target()
    result = dl.zeros((tasks, chains, target.lanes))
    k = Plan(target, [], [result.spec])
    with k.stage(tasks) as (task,):
        places = [k.outputs[0][task, chain] for chain in range(chains)]
        totals, factor = [Variable(at.load(k.lanes)) for at in places], places[0].load(k.lanes)
        with k.loop(turns):
            for total in totals:
                total.value = factor.fma(factor, total.value)
        for place, total in zip(places, totals):
            place.store(total.value)
    launch = NativeKernel(k).bind([], [result.array()], None)
    return result.size * turns / min(timeit.repeat(launch, number=1, repeat=10))


def memory_speed() -> float:
    """Bytes read or written in a second."""
    large = dl.zeros(1 << 26, FLOAT32)
    add = dl.compile(lambda: large.assign(large + 1))
    return 2 * large.spec.nbytes / min(timeit.repeat(add, number=1, repeat=10))


def multiply_adds(node: Node) -> int:
    chain = Chain.of(node.op, node.specs)
    op, inputs = chain.head, node.specs[: chain.arity]
    if isinstance(op, Unpooled):
        maps = Spec(op.unpool.shape, FLOAT32)
        op, inputs = op.then, op.ordered(inputs[0], maps)
    if isinstance(op, MatMul):
        return math.prod(op.sizes(*inputs))
    if not isinstance(op, Conv | ConvInputGrad | ConvWeightGrad):
        return 0
    (a, b), result = inputs, op.infer(*inputs)
    maps, weights = {Conv: (result, b), ConvInputGrad: (a, b), ConvWeightGrad: (b, result)}[
        type(op)
    ]
    return maps.size * math.prod(weights.shape[:3])


def floor(node: Node, peak: float, speed: float) -> float:
    moved = sum(value.spec.nbytes for value in node.inputs + node.outputs)
    return max(multiply_adds(node) / peak, moved / speed if moved > CACHE_BYTES else 0)


def report(name: str, peak: float, speed: float) -> None:
    work = dlcore_step(NETS[name].build(), *NETS[name].data())
    work()
    program = work.compiled._entries[0].program
    steps, times = program.layout.steps, program.time_steps()
    floors = [floor(step.node, peak, speed) for step in steps]

    digits = 3 if sum(times) < 0.01 else 1

    def row(label: str, result: str, kernel: str, members: list[int]) -> None:
        taken, least = (1e3 * sum(column[i] for i in members) for column in (times, floors))
        print(f"| {label} | {result} | {kernel} | {taken:.{digits}f} | {least:.{digits}f} |")

    print(f"\n| {name} | result | kernel | ms | floor |\n|---|---|---|--:|--:|")
    small = [i for i, seconds in enumerate(times) if seconds < LEAST_SHARE * sum(times)]
    for i, step in enumerate(steps):
        if i not in small:
            shape = "x".join(map(str, step.node.outputs[0].spec.shape))
            label = step.node.op.label.replace("multiply add where subtract", "update")
            row(label, shape, step.kernel.name, [i])
    row(f"{len(small)} others", "", "", small)
    row("in all", "", "", list(range(len(steps))))


if __name__ == "__main__":
    dl.set_device("cpu")
    peak, speed = peak_multiply_adds(), memory_speed()
    print(f"{dl.describe_device()}: {2 * peak / 1e9:.0f} GFLOP/s, {speed / 1e9:.0f} GB/s")
    for name in sys.argv[1:]:
        report(name, peak, speed)
