"""IDX files, the format of MNIST and its relatives."""

import gzip
import io
import math
import re
import struct
import zlib
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import numpy as np

from dlcore.core.errors import InputError
from dlcore.data.arrays import CHUNK_BYTES, MAX_DEFLATE_RATIO, array_part, check_claim
from dlcore.data.dataset import Found, Part
from dlcore.data.naming import files_in, folders_in, role_of, some

DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
NAME = re.compile(
    r"(.*?)(images|labels)[-._ ](?:idx\d[-._ ]?\w+|idx|ubyte)(?:\.gz)?", re.IGNORECASE
)


def is_idx(path: Path) -> bool:
    """By its name, or by how a file of byte images starts."""
    if NAME.fullmatch(path.name) or re.search(r"(ubyte|\.idx\d?)(\.gz)?$", path.name.lower()):
        return True
    with path.open("rb") as file:
        return file.read(4) == b"\0\0\x08\x03"


def read_idx(path: Path) -> np.ndarray:
    """The array in an IDX file, gzipped or not, whatever its name says."""
    size = path.stat().st_size
    with path.open("rb") as file:
        if not file.peek(2).startswith(b"\x1f\x8b"):
            shape, dtype = _read_header(file, path)
            if math.prod(shape) * dtype.itemsize != size - file.tell():
                raise _wrong_length(path, shape)
            return np.asarray(np.memmap(file, dtype, "r", file.tell(), shape))
        try:
            with gzip.open(file) as stream:
                return _unpack(stream, path, size * MAX_DEFLATE_RATIO)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{path} is cut off or damaged ({error}); download it again") from None


def _read_header(file: io.BufferedIOBase, path: Path) -> tuple[tuple[int, ...], np.dtype]:
    magic = file.read(4)
    if len(magic) == 4 and magic[:2] == b"\0\0" and magic[2] in DTYPES and 1 <= magic[3] <= 4:
        sizes = file.read(4 * magic[3])
        if len(sizes) == 4 * magic[3] and all(shape := struct.unpack(f">{magic[3]}I", sizes)):
            return shape, np.dtype(DTYPES[magic[2]])
    what = "a web page" if magic.lstrip().startswith(b"<") else "empty or something else"
    raise InputError(f"{path} is not an IDX file of data, but {what}; download it again")


def _unpack(stream: io.BufferedIOBase, path: Path, possible: int) -> np.ndarray:
    shape, dtype = _read_header(stream, path)
    size = math.prod(shape) * dtype.itemsize
    if size > possible:
        raise _wrong_length(path, shape)
    check_claim(size, path)
    content = np.empty(size, np.uint8)
    chunks = (content[start : start + CHUNK_BYTES] for start in range(0, size, CHUNK_BYTES))
    # Reading on to the end is what makes gzip verify its checksum.
    if sum(stream.readinto(chunk.data) for chunk in chunks) != size or stream.read(1):
        raise _wrong_length(path, shape)
    return content.view(dtype).reshape(shape)


def _wrong_length(path: Path, shape: tuple[int, ...]) -> InputError:
    return InputError(
        f"{path} is cut off or damaged: its length does not fit the shape {shape} in its header. "
        "Download it again"
    )


def read_idx_file(path: Path) -> Found:
    """A file of images, with its labels if they lie beside it."""
    match = NAME.fullmatch(path.name)
    pair = _pairs(files_in(path.parent)).get(_prefix(match), {}) if match else {}
    return Found({None: _read_part(path, pair.get("labels"))})


def read_idx_folder(folder: Path) -> Found | None:
    # Some archivers put each file in a folder of its own name.
    inner = [files_in(path) for path in folders_in(folder) if NAME.fullmatch(path.name)]
    pairs = _pairs(chain(*inner, files_in(folder)))
    if len({role_of(prefix) for prefix in pairs}) < len(pairs):
        raise InputError(
            f"{folder} has the IDX files of several data sets ({some(pairs)}); give each "
            "its own folder"
        )
    for pair in pairs.values():
        if lacking := {"images", "labels"} - set(pair):
            raise InputError(
                f"{some(pair.values())} has no IDX file of {lacking.pop()} beside it; add that"
            )
    parts = {
        role_of(name): _read_part(pair["images"], pair["labels"]) for name, pair in pairs.items()
    }
    return Found(parts) if parts else None


def _read_part(path: Path, labels: Path | None) -> Part:
    images = read_idx(path)
    if images.ndim == 1:
        raise InputError(f"{path} holds labels; give the file of images, or their folder")
    return array_part(images, labels and read_idx(labels), str(path))


def _prefix(name: re.Match[str]) -> str:
    return name[1].lower().strip("-._ ")


def _pairs(files: Iterable[Path]) -> dict[str, dict[str, Path]]:
    """{"train": {"images": path, "labels": path}, ...}, by the start of the files' names."""
    pairs: dict[str, dict[str, Path]] = {}
    for path in files:
        if match := NAME.fullmatch(path.name):
            pair = pairs.setdefault(_prefix(match), {})
            # Of a file and its gzipped twin, the gzipped one has a checksum.
            if match[2].lower() not in pair or path.suffix.lower() == ".gz":
                pair[match[2].lower()] = path
    return pairs
