"""How far one update moves each layer's weights, relative to their size."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

import numpy as np

from dlcore import nn
from dlcore.core import context
from dlcore.core.tensor import Tensor

SAMPLED = 4096  # elements of a weight: enough for a ratio, and too few to slow a step


def _sample(weight: Tensor) -> np.ndarray:
    # A stride that shares no factor with the shape visits all units and inputs alike.
    stride = next(n for n in count(weight.size // SAMPLED or 1) if math.gcd(n, weight.size) == 1)
    return context.backend().download(weight.array().reshape(-1)[::stride]).astype(np.float64)


@contextmanager
def measuring(model: nn.Module, trained: list[Tensor], ratios: dict[str, float]) -> Iterator[None]:
    """Put |change| / |weight| over the block into `ratios`, for each matrix or set of filters."""
    among = set(map(id, trained))
    weights = {name: t for name, t in model.state().items() if t.ndim > 1 and id(t) in among}
    before = {name: _sample(weight) for name, weight in weights.items()}
    yield
    for name, old in before.items():
        if 0 < (size := np.square(old).sum()) < math.inf:
            ratio = math.sqrt(np.square(_sample(weights[name]) - old).sum() / size)
            ratios[name] = float(f"{ratio:.3g}")
