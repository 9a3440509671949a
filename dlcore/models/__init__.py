"""Classic networks by name."""

from collections.abc import Callable
from typing import NamedTuple

from dlcore.core.errors import InputError
from dlcore.models import classic, resnet
from dlcore.models.pretrained import Source, imagenet_classes, with_weights
from dlcore.nn import Sequential
from dlcore.nn.linear import check_counts

__all__ = ["CATALOGUE", "create", "imagenet_classes"]


class Entry(NamedTuple):
    """How to build a network, and the data that it was designed for."""

    build: Callable[[int, int, int], Sequential]
    classes: int
    channels: int
    image_size: int
    smallest: int  # image that leaves a pixel after the last pooling


CATALOGUE = {
    "mlp": Entry(classic.mlp, 10, 1, 28, 1),
    "lenet5": Entry(classic.lenet5, 10, 1, 28, 12),
    "lenet5-1998": Entry(classic.lenet5_1998, 10, 1, 32, 20),
    "ciresan": Entry(classic.ciresan, 10, 1, 29, 17),
    "lenet-caffe": Entry(classic.lenet_caffe, 10, 1, 28, 16),
    "alexnet": Entry(classic.alexnet, 1000, 3, 224, 63),
    "alexnet-2012": Entry(classic.alexnet_2012, 1000, 3, 227, 67),
    "zfnet": Entry(classic.zfnet, 1000, 3, 224, 53),
    "resnet18": Entry(resnet.resnet18, 1000, 3, 224, 1),
}


def checked_name(name: str) -> str:
    spelled = str(name).lower().replace("_", "-")
    if spelled not in CATALOGUE:
        raise InputError(f"there is no model {name!r}: choose {', '.join(CATALOGUE)}")
    return spelled


def create(
    name: str,
    classes: int | None = None,
    channels: int | None = None,
    image_size: int | None = None,
    pretrained: Source = False,
) -> Sequential:
    """A network with fresh weights. What is left out is that of the data it was designed for.

    `pretrained` is True for ImageNet's weights from the Hugging Face hub, or the path of PyTorch's
    as a safetensors file. With `classes` too, the last layer is replaced by a new one.
    """
    name = checked_name(name)
    if pretrained:
        if channels not in (None, 3):
            raise InputError("pretrained weights take 3 channels: fit repeats a grey image's one")
        return with_weights(name, pretrained, classes, lambda n: create(name, n, 3, image_size))
    entry = CATALOGUE[name]
    classes = entry.classes if classes is None else classes
    channels = entry.channels if channels is None else channels
    image_size = entry.image_size if image_size is None else image_size
    check_counts(classes=classes, channels=channels, image_size=image_size)
    if image_size < entry.smallest:
        raise InputError(
            f"{name} needs an image_size of {entry.smallest} or more, got {image_size}"
        )
    model = entry.build(classes, channels, image_size)
    # These tell `fit` which recipe to use, and how large to make the images.
    vars(model).update(catalogue_name=name, image_size=image_size)
    return model
