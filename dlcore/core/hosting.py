"""NumPy's functions on tensors: they read the values, and give NumPy's results."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from dlcore.core import context
from dlcore.core.errors import UsageError

if TYPE_CHECKING:
    from dlcore.core.tensor import Tensor

# NumPy turns `array + tensor` into np.add(array, tensor), which must give a tensor.
REFLECTED = {
    np.add: "__radd__", np.subtract: "__rsub__", np.multiply: "__rmul__",
    np.divide: "__rtruediv__", np.power: "__rpow__", np.matmul: "__rmatmul__",
    np.less: "__gt__", np.less_equal: "__ge__", np.greater: "__lt__", np.greater_equal: "__le__",
    np.equal: "__eq__", np.not_equal: "__ne__",
    np.bitwise_and: "__rand__", np.bitwise_or: "__ror__", np.bitwise_xor: "__rxor__",
}  # fmt: skip
NEED_NO_VALUES = {np.shape: "shape", np.ndim: "ndim"}


def _on_host(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    def read(item: Any) -> Any:
        if type(item) in (list, tuple):
            return type(item)(map(read, item))
        if not hasattr(type(item), "pinned"):
            return item
        if context.mode.tape is not None and item.dtype.kind == "f":
            raise UsageError(
                f"no gradient flows through NumPy's {function.__name__}: use dlcore's operations, "
                "such as dl.exp(x) and x.sum(), or pass x.numpy() if none is needed"
            )
        array = item.numpy()
        array.flags.writeable = False  # so that `out=tensor` fails, rather than filling a copy
        return array

    return function(*read(args), **{name: read(item) for name, item in kwargs.items()})


def array_ufunc(tensor: Tensor, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    if method != "__call__":
        return _on_host(getattr(ufunc, method), args, kwargs)
    if ufunc in REFLECTED and args[1] is tensor and not kwargs:
        return getattr(tensor, REFLECTED[ufunc])(args[0])
    return _on_host(ufunc, args, kwargs)


def array_function(tensor: Tensor, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if function in NEED_NO_VALUES:
        return getattr(tensor, NEED_NO_VALUES[function])
    return _on_host(function, args, kwargs)
