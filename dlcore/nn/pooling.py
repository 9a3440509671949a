"""Pooling layers, on (batch, height, width, channels). The stride defaults to the kernel's size."""

import math
from collections.abc import Sequence
from typing import Any

from dlcore.core.checks import check_counts, check_numbers
from dlcore.core.errors import InputError
from dlcore.core.tensor import Tensor
from dlcore.nn.module import Module
from dlcore.nn.weights import filled
from dlcore.ops.pointwise import where
from dlcore.ops.pool import (
    adaptive_avg_pool2d,
    avg_pool2d,
    max_pool2d_with_indices,
    max_unpool2d,
    pool_window,
)
from dlcore.ops.window import Size, check_images, pair


class MaxPool2d(Module):
    """The largest value in each window. Of equal values, the first gets the gradient.

    With `return_indices` it also gives each one's place in its window, for `MaxUnpool2d`.
    """

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        pool_window(kernel_size, stride, padding, dilation)  # refuses bad settings now
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.dilation, self.return_indices, self.ceil_mode = dilation, return_indices, ceil_mode

    def forward(self, x: Tensor) -> Any:
        both = max_pool2d_with_indices(
            x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        )
        return both if self.return_indices else both[0]


class MaxUnpool2d(Module):
    """Puts each value back where `MaxPool2d(return_indices=True)` found its window's maximum."""

    def __init__(self, kernel_size: Size, stride: Size | None = None, padding: Size = 0) -> None:
        pool_window(kernel_size, stride, padding)  # refuses bad settings now
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding

    def forward(
        self, x: Tensor, indices: Tensor, output_size: Sequence[int] | None = None
    ) -> Tensor:
        return max_unpool2d(x, indices, self.kernel_size, self.stride, self.padding, output_size)


class AvgPool2d(Module):
    """The mean of each window."""

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        pool_window(kernel_size, stride, padding)  # refuses bad settings now
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.ceil_mode, self.count_include_pad = ceil_mode, count_include_pad

    def forward(self, x: Tensor) -> Tensor:
        return avg_pool2d(
            x, self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad
        )


class AdaptiveAvgPool2d(Module):
    """Means over windows chosen so that the result is `output_size`, whatever the input's."""

    def __init__(self, output_size: Size) -> None:
        self.output_size = pair("output_size", output_size)

    def forward(self, x: Tensor) -> Tensor:
        return adaptive_avg_pool2d(x, self.output_size)


class LPPool2d(Module):
    """(the sum of x^p over each window)^(1/p). L2 pooling is `norm_type=2`.

    Where the sum is zero, so is the gradient.
    """

    def __init__(
        self,
        norm_type: float,
        kernel_size: Size,
        stride: Size | None = None,
        ceil_mode: bool = False,
    ) -> None:
        check_numbers(norm_type=norm_type)
        if not norm_type:
            raise InputError("norm_type must be above 0")
        pool_window(kernel_size, stride, 0)  # refuses bad settings now
        self.norm_type, self.kernel_size = norm_type, kernel_size
        self.stride, self.ceil_mode = stride, ceil_mode

    def forward(self, x: Tensor) -> Tensor:
        means = avg_pool2d(x**self.norm_type, self.kernel_size, self.stride, 0, self.ceil_mode)
        sums = means * math.prod(pair("kernel_size", self.kernel_size))
        return where(sums == 0, 0, where(sums == 0, 1, sums) ** (1 / self.norm_type))


class Subsampling2d(Module):
    """LeNet-5's pooling: each window's sum, times one weight and plus one bias for each map."""

    def __init__(
        self, num_features: int, kernel_size: Size = 2, stride: Size | None = None
    ) -> None:
        check_counts(num_features=num_features)
        self.area = math.prod(pool_window(kernel_size, stride, 0).size)
        self.num_features, self.kernel_size, self.stride = num_features, kernel_size, stride
        self.weight, self.bias = filled(num_features, 1 / self.area), filled(num_features)

    def forward(self, x: Tensor) -> Tensor:
        check_images("Subsampling2d", x.shape, self.num_features)
        return avg_pool2d(x, self.kernel_size, self.stride) * (self.weight * self.area) + self.bias
