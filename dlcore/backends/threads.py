"""How many threads the CPU's kernels and the image decoders use."""

import math
import os
from functools import cache
from numbers import Integral
from pathlib import Path

from dlcore.core.errors import InputError
from dlcore.core.job import job

MAX_THREADS = 256
CGROUP = Path("/sys/fs/cgroup")

_chosen: int | None = None


def _container_limit(root: Path) -> float:
    """Cores that a container's quota allows, under either version of control groups."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if (root / names[0]).exists():
            quota, period = " ".join((root / name).read_text() for name in names).split()
            if quota not in ("max", "-1"):
                return math.ceil(int(quota) / int(period))
    return math.inf


@cache
def available_cores(cgroup: Path = CGROUP, ranks: int = job.local_size) -> int:
    """This process's share, if so many ranks divide the machine's cores among them."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    machine = min(len(job.local_cores) or cores or 1, _container_limit(cgroup))
    return int(max(1, min(cores or 1, machine // ranks, MAX_THREADS)))


def set_threads(count: int | None) -> None:
    """Use `count` threads, or with None every core available. Results do not depend on it."""
    global _chosen
    if count is not None and not (isinstance(count, Integral) and 1 <= count <= MAX_THREADS):
        raise InputError(f"threads must be a whole number from 1 to {MAX_THREADS}, got {count!r}")
    _chosen = count and int(count)


def get_threads() -> int:
    return _chosen or available_cores()


def decoding_threads() -> int:
    """One rank fills the image cache while the others wait for it, so it takes their cores."""
    return _chosen or available_cores(ranks=1)
