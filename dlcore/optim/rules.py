"""The update rules, with PyTorch's arguments, defaults and arithmetic."""

from collections.abc import Iterable, Sequence
from typing import Any

from dlcore.core.checks import check_numbers
from dlcore.core.errors import InputError
from dlcore.core.tensor import Tensor
from dlcore.ops.pointwise import sqrt, where
from dlcore.optim.optimizer import Optimizer, Setting, Updates


class Rule(Optimizer):
    """Adds the max-norm constraint (Srivastava et al., 2014) to an optimizer."""

    max_norm = Setting()

    def __init__(
        self, parameters: Iterable[Tensor], lr: float, weight_decay: float, max_norm: float | None
    ) -> None:
        super().__init__(parameters, lr, weight_decay)
        self.max_norm = 0.0 if max_norm is None else max_norm

    def limited(self, weight: Tensor) -> Tensor:
        """Each unit's incoming weights, shrunk to a length of `max_norm` unless that is 0."""
        if "max_norm" not in self.in_use or weight.ndim < 2:
            return weight
        norms = sqrt((weight * weight).sum(range(weight.ndim - 1), keepdims=True))
        is_long = (norms > self.max_norm) & (self.max_norm > 0)
        return weight * where(is_long, self.max_norm / norms, 1.0)


class SGD(Rule):
    """v = momentum * v + g; w = w - lr * v. Nesterov's form is from Sutskever et al., 2013."""

    momentum = Setting(below=1)

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        max_norm: float | None = None,
    ) -> None:
        check_numbers(1, dampening=dampening)
        if nesterov and (not momentum or dampening):
            raise InputError("Nesterov's method needs momentum above 0 and no dampening")
        super().__init__(parameters, lr, weight_decay, max_norm)
        self.momentum, self.dampening, self.nesterov = momentum, dampening, nesterov
        if momentum:
            self.slot("velocity")

    def updates(self, grads: Sequence[Tensor]) -> Updates:
        # The first gradient is taken whole, and so is any without momentum.
        undamped = where((self.steps == 0) | (self.momentum == 0), 1.0, 1 - self.dampening)
        for position, (weight, grad) in enumerate(zip(self.parameters, grads)):
            if "weight_decay" in self.in_use:
                grad = grad + self.weight_decay * weight
            if "momentum" in self.in_use:
                velocity = self.slot("velocity")[position]
                faster = self.momentum * velocity + (undamped * grad if self.dampening else grad)
                yield velocity, faster
                grad = grad + self.momentum * faster if self.nesterov else faster
            yield weight, self.limited(weight - self.rate(weight) * grad)


class Momentum(Rule):
    """Momentum as it is taught: v = momentum * v - lr * g; w = w + v (Polyak, 1964).

    It equals SGD until the rate changes: here a new rate applies only to new gradients.
    """

    momentum = Setting(below=1)

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float = 1e-3,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        *,
        max_norm: float | None = None,
    ) -> None:
        super().__init__(parameters, lr, weight_decay, max_norm)
        self.momentum = momentum
        self.slot("velocity")

    def updates(self, grads: Sequence[Tensor]) -> Updates:
        for weight, grad, velocity in zip(self.parameters, grads, self.slot("velocity")):
            if "weight_decay" in self.in_use:
                grad = grad + self.weight_decay * weight
            faster = self.momentum * velocity - self.rate(weight) * grad
            yield velocity, faster
            yield weight, self.limited(weight + faster)


class Adam(Rule):
    """Kingma and Ba, 2015. Weight decay is added to the gradient."""

    # Nearer to 1, float32 would round a beta to it, and the bias correction would divide by 0.
    beta1 = Setting(below=0.9999999)
    beta2 = Setting(below=0.9999999)
    eps = Setting()

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        max_norm: float | None = None,
    ) -> None:
        super().__init__(parameters, lr, weight_decay, max_norm)
        self.betas, self.eps = betas, eps
        self.slot("mean")
        self.slot("square")

    @property
    def betas(self) -> tuple[Any, Any]:
        return self.beta1, self.beta2

    @betas.setter
    def betas(self, betas: tuple[float, float]) -> None:
        if not isinstance(betas, Sequence) or len(betas) != 2:
            raise InputError(f"betas must be two numbers, as in (0.9, 0.999), got {betas!r}")
        self.beta1, self.beta2 = betas

    def decayed(self, weight: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        return weight, grad + self.weight_decay * weight

    def updates(self, grads: Sequence[Tensor]) -> Updates:
        count = (self.steps + 1).astype(self.parameters[0].dtype)
        filled = 1 - self.beta1**count
        usual_step = self.lr / filled
        unbias = 1 / sqrt(1 - self.beta2**count)
        rate1, rate2 = 1 - self.beta1, 1 - self.beta2
        states = zip(self.parameters, grads, self.slot("mean"), self.slot("square"))
        for weight, grad, mean, square in states:
            start, grad = (
                self.decayed(weight, grad) if "weight_decay" in self.in_use else (weight, grad)
            )
            new_mean = mean + rate1 * (grad - mean)
            new_square = self.beta2 * square + rate2 * grad * grad
            yield mean, new_mean
            yield square, new_square
            step = self.rate(weight) / filled if weight in self.lr_factors else usual_step
            moved = start - step * new_mean / (sqrt(new_square) * unbias + self.eps)
            yield weight, self.limited(moved)


class AdamW(Adam):
    """Adam with weight decay applied to the weights directly (Loshchilov and Hutter, 2019)."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        max_norm: float | None = None,
    ) -> None:
        super().__init__(parameters, lr, betas, eps, weight_decay, max_norm=max_norm)

    def decayed(self, weight: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        return weight - weight * self.rate(weight) * self.weight_decay, grad
