"""The namespace through which the formulas of `dlcore.ops.formulas` print as CUDA C++."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from dlcore.backends.cuda.storage import c_type
from dlcore.core.spec import BOOL, FLOAT32, INT32, UINT32


def literal(number: float, dtype: np.dtype) -> str:
    if dtype.kind != "f":
        return f"{c_type(dtype)}({int(number)}ll)"
    with np.errstate(over="ignore"):
        single = np.float32(number)
    if np.isfinite(single):
        return f"({float(single)!r}f)"
    return f"__uint_as_float({single.view(UINT32):#x}u)"


def _binary(symbol: str, swap: bool = False, gives: np.dtype | None = None) -> Callable[..., Expr]:
    def method(self: Expr, other: Any) -> Expr:
        a, b = self.code, self.beside(other).code
        if self.dtype.kind != "f" and symbol in ("+", "-", "*"):
            a, b = f"u32({a})", f"u32({b})"  # wraps as NumPy does; signed overflow is undefined
        code = f"{b} {symbol} {a}" if swap else f"{a} {symbol} {b}"
        return self.printer.line(code, self.dtype if gives is None else gives)

    return method


class Expr:
    """A variable or a literal. Its operators print a line and return the new variable."""

    def __init__(self, printer: Printer, code: str, dtype: np.dtype) -> None:
        self.printer, self.code, self.dtype = printer, code, dtype

    def beside(self, other: Any) -> Expr:
        """`other`, where a Python number takes this value's dtype."""
        return other if isinstance(other, Expr) else self.printer.constant(other, self.dtype)

    def astype(self, dtype: Any) -> Expr:
        dtype = np.dtype(dtype)
        wraps = self.dtype.kind == "f" and dtype.kind == "u"  # CUDA would saturate
        return self.printer.line(f"(long long){self.code}" if wraps else self.code, dtype)

    def __neg__(self) -> Expr:
        return self.printer.line(f"-{self.code}", FLOAT32) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Expr:
        return self.printer.line(f"{'!' if self.dtype == BOOL else '~'}{self.code}", self.dtype)

    __add__, __radd__ = _binary("+"), _binary("+", swap=True)
    __sub__, __rsub__ = _binary("-"), _binary("-", swap=True)
    __mul__, __rmul__ = _binary("*"), _binary("*", swap=True)
    __truediv__, __rtruediv__ = _binary("/"), _binary("/", swap=True)
    __and__, __or__, __xor__, __rshift__ = map(_binary, ["&", "|", "^", ">>"])
    __lt__, __le__ = _binary("<", gives=BOOL), _binary("<=", gives=BOOL)
    __gt__, __ge__ = _binary(">", gives=BOOL), _binary(">=", gives=BOOL)
    __eq__: Any = _binary("==", gives=BOOL)
    __ne__: Any = _binary("!=", gives=BOOL)


def _function(name: str) -> Callable[..., Expr]:
    def method(self: Printer, first: Expr, *others: Any) -> Expr:
        arguments = ", ".join(first.beside(value).code for value in (first, *others))
        return self.line(f"{name}({arguments})", FLOAT32)

    return method


class Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []

    def line(self, code: str, dtype: np.dtype = INT32) -> Expr:
        name = f"v{len(self.lines)}"
        self.lines.append(f"const {c_type(dtype)} {name} = {code};")
        return Expr(self, name, dtype)

    def constant(self, number: float, dtype: np.dtype) -> Expr:
        return Expr(self, literal(number, dtype), dtype)

    def where(self, test: Expr, a: Any, b: Any) -> Expr:
        typed = a if isinstance(a, Expr) else b
        code = f"{test.code} ? {typed.beside(a).code} : {typed.beside(b).code}"
        return self.line(code, typed.dtype)

    def abs(self, x: Expr) -> Expr:
        if x.dtype.kind == "f":
            return self.line(f"fabsf({x.code})", FLOAT32)
        return self.where(x < 0, -x, x) if x.dtype.kind == "i" else x

    sqrt, floor, power = _function("sqrtf"), _function("floorf"), _function("powf")
    exp, log, tanh = _function("expf"), _function("logf"), _function("tanhf")
    sin, cos = _function("sinf"), _function("cosf")
