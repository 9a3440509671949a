"""Learning-rate schedules: functions of the step number, from 0. Use `opt.lr = schedule(step)`."""

import math
from collections.abc import Callable

from dlcore.core.errors import InputError

Schedule = Callable[[int], float]


def _check_steps(name: str, steps: int) -> None:
    if steps < 1:
        raise InputError(f"{name} must be at least 1, got {steps}")


def _glide(start: float, end: float, done: float, length: float) -> float:
    """Half a cosine from `start` to `end`, staying at `end` afterwards."""
    fraction = min(done / length, 1) if length > 0 else 1
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2


def one_cycle(
    max_lr: float,
    total_steps: int,
    pct_start: float = 0.3,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
) -> Schedule:
    """Up from max_lr / div_factor, then down to final_div_factor times less (Smith, 2018).

    The rates are those of PyTorch's OneCycleLR. Momentum is not cycled.
    """
    _check_steps("total_steps", total_steps)
    first, peak_at = max_lr / div_factor, max(pct_start * total_steps - 1, 0)

    def rate(step: int) -> float:
        if step <= peak_at:
            return _glide(first, max_lr, step, peak_at)
        return _glide(max_lr, first / final_div_factor, step - peak_at, total_steps - 1 - peak_at)

    return rate


def cosine(lr: float, total_steps: int, min_lr: float = 0.0) -> Schedule:
    """Half a cosine from `lr` down to `min_lr` (Loshchilov and Hutter, 2017)."""
    _check_steps("total_steps", total_steps)
    return lambda step: _glide(lr, min_lr, step, total_steps)


def step_decay(lr: float, step_size: int, gamma: float = 0.1) -> Schedule:
    """`lr`, multiplied by `gamma` after every `step_size` steps."""
    _check_steps("step_size", step_size)
    return lambda step: lr * gamma ** (step // step_size)
