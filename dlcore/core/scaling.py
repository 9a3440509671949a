"""Dynamic loss scaling (Micikevicius et al., 2018), which keeps small gradients alive in fp16.

`dl.grad` starts the backward pass from the scale and divides its results by it, so that nothing
else sees a scaled number. The optimizer skips a step whose gradients overflowed, and moves the
scale. All of it happens on the device, so the host never waits.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from dlcore.core import context, faults
from dlcore.core.composite import composite
from dlcore.core.methods import call
from dlcore.core.spec import FLOAT32, INT32
from dlcore.core.tensor import Tensor, stored

# Powers of two, so that scaling rounds nothing. A low start seldom costs a skipped step.
FIRST, LARGEST = 2.0**10, 2.0**24
PATIENCE = 200  # good steps before the scale doubles


@cache
def scale() -> Tensor:
    return stored(FIRST, FLOAT32)


@cache
def _streak() -> Tensor:
    return stored(0, INT32)


def state() -> dict[str, Tensor]:
    return {"loss_scale": scale(), "loss_scale_streak": _streak()}


def restart() -> None:
    scale().assign(FIRST)
    _streak().assign(0)


def is_needed() -> bool:
    return context.backend().precision == "fp16"


def _where(test: Tensor, a: Tensor | float, b: Tensor | float) -> Tensor:
    return call("pointwise", "where", test, a, b)


@composite
def unscaled(grad: Tensor, by: Tensor) -> Tensor:
    """An overflow becomes NaN, which no clipping can turn back into a number."""
    return _where(abs(grad) < np.inf, grad * (1 / by), np.nan)


def review(grads: Sequence[Tensor]) -> Tensor:
    """Move the scale to suit these gradients, and return whether they can be used."""
    total = sum((grad.sum() for grad in grads[1:]), grads[0].sum())
    is_usable = abs(total) < np.inf
    # With no scaling left to take away, the fault is the model's, and skipping would hide it.
    faults.flag_diverged(_where(scale() > 1, 0, total))
    streak = _where(is_usable, _streak() + 1, 0)
    grows = (streak == PATIENCE) & (scale() < LARGEST)
    faults.guarded_assign(scale(), scale() * _where(is_usable, _where(grows, 2.0, 1.0), 0.5))
    faults.guarded_assign(_streak(), _where(streak == PATIENCE, 0, streak))
    return is_usable
