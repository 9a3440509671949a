"""A job of several ranks, on mpi4py. It is imported only under a launcher."""

import atexit
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from dlcore.core.errors import UsageError
from dlcore.core.job import Job

SPIN_SECONDS = 1.0  # then a waiting rank naps between looks, which slows a long message
WATCH_SECONDS = 0.2
GRACE_SECONDS = 2.0  # for rank 0 to report an error that all ranks have, so that it shows once
IN_STEP = "all ranks must take the same steps, and call fit and evaluate together"


def _wait(requests: Sequence[MPI.Request]) -> None:
    """MPI's own wait would hold a core for as long as rank 0 takes to write a checkpoint."""
    began = time.monotonic()
    while not MPI.Request.Testall(requests):
        if time.monotonic() - began < SPIN_SECONDS:
            os.sched_yield()
        else:
            time.sleep(2e-4)


class MpiJob(Job):
    def __init__(self, launched: int) -> None:
        if MPI.COMM_WORLD.size != launched:
            sys.exit(
                f"error: {launched} ranks were launched, but {MPI.get_vendor()[0]} sees "
                f"{MPI.COMM_WORLD.size}: use that library's own mpiexec, or srun with its --mpi"
            )
        super().__init__()
        self.world = MPI.COMM_WORLD.Dup()  # apart from the user's own messages
        self.rank, self.size = self.world.rank, self.world.size
        sys.excepthook = lambda *error: self.fail("".join(traceback.format_exception(*error)))
        self._watch_for_leavers()
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        ranks = self.gather([MPI.Get_processor_name(), cores])
        local = [rank for rank in range(self.size) if ranks[rank][0] == ranks[self.rank][0]]
        self.local_rank, self.local_size = local.index(self.rank), len(local)
        self.local_cores = frozenset(core for rank in local for core in ranks[rank][1])

    def _finish(self, request: MPI.Request) -> None:
        self.calls += 1
        _wait([request])

    def gather(self, value: Any) -> list[Any]:
        text = json.dumps(value, default=str).encode()  # mpi4py's own gather would unpickle
        longest = self._most(len(text), purpose=1)
        texts = np.empty((self.size, longest), np.uint8)
        own = np.frombuffer(text.ljust(longest), np.uint8)
        self._finish(self.world.Iallgather(own, texts))
        return [json.loads(row.tobytes()) for row in texts]

    def most(self, number: int) -> int:
        return self._most(number, purpose=0)

    def _most(self, number: int, purpose: int) -> int:
        """MPI would pair this with whatever the others call, so ranks compare their purposes."""
        largest = np.array([number, purpose, -purpose], np.int64)
        self._finish(self.world.Iallreduce(MPI.IN_PLACE, largest, MPI.MAX))
        if largest[1] != -largest[2]:
            raise UsageError(f"the ranks are at different points of the program: {IN_STEP}")
        return int(largest[0])

    def broadcast(self, array: np.ndarray) -> np.ndarray:
        array = np.array(array, order="C")
        self.calls += 1
        self.world.Bcast(array)
        return array

    # Ending

    def fail(self, message: str) -> None:
        if self.rank:
            time.sleep(GRACE_SECONDS)
        sys.stdout.flush()
        print(f"rank {self.rank}: {message.rstrip()}", file=sys.stderr, flush=True)
        time.sleep(WATCH_SECONDS)  # a launcher may drop output that it has not yet passed on
        MPI.COMM_WORLD.Abort(1)

    def _watch_for_leavers(self) -> None:
        """A rank that ends tells the next how many calls it made. One more would never return."""
        before, theirs = (self.rank - 1) % self.size, np.zeros(1, np.int64)
        farewell, is_leaving = self.world.Irecv(theirs, before), threading.Event()

        def watch() -> None:
            while not is_leaving.wait(WATCH_SECONDS) and not MPI.Is_finalized():
                if farewell.Test() and theirs[0] < self.calls:
                    self.fail(f"error: rank {before} has ended while others wait for it: {IN_STEP}")

        def leave() -> None:
            is_leaving.set()
            watcher.join()
            if not MPI.Is_finalized():
                calls = np.array([self.calls], np.int64)
                _wait([farewell, self.world.Isend(calls, (self.rank + 1) % self.size)])

        watcher = threading.Thread(target=watch, name="dlcore-watch", daemon=True)
        watcher.start()
        atexit.register(leave)


class MpiLink:
    """Sums over the ranks, of arrays in host memory."""

    name = "mpi"

    def __init__(self, job: Job) -> None:
        assert isinstance(job, MpiJob)
        self._job = job
        self._requests: list[MPI.Request] = []
        self._copies: list[tuple[np.ndarray, np.ndarray]] = []  # (to, from), once they are done

    def starter(
        self, parts: Sequence[np.ndarray], sums: Sequence[np.ndarray]
    ) -> Callable[[], None]:
        is_packed = len(parts) > 1
        sizes = [part.size for part in parts]
        message = np.empty(sum(sizes), parts[0].dtype) if is_packed else sums[0].reshape(-1)
        pieces = np.split(message, np.cumsum(sizes[:-1], dtype=int))
        copies = [(total.reshape(-1), piece) for total, piece in zip(sums, pieces) if is_packed]
        flat = [part.reshape(-1) for part in parts]

        def start() -> None:
            np.concatenate(flat, out=message)
            self._job.calls += 1
            self._requests.append(self._job.world.Iallreduce(MPI.IN_PLACE, message))
            self._copies += copies
            MPI.Request.Testall(self._requests)  # most libraries move data only when called

        return start

    def wait(self) -> None:
        _wait(self._requests)
        for total, piece in self._copies:
            total[...] = piece
        self._requests, self._copies = [], []
