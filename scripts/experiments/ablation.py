"""AlexNet with layers taken out (Zeiler and Fergus, 2014), at a quarter of its width."""

from typing import Any

import numpy as np
from common import Experiment, panels, run

import dlcore as dl
from dlcore import nn

# name: (the layers that go, the published top-5 error on all of ImageNet)
RUNS: dict[str, tuple[set[int], float]] = {
    "whole": (set(), 18.1),
    "without 7": ({7}, 18.4),
    "without 6, 7": ({6, 7}, 22.4),
    "without 3, 4": ({3, 4}, 22.1),
    "without 3, 4, 6, 7": ({3, 4, 6, 7}, 50.1),
}
SIDE, EPOCHS = 99, 30
RECIPE: dict[str, Any] = {"lr": 1e-3, "weight_decay": 0.05, "label_smoothing": 0.1}
RECIPE |= {"batch_size": 64, "normalize": True}


def alexnet(without: set[int], side: int, classes: int) -> nn.Module:
    model = nn.Sequential(
        nn.Conv2d(3, 24, 11, stride=4), nn.ReLU(), nn.MaxPool2d(3, 2),
        nn.Conv2d(24, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(3, 2),
    )  # fmt: skip
    width = 64
    for number, maps in {3: 96, 4: 96, 5: 64}.items():
        if number not in without:
            model.layers += [nn.Conv2d(width, maps, 3, padding=1), nn.ReLU()]
            width = maps
    model.layers += [nn.MaxPool2d(3, 2), nn.Flatten()]
    width *= ((side - 35) // 32) ** 2
    for _ in {6, 7} - without:
        model.layers += [nn.Linear(width, 1024), nn.ReLU(), nn.Dropout(0.5)]
        width = 1024
    model.append(nn.Linear(width, classes))
    return model


def main(experiment: Experiment) -> Any:
    data, side, errors = experiment.load(), experiment.size(SIDE, 67), []
    names = experiment.size(list(RUNS), ["whole", "without 3, 4, 6, 7"])
    for name in names:
        without, published = RUNS[name]
        dl.seed(0)
        model = alexnet(without, side, len(data.classes))
        experiment.fit(name, model, data, EPOCHS, image_size=side, **RECIPE)
        scores = dl.evaluate(model, data, batch_size=64)
        top1, top5 = 100 * (1 - scores["top1"]), 100 * (1 - scores["top5"])
        ours = f"{top1:.1f}%, {top5:.1f}%"
        experiment.report(f"{name}: top-1, top-5 error", ours, f"{published}% top-5, on ImageNet")
        errors.append((top1, top5, published))

    figure, axes = panels(3)
    titles = ("our top-1 error (%)", "our top-5 error (%)", "published top-5 error (%), ImageNet")
    for ax, title, column in zip(axes, titles, np.transpose(errors)):
        ax.bar_label(ax.barh(names, column), fmt="%.1f", padding=2)
        ax.set(title=title, xlim=(0, 1.2 * column.max() + 1), ylim=(len(names) - 0.5, -0.5))
    return figure


if __name__ == "__main__":
    run(main, __doc__, data="imagenette")
