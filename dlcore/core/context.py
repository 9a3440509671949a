"""The current device, and each thread's mode: training, recording, tracing."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

if TYPE_CHECKING:
    from dlcore.core.backend import Backend
    from dlcore.core.executor import Executor
    from dlcore.core.tensor import Origin


class Mode(threading.local):
    training = False
    tape: WeakSet[Origin] | None = None  # what has been recorded for gradients; None when off
    tracer: Executor | None = None


class Device:
    """The process's backend, chosen on first use."""

    chosen: Backend | None = None
    default: Callable[[], Backend]  # set by dlcore.backends


mode = Mode()
device = Device()


def backend() -> Backend:
    if device.chosen is None:
        device.chosen = device.default()
    return device.chosen


@contextmanager
def using(**changes: Any) -> Iterator[None]:
    """Change attributes of `mode` for a block."""
    before = {name: getattr(mode, name) for name in changes}
    vars(mode).update(changes)
    try:
        yield
    finally:
        vars(mode).update(before)


@contextmanager
def _record(training: bool) -> Iterator[None]:
    outer = mode.tape
    tape: WeakSet[Origin] = WeakSet() if outer is None else outer
    try:
        with using(training=training, tape=tape):
            yield
    finally:
        if outer is None:
            for origin in list(tape):
                origin.drop()


def training() -> AbstractContextManager[None]:
    """Record for gradients, with dropout on and batch norm using each batch's statistics."""
    return _record(training=True)


def recording() -> AbstractContextManager[None]:
    """Record for gradients, with layers behaving as they do in inference."""
    return _record(training=False)


def inference() -> AbstractContextManager[None]:
    """Neither train nor record, even inside `dl.training()`."""
    return using(training=False, tape=None)


def is_training() -> bool:
    return mode.training
