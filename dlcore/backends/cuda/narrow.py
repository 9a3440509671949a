"""Choosing what is stored in 16 bits, in a lowered graph, under "bf16" and "fp16".

A product rounds its operands anyway, so a value that only products read loses nothing by being
stored rounded, and its traffic halves. A few more readers may see the rounded value: pooling
next to a product, ReLU's mask, and a bias's sum. All else, and all that is kept, stays float32.
"""

from collections import defaultdict
from typing import Any

from dlcore.backends.cuda.parts import Gather, SumParts, product_in
from dlcore.backends.cuda.schedule import owners
from dlcore.core.graph import Graph, Node, Value
from dlcore.core.op import Op
from dlcore.core.spec import FLOAT32
from dlcore.ops.fused import Chain, Map
from dlcore.ops.pointwise import Broadcast, Pointwise
from dlcore.ops.pool import MaxPool, Unpool
from dlcore.ops.reduce import Reduce
from dlcore.ops.shape import Reshape

# An operand that a product reads at most this many times over is rounded as it is read.
FEW_READS = 256


def _head(node: Node) -> Op | None:
    return node.op.head if isinstance(node.op, Chain) else None


def _is_mask_or_sum(node: Node, position: int) -> bool:
    """Whether pointwise arithmetic reads this input only as ReLU's mask, or to add it up."""
    op: Op | None = node.op
    if isinstance(op, Chain):
        op, position = (op.epilogue, position - op.arity + 1) if position >= op.arity else (None, 0)
    if not isinstance(op, Map) or position in op.results:
        return False
    return all(
        (step.op == Pointwise("relu_grad") and step.inputs[0] != position)
        or (isinstance(step.op, Reduce) and step.op.kind == "sum")
        for step in op.steps
        if position in step.inputs
    )


def _wants_half(node: Node, position: int, maker: Node, half: Any) -> bool:
    head = _head(node)
    if product_in(node.op):
        return position < 2
    if isinstance(head, MaxPool):
        is_from_product = product_in(maker.op) or isinstance(_head(maker), SumParts)
        return position == 0 and (bool(is_from_product) or node.outputs[0].spec.dtype == half)
    is_move = isinstance(head, Unpool | Gather) and node.op == Chain(head, len(node.inputs))
    return is_move and position == 0 and node.outputs[0].spec.dtype == half


def _store_rounded(graph: Graph, half: Any) -> None:
    owner = owners(graph)
    kept = {owner[value] for value in graph.kept()}
    aliases, reads = defaultdict(list), defaultdict(list)
    for value, root in owner.items():
        aliases[root].append(value)
    for node in graph.nodes:
        for position, value in enumerate(() if isinstance(node.op, Reshape) else node.inputs):
            reads[owner[value]].append((node, position))
    for maker in reversed(graph.nodes):
        if not isinstance(maker.op, Map | Chain):
            continue
        reduced = maker.op.reductions if isinstance(maker.op, Map) else {}
        for n, value in enumerate(maker.outputs):
            if value.spec.dtype != FLOAT32 or value in kept or n in reduced:
                continue
            others = [read for read in reads[value] if not _wants_half(*read, maker, half)]
            if len(others) < len(reads[value]) and all(_is_mask_or_sum(*read) for read in others):
                for alias in aliases[value]:
                    alias.spec = alias.spec._replace(dtype=half)


def _round_ahead(graph: Graph, half: Any) -> None:
    """Give a large product a rounded copy of a float32 operand that it reads many times."""
    copies: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        product, inputs = product_in(node.op), list(node.inputs)
        for position, value in enumerate(inputs[:2] if product else ()):
            assert product
            terms = sum(g * m * n * k for g, m, n, k in (gemm.sizes for gemm in product.gemms))
            is_reread = product.is_large and terms > FEW_READS * value.spec.size
            if value.spec.dtype == FLOAT32 and is_reread and value not in copies:
                copies[value] = Value(value.spec._replace(dtype=half))
                copy = Map.of(Broadcast(value.spec.shape), [value.spec])
                nodes.append(Node(copy, (value,), (copies[value],)))
            inputs[position] = copies.get(value, value)
        nodes.append(Node(node.op, tuple(inputs), node.outputs))
    graph.nodes = nodes


def narrow(graph: Graph, half: Any) -> None:
    _store_rounded(graph, half)
    _round_ahead(graph, half)
