"""The two ways to run an operation share one interface: launch it now, or add it to a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from dlcore.core import context
from dlcore.core.backend import Backend
from dlcore.core.convert import scalar
from dlcore.core.op import Op
from dlcore.core.spec import Array, Shape, Spec

if TYPE_CHECKING:
    from dlcore.core.tensor import Tensor

HostCheck = Callable[[np.ndarray], None]


@lru_cache(maxsize=256)
def _constant(backend: Backend, bits: bytes, dtype: np.dtype) -> Array:
    """An operand such as the 2 of `2 * x`, uploaded once. It never reaches the user."""
    return backend.copy(np.frombuffer(bits, dtype).reshape(()))


class Executor:
    """Runs everything at once on the current backend. The tracer overrides each method."""

    def run(self, op: Op, inputs: Sequence[Tensor]) -> tuple[Sequence[Any], Sequence[Spec]]:
        """The data of the operation's results, and their specs."""
        backend = context.backend()
        arrays = [tensor.array() for tensor in inputs]
        kernel, outputs = backend.prepared(op, tuple([tensor.spec for tensor in inputs]))
        results = list(map(backend.empty, outputs))
        workspace = backend.arena(kernel.workspace) if kernel.workspace else None
        kernel.bind(arrays, results, workspace)()
        return results, outputs

    def upload(self, array: Array, dtype: np.dtype) -> Any:
        return context.backend().copy(array, dtype)

    def constant(self, value: float, dtype: np.dtype) -> Any:
        return _constant(context.backend(), scalar(value, dtype).tobytes(), dtype)

    def view(self, tensor: Tensor, shape: Shape) -> Any:
        """The tensor's present values under another shape."""
        return tensor.share().reshape(shape)

    def assign(self, target: Tensor, source: Tensor) -> None:
        context.backend().write(target.pin(), source.array())
        target.version += 1

    def version(self, tensor: Tensor) -> int:
        """A number that changes whenever the tensor is assigned."""
        return tensor.version

    def read(self, tensor: Tensor) -> np.ndarray:
        return context.backend().download(tensor.array())

    def check_on_host(self, tensor: Tensor, check: HostCheck) -> bool:
        """Run `check` before any launch, if that needs no wait. True if that settles it."""
        is_on_host = isinstance(tensor.storage, np.ndarray)
        if is_on_host:
            check(tensor.storage)
        return is_on_host

    def note_gradient(self) -> None:
        """Called by `dl.grad`."""

    def watch(self, layer: object) -> None:
        """Called by each layer that runs: its attributes decide what is computed."""


EAGER = Executor()


def executor() -> Executor:
    return context.mode.tracer or EAGER
