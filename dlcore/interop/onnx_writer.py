"""The bookkeeping of an ONNX graph under construction: names, constants, layouts, batch size."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from dlcore.core.graph import Value
from dlcore.core.spec import Spec

# A model is traced at both sizes, and the lengths that differ follow the batch.
BATCHES = (17, 19)
TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


class Writer:
    def __init__(self, argument: Value, name: str) -> None:
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []
        self.known: dict[Value, np.ndarray] = {}  # weights, and what follows from them alone
        # ONNX's windows take NCHW. A value is transposed only when read in the other layout.
        self.names: dict[tuple[Value, bool], str] = {(argument, False): name}
        self.input = name

    def node(self, kind: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        """Add an operator, and return its result's name."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        result = f"{kind.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [result], result, **attributes))
        return result

    def constant(self, array: np.ndarray) -> str:
        name = f"constant_{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def define(self, array: np.ndarray) -> Value:
        value = Value(Spec(array.shape, array.dtype))
        self.known[value] = array
        return value

    def cast(self, name: str, dtype: np.dtype) -> str:
        return self.node("Cast", name, to=helper.np_dtype_to_tensor_dtype(dtype))

    def lengths(self, first: Sequence[int], second: Sequence[int]) -> str:
        """Integers, given at each of BATCHES, as a function of the actual batch size."""
        low, high = np.array(first, np.int64), np.array(second, np.int64)
        slope = (high - low) // (BATCHES[1] - BATCHES[0])
        if not slope.any():
            return self.constant(low)
        batch = self.node("Shape", self.input, end=1)
        return self.node("Add", self.node("Mul", batch, slope), low - slope * BATCHES[0])

    def is_nchw(self, value: Value) -> bool:
        return (value, True) in self.names and value not in self.known

    def read(self, value: Value, nchw: bool = False) -> str:
        if (value, nchw) not in self.names:
            if value in self.known:
                array = self.known[value]
                name = self.constant(np.array(array, ndmin=4).transpose(TO_NCHW) if nchw else array)
            else:
                order = TO_NCHW if nchw else TO_NHWC
                name = self.node("Transpose", self.names[value, not nchw], perm=order)
            self.names[value, nchw] = name
        return self.names[value, nchw]

    def write(self, value: Value, name: str, nchw: bool = False) -> None:
        self.names[value, nchw] = name

    def transposed(self, value: Value, axes: Sequence[int]) -> str:
        if value in self.known:
            return self.constant(self.known[value].transpose(axes))
        return self.node("Transpose", self.read(value), perm=axes)
