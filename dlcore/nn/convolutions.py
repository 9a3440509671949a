"""Relatives of `Conv2d`, each built on the same operation."""

import math
from typing import Any

import numpy as np

from dlcore.core import context
from dlcore.core.autograd import with_gradient
from dlcore.core.checks import check_counts
from dlcore.core.errors import InputError
from dlcore.core.tensor import Tensor, apply
from dlcore.nn.linear import he_normal
from dlcore.nn.module import Buffer, Module
from dlcore.nn.weights import filled, normal
from dlcore.ops.conv import conv2d, conv_transpose2d, conv_window, transposed_window
from dlcore.ops.shape import Take, pad, stack
from dlcore.ops.window import Size, Window, check_images, pair


def _check_groups(in_channels: int, out_channels: int, groups: int) -> None:
    check_counts(in_channels=in_channels, out_channels=out_channels, groups=groups)
    if in_channels % groups or out_channels % groups:
        raise InputError(
            f"groups={groups} must divide both {in_channels} and {out_channels} channels"
        )


def _single(name: str, value: Any, least: int = 1) -> int:
    """PyTorch takes 3 or (3,)."""
    value = value[0] if isinstance(value, tuple | list) and len(value) == 1 else value
    check_counts(least, **{name: value})
    return int(value)


class Conv1d(Module):
    """(batch, length, in) -> (batch, length', out). The weight is (kernel, in / groups, out)."""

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
        _check_groups(in_channels, out_channels, groups)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = _single("kernel_size", kernel_size)
        self.stride, self.dilation = _single("stride", stride), _single("dilation", dilation)
        self.padding = padding if isinstance(padding, str) else _single("padding", padding, 0)
        conv_window(self.kernel_size, *self._in_two_axes())  # refuses bad settings now
        self.weight = he_normal((self.kernel_size, in_channels // groups, out_channels))
        self.bias = filled(out_channels) if bias else None

    def _in_two_axes(self) -> tuple[Size, Size | str, Size]:
        padding = self.padding if isinstance(self.padding, str) else (0, self.padding)
        return (1, self.stride), padding, (1, self.dilation)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 3 or x.shape[2] != self.in_channels:
            raise InputError(
                f"Conv1d takes (batch, length, {self.in_channels}), but got shape {x.shape}: "
                "channels go last, so for PyTorch's layout use x.transpose(0, 2, 1)"
            )
        rows = conv2d(x[:, None], self.weight[None], self.bias, *self._in_two_axes(), self.groups)
        return rows[:, 0]


class ConvTranspose2d(Module):
    """The transpose of `Conv2d`: each input pixel adds a scaled filter to the output.

    The weight is (kernel height, kernel width, out / groups, in): that of the `Conv2d` which
    leads back from this layer's output to its input.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        output_padding: Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Size = 1,
    ) -> None:
        _check_groups(in_channels, out_channels, groups)
        window = transposed_window(kernel_size, stride, padding, output_padding, dilation)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.output_padding, self.groups, self.dilation = output_padding, groups, dilation
        taps = max(math.prod(window.size) / math.prod(window.stride), 1)  # that reach one pixel
        shape = (*window.size, out_channels // groups, in_channels)
        self.weight = normal(shape, math.sqrt(2 * groups / (taps * in_channels)))
        self.bias = filled(out_channels) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        geometry = self.stride, self.padding, self.output_padding
        return conv_transpose2d(x, self.weight, self.bias, *geometry, self.groups, self.dilation)


class LocallyConnected2d(Module):
    """A convolution with no sharing: each output pixel has filters and biases of its own.

    The weight is (kernel height, kernel width, in, units) and the bias is (units,), where the
    units are the output's (height, width, out) in a row.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        input_size: Size,
        kernel_size: Size,
        stride: Size = 1,
        bias: bool = True,
    ) -> None:
        check_counts(in_channels=in_channels, out_channels=out_channels)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.input_size = pair("input_size", input_size)
        self.kernel_size, self.stride = pair("kernel_size", kernel_size), pair("stride", stride)
        self.output_size = Window(self.kernel_size, self.stride).output((1, *self.input_size, 1))
        units = math.prod(self.output_size) * out_channels
        self.weight = he_normal((*self.kernel_size, in_channels, units))
        self.bias = filled(units) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        check_images("LocallyConnected2d", x.shape, self.in_channels)
        if x.shape[1:3] != self.input_size:
            raise InputError(
                f"LocallyConnected2d has weights for images of {self.input_size}, but got shape "
                f"{x.shape}: change its input_size"
            )
        (height, width), (down, across) = self.output_size, self.stride
        rows, columns = map(range, self.kernel_size)
        x = stack([x[:, :, j : j + width * across : across][:, :, :width] for j in columns], 3)
        patches = stack([x[:, i : i + height * down : down][:, :height] for i in rows], 3)
        # Each patch is a group of channels, so it meets only its own filters.
        weight = self.weight.reshape(1, 1, -1, self.weight.shape[3])
        units = conv2d(patches.reshape(len(x), 1, 1, -1), weight, self.bias, groups=height * width)
        return units.reshape(len(x), height, width, self.out_channels)


class TableConv2d(Module):
    """A convolution in which output map j reads input map i only if `table[i][j]` is true.

    The weight is (kernel height, kernel width, connections), in the table's row order.
    """

    def __init__(
        self,
        table: Any,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        bias: bool = True,
    ) -> None:
        links = np.array(table, object)
        if links.ndim != 2 or not np.isin(links, (0, 1)).all() or not links.any():
            raise InputError(
                "the table must be a matrix of 0 and 1, with a row for each input map, a column "
                "for each output map and at least one connection"
            )
        links = links.astype(bool)
        size, count = conv_window(kernel_size, stride, padding, 1).size, int(links.sum())
        self.table = tuple(map(tuple, links.astype(int).tolist()))
        self.in_channels, self.out_channels = links.shape
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        fan_in = math.prod(size) * count / self.out_channels
        self.weight = normal((*size, count), math.sqrt(2 / fan_in))
        self.bias = filled(self.out_channels) if bias else None
        # Each connection's cell in the table, and each cell's connection, from 1.
        self.cells = Buffer.of(np.flatnonzero(links))
        self.connections = Buffer.of(links.cumsum() * links.ravel())

    def dense_weight(self) -> Tensor:
        """The weight of the `Conv2d` that does the same: zero where there is no connection."""
        filters = self.weight.reshape(-1, len(self.cells)).T
        with context.inference():
            spread = apply(Take(), pad(filters, [(1, 0), (0, 0)]), self.connections)
        spread = with_gradient(spread, [filters], lambda grad: [apply(Take(), grad, self.cells)])
        return spread.T.reshape(*self.weight.shape[:2], self.in_channels, self.out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return conv2d(x, self.dense_weight(), self.bias, self.stride, self.padding)
