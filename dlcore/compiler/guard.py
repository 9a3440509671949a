"""Noticing that something a traced function reads from Python has changed.

A `Guard` walks out from the function, through its closure, the globals that it names, layers,
containers and the user's own objects and functions, and remembers what each place held. Checking
is a comparison by identity, at C speed, so it can run on every call.
"""

import dataclasses
import random
import sys
import sysconfig
from argparse import Namespace
from collections import deque
from collections.abc import Collection, Hashable, Iterable
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from itertools import chain
from operator import is_
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from dlcore.compiler.trace import PACKAGE
from dlcore.core.graph import Value
from dlcore.core.tensor import Tensor

LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    PACKAGE + "/",
)
PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.generic, np.dtype, Enum)
# Anything larger is data, not a setting, and is left to the repeated traces.
MAX_ITEMS = 10_000
MAX_ARRAY_BYTES = 1 << 16
MISSING = object()


class Watched:
    """A base for objects all of whose attributes shape a trace: layers and optimizers."""


@cache
def _is_users(module: str) -> bool:
    if module in sys.builtin_module_names:
        return False
    return not (getattr(sys.modules.get(module), "__file__", None) or "").startswith(LIBRARIES)


@cache
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(item) for item in code.co_consts if isinstance(item, CodeType))
    return frozenset(code.co_names).union(*inner)


def _contents(cell: Any) -> Any:
    with suppress(ValueError):
        return cell.cell_contents
    return MISSING


def same(a: Any, b: Any) -> bool:
    """Whether a trace could not tell `a` from `b`."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, Tensor):  # leftovers of tracing, which raise if they are used
        return isinstance(a.data, Value) and isinstance(b.data, Value)
    if (
        dataclasses.is_dataclass(a)
        and isinstance(a, Hashable)
        and not isinstance(a, Watched | type)
    ):
        return same(tuple(vars(a).values()), tuple(vars(b).values()))
    return isinstance(a, PLAIN) and repr(a) == repr(b)


class Guard:
    def __init__(self, roots: Iterable[Any], arrays: Iterable[Any] = ()) -> None:
        self._views: list[Collection[Any]] = []  # live views of containers
        self._cells: list[Any] = []
        self._spaces: list[Any] = []  # with _keys: single entries of namespaces
        self._keys: list[str] = []
        self._arrays = {id(array): array for array in arrays}
        self._generators: list[Any] = []
        self._names = {"__call__", "forward"}
        self._objects: list[tuple[Any, set[str]]] = []  # namespaces, and their names seen so far
        self._seen: dict[int, Any] = {}
        self._pending = list(roots)
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            for space, seen in self._objects:
                self._watch_entries(space, (self._names & space.keys()) - seen)
                seen |= self._names
        self.refresh()

    def _watch_view(self, view: Collection[Any]) -> None:
        if len(view) <= MAX_ITEMS:
            self._views.append(view)
            self._pending += view

    def _watch_entries(self, space: Any, names: Iterable[str]) -> None:
        for name in names:
            self._spaces.append(space)
            self._keys.append(name)
            self._pending.append(space[name])

    def _visit(self, item: Any) -> None:
        if isinstance(item, (*PLAIN, Tensor)) or id(item) in self._seen:
            return
        self._seen[id(item)] = item
        if isinstance(item, dict):
            self._watch_view(item.keys())
            self._watch_view(item.values())
        elif isinstance(item, list | set | deque):
            self._watch_view(item)
        elif isinstance(item, tuple):
            self._pending += item[:MAX_ITEMS]
        elif isinstance(item, np.ndarray):
            if item.nbytes <= MAX_ARRAY_BYTES:
                self._arrays[id(item)] = item
        elif isinstance(item, np.random.Generator | np.random.RandomState | random.Random):
            self._generators.append(item)
        elif isinstance(item, FunctionType):
            self._visit_function(item)
        elif isinstance(item, MethodType):
            self._pending += [item.__func__, item.__self__]
        elif isinstance(item, partial):
            self._pending += [item.func, item.args, item.keywords]
        elif isinstance(item, property):
            self._pending.append(item.fget)
        elif isinstance(item, ModuleType):
            if item is np or item is np.random or item is random:
                self._generators.append(random if item is random else np.random)
            elif _is_users(item.__name__):
                self._objects.append((vars(item), set()))
        elif isinstance(item, type):
            owned = [base for base in item.__mro__ if _is_users(base.__module__)]
            self._objects += [(vars(base), set()) for base in owned]
        else:
            self._visit_object(item)

    def _visit_function(self, function: FunctionType) -> None:
        cells = function.__closure__ or ()
        self._cells += cells
        self._pending += [*map(_contents, cells), function.__defaults__, function.__kwdefaults__]
        names = _names_in(function.__code__)
        self._names |= names
        if _is_users(function.__module__):
            self._watch_entries(function.__globals__, names & function.__globals__.keys())

    def _visit_object(self, item: Any) -> None:
        self._pending.append(type(item))
        space = getattr(item, "__dict__", {})
        if isinstance(item, Watched):
            self._watch_view(space.values())
        elif isinstance(item, SimpleNamespace | Namespace) or _is_users(type(item).__module__):
            # Only attributes that the code names, so that a step counter beside them is free.
            self._objects.append((space, set()))
        else:
            self._pending.append(space.get("__wrapped__"))

    def _current(self) -> list[Any]:
        return [
            *map(len, self._views),
            *chain.from_iterable(self._views),
            *map(_contents, self._cells),
            *[space.get(key, MISSING) for space, key in zip(self._spaces, self._keys)],
        ]

    def refresh(self) -> None:
        """Accept the present state."""
        self._held = self._current()
        self._bytes = [array.tobytes() for array in self._arrays.values()]

    def holds(self) -> bool:
        now = self._current()
        return (
            len(now) == len(self._held)
            and (all(map(is_, now, self._held)) or all(map(same, now, self._held)))
            and self._bytes == [array.tobytes() for array in self._arrays.values()]
        )

    def random_states(self) -> list[Any]:
        """The states of the host's random generators that the function can reach."""
        return [_random_state(generator) for generator in self._generators]


def _random_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    _, words, *position = generator.get_state()
    return words.tobytes(), position
