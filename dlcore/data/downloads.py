"""Public data sets by name, downloaded once and checked against their published checksums."""

import hashlib
import sys
from dataclasses import dataclass
from pathlib import Path

from dlcore.backends.cache import cache_folder
from dlcore.core.errors import InputError
from dlcore.data.archives import is_archive, unpack
from dlcore.data.disk import locked

TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class Download:
    mirrors: list[str]
    files: dict[str, str]  # name: MD5


CATALOGUE = {
    "mnist": Download(
        [
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
        ],
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
    "fashion-mnist": Download(
        ["http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"],
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
    "cifar10": Download(
        ["https://www.cs.toronto.edu/~kriz/"],
        {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"},
    ),
    "imagenette": Download(
        ["https://s3.amazonaws.com/fast-ai-imageclas/"],
        {"imagenette2-320.tgz": "3df6f0d01a2c9592104656642f5e78a3"},
    ),
    "tiny-imagenet": Download(
        ["http://cs231n.stanford.edu/"],
        {"tiny-imagenet-200.zip": "90528d7ca1a48142e341f4ef8d21d0de"},
    ),
}


def fetch(name: str) -> Path:
    """The folder of a data set in the catalogue."""
    folder = cache_folder("datasets") / name
    unpacked = folder / "unpacked"
    if unpacked.is_dir():
        return unpacked
    if _lacking(name, folder):
        with locked(folder / "download.lock"):
            for file in _lacking(name, folder):
                _download(name, file, folder)
    first = folder / next(iter(CATALOGUE[name].files))
    return unpack(first, unpacked) if is_archive(first) else folder


def _lacking(name: str, folder: Path) -> list[str]:
    return [file for file, md5 in CATALOGUE[name].files.items() if _md5(folder / file) != md5]


def _md5(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _download(name: str, file: str, folder: Path) -> None:
    import pooch

    entry = CATALOGUE[name]
    downloader = pooch.HTTPDownloader(
        progressbar=sys.stderr is not None, chunk_size=1 << 16, timeout=TIMEOUT_SECONDS
    )
    causes = []
    for mirror in entry.mirrors:
        try:
            pooch.retrieve(
                mirror + file, f"md5:{entry.files[file]}", file, folder, downloader=downloader
            )
            return
        except OSError as error:  # those of `requests` among them
            status = getattr(getattr(error, "response", None), "status_code", None)
            causes.append(f"HTTP {status}" if status else error.strerror or "no connection")
        except ValueError:
            causes.append("what arrived has the wrong checksum")
    wanted = [
        f"  {entry.mirrors[0]}{file}"
        + " (the copy there has the wrong checksum)" * (folder / file).exists()
        for file in _lacking(name, folder)
    ]
    raise InputError(
        f"cannot download {name}: {'; '.join(dict.fromkeys(causes))}. Pass the path of your own "
        f"copy, or put these files in {folder}:\n" + "\n".join(wanted)
    )
