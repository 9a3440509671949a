"""The matrix product."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dlcore.core.errors import InputError
from dlcore.core.methods import register
from dlcore.core.op import Op
from dlcore.core.spec import Array, Spec
from dlcore.core.tensor import Tensor, apply, as_tensor
from dlcore.ops.pointwise import Operand, astype, common_dtype


@dataclass(frozen=True)
class MatMul(Op):
    """The product of two matrices, either of which may be stored transposed."""

    transpose_a: bool = False
    transpose_b: bool = False

    def sizes(self, a: Spec, b: Spec) -> tuple[int, int, int]:
        """(rows, columns, depth) of the product."""
        rows, depth = a.shape[::-1] if self.transpose_a else a.shape
        return rows, b.shape[0 if self.transpose_b else 1], depth

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(self.sizes(*inputs)[:2], inputs[0].dtype)

    def reference(self, xp: Any, *inputs: Array) -> Array:
        a, b = inputs
        return (a.T if self.transpose_a else a) @ (b.T if self.transpose_b else b)

    def gradient(
        self, index: int, grad: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Tensor | None:
        a, b = inputs
        if index == 0 and self.transpose_a:
            return apply(MatMul(self.transpose_b, True), b, grad)
        if index == 0:
            return apply(MatMul(False, not self.transpose_b), grad, b)
        if self.transpose_b:
            return apply(MatMul(True, self.transpose_a), grad, a)
        return apply(MatMul(not self.transpose_a, False), a, grad)


def as_floats(name: str, *operands: Operand) -> list[Tensor]:
    """Tensors of one floating-point dtype. Integers are refused: raw pixels are a likely slip."""
    tensors = [as_tensor(operand) for operand in operands]
    for tensor in tensors:
        if tensor.dtype.kind != "f":
            raise InputError(
                f"{name} needs floats, but got {tensor.dtype}: convert with .astype('float32'), "
                "and scale pixels, as in `images / 255`"
            )
    dtype = common_dtype("add", tuple([tensor.dtype for tensor in tensors]))
    return [astype(tensor, dtype) for tensor in tensors]


@register
def matmul(a: Operand, b: Operand) -> Tensor:
    """`a @ b`, where `a` has any number of leading axes and `b` is a matrix or a vector."""
    a, b = as_floats("a matrix product", a, b)
    if a.ndim < 1 or b.ndim not in (1, 2) or a.shape[-1] != b.shape[0]:
        raise InputError(
            f"cannot multiply {a.shape} by {b.shape}: shapes must be (..., k) and (k, n) or (k,)"
        )
    if a.ndim == b.ndim == 2:
        return apply(MatMul(), a, b)
    product = apply(MatMul(), a.reshape(-1, b.shape[0]), b if b.ndim == 2 else b[:, None])
    return product.reshape(a.shape[:-1] + b.shape[1:])
