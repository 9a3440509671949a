"""Compiling CUDA source for any card with no GPU, through the NVRTC of the `nvrtc` extra."""

import ctypes
import importlib.metadata
import re
from dataclasses import dataclass
from functools import cache

from dlcore.backends.cuda.driver import NVRTC_OPTIONS

ADDED_BY_CUPY = ("-ftz=true", "--device-as-default-execution-space")


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    registers: int
    spilled: int  # bytes that a thread stores because it ran out of registers
    stack: int  # bytes of local memory, which include the spills


@cache
def library() -> ctypes.CDLL:
    """Raises PackageNotFoundError without the extra."""
    files = {f.name: f.locate() for f in importlib.metadata.files("nvidia-cuda-nvrtc-cu12") or []}
    # NVRTC opens its built-ins by name, and the wheel's folder is on no search path.
    ctypes.CDLL(str(next(f for name, f in files.items() if "libnvrtc-builtins.so" in name)))
    return ctypes.CDLL(str(files["libnvrtc.so.12"]))


def _read(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(library(), f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    content = ctypes.create_string_buffer(size.value)
    getattr(library(), f"nvrtcGet{what}")(program, content)
    return content.raw


def compile_for(arch: int, text: str) -> Binary:
    """With the options that a real run has."""
    nvrtc, program = library(), ctypes.c_void_p()
    options = [*NVRTC_OPTIONS, *ADDED_BY_CUPY, f"-arch=sm_{arch}", "--ptxas-options=-v"]
    words = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"kernel.cu", 0, None, None)
    try:
        failed = nvrtc.nvrtcCompileProgram(program, len(options), words)
        log = _read(program, "ProgramLog").decode()
        if failed:
            raise RuntimeError(f"NVRTC failed for sm_{arch}:\n{log}")
        cubin = _read(program, "CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))

    def most(pattern: str) -> int:
        return max(map(int, re.findall(pattern, log)))

    patterns = (r"Used (\d+) registers", r"(\d+) bytes spill stores", r"(\d+) bytes stack frame")
    return Binary(cubin, *map(most, patterns))
