"""A skip connection."""

from dlcore.core.errors import InputError
from dlcore.core.tensor import Tensor
from dlcore.nn.module import Module


class Residual(Module):
    """body(x) + x, or body(x) + shortcut(x) where the body changes the shape (He et al., 2016)."""

    def __init__(self, body: Module, shortcut: Module | None = None) -> None:
        if not isinstance(body, Module) or not isinstance(shortcut, Module | None):
            raise InputError("Residual takes layers, as in Residual(nn.Sequential(...))")
        self.body, self.shortcut = body, shortcut

    def forward(self, x: Tensor) -> Tensor:
        change = self.body(x)
        skipped = x if self.shortcut is None else self.shortcut(x)
        if change.shape != skipped.shape:
            raise InputError(
                f"Residual cannot add its body's {change.shape} to {skipped.shape}: give it a "
                "shortcut to that shape, such as a 1 x 1 convolution"
            )
        return change + skipped
