"""Layers with no weights and no window."""

from dlcore.core import context
from dlcore.core.autograd import with_gradient
from dlcore.core.checks import check_numbers
from dlcore.core.composite import composite
from dlcore.core.errors import InputError
from dlcore.core.tensor import Tensor
from dlcore.nn.module import Module
from dlcore.ops.pointwise import relu, sigmoid, tanh
from dlcore.ops.random import generator, rand_share
from dlcore.ops.reduce import checked_axis


class ReLU(Module):
    """max(x, 0)."""

    def __init__(self, inplace: bool = False) -> None:
        """`inplace` is PyTorch's, and is ignored: the compiler reuses memory by itself."""

    def forward(self, x: Tensor) -> Tensor:
        return relu(x)


class Tanh(Module):
    def forward(self, x: Tensor) -> Tensor:
        return tanh(x)


class ScaledTanh(Module):
    """amplitude * tanh(slope * x). The defaults map 1 to 1 (LeCun et al., 1998)."""

    def __init__(self, amplitude: float = 1.7159, slope: float = 2 / 3) -> None:
        check_numbers(amplitude=amplitude, slope=slope)
        self.amplitude, self.slope = amplitude, slope

    def forward(self, x: Tensor) -> Tensor:
        return self.amplitude * tanh(self.slope * x)


class Sigmoid(Module):
    """1 / (1 + exp(-x))."""

    def forward(self, x: Tensor) -> Tensor:
        return sigmoid(x)


class Flatten(Module):
    """Join axes `start_dim` to `end_dim`. Images flatten in (height, width, channel) order."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Tensor) -> Tensor:
        first, last = (checked_axis(axis, x.shape) for axis in (self.start_dim, self.end_dim))
        if first > last:
            raise InputError(f"Flatten's start_dim comes after its end_dim in shape {x.shape}")
        return x.reshape(*x.shape[:first], -1, *x.shape[last + 1 :])


class Dropout(Module):
    """Inside `dl.training()`, zero each element with chance `p`; scale the rest by 1 / (1 - p)."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        check_numbers(1, p=p)
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p)


def dropout(x: Tensor, p: float) -> Tensor:
    return _dropped(x, generator.next_key(), p=p) if context.is_training() and p else x


@composite
def _dropped(x: Tensor, key: Tensor, *, p: float) -> Tensor:
    # The gradient draws the mask again, which is cheaper than storing it.
    def masked(values: Tensor) -> Tensor:
        return values * ((rand_share(x.shape, key) >= p) * (1 / (1 - p) if p < 1 else 0.0))

    with context.inference():
        y = masked(x)
    return with_gradient(y, [x], lambda grad: [masked(grad)])
