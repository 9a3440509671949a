"""From what a reader found to a Dataset: classes, subsets and the validation split."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from dlcore.core.errors import InputError
from dlcore.data.arrays import ArraySplit
from dlcore.data.dataset import Dataset, Found, Part, Split
from dlcore.data.files import screen
from dlcore.data.naming import some
from dlcore.data.text import read_lines

HELD_OUT = 0.1
USUAL_CLASS = 4  # images
MANY_CLASSES = 10
Classes = int | str | os.PathLike[str] | Iterable[str | int] | None


def assemble(found: Found, source: str, classes: Classes, per_class: int | None) -> Dataset:
    if per_class is not None and not (isinstance(per_class, int | np.integer) and per_class > 0):
        raise InputError(f"per_class must be a whole number above 0, got {per_class!r}")
    parts = {role: part for role, part in found.parts.items() if part.labels is not None}
    if not parts:
        raise InputError(
            f"{source} has no labels, so it can be predicted (dlcore predict) but not trained on "
            "or scored"
        )
    roles = [role for role in ("train", None, "val", "test") if role in parts]
    val_role = next((role for role in roles[1:] if role), None)
    unused = [role or "unnamed" for role in roles[1:] if role is None or role != val_role]
    remarks = found.remarks + [f"the {role} part of {source} is not used" for role in unused]
    names = found.classes or _class_names(parts[roles[0]])
    if val_role:
        _check_val(parts[roles[0]].split, parts[val_role], names, source)
    chosen = _choose(names, classes)
    train = _labelled(parts[roles[0]], chosen)
    remarks += _strays(train, chosen)
    if val_role:
        train, val = train.subset(_first(train, per_class)), _labelled(parts[val_role], chosen)
        screen([train, val], strict=True)
        return Dataset(train, val, chosen, source, val_role == "test", remarks=remarks)
    held = train.held_out(HELD_OUT)
    used = held.copy()
    used[~held] = _first(train.subset(~held), per_class)
    whole = train.subset(used)
    held = held[used][screen([whole], strict=True)[0]]
    return Dataset(whole.subset(~held), whole.subset(held), chosen, source, False, whole, remarks)


def _class_names(part: Part) -> list[str]:
    """Names in order of name, numbers in order of number."""
    assert part.labels is not None
    return [str(label) for label in np.unique(part.labels).tolist()]


def _strays(train: Split, classes: list[str]) -> list[str]:
    """A class of one image is often a typo or a stray folder, and many of them a wrong column."""
    assert train.labels is not None
    counts = np.bincount(train.labels, minlength=len(classes))
    lone = [repr(name) for name, count in zip(classes, counts) if count == 1]
    is_odd = lone and (counts.max() >= USUAL_CLASS or len(lone) >= MANY_CLASSES)
    return [f"only one image has the class {some(lone)}; check its label"] if is_odd else []


def _check_val(train: Split, val: Part, names: list[str], source: str) -> None:
    known = set(names)
    if unknown := [repr(name) for name in _class_names(val) if name not in known]:
        raise InputError(
            f"{source}: the validation images have classes that the training images lack: "
            f"{some(unknown, 20)}. Rename or remove them, or add training images of them"
        )
    if isinstance(train, ArraySplit) and isinstance(val.split, ArraySplit):
        kinds = [f"{split.channels} channels of {split.dtype}" for split in (train, val.split)]
        if kinds[0] != kinds[1]:
            raise InputError(
                f"{source}: the training images have {kinds[0]} and the validation images "
                f"{kinds[1]}; convert one to match"
            )


def _choose(names: list[str], classes: Classes) -> list[str]:
    if classes is None:
        return names
    if isinstance(classes, str) and classes.removeprefix("-").isdecimal():
        classes = int(classes)
    if isinstance(classes, int | np.integer):
        if not 1 <= classes <= len(names):
            raise InputError(f"classes must be from 1 to the data's {len(names)}, got {classes}")
        return names[:classes]
    if isinstance(classes, str | os.PathLike) and Path(classes).is_file():
        classes = read_lines(Path(classes))
    if isinstance(classes, str) or not isinstance(classes, Iterable):
        raise InputError(f"classes takes a count or a file of names, but {classes} is neither")
    lookup = {name.casefold(): name for name in names} | {name: name for name in names}
    wanted = {str(line): _match(str(line), lookup) for line in classes}
    unknown = [repr(line) for line, found in wanted.items() if not (found or line[:1] == "#")]
    chosen = {name for found in wanted.values() for name in found}
    if unknown or not chosen:
        raise InputError(
            f"the data has no class {some(unknown) or 'in that empty list'}; name one a line, from "
            f"{some(names, 10)}"
        )
    return [name for name in names if name in chosen]


def _match(line: str, lookup: dict[str, str]) -> list[str]:
    """The classes on a line: one, several, or one and its words, as in "n01440764 tench"."""
    readings = [
        [line],
        re.findall(r'[^,;\t"]+', line),
        line.split(),
        re.findall(r"^n\d{8}\b", line),
    ]
    for cells in readings:
        found = [lookup.get(cell.strip()) or lookup.get(cell.strip().casefold()) for cell in cells]
        if found and all(found):
            return list(filter(None, found))
    return []


def _labelled(part: Part, classes: list[str]) -> Split:
    """The samples of these classes, numbered by name."""
    assert part.labels is not None
    numbers = {name: number for number, name in enumerate(classes)}
    names, inverse = np.unique(part.labels, return_inverse=True)
    labels = np.array([numbers.get(str(name), -1) for name in names.tolist()], np.int32)[inverse]
    split = part.split.subset(labels >= 0)
    split.labels, split.classes = labels[labels >= 0], classes
    return split


def _first(split: Split, per_class: int | None) -> np.ndarray:
    return np.ones(len(split), bool) if per_class is None else split.ranks("subset") < per_class
