"""Shapes and dtypes."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from dlcore.core.errors import InputError

Shape = tuple[int, ...]
Array = Any  # a NumPy or CuPy array

BOOL = np.dtype(np.bool_)
UINT8 = np.dtype(np.uint8)
UINT16 = np.dtype(np.uint16)
INT32 = np.dtype(np.int32)
UINT32 = np.dtype(np.uint32)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)

# Kernels may index with 32-bit integers.
MAX_ELEMENTS = 2**31 - 1


class Spec(NamedTuple):
    """All that is known of a tensor before it is computed."""

    shape: Shape
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def as_shape(lengths: Any) -> Shape:
    """One length or several, as Python's integers."""
    try:
        return tuple(map(operator.index, lengths if np.iterable(lengths) else [lengths]))
    except TypeError:
        raise InputError(f"a shape is made of whole numbers, but got {lengths!r}") from None


def check_size(shape: Shape) -> None:
    if min(shape, default=1) < 1:
        raise InputError(f"a tensor of shape {shape} would be empty: every axis needs an element")
    if math.prod(shape) > MAX_ELEMENTS:
        raise InputError(
            f"a tensor of shape {shape} is over the limit of 2^31 - 1 elements: use a smaller batch"
        )


def strides_of(shape: Shape) -> Shape:
    """Strides of a C-ordered array, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def broadcast_strides(shape: Shape, target: Shape) -> Shape:
    """Strides that read an array of `shape` as if it were broadcast to `target`."""
    own = (0 if length == 1 else stride for length, stride in zip(shape, strides_of(shape)))
    return (0,) * (len(target) - len(shape)) + tuple(own)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple
