"""Initial weights, for layers that He's rule does not suit."""

import numpy as np

from dlcore.core.spec import Shape, as_shape, check_size
from dlcore.core.tensor import Tensor, tensor
from dlcore.ops.random import generator


def normal(shape: Shape, deviation: float) -> Tensor:
    check_size(as_shape(shape))
    weights = generator.host.standard_normal(shape, np.float32)
    weights *= deviation
    return tensor(weights)


def filled(shape: int | Shape, value: float = 0.0) -> Tensor:
    return tensor(np.full(shape, value, np.float32))
