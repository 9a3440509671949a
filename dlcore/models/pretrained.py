"""Catalogue models with weights that were trained on ImageNet."""

import json
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np

from dlcore import nn
from dlcore.core.errors import InputError
from dlcore.data.augment import Preprocessing
from dlcore.interop.extras import require
from dlcore.interop.pytorch import TORCHVISION, load_pytorch, read_weights

ON_THE_HUB = {"resnet18": "timm/resnet18.a1_in1k"}
NAMED_CLASSES = "microsoft/resnet-50"  # timm's repositories do not list ImageNet's classes
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

Source = bool | str | os.PathLike[str]


def _download(repository: str, file: str) -> Path:
    hub = require("huggingface_hub", "hub", "downloading pretrained weights")
    try:
        return Path(hub.hf_hub_download(repository, file))
    except Exception as error:  # its HTTP client's errors share no other base
        raise InputError(
            f"cannot download {file} from {repository} on the Hugging Face hub "
            f"({type(error).__name__}): connect to the network, or copy model.safetensors here "
            "and give its path, as in --pretrained FILE"
        ) from None


def imagenet_classes() -> tuple[str, ...]:
    """The 1,000 names in the order of the outputs, from the hub. Homonyms get their number."""
    labels = json.loads(_download(NAMED_CLASSES, "config.json").read_bytes())["id2label"]
    names = [labels[str(number)].split(",")[0] for number in range(len(labels))]
    counts = Counter(names)
    return tuple(name if counts[name] == 1 else f"{name} {i}" for i, name in enumerate(names))


def with_weights(
    name: str, source: Source, classes: int | None, build: Callable[[int], nn.Sequential]
) -> nn.Sequential:
    """`build(classes)`, with the hub's weights or a file's. Given `classes`, the head is new."""
    if name not in (ON_THE_HUB if source is True else TORCHVISION):
        raise InputError(
            f"there are no pretrained weights for {name}: choose the model resnet18, or alexnet "
            "with the path of torchvision's weights as a safetensors file"
        )
    path = _download(ON_THE_HUB[name], "model.safetensors") if isinstance(source, bool) else source
    arrays, head = read_weights(path), list(TORCHVISION[name])[-1]
    model = build(len(arrays.get(f"{head}.bias", [0])) if classes is None else classes)
    if classes:  # zeros, since a random head's gradients would damage the body
        arrays[f"{head}.weight"] = np.zeros(model[-1].weight.shape[::-1], np.float32)
        arrays[f"{head}.bias"] = np.zeros(classes, np.float32)
    load_pytorch(model, arrays)
    side = vars(model)["image_size"]
    vars(model).update(
        preprocessing=Preprocessing((side, side), 3, mean=MEAN, std=STD), is_pretrained=True
    )
    if source is True and not classes:
        vars(model).update(class_names=imagenet_classes())
    return model
