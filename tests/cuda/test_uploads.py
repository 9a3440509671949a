"""The order of uploads across two streams, on a mock of CuPy that is as late as it may be."""

import ctypes
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

from dlcore.backends.cuda import cupy_driver
from dlcore.backends.cuda.cupy_driver import SMALL_UPLOAD, Uploads


class Stream:
    """Does its work only when something waits for it."""

    def __init__(self):
        self.work, self.queued, self.done = deque(), 0, 0

    def add(self, action):
        self.work.append(action)
        self.queued += 1

    def run_to(self, count):
        while self.done < count:
            self.done += 1
            self.work.popleft()()

    def wait_event(self, event):
        stream, count = event.mark
        self.add(lambda: stream.run_to(count))


class LateCupy:
    def __init__(self):
        self.main, self.side, self.host_waits = Stream(), Stream(), 0
        self.cuda = SimpleNamespace(
            Stream=lambda non_blocking: self.side,
            Event=lambda disable_timing: Event(self),
            get_current_stream=lambda: self.main,
            alloc_pinned_memory=bytearray,
        )

    def empty(self, size, dtype):
        host = np.zeros(size, dtype)
        return SimpleNamespace(host=host, size=size, data=Pointer(self, host))


class Event:
    def __init__(self, cupy):
        self.cupy, self.mark = cupy, (cupy.main, 0)

    def record(self, stream=None):
        stream = stream or self.cupy.main
        self.mark = stream, stream.queued

    def synchronize(self):
        stream, count = self.mark
        self.cupy.host_waits += stream.done < count
        stream.run_to(count)


class Pointer:
    def __init__(self, cupy, host):
        self.cupy, self.host = cupy, host

    def __add__(self, offset):
        return Pointer(self.cupy, self.host[offset:])

    def copy_from_host_async(self, address, size, stream=None):
        assert size <= self.host.size
        (stream or self.cupy.main).add(lambda: ctypes.memmove(self.host.ctypes.data, address, size))

    def copy_from_device_async(self, source, size):
        self.copy_from_host_async(source.host.ctypes.data, size)


def send_batches(size, count, is_side_early=False):
    """Upload batch after batch from one buffer to one array, with a kernel reading each."""
    cupy, seen = LateCupy(), []
    uploads, target = Uploads(cupy), cupy.empty(size, np.uint8)
    batches = np.random.default_rng(0).integers(0, 256, (count, size), np.uint8)
    source = np.empty(size, np.uint8)
    for batch in batches:
        source[:] = batch
        uploads.send(target, source)
        if is_side_early:
            cupy.side.run_to(cupy.side.queued)
        cupy.main.add(lambda: seen.append(target.host.copy()))
    cupy.main.run_to(cupy.main.queued)
    np.testing.assert_array_equal(seen, batches)
    return cupy


@pytest.mark.parametrize("is_side_early", [False, True])
@pytest.mark.parametrize(("size", "count"), [(7, 600), (SMALL_UPLOAD + 1, 15)])
def test_each_kernel_sees_its_own_batch(size, count, is_side_early):
    assert send_batches(size, count, is_side_early).host_waits  # so the ring came round


def test_a_huge_upload_goes_in_chunks(monkeypatch):
    monkeypatch.setattr(cupy_driver, "CHUNK", 2 * SMALL_UPLOAD)
    send_batches(15 * SMALL_UPLOAD - 3, 2)


def test_large_uploads_use_the_second_stream_and_the_host_runs_ahead():
    cupy = send_batches(SMALL_UPLOAD + 1, 6)
    assert cupy.side.done and not cupy.host_waits
