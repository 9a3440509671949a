"""A sticky flag on the device, for faults that the host cannot see without waiting.

A bad index or a non-finite loss sets it. While it is set, `guarded_assign` writes nothing. The
next read from the host raises the error and clears the flag, so that work can go on.
"""

from functools import cache

import numpy as np

from dlcore.core.composite import composite
from dlcore.core.convert import extremes
from dlcore.core.errors import DivergedError, Error, InputError
from dlcore.core.executor import executor
from dlcore.core.methods import call, register
from dlcore.core.spec import INT32
from dlcore.core.tensor import Tensor, stored

# The flag is 0, or DIVERGED, or else the number of classes that a label fell outside.
DIVERGED = -1
BAD_INDEX = -2

_version_seen = 0


@cache
def flag() -> Tensor:
    return stored(0, INT32)


def error_for(code: int) -> Error:
    if code == DIVERGED:
        return DivergedError(
            "the loss is NaN or infinite, so the weights were left as they were before that step: "
            "lower the learning rate, and check the inputs for NaN"
        )
    if code == BAD_INDEX:
        return InputError("an index is out of range for the tensor that it indexes")
    return InputError(
        f"a label is out of range: with {code} classes, labels run from 0 to {code - 1}. "
        "Number the labels from 0, and give the model one output for each class"
    )


def _flagged(state: Tensor, bad: Tensor, code: int) -> Tensor:
    return call("pointwise", "where", (state == 0) & bad, code, state)


@composite
def _flagged_if_diverged(state: Tensor, loss: Tensor) -> Tensor:
    return _flagged(state, ~(abs(loss.reshape(())) < np.inf), DIVERGED)


def flag_diverged(loss: Tensor) -> None:
    flag().assign(_flagged_if_diverged(flag(), loss))


def check_range(indices: Tensor, start: int, stop: int, code: int) -> None:
    """Raise now if host memory holds an index outside [start, stop); flag it otherwise."""

    def check(array: np.ndarray) -> None:
        low, high = extremes(array)
        if low < start or high >= stop:
            raise error_for(code)

    if not executor().check_on_host(indices, check):
        indices = indices.astype(INT32)
        flag().assign(_flagged(flag(), ((indices < start) | (indices >= stop)).max(), code))


def guarded_assign(target: Tensor, value: Tensor) -> None:
    """Assign, unless a fault is waiting to be raised."""
    target.assign(call("pointwise", "where", flag() == 0, value, target))


@register
def raise_if_faulted() -> None:
    global _version_seen
    if flag().version == _version_seen:
        return
    code = int(executor().read(flag()))
    if code:
        flag().assign(0)
    _version_seen = flag().version
    if code:
        raise error_for(code)
