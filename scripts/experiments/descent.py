"""Three ways downhill by their cost, and momentum in a ravine."""

from collections.abc import Callable
from typing import Any

import numpy as np
from common import Experiment, digits, panels, run

import dlcore as dl

Loss = Callable[[Any], dl.Tensor]
LR, NUDGE = 6.0, 0.01
CURVATURES = np.array([1, 2000], np.float32)  # along the ravine, and across it


def hill_climbing(loss: Loss, w: np.ndarray) -> np.ndarray:
    trial = w + 0.05 * dl.randn(w.shape).numpy()
    return trial if loss(trial).item() < loss(w).item() else w


def central_differences(loss: Loss, w: np.ndarray) -> np.ndarray:
    nudges = NUDGE * np.eye(w.size, dtype=np.float32).reshape(-1, *w.shape)
    slopes = [(loss(w + nudge).item() - loss(w - nudge).item()) / (2 * NUDGE) for nudge in nudges]
    return w - LR * np.array(slopes, np.float32).reshape(w.shape)


def backpropagation(loss: Loss, w: np.ndarray) -> np.ndarray:
    weights = dl.tensor(w)
    with dl.recording():
        return w - LR * dl.grad(loss(weights), weights).numpy()


def ravine(momentum: dl.optim.Schedule, steps: int) -> np.ndarray:
    point = dl.tensor([-1.0, 0.1])
    opt, path = dl.optim.Momentum([point], lr=9e-4), [point.numpy()]
    for step in range(steps):
        opt.momentum = momentum(step)
        with dl.training():
            opt.update(dl.grad((CURVATURES * point**2).sum() / 2, opt.parameters))
        path.append(point.numpy())
    return np.array(path)


def main(experiment: Experiment) -> Any:
    data = experiment.load()
    images, labels = (part[:500] for part in digits(data.train))
    x = dl.avg_pool2d(images, 4).reshape(len(images), 49)
    loss = dl.compile(lambda w: dl.losses.cross_entropy(x @ w, labels))
    start, budget = np.zeros((49, len(data.classes)), np.float32), experiment.size(20_000, 1000)

    figure, (left, middle, right) = panels(3)
    # A step's cost in forward passes. Hill climbing needs only its trial's loss anew.
    costs = {hill_climbing: 1, central_differences: 2 * start.size, backpropagation: 3}
    for method, cost in costs.items():
        name, w, losses = method.__name__.replace("_", " "), start, []
        for _ in range(budget // cost):
            w = method(loss, w)
            losses.append(loss(w).item())
        left.semilogx(cost * np.arange(1, len(losses) + 1), losses, label=name)
        experiment.report(f"loss after {budget:,} passes: {name}", f"{loss(w).item():.3f}")
    left.set(xlabel="cost in forward passes", ylabel="training loss")
    left.legend()

    steps = experiment.size(1000, 200)
    annealed = dl.optim.linear(0.5, 0.99, 100)
    for name, momentum in {"momentum, 0.5 to 0.99": annealed, "no momentum": lambda _: 0}.items():
        path = ravine(momentum, steps)
        heights = (CURVATURES * path**2).sum(1) / 2
        middle.plot(*path[:150].T, ".-", linewidth=0.7, markersize=3)
        right.semilogy(heights, label=name)
        experiment.report(f"ravine after {steps:,} steps: {name}", f"{heights[-1]:.1e}")
    middle.plot(0, 0, "k*")
    middle.set(title="the first 150 steps", xlabel="along the ravine", ylabel="across it")
    right.set(xlabel="step", ylabel="height")
    right.legend()
    return figure


if __name__ == "__main__":
    run(main, __doc__)
