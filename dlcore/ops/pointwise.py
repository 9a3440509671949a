"""Operations that compute each element by itself, with NumPy's broadcasting."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np

from dlcore.core.convert import checked_dtype
from dlcore.core.errors import InputError
from dlcore.core.executor import executor
from dlcore.core.methods import call, register
from dlcore.core.op import Op
from dlcore.core.spec import BOOL, FLOAT32, FLOAT64, INT32, UINT32, Array, Shape, Spec, as_shape
from dlcore.core.tensor import Tensor, apply, apply_all, as_tensor
from dlcore.ops.formulas import FORMULAS

Operand = Any  # a Tensor, an array or a number
NUMBERS = (bool, int, float)


@dataclass(frozen=True)
class Elementwise(Op):
    """An operation that the fuser may merge with its neighbours."""

    def formula(self, m: Any, *values: Any) -> Any:
        """One element of the result, in the namespace `m` (see `formulas`)."""
        raise NotImplementedError

    def reference(self, xp: Any, *inputs: Array) -> Array:
        with np.errstate(all="ignore"):
            return self.formula(xp, *inputs)


@dataclass(frozen=True)
class Pointwise(Elementwise):
    """A row of `FORMULAS`. The inputs share one dtype, but for the test of `where`."""

    name: str

    @property
    def label(self) -> str:
        return self.name

    def infer(self, *inputs: Spec) -> Spec:
        shapes = [spec.shape for spec in inputs]
        try:
            shape = np.broadcast_shapes(*shapes)
        except ValueError:
            listed = " and ".join(map(str, shapes))
            raise InputError(f"{self.name}: shapes {listed} do not broadcast together") from None
        return Spec(shape, np.dtype(FORMULAS[self.name].gives or inputs[-1].dtype))

    def formula(self, m: Any, *values: Any) -> Any:
        return FORMULAS[self.name].value(m, *values)

    def gradient(
        self, index: int, grad: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Tensor | None:
        rule = FORMULAS[self.name].gradients[index]
        return rule and sum_to(rule(pointwise, grad, outputs[0], *inputs), inputs[index].shape)


@dataclass(frozen=True)
class Cast(Elementwise):
    dtype: np.dtype

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(inputs[0].shape, self.dtype)

    def formula(self, m: Any, *values: Any) -> Any:
        return values[0].astype(self.dtype)

    def gradient(
        self, index: int, grad: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Tensor | None:
        return grad.astype(inputs[0].dtype)


@dataclass(frozen=True)
class Broadcast(Elementwise):
    shape: Shape

    def infer(self, *inputs: Spec) -> Spec:
        own = inputs[0].shape
        fits = all(a in (1, b) for a, b in zip(reversed(own), reversed(self.shape)))
        if not fits or len(own) > len(self.shape):
            raise InputError(f"shape {own} does not broadcast to {self.shape}")
        return Spec(self.shape, inputs[0].dtype)

    def formula(self, m: Any, *values: Any) -> Any:
        return values[0]

    def reference(self, xp: Any, *inputs: Array) -> Array:
        return xp.broadcast_to(inputs[0], self.shape)

    def gradient(
        self, index: int, grad: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Tensor | None:
        return sum_to(grad, inputs[0].shape)


@dataclass(frozen=True)
class Constant(Op):
    """A number in a traced graph. It is kept as bytes, so that NaN equals NaN and -0 is not 0."""

    bits: bytes
    dtype: np.dtype

    @property
    def value(self) -> Any:
        return np.frombuffer(self.bits, self.dtype).item()

    def infer(self, *inputs: Spec) -> Spec:
        return Spec((), self.dtype)

    def reference(self, xp: Any, *inputs: Array) -> Array:
        return xp.full((), self.value, self.dtype)


@dataclass(frozen=True)
class Iota(Op):
    """Each element's position in C order, as int32."""

    shape: Shape

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(self.shape, INT32)

    def reference(self, xp: Any, *inputs: Array) -> Array:
        return xp.arange(self.infer().size, dtype=INT32).reshape(self.shape)


def sum_to(grad: Tensor, shape: Shape) -> Tensor:
    """Undo a broadcast from `shape`."""
    if grad.shape == shape:
        return grad
    padded = (1,) * (grad.ndim - len(shape)) + shape
    axes = [axis for axis, length in enumerate(padded) if length != grad.shape[axis]]
    return call("reshape", grad.sum(axes, keepdims=True), shape)


@lru_cache(maxsize=1024)
def common_dtype(name: str, operands: tuple[np.dtype | type, ...]) -> np.dtype:
    """NumPy's promotion, but never widening to 64 bits. Python's number types are weak."""
    dtypes = [operand for operand in operands if isinstance(operand, np.dtype)]
    weak = [operand(0) for operand in operands if not isinstance(operand, np.dtype)]
    dtype = np.result_type(*dtypes, *weak)
    if dtype.kind == "i" and UINT32 in dtypes:
        raise InputError("no dtype holds both uint32 and int32: convert one with .astype()")
    if dtype.itemsize == 8 and FLOAT64 not in dtypes:
        dtype = FLOAT32 if dtype.kind == "f" else INT32
    takes = FORMULAS[name].takes
    if dtype.kind in takes:
        return dtype
    if "f" not in takes:
        raise InputError(f"`{name}` is for integers and booleans, but got {dtype}")
    return INT32 if "i" in takes else FLOAT32


def constant(value: float, dtype: np.dtype) -> Tensor:
    return Tensor(executor().constant(value, dtype), Spec((), dtype))


def _operand(value: Operand) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    return value if type(value) in NUMBERS else as_tensor(value)


_pointwise_op = cache(Pointwise)


@register
def pointwise(name: str, *operands: Operand) -> Tensor:
    """Apply a formula, after bringing its operands to one dtype."""
    inputs = [astype(as_tensor(operands[0]), BOOL)] if name == "where" else []
    values = [x if isinstance(x, Tensor) else _operand(x) for x in operands[len(inputs) :]]
    kinds: Any = tuple([x.spec.dtype if isinstance(x, Tensor) else type(x) for x in values])
    dtype = common_dtype(name, kinds)
    for x, kind in zip(values, kinds):
        convert: Any = astype if isinstance(x, Tensor) else constant
        inputs.append(x if kind is dtype else convert(x, dtype))
    return apply_all(_pointwise_op(name), *inputs)[0]


@register
def astype(x: Tensor, dtype: Any) -> Tensor:
    if x.dtype is dtype:
        return x
    dtype = checked_dtype(dtype)
    return x if x.dtype == dtype else apply(Cast(dtype), x)


@register
def power(base: Operand, exponent: Operand) -> Tensor:
    """`base ** exponent`. Small whole exponents and 0.5 avoid the slow general power."""
    if type(exponent) in NUMBERS:
        if exponent == 0.5:
            return sqrt(base)
        if exponent in (2, 3, 4):
            base = as_tensor(base)
            base = base if base.dtype.kind == "f" or type(exponent) is int else base * 1.0
            square = base * base
            return square if exponent == 2 else square * (base if exponent == 3 else square)
    return pointwise("power", base, exponent)


def broadcast_to(x: Operand, shape: Sequence[int]) -> Tensor:
    x, shape = as_tensor(x), as_shape(shape)
    return x if x.shape == shape else apply(Broadcast(shape), x)


@register
def full(shape: int | Sequence[int], value: float, dtype: Any = FLOAT32) -> Tensor:
    if type(dtype) is int:
        raise InputError(f"{dtype} is no dtype: give the shape as one argument, as in (2, 3)")
    dtype, fill = checked_dtype(dtype), _operand(value)
    fill = fill.astype(dtype) if isinstance(fill, Tensor) else constant(fill, dtype)
    return apply(Broadcast(as_shape(shape)), fill)


def zeros(shape: int | Sequence[int], dtype: Any = FLOAT32) -> Tensor:
    return full(shape, 0, dtype)


def ones(shape: int | Sequence[int], dtype: Any = FLOAT32) -> Tensor:
    return full(shape, 1, dtype)


def arange(count: int) -> Tensor:
    return apply(Iota(as_shape([count])))


def where(test: Operand, a: Operand, b: Operand) -> Tensor:
    return pointwise("where", test, a, b)


def maximum(a: Operand, b: Operand) -> Tensor:
    return pointwise("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    return pointwise("minimum", a, b)


def clip(x: Operand, low: Operand, high: Operand) -> Tensor:
    """`x` limited to [low, high]. At the limits themselves the gradient still reaches `x`."""
    if low is None or high is None:
        raise InputError("clip needs both limits: for one, use dl.maximum or dl.minimum")
    x = as_tensor(x)
    raised = where(x < low, low, x)
    return where(raised > high, high, raised)


def isfinite(x: Operand) -> Tensor:
    return abs(as_tensor(x)) < np.inf


def floor(x: Operand) -> Tensor:
    return pointwise("floor", x)


def sqrt(x: Operand) -> Tensor:
    return pointwise("sqrt", x)


def exp(x: Operand) -> Tensor:
    return pointwise("exp", x)


def log(x: Operand) -> Tensor:
    return pointwise("log", x)


def sin(x: Operand) -> Tensor:
    return pointwise("sin", x)


def cos(x: Operand) -> Tensor:
    return pointwise("cos", x)


def tanh(x: Operand) -> Tensor:
    return pointwise("tanh", x)


def sigmoid(x: Operand) -> Tensor:
    return pointwise("sigmoid", x)


def relu(x: Operand) -> Tensor:
    return pointwise("relu", x)
