"""The kernel of a composite operation: a small program that owns no memory."""

from collections.abc import Callable, Sequence
from typing import Any

from dlcore.compiler.layout import Layout
from dlcore.compiler.program import optimise
from dlcore.compiler.trace import Tracer
from dlcore.core import context
from dlcore.core.backend import Backend, Launch
from dlcore.core.graph import Graph, Value
from dlcore.core.methods import register
from dlcore.core.spec import Array, Spec


@register
def graph_of(formula: Callable[..., Any], inputs: Sequence[Spec]) -> Graph:
    tracer = Tracer()
    stand_ins = [tracer.argument(spec, None) for spec in inputs]
    with context.inference():
        tracer.trace(lambda: formula(*stand_ins))
    return tracer.graph


@register
class Routine:
    name = "composite"

    def __init__(self, graph: Graph, backend: Backend) -> None:
        optimise(graph, backend)
        # The caller's buffers stand where a program's stored tensors do: outside the arena.
        writes = {Value(result.spec): result for result in graph.results}
        graph = Graph(graph.nodes, stored=[*graph.arguments, *writes], writes=writes)
        self.layout = Layout(graph, backend)
        self.workspace = self.layout.arena_bytes

    def bind(self, inputs: Sequence[Array], outputs: Sequence[Array], workspace: Array) -> Launch:
        launches = self.layout.bind(self.layout.arrays([*inputs, *outputs], workspace))
        return launches[0] if len(launches) == 1 else Backend.record(self.layout.backend, launches)
