"""Contrast normalisation, which makes each image's brightness and contrast irrelevant."""

from dlcore.core.checks import check_counts, check_numbers
from dlcore.core.errors import InputError
from dlcore.core.tensor import Tensor
from dlcore.nn.module import Module
from dlcore.ops.matmul import as_floats
from dlcore.ops.pointwise import arange, exp, maximum, sqrt, where
from dlcore.ops.window import check_images


def _check_positive(**numbers: float) -> None:
    check_numbers(**numbers)
    for name, number in numbers.items():
        if number < 1e-18:  # its square must be above 0 in float32
            raise InputError(f"{name} must be above 0 (at least 1e-18), got {number}")


class GlobalContrastNorm(Module):
    """(x - mean) / max(deviation, eps), with the statistics of each whole sample."""

    def __init__(self, eps: float = 1e-4) -> None:
        _check_positive(eps=eps)
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        (x,) = as_floats("GlobalContrastNorm", x)
        if x.ndim < 2:
            raise InputError(f"GlobalContrastNorm takes (batch, ...), but got shape {x.shape}")
        rows = x.reshape(len(x), -1)
        centred = rows - rows.mean(1, keepdims=True)
        variance = (centred * centred).mean(1, keepdims=True)
        return (centred / sqrt(maximum(variance, self.eps**2))).reshape(x.shape)


class LocalContrastNorm(Module):
    """Subtract the local mean; divide by the local deviation, or by its mean if that is larger.

    As in Jarrett et al., 2009: both are weighted by a Gaussian window that spans all channels. At
    the edges, the part of the window that lies in the image has all of the weight.
    """

    def __init__(self, kernel_size: int = 9, sigma: float = 2.0, eps: float = 1e-4) -> None:
        check_counts(kernel_size=kernel_size)
        _check_positive(sigma=sigma, eps=eps)
        if kernel_size % 2 == 0:
            raise InputError(f"kernel_size must be odd, to have a centre, got {kernel_size}")
        self.kernel_size, self.sigma, self.eps = kernel_size, sigma, eps

    def _blur_rows(self, x: Tensor) -> Tensor:
        """Blur the last axis of (batch, a, b), and give (batch, b, a)."""
        places = arange(x.shape[2]).astype(x.dtype)
        gaps = abs(places[:, None] - places)
        weights = where(gaps <= self.kernel_size // 2, exp(-0.5 * (gaps / self.sigma) ** 2), 0)
        return (x @ (weights / weights.sum(0))).transpose(0, 2, 1)

    def _local_mean(self, x: Tensor) -> Tensor:
        return self._blur_rows(self._blur_rows(x.mean(3)))[..., None]

    def forward(self, x: Tensor) -> Tensor:
        (x,) = as_floats("LocalContrastNorm", x)
        check_images("LocalContrastNorm", x.shape)
        centred = x - self._local_mean(x)
        deviation = sqrt(maximum(self._local_mean(centred * centred), self.eps**2))
        return centred / maximum(deviation, deviation.mean((1, 2), keepdims=True))
