"""A small task and model, with one set of shapes so that the tests share their kernels."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import dlcore as dl
from dlcore import nn

ROOT = Path(__file__).parents[2]
OPTIONS = {"epochs": 2, "batch_size": 16, "verbose": False, "seed": 0}


def bars(count, seed=0):
    """(count, 8, 10, 1) noise with a bright row, whose height is the class."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 3
    images = rng.integers(0, 120, (count, 8, 10, 1), np.uint8)
    images[np.arange(count), labels * 3] += 120
    return images, labels


def task(count=56):
    return bars(count), bars(21, seed=1)


def small_model(seed=0, dropout=0.25):
    dl.seed(seed)
    layers = nn.Flatten(), nn.Linear(80, 12), nn.ReLU(), nn.Dropout(dropout), nn.Linear(12, 3)
    return nn.Sequential(*layers)


def fit(model=None, data=None, **options):
    return dl.fit(model or small_model(), data or task(), **OPTIONS | options)


def weights(model):
    return {name: tensor.numpy().tobytes() for name, tensor in model.state().items()}


def untimed(history):
    timed = ("images_per_second", "data_wait")
    return [{name: x for name, x in line.items() if name not in timed} for line in history]


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def photo_folder(root, names=("blue", "red"), count=10):
    """A folder of noisy photos for each class: bluish ones, then reddish ones."""
    rng = np.random.default_rng(0)
    for name, channel in zip(names, (2, 0)):
        (root / name).mkdir(parents=True)
        for number in range(count):
            pixels = rng.integers(0, 100, (30 + number, 41, 3), np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(root / name / f"{number}.png")
    return root


def start(code, *arguments):
    """Run Python code in a new process."""
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def after_batches(patch, count, action):
    """Call `action` once, when training has taken in `count` batches."""
    from dlcore.trainer.step import Stepper

    step, calls = Stepper.step, iter(range(1, 10**9))

    def counted(self, *arguments):
        step(self, *arguments)
        if next(calls) == count:
            action()

    patch.setattr(Stepper, "step", counted)
