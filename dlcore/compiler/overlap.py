"""Sending each bucket of an all-reduce off as soon as it is full, while later nodes run."""

from dlcore.core.graph import Graph, Node, Value
from dlcore.ops.exchange import AllReduce, AwaitSums, StartSums, buckets


def overlap_exchanges(graph: Graph) -> None:
    """It comes last, since no other pass knows that a `StartSums` is not done when it returns."""
    place: dict[Node, int] = {}
    made_at: dict[Value, int] = {}
    earliest = 0  # ranks match messages by their order, so none may overtake another
    for now, node in enumerate(graph.nodes):
        made_at.update(dict.fromkeys(node.outputs, now))
        if not isinstance(node.op, AllReduce):
            place[node] = now
            continue
        for bucket in buckets(node.specs):
            parts, sums = zip(*[(node.inputs[n], node.outputs[n]) for n in bucket])
            earliest = max(earliest, *(made_at.get(part, 0) for part in parts))
            place[Node(StartSums(), parts, sums)] = earliest
        place[Node.of(AwaitSums(), *node.outputs, *node.inputs)] = earliest = now
    graph.nodes = sorted(place, key=place.__getitem__)
