"""Fitting data to a model: the images' size, channels and scale, and each output's class."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dlcore import nn
from dlcore.compiler.trace import Tracer
from dlcore.core import context
from dlcore.core.errors import InputError
from dlcore.core.spec import UINT8
from dlcore.core.tensor import Tensor
from dlcore.data import Split, read_image
from dlcore.data.augment import Preprocessing, sample_colors
from dlcore.data.dataset import Pixels
from dlcore.data.naming import some
from dlcore.data.scale import brightness
from dlcore.ops.pointwise import zeros

PHOTO_SIZE = (224, 224)
MAX_OWN_SIDE = 256  # files that share a size up to this are used at that size
MAX_GLYPH_SIDE = 64
MIN_ALPHABET = 10  # classes named by one character
GLANCE = 8  # files


class Look(NamedTuple):
    """What a set's images are like."""

    size: tuple[int, int]
    channels: int
    is_photos: bool


def look_at(split: Split) -> Look:
    """Grey files that are small, or named as digits or letters, are such: not to be mirrored."""
    if split.size is not None:
        return Look(split.size, split.channels, split.is_photos)
    images, names = [], split.names
    for name in names[:: -(-len(names) // GLANCE)]:
        with suppress(InputError):  # `pixels` will name it
            images.append(read_image(name))
            if max(images[-1].shape) > MAX_OWN_SIDE:
                break
    sizes = {(image.shape[0], image.shape[1]) for image in images}
    side = max(map(max, sizes), default=MAX_OWN_SIDE + 1)
    size = sizes.pop() if len(sizes) == 1 and side <= MAX_OWN_SIDE else PHOTO_SIZE
    is_alphabet = sum(len(name) == 1 for name in split.classes or ()) >= MIN_ALPHABET
    is_grey = bool(images) and all((x == x[..., :1]).all() for x in images)
    is_glyphs = is_grey and (side <= MAX_GLYPH_SIDE or is_alphabet)
    return Look(size, 1, False) if is_glyphs else Look(size, split.channels, split.is_photos)


def preprocessing_of(model: nn.Module) -> Preprocessing | None:
    found = getattr(model, "preprocessing", None)
    return found if isinstance(found, Preprocessing) else None


def first_preprocessing(model: nn.Module, look: Look, image_size: int | None) -> Preprocessing:
    """For a model that has not been through `fit`."""
    side = image_size or getattr(model, "image_size", None)
    size = (side, side) if isinstance(side, int) else look.size
    first = model
    while isinstance(first, nn.Sequential) and len(first):
        first = first[0]
    if isinstance(first, nn.Conv2d):
        return Preprocessing(size, first.in_channels)
    # Other models do not say what they take: grey for colour, or the reverse, if only that fits.
    choices = [look.channels] + [4 - look.channels] * (look.channels in (1, 3))
    for channels in choices:
        with suppress(InputError):
            count_outputs(model, Preprocessing(size, channels))
            return Preprocessing(size, channels)
    return Preprocessing(size, look.channels)


def measured(wanted: Preprocessing, pixels: Pixels, normalize: bool) -> Preprocessing:
    """`wanted`, with the statistics of these training images."""
    colors = sample_colors(pixels, wanted.channels)
    wanted = replace(wanted, brightness=brightness(colors))
    if pixels.dtype != UINT8:
        wanted = replace(wanted, float_range=(float(colors.min()), float(colors.max())))
    if not normalize:
        return wanted
    # Rounded, so that the last bits of a sum cannot differ between machines.
    mean, std = (tuple(float(f"{x:.4g}") for x in xs) for xs in (colors.mean(0), colors.std(0)))
    return replace(wanted, mean=mean, std=tuple(x if x > 1e-6 else 1.0 for x in std))


def count_outputs(model: nn.Module, wanted: Preprocessing) -> int:
    """The number of logits, found from shapes alone."""
    shape, results = (2, *wanted.size, wanted.channels), []
    try:
        with context.inference():
            Tracer().trace(lambda: results.append(model(zeros(shape))))
    except InputError as error:
        raise InputError(
            f"the model cannot take (batch, {', '.join(map(str, shape[1:]))}) images; change it, "
            f"or set image_size. {error}"
        ) from None
    (logits,) = results
    if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != 2:
        found = logits.shape if isinstance(logits, Tensor) else type(logits).__name__
        raise InputError(
            f"a classifier must give (batch, classes), but for a batch of 2 this gives {found}: "
            "end it with nn.Flatten() and nn.Linear"
        )
    return logits.shape[1]


def name_outputs(classes: list[str], outputs: int) -> tuple[str, ...]:
    """Class names for a model that has none. Numbered classes keep their numbers if they can."""
    numbers = tuple(map(str, range(outputs)))
    if set(classes) <= set(numbers):
        return numbers
    is_numbered = all(name.removeprefix("-").isdecimal() for name in classes)
    if len(classes) > outputs or (is_numbered and len(classes) < outputs):
        raise InputError(
            f"a label is out of range: the data has {len(classes)} classes, from {classes[0]} to "
            f"{classes[-1]}, but the model has {outputs} outputs. Correct the labels, or give the "
            "last layer one output for each class"
        )
    return tuple(classes)


def output_numbers(split: Split, classes: list[str], names: tuple[str, ...]) -> np.ndarray:
    """Each sample's label as the number of the output with its name."""
    assert split.labels is not None
    places = {name: place for place, name in enumerate(names)}
    if unknown := [classes[i] for i in np.unique(split.labels) if classes[i] not in places]:
        raise InputError(
            f"the model does not know the class {some(map(repr, unknown))}; it knows "
            f"{some(map(repr, names), 10)}. Rename or leave out the others"
        )
    return np.array([places.get(name, -1) for name in classes], np.int32)[split.labels]
