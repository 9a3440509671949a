"""safetensors files that are written whole or not at all, with a version and a checksum.

The header's one metadata entry, "dlcore", is a JSON object: "format", "checksum" and whatever the
writer adds. The checksum is a SHA-256 of the rest of that object and of every array.
"""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from dlcore.core.errors import InputError

FORMAT = 1
DRAFT = ".draft"
PICKLES = (".pt", ".pth", ".pkl", ".pickle", ".ckpt", ".bin")


def clear_drafts(path: Path) -> None:
    """Remove what a process that was killed while writing `path` left beside it."""
    for folder in path.parent.glob(f".{path.name}.*{DRAFT}"):
        shutil.rmtree(folder)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` once all of it is on the disk."""
    try:
        # A folder, since safetensors makes a temporary file of its own, with a private mode.
        with tempfile.TemporaryDirectory(DRAFT, f".{path.name}.", path.parent) as folder:
            draft = Path(folder, path.name)
            draft.touch()
            mode = draft.stat().st_mode
            yield draft
            draft.chmod(mode)
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(path)
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"cannot write {path}: {reason}. Any earlier version of it is unharmed: "
            "make room, or choose another place"
        ) from None


def _checksum(arrays: Mapping[str, np.ndarray], about: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(about, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.data)
    return digest.hexdigest()


def write(path: Path, arrays: Mapping[str, np.ndarray], about: Mapping[str, Any]) -> None:
    # safetensors copies an array's memory as it lies, whatever its strides.
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    about = {"format": FORMAT, **about}
    header = json.dumps({**about, "checksum": _checksum(arrays, about)})
    with replacing(path) as draft:
        save_file(arrays, draft, {"dlcore": header})


def read(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    if not path.is_file():
        raise InputError(f"there is no model file {path}")
    try:
        with safe_open(path, "numpy") as file:
            about = _about(path, file.metadata() or {})
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    except (SafetensorError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise _unreadable(path, str(error)) from None
    if about.pop("checksum", None) != _checksum(arrays, about):
        raise _unreadable(path, "its checksum does not match")
    return arrays, about


def _about(path: Path, metadata: dict[str, str]) -> dict[str, Any]:
    if "dlcore" not in metadata:
        raise InputError(
            f"{path} was not written by dlcore, or is damaged. For weights from elsewhere, read "
            "them with safetensors.numpy.load_file, and assign() each to its place in model.state()"
        )
    about = json.loads(metadata["dlcore"])
    if about["format"] != FORMAT:
        raise InputError(
            f"{path} has format {about['format']}, but this dlcore reads {FORMAT}: upgrade it"
        )
    return about


def _unreadable(path: Path, reason: str) -> InputError:
    if path.suffix.lower() in PICKLES:
        return InputError(
            f"{path} is not a safetensors file. If it is a pickle, dlcore will not open it, as "
            "that can run code: load it with the library that wrote it, and convert it with "
            "safetensors.torch.save_file or safetensors.numpy.save_file"
        )
    return InputError(
        f"{path} is damaged, cut off or not a model file ({reason}): copy or save it again"
    )
