"""Time training on one rank and on several, beside PyTorch's DistributedDataParallel on gloo.

    mpiexec -n 2 python benchmarks/ranks.py          the VGG-style net and the MLP
    mpiexec -n 4 python benchmarks/ranks.py alexnet

The ranks are on one machine, with one thread each, and their number divides the batch. Three ways
take turns: "alone", where rank 0 takes the whole batch while the others sleep; "together"; and
"apart", where all take their shares but exchange nothing: the most that the machine allows.
"""

import argparse
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from nets import NETS, Net
from peers import Work, dlcore_step, torch_step

import dlcore as dl
from dlcore import ranks
from dlcore.core.job import job

TURN_SECONDS = 0.3
CHECK_LR = 3e-4  # moves the loss enough to show a wrong gradient


def make_works(net: Net, **options: float) -> dict[tuple[str, str], Work]:
    dl.seed(0)
    model, whole = net.build(), net.data()
    shares = [ranks.share(array) for array in whole]
    ours = partial(dlcore_step, model, **options)
    theirs = partial(torch_step, model, channels_last=True, **options)
    ddp = partial(torch.nn.parallel.DistributedDataParallel, gradient_as_bucket_view=True)
    return {
        ("dlcore", "alone"): ours(*whole, local=True),
        ("dlcore", "together"): ours(*shares),
        ("dlcore", "apart"): ours(*shares, local=True),
        ("PyTorch", "alone"): theirs(*whole),
        ("PyTorch", "together"): theirs(*shares, wrap=ddp),
    }


def check(net: Net) -> None:
    """The first loss must agree, and so must its fall over two updates."""
    works = {who: work for who, work in make_works(net, lr=CHECK_LR).items() if "apart" not in who}
    losses = np.mean(job.gather([[work() for _ in range(3)] for work in works.values()]), axis=0)
    np.testing.assert_allclose(losses[:, 0], losses[0, 0], 1e-4)
    np.testing.assert_allclose(losses[:, 0] - losses[:, 2], losses[0, 0] - losses[0, 2], 1e-2)


def turn(work: Work, steps: int, nap: float = 0.0) -> float:
    """The slowest rank's mean time for a step. With a `nap`, all but rank 0 take that instead."""
    job.most(0)  # all start at once
    if nap and job.rank:
        time.sleep(nap)
        return max(job.gather(0.0))
    start = time.perf_counter()
    for _ in range(steps):
        work()
    return max(job.gather((time.perf_counter() - start) / steps))


def race(works: dict[tuple[str, str], Work], rounds: int) -> list[str]:
    guesses = {who: min(turn(work, 1) for _ in range(2)) for who, work in works.items()}
    times: dict[tuple[str, str], list[float]] = {who: [] for who in works}
    for _ in range(rounds):
        for who, work in works.items():
            steps = max(1, round(TURN_SECONDS / guesses[who]))
            times[who].append(turn(work, steps, steps * guesses[who] * ("alone" in who)))
    lines = []
    for (library, way), seconds in times.items():
        low, gain, high = np.percentile(np.divide(times[library, "alone"], seconds), [25, 50, 75])
        versus = "" if way == "alone" else f"  {gain:.2f}x (quartiles {low:.2f} and {high:.2f})"
        lines.append(f"{library:<9}{way:<9}{np.median(seconds) * 1e3:7.4g} ms{versus}")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("nets", nargs="*", default=["vgg", "mlp"], help=f"of {', '.join(NETS)}")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if job.size == 1:
        parser.error("launch it with mpiexec -n 2")

    dl.set_device("cpu")
    dl.set_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        meeting = job.first(Path(folder, "gloo").as_uri())
        torch.distributed.init_process_group("gloo", meeting, world_size=job.size, rank=job.rank)
        for name in args.nets:
            check(NETS[name])
            for line in race(make_works(NETS[name]), args.rounds):
                if job.rank == 0:
                    print(f"{name:<12}{line}", flush=True)
        torch.distributed.destroy_process_group()
        job.most(0)  # the folder stays until all have done with it


if __name__ == "__main__":
    main()
