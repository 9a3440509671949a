"""Optimizers, gradient clipping and learning-rate schedules."""

from dlcore.optim.optimizer import Optimizer, clip_grad_norm, clip_grad_value
from dlcore.optim.rules import SGD, Adam, AdamW
from dlcore.optim.schedules import Schedule, cosine, one_cycle, step_decay

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Optimizer",
    "Schedule",
    "clip_grad_norm",
    "clip_grad_value",
    "cosine",
    "one_cycle",
    "step_decay",
]
