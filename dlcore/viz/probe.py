"""Feeding images to any model, and reading a layer inside it."""

from contextlib import suppress
from typing import Any

import numpy as np

from dlcore import nn
from dlcore.core import context
from dlcore.core.errors import InputError
from dlcore.core.tensor import Tensor, tensor
from dlcore.data import Split
from dlcore.data.arrays import array_part
from dlcore.data.augment import Pipeline
from dlcore.data.naming import some
from dlcore.data.scale import check_scale
from dlcore.nn.module import intercepted
from dlcore.ops.pointwise import arange
from dlcore.trainer import adapt
from dlcore.trainer.modelfile import checked_model

BATCH = 32
Layer = nn.Module | str | int  # itself, or its name in `named_modules()`


class Images:
    """A Split or an array of images, prepared as the model's training prepared its own."""

    def __init__(self, model: nn.Module, images: Any) -> None:
        model = checked_model(model)
        split = images if isinstance(images, Split) else array_part(images, None, "images").split
        known = adapt.preprocessing_of(model)
        self.wanted = known or adapt.first_preprocessing(model, adapt.look_at(split), None)
        self.pixels = split.pixels(self.wanted.decoded_size, self.wanted.channels)
        if known:
            check_scale(known, self.pixels)
        self.pipeline = Pipeline(self.pixels, self.wanted)

    @classmethod
    def one(cls, model: nn.Module, image: Any) -> "Images":
        """From (height, width), (height, width, channels) or a Split of one."""
        if not isinstance(image, Split):
            image = np.asarray(image)
            image = image if image.ndim == 4 else np.atleast_3d(image)[None]
        if len(image) != 1:
            raise InputError(f"this takes one image, but got {len(image)}: pass images[0]")
        return cls(model, image)

    def inputs(self, rows: Any) -> Tensor:
        return self.pipeline.plain(tensor(self.pixels[np.asarray(rows)]), arange(len(rows)))

    def pictures(self, rows: Any) -> np.ndarray:
        """What the model sees, from 0 to 1."""
        pictures = self.inputs(rows).numpy() * self.wanted.std + self.wanted.mean
        low, high = min(pictures.min(), 0), max(pictures.max(), 1)
        return (pictures - low) / (high - low)

    def batches(self) -> list[np.ndarray]:
        count = len(self.pixels)
        return np.split(np.arange(count), range(BATCH, count, BATCH))


def find_layer(model: nn.Module, layer: Layer) -> tuple[str, nn.Module]:
    layers = checked_model(model).named_modules()
    if isinstance(layer, int) and isinstance(model, nn.Sequential) and layer < 0:
        layer += len(model)
    for name, module in layers.items():
        if module is layer or name == str(layer):
            return name, module
    names = some([repr(name) for name in layers if name], 20)
    raise InputError(f"the model has no layer {layer!r:.40}: choose from {names}")


class _Reached(Exception):
    """The rest of the model need not run."""


def output_of(model: nn.Module, layer: nn.Module, x: Tensor) -> Tensor:
    """What `layer` gives when `model` first calls it."""
    found = []

    def stop(_: nn.Module, inputs: tuple[Any, ...], result: Any) -> None:
        found.append(result[0] if isinstance(result, tuple) else result)
        raise _Reached

    with intercepted([layer], stop), suppress(_Reached):
        checked_model(model)(x)
    if not found:
        raise InputError(f"the model's forward never calls this {type(layer).__name__}")
    return found[0]


def maps_of(model: nn.Module, layer: nn.Module, x: Tensor) -> np.ndarray:
    with context.inference():
        maps = output_of(model, layer, x).numpy()
    if maps.ndim != 4:
        raise InputError(
            f"this {type(layer).__name__} gives shape {maps.shape}, not (batch, height, width, "
            "maps): choose a layer before the maps are flattened"
        )
    return maps
