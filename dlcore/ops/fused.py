"""Operations that the compiler makes out of several others.

They need no gradient, since differentiation comes first. Their reference replays their parts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dlcore.core.op import Op, output_specs, run_reference
from dlcore.core.spec import Array, Shape, Spec
from dlcore.ops.pointwise import Constant, Elementwise, Iota
from dlcore.ops.pool import MaxPool
from dlcore.ops.reduce import Reduce

MAPPABLE = (Elementwise, Constant, Iota, Reduce)


@dataclass(frozen=True)
class Step:
    op: Op  # one of MAPPABLE
    inputs: tuple[int, ...]  # slots: the Map's inputs come first, then one for each step


@dataclass(frozen=True)
class Map(Op):
    """One pass over `shape` that computes every step for each element.

    Inputs broadcast to `shape`. A result has that shape too, unless it is a `Reduce` step:
    no step reads one of those, and they all reduce the same axes.
    """

    shape: Shape
    arity: int
    steps: tuple[Step, ...]
    results: tuple[int, ...]  # slots

    @classmethod
    def of(cls, op: Op, inputs: Sequence[Spec]) -> Map:
        """A single operation as a Map, so that eager code uses the same kernels."""
        if isinstance(op, Map):
            return op
        shape = (inputs if isinstance(op, Reduce) else output_specs(op, tuple(inputs)))[0].shape
        return cls(shape, len(inputs), (Step(op, tuple(range(len(inputs)))),), (len(inputs),))

    @property
    def label(self) -> str:
        names = [step.op.label for step in self.steps if step.inputs]
        return " ".join(dict.fromkeys(names)) or "fill"

    @property
    def reductions(self) -> dict[int, Reduce]:
        """The results that are reduced, by their position among the results."""
        ops = [None] * self.arity + [step.op for step in self.steps]
        found = {position: ops[slot] for position, slot in enumerate(self.results)}
        return {position: op for position, op in found.items() if isinstance(op, Reduce)}

    def _replay(self, inputs: Sequence[Any], run: Callable[[Op, list[Any]], Any]) -> list[Any]:
        slots = list(inputs)
        for step in self.steps:
            slots.append(run(step.op, [slots[slot] for slot in step.inputs]))
        return [slots[slot] for slot in self.results]

    def infer(self, *inputs: Spec) -> list[Spec]:
        return self._replay(inputs, lambda op, specs: output_specs(op, tuple(specs))[0])

    def reference(self, xp: Any, *inputs: Array) -> list[Array]:
        return self._replay(inputs, lambda op, arrays: run_reference(op, xp, arrays)[0])

    def emit(self, m: Any, inputs: Sequence[Any], position: Callable[[Shape], Any]) -> list[Any]:
        """The results for one element, through a backend's printer `m` (see `formulas`).

        `m.constant(number, dtype)` prints a literal, and `position(shape)` the element's int32
        offset in an array of `shape` broadcast to the Map's. A reduced result is the term that
        this element adds to it.
        """

        def run(op: Op, values: list[Any]) -> Any:
            if isinstance(op, Elementwise):
                return op.formula(m, *values)
            if isinstance(op, Constant):
                return m.constant(op.value, op.dtype)
            return position(op.shape) if isinstance(op, Iota) else values[0]

        return self._replay(inputs, run)


@dataclass(frozen=True)
class Chain(Op):
    """A heavy operation, then perhaps max pooling, then perhaps a Map with no reduction.

    Inputs: the head's, then the epilogue's other than its first, which is the value so far.
    Results: the epilogue's (or the value so far), then the pooling's places.
    """

    head: Op
    arity: int  # of the head
    pool: MaxPool | None = None
    epilogue: Map | None = None

    @classmethod
    def of(cls, op: Op, inputs: Sequence[Spec]) -> Chain:
        return op if isinstance(op, Chain) else cls(op, len(inputs))

    @property
    def label(self) -> str:
        return " > ".join(op.label for op in (self.head, self.pool, self.epilogue) if op)

    def _replay(self, inputs: Sequence[Any], run: Callable[[Op, Any], Any]) -> list[Any]:
        (value,) = run(self.head, tuple(inputs[: self.arity]))
        value, *places = run(self.pool, (value,)) if self.pool else (value,)
        results = run(self.epilogue, (value, *inputs[self.arity :])) if self.epilogue else [value]
        return [*results, *places]

    def infer(self, *inputs: Spec) -> list[Spec]:
        return self._replay(inputs, output_specs)

    def reference(self, xp: Any, *inputs: Array) -> list[Array]:
        return self._replay(inputs, lambda op, arrays: run_reference(op, xp, arrays))
