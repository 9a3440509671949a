"""A model made of built-in layers, as JSON and back. Nothing in a description is ever run."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from dlcore import nn
from dlcore.core.spec import Shape
from dlcore.ops.random import generator

LAYERS = {
    name: layer
    for name in nn.__all__
    if isinstance(layer := getattr(nn, name), type)
    and issubclass(layer, nn.Module)
    and layer is not nn.Module
}
# Layers that are made of others, and the arguments that make each again.
CONTAINERS: dict[type, Callable[[Any], list[Any]]] = {
    nn.Sequential: lambda layer: layer.layers,
    nn.Ensemble: lambda layer: layer.members,
    nn.Residual: lambda layer: [x for x in (layer.body, layer.shortcut) if x is not None],
}


class NotDescribable(Exception):
    pass


def describe(model: nn.Module) -> dict[str, Any] | None:
    """None if the model has a part that only its own code can rebuild."""
    try:
        return _describe(model, set())
    except NotDescribable:
        return None


def _describe(layer: Any, seen: set[int]) -> dict[str, Any]:
    layer = getattr(layer, "__wrapped__", layer)
    name = type(layer).__name__
    if LAYERS.get(name) is not type(layer) or "forward" in vars(layer):
        raise NotDescribable
    if parts := CONTAINERS.get(type(layer)):
        return {"layer": name, "layers": [_describe(inner, seen) for inner in parts(layer)]}
    tensors = set(map(id, layer.state().values()))
    if tensors & seen:  # shared weights would come back as separate ones
        raise NotDescribable
    seen |= tensors
    settings = {key: np.asarray(value).tolist() for key, value in layer.settings().items()}
    return {"layer": name, "settings": settings}


class Blanks:
    """Stands in for the generator of initial weights: draws nothing, and keeps to a budget."""

    def __init__(self, elements: int) -> None:
        self.elements = elements

    def spend(self, count: int) -> None:
        self.elements -= count
        if self.elements < 0:
            raise ValueError("its layers claim more weights than it holds")

    def standard_normal(self, shape: Shape, dtype: Any) -> np.ndarray:
        self.spend(math.prod(shape))
        return np.zeros(shape, dtype)


@contextmanager
def _drawing_from(source: Any) -> Iterator[None]:
    before, generator.host = generator.host, source
    try:
        yield
    finally:
        generator.host = before


def build(description: dict[str, Any], elements: int) -> nn.Module:
    """The model with blank weights, of which there may be no more than `elements`."""
    blanks = Blanks(elements)
    with _drawing_from(blanks):
        return _build(description, blanks)


def _build(description: dict[str, Any], blanks: Blanks) -> nn.Module:
    if description["layer"] not in LAYERS:
        raise ValueError(f"this version has no layer {description['layer']!r}")
    layer = LAYERS[description["layer"]]
    if layer in CONTAINERS:
        return layer(*(_build(inner, blanks) for inner in description["layers"]))
    settings = description["settings"]
    blanks.spend(max(settings.get("num_features", 0), 0))  # such layers draw no weights
    return layer(**{k: tuple(v) if isinstance(v, list) else v for k, v in settings.items()})
