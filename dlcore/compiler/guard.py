"""Noticing that something a traced function reads from Python has changed.

A `Guard` walks out from the function, through its closure, the globals that it names, layers,
containers and the user's own objects and functions, and remembers what each place held. Checking
is a comparison by identity, at C speed, so it can run on every call.
"""

import dataclasses
import dis
import random
import sys
import sysconfig
from argparse import Namespace
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from enum import Enum
from functools import cache, lru_cache, partial
from itertools import chain
from operator import call, is_
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from dlcore.compiler.trace import PACKAGE
from dlcore.core.graph import Value
from dlcore.core.tensor import Tensor

LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), PACKAGE)
PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.generic, np.dtype, Enum)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
# Methods that run although the user's code need not name them.
SPECIAL = "call getattr getitem missing contains iter len enter bool int index float array"
OPERATORS = "add radd sub rsub mul rmul truediv rtruediv pow rpow matmul rmatmul neg lt le gt ge"
HOOKS = ("forward", "updates", *(f"__{name}__" for name in f"{SPECIAL} {OPERATORS}".split()))
# Code that names one of these reads attributes without naming them.
WHOLESALE = {"vars", "__dict__", "asdict", "astuple"}
# Anything larger is data, not a setting, and is left to the repeated traces.
MAX_ITEMS = 10_000
MAX_ARRAY_BYTES = 1 << 16
MISSING = object()


class Watched:
    """A base for objects all of whose attributes shape a trace: layers and optimizers."""


@cache
def _is_library(module: str) -> bool:
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    return module in sys.builtin_module_names or path.startswith(LIBRARIES)


@lru_cache(maxsize=1024)
def _reads(code: CodeType) -> list[list[str]]:
    """Each dotted name that the code reads. It starts with a global's name, or else with ""."""
    paths: list[list[str]] = [[""]]
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            paths[-1].append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            paths.append([step.argval if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") else ""])
    strings = ["", *(item for item in code.co_consts if isinstance(item, str))]  # for getattr
    inner = [path for item in code.co_consts if isinstance(item, CodeType) for path in _reads(item)]
    return [path for path in [*paths, strings, *inner] if path != [""]]


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def variables_of(function: FunctionType) -> dict[str, Any]:
    """What the function's closure holds, and the globals that it names."""
    code, space = function.__code__, function.__globals__
    named = {name: space[name] for name, *_ in _reads(code) if name in space}
    return named | dict(zip(code.co_freevars, map(_contents, function.__closure__ or ())))


def _fields(record: Any) -> tuple[Any, ...]:
    names = getattr(record, "__dict__", record.__dataclass_fields__)
    return tuple(getattr(record, name) for name in names)


def same(a: Any, b: Any) -> bool:
    """Whether a trace could not tell `a` from `b`."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, PLAIN):
        return repr(a) == repr(b)  # unlike ==, right for NaN and -0.0
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, Tensor):  # leftovers of tracing, which raise if they are used
        return isinstance(a.storage, Value) and isinstance(b.storage, Value)
    if isinstance(a, MethodType):
        return a == b
    is_record = dataclasses.is_dataclass(a) and not isinstance(a, Watched | type)
    return is_record and isinstance(a, Hashable) and same(_fields(a), _fields(b))


class Walk:
    """Finds the places that the roots can read."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self.views: list[Collection[Any]] = []  # live views of containers
        self.places: list[Callable[[], Any]] = []  # each reads one variable or attribute
        self.arrays: list[np.ndarray] = []
        self.generators: list[Any] = []
        # The function's own package is the user's, even if it is installed like a library.
        modules = [getattr(root, "__module__", None) or "" for root in roots if callable(root)]
        self._packages = {module.partition(".")[0] for module in modules} - {"dlcore", "numpy"}
        self._names = set(HOOKS)  # the attributes that the code reads, of whatever object
        self._reads_all = False  # whether the code reads attributes wholesale
        self._objects: list[tuple[Any, set[str]]] = []  # each with the names looked up in it
        self._seen: dict[int, Any] = {}
        self._pending = list(roots)
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            for item, done in self._objects:
                names = self._names | self._unnamed(item)
                self._watch_attributes(item, names - done)
                done |= names

    def _unnamed(self, item: Any) -> set[str]:
        """The attributes that code such as `f(**vars(settings))` may read."""
        if not self._reads_all or isinstance(item, type | ModuleType):
            return set()
        return {*getattr(item, "__dict__", ()), *getattr(item, "__dataclass_fields__", ())}

    def _is_users(self, module: str | None) -> bool:
        return not module or module.partition(".")[0] in self._packages or not _is_library(module)

    def _watch(self, read: Callable[..., Any], *arguments: Any) -> None:
        self.places.append(partial(read, *arguments))
        self._pending.append(read(*arguments))

    def _watch_view(self, view: Collection[Any]) -> None:
        if len(view) <= MAX_ITEMS:
            self.views.append(view)
            self._pending += view

    def _watch_object(self, item: Any) -> None:
        """Only attributes that the code names, so that a step counter beside them is free."""
        self._objects.append((item, set()))
        self._watch(len, getattr(item, "__dict__", {}))  # a new one may hide its class's

    def _watch_attributes(self, item: Any, names: set[str]) -> None:
        space = getattr(item, "__dict__", {})
        for name in names:
            if name in space:
                self._watch(space.get, name, MISSING)
            elif isinstance(getattr(type(item), name, None), MemberDescriptorType):  # a slot
                self._watch(getattr, item, name, MISSING)

    def _visit(self, item: Any) -> None:
        if isinstance(item, (*PLAIN, Tensor)) or id(item) in self._seen:
            return
        self._seen[id(item)] = item
        if isinstance(item, FunctionType):
            self._visit_function(item)
        elif isinstance(item, MethodType):
            self._pending += [item.__func__, item.__self__]
        elif isinstance(item, BuiltinMethodType):
            self._pending.append(item.__self__)
        elif isinstance(item, partial):
            self._pending += [item.func, item.args, item.keywords]
        elif isinstance(item, property):
            self._pending.append(item.fget)
        elif isinstance(item, staticmethod | classmethod):
            self._pending.append(item.__func__)
        elif isinstance(item, GENERATORS) or item is np.random or item is random:
            self.generators.append(item)
        elif isinstance(item, ModuleType):
            if self._is_users(item.__name__):
                self._watch_object(item)
        elif isinstance(item, type):
            for base in item.__mro__:
                if self._is_users(base.__module__):
                    self._watch_object(base)
        else:
            self._visit_contents(item)
            self._visit_object(item)

    def _visit_function(self, function: FunctionType) -> None:
        for cell in function.__closure__ or ():
            self._watch(_contents, cell)
        self._pending += [function.__defaults__, function.__kwdefaults__]
        space, paths = function.__globals__, _reads(function.__code__)
        for first, *attributes in paths:
            root = space.get(first)
            if root is np and "random" in attributes:
                self._pending.append(np.random)
            # `dl.losses` says nothing about an attribute `losses` of the user's objects.
            if not isinstance(root, ModuleType) or self._is_users(root.__name__):
                self._names.update(attributes)
        if self._is_users(space.get("__name__")):
            self._watch(getattr, function, "__code__")  # notebooks reload code in place
            self._reads_all |= not WHOLESALE.isdisjoint(chain.from_iterable(paths))
            if vars(function):
                self._watch_object(function)
            for name in {path[0] for path in paths} - {""}:
                self._watch(space.get, name, MISSING)

    def _visit_contents(self, item: Any) -> None:
        if isinstance(item, dict | MappingProxyType):
            self._watch_view(item.keys())
            self._watch_view(item.values())
        elif isinstance(item, list | set | deque):
            self._watch_view(item)
        elif isinstance(item, UserDict | UserList | ChainMap):
            self._watch_view(vars(item).values())
        elif isinstance(item, tuple):
            self._pending += item[:MAX_ITEMS]
        elif isinstance(item, np.ndarray) and item.nbytes <= MAX_ARRAY_BYTES:
            self.arrays.append(item)

    def _visit_object(self, item: Any) -> None:
        self._pending.append(type(item))
        if isinstance(item, Watched):
            self._watch_view(vars(item).values())
        elif isinstance(item, SimpleNamespace | Namespace) or self._is_users(type(item).__module__):
            self._watch_object(item)
        else:
            self._pending.append(getattr(item, "__dict__", {}).get("__wrapped__"))


class Guard:
    """What the roots can read, and `arrays`, as they are now."""

    def __init__(self, roots: Sequence[Any], arrays: Iterable[Any] = ()) -> None:
        walk = Walk(roots)
        self._views, self._places, self._generators = walk.views, walk.places, walk.generators
        self._arrays = list({id(array): array for array in (*walk.arrays, *arrays)}.values())
        self.refresh()

    def _current(self) -> list[Any]:
        views = self._views
        return [*map(len, views), *chain.from_iterable(views), *map(call, self._places)]

    def refresh(self) -> None:
        """Accept the present state."""
        self._held = self._current()
        self._bytes = [array.tobytes() for array in self._arrays]

    def holds(self) -> bool:
        now = self._current()
        return (
            len(now) == len(self._held)
            and (all(map(is_, now, self._held)) or all(map(same, now, self._held)))
            and (not self._arrays or self._bytes == [array.tobytes() for array in self._arrays])
        )

    def random_states(self) -> list[Any]:
        """The states of the host's random generators that the function can reach."""
        return [_random_state(generator) for generator in self._generators]


def _random_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.state)
    if isinstance(generator, random.SystemRandom):  # it has none: a later trace will differ
        return None
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    _, words, *position = generator.get_state()
    return words.tobytes(), position
