"""An optimised graph's kernels, and the place in memory of all that they read and write."""

from collections.abc import Sequence
from dataclasses import dataclass

from dlcore.compiler import memory
from dlcore.core.backend import Backend, Kernel, Launch
from dlcore.core.graph import Graph, Node, Value
from dlcore.core.spec import UINT8, Array, Spec
from dlcore.ops.shape import Reshape


@dataclass
class Step:
    node: Node
    kernel: Kernel
    workspace: Value


class Layout:
    def __init__(self, graph: Graph, backend: Backend) -> None:
        self.backend = backend
        homes = memory.place_writes(graph)
        self.owner = memory.owners(graph)
        blocks = memory.lifetimes(graph, homes)
        self.steps: list[Step] = []
        for now, node in enumerate(graph.nodes):
            if not isinstance(node.op, Reshape):
                kernel = backend.kernel(node.op, node.specs)
                workspace = Value(Spec((kernel.workspace,), UINT8))
                self.steps.append(Step(node, kernel, workspace))
                if kernel.workspace:
                    self.owner[workspace] = workspace
                    blocks[workspace] = memory.Block(kernel.workspace, now, now)
        self.arena_bytes = memory.pack(list(blocks.values()))
        numbers = {value: number for number, value in enumerate(graph.stored)}
        home = {value: homes.get(owner, owner) for value, owner in self.owner.items()}
        self._in_stored = {v: numbers[place] for v, place in home.items() if place in numbers}
        self._in_arena = {v: blocks[place].offset for v, place in home.items() if place in blocks}

    def arrays(self, stored: Sequence[Array], arena: Array) -> dict[Value, Array]:
        """The buffer of each value, given those of `graph.stored`."""
        found = {v: self.backend.view(arena, at, v.spec) for v, at in self._in_arena.items()}
        for value, number in self._in_stored.items():
            array, shape = stored[number], value.spec.shape
            found[value] = array if array.shape == shape else array.reshape(shape)
        return found

    def bind(self, arrays: dict[Value, Array]) -> list[Launch]:
        """A launch for each step."""
        return [
            step.kernel.bind(
                [arrays[value] for value in step.node.inputs],
                [arrays[value] for value in step.node.outputs],
                arrays.get(step.workspace),
            )
            for step in self.steps
        ]

    def reads(self, owner: Value) -> list[tuple[int, int]]:
        """Each (step, input) that reads a value's memory."""
        return [
            (number, position)
            for number, step in enumerate(self.steps)
            for position, value in enumerate(step.node.inputs)
            if self.owner[value] is owner
        ]
