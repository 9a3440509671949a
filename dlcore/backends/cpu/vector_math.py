"""The namespace in which `ops.formulas` prints to LLVM.

LLVM would turn a vector exp, log or tanh into one library call for each lane, so they are
written out here. Each is within a few units in the last place.
"""

import math
from collections.abc import Sequence

import numpy as np

from dlcore.backends.cpu.builder import Code, Val, where
from dlcore.core.spec import FLOAT32, INT32

# ln 2 in two parts: the first has so few bits that its product with an exponent is exact.
LN2_HIGH = 355 / 512
LN2_LOW = math.log(2) - LN2_HIGH
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits


def _polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    """By Horner's rule; the constant term comes first."""
    total = x.fma(coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        total = total.fma(x, coefficient)
    return total


def _two_to(exponent: Val) -> Val:
    return ((exponent + 127) << 23).bits_as(FLOAT32)


class VectorMath:
    where = staticmethod(where)

    def __init__(self, code: Code) -> None:
        self.code = code

    def constant(self, number: float, dtype: np.dtype) -> Val:
        return self.code.constant(number, dtype)

    def abs(self, x: Val) -> Val:
        return x.intrinsic("fabs") if x.dtype.kind == "f" else where(x < 0, -x, x)

    def sqrt(self, x: Val) -> Val:
        return x.intrinsic("sqrt")

    def floor(self, x: Val) -> Val:
        return x.intrinsic("floor")

    def sin(self, x: Val) -> Val:
        return x.intrinsic("sin")

    def cos(self, x: Val) -> Val:
        return x.intrinsic("cos")

    def power(self, base: Val, exponent: Val) -> Val:
        return base.intrinsic("pow", exponent)

    def exp(self, x: Val) -> Val:
        """x = n ln 2 + r with |r| < 0.35, and exp x = 2^n exp r."""
        x = where(x < -105, -105, where(x > 90, 90, x))
        shifted = x.fma(1 / math.log(2), ROUNDER)
        n = shifted - ROUNDER
        r = n.fma(-LN2_LOW, n.fma(-LN2_HIGH, x))
        series = _polynomial(r, [1 / math.factorial(i) for i in range(8)])
        # In two factors, so that the product overflows and underflows as it should.
        exponent = shifted.bits_as(INT32) - int(np.float32(ROUNDER).view(INT32))
        half = exponent >> 1
        return series * _two_to(half) * _two_to(exponent - half)

    def log(self, x: Val) -> Val:
        """x = 2^n m with m near 1, and log m = 2 atanh((m - 1) / (m + 1))."""
        bits = x.bits_as(INT32)
        exponent = (bits - int(np.float32(0.5**0.5).view(INT32))) >> 23
        m, n = (bits - (exponent << 23)).bits_as(FLOAT32), exponent.astype(FLOAT32)
        s = (m - 1) / (m + 1)
        series = s * _polynomial(s * s, [2 / i for i in (1, 3, 5, 7, 9)])
        result = where(x < math.inf, n.fma(LN2_HIGH, n.fma(LN2_LOW, series)), x)
        return where(x == 0, -math.inf, where(x < 0, math.nan, result))

    def tanh(self, x: Val) -> Val:
        """From exp, but near 0, where that cancels, from the Taylor series."""
        size = self.abs(x)
        far = 1 - 2 / (self.exp(2 * size) + 1)
        near = x * _polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
        return where(size < 0.3, near, far.intrinsic("copysign", x))
