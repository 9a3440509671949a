"""A run, as its folder records it."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dlcore.core.errors import InputError
from dlcore.trainer.folder import RunFolder
from dlcore.trainer.history import History, Metrics
from dlcore.trainer.settings import Settings, lasting, read_toml

NEEDED = ("epoch", "train_loss", "images_per_second")


@dataclass
class Run:
    folder: RunFolder
    settings: Settings
    history: History

    @property
    def name(self) -> str:
        return str(self.folder.path)

    @property
    def lasting(self) -> dict[str, Any]:
        return lasting(self.settings)

    @property
    def kept(self) -> Metrics:
        """The epoch whose weights are in the model file."""
        if not self.settings.early_stopping:
            return self.history[-1]
        watched = "holdout_loss" if "holdout_loss" in self.history[0] else "val_loss"
        return min(self.history, key=lambda line: line[watched])

    @property
    def ratios(self) -> dict[str, list[float | None]]:
        """Each weight's update ratio, by epoch."""
        epochs = self.history["update_ratios"]
        names = dict.fromkeys(name for epoch in epochs for name in epoch)
        return {name: [epoch.get(name) for epoch in epochs] for name in names}


def _metrics(text: str) -> Metrics:
    line = {"val_loss": None, "val_top1": None, "update_ratios": {}, **json.loads(text)}
    optional = [x for name, x in line.items() if name.startswith("val_") and x is not None]
    numbers = [*(line[name] for name in NEEDED), *optional, *line["update_ratios"].values()]
    if not all(map(math.isfinite, numbers)):
        raise ValueError
    return line


def read_run(given: Any) -> Run:
    """From a folder, or a History that has one."""
    if isinstance(given, History) and given.folder is None:
        raise InputError('a report is made from a run\'s folder: train with dl.fit(..., out="run")')
    try:
        folder = RunFolder(Path(getattr(given, "folder", given)).expanduser())
    except TypeError:
        raise InputError(f"a report takes runs' folders, but got {given!r:.60}") from None
    if not folder.metrics.is_file():
        raise InputError(
            f"{folder.path} has no metrics.jsonl: name the folder of a run that has finished an "
            "epoch, such as runs/lenet5-1"
        )
    try:
        history = History(map(_metrics, folder.metrics.read_text("utf-8").strip().split("\n")))
    except (ValueError, TypeError, KeyError, AttributeError):
        raise InputError(
            f"{folder.metrics} is damaged: `dlcore train --resume` writes it again"
        ) from None
    if isinstance(given, History):
        history.model, history.data = given.model, given.data
    return Run(folder, Settings(**read_toml(folder.config)), history)
