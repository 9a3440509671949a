"""Checking and timing a user's own operation in one call."""

import math
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dlcore import backends
from dlcore.core import context
from dlcore.core.autograd import grad
from dlcore.core.backend import Launch
from dlcore.core.errors import InputError
from dlcore.core.op import output_specs
from dlcore.core.spec import FLOAT32, Array
from dlcore.core.tensor import Tensor, tensor
from dlcore.gradcheck import check_gradients, exact_tensors
from dlcore.ops.custom import CustomOp

TIMED_SECONDS = 0.1


@dataclass
class OpCheck:
    """What `dl.check_op` returns."""

    errors: dict[str, float]  # each relative to the largest element
    seconds: dict[str, float]  # of a launch: "reference", and "kernel" if one ran
    notes: list[str]

    def __repr__(self) -> str:
        lines = [f"{name}: error {error:.1e}" for name, error in self.errors.items()]
        lines += [f"{name}: {1e3 * seconds:.3g} ms" for name, seconds in self.seconds.items()]
        return "\n".join([*lines, *self.notes])


def _error(found: np.ndarray, exact: np.ndarray) -> float:
    finite = np.isfinite(exact)
    if not np.array_equal(found[~finite], exact[~finite], equal_nan=True):
        return math.inf
    scale = abs(exact[finite]).max(initial=np.finfo(FLOAT32).tiny)
    return float(abs(found[finite] - exact[finite]).max(initial=0) / scale)


def _gradients(op: CustomOp, inputs: list[Tensor]) -> dict[str, np.ndarray]:
    floats = {n: x for n, x in enumerate(inputs) if x.dtype.kind == "f"}
    if op.backward is None or not floats:
        return {}
    with context.recording():
        y = op(*inputs)
        weights = np.random.default_rng(0).standard_normal(y.shape, FLOAT32)
        grads = grad((y * weights).sum(), floats.values())
    return {f"gradient of input {n}": x.numpy() for n, x in zip(floats, grads)}


def _bound(op: CustomOp, inputs: list[Tensor]) -> tuple[str, Launch, Array]:
    """The kernel's name, its launch, and its result: NaN at first, to show what it never writes."""
    backend, specs = context.backend(), tuple(x.spec for x in inputs)
    (spec,) = output_specs(op, specs)
    kernel, result = backend.kernel(op, specs), backend.copy(np.full(spec.shape, np.nan, FLOAT32))
    return kernel.name, kernel.bind([x.array() for x in inputs], [result], None), result


def _time(launch: Launch) -> float:
    def seconds_each(count: int) -> float:
        backends.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            launch()
        backends.synchronize()
        return (time.perf_counter() - start) / count

    launch()
    count = math.ceil(TIMED_SECONDS / 5 / seconds_each(1))
    return min(seconds_each(count) for _ in range(5))


def _check_errors(op: CustomOp, errors: dict[str, float], tolerance: float) -> None:
    for part, error in errors.items():
        subject = f"on {backends.get_device()}, the {part} of {op.label}"
        if not math.isfinite(error):
            raise AssertionError(f"{subject} has a wrong NaN or infinity, or is not all written")
        if error > tolerance:
            raise AssertionError(
                f"{subject} is off by {error:.2g}, relative to the reference in float64; the "
                f"tolerance is {tolerance:g}"
            )


def check_op(op: CustomOp, *inputs: Any, tolerance: float = 1e-5) -> OpCheck:
    """Check an operation on these inputs, and then time it. Raises AssertionError if it is wrong.

    Its result and gradients on the current device are held to the reference in float64, and its
    `backward` to central differences.
    """
    if not isinstance(op, CustomOp):
        raise InputError("check_op takes a dl.CustomOp: for a function, use dl.check_gradients")
    arrays = [a.astype(FLOAT32) if a.dtype.kind == "f" else a for a in map(np.asarray, inputs)]
    with exact_tensors(arrays) as exact_inputs:
        exact = {"result": op(*exact_inputs).numpy(), **_gradients(op, exact_inputs)}
    tensors = list(map(tensor, arrays))
    name, launch, result = _bound(op, tensors)
    launch()
    found = {"result": context.backend().download(result), **_gradients(op, tensors)}
    errors = {part: _error(found[part], exact[part]) for part in exact}
    _check_errors(op, errors, tolerance)
    if not all(np.array_equal(x.numpy(), a, equal_nan=True) for x, a in zip(tensors, arrays)):
        raise AssertionError(f"{op.label} writes to its inputs, which it may only read")
    if len(errors) > 1:
        errors["backward against differences"] = check_gradients(op, *arrays)
    seconds = {"reference": _time(_bound(replace(op, cuda=None), tensors)[1])}
    notes = [f"on {backends.describe_device()}"]
    if name != "reference":
        seconds["kernel"] = _time(launch)
    elif op.cuda:
        notes.append('the CUDA kernel was NOT checked: that needs the "cuda" device')
    return OpCheck(errors, seconds, notes)
