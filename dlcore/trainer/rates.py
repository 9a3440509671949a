"""`dl.find_lr`: the learning-rate range test (Smith, 2017)."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlcore import nn
from dlcore.core.checks import check_counts
from dlcore.core.errors import DivergedError
from dlcore.data.batches import share_of
from dlcore.pages import render
from dlcore.pages.charts import Line, chart
from dlcore.trainer.fitting import Run, gathered, precision_of, sorted_out
from dlcore.trainer.step import Stepper

LOWEST, HIGHEST = 1e-6, 10.0
STEPS = 100
SMOOTHING = 0.7
BARS, BAR_WIDTH = 20, 40


@dataclass
class RateSweep:
    """What `dl.find_lr` returns. A notebook draws it."""

    rates: list[float]
    losses: list[float]  # smoothed
    margin: int  # how far below the rate at the bottom to stay

    @property
    def suggestion(self) -> float | None:
        """A rate at which the loss was falling fast. None if it never fell."""
        losses = np.array(self.losses)
        start = np.median(losses[: len(losses) // 5 + 1])
        if losses.min() > 0.9 * start:
            return None
        # Not the lowest loss itself, which may lie anywhere along a flat bottom.
        bottom = np.argmax(losses <= losses.min() + 0.02 * (start - losses.min()))
        return float(f"{self.rates[bottom] / self.margin:.1g}")

    def _advice(self) -> str:
        if self.suggestion is None:
            return "The loss did not fall by a tenth at any rate: try more steps, or check the data"
        return f"Try lr={self.suggestion:g}, 1/{self.margin} of the rate where the fall ends"

    def __repr__(self) -> str:
        lines, stride = [f"{'lr':>7}  {'loss':>7}"], len(self.rates) // BARS or 1
        for rate, loss in list(zip(self.rates, self.losses))[::stride]:
            bar = "#" * round(BAR_WIDTH * min(loss / self.losses[0], 1.5))
            lines.append(f"{rate:7.1e}  {loss:7.3g}  {bar}")
        return "\n".join([*lines, self._advice()])

    def _repr_html_(self) -> str:
        top = 1.5 * self.losses[0]
        lines = [Line("smoothed loss", self.rates, self.losses, 0)]
        if self.suggestion:
            lines.append(Line("suggestion", [self.suggestion] * 2, [0, top], 1, dashed=True))
        drawn = chart("Loss", lines, xscale="log", xlabel="learning rate", ylim=(0, top))
        return render("output", charts=[drawn], notes=[self._advice()])


def _losses(stepper: Stepper, rates: list[float]) -> Iterator[float]:
    """The loss before an update at each rate, on full batches only."""
    accumulate, size = stepper.settings.accumulate, stepper.batch_size
    plans = (stepper.begin(epoch, 0)[: len(stepper.labels) // size] for epoch in itertools.count(1))
    batches = itertools.chain.from_iterable(map(stepper.batches.over, map(share_of, plans)))
    for rate in rates:
        total = 0.0
        for number, batch in enumerate(itertools.islice(batches, accumulate), 1):
            stepper.loss_sum.assign(0.0)
            stepper.step(*batch, rate if number == accumulate else None)
            total += float(stepper.loss_sum)
        yield total / (accumulate * size)


def sweep(options: dict[str, Any], model: nn.Module | None, data: Any, steps: int) -> RateSweep:
    check_counts(10, steps=steps)
    run = Run(gathered(options | {"verbose": False}, model is None, False), model, data, None)
    rates = np.geomspace(LOWEST, HIGHEST, steps).tolist()
    losses: list[float] = []
    with precision_of(run.settings), suppress(DivergedError):
        stepper = run.prepare().stepper
        try:
            for loss in _losses(stepper, rates):
                losses.append(SMOOTHING * losses[-1] + (1 - SMOOTHING) * loss if losses else loss)
                if losses[-1] > 3 * losses[0]:
                    break
        finally:
            stepper.close()
    if not losses:
        raise DivergedError("the loss is NaN or infinite before any update: check the model")
    # One cycle warms up to its highest rate as the sweep does. The others start at theirs.
    margin = 2 if run.settings.schedule == "one-cycle" else 10
    return RateSweep(rates[: len(losses)], losses, margin)


def find_lr(model: nn.Module | str, data: Any, *, steps: int = STEPS, **options: Any) -> RateSweep:
    """Train a copy of the model briefly at a rising rate, and suggest an `lr` for `fit`.

    The other arguments are those of `fit`, and should be the ones that it will get.
    """
    options, own_model, own_data = sorted_out(model, data, options)
    return sweep(options, deepcopy(own_model), own_data, steps)
