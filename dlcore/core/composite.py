"""Formulas that eager code runs as one fused operation, rather than a launch for each step."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, wraps
from typing import Any, cast

from dlcore.core import context
from dlcore.core.backend import Backend, Kernel
from dlcore.core.methods import Function, call
from dlcore.core.op import Op
from dlcore.core.spec import Shape, Spec
from dlcore.core.tensor import Tensor, apply_all


@dataclass(frozen=True)
class Composite(Op):
    formula: Callable[..., Any]
    settings: tuple[tuple[str, Any], ...]

    def __call__(self, *inputs: Tensor) -> Any:
        return self.formula(*inputs, **dict(self.settings))

    def infer(self, *inputs: Spec) -> Spec | list[Spec]:
        return [value.spec for value in call("graph_of", self, inputs).results]

    def kernel(self, backend: Backend, inputs: tuple[Spec, ...]) -> Kernel:
        return call("Routine", call("graph_of", self, inputs), backend)

    def gradients(
        self, indices: Shape, grad: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Iterable[Tensor | None]:
        return apply_all(_composite_op(_derivatives, of=self, indices=indices), grad, *inputs)


@lru_cache(maxsize=1024, typed=True)
def _composite_op(formula: Callable[..., Any], **settings: Any) -> Composite:
    return Composite(formula, tuple(settings.items()))


def _derivatives(grad: Tensor, *inputs: Tensor, of: Composite, indices: Shape) -> list[Tensor]:
    """Of the formula, only what its gradients need survives to be computed again."""
    wanted = [inputs[index] for index in indices]
    with context.recording():
        found = call("backward", of(*inputs), grad, wanted)
    return found or [call("full", tensor.shape, 0, tensor.dtype) for tensor in wanted]


def _can_be_key(setting: Any) -> bool:
    return isinstance(setting, Hashable) and not isinstance(setting, Tensor)


def composite(formula: Function) -> Function:
    """For a function of tensors, given by position, and of settings, given by name.

    It must read and change nothing else. If it returns several tensors, they have no gradient.
    """

    @wraps(formula)
    def run(*inputs: Tensor, **settings: Any) -> Any:
        is_fused = not context.mode.tracer and context.backend().fuses
        if not is_fused or not all(map(_can_be_key, settings.values())):
            return formula(*inputs, **settings)
        results = apply_all(_composite_op(formula, **settings), *inputs)
        return results[0] if len(results) == 1 else results

    return cast(Function, run)
