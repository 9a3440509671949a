"""Indexed views of memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from dlcore.backends.cpu.builder.values import Index, Val, from_lanes, type_name
from dlcore.core.spec import BOOL, INT32, UINT8, Shape, strides_of

if TYPE_CHECKING:
    from dlcore.backends.cpu.builder.code import Code


@dataclass(slots=True)
class View:
    """Like a NumPy view, with no bounds checks. Strides count elements.

    `view[i, j]` drops leading axes; `view.at(i, j)` moves the origin and keeps them.
    """

    code: Code
    base: str | Callable[[], str]  # a pointer; or how to get it in the function being emitted
    dtype: np.dtype
    shape: Shape
    strides: Shape
    offset: int = 0  # kept apart, so that unrolled code addresses memory by displacement

    @property
    def _stored(self) -> np.dtype:
        return UINT8 if self.dtype == BOOL else self.dtype

    def _pointer(self, offset: Index) -> str:
        base = self.base if isinstance(self.base, str) else self.base()
        if isinstance(offset, int) and offset == 0:
            return base
        distance = offset.name if isinstance(offset, Val) else offset
        return self.code.emit(
            f"getelementptr {type_name(self._stored)}, ptr {base}, i64 {distance}"
        )

    def moved(self, elements: Index) -> View:
        base, offset = self.base, self.offset
        if isinstance(elements, Val):
            base = self._pointer(elements)
        else:
            offset += elements
        return View(self.code, base, self.dtype, self.shape, self.strides, offset)

    def at(self, *indices: Index) -> View:
        known, computed = 0, cast(Index, 0)
        for index, stride in zip(indices, self.strides):
            if not isinstance(index, Val):
                known += index * stride
            elif stride:
                computed += index * stride
        return (self.moved(computed) if isinstance(computed, Val) else self).moved(known)

    def __getitem__(self, indices: Any) -> View:
        indices = indices if isinstance(indices, tuple) else (indices,)
        return self.at(*indices).strided(self.shape[len(indices) :], self.strides[len(indices) :])

    def strided(self, shape: Sequence[int], strides: Sequence[int]) -> View:
        return View(self.code, self.base, self.dtype, tuple(shape), tuple(strides), self.offset)

    def reshaped(self, *shape: int) -> View:
        """The memory from here on, as a C-ordered array."""
        return self.strided(shape, strides_of(shape))

    def transposed(self, *axes: int) -> View:
        return self.strided([self.shape[i] for i in axes], [self.strides[i] for i in axes])

    def load(self, lanes: int = 1, stride: int = 1) -> Val:
        """The elements from the origin on. With a stride of 0 it is one scalar."""
        if lanes > 1 and stride > 1:
            return from_lanes([self.moved(i * stride).load() for i in range(lanes)], lanes)
        lanes = lanes if stride else 1
        pointer, size = self._pointer(self.offset), self.dtype.itemsize
        text = f"load {type_name(self._stored, lanes)}, ptr {pointer}, align {size}"
        return self.code.value(text, self._stored, lanes).astype(self.dtype)

    def load_word(self) -> Val:
        """The four bytes from the origin on, as an int32. They need not be aligned."""
        return self.code.value(f"load i32, ptr {self._pointer(self.offset)}, align 1", INT32, 1)

    def store(self, value: Val) -> None:
        value = value.astype(self.dtype).astype(self._stored)
        self.code.do(
            f"store {value}, ptr {self._pointer(self.offset)}, align {self.dtype.itemsize}"
        )

    def add(self, value: Val) -> None:
        self.store(self.load(value.lanes) + value)

    def prefetch(self, soon: bool = False) -> None:
        """Fetch the origin's line to L2, or with `soon` to L1 for writing. Any address is safe."""
        hints = f"i32 {int(soon)}, i32 {2 + soon}, i32 1"
        self.code.do(f"call void @llvm.prefetch.p0(ptr {self._pointer(self.offset)}, {hints})")

    # For the thread pool: int64 words that threads share, all sequentially consistent.

    def atomic_load(self) -> Val:
        text = f"load atomic i64, ptr {self._pointer(self.offset)} seq_cst, align 8"
        return self.code.value(text, self.dtype, 1)

    def atomic(self, operation: str, value: Index) -> None:
        """`operation` is "xchg" or "add"."""
        operand = value.name if isinstance(value, Val) else value
        self.code.emit(
            f"atomicrmw {operation} ptr {self._pointer(self.offset)}, i64 {operand} seq_cst"
        )

    def swap_if(self, expected: Val, value: Val) -> Val:
        """Store `value` if the word still holds `expected`, and say whether it did."""
        pointer = self._pointer(self.offset)
        pair = self.code.emit(f"cmpxchg ptr {pointer}, {expected}, {value} seq_cst seq_cst")
        return self.code.value(f"extractvalue {{i64, i1}} {pair}, 1", BOOL, 1)
