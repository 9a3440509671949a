"""What a convolutional net's layers have learned (Zeiler and Fergus, 2014).

It trains ZFNet on photographs, or a LeNet on digits.
"""

from typing import Any

from common import Experiment, run
from matplotlib import pyplot

import dlcore as dl
from dlcore import nn


def main(experiment: Experiment) -> Any:
    data = experiment.load()
    is_photos = data.train.is_photos
    name, side, epochs = ("zfnet", experiment.size(99, 64), 25) if is_photos else ("lenet5", 28, 5)
    model = dl.models.create(name, len(data.classes), 3 if is_photos else 1, side)
    errors = experiment.fit(name, model, data, epochs, batch_size=64 if is_photos else 128)
    published = "16.5% top-5, on ImageNet" if is_photos else "0.95%"
    experiment.report(f"{name}: top-1 error", errors[-1], published)
    experiment.save(dl.viz.filters(model), "-filters")

    relus = [place for place, layer in enumerate(model.layers) if isinstance(layer, nn.ReLU)]
    convolutional = [place for place in relus if isinstance(model[place - 1], nn.Conv2d)]
    rows: Any = [[place] * 3 for place in convolutional] + [["maps", "occlusion", "nearest"]]
    figure, axes = pyplot.subplot_mosaic(rows, figsize=(11, 3.6 * len(rows)), layout="constrained")
    images = data.val.subset(slice(None, None, len(data.val) // 1000 + 1))
    for place in convolutional:
        dl.viz.projections(model, images, place, maps=6, ax=axes[place])
    first = images.subset([0])
    dl.viz.feature_maps(model, first, relus[0], count=16, ax=axes["maps"])
    dl.viz.occlusion(model, first, size=side // 3, ax=axes["occlusion"])
    queries = images.subset(slice(None, None, len(images) // 6 + 1))
    dl.viz.nearest(model, queries, data.train, relus[-1], ax=axes["nearest"])
    return figure


if __name__ == "__main__":
    run(main, __doc__, data="imagenette")
