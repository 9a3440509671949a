"""Checks of the numbers that users pass as settings."""

import math
from numbers import Integral, Real
from typing import Any

from dlcore.core.errors import InputError


def check_counts(least: int = 1, /, **counts: Any) -> None:
    for name, count in counts.items():
        if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < least:
            raise InputError(f"{name} must be a whole number of at least {least}, got {count!r}")


def check_numbers(most: float = math.inf, /, **numbers: Any) -> None:
    """Each must be finite, and from 0 to `most`."""
    for name, number in numbers.items():
        if not (isinstance(number, Real) and math.isfinite(number) and 0 <= float(number) <= most):
            span = "of at least 0" if most == math.inf else f"from 0 to {most}"
            raise InputError(f"{name} must be a number {span}, got {number!r}")
