"""The seam: all that the backend asks of a GPU. CuPy fills it, and in tests an emulator does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from dlcore.core.backend import Launch
from dlcore.core.spec import Array, Shape

# Products ask for fused multiply-adds by name. Leaving the rest unfused keeps a formula's bits the
# same in every kernel that it is fused into.
NVRTC_OPTIONS = ("--std=c++17", "--fmad=false")

Function = Callable[[int, tuple[Array, ...]], None]  # launches on (blocks, arrays)


@dataclass(frozen=True)
class Card:
    name: str
    arch: int  # 90 for compute capability 9.0
    multiprocessors: int
    shared_bytes: int  # the most that one block may have

    @property
    def precisions(self) -> tuple[str, ...]:
        if self.arch >= 80:
            return "fp32", "tf32", "bf16", "fp16"
        return ("fp32", "fp16") if self.arch >= 75 else ("fp32",)

    def shared_for(self, resident: int) -> int:
        """A block's shared memory if `resident` of them are to fit on a multiprocessor."""
        reserved = 1024 if self.arch >= 80 else 0  # by the driver, for each block
        return (self.shared_bytes + reserved) // resident - reserved


class Driver(Protocol):
    """Calls take effect in order, but only `download` and `synchronize` wait for the GPU."""

    card: Card
    xp: Any  # the namespace for an operation that has only its reference

    def empty(self, shape: Shape, dtype: np.dtype) -> Array:
        """Raises MemoryError if the GPU is full."""

    def free_bytes(self) -> int: ...

    def upload(self, target: Array, source: np.ndarray) -> None:
        """Both are C-ordered and of one dtype. `source` may change once this returns."""

    def copy(self, target: Array, source: Array) -> None:
        """From a device array of any layout and dtype."""

    def borrow(self, array: Array) -> Array | None:
        """An array from outside as one that kernels can take, if that needs no copy."""

    def download(self, array: Array) -> np.ndarray: ...

    def synchronize(self) -> None: ...

    def compile(self, text: str, function: str, shared: int) -> Function:
        """A kernel whose blocks have 256 threads and `shared` bytes. Any thread may call this."""

    def capture(self, launches: Sequence[Launch]) -> Launch:
        """These launches of kernels as one CUDA graph. It keeps no array alive."""

    def time(self, launch: Launch) -> float:
        """The seconds that it takes on the GPU."""
