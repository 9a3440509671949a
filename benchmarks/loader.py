"""Time dlcore's loader against PyTorch's DataLoader with Pillow, on full-size JPEGs.

    python benchmarks/loader.py PHOTOS            the first pass and later passes, in turn
    python benchmarks/loader.py PHOTOS --scaling  time and memory at ten times the images
    python benchmarks/loader.py PHOTOS --waiting  how long AlexNet's training waits for images

PHOTOS is a folder of JPEGs, which are copied until there are --images of them. A pass goes from the
folder's path to every shuffled, cropped, flipped and normalised float32 batch of 224 x 224 images.
dlcore's first pass starts with no decoded images. The files are in the system's page cache.
"""

import argparse
import itertools
import math
import multiprocessing
import os
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import dlcore as dl
from dlcore.backends.cache import cache_folder
from dlcore.data.augment import MAX_STRETCH, Augmentation, Pipeline, Preprocessing
from dlcore.data.batches import Batches, plan_batches, unmarked

SIZE, BATCH, CLASSES, CROP = 224, 64, 10, 0.35
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
WANTED = Preprocessing((SIZE, SIZE), 3, centre=0.875, mean=MEAN, std=STD)


def fill(folder: Path, photos: Path, count: int) -> Path:
    sources = [Path(name) for name in dl.data.load_inputs(photos).names]
    for number, source in zip(range(count), itertools.cycle(sources)):
        target = folder / f"class{number % CLASSES}" / f"{number}{source.suffix}"
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    os.sync()  # or writing these out would be timed with the first pass
    return folder


def forget_decoded_images() -> None:
    shutil.rmtree(cache_folder("images"), ignore_errors=True)


def dlcore_passes(folder: Path) -> Iterator[tuple[int, float]]:
    """What `fit` does for its images, less the model. Yields (images, a mean) after each pass."""
    pixels = dl.data.load(folder).whole.pixels(WANTED.decoded_size, 3)
    batches = Batches(pixels, BATCH)
    pipeline = Pipeline(pixels, WANTED, Augmentation(crop=CROP, flip=True))

    images = dl.zeros((BATCH, SIZE, SIZE, 3))  # assigned, so that the compiler can skip no pixel

    @dl.compile
    def step(table: dl.Tensor, rows: dl.Tensor, keys: dl.Tensor) -> dl.Tensor:
        images.assign(pipeline.augmented(table, unmarked(rows), keys))
        return images[:, SIZE // 2, SIZE // 2].mean()

    for epoch in itertools.count():
        generator = np.random.default_rng(epoch)
        plan, count, total = plan_batches(generator.permutation(len(pixels)), BATCH), 0, 0.0
        for rows, samples in batches.over(plan):
            keys = generator.integers(0, 2**32, BATCH, np.uint32)
            total += step(batches.table, rows, keys).item()
            count += int((samples >= 0).sum())
        yield count, total / len(plan)


class Photos:
    """The steps of torchvision's ImageFolder and transforms, with dlcore's crop."""

    def __init__(self, folder: Path, as_floats: bool) -> None:
        self.paths, self.as_floats = sorted(folder.glob("*/*")), as_floats

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        import torch

        image = Image.open(self.paths[index]).convert("RGB")
        square = min(image.size)
        side = square * math.sqrt(random.uniform(CROP, 1))
        stretch = MAX_STRETCH ** random.uniform(-0.5, 0.5)
        width, height = min(side * stretch, square), min(side / stretch, square)
        x = (image.width - square) / 2 + random.uniform(0, square - width)
        y = (image.height - square) / 2 + random.uniform(0, square - height)
        image = image.crop((x, y, x + width, y + height))
        image = image.resize((SIZE, SIZE), Image.Resampling.BILINEAR)
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
        return normalised(pixels) if self.as_floats else pixels, index % CLASSES


def normalised(pixels: Any) -> Any:
    import torch

    mean, std = (255 * torch.tensor(values)[:, None, None] for values in (MEAN, STD))
    return pixels.float().sub_(mean).div_(std)


def torch_passes(folder: Path, as_floats: bool) -> Iterator[tuple[int, float]]:
    """Workers send floats, as in the usual recipe, or bytes that are normalised by the batch."""
    import torch

    torch.set_num_threads(1)  # its spinning threads would slow the workers
    loader = torch.utils.data.DataLoader(
        Photos(folder, as_floats),
        BATCH,
        shuffle=True,
        num_workers=dl.get_threads(),
        persistent_workers=True,
    )
    while True:
        count, total = 0, 0.0
        for images, _ in loader:
            images = images if as_floats else normalised(images)
            assert images.shape[1:] == (3, SIZE, SIZE)
            count += len(images)
            total += images[:, :, SIZE // 2, SIZE // 2].mean().item()
        yield count, total / len(loader)


def timed(passes: Iterator[tuple[int, float]], images: int) -> tuple[float, float]:
    """(seconds, mean) of the next pass."""
    start = time.perf_counter()
    count, mean = next(passes)
    assert count == images
    return time.perf_counter() - start, mean


def race(folder: Path, images: int, rounds: int) -> None:
    loaders: dict[str, Callable[[], Iterator[tuple[int, float]]]] = {
        "dlcore": lambda: dlcore_passes(folder),
        "torch-floats": lambda: torch_passes(folder, as_floats=True),
        "torch-bytes": lambda: torch_passes(folder, as_floats=False),
    }
    import torch  # noqa: F401 (before the clock starts)

    next(loaders["dlcore"]())  # compiles the kernels
    times: dict[tuple[str, str], list[float]] = {}
    for _ in range(rounds):
        forget_decoded_images()
        means = []
        for name, make in loaders.items():
            passes = make()
            for which in ("first", "later"):
                seconds, mean = timed(passes, images)
                times.setdefault((which, name), []).append(seconds)
                means.append(mean)
        assert np.ptp(means) < 0.15, f"the loaders' images differ: {means}"
    for which in ("first", "later"):
        ours = times[which, "dlcore"]
        cells = [f"dlcore {images / statistics.median(ours):,.0f}"]
        for peer in list(loaders)[1:]:
            theirs = times[which, peer]
            ratio = statistics.median(a / b for a, b in zip(theirs, ours))
            cells.append(f"{peer} {images / statistics.median(theirs):,.0f} ({ratio:.2f}x)")
        print(f"{which} pass, images/s:  {'  '.join(cells)}")


def two_passes(folder: Path, images: int) -> str:
    dl.set_device("cpu")
    forget_decoded_images()
    passes = dlcore_passes(folder)
    first, later = (timed(passes, images)[0] for _ in range(2))
    status = Path("/proc/self/status").read_text().split()
    peak = int(status[status.index("VmHWM:") + 1]) / 1024
    return (
        f"{images:>7,} images: first pass {first:.2f} s, later {later:.2f} s, "
        f"peak resident memory {peak:.0f} MiB"
    )


def scaling(scratch: Path, photos: Path, images: int) -> None:
    """Each size has a new process, so that its peak memory is its own. Linux only."""
    small, large = (fill(scratch / f"{n}", photos, n) for n in (images, 10 * images))
    next(dlcore_passes(small))  # compiles the kernels
    for folder in (small, large):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(two_passes, folder, int(folder.name)).result())


def waiting(folder: Path) -> None:
    for line in dl.fit("alexnet", folder, epochs=2, verbose=False):
        speed, share = line["images_per_second"], line["data_wait"]
        print(f"epoch {line['epoch']}: {speed:.0f} images/s, waiting {share:.2%} of the time")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("photos", type=Path)
    parser.add_argument("--images", type=int, default=1920)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scaling", action="store_true")
    parser.add_argument("--waiting", action="store_true")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["DLCORE_CACHE"] = str(scratch / "cache")
        dl.set_device("cpu")
        print(f"{dl.describe_device()}, {dl.get_threads()} threads")
        if args.scaling:
            scaling(scratch, args.photos, args.images)
        elif args.waiting:
            waiting(fill(scratch / "photos", args.photos, args.images))
        else:
            race(fill(scratch / "photos", args.photos, args.images), args.images, args.rounds)


if __name__ == "__main__":
    main()
