"""Users' own operations: a reference, a gradient, and a CUDA kernel if they have one."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from dlcore.core.errors import InputError, UsageError
from dlcore.core.op import Op
from dlcore.core.spec import FLOAT32, Array, Shape, Spec, as_shape
from dlcore.core.tensor import Tensor, apply, as_tensor


@dataclass(frozen=True)
class CustomOp(Op):
    """An operation of your own, with one floating-point result. Call it as a function.

    forward(xp, *arrays): the reference, where `xp` is NumPy or CuPy.
    backward(grad, result, *inputs): a gradient, or None, for each input. All are tensors.
    shape(*shapes): the result's shape. Without it, the inputs and the result all have one shape.
    cuda: the source of a RawKernel, or a function from the inputs' shapes to that source.
    threads(*shapes): how many threads to launch, if not one for each element of the result.
    """

    forward: Callable[..., Array]
    backward: Callable[..., Any] | None = None
    shape: Callable[..., Any] | None = None
    cuda: str | Callable[..., str] | None = None
    threads: Callable[..., int] | None = None

    def __call__(self, *inputs: Any) -> Tensor:
        return apply(self, *map(as_tensor, inputs))

    @property
    def label(self) -> str:
        return getattr(self.forward, "__name__", "CustomOp")

    def infer(self, *inputs: Spec) -> Spec:
        shapes = [spec.shape for spec in inputs]
        # A kernel would read past the end of an input that NumPy merely broadcasts.
        if self.shape is None and len(set(shapes)) != 1:
            raise InputError(
                f"{self.label} takes inputs of one shape, but got {shapes}: use dl.broadcast_to, "
                "or give the operation a `shape` function"
            )
        dtype = next((spec.dtype for spec in inputs if spec.dtype.kind == "f"), FLOAT32)
        return Spec(as_shape(self.shape(*shapes)) if self.shape else shapes[0], dtype)

    def reference(self, xp: Any, *inputs: Array) -> Array:
        result = xp.asarray(self.forward(xp, *inputs))
        shape = self.infer(*(Spec(array.shape, array.dtype) for array in inputs)).shape
        if result.shape != shape:
            raise InputError(
                f"{self.label} gave shape {result.shape}, but {shape} was expected: give the "
                "operation a `shape` function that agrees with it"
            )
        return result

    def gradients(
        self, indices: Shape, grad: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Iterable[Tensor | None]:
        if self.backward is None:
            raise UsageError(f"{self.label} has no gradient: give it a `backward` function")
        given = self.backward(grad, outputs[0], *inputs)
        grads = list(given) if isinstance(given, list | tuple) else [given]
        if len(grads) != len(inputs) or not all(map(_is_gradient_of, grads, inputs)):
            raise InputError(
                f"the backward of {self.label} must return a tensor or None for each input, of "
                f"shapes {[x.shape for x in inputs]}, but gave "
                f"{[x.shape if isinstance(x, Tensor) else type(x).__name__ for x in grads]}"
            )
        return [grads[index] for index in indices]


def _is_gradient_of(grad: Any, x: Tensor) -> bool:
    return grad is None or (isinstance(grad, Tensor) and grad.shape == x.shape)
