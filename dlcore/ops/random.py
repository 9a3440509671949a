"""A counter-based generator: the same seed gives the same numbers on every device.

Each number is a hash of (seed, number of draws so far, position), so it needs no state between
elements and fuses into the kernel that uses it.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from dlcore.core import context
from dlcore.core.checks import check_counts
from dlcore.core.errors import InputError, TraceError
from dlcore.core.job import job
from dlcore.core.spec import UINT32, as_shape
from dlcore.core.tensor import Tensor, apply, stored
from dlcore.ops.pointwise import Iota, Operand, cos, log, pointwise, sqrt


class Generator:
    def __init__(self) -> None:
        self.host = np.random.default_rng()  # for initial weights

    @cached_property
    def key(self) -> Tensor:
        return stored(np.random.SeedSequence().generate_state(1)[0], UINT32)

    @cached_property
    def draws(self) -> Tensor:
        return stored(0, UINT32)

    def state(self) -> dict[str, Tensor]:
        """The tensors that a checkpoint needs in order to continue the sequence."""
        return {"key": self.key, "draws": self.draws}

    def next_key(self) -> Tensor:
        key = fold(self.key, self.draws)
        self.draws.assign(self.draws + 1)
        return key


generator = Generator()


def seed(value: int) -> None:
    """Restart all of dlcore's randomness: initial weights, dropout and `dl.rand`."""
    if context.mode.tracer:
        raise TraceError("call dl.seed outside the compiled function")
    check_counts(0, seed=value)
    generator.host = np.random.default_rng(value)
    generator.key.assign(np.random.SeedSequence(value).generate_state(1)[0])
    generator.draws.assign(0)


def fold(key: Operand, number: Operand) -> Tensor:
    """A new uint32 key from a key and an integer. Both broadcast, so each sample can have one."""
    words: list[Any] = [x.astype(UINT32) if isinstance(x, Tensor) else x for x in (key, number)]
    return pointwise("hash", *words)


def _key_and_rank(key: Tensor | None) -> tuple[Tensor, int]:
    if key is None:
        return generator.next_key(), job.rank
    # PyTorch's `rand(2, 3)` would otherwise give two numbers, and the same ones on every call.
    if not isinstance(key, Tensor) or key.dtype.kind not in "iu":
        found = key.spec if isinstance(key, Tensor) else repr(key)
        raise InputError(
            f"a random key is a tensor of integers, but got {found}: "
            "give the shape as one argument, as in dl.rand((2, 3))"
        )
    return key, 0


def rand(shape: int | Sequence[int], key: Tensor | None = None) -> Tensor:
    """Uniform float32 in [0, 1). With a `key`, which broadcasts, it is a pure function of it."""
    return rand_share(shape, *_key_and_rank(key))


def rand_share(shape: int | Sequence[int], key: Tensor, rank: int = job.rank) -> Tensor:
    """A rank's rows of what one process would draw for the whole batch."""
    positions = apply(Iota(as_shape(shape)))
    if rank:
        positions = positions.astype(UINT32) + rank * positions.size % 2**32
    return pointwise("unit", fold(key, positions))


def randn(shape: int | Sequence[int], key: Tensor | None = None) -> Tensor:
    """Standard normal float32, by the Box-Muller transform."""
    key, rank = _key_and_rank(key)
    radius = sqrt(-2 * log(1 - rand_share(shape, fold(key, 0), rank)))
    return radius * cos(2 * math.pi * rand_share(shape, fold(key, 1), rank))
