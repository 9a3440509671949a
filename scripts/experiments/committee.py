"""Small convolutional nets, trained on distorted digits, and the average of their answers."""

from typing import Any

import numpy as np
from common import Experiment, digits, panels, plot_errors, run

import dlcore as dl
from dlcore import nn

MEMBERS, EPOCHS = 5, 35
RECIPE: dict[str, Any] = {"optimizer": "sgd", "lr": 0.1, "warmup": 0.15, "weight_decay": 5e-4}
RECIPE |= {"label_smoothing": 0.1, "elastic": 24, "rotate": 12, "zoom": 0.12, "shift": 0.07}


def member(classes: int) -> nn.Module:
    """Pooling comes before batch norm, which then has a quarter of the work."""
    return nn.Sequential(
        nn.Conv2d(1, 32, 5, padding=2, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(32), nn.ReLU(),
        nn.Conv2d(32, 48, 3, bias=False), nn.BatchNorm2d(48), nn.ReLU(),
        nn.Conv2d(48, 64, 3, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(64), nn.ReLU(),
        nn.Conv2d(64, 96, 3, bias=False), nn.BatchNorm2d(96), nn.ReLU(),
        nn.Flatten(), nn.Dropout(0.2), nn.Linear(3 * 3 * 96, classes),
    )  # fmt: skip


def main(experiment: Experiment) -> Any:
    data = experiment.load(quick_images=1024)
    images, labels = digits(data.val)
    members, curves = [], {}
    for seed in range(experiment.size(MEMBERS, 2)):
        dl.seed(seed)
        name, model = f"net {seed + 1}", member(len(data.classes))
        curves[name] = experiment.fit(name, model, data, EPOCHS, seed=seed, **RECIPE)
        experiment.report(name, curves[name][-1], "0.35%")
        members.append(model)
    committee = nn.Ensemble(*members)
    dl.save(
        committee, experiment.out / experiment.size("committee.safetensors", "quick.safetensors")
    )
    guesses = dl.predict(committee, data.val).probabilities.argmax(1)
    wrong = np.flatnonzero(guesses != labels)
    experiment.report(
        "mean of the nets", np.mean([errors[-1] for errors in curves.values()]), "0.35%"
    )
    experiment.report(f"committee of {len(members)}", len(wrong) / len(labels), "0.27%, of 7")

    figure, (left, right) = panels(2)
    plot_errors(left, curves, top=1.5)
    right.set(title="the committee's errors: label > answer", xlim=(0, 8), ylim=(7, 0))
    right.set_axis_off()
    for place, row in enumerate(wrong[:40]):
        x, y = place % 8, place // 8 * 1.4
        right.imshow(images[row], "gray_r", extent=(x, x + 1, y + 1, y))
        right.text(x + 0.5, y + 1.25, f"{labels[row]}>{guesses[row]}", ha="center", size=8)
    return figure


if __name__ == "__main__":
    run(main, __doc__)
