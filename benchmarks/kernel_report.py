"""Compile the kernels that the models use for four generations of card. It needs no GPU.

    python benchmarks/kernel_report.py                 a share of the cards and precisions
    python benchmarks/kernel_report.py --all           every model, card, precision and tile
    python benchmarks/kernel_report.py alexnet --arch 90 --precision bf16 --each

The kernels are those of `dl.fit` at batch 128: augmentation, the training step and validation.
It fails if one spills registers, or wants more shared memory than its card has. No kernel runs, so
there are no times here. "MB" is the size of the arrays that the training step's launches touch.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError
from typing import Any

import numpy as np
import nvrtc

import dlcore as dl
from dlcore.backends.cuda import CudaBackend, tuning
from dlcore.backends.cuda.driver import Card
from dlcore.backends.cuda.kernels import CudaKernel
from dlcore.backends.cuda.parts import Bundle
from dlcore.backends.cuda.source import Source
from dlcore.core import context
from dlcore.core.op import Op
from dlcore.core.spec import Spec

CARDS = {
    75: Card("T4", 75, multiprocessors=40, shared_bytes=64 << 10),
    80: Card("A100", 80, multiprocessors=108, shared_bytes=163 << 10),
    90: Card("H100", 90, multiprocessors=132, shared_bytes=227 << 10),
    120: Card("RTX 5090", 120, multiprocessors=170, shared_bytes=99 << 10),
}
BATCH = 128
# Slow to compile, so by default these get only one card in so many.
THINNED = {"alexnet-2012": 2, "zfnet": 2, "resnet18": 4}
compile_for = cache(nvrtc.compile_for)


class IdleDriver:
    """Takes a GPU's place and runs nothing, so every result reads as zero."""

    xp = np
    empty = staticmethod(np.zeros)

    def __init__(self, card: Card) -> None:
        self.card = card
        self.graphs: list[list[Any]] = []

    def free_bytes(self) -> int:
        return 16 << 30

    def download(self, array: np.ndarray) -> np.ndarray:
        return np.zeros(array.shape, array.dtype)

    def capture(self, launches: list[Any]) -> Any:
        self.graphs.append(launches)
        return self._nothing

    def compile(self, text: str, function: str, shared: int) -> Any:
        return self._nothing

    def _nothing(self, *arguments: Any) -> None:
        pass

    upload = copy = borrow = synchronize = _nothing


class Collector(CudaBackend):
    """The real backend, which keeps each source that it would have compiled."""

    def __init__(self, card: Card, tiles: int) -> None:
        self.idle = IdleDriver(card)
        super().__init__(self.idle)  # type: ignore[arg-type]
        self.searches, self.tiles = False, tiles
        self.sources: dict[Source, str] = {}  # with what each computes

    def build(self, op: Op, inputs: tuple[Spec, ...]) -> Any:
        kernel = super().build(op, inputs)
        if isinstance(kernel, CudaKernel) and isinstance(op, Bundle):
            for rank in range(self.tiles if op.is_large_product else 1):
                self.sources[self.source(op, inputs, rank)] = op.label
        return kernel


@dataclass(frozen=True)
class Row:
    source: Source
    label: str
    binary: nvrtc.Binary

    def faults(self, card: Card) -> Iterator[str]:
        if self.binary.spilled:
            yield f"spills {self.binary.spilled} bytes"
        if self.source.shared > card.shared_bytes:
            yield f"wants {self.source.shared} bytes of shared memory, of {card.shared_bytes}"


@cache
def model_and_data(name: str) -> tuple[dl.nn.Module, Any, dict[str, Any]]:
    entry = dl.models.CATALOGUE[name]
    is_photos = entry.channels == 3
    side = 256 if is_photos else entry.image_size
    images = np.random.default_rng(0).integers(0, 256, (BATCH, side, side, entry.channels), "uint8")
    part = images, np.arange(BATCH) % 10
    return dl.models.create(name), (part, part), {"crop": 0.6, "flip": True} if is_photos else {}


def collect(name: str, card: Card, precision: str, tiles: int) -> Collector:
    backend = context.device.chosen = Collector(card, tiles)
    model, data, changes = model_and_data(name)
    dl.fit(model, data, epochs=1, batch_size=BATCH, precision=precision, verbose=False, **changes)
    return backend


def line(start: str, rows: list[Row], end: str) -> str:
    registers = max(row.binary.registers for row in rows)
    shared = max(row.source.shared for row in rows) / 1024
    return f"{start:<40}{registers:>10}{shared:>11.0f}{sum(r.binary.spilled for r in rows):>8}{end}"


class Report:
    """One model on one card. Its kernels compile in `pool` while the next model is traced."""

    def __init__(self, name: str, card: Card, precision: str, tiles: int, pool: Executor) -> None:
        backend = collect(name, card, precision, tiles)
        step = max(backend.idle.graphs, key=len)
        self.title, self.card = f"{name:<14}sm_{card.arch:<5}{precision}", card
        self.sources, self.launches = backend.sources, len(step)
        self.moved = sum(array.nbytes for launch in step for array in launch.arrays) / 1e6
        self.binaries = pool.map(lambda source: compile_for(card.arch, source.text), self.sources)

    def show(self, each: bool) -> list[str]:
        """Print the kernels once they are compiled, and return what is wrong with them."""
        rows = [Row(*pair, binary) for pair, binary in zip(self.sources.items(), self.binaries)]
        counts = f"{len(rows):>9}{self.launches:>10}{self.moved:>8.0f}"
        print(line(self.title, rows, counts), flush=True)
        for row in rows if each else []:
            print(line(f"  {row.source.name}", [row], f"   {row.label[:70]}"))
        return [
            f"{' '.join(self.title.split())}: {row.source.name} ({row.label[:70]}) {fault}"
            for row in rows
            for fault in row.faults(self.card)
        ]


def chosen(args: argparse.Namespace) -> Iterator[tuple[str, Card, str]]:
    """By default, precisions take turns, so that each card meets each of its own in some model."""
    cards = [CARDS[args.arch]] if args.arch else list(CARDS.values())
    for number, name in enumerate(args.models or dl.models.CATALOGUE):
        gap = 1 if args.all or args.models or args.arch else THINNED.get(name, 1)
        for turn, card in enumerate(cards, number):
            own = card.precisions
            usual = own if args.all else [own[turn % len(own)]]
            for precision in [args.precision] if args.precision else usual:
                if precision in own and (turn + 1) % gap == 0:
                    yield name, card, precision


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", help=f"of {', '.join(dl.models.CATALOGUE)}")
    parser.add_argument("--arch", type=int, choices=CARDS)
    parser.add_argument("--precision", choices=dl.backends.PRECISIONS)
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--each", action="store_true", help="a line for each kernel")
    args = parser.parse_args(arguments)
    if unknown := set(args.models) - set(dl.models.CATALOGUE):
        parser.error(f"there is no model {', '.join(unknown)}")
    try:
        nvrtc.library()
    except PackageNotFoundError:
        sys.exit('NVRTC 12 is not installed: pip install ".[nvrtc]" in dlcore\'s checkout')

    print(f"{'model':<14}{'card':<8}{'precision':<18} registers  shared KB  spills", end="")
    print("  kernels  launches      MB")
    if not any(chosen(args)):
        parser.error(f"sm_{args.arch} has no {args.precision}")
    tiles = tuning.CANDIDATES if args.all else 1
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # NVRTC runs outside Python's lock
        reports = [Report(*case, tiles, pool) for case in chosen(args)]
        faults = [fault for report in reports for fault in report.show(args.each)]
    print("\n".join(faults) or "No kernel spills, and each fits in its card's shared memory.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
