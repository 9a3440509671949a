"""`dl.pretrain`: a deep belief net's layers learn one by one, with no labels."""

from typing import Any

import numpy as np

from dlcore import nn, optim
from dlcore.compiler import compile
from dlcore.core import context
from dlcore.core.checks import check_counts
from dlcore.core.errors import InputError
from dlcore.core.tensor import Tensor, tensor
from dlcore.ops.random import generator

FIRST_MOMENTUM, LAST_MOMENTUM = 0.5, 0.9


def pretrain(
    model: nn.Sequential,
    inputs: Any,
    epochs: int = 5,
    k: int = 1,
    lr: float = 0.05,
    batch_size: int = 100,
    weight_decay: float = 2e-4,
) -> list[list[float]]:
    """Train each `nn.RBM` of a Sequential by CD-k, on what the layers before it make of `inputs`.

    This is the greedy stacking of Hinton, Osindero and Teh, 2006. Inputs are 8-bit pixels, or
    floats from 0 to 1. Returns each RBM's mean squared reconstruction error in each epoch.
    """
    check_counts(epochs=epochs, k=k, batch_size=batch_size)
    layers = model.layers if isinstance(model, nn.Sequential) else []
    machines = {place: layer for place, layer in enumerate(layers) if isinstance(layer, nn.RBM)}
    if not machines:
        raise InputError("pretrain takes an nn.Sequential with one or more nn.RBM among its layers")
    inputs = np.asarray(inputs)
    inputs = inputs / np.float32(255) if inputs.dtype == np.uint8 else inputs
    if inputs.dtype.kind not in "fiub" or inputs.ndim < 2 or not inputs.size:
        raise InputError("pretrain's inputs must be an array with a sample in each row")
    if not 0 <= inputs.min() <= inputs.max() <= 1:
        raise InputError("an RBM's inputs are chances: pass uint8 pixels, or floats from 0 to 1")
    table, size = tensor(inputs, "float32"), min(batch_size, len(inputs))
    batches = len(inputs) // size
    momentum = optim.linear(FIRST_MOMENTUM, LAST_MOMENTUM, batches)

    def train(below: nn.Module, rbm: nn.RBM) -> list[float]:
        opt = optim.Momentum(rbm.parameters(), lr, weight_decay=weight_decay)

        @compile
        def step(rows: Tensor, total: Tensor) -> Tensor:
            with context.inference():
                visible = below(table[rows])
            with context.training():
                grads, error = rbm.contrastive_divergence(visible, k)
                opt.update(grads)
            return total + error

        errors = []
        for epoch in range(epochs):
            order, total = generator.host.permutation(len(table)), tensor(0.0)
            for number, rows in enumerate(order[: batches * size].reshape(batches, size)):
                opt.momentum = momentum(epoch * batches + number)
                total = step(rows, total)
            errors.append(total.item() / batches)
        return errors

    return [train(model[:place], rbm) for place, rbm in machines.items()]
