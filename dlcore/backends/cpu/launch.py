"""A compiled kernel, and its launches on given buffers."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from dlcore.backends.cpu import jit, workers
from dlcore.backends.cpu.builder import INDEX
from dlcore.backends.cpu.plan import Plan
from dlcore.backends.cpu.workers import LAUNCH
from dlcore.core.backend import Launch
from dlcore.core.spec import Array


@dataclass(eq=False)
class NativeLaunch:
    program: bytes
    scratch: int
    is_parallel: bool
    kept_alive: Any
    buffers: Sequence[Any] = ()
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
        self._packings: WeakValueDictionary[int, NativeLaunch] = WeakValueDictionary()

    def bind(
        self, inputs: Sequence[Array], outputs: Sequence[Array], workspace: Array
    ) -> NativeLaunch:
        buffers = [*inputs, *outputs, workspace]
        if not self.kept:
            return self._launch(self._running, buffers, self.is_parallel)
        packing = self._packing(inputs[1], len(buffers))
        launch = self._launch(self._running, [*buffers, packing.buffers[-1]], self.is_parallel)
        launch.prepare = packing
        return launch

    def _packing(self, weights: Array, count: int) -> NativeLaunch:
        """Launches on the same weights share one packed copy."""
        packing = self._packings.get(weights.ctypes.data)
        if packing is None:
            buffers = [None, weights, *[None] * (count - 2), workers.aligned((self.kept,))]
            packing = self._launch(self._preparing, buffers, is_parallel=True)
            self._packings[weights.ctypes.data] = packing
        return packing

    def _launch(
        self, stages: tuple[int, int], buffers: list[Any], is_parallel: bool
    ) -> NativeLaunch:
        table = array("q", [*map(id, buffers)])
        program = LAUNCH.pack(*stages, table.buffer_info()[0])
        return NativeLaunch(program, self.scratch, is_parallel, self, buffers, table)
