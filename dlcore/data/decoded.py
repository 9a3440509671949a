"""The memory-mapped cache of decoded images.

A cache is two files that only grow: rows of pixels, and a key for each row that stands for an image
file's path and content. So subsets share it, only new and changed images are decoded, and an
interrupted run carries on where it stopped. A key is written only once its row is on the disk.
"""

import math
import mmap
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dlcore.core.errors import InputError
from dlcore.data.arrays import Rows
from dlcore.data.disk import check_room, is_writable, locked
from dlcore.data.images import UnreadableError, fit_bytes
from dlcore.data.parallel import for_each_file

VERSION = 1  # of the layout and of the way that pixels are made
COMMIT_BYTES = 16 << 20
RESIDENT_BYTES = 64 << 20


class MappedRows(Rows):
    """Rows of a cache. Pages that were read go back to the system, so memory stays flat."""

    def __init__(self, file: BinaryIO, shape: tuple[int, ...], rows: np.ndarray) -> None:
        length = (rows.max() + 1) * math.prod(shape)
        self._map = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ)
        super().__init__(np.frombuffer(self._map, np.uint8).reshape(-1, *shape), rows)

    def __getitem__(self, rows: Any) -> np.ndarray:
        batch = super().__getitem__(rows)
        if len(self._map) > RESIDENT_BYTES and hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)
        return batch


def decode_all(
    paths: list[str],
    keys: np.ndarray,
    shape: tuple[int, int, int],
    folder: Path | None,
    max_rows: int,
) -> tuple[Rows, dict[int, str]]:
    """The pixels of the readable files, and by index why each of the others is not.

    With no `folder`, or one that is read-only, the cache is temporary. One that has passed
    `max_rows` is mostly of files that are gone, and starts again.
    """
    with _opened(folder, shape, max_rows) as cache:
        distinct = np.sort(np.unique(keys, return_index=True)[1])
        missing = distinct[find(keys[distinct], cache.keys()) < 0]
        faults = cache.append([paths[i] for i in missing], keys[missing])
        rows = find(keys, cache.keys())
        good = rows[rows >= 0]
        empty = Rows(np.empty((0, *shape), np.uint8), good)
        pixels = MappedRows(cache.pixels, shape, good) if len(good) else empty
    reasons = {keys[missing[i]]: reason for i, reason in faults.items()}
    return pixels, {int(i): reasons[keys[i]] for i in np.flatnonzero(rows < 0)}


def find(wanted: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Where each wanted key is among `keys`, or -1."""
    if len(keys) == 0:
        return np.full(len(wanted), -1)
    order = keys.argsort()
    rows = order[keys[order].searchsorted(wanted).clip(max=len(keys) - 1)]
    return np.where(keys[rows] == wanted, rows, -1)


class _Cache:
    def __init__(
        self, pixels: BinaryIO, index: BinaryIO, shape: tuple[int, int, int], folder: Path
    ) -> None:
        self.pixels, self.index, self.shape, self.folder = pixels, index, shape, folder
        self.row_bytes = math.prod(shape)

    def keys(self) -> np.ndarray:
        """The keys of the rows that are whole."""
        self.index.seek(0)
        content = self.index.read()
        count = min(len(content) // 8, self.pixels.seek(0, os.SEEK_END) // self.row_bytes)
        return np.frombuffer(content, "<u8", count)

    def append(self, paths: list[str], keys: np.ndarray) -> dict[int, str]:
        if not paths:
            return {}
        count = len(self.keys())
        for file, width in ((self.index, 8), (self.pixels, self.row_bytes)):
            if file.seek(0, os.SEEK_END) > count * width:  # left by a process that was killed
                file.truncate(file.seek(count * width))
        check_room(self.folder, len(paths) * self.row_bytes, f"decoding {len(paths):,} images")
        faults: dict[int, str] = {}
        written: list[int] = []
        commits = []
        with ThreadPoolExecutor(1) as committer:  # so that decoding does not wait for the disk
            try:
                for i, row in enumerate(for_each_file(self._decode, paths, "decoding")):
                    if isinstance(row, UnreadableError):
                        faults[i] = row.reason
                        continue
                    self.pixels.write(row)
                    written.append(i)
                    if len(written) * self.row_bytes >= COMMIT_BYTES:
                        commits.append(committer.submit(self._commit, count, keys[written]))
                        count, written = count + len(written), []
            finally:
                commits.append(committer.submit(self._commit, count, keys[written]))
        for commit in commits:
            commit.result()
        return faults

    def _decode(self, path: str) -> bytes:
        return fit_bytes(path, self.shape[:2], self.shape[2])

    def _commit(self, first_row: int, keys: np.ndarray) -> None:
        if self.index.seek(0, os.SEEK_END) != 8 * first_row:
            return  # an earlier commit failed, so these keys would stand for other rows
        self.pixels.flush()
        os.fsync(self.pixels.fileno())
        self.index.write(keys.tobytes())
        self.index.flush()


@contextmanager
def _opened(folder: Path | None, shape: tuple[int, int, int], max_rows: int) -> Iterator[_Cache]:
    """The cache, for this process alone: another that wants it waits, and then finds it filled."""
    name = f"v{VERSION}-" + "x".join(map(str, shape))
    files: list[Any]
    try:
        with ExitStack() as stack:
            if folder is not None and is_writable(folder):
                stack.enter_context(locked(folder / f"{name}.lock"))
                pixels, index = folder / f"{name}.pixels", folder / f"{name}.keys"
                if index.exists() and index.stat().st_size > 8 * max_rows:
                    index.unlink()
                if not index.exists():
                    pixels.unlink(missing_ok=True)  # a run that has it mapped keeps the old one
                files = [stack.enter_context(path.open("a+b")) for path in (pixels, index)]
            else:
                folder = Path(tempfile.gettempdir())
                files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(2)]
            yield _Cache(files[0], files[1], shape, folder)
    except OSError as error:
        raise InputError(
            f"cannot write decoded images to {folder}: {error.strerror}. Make room, or set "
            "DLCORE_CACHE to another folder"
        ) from None
