"""What local connections, shared weights, pooling and contrast normalisation are each worth."""

from collections.abc import Callable
from typing import Any

import numpy as np
from common import Experiment, digits, error, panels, run

from dlcore import nn

EPOCHS, SHIFTS = 4, range(5)
# name: (the hidden layer of a size, its outputs for each unit of size, the sizes)
WIRINGS: dict[str, tuple[Callable[[int], list[nn.Module]], int, list[int]]] = {
    "dense": (lambda n: [nn.Flatten(), nn.Linear(784, n)], 1, [8, 32, 128]),
    "locally connected": (lambda n: [nn.LocallyConnected2d(1, n, 28, 7, 3)], 64, [2, 8, 32]),
    "convolutional": (lambda n: [nn.Conv2d(1, n, 7, 3)], 64, [2, 8, 32]),
}
POOLS = {"max": nn.MaxPool2d(6), "average": nn.AvgPool2d(6), "L2": nn.LPPool2d(2, 6)}
CONTRASTS = {
    "none": nn.Sequential(),
    "global": nn.GlobalContrastNorm(),
    "local": nn.LocalContrastNorm(),
}


def lightings(images: np.ndarray) -> dict[str, np.ndarray]:
    slope = np.linspace(0, 1, 28, dtype=np.float32)[:, None]
    return {"as trained": images, "faint": 0.2 * images + 0.4, "uneven": 0.3 * images + 0.7 * slope}


def main(experiment: Experiment) -> Any:
    data = experiment.load()
    (images, labels), classes = digits(data.val), len(data.classes)
    figure, (left, middle, right) = panels(3)

    for name, (hidden, outputs, sizes) in WIRINGS.items():
        points = []
        for size in experiment.size(sizes, sizes[:1]):
            head = nn.Linear(outputs * size, classes)
            model = nn.Sequential(*hidden(size), nn.ReLU(), nn.Flatten(), head)
            wrong = experiment.fit(f"{name} {size}", model, data, EPOCHS, lr=0.01)[-1]
            count = sum(parameter.size for parameter in model.parameters())
            experiment.report(f"{name}, {count:,} parameters", wrong)
            points.append((count, 100 * wrong))
        left.semilogx(*zip(*points), "o-", label=name)
    left.set(xlabel="parameters", ylabel="error (%)")

    def trained(name: str, contrast: nn.Module, pool: nn.Module) -> nn.Sequential:
        maps = [nn.Conv2d(1, 16, 5), nn.ReLU(), pool]
        model = nn.Sequential(contrast, *maps, nn.Flatten(), nn.Linear(4 * 4 * 16, classes))
        experiment.fit(name, model, data, EPOCHS, lr=0.01)
        return model

    for name, pool in POOLS.items():
        model = trained(f"{name} pooling", CONTRASTS["none"], pool)
        errors = [100 * error(model, np.roll(images, shift, 2), labels) for shift in SHIFTS]
        ours = f"{errors[0]:.2f}%, {errors[3]:.1f}%"
        experiment.report(f"{name} pooling: in place, 3 pixels aside", ours)
        middle.plot(SHIFTS, errors, "o-", label=f"{name} pooling")
    middle.set(xlabel="shift when testing (pixels)", ylabel="error (%)", xticks=SHIFTS)

    tests = lightings(images)
    for place, (name, contrast) in enumerate(CONTRASTS.items()):
        model = trained(f"contrast {name}", contrast, POOLS["max"])
        errors = [100 * error(model, x, labels) for x in tests.values()]
        ours = ", ".join(f"{wrong:.1f}%" for wrong in errors)
        experiment.report(f"contrast {name}: {', '.join(tests)}", ours)
        right.bar(np.arange(3) + 0.25 * (place - 1), errors, 0.25, label=name)
    right.set(title="contrast normalisation", xlabel="lighting when testing", ylabel="error (%)")
    right.set_xticks(range(3), list(tests))
    for ax in (left, middle, right):
        ax.legend()
    return figure


if __name__ == "__main__":
    run(main, __doc__)
