"""The Tensor, and `apply`, through which every operation runs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from dlcore.core import context, hosting
from dlcore.core.convert import as_array, check_fits, checked_dtype, storage_dtype
from dlcore.core.errors import InputError, TraceError, UsageError
from dlcore.core.executor import executor
from dlcore.core.graph import Value
from dlcore.core.methods import Absent, augmented, call, forwarded
from dlcore.core.op import Op
from dlcore.core.spec import BOOL, FLOAT32, INT32, Array, Shape, Spec

Axes = int | Sequence[int] | None


def _refuse_edit(*_: Any) -> None:
    raise UsageError("change a tensor with x.assign(values), or x.assign(dl.where(mask, new, x))")


class Tensor:
    """An array on the current device. Only `assign` changes one, and it changes no other."""

    __slots__ = (
        "__weakref__", "backend", "in_layer", "origin", "pinned", "shared", "spec", "storage",
        "version",
    )  # fmt: skip

    def __init__(self, data: Any, spec: Spec) -> None:
        self.storage = data  # an array, or a graph's Value while tracing
        self.spec = spec
        self.backend = context.device.chosen or context.backend()
        self.origin: Origin | None = None
        self.version = 0
        self.shared = False  # another tensor may read the same memory
        self.pinned = False  # the memory is this tensor's alone, and stays where it is
        self.in_layer = False  # known to be a layer's parameter or buffer

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> np.dtype:
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        return len(self.spec.shape)

    @property
    def size(self) -> int:
        return self.spec.size

    # Memory

    # `weight.data = array` is a habit from PyTorch, and kernels would misread such an array.
    data = property(attrgetter("storage"), _refuse_edit)

    def array(self) -> Array:
        """The array behind this tensor, brought to the current device first. Do not edit it."""
        if self.backend is context.device.chosen and type(self.storage) is not Value:
            return self.storage
        if isinstance(self.storage, Value):
            raise TraceError(
                "this tensor was made inside a compiled function and has no values outside: "
                "return it, alone or in a tuple, list or dictionary, or store it with .assign() "
                "into a tensor made outside"
            )
        backend = context.backend()
        if self.backend is not backend:
            checked_dtype(self.dtype)
            self.storage = backend.copy(self.backend.download(self.storage))
            self.backend, self.shared = backend, False
        return self.storage

    def share(self) -> Array:
        """An array with the present values, which no later `assign` will change."""
        if self.pinned:
            return context.backend().copy(self.array())
        array = self.array()
        self.shared = True
        return array

    def pin(self) -> Array:
        """The array, made safe to write in place and to bind into a compiled program."""
        array = self.array()
        if self.shared:
            self.storage, self.shared = self.backend.copy(array), False
        self.pinned = True
        return self.storage

    def assign(self, values: Any) -> None:
        """Overwrite the values in place, so that compiled functions see them."""
        source = values if isinstance(values, Tensor) else as_array(values, self.dtype)
        if source.shape != self.shape:
            raise InputError(f"cannot assign shape {source.shape} to a tensor of {self.shape}")
        if source.dtype.kind == "f" and self.dtype.kind != "f":
            raise InputError(f"cannot assign {source.dtype} to {self.dtype}: use .astype() first")
        source = source if isinstance(source, Tensor) else tensor(source, self.dtype)
        if self.origin and self.origin.inputs and source.origin and context.mode.tape is not None:
            raise UsageError(
                "no gradient flows through assign, and this tensor was computed while recording: "
                "write x = values, or x.assign(values.detach()) if none is needed"
            )
        executor().assign(self, call("astype", source, self.dtype))
        self.origin = None

    def detach(self) -> Tensor:
        """The same values, through which no gradient flows."""
        return view(self, self.shape)

    # Reading on the host

    def numpy(self) -> np.ndarray:
        """A copy on the host. Raises if a step since the last read had a bad label or loss."""
        array = executor().read(self)
        call("raise_if_faulted")
        return array

    def item(self) -> Any:
        if self.size != 1:
            raise InputError(f"only one element can be read as a number, but this is {self.spec}")
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype=dtype)

    __array_ufunc__ = hosting.array_ufunc
    __array_function__ = hosting.array_function

    def __dlpack__(self, **options: Any) -> Any:
        """The memory, for another library to read."""
        if context.mode.tracer:
            executor().read(self)  # raises, naming the line
        call("raise_if_faulted")
        return self.share().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.array().__dlpack_device__()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError(f"only a single integer can be an index, but this is {self.spec}")
        return self.item()

    def __format__(self, style: str) -> str:
        return format(self.item(), style) if style else repr(self)

    def __repr__(self) -> str:
        if context.mode.tracer or isinstance(self.storage, Value):
            return f"tensor(traced {self.spec})"
        parts = [np.array2string(self.numpy(), separator=", ", prefix="tensor(")]
        parts += [f"shape={self.shape}"] * (self.size > np.get_printoptions()["threshold"])
        parts += [f"dtype={self.dtype}"] * (self.dtype not in (FLOAT32, INT32, BOOL))
        return f"tensor({', '.join(parts)})"

    def __deepcopy__(self, memo: object = None) -> Tensor:
        return view(self, self.shape, type(self))

    __copy__ = __deepcopy__

    def __reduce__(self) -> Any:
        raise UsageError("tensors cannot be pickled: use x.numpy(), or dl.save for a model")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    # Arithmetic, with NumPy's meaning

    __add__ = forwarded("pointwise", "add")
    __radd__ = forwarded("pointwise", "add", swap=True)
    __sub__ = forwarded("pointwise", "subtract")
    __rsub__ = forwarded("pointwise", "subtract", swap=True)
    __mul__ = forwarded("pointwise", "multiply")
    __rmul__ = forwarded("pointwise", "multiply", swap=True)
    __truediv__ = forwarded("pointwise", "divide")
    __rtruediv__ = forwarded("pointwise", "divide", swap=True)
    __pow__ = forwarded("power")
    __rpow__ = forwarded("power", swap=True)
    __matmul__ = forwarded("matmul")
    __rmatmul__ = forwarded("matmul", swap=True)
    __iadd__ = augmented("add", "+")
    __isub__ = augmented("subtract", "-")
    __imul__ = augmented("multiply", "*")
    __itruediv__ = augmented("divide", "/")
    __neg__ = forwarded("pointwise", "negative")
    __abs__ = forwarded("pointwise", "abs")
    __lt__ = forwarded("pointwise", "less")
    __le__ = forwarded("pointwise", "less_equal")
    __gt__ = forwarded("pointwise", "less", swap=True)
    __ge__ = forwarded("pointwise", "less_equal", swap=True)
    __eq__ = forwarded("pointwise", "equal")  # type: ignore[assignment]
    __ne__ = forwarded("pointwise", "not_equal")  # type: ignore[assignment]
    __and__ = __rand__ = forwarded("pointwise", "and")
    __or__ = __ror__ = forwarded("pointwise", "or")
    __xor__ = __rxor__ = forwarded("pointwise", "xor")
    __invert__ = forwarded("pointwise", "invert")
    __hash__ = object.__hash__

    def _new(self, result: Tensor) -> Tensor:
        """`result`, or a twin if it is this very tensor, which `assign` may change."""
        return call("alias", self, self.shape) if result is self else result

    def __getitem__(self, key: Any) -> Tensor:
        return self._new(call("index", self, key))

    __setitem__ = _refuse_edit

    def astype(self, dtype: Any) -> Tensor:
        return self._new(call("astype", self, dtype))

    def reshape(self, *shape: Any) -> Tensor:
        return self._new(call("reshape", self, _lengths(shape)))

    def flatten(self) -> Tensor:
        return self.reshape(-1)

    def squeeze(self) -> Tensor:
        return self.reshape([length for length in self.shape if length > 1])

    def transpose(self, *axes: Any) -> Tensor:
        return self._new(call("transpose", self, _lengths(axes) or None))

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self._new(call("reduce", "sum", self, axis, keepdims))

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self._new(call("reduce", "max", self, axis, keepdims))

    def min(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self._new(call("reduce", "min", self, axis, keepdims))

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return call("mean", self, axis, keepdims)

    def var(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return call("var", self, axis, keepdims)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Tensor:
        return call("argmax", self, axis, keepdims)

    backward = Absent("call opt.update(dl.grad(loss, opt.parameters)) inside `with dl.training():`")
    grad = Absent("dl.grad(loss, tensors) returns gradients")
    to = Absent("tensors follow dl.set_device(name), and .astype() converts them")


def _lengths(arguments: tuple[Any, ...]) -> Shape:
    """Both `f(2, 3)` and `f((2, 3))`."""
    is_nested = len(arguments) == 1 and isinstance(arguments[0], Sequence | np.ndarray)
    return tuple(arguments[0]) if is_nested else arguments


def _twin(result: Tensor) -> Tensor:
    """`detach`, in fewer steps, for a tensor that has only just been computed."""
    twin = Tensor(result.storage, result.spec)
    twin.shared = result.shared = True
    return twin


class Origin:
    """How a recorded tensor was computed."""

    __slots__ = ("__weakref__", "inputs", "op", "outputs", "parents", "serial", "versions")
    _serials = itertools.count()

    def __init__(self, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self.op = op
        self.serial = next(self._serials)
        self.inputs = inputs
        self.parents = [tensor.origin for tensor in inputs]
        self.versions = list(map(executor().version, inputs))
        # Twins of the outputs: the outputs themselves would make a cycle that only gc frees.
        self.outputs = [_twin(output) for output in outputs]

    def drop(self) -> None:
        self.inputs, self.parents, self.outputs = (), [], []


def record(op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """While recording, note that the first output came from `op`."""
    tape = context.mode.tape
    if tape is not None and outputs[0].spec.dtype.kind == "f":
        outputs[0].origin = Origin(op, inputs, outputs)
        tape.add(outputs[0].origin)


def apply_all(op: Op, *inputs: Tensor) -> list[Tensor]:
    outputs = list(map(Tensor, *executor().run(op, inputs)))
    record(op, inputs, outputs)
    return outputs


def apply(op: Op, *inputs: Tensor) -> Tensor:
    """Launch an operation, or add it to the graph being traced, and return its first result."""
    return apply_all(op, *inputs)[0]


def view(source: Tensor, shape: Shape, kind: type[Tensor] = Tensor) -> Tensor:
    """The same values under another shape, unrecorded."""
    result = kind(executor().view(source, shape), Spec(shape, source.dtype))
    result.shared = True
    return result


def tensor(values: Any, dtype: Any = None, copy: bool = True) -> Tensor:
    """A copy of an array, a number or nested lists on the current device.

    Integers become int32 and floats float32, unless kernels have their dtype already.
    With `copy=False` it reads the array's own memory if the device can, and never writes to it.
    """
    if isinstance(values, Tensor):
        return values.detach() if dtype is None else values.detach().astype(dtype)
    array = as_array(values, dtype)
    if dtype is None:
        dtype = storage_dtype(array)
    else:
        dtype = checked_dtype(dtype)
        check_fits(array, dtype)
    lent = None if copy or context.mode.tracer else context.backend().borrow(array, dtype)
    data = executor().upload(array, dtype) if lent is None else lent
    result = Tensor(data, Spec(array.shape, dtype))
    result.shared = lent is not None
    return result


def stored(values: Any, dtype: np.dtype) -> Tensor:
    """A tensor for state that outlives a call, even if it is first needed while tracing."""
    with context.using(tracer=None):
        result = tensor(values, dtype)
        result.pin()
    return result


def as_tensor(values: Any) -> Tensor:
    return values if isinstance(values, Tensor) else tensor(values)
