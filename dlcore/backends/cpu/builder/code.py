"""A module of functions, and their control flow."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from dlcore.backends.cpu.builder.values import INDEX, Index, Val, literal, type_name
from dlcore.backends.cpu.builder.view import View
from dlcore.backends.cpu.jit import SYMBOL
from dlcore.backends.cpu.target import Target
from dlcore.core.spec import INT32, Shape, Spec, strides_of

# In NumPy's C interface an array's data pointer follows Python's object header. Kernels read it
# there, since asking for it from Python takes a microsecond for each array.
ARRAY_DATA = object.__basicsize__


class Variable:
    """A value that loops can change. It ends up in a register."""

    def __init__(self, initial: Val) -> None:
        self._lanes = initial.lanes
        # Between blocks LLVM would keep a vector of odd width as separate scalars.
        self._like = initial.resized(1 << (initial.lanes - 1).bit_length())
        self._slot = initial.code.emit_first(f"alloca {self._like.type}")
        self.value = initial

    @property
    def value(self) -> Val:
        return self._like.like(f"load {self._like.type}, ptr {self._slot}").resized(self._lanes)

    @value.setter
    def value(self, new: Val) -> None:
        whole = new.splat(self._lanes).resized(self._like.lanes)
        new.code.do(f"store {whole}, ptr {self._slot}")


class Code:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.lanes = target.lanes
        self.functions = 0
        self._text: list[str] = []
        self._entry: list[str] = []
        self._body: list[str] = []
        self._first: dict[str, str] = {}
        self._numbers = itertools.count()

    def source(self) -> str:
        return "\n".join(self._text)

    @contextmanager
    def function(self, arguments: int) -> Iterator[list[Val]]:
        """A function of int64 arguments, with no result."""
        self._entry, self._body, self._first = [], [], {}
        values = [Val(self, f"%argument{i}", INDEX, 1) for i in range(arguments)]
        yield values
        # Without this, LLVM halves 512-bit vectors on some processors.
        attributes = f'nounwind "min-legal-vector-width"="{32 * self.lanes}"'
        head = (
            f"define void @{SYMBOL}{self.functions}({', '.join(map(str, values))}) {attributes} {{"
        )
        self._text += [head, *self._entry, *self._body, "ret void", "}"]
        self.functions += 1

    # Instructions

    def do(self, instruction: str) -> None:
        self._body.append(instruction)

    def emit(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._body.append(f"{name} = {instruction}")
        return name

    def emit_first(self, instruction: str) -> str:
        """Emit at the function's start, where the result is visible to all of it."""
        name = f"%v{next(self._numbers)}"
        self._entry.append(f"{name} = {instruction}")
        return name

    def value(self, instruction: str, dtype: np.dtype, lanes: int) -> Val:
        return Val(self, self.emit(instruction), dtype, lanes)

    def constant(self, number: float, dtype: np.dtype, lanes: int = 1) -> Val:
        text = literal(number, dtype)
        return Val(self, text if lanes == 1 else f"splat ({type_name(dtype)} {text})", dtype, lanes)

    def index(self, value: Index) -> Val:
        return value if isinstance(value, Val) else self.constant(value, INDEX)

    def lane_numbers(self, lanes: int) -> Val:
        text = f"<{', '.join(f'i32 {lane}' for lane in range(lanes))}>"
        return Val(self, text if lanes > 1 else "0", INT32, lanes)

    def call(self, address: Val, *arguments: Index) -> None:
        pointer = self.emit(f"inttoptr {address} to ptr")
        self.do(f"call void {pointer}({', '.join(str(self.index(a)) for a in arguments)})")

    def free_registers(self) -> None:
        """Leave nothing in the vector registers, so that a loop which follows can have them all.

        Otherwise LLVM may keep one for a constant of later code, and spill inside the loop.
        """
        name = "xmm" if self.target.is_x86 else "v"
        clobbered = ",".join(f"~{{{name}{i}}}" for i in range(self.target.registers))
        self.do(f'call void asm sideeffect "", "{clobbered}"()')

    def pause(self) -> None:
        """Tell the processor that this is a spin loop."""
        x86 = self.target.is_x86
        self.do(
            "call void @llvm.x86.sse2.pause()" if x86 else "call void @llvm.aarch64.hint(i32 1)"
        )

    @contextmanager
    def flushing_denormals(self) -> Iterator[None]:
        """Denormal floats are many times slower, and count as zero inside this block."""
        if self.target.is_x86:
            slot = self.local(Spec((), INT32))
            self.do(f"call void @llvm.x86.sse.stmxcsr(ptr {slot.base})")
            before, flush = slot.load(), 0x8040
        else:
            before, flush = self.value("call i64 @llvm.aarch64.get.fpcr()", INDEX, 1), 1 << 24

        def set_mode(mode: Val) -> None:
            if self.target.is_x86:
                slot.store(mode)
                self.do(f"call void @llvm.x86.sse.ldmxcsr(ptr {slot.base})")
            else:
                self.do(f"call void @llvm.aarch64.set.fpcr({mode})")

        set_mode(before | flush)
        yield
        set_mode(before)

    # Memory

    def _view(self, base: str | Callable[[], str], spec: Spec) -> View:
        return View(self, base, spec.dtype, spec.shape, strides_of(spec.shape))

    def _once(self, instruction: str) -> str:
        if instruction not in self._first:
            self._first[instruction] = self.emit_first(instruction)
        return self._first[instruction]

    def memory(self, address: Val, spec: Spec) -> View:
        return self._view(self.emit(f"inttoptr {address} to ptr"), spec)

    def argument(self, number: int, spec: Spec, entry: int | None = None, start: int = 0) -> View:
        """Memory that every function reaches through an argument, from byte `start` on.

        The argument is its address or, with `entry`, that of a table of NumPy arrays' ids.
        """

        def pointer() -> str:
            base = self._once(f"inttoptr i64 %argument{number} to ptr")
            if entry is not None:
                slot = self._once(f"getelementptr ptr, ptr {base}, i64 {entry}")
                array = self._once(f"load ptr, ptr {slot}")
                field = self._once(f"getelementptr i8, ptr {array}, i64 {ARRAY_DATA}")
                base = self._once(f"load ptr, ptr {field}")
            return self._once(f"getelementptr i8, ptr {base}, i64 {start}")

        return self._view(pointer, spec)

    def local(self, spec: Spec) -> View:
        """A small array on the stack; in registers, if every index is known while emitting."""
        return self._view(self.emit_first(f"alloca [{spec.nbytes} x i8], align 64"), spec)

    def table(self, numbers: Any) -> Callable[..., Val]:
        """A lookup in integers that were worked out in Python."""
        array = np.asarray(numbers, INT32)
        name = f"@table{next(self._numbers)}"
        content = "\\" + array.tobytes().hex("\\")
        self._text.append(f'{name} = private constant [{array.nbytes} x i8] c"{content}", align 4')
        view = self._view(name, Spec(array.shape, INT32))
        return lambda *indices: view[indices].load().astype(INDEX)

    # Control flow

    def _labels(self, count: int) -> list[str]:
        return [f"block{next(self._numbers)}" for _ in range(count)]

    @contextmanager
    def when(self, test: Val | bool) -> Iterator[None]:
        then, after = self._labels(2)
        condition = test if isinstance(test, Val) else f"i1 {int(test)}"
        self.do(f"br {condition}, label %{then}, label %{after}\n{then}:")
        yield
        self.do(f"br label %{after}\n{after}:")

    @contextmanager
    def repeat_while(self, test: Callable[[], Val]) -> Iterator[None]:
        body, after = self._labels(2)
        self.do(f"br {test()}, label %{body}, label %{after}\n{body}:")
        yield
        self.do(f"br {test()}, label %{body}, label %{after}\n{after}:")

    @contextmanager
    def loop(self, stop: Index, start: Index = 0, step: int = 1) -> Iterator[Index]:
        """Like `for i in range(start, stop, step)`."""
        if isinstance(start, int) and isinstance(stop, int) and start < stop <= start + step:
            yield start
            return
        counter = Variable(self.index(start))
        with self.repeat_while(lambda: counter.value < stop):
            current = counter.value
            yield current
            counter.value = current.like(f"add nsw {current}, {step}")

    @contextmanager
    def loops(self, *counts: Index) -> Iterator[tuple[Index, ...]]:
        """Nested loops, outermost first."""
        if not counts:
            yield ()
            return
        with self.loop(counts[0]) as outer, self.loops(*counts[1:]) as inner:
            yield (outer, *inner)

    # These are for `for` statements, whose body is emitted once for each thing yielded.

    def runs(self, count: Index, size: int) -> Iterator[tuple[Index, int]]:
        """(start, length) of runs that cover `count`: a loop over whole ones, then the rest."""
        whole = count // size * size
        if isinstance(whole, Val) or whole:
            with self.loop(whole, step=size) as first:
                yield first, size
        if isinstance(count, Val) and size > 1:
            with self.loop(count, whole) as last:
                yield last, 1
        elif isinstance(count, int) and count > whole:
            yield whole, count - whole

    def each(self, count: Index, unroll: int) -> Iterator[Index]:
        """0 to count - 1, with `unroll` of them to a turn of the loop."""
        return (first + i for first, length in self.runs(count, unroll) for i in range(length))

    def blocks(self, count: int, size: int, unroll: int = 1) -> Iterator[tuple[Index, int]]:
        """(start, length) of blocks that cover `count`: a loop, then a shorter last one."""
        for block in self.each(count // size, unroll):
            yield block * size, size
        if count % size:
            yield count - count % size, count % size

    def vectors(self, count: int, unroll: int = 1) -> Iterator[tuple[Index, int]]:
        """(start, lanes) of vectors that cover exactly `count` elements."""
        return self.blocks(count, self.lanes, unroll)

    def block(self, number: Index, count: int, size: int) -> Iterator[tuple[Index, int]]:
        """(start, length) of just one of those blocks."""
        whole, rest = divmod(count, size)
        if not whole or not rest:
            yield number * size, min(size, count)
            return
        with self.when(number < whole):
            yield number * size, size
        with self.when(number == whole):
            yield whole * size, rest


def unravel(flat: Index, shape: Shape | Sequence[int]) -> tuple[Index, ...]:
    """The indices of a position in C order."""
    indices = []
    for length in shape[:0:-1]:
        indices.append(flat % length if length > 1 else 0)
        flat = flat // length
    return (flat if shape[0] > 1 else 0, *indices[::-1]) if shape else ()
