"""The regions of the plane that lifted features, more layers and ReLUs can cut out."""

import math
from typing import Any

import numpy as np
from common import Experiment, error, panels, run, train

import dlcore as dl
from dlcore import nn

WIDTH, DEPTHS = 4, range(1, 6)
NORMALS = np.array([[0, 0.87, -0.87], [1, -0.5, -0.5]], np.float32)  # of a triangle's sides


def lift(x: dl.Tensor) -> dl.Tensor:
    return dl.concatenate([x, x * x], 1)


def sides(x: dl.Tensor, shift: float) -> dl.Tensor:
    """Three threshold units, which are all on inside a triangle."""
    return (x - np.array([shift, 0], np.float32)) @ NORMALS + 0.45 > 0


THRESHOLD_NETS = {
    "one layer: a half-plane": lambda x: sides(x, 0)[:, 1],
    "two layers: their AND is convex": lambda x: sides(x, 0).sum(1) > 2.5,
    "three layers: an OR of ANDs": lambda x: sum(sides(x, s).sum(1) > 2.5 for s in (-0.5, 0.5)),
}


def folding_layer(layer: nn.Linear) -> None:
    """Make 2 |x| - 1 of each axis from the last layer's ReLUs, and split it by sign again."""
    split = np.array([[1, -1, 0, 0], [0, 0, 1, -1]])
    if layer.in_features == 2:
        layer.weight.assign(split)
    else:
        layer.weight.assign(2 * abs(split).T @ split)
        layer.bias.assign(-split.sum(0))  # type: ignore[union-attr]


def count_regions(is_folding: bool, side: int) -> list[int]:
    """After each layer, how many patterns of active units occur on a grid over a square."""
    ticks = (np.arange(side, dtype=np.float32) + 0.5) / side * 2 - 1
    x = dl.tensor(np.stack(np.meshgrid(ticks, ticks), -1).reshape(-1, 2))
    patterns, counts = np.zeros(len(x), int), []
    for _ in DEPTHS:
        layer = nn.Linear(x.shape[1], WIDTH)
        if is_folding:
            folding_layer(layer)
        x = layer(x)
        x = dl.relu(x if is_folding else x - x[np.random.default_rng(0).integers(len(x), size=1)])
        patterns = (patterns << WIDTH) + (x.numpy() > 0) @ (1 << np.arange(WIDTH))
        counts.append(len(np.unique(patterns)))
    return counts


def main(experiment: Experiment) -> Any:
    rng = np.random.default_rng(0)
    labels, angles = rng.integers(2, size=512), rng.uniform(0, 2 * math.pi, 512)
    radii = 0.5 + 0.6 * labels + rng.normal(0, 0.07, 512)
    rings = (radii * [np.cos(angles), np.sin(angles)]).T.astype(np.float32)
    deep = nn.Sequential(nn.Linear(2, 8, False), nn.Linear(8, 8, False), nn.Linear(8, 2))
    models = {"three linear layers": deep, "one, on x and x²": nn.Sequential(lift, nn.Linear(4, 2))}

    figure, (top, bottom) = panels(3, rows=2)
    for ax, (name, model) in zip(top, models.items()):
        list(train(model, dl.optim.Adam(model.parameters(), 0.1), rings, labels, 50))
        experiment.report(f"training error on rings: {name}", error(model, rings, labels))
        dl.viz.regions(model, rings, labels, ax)
        ax.set_title(name)
    single = rings @ (deep[0].weight @ deep[1].weight @ deep[2].weight).numpy() + deep[2].bias
    gap = abs(single - deep(rings)).max().item()
    experiment.report("three linear layers less their product", f"{gap:.0e}", "0")
    for ax, (name, net) in zip(bottom, THRESHOLD_NETS.items()):
        dl.viz.regions(net, rings, ax=ax)
        ax.set_title(name)

    for name in ("folding", "random"):
        counts = count_regions(name == "folding", experiment.size(1024, 64))
        top[2].semilogy(DEPTHS, counts, "o-", label=f"{name} weights")
        published = f"at least 4^5 = {4**5} can be made" if name == "folding" else "none"
        experiment.report(f"linear regions of 5 layers of 4: {name}", str(counts[-1]), published)
    shallow = [sum(math.comb(WIDTH * depth, k) for k in range(3)) for depth in DEPTHS]
    top[2].semilogy(DEPTHS, shallow, "k:", label="the most for those units in one layer")
    top[2].set(title="linear regions", xlabel="layers of 4 ReLUs", xticks=DEPTHS)
    top[2].legend()
    return figure


if __name__ == "__main__":
    run(main, __doc__, data=None)
