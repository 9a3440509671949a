"""Which reader a file or folder needs."""

from pathlib import Path

from dlcore.backends.cache import cache_folder
from dlcore.core.errors import InputError
from dlcore.data import text
from dlcore.data.archives import is_archive, unpack
from dlcore.data.cifar import is_cifar, read_cifar
from dlcore.data.dataset import Found, digests
from dlcore.data.files import stamp
from dlcore.data.folders import (
    CONTAINERS,
    list_images,
    read_image_folder,
    read_with_table,
    tables_in,
)
from dlcore.data.idx import is_idx, read_idx_file, read_idx_folder
from dlcore.data.images import SUFFIXES
from dlcore.data.naming import files_in, folders_in, role_of, some
from dlcore.data.npz import is_numpy, is_pickle, read_numpy, refuse_pickle
from dlcore.data.pixel_table import is_pixel_table, read_pixel_table

SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
# Where Kaggle's ImageNet and torchvision's MNIST keep their data, among other folders.
INNER_FOLDERS = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC", "raw")
EXPECTED = (
    "give a folder with a subfolder of images for each class, images with a table of file,label, "
    "or IDX, .npz, CSV or CIFAR files"
)


def read_path(path: Path) -> Found:
    if path.is_dir():
        return _read_folder(path)
    if found := read_array_file(path):
        return found
    if path.suffix.lower() in text.SUFFIXES:
        return read_with_table(path)
    if is_archive(path):
        name = f"{path.name[:40]}-{digests([stamp(str(path.resolve()))])[0]:016x}"
        return _read_folder(unpack(path, cache_folder("archives") / name))
    raise _explain([path]) or InputError(f"cannot read {path} as a data set; {EXPECTED}")


def read_array_file(path: Path) -> Found | None:
    """The content of a file that holds many images. None if it is of another kind."""
    if is_pickle(path):
        raise refuse_pickle(path)
    if is_numpy(path):
        return read_numpy([path])
    if is_cifar(path):
        return read_cifar([path])
    if is_pixel_table(path):
        return read_pixel_table(path)
    return read_idx_file(path) if is_idx(path) else None


def _read_folder(root: Path) -> Found:
    files, folders = files_in(root), folders_in(root)
    if found := read_idx_folder(root):
        return found
    if batches := list(filter(is_cifar, files)):
        return read_cifar(batches)
    for inner in (root / name for name in INNER_FOLDERS):
        if inner.is_dir() and (inner.name != "raw" or any(map(is_idx, files_in(inner)))):
            return _read_folder(inner)
    wraps = len(folders) == 1 and not _is_class(folders[0]) and not _has_images(files)
    if wraps and not tables_in(root) and not any(map(is_numpy, files)):
        return _read_folder(folders[0])
    found = read_image_folder(root)
    # A lone folder that was taken for the only class is a wrapper, such as archives add.
    if found and not (wraps and _only_class(found) == folders[0].name):
        return found
    if arrays := list(filter(is_numpy, files)):
        return read_numpy(arrays)
    if tables := list(filter(is_pixel_table, tables_in(root))):
        return _read_pixel_tables(tables)
    if wraps:
        return _read_folder(folders[0])
    raise _explain(files) or _no_labels(root)


def _has_images(files: list[Path]) -> bool:
    return any(path.name.lower().endswith(SUFFIXES) for path in files)


def _is_class(folder: Path) -> bool:
    """Whether a folder has images of its own, and nothing that labels them."""
    inner = folders_in(folder)
    if len(inner) == 1 and inner[0].name.lower() in CONTAINERS:  # as Tiny ImageNet's classes have
        return _has_images(files_in(inner[0])) and not _has_table(folder)
    return _has_images(files_in(folder)) and len(inner) < 2 and not _has_table(folder)


def _has_table(folder: Path) -> bool:
    return any(not path.stem.endswith("_boxes") for path in tables_in(folder))


def _only_class(found: Found) -> str | None:
    labels = found.parts[None].labels if None in found.parts else None
    return str(labels[0]) if labels is not None and (labels == labels[0]).all() else None


def _read_pixel_tables(tables: list[Path]) -> Found:
    merged = Found({})
    for found in map(read_pixel_table, tables):
        if merged.parts.keys() & found.parts.keys():
            raise InputError(
                f"cannot tell the training table among {some(tables)}; pass the path of one, or "
                "name them train.csv and val.csv"
            )
        merged.parts |= found.parts
        merged.remarks += found.remarks
    return merged


def _explain(files: list[Path]) -> InputError | None:
    """What to do about a file that holds data in a form that is not read."""
    for path in files:
        if is_pickle(path):
            return refuse_pickle(path)
        if path.suffix.lower() in SPREADSHEETS:
            return InputError(f'{path} is a spreadsheet; save it as "CSV UTF-8" in the same folder')
    if archives := list(filter(is_archive, files)):
        return InputError(f"found only archives ({some(archives)}); unpack them, or pass one")
    return None


def _no_labels(root: Path) -> InputError:
    count = len(list_images(root))
    if count == 0:
        return InputError(f"found no data in {root}; {EXPECTED}")
    if parts := [path for path in folders_in(root) if role_of(path.name) and folders_in(path)]:
        return InputError(f"{root} has no train/ with classes in it; pass one of {some(parts)}")
    tables = tables_in(root)
    return InputError(
        f"the {count:,} images in {root} have no labels"
        + (f", as no row of {some(tables)} has an image's name and its label" if tables else "")
        + ". Sort them into a folder for each class, or add a table of file,label"
    )
