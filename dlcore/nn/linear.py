"""Layers that multiply by weights."""

import math

import numpy as np

from dlcore.core.checks import check_counts
from dlcore.core.composite import composite
from dlcore.core.errors import InputError
from dlcore.core.spec import Shape, as_shape, check_size
from dlcore.core.tensor import Tensor, as_tensor, tensor
from dlcore.nn.module import Module
from dlcore.ops.conv import conv2d, conv_window
from dlcore.ops.random import generator
from dlcore.ops.window import Size


def he_normal(shape: Shape) -> Tensor:
    """Weights of variance 2 / fan-in, which keep a ReLU net's scale (He et al., 2015)."""
    check_size(as_shape(shape))
    weights = generator.host.standard_normal(shape, np.float32)
    weights *= math.sqrt(2 / math.prod(shape[:-1]))
    return tensor(weights)


@composite
def _affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return x @ weight + bias


class Linear(Module):
    """`x @ weight + bias`: (..., in) -> (..., out). The weight is (in, out)."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        check_counts(in_features=in_features, out_features=out_features)
        self.in_features, self.out_features = in_features, out_features
        self.weight = he_normal((in_features, out_features))
        self.bias = tensor(np.zeros(out_features, np.float32)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        x = as_tensor(x)
        if x.shape[-1:] != self.weight.shape[:1]:
            raise InputError(
                f"Linear takes {self.weight.shape[0]} features on the last axis, but got shape "
                f"{x.shape}: change in_features, or put nn.Flatten() before it"
            )
        if self.bias is None:
            return x @ self.weight
        return _affine(x, as_tensor(self.weight), as_tensor(self.bias))


class Conv2d(Module):
    """(batch, height, width, in) -> (batch, height', width', out).

    The weight is (kernel height, kernel width, in / groups, out). `padding` may also be "same"
    or "valid".
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        check_counts(in_channels=in_channels, out_channels=out_channels, groups=groups)
        if in_channels % groups or out_channels % groups:
            raise InputError(
                f"groups={groups} must divide both {in_channels} and {out_channels} channels"
            )
        size = conv_window(kernel_size, stride, padding, dilation).size
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.dilation, self.groups = dilation, groups
        self.weight = he_normal((*size, in_channels // groups, out_channels))
        self.bias = tensor(np.zeros(out_channels, np.float32)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return conv2d(
            x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups
        )
