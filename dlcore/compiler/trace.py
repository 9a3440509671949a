"""Running a function on stand-in tensors, to record its graph."""

import os
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dlcore.compiler.tree import map_leaves
from dlcore.core import context
from dlcore.core.convert import scalar
from dlcore.core.errors import TraceError
from dlcore.core.executor import Executor, HostCheck
from dlcore.core.graph import Graph, Node, Value
from dlcore.core.op import Op, output_specs
from dlcore.core.spec import Array, Shape, Spec
from dlcore.core.tensor import Tensor, stored
from dlcore.ops.pointwise import Constant
from dlcore.ops.shape import Reshape

PACKAGE = f"{Path(__file__).parent.parent}{os.sep}"


@dataclass(frozen=True)
class Result:
    """Stands for a tensor in what the function returned."""

    position: int


class Tracer(Executor):
    def __init__(self) -> None:
        self.graph = Graph()
        self.tensors: list[Tensor] = []  # the tensor behind each of graph.stored
        self.constants: dict[Value, np.ndarray] = {}  # stored values made from arrays
        self.arrays: list[Array] = []  # those arrays themselves, which may later be edited
        self.host_checks: list[tuple[int, HostCheck]] = []  # by argument
        self.layers: dict[int, object] = {}
        self.returned: Any = None
        self.takes_gradient = False
        self._own: set[Value] = set()
        self._stored: dict[int, Value] = {}  # by id of the tensor
        self._assignments: dict[int, int] = {}
        self._originals: dict[int, Any] = {}  # by id of an argument's stand-in
        self._reshaped: dict[Value, Value] = {}

    def trace(self, function: Callable[[], Any]) -> None:
        tape = context.mode.tape
        # A fresh tape, so that the caller's never holds traced tensors.
        with context.using(tracer=self, tape=None if tape is None else type(tape)()):
            self.returned = map_leaves(self._result, function())

    def argument(self, spec: Spec, original: Any) -> Tensor:
        value = Value(spec)
        self.graph.arguments.append(value)
        self._own.add(value)
        stand_in = Tensor(value, spec)
        self._originals[id(stand_in)] = original
        return stand_in

    def fingerprint(self) -> Any:
        """Equal for two traces if replaying either one does the same."""
        graph = self.graph
        values = graph.arguments + graph.stored + [v for n in graph.nodes for v in n.outputs]
        number = {value: position for position, value in enumerate(values)}
        sources = zip(graph.stored, self.tensors)
        return (
            [(node.op, [number[value] for value in node.inputs]) for node in graph.nodes],
            [self.constants[v].tobytes() if v in self.constants else id(t) for v, t in sources],
            [(number[old], number[new]) for old, new in graph.writes.items()],
            [number[value] for value in graph.results],
            map_leaves(lambda x: x.tobytes() if isinstance(x, np.ndarray) else x, self.returned),
        )

    def _result(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        self.graph.results.append(self._value(leaf))
        return Result(len(self.graph.results) - 1)

    def _store(self, tensor: Tensor) -> Value:
        if id(tensor) not in self._stored:
            tensor.pin()
            self._stored[id(tensor)] = Value(tensor.spec)
            self.graph.stored.append(self._stored[id(tensor)])
            self._own.add(self._stored[id(tensor)])
            self.tensors.append(tensor)
        return self._stored[id(tensor)]

    def _is_traced(self, tensor: Tensor) -> bool:
        return isinstance(tensor.storage, Value) and tensor.storage in self._own

    def _value(self, tensor: Tensor) -> Value:
        if self._is_traced(tensor):
            return tensor.storage
        initial = self._store(tensor)
        return self.graph.writes.get(initial, initial)

    def _add(self, op: Op, inputs: Sequence[Value], outputs: Sequence[Spec]) -> tuple[Value, ...]:
        node = Node(op, tuple(inputs), tuple([Value(spec) for spec in outputs]))
        self.graph.nodes.append(node)
        self._own.update(node.outputs)
        return node.outputs

    def run(self, op: Op, inputs: Sequence[Tensor]) -> tuple[Sequence[Any], Sequence[Spec]]:
        outputs = output_specs(op, tuple([tensor.spec for tensor in inputs]))
        return self._add(op, [self._value(tensor) for tensor in inputs], outputs), outputs

    def upload(self, array: Array, dtype: np.dtype) -> Any:
        if array.shape == () and isinstance(array, np.ndarray):
            self.arrays.append(array)
            return self.constant(array.item(), dtype)
        tensor = stored(array, dtype)
        value = self._store(tensor)
        self.constants[value] = context.backend().download(tensor.storage)
        self.arrays.append(array)
        return value

    def constant(self, value: float, dtype: np.dtype) -> Any:
        bits = scalar(value, dtype).tobytes()
        return self._add(Constant(bits, dtype), (), [Spec((), dtype)])[0]

    def view(self, tensor: Tensor, shape: Shape) -> Any:
        value = self._value(tensor)
        if shape == tensor.shape:
            return value
        (reshaped,) = self._add(Reshape(shape), [value], [Spec(shape, tensor.dtype)])
        self._reshaped[reshaped] = self._reshaped.get(value, value)
        return reshaped

    def assign(self, target: Tensor, source: Tensor) -> None:
        self._assignments[id(target)] = self._assignments.get(id(target), 0) + 1
        if not self._is_traced(target):
            self.graph.writes[self._store(target)] = self._value(source)
            return
        if target.storage in self.graph.arguments:
            original = self._originals.get(id(target))
            if isinstance(original, Tensor):
                original.pin()  # the caller sees this, and traces again with the tensor itself
        target.storage = self._value(source)

    def version(self, tensor: Tensor) -> int:
        return self._assignments.get(id(tensor), 0)

    def read(self, tensor: Tensor) -> np.ndarray:
        raise TraceError(
            f"{users_line()}\nreads a tensor's value on the host (as .item(), .numpy() and `if` "
            "do), but a compiled function has no values while it is traced: return the tensor "
            "and read it outside, use dl.where in place of `if`, or remove @dl.compile"
        )

    def check_on_host(self, tensor: Tensor, check: HostCheck) -> bool:
        value = self._value(tensor)
        value = self._reshaped.get(value, value)
        if value in self.graph.arguments:
            self.host_checks.append((self.graph.arguments.index(value), check))
        elif value in self.constants:
            check(self.constants[value])
        return False

    def note_gradient(self) -> None:
        self.takes_gradient = True

    def watch(self, layer: object) -> None:
        self.layers[id(layer)] = layer


def users_line() -> str:
    """The innermost line of the call stack that is not dlcore's or NumPy's."""
    libraries = (PACKAGE, str(Path(np.__file__).parent))
    frames = [f for f in traceback.extract_stack() if not f.filename.startswith(libraries)]
    frame = frames[-1]
    return f"{frame.filename}, line {frame.lineno}: {frame.line or ''}"
