"""The mathematics of Winograd's convolution along one axis (Lavin and Gray, 2016).

m outputs of a filter with r taps are  A.T @ ((G @ filter) * (B.T @ inputs)),  which takes
m + r - 1 multiplications in place of m * r. A and G evaluate polynomials at that many points, and
B interpolates.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from dlcore.backends.cpu.builder import Index, Val, where
from dlcore.core.spec import ceil_div

# By their number. A search over sixteenths chose them to amplify rounding errors least: they
# halve the error of the textbook 0, 1, 2. Pairs of opposite sign share half of their arithmetic.
POINTS = {
    6: (math.inf, 0, 11 / 16, -11 / 16, 23 / 16, -23 / 16),
    7: (math.inf, 7 / 8, -7 / 8, 5 / 16, -5 / 16, 13 / 8, -13 / 8),
    8: (math.inf, 0, 9 / 16, -9 / 16, 29 / 16, -29 / 16, 1, -1),
}


@cache
def _powers(points: tuple[float, ...], count: int) -> np.ndarray:
    """Row i evaluates a polynomial with `count` coefficients at point i."""
    rows = [np.eye(count)[-1] if p == math.inf else float(p) ** np.arange(count) for p in points]
    return np.array(rows)


@dataclass(frozen=True)
class Axis:
    """`length` outputs, in tiles of `step`.

    A short last tile uses only the first few points, so 13 outputs as 5 + 5 + 3 take 7 + 7 + 5
    multiplications, with one transform of the weights.
    """

    length: int
    taps: int
    step: int

    @property
    def points(self) -> int:
        return self.step + self.taps - 1

    @property
    def tiles(self) -> int:
        return ceil_div(self.length, self.step)

    def users(self, point: Index) -> Index:
        """How many tiles use a point."""
        if self.length % self.step == 0:
            return self.tiles
        return where(point < self.length % self.step + self.taps - 1, self.tiles, self.tiles - 1)

    @cached_property
    def products(self) -> int:
        return self.length + self.tiles * (self.taps - 1)

    def _evaluate(self, outputs: int, coefficients: int) -> np.ndarray:
        return _powers(POINTS[max(self.points, 6)][: outputs + self.taps - 1], coefficients)

    # Each of these takes values to points; its transpose takes points back.

    def of_weights(self) -> np.ndarray:
        return self._evaluate(self.step, self.taps)

    def of_maps(self, outputs: int) -> np.ndarray:
        return self._evaluate(outputs, outputs)

    def of_images(self, outputs: int) -> np.ndarray:
        return np.linalg.inv(self._evaluate(outputs, outputs + self.taps - 1)).T.round(12)


def _combination(factors: Sequence[float], values: Sequence[Val]) -> Val:
    # A factor of 1 goes first, since it needs no multiplication.
    terms = sorted(((f, v) for f, v in zip(factors, values) if f), key=lambda term: term[0] != 1)
    (factor, total), *others = terms
    total = total if factor == 1 else total * factor
    for factor, value in others:
        total = total + value if factor == 1 else value.fma(factor, total)
    return total


def _mirror(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two lines differ only in some signs."""
    is_alike = all(math.isclose(abs(x), abs(y)) for x, y in zip(a.tolist(), b.tolist()))
    return is_alike and (a * b).min() < 0 < (a * b).max()


def transform(matrix: np.ndarray, values: Sequence[Val]) -> list[Val]:
    """matrix @ values, where the neighbouring lines of opposite points share their work."""
    matrix, values = matrix.copy(), list(values)
    for j in range(len(values) - 1):
        a, b = matrix[:, j].copy(), matrix[:, j + 1].copy()
        if np.count_nonzero(a) > 2 and _mirror(a, b):
            values[j : j + 2] = values[j] + values[j + 1], values[j] - values[j + 1]
            matrix[:, j], matrix[:, j + 1] = a * (a * b > 0), a * (a * b < 0)
    results: list[Val] = []
    while len(results) < len(matrix):
        a, *rest = matrix[len(results) : len(results) + 2]
        if rest and _mirror(a, rest[0]):
            even = _combination(a * (a * rest[0] > 0), values)
            odd = _combination(a * (a * rest[0] < 0), values)
            results += [even + odd, even - odd]
        else:
            results.append(_combination(a, values))
    return results
