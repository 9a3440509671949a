"""Which kernel runs each operation."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from dlcore.backends.cpu import kernels
from dlcore.backends.cpu.launch import NativeKernel, NativeLaunch, joined
from dlcore.backends.cpu.rewrites import absorb_unpooling, mark_fixed_weights
from dlcore.backends.cpu.target import Target, host_target
from dlcore.backends.cpu.workers import aligned
from dlcore.backends.reference import ReferenceKernel
from dlcore.core.backend import Backend, Kernel, Launch
from dlcore.core.graph import Graph
from dlcore.core.op import Op
from dlcore.core.spec import Array, Spec
from dlcore.ops.fused import Chain

ALIGN_FROM = 1 << 14  # elements; aligning smaller arrays costs more than it saves


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, target: Target | None = None) -> None:
        super().__init__()
        self.target = target or host_target()
        self.description = f"{self.target.cpu}, {32 * self.target.lanes}-bit vectors"

    def empty(self, spec: Spec) -> Array:
        if math.prod(spec.shape) < ALIGN_FROM:
            return np.empty(*spec)
        return aligned(*spec)

    def view(self, arena: Array, offset: int, spec: Spec) -> Array:
        return np.ndarray(spec.shape, spec.dtype, arena, offset)

    def arena(self, nbytes: int) -> Array:
        return aligned((nbytes,))

    def copy(self, source: Array, dtype: np.dtype | None = None) -> Array:
        if source.size < ALIGN_FROM and type(source) is np.ndarray:
            return np.array(source, dtype, order="C")
        return super().copy(source, dtype)

    def build(self, op: Op, inputs: tuple[Spec, ...]) -> Kernel:
        plan = kernels.plan(op, inputs, self.target)
        return NativeKernel(plan) if plan else ReferenceKernel(op, self.xp)

    def record(self, launches: Sequence[Launch]) -> Launch:
        merged: list[Launch] = []
        for _, run in itertools.groupby(launches, type):
            alike = list(run)
            native = [launch for launch in alike if isinstance(launch, NativeLaunch)]
            merged += [joined(native)] if native else alike
        return merged[0] if len(merged) == 1 else super().record(merged)

    def feeder(self, buffer: Array, readers: list[tuple[Launch, int]]) -> Callable[[Array], None]:
        """Kernels read the caller's own memory, unless it needs converting."""
        slots = [(launch.table, at) for launch, at in readers if isinstance(launch, NativeLaunch)]
        if len(slots) < len(readers):
            return super().feeder(buffer, readers)

        def feed(array: Array) -> None:
            is_alike = type(array) is np.ndarray and array.dtype == dtype
            if not (is_alike and array.flags.c_contiguous and array.flags.aligned):
                self.write(buffer, array)
                array = buffer
            for table, at in slots:
                table[at] = id(array)

        dtype = buffer.dtype
        return feed

    def can_chain(self, chain: Op, inputs: tuple[Spec, ...]) -> bool:
        return isinstance(chain, Chain) and kernels.can_chain(chain)

    def before_fusion(self, graph: Graph) -> None:
        absorb_unpooling(graph)

    def after_fusion(self, graph: Graph) -> None:
        mark_fixed_weights(graph)
