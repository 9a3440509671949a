"""Deciding where each value lives: in a stored tensor, or at an offset in the arena."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from dlcore.core.graph import Graph, Node, Value
from dlcore.core.spec import round_up
from dlcore.ops.fused import Chain, Map
from dlcore.ops.pointwise import Broadcast
from dlcore.ops.shape import Reshape

ALIGNMENT = 256


def owners(graph: Graph) -> dict[Value, Value]:
    """For each value, the one whose memory it is: reshapes share their input's."""
    owner = {value: value for value in graph.arguments + graph.stored}
    for node in graph.nodes:
        for value in node.outputs:
            owner[value] = owner[node.inputs[0]] if isinstance(node.op, Reshape) else value
    return owner


def _copy(graph: Graph, value: Value) -> Value:
    graph.nodes.append(Node.of(Map.of(Broadcast(value.spec.shape), [value.spec]), value))
    return graph.nodes[-1].outputs[0]


def _reads_element_by_element(node: Node, position: int, output: Value) -> bool:
    op = node.op
    if hasattr(op, "in_place"):  # a backend's own fused operation lists its (input, result) pairs
        return (position, node.outputs.index(output)) in op.in_place
    if isinstance(op, Chain) and position >= op.arity and op.epilogue:
        op = op.epilogue
    return isinstance(op, Map) and node.inputs[position].spec.shape == op.shape == output.spec.shape


def place_writes(graph: Graph) -> dict[Value, Value]:
    """Choose the values that are computed straight into stored tensors, and say into which.

    A value qualifies if nothing reads the tensor's old contents afterwards. The rest go through
    copies at the end.
    """
    owner = owners(graph)
    stored, given = set(graph.stored), {*graph.stored, *graph.arguments}
    graph.results = [_copy(graph, v) if owner[v] in given else v for v in graph.results]
    graph.writes = {
        t: _copy(graph, v) if owner[v] in stored else v for t, v in graph.writes.items()
    }
    owner = owners(graph)
    made_at = {value: time for time, node in enumerate(graph.nodes) for value in node.outputs}
    reads: dict[Value, list[tuple[int, int]]] = {target: [] for target in graph.writes}
    for time, node in enumerate(graph.nodes):
        for position, value in enumerate(node.inputs):
            if owner[value] in reads and not isinstance(node.op, Reshape):
                reads[owner[value]].append((time, position))

    def is_safe(target: Value, value: Value) -> bool:
        now = made_at[value]
        return all(
            time < now or (time == now and _reads_element_by_element(graph.nodes[now], at, value))
            for time, at in reads[target]
        )

    homes: dict[Value, Value] = {}
    for target, value in graph.writes.items():
        source = owner[value]
        direct = source in made_at and source not in homes and is_safe(target, source)
        homes[source if direct else _copy(graph, value)] = target
    return homes


@dataclass(eq=False)
class Block:
    """Bytes of the arena that are in use from node `first` to node `last`."""

    nbytes: int
    first: int
    last: int
    offset: int = 0


def lifetimes(graph: Graph, homes: dict[Value, Value]) -> dict[Value, Block]:
    """A block for each value that owns memory in the arena."""
    owner, end = owners(graph), len(graph.nodes)
    blocks = {value: Block(value.spec.nbytes, 0, end) for value in graph.arguments}
    for time, node in enumerate(graph.nodes):
        for value in node.outputs:
            if owner[value] is value and value not in homes:
                blocks[value] = Block(value.spec.nbytes, time, time)
        for value in node.inputs:
            if block := blocks.get(owner[value]):
                block.last = max(block.last, time)
    for value in graph.results:
        if block := blocks.get(owner[value]):
            block.last = end
    return blocks


def pack(blocks: Sequence[Block]) -> int:
    """Give each block the lowest free offset, largest first. Returns the arena's size."""
    placed: list[Block] = []  # by offset
    for block in sorted(blocks, key=lambda block: -block.nbytes):
        for other in placed:
            if other.first <= block.last and block.first <= other.last:
                if block.offset + block.nbytes <= other.offset:
                    break
                block.offset = max(block.offset, round_up(other.offset + other.nbytes, ALIGNMENT))
        bisect.insort(placed, block, key=lambda block: block.offset)
    return max((block.offset + block.nbytes for block in blocks), default=0)
