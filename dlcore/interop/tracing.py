"""A model's forward pass as a graph, found from shapes alone."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dlcore import nn
from dlcore.compiler.rewrite import drop_dead
from dlcore.compiler.trace import Tracer
from dlcore.core import context
from dlcore.core.errors import InputError
from dlcore.core.spec import FLOAT32, Spec
from dlcore.core.tensor import Tensor, tensor


def sample_spec(model: nn.Module, example: Any) -> Spec:
    """One sample of `example`, or else one of the images that the model is known to take."""
    if example is not None:
        if not np.ndim(example):
            raise InputError(f"example must be a batch of inputs, as an array, got {example!r}")
        shape, dtype = tensor(example).spec
        return Spec(shape[1:], dtype)
    if wanted := getattr(model, "preprocessing", None):
        return Spec((*wanted.size, wanted.channels), FLOAT32)
    if isinstance(model, nn.Sequential) and (side := getattr(model, "image_size", None)):
        # A catalogue model that does not start with a convolution says only how many values.
        weight = model.parameters()[0]
        channels = weight.shape[2] if weight.ndim == 4 else len(weight) // side**2
        return Spec((side, side, channels), FLOAT32)
    raise InputError(
        "the model does not say what it takes: pass a batch of its inputs, as in "
        "example=np.zeros((1, height, width, channels), 'uint8') for images"
    )


def traced(forward: Callable[[Tensor], Any], sample: Spec, batch: int) -> Tracer:
    """Inference on a batch. The graph holds only what its results need."""
    tracer = Tracer()
    spec = Spec((batch, *sample.shape), sample.dtype)
    with context.inference():
        tracer.trace(lambda: forward(tracer.argument(spec, None)))
    tracer.graph.writes.clear()  # the flags that index checks set
    drop_dead(tracer.graph)
    return tracer
