"""What all optimizers share."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from dlcore import ranks
from dlcore.compiler import Compiled, compile
from dlcore.compiler.guard import Watched
from dlcore.core import context, scaling
from dlcore.core.errors import InputError, TraceError, UsageError
from dlcore.core.faults import guarded_assign
from dlcore.core.spec import INT32
from dlcore.core.tensor import Tensor, as_tensor, stored
from dlcore.ops.pointwise import clip, minimum, sqrt, where

Updates = Iterator[tuple[Tensor, Tensor]]  # (tensor, its next value)


class Number:
    """A setting's exact value, and its copy on the device. No guard looks inside."""

    def __init__(self, value: float, dtype: np.dtype) -> None:
        self.value, self.tensor = value, stored(value, dtype)


class Setting:
    """A number that kernels read from the device, so that changing it compiles nothing.

    While tracing it reads as a Tensor, since a float would go stale.
    """

    def __init__(self, below: float = math.inf) -> None:
        self.below = below

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, optimizer: Any, owner: type) -> Any:
        if optimizer is None:
            return self
        number = optimizer.numbers[self.name]
        return number.tensor if context.mode.tracer else number.value

    def __set__(self, optimizer: "Optimizer", value: float) -> None:
        if context.mode.tracer:
            raise TraceError(f"set the optimizer's {self.name} outside the compiled function")
        if not isinstance(value, Real) or not 0 <= float(value) < self.below:
            raise InputError(
                f"{self.name} must be at least 0 and below {self.below}, got {value!r}"
            )
        number = optimizer.numbers.get(self.name)
        if number is None:
            optimizer.numbers[self.name] = Number(value, optimizer.parameters[0].dtype)
        elif value != number.value:
            number.value = value
            context.backend().write(number.tensor.pin(), np.array(value, number.tensor.dtype))
        # A term that was always zero is left out of the kernels; its first use traces again.
        if value:
            optimizer.in_use.add(self.name)


class Optimizer(Watched):
    """Subclasses write `updates`, as tensor arithmetic."""

    lr = Setting()
    weight_decay = Setting()

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float = 0.0) -> None:
        is_listed = isinstance(parameters, Iterable) and not isinstance(parameters, Tensor)
        self.parameters = list(parameters) if is_listed else []
        if not self.parameters or not all(isinstance(p, Tensor) for p in self.parameters):
            raise InputError("an optimizer takes a list of Tensors, such as model.parameters()")
        if len(set(map(id, self.parameters))) < len(self.parameters):
            raise InputError("a parameter is listed twice, and would be updated twice")
        self.numbers: dict[str, Number] = {}
        self.in_use = {"lr"}
        self.lr_factors: dict[Tensor, float] = {}  # for parameters with another rate than `lr`
        self.slots: dict[str, list[Tensor]] = {}
        self.steps = stored(0, INT32)
        if scaling.is_needed() and not context.mode.tracer:
            scaling.restart()  # so that a run does not depend on the one before it
        self.lr, self.weight_decay = lr, weight_decay
        for parameter in self.parameters:
            parameter.pin()
        ranks.broadcast(self.parameters)

    def slot(self, name: str) -> list[Tensor]:
        """State of one tensor for each parameter, zero at first."""
        if name not in self.slots:
            zeros = [np.broadcast_to(np.zeros((), p.dtype), p.shape) for p in self.parameters]
            self.slots[name] = [stored(array, array.dtype) for array in zeros]
        return self.slots[name]

    def rate(self, parameter: Tensor) -> Any:
        return self.lr * self.lr_factors[parameter] if parameter in self.lr_factors else self.lr

    def state(self) -> dict[str, Tensor]:
        """The tensors that a checkpoint needs."""
        slots = {f"{name}.{i}": t for name, slot in self.slots.items() for i, t in enumerate(slot)}
        return {"steps": self.steps, **slots, **scaling.state()}

    def updates(self, grads: Sequence[Tensor]) -> Updates:
        """The next value of each parameter and of its state. `steps` counts earlier updates."""
        raise NotImplementedError

    def update(self, grads: Iterable[Tensor]) -> None:
        """Take one step, given a gradient for each of `parameters`."""
        if not context.is_training():
            raise UsageError("update() must be called inside `with dl.training():`")
        grads = [as_tensor(grad) for grad in grads]
        if [grad.shape for grad in grads] != [parameter.shape for parameter in self.parameters]:
            raise InputError(
                "update() needs one gradient for each parameter, in order and of its shape: "
                "pass dl.grad(loss, opt.parameters)"
            )
        with context.inference():
            (self._write_updates if context.mode.tracer else self._write_eagerly)(grads)

    @cached_property
    def _write_eagerly(self) -> Compiled:
        """One pass over each parameter. Made on first use, since it forms a cycle with `self`."""
        return compile(self._write_updates)

    def _write_updates(self, grads: Sequence[Tensor]) -> None:
        is_usable = scaling.review(grads) if scaling.is_needed() else None

        def write(target: Tensor, value: Tensor) -> None:
            guarded_assign(target, value if is_usable is None else where(is_usable, value, target))

        for target, value in self.updates(grads):
            write(target, value)
        write(self.steps, self.steps + 1)


def clip_grad_norm(grads: Iterable[Tensor], max_norm: float) -> list[Tensor]:
    """The gradients, scaled together so that their joint L2 norm is at most `max_norm`."""
    if isinstance(max_norm, Real) and not float(max_norm) > 0:
        raise InputError(f"max_norm must be above 0, got {max_norm}")
    grads = list(grads)
    norm = sqrt(sum((grad * grad).sum() for grad in grads))
    scale = minimum(max_norm / (norm + 1e-6), 1.0)
    return [grad * scale for grad in grads]


def clip_grad_value(grads: Iterable[Tensor], clip_value: float) -> list[Tensor]:
    """The gradients, with each element limited to [-clip_value, clip_value]."""
    if isinstance(clip_value, Real) and not float(clip_value) > 0:
        raise InputError(f"clip_value must be above 0, got {clip_value}")
    return [clip(grad, -clip_value, clip_value) for grad in grads]
