"""Learning-rate schedules: functions of the step number, from 0. Use `opt.lr = schedule(step)`."""

import math
from collections.abc import Callable

from dlcore.core.checks import check_counts, check_numbers
from dlcore.core.errors import InputError

Schedule = Callable[[int], float]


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
    check_counts(total_steps=total_steps)
    check_numbers(max_lr=max_lr, div_factor=div_factor, final_div_factor=final_div_factor)
    check_numbers(1, pct_start=pct_start)
    if not div_factor or not final_div_factor:
        raise InputError("div_factor and final_div_factor must be above 0")
    first, peak_at = max_lr / div_factor, max(pct_start * total_steps - 1, 0)

    def rate(step: int) -> float:
        if step <= peak_at:
            return _glide(first, max_lr, step, peak_at)
        return _glide(max_lr, first / final_div_factor, step - peak_at, total_steps - 1 - peak_at)

    return rate


def cosine(lr: float, total_steps: int, min_lr: float = 0.0) -> Schedule:
    """Half a cosine from `lr` down to `min_lr` (Loshchilov and Hutter, 2017)."""
    check_counts(total_steps=total_steps)
    check_numbers(lr=lr, min_lr=min_lr)
    return lambda step: _glide(lr, min_lr, step, total_steps)


def step_decay(lr: float, step_size: int, gamma: float = 0.1) -> Schedule:
    """`lr`, multiplied by `gamma` after every `step_size` steps."""
    check_counts(step_size=step_size)
    check_numbers(lr=lr, gamma=gamma)
    return lambda step: lr * gamma ** (step // step_size)


def linear(start: float, end: float, steps: int) -> Schedule:
    """A straight line that then stays at `end`, as for annealing `opt.momentum`."""
    check_counts(steps=steps)
    check_numbers(start=start, end=end)
    return lambda step: end if step >= steps else start + (end - start) * step / steps
