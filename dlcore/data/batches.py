"""Getting batches to the device.

A compiled step reads its images from one table on the device, by row numbers. A set that fits is
that table. For a larger one the table is a window of a few batches, and a thread gathers the next
window while this one is in use.
"""

import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dlcore.core import context
from dlcore.core.job import job
from dlcore.core.spec import MAX_ELEMENTS, Spec, ceil_div, check_size
from dlcore.core.tensor import Tensor
from dlcore.data.dataset import Pixels
from dlcore.ops.pointwise import where

WINDOW_BYTES = 16 << 20


def plan_batches(order: np.ndarray, size: int) -> np.ndarray:
    """Sample numbers as rows of `size`, since each new shape would compile new kernels.

    The last row is filled up with repeats, marked as ~number so that they can count for nothing.
    """
    plan = np.resize(order.astype(np.int32), ceil_div(len(order), size) * size)
    plan[len(order) :] = ~plan[len(order) :]
    return plan.reshape(-1, size)


def share_of(plan: np.ndarray, rank: int = job.rank) -> np.ndarray:
    """A rank's part of each batch. Marked repeats make all ranks' parts equally long."""
    size = plan.shape[1]
    share = ceil_div(size, job.size)
    columns = np.arange(rank * share, (rank + 1) * share)
    own = plan.take(columns, axis=1, mode="wrap")
    return np.where((columns >= size) & (own >= 0), ~own, own)


def unmarked(numbers: Tensor) -> Tensor:
    return where(numbers < 0, ~numbers, numbers)


class Batches:
    def __init__(self, pixels: Pixels, size: int) -> None:
        self.pixels, self.size = pixels, size
        self.waited = 0.0  # seconds that callers of `over` have spent waiting for images
        backend = context.backend()
        image_bytes = math.prod(pixels.shape[1:]) * pixels.dtype.itemsize
        room = min(backend.resident_bytes, MAX_ELEMENTS)
        self.is_resident = len(pixels) * image_bytes <= room
        window = max(1, WINDOW_BYTES // (size * image_bytes)) * size
        spec = Spec((len(pixels) if self.is_resident else window, *pixels.shape[1:]), pixels.dtype)
        check_size(spec.shape)
        self.table = Tensor(backend.empty(spec), spec)
        if self.is_resident:
            for start in range(0, len(pixels), window):
                self._write(pixels[start : start + window], start)

    def over(self, plan: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each batch of a plan, (its rows in `table`, its samples). Both may be marked."""
        return ((samples, samples) for samples in plan) if self.is_resident else self._stream(plan)

    def _stream(self, plan: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        rows = np.arange(len(self.table), dtype=np.int32).reshape(-1, self.size)
        with ThreadPoolExecutor(1, "dlcore-prefetch") as thread:
            coming = thread.submit(self._gather, plan[: len(rows)]) if len(plan) else None
            for start in range(0, len(plan), len(rows)):
                assert coming is not None
                began, end = time.perf_counter(), start + len(rows)
                self._write(coming.result())
                if end < len(plan):
                    coming = thread.submit(self._gather, plan[end : end + len(rows)])
                self.waited += time.perf_counter() - began
                yield from zip(rows, plan[start:end])

    def _gather(self, plan: np.ndarray) -> np.ndarray:
        return self.pixels[np.where(plan < 0, ~plan, plan).ravel()]

    def _write(self, images: np.ndarray, start: int = 0) -> None:
        context.backend().write(self.table.pin()[start : start + len(images)], images)
