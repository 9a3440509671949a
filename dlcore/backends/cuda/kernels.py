"""Compiled launches, and the one place where their arguments are checked."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from dlcore.backends.cuda.driver import Driver, Function
from dlcore.backends.cuda.source import Source
from dlcore.backends.cuda.storage import array_dtype
from dlcore.core.backend import Backend, Kernel, Launch
from dlcore.core.graph import Graph, Value
from dlcore.core.spec import Array, Spec, round_up

# A program builds all of its kernels before it binds any, so they compile side by side.
_compilers = ThreadPoolExecutor(thread_name_prefix="dlcore-nvrtc")


@dataclass(slots=True)
class CudaLaunch:
    """A kernel with its arguments: what a CUDA graph can hold."""

    function: Function
    blocks: int
    arrays: tuple[Array, ...]

    def __call__(self) -> None:
        self.function(self.blocks, self.arrays)


class CudaKernel:
    workspace = 0

    def __init__(self, driver: Driver, source: Source, arrays: Sequence[Spec]) -> None:
        self.name, self.source = source.name, source
        self._expected = [(array_dtype(spec.dtype), spec.size, True) for spec in arrays]
        self._function = _compilers.submit(
            driver.compile, source.text, source.function, source.shared
        )

    def bind(self, inputs: Sequence[Array], outputs: Sequence[Array], workspace: Array) -> Launch:
        arrays = (*inputs, *outputs)
        # CuPy would pass any array as a bare pointer, whatever its dtype, size and strides.
        found = [(array.dtype, array.size, array.flags.c_contiguous) for array in arrays]
        if found != self._expected:
            raise TypeError(
                f"kernel {self.name} takes (dtype, size, C order) {self._expected}, not {found}"
            )
        return CudaLaunch(self._function.result(), self.source.blocks, arrays)


class Stages:
    """An operation that runs by itself but takes several launches, such as a split product."""

    def __init__(self, graph: Graph, backend: Backend) -> None:
        self._graph, self._backend = graph, backend
        self._kernels: list[Kernel] = [backend.kernel(n.op, n.specs) for n in graph.nodes]
        self.name = ", ".join(kernel.name for kernel in self._kernels)
        self.workspace = 0
        self._offsets: dict[Value, int] = {}
        for value in (value for node in graph.nodes for value in node.outputs):
            if value not in graph.results:
                self._offsets[value] = round_up(self.workspace, 256)
                self.workspace = self._offsets[value] + value.spec.nbytes

    def bind(self, inputs: Sequence[Array], outputs: Sequence[Array], workspace: Array) -> Launch:
        graph = self._graph
        arrays = dict(zip(graph.arguments + graph.results, (*inputs, *outputs)))
        for value, offset in self._offsets.items():
            arrays[value] = self._backend.view(workspace, offset, value.spec)
        launches = [
            kernel.bind([arrays[v] for v in node.inputs], [arrays[v] for v in node.outputs], None)
            for node, kernel in zip(graph.nodes, self._kernels)
        ]
        return launches[0] if len(launches) == 1 else Backend.record(self._backend, launches)
