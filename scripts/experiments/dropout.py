"""Dropout in a net of three hidden layers of 1,024 (Srivastava et al., 2014)."""

import itertools
from typing import Any

import numpy as np
from common import Experiment, digits, error, panels, plot_errors, run

import dlcore as dl
from dlcore import nn

PLAIN: dict[str, Any] = {"lr": 2e-3, "batch_size": 256}
SMOOTH = PLAIN | {"label_smoothing": 0.1}
# name: (units, dropout of inputs and of hidden units, epochs, recipe, published error)
RUNS: dict[str, tuple[str, tuple[float, float], int, dict[str, Any], str]] = {
    "plain": ("relu", (0, 0), 12, PLAIN, "1.60%"),
    "label smoothing": ("relu", (0, 0), 12, SMOOTH, "none"),
    "dropout": ("sigmoid", (0.2, 0.3), 30, SMOOTH, "1.35%"),
    "dropout, ReLU, max-norm": ("relu", (0.2, 0.5), 150, SMOOTH | {"max_norm": 3.5}, "1.06%"),
    "dropout after RBMs": ("rbm", (0.2, 0.3), 30, SMOOTH, "0.92%"),
}
RBM_EPOCHS = 2
MISSING = np.arange(0, 0.91, 0.1)


def network(units: str, rates: tuple[float, float], width: int, classes: int) -> nn.Sequential:
    """An RBM that is not pre-trained is a layer of sigmoid units."""
    model = nn.Sequential(nn.Flatten(), nn.Dropout(rates[0]))
    for below, above in itertools.pairwise([784, width, width, width]):
        hidden = [nn.Linear(below, above), nn.ReLU()] if units == "relu" else [nn.RBM(below, above)]
        model.layers += [*hidden, nn.Dropout(rates[1])]
    model.append(nn.Linear(width, classes))
    return model


def main(experiment: Experiment) -> Any:
    data, curves = experiment.load(quick_images=10_000), {}
    images, labels = digits(data.val)
    draws = np.random.default_rng(0).random(images.shape, np.float32)
    figure, (left, right) = panels(2)
    for name, (units, rates, epochs, recipe, published) in RUNS.items():
        dl.seed(0)
        model = network(units, rates, experiment.size(1024, 256), len(data.classes))
        if units == "rbm":
            dl.pretrain(model, digits(data.train)[0], experiment.size(RBM_EPOCHS, 1))
        curves[name] = experiment.fit(name, model, data, epochs, **recipe)
        experiment.report(name, curves[name][-1], published)
        thinned = (images * (draws >= share) / float(1 - share) for share in MISSING)
        right.semilogy(100 * MISSING, [100 * error(model, x, labels) for x in thinned], label=name)
    plot_errors(left, curves, top=4)
    right.set(xlabel="pixels removed when testing (%)", ylabel="error (%)")
    return figure


if __name__ == "__main__":
    run(main, __doc__)
