"""Images that come as files.

Each file is decoded once, by `pixels`, as only then is the size known. Before that, `screen` reads
each file's bytes: that gives the checksum behind the cache and the fingerprint, and finds the
empty, cut-off and mistaken files. Its findings are kept until a file's size or times change.
"""

import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from dlcore.backends.cache import cache_folder, store
from dlcore.core.errors import InputError
from dlcore.core.spec import ceil_div
from dlcore.data.dataset import Pixels, Split, digests
from dlcore.data.decoded import VERSION, decode_all, find
from dlcore.data.images import UnreadableError, check_format, screened_bytes
from dlcore.data.parallel import for_each_file

# Training stops when the unreadable files pass both.
MAX_UNREADABLE_FILES = 5
MAX_UNREADABLE_SHARE = 0.01
GLANCE = 16  # images
NEARLY_BLACK = 16  # of 255: the white of 12 bits in a 16-bit file


def too_many(faulty: int, total: int) -> bool:
    return faulty > max(MAX_UNREADABLE_FILES, MAX_UNREADABLE_SHARE * total)


class LeftOut:
    """The unreadable files of a data set, which its splits share."""

    def __init__(self, total: int, strict: bool) -> None:
        self.total, self.strict = total, strict
        self.reasons: dict[str, str] = {}

    def lines(self) -> list[str]:
        if not self.reasons:
            return []
        return [*self._each(), f"left out {self._count()}"]

    def check(self) -> None:
        count = len(self.reasons)
        if count == self.total or (self.strict and too_many(count, self.total)):
            verdict = f"found {self._count()}, too many to go on without; replace or remove them:"
            raise InputError("\n".join([verdict, *self._each()]))

    def _count(self) -> str:
        count = len(self.reasons)
        return f"{count:,} unreadable file{'s' * (count != 1)} of {self.total:,}"

    def _each(self) -> list[str]:
        return [f"cannot read {path}: {reason}" for path, reason in self.reasons.items()]


class FileSplit(Split):
    channels = 3
    size = None
    is_photos = True

    def __init__(self, paths: list[str], root: Path | None) -> None:
        """`paths` are all of those under `root`. With no root, nothing is cached for later runs."""
        super().__init__(len(paths))
        self._paths, self._root = paths, root
        self._checksums = np.zeros(len(paths), "<u8")  # length and CRC
        self._stamps = np.zeros(len(paths), "<u8")  # of the files when those were taken
        self._left_out = LeftOut(len(paths), strict=False)
        self._fingerprint: str | None = None
        self._remarks: list[str] = []
        self._cwd = str(Path.cwd())  # relative paths must outlast a change of directory

    @property
    def names(self) -> list[str]:
        return [self._paths[row] for row in self._rows.tolist()]

    @property
    def notes(self) -> list[str]:
        return self._left_out.lines() + self._remarks

    def pixels(self, size: tuple[int, int], channels: int) -> Pixels:
        check_format(size, channels)
        self.screen(self._left_out)  # files may have changed since they were loaded
        keys = digests(map(str, self._identities())) ^ self._checksums[self._rows]
        shape, max_rows = (size[0], size[1], channels), 2 * len(self._paths)
        pixels, faults = decode_all(self._located(), keys, shape, self._home(), max_rows)
        if faults:
            self._fingerprint = self.fingerprint()
            self._leave_out(faults)
        self._left_out.check()
        self._remarks = _if_dark(pixels)
        return pixels

    def subset(self, indices: Any) -> Self:
        part = super().subset(indices)
        part._fingerprint = None
        return part

    def fingerprint(self) -> str:
        return self._fingerprint or super().fingerprint()

    def screen(self, left_out: LeftOut) -> np.ndarray:
        """Leave out the files that are plainly unreadable, and return the mask of the others."""
        self._left_out = left_out
        paths = self._located()
        stamps = digests(map(stamp, paths))
        changed = np.flatnonzero(stamps != self._stamps[self._rows])
        if len(changed) == 0:
            return np.ones(len(self), bool)
        known = self._recall()
        places = find(stamps[changed], known[:, 0])
        self._checksums[self._rows[changed[places >= 0]]] = known[places[places >= 0], 1]
        new, faults = changed[places < 0].tolist(), {}
        for i, result in zip(new, for_each_file(_checksum, [paths[i] for i in new], "checking")):
            if isinstance(result, UnreadableError):
                faults[i] = result.reason
            else:
                self._checksums[self._rows[i]] = result
        if good := [i for i in new if i not in faults]:
            learnt = np.stack([stamps[good], self._checksums[self._rows[good]]], axis=1)
            self._remember(np.concatenate([known, learnt]))
        self._stamps[self._rows] = stamps
        self._stamps[self._rows[list(faults)]] = 0
        self._fingerprint = None
        return self._leave_out(faults)

    def _leave_out(self, faults: dict[int, str]) -> np.ndarray:
        self._left_out.reasons |= {self._paths[self._rows[i]]: why for i, why in faults.items()}
        kept = np.ones(len(self), bool)
        kept[list(faults)] = False
        self._keep(kept)
        return kept

    def _home(self) -> Path | None:
        if self._root is None:
            return None
        root = Path(self._cwd, self._root).resolve()
        return cache_folder("images") / f"{root.name[:40]}-{digests([str(root)])[0]:016x}"

    def _recall(self) -> np.ndarray:
        """Rows of (stamp, checksum) from earlier runs."""
        home = self._home()
        try:
            content = (home / f"v{VERSION}.screened").read_bytes() if home else b""
        except OSError:
            content = b""
        return np.frombuffer(content, "<u8", len(content) // 16 * 2).reshape(-1, 2)

    def _remember(self, known: np.ndarray) -> None:
        if home := self._home():
            store(home / f"v{VERSION}.screened", known[-2 * len(self._paths) :].tobytes())

    def _located(self) -> list[str]:
        return [os.path.join(self._cwd, name) for name in self.names]  # noqa: PTH118 (for speed)

    def _identities(self) -> Iterable[object]:
        prefix = f"{self._root}{os.sep}"
        return (name.removeprefix(prefix).replace(os.sep, "/") for name in self.names)

    def _content(self) -> Iterator[bytes]:
        yield self._checksums[self._rows].tobytes()


def screen(splits: list[Split], strict: bool) -> list[np.ndarray]:
    """Leave the plainly unreadable files out of each split, and return masks of what stayed."""
    left_out = LeftOut(sum(map(len, splits)), strict)
    masks = [
        split.screen(left_out) if isinstance(split, FileSplit) else np.ones(len(split), bool)
        for split in splits
    ]
    left_out.check()
    return masks


def _if_dark(pixels: Pixels) -> list[str]:
    """Cameras and scanners put 10 or 12 bits in 16-bit files, and do not say so."""
    if not len(pixels) or pixels[:: ceil_div(len(pixels), GLANCE)].max() > NEARLY_BLACK:
        return []
    return [
        "the images are nearly black. If they are 16-bit files that use few of those bits, "
        "scale them up to 65,535 first"
    ]


def stamp(path: str) -> str:
    """What changes when a file does, even if a copy keeps its size and modification time."""
    try:
        status = os.stat(path)  # noqa: PTH116 (for speed)
    except OSError:
        return path  # reading it will say what is wrong
    return f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _checksum(path: str) -> int:
    content = screened_bytes(path)
    return len(content) << 32 | zlib.crc32(content)
