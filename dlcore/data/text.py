"""Text files, and tables as spreadsheets save them."""

from pathlib import Path

from dlcore.core.errors import InputError


def read_lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
