"""Batch and local response normalisation, over channels on the last axis."""

import numpy as np

from dlcore.core import context
from dlcore.core.autograd import with_gradient
from dlcore.core.checks import check_counts, check_numbers
from dlcore.core.composite import composite
from dlcore.core.errors import InputError
from dlcore.core.faults import guarded_assign
from dlcore.core.tensor import Tensor, apply, tensor
from dlcore.nn.module import Buffer, Module
from dlcore.ops.matmul import as_floats
from dlcore.ops.pointwise import exp, isfinite, log, sqrt, where
from dlcore.ops.reduce import WindowSum
from dlcore.ops.window import check_images


class BatchNorm(Module):
    """(x - mean) / sqrt(variance + eps) * weight + bias for each channel (Ioffe and Szegedy, 2015).

    Inside `dl.training()` the statistics are the batch's, and they update the running ones, which
    are used everywhere else. A batch with one value a channel has no variance, so it uses the
    running statistics and leaves them alone.
    """

    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float = 0.1, affine: bool = True
    ) -> None:
        check_counts(num_features=num_features)
        check_numbers(eps=eps)
        check_numbers(1, momentum=momentum)
        self.num_features, self.eps = num_features, eps
        self.momentum, self.affine = momentum, affine
        ones, zeros = np.ones(num_features, np.float32), np.zeros(num_features, np.float32)
        self.weight = tensor(ones) if affine else Buffer.of(ones)
        self.bias = tensor(zeros) if affine else Buffer.of(zeros)
        self.running_mean, self.running_var = Buffer.of(zeros), Buffer.of(ones)

    def forward(self, x: Tensor) -> Tensor:
        (x,) = as_floats("batch norm", x)
        if context.is_training() and x.size > self.num_features:
            return self._train(x)
        statistics = self.running_mean, self.running_var
        return _normalised(x, *statistics, self.weight, self.bias, eps=self.eps)

    def _train(self, x: Tensor) -> Tensor:
        count, eps, weight = x.size // self.num_features, self.eps, self.weight
        with context.inference():
            mean, variance = _moments(x)
            y = _normalised(x, mean, variance, weight, self.bias, eps=eps)
            self._track(self.running_mean, mean)
            self._track(self.running_var, variance * (count / (count - 1)))

        def gradients(grad: Tensor) -> list[Tensor]:
            return _batch_gradients(grad, x, mean, variance, weight, eps=eps)

        return with_gradient(y, [x, weight, self.bias], gradients)

    def _track(self, running: Tensor, value: Tensor) -> None:
        guarded_assign(running, _moved(running, value, momentum=self.momentum))


@composite
def _moments(x: Tensor) -> list[Tensor]:
    mean = x.mean(range(x.ndim - 1))
    return [mean, ((x - mean) ** 2).mean(range(x.ndim - 1))]


@composite
def _normalised(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor, *, eps: float
) -> Tensor:
    return (x - mean) * (weight / sqrt(variance + eps)) + bias


@composite
def _moved(running: Tensor, value: Tensor, *, momentum: float) -> Tensor:
    # The loss is not known yet, so a diverged batch has not set the fault flag.
    return where(isfinite(value), running + momentum * (value - running), running)


@composite
def _batch_gradients(
    grad: Tensor, x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, *, eps: float
) -> list[Tensor]:
    """Of x, the weight and the bias. Each pass subtracts the mean anew, so only x is kept."""
    axes, count, inverse = range(x.ndim - 1), x.size // mean.size, 1 / sqrt(variance + eps)
    total = grad.sum(axes, keepdims=True)
    along = (grad * (x - mean)).sum(axes, keepdims=True)
    of_bias, of_weight = total.reshape(-1), along.reshape(-1) * inverse
    offset, slope = of_bias / count, of_weight * inverse / count
    return [(grad - offset - (x - mean) * slope) * (weight * inverse), of_weight, of_bias]


class BatchNorm1d(BatchNorm):
    """Batch norm of (batch, features) or (batch, length, features)."""

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim not in (2, 3) or x.shape[-1] != self.num_features:
            raise InputError(
                f"BatchNorm1d takes (batch, {self.num_features}) or "
                f"(batch, length, {self.num_features}), but got shape {x.shape}"
            )
        return super().forward(x)


class BatchNorm2d(BatchNorm):
    """Batch norm of (batch, height, width, channels)."""

    def forward(self, x: Tensor) -> Tensor:
        check_images("BatchNorm2d", x.shape, self.num_features)
        return super().forward(x)


class LocalResponseNorm(Module):
    """x / (k + alpha / size * sum of x^2 over `size` neighbouring channels) ^ beta."""

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        check_counts(size=size)
        check_numbers(alpha=alpha, beta=beta, k=k)
        if size % 2 == 0:
            raise InputError(
                f"LocalResponseNorm's size must be odd, got {size}: "
                "frameworks disagree on where an even window lies"
            )
        self.size, self.alpha, self.beta, self.k = size, alpha, beta, k

    def forward(self, x: Tensor) -> Tensor:
        (x,) = as_floats("LocalResponseNorm", x)
        if not x.shape:
            raise InputError(
                "LocalResponseNorm needs channels on the last axis, but got one number"
            )
        return _inhibited(x, size=int(self.size), alpha=self.alpha, beta=self.beta, k=self.k)


def _shrink(base: Tensor, beta: float) -> Tensor:
    """base ^ -beta. The usual beta needs only square roots."""
    if beta == 0.75:
        root = sqrt(base)
        return 1 / (root * sqrt(root))
    return exp(-beta * log(base))


@composite
def _inhibited(x: Tensor, *, size: int, alpha: float, beta: float, k: float) -> Tensor:
    neighbours, weight = WindowSum(size), alpha / size
    with context.inference():
        base = k + weight * apply(neighbours, x * x)
        shrink = _shrink(base, beta)
        y = x * shrink

    def gradients(grad: Tensor) -> list[Tensor]:
        shared = apply(neighbours, grad * x * shrink / base)
        return [grad * shrink - 2 * beta * weight * x * shared]

    return with_gradient(y, [x], gradients)
