"""`dl.evaluate` and `dl.predict`."""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from dlcore import data, nn, ranks
from dlcore.compiler import compile
from dlcore.core import context
from dlcore.core.errors import InputError
from dlcore.core.job import job
from dlcore.core.spec import FLOAT32
from dlcore.core.tensor import Tensor, stored
from dlcore.data.arrays import array_part
from dlcore.data.augment import TEN_VIEWS, Pipeline, Preprocessing, View
from dlcore.data.batches import Batches, plan_batches, share_of, unmarked
from dlcore.data.dataset import Pixels
from dlcore.data.images import pillow_pixels
from dlcore.data.scale import ANY_RANGE, check_scale, if_inverted
from dlcore.nn.linear import check_counts
from dlcore.ops.pointwise import arange, exp, isfinite, log, maximum, where
from dlcore.ops.reduce import log_softmax
from dlcore.trainer import adapt
from dlcore.trainer.modelfile import AnyPath, checked_model, load

BATCHES_PER_READ = 32  # in predicting, the host waits for the device only this often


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
        check_scale(wanted, pixels)
        self.wanted = wanted
        self.batches = batches = Batches(pixels, batch_size)
        self.plan = plan_batches(np.arange(len(pixels)), batch_size)
        self.sums = {name: stored(0, FLOAT32) for name in ("loss", "top1", "top5")}
        pipeline, sums = Pipeline(pixels, wanted), self.sums
        # As arrays, so that all ten share one program.
        views = [tuple(np.array(x, np.float32) for x in view) for view in TEN_VIEWS]

        @compile
        def one_view(rows: Tensor, view: View | None = None) -> Tensor:
            logits = model(pipeline.plain(batches.table, unmarked(rows), view))
            return log_softmax(logits[:, :classes])  # further outputs have no name

        @compile
        def tally(logs: Tensor, labels: Tensor) -> None:
            for name, each in _scores(logs, labels).items():
                sums[name].assign(sums[name] + where(labels >= 0, each, 0).sum())

        def ten_views(rows: np.ndarray) -> Tensor:
            return mean([one_view(rows, view) for view in views])

        def score_batch(rows: np.ndarray, labels: np.ndarray) -> None:
            tally(forward(rows), labels)

        mean, forward = compile(_log_of_mean), ten_views if ten_crop else one_view
        self._log_probabilities = forward
        self._score_batch = score_batch if ten_crop else compile(score_batch)

    def probabilities(self) -> np.ndarray:
        """(images, classes)"""
        read: list[np.ndarray] = []
        pending = []
        for done, (rows, _) in enumerate(self.batches.over(self.plan), 1):
            with context.inference():
                pending.append(self._log_probabilities(rows))
            if len(pending) == BATCHES_PER_READ or done == len(self.plan):
                read += [np.exp(logs.numpy()) for logs in pending]
                pending = []
        return np.concatenate(read)[: len(self.batches.pixels)]

    def score(
        self, labels: np.ndarray, after_batch: Callable[[], None] = lambda: None
    ) -> dict[str, float]:
        """The mean loss and accuracies, added up on the device and read once. Ranks share it."""
        for total in self.sums.values():
            total.assign(0.0)
        plan = plan_batches(np.arange(len(labels)), self.batches.size * job.size)
        for rows, samples in self.batches.over(share_of(plan)):
            with context.inference():
                self._score_batch(rows, np.where(samples < 0, -1, labels[samples]))
            after_batch()
        totals = ranks.sum(list(self.sums.values()))
        return {name: float(total) / len(labels) for name, total in zip(self.sums, totals)}


def _log_of_mean(logs: list[Tensor]) -> Tensor:
    """Of probabilities, given their logarithms."""
    top = reduce(maximum, logs)
    top = where(isfinite(top), top, 0)
    return top + log(reduce(add, (exp(each - top) for each in logs)) / len(logs))


def _scores(logs: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Of each sample. Ties go to the first class, as in `predict`, and a NaN is never right."""
    classes, truth = arange(logs.shape[1]), labels[:, None]
    own = where(classes == truth, logs, 0).sum(1, keepdims=True)
    is_ahead = (logs > own) | ((logs == own) & (classes < truth))
    ahead = where(own == own, is_ahead.astype(FLOAT32), np.inf).sum(1)
    hits = {f"top{k}": (ahead < k).astype(FLOAT32) for k in (1, 5)}
    return {"loss": -own[:, 0], **hits}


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
    names = tuple(getattr(model, "class_names", ()))[:outputs]
    names = names or adapt.name_outputs(classes, outputs)
    pixels = split.pixels(wanted.decoded_size, wanted.channels)
    if not known:
        wanted = replace(wanted, float_range=ANY_RANGE)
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

    Classes are matched to the model's by name. Ranks share the images, so all must call it.
    """
    model = as_model(model)
    if not isinstance(source, data.Split | data.Dataset):
        source = choose_split(model, data.load(source))
    split = source.val if isinstance(source, data.Dataset) else source
    if not len(split) or split.labels is None or split.classes is None:
        raise InputError("there are no labelled images to score: pass data.train, or other data")
    predictor, names = _predictor(model, split, split.classes, batch_size, ten_crop)
    labels = adapt.output_numbers(split, split.classes, names)
    if job.size > 1:
        job.check_same(images=len(labels), data=split.fingerprint())
    return {**predictor.score(labels), "count": len(labels)}


class Predictions(NamedTuple):
    names: list[str]  # of the images that could be read
    labels: list[str]  # the likeliest class of each
    probabilities: np.ndarray  # (images, classes), in the order of `model.class_names`
    notes: list[str]  # on files that could not be read, and images that seem inverted


def _as_split(inputs: Any, model: nn.Module) -> data.Split:
    from PIL.Image import Image

    if isinstance(inputs, data.Split):
        return inputs
    if isinstance(inputs, data.Dataset):
        raise InputError("predict takes one part of a data set: pass its .val or .train")
    inputs = [inputs] if isinstance(inputs, str | os.PathLike | Image) else inputs
    if isinstance(inputs, list | tuple):
        if all(isinstance(x, str | os.PathLike) for x in inputs):
            return data.load_inputs(inputs)
        inputs = [pillow_pixels(x) if isinstance(x, Image) else x for x in inputs]
    elif _is_one_image(getattr(inputs, "shape", ()), adapt.preprocessing_of(model)):
        inputs = inputs[None]
    return array_part(inputs, None, "images").split


def _is_one_image(shape: tuple[int, ...], wanted: Preprocessing | None) -> bool:
    """A matrix is either one grey image, or a flattened square image in each row."""
    if len(shape) != 2:
        return len(shape) == 3 and shape[2] <= 4
    if math.isqrt(shape[1]) ** 2 != shape[1] or (wanted and shape == wanted.size):
        return True
    if wanted and shape[1] != math.prod(wanted.size):
        raise InputError(
            f"an array of shape {shape} may be one image or many flattened ones: reshape it to "
            "(count, height, width)"
        )
    return False


def predict(
    model: nn.Module | AnyPath, inputs: Any, *, batch_size: int = 128, ten_crop: bool = False
) -> Predictions:
    """Classify image files, folders of them, Pillow images, one array of images or a Split."""
    model = as_model(model)
    split = _as_split(inputs, model)
    predictor, names = _predictor(model, split, [], batch_size, ten_crop)
    probabilities = predictor.probabilities()
    if len(bad := np.flatnonzero(np.isnan(probabilities).any(axis=1))):
        raise InputError(f"the model gives NaN for {split.names[bad[0]]}: check its weights")
    labels = [names[best] for best in probabilities.argmax(axis=1).tolist()]
    notes = split.notes + if_inverted(predictor.wanted, predictor.batches.pixels)
    return Predictions(split.names, labels, probabilities, notes)
