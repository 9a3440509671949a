"""Sigmoid, tanh and ReLU in one deep net, and how far a step moves each layer's weights."""

from typing import Any

import numpy as np
from common import Experiment, digits, error, panels, plot_errors, run, train

import dlcore as dl
from dlcore import nn

LR, EPOCHS = 0.1, 10
UNITS = {"sigmoid": nn.Sigmoid, "tanh": nn.Tanh, "ReLU": nn.ReLU}


def update_ratios(model: nn.Module, x: np.ndarray, labels: np.ndarray) -> list[float]:
    """For each layer, the size of the step that a batch asks for, over the size of the weights."""
    weights = [parameter for parameter in model.parameters() if parameter.ndim == 2]
    with dl.recording():
        grads = dl.grad(dl.losses.cross_entropy(model(x), labels), weights)
    return [LR * float(np.linalg.norm(g) / np.linalg.norm(w)) for g, w in zip(grads, weights)]


def main(experiment: Experiment) -> Any:
    data, curves = experiment.load(), {}
    (x, y), test = digits(data.train), digits(data.val)
    figure, (left, right) = panels(2)
    for name, unit in UNITS.items():
        dl.seed(0)
        layers = dl.models.create("mlp", len(data.classes)).layers
        model = nn.Sequential(*(unit() if isinstance(x, nn.ReLU) else x for x in layers))
        ratios = 100 * np.array(update_ratios(model, x[:128], y[:128]))
        epochs = train(model, dl.optim.SGD(model.parameters(), LR), x, y, EPOCHS, anneal=False)
        curves[name] = [error(model, *test) for _ in epochs]
        experiment.report(f"{name}: error", curves[name][-1])
        span = f"{ratios.min():.2g} to {ratios.max():.2g}%"
        experiment.report(f"{name}: first update over weights", span, "0.1 to 1% is healthy")
        right.semilogy(range(1, len(ratios) + 1), ratios, "o-", label=name)
    plot_errors(left, curves)
    right.axhspan(0.1, 1, color="0.9")
    right.set(xlabel="layer", ylabel="first update over weights (%)", xticks=range(1, 6))
    return figure


if __name__ == "__main__":
    run(main, __doc__)
