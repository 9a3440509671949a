"""Writing a job: the C++ struct that a kernel's template takes (see kernels/common.cuh)."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from dlcore.backends.cuda.layout import Axis, Digit, length, merged
from dlcore.backends.cuda.parts import Part
from dlcore.backends.cuda.printer import Expr, Printer, literal
from dlcore.backends.cuda.storage import c_type, value_dtype
from dlcore.core.spec import FLOAT32, Shape, broadcast_strides
from dlcore.ops.fused import Chain, Map
from dlcore.ops.pointwise import Iota

THREADS = 256  # as in kernels/common.cuh


@dataclass(frozen=True)
class Job:
    name: str  # for `explain()`
    file: str  # in kernels/
    kernel: str  # the function template there that runs the job
    members: list[str]  # of the struct
    blocks: int
    shared: int = 0  # bytes of shared memory
    resident: int | None = None  # how many blocks a multiprocessor must have registers for


def constants(**numbers: int) -> str:
    return f"static constexpr int {', '.join(f'{k} = {int(n)}' for k, n in numbers.items())};"


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def block(opening: str, lines: Iterable[str], closing: str = "}") -> list[str]:
    return [f"{opening} {{", *indented(lines), closing]


def _offset(axis: Axis) -> str:
    """Code for the offset that flat index `i` has along `axis`."""
    terms = [
        f"i / {length(axis[n + 1 :])} % {digit.size} * {digit.stride}"
        for n, digit in enumerate(axis)
        if digit.stride
    ]
    return "i" if len(axis) == 1 and axis[0].stride == 1 else " + ".join(terms) or "0"


class Arithmetic:
    """A part's pointwise arithmetic: its Map, or its Chain's epilogue."""

    def __init__(self, part: Part) -> None:
        self.part, op = part, part.op
        if isinstance(op, Chain):
            self.map = op.epilogue or Map(part.outputs[0].shape, 1, (), (0,))
            self.reads = range(op.arity, len(part.inputs))
        else:
            self.map, self.reads = op, range(len(part.inputs))

    def _axis(self, shape: Shape) -> Axis:
        return merged(map(Digit, self.map.shape, broadcast_strides(shape, self.map.shape)))

    def _varies(self, shape: Shape) -> bool:
        """Whether an array of `shape` has its own element for each of a vector's."""
        return any(digit.stride for digit in self._axis(shape)[-1:])

    def run(self) -> int:
        """Vectors of any length that divides this are whole in every array."""
        shapes = [self.part.inputs[n].shape for n in self.reads] + [self.map.shape]
        shapes += [step.op.shape for step in self.map.steps if isinstance(step.op, Iota)]
        return math.gcd(*(length(self._axis(shape)[-1:]) for shape in shapes))

    def vector(self, *runs: int) -> int:
        """The elements that a thread takes at once: 16 bytes of a 16-bit or wider array."""
        arrays = [*self.part.outputs[: len(self.map.results)], *self.part.inputs]
        is_narrow = any(spec.dtype.itemsize == 2 for spec in arrays)
        return math.gcd(8 if is_narrow else 4, self.run(), *runs)

    def loaded_words(self, vector: int) -> int:
        """The registers that one `fetch` fills."""
        return sum(vector if self._varies(self.part.inputs[n].shape) else 1 for n in self.reads)

    def members(self, head_dtype: object = FLOAT32) -> list[str]:
        part = self.part
        lines = [f"const {c_type(spec.dtype)}* x{n};" for n, spec in enumerate(part.inputs)]
        lines += [f"{c_type(spec.dtype)}* y{n};" for n, spec in enumerate(part.outputs)]
        if len(part.outputs) > len(self.map.results):
            lines.append(f"using Index = {c_type(part.outputs[-1].dtype)};")
            lines.append(f"DEV Index* places() const {{ return y{len(part.outputs) - 1}; }}")
        return lines + self._fetch() + self._totals() + self._finish(head_dtype)

    def _fetch(self) -> list[str]:
        fields, loads = [], []
        for n in self.reads:
            shape, dtype = self.part.inputs[n]
            count = "V" if self._varies(shape) else "1"
            fields.append(f"Vec<{c_type(value_dtype(dtype))}, {count}> x{n};")
            loads.append(f"load<{count}>(x{n} + ({_offset(self._axis(shape))})),")
        fetch = block("DEV Inputs fetch(u32 i) const", block("return", loads, "};"))
        return block("struct Inputs", fields, "};") + fetch

    def _totals(self) -> list[str]:
        fields, identities, conclusions = [], [], []
        for n, op in self.map.reductions.items():
            dtype = self.part.outputs[n].dtype
            fields.append(f"Vec<{c_type(dtype)}, V> y{n};")
            identities.append(f"filled<V>({literal(op.identity(dtype), dtype)})")
            conclusions.append(f"team.template conclude<{op.kind.title()}>(y{n}, totals.y{n});")
        if not fields:
            return []
        conclude = "template <class T> DEV void conclude(const T& team, const Totals& totals) const"
        return [
            *block("struct Totals", fields, "};"),
            f"DEV Totals identities() const {{ return {{{', '.join(identities)}}}; }}",
            *block(conclude, conclusions),
        ]

    def _finish(self, head_dtype: object) -> list[str]:
        m, reductions = Printer(), self.map.reductions

        def position(shape: Shape) -> Expr:
            return m.line(_offset(self._axis(shape)) + " + e" * self._varies(shape))

        inputs = [Expr(m, "head[e]", value_dtype(head_dtype))] * isinstance(self.part.op, Chain)
        for n in self.reads:
            shape, dtype = self.part.inputs[n]
            code = f"in.x{n}[{'e' if self._varies(shape) else 0}]"
            inputs.append(Expr(m, code, value_dtype(dtype)))
        declarations, stores = [], []
        for n, result in enumerate(self.map.emit(m, inputs, position)):
            if n in reductions:
                total, kind = f"totals.y{n}[e]", reductions[n].kind.title()
                m.lines.append(f"{total} = {kind}::of({total}, {result.code});")
            else:
                declarations.append(f"Vec<{c_type(result.dtype)}, V> r{n};")
                m.lines.append(f"r{n}[e] = {result.code};")
                stores.append(f"store(y{n} + i, r{n});")
        last = "Totals& totals" if reductions else "const Head& head"
        opening = f"DEV void finish(u32 i, const Inputs& in, {last}) const"
        loop = block("UNROLL for (int e = 0; e < V; ++e)", m.lines)
        template = [] if reductions else ["template <class Head>"]
        return template + block(opening, [*declarations, *loop, *stores])
