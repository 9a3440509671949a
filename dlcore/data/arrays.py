"""Images that come as one array: in memory, or from IDX, .npz, CSV or CIFAR files."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from dlcore.core.errors import InputError
from dlcore.core.tensor import Tensor
from dlcore.data.dataset import Part, Pixels, Split
from dlcore.data.images import pillow_pixels
from dlcore.data.naming import some

MAX_ARRAY_BYTES = 64 << 30  # that a file may unpack to
MAX_DEFLATE_RATIO = 1032  # the format's own bound, which exposes a header that claims too much
CHUNK_BYTES = 1 << 22


class Rows:
    """Some rows of an array, read on demand, so that a memory-mapped array stays on disk."""

    def __init__(self, array: np.ndarray, rows: np.ndarray) -> None:
        self._array, self._rows = array, rows
        self.shape = (len(rows), *array.shape[1:])
        self.dtype = array.dtype

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: Any) -> np.ndarray:
        return np.ascontiguousarray(self._array[self._rows[rows]])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


class ArraySplit(Split):
    def __init__(self, images: np.ndarray, origin: str, is_photos: bool = False) -> None:
        super().__init__(len(images))
        self._images = images
        self._origins = [(origin, len(images))]
        self.size = images.shape[1], images.shape[2]
        self.channels = images.shape[3]
        self.dtype = images.dtype
        self.is_photos = is_photos

    @property
    def names(self) -> list[str]:
        names = [f"{origin}[{row}]" for origin, count in self._origins for row in range(count)]
        return [names[row] for row in self._rows.tolist()]

    def pixels(self, size: tuple[int, int], channels: int) -> Pixels:
        return self._in_order()

    def _in_order(self) -> Pixels:
        images = self._images
        is_whole = np.array_equal(self._rows, np.arange(len(images)))
        return images if is_whole and images.flags.c_contiguous else Rows(images, self._rows)

    def _identities(self) -> Iterable[object]:
        return self._rows.tolist()

    def _content(self) -> Iterator[bytes | memoryview]:
        yield f"{self._images.shape[1:]} {self.dtype}".encode()
        step = max(1, CHUNK_BYTES // self._images[0].nbytes)
        images = self._in_order()
        for start in range(0, len(self), step):
            yield images[start : start + step].data


def array_part(images: Any, labels: Any, origin: str, is_photos: bool = False) -> Part:
    """Check a pair of arrays. `origin` names them in messages."""
    images = _as_pixels(_as_nhwc(_as_array(images, origin), origin), origin)
    return labelled_part(ArraySplit(images, origin, is_photos), labels, origin)


def labelled_part(split: Split, labels: Any, origin: str) -> Part:
    if labels is None:
        return Part(split, None)
    labels = _as_labels(_as_array(labels, origin), origin)
    if len(labels) != len(split):
        raise InputError(
            f"{origin}: {len(split):,} images but {len(labels):,} labels; give one each"
        )
    return Part(split, labels)


def join(splits: list[ArraySplit]) -> ArraySplit:
    """Whole splits, one after another."""
    if len(splits) == 1:
        return splits[0]
    if len({(split.size, split.channels, split.dtype) for split in splits}) > 1:
        origins = some(origin for split in splits for origin, _ in split._origins)
        raise InputError(f"the images of {origins} differ in size or type; give one at a time")
    joined = ArraySplit(
        np.concatenate([split._images for split in splits]), "", splits[0].is_photos
    )
    joined._origins = [origin for split in splits for origin in split._origins]
    return joined


def check_claim(claimed: int, origin: object) -> None:
    """Refuse a header's size before allocating it."""
    if claimed > MAX_ARRAY_BYTES:
        raise InputError(
            f"{origin} holds {claimed:,} bytes, over the limit of {MAX_ARRAY_BYTES >> 30} GiB. "
            "Save it with np.save, and pass (np.load(path, mmap_mode='r'), labels)"
        )


def _as_array(value: Any, origin: str) -> np.ndarray:
    if isinstance(value, Tensor):
        return value.numpy()
    if isinstance(value, list | tuple):
        value = [_of_pillow(item) if hasattr(item, "getexif") else item for item in value]
    try:
        is_cupy = hasattr(value, "__cuda_array_interface__") and hasattr(value, "get")
        return np.asarray(value.get() if is_cupy else value)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{origin}: the images and the labels must each make one array, so give every image "
            f"the same size ({error})"
        ) from None


def _of_pillow(image: Any) -> np.ndarray:
    """NumPy alone would take a palette's indices for pixels."""
    pixels = pillow_pixels(image)
    return pixels[..., :1] if image.mode in ("1", "L") else pixels


def _as_nhwc(images: np.ndarray, origin: str) -> np.ndarray:
    shape = images.shape
    if images.size == 0:
        raise InputError(f"{origin} holds no images: its shape is {shape}")
    if images.ndim == 2 and (side := math.isqrt(shape[1])) ** 2 == shape[1]:
        return images.reshape(-1, side, side, 1)
    if images.ndim == 3:
        return images[..., None]
    if images.ndim != 4:
        raise InputError(
            f"{origin}: images of shape {shape} cannot be used; reshape them to (count, height, "
            "width) or (count, height, width, channels)"
        )
    if shape[1] in (1, 3) and shape[3] > 4:
        raise InputError(
            f"{origin}: images of shape {shape} seem to be NCHW, but dlcore takes NHWC; pass "
            "images.transpose(0, 2, 3, 1)"
        )
    return images


def _as_pixels(images: np.ndarray, origin: str) -> np.ndarray:
    kind = images.dtype.kind
    if kind == "b" or (kind in "iu" and _is_black_and_white(images)):
        return images.astype(np.uint8) * np.uint8(255)
    if images.dtype == np.uint8:
        return images
    if kind not in "iuf":
        raise InputError(f"{origin}: images must be numbers, but their dtype is {images.dtype}")
    low, high = float(images.min()), float(images.max())
    if kind == "f":
        if not max(-low, high) <= float(np.finfo(np.float32).max):
            raise InputError(f"{origin}: the images hold NaN or infinity; remove or replace those")
        return images.astype(np.float32, copy=False)
    if low < 0 or high > 255:
        raise InputError(
            f"{origin}: whole-number pixels must be 0 to 255, but these are {low:.0f} to "
            f"{high:.0f}; scale them to floats from 0 to 1"
        )
    return images.astype(np.uint8)


def _is_black_and_white(images: np.ndarray) -> bool:
    """Whether all are 0 or 1. It stops at the first that is not, so a mapped file stays unread."""
    step = max(1, CHUNK_BYTES // images[0].nbytes)
    chunks = (images[start : start + step] for start in range(0, len(images), step))
    return all(chunk.max() <= 1 and chunk.min() >= 0 for chunk in chunks)


def _as_labels(labels: np.ndarray, origin: str) -> np.ndarray:
    """One whole number or name a sample."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and _is_one_hot(labels):
        labels = labels.argmax(axis=1)
    if labels.ndim != 1:
        raise InputError(
            f"{origin}: labels of shape {labels.shape} are not one-hot; give one class number or "
            "name for each image"
        )
    if labels.dtype.kind == "O":  # as pandas keeps text, with None or NaN for a gap
        if not all(isinstance(label, str | int | np.integer) for label in labels):
            raise InputError(f"{origin}: some labels are missing; give each a number or a name")
        labels = np.array(labels.tolist())
    if labels.dtype.kind == "S":
        return np.char.decode(labels, "utf-8", "backslashreplace")
    if labels.dtype.kind == "U":
        return labels
    if labels.dtype.kind not in "biuf":
        raise InputError(f"{origin}: labels must be whole numbers or names, not {labels.dtype}")
    wrong = np.flatnonzero(~np.isfinite(labels) | (labels != np.floor(labels)))
    if len(wrong):
        raise InputError(
            f"{origin}: label {wrong[0]} is {labels[wrong[0]]}, but a label must be a whole number "
            "or a name"
        )
    return labels.astype(np.int64)


def _is_one_hot(labels: np.ndarray) -> bool:
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all())
