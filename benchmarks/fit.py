"""Time training as users run it.

    python benchmarks/fit.py overhead MNIST                 fit and train.py against the bare step
    python benchmarks/fit.py overhead PHOTOS --model alexnet
    python benchmarks/fit.py process MNIST                  train.py against a PyTorch script

MNIST is a folder of the four IDX files, and PHOTOS one of class folders. The two sides take turns.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

import dlcore as dl
from dlcore import cli
from dlcore.trainer.recipes import make_optimizer, settings_for

HERE = Path(__file__).parent


def bare_step(name: str, classes: int) -> Callable[[int], float]:
    """Times the recipe's step on one batch of floats, with no data, schedule or metrics."""
    settings, model = settings_for({"lr": 1e-5}, name, False), dl.models.create(name, classes)
    optimizer, entry = make_optimizer(model.parameters(), settings), dl.models.CATALOGUE[name]
    rng = np.random.default_rng(0)
    shape = (settings.batch_size, entry.image_size, entry.image_size, entry.channels)
    batch = dl.tensor(rng.random(shape, np.float32)), dl.tensor(rng.integers(0, classes, shape[0]))

    @dl.compile
    def step(images, labels):
        with dl.training():
            smoothing = settings.label_smoothing
            loss = dl.losses.cross_entropy(model(images), labels, label_smoothing=smoothing)
            optimizer.update(dl.grad(loss, optimizer.parameters))
        return loss

    def seconds_for(images: int) -> float:
        start = time.perf_counter()
        for _ in range(0, images, settings.batch_size):
            loss = step(*batch)
        loss.item()
        return time.perf_counter() - start

    seconds_for(2 * settings.batch_size)
    return seconds_for


class Turns(io.StringIO):
    """Stands in for a run's output, and times an epoch of bare steps after each of the run's."""

    def __init__(self, bare: Callable[[int], float], images: int) -> None:
        self.bare, self.images, self.since = bare, images, time.perf_counter()
        self.epochs: list[tuple[float, float, float]] = []  # seconds: steps, whole, bare

    def write(self, text: str) -> int:
        if text.startswith("epoch"):
            whole = time.perf_counter() - self.since
            steps = self.images / float(text.split()[-2].replace(",", ""))
            self.epochs.append((steps, whole, self.bare(self.images)))
            self.since = time.perf_counter()
        return len(text)

    def summary(self) -> str:
        steps, whole, bare = np.array(self.epochs[1:]).T  # the first epoch compiles
        return (
            f"steps {np.median(steps / bare):.2f}x the bare step's time ({np.median(bare):.2f} s "
            f"an epoch); whole epochs, with validation and files, {np.median(whole / bare):.2f}x"
        )


def overhead(args: argparse.Namespace) -> None:
    data, epochs = dl.data.load(args.data, per_class=args.per_class), args.rounds + 1
    bare = bare_step(args.model, len(data.classes))
    flags = ["--model", args.model, "--data", args.data, "--epochs", str(epochs)]
    flags += ["--per-class", str(args.per_class)] if args.per_class else []
    with tempfile.TemporaryDirectory() as folder:
        for name, run in {
            "dl.fit": lambda: dl.fit(args.model, data, epochs=epochs),
            "train.py": lambda: cli.main(["train", *flags, "--out", folder]),
        }.items():
            if args.only in (None, name):
                with redirect_stdout(Turns(bare, len(data.train))) as turns:
                    run()
                print(f"{args.model}, {name}: {turns.summary()}", flush=True)


def timed(*command: object, **environment: str) -> tuple[float, str]:
    start = time.perf_counter()
    words = [sys.executable, *map(str, command)]
    output = subprocess.check_output(words, env=os.environ | environment, text=True)
    return time.perf_counter() - start, output


def process(args: argparse.Namespace) -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or both would compile their imports each time
    timed("-c", "import dlcore.cli, torch._dynamo")
    rows = []
    for seed in range(args.rounds):
        with tempfile.TemporaryDirectory() as folder:
            train = [HERE.parent / "scripts/train.py", "--data", args.data, "--epochs", 2]
            train += ["--seed", seed, "--out"]
            cold, _ = timed(*train, f"{folder}/cold", DLCORE_CACHE=folder)
            warm, _ = timed(*train, f"{folder}/warm", DLCORE_CACHE=folder)
            last = Path(folder, "warm/metrics.jsonl").read_text().splitlines()[-1]
        theirs, output = timed(HERE / "torch_mnist.py", args.data, seed)
        rows.append((warm, cold, json.loads(last)["val_top1"], theirs, float(output)))
        print(f"seed {seed}: {_results(*rows[-1])}", flush=True)
    print(f"mean:   {_results(*np.mean(rows, axis=0))}")


def _results(warm: float, cold: float, top1: float, theirs: float, their_top1: float) -> str:
    return (
        f"dlcore {warm:.2f} s ({cold:.2f} s with a cold cache), {top1:.2%}; "
        f"PyTorch {theirs:.2f} s, {their_top1:.2%}; {theirs / warm:.2f}x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["overhead", "process"])
    parser.add_argument("data")
    parser.add_argument("--model", default="lenet5", choices=dl.models.CATALOGUE)
    parser.add_argument("--per-class", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["dl.fit", "train.py"])
    args = parser.parse_args()
    print(f"{dl.describe_device()}, {dl.get_threads()} threads")
    {"overhead": overhead, "process": process}[args.what](args)


if __name__ == "__main__":
    main()
