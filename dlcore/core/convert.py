"""Which dtype an array from outside gets."""

from typing import Any

import numpy as np

from dlcore.core import context
from dlcore.core.errors import InputError
from dlcore.core.spec import BOOL, FLOAT32, FLOAT64, INT32, UINT8, UINT16, UINT32, Array, check_size

DTYPES = (FLOAT32, INT32, UINT8, BOOL, UINT16, UINT32)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or hasattr(type(value), "__cuda_array_interface__")


def checked_dtype(dtype: Any) -> np.dtype:
    """The dtype that a user named. Python's `float` and `int` mean 32 bits."""
    found = np.dtype(FLOAT32 if dtype is float else INT32 if dtype is int else dtype)
    if found in DTYPES or (found == FLOAT64 and context.backend().has_float64):
        return found
    names = ", ".join(map(str, DTYPES))
    raise InputError(f'tensors cannot be {found}: use {names}, or float64 on the "numpy" device')


def storage_dtype(array: Array) -> np.dtype:
    """The array's own dtype if kernels have it, or else the 32-bit one of its kind."""
    dtype = array.dtype
    if dtype in DTYPES or (dtype == FLOAT64 and context.backend().has_float64):
        return dtype
    if dtype.kind == "f":
        return FLOAT32
    if dtype.kind not in "iu":
        raise InputError(f"a tensor holds real numbers, but this array's dtype is {dtype}")
    if array.size and not -(2**31) <= int(array.min()) <= int(array.max()) < 2**31:
        raise InputError("these integers do not fit in 32 bits: convert them to float32")
    return INT32


def as_array(values: Any, dtype: Any = None) -> Array:
    """An array as it is; numbers and nested lists as a host array, with floats as float32."""
    if not is_array(values):
        try:
            values = np.asarray(values)
        except ValueError as error:
            raise InputError(f"these values do not form an array: {error}") from None
        if values.dtype == FLOAT64 and dtype is None:
            values = values.astype(FLOAT32)
    check_size(values.shape)
    return values
