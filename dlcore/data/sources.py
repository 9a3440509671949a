"""The way in: `load` for training and scoring, and `load_inputs` for predicting."""

import copy
import difflib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from dlcore.core.errors import InputError
from dlcore.data.arrays import ArraySplit, array_part, join, labelled_part
from dlcore.data.assemble import Classes, assemble
from dlcore.data.dataset import Dataset, Found, Part, Split
from dlcore.data.downloads import CATALOGUE, fetch
from dlcore.data.files import FileSplit, screen
from dlcore.data.folders import list_images
from dlcore.data.formats import read_array_file, read_path
from dlcore.data.naming import some

SAMPLE = "mnist-sample"
NAMES = (SAMPLE, *CATALOGUE)
PathName = str | os.PathLike[str]


def load(source: Any, *, classes: Classes = None, per_class: int | None = None) -> Dataset:
    """A data set, ready to train on.

    source: a name such as "mnist", a folder or file, (images, labels), or two such pairs for
        training and validation. Images are an array, or a list of Pillow images or of paths.
        Where there is no validation part, a tenth of each class is held out.
    classes: keep only the first so many, those listed, or those that a file names one a line.
    per_class: keep at most so many training images of each class.

    Empty and cut-off image files are left out here, and named in `.notes`; see `Split.pixels` for
    damage that only decoding reveals.
    """
    if isinstance(source, Dataset) and classes is None and per_class is None:
        return source
    with _file_errors():
        if isinstance(source, Dataset):
            found, title = _reopen(source), source.source
        elif isinstance(source, Split) and source.classes is not None:
            part = Part(copy.copy(source), np.array(source.classes)[source.labels])
            found, title = Found({None: part}, [], source.classes), "a split"
        elif isinstance(source, str | os.PathLike):
            found, title = _read_named(source)
        else:
            found, title = _read_arrays(source), "arrays"
        return assemble(found, title, classes, per_class)


def load_inputs(paths: PathName | Iterable[PathName]) -> Split:
    """Images to predict, without labels: image files and folders of them, or files of arrays.

    Unreadable image files are left out, however many, and named in `.notes`.
    """
    files: list[str] = []
    arrays: list[Split] = []
    with _file_errors():
        for name in [paths] if isinstance(paths, str | os.PathLike) else paths:
            path = Path(name).expanduser()
            if not path.exists():
                raise InputError(f"there is no file or folder {path}; check the path")
            if path.is_dir():
                if not (images := list_images(path)):
                    raise InputError(f"there are no images in {path}; give the files to predict")
                files += images
            elif found := read_array_file(path):
                arrays += [part.split for part in found.parts.values()]
            else:
                files.append(str(path))
    if bool(files) == bool(arrays):
        raise InputError("give either image files and folders, or IDX, .npz and CSV files")
    if arrays:
        return join([split for split in arrays if isinstance(split, ArraySplit)])
    split = FileSplit(files, None)
    screen([split], strict=False)
    return split


def _read_named(source: PathName) -> tuple[Found, str]:
    """A path that exists comes before a name."""
    path, name = Path(source).expanduser(), _canonical(source)
    if source == "" or not (path.exists() or name):
        close = difflib.get_close_matches(str(source).lower(), NAMES, 1, 0.75)
        hint = f"did you mean {close[0]}?" if close else f"the names are {some(NAMES, len(NAMES))}"
        raise InputError(f"there is no data set, file or folder {str(source)!r}; {hint}")
    if name is None or path.exists():
        return read_path(path), f".{os.sep}{path}" if name else str(path)
    if name == SAMPLE:
        return read_path(Path(__file__).with_name("mnist_sample")), f"{name} (a sample of MNIST)"
    return read_path(fetch(name)), name


def _canonical(source: PathName) -> str | None:
    """The name that "Fashion_MNIST" or "CIFAR-10" means."""
    if not isinstance(source, str):
        return None
    plain = source.lower().translate(dict.fromkeys(b"-_ "))
    return next((name for name in NAMES if name.replace("-", "") == plain), None)


def _read_arrays(source: Any) -> Found:
    def is_pair(value: Any) -> bool:
        return isinstance(value, tuple | list) and len(value) == 2

    if not is_pair(source):
        raise InputError(
            "data must be a name, a path, (images, labels) or ((images, labels), (images, "
            f"labels)), but got a {type(source).__name__}"
        )
    # Two labels are numbers or names, where a second pair starts with images.
    if all(map(is_pair, source)) and not np.isscalar(source[1][0]):
        pairs = zip(("train", "val"), source)
        return Found({role: _part(images, labels, role) for role, (images, labels) in pairs})
    return Found({None: _part(source[0], source[1], "arrays")})


def _part(images: Any, labels: Any, origin: str) -> Part:
    """The images may be given by their paths, as a column of a table has them."""
    is_list = isinstance(images, list | tuple) or getattr(images, "ndim", None) == 1
    if is_list and len(images) and all(isinstance(item, str | os.PathLike) for item in images):
        return labelled_part(FileSplit([*map(os.fspath, images)], None), labels, origin)
    return array_part(images, labels, origin)


def _reopen(data: Dataset) -> Found:
    splits: dict[str | None, Split] = {"train": data.train}
    splits["test" if data.val_is_test else "val"] = data.val
    if data.whole is not None:
        splits = {None: data.whole}
    names = np.array(data.classes)
    parts = {role: Part(split, names[split.labels]) for role, split in splits.items()}
    return Found(parts, data.notes, data.classes)


@contextmanager
def _file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f" {error.filename}" if error.filename else ""
        raise InputError(f"cannot use the file{where}: {error.strerror or error}") from None
