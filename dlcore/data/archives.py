"""Unpacking zip and tar archives, whole or not at all, and never outside their folder."""

import lzma
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import IO, cast

from dlcore.core.errors import InputError
from dlcore.data.disk import check_room, locked

SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
MAX_MEMBERS = 20_000_000


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def unpack(archive: Path, folder: Path) -> Path:
    """Make `folder` of an archive's content, unless it is there already."""
    if folder.is_dir():
        return folder
    with locked(folder.with_name(f"{folder.name}.lock")):
        if not folder.is_dir():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                draft = Path(scratch, "draft")
                draft.mkdir()
                _extract(archive, draft)
                draft.rename(folder)
    return folder


def _extract(archive: Path, folder: Path) -> None:
    damage = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError)
    try:
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                members = ((item.filename, item.file_size, True) for item in zipped.infolist())
                _check(archive, folder, members)
                zipped.extractall(folder)
        else:
            with tarfile.open(archive) as tar:
                _check(archive, folder, ((m.name, m.size, m.isfile() or m.isdir()) for m in tar))
                for member in filter(tarfile.TarInfo.isfile, tar):
                    # Only the content: extractall's filters are missing before Python 3.11.4.
                    target = folder / member.name
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with target.open("wb") as file:
                        shutil.copyfileobj(cast(IO[bytes], tar.extractfile(member)), file)
    except (*damage, RuntimeError) as error:  # the last is for passwords and rare compressions
        cause = str(error).partition("\n")[0].rstrip(":")
        raise InputError(
            f"cannot unpack {archive} ({cause}); download it again, or unpack it yourself and "
            "pass the folder"
        ) from None


def _check(archive: Path, folder: Path, members: Iterable[tuple[str, int, bool]]) -> None:
    """Refuse, before anything is written, what would leave the folder or fill the disk."""
    total = checked = 0
    for count, (name, size, is_plain) in enumerate(members, 1):
        path = PureWindowsPath(name)  # which knows both kinds of slash, and drives
        if not is_plain or path.anchor or ".." in path.parts:
            raise InputError(
                f"{archive} holds {name!r}, which is a link or leads outside the archive's folder. "
                "If you trust it, unpack it yourself and pass the folder"
            )
        if count > MAX_MEMBERS:
            raise InputError(f"{archive} has over {MAX_MEMBERS:,} members; unpack it yourself")
        total += size
        if total > 2 * checked:  # as it goes, since a tar's next header lies behind this member
            check_room(folder, checked := total, f"unpacking {archive}")
    check_room(folder, total, f"unpacking {archive}")
