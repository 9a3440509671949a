"""What every operation provides."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from dlcore.core.errors import UsageError
from dlcore.core.spec import Array, Shape, Spec, check_size

if TYPE_CHECKING:
    from dlcore.core.backend import Backend, Kernel
    from dlcore.core.tensor import Tensor


@dataclass(frozen=True)
class Op:
    """An operation with its settings. Subclasses are frozen dataclasses, so they key caches."""

    @property
    def label(self) -> str:
        """A short name for `explain()` and for messages."""
        return type(self).__name__

    def infer(self, *inputs: Spec) -> Spec | list[Spec]:
        """The shape rule: the spec of the result, or a list of them. Raises `InputError`."""
        raise NotImplementedError

    def reference(self, xp: Any, *inputs: Array) -> Array | list[Array]:
        """The plain computation, where `xp` is NumPy or CuPy."""
        raise NotImplementedError

    def kernel(self, backend: Backend, inputs: tuple[Spec, ...]) -> Kernel:
        return backend.build(self, inputs)

    def gradient(
        self, index: int, grad: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Tensor | None:
        """The gradient of input `index`, given that of the first output. None means zero."""
        raise UsageError(f"{self.label} has no gradient: call .detach() on its result")

    def gradients(
        self, indices: Shape, grad: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Iterable[Tensor | None]:
        """Those of several inputs, for an operation that computes them best together."""
        return (self.gradient(index, grad, inputs, outputs) for index in indices)


@lru_cache(maxsize=8192)
def output_specs(op: Op, inputs: tuple[Spec, ...]) -> tuple[Spec, ...]:
    found = op.infer(*inputs)
    specs = tuple(found) if isinstance(found, list) else (found,)
    for spec in specs:
        check_size(spec.shape)
    return specs


def run_reference(op: Op, xp: Any, inputs: Sequence[Array]) -> list[Array]:
    """The reference's results as a list, in the dtypes that the shape rule promises."""
    specs = output_specs(op, tuple(Spec(array.shape, array.dtype) for array in inputs))
    found = op.reference(xp, *inputs)
    results = found if isinstance(found, list) else [found]
    return [xp.asarray(result, dtype=spec.dtype) for result, spec in zip(results, specs)]
