"""Merging nodes, so that what passes between them never goes to memory."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from dlcore.compiler.rewrite import Links, drop_dead
from dlcore.core.backend import Backend
from dlcore.core.graph import Graph, Node, Value
from dlcore.core.spec import Shape
from dlcore.ops.fused import MAPPABLE, Chain, Map, Step
from dlcore.ops.pointwise import Broadcast, Constant, Iota
from dlcore.ops.pool import MaxPool
from dlcore.ops.reduce import Reduce

FREE = (Constant, Iota, Broadcast)  # computed again in every Map that reads them
# Bounds the registers and arguments of one kernel, and the time to compile it.
MAX_NODES = 64


@dataclass(eq=False)
class Group:
    """Nodes that will be one Map, run where the last of them stood.

    A group closes when a node outside it reads one of its values. Until then nothing depends on
    it, so it can take in later nodes and other open groups without making a cycle.
    """

    shape: Shape
    axes: Shape | None  # of its reductions
    nodes: list[Node] = field(default_factory=list)
    is_open: bool = True

    def can_take(self, other: Group) -> bool:
        axes = {self.axes, other.axes} - {None}
        fits = len(self.nodes) + len(other.nodes) <= MAX_NODES
        return other.is_open and other.shape == self.shape and len(axes) < 2 and fits


class Grouper:
    def __init__(self, graph: Graph) -> None:
        self.links = Links(graph)
        self.group_of: dict[Node, Group] = {}
        self.last_reader: dict[Value | Shape, Node] = {}
        for node in graph.nodes:
            if isinstance(node.op, MAPPABLE) and not isinstance(node.op, FREE):
                self.add(node)
            elif not isinstance(node.op, FREE) or self.is_stored(node):
                self.close_sources(node, keep=None)

    def is_stored(self, node: Node) -> bool:
        """Whether a free node is needed in memory too."""
        (value,) = node.outputs
        return any(not isinstance(reader.op, MAPPABLE) for reader in self.links.readers[value])

    def sources(self, node: Node) -> list[Value]:
        """The node's inputs, looking through free nodes."""
        frees = [self.links.made_by(value, FREE) for value in node.inputs]
        nested = [self.sources(free) if free else [v] for v, free in zip(node.inputs, frees)]
        return [value for values in nested for value in values]

    def maker(self, value: Value) -> Group | None:
        node = self.links.producers.get(value)
        return self.group_of.get(node) if node else None

    def close_sources(self, node: Node, keep: Group | None) -> None:
        for group in map(self.maker, self.sources(node)):
            if group and group is not keep:
                group.is_open = False

    def add(self, node: Node) -> None:
        axes = node.op.axes if isinstance(node.op, Reduce) else None
        shape = (node.inputs if axes else node.outputs)[0].spec.shape
        group = self.group_of[node] = Group(shape, axes, [node])
        sources = self.sources(node)
        for value in sources:
            # A reduced value is complete only after the whole pass. And a value that must be
            # stored anyway is better left free to be a heavy kernel's epilogue than summed here.
            is_early = self.links.made_by(value, Reduce)
            if (is_early or (axes and not self.links.only_reader(value))) and (
                made := self.maker(value)
            ):
                made.is_open = False
        # Sharing a pass saves reading an input twice; for single numbers it saves a launch.
        shared: list[Value | Shape] = [value for value in sources if value.spec.shape == shape]
        shared += [shape] if set(shape) <= {1} else []
        siblings = [self.last_reader[key] for key in shared if key in self.last_reader]
        makers = [self.links.producers[value] for value in sources if self.maker(value)]
        for other in makers:
            self.merge(group, self.group_of[other])
        self.close_sources(node, keep=group)
        for other in siblings:
            self.merge(group, self.group_of[other])
        self.last_reader.update(dict.fromkeys(shared, node))

    def merge(self, group: Group, other: Group) -> None:
        if other is not group and group.can_take(other):
            group.nodes[:0] = other.nodes
            group.axes = group.axes or other.axes
            self.group_of.update(dict.fromkeys(other.nodes, group))


def _as_map(nodes: list[Node], shape: Shape, links: Links, outputs: list[Value]) -> Node:
    members = set(nodes)
    inputs: dict[Value, None] = {}
    ordered: dict[Node, None] = {}

    def visit(node: Node) -> None:
        for value in node.inputs:
            source = links.producers.get(value)
            if source is None or not (source in members or isinstance(source.op, FREE)):
                inputs[value] = None
            elif source not in ordered:
                visit(source)
        ordered[node] = None

    for node in nodes:
        visit(node)
    slots = {value: slot for slot, value in enumerate([*inputs, *(n.outputs[0] for n in ordered)])}
    steps = tuple(Step(node.op, tuple(slots[value] for value in node.inputs)) for node in ordered)
    op = Map(shape, len(inputs), steps, tuple(slots[value] for value in outputs))
    return Node(op, tuple(inputs), tuple(outputs))


def fuse_maps(graph: Graph) -> None:
    """Turn all pointwise nodes and reductions into Maps."""
    grouper = Grouper(graph)
    links = grouper.links

    def is_needed_outside(value: Value, group: Group) -> bool:
        readers = links.readers[value]
        return value in links.kept or any(grouper.group_of.get(r) is not group for r in readers)

    nodes: list[Node] = []
    last: list[Node] = []
    for node in graph.nodes:
        group = grouper.group_of.get(node)
        if isinstance(node.op, FREE):
            alone = _as_map([node], node.outputs[0].spec.shape, links, list(node.outputs))
            (nodes if grouper.is_stored(node) else last).append(alone)
        elif group is None:
            nodes.append(node)
        elif node is group.nodes[-1]:
            made = [member.outputs[0] for member in group.nodes]
            outputs = [value for value in made if is_needed_outside(value, group)]
            nodes.append(_as_map(group.nodes, group.shape, links, outputs))
    graph.nodes = nodes + last
    drop_dead(graph)


def _with_first_input(op: Map, first: int) -> Map:
    """The same Map, with input `first` moved to the front."""

    def moved(slots: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(0 if slot == first else slot + (slot < first) for slot in slots)

    steps = tuple(Step(step.op, moved(step.inputs)) for step in op.steps)
    return replace(op, steps=steps, results=moved(op.results))


def _extended(node: Node, reader: Node) -> Node | None:
    """`node` as a Chain with its only reader added, if that has the right form."""
    chain = Chain.of(node.op, node.specs)
    value, *places = node.outputs
    if isinstance(reader.op, MaxPool) and chain.pool is None:
        return Node(replace(chain, pool=reader.op), node.inputs, reader.outputs)
    if (
        isinstance(reader.op, Map)
        and not reader.op.reductions
        and reader.op.shape == value.spec.shape
    ):
        epilogue = _with_first_input(reader.op, reader.inputs.index(value))
        inputs = (*node.inputs, *(other for other in reader.inputs if other is not value))
        return Node(replace(chain, epilogue=epilogue), inputs, (*reader.outputs, *places))
    return None


def fuse_chains(graph: Graph, backend: Backend) -> dict[Node, int]:
    """Give heavy nodes their pooling and epilogues. Returns where each node's head stood."""
    links = Links(graph)
    place = {node: position for position, node in enumerate(graph.nodes)}
    slots: list[Node | None] = list(graph.nodes)
    heads = dict(place)
    for position in range(len(slots)):
        node = slots[position]
        if node is None or isinstance(node.op, Map | MaxPool) or getattr(node.op, "epilogue", None):
            continue
        reader = links.only_reader(node.outputs[0])
        if reader is None or slots[place[reader]] is not reader:
            continue
        # The chain stands where the reader stood, so nothing may need its other outputs sooner.
        others = [place[r] for value in node.outputs[1:] for r in links.readers[value]]
        longer = _extended(node, reader)
        if (
            longer
            and all(p > place[reader] for p in others)
            and backend.can_chain(longer.op, longer.specs)
        ):
            slots[position], slots[place[reader]] = None, longer
            heads[longer] = heads[node]
    graph.nodes = [node for node in slots if node]
    return heads


def reorder(graph: Graph, wanted: dict[Node, int]) -> None:
    """Run each node as early as `wanted` says, taking along all that must come before it.

    A weight's update then runs in the backward pass, where its inputs are still in cache and can
    be freed. Readers of the old weight stay ahead of it, so that it can write in place.
    """
    producers, readers = graph.producers(), graph.readers()
    replaces = {new: old for old, new in graph.writes.items()}
    due = {node: wanted[node] for node in graph.nodes}
    done = set()
    for node in reversed(graph.nodes):
        done.add(node)
        before = [producers[value] for value in node.inputs if value in producers]
        before += [
            r for value in node.outputs if value in replaces for r in readers[replaces[value]]
        ]
        for other in before:
            if other not in done:
                due[other] = min(due[other], due[node])
    graph.nodes.sort(key=due.__getitem__)


def fuse(graph: Graph, backend: Backend) -> None:
    fuse_maps(graph)
    reorder(graph, fuse_chains(graph, backend))
