"""Small pictures of a split's images, for notebooks and reports."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dlcore.core.errors import InputError
from dlcore.data.images import fit_image
from dlcore.pages import picture, render

if TYPE_CHECKING:
    from dlcore.data.dataset import Split

SIDE = 112  # pixels
SHOWN = 24


class Card(NamedTuple):
    name: str
    picture: str
    captions: Sequence[str]


def _viewable(image: np.ndarray) -> np.ndarray:
    """Floats beyond 0 to 1 are scaled to fit. Channels that are not three colours are averaged."""
    from PIL import Image

    if image.dtype != np.uint8:
        low, high = min(image.min(), 0), max(image.max(), 1)
        image = (image - low) / (high - low) * 255
    small = Image.fromarray((image if image.shape[2] == 3 else image.mean(2)).astype(np.uint8))
    small.thumbnail((SIDE, SIDE))
    return np.asarray(small)


def cards(split: Split, captions: dict[int, list[str]]) -> list[Card]:
    """A card for each of these samples, but for files that can no longer be read."""
    part, found = split.subset(np.array(list(captions), int)), []
    arrays = part.pixels(part.size, part.channels) if part.size else None
    for row, (name, texts) in enumerate(zip(part.names, captions.values())):
        with suppress(InputError):
            image = fit_image(name, (SIDE, SIDE), 3) if arrays is None else arrays[[row]][0]
            found.append(Card(name, picture(_viewable(image)), texts))
    return found


def gallery(split: Split, notes: list[str]) -> str:
    """The first images of each class, as many of one as of another."""
    if split.labels is None or split.classes is None:
        captions = {row: [name] for row, name in enumerate(split.names[:SHOWN])}
    else:
        order = split.labels.argsort(kind="stable")
        places = np.arange(len(split)) - split.labels[order].searchsorted(split.labels[order])
        rows = order[np.sort(places.argsort(kind="stable")[:SHOWN])]
        captions = {row: [split.classes[split.labels[row]]] for row in rows}
    return render("output", cards=cards(split, captions), notes=notes)
