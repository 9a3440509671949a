"""Finding out whether the GPU can be used, and if not, the exact fix."""

import ctypes
import importlib.metadata
import importlib.util
import sys
import warnings

import numpy as np

from dlcore.backends.cuda.cupy_driver import CupyDriver
from dlcore.backends.cuda.driver import Driver
from dlcore.core.errors import DeviceError
from dlcore.core.spec import INT32

OLDEST_ARCH = 70
PROBE = 'extern "C" __global__ void dlcore_probe(int* out) { out[threadIdx.x] = threadIdx.x; }'
NO_DRIVER = (
    "no NVIDIA driver was found: install one so that `nvidia-smi` works "
    "(in Docker, add --gpus all; in Colab, choose a GPU runtime)"
)


def packages(*prefixes: str) -> dict[str, str]:
    """The versions of installed packages whose names start with any of these."""
    found = ((d.metadata["Name"] or "", d) for d in importlib.metadata.distributions())
    named = ((name.lower().replace("_", "-"), package) for name, package in found)
    return {name: package.version for name, package in named if name.startswith(prefixes)}


def cupy_packages() -> list[str]:
    return sorted(name for name in packages("cupy") if name == "cupy" or "cupy-cuda" in name)


def driver_version() -> str | None:
    """The newest CUDA that the NVIDIA driver supports, such as "12.8". It needs no CuPy."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    return f"{version.value // 1000}.{version.value % 1000 // 10}" if version.value else None


def conflict() -> str | None:
    """Two CuPy packages share one folder. They may seem to work, until one is updated."""
    if len(installed := cupy_packages()) < 2:
        return None
    removal = f"pip uninstall {' '.join(installed)}"
    return f"two CuPy packages overwrite each other: {removal}, then {install_command()}"


def install_command() -> str:
    extra = "cuda13" if cupy_packages() == ["cupy-cuda13x"] else "cuda12"
    return f'pip install ".[{extra}]" in dlcore\'s checkout'


def diagnose(error: Exception) -> str:
    """The cause and the fix, for an error from starting CuPy."""
    text, version = f"{type(error).__name__}: {error}", driver_version()
    if words := conflict():
        return words
    if not version:
        return NO_DRIVER
    if "InsufficientDriver" in text:
        fix = "update the driver"
        if version.startswith("12.") and cupy_packages() == ["cupy-cuda13x"]:
            fix += ', or pip uninstall cupy-cuda13x, then pip install ".[cuda12]"'
        return f"the NVIDIA driver stops at CUDA {version}, which is too old for this CuPy: {fix}"
    if "NoDevice" in text:
        return "the driver sees no GPU: check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
    if "InitializationError" in text:
        return "CUDA does not start in a forked process: use multiprocessing's spawn method"
    if isinstance(error, MemoryError) or "MemoryAllocation" in text:
        return "the GPU's memory is full: `nvidia-smi` lists the programs that hold it"
    if "nvrtc" in text.lower() and "NVRTC_ERROR" not in text:
        return f"NVRTC, which compiles the kernels, is missing: {install_command()}"
    if "CUDA headers" in text:
        return f"the CUDA headers that CuPy needs are missing: {install_command()}"
    lines = [line for line in text.splitlines() if line.strip("= ")]
    return f"CuPy does not work ({lines[-1].strip()}): {install_command()}"


def _probe(driver: Driver) -> None:
    out = driver.empty((256,), INT32)
    driver.compile(PROBE, "dlcore_probe", 0)(1, (out,))
    if not np.array_equal(driver.download(out), np.arange(256)):
        raise RuntimeError("a test kernel gave a wrong result")


def working_driver() -> Driver:
    """CuPy imports with no driver, and sees a GPU with no compiler, so run a real kernel."""
    if importlib.util.find_spec("cupy") is None:
        raise DeviceError('CuPy is not installed; for an NVIDIA GPU, pip install ".[cuda12]"')
    try:
        with warnings.catch_warnings(action="ignore"):  # `diagnose` says it better
            driver = CupyDriver()
        if driver.card.arch >= OLDEST_ARCH:
            _probe(driver)
            return driver
    except Exception as error:
        raise DeviceError(diagnose(error)) from error
    raise DeviceError(f"{driver.card.name} is older than Volta (sm_{OLDEST_ARCH}): use the CPU")
