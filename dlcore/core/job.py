"""The processes that were launched together, each of which is a rank. Usually there is just one.

Ranks join on import: mpiexec would let the others wait for ever for one that failed before it had.
"""

import os
import sys
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from dlcore.core.errors import InputError

# Set by MPICH and Intel MPI, by Open MPI, and by srun. SLURM_NTASKS is not among them, since a
# batch script's one process has it too.
LAUNCHERS = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


class Job:
    """One process alone. `MpiJob` is several, and all of them must make the same calls in turn."""

    rank = local_rank = 0  # "local" counts on this machine
    size = local_size = 1
    local_cores: frozenset[int] = frozenset()  # that any of several local ranks may run on

    def __init__(self) -> None:
        self.calls = 0  # so far, of those that all ranks must make
        self.replicas: WeakValueDictionary[int, Any] = WeakValueDictionary()  # tensors, by id

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value, which must suit JSON."""
        return [value]

    def first(self, value: Any) -> Any:
        """Rank 0's value."""
        return self.gather(None if self.rank else value)[0]

    def most(self, number: int) -> int:
        """The largest of the ranks' numbers. It is quick enough for every step."""
        return number

    def broadcast(self, array: np.ndarray) -> np.ndarray:
        """Rank 0's array. Those of the others give only the shape and dtype."""
        return array

    def check_same(self, **facts: Any) -> None:
        first, *others = self.gather(facts)
        for rank, own in enumerate(others, 1):
            for name in first | own:
                if first.get(name) != own.get(name):
                    raise InputError(
                        f"ranks 0 and {rank} differ in {name} ({first.get(name)} and "
                        f"{own.get(name)}): give all ranks the same code, settings and data"
                    )

    def fail(self, message: str) -> None:
        """Print an error, and end the job if it has other ranks."""
        print(message, file=sys.stderr)


def _join() -> Job:
    launcher = next((name for name in LAUNCHERS if name in os.environ), None)
    size = int(os.environ[launcher]) if launcher else 1
    if size == 1:
        return Job()
    try:
        from dlcore.core.mpi import MpiJob
    except (ImportError, RuntimeError) as error:  # the latter if mpi4py finds no MPI library
        sys.exit(
            f"error: this is one of {size} ranks ({launcher} says so), and they need mpi4py and an "
            f'MPI library to work together: pip install ".[mpi]" in dlcore\'s checkout ({error})'
        )
    for name in LAUNCHERS:
        os.environ.pop(name, None)  # a process that a rank starts is not a rank
    return MpiJob(size)


job = _join()
