"""Pooling layers, on (batch, height, width, channels). The stride defaults to the kernel's size."""

from dlcore.core.tensor import Tensor
from dlcore.nn.module import Module
from dlcore.ops.pool import adaptive_avg_pool2d, avg_pool2d, max_pool2d, pool_window
from dlcore.ops.window import Size, pair


class MaxPool2d(Module):
    """The largest value in each window. Of equal values, the first gets the gradient."""

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        pool_window(kernel_size, stride, padding, dilation)  # refuses bad settings now
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.dilation, self.ceil_mode = dilation, ceil_mode

    def forward(self, x: Tensor) -> Tensor:
        return max_pool2d(
            x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        )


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
