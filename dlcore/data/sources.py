"""The way in: which reader a name, path or pair of arrays needs."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dlcore.core.errors import InputError
from dlcore.data.arrays import array_part
from dlcore.data.assemble import Classes, assemble
from dlcore.data.dataset import Dataset, Found, Split
from dlcore.data.files import FileSplit, screen
from dlcore.data.folders import list_images, read_image_folder
from dlcore.data.idx import idx_pairs, is_idx, read_idx_images, read_idx_pairs
from dlcore.data.naming import entries

SAMPLE = Path(__file__).with_name("mnist_sample")


def load(source: Any, *, classes: Classes = None, per_class: int | None = None) -> Dataset:
    """A data set from a name, a path, (images, labels) or two such pairs."""
    if isinstance(source, Dataset):
        return source
    if isinstance(source, str | os.PathLike):
        if source == "mnist-sample":
            return assemble(_read(SAMPLE), "mnist-sample (a sample of MNIST)", classes, per_class)
        return assemble(_read(Path(source)), str(source), classes, per_class)
    if isinstance(source[0], tuple):
        found = Found(
            {role: array_part(x, y, role) for role, (x, y) in zip(("train", "val"), source)}
        )
    else:
        found = Found({None: array_part(source[0], source[1], "arrays")})
    return assemble(found, "arrays", classes, per_class)


def _read(path: Path) -> Found:
    if not path.is_dir():
        raise InputError(f"there is no data set or folder named {path}")
    if pairs := idx_pairs([Path(entry) for entry in entries(path)]):
        return read_idx_pairs(pairs)
    return read_image_folder(path)


def load_inputs(paths: Iterable[str | os.PathLike[str]]) -> Split:
    """Images to predict."""
    given = [Path(path) for path in paths]
    if is_idx(given[0]):
        return read_idx_images(given[0]).split
    files = [
        name for path in given for name in (list_images(path) if path.is_dir() else [str(path)])
    ]
    split = FileSplit(files, None)
    screen([split], strict=False)
    return split
