"""This device's own operations, and the rewrites that bring them into a graph."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from dlcore.core.graph import Graph, Node
from dlcore.core.op import Op
from dlcore.core.spec import Array, Spec
from dlcore.ops.conv import Conv, ConvInputGrad, ConvWeightGrad
from dlcore.ops.fused import Chain
from dlcore.ops.matmul import MatMul
from dlcore.ops.pool import Unpool


@dataclass(frozen=True)
class Unpooled(Op):
    """(the gradient's other input, values, places) -> `then` of the unpooled values."""

    then: ConvInputGrad | ConvWeightGrad
    unpool: Unpool

    @property
    def label(self) -> str:
        return f"Unpool > {self.then.label}"

    def ordered(self, other: Any, maps: Any) -> tuple[Any, Any]:
        return (maps, other) if isinstance(self.then, ConvInputGrad) else (other, maps)

    def infer(self, *inputs: Spec) -> Spec:
        return self.then.infer(*self.ordered(inputs[0], self.unpool.infer(*inputs[1:])))

    def reference(self, xp: Any, *inputs: Array) -> Array:
        maps = self.unpool.reference(xp, *inputs[1:])
        return self.then.reference(xp, *self.ordered(inputs[0], maps))


@dataclass(frozen=True)
class FixedWeights(Op):
    """`op`, reading a packed copy of its second input, which is made before the program runs."""

    op: Op

    @property
    def label(self) -> str:
        return self.op.label

    def infer(self, *inputs: Spec) -> Spec | list[Spec]:
        return self.op.infer(*inputs)


def mark_fixed_weights(graph: Graph) -> None:
    """Packing pays if the program never writes the weights, or reads them often, as an RNN does."""
    stored = set(graph.stored)
    products = [
        node
        for node in graph.nodes
        if isinstance(Chain.of(node.op, node.specs).head, Conv | MatMul)
        and node.inputs[1] in stored
    ]
    uses = Counter((node.op, node.inputs[1]) for node in products)
    for node in products:
        if node.inputs[1] not in graph.writes or uses[node.op, node.inputs[1]] > 2:
            node.op = FixedWeights(node.op)


def absorb_unpooling(graph: Graph) -> None:
    """A convolution's gradients read the pooled gradient, so the full one is never stored."""
    producers = graph.producers()
    for position, node in enumerate(graph.nodes):
        if isinstance(node.op, ConvInputGrad | ConvWeightGrad):
            maps, other = node.inputs if isinstance(node.op, ConvInputGrad) else node.inputs[::-1]
            source = producers.get(maps)
            if source and isinstance(source.op, Unpool):
                op = Unpooled(node.op, source.op)
                graph.nodes[position] = Node(op, (other, *source.inputs), node.outputs)
