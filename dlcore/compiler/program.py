"""A traced graph, optimised and bound to memory, ready to replay."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter, is_

from dlcore.compiler import memory
from dlcore.compiler.fuse import fuse
from dlcore.compiler.rewrite import drop_dead, simplify
from dlcore.core.backend import Backend, Kernel, Launch
from dlcore.core.graph import Graph, Node, Value
from dlcore.core.spec import UINT8, Array, Spec
from dlcore.core.tensor import Tensor
from dlcore.ops.shape import Reshape


@dataclass
class Bound:
    node: Node
    kernel: Kernel
    launch: Launch


def optimise(graph: Graph, backend: Backend) -> None:
    drop_dead(graph)
    if backend.fuses:
        simplify(graph)
        backend.before_fusion(graph)
        drop_dead(graph)
        fuse(graph, backend)
        backend.after_fusion(graph)


class Program:
    def __init__(self, graph: Graph, tensors: Sequence[Tensor], backend: Backend) -> None:
        """`tensors` are those behind `graph.stored`. The graph is rewritten in place."""
        self.backend = backend
        self.tensors = tensors
        self.stored = [tensor.pin() for tensor in tensors]
        self.written = [tensor for v, tensor in zip(graph.stored, tensors) if v in graph.writes]
        self.operations = len(graph.nodes)
        optimise(graph, backend)
        self._bind(graph)
        self.replay = backend.record([step.launch for step in self.steps])
        # Kernels may keep packed copies of weights that this program only reads.
        self.preparations = [p for step in self.steps if (p := getattr(step.launch, "prepare", None))]
        self.read_only = [t for v, t in zip(graph.stored, tensors) if v not in graph.writes]
        self.prepared_at = -1

    def _bind(self, graph: Graph) -> None:
        backend = self.backend
        homes = memory.place_writes(graph)
        owner = memory.owners(graph)
        blocks = memory.lifetimes(graph, homes)
        kernels: dict[Node, tuple[Kernel, memory.Block]] = {}
        for now, node in enumerate(graph.nodes):
            if not isinstance(node.op, Reshape):
                kernel = backend.kernel(node.op, node.specs)
                kernels[node] = kernel, memory.Block(kernel.workspace, now, now)
        workspaces = [block for _, block in kernels.values() if block.nbytes]
        self.arena_bytes = memory.pack([*blocks.values(), *workspaces])
        arena = backend.arena(max(self.arena_bytes, 1))
        stored = dict(zip(graph.stored, self.stored))

        def array(value: Value) -> Array:
            home = homes.get(owner[value], owner[value])
            if home in stored:
                return stored[home].reshape(value.spec.shape)
            return backend.view(arena, blocks[home].offset, value.spec)

        self.steps = []
        for node, (kernel, block) in kernels.items():
            spec = Spec((block.nbytes,), UINT8)
            workspace = backend.view(arena, block.offset, spec) if block.nbytes else None
            inputs, outputs = list(map(array, node.inputs)), list(map(array, node.outputs))
            self.steps.append(Bound(node, kernel, kernel.bind(inputs, outputs, workspace)))
        self.arguments = [array(value) for value in graph.arguments]
        self.results = [(array(value), value.spec) for value in graph.results]

    def is_bound(self) -> bool:
        """False once a stored tensor has moved to another device."""
        return all(map(is_, map(attrgetter("data"), self.tensors), self.stored))

    def run(self, arguments: Sequence[Array]) -> list[Tensor]:
        for buffer, argument in zip(self.arguments, arguments):
            self.backend.write(buffer, argument)
        for tensor in self.written:
            tensor.version += 1
        if self.preparations:
            self._prepare()
        self.replay()
        return [Tensor(self.backend.copy(array), spec) for array, spec in self.results]

    def _prepare(self) -> None:
        version = sum(map(attrgetter("version"), self.read_only))
        if version != self.prepared_at:
            for prepare in self.preparations:
                prepare()
            self.prepared_at = version

    def time_steps(self, repeats: int = 5) -> list[float]:
        """Each launch's median time in seconds, on the last arguments. Changes no tensor."""
        saved = [self.backend.copy(tensor.data) for tensor in self.written]
        try:
            runs = [[self._time(step.launch) for step in self.steps] for _ in range(repeats)]
        finally:
            for tensor, array in zip(self.written, saved):
                self.backend.write(tensor.data, array)
        return [statistics.median(times) for times in zip(*runs)]

    def _time(self, launch: Launch) -> float:
        self.backend.synchronize()
        start = time.perf_counter()
        launch()
        self.backend.synchronize()
        return time.perf_counter() - start

    def explain(self) -> str:
        times = self.time_steps()
        lines = [f"{'ms':>9}  {'kernel':<24}{'result':<28}operations"]
        for step, seconds in zip(self.steps, times):
            result, label = str(step.node.outputs[0].spec), step.node.op.label
            lines.append(f"{seconds * 1e3:9.3f}  {step.kernel.name:<23} {result:<27} {label}")
        stored = sum(array.nbytes for array in self.stored)
        lines.append(
            f"{sum(times) * 1e3:9.3f}  in all: {self.operations} operations as {len(self.steps)} "
            f"kernels on {self.backend.name}; arena {self.arena_bytes / 1e6:.1f} MB, "
            f"stored tensors {stored / 1e6:.1f} MB"
        )
        return "\n".join(lines)
