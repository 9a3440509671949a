"""Sums, maxima and minima over axes, and what is built from them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from dlcore.core.errors import InputError
from dlcore.core.methods import call, register
from dlcore.core.op import Op
from dlcore.core.spec import BOOL, FLOAT32, INT32, Array, Shape, Spec
from dlcore.core.tensor import Axes, Tensor, apply
from dlcore.ops.matmul import as_floats
from dlcore.ops.pointwise import Iota, Operand, Pointwise, astype, broadcast_to, exp, log, where


@dataclass(frozen=True)
class Reduce(Op):
    """Reduce float32 or int32 over one run of neighbouring axes, which stay with length 1."""

    kind: str  # "sum", "max" or "min"
    axes: Shape

    @property
    def label(self) -> str:
        return self.kind

    @property
    def combine(self) -> Pointwise:
        """The formula that joins two partial results."""
        return Pointwise({"sum": "add", "max": "maximum", "min": "minimum"}[self.kind])

    def identity(self, dtype: np.dtype) -> float:
        if self.kind == "sum":
            return 0
        low, high = (-np.inf, np.inf) if dtype.kind == "f" else (-(2**31), 2**31 - 1)
        return low if self.kind == "max" else high

    def infer(self, *inputs: Spec) -> Spec:
        shape, dtype = inputs[0]
        return Spec(tuple(1 if i in self.axes else n for i, n in enumerate(shape)), dtype)

    def reference(self, xp: Any, *inputs: Array) -> Array:
        (x,) = inputs
        # NumPy adds along outer axes one row at a time, which loses digits in float32.
        wide = {"dtype": "float64"} if self.kind == "sum" and x.dtype.kind == "f" else {}
        with np.errstate(all="ignore"):
            return getattr(x, self.kind)(axis=self.axes, keepdims=True, **wide)

    def gradient(
        self, index: int, grad: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Tensor | None:
        if self.kind == "sum":
            return broadcast_to(grad, inputs[0].shape)
        winners = inputs[0] == outputs[0]
        return where(winners, grad / winners.sum(self.axes, keepdims=True), 0)


@dataclass(frozen=True)
class WindowSum(Op):
    """The sum of the `size` elements centred on each one along the last axis; zeros outside."""

    size: int

    def infer(self, *inputs: Spec) -> Spec:
        return inputs[0]

    def reference(self, xp: Any, *inputs: Array) -> Array:
        (x,) = inputs
        padded = xp.pad(x, [(0, 0)] * (x.ndim - 1) + [(self.size // 2, self.size // 2)])
        return sum(padded[..., shift : shift + x.shape[-1]] for shift in range(self.size))

    def gradient(
        self, index: int, grad: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Tensor | None:
        return apply(self, grad)


def checked_axes(axis: Axes, shape: Shape) -> Shape:
    """Axes as non-negative numbers, in the order given. None means all."""
    try:
        return normalize_axis_tuple(range(len(shape)) if axis is None else axis, len(shape))
    except (ValueError, TypeError) as error:
        raise InputError(f"axis {axis} does not suit shape {shape}: {error}") from None


def checked_axis(axis: int, shape: Shape) -> int:
    return checked_axes([axis], shape)[0]


@lru_cache(maxsize=1024)
def _plan(kind: str, spec: Spec, axis: Axes, keepdims: bool) -> tuple[Shape, Shape, Shape]:
    """A transpose that brings the axes together, if needed; their run; the result's shape."""
    shape, dtype = spec
    axes = sorted(checked_axes(axis, shape))
    if dtype == np.uint32:
        raise InputError(f"{kind} does not take uint32: convert it with .astype()")
    terms = math.prod(shape[i] for i in axes)
    if kind == "sum" and dtype.kind == "u" and terms * np.iinfo(dtype).max >= 2**31:
        raise InputError(f"a sum of {terms} {dtype} could overflow: use .astype('float32')")
    result = tuple(1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes)
    long = [i for i in axes if shape[i] > 1]
    run = tuple(range(long[0], long[-1] + 1)) if long else ()
    if any(shape[i] > 1 and i not in axes for i in run):
        others = [i for i in range(len(shape)) if i not in axes]
        return (*axes, *others), tuple(range(len(axes))), result
    return (), run, result


@register
def reduce(kind: str, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    axes = tuple(axis) if isinstance(axis, Iterable) else axis
    order, run, shape = _plan(kind, x.spec, axes, keepdims)
    y = x if x.dtype.kind == "f" else astype(x, INT32)
    if order:
        y = y.transpose(order)
    if run:
        y = apply(Reduce(kind, run), y)
    return call("reshape", y if kind == "sum" else astype(y, x.dtype), shape)


@register
def mean(x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    total = (x if x.dtype.kind == "f" or x.dtype == BOOL else x.astype(FLOAT32)).sum(axis, keepdims)
    return total / (x.size // total.size)


@register
def var(x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    return ((x - x.mean(axis, keepdims=True)) ** 2).mean(axis, keepdims)


@register
def argmax(x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    """The position of the first maximum, or of the first NaN."""
    if axis is None:
        return argmax(x.reshape(-1), 0, False).reshape((1,) * x.ndim if keepdims else ())
    axis = checked_axis(axis, x.shape)
    positions = apply(Iota((x.shape[axis],) + (1,) * (x.ndim - axis - 1)))
    best = (x == x.max(axis, keepdims=True)) | (x != x)
    return where(best, positions, x.shape[axis]).min(axis, keepdims)


def log_softmax(x: Operand, axis: int = -1) -> Tensor:
    (x,) = as_floats("log_softmax", x)
    shifted = x - x.detach().max(axis, keepdims=True)
    return shifted - log(exp(shifted).sum(axis, keepdims=True))


def softmax(x: Operand, axis: int = -1) -> Tensor:
    (x,) = as_floats("softmax", x)
    powers = exp(x - x.detach().max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)
