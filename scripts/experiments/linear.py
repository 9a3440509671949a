"""Three ways to train a linear classifier, and why learning follows likelihood, not accuracy."""

from typing import Any

import numpy as np
from common import Experiment, digits, error, panels, plot_errors, run, train

import dlcore as dl
from dlcore import nn


def one_hot(scores: dl.Tensor, labels: dl.Tensor) -> dl.Tensor:
    return (dl.arange(scores.shape[1]) == labels[:, None]).astype("float32")


def perceptron(scores: dl.Tensor, labels: dl.Tensor) -> dl.Tensor:
    """Its gradient is Rosenblatt's rule: after a mistake, move from the guess to the label."""
    return (scores.max(1) - (scores * one_hot(scores, labels)).sum(1)).mean()


def least_squares(scores: dl.Tensor, labels: dl.Tensor) -> dl.Tensor:
    """Its gradient is the rule of Widrow and Hoff."""
    return dl.losses.mse(scores, one_hot(scores, labels))


RULES: dict[str, tuple[Any, float]] = {
    "perceptron": (perceptron, 0.1),
    "LMS": (least_squares, 0.1),
    "softmax": (dl.losses.cross_entropy, 0.5),
}


def main(experiment: Experiment) -> Any:
    data, curves = experiment.load(), {}
    (x, y), (images, labels) = digits(data.train), digits(data.val)
    for name, (loss, lr) in RULES.items():
        model = nn.Sequential(nn.Flatten(), nn.Linear(784, len(data.classes)))
        model[1].weight.assign(0 * model[1].weight)
        epochs = train(model, dl.optim.SGD(model.parameters(), lr), x, y, 20, loss)
        curves[name] = [error(model, images, labels) for _ in epochs]
        experiment.report(name, curves[name][-1], "12.0%")

    # Add random multiples of one direction to the trained weights, and score 20 digits.
    few, truth = images[:20], labels[:20]
    scores, change = model(few), nn.Linear(784, len(data.classes))(few.reshape(len(few), -1))
    steps = np.linspace(-20, 20, 201).tolist()
    accuracy = [np.mean((scores + t * change).numpy().argmax(1) == truth) for t in steps]
    likelihood = [-dl.losses.cross_entropy(scores + t * change, truth).item() for t in steps]

    figure, (left, middle, right) = panels(3)
    plot_errors(left, curves)
    middle.plot(steps, accuracy)
    middle.set(title="accuracy on 20 digits", xlabel="step along a random direction")
    right.plot(steps, likelihood)
    right.set(title="their mean log-likelihood", xlabel="step along the same direction")
    return figure


if __name__ == "__main__":
    run(main, __doc__)
