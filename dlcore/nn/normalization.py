"""Batch and local response normalisation, over channels on the last axis."""

import numpy as np

from dlcore.core import context
from dlcore.core.autograd import with_gradient
from dlcore.core.checks import check_counts, check_numbers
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
        scale = self.weight / sqrt(self.running_var + self.eps)
        return (x - self.running_mean) * scale + self.bias

    def _train(self, x: Tensor) -> Tensor:
        axes, count = range(x.ndim - 1), x.size // self.num_features
        with context.inference():
            mean = x.mean(axes)
            variance = ((x - mean) ** 2).mean(axes)
            inverse = 1 / sqrt(variance + self.eps)
            scale = self.weight * inverse
            y = (x - mean) * scale + self.bias
            self._track(self.running_mean, mean)
            self._track(self.running_var, variance * (count / (count - 1)))

        # Each pass subtracts the mean anew, so that only x is kept.
        def gradients(grad: Tensor) -> list[Tensor]:
            total = grad.sum(axes, keepdims=True)
            along = (grad * (x - mean)).sum(axes, keepdims=True)
            bias, weight = total.reshape(-1), along.reshape(-1) * inverse
            offset, slope = bias / count, weight * inverse / count
            return [(grad - offset - (x - mean) * slope) * scale, weight, bias]

        return with_gradient(y, [x, self.weight, self.bias], gradients)

    def _track(self, running: Tensor, value: Tensor) -> None:
        # The loss is not known yet, so a diverged batch has not set the fault flag.
        moved = running + self.momentum * (value - running)
        guarded_assign(running, where(isfinite(value), moved, running))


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

    def _shrink(self, base: Tensor) -> Tensor:
        """base ^ -beta. The usual beta needs only square roots."""
        if self.beta == 0.75:
            root = sqrt(base)
            return 1 / (root * sqrt(root))
        return exp(-self.beta * log(base))

    def forward(self, x: Tensor) -> Tensor:
        (x,) = as_floats("LocalResponseNorm", x)
        if not x.shape:
            raise InputError(
                "LocalResponseNorm needs channels on the last axis, but got one number"
            )
        neighbours, weight = WindowSum(int(self.size)), self.alpha / self.size
        with context.inference():
            base = self.k + weight * apply(neighbours, x * x)
            shrink = self._shrink(base)
            y = x * shrink

        def gradients(grad: Tensor) -> list[Tensor]:
            shared = apply(neighbours, grad * x * shrink / base)
            return [grad * shrink - 2 * self.beta * weight * x * shared]

        return with_gradient(y, [x], gradients)
