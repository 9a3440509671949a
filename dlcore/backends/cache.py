"""Where dlcore keeps what it can rebuild: compiled kernels, decoded images, downloads."""

import os
import tempfile
from pathlib import Path

import platformdirs


def cache_folder(name: str) -> Path:
    """A subfolder of $DLCORE_CACHE, or of the user's cache. It may not exist, or be read-only."""
    return Path(os.environ.get("DLCORE_CACHE") or platformdirs.user_cache_dir("dlcore")) / name


def store(path: Path, content: bytes) -> None:
    """Write a cache file whole or not at all. A cache that cannot be written only costs time."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(content)
            draft.replace(path)
    except OSError:
        pass
