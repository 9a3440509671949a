"""Checking gradients against central differences."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from dlcore import backends
from dlcore.core import context
from dlcore.core.autograd import grad
from dlcore.core.errors import InputError
from dlcore.core.spec import FLOAT64
from dlcore.core.tensor import Tensor, tensor
from dlcore.ops.shape import concatenate

STEP = 1e-6
MAX_ELEMENTS = 64  # of each input; larger inputs are sampled


@contextmanager
def exact_tensors(arrays: list[np.ndarray]) -> Iterator[list[Tensor]]:
    """The arrays on the "numpy" device, which is current in the block, with floats in float64."""
    before, context.device.chosen = context.device.chosen, backends.load("numpy")
    try:
        yield [tensor(a, FLOAT64 if a.dtype.kind == "f" else None) for a in arrays]
    finally:
        context.device.chosen = before


def check_gradients(function: Callable[..., Any], *inputs: Any, tolerance: float = 1e-6) -> float:
    """Compare the gradients of `function(*inputs)` with central differences.

    It runs in float64 on the "numpy" device, whatever the current one. Floating-point inputs are
    checked; the rest are passed along. Returns the largest error relative to each gradient's
    largest element, and raises AssertionError if that exceeds `tolerance`.
    """
    arrays = [np.asarray(values) for values in inputs]
    if not any(array.dtype.kind == "f" for array in arrays):
        raise InputError("check_gradients needs a floating-point input after the function")
    with exact_tensors(arrays) as tensors:
        errors = {
            i: _error(function, tensors, x) for i, x in enumerate(tensors) if x.dtype == FLOAT64
        }
    for position, error in errors.items():
        if not error <= tolerance:
            raise AssertionError(
                f"the gradient of input {position} is off by {error:.2g}, relative to central "
                f"differences; the tolerance is {tolerance:g}"
            )
    return max(errors.values())


def _error(function: Callable[..., Any], tensors: list[Tensor], x: Tensor) -> float:
    # The caller's mode is kept, so that batch norm can be checked inside dl.training().
    scope = context.training if context.is_training() else context.recording

    def outputs() -> Tensor:
        returned = function(*tensors)
        results = returned if isinstance(returned, tuple | list) else [returned]
        return concatenate([y.reshape(-1).astype(FLOAT64) for y in results])

    def nudged(element: int, step: float) -> np.ndarray:
        moved = values.copy()
        moved.flat[element] += step
        x.assign(moved)
        with scope():
            return outputs().numpy()

    with scope():
        y = outputs()
        # Random weights, so that errors in different outputs cannot cancel.
        weights = np.random.default_rng(0).standard_normal(y.size)
        found = grad((y * weights).sum(), x).numpy().ravel()
    values = x.numpy()
    elements = np.random.default_rng(1).permutation(x.size)[:MAX_ELEMENTS]
    # Subtracting before summing keeps the rounding of a large sum out of a small difference.
    changes = [((nudged(i, STEP) - nudged(i, -STEP)) * weights).sum() for i in elements]
    expected = np.array(changes) / (2 * STEP)
    x.assign(values)
    scale = max(np.abs(expected).max(), np.abs(found).max(), 1e-2)
    return float(np.abs(found[elements] - expected).max() / scale)
