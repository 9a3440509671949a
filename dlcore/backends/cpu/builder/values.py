"""Scalars and vectors in registers."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from dlcore.core.spec import BOOL, INT32

if TYPE_CHECKING:
    from dlcore.backends.cpu.builder.code import Code

INDEX = np.dtype(np.int64)
Index = Any  # an int, known while emitting, or a Val of INDEX


@cache
def type_name(dtype: np.dtype, lanes: int = 1) -> str:
    if dtype.kind == "f":
        scalar = "float" if dtype.itemsize == 4 else "double"
    else:
        scalar = "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def literal(number: float, dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", dtype.type(number)).hex()
    return str(int(number))


def _arithmetic(floats: str, integers: str, neutral: int | None = None) -> tuple[Any, Any]:
    """An operator and its reflected form. Indices skip `+ 0` and `* 1`, to keep the IR short."""

    def emit(a: Val, b: Val) -> Val:
        opcode = floats if a.dtype.kind == "f" else integers
        return a.like(f"{opcode} {a}, {b.name}")

    def forward(self: Val, other: Any) -> Val:
        skip = self.dtype is INDEX and type(other) is int and other == neutral
        return self if skip else emit(*matched(self, other))

    def reflected(self: Val, other: Any) -> Val:
        commutes = self.dtype is INDEX and integers in ("add", "mul")
        return forward(self, other) if commutes else emit(*matched(other, self))

    return forward, reflected


def _comparison(test: str) -> Callable[[Val, Any], Val]:
    def compare(self: Val, other: Any) -> Val:
        a, b = matched(self, other)
        if a.dtype.kind == "f":
            opcode = "fcmp une" if test == "ne" else f"fcmp o{test}"
        else:
            sign = "" if test in ("eq", "ne") else "s" if a.dtype.kind == "i" else "u"
            opcode = f"icmp {sign}{test}"
        return a.code.value(f"{opcode} {a}, {b.name}", BOOL, a.lanes)

    return compare


class Val:
    """A scalar, or a vector of any width: LLVM fits it to the registers that there are.

    A scalar or a Python number beside a vector is repeated across its lanes.
    """

    __slots__ = ("code", "dtype", "lanes", "name", "type")

    def __init__(self, code: Code, name: str, dtype: np.dtype, lanes: int) -> None:
        self.code, self.name, self.dtype, self.lanes = code, name, dtype, lanes
        self.type = type_name(dtype, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("this value exists only when the kernel runs: use code.when or where")

    def like(self, instruction: str) -> Val:
        return self.code.value(instruction, self.dtype, self.lanes)

    __add__, __radd__ = _arithmetic("fadd", "add", 0)
    __sub__, __rsub__ = _arithmetic("fsub", "sub", 0)
    __mul__, __rmul__ = _arithmetic("fmul", "mul", 1)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", "")
    __floordiv__, __rfloordiv__ = _arithmetic("", "udiv", 1)  # of numbers that are not negative
    __mod__, __rmod__ = _arithmetic("", "urem")
    __and__, __rand__ = _arithmetic("", "and")
    __or__, __ror__ = _arithmetic("", "or")
    __xor__, __rxor__ = _arithmetic("", "xor")
    __lshift__, __rlshift__ = _arithmetic("", "shl")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = map(_comparison, ("eq", "ne"))  # type: ignore[assignment]

    def __rshift__(self, bits: int) -> Val:
        opcode = "ashr" if self.dtype.kind == "i" else "lshr"
        return self.like(f"{opcode} {self}, {matched(self, bits)[1].name}")

    def __neg__(self) -> Val:
        return self.like(f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Val:
        return self ^ -1

    def astype(self, dtype: np.dtype) -> Val:
        old, new = self.dtype, np.dtype(dtype)
        if new.kind == "b" and old.kind != "b":
            return self != 0
        if type_name(old) == type_name(new):
            return Val(self.code, self.name, new, self.lanes)
        if old.kind == "f" and new.kind != "f":
            # Through a wider integer, so that -1.0 wraps as it does in NumPy.
            wide = INDEX if new == np.uint32 else INT32 if new.itemsize < 4 else new
            whole = self._convert("fptosi", wide)
            return whole.like(f"freeze {whole}").astype(new)
        if new.kind == "f":
            resize = "fpext" if new.itemsize > old.itemsize else "fptrunc"
            return self._convert({"f": resize, "i": "sitofp"}.get(old.kind, "uitofp"), new)
        extend = "sext" if old.kind == "i" else "zext"
        return self._convert("trunc" if new.itemsize < old.itemsize else extend, new)

    def bits_as(self, dtype: np.dtype) -> Val:
        return self._convert("bitcast", dtype)

    def _convert(self, opcode: str, dtype: np.dtype) -> Val:
        return self.code.value(
            f"{opcode} {self} to {type_name(dtype, self.lanes)}", dtype, self.lanes
        )

    def intrinsic(self, name: str, *others: Any) -> Val:
        """`llvm.NAME` on this value and others of its type."""
        values = matched(self, *others)
        first = values[0]
        suffix = f"v{first.lanes}" * (first.lanes > 1) + f"f{8 * first.dtype.itemsize}"
        return first.like(f"call {first.type} @llvm.{name}.{suffix}({', '.join(map(str, values))})")

    def fma(self, factor: Any, term: Any) -> Val:
        """self * factor + term, in one instruction where the processor has it."""
        return self.intrinsic("fmuladd", factor, term)

    # Lanes

    def splat(self, lanes: int) -> Val:
        if self.lanes == lanes:
            return self
        assert self.lanes == 1, f"{self.lanes} lanes where {lanes} are needed"
        return from_lanes([self], lanes).shuffle([0] * lanes)

    def lane(self, lane: int) -> Val:
        if self.lanes == 1:
            return self
        return self.code.value(f"extractelement {self}, i32 {lane}", self.dtype, 1)

    def shuffle(self, lanes: Sequence[int], other: Val | None = None) -> Val:
        """The given lanes of this vector followed by `other`."""
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        second = self if other is None else other
        return self.code.value(f"shufflevector {self}, {second}, {mask}", self.dtype, len(lanes))

    def resized(self, lanes: int) -> Val:
        """The first `lanes` lanes, with zeros past the end."""
        if lanes == self.lanes or lanes == 1:
            return self if lanes > 1 else self.lane(0)
        if self.lanes == 1:
            return from_lanes([self], lanes)
        zeros = self.code.constant(0, self.dtype, self.lanes)
        return self.shuffle([min(lane, self.lanes) for lane in range(lanes)], zeros)


def from_lanes(scalars: Sequence[Val], lanes: int) -> Val:
    """A vector that starts with these scalars and ends with zeros."""
    if lanes == 1:
        return scalars[0]
    vector = scalars[0].code.constant(0, scalars[0].dtype, lanes)
    for lane, scalar in enumerate(scalars):
        vector = vector.like(f"insertelement {vector}, {scalar}, i32 {lane}")
    return vector


def matched(*operands: Any) -> list[Val]:
    """Vals and numbers as Vals of one type."""
    widest = max([x for x in operands if isinstance(x, Val)], key=attrgetter("lanes"))
    code, dtype, lanes = widest.code, widest.dtype, widest.lanes
    return [
        x.splat(lanes) if isinstance(x, Val) else code.constant(x, dtype, lanes) for x in operands
    ]


def where(test: Any, a: Any, b: Any) -> Any:
    if not isinstance(test, Val):
        return a if test else b
    if not isinstance(a, Val) and not isinstance(b, Val):
        a = test.code.constant(a, INDEX)
    a, b = matched(a, b)
    lanes = max(test.lanes, a.lanes)
    test, a, b = test.splat(lanes), a.splat(lanes), b.splat(lanes)
    return a.like(f"select {test}, {a}, {b}")


def minimum(a: Any, b: Any) -> Any:
    """The smaller one; `b` if either is NaN."""
    return where(a < b, a, b)


def maximum(a: Any, b: Any) -> Any:
    return where(a > b, a, b)
