"""The "numpy" device, and the kernel that stands in wherever a backend has no tuned one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlcore.core.backend import Backend, Kernel, Launch
from dlcore.core.op import Op, run_reference
from dlcore.core.spec import Array, Spec


@dataclass
class ReferenceKernel:
    op: Op
    xp: Any
    name: str = "reference"
    workspace: int = 0

    def bind(self, inputs: Sequence[Array], outputs: Sequence[Array], workspace: Array) -> Launch:
        def launch() -> None:
            with np.errstate(all="ignore"):
                results = run_reference(self.op, self.xp, inputs)
            for output, result in zip(outputs, results):
                output[...] = result

        return launch


class NumpyBackend(Backend):
    name = "numpy"
    description = "plain NumPy"
    has_float64 = True
    fuses = False

    def build(self, op: Op, inputs: tuple[Spec, ...]) -> Kernel:
        return ReferenceKernel(op, self.xp)
