"""A deep belief net: four RBMs learn one by one without labels, and are then fine-tuned."""

import copy
import itertools
from typing import Any

from common import Experiment, digits, panels, plot_errors, run

import dlcore as dl
from dlcore import nn

SIZES = (784, 300, 100, 100, 100)
EPOCHS = 5  # of each RBM, and of fine-tuning
RECIPE: dict[str, Any] = {"lr": 0.005, "batch_size": 64, "label_smoothing": 0.1}


def classifier(machines: list[nn.RBM], dropout: float, classes: int) -> nn.Module:
    layers = [layer for rbm in copy.deepcopy(machines) for layer in (rbm, nn.Dropout(dropout))]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(SIZES[-1], classes))


def main(experiment: Experiment) -> Any:
    data = experiment.load(quick_images=10_000)
    sizes = experiment.size(SIZES, (784, 100, 100))
    machines = [nn.RBM(below, above) for below, above in itertools.pairwise(sizes)]
    models = {"random start": classifier(machines, 0, len(data.classes))}
    stack = nn.Sequential(nn.Flatten(), *machines)
    dl.pretrain(stack, digits(data.train)[0], experiment.size(EPOCHS, 1), k=3)
    models["pre-trained"] = classifier(machines, 0, len(data.classes))
    models["pre-trained, dropout 0.6"] = classifier(machines, 0.6, len(data.classes))

    curves = {}
    for name, model in models.items():
        curves[name] = experiment.fit(name, model, data, EPOCHS, **RECIPE)
        experiment.report(name, curves[name][-1], "4.45%" if name == "pre-trained" else "none")

    figure, (left, right) = panels(2)
    plot_errors(left, curves)
    dl.viz.filters(stack, count=49, ax=right)
    right.set_title("the first RBM, before any label")
    return figure


if __name__ == "__main__":
    run(main, __doc__)
