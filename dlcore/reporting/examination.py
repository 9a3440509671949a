"""What a report measures by running a model on its data."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from dlcore import nn
from dlcore.compiler import compile
from dlcore.compiler.trace import Tracer
from dlcore.core import context
from dlcore.core.tensor import Tensor
from dlcore.data import Dataset, Split
from dlcore.data.batches import plan_batches
from dlcore.data.dataset import Pixels
from dlcore.data.gallery import SHOWN, Card, cards
from dlcore.nn.summary import traced_rows
from dlcore.ops.pointwise import Pointwise
from dlcore.trainer import adapt
from dlcore.trainer.inference import predict
from dlcore.trainer.settings import Settings
from dlcore.viz.probe import BATCH, Images

SAMPLE = 512  # training images, on which ReLUs are watched
CHUNK = 256  # images hashed at a time


@dataclass
class Examination:
    data: str  # in words
    classes: tuple[str, ...]
    truth: np.ndarray  # of each validation image
    guesses: np.ndarray
    mistakes: list[Card]  # the worst
    train_top1: float  # on the sample
    sampled: int
    dead: dict[str, tuple[int, int]]  # by layer: units that never fired, and all units
    twins: list[tuple[str, str]]  # a validation image, and a training image with its pixels

    @property
    def top1(self) -> float:
        return float(np.mean(self.truth == self.guesses))

    def by_class(self) -> list[tuple[int, int, int]]:
        """(class, right, images) for each class that has images, the least accurate first."""
        counts = np.bincount(self.truth)
        right = np.bincount(self.truth[self.truth == self.guesses], minlength=len(counts))
        rows = [(int(i), int(right[i]), int(counts[i])) for i in np.flatnonzero(counts)]
        return sorted(rows, key=lambda row: row[1] / row[2])


def examine(model: nn.Module, dataset: Dataset, settings: Settings) -> Examination:
    val, classes = dataset.val, tuple(vars(model)["class_names"])
    found = predict(model, val, batch_size=settings.batch_size, ten_crop=settings.ten_crop)
    truth, chances = adapt.output_numbers(val, dataset.classes, classes), found.probabilities
    guesses = chances.argmax(axis=1)
    wrong = np.flatnonzero(guesses != truth)
    worst = wrong[chances[wrong, truth[wrong]].argsort(kind="stable")[:SHOWN]]
    captions = {
        row: [
            f"is {classes[truth[row]]}",
            f"said {found.labels[row]} ({chances[row].max():.0%})",
            PurePath(found.names[row]).name if val.size is None else f"row {row}",
        ]
        for row in worst
    }
    train = Images(model, dataset.train)
    sample = np.sort(np.random.default_rng(0).permutation(len(train.pixels))[:SAMPLE])
    said, dead = _watch(model, train, sample, len(classes))
    is_right = said == adapt.output_numbers(dataset.train, dataset.classes, classes)[sample]
    twins = _twins(val, Images(model, val).pixels, dataset.train, train.pixels)
    mistakes, train_top1 = cards(val, captions), float(is_right.mean())
    return Examination(
        dataset.description, classes, truth, guesses, mistakes, train_top1, len(sample), dead, twins
    )


def _watch(
    model: nn.Module, images: Images, rows: np.ndarray, classes: int
) -> tuple[np.ndarray, dict[str, tuple[int, int]]]:
    """The model's guesses, and its dead units. The graph shows `dl.relu` as well as `nn.ReLU`."""

    @compile
    def forward(x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        tracer, peaks = context.mode.tracer, {}
        assert isinstance(tracer, Tracer)
        logits, layers = traced_rows(model, x, tracer.graph)
        for layer in layers:
            relus = [node.outputs[0] for node in layer.nodes if node.op == Pointwise("relu")]
            for number, value in enumerate(relus, 1):
                name = f"layer {layer.name}" if layer.name else "forward"
                name += f", ReLU {number}" * (len(relus) > 1)
                peaks[name] = Tensor(value, value.spec).reshape(-1, value.spec.shape[-1]).max(0)
        return logits[:, :classes], peaks

    guesses = []
    fired: dict[str, np.ndarray] = {}
    for batch in plan_batches(rows, min(BATCH, len(rows))):
        with context.inference():
            logits, peaks = forward(images.inputs(np.where(batch < 0, ~batch, batch)))
        guesses.append(logits.numpy().argmax(axis=1)[batch >= 0])
        fired = {name: fired.get(name, False) | (x.numpy() > 0) for name, x in peaks.items()}
    return np.concatenate(guesses), {name: (int((~x).sum()), x.size) for name, x in fired.items()}


def _digests(pixels: Pixels) -> Iterator[bytes]:
    for start in range(0, len(pixels), CHUNK):
        for image in pixels[np.arange(start, min(start + CHUNK, len(pixels)))]:
            yield hashlib.sha256(image).digest()


def _twins(val: Split, ours: Pixels, train: Split, theirs: Pixels) -> list[tuple[str, str]]:
    """By decoded pixels, so a copy is found under another name or in another lossless format."""
    trained_on = dict(zip(_digests(theirs), train.names))
    return [(name, trained_on[x]) for name, x in zip(val.names, _digests(ours)) if x in trained_on]
