"""How elements lie in the GPU's memory, and their names in CUDA C++."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dlcore.core.spec import BOOL, FLOAT32, INT32, UINT8, UINT16, UINT32


@dataclass(frozen=True)
class Half:
    """Stands for a 16-bit float dtype inside a compiled program. No Tensor ever has one."""

    name: str
    itemsize = 2

    def __str__(self) -> str:
        return self.name


HALVES: dict[str, Any] = {"bf16": Half("bf16"), "fp16": Half("fp16")}  # by precision
C_TYPES = {FLOAT32: "float", INT32: "int", UINT32: "u32", UINT16: "u16", UINT8: "u8", BOOL: "bool"}


def c_type(dtype: Any) -> str:
    return dtype.name if isinstance(dtype, Half) else C_TYPES[dtype]


def array_dtype(dtype: Any) -> np.dtype:
    """The dtype of the array that holds such elements."""
    return UINT16 if isinstance(dtype, Half) else dtype


def value_dtype(dtype: Any) -> np.dtype:
    """The dtype that arithmetic sees after loading such an element."""
    return FLOAT32 if isinstance(dtype, Half) else dtype
