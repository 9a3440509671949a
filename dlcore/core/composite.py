"""Formulas that eager code runs as one fused operation, rather than a launch for each step."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, cast

from dlcore.core import context
from dlcore.core.backend import Backend, Kernel
from dlcore.core.methods import Function, call
from dlcore.core.op import Op
from dlcore.core.spec import Spec
from dlcore.core.tensor import Tensor, apply, apply_all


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

    def gradient(
        self, index: int, grad: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Tensor | None:
        return apply(Composite(_derivative, (("of", self), ("index", index))), grad, *inputs)


def _derivative(grad: Tensor, *inputs: Tensor, of: Composite, index: int) -> Tensor:
    """Of the formula, only what its gradient needs survives to be computed again."""
    with context.recording():
        found = call("backward", of(*inputs), grad, [inputs[index]])
    return found[0] if found else call("full", inputs[index].shape, 0, inputs[index].dtype)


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
        results = apply_all(Composite(formula, tuple(settings.items())), *inputs)
        return results[0] if len(results) == 1 else results

    return cast(Function, run)
