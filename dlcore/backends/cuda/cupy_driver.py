"""The seam, filled by CuPy. Nothing else in dlcore calls CuPy, but for nccl.py."""

import itertools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from dlcore.backends.cuda.driver import NVRTC_OPTIONS, Card, Function
from dlcore.backends.cuda.job import THREADS
from dlcore.core.backend import Launch
from dlcore.core.job import job
from dlcore.core.spec import UINT8, Array, Shape

DEFAULT_SHARED = 48 << 10  # more must be asked for
SMALL_UPLOAD = 64 << 10
CHUNK = 32 << 20


class Slot:
    """Pinned memory for one upload, and its way station on the device if it is large."""

    def __init__(self, cupy: Any) -> None:
        self.host: np.ndarray = np.empty(0, UINT8)
        self.station: Array = None
        self.arrived = cupy.cuda.Event(disable_timing=True)
        self.done = cupy.cuda.Event(disable_timing=True)


class Uploads:
    """Copies from the host that make neither it nor the running step wait.

    The host fills a pinned buffer and goes on. A large copy crosses the bus on a second stream,
    beside the kernels, and only its last hop on the device waits its turn, since the target may
    still be in use. The host waits only when it is a whole ring of slots ahead.
    """

    def __init__(self, cupy: Any) -> None:
        self._cupy, self._lock = cupy, threading.Lock()
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._small = itertools.cycle([Slot(cupy) for _ in range(256)])
        self._large = itertools.cycle([Slot(cupy) for _ in range(6)])

    def send(self, target: Array, source: np.ndarray) -> None:
        data = source.reshape(-1).view(UINT8)
        with self._lock:
            for start in range(0, data.size, CHUNK):
                chunk = data[start : start + CHUNK]
                send = self._send_small if chunk.size <= SMALL_UPLOAD else self._send_large
                send(target.data + start, chunk)

    def _fill(self, slot: Slot, data: np.ndarray) -> int:
        slot.done.synchronize()
        if slot.host.size < data.size:
            pinned = self._cupy.cuda.alloc_pinned_memory(data.size)
            slot.host = np.frombuffer(pinned, UINT8, data.size)
        slot.host[: data.size] = data
        return slot.host.ctypes.data

    def _send_small(self, target: Any, data: np.ndarray) -> None:
        slot = next(self._small)
        target.copy_from_host_async(self._fill(slot, data), data.size)
        slot.done.record()

    def _send_large(self, target: Any, data: np.ndarray) -> None:
        slot = next(self._large)
        address = self._fill(slot, data)
        if slot.station is None or slot.station.size < data.size:
            slot.station = self._cupy.empty(data.size, UINT8)
            # The pool may hand out memory that kernels already launched still use.
            slot.done.record()
            self._stream.wait_event(slot.done)
        slot.station.data.copy_from_host_async(address, data.size, self._stream)
        slot.arrived.record(self._stream)
        self._cupy.cuda.get_current_stream().wait_event(slot.arrived)
        target.copy_from_device_async(slot.station.data, data.size)
        slot.done.record()


class CupyDriver:
    """Works on CuPy's current device and stream, so it is in order with the user's CuPy code."""

    def __init__(self) -> None:
        import cupy

        self.xp = cupy
        # Where the launcher shows each rank only its own GPU, that is number 0.
        if job.local_size > 1:
            cupy.cuda.runtime.setDevice(job.local_rank % cupy.cuda.runtime.getDeviceCount())
        self._device = cupy.cuda.runtime.getDevice()
        found = cupy.cuda.runtime.getDeviceProperties(self._device)
        self.card = Card(
            found["name"].decode(),
            10 * found["major"] + found["minor"],
            found["multiProcessorCount"],
            found["sharedMemPerBlockOptin"],
        )
        self._uploads = Uploads(cupy)

    def empty(self, shape: Shape, dtype: np.dtype) -> Array:
        return self.xp.empty(shape, dtype)

    def free_bytes(self) -> int:
        free, _ = self.xp.cuda.runtime.memGetInfo()
        return free + self.xp.get_default_memory_pool().free_bytes()

    def upload(self, target: Array, source: np.ndarray) -> None:
        self._uploads.send(target, source)

    def copy(self, target: Array, source: Array) -> None:
        source = self.xp.asarray(source)
        is_alike = (source.shape, source.dtype) == (target.shape, target.dtype)
        if is_alike and source.flags.c_contiguous:
            target.data.copy_from_device_async(source.data, source.nbytes)
        else:
            self.xp.copyto(target, source, casting="unsafe")

    def borrow(self, array: Array) -> Array | None:
        array = self.xp.asarray(array)  # which copies only from another GPU
        return array if array.flags.c_contiguous and array.data.ptr % 16 == 0 else None

    def download(self, array: Array) -> np.ndarray:
        return array.get()

    def synchronize(self) -> None:
        self.xp.cuda.get_current_stream().synchronize()

    def compile(self, text: str, function: str, shared: int) -> Function:
        # A new thread has no context, and CuPy gives it none for a source that it has seen before.
        # `with Device` would not do: it binds nothing on device 0, and elsewhere opens device 0.
        self.xp.cuda.runtime.setDevice(self._device)
        raw = self.xp.RawKernel(text, function, NVRTC_OPTIONS)
        raw.compile()
        if shared > DEFAULT_SHARED:
            raw.max_dynamic_shared_size_bytes = shared
        return lambda blocks, arrays: raw((blocks,), (THREADS,), arrays, shared_mem=shared)

    def capture(self, launches: Sequence[Launch]) -> Launch:
        with self.xp.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                for launch in launches:
                    launch()
            finally:
                graph = stream.end_capture()
        return graph.launch

    def time(self, launch: Launch) -> float:
        start, end = self.xp.cuda.Event(), self.xp.cuda.Event()
        start.record()
        launch()
        end.record()
        end.synchronize()
        return self.xp.cuda.get_elapsed_time(start, end) / 1e3
