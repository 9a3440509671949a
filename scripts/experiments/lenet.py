"""The LeNet-5 of 1998, with and without distorted training images."""

from typing import Any

from common import Experiment, panels, plot_errors, run

import dlcore as dl

DISTORTIONS = {"shift": 0.07, "zoom": 0.1, "shear": 12}  # the paper's kinds, drawn afresh
RUNS: dict[str, tuple[int, dict[str, Any], str]] = {
    "plain": (20, {}, "0.95%"),
    "with distortions": (30, DISTORTIONS, "0.8%"),
}


def main(experiment: Experiment) -> Any:
    data, curves = experiment.load(), {}
    for name, (epochs, distortions, published) in RUNS.items():
        dl.seed(0)
        model = dl.models.create("lenet5-1998", len(data.classes), image_size=28)  # pads to 32
        curves[name] = experiment.fit(name, model, data, epochs, **distortions)
        experiment.report(name, curves[name][-1], published)

    figure, (left, middle, right) = panels(3)
    plot_errors(left, curves, top=3)
    dl.viz.feature_maps(model, data.val.subset([0]), layer=5, ax=middle)
    middle.set_title("the maps of C3 for one digit")
    targets = model[-1].centres.numpy().T.reshape(-1, 12, 7)[:10]
    for place, glyph in enumerate(targets):
        x, y = place % 5 * 8, place // 5 * 13
        right.imshow(glyph, "gray_r", extent=(x, x + 7, y + 12, y))
    right.set(title="the output layer's fixed glyphs", xlim=(0, 39), ylim=(25, 0))
    right.set_axis_off()
    return figure


if __name__ == "__main__":
    run(main, __doc__)
