"""Figures that need only a model's weights or its forward pass."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from dlcore import nn
from dlcore.core import context
from dlcore.core.checks import check_counts
from dlcore.core.errors import InputError
from dlcore.core.tensor import Tensor, tensor
from dlcore.ops.reduce import softmax
from dlcore.trainer import adapt
from dlcore.trainer.modelfile import checked_model
from dlcore.viz.drawing import around_grey, as_rgb, mosaic, prepared, show
from dlcore.viz.probe import BATCH, Images, Layer, find_layer, maps_of, output_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

REGION_PIXELS = 300


def _first_with_filters(model: nn.Module) -> nn.Module:
    for layer in checked_model(model).named_modules().values():
        if isinstance(layer, nn.Conv2d | nn.TableConv2d | nn.Linear | nn.RBM):
            return layer
    raise InputError("the model has no Conv2d or Linear: pass the layer that has the filters")


def _input_shape(model: nn.Module, features: int) -> tuple[int, ...]:
    """The image that a dense layer's inputs came from, or else a square, or else a row."""
    if (known := adapt.preprocessing_of(model)) and (
        math.prod(shape := (*known.size, known.channels)) == features
    ):
        return shape
    side = math.isqrt(features)
    return (side, side, 1) if side * side == features else (1, features, 1)


def filters(
    model: nn.Module, layer: Layer | None = None, count: int = 96, ax: Axes | None = None
) -> Figure:
    """A layer's first `count` filters, or a dense layer's weights as images. Grey is zero.

    The default is the first such layer. Inputs other than three colours are averaged.
    """
    name, tiles = filter_mosaic(model, layer, count)
    return show(tiles, f"filters of layer {name}", ax)


def filter_mosaic(
    model: nn.Module, layer: Layer | None = None, count: int = 96
) -> tuple[str, np.ndarray]:
    """The layer's name, and the picture that `filters` shows."""
    check_counts(count=count)
    name, module = find_layer(model, _first_with_filters(model) if layer is None else layer)
    weight = getattr(module, "weight", None)
    weight = module.dense_weight() if isinstance(module, nn.TableConv2d) else weight
    if not isinstance(weight, Tensor) or weight.ndim not in (2, 4):
        raise InputError(f"layer {name} ({type(module).__name__}) has no filters: choose another")
    tiles = np.moveaxis(weight.numpy(), -1, 0)[:count]
    if tiles.ndim == 2:
        tiles = tiles.reshape(len(tiles), *_input_shape(model, tiles.shape[1]))
    tiles = tiles if tiles.shape[3] == 3 else tiles.mean(3, keepdims=True)
    return name, mosaic(around_grey(tiles))


def feature_maps(
    model: nn.Module, image: Any, layer: Layer, count: int = 64, ax: Axes | None = None
) -> Figure:
    """A layer's first `count` maps for one image, each from its lowest (black) to its highest."""
    check_counts(count=count)
    name, module = find_layer(model, layer)
    maps = maps_of(model, module, Images.one(model, image).inputs([0])).swapaxes(0, 3)[:count]
    maps = maps - maps.min(axis=(1, 2), keepdims=True)
    return show(mosaic(2 * around_grey(maps) - 1), f"maps of layer {name}", ax)


def _probabilities(model: nn.Module, x: np.ndarray) -> np.ndarray:
    with context.inference():
        return softmax(model(tensor(x))).numpy()


def _class_number(model: nn.Module, label: int | str, classes: int) -> tuple[int, str]:
    names = list(getattr(model, "class_names", ()))
    names += map(str, range(len(names), classes))
    number = names.index(label) if label in names else label
    if not isinstance(number, int | np.integer) or not 0 <= number < classes:
        raise InputError(f"label must be a class's name or a number below {classes}, got {label!r}")
    return int(number), names[number]


def occlusion(
    model: nn.Module,
    image: Any,
    label: int | str | None = None,
    size: int | None = None,
    stride: int | None = None,
    ax: Axes | None = None,
) -> Figure:
    """A class's probability as a square of the image's mean colour hides each part in turn.

    The default is the predicted class, and a square of a quarter of the side.
    """
    source = Images.one(model, image)
    x = source.inputs([0]).numpy()
    adapt.count_outputs(model, source.wanted)  # refuses what is no classifier
    whole = _probabilities(model, x)[0]
    number, name = _class_number(model, int(whole.argmax()) if label is None else label, len(whole))
    size = max(min(x.shape[1:3]) // 4, 1) if size is None else size
    check_counts(size=size)
    stride = max(size // 4, 1) if stride is None else stride
    check_counts(stride=stride)

    def hidden(row: int, column: int) -> np.ndarray:
        top, left, copy = row - size // 2, column - size // 2, x[0].copy()
        copy[max(top, 0) : top + size, max(left, 0) : left + size] = x.mean(axis=(0, 1, 2))
        return copy

    rows, columns = (range(min(stride, length) // 2, length, stride) for length in x.shape[1:3])
    centres = [(row, column) for row in rows for column in columns]
    chances = [
        _probabilities(model, np.stack([hidden(*at) for at in centres[start : start + BATCH]]))
        for start in range(0, len(centres), BATCH)
    ]
    heat = np.concatenate(chances)[:, number].reshape(len(rows), len(columns))
    figure, ax = prepared(ax, f"{name}, with each part hidden")
    ax.imshow(as_rgb(source.pictures([0])[0]))
    left, top = columns[0] - stride / 2, rows[0] - stride / 2
    extent = (left, left + stride * len(columns), top + stride * len(rows), top)
    shading = ax.imshow(heat, "RdYlBu", alpha=0.6, extent=extent)
    ax.set(xlim=(-0.5, x.shape[2] - 0.5), ylim=(x.shape[1] - 0.5, -0.5))
    figure.colorbar(shading, ax=ax, label="probability", shrink=0.7)
    ax.set_axis_off()
    return figure


def nearest(
    model: nn.Module,
    queries: Any,
    images: Any,
    layer: Layer,
    count: int = 6,
    ax: Axes | None = None,
) -> Figure:
    """A row for each query: itself, then the images whose output at `layer` is nearest to its."""
    check_counts(count=count)
    name, module = find_layer(model, layer)
    asked, known = Images(model, queries), Images(model, images)

    def codes(source: Images, rows: np.ndarray) -> np.ndarray:
        with context.inference():
            return output_of(model, module, source.inputs(rows)).numpy().reshape(len(rows), -1)

    targets = np.concatenate([codes(asked, rows) for rows in asked.batches()])
    batches = (codes(known, rows) for rows in known.batches())
    distances = np.hstack([[((batch - t) ** 2).sum(1) for t in targets] for batch in batches])
    strips = [
        mosaic(np.concatenate([asked.pictures([query]), known.pictures(rows)]), len(rows) + 1)
        for query, rows in enumerate(distances.argsort(kind="stable")[:, :count])
    ]
    return show(mosaic(np.stack(strips), 1), f"queries, and their nearest at layer {name}", ax)


def regions(
    model: Callable[[Tensor], Any], points: Any, labels: Any = None, ax: Axes | None = None
) -> Figure:
    """The class that a model gives to each point of the plane around `points`, (count, 2).

    The model gives a score for each class, or one score that is above 0 for class 1.
    """
    points = np.asarray(points, np.float32)
    if points.ndim != 2 or points.shape[1] != 2 or not len(points) or not np.isfinite(points).all():
        raise InputError(f"points must be finite and of shape (count, 2), got {points.shape}")
    labels = None if labels is None else np.asarray(labels)
    if labels is not None and (labels.shape != (len(points),) or labels.dtype.kind not in "iub"):
        raise InputError(f"labels must be a class number for each of the {len(points)} points")
    margin = 0.05 * np.where(np.ptp(points, axis=0) > 0, np.ptp(points, axis=0), 1)
    low, high = points.min(0) - margin, points.max(0) + margin
    grid = np.stack(np.meshgrid(*np.linspace(low, high, REGION_PIXELS).T), -1).reshape(-1, 2)
    with context.inference():
        scores = np.asarray(model(tensor(grid))).reshape(len(grid), -1)
    classes = scores.argmax(1) if scores.shape[1] > 1 else (scores[:, 0] > 0).astype(int)
    last = max(scores.shape[1] - 1, 0 if labels is None else int(labels.max()), 9)
    colours: dict[str, Any] = {"cmap": "tab10" if last == 9 else "turbo", "vmin": 0, "vmax": last}
    figure, ax = prepared(ax, "decision regions")
    ax.imshow(
        classes.reshape(REGION_PIXELS, REGION_PIXELS),
        alpha=0.3,
        aspect="auto",
        extent=(low[0], high[0], low[1], high[1]),
        interpolation="nearest",
        origin="lower",
        **colours,
    )
    if labels is not None:
        ax.scatter(points[:, 0], points[:, 1], s=6, c=labels.astype(int), **colours)
    return figure
