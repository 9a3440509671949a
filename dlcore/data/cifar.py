"""CIFAR's binary files: records of a label and 32 x 32 pixels, a colour at a time."""

import re
from pathlib import Path

import numpy as np

from dlcore.core.errors import InputError
from dlcore.data.arrays import array_part
from dlcore.data.dataset import Found, Part
from dlcore.data.naming import role_of
from dlcore.data.text import read_lines

PIXEL_BYTES = 3 * 32 * 32
CIFAR_10 = re.compile(r"(data_batch_\d+|test_batch)\.bin", re.IGNORECASE)
CIFAR_100 = re.compile(r"(train|test)\.bin", re.IGNORECASE)


def is_cifar(path: Path) -> bool:
    return bool(CIFAR_10.fullmatch(path.name) or CIFAR_100.fullmatch(path.name))


def read_cifar(paths: list[Path]) -> Found:
    groups: dict[str | None, list[Path]] = {}
    for path in paths:
        groups.setdefault(role_of(path.name) or "train", []).append(path)
    return Found({role: _read_part(group) for role, group in groups.items()})


def _read_part(paths: list[Path]) -> Part:
    # CIFAR-100 has a coarse label before the fine one.
    ten = CIFAR_10.fullmatch(paths[0].name)
    label_bytes, count, meta = (1, 10, "batches.meta") if ten else (2, 100, "fine_label_names")
    names_file = paths[0].with_name(f"{meta}.txt")
    names = np.array(read_lines(names_file)) if names_file.exists() else np.arange(count)
    files = [_read_records(path, label_bytes, len(names)) for path in paths]
    labels = np.concatenate([records[:, label_bytes - 1] for records in files])
    images = np.empty((len(labels), 32, 32, 3), np.uint8)
    for channel in range(3):  # several times faster than one transposing copy
        planes = [records[:, label_bytes:].reshape(-1, 3, 32, 32)[:, channel] for records in files]
        np.concatenate(planes, out=images[..., channel])
    origin = paths[0] if len(paths) == 1 else paths[0].with_name("data_batch_*.bin")
    return array_part(images, names[labels], str(origin), is_photos=True)


def _read_records(path: Path, label_bytes: int, classes: int) -> np.ndarray:
    size, record = path.stat().st_size, label_bytes + PIXEL_BYTES
    if size == 0 or size % record:
        raise InputError(
            f"{path} is cut off or is not CIFAR: its {size:,} bytes are not records of {record:,}. "
            "Download the binary version again"
        )
    records = np.memmap(path, np.uint8, "r").reshape(-1, record)
    if (highest := records[:, label_bytes - 1].max()) >= classes:
        raise InputError(
            f"{path} has the label {highest}, but there are {classes} classes; download the "
            "binary version again"
        )
    return records
