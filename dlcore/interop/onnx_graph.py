"""A function of one batch as an ONNX model that takes any batch size."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import checker, helper

from dlcore.compiler.trace import Tracer
from dlcore.core.errors import InputError
from dlcore.core.graph import Node, Value
from dlcore.core.op import run_reference
from dlcore.core.spec import Spec
from dlcore.core.tensor import Tensor
from dlcore.interop.onnx_ops import cannot_export, translate
from dlcore.interop.onnx_writer import BATCHES, Writer
from dlcore.interop.tracing import traced
from dlcore.ops.pool import MaxPool

OPSET = 22
IR_VERSION = 10  # the first with that opset, so that the most runtimes load the file


def to_onnx(forward: Callable[[Tensor], Any], sample: Spec, names: tuple[str, str]) -> Any:
    """`names` are the input's and the output's. Several outputs are numbered."""
    first, second = (traced(forward, sample, batch) for batch in BATCHES)
    graph = first.graph
    if not graph.results:
        raise InputError("cannot export the model: its forward returns no tensor")
    if _outline(first) != _outline(second):
        raise cannot_export("Python code that depends on the batch size, such as a loop over it")
    used = graph.kept() | graph.readers().keys()
    if any(isinstance(node.op, MaxPool) and node.outputs[1] in used for node in graph.nodes):
        raise cannot_export("max pooling's indices")
    w = Writer(graph.arguments[0], names[0])
    w.known = _weights(first, second, used)
    for node, twin in zip(graph.nodes, second.graph.nodes):
        _add(w, node, twin)
    outputs = []
    for number, (result, twin_result) in enumerate(zip(graph.results, second.graph.results)):
        name = names[1] if len(graph.results) == 1 else f"{names[1]}_{number}"
        w.nodes.append(helper.make_node("Identity", [w.read(result)], [name]))
        outputs.append(_declared(name, result, twin_result))
    inputs = [_declared(names[0], graph.arguments[0], second.graph.arguments[0])]
    return helper.make_model(
        helper.make_graph(w.nodes, "model", inputs, outputs, w.initializers),
        producer_name="dlcore",
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
    )


def _outline(tracer: Tracer) -> list[Any]:
    return [(node.op.label, len(node.inputs)) for node in tracer.graph.nodes]


def _weights(first: Tracer, second: Tracer, used: set[Value]) -> dict[Value, np.ndarray]:
    found = {}
    for value, tensor, twin in zip(first.graph.stored, first.tensors, second.tensors):
        if value in used:
            found[value] = tensor.numpy()
            if twin is not tensor and not np.array_equal(twin.numpy(), found[value], True):
                raise cannot_export("a NumPy array that is random, or depends on the batch size")
    if sum(array.nbytes for array in found.values()) > checker.MAXIMUM_PROTOBUF:
        raise InputError("cannot export the model: an ONNX file holds at most 2 GB of weights")
    return found


def _add(w: Writer, node: Node, twin: Node) -> None:
    if node.op == twin.op and all(x in w.known for x in node.inputs):
        results = run_reference(node.op, np, [w.known[x] for x in node.inputs])
        w.known.update(zip(node.outputs, results))
    else:
        translate(node.op, w, node, twin.op)


def _declared(name: str, value: Value, twin: Value) -> Any:
    pairs = zip(value.spec.shape, twin.spec.shape)
    shape = [a if a == b else "batch" if (a, b) == BATCHES else None for a, b in pairs]
    dtype = helper.np_dtype_to_tensor_dtype(value.spec.dtype)
    return helper.make_tensor_value_info(name, dtype, shape)
