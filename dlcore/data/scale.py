"""Whether images are on the scale that a model knows, judged from a sample of their pixels."""

import math

import numpy as np

from dlcore.core.errors import InputError
from dlcore.core.spec import FLOAT32, UINT8
from dlcore.data.arrays import ArraySplit
from dlcore.data.augment import Preprocessing, sample_colors
from dlcore.data.dataset import Pixels, Split

ANY_RANGE = (-math.inf, math.inf)  # a `float_range` for a model that does not say what it takes
MAX_SCALED = 8  # standardised pixels stay below this
MARGIN = 0.25  # of the training images' range, by which others may pass it
MAX_OUTLIERS = 0.05  # the share of pixels that may pass even that
DARK, LIGHT = 0.35, 0.65  # mean brightness


def is_unscaled(split: Split) -> bool:
    """Whether these are floats too large for a recipe's rate, such as 0 to 255."""
    if not isinstance(split, ArraySplit) or split.dtype != FLOAT32 or split.size is None:
        return False
    colors = sample_colors(split.pixels(split.size, split.channels), split.channels)
    return bool(abs(colors).max() > MAX_SCALED)


def is_unit(low: float, high: float) -> bool:
    return low > -0.01 and high < 1.01


def _fits(colors: np.ndarray, low: float, high: float) -> bool:
    """Whether floats could come from a set that ranged from `low` to `high`."""
    if low >= 0 and 128 < high < 256 and is_unit(colors.min(), colors.max()) and colors.any():
        return False  # these were divided by 255, and those were not
    margin = MARGIN * (high - low)
    return bool(np.mean((colors < low - margin) | (colors > high + margin)) <= MAX_OUTLIERS)


def check_scale(wanted: Preprocessing, pixels: Pixels) -> None:
    """Refuse images on another scale than those that the model was trained on."""
    trained = wanted.float_range
    if trained == ANY_RANGE or (pixels.dtype == UINT8 and is_unit(*trained or (0, 1))):
        return
    found = "8-bit pixels"
    if pixels.dtype != UINT8:
        colors = sample_colors(pixels, wanted.channels)
        if _fits(colors, *trained) if trained else is_unit(colors.min(), colors.max()):
            return
        found = f"floats from {colors.min():.3g} to {colors.max():.3g}"
    if trained is None:
        raise InputError(
            f"the model was trained on 8-bit pixels, but these are {found}: pass uint8, or floats "
            "from 0 to 1"
        )
    raise InputError(
        f"the model was trained on floats from {trained[0]:.3g} to {trained[1]:.3g}, so it cannot "
        f"take {found}: pass arrays that are scaled in the same way"
    )


def brightness(colors: np.ndarray) -> float | None:
    """The mean of grey pixels from 0 to 1. None for any others."""
    is_known = colors.shape[1] == 1 and is_unit(colors.min(), colors.max())
    return round(float(colors.mean()), 2) if is_known else None


def if_inverted(wanted: Preprocessing, pixels: Pixels) -> list[str]:
    """A note for ink on paper that meets a model of MNIST's white on black, or the reverse."""
    trained = wanted.brightness
    if trained is None or (found := brightness(sample_colors(pixels, 1))) is None:
        return []
    if not (min(trained, found) < DARK and max(trained, found) > LIGHT):
        return []
    these, those = ("light", "dark") if found > trained else ("dark", "light")
    return [
        f"these images are mostly {these}, but the model was trained on {those} ones. If ink and "
        "background are swapped, the labels are wrong: invert the images"
    ]
