"""Looking after the cache's folders: room, permission and turns."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dlcore.core.errors import InputError

SPARE_BYTES = 64 << 20  # left free for checkpoints


def check_room(folder: Path, needed: int, purpose: str) -> None:
    free = shutil.disk_usage(folder).free
    if needed + SPARE_BYTES > free:
        raise InputError(
            f"{purpose} needs {(needed + SPARE_BYTES) / 1e9:,.2f} GB of disk space in {folder}, "
            f"where {free / 1e9:,.2f} GB is free. Make room, or set DLCORE_CACHE to a larger disk"
        )


def is_writable(folder: Path) -> bool:
    """Make a folder if need be, and say whether files can be put in it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for other processes, which may be doing the same work. The lock dies with its holder."""
    from filelock import FileLock

    if not is_writable(path.parent):
        raise InputError(f"cannot write to {path.parent}; set DLCORE_CACHE to a writable folder")
    with FileLock(path):
        yield
