"""The graph that tracing builds and the compiler's passes rewrite."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from dlcore.core.op import Op, output_specs
from dlcore.core.spec import Spec


@dataclass(eq=False)
class Value:
    """A tensor inside a graph. It is computed once and never changes."""

    spec: Spec


@dataclass(eq=False)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    @classmethod
    def of(cls, op: Op, *inputs: Value) -> Node:
        """A node with fresh outputs."""
        specs = output_specs(op, tuple(value.spec for value in inputs))
        return cls(op, inputs, tuple(Value(spec) for spec in specs))

    @property
    def specs(self) -> tuple[Spec, ...]:
        return tuple(value.spec for value in self.inputs)


@dataclass
class Graph:
    """A pure function of `arguments` and `stored` tensors, and the writes that follow it."""

    nodes: list[Node] = field(default_factory=list)  # in an order that can run
    arguments: list[Value] = field(default_factory=list)
    stored: list[Value] = field(default_factory=list)  # weights, optimizer state, constants
    results: list[Value] = field(default_factory=list)
    writes: dict[Value, Value] = field(default_factory=dict)  # stored tensor -> its next value

    def kept(self) -> set[Value]:
        """The values that outlive a run."""
        return {*self.results, *self.writes.values()}

    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    def readers(self) -> defaultdict[Value, list[Node]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                readers[value].append(node)
        return readers
