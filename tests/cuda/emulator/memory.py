"""The emulated GPU's arrays. Each has an unreadable page on both sides, and starts as NaN."""

import ctypes
import itertools
import math
import mmap
from contextlib import contextmanager
from functools import lru_cache

import numpy as np

from dlcore.core.spec import UINT8, round_up

PAGE = mmap.PAGESIZE


class DeviceArray:
    """As much of a CuPy array as dlcore may use. Like one, it never turns into a host array."""

    def __init__(self, host):
        self.host = host
        self.shape, self.dtype, self.flags = host.shape, host.dtype, host.flags
        self.ndim, self.size, self.nbytes = host.ndim, host.size, host.nbytes

    @property
    def __cuda_array_interface__(self):
        return self.host.__array_interface__

    def __array__(self, dtype=None, copy=None):
        raise TypeError("a device array must be downloaded before the host can read it")

    def __dlpack__(self, **options):
        return self.host.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.host.__dlpack_device__()

    def __len__(self):
        return len(self.host)

    def __getitem__(self, key):
        return DeviceArray(self.host[key])

    def reshape(self, shape):
        return DeviceArray(self.host.reshape(shape))

    def view(self, dtype):
        return DeviceArray(self.host.view(dtype))

    def min(self):
        return self.host.min()

    def max(self):
        return self.host.max()


def guarded(shape, dtype, at_start):
    """An array whose last byte touches a guard page, or with `at_start` whose first does."""
    nbytes = math.prod(shape) * dtype.itemsize
    room = round_up(nbytes, PAGE)
    pages = np.frombuffer(mmap.mmap(-1, room + 2 * PAGE, mmap.MAP_PRIVATE), np.uint8)
    for start in (0, PAGE + room):
        address = ctypes.c_void_p(pages.ctypes.data + start)
        if ctypes.pythonapi.mprotect(address, ctypes.c_size_t(PAGE), 0):
            raise OSError("could not set up a guard page")
    start = PAGE if at_start else PAGE + room - nbytes
    data = pages[start : start + nbytes]
    data[:] = 0xFF
    return DeviceArray(data.view(dtype).reshape(shape))


@lru_cache(maxsize=2048)
def _stand_in(position, nbytes, at_start):
    return guarded((nbytes,), UINT8, at_start).host


@contextmanager
def set_apart(spans, at_start):
    """Moves each (address, bytes) to guarded pages for a launch, and gives their addresses there.

    A program's arrays are neighbours in one arena, where an overrun would meet no guard.
    """
    ordered = sorted(set(spans))
    for (start, nbytes), (following, _) in itertools.pairwise(ordered):
        assert start + nbytes <= following, "two arrays of one launch overlap"
    homes = {span: _stand_in(n, span[1], at_start) for n, span in enumerate(ordered)}
    for (address, nbytes), home in homes.items():
        ctypes.memmove(home.ctypes.data, address, nbytes)
    yield [homes[span].ctypes.data for span in spans]
    for (address, nbytes), home in homes.items():
        ctypes.memmove(address, home.ctypes.data, nbytes)


class Namespace:
    """NumPy in CuPy's role, for operations that run their reference."""

    def __getattr__(self, name):
        return getattr(np, name)

    def asarray(self, array, dtype=None):
        return np.asarray(array.host if isinstance(array, DeviceArray) else array, dtype)
