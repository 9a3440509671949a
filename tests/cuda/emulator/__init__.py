"""A GPU for the tests: g++ compiles the real CUDA source, and runtime.cpp runs it on the CPU.

It stands where CuPy does, so lowering, launch geometry and argument packing are the real ones.
It does not execute PTX, run blocks at the same time, or model time.
"""

import ctypes
import gc
import hashlib
import platform
import shutil
import subprocess
import tempfile
import threading
import time
import weakref
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from dlcore.backends.cache import cache_folder
from dlcore.backends.cuda import CudaBackend
from dlcore.backends.cuda.driver import Card
from tests.cuda.emulator.memory import DeviceArray, Namespace, guarded, set_apart

HERE = Path(__file__).parent
H100 = Card("emulated H100", 90, multiprocessors=132, shared_bytes=227 << 10)
T4 = Card("emulated T4", 75, multiprocessors=40, shared_bytes=64 << 10)

COMMON = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-mfma", "-mf16c", f"-I{HERE}"]
KERNEL = [
    *["-O1", "-nostdlib", "-fno-exceptions", "-fno-gnu-unique", "-Wl,-Bsymbolic"],
    *["-fno-strict-aliasing", "-ffp-contract=off", "-fwrapv"],
    *["-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"],
]
ENTRY = """
extern "C" void entry(void** arguments) {{ call({0}, arguments); }}
extern "C" const char* signature() {{ return signature_of({0}); }}
"""
_one_launch_at_a_time = threading.Lock()


class KernelFault(Exception):
    """Something that would crash a real GPU, hang it, or read garbage there."""


def _build(text, options, mode=ctypes.RTLD_LOCAL):
    headers = [(HERE / name).read_text() for name in ("cuda.h", "machine.h")]
    key = hashlib.sha256(repr((text, options, headers)).encode()).hexdigest()
    path = cache_folder("emulator") / f"{key}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            command = ["g++", *COMMON, *options, "-xc++", "-", "-o", draft]
            done = subprocess.run(command, input=text, text=True, capture_output=True)
            if done.returncode:
                raise RuntimeError(done.stderr)
            draft.replace(path)
    return ctypes.CDLL(str(path), mode)


@cache
def runtime():
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("the CUDA emulator runs on x86-64 Linux")
    if not {"fma", "f16c"} <= set(Path("/proc/cpuinfo").read_text().split()):
        pytest.skip("the CUDA emulator needs a processor with FMA and F16C")
    if not shutil.which("g++"):
        pytest.skip("the CUDA emulator needs g++")
    library = _build((HERE / "runtime.cpp").read_text(), ["-O2"], ctypes.RTLD_GLOBAL)
    library.emulated_launch.restype = ctypes.c_char_p
    library.emulated_bank_conflicts.restype = ctypes.c_long
    return library


def _letter(dtype):
    return "f" if dtype == np.float32 else {1: "B", 2: "H", 4: "I"}.get(dtype.itemsize, "?")


class EmulatedDriver:
    xp = Namespace()

    def __init__(self, card=H100):
        self.card = card
        self.reverse = False  # the order of threads and blocks, and which guard page arrays touch
        self.edit = lambda text: text  # for planting faults
        self.memory, self.in_use = 8 << 30, 0
        self.launches = self.graph_launches = self.waits = 0
        self._captured = None
        runtime()

    def empty(self, shape, dtype):
        array = guarded(shape, dtype, at_start=self.reverse)
        if array.nbytes > self.free_bytes():
            gc.collect()  # as CuPy does
        if array.nbytes > self.free_bytes():
            raise MemoryError(f"Out of memory allocating {array.nbytes:,} bytes")
        self._account(array.nbytes)
        weakref.finalize(array.host.base, self._account, -array.nbytes)
        return array

    def _account(self, nbytes):
        self.in_use += nbytes

    def free_bytes(self):
        return self.memory - self.in_use

    def upload(self, target, source):
        assert (target.shape, target.dtype) == (source.shape, source.dtype)
        assert source.flags.c_contiguous and target.flags.c_contiguous
        target.host[...] = source

    def copy(self, target, source):
        target.host[...] = source.host

    def borrow(self, array):
        is_aligned = array.host.ctypes.data % 16 == 0
        return array if array.flags.c_contiguous and is_aligned else None

    def download(self, array):
        self.synchronize()
        return array.host.copy()

    def synchronize(self):
        assert self._captured is None, "waiting is not allowed during capture"
        self.waits += 1

    def compile(self, text, function, shared):
        assert shared <= self.card.shared_bytes, "too much shared memory for this card"
        text = f'#include "cuda.h"\n{self.edit(text)}{ENTRY.format(function)}'
        library = _build(text, [*KERNEL, f"-D__CUDA_ARCH__={self.card.arch}0"])
        library.signature.restype = ctypes.c_char_p
        signature = library.signature().decode()
        assert 8 * len(signature) <= 4096, "too many arguments for a kernel"

        def launch(blocks, arrays):
            assert 1 <= blocks < 2**31 and all(type(array) is DeviceArray for array in arrays)
            if "".join(_letter(array.dtype) for array in arrays) != signature:
                raise KernelFault(f"the arguments do not match {function}({signature})")
            call = (library.entry, [(a.host.ctypes.data, a.nbytes) for a in arrays], blocks, shared)
            if self._captured is None:
                self._run(*call)
            else:
                self._captured.append(call)

        return launch

    def _run(self, entry, spans, blocks, shared):
        self.launches += 1
        with _one_launch_at_a_time, set_apart(spans, at_start=self.reverse) as addresses:
            pointers = (ctypes.c_void_p * len(addresses))(*addresses)
            failure = runtime().emulated_launch(entry, pointers, blocks, shared, self.reverse)
        if failure:
            raise KernelFault(failure.decode())

    def capture(self, launches):
        """As a CUDA graph does, it runs nothing now and keeps only bare addresses."""
        calls = self._captured = []
        try:
            for launch in launches:
                launch()
        finally:
            self._captured = None

        def replay():
            self.graph_launches += 1
            for call in calls:
                self._run(*call)

        return replay

    def time(self, launch):
        start = time.perf_counter()
        launch()
        return time.perf_counter() - start


@cache
def emulated_backend(card=H100):
    """The real CudaBackend on an emulated card. Skips the test where the emulator cannot run."""
    return CudaBackend(EmulatedDriver(card))
