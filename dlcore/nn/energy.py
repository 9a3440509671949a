"""Layers that are defined by an energy: the restricted Boltzmann machine and the RBF output."""

from dlcore.core import context, faults
from dlcore.core.checks import check_counts, check_numbers
from dlcore.core.errors import InputError
from dlcore.core.tensor import Tensor, apply
from dlcore.nn.module import Buffer, Module
from dlcore.nn.weights import filled, normal
from dlcore.ops.matmul import MatMul, as_floats
from dlcore.ops.pointwise import Operand, sigmoid
from dlcore.ops.random import rand


def _coins(chances: Tensor) -> Tensor:
    return (rand(chances.shape) < chances).astype(chances.dtype)


class RBM(Module):
    """A restricted Boltzmann machine of binary units. As a layer it is Linear, then Sigmoid."""

    def __init__(self, in_features: int, out_features: int) -> None:
        check_counts(in_features=in_features, out_features=out_features)
        self.in_features, self.out_features = in_features, out_features
        self.weight = normal((in_features, out_features), in_features**-0.5)
        self.hidden_bias, self.visible_bias = filled(out_features), filled(in_features)

    def forward(self, visible: Tensor) -> Tensor:
        """The chance that each hidden unit is on."""
        return sigmoid(visible @ self.weight + self.hidden_bias)

    def reconstruct(self, hidden: Tensor) -> Tensor:
        """The chance that each visible unit is on."""
        return sigmoid(hidden @ self.weight.T + self.visible_bias)

    def contrastive_divergence(self, visible: Operand, k: int = 1) -> tuple[list[Tensor], Tensor]:
        """CD-k (Hinton, 2002) on (batch, in) values from 0 to 1.

        Returns a gradient for each of `parameters()`, to give to an optimizer, and the mean
        squared error of the chain's last reconstruction. Only hidden units are sampled.
        """
        check_counts(k=k)
        (data,) = as_floats("an RBM", visible)
        if data.shape[1:] != (self.in_features,):
            raise InputError(
                f"this RBM learns from (batch, {self.in_features}), but got shape {data.shape}: "
                "flatten each sample"
            )
        is_training = context.is_training()
        with context.inference():
            hidden = dreamt = self(data)
            for _ in range(k):
                dream = self.reconstruct(_coins(dreamt))
                dreamt = self(dream)
            error = ((dream - data) ** 2).mean()
            if is_training:
                faults.flag_diverged(error)
            pairs = MatMul(transpose_a=True)
            weight = (apply(pairs, dream, dreamt) - apply(pairs, data, hidden)) / len(data)
            return [weight, (dreamt - hidden).mean(0), (dream - data).mean(0)], error


class RBF(Module):
    """-gamma * the squared distance to each of `centres`, (in, out): the nearest scores highest.

    LeNet-5 ends with fixed centres: pass `trainable=False`, and assign them.
    """

    def __init__(
        self, in_features: int, out_features: int, gamma: float = 1.0, trainable: bool = True
    ) -> None:
        check_counts(in_features=in_features, out_features=out_features)
        check_numbers(gamma=gamma)
        self.in_features, self.out_features = in_features, out_features
        self.gamma, self.trainable = gamma, trainable
        centres = normal((in_features, out_features), 1)
        self.centres = centres if trainable else Buffer.of(centres)

    def forward(self, x: Tensor) -> Tensor:
        (x,) = as_floats("RBF", x)
        if x.shape[-1:] != (self.in_features,):
            raise InputError(
                f"RBF takes {self.in_features} features on the last axis, but got shape {x.shape}"
            )
        squares = (x * x).sum(-1, keepdims=True) + (self.centres**2).sum(0)
        return self.gamma * (2 * (x @ self.centres) - squares)
