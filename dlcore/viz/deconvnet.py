"""What excites a unit, projected back to pixels (Zeiler and Fergus, 2014).

The way back is the gradient's, through pooling's switches and the transposed filters, but for two
changes: a ReLU rectifies what comes back, and normalisation passes it on unchanged.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from dlcore import nn
from dlcore.core import context
from dlcore.core.autograd import Custom, grad, with_gradient
from dlcore.core.checks import check_counts
from dlcore.core.errors import InputError
from dlcore.core.tensor import Tensor
from dlcore.nn.module import intercepted
from dlcore.ops.pointwise import Pointwise, relu
from dlcore.viz.drawing import around_grey, mosaic, show
from dlcore.viz.probe import Images, Layer, find_layer, maps_of, output_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

NORMALIZERS = (nn.LocalResponseNorm, nn.LocalContrastNorm, nn.GlobalContrastNorm)
FAINT = 1e-4  # of a projection's peak: below it is a fast convolution's rounding


def _passed_on(layer: nn.Module, inputs: tuple[Any, ...], result: Tensor) -> Tensor:
    return with_gradient(result, inputs, lambda back: [back])


def project(model: nn.Module, layer: nn.Module, x: Tensor, number: int) -> np.ndarray:
    """For each image, the reconstruction from the strongest unit of map `number` alone."""
    normalizers = [m for m in model.named_modules().values() if isinstance(m, NORMALIZERS)]
    with context.inference(), context.recording():
        with intercepted(normalizers, _passed_on):
            units = output_of(model, layer, x)[..., number].reshape(len(x), -1)
        # On the tape rather than in the layers, so as to find `dl.relu` in a user's forward too.
        for origin in context.mode.tape or ():
            if origin.op == Pointwise("relu"):
                origin.op = Custom(lambda back: [relu(back)])
        is_strongest = np.arange(units.shape[1]) == units.numpy().argmax(1)[:, None]
        return grad((units * is_strongest).sum(), x).numpy()


def _crops(backs: np.ndarray) -> list[tuple[slice, slice]]:
    """Windows of one size, each of which holds all of its projection."""
    strength = abs(backs).max(3)
    is_lit = strength > FAINT * strength.max(axis=(1, 2), keepdims=True)
    spans = []
    for lit in (is_lit.any(2), is_lit.any(1)):
        length = lit.shape[1]
        first, end = lit.argmax(1), length - lit[:, ::-1].argmax(1)
        size = max((end - first)[lit.any(1)], default=length)
        starts = ((first + end - size) // 2).clip(0, length - size)
        spans.append([slice(start, start + size) for start in starts])
    return list(zip(*spans))


def projections(
    model: nn.Module,
    images: Any,
    layer: Layer,
    maps: int | Iterable[int] = 4,
    top: int = 9,
    ax: Axes | None = None,
) -> Figure:
    """For each map, its `top` strongest responses among the images: projections above patches.

    `maps` lists the maps, or is how many to take of those that respond most.
    """
    check_counts(top=top)
    name, module = find_layer(model, layer)
    source = Images(model, images)
    batches = (maps_of(model, module, source.inputs(rows)) for rows in source.batches())
    peaks = np.concatenate([batch.max(axis=(1, 2)) for batch in batches])
    if not isinstance(maps, Iterable):
        check_counts(maps=maps)
        maps = np.argsort(-peaks.max(0), kind="stable")[:maps].tolist()
    numbers = list(maps)
    if not numbers or not all(number in range(peaks.shape[1]) for number in numbers):
        raise InputError(f"layer {name} has maps 0 to {peaks.shape[1] - 1}, but got {numbers}")
    best = [np.argsort(-peaks[:, int(number)], kind="stable")[:top] for number in numbers]
    backs = np.concatenate(
        [project(model, module, source.inputs(rows), int(n)) for n, rows in zip(numbers, best)]
    )
    pictures, crops = np.concatenate([source.pictures(rows) for rows in best]), _crops(backs)
    blocks = [
        mosaic(tiles)
        for whole in (around_grey(backs), pictures)
        for tiles in np.split(np.stack([x[crop] for x, crop in zip(whole, crops)]), len(numbers))
    ]
    picture = mosaic(np.stack(blocks), len(numbers), gap=max(len(blocks[0]) // 20, 2))
    return show(picture, f"layer {name}: maps {', '.join(map(str, numbers))}", ax)
