"""Rewrites that do less work for the same result."""

from collections.abc import Callable

from dlcore.core.graph import Graph, Node, Value
from dlcore.core.op import Op
from dlcore.ops.conv import Conv
from dlcore.ops.pointwise import Pointwise
from dlcore.ops.pool import MaxPool, Unpool
from dlcore.ops.reduce import Reduce

ADD, RELU, RELU_GRAD = Pointwise("add"), Pointwise("relu"), Pointwise("relu_grad")


class Links:
    """Who makes and who reads each value of a graph."""

    def __init__(self, graph: Graph) -> None:
        self.producers, self.readers, self.kept = graph.producers(), graph.readers(), graph.kept()

    def made_by(self, value: Value, op: Op | type[Op] | tuple[type[Op], ...]) -> Node | None:
        node = self.producers.get(value)
        matches = node and (node.op == op if isinstance(op, Op) else isinstance(node.op, op))
        return node if matches else None

    def only_reader(self, value: Value) -> Node | None:
        readers = self.readers[value]
        return readers[0] if len(readers) == 1 and value not in self.kept else None


# A rule gives the nodes that replace one, with the same outputs, or None to leave it.
Rule = Callable[[Node, Links], list[Node] | None]


def drop_dead(graph: Graph) -> None:
    needed = graph.kept()
    alive = []
    for node in reversed(graph.nodes):
        if needed.intersection(node.outputs):
            needed.update(node.inputs)
            alive.append(node)
    graph.nodes = alive[::-1]


def apply_rule(graph: Graph, rule: Rule) -> None:
    links = Links(graph)
    graph.nodes = [new for node in graph.nodes for new in rule(node, links) or [node]]
    drop_dead(graph)


def mask_before_unpool(node: Node, links: Links) -> list[Node] | None:
    """relu_grad(unpool(g, places), y) = unpool(relu_grad(g, pooled), places).

    The full-size `y` is then not needed for the backward pass.
    """
    unpool = node.op == RELU_GRAD and links.made_by(node.inputs[0], Unpool)
    pool = unpool and links.made_by(unpool.inputs[1], MaxPool)
    if not unpool or not pool or pool.inputs[0] is not node.inputs[1]:
        return None
    masked = Node.of(RELU_GRAD, unpool.inputs[0], pool.outputs[0])
    return [masked, Node(unpool.op, (masked.outputs[0], unpool.inputs[1]), node.outputs)]


def sum_before_unpool(node: Node, links: Links) -> list[Node] | None:
    """A bias's gradient: unpooling only moves the terms of a sum over whole maps."""
    is_sum = isinstance(node.op, Reduce) and node.op.kind == "sum"
    if not is_sum or node.outputs[0].spec.shape[1:3] != (1, 1):
        return None
    unpool = links.made_by(node.inputs[0], Unpool)
    # Padding can pool one row into two, and a sum leaves out an axis of length 1.
    if not unpool or node.op.infer(unpool.inputs[0].spec) != node.outputs[0].spec:
        return None
    return [Node(node.op, unpool.inputs[:1], node.outputs)]


def _pool_first(pool: Node, after: Node) -> list[Node]:
    pooled, places = pool.outputs
    early = Value(pooled.spec)
    return [
        Node(pool.op, after.inputs[:1], (early, places)),
        Node(after.op, (early, *after.inputs[1:]), (pooled,)),
    ]


def pool_before_relu(node: Node, links: Links) -> list[Node] | None:
    """pool(relu(x)) = relu(pool(x)). Places differ only where the gradient is masked anyway."""
    relu = isinstance(node.op, MaxPool) and links.made_by(node.inputs[0], RELU)
    if not relu or not links.only_reader(node.inputs[0]):
        return None
    pooled, places = node.outputs
    masks = [links.made_by(reader.inputs[0], RELU_GRAD) for reader in links.readers[places]]
    if places in links.kept or not all(mask and mask.inputs[1] is pooled for mask in masks):
        return None
    return _pool_first(node, relu)


def pool_before_bias(node: Node, links: Links) -> list[Node] | None:
    """pool(conv + bias) = pool(conv) + bias, so that pooling can join the convolution."""
    add = isinstance(node.op, MaxPool) and links.made_by(node.inputs[0], ADD)
    if not add or not links.only_reader(node.inputs[0]):
        return None
    maps, bias = add.inputs
    is_bias = len(bias.spec.shape) == 1 and maps.spec == add.outputs[0].spec
    return _pool_first(node, add) if is_bias and links.made_by(maps, Conv) else None


def share_scalars(graph: Graph) -> None:
    """Compute equal single numbers once. Larger repeats stay: they are there to save memory."""
    first: dict[tuple[Op, tuple[Value, ...]], Node] = {}
    twin: dict[Value, Value] = {}
    for node in graph.nodes:
        node.inputs = tuple([twin.get(value, value) for value in node.inputs])
        if node.outputs[0].spec.size == 1:
            twin.update(zip(node.outputs, first.setdefault((node.op, node.inputs), node).outputs))


def simplify(graph: Graph) -> None:
    share_scalars(graph)
    drop_dead(graph)
    for rule in (mask_before_unpool, sum_before_unpool, pool_before_relu, pool_before_bias):
        apply_rule(graph, rule)
