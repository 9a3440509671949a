"""The backend itself: memory, building kernels, and replay as CUDA graphs."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from dlcore.backends.cuda import install, lower, tuning
from dlcore.backends.cuda.custom import custom_source
from dlcore.backends.cuda.driver import Driver
from dlcore.backends.cuda.job import Job
from dlcore.backends.cuda.kernels import CudaKernel, CudaLaunch, Stages
from dlcore.backends.cuda.narrow import narrow
from dlcore.backends.cuda.nccl import NcclLink
from dlcore.backends.cuda.parts import Bundle, Part, Product
from dlcore.backends.cuda.schedule import schedule
from dlcore.backends.cuda.source import Source, write_source
from dlcore.backends.cuda.storage import HALVES, array_dtype
from dlcore.backends.cuda.tiles import Multiplication
from dlcore.backends.reference import ReferenceKernel
from dlcore.core.backend import Backend, Kernel, Launch, Link
from dlcore.core.errors import OutOfMemoryError
from dlcore.core.graph import Graph, Node, Value
from dlcore.core.op import Op
from dlcore.core.spec import Array, Spec, round_up
from dlcore.ops.custom import CustomOp
from dlcore.ops.fused import Chain

T = TypeVar("T")


def _on_device(array: Any) -> bool:
    return hasattr(type(array), "__cuda_array_interface__")


def _allocating(action: Callable[..., T], *arguments: Any) -> T:
    with suppress(MemoryError):  # by now CuPy has emptied its pool and collected garbage
        return action(*arguments)
    raise OutOfMemoryError("the GPU is full: halve the batch size, or free other tensors")


class DeviceReference(ReferenceKernel):
    """An operation with no kernel: its reference runs on the GPU's array library."""

    def bind(self, inputs: Sequence[Array], outputs: Sequence[Array], workspace: Array) -> Launch:
        inputs, outputs = [*map(self.xp.asarray, inputs)], [*map(self.xp.asarray, outputs)]
        return super().bind(inputs, outputs, workspace)


@dataclass
class Replay:
    graph: Launch
    launches: Sequence[Launch]  # a CUDA graph does not keep their arrays alive

    def __call__(self) -> None:
        self.graph()


class CudaBackend(Backend):
    name = "cuda"

    def __init__(self, driver: Driver | None = None) -> None:
        """Raises DeviceError, with the reason, unless a real kernel runs."""
        super().__init__()
        self.driver = driver or install.working_driver()
        card = self.driver.card
        self.xp, self.precisions = self.driver.xp, card.precisions
        self.description = f"{card.name}, sm_{card.arch}"
        self.searches = True  # False takes the most promising tile untried

    # Memory

    @property
    def resident_bytes(self) -> int:  # type: ignore[override]
        return self.driver.free_bytes() // 3

    def empty(self, spec: Spec) -> Array:
        return _allocating(self.driver.empty, spec.shape, spec.dtype)

    def arena(self, nbytes: int) -> Array:
        return super().arena(round_up(nbytes, 16))  # whole vectors

    def view(self, arena: Array, offset: int, spec: Spec) -> Array:
        return super().view(arena, offset, Spec(spec.shape, array_dtype(spec.dtype)))

    def write(self, target: Array, source: Array) -> None:
        if _on_device(source):
            self.driver.copy(target, source)
            return
        if np.shape(source) != target.shape:
            source = np.broadcast_to(source, target.shape)
        _allocating(self.driver.upload, target, np.asarray(source, target.dtype, order="C"))

    def borrow(self, array: Array, dtype: np.dtype) -> Array | None:
        return self.driver.borrow(array) if _on_device(array) and array.dtype == dtype else None

    def download(self, array: Array) -> np.ndarray:
        return self.driver.download(array)

    def synchronize(self) -> None:
        self.driver.synchronize()

    # Kernels

    def build(self, op: Op, inputs: tuple[Spec, ...]) -> Kernel:
        if isinstance(op, Bundle):
            return self._build_bundle(op, inputs)
        if isinstance(op, CustomOp) and op.cuda:
            return CudaKernel(self.driver, custom_source(op, inputs), (*inputs, op.infer(*inputs)))
        # An eager operation is a graph of one node, so it runs the same kernels.
        node = Node.of(op, *map(Value, inputs))
        graph = Graph([node], arguments=list(node.inputs), results=list(node.outputs))
        self.after_fusion(graph)
        if graph.nodes == [node]:
            return DeviceReference(op, self.xp)
        return Stages(graph, self)

    def source(self, op: Bundle, inputs: tuple[Spec, ...], rank: int = 0) -> Source:
        """The launch's source, where each product has its `rank`-th most promising tile."""

        def product_jobs(part: Part, product: Product) -> list[Job]:
            card, precision = self.driver.card, self.precision
            each = [Multiplication(part, gemm, card, precision) for gemm in product.gemms]
            return [one.job(one.tiles()[: rank + 1][-1]) for one in each]

        return write_source(op, inputs, product_jobs)

    def _build_bundle(self, op: Bundle, inputs: tuple[Spec, ...]) -> Kernel:
        specs = inputs + op.outputs
        if self.searches and op.is_large_product:
            return tuning.fastest(self.driver, lambda rank: self.source(op, inputs, rank), specs)
        return CudaKernel(self.driver, self.source(op, inputs), specs)

    def record(self, launches: Sequence[Launch]) -> Launch:
        """A reference may allocate or wait, so it runs between graphs and not inside one."""
        steps: list[Launch] = []
        for is_kernel, run in itertools.groupby(launches, lambda x: isinstance(x, CudaLaunch)):
            segment = list(run)
            steps += [Replay(self.driver.capture(segment), segment)] if is_kernel else segment
        return steps[0] if len(steps) == 1 else super().record(steps)

    @cached_property
    def link(self) -> Link:
        return NcclLink()

    # Hooks for the compiler

    def can_chain(self, chain: Op, inputs: tuple[Spec, ...]) -> bool:
        return isinstance(chain, Chain) and lower.can_chain(chain, inputs)

    def after_fusion(self, graph: Graph) -> None:
        lower.lower(graph)
        if self.precision in HALVES:
            narrow(graph, HALVES[self.precision])
        schedule(graph)
