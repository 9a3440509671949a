"""Folders of image files."""

import os
from pathlib import Path

import numpy as np

from dlcore.core.errors import InputError
from dlcore.data.dataset import Found, Part
from dlcore.data.files import FileSplit
from dlcore.data.images import is_image
from dlcore.data.naming import entries, role_of


def list_images(folder: str | Path, above: tuple[str, ...] = ()) -> list[str]:
    """The images in a folder and all below it, in order of name."""
    real = os.path.realpath(folder)
    if real in above:  # a link back up
        return []
    found = []
    for entry in entries(folder):
        if entry.is_dir():
            found += list_images(entry.path, (*above, real))
        elif (entry.is_file() or entry.is_symlink()) and is_image(entry.path):
            found.append(entry.path)
    return found


def _class_folders(folder: Path) -> Part:
    classes = {entry.name: list_images(entry.path) for entry in entries(folder) if entry.is_dir()}
    paths = [path for found in classes.values() for path in found]
    if not paths:
        raise InputError(f"{folder} has no folders of images")
    labels = np.repeat(list(classes), [len(found) for found in classes.values()])
    return Part(FileSplit(paths, folder), labels)


def read_image_folder(root: Path) -> Found:
    folders = {role_of(entry.name): Path(entry) for entry in entries(root) if entry.is_dir()}
    if "train" in folders and any(entry.is_dir() for entry in entries(folders["train"])):
        return Found({role: _class_folders(path) for role, path in folders.items() if role})
    return Found({None: _class_folders(root)})
