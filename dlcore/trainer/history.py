"""What `fit` returns, and its forms as text, a table and curves."""

import signal
from pathlib import Path
from typing import Any

from dlcore import nn
from dlcore.pages import render
from dlcore.pages.charts import Chart, Line, chart

Metrics = dict[str, Any]  # an epoch's, as in metrics.jsonl
STYLES = {
    "train_loss": ".4f",
    "holdout_loss": ".4f",
    "val_loss": ".4f",
    "val_top1": ".2%",
    "val_top5": ".2%",
}


def scores_of(line: Metrics) -> dict[str, str]:
    """The losses and accuracies that an epoch has, as text."""
    return {k: format(line[k], style) for k, style in STYLES.items() if line.get(k) is not None}


class History(list[Metrics]):
    """A dictionary for each finished epoch, as in metrics.jsonl. A name gives that column."""

    model: nn.Module
    folder: Path | None
    data: Any = None  # as `fit` was given it, unless by name
    interrupted_by: signal.Signals | None

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        if self and key not in self[0]:
            raise KeyError(f"there is no {key}: choose from {', '.join(self[0])}")
        return [line[key] for line in self]

    def line(self, column: str, name: str, number: int, dashed: bool = False) -> Line:
        return Line(name, self["epoch"], self[column], number, dashed)

    def curves(self, under_way: tuple[float, float] | None = None, **axes: Any) -> list[Chart]:
        """`under_way` is a last point of the training loss, within an unfinished epoch."""
        train = self.line("train_loss", "training", 0)
        if under_way:
            train = train._replace(x=[*train.x, under_way[0]], y=[*train.y, under_way[1]])
        top1 = self.line("val_top1", "validation", 1)
        return [
            chart("Loss", [train, self.line("val_loss", "validation", 1)], xlabel="epoch", **axes),
            chart("Accuracy", [top1], xlabel="epoch", **axes),
        ]

    def _repr_html_(self) -> str:
        """One row, since `fit` has just shown every epoch."""
        last = {"epoch": self[-1]["epoch"], **scores_of(self[-1])} if self else {"epoch": "none"}
        return render("output", heads=last, rows=[last.values()])
