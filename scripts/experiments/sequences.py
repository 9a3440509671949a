"""Digits read row by row, and a symbol remembered across a gap."""

from typing import Any

import numpy as np
from common import Experiment, error, panels, plot_errors, run, train

import dlcore as dl
from dlcore import nn

HIDDEN, EPOCHS = 64, 6
SYMBOLS, GAPS = 8, (5, 10, 20, 40, 80)
RECURRENT = {"RNN": nn.RNN, "LSTM": nn.LSTM}


def recurrent(name: str, features: int, hidden: int) -> list[nn.Module]:
    layer: Any = RECURRENT[name](features, hidden, batch_first=True)
    if name == "LSTM":  # start with the forget gates open, so that the cells keep what they hold
        layer.bias_hh_l0.assign(np.repeat([0, 3, 0, 0], hidden))
    return [layer, nn.FinalState()]


def readers(side: int) -> dict[str, list[nn.Module]]:
    """Each turns (batch, rows, pixels) into HIDDEN features."""
    return {name: recurrent(name, side, HIDDEN) for name in RECURRENT} | {
        "Conv1d": [
            nn.Conv1d(side, HIDDEN, 5, stride=2, padding=2), nn.ReLU(),
            nn.Conv1d(HIDDEN, HIDDEN, 5, stride=2, padding=2), nn.ReLU(),
            nn.Conv1d(HIDDEN, HIDDEN, side // 4), nn.ReLU(), nn.Flatten(),
        ]
    }  # fmt: skip


def recall(name: str, gap: int, count: int) -> float:
    """The error in naming a sequence's first symbol, after `gap` others that mean nothing."""
    x = np.random.default_rng(gap).integers(SYMBOLS, size=(count + 1000, gap + 1))
    x[:, 1:] += SYMBOLS
    layers = recurrent(name, 16, 32)
    model = nn.Sequential(nn.Embedding(2 * SYMBOLS, 16), *layers, nn.Linear(32, SYMBOLS))
    list(train(model, dl.optim.Adam(model.parameters(), 0.01), x[:count], x[:count, 0], epochs=1))
    return error(model, x[count:], x[count:, 0])


def main(experiment: Experiment) -> Any:
    data, side, curves = experiment.load(), experiment.size(28, 4), {}
    for name, layers in readers(side).items():
        model = nn.Sequential(nn.Flatten(2), *layers, nn.Linear(HIDDEN, len(data.classes)))
        options = {"image_size": side, "lr": 5e-3, "clip_norm": 1}
        curves[name] = experiment.fit(name, model, data, EPOCHS, **options)
        experiment.report(f"{name}, row by row", curves[name][-1])

    figure, (left, right) = panels(2)
    plot_errors(left, curves)
    gaps = experiment.size(list(GAPS), [2])
    for name in RECURRENT:
        errors = [recall(name, gap, experiment.size(100_000, 2000)) for gap in gaps]
        for gap, wrong in zip(gaps, errors):
            experiment.report(f"{name}, recall after {gap} steps", wrong)
        right.plot(gaps, 100 * np.array(errors), "o-", label=name)
    right.axhline(100 - 100 / SYMBOLS, color="k", linestyle=":", label="chance")
    right.set(xlabel="gap (steps)", ylabel="error in recall (%)")
    right.legend()
    return figure


if __name__ == "__main__":
    run(main, __doc__)
