"""NumPy's .npz and .npy files, with arrays named as Keras and others name them. Never pickles."""

import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from dlcore.core.errors import InputError
from dlcore.data.arrays import MAX_DEFLATE_RATIO, array_part, check_claim
from dlcore.data.dataset import Found
from dlcore.data.naming import role_of, some, words

KINDS = {
    "labels": {"y", "label", "labels", "target", "targets"},
    "images": {"x", "image", "images", "img", "imgs", "data", "inputs", "pixels", "features"},
}
UNNAMED = {"arr_0": "x", "arr_1": "y"}
NAMING = "name the arrays x_train, y_train, x_test and y_test, or x and y"
MAX_LONE_SIDE = 512  # a larger square, such as 784 x 784, is flattened images
CONVERT = (
    "dlcore never unpickles, as that can run code. If you trust the file, open it with the library "
    "that wrote it, and save plain arrays: np.savez('data.npz', x=images, y=labels)"
)


def is_numpy(path: Path) -> bool:
    return path.suffix.lower() in (".npz", ".npy")


def is_pickle(path: Path) -> bool:
    """By name. CIFAR's Python version has no extensions."""
    pattern = r".*\.(pt|pth|pkl|pickle|p|joblib|ckpt)(\.gz)?|data_batch_\d|test_batch"
    return bool(re.fullmatch(pattern, path.name, re.IGNORECASE))


def refuse_pickle(path: Path) -> InputError:
    cifar = "; for CIFAR, use its binary version or the name cifar10" * ("_batch" in path.name)
    return InputError(f"{path} is a pickle. {CONVERT}{cifar}")


def read_numpy(paths: list[Path]) -> Found:
    arrays = [array for path in paths for array in _list_arrays(path)]
    slots: dict[tuple[str | None, str], tuple[str, Callable[[], np.ndarray]]] = {}
    for name, origin, read in arrays:
        name = re.sub("(?i)(training|train|validation|valid|val|test)", r" \1 ", name)  # "xtrain"
        if kind := "images" if len(arrays) == 1 else _kind(name):
            other, _ = slots.setdefault((role_of(name), kind), (origin, read))
            if other != origin:
                raise InputError(f"both {other} and {origin} seem to hold the {kind}; keep one")
    found = Found({})
    used = {origin for (role, _), (origin, _) in slots.items() if (role, "images") in slots}
    if unused := [origin for _, origin, _ in arrays if origin not in used]:
        found.remarks.append(f"did not use {some(unused)}: {NAMING}")
    for (role, kind), (origin, read) in slots.items():
        if kind == "images":
            labels = slots[role, "labels"][1]() if (role, "labels") in slots else None
            images = read()
            is_alone = labels is None and _is_one_image(images.shape)
            found.parts[role] = array_part(images[None] if is_alone else images, labels, origin)
    if not found.parts:
        raise InputError(
            f"cannot tell the images among the arrays of {some(paths)} "
            f"({some(origin.rpartition(':')[2] for _, origin, _ in arrays) or 'none'}); {NAMING}"
        )
    return found


def _is_one_image(shape: tuple[int, ...]) -> bool:
    """Rather than images a few pixels wide, or a flattened square image in each row."""
    if len(shape) != 2:
        return len(shape) == 3 and shape[2] <= 4
    return math.isqrt(shape[1]) ** 2 != shape[1] or shape[0] == shape[1] <= MAX_LONE_SIDE


def _kind(name: str) -> str | None:
    said = set(words(name))
    return next((kind for kind, names in KINDS.items() if said & names), None)


def _list_arrays(path: Path) -> list[tuple[str, str, Callable[[], np.ndarray]]]:
    """(the name that tells its use, its name in messages, how to read it) of each array."""
    with _reading(path), path.open("rb") as file:
        start = file.read(6)
        if start == npy.MAGIC_PREFIX:
            return [(path.stem, str(path), partial(_read_npy, path))]
        if start.startswith(b"\x80"):
            raise refuse_pickle(path)
        with zipfile.ZipFile(file) as archive:
            keys = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]

    def name(key: str) -> str:
        if keys == ["arr_0"]:
            return path.stem
        key = UNNAMED.get(key, key)
        return key if role_of(key) else f"{key} {role_of(path.stem) or ''}"

    return [(name(key), f"{path}:{key}", partial(_read_member, path, key)) for key in keys]


def _read_npy(path: Path) -> np.ndarray:
    with _reading(path), path.open("rb") as file:
        _check_header(file, path.stat().st_size, path)
        return np.load(path, mmap_mode="r", allow_pickle=False)


def _read_member(path: Path, key: str) -> np.ndarray:
    with _reading(path), zipfile.ZipFile(path) as archive, archive.open(f"{key}.npy") as file:
        possible = min(
            archive.getinfo(file.name).file_size, path.stat().st_size * MAX_DEFLATE_RATIO
        )
        check_claim(_check_header(file, possible, f"{path}:{key}"), f"{path}:{key}")
        file.seek(0)
        array = npy.read_array(file, allow_pickle=False)
        if file.read(1):  # reading to the end also verifies the checksum
            raise ValueError(f"{key} is longer than its header says")
        return array


def _check_header(file: IO[bytes], possible: int, origin: object) -> int:
    """The bytes that an array's header claims, if they are plain values and could be there."""
    version = npy.read_magic(file)
    read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read(file)
    if dtype.hasobject:
        raise InputError(f"{origin} is an array of pickled objects. {CONVERT}")
    if (claimed := math.prod(shape) * dtype.itemsize) > possible:
        raise ValueError(f"its header claims {claimed:,} bytes, more than the file can hold")
    return claimed


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    damage = (ValueError, EOFError, RuntimeError, SyntaxError, TokenError, OSError, zlib.error)
    try:
        yield
    except InputError:
        raise
    except (*damage, zipfile.BadZipFile) as error:
        raise InputError(
            f"cannot read {path} as a NumPy file ({error}); download or save it again"
        ) from None
