"""Which weights read a flattened image, whose features PyTorch has in another order.

PyTorch flattens (channels, height, width), and dlcore (height, width, channels). The traced graph
shows where that happens, whether through nn.Flatten or a reshape, and whatever lies between.
"""

import numpy as np

from dlcore.compiler.trace import Tracer
from dlcore.core.errors import InputError
from dlcore.core.graph import Node, Value
from dlcore.core.tensor import Tensor
from dlcore.ops.conv import Conv, ConvInputGrad
from dlcore.ops.matmul import MatMul
from dlcore.ops.pointwise import Elementwise
from dlcore.ops.pool import AvgPool, MaxPool
from dlcore.ops.shape import Reshape, Transpose

WINDOWS = (Conv, ConvInputGrad, MaxPool, AvgPool)
# An axis of a weight, and PyTorch's position for each of ours along it.
Order = tuple[int, np.ndarray]


def reordered_weights(tracer: Tracer) -> dict[Tensor, Order]:
    walk = Walk(tracer)
    for node in tracer.graph.nodes:
        walk.visit(node)
    return walk.found


class Walk:
    def __init__(self, tracer: Tracer) -> None:
        graph = tracer.graph
        self.found: dict[Tensor, Order] = {}
        self.weights = dict(zip(graph.stored, tracer.tensors))
        # Of each value that does not depend on the input, the weights that it is made from.
        self.sources = {value: [weight] for value, weight in self.weights.items()}
        self.channel_axis = {x: 3 for x in graph.arguments if len(x.spec.shape) == 4}
        self.flattened: dict[Value, np.ndarray] = {}  # PyTorch's positions along the last axis
        self.unflattened: set[Value] = set()  # vectors that were reshaped to images

    def visit(self, node: Node) -> None:
        result = node.outputs[0]
        if all(x in self.sources for x in node.inputs):
            self.sources[result] = [weight for x in node.inputs for weight in self.sources[x]]
        elif flat := [x for x in node.inputs if x in self.flattened]:
            self._read_flattened(node, flat[0])
        elif isinstance(node.op, WINDOWS):
            if node.inputs[0] in self.unflattened:
                raise _unclear("x.reshape(len(x), channels, height, width).transpose(0, 2, 3, 1)")
            self.channel_axis[result] = 3
        elif isinstance(node.op, Reshape):
            self._reshape(node.inputs[0], result)
        elif isinstance(node.op, Transpose):
            if node.inputs[0] in self.channel_axis:
                self.channel_axis[result] = node.op.axes.index(self.channel_axis[node.inputs[0]])
        elif not isinstance(node.op, MatMul):
            for x in node.inputs:
                if x in self.channel_axis and len(x.spec.shape) == len(result.spec.shape):
                    self.channel_axis[result] = self.channel_axis[x]
                if x in self.unflattened:
                    self.unflattened.add(result)

    def _reshape(self, x: Value, result: Value) -> None:
        before, after = x.spec.shape[-1], (result.spec.shape or (1,))[-1]
        has_channels_last = self.channel_axis.get(x) == len(x.spec.shape) - 1
        if before > after > 1 or x in self.unflattened:
            self.unflattened.add(result)
        elif has_channels_last and after == before:
            self.channel_axis[result] = len(result.spec.shape) - 1
        elif has_channels_last and before > 1 and after % before == 0:
            self.flattened[result] = np.arange(after).reshape(before, -1).T.ravel()

    def _read_flattened(self, node: Node, x: Value) -> None:
        order, result = self.flattened[x], node.outputs[0]
        others = [value for value in node.inputs if value not in self.flattened]
        if node.op == MatMul() and others == [node.inputs[1]] and others[0] in self.weights:
            self.found[self.weights[others[0]]] = 0, order
            return
        is_unmoved = result.spec.shape[-1:] == order.shape
        if not is_unmoved or not isinstance(node.op, Elementwise | Reshape):
            raise _unclear("x.transpose(0, 3, 1, 2).reshape(len(x), -1)")
        self.flattened[result] = order
        for value in others:  # such as batch norm's vectors
            if value.spec.shape[-1:] != order.shape:
                continue
            if value not in self.sources:
                raise _unclear("x.transpose(0, 3, 1, 2).reshape(len(x), -1)")
            for weight in self.sources[value]:
                if weight.shape[-1:] == order.shape:
                    self.found[weight] = -1, order


def _unclear(fix: str) -> InputError:
    return InputError(
        "the model reshapes between images and vectors in a way that PyTorch's weights cannot be "
        f"reordered for. Keep PyTorch's order there, with {fix}"
    )
