"""Code that a run calls as it goes: the user's, TensorBoard's log and a notebook's curves."""

import time
from collections.abc import Callable, Iterable
from numbers import Real
from pathlib import Path
from typing import Any

from dlcore.core.errors import InputError
from dlcore.pages import is_notebook, render
from dlcore.pages.charts import Chart
from dlcore.trainer.history import History
from dlcore.trainer.settings import Settings

FIRST_DRAWING = 1.0  # seconds; a shorter run is drawn only at its end
DRAWING_SHARE = 0.05  # of a run's time, at most, goes to live curves


class Callback:
    """Subclass it, and override what you need. A plain function stands for `on_epoch`."""

    def on_progress(self, epochs: float, loss: float) -> None:
        """Up to four times a second, with the epochs done and this one's mean loss so far."""

    def on_epoch(self, history: History) -> bool | None:
        """After an epoch is validated and saved. Return True to end the run."""

    def on_end(self, history: History) -> None:
        """When the run ends, also by an interrupt or an error."""


class EachEpoch(Callback):
    def __init__(self, function: Callable[[History], Any]) -> None:
        self.function = function

    def on_epoch(self, history: History) -> bool | None:
        return self.function(history)


class TensorBoard(Callback):
    def __init__(self, folder: Path) -> None:
        try:
            from tensorboardX import SummaryWriter
        except ImportError:
            raise InputError(
                'TensorBoard needs an extra: pip install ".[tensorboard]" in the checkout'
            ) from None
        # Absolute, so that the library takes no name for a cloud address.
        self.writer = SummaryWriter(str(folder.resolve()))

    def on_epoch(self, history: History) -> None:
        line = history[-1]
        ratios = {f"update_ratio/{name}": x for name, x in line["update_ratios"].items()}
        for name, value in (line | ratios).items():
            if isinstance(value, Real) and name != "epoch":
                self.writer.add_scalar(name, value, line["epoch"])
        self.writer.flush()

    def on_end(self, history: History) -> None:
        self.writer.close()


class LiveCurves(Callback):
    """One output of a notebook's cell, replaced as the run goes."""

    def __init__(self, epochs: int) -> None:
        self.epochs, self.history = epochs, History()
        self.charts: list[Chart] = []
        self.draw_at = time.monotonic() + FIRST_DRAWING
        self.output: Any = None

    def on_progress(self, epochs: float, loss: float) -> None:
        if (began := time.monotonic()) >= self.draw_at:
            self.charts = self.history.curves((epochs, loss), xlim=(0, self.epochs))
            self.draw_at = began + (time.monotonic() - began) / DRAWING_SHARE
        note = f"{epochs:.2f} of {self.epochs} epochs, loss {loss:.4f}"
        self._show(charts=self.charts, share=epochs / self.epochs, notes=[note])

    def on_epoch(self, history: History) -> None:
        self.history = history

    def on_end(self, history: History) -> None:
        self._show(charts=history.curves() if history else [])

    def _show(self, **parts: Any) -> None:
        from IPython.display import display

        bundle = {"text/html": render("output", **parts), "text/plain": "training curves"}
        if self.output is None:
            self.output = display(bundle, raw=True, display_id=True)
        else:
            self.output.update(bundle, raw=True)


def checked_callbacks(given: Any) -> list[Callback]:
    found = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for item in found:
        if isinstance(item, type) or not (isinstance(item, Callback) or callable(item)):
            raise InputError(
                f"callbacks must be functions or instances of dl.Callback, but got {item!r:.60}"
            )
    return [item if isinstance(item, Callback) else EachEpoch(item) for item in found]


def built_in(settings: Settings) -> list[Callback]:
    """Those that the settings ask for."""
    found: list[Callback] = [TensorBoard(settings.tensorboard)] if settings.tensorboard else []
    return [*found, LiveCurves(settings.epochs)] if settings.verbose and is_notebook() else found
