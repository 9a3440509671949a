"""Jobs for kernels/reduce.cu, and the way that a reduction is shared among threads."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dlcore.backends.cuda.job import THREADS, Arithmetic, Job, constants
from dlcore.backends.cuda.parts import Part
from dlcore.core.spec import ceil_div, round_up
from dlcore.ops.fused import Map

ENOUGH_BLOCKS = 1024  # to fill any card


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@dataclass(frozen=True)
class Reduction:
    """A Map seen as (outer, length, inner), with `lanes` threads to each of `parts` of a sum."""

    outer: int
    length: int
    inner: int
    lanes: int
    per_part: int

    @classmethod
    def of(cls, op: Map) -> Reduction:
        axes = next(iter(op.reductions.values())).axes
        cuts = (op.shape[: axes[0]], op.shape[axes[0] : axes[-1] + 1], op.shape[axes[-1] + 1 :])
        outer, length, inner = map(math.prod, cuts)
        # Planned for vectors of 4, which run along the axis if it is the last.
        steps, teams = (ceil_div(length, 4), 1) if inner == 1 else (length, ceil_div(inner, 4))
        side_by_side = min(_power_of_two(teams), 8)  # 128 bytes of a row
        lanes = min(THREADS // side_by_side, _power_of_two(ceil_div(steps, 4)))
        blocks, per_lane = ceil_div(outer * teams * lanes, THREADS), steps // lanes
        parts = min(per_lane // 16, ceil_div(ENOUGH_BLOCKS, blocks)) if per_lane > 32 else 1
        return cls(outer, length, inner, lanes, round_up(ceil_div(length, parts), 8))

    @property
    def parts(self) -> int:
        return ceil_div(self.length, self.per_part)


def reduce_job(part: Part, blocks: int | None) -> Job:
    """With `blocks`, each takes an equal and contiguous share of the outer axis."""
    arithmetic = Arithmetic(part)
    plan = Reduction.of(arithmetic.map)
    vector = arithmetic.vector(plan.length if plan.inner == 1 else plan.inner)
    units = plan.outer * plan.parts * ceil_div(plan.inner, vector)
    per_block = units // blocks if blocks else THREADS // plan.lanes
    members = [
        constants(OUTER=plan.outer, LENGTH=plan.length, INNER=plan.inner, V=vector),
        constants(LANES=plan.lanes, PARTS=plan.parts, PER_PART=plan.per_part, PER_BLOCK=per_block),
        *arithmetic.members(),
    ]
    shared = THREADS * vector * 4
    return Job("reduce", "reduce.cu", "reduce", members, ceil_div(units, per_block), shared)
