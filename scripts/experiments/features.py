"""One linear classifier on pixels, on histograms of oriented gradients and on learned features."""

import sys
from typing import Any

import numpy as np
from common import Experiment, digits, error, panels, run, train

import dlcore as dl
from dlcore import nn

try:
    from skimage.feature import hog
except ImportError:
    sys.exit('error: this experiment needs scikit-image: pip install ".[hog]"')

CELLS = {"orientations": 9, "pixels_per_cell": (7, 7), "cells_per_block": (2, 2)}


def main(experiment: Experiment) -> Any:
    data = experiment.load()
    (x, y), (images, labels) = digits(data.train), digits(data.val)
    lenet = dl.models.create("lenet5", len(data.classes))
    experiment.fit("lenet5", lenet, data, epochs=5)
    extractors = {
        "pixels": lambda batch: batch.reshape(len(batch), -1),
        "HoG": lambda batch: np.array([hog(image[..., 0], **CELLS) for image in batch], "float32"),
        "learned": lambda batch: lenet[:7](batch).numpy(),  # its two convolutional stages
    }

    figure, (left, middle, right) = panels(3)
    for name, extract in extractors.items():
        known, new = (
            np.concatenate([extract(part[i : i + 500]) for i in range(0, len(part), 500)])
            for part in (x, images)
        )
        mean, deviation = known.mean(0), known.std()
        known, new = (known - mean) / deviation, (new - mean) / deviation
        model = nn.Linear(known.shape[1], len(data.classes))
        list(train(model, dl.optim.Adam(model.parameters(), 3e-3), known, y, epochs=10))
        wrong = error(model, new, labels)
        published = "12.0%" if name == "pixels" else "none"
        experiment.report(f"{name}, {known.shape[1]} features", wrong, published)
        left.bar_label(left.bar(name, 100 * wrong), fmt="%.2f")
    left.set(ylabel="error (%)")
    middle.imshow(hog(images[0, ..., 0], **CELLS, visualize=True)[1], "gray")
    middle.set(title="HoG of one digit", xticks=[], yticks=[])
    dl.viz.feature_maps(lenet, images[0], layer=4, ax=right)
    right.set_title("its learned maps")
    return figure


if __name__ == "__main__":
    run(main, __doc__)
