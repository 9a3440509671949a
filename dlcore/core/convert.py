"""Which dtype an array from outside gets."""

from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from dlcore.core import context
from dlcore.core.errors import InputError, UsageError
from dlcore.core.spec import BOOL, FLOAT32, FLOAT64, INT32, UINT8, UINT16, UINT32, Array, check_size

DTYPES = (FLOAT32, INT32, UINT8, BOOL, UINT16, UINT32)


def is_array(value: object) -> bool:
    """Whether it is an array of NumPy's, CuPy's or another library's, rather than a Tensor."""
    kind = type(value)
    if kind is np.ndarray or hasattr(kind, "pinned"):
        return kind is np.ndarray
    return hasattr(kind, "__dlpack__") or hasattr(kind, "__cuda_array_interface__")


def _holds_float_tensors(values: Any) -> bool:
    if isinstance(values, list | tuple):
        return any(map(_holds_float_tensors, values))
    return hasattr(type(values), "pinned") and values.dtype.kind == "f"


def native(values: Any) -> Array:
    """A NumPy or CuPy array as it is, and anything else as a NumPy array."""
    if type(values) is np.ndarray:
        return values
    if hasattr(type(values), "__cuda_array_interface__") and isinstance(values.dtype, np.dtype):
        return values
    if context.mode.tape is not None and _holds_float_tensors(values):
        raise UsageError(
            "no gradient flows through a list of tensors: join them with dl.stack, "
            "or pass their .numpy() if none is needed"
        )
    if np.ma.is_masked(values):
        raise InputError("a tensor cannot have masked values: choose theirs with .filled()")
    try:
        has_only_dlpack = hasattr(values, "__dlpack__") and not hasattr(values, "__array__")
        return np.from_dlpack(values) if has_only_dlpack else np.asarray(values)
    except (ValueError, TypeError, BufferError) as error:
        raise InputError(f"these values do not form an array: {error}") from None


def _is_supported(dtype: np.dtype) -> bool:
    return dtype in DTYPES or (dtype == FLOAT64 and context.backend().has_float64)


def checked_dtype(dtype: Any) -> np.dtype:
    """The dtype that a user named. Python's `float` and `int` mean 32 bits."""
    with suppress(TypeError):
        found = np.dtype(FLOAT32 if dtype is float else INT32 if dtype is int else dtype)
        if _is_supported(found):
            return found
    names, name = ", ".join(map(str, DTYPES)), getattr(dtype, "__name__", dtype)
    raise InputError(f'tensors cannot be {name}: use {names}, or float64 on the "numpy" device')


def extremes(array: Array) -> tuple[Any, Any]:
    """(min, max), or NaN."""
    if type(array) is np.ndarray:  # on a batch of labels, a quarter of the time
        return array.item(array.argmin()), array.item(array.argmax())
    return array.min().item(), array.max().item()


@cache
def _limits(source: np.dtype, dtype: np.dtype) -> tuple[int, int] | None:
    """The range of an integer `dtype`, if values of `source` can lie outside it."""
    is_narrower = dtype.kind in "iu" and not np.can_cast(source, dtype)
    return (np.iinfo(dtype).min, np.iinfo(dtype).max) if is_narrower else None


def check_fits(array: Array, dtype: np.dtype) -> None:
    """Refuse values that `dtype` would turn into unrelated ones."""
    if array.dtype.kind not in "biuf":
        raise InputError(f"a tensor holds real numbers, but these values are {array.dtype}")
    if array.size and (limits := _limits(array.dtype, dtype)):
        low, high = extremes(array)
        if not limits[0] <= low <= high <= limits[1]:
            raise InputError(f"values from {low} to {high} do not fit in {dtype}: use float32")


def storage_dtype(array: Array) -> np.dtype:
    """The array's own dtype if kernels have it, or else the 32-bit one of its kind."""
    if _is_supported(array.dtype):
        return array.dtype
    dtype = FLOAT32 if array.dtype.kind == "f" else INT32
    check_fits(array, dtype)
    return dtype


def as_array(values: Any, dtype: Any = None) -> Array:
    """An array as it is; numbers and nested lists as a host array, with floats as float32."""
    array = native(values)
    check_size(array.shape)
    if dtype is None and array.dtype == FLOAT64 and not is_array(values):
        return array.astype(FLOAT32)
    return array


def scalar(value: float, dtype: np.dtype) -> np.ndarray:
    """A Python number as an array with no axes."""
    try:
        return np.array(value, dtype)
    except (OverflowError, ValueError):
        message = f"{value} does not fit in {dtype}: convert the tensor with .astype()"
        raise InputError(message) from None
