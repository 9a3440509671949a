"""A traced graph, optimised and bound to memory, ready to replay."""

import gc
import statistics
import time
from collections.abc import Sequence
from operator import attrgetter, is_

from dlcore.compiler.fuse import fuse
from dlcore.compiler.layout import Layout
from dlcore.compiler.overlap import overlap_exchanges
from dlcore.compiler.rewrite import drop_dead, simplify
from dlcore.core.backend import Backend, Launch
from dlcore.core.graph import Graph
from dlcore.core.spec import Array
from dlcore.core.tensor import Tensor
from dlcore.ops.exchange import Exchange
from dlcore.pages import is_interactive

STORAGE, VERSION = attrgetter("storage"), attrgetter("version")
COLLECT_FROM = 4 << 20  # bytes


def optimise(graph: Graph, backend: Backend) -> None:
    drop_dead(graph)
    if backend.fuses:
        simplify(graph)
        backend.before_fusion(graph)
        drop_dead(graph)
        fuse(graph, backend)
        backend.after_fusion(graph)
        overlap_exchanges(graph)


class Program:
    def __init__(self, graph: Graph, tensors: Sequence[Tensor], backend: Backend) -> None:
        """`tensors` are those behind `graph.stored`. The graph is rewritten in place."""
        self.backend = backend
        self.tensors = tensors
        self.stored = [tensor.pin() for tensor in tensors]
        self.written = [tensor for v, tensor in zip(graph.stored, tensors) if v in graph.writes]
        self.operations = len(graph.nodes)
        optimise(graph, backend)
        self.layout = layout = Layout(graph, backend)
        nbytes = layout.arena_bytes + sum(array.nbytes for array in self.stored)
        if nbytes > COLLECT_FROM and is_interactive():
            gc.collect()  # what this cell's last run left in cycles: gc counts objects, not bytes
        arrays = layout.arrays(self.stored, backend.arena(max(layout.arena_bytes, 1)))
        self.launches = layout.bind(arrays)
        self.replay = backend.record(self.launches)
        self.results = [(arrays[value], value.spec) for value in graph.results]
        self.arguments = [arrays[value] for value in graph.arguments]
        self.feeders = [
            backend.feeder(arrays[v], [(self.launches[n], at) for n, at in layout.reads(v)])
            for v in graph.arguments
        ]
        self.has_run = False
        # Kernels may keep packed copies of weights, which must follow them.
        tensor_of = dict(zip(graph.stored, tensors))
        self.packed: dict[Launch, Tensor] = {
            prepare: tensor_of[step.node.inputs[1]]
            for step, launch in zip(layout.steps, self.launches)
            if (prepare := getattr(launch, "prepare", None))
        }
        self.packed_versions = [-1] * len(self.packed)

    def is_bound(self) -> bool:
        """False once a stored tensor has moved to another device."""
        return all(map(is_, map(STORAGE, self.tensors), self.stored))

    def run(self, arguments: Sequence[Array]) -> list[Tensor]:
        if not self.has_run:  # `time_steps` needs real arguments that stay alive
            for buffer, argument in zip(self.arguments, arguments):
                self.backend.write(buffer, argument)
            self.has_run = True
        for feed, argument in zip(self.feeders, arguments):
            feed(argument)
        if self.packed:
            self._prepare()
        for tensor in self.written:
            tensor.version += 1
        self.replay()
        return [Tensor(self.backend.copy(array), spec) for array, spec in self.results]

    def _prepare(self) -> None:
        versions = list(map(VERSION, self.packed.values()))
        if versions != self.packed_versions:
            for prepare, old, new in zip(self.packed, self.packed_versions, versions):
                if old != new:
                    prepare()
            self.packed_versions = versions

    def time_steps(self, repeats: int = 5) -> list[float]:
        """Each launch's median time in seconds, on earlier arguments. Changes no tensor.

        Exchanges are left out, so that one rank can ask alone.
        """
        steps = zip(self.layout.steps, self.launches)
        own = [None if isinstance(step.node.op, Exchange) else launch for step, launch in steps]
        for feed, buffer in zip(self.feeders, self.arguments):
            feed(buffer)
        saved = [self.backend.copy(tensor.data) for tensor in self.written]
        try:
            runs = [
                [self._time(launch) if launch else 0.0 for launch in own] for _ in range(repeats)
            ]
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
        for step, seconds in zip(self.layout.steps, times):
            result, label = str(step.node.outputs[0].spec), step.node.op.label
            lines.append(f"{seconds * 1e3:9.3f}  {step.kernel.name:<23} {result:<27} {label}")
        stored = sum(array.nbytes for array in self.stored)
        lines.append(
            f"{sum(times) * 1e3:9.3f}  in all: {self.operations} operations as {len(times)} "
            f"kernels on {self.backend.name}; arena {self.layout.arena_bytes / 1e6:.1f} MB, "
            f"stored tensors {stored / 1e6:.1f} MB"
        )
        return "\n".join(lines)
