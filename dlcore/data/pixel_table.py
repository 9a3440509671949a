"""Tables with a square grey image in each row, as Kaggle's MNIST has."""

import csv
import math
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from dlcore.core.errors import InputError
from dlcore.data import text
from dlcore.data.arrays import array_part
from dlcore.data.dataset import Found
from dlcore.data.images import SUFFIXES
from dlcore.data.naming import role_of

MIN_PIXELS = 9
CHUNK_ROWS = 512
MAX_IN_ORDER = 100  # rows that may be one image of each class, in order
ID_NAMES = ("id", "imageid", "index", "unnamed")
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Layout:
    separator: str
    start: int  # the line of the first image
    width: int
    pixels: list[int]  # columns
    label: int | None
    header: str | None


def is_pixel_table(path: Path) -> bool:
    return path.suffix.lower() in text.SUFFIXES and any(
        _is_image_row(cells) for _, _, cells in _head(path, text.find_separator(path))
    )


def read_pixel_table(path: Path) -> Found:
    layout = _find_layout(path)
    lines = _data_lines(path, layout)
    chunks, names, numbers = [], [], []
    while chunk := list(islice(lines, CHUNK_ROWS)):
        chunks.append(_parse_pixels(chunk, layout, path))
        numbers += [number for number, _ in chunk]
        if layout.label is not None:
            names += [_label(number, line, layout, path) for number, line in chunk]
    images = np.concatenate(chunks)
    _check_range(images, numbers, path)
    labels, remarks = text.read_labels(names, path) if names else (None, [])
    if labels is not None and _is_index(labels):
        labels, remarks = None, [f"{path}: took the column that counts the rows for an index"]
    if labels is not None and layout.header is None:
        _check_label_is_first(labels, images[:, -1], path)
    return Found({role_of(path.stem): array_part(images, labels, str(path))}, remarks)


def _cells(line: str, separator: str) -> list[str]:
    try:
        return text.trimmed(next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
    except csv.Error:  # a cell too long to be a pixel or a label
        return [line]


def _head(path: Path, separator: str) -> Iterator[tuple[int, str, list[str]]]:
    for number, line in islice(text.filled_lines(path), text.HEAD_LINES):
        yield number, line.strip("\n "), _cells(line.strip("\n "), separator)


def _is_image_row(cells: list[str]) -> bool:
    numbers = sum(bool(NUMBER.fullmatch(cell)) for cell in cells)
    names_a_file = any(cell.lower().endswith(SUFFIXES) for cell in cells)
    return numbers >= max(MIN_PIXELS, len(cells) / 2) and not names_a_file


def _is_header(cells: list[str]) -> bool:
    if len(cells) < MIN_PIXELS:
        return False
    if text.find_column(cells, text.LABEL_NAMES) is not None or not _is_image_row(cells):
        return True
    # pandas numbers the columns, and no pixel is as bright as the last of those numbers.
    filled = [cell for cell in cells if cell]
    return len(filled) > 256 and filled == [str(column) for column in range(len(filled))]


def _find_layout(path: Path) -> Layout:
    separator = text.find_separator(path)
    header, names = None, None
    for number, line, cells in _head(path, separator):
        if _is_header(cells) and (names is None or len(names) < len(cells)):
            header, names = line, cells
        elif _is_image_row(cells) or (names and line != header and len(cells) > 1):
            label, pixels = _named_columns(names) if names else _unnamed_columns(cells)
            if not _is_square(len(pixels)):
                raise InputError(
                    f"{path}, line {number}: {len(pixels)} columns of pixels are no square grey "
                    'image. Name the column of classes "label" in a header and remove any others, '
                    "or save images of another shape as .npz"
                )
            return Layout(separator, number, len(names or cells), pixels, label, header)
    raise InputError(f"{path} has a header but no images; give one image a row")


def _named_columns(header: list[str]) -> tuple[int | None, list[int]]:
    """(label, pixels). Pixels have names that differ only in their numbers, if most do."""
    label = text.find_column(header, text.LABEL_NAMES)
    taken = (label, text.find_column(header, ID_NAMES))
    stems = {i: re.sub(r"\d", "", name) for i, name in enumerate(header) if name and i not in taken}
    usual = statistics.mode(stems.values()) if stems else None
    alike = [column for column, stem in stems.items() if stem == usual]
    pixels = alike if len(alike) > len(stems) / 2 else list(stems)
    # By their numbers, as a program may have sorted them by name: pixel1, pixel10, pixel100.
    numbered = [re.fullmatch(r"\D*(\d{1,9})\D*", header[column]) for column in pixels]
    if pixels == alike and all(numbered):
        pixels = [column for _, column in sorted(zip((int(m[1]) for m in numbered if m), pixels))]
    others = sorted(stems.keys() - set(pixels))
    if label is None and len(others) == 1:
        return others[0], pixels
    if label is None and not others and _is_square(len(pixels) - 1):
        return pixels[0], pixels[1:]
    return label, pixels


def _unnamed_columns(cells: list[str]) -> tuple[int | None, list[int]]:
    """The label comes first, if there is a column to spare."""
    first = next(column for column, cell in enumerate(cells) if cell)
    columns = list(range(first, len(cells)))
    return (first, columns[1:]) if _is_square(len(columns) - 1) else (None, columns)


def _is_square(count: int) -> bool:
    return count > 0 and math.isqrt(count) ** 2 == count


def _data_lines(path: Path, layout: Layout) -> Iterator[tuple[int, str]]:
    separator = layout.separator
    for number, line in text.filled_lines(path):
        if number < layout.start or line.strip("\n ") == layout.header:
            continue
        line = " ".join(line.split()) if separator == " " else line.rstrip("\n ")
        if line.count(separator) + 1 != layout.width:
            cells = _cells(line, separator)
            if len(cells) < MIN_PIXELS and not any(map(NUMBER.fullmatch, cells)):
                continue  # a comment
            if not max(*layout.pixels, layout.label or 0) < len(cells) <= layout.width:
                raise InputError(
                    f"{path}, line {number} has {len(cells)} cells where the table has "
                    f"{layout.width} columns; complete or remove it"
                )
        yield number, line


def _parse_pixels(chunk: list[tuple[int, str]], layout: Layout, path: Path) -> np.ndarray:
    """uint8 if every value is a whole number from 0 to 255, and float32 otherwise."""

    def parse(lines: list[str], dtype: type) -> np.ndarray:
        options = {"delimiter": layout.separator, "usecols": layout.pixels, "quotechar": '"'}
        return np.loadtxt(lines, dtype, comments=None, ndmin=2, **options)  # type: ignore[call-overload]

    lines = [line for _, line in chunk]
    try:
        values = parse(lines, np.int32)  # the usual case, and the quickest
    except ValueError:
        try:
            lines = lines if layout.separator == "," else [s.replace(",", ".") for s in lines]
            values = parse(lines, np.float32)
        except ValueError:
            raise _bad_cell(chunk, layout, path) from None
    if len(values) != len(chunk) or not np.isfinite(values).all():
        raise _bad_cell(chunk, layout, path)
    as_bytes = values.clip(0, 255).astype(np.uint8)
    return as_bytes if np.array_equal(as_bytes, values) else values.astype(np.float32)


def _check_range(images: np.ndarray, lines: list[int], path: Path) -> None:
    """A stray 2555, or a row of totals, must not turn a table of bytes into unscaled floats."""
    if images.dtype == np.uint8 or not (images == images.round()).all():
        return
    is_outside = (images < 0) | (images > 255)
    rows = np.flatnonzero(is_outside.any(axis=1))
    if 2 * len(rows) < len(images):
        raise InputError(
            f"{path}, line {lines[rows[0]]}: {images[is_outside][0]:.0f} is not a pixel value "
            "from 0 to 255; correct it, or remove the row"
        )


def _is_index(labels: np.ndarray) -> bool:
    return labels.dtype.kind == "i" and len(labels) > MAX_IN_ORDER and (np.diff(labels) == 1).all()


def _bad_cell(chunk: list[tuple[int, str]], layout: Layout, path: Path) -> InputError:
    for number, line in chunk:
        cells = dict(enumerate(_cells(line, layout.separator)))
        for column in layout.pixels:
            if not NUMBER.fullmatch(cell := cells.get(column, "")):
                return InputError(
                    f"{path}, line {number}, column {column + 1}: {cell[:40]!r} is not a pixel "
                    "value; give a number"
                )
    return InputError(
        f"{path}, lines {chunk[0][0]} to {chunk[-1][0]}: write the pixels as plain numbers, "
        "without quotation marks"
    )


def _label(number: int, line: str, layout: Layout, path: Path) -> str:
    assert layout.label is not None
    if '"' in line:
        label = _cells(line, layout.separator)[layout.label]
    else:
        label = line.split(layout.separator, layout.label + 1)[layout.label].strip()
    if text.is_gap(label):
        raise InputError(f"{path}, line {number} has no label; add one, or remove the row")
    if NUMBER.fullmatch(label) and (value := float(label.replace(",", "."))).is_integer():
        return str(int(value))  # np.savetxt writes 7 as 7.000000000000000000e+00
    return label


def _check_label_is_first(first: np.ndarray, last: np.ndarray, path: Path) -> None:
    """Without a header, refuse a table whose last column looks more like classes than its first."""

    def like_classes(column: np.ndarray) -> bool:
        counts = np.unique(column, return_counts=True)[1]
        return 1 < len(counts) <= min(64, len(column) / 2) and counts.max() < 0.9 * len(column)

    if first.dtype.kind == "U" and not NUMBER.fullmatch(first[0]):
        return
    if like_classes(last) and last.max() < 64 and not like_classes(first):
        raise InputError(
            f"{path} has no header, and its labels seem to be last rather than first; add a "
            'header that names their column "label"'
        )
