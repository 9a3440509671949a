"""A run's folder: choosing it, holding it against other runs, and writing its text files."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dlcore.core.errors import InputError
from dlcore.trainer.modelfile import MODEL_FILE
from dlcore.trainer.tensorfile import clear_drafts, replacing

RUNS = Path("runs")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.toml"
        self.classes = path / "classes.txt"
        self.metrics = path / "metrics.jsonl"
        self.model = path / MODEL_FILE
        self.checkpoint = path / "checkpoint.safetensors"
        self.lock = path / ".lock"
        self._written: set[Path] = set()  # text files that this process made

    def write_text(self, path: Path, text: str) -> None:
        if not path.exists():
            self._written.add(path)
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8", errors="backslashreplace")

    def write_metrics(self, history: Iterable[dict[str, Any]]) -> None:
        self.write_text(self.metrics, "".join(json.dumps(line) + "\n" for line in history))

    def check(self, resume: bool) -> None:
        """Refuse to overwrite a run, and clear away the half-written files of a killed one."""
        files = (self.config, self.metrics, self.model, self.checkpoint)
        if not resume and (found := [file.name for file in files if file.exists()]):
            raise InputError(
                f"{self.path} already holds a run ({', '.join(found)}): continue it with "
                "--resume, or choose another --out"
            )
        if self.model.exists() and not self.checkpoint.exists():
            raise InputError(
                f"{self.path} has a model but no checkpoint to resume from, and starting afresh "
                "would overwrite it: choose another --out"
            )
        for file in (*files, self.classes):
            clear_drafts(file)

    def withdraw(self) -> None:
        for path in self._written:
            path.unlink(missing_ok=True)


def _numbered(model: str | None) -> dict[Path, int]:
    pattern = re.compile(rf"{re.escape(model) if model else '.+'}-(\d+)")
    matches = {path: pattern.fullmatch(path.name) for path in RUNS.glob("*")}
    return {path: int(match[1]) for path, match in matches.items() if match}


def latest_run(model: str | None) -> Path | None:
    """The run in runs/ that was written to last, of this model or of any."""
    return max(_numbered(model), key=lambda path: path.stat().st_mtime_ns, default=None)


def _make(path: Path | None, model: str) -> tuple[Path, list[Path]]:
    """The folder, or a new runs/MODEL-N, and the folders that had to be made."""
    base = path or RUNS
    made = [folder for folder in (base, *base.parents) if not folder.exists()]
    base.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count(max(_numbered(model).values(), default=0) + 1)
    while path is None:
        with suppress(FileExistsError):  # another run took that number first
            (fresh := RUNS / f"{model}-{next(numbers)}").mkdir()
            path, made = fresh, [fresh, *made]
    return path, made


@contextmanager
def claimed(path: Path | None, model: str, resume: bool) -> Iterator[RunFolder]:
    """A folder for this run alone. The system drops the lock when the process dies.

    A run that fails before its first checkpoint leaves nothing, so it can simply be tried again.
    """
    from filelock import FileLock, Timeout

    try:
        path, made = _make(path, model)
        folder = RunFolder(path)
        lock = FileLock(folder.lock, timeout=0)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"another run is writing to {path}: wait for it to end, or choose another --out"
        ) from None
    except OSError as error:
        raise InputError(
            f"cannot use {path or RUNS} as a run's folder: {error.strerror}. Choose another --out"
        ) from None
    try:
        folder.check(resume)
        yield folder
    except BaseException:
        if not folder.checkpoint.exists():
            folder.withdraw()
            with suppress(OSError):
                folder.lock.unlink()
                for empty in made:
                    empty.rmdir()
        raise
    finally:
        lock.release()
