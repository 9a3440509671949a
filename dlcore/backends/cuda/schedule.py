"""Gathering a lowered graph's nodes into few launches.

A small step is bound by its launches, so nodes are sorted into levels by what they wait for, and
a level is one launch, but for its large products. A node joins the level of its inputs if blocks
need only their own results: all of the loss is one strand. Updates of stored tensors that nothing
waits for are put off to a last level: that is the optimizer.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from dlcore.backends.cuda.parts import Bundle, Part, Strand, SumParts, product_in
from dlcore.core.graph import Graph, Node, Value
from dlcore.ops.fused import Chain, Map
from dlcore.ops.shape import Reshape, Take

MAX_ARRAYS = 500  # of one launch: a kernel's arguments must fit in 4 KB
MAX_STRAND = 16
BLOCK_WORK = 4096  # elements that one block gets through in about the time of a launch
MAX_ROW_WORK = 1 << 20  # elements; beyond it, a launch costs nothing beside the work


def owners(graph: Graph) -> dict[Value, Value]:
    """For each value, the one whose memory it is."""
    owner = {value: value for value in graph.arguments + graph.stored}
    for node in graph.nodes:
        for value in node.outputs:
            owner[value] = owner[node.inputs[0]] if isinstance(node.op, Reshape) else value
    return owner


@dataclass(eq=False)
class Group:
    """Nodes that will be one Strand."""

    nodes: list[Node]
    level: int
    blocks: int | None = None


def _stands_alone(node: Node) -> bool:
    product = product_in(node.op)
    return product.is_large if product else not isinstance(node.op, Map | Chain)


def _is_tiny(node: Node) -> bool:
    op = node.op
    if isinstance(op, Map):
        return math.prod(op.shape) <= BLOCK_WORK
    if not isinstance(op, Chain) or product_in(op) or isinstance(op.head, SumParts):
        return False
    touched = node.outputs if isinstance(op.head, Take) else node.inputs + node.outputs
    return all(value.spec.size <= BLOCK_WORK for value in touched)


def _reads_own_element(node: Node, position: int, output: Value) -> bool:
    op = node.op
    arithmetic = op.epilogue if isinstance(op, Chain) and position >= op.arity else op
    shape = node.inputs[position].spec.shape
    return isinstance(arithmetic, Map) and shape == arithmetic.shape == output.spec.shape


class Scheduler:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.owner = graph, owners(graph)
        self.replaces = {self.owner[new]: old for old, new in graph.writes.items()}
        self.nodes = [node for node in graph.nodes if not isinstance(node.op, Reshape)]
        self.makers = {value: node for node in self.nodes for value in node.outputs}

    def _waits(self) -> dict[Node, set[Node]]:
        """What each node follows: its inputs' makers, and the readers of what it overwrites."""
        readers: defaultdict[Value | None, list[Node]] = defaultdict(list)
        waits = {}
        for node in self.nodes:
            sources = [self.owner[value] for value in node.inputs]
            waits[node] = {self.makers[value] for value in sources if value in self.makers}
            waits[node].update(*(readers[self.replaces.get(value)] for value in node.outputs))
            for value in sources:
                readers[value].append(node)
        return waits

    def _strand_blocks(self, nodes: list[Node]) -> int | None:
        """In how many blocks these nodes can run in order, if no block needs another's results."""
        arrays = {self.owner[value] for node in nodes for value in node.inputs + node.outputs}
        if len(nodes) > MAX_STRAND or len(arrays) > MAX_ARRAYS:
            return None
        if all(map(_is_tiny, nodes)):
            return 1
        maps = [node.op for node in nodes if isinstance(node.op, Map) and node.op.shape]
        if len(maps) < len(nodes) or len({op.shape[0] for op in maps}) > 1:
            return None
        rows, work = maps[0].shape[0], max(math.prod(op.shape) for op in maps)
        is_small = work <= MAX_ROW_WORK and work <= rows * 4 * BLOCK_WORK
        if not is_small or not all(self._keeps_to_rows(*pair, nodes) for pair in zip(nodes, maps)):
            return None
        return next(n for n in range(min(rows, work // BLOCK_WORK + 1), rows + 1) if rows % n == 0)

    def _keeps_to_rows(self, node: Node, op: Map, strand: list[Node]) -> bool:
        made = [v.spec.shape for v in node.inputs if self.makers.get(self.owner[v]) in strand]
        return (
            all(len(shape) == len(op.shape) and shape[0] == op.shape[0] for shape in made)
            and not any(0 in reduction.axes for reduction in op.reductions.values())
            and not any(value in self.replaces for value in node.outputs)
        )

    def levels(self) -> list[list[Group]]:
        waits = self._waits()
        awaited = set().union(*waits.values())
        group_of: dict[Node, Group] = {}
        updates = []
        for node in self.nodes:
            is_update = any(value in self.replaces for value in node.outputs)
            if is_update and node not in awaited and not _stands_alone(node):
                updates.append(node)
                continue
            before = [group_of[other] for other in group_of if other in waits[node]]
            level = max((group.level for group in before), default=-1)
            latest = dict.fromkeys(group for group in before if group.level == level)
            nodes = [*(other for group in latest for other in group.nodes), node]
            blocks = self._strand_blocks(nodes) if latest else None
            group = Group(nodes, level, blocks) if blocks else Group([node], level + 1)
            group_of.update(dict.fromkeys(group.nodes, group))
        last = 1 + max((group_of[n].level for u in updates for n in waits[u]), default=-1)
        groups = [*dict.fromkeys(group_of.values()), *(Group([node], last) for node in updates)]
        levels = defaultdict(list)
        for group in groups:
            levels[group.level].append(group)
        return [levels[level] for level in sorted(levels)]

    def launches(self, level: list[Group]) -> Iterator[Node]:
        shared: list[Group] = []
        arrays: set[Value] = set()
        for group in level:
            first = group.nodes[0]
            if _stands_alone(first):
                yield self._bundle([group]) if product_in(first.op) else first
                continue
            own = {self.owner[v] for node in group.nodes for v in node.inputs + node.outputs}
            if len(arrays | own) > MAX_ARRAYS:
                yield self._bundle(shared)
                shared, arrays = [], set()
            shared.append(group)
            arrays |= own
        if shared:
            yield self._bundle(shared)

    def _bundle(self, groups: list[Group]) -> Node:
        # Blocks start in order, so the slowest kinds go first.
        groups = sorted(groups, key=lambda g: not (g.blocks or product_in(g.nodes[0].op)))
        nodes = [node for group in groups for node in group.nodes]
        outputs = dict.fromkeys(value for node in nodes for value in node.outputs)
        sources = dict.fromkeys(self.owner[value] for node in nodes for value in node.inputs)
        inputs = [value for value in sources if value not in outputs]
        slot = {value: n for n, value in enumerate([*inputs, *outputs])}

        def part(node: Node) -> Part:
            assert isinstance(node.op, Map | Chain)
            slots = tuple(slot[self.owner[value]] for value in node.inputs + node.outputs)
            return Part(node.op, node.specs, tuple(v.spec for v in node.outputs), slots)

        in_place = frozenset(
            (slot[old], slot[new] - len(inputs))
            for group in groups
            for new in (value for node in group.nodes for value in node.outputs)
            if (old := self.replaces.get(new)) in slot and self._can_overwrite(new, group, nodes)
        )
        strands = tuple(Strand(tuple(map(part, group.nodes)), group.blocks) for group in groups)
        op = Bundle(strands, tuple(value.spec for value in outputs), in_place)
        return Node(op, tuple(inputs), tuple(outputs))

    def _can_overwrite(self, new: Value, group: Group, launch: list[Node]) -> bool:
        writer = self.makers[new]
        earlier = group.nodes[: group.nodes.index(writer)]
        return all(
            node in earlier or (node is writer and _reads_own_element(node, position, new))
            for node in launch
            for position, value in enumerate(node.inputs)
            if self.owner[value] is self.replaces[new]
        )


def schedule(graph: Graph) -> None:
    """Turn all nodes into Bundles, but for reshapes and operations that run their reference."""
    scheduler = Scheduler(graph)
    reshapes = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, Reshape):
            reshapes[scheduler.owner[node.inputs[0]]].append(node)
    graph.nodes = [node for value in graph.arguments + graph.stored for node in reshapes[value]]
    for level in scheduler.levels():
        for launch in scheduler.launches(level):
            graph.nodes += [launch, *(node for value in launch.outputs for node in reshapes[value])]
