"""Folders of image files, labelled by their subfolders or by a table."""

import os
import unicodedata
from collections import Counter, defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from dlcore.core.errors import InputError
from dlcore.data import text
from dlcore.data.dataset import Found, Part
from dlcore.data.files import FileSplit
from dlcore.data.images import is_image
from dlcore.data.label_table import Labelling, read_label_table
from dlcore.data.naming import ROLES, entries, files_in, folders_in, role_of, some, words

# Words that a folder's name may have and still be a container, rather than a class.
FILLER = {"images", "imgs", "img", "set", "data", "dataset", "split", "seg", "ilsvrc"}
CONTAINERS = {"images", "imgs", "img"}
NOT_LABELS = {"readme", "license", "licence", "submission", "wnids", "words"}
IMAGENET_TABLE = "LOC_val_solution.csv"


def list_images(folder: str | Path, above: tuple[str, ...] = ()) -> list[str]:
    """The images in a folder and all below it, in order of name."""
    real = os.path.realpath(folder)
    if any(f"{outer}{os.sep}".startswith(f"{real}{os.sep}") for outer in above):  # a link back up
        return []
    found = []
    for entry in entries(folder):
        if entry.is_dir():
            found += list_images(entry.path, (*above, real))
        elif (entry.is_file() or not Path(entry).exists()) and is_image(entry.path):
            found.append(entry.path)  # a broken link too, so that it is named
    return found


def tables_in(folder: Path) -> list[Path]:
    return [
        path
        for path in files_in(folder)
        if path.suffix.lower() in text.SUFFIXES and NOT_LABELS.isdisjoint(words(path.stem))
    ]


def read_image_folder(root: Path) -> Found | None:
    """None if nothing in it gives labels to images."""
    folders = _role_folders(root)
    train = folders and _read_labelled(folders["train"], [])
    if not train:
        return _read_labelled(root, _outer_tables(root))
    role = next((role for role in ("val", "test") if role in folders), None)
    others = [path for path in folders_in(root) if path not in folders.values()]
    unused = [f"{path.name}/" for path in others if list_images(path)]
    if unused and not role:
        raise InputError(
            f"{root} has {some(unused)} beside {folders['train'].name}/, which has classes of its "
            f"own. Pass {folders['train']}, or rename it if it is itself a class"
        )
    found = Found({"train": _only_part(train, folders["train"])}, train.remarks)
    found.remarks += [f"{root}: {some(unused)} not used"] if unused else []
    if role and (val := _read_labelled(folders[role], _outer_tables(folders[role]))):
        found.parts[role] = _only_part(val, folders[role])
        found.remarks += val.remarks
    elif role == "val" and list_images(folders[role]):
        raise InputError(
            f"the images in {folders[role]} have no labels. Sort them into class folders, or add "
            f"a table of file,label (for ImageNet, {IMAGENET_TABLE})"
        )
    return found


def read_with_table(table: Path) -> Found:
    found = _read_tables(table.parent, list_images(table.parent), [table])
    if found is None:
        raise InputError(
            f"{table} has neither an image in each row, nor the file name and label of images "
            "in its folder; give it columns file,label and put it beside them"
        )
    return found


def _folder_role(name: str) -> str | None:
    """The role of "val" or "training_set", but not of classes such as "train_station"."""
    return role_of(name) if all(word in ROLES or word in FILLER for word in words(name)) else None


def _role_folders(root: Path) -> dict[str, Path]:
    """{"train": folder, ...}, or nothing if there is no folder for training."""
    paths = folders_in(root)
    named = [(role, path) for path in paths if (role := _folder_role(path.name))]
    named = named or _namesakes(paths)
    folders = dict(named)
    if "train" not in folders:
        return {}
    if len(folders) < len(named):
        raise InputError(
            f"{root} has several folders for one purpose ({some(path.name for _, path in named)}); "
            "keep one each for train, val and test"
        )
    return folders


def _namesakes(paths: list[Path]) -> list[tuple[str, Path]]:
    """Folders such as signs_train/ and signs_test/, whose names differ only in their role."""
    named = [(role, path) for path in paths if (role := role_of(path.name))]
    stems = {tuple(word for word in words(path.name) if word not in ROLES) for _, path in named}
    return named if len(dict(named)) == len(named) > 1 and len(stems) == 1 else []


def _only_part(found: Found, folder: Path) -> Part:
    if len(found.parts) > 1:
        raise InputError(f"{folder} is split again by a table; pass that folder, or that table")
    return next(iter(found.parts.values()))


def _outer_tables(folder: Path) -> list[Path]:
    """Tables above a folder such as val/ that are named for it."""
    role = _folder_role(folder.name)
    if role is None:
        return []
    beside = [path for path in tables_in(folder.parent) if role_of(path.stem) == role]
    # Kaggle's ImageNet keeps its table above ILSVRC/Data/CLS-LOC/val.
    above = [parent / IMAGENET_TABLE for parent in folder.absolute().parents[:4] if role == "val"]
    return beside or [path for path in above if path.is_file()][:1]


def _read_labelled(folder: Path, outer_tables: list[Path]) -> Found | None:
    """The images of one folder, by its class folders or by a table."""
    images = list_images(folder)
    tops = _top_folders(folder, images)
    is_doubled = set(tops) == {folder.name}  # by an archiver
    classes = set() if is_doubled else _class_folders(set(tops))
    tables = tables_in(folder)
    if len(classes) < 2:
        for candidates in (tables, outer_tables):
            if images and candidates and (found := _read_tables(folder, images, candidates)):
                return found
    if not classes:
        only = set(tops).pop() if len(set(tops)) == 1 else None  # as in train/train/ or val/images/
        return _read_labelled(folder / only, outer_tables) if only else None
    found = _by_folder(folder, images, tops, classes)
    if len(classes) > 1 and (tables := [path for path in tables if path.suffix.lower() != ".txt"]):
        with suppress(InputError):
            if (other := _read_tables(folder, images, tables)) and _cuts_across(other, folder):
                return other
        found.remarks.append(
            f"the folders give the labels; to take them from {some(tables)}, pass its path"
        )
    return found


def _top_folders(folder: Path, images: list[str]) -> list[str]:
    """The subfolder of `folder` that each image is under, or "" for none."""
    start = len(f"{folder}{os.sep}")
    parts = (path[start:].partition(os.sep) for path in images)
    return [top if nested else "" for top, nested, _ in parts]


def _class_folders(names: set[str]) -> set[str]:
    """Not images/ or test/. A lone train/ among other classes holds pictures of trains."""
    if "" in names and len(names) == 2:  # loose images, and one folder such as thumbnails/
        return set()
    roles = {name: role for name in names if (role := _folder_role(name))}
    classes = {name for name in names - set(roles) if name and name.lower() not in CONTAINERS}
    return classes | set(roles) if classes and set(roles.values()) == {"train"} else classes


def _by_folder(folder: Path, images: list[str], tops: list[str], classes: set[str]) -> Found:
    # macOS spells accented names in another way.
    spelled = {name: unicodedata.normalize("NFC", name) for name in classes}
    rows = [row for row, top in enumerate(tops) if top in classes]
    labels = np.array([spelled[tops[row]] for row in rows])
    found = Found({None: Part(FileSplit(images, folder).subset(rows), labels)})
    filled = set(tops)
    if empty := [f"{path.name}/" for path in folders_in(folder) if path.name not in filled]:
        found.remarks.append(f"{folder}: no images in {some(empty)}, so no such class")
    if loose := [path for path, top in zip(images, tops) if top not in classes]:
        found.remarks.append(f"left out {len(loose):,} images in no class folder: {some(loose)}")
    inner = Counter(top for top, _ in set(zip(tops, map(os.path.dirname, images))))
    if merged := [f"{name}/" for name in sorted(classes) if inner[name] > 1]:
        found.remarks.append(f"{folder}: each of {some(merged)} is one class, with its subfolders")
    return found


def _cuts_across(found: Found, folder: Path) -> bool:
    """Whether a table shows that the subfolders are no classes, but batches such as part_1/."""
    pairs = {
        (top.casefold(), str(label).casefold())
        for part in found.parts.values()
        for top, label in zip(_top_folders(folder, part.split.names), np.asarray(part.labels))
    }
    tops, labels = (set(column) for column in zip(*pairs))
    return tops.isdisjoint(labels) and len(pairs) > min(len(tops), len(labels))


def _read_tables(folder: Path, images: list[str], tables: list[Path]) -> Found | None:
    """An image's role comes from a split column, else its folder's name, else its table's."""
    folder_roles = dict(zip(images, map(cache(_folder_role), _top_folders(folder, images))))
    read: dict[Path, Labelling] = {}
    for table in tables:
        role = role_of(table.stem)
        own = [path for path in images if role and folder_roles[path] == role]
        if (labelling := read_label_table(table, own or images)) and labelling.labels:
            read[table] = labelling
    if not read:
        return None
    labels: dict[str, str] = {}
    roles: dict[str, str | None] = {}
    for table, labelling in read.items():
        if twice := labels.keys() & labelling.labels.keys():
            raise InputError(
                f"{min(twice)} is in more than one of the tables {some(read)}; pass the path of "
                "one table, or list each image once"
            )
        labels |= labelling.labels
        for path in labelling.labels:
            roles[path] = labelling.roles.get(path) or folder_roles.get(path) or role_of(table.stem)
    found = _by_role(folder, images, labels, roles)
    found.remarks += [remark for labelling in read.values() for remark in labelling.remarks]
    if rest := [path for path in images if path not in labels]:
        found.remarks.append(f"left out {len(rest):,} images that no table labels: {some(rest)}")
    return found


def _by_role(
    folder: Path, images: list[str], labels: dict[str, str], roles: dict[str, str | None]
) -> Found:
    paths = images + sorted(labels.keys() - set(images))
    rows = [row for row, path in enumerate(paths) if path in labels]
    values, remarks = text.read_labels([labels[paths[row]] for row in rows], folder)
    labelled = FileSplit(paths, folder).subset(rows)
    members = defaultdict(list)
    for i, row in enumerate(rows):
        members[roles[paths[row]]].append(i)
    parts = {role: Part(labelled.subset(own), values[own]) for role, own in members.items()}
    return Found(parts, remarks)
