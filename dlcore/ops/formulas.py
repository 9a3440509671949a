"""Every pointwise formula, written once.

`value` is written against a namespace `m` and its values' operators. With NumPy or CuPy it
computes; with a backend's printer it emits LLVM or CUDA. A namespace provides `where`, `abs`,
`sqrt`, `floor`, `exp`, `log`, `tanh`, `sin`, `cos` and `power`. Its values provide
`+ - * / & | ^ ~ >>`, negation, comparisons and `.astype`, and a Python number takes the dtype of
the value beside it.

`gradients` has a rule for each input, on Tensors: (f, grad, result, *inputs), where
`f(name, ...)` applies another formula.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dlcore.core.spec import FLOAT32


@dataclass(frozen=True)
class Formula:
    value: Callable[..., Any]
    gradients: tuple[Callable[..., Any] | None, ...] = ()
    takes: str = "fiu"  # the dtype kinds that it computes in; other inputs are converted
    gives: Any = None  # the result's dtype, if not that of the inputs


def _scramble(x: Any) -> Any:
    """A bijection of uint32 in which each input bit flips half of the output bits.

    The constants are Chris Wellons's "lowbias32".
    """
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


def _share(f: Any, grad: Any, winner: Any, loser: Any) -> Any:
    """The gradient of a maximum: ties split it evenly."""
    return f("where", winner == loser, grad * 0.5, f("where", winner < loser, 0, grad))


def _comparison(value: Callable[..., Any]) -> Formula:
    return Formula(value, takes="fiub", gives=bool)


FORMULAS = {
    "add": Formula(lambda m, a, b: a + b, (lambda f, g, y, a, b: g, lambda f, g, y, a, b: g)),
    "subtract": Formula(lambda m, a, b: a - b, (lambda f, g, y, a, b: g, lambda f, g, y, a, b: -g)),
    "multiply": Formula(
        lambda m, a, b: a * b, (lambda f, g, y, a, b: g * b, lambda f, g, y, a, b: g * a)
    ),
    "divide": Formula(
        lambda m, a, b: a / b, (lambda f, g, y, a, b: g / b, lambda f, g, y, a, b: -g * y / b), "f"
    ),
    "power": Formula(
        lambda m, a, b: m.power(a, b),
        (
            lambda f, g, y, a, b: f("where", b == 0, 0, g * b * f("power", a, b - 1)),
            lambda f, g, y, a, b: f("where", (a == 0) & (b >= 0), 0, g * y * f("log", a)),
        ),
        "f",
    ),
    "negative": Formula(lambda m, x: -x, (lambda f, g, y, x: -g,)),
    "abs": Formula(
        lambda m, x: m.abs(x),
        (lambda f, g, y, x: f("where", x == 0, 0, f("where", x < 0, -g, g)),),
    ),
    # Both pass a NaN on, whichever side it is on.
    "maximum": Formula(
        lambda m, a, b: m.where((a > b) | (a != a), a, b),
        (lambda f, g, y, a, b: _share(f, g, a, b), lambda f, g, y, a, b: _share(f, g, b, a)),
    ),
    "minimum": Formula(
        lambda m, a, b: m.where((a < b) | (a != a), a, b),
        (lambda f, g, y, a, b: _share(f, g, b, a), lambda f, g, y, a, b: _share(f, g, a, b)),
    ),
    "where": Formula(
        lambda m, test, a, b: m.where(test, a, b),
        (
            None,
            lambda f, g, y, test, a, b: f("where", test, g, 0),
            lambda f, g, y, test, a, b: f("where", test, 0, g),
        ),
        "fiub",
    ),
    "floor": Formula(lambda m, x: m.floor(x), (None,), "f"),
    "sqrt": Formula(lambda m, x: m.sqrt(x), (lambda f, g, y, x: g * 0.5 / y,), "f"),
    "exp": Formula(lambda m, x: m.exp(x), (lambda f, g, y, x: g * y,), "f"),
    "log": Formula(lambda m, x: m.log(x), (lambda f, g, y, x: g / x,), "f"),
    "sin": Formula(lambda m, x: m.sin(x), (lambda f, g, y, x: g * f("cos", x),), "f"),
    "cos": Formula(lambda m, x: m.cos(x), (lambda f, g, y, x: -g * f("sin", x),), "f"),
    "tanh": Formula(lambda m, x: m.tanh(x), (lambda f, g, y, x: g * (1 - y * y),), "f"),
    "sigmoid": Formula(
        lambda m, x: 1 / (1 + m.exp(-x)), (lambda f, g, y, x: g * y * (1 - y),), "f"
    ),
    # ReLU's gradient reads only its output, so the input need not be kept.
    "relu": Formula(lambda m, x: m.where(x < 0, 0, x), (lambda f, g, y, x: f("relu_grad", g, y),)),
    "relu_grad": Formula(lambda m, g, y: m.where(y <= 0, 0, g), takes="f"),
    "less": _comparison(lambda m, a, b: a < b),
    "less_equal": _comparison(lambda m, a, b: a <= b),
    "equal": _comparison(lambda m, a, b: a == b),
    "not_equal": _comparison(lambda m, a, b: a != b),
    "and": Formula(lambda m, a, b: a & b, takes="iub"),
    "or": Formula(lambda m, a, b: a | b, takes="iub"),
    "xor": Formula(lambda m, a, b: a ^ b, takes="iub"),
    "invert": Formula(lambda m, x: ~x, takes="iub"),
    # Random bits from a key and a counter, and from them 24 bits of a float in [0, 1).
    "hash": Formula(
        lambda m, key, count: _scramble(_scramble(count + 0x9E3779B9) ^ key), takes="u"
    ),
    "unit": Formula(lambda m, bits: (bits >> 8).astype(FLOAT32) * 2.0**-24, (), "u", FLOAT32),
}
