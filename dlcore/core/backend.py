"""What a device provides: memory, a kernel for each operation, and replay."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np

from dlcore.core.graph import Graph
from dlcore.core.job import job
from dlcore.core.op import Op, output_specs
from dlcore.core.spec import UINT8, Array, Spec

Launch = Callable[[], None]


class Kernel(Protocol):
    """One operation, ready to run on inputs of fixed specs."""

    name: str  # shown by `explain()`
    workspace: int  # bytes of temporary memory that a launch needs

    def bind(self, inputs: Sequence[Array], outputs: Sequence[Array], workspace: Array) -> Launch:
        """Fix the buffers, all C-ordered. The launch keeps them alive.

        An output may be the very buffer of an input that is only read element by element:
        an input of a `Map`, or of a `Chain`'s epilogue, with the output's spec.
        If the launch has a `prepare` attribute, a program calls it before any run at whose start
        the second input, a stored tensor, has changed.
        """


class Link(Protocol):
    """Sums of a device's arrays over the ranks of a job."""

    name: str

    def starter(self, parts: Sequence[Array], sums: Sequence[Array]) -> Launch:
        """A launch that starts to add up arrays of one dtype. They are in use until `wait`."""

    def wait(self) -> None:
        """Hold later launches back until all that was started is done."""


class Backend:
    """A device. The defaults suit one whose arrays are NumPy's."""

    name: str
    description: str  # the hardware, for people
    xp: Any = np
    has_float64 = False
    fuses = True  # False leaves a traced graph as it was written
    precisions: tuple[str, ...] = ("fp32",)
    precision = "fp32"
    resident_bytes = 64 << 20  # a data set up to this size stays on the device; larger ones stream

    def __init__(self) -> None:
        self._kernels: dict[tuple[Op, tuple[Spec, ...], str], tuple[Kernel, Any]] = {}

    # Memory

    def empty(self, spec: Spec) -> Array:
        return self.xp.empty(spec.shape, spec.dtype)

    def arena(self, nbytes: int) -> Array:
        return self.empty(Spec((nbytes,), UINT8))

    def view(self, arena: Array, offset: int, spec: Spec) -> Array:
        return arena[offset : offset + spec.nbytes].view(spec.dtype).reshape(spec.shape)

    def write(self, target: Array, source: Array) -> None:
        """Copy a host array, or one of this device's, of any layout and dtype into `target`."""
        target[...] = source

    def copy(self, source: Array, dtype: np.dtype | None = None) -> Array:
        target = self.empty(Spec(source.shape, source.dtype if dtype is None else dtype))
        self.write(target, source)
        return target

    def borrow(self, array: Array, dtype: np.dtype) -> Array | None:
        """`array` itself, if this device's kernels can use it as it is."""
        return None

    def download(self, array: Array) -> np.ndarray:
        """A copy on the host, once all earlier launches have finished."""
        return np.array(array)

    def synchronize(self) -> None:
        """Wait for all launches."""

    # Kernels

    def build(self, op: Op, inputs: tuple[Spec, ...]) -> Kernel:
        raise NotImplementedError

    def prepared(self, op: Op, inputs: tuple[Spec, ...]) -> tuple[Kernel, tuple[Spec, ...]]:
        """The kernel and its results' specs, which eager code finds with one lookup."""
        key = (op, inputs, self.precision)
        found = self._kernels.get(key)
        if found is None:
            outputs = output_specs(op, inputs)
            found = self._kernels[key] = op.kernel(self, inputs), outputs
        return found

    def kernel(self, op: Op, inputs: tuple[Spec, ...]) -> Kernel:
        return self.prepared(op, inputs)[0]

    def record(self, launches: Sequence[Launch]) -> Launch:
        """One launch that replays all of these in order."""

        def replay() -> None:
            for launch in launches:
                launch()

        return replay

    def feeder(self, buffer: Array, readers: list[tuple[Launch, int]]) -> Callable[[Array], None]:
        """A function that makes these (launch, input) pairs, bound to `buffer`, read an array.

        The array must stay alive and unchanged until they have run.
        """
        return partial(self.write, buffer)

    @cached_property
    def link(self) -> Link:
        from dlcore.core.mpi import MpiLink

        return MpiLink(job)

    # Hooks for the compiler

    def can_chain(self, chain: Op, inputs: tuple[Spec, ...]) -> bool:
        """Whether one kernel can run this `Chain`: a heavy operation and what follows it."""
        return False

    def before_fusion(self, graph: Graph) -> None:
        """This device's own rewrites of the plain graph."""

    def after_fusion(self, graph: Graph) -> None:
        """This device's own rewrites of the fused and ordered graph."""
