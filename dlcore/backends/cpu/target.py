"""The processor that kernels are specialised to."""

from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    lanes: int  # float32s in a vector register
    registers: int

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")


@cache
def host_target() -> Target:
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
    registers = 16 if triple.startswith("x86_64") and lanes < 16 else 32
    return Target(triple, llvm.get_host_cpu_name(), features.flatten(), lanes, registers)
