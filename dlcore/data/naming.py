"""What the names of files, folders and columns say, and how messages list them."""

import os
import re
from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path

ROLES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "eval"], "val"),
    **dict.fromkeys(["test", "testing", "t10k"], "test"),
}
# What operating systems, file servers and archivers leave behind, besides names with a dot first.
LITTER = {
    *("__macosx", "__pycache__", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "@eadir"),
    *("$recycle.bin", "#recycle", "system volume information", "lost+found", "pax_global_header"),
}


def words(name: str) -> list[str]:
    """The lower-case words of "trainLabels.csv" or "X_TRAIN"."""
    return re.findall(r"t10k|[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def role_of(name: str) -> str | None:
    """Whether a name says "train", "val" or "test". None if it says none, or several."""
    roles = {ROLES[word] for word in words(name) if word in ROLES}
    return roles.pop() if len(roles) == 1 else None


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """What a folder holds, by name and without litter."""
    with os.scandir(folder) as found:
        return sorted((item for item in found if not _is_litter(item.name)), key=attrgetter("name"))


def files_in(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in entries(folder) if entry.is_file()]


def folders_in(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in entries(folder) if entry.is_dir()]


def _is_litter(name: str) -> bool:
    name = name.lower()
    return (
        name in LITTER
        or name.startswith((".", "~$", "paxheader"))
        or name.endswith(("~", "zone.identifier"))
    )


def some(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, for a message."""
    texts = [str(item) for item in items]
    more = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more
