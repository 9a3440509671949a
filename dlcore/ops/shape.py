"""Operations that move elements without changing them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlcore.core import faults
from dlcore.core.convert import is_array
from dlcore.core.errors import InputError
from dlcore.core.methods import register
from dlcore.core.op import Op
from dlcore.core.spec import INT32, Array, Shape, Spec, as_shape, strides_of
from dlcore.core.tensor import Tensor, apply, as_tensor, record, view
from dlcore.ops.pointwise import Operand, astype, common_dtype, where
from dlcore.ops.reduce import checked_axes, checked_axis


@dataclass(frozen=True)
class Reshape(Op):
    """Costs nothing: the result shares its input's memory."""

    shape: Shape

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(self.shape, inputs[0].dtype)

    def reference(self, xp: Any, *inputs: Array) -> Array:
        return inputs[0].reshape(self.shape)

    def gradient(
        self, index: int, grad: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Tensor | None:
        return grad.reshape(inputs[0].shape)


@dataclass(frozen=True)
class Transpose(Op):
    axes: Shape

    def layout(self, shape: Shape) -> tuple[int, Shape]:
        """The offset and strides at which the result lies in an input of `shape`."""
        strides = strides_of(shape)
        return 0, tuple(strides[axis] for axis in self.axes)

    def infer(self, *inputs: Spec) -> Spec:
        shape, dtype = inputs[0]
        return Spec(tuple(shape[axis] for axis in self.axes), dtype)

    def reference(self, xp: Any, *inputs: Array) -> Array:
        return inputs[0].transpose(self.axes)

    def gradient(
        self, index: int, grad: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Tensor | None:
        return grad.transpose(np.argsort(self.axes).tolist())


@dataclass(frozen=True)
class Slice(Op):
    ranges: tuple[range, ...]  # the positions taken along each axis

    @property
    def key(self) -> tuple[slice, ...]:
        return tuple(slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in self.ranges)

    def layout(self, shape: Shape) -> tuple[int, Shape]:
        """The offset and strides at which the result lies in an input of `shape`."""
        pairs = list(zip(self.ranges, strides_of(shape)))
        return sum(r.start * stride for r, stride in pairs), tuple(r.step * s for r, s in pairs)

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(tuple(map(len, self.ranges)), inputs[0].dtype)

    def reference(self, xp: Any, *inputs: Array) -> Array:
        return inputs[0][self.key]

    def gradient(
        self, index: int, grad: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Tensor | None:
        return apply(Place((self,), inputs[0].shape), grad)


@dataclass(frozen=True)
class Place(Op):
    """Zeros of `shape`, with each input written to its own slice: pad, concatenate, unslice."""

    slices: tuple[Slice, ...]
    shape: Shape

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(self.shape, inputs[0].dtype)

    def reference(self, xp: Any, *inputs: Array) -> Array:
        result = xp.zeros(self.shape, inputs[0].dtype)
        for part, array in zip(self.slices, inputs):
            result[part.key] = array
        return result

    def gradient(
        self, index: int, grad: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Tensor | None:
        return apply(self.slices[index], grad)


@dataclass(frozen=True)
class Take(Op):
    """Rows of the first input, by int32 indices. Indices out of range take the nearest row."""

    def infer(self, *inputs: Spec) -> Spec:
        table, rows = inputs
        return Spec(rows.shape + table.shape[1:], table.dtype)

    def reference(self, xp: Any, *inputs: Array) -> Array:
        table, rows = inputs
        return table[xp.clip(rows, 0, len(table) - 1)]

    def gradient(
        self, index: int, grad: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Tensor | None:
        return apply(TakeGrad(inputs[0].shape), grad, inputs[1])


@dataclass(frozen=True)
class TakeGrad(Op):
    shape: Shape

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(self.shape, inputs[0].dtype)

    def reference(self, xp: Any, *inputs: Array) -> Array:
        grad, rows = inputs
        result = xp.zeros(self.shape, grad.dtype)
        xp.add.at(result, xp.clip(rows, 0, len(result) - 1), grad)
        return result


@register
def alias(x: Tensor, shape: Shape) -> Tensor:
    """A new tensor with the same elements, through which gradients flow."""
    result = view(x, shape)
    record(Reshape(shape), [x], [result])
    return result


@register
def reshape(x: Operand, shape: Sequence[int]) -> Tensor:
    x, shape = as_tensor(x), as_shape(shape)
    if shape == x.shape:
        return x
    size, lengths = x.size, shape
    if shape.count(-1) == 1:
        lengths = tuple(size // max(-math.prod(shape), 1) if n == -1 else n for n in shape)
    if math.prod(lengths) != size or min(lengths, default=1) < 1:
        raise InputError(f"cannot reshape {x.shape}, with {size} elements, to {shape}")
    return x if lengths == x.shape else alias(x, lengths)


@register
def transpose(x: Operand, axes: Sequence[int] | None = None) -> Tensor:
    x = as_tensor(x)
    order = checked_axes(range(x.ndim)[::-1] if axes is None else axes, x.shape)
    if len(order) != x.ndim:
        raise InputError(f"transpose needs each of the {x.ndim} axes once, but got {axes}")
    return x if order == tuple(range(x.ndim)) else apply(Transpose(order), x)


def take(x: Tensor, rows: Operand) -> Tensor:
    rows = as_tensor(rows)
    if not x.shape:
        raise InputError("a tensor with no axes has no rows to take")
    if rows.dtype.kind not in "iu":
        raise InputError(f"indices must be integers, not {rows.dtype}; for a mask use dl.where")
    faults.check_range(rows, -len(x), len(x), faults.BAD_INDEX)
    rows = rows.astype(INT32)
    return apply(Take(), x, where(rows < 0, rows + len(x), rows))


def _expand_ellipsis(parts: list[Any], shape: Shape) -> list[Any]:
    if not any(part is ... for part in parts):
        parts = [*parts, ...]
    missing = len(shape) - sum(part is not None and part is not ... for part in parts)
    if missing < 0 or sum(part is ... for part in parts) > 1:
        raise InputError(f"too many indices for shape {shape}")
    at = next(i for i, part in enumerate(parts) if part is ...)
    return parts[:at] + [slice(None)] * missing + parts[at + 1 :]


def _positions(part: Any, length: int) -> range:
    if isinstance(part, slice):
        try:
            return range(length)[part]
        except (TypeError, ValueError):
            raise InputError(f"a slice takes integers and a step other than 0: {part}") from None
    if isinstance(part, bool) or not isinstance(part, int | np.integer):
        raise InputError(
            "an index is made of integers, slices, None and ..., or is one array of row numbers; "
            f"got {type(part).__name__}"
        )
    if not -length <= part < length:
        raise InputError(f"index {part} is out of range for an axis of length {length}")
    return range(part % length, part % length + 1)


@register
def index(x: Tensor, key: Any) -> Tensor:
    """NumPy's basic indexing, or rows by an array of integers."""
    if isinstance(key, Tensor | list) or is_array(key):
        return take(x, key)
    ranges: list[range] = []
    shape = []
    for part in _expand_ellipsis(list(key) if isinstance(key, tuple) else [key], x.shape):
        if part is None:
            shape.append(1)
            continue
        ranges.append(_positions(part, x.shape[len(ranges)]))
        if isinstance(part, slice):
            shape.append(len(ranges[-1]))
    whole = ranges == [range(length) for length in x.shape]
    return reshape(x if whole else apply(Slice(tuple(ranges)), x), shape)


def pad(x: Operand, widths: Sequence[tuple[int, int]]) -> Tensor:
    """Zeros around `x`: a (before, after) pair for each axis."""
    x = as_tensor(x)
    pairs = [as_shape(pair) for pair in widths] if np.iterable(widths) else []
    if len(pairs) != x.ndim or any(len(pair) != 2 or min(pair) < 0 for pair in pairs):
        raise InputError(f"pad needs {x.ndim} pairs of widths that are 0 or more, got {widths}")
    inner = tuple(range(before, before + n) for n, (before, _) in zip(x.shape, pairs))
    return apply(Place((Slice(inner),), tuple(n + sum(p) for n, p in zip(x.shape, pairs))), x)


def concatenate(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    parts = [as_tensor(part) for part in tensors]
    if not parts:
        raise InputError("there is nothing to concatenate")
    first = parts[0].shape
    axis = checked_axis(axis, first)
    if len({(p.ndim, p.shape[:axis], p.shape[axis + 1 :]) for p in parts}) > 1:
        shapes = [part.shape for part in parts]
        raise InputError(f"shapes {shapes} must agree on all axes but {axis} to be joined")
    ends = list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))
    before, after = tuple(map(range, first[:axis])), tuple(map(range, first[axis + 1 :]))
    slices = tuple(Slice((*before, range(*ends), *after)) for ends in itertools.pairwise(ends))
    dtype = common_dtype("where", tuple(part.dtype for part in parts))
    place = Place(slices, (*first[:axis], ends[-1], *first[axis + 1 :]))
    return apply(place, *(astype(part, dtype) for part in parts))


def stack(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    parts = [as_tensor(part) for part in tensors]
    if len({part.shape for part in parts}) != 1:
        raise InputError(f"stack needs tensors of one shape, got {[p.shape for p in parts]}")
    shape = parts[0].shape
    axis = checked_axis(axis, (*shape, 1))
    return concatenate([part.reshape(*shape[:axis], 1, *shape[axis:]) for part in parts], axis)
