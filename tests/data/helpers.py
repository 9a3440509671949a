"""Writing the files that the readers are tested on."""

import gzip
import struct
from pathlib import Path

import numpy as np
from PIL import Image

RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)
COLOURS = {"cat": RED, "dog": GREEN, "eel": BLUE}


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def picture(path, colour=RED, size=(12, 10), format=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path, format)
    return path


def class_folders(root, count=3, classes=("cat", "dog"), suffix=".png"):
    for name in classes:
        for number in range(count):
            picture(root / name / f"{name}{number}{suffix}", COLOURS[name])
    return root


def half_jpeg(path):
    Image.fromarray(noise(64, 64, 3)).save(path, "JPEG")
    return write(path, path.read_bytes()[: path.stat().st_size // 2])


def idx_bytes(array, code=8):
    return (
        bytes([0, 0, code, array.ndim])
        + struct.pack(f">{array.ndim}I", *array.shape)
        + array.tobytes()
    )


def idx_folder(root, name="{}-{}-idx{}-ubyte.gz", compress=gzip.compress):
    """Returns {"train": (images, labels), "t10k": (images, labels)}."""
    parts = {}
    for prefix, count in (("train", 12), ("t10k", 6)):
        parts[prefix] = noise(count, 5, 7, seed=count), np.arange(count, dtype=np.uint8) % 3
        for kind, array in zip(("images", "labels"), parts[prefix]):
            write(root / name.format(prefix, kind, array.ndim), compress(idx_bytes(array)))
    return parts


def cifar_folder(root):
    """Returns the five training images, whose labels are 0, 1, 2, 0, 1."""
    images = noise(7, 32, 32, 3)
    records = [
        bytes([i % 3]) + image.transpose(2, 0, 1).tobytes() for i, image in enumerate(images)
    ]
    write(root / "data_batch_1.bin", b"".join(records[:2]))
    write(root / "data_batch_2.bin", b"".join(records[2:5]))
    write(root / "test_batch.bin", b"".join(records[5:]))
    write(root / "batches.meta.txt", "airplane\nautomobile\nbird\n\n")
    return images[:5]


def pixels(split, size=(4, 4), channels=3):
    images = split.pixels(size, channels)
    return images[np.arange(len(images))]


def labels(data, split):
    return [data.classes[label] for label in split.labels]


def by_file(data, split):
    """{file name: class name}"""
    return dict(zip((Path(name).name for name in split.names), labels(data, split)))


def assert_colours_match_labels(data):
    for split in (data.train, data.val):
        colours = pixels(split)[:, 0, 0].reshape(-1, 3)
        wanted = np.reshape([COLOURS[name] for name in labels(data, split)], (-1, 3))
        np.testing.assert_allclose(colours, wanted, atol=2)
