"""What the experiments share: their flags, data, training loops, reports and figures."""

import argparse
import dataclasses
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from matplotlib import pyplot

import dlcore as dl
from dlcore import nn

T = TypeVar("T")
QUICK_PHOTOS = 128


class Experiment:
    def __init__(self, about: str, data: str | None) -> None:
        parser = argparse.ArgumentParser(description=about)
        add = parser.add_argument
        add("--data", help=f"a name or path (default: {data})" if data else "not used here")
        add("--out", type=Path, default=Path("runs/experiments"), help="for figures and models")
        add("--quick", action="store_true", help="a few seconds on a small sample, as a check")
        add("--holdout", action="store_true", help="score on a sixth of the training set, to tune")
        add("--threads", type=int, help="CPU threads (default: one for each core)")
        args = parser.parse_args()
        self.name, self.started = Path(sys.argv[0]).stem, time.process_time()
        self.quick, self.holdout, self.out = args.quick, args.holdout, args.out
        self.source = args.data or self.size(data, "mnist-sample")
        self.out.mkdir(parents=True, exist_ok=True)
        dl.set_threads(args.threads)
        dl.seed(0)

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def load(self, quick_images: int = 2048) -> dl.data.Dataset:
        data = dl.data.load(self.source)
        splits = data.train.hold_out(1 / 6) if self.holdout else (data.train, data.val)
        count = QUICK_PHOTOS if data.train.is_photos else quick_images
        picks = (np.random.default_rng(0).permutation(len(x))[:count] for x in splits)
        train, val = (x.subset(rows) if self.quick else x for x, rows in zip(splits, picks))
        is_test = data.val_is_test and not self.holdout
        data = dataclasses.replace(data, train=train, val=val, val_is_test=is_test)
        print(data.description, flush=True)
        return data

    def fit(
        self, name: str, model: nn.Module, data: dl.data.Dataset, epochs: int, **options: Any
    ) -> np.ndarray:
        """`dl.fit`, giving each epoch's error. A full run is kept, and goes on if it was cut."""
        if self.quick:
            options["batch_size"] = 64  # or there are too few steps to learn in
        elif not self.holdout:
            folder = "-".join(name.replace(",", "").split())
            options |= {"out": self.out / self.name / folder, "resume": True}
        defaults = {"seed": 0, "batch_size": 128, "verbose": sys.stdout.isatty()}
        history = dl.fit(model, data, epochs=self.size(epochs, 2), **defaults | options)
        return 1 - np.array(history["val_top1"])

    def report(self, what: str, ours: float | str, published: str = "none") -> None:
        """A number is a share, such as an error rate."""
        shown = ours if isinstance(ours, str) else f"{ours:.2%}"
        print(f"{what:<48} ours: {shown:<20} published: {published}", flush=True)

    def save(self, figure: Any, suffix: str = "") -> None:
        path = self.out / f"{self.name}{suffix}.png"
        figure.savefig(path, dpi=80)
        pyplot.close(figure)
        print(f"wrote {path} after {time.process_time() - self.started:.0f} s of CPU time")


def run(main: Callable[[Experiment], Any], about: str | None, data: str | None = "mnist") -> None:
    """Run an experiment, and save the figure that it returns."""
    try:
        experiment = Experiment(about or "", data)
        experiment.save(main(experiment))
    except (dl.Error, OSError) as error:
        sys.exit(f"error: {error}")


def panels(columns: int, rows: int = 1) -> tuple[Any, Any]:
    return pyplot.subplots(rows, columns, figsize=(4.2 * columns, 3.4 * rows), layout="constrained")


def plot_errors(ax: Any, curves: dict[str, Any], top: float | None = None) -> None:
    """Each epoch's error. The axis ends at `top` percent, unless a curve ends above it."""
    for name, errors in curves.items():
        ax.plot(np.arange(1, len(errors) + 1), 100 * np.array(errors), label=name)
    is_inside = top and all(100 * errors[-1] < top for errors in curves.values())
    ax.set(xlabel="epoch", ylabel="error (%)", ylim=(0, top if is_inside else None))
    ax.locator_params(axis="x", integer=True)
    ax.legend()


def digits(split: dl.data.Split) -> tuple[np.ndarray, np.ndarray]:
    """(28 x 28 grey images from 0 to 1, labels)."""
    pixels = np.asarray(split.pixels((28, 28), 1))
    if pixels.shape[1:] != (28, 28, 1) or pixels.dtype != np.uint8 or split.labels is None:
        raise dl.InputError("this experiment needs 8-bit grey images of 28 x 28, such as MNIST's")
    return pixels / np.float32(255), split.labels


def error(model: nn.Module, x: np.ndarray, labels: np.ndarray) -> float:
    guesses = [model(x[i : i + 500]).numpy().argmax(1) for i in range(0, len(x), 500)]
    return float((np.concatenate(guesses) != labels).mean())


def train(
    model: nn.Module,
    opt: dl.optim.Optimizer,
    x: np.ndarray,
    labels: np.ndarray,
    epochs: int,
    loss_of: Callable[[dl.Tensor, dl.Tensor], dl.Tensor] = dl.losses.cross_entropy,
    anneal: bool = True,
) -> Iterator[int]:
    """Train on any arrays with any loss, pausing after each epoch."""

    @dl.compile
    def step(x: dl.Tensor, labels: dl.Tensor) -> None:
        with dl.training():
            opt.update(dl.grad(loss_of(model(x), labels), opt.parameters))

    size, rng = min(len(x), 128), np.random.default_rng(0)
    batches = len(x) // size
    schedule = dl.optim.cosine(opt.lr, epochs * batches, 0 if anneal else opt.lr)
    for epoch in range(epochs):
        for number, rows in enumerate(rng.permutation(len(x))[: batches * size].reshape(-1, size)):
            opt.lr = schedule(epoch * batches + number)
            step(x[rows], labels[rows])
        yield epoch
