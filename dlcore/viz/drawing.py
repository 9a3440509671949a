"""Many small pictures on one pair of axes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from dlcore.core.spec import ceil_div

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def prepared(ax: Axes | None, title: str) -> tuple[Figure, Axes]:
    from matplotlib import pyplot  # slow to import, and training does not need it

    ax = ax or pyplot.subplots(layout="constrained")[1]
    ax.set_title(title)
    figure: Any = ax.get_figure(root=True)
    return figure, ax


def around_grey(tiles: np.ndarray) -> np.ndarray:
    """Each tile scaled by itself to fit from 0 to 1, with 0 at 0.5."""
    peaks = abs(tiles).max(axis=(1, 2, 3), keepdims=True)
    return 0.5 + 0.5 * tiles / np.where(peaks > 0, peaks, 1)


def as_rgb(pictures: np.ndarray) -> np.ndarray:
    """Channels that are not red, green and blue are averaged to grey."""
    if pictures.shape[-1] != 3:
        pictures = pictures.mean(-1, keepdims=True).repeat(3, -1)
    return pictures.clip(0, 1)


def mosaic(tiles: np.ndarray, columns: int | None = None, gap: int = 1) -> np.ndarray:
    """(count, height, width, channels) as one RGB picture, with white between the tiles."""
    count, height, width, _ = tiles.shape
    columns = columns or math.ceil(math.sqrt(count * height / width))
    rows = ceil_div(count, columns)
    widths = [(0, rows * columns - count), (0, gap), (0, gap), (0, 0)]
    cells = np.pad(as_rgb(tiles), widths, constant_values=1)
    cells = cells.reshape(rows, columns, height + gap, width + gap, 3).swapaxes(1, 2)
    return cells.reshape(rows * (height + gap), -1, 3)[:-gap, :-gap]


def show(picture: np.ndarray, title: str, ax: Axes | None) -> Figure:
    figure, ax = prepared(ax, title)
    ax.imshow(picture)
    ax.set_axis_off()
    return figure
