"""A kernel while it is written, as stages of independent tasks."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

import numpy as np

from dlcore.backends.cpu.builder import Code, Index, View, minimum, unravel
from dlcore.backends.cpu.target import Target
from dlcore.backends.threads import available_cores
from dlcore.core.spec import FLOAT32, Spec, ceil_div, round_up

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
        # If the weights seldom change, what is made of them alone is kept between launches.
        self.has_fixed_weights = False
        self.preparation: list[tuple[int, int, int]] = []
        self.kept = 0
        self._is_preparing = False
        self.most_scratch = 0
        self._scratch = 0
        self._in_task = False

    def shared(self, *shape: int, dtype: np.dtype = FLOAT32) -> View:
        """Memory that passes from one stage to later ones."""
        if self._in_task:
            return self.scratch(*shape, dtype=dtype)
        spec, entry = Spec(shape, dtype), len(self.inputs) + len(self.outputs)
        size = round_up(spec.nbytes, 64)
        if self._is_preparing:
            self.kept += size
            return self.argument(BUFFERS, spec, entry + 1, self.kept - size)
        self.workspace += size
        return self.argument(BUFFERS, spec, entry, self.workspace - size)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """The stages inside read only the weights, and write only memory shared inside."""
        first, outer = len(self.stages), self._is_preparing
        self._is_preparing = self.has_fixed_weights
        yield
        if self._is_preparing:
            self.preparation += self.stages[first:]
            del self.stages[first:]
        self._is_preparing = outer

    def scratch(self, *shape: int, dtype: np.dtype = FLOAT32) -> View:
        """Memory of the task's own, which stays in its core's cache. A vector may overrun it."""
        spec, start = Spec(shape, dtype), self._scratch
        self._scratch += round_up(spec.nbytes, 64) + 64
        self.most_scratch = max(self.most_scratch, self._scratch)
        return self.argument(SCRATCH, spec, start=start)

    @contextmanager
    def stage(self, *counts: int) -> Iterator[tuple[Index, ...]]:
        """A grid of tasks that may run in any order. Stages run one after another.

        Inside a task, a stage is just loops.
        """
        before = self._scratch
        if self._in_task:
            with self.loops(*counts) as index:
                yield index
        else:
            self.stages.append((self.functions, math.prod(counts), 0))
            with self.function(4) as arguments:
                self.round, self._in_task = arguments[ROUND], True
                yield unravel(arguments[TASK], counts)
            self._in_task = False
        self._scratch = before

    @contextmanager
    def parallel(self, *counts: int, cycles: float) -> Iterator[tuple[Index, ...]]:
        """A stage over a grid of small items, each taking about `cycles`, several to a task."""
        total = math.prod(counts)
        size = self.share(total, cycles)
        with self.stage(ceil_div(total, size)) as (task,):
            with self.loop(extent(task * size, size, total)) as item:
                yield unravel(task * size + item, counts)

    @contextmanager
    def rounds(self, groups: int, count: int, per_task: int | None) -> Iterator[None]:
        """Repeat the stages inside `count` times for each group, with `round` as 0, 1, ...

        With `per_task`, each task runs so many whole rounds by itself.
        """
        if per_task:
            with self.stage(groups, ceil_div(count, per_task)) as (group, task):
                with self.loop(extent(task * per_task, per_task, count)) as turn:
                    self.round = group * count + task * per_task + turn
                    yield
            return
        first = len(self.stages)
        yield
        inside = self.stages[first:]
        self.stages[first:] = [(f, n, i) for i in range(groups * count) for f, n, _ in inside]

    @contextmanager
    def moving(self, view: View, elements: int) -> Iterator[View]:
        """`view.moved(elements)` for the stages inside, which get the distance as their `round`.

        Kernels that differ in nothing else then share their code.
        """
        first = len(self.stages)
        yield replace(view, base=lambda: cast(str, view.moved(self.round).base))
        self.stages[first:] = [(f, tasks, elements) for f, tasks, _ in self.stages[first:]]

    def wanted_tasks(self, cycles: float) -> int:
        """How many tasks to make of this much work. Never use it to split a sum: cores differ."""
        cores, most = available_cores(), 1 if self._in_task else int(cycles // LEAST_CYCLES)
        if most < cores:
            return max(1, most)
        return cores * min(most // cores, 1 + int(math.log2(most)) // 2)

    def share(self, count: int, cycles: float) -> int:
        """Items to a task, of `count` that each take about `cycles`."""
        return ceil_div(count, self.wanted_tasks(count * cycles))


def finishing_time(tasks: int, cycles: float) -> float:
    """Of a stage of equal tasks. Long tasks cost extra, since a slow core holds up the rest."""
    waves = ceil_div(tasks, available_cores())
    return (waves + 0.02) * (cycles + 500) + (LEAST_CYCLES / 2 if tasks > 1 else 0)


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
