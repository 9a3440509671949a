"""A compiled function: its cache of programs, and the checks that keep them fresh."""

from __future__ import annotations

import copy
import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from dlcore.compiler.call import Call
from dlcore.compiler.guard import Guard, Watched, same
from dlcore.compiler.program import Program
from dlcore.compiler.trace import Result, Tracer
from dlcore.compiler.tree import is_data, map_leaves
from dlcore.core import context
from dlcore.core.autograd import without_gradient
from dlcore.core.errors import InputError, TraceError, UsageError
from dlcore.core.executor import HostCheck
from dlcore.core.tensor import Tensor, as_tensor

MAX_PROGRAMS = 8  # each holds an arena
WARN_AFTER_COMPILES = 50

# One call at a time: a program's arena is not shared, and one call uses the whole device.
_lock = threading.RLock()


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(after_in_child=_new_lock)


@dataclass(eq=False)
class Entry:
    """A program, and when it applies."""

    key: list[Any]
    fixed: list[Any]
    guard: Guard
    fingerprint: Any
    returned: Any
    host_checks: list[tuple[int, HostCheck]]
    program: Program | None  # None: run eagerly, because the caller needs the gradient
    calls: int = 1
    verify_at: int = 2  # the call that is traced again

    def suits(self, call: Call) -> bool:
        return (
            self.key == call.key
            and all(map(same, self.fixed, call.fixed))
            and self.guard.holds()
            and (self.program is None or self.program.is_bound())
        )


def _have_history(values: Iterable[Any]) -> bool:
    """Whether a gradient might have to flow out through any of these inputs."""
    return any(isinstance(x, Tensor) and x.origin and x.origin.inputs for x in values)


class Compiled:
    """What `dl.compile` returns."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise InputError(f"dl.compile takes a function or a layer, not {function!r}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name = getattr(function, "__name__", type(function).__name__)
        self._entries: list[Entry] = []  # the most recently used first
        self._compiles = 0

    def __get__(self, instance: Any, owner: type) -> Any:
        # A compiled method is a function; a compiled layer is an attribute like any other.
        is_method = instance is not None and isinstance(self._function, FunctionType)
        return MethodType(self, instance) if is_method else self

    def __deepcopy__(self, memo: dict[int, Any]) -> Compiled:
        return compile(copy.deepcopy(self._function, memo))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if context.mode.tracer:
            return self._run_plainly(args, kwargs)
        recording = context.mode.tape is not None
        with _lock:
            call = Call(args, kwargs)
            if not (recording and _have_history(call.data)):
                entry = self._find(call) or self._compile(call)
                if entry is None:
                    return self(*args, **kwargs)
                if entry.program and not (recording and _have_history(entry.program.tensors)):
                    return self._replay(entry, entry.program, call, recording)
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

    def _find(self, call: Call) -> Entry | None:
        for position, entry in enumerate(self._entries):
            if entry.suits(call):
                if position:
                    self._entries.insert(0, self._entries.pop(position))
                entry.calls += 1
                if entry.program and entry.calls >= entry.verify_at:
                    self._verify(entry, call)
                return entry
        return None

    def _verify(self, entry: Entry, call: Call) -> None:
        """On calls 2, 4, 8, ..., look for changes that no guard can see."""
        tracer, _ = self._trace(call, entry.guard)
        if tracer.fingerprint() != entry.fingerprint:
            raise TraceError(
                f"{self._name} did something different when it was traced again, so it depends on "
                "a value that dl.compile cannot watch, such as a counter that it changes, the "
                "time, or a layer that it builds: pass that value as an argument, or keep it in "
                "a tensor and change it with .assign()"
            )
        entry.verify_at = 1 << entry.calls.bit_length()

    def _trace(self, call: Call, reachable: Guard) -> tuple[Tracer, list[Entry]]:
        """The trace, and the entries that watch something which tracing itself changed."""
        random_states = reachable.random_states()
        valid = [entry for entry in self._entries if entry.guard.holds()]
        tracer = Tracer()
        args, kwargs = call.stand_ins(tracer)
        tracer.trace(lambda: self._function(*args, **kwargs))
        if reachable.random_states() != random_states:
            raise TraceError(
                f"{self._name} draws random numbers from NumPy or Python, which a compiled "
                "function would repeat on every call: use dl.rand or dl.randn, or draw them "
                "outside and pass them as an argument"
            )
        # The function's own side effects, such as counting calls, do not outdate its programs.
        touched = [entry for entry in valid if not entry.guard.holds()]
        for entry in touched:
            entry.guard.refresh()
        return tracer, touched

    def _compile(self, call: Call) -> Entry | None:
        """None if an argument turned out to be state as well, and the call must start again."""
        roots = [self._function, *call.fixed]
        tracer, touched = self._trace(call, Guard(roots))
        for entry in touched:
            entry.verify_at = 0
        if any(getattr(leaf, "pinned", False) for leaf in call.data):
            return None
        guard = Guard([*roots, *tracer.layers.values()], tracer.arrays)
        fingerprint, program = tracer.fingerprint(), None
        if context.mode.tape is None or tracer.takes_gradient:
            program = Program(tracer.graph, tracer.tensors, context.backend())
        returned, checks = tracer.returned, tracer.host_checks
        entry = Entry(call.key, call.fixed, guard, fingerprint, returned, checks, program)
        self._entries = [entry, *self._entries][:MAX_PROGRAMS]
        self._compiles += 1
        if self._compiles == WARN_AFTER_COMPILES:
            warnings.warn(
                f"{self._name} has been compiled {self._compiles} times, since a shape or a Python "
                "value that it reads keeps changing: pass changing numbers as arrays or tensors",
                stacklevel=3,
            )
        return entry

    def _replay(self, entry: Entry, program: Program, call: Call, recording: bool) -> Any:
        arrays = [leaf.array() if isinstance(leaf, Tensor) else leaf for leaf in call.data]
        for position, check in entry.host_checks:
            if isinstance(arrays[position], np.ndarray):
                check(arrays[position])
        results = program.run(arrays)
        if recording:
            message = f"{self._name} is compiled and calls dl.grad, so its results have no gradient"
            sources = [*program.tensors, *(x for x in call.data if isinstance(x, Tensor))]
            results = [without_gradient(result, sources, message) for result in results]
        if type(entry.returned) is Result:
            return results[0]
        return map_leaves(functools.partial(_filled, results), entry.returned)


def _filled(results: list[Tensor], leaf: Any) -> Any:
    if type(leaf) is Result:
        return results[leaf.position]
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


class CompiledLayer(Compiled):
    """Its public attributes are the layer's, so that `model = dl.compile(model)` works."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._function, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._function, name, value)


def compile(function: Callable[..., Any]) -> Compiled:
    """Trace `function`, fuse its operations and replay them, with the results it gives eagerly.

    Arrays among the arguments, also inside tuples, lists and dictionaries, arrive as Tensors.
    Python side effects, such as `print`, happen only while tracing.
    """
    return CompiledLayer(function) if isinstance(function, Watched) else Compiled(function)
