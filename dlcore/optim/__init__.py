"""Optimizers, gradient clipping and learning-rate schedules."""

from dlcore.optim.optimizer import Optimizer, clip_grad_norm, clip_grad_value
from dlcore.optim.rules import SGD, Adam, AdamW, Momentum
from dlcore.optim.schedules import Schedule, cosine, linear, one_cycle, step_decay

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Momentum",
    "Optimizer",
    "Schedule",
    "clip_grad_norm",
    "clip_grad_value",
    "cosine",
    "linear",
    "one_cycle",
    "step_decay",
]
