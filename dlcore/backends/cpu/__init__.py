"""The "cpu" device: kernels written in Python, compiled by LLVM for each shape."""

import importlib.util
import platform
import sys

from dlcore.core.errors import DeviceError

if importlib.util.find_spec("llvmlite") is None:
    raise DeviceError("its kernels need llvmlite, which is not installed: pip install llvmlite")
if sys.platform == "win32" or platform.machine() not in ("x86_64", "aarch64", "arm64"):
    raise DeviceError("its kernels need Linux, WSL or macOS, on x86-64 or 64-bit Arm")

from dlcore.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
