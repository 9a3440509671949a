"""The thread pool. A whole compiled step runs here without returning to Python.

A stage is a function and a number of tasks. Each thread starts on its own share of them, so that
it meets the same data stage after stage, and then takes what is left of the others' shares. The
leader waits for tasks, never for threads: a thread that the system has set aside holds nothing
up unless it is in the middle of one.
"""

import atexit
import ctypes
import math
import os
import struct
import threading
from functools import cache
from queue import SimpleQueue
from typing import Any

import numpy as np

from dlcore.backends.cpu import jit
from dlcore.backends.cpu.builder import INDEX, Code, Index, Val, Variable, View, where
from dlcore.backends.cpu.target import Target, host_target
from dlcore.backends.threads import MAX_THREADS, get_threads
from dlcore.core.spec import UINT8, Shape, Spec, round_up

# The shared state is int64 words, in rows of two cache lines. Rows that concern the pool:
SETTINGS, STAGE, FINISHED, RUNNING, FIRST_THREAD = range(5)
THREADS, YIELD = range(2)  # words of SETTINGS
FUNCTION, BUFFERS, ROUND = range(3)  # words of STAGE
SHARE, SCRATCH, ASLEEP = range(3)  # words of each thread's row; SHARE is next task << 32 | end
STATE = Spec((FIRST_THREAD + MAX_THREADS, 16), INDEX)

LAUNCH = struct.Struct("3q")  # a row of a program

SPINS = 1000  # then a waiting thread starts to yield its core
PATIENCE = 8000  # idle turns after a program, a few milliseconds, before a worker sleeps


def _wait(code: Code, state: View, turns: Variable) -> None:
    code.pause()
    turns.value += 1
    with code.when(turns.value > SPINS):
        code.call(state[SETTINGS, YIELD].load())


def _take_tasks(code: Code, state: View, me: Index) -> Val:
    """Run tasks until none is left to start. Returns how many."""
    threads, taken = state[SETTINGS, THREADS].load(), Variable(code.index(0))
    with code.loop(threads) as distance:
        share = state[(me + distance) % threads + FIRST_THREAD, SHARE]
        seen = Variable(share.atomic_load())
        with code.repeat_while(lambda: (seen.value >> 32) < (seen.value & 0xFFFFFFFF)):
            # The owner works from the front and others from the back.
            is_mine, old = distance == 0, seen.value
            with code.when(share.swap_if(old, where(is_mine, old + (1 << 32), old - 1))):
                task = where(is_mine, old >> 32, (old & 0xFFFFFFFF) - 1)
                function, buffers, round_ = (
                    state[STAGE, i].load() for i in (FUNCTION, BUFFERS, ROUND)
                )
                code.call(function, buffers, state[me + FIRST_THREAD, SCRATCH].load(), task, round_)
                taken.value += 1
            seen.value = share.atomic_load()
    with code.when(taken.value > 0):
        state[FINISHED].atomic("add", taken.value)
    return taken.value


def _lead_stage(code: Code, state: View, stage: View, buffers: Val) -> None:
    function, tasks, round_ = (stage[i].load() for i in range(3))
    threads = state[SETTINGS, THREADS].load()
    with code.when(tasks == 1):
        code.call(function, buffers, state[FIRST_THREAD, SCRATCH].load(), 0, round_)
    with code.when(tasks > 1):
        for word, value in ((FUNCTION, function), (BUFFERS, buffers), (ROUND, round_)):
            state[STAGE, word].store(value)
        state[FINISHED].store(code.index(0))
        with code.loop(threads) as thread:
            start, end = tasks * thread // threads, tasks * (thread + 1) // threads
            state[thread + FIRST_THREAD, SHARE].atomic("xchg", start << 32 | end)
        _take_tasks(code, state, 0)
        turns = Variable(code.index(0))
        with code.repeat_while(lambda: state[FINISHED].atomic_load() < tasks):
            _wait(code, state, turns)


def emit_runtime(target: Target) -> Code:
    """lead(state, program, its length) and work(state, thread).

    A program is rows of [stages' address, their number, the address of a table of buffers], and
    a stage is [function, tasks, round].
    """
    code = Code(target)
    state = code.argument(0, STATE)
    with code.function(3) as (_, _, length), code.flushing_denormals():
        state[RUNNING].atomic("xchg", 1)
        with code.loop(length) as position:
            launch = code.argument(1, Spec((1, 3), INDEX))[position]
            stages = code.memory(launch[0].load(), Spec((1, 3), INDEX))
            with code.loop(launch[1].load()) as stage:
                _lead_stage(code, state, stages[stage], launch[2].load())
        state[RUNNING].atomic("xchg", 0)
    with code.function(2) as (_, me), code.flushing_denormals():
        idle = Variable(code.index(0))
        with code.repeat_while(
            lambda: (idle.value < PATIENCE) | (state[RUNNING].atomic_load() > 0)
        ):
            idle.value = where(_take_tasks(code, state, me) > 0, 0, idle.value)
            _wait(code, state, idle)
        state[me + FIRST_THREAD, ASLEEP].atomic("xchg", 1)
    return code


@cache
def _runtime() -> tuple[Any, Any]:
    lead, work = jit.load(emit_runtime(host_target()).source(), 2, host_target())
    word = ctypes.c_int64
    return (
        ctypes.CFUNCTYPE(None, word, ctypes.c_char_p, word)(lead),
        ctypes.CFUNCTYPE(None, word, word)(work),
    )


class Pool:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.lead, self.work = _runtime()
        self.state = aligned(*STATE)
        self.state[...] = 0
        self.address = self.state.ctypes.data
        yield_core = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0
        self.state[SETTINGS, [THREADS, YIELD]] = threads, yield_core
        self.rows = self.state[FIRST_THREAD : FIRST_THREAD + threads]
        self.rows[1:, ASLEEP] = 1
        self.asleep = memoryview(self.rows[:, ASLEEP])  # type: ignore[arg-type]
        self.scratch = aligned((threads, 0))
        self.alarms: list[SimpleQueue[bool]] = [SimpleQueue() for _ in range(threads)]
        self.workers = [
            threading.Thread(target=self._serve, args=(thread,), name="dlcore", daemon=True)
            for thread in range(1, threads)
        ]
        for worker in self.workers:
            worker.start()

    def _serve(self, thread: int) -> None:
        while self.alarms[thread].get():
            self.work(self.address, thread)

    def run(self, program: bytes, scratch: int, is_parallel: bool) -> None:
        if scratch > self.scratch.shape[1]:
            self.scratch = aligned((self.threads, round_up(scratch, 4096)))
            self.rows[:, SCRATCH] = [row.ctypes.data for row in self.scratch]
        if is_parallel and any(self.asleep):
            for thread, is_asleep in enumerate(self.asleep):
                if is_asleep:
                    self.asleep[thread] = 0
                    self.alarms[thread].put(True)
        self.lead(self.address, program, len(program) // LAUNCH.size)

    def close(self) -> None:
        for alarm in self.alarms:
            alarm.put(False)
        for worker in self.workers:
            worker.join()


def aligned(shape: Shape, dtype: np.dtype = UINT8) -> np.ndarray:
    """An array that starts on a cache line. NumPy asks for huge pages when it is large."""
    spare: Any = np.empty(math.prod(shape) * dtype.itemsize + 64, UINT8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(spare))  # quicker than `spare.ctypes`
    return np.ndarray(shape, dtype, spare, -address % 64)


_pool: Pool | None = None
_lock = threading.Lock()


def run(program: bytes, scratch: int, is_parallel: bool) -> None:
    """Run a program, giving each thread `scratch` bytes of its own."""
    global _pool
    with _lock:
        if _pool is None or _pool.threads != get_threads():
            _close()
            _pool = Pool(get_threads())
        _pool.run(program, scratch, is_parallel)


@atexit.register
def _close() -> None:
    if _pool:
        _pool.close()


def _forget() -> None:
    """Threads do not survive a fork."""
    global _pool, _lock
    _pool, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget)
