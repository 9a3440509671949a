"""Losses, with PyTorch's meaning. `reduction` is "mean", "sum" or "none"."""

from typing import Any

from dlcore.core import context, faults
from dlcore.core.autograd import with_gradient, without_gradient
from dlcore.core.checks import check_numbers
from dlcore.core.composite import composite
from dlcore.core.errors import InputError
from dlcore.core.spec import INT32
from dlcore.core.tensor import Tensor, as_tensor
from dlcore.ops.matmul import as_floats
from dlcore.ops.pointwise import Operand, arange, exp, log, where

FIXED_WEIGHT = "cross_entropy's class weights have no gradient: pass weight.detach()"


def _reduced(losses: Tensor, reduction: str, count: Any) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise InputError(f'reduction must be "mean", "sum" or "none", got {reduction!r}')
    if reduction == "none":
        return losses
    return losses.sum() / count if reduction == "mean" else losses.sum()


def _check_classification(logits: Tensor, labels: Tensor, weight: Tensor | None) -> None:
    if logits.ndim < 1 or labels.shape != logits.shape[:-1]:
        fix = "labels are class numbers, not one-hot rows"
        if logits.ndim > 2 and labels.shape == (logits.shape[0], *logits.shape[2:]):
            fix = "classes go on the last axis, so transpose the logits"
        elif labels.shape == (*logits.shape[:-1], 1):
            fix = "drop the labels' last axis, as in labels[..., 0]"
        raise InputError(
            "cross_entropy takes logits (batch, classes) and labels (batch,), but got "
            f"{logits.shape} and {labels.shape}: {fix}"
        )
    if labels.dtype.kind not in "iu":
        raise InputError(f"labels must be integers, not {labels.dtype}: use .astype('int32')")
    classes = logits.shape[-1]
    if weight is not None and weight.shape != (classes,):
        raise InputError(
            f"weight needs one number for each of {classes} classes, got {weight.shape}"
        )
    faults.check_range(labels, 0, classes, code=classes)


def cross_entropy(
    logits: Operand,
    labels: Operand,
    weight: Operand = None,
    *,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """-log softmax(logits)[label], for logits (..., classes) and integer labels (...).

    `weight` scales each class's term; the mean then divides by the labels' total weight.
    `label_smoothing` moves that share of the target evenly onto all classes.
    """
    check_numbers(1, label_smoothing=label_smoothing)
    (logits,), labels = as_floats("cross_entropy", logits), as_tensor(labels)
    weight = None if weight is None else as_tensor(weight).astype(logits.dtype)
    _check_classification(logits, labels, weight)
    given = [] if weight is None else [without_gradient(weight, [weight], FIXED_WEIGHT)]
    return _cross_entropy(logits, labels, *given, smoothing=label_smoothing, reduction=reduction)


@composite
def _cross_entropy(
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None = None,
    *,
    smoothing: float,
    reduction: str,
) -> Tensor:
    classes = logits.shape[-1]
    with context.inference():
        is_label = arange(classes) == labels.astype(INT32)[..., None]
        target = is_label.astype(logits.dtype)
        if smoothing:
            target = target * (1 - smoothing) + smoothing / classes
        if weight is not None:
            target = target * weight
        shifted = logits - logits.max(-1, keepdims=True)
        powers = exp(shifted)
        total = powers.sum(-1, keepdims=True)
        # A class that is masked with -inf and is not the target adds nothing.
        terms = where((target == 0) & (shifted < 0), 0, target * (log(total) - shifted))
        losses = terms.sum(-1)
        count = labels.size if weight is None else where(is_label, weight, 0).sum()

    def gradients(grad: Tensor) -> list[Tensor]:
        mass = 1 if weight is None else target.sum(-1, keepdims=True)
        # The weight is its own placeholder, which only leads `dl.grad` on to the refusal.
        return [(powers / total * mass - target) * grad[..., None], *given]

    given = [] if weight is None else [weight]
    return _reduced(with_gradient(losses, [logits, *given], gradients), reduction, count)


def mse(predictions: Operand, targets: Operand, *, reduction: str = "mean") -> Tensor:
    """(predictions - targets)^2. The shapes must be equal: a broadcast here is always a slip."""
    (predictions,), targets = as_floats("mse", predictions), as_tensor(targets)
    if predictions.shape != targets.shape:
        raise InputError(
            f"mse needs predictions and targets of one shape, but got {predictions.shape} and "
            f"{targets.shape}: reshape one of them"
        )
    return _reduced((predictions - targets) ** 2, reduction, predictions.size)
