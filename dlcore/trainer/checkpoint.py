"""Checkpoints: a model file that also holds all that its run needs in order to go on."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dlcore import nn
from dlcore.core import context
from dlcore.core.errors import InputError
from dlcore.core.job import job
from dlcore.core.tensor import Tensor
from dlcore.data import Dataset
from dlcore.trainer import tensorfile
from dlcore.trainer.modelfile import TRAINING, about_model, on_host, restore
from dlcore.trainer.settings import Settings, lasting
from dlcore.version import __version__

Arrays = dict[str, np.ndarray]
BEST = "best/"
# A resumed run may change these. Those that choose the data are held to its fingerprint instead.
FREE = ("device", "threads", "precision", "checkpoint_minutes", "data", "classes", "per_class")


@dataclass
class Progress:
    """How far a run has come."""

    history: list[dict[str, Any]] = field(default_factory=list)  # a line for each finished epoch
    batches: int = 0  # done in the next epoch
    seconds: float = 0.0  # that they took
    update_ratios: dict[str, float] = field(default_factory=dict)  # measured midway through it
    best_epoch: int = 0  # for early stopping
    best_weights: Arrays = field(default_factory=dict)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _layers(model: nn.Module) -> list[Any]:
    """What tells two models apart, short of their code."""
    plain = bool | int | float | str | tuple
    layers = [
        [name, type(layer).__name__]
        + [f"{key}={value}" for key, value in layer.settings().items() if isinstance(value, plain)]
        for name, layer in model.named_modules().items()
    ]
    return layers + [[name, tensor.shape] for name, tensor in model.state().items()]


class Checkpoints:
    def __init__(self, path: Path, model: nn.Module, dataset: Dataset, settings: Settings) -> None:
        self.path, self.model = path, model
        fingerprints = [dataset.train.fingerprint(), dataset.val.fingerprint(), dataset.classes]
        backend = context.backend()
        self.run: dict[str, Any] = {
            "settings": lasting(settings),
            "layers": _digest(_layers(model)),
            "data": _digest(fingerprints),
            "data_in_words": dataset.description,
            "arithmetic": {
                "device": f"{backend.name} ({backend.description})",
                "precision": backend.precision,
                "ranks": job.size,
                "dlcore": __version__,
            },
        }

    def save(self, weights: Arrays, state: dict[str, Tensor], progress: Progress) -> None:
        best = {TRAINING + BEST + name: array for name, array in progress.best_weights.items()}
        arrays = weights | on_host(state, TRAINING) | best
        counts = vars(dataclasses.replace(progress, best_weights={}))
        about = about_model(self.model) | {"run": self.run, "progress": counts}
        tensorfile.write(self.path, arrays, about)

    def resume(self, state: dict[str, Tensor]) -> tuple[Progress, list[str]]:
        """Restore the model and `state`. Also returns notes on why the bits may differ."""
        arrays, about = tensorfile.read(self.path)
        if "run" not in about:
            raise InputError(f"{self.path} is a model file, not a checkpoint: choose another --out")
        self._check_same(about["run"])
        progress = Progress(**about["progress"])
        for name in [name for name in arrays if name.startswith(TRAINING + BEST)]:
            progress.best_weights[name.removeprefix(TRAINING + BEST)] = arrays.pop(name)
        tensors = self.model.state() | {TRAINING + name: tensor for name, tensor in state.items()}
        restore(tensors, arrays, self.path)
        changes = _changes(about["run"]["arithmetic"], self.run["arithmetic"])
        return progress, [f"{change}, so the last bits of results may differ" for change in changes]

    def _check_same(self, old: dict[str, Any]) -> None:
        new = self.run
        settings = [
            {k: v for k, v in run["settings"].items() if k not in FREE} for run in (old, new)
        ]
        changes = _changes(*settings)
        if changes and changes[0].startswith("model "):
            changes = changes[:1]  # the rest follow from its recipe
        elif old["data"] != new["data"]:
            before, now = old["data_in_words"], new["data_in_words"]
            same_counts = before.rpartition(": ")[2] == now.rpartition(": ")[2]
            how = "has other images or labels" if same_counts else f"was {before}, and is now {now}"
            changes.insert(0, f"the data set {how}")
        elif old["layers"] != new["layers"]:
            changes.append("the model has other layers")
        if changes:
            raise InputError(
                f"cannot resume {self.path.parent}: {'; '.join(changes)}. Change that back, or "
                "start a new run with another --out"
            )


def _changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    differing = [name for name in old if name in new and old[name] != new[name]]
    return [f"{name} was {old[name]} and is now {new[name]}" for name in differing]
