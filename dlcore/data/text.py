"""Text files, and what all tables share: separators, empty cells and the names of columns."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from dlcore.core.errors import InputError
from dlcore.data.naming import some, words

SUFFIXES = (".csv", ".tsv", ".txt")
MAX_LINE = 1 << 24  # characters
HEAD_LINES = 100  # within which a table must start
# What a header calls the column of classes, the surest first.
LABEL_NAMES = ("label", "labels", "class", "classes", "category", "target", "y", "digit")
WHOLE_NUMBER = re.compile(r"(0|-?[1-9]\d{0,17})([.,]0{1,2})?")  # a spreadsheet may write 7.0


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
                if len(line) == MAX_LINE:
                    raise InputError(
                        f"{path}, line {number} is over the limit of {MAX_LINE:,} characters; "
                        "give a table with one image a line"
                    )
                yield number, line
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text; save it as "CSV UTF-8"') from None


def read_lines(path: Path) -> list[str]:
    """The lines that hold something, stripped."""
    return [line.strip() for _, line in numbered_lines(path) if line.strip()]


def filled_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that hold more than separators."""
    return (item for item in numbered_lines(path) if re.search(r'[^\s,;|"]', item[1]))


def find_separator(path: Path) -> str:
    """The one that cuts the most of the first lines into equally many cells; else a space."""
    head = [line for _, line in islice(filled_lines(path), HEAD_LINES)]

    def agreement(separator: str) -> int:
        counts = Counter(re.sub('"[^"]*"', "", line).count(separator) for line in head)
        return max((lines for count, lines in counts.items() if count), default=0)

    best = max("\t;,|", key=agreement)
    return " " if agreement(" ") > 2 * agreement(best) else best


def read_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """(line number, cells) of each row that is not empty."""
    lines = (line for _, line in numbered_lines(path))
    reader = csv.reader(lines, delimiter=find_separator(path), skipinitialspace=True, strict=True)
    number = 1
    try:
        for row in reader:
            if cells := trimmed(row):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: {error}; check its quotation marks") from None


def trimmed(cells: Iterable[str]) -> list[str]:
    """Without the spaces around each cell, and the empty cells that pad a row."""
    kept = [cell.strip() for cell in cells]
    while kept and not kept[-1]:
        kept.pop()
    return kept


def find_column(header: list[str], names: Iterable[str]) -> int | None:
    """The column with the first of these names that any has, however it is spelled."""
    spelled = ["".join(words(cell)) for cell in header]
    return next((spelled.index(name) for name in names if name in spelled), None)


def is_gap(cell: str) -> bool:
    """Whether a cell is empty, or holds what pandas or a spreadsheet writes for no value."""
    return bool(re.fullmatch(r"|nan|n/a|<na>|null|#n/a|#[\w/]+[!?]", cell, re.IGNORECASE))


def read_labels(cells: list[str], origin: Path) -> tuple[np.ndarray, list[str]]:
    """(labels, remarks). The labels are numbers if all are whole numbers, and otherwise names."""
    counts = Counter(cells)
    numbers = {cell: int(match[1]) for cell in counts if (match := WHOLE_NUMBER.fullmatch(cell))}
    if len(numbers) == len(counts):
        return np.array([numbers[cell] for cell in cells]), []
    strays = [cell for cell in counts if cell not in numbers]
    if 4 * len(strays) < len(cells) and all(counts[cell] == 1 < len(cell) for cell in strays):
        raise InputError(
            f"{origin}: the labels are whole numbers but for {some(strays)}; correct that"
        )
    # "Cat" and "cat" become the commoner of the two.
    commonest: dict[str, str] = {}
    by_count = sorted(counts, key=lambda cell: (-counts[cell], cell.swapcase()))
    spelling = {cell: commonest.setdefault(_folded(cell), cell) for cell in by_count}
    remarks = [f"{origin}: read the label {a!r} as {b!r}" for a, b in spelling.items() if a != b]
    return np.array([spelling[cell] for cell in cells]), remarks


def _folded(label: str) -> str:
    if len(label) == 1:  # in a set of letters, "A" and "a" are two classes
        return label
    return " ".join(unicodedata.normalize("NFKC", label).casefold().rstrip(".").split())
