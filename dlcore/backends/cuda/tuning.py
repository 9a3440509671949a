"""A short search for a large product's tile, on the user's own card.

Every tile adds a sum's terms in the same order, so the choice changes the time and no bit.
"""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from dlcore.backends.cache import cache_folder, store
from dlcore.backends.cuda.driver import Driver
from dlcore.backends.cuda.kernels import CudaKernel
from dlcore.backends.cuda.source import Source
from dlcore.backends.cuda.storage import Half, array_dtype
from dlcore.core.spec import Array, Spec

CANDIDATES = 4
ROUNDS, REPEATS = 3, 4


def _noise(driver: Driver, spec: Spec) -> Array:
    """An array of ordinary numbers: a GPU multiplies zeros faster than data."""
    numbers = np.random.default_rng(0).uniform(-1, 1, 4099).astype(np.float32)
    if isinstance(spec.dtype, Half):
        numbers = numbers.astype(np.float16).view(np.uint16)  # read as bf16, they are finite too
    dtype = array_dtype(spec.dtype)
    array = driver.empty(spec.shape, dtype)
    if dtype.kind != "f" and not isinstance(spec.dtype, Half):
        numbers = np.zeros_like(numbers)  # the fault flag: with any other value nothing is updated
    driver.upload(array, np.resize(numbers.astype(dtype), spec.shape))
    return array


def _search(driver: Driver, kernels: Sequence[CudaKernel], specs: Sequence[Spec]) -> int:
    arrays = [_noise(driver, spec) for spec in specs]
    launches = [kernel.bind(arrays, [], None) for kernel in kernels]
    graphs = [driver.capture([launch] * REPEATS) for launch in launches]
    times = np.min([[driver.time(graph) for graph in graphs] for _ in range(ROUNDS)], axis=0)
    return int(times.argmin())


def fastest(driver: Driver, write: Callable[[int], Source], specs: Sequence[Spec]) -> CudaKernel:
    """The best of the sources `write(0)`, `write(1)`, ..., which take arrays of `specs`."""
    sources = list(dict.fromkeys(map(write, range(CANDIDATES))))
    key = hashlib.sha256(repr((driver.card, sources)).encode()).hexdigest()
    path = cache_folder("tiles") / key
    with suppress(OSError, ValueError, IndexError):
        return CudaKernel(driver, sources[int(path.read_bytes())], specs)
    kernels = [CudaKernel(driver, source, specs) for source in sources]
    try:
        best = _search(driver, kernels, specs)
    except MemoryError:  # no room to try them now
        return kernels[0]
    store(path, b"%d" % best)
    return kernels[best]
