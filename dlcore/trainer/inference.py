"""`dl.evaluate` and `dl.predict`."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dlcore import data, nn
from dlcore.compiler import compile
from dlcore.core import context
from dlcore.core.errors import InputError
from dlcore.core.tensor import Tensor
from dlcore.data.arrays import array_part
from dlcore.data.augment import TEN_VIEWS, Pipeline, Preprocessing, View
from dlcore.data.batches import Batches, plan_batches, unmarked
from dlcore.data.dataset import Pixels
from dlcore.nn.linear import check_counts
from dlcore.trainer import adapt
from dlcore.trainer.modelfile import AnyPath, checked_model, load

BATCHES_PER_READ = 32  # the host waits for the device only this often


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        shifted = logits - logits.max(axis=1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


class Predictor:
    """A model's compiled forward pass over one set of images."""

    def __init__(
        self,
        model: nn.Module,
        pixels: Pixels,
        wanted: Preprocessing,
        classes: int,
        batch_size: int,
        ten_crop: bool,
    ) -> None:
        adapt.check_scale(wanted, pixels)
        self.classes = classes  # further outputs have no name, and are passed over
        self.batches = batches = Batches(pixels, batch_size)
        pipeline = Pipeline(pixels, wanted)
        # As arrays, so that all ten share one program.
        views = [tuple(np.array(x, np.float32) for x in view) for view in TEN_VIEWS]
        self.views: list[Any] = views if ten_crop else [None]

        def forward(rows: Tensor, view: View | None) -> Tensor:
            return model(pipeline.plain(batches.table, unmarked(rows), view))

        self.forward = compile(forward)

    def log_probabilities(
        self, after_batch: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """(some samples, their log-probabilities), in order."""
        count, size = len(self.batches.pixels), self.batches.size
        plan = plan_batches(np.arange(count), size)
        start, pending = 0, []
        for done, (rows, _) in enumerate(self.batches.over(plan), 1):
            with context.inference():
                pending.append([self.forward(rows, view) for view in self.views])
            after_batch()
            if len(pending) == BATCHES_PER_READ or done == len(plan):
                stop = min(done * size, count)
                yield slice(start, stop), self._read(pending)[: stop - start]
                start, pending = stop, []

    def _read(self, batches: list[list[Tensor]]) -> np.ndarray:
        """The log of the views' mean probabilities."""
        views = [np.concatenate([logits.numpy() for logits in view]) for view in zip(*batches)]
        logs = [_log_softmax(logits[:, : self.classes]) for logits in views]
        with np.errstate(invalid="ignore"):
            return np.logaddexp.reduce(logs) - np.float32(np.log(len(logs)))

    def score(
        self, labels: np.ndarray, after_batch: Callable[[], None] = lambda: None
    ) -> dict[str, float]:
        sums = np.zeros(3)
        for samples, logs in self.log_probabilities(after_batch):
            truth = labels[samples, None]
            own = np.take_along_axis(logs, truth, axis=1)
            # Ties go to the first class, as in `predict`. A NaN is never right.
            ahead = (logs > own) | ((logs == own) & (np.arange(self.classes) < truth))
            ranks = np.where(np.isnan(own[:, 0]), np.inf, ahead.sum(axis=1))
            sums += -own.sum(dtype=np.float64), (ranks < 1).sum(), (ranks < 5).sum()
        return dict(zip(("loss", "top1", "top5"), (sums / len(labels)).tolist()))


def as_model(model: nn.Module | AnyPath) -> nn.Module:
    return load(model) if isinstance(model, str | os.PathLike) else checked_model(model)


def _predictor(
    model: nn.Module, split: data.Split, classes: list[str], batch_size: int, ten_crop: bool
) -> tuple[Predictor, tuple[str, ...]]:
    """A predictor, and the names of its outputs."""
    check_counts(batch_size=batch_size)
    known = adapt.preprocessing_of(model)
    wanted = known or adapt.first_preprocessing(model, adapt.look_at(split), None)
    outputs = adapt.count_outputs(model, wanted)
    names = tuple(getattr(model, "class_names", ()))[:outputs] or adapt.name_outputs(
        classes, outputs
    )
    pixels = split.pixels(wanted.decoded_size, wanted.channels)
    if not known:
        wanted = replace(wanted, float_range=(0, 1))  # nothing says what it takes: allow either
    batch_size = min(batch_size, len(pixels))
    return Predictor(model, pixels, wanted, len(names), batch_size, ten_crop), names


def choose_split(model: nn.Module, dataset: data.Dataset) -> data.Split:
    """The set's validation images; of one with no such part, all that the model has not seen."""
    is_new = dataset.whole and dataset.train.fingerprint() != getattr(model, "trained_on", None)
    return dataset.whole if dataset.whole and is_new else dataset.val


def evaluate(
    model: nn.Module | AnyPath, source: Any, *, batch_size: int = 128, ten_crop: bool = False
) -> dict[str, float]:
    """{"loss", "top1", "top5", "count"} on a Split, a Dataset's `val`, or a name, path or arrays.

    Classes are matched to the model's by name.
    """
    model = as_model(model)
    if not isinstance(source, data.Split | data.Dataset):
        source = choose_split(model, data.load(source))
    split = source.val if isinstance(source, data.Dataset) else source
    if not len(split) or split.labels is None or split.classes is None:
        raise InputError("there are no labelled images to score: pass data.train, or other data")
    predictor, names = _predictor(model, split, split.classes, batch_size, ten_crop)
    labels = adapt.output_numbers(split, split.classes, names)
    return {**predictor.score(labels), "count": len(labels)}


class Predictions(NamedTuple):
    names: list[str]  # of the images that could be read
    labels: list[str]  # the likeliest class of each
    probabilities: np.ndarray  # (images, classes), in the order of `model.class_names`
    notes: list[str]  # on files that could not be read


def _as_split(inputs: Any) -> data.Split:
    if isinstance(inputs, data.Split):
        return inputs
    inputs = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    if isinstance(inputs, list | tuple) and all(isinstance(x, str | os.PathLike) for x in inputs):
        return data.load_inputs(inputs)
    is_one_photo = getattr(inputs, "ndim", 0) == 3 and inputs.shape[2] == 3
    return array_part(inputs[None] if is_one_photo else inputs, None, "images").split


def predict(
    model: nn.Module | AnyPath, inputs: Any, *, batch_size: int = 128, ten_crop: bool = False
) -> Predictions:
    """Classify image files, folders of them, an array of images or a Split."""
    model, split = as_model(model), _as_split(inputs)
    predictor, names = _predictor(model, split, [], batch_size, ten_crop)
    probabilities = np.empty((len(split), len(names)), np.float32)
    for samples, logs in predictor.log_probabilities():
        probabilities[samples] = np.exp(logs)
    if len(bad := np.flatnonzero(np.isnan(probabilities).any(axis=1))):
        raise InputError(f"the model gives NaN for {split.names[bad[0]]}: check its weights")
    labels = [names[best] for best in probabilities.argmax(axis=1).tolist()]
    return Predictions(split.names, labels, probabilities, split.notes)
