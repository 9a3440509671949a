"""A compiled kernel, and its launches on given buffers."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlcore.backends.cpu import jit, workers
from dlcore.backends.cpu.builder import INDEX
from dlcore.backends.cpu.plan import Plan
from dlcore.backends.cpu.workers import LAUNCH
from dlcore.core.backend import Launch
from dlcore.core.spec import Array


@dataclass(slots=True)
class NativeLaunch:
    program: bytes
    scratch: int
    is_parallel: bool
    kept_alive: Any
    table: Any = None  # the buffers' ids, which the program reads afresh on each run
    prepare: Launch | None = None  # must run first, and again when the weights change

    def __call__(self) -> None:
        workers.run(self.program, self.scratch, self.is_parallel)


def joined(launches: Sequence[NativeLaunch]) -> NativeLaunch:
    return NativeLaunch(
        b"".join(launch.program for launch in launches),
        max(launch.scratch for launch in launches),
        any(launch.is_parallel for launch in launches),
        launches,
    )


class NativeKernel:
    def __init__(self, plan: Plan) -> None:
        self.name, self.workspace = plan.name, plan.workspace
        self.scratch, self.kept = plan.most_scratch, plan.kept
        addresses = jit.load(plan.source(), plan.functions, plan.target)
        stages = [(addresses[f], tasks, i) for f, tasks, i in plan.stages + plan.preparation]
        self.stages = np.array(stages, INDEX)
        self.is_parallel = any(tasks > 1 for _, tasks, _ in plan.stages)
        self._running, self._preparing = (
            (part.ctypes.data, len(part)) for part in np.split(self.stages, [len(plan.stages)])
        )

    def bind(
        self, inputs: Sequence[Array], outputs: Sequence[Array], workspace: Array
    ) -> NativeLaunch:
        kept = workers.aligned((self.kept,)) if self.kept else None
        buffers = [*inputs, *outputs, workspace, kept]
        table = array("q", [*map(id, buffers)])
        at, alive = table.buffer_info()[0], (self, buffers)
        program = LAUNCH.pack(*self._running, at)
        launch = NativeLaunch(program, self.scratch, self.is_parallel, alive, table)
        if self.kept:
            program = LAUNCH.pack(*self._preparing, at)
            launch.prepare = NativeLaunch(program, self.scratch, True, alive, table)
        return launch
