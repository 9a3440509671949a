from dataclasses import replace
from functools import cache

import pytest

from dlcore.core import context

pytest.importorskip("llvmlite")

from dlcore.backends.cpu import CpuBackend
from dlcore.backends.cpu.target import host_target

# (lanes, registers). LLVM splits vectors that are wider than the host's, so each runs anywhere.
WIDTHS = {"avx512": (16, 32), "avx2": (8, 16), "neon": (4, 32)}


@cache
def backend_with(width):
    lanes, registers = WIDTHS[width]
    return CpuBackend(replace(host_target(), lanes=lanes, registers=registers))


@pytest.fixture(params=WIDTHS)
def width(request):
    """Run the test with each vector width."""
    context.device.chosen = backend_with(request.param)
    return request.param
