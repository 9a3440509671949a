"""A kernel as stages of independent tasks: first while it is written, then ready to launch."""

import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlcore.backends.cpu import jit, workers
from dlcore.backends.cpu.builder import INDEX, Code, Index, View, minimum, unravel
from dlcore.backends.cpu.target import Target
from dlcore.backends.threads import available_cores
from dlcore.core.spec import FLOAT32, Array, Spec, ceil_div, round_up

BUFFERS, SCRATCH, TASK, ROUND = range(4)  # a stage's arguments
LINE = 16  # float32s in a cache line
# Handing out a task costs about as much as moving a few thousand elements.
LEAST_CYCLES = 8000


class Plan(Code):
    """The Code of one kernel, with its buffers and stages."""

    def __init__(self, target: Target, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> None:
        super().__init__(target)
        views = [self.argument(BUFFERS, spec, i) for i, spec in enumerate([*inputs, *outputs])]
        self.inputs, self.outputs = views[: len(inputs)], views[len(inputs) :]
        self.name = ""
        self.stages: list[tuple[int, int, int]] = []  # function, tasks, round
        self.round: Index = 0
        self.workspace = 0
        self.most_scratch = 0
        self._scratch = 0

    def shared(self, *shape: int, dtype: np.dtype = FLOAT32) -> View:
        """Memory that passes from one stage to later ones."""
        spec, start = Spec(shape, dtype), self.workspace
        self.workspace += round_up(spec.nbytes, 64)
        return self.argument(BUFFERS, spec, len(self.inputs) + len(self.outputs), start)

    def scratch(self, *shape: int, dtype: np.dtype = FLOAT32) -> View:
        """Memory of the task's own, which stays in its core's cache. A vector may overrun it."""
        spec, start = Spec(shape, dtype), self._scratch
        self._scratch += round_up(spec.nbytes, 64) + 64
        self.most_scratch = max(self.most_scratch, self._scratch)
        return self.argument(SCRATCH, spec, start=start)

    @contextmanager
    def stage(self, *counts: int) -> Iterator[tuple[Index, ...]]:
        """A grid of tasks that may run in any order. Stages run one after another."""
        self._scratch = 0
        self.stages.append((self.functions, math.prod(counts), 0))
        with self.function(4) as arguments:
            self.round = arguments[ROUND]
            yield unravel(arguments[TASK], counts)

    @contextmanager
    def parallel(self, *counts: int, cycles: float) -> Iterator[tuple[Index, ...]]:
        """A stage over a grid of small items, each taking about `cycles`, several to a task."""
        total = math.prod(counts)
        size = share(total, cycles)
        with self.stage(ceil_div(total, size)) as (task,):
            with self.loop(extent(task * size, size, total)) as item:
                yield unravel(task * size + item, counts)

    @contextmanager
    def rounds(self, count: int) -> Iterator[None]:
        """Repeat the stages inside, which see `round` as 0, 1, ..."""
        first = len(self.stages)
        yield
        inside = self.stages[first:]
        self.stages[first:] = [(f, tasks, i) for i in range(count) for f, tasks, _ in inside]


def wanted_tasks(cycles: float) -> int:
    """How many tasks to make of this much work. Never use it to split a sum: cores differ."""
    cores = available_cores()
    most = int(cycles // LEAST_CYCLES)
    return (
        max(1, most) if most < cores else cores * min(most // cores, 1 + int(math.log2(most)) // 2)
    )


def share(count: int, cycles: float) -> int:
    """Items to a task, of `count` that each take about `cycles`."""
    return ceil_div(count, wanted_tasks(count * cycles))


def even_size(count: int, most: float, unit: int = 1) -> int:
    """A block size near or under `most`, in whole units, that leaves no short last block."""
    units = ceil_div(count, unit)
    return ceil_div(units, ceil_div(units, max(int(most) // unit, 1))) * unit


def extent(start: Index, size: int, count: int) -> Index:
    """The length of the block of `size` at `start`, a multiple of it, within `count`."""
    if size >= count or count % size == 0:
        return min(size, count)
    return minimum(count - start, size)


def odd_lines(floats: int) -> int:
    """A row length that spreads a column over all sets of the cache."""
    return floats if floats <= LINE else (ceil_div(floats, LINE) | 1) * LINE


@dataclass
class NativeLaunch:
    program: bytes
    scratch: int
    is_parallel: bool
    buffers: Any  # kept alive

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
        self.name, self.workspace, self.scratch = plan.name, plan.workspace, plan.most_scratch
        addresses = jit.load(plan.source(), plan.functions, plan.target)
        self.stages = np.array([(addresses[f], tasks, i) for f, tasks, i in plan.stages], INDEX)
        self.is_parallel = any(tasks > 1 for _, tasks, _ in plan.stages)
        buffers = len(plan.inputs) + len(plan.outputs) + bool(self.workspace)
        self._head = struct.pack("3q", self.stages.ctypes.data, len(self.stages), buffers)
        self._pack = struct.Struct(f"{buffers}q").pack

    def bind(
        self, inputs: Sequence[Array], outputs: Sequence[Array], workspace: Array
    ) -> NativeLaunch:
        arrays = [*inputs, *outputs, workspace] if self.workspace else [*inputs, *outputs]
        program = self._head + self._pack(*[array.ctypes.data for array in arrays])
        return NativeLaunch(program, self.scratch, self.is_parallel, (self, arrays))
