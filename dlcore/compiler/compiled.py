"""A compiled function: its cache of programs, and the checks that keep them fresh."""

from __future__ import annotations

import copy
import functools
import os
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import numpy as np

from dlcore.compiler.guard import Guard, same
from dlcore.compiler.program import Program
from dlcore.compiler.trace import Result, Tracer
from dlcore.compiler.tree import is_data, map_leaves
from dlcore.core import context
from dlcore.core.autograd import without_gradient
from dlcore.core.convert import storage_dtype
from dlcore.core.errors import TraceError, UsageError
from dlcore.core.executor import HostCheck
from dlcore.core.spec import Spec, check_size
from dlcore.core.tensor import Tensor, as_tensor

MAX_PROGRAMS = 8  # each holds an arena
WARN_AFTER_COMPILES = 50

# One call at a time: a program's arena is not shared, and one call uses the whole device.
_lock = threading.RLock()


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_new_lock)


@dataclass(frozen=True)
class Argument:
    """Stands for an array among the arguments."""

    position: int
    spec: Spec


class Call:
    """The arguments of one call, split into the arrays that flow in and all that is fixed."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.data: list[Any] = []
        self.fixed: list[Any] = []
        self._given = (args, kwargs)
        self._arguments: dict[int, Argument] = {}
        layout = map_leaves(self._sort, self._given)
        mode, backend = context.mode, context.backend()
        self.key = (layout, mode.training, mode.tape is None, backend, backend.precision)

    def _sort(self, leaf: Any) -> tuple[int, Spec] | None:
        # A pinned tensor is state, such as a weight: the function gets it, not a copy.
        if not is_data(leaf) or getattr(leaf, "pinned", False):
            self.fixed.append(leaf)
            return None
        if id(leaf) not in self._arguments:
            check_size(leaf.shape)
            spec = leaf.spec if isinstance(leaf, Tensor) else Spec(leaf.shape, storage_dtype(leaf))
            self._arguments[id(leaf)] = Argument(len(self.data), spec)
            self.data.append(leaf)
        argument = self._arguments[id(leaf)]
        return argument.position, argument.spec

    def stand_ins(self, tracer: Tracer) -> Any:
        """(args, kwargs), with the tracer's tensors in place of the arrays."""
        made = {id(x): tracer.argument(self._arguments[id(x)].spec, x) for x in self.data}
        return map_leaves(lambda leaf: made.get(id(leaf), leaf), self._given)


@dataclass(eq=False)
class Entry:
    """A program, and when it applies."""

    key: Any
    fixed: tuple[Any, ...]
    guard: Guard
    fingerprint: Any
    returned: Any
    host_checks: list[tuple[int, HostCheck]]
    program: Program | None  # None: run eagerly, because the caller needs the gradient
    calls: int = 0

    def suits(self, call: Call) -> bool:
        return (
            self.key == call.key
            and same(self.fixed, tuple(call.fixed))
            and self.guard.holds()
            and (self.program is None or self.program.is_bound())
        )


def _has_history(value: Any) -> bool:
    return isinstance(value, Tensor) and value.origin is not None and bool(value.origin.inputs)


class Compiled:
    """What `dl.compile` returns."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name = getattr(function, "__name__", type(function).__name__)
        self._entries: list[Entry] = []  # the most recently used first
        self._compiles = 0

    def __get__(self, instance: Any, owner: type) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> Compiled:
        return Compiled(copy.deepcopy(self._function, memo))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if context.mode.tracer:
            return self._run_plainly(args, kwargs)
        with _lock:
            call = Call(args, kwargs)
            entry = self._find(call) or self._compile(call)
            if entry is None:
                return self(*args, **kwargs)
            recording = context.mode.tape is not None
            if entry.program and not (recording and self._reads_history(call, entry.program)):
                return self._replay(entry, entry.program, call)
        return self._run_plainly(args, kwargs)

    def explain(self) -> str:
        """The last call's kernels, what each fuses, its time, and the memory held."""
        with _lock:
            if not self._entries:
                raise UsageError("call the compiled function once before explain()")
            program = self._entries[0].program
            return program.explain() if program else "ran eagerly, so that dl.grad can see into it"

    def _run_plainly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = map_leaves(lambda x: as_tensor(x) if is_data(x) else x, (args, kwargs))
        return self._function(*args, **kwargs)

    @staticmethod
    def _reads_history(call: Call, program: Program) -> bool:
        """Whether a gradient might have to flow out through the function's inputs."""
        return any(map(_has_history, [*call.data, *program.tensors]))

    def _find(self, call: Call) -> Entry | None:
        entry = next((entry for entry in self._entries if entry.suits(call)), None)
        if entry is None:
            return None
        self._entries.remove(entry)
        self._entries.insert(0, entry)
        calls = entry.calls + 1
        if entry.program and calls & (calls - 1) == 0:
            self._verify(entry, call)
        entry.calls = calls
        return entry

    def _verify(self, entry: Entry, call: Call) -> None:
        """On calls 2, 4, 8, ..., look for changes that no guard can see."""
        if self._trace(call).fingerprint() != entry.fingerprint:
            raise TraceError(
                f"{self._name} did something different when it was traced again, so it depends on "
                "a value that dl.compile cannot watch, such as a counter that it changes, the "
                "time, or a layer that it builds: pass that value as an argument, or keep it in "
                "a tensor and change it with .assign()"
            )

    def _trace(self, call: Call) -> Tracer:
        reachable = Guard([self._function, *call.fixed])
        random_states = reachable.random_states()
        # The function's own side effects, such as counting calls, do not outdate its programs.
        valid = [entry.guard for entry in self._entries if entry.guard.holds()]
        tracer = Tracer()
        args, kwargs = call.stand_ins(tracer)
        tracer.trace(lambda: self._function(*args, **kwargs))
        for guard in valid:
            guard.refresh()
        if reachable.random_states() != random_states:
            raise TraceError(
                f"{self._name} draws random numbers from NumPy or Python, which a compiled "
                "function would repeat on every call: use dl.rand or dl.randn, or draw them "
                "outside and pass them as an argument"
            )
        return tracer

    def _compile(self, call: Call) -> Entry | None:
        """None if an argument turned out to be state as well, and the call must start again."""
        tracer = self._trace(call)
        if any(getattr(leaf, "pinned", False) for leaf in call.data):
            return None
        guard = Guard([self._function, *call.fixed, *tracer.layers.values()], tracer.arrays)
        fingerprint = tracer.fingerprint()
        is_forward_pass = context.mode.tape is not None and not tracer.takes_gradient
        program = (
            None if is_forward_pass else Program(tracer.graph, tracer.tensors, context.backend())
        )
        entry = Entry(
            call.key,
            tuple(call.fixed),
            guard,
            fingerprint,
            tracer.returned,
            tracer.host_checks,
            program,
            1,
        )
        self._entries = [entry, *self._entries][:MAX_PROGRAMS]
        self._compiles += 1
        if self._compiles == WARN_AFTER_COMPILES:
            warnings.warn(
                f"{self._name} has been compiled {self._compiles} times, since a shape or a Python "
                "value that it reads keeps changing: pass changing numbers as arrays or tensors",
                stacklevel=3,
            )
        return entry

    def _replay(self, entry: Entry, program: Program, call: Call) -> Any:
        arrays = [leaf.array() if isinstance(leaf, Tensor) else leaf for leaf in call.data]
        for position, check in entry.host_checks:
            if isinstance(arrays[position], np.ndarray):
                check(arrays[position])
        results = program.run(arrays)
        if context.mode.tape is not None:
            message = f"{self._name} is compiled and calls dl.grad, so its results have no gradient"
            sources = [*program.tensors, *(x for x in call.data if isinstance(x, Tensor))]
            results = [without_gradient(result, sources, message) for result in results]
        return map_leaves(lambda x: results[x.position] if type(x) is Result else x, entry.returned)


def compile(function: Callable[..., Any]) -> Compiled:
    """Trace `function`, fuse its operations and replay them, with the results it gives eagerly.

    Arrays among the arguments, also inside tuples, lists and dictionaries, arrive as Tensors.
    Python side effects, such as `print`, happen only while tracing.
    """
    return Compiled(function)
