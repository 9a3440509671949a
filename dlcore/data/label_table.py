"""Tables that give each image file its label, as people keep them in a spreadsheet."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from dlcore.core.errors import InputError
from dlcore.data import text
from dlcore.data.files import too_many
from dlcore.data.images import SUFFIXES
from dlcore.data.naming import role_of, some, words

FILE_WORDS = {"file", "filename", "fname", "filepath", "path", "image", "imageid", "img", "id"}
LABEL_NAMES = (*text.LABEL_NAMES, "classname", "labelname", "classlabel", "classid", "labelid")
SPLIT_NAMES = ("split", "subset", "set", "partition", "usage")
SAMPLE_ROWS = 5000  # that decide which column names the files

Row = tuple[int, list[str]]


@dataclass
class Labelling:
    labels: dict[str, str] = field(default_factory=dict)  # by the image's path
    roles: dict[str, str | None] = field(default_factory=dict)  # where a column gives them
    remarks: list[str] = field(default_factory=list)


class Finder:
    """The images that a cell may mean: by a name or a path, with or without its extension."""

    def __init__(self, images: list[str], table: Path) -> None:
        self.folder = table.parent
        self.endings: dict[str, list[str]] = defaultdict(list)
        self.whole: dict[str, list[str]] = defaultdict(list)
        self.numbered: dict[str, list[str]] = defaultdict(list)  # a spreadsheet makes 007 into 7
        prefix = "" if self.folder == Path() else f"{self.folder}{os.sep}"
        for image in images:
            name = _plain(image.removeprefix(prefix))
            if (stem := name.rpartition("/")[2].partition(".")[0]).isdecimal():
                self.numbered[stem.lstrip("0") or "0"].append(image)
            for ending in {name, name.rpartition(".")[0] or name}:
                self.whole[ending].append(image)
                while ending := ending.partition("/")[2]:
                    self.endings[ending].append(image)

    def __call__(self, cell: str) -> list[str]:
        return self.exactly(cell) or self.numbered.get(cell, [])

    def exactly(self, cell: str) -> list[str]:
        name = _plain(cell)
        found = self.whole.get(name) or self.endings.get(name)
        if not found and _has_suffix(cell) and os.path.isfile(self.folder / cell):  # noqa: PTH113
            return [os.path.normpath(self.folder / cell)]  # outside the table's folder
        while not found and (name := name.partition("/")[2]):  # a path on another machine
            found = self.whole.get(name)
        if found and len(found) > 1:
            spelled = cell.replace("\\", "/").rpartition("/")[2]
            return [
                path for path in found if spelled in (Path(path).name, Path(path).stem)
            ] or found
        return found or []


def read_label_table(path: Path, images: list[str]) -> Labelling | None:
    """The labels that a table gives to `images`. None if it names none, or has no other column."""
    rows = list(text.read_rows(path))
    find = Finder(images, path)
    file = _file_column(rows[:SAMPLE_ROWS], find)
    if file is None:
        return None
    header, rows = _split_header(rows, file, find)
    split = _split_column(header, rows)
    header, rows = _from_one_hot(header, rows, (file, split))
    label = _label_column(path, header, rows, (file, split))
    if label is None:
        return None
    found, missing, unlabelled = Labelling(), [], []
    for number, cells in rows:
        where, name, value = f"{path}, line {number}", _cell(cells, file), _cell(cells, label)
        matches = find(name)
        if not matches:
            if cells != header and (_has_suffix(name) or (name and value)):
                missing.append(f"{name} (line {number})")
        elif text.is_gap(value):
            unlabelled.append(name)
        else:
            _check_row(where, cells, header, name, value, matches)
            if found.labels.setdefault(matches[0], value).casefold() != value.casefold():
                raise InputError(
                    f"{where}: {name} is labelled both {found.labels[matches[0]]!r} and {value!r}; "
                    "keep one of its rows"
                )
            if split is not None:
                found.roles[matches[0]] = _role(where, _cell(cells, split))
    if path.name.lower().startswith("loc_"):  # ImageNet's: a class, then boxes
        found.labels = {image: value.split()[0] for image, value in found.labels.items()}
    found.remarks = _account(path, len(rows), missing, unlabelled)
    return found


def _plain(name: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", name).casefold().replace("\\", "/"))


def _has_suffix(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _names_files(cell: str) -> bool:
    """Whether a cell is a header such as "file" or "Image ID", rather than "img_12"."""
    plain = not _has_suffix(cell) and not any(letter.isdigit() for letter in cell)
    return plain and bool(FILE_WORDS.intersection(words(cell)))


def _file_column(rows: list[Row], find: Finder) -> int | None:
    """Numbered images match an index or label by chance, so extensions and headers count first."""
    columns: dict[int, set[str]] = defaultdict(set)
    for _, cells in rows:
        for column, cell in enumerate(cells):
            columns[column].add(cell)

    def score(column: int) -> tuple[int, bool, int, int]:
        matched = [cell for cell in columns[column] if cell and find(cell)]
        named = bool(matched) and any(map(_names_files, columns[column]))
        exact = sum(bool(find.exactly(cell)) for cell in matched)
        return sum(map(_has_suffix, matched)), named, exact, len(matched)

    scores = {column: score(column) for column in columns}
    return max(
        (column for column in scores if scores[column][3]), key=scores.__getitem__, default=None
    )


def _split_header(rows: list[Row], file: int, find: Finder) -> tuple[list[str], list[Row]]:
    """(the header or [], the rows below it). Titles above are dropped."""

    def is_data(cells: list[str]) -> bool:
        name = _cell(cells, file)
        labelled = text.find_column(cells, LABEL_NAMES) is not None
        return _has_suffix(name) or (bool(name and find(name)) and not labelled)

    start = next((i for i, (_, cells) in enumerate(rows) if is_data(cells)), 0)
    above = [i for i in range(start) if sum(map(bool, rows[i][1])) > 1]
    sure = [i for i in above if text.find_column(rows[i][1], LABEL_NAMES) is not None]
    likely = [i for i in above if not any(map(str.isdigit, _cell(rows[i][1], file)))]
    if at := sure or likely:
        return rows[at[-1]][1], rows[at[-1] + 1 :]
    return [], rows[start:]


def _split_column(header: list[str], rows: list[Row]) -> int | None:
    column = text.find_column(header, SPLIT_NAMES)
    if column is not None and any(role_of(_cell(cells, column)) for _, cells in rows):
        return column
    return None


def _from_one_hot(
    header: list[str], rows: list[Row], taken: tuple[int, int | None]
) -> tuple[list[str], list[Row]]:
    """A table with a column of 0 and 1 for each class gains a column of labels."""
    columns = [column for column in _used(header) if column not in taken]
    if len(columns) < 2 or text.find_column(header, LABEL_NAMES) is not None:
        return header, rows
    labelled = []
    for number, cells in rows:
        hot = [column for column in columns if _cell(cells, column) not in ("0", "0.0")]
        if len(cells) != len(header) or len(hot) != 1 or cells[hot[0]] not in ("1", "1.0"):
            return header, rows
        labelled.append((number, [*cells, header[hot[0]]]))
    return [*header, "label"], labelled


def _label_column(
    path: Path, header: list[str], rows: list[Row], taken: tuple[int, int | None]
) -> int | None:
    is_placed = text.find_column(header, ["x"]) not in (None, *taken)  # then y is a coordinate
    names = [name for name in LABEL_NAMES if not (is_placed and name == "y")]
    if (named := text.find_column(header, names)) not in (None, *taken):
        return named
    if path.name.lower() == "val_annotations.txt":  # Tiny ImageNet's: a file, a class, a box
        return 1
    filled = {
        i for cells in ([header] if header else (row[1] for row in rows)) for i in _used(cells)
    }
    others = sorted(filled.difference(taken))
    if len(others) > 1:
        columns = some(_cell(header, i) or f"column {i + 1}" for i in others)
        raise InputError(
            f"{path}: cannot tell which of {columns} holds the classes; name that column "
            '"label" in a header'
        )
    return others[0] if others else None


def _used(cells: list[str]) -> list[int]:
    return [column for column, cell in enumerate(cells) if cell]


def _check_row(
    where: str, cells: list[str], header: list[str], name: str, label: str, matches: list[str]
) -> None:
    if len(matches) > 1:
        raise InputError(f"{where}: {name} could be any of {some(matches)}; give its whole path")
    if header and len(cells) > len(header):
        raise InputError(
            f"{where} has {len(cells)} cells but the header has {len(header)}; name each column, "
            "and put a label that holds the separator in quotation marks"
        )
    if "\n" in label:
        raise InputError(f"{where}: the label runs over several lines; check its quotation marks")


def _role(where: str, cell: str) -> str:
    if role := role_of(cell):
        return role
    raise InputError(f"{where}: the split is {cell!r}; write train, val or test")


def _account(path: Path, total: int, missing: list[str], unlabelled: list[str]) -> list[str]:
    """Remarks on the rows that gave no sample."""
    if too_many(len(missing), total):
        raise InputError(
            f"{path} names {len(missing):,} images that are not in its folder: {some(missing)}. "
            "Add them, or remove their rows"
        )
    kinds = {"whose image is missing": missing, "with no label": unlabelled}
    return [
        f"{path}: left out {len(rows):,} of {total:,} rows, {kind}: {some(rows, 20)}"
        for kind, rows in kinds.items()
        if rows
    ]
