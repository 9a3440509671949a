"""Several classifiers as one."""

from dlcore.core.errors import InputError
from dlcore.core.tensor import Tensor
from dlcore.nn.module import Module
from dlcore.ops.pointwise import exp, log, maximum
from dlcore.ops.reduce import log_softmax
from dlcore.ops.shape import stack

LOWEST = -1e38  # stands in for log 0, which cannot be subtracted from itself


class Ensemble(Module):
    """The log of the members' mean probabilities. Each member gives logits, and so does this."""

    def __init__(self, *members: Module) -> None:
        if not members or not all(isinstance(member, Module) for member in members):
            raise InputError("Ensemble takes one or more models, as in Ensemble(*models)")
        self.members = list(members)
        # What `fit` left on the members tells `evaluate` and `predict` how to feed them all.
        for name in ("class_names", "preprocessing", "image_size", "trained_on"):
            first, *others = (getattr(member, name, None) for member in members)
            if all(other == first for other in others):
                vars(self).update({} if first is None else {name: first})
            elif name in ("class_names", "preprocessing"):
                raise InputError(
                    f"an ensemble's members get the same input and must give the same classes, "
                    f"but their {name} differs: train them on the same data, at the same size"
                )

    def forward(self, x: Tensor) -> Tensor:
        logs = stack([log_softmax(member(x)) for member in self.members])
        peak = maximum(logs.detach().max(0), LOWEST)
        return peak + log(exp(logs - peak).mean(0))
