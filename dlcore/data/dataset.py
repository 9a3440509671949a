"""What `load` returns: a Dataset of Splits."""

import copy
import hashlib
import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np

from dlcore.core.errors import InputError
from dlcore.data.gallery import gallery
from dlcore.data.images import read_image
from dlcore.data.naming import some

SHOWN_NOTES = 10


class Pixels(Protocol):
    """Images as (count, height, width, channels). An array of rows indexes a batch."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Any, /) -> np.ndarray: ...


class Split(ABC):
    """Samples in a fixed order. `labels` index `classes`; both are None if they are unknown."""

    channels: int
    size: tuple[int, int] | None  # (height, width); None for image files, whose sizes differ
    is_photos: bool  # whether crops and flips suit the images

    def __init__(self, count: int) -> None:
        self.labels: np.ndarray | None = None
        self.classes: list[str] | None = None
        self._rows = np.arange(count)  # subsets share their source, and differ in these

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int | slice) -> Any:
        """One (image, label), the image at its own size. A slice gives a smaller Split."""
        if isinstance(index, slice):
            return self.subset(index)
        one = self.subset([operator.index(index)])
        image = one.arrays()[0][0] if one.size else read_image(one.names[0])
        return image, None if one.labels is None else int(one.labels[0])

    def __repr__(self) -> str:
        return f"<Split of {len(self):,} images>"

    def _repr_html_(self) -> str:
        return gallery(self, [f"{len(self):,} images"])

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """A path or a row's name for each sample."""

    @property
    def notes(self) -> list[str]:
        """Lines to show the user about samples that were left out."""
        return []

    @abstractmethod
    def pixels(self, size: tuple[int, int], channels: int) -> Pixels:
        """The images: arrays at their own size and channels, image files at those asked for.

        Call it before reading `len`, `labels` and `names`: a file with damage that only decoding
        reveals leaves this split here, and is named in `notes`.
        """

    def arrays(self, size: int | tuple[int, int] | None = None) -> tuple[np.ndarray, Any]:
        """Copies of (images, labels), with images as (count, height, width, channels).

        Image files need a `size`, to which each is scaled and cropped. Arrays keep their own.
        """
        wanted = self.size if size is None else (size, size) if isinstance(size, int) else size
        if wanted is None:
            raise InputError("image files differ in size: choose one, as in .arrays(64)")
        if self.size not in (None, wanted):
            raise InputError(f"these images are arrays of {self.size}: call .arrays() with no size")
        pixels = self.pixels(wanted, self.channels)
        return pixels[np.arange(len(pixels))], copy.copy(self.labels)

    def subset(self, indices: Any) -> Self:
        """The samples that an array of indices, a mask or a slice picks."""
        if not isinstance(indices, slice) and len(indices) == 0:
            indices = slice(0)
        part = copy.copy(self)
        part._keep(indices)
        return part

    def hold_out(self, fraction: float) -> tuple[Self, Self]:
        """(the rest, `fraction` of each class), the same on every run and machine."""
        held = self.held_out(fraction)
        return self.subset(~held), self.subset(held)

    def held_out(self, fraction: float) -> np.ndarray:
        """The mask behind `hold_out`. A class of two or more has a sample on each side."""
        if self.labels is None:
            raise InputError("samples without labels cannot be split by class")
        counts = np.bincount(self.labels)
        wanted = np.minimum(np.maximum(np.round(counts * fraction), 1), counts - 1)
        return self.ranks("held out") < wanted[self.labels]

    def ranks(self, purpose: str) -> np.ndarray:
        """Each sample's place in a shuffle of its class, which other samples hardly disturb."""
        assert self.labels is not None
        draws = digests(f"{purpose} {identity}" for identity in self._identities())
        order = np.lexsort((draws, self.labels))
        ranks = np.empty(len(self), np.int64)
        ranks[order] = np.arange(len(self)) - self.labels[order].searchsorted(self.labels[order])
        return ranks

    def fingerprint(self) -> str:
        """A digest of the images and labels. Moving or copying their files does not change it."""
        digest = hashlib.sha256(b"" if self.labels is None else self.labels.tobytes())
        for chunk in self._content():
            digest.update(chunk)
        return digest.hexdigest()[:32]

    def _keep(self, indices: Any) -> None:
        self._rows = self._rows[indices]
        self.labels = None if self.labels is None else self.labels[indices]

    @abstractmethod
    def _identities(self) -> Iterable[object]:
        """What tells the samples apart, wherever their source is kept."""

    @abstractmethod
    def _content(self) -> Iterable[bytes | memoryview]: ...


@dataclass(frozen=True)
class Dataset:
    train: Split
    val: Split
    classes: list[str]
    source: str  # where it came from, in words
    val_is_test: bool = False  # `val` is a published test set, so nothing should be tuned on it
    whole: Split | None = None  # every sample, where `load` itself held `val` out
    remarks: list[str] = field(default_factory=list)

    @property
    def description(self) -> str:
        role = "test" if self.val_is_test else "validation" if self.whole is None else "held-out"
        return (
            f"{self.source}: {len(self.train):,} training and {len(self.val):,} {role} images "
            f"in {len(self.classes):,} classes"
        )

    @property
    def notes(self) -> list[str]:
        """Lines to show the user, such as the files that were left out."""
        assert self.train.labels is not None
        counts = np.bincount(self.train.labels, minlength=len(self.classes))
        lacking = [name for name, count in zip(self.classes, counts) if not count]
        unseen = [f"no training image is left of the class {some(lacking)}"] if lacking else []
        return list(dict.fromkeys(self.remarks + self.train.notes + self.val.notes + unseen))

    def __repr__(self) -> str:
        return f"<Dataset {self.description}>"

    def _repr_html_(self) -> str:
        return gallery(self.train, [self.description, *self.notes[:SHOWN_NOTES]])


@dataclass
class Part:
    """Samples as a reader finds them, with a name or number for each one's class if it has any."""

    split: Split
    labels: np.ndarray | None


@dataclass
class Found:
    """A reader's result: its parts by role, which is "train", "val", "test" or None."""

    parts: dict[str | None, Part]
    remarks: list[str] = field(default_factory=list)
    classes: list[str] | None = None  # where their order is settled already


def digests(texts: Iterable[str]) -> np.ndarray:
    """A 64-bit hash of each text, the same in every process."""
    hashes = (hashlib.blake2b(os.fsencode(text), digest_size=8).digest() for text in texts)
    return np.frombuffer(b"".join(hashes), "<u8")
