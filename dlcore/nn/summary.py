"""A model as a table of layers, found from shapes alone: nothing is computed."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from dlcore.compiler.trace import Tracer
from dlcore.compiler.tree import map_leaves
from dlcore.core import context
from dlcore.core.graph import Graph, Node
from dlcore.core.spec import FLOAT32, Shape, Spec
from dlcore.core.tensor import Tensor
from dlcore.nn.module import Module, intercepted
from dlcore.ops.conv import Conv, ConvInputGrad
from dlcore.ops.matmul import MatMul
from dlcore.pages import render

HEADS = ("layer", "output", "parameters", "FLOPs")


@dataclass
class Row:
    """A call of a layer. Its parameters and operations leave out those of the layers within it."""

    name: str
    layer: Module
    output: Any = None  # what it returned, with shapes for tensors
    nodes: list[Node] = field(default_factory=list)
    parameters: int = 0

    @property
    def flops(self) -> int:
        return 2 * sum(map(_multiplications, self.nodes))


def _multiplications(node: Node) -> int:
    if isinstance(node.op, MatMul):
        return math.prod(node.op.sizes(*node.specs))
    if isinstance(node.op, Conv | ConvInputGrad):
        maps = node.outputs[0] if isinstance(node.op, Conv) else node.inputs[0]
        return maps.spec.size * math.prod(node.specs[1].shape[:3])
    return 0


def traced_rows(model: Module, x: Tensor, graph: Graph) -> tuple[Any, list[Row]]:
    """Call the model while `graph` is being traced, and return its result and the layers' calls."""
    names = {id(layer): name for name, layer in model.named_modules().items()}
    rows: list[Row] = []
    starts: list[int] = []
    claimed: set[Node] = set()

    def note(layer: Module, inputs: Any, result: Any) -> Any:
        own = [node for node in graph.nodes[starts.pop() :] if node not in claimed]
        claimed.update(own)
        shapes = map_leaves(lambda t: t.shape if isinstance(t, Tensor) else None, result)
        rows.append(Row(names[id(layer)], layer, shapes, own))
        return result

    with intercepted(model.named_modules().values(), note, lambda: starts.append(len(graph.nodes))):
        return model(x), rows


@dataclass
class Summary:
    """What `model.summary` returns. `flops` are those of a forward pass on `shape`."""

    rows: list[Row]
    shape: Shape | None

    @property
    def parameters(self) -> int:
        return sum(row.parameters for row in self.rows)

    @property
    def flops(self) -> int:
        return sum(row.flops for row in self.rows)

    def _cells(self) -> list[list[str]]:
        def counts(*numbers: int) -> list[str]:
            return [f"{number:,}" if number else "" for number in numbers]

        cells = [
            [
                f"{row.name}  {type(row.layer).__name__}".strip(),
                "" if row.output is None else str(row.output),
                *counts(row.parameters, row.flops),
            ]
            for row in self.rows
        ]
        return [*cells, ["total", "", *counts(self.parameters, self.flops)]]

    def _note(self) -> str:
        if self.shape is None:
            return "For outputs and FLOPs, give an input's shape: model.summary((28, 28, 1))"
        return f"For an input of {self.shape}. FLOPs are those of convolutions and matrix products."

    def __repr__(self) -> str:
        table = [HEADS, *self._cells()]
        widths = [max(map(len, column)) for column in zip(*table)]
        lines = ["   ".join(map(_padded, cells, "<<>>", widths)).rstrip() for cells in table]
        return "\n".join([*lines, self._note()])

    def _repr_html_(self) -> str:
        return render("output", heads=HEADS, rows=self._cells(), notes=[self._note()])


def _padded(text: str, side: str, width: int) -> str:
    return f"{text:{side}{width}}"


def _count_parameters(model: Module, rows: list[Row]) -> None:
    """Each parameter goes to the first row of the layer that holds it, which may be a new row."""
    layers, first = model.named_modules(), {row.name: row for row in reversed(rows)}
    for path, parameter in model.named_parameters().items():
        while path not in layers:
            path = path.rpartition(".")[0]
        if path not in first:
            rows.append(first.setdefault(path, Row(path, layers[path])))
        first[path].parameters += parameter.size


def usual_shape(model: Module) -> Shape | None:
    """A batch of one image, for a model that has been trained or that came from `dl.models`."""
    if known := getattr(model, "preprocessing", None):
        return 1, *known.size, known.channels
    side = getattr(model, "image_size", None)
    first = next(iter(model.parameters()), None)
    if not isinstance(side, int) or first is None or first.ndim not in (2, 4):
        return None
    return 1, side, side, first.shape[2] if first.ndim == 4 else max(len(first) // side**2, 1)


def summarise(model: Module, shape: Shape | None, dtype: Any = FLOAT32) -> Summary:
    """`shape` includes the batch."""
    if shape is None:
        rows = [Row(name, layer) for name, layer in model.named_modules().items()]
    else:
        tracer = Tracer()
        with context.inference(), context.using(tracer=tracer):
            _, rows = traced_rows(model, tracer.argument(Spec(shape, dtype), None), tracer.graph)
    _count_parameters(model, rows)

    def is_shown(row: Row) -> bool:
        """A layer that only holds others says nothing that they do not."""
        is_leaf = len(row.layer.named_modules()) == 1
        return is_leaf or bool(row.parameters or row.flops)

    return Summary(list(filter(is_shown, rows)), shape)
