"""Time training on one rank and on several, beside PyTorch's DistributedDataParallel on gloo.

    python benchmarks/ranks.py              the VGG-style net and the MLP, on 1 and 2 ranks
    python benchmarks/ranks.py vgg --ranks 4

Each rank has one thread, and all share one batch. It launches mpiexec itself, for each count of
ranks in turn, and reports medians over the rounds. The first losses must agree everywhere.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from nets import NETS, Net
from peers import Work, dlcore_step, torch_step

import dlcore as dl
from dlcore import ranks

SECONDS = 1.5  # of timing, for each library and net in a round
CHECK_LR = 3e-4  # moves the loss enough to show a wrong gradient


def mean_over_ranks(number: float) -> float:
    return ranks.mean(dl.tensor(number)).item()


def measure(work: Work) -> dict[str, object]:
    """The first three losses, and then a step's median time."""
    losses = [mean_over_ranks(work()) for _ in range(3)]
    times: list[float] = []
    while len(times) < 3 or mean_over_ranks(sum(times)) < SECONDS:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return {"losses": losses, "seconds": statistics.median(times)}


def measure_fit(net: Net, step_seconds: float) -> dict[str, object]:
    """A batch's time in the second epoch, which compiles nothing."""
    count = net.batch * max(3, int(mean_over_ranks(SECONDS / 2 / step_seconds)))
    images = np.random.default_rng(0).integers(0, 256, (count, *net.shape), np.uint8)
    labels = np.arange(count) % net.classes
    data = (images, labels), (images[: net.batch], labels[: net.batch])
    options = {"batch_size": net.batch, "optimizer": "sgd", "lr": CHECK_LR, "verbose": False}
    history = dl.fit(net.build(), data, epochs=2, **options)
    return {"seconds": net.batch / history[-1]["images_per_second"]}


def be_a_rank(names: list[str], meeting: str) -> None:
    import torch

    dl.set_device("cpu")
    dl.set_threads(1)
    ddp = partial(torch.nn.parallel.DistributedDataParallel, gradient_as_bucket_view=True)
    torch.distributed.init_process_group(
        "gloo", meeting, world_size=ranks.size(), rank=ranks.rank()
    )
    found = {}
    for name in names:
        dl.seed(0)
        model, net = NETS[name].build(), NETS[name]
        batch = [ranks.share(array) for array in net.data()]
        ours = measure(dlcore_step(model, *batch, lr=CHECK_LR))
        wrap = ddp if ranks.size() > 1 else None
        theirs = measure(torch_step(model, *batch, channels_last=True, lr=CHECK_LR, wrap=wrap))
        fitted = measure_fit(net, ours["seconds"])
        found[name] = {"dlcore step": ours, "dlcore fit": fitted, "PyTorch step": theirs}
    torch.distributed.destroy_process_group()
    if ranks.rank() == 0:
        print(json.dumps(found))


def launch(count: int, names: list[str]) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        mpiexec, meeting = Path(sys.executable).with_name("mpiexec"), Path(folder, "gloo").as_uri()
        command = [mpiexec, "-n", str(count), sys.executable, __file__, *names, "--meet", meeting]
        loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        output = subprocess.check_output(command, env=loopback | dict(os.environ))
    return json.loads(output.splitlines()[-1])


def report(name: str, alone: list[dict], together: list[dict]) -> None:
    first, _, third = alone[0]["dlcore step"]["losses"]
    for who in alone[0]:
        for run in (alone[0][who], together[0][who]):
            if losses := run.get("losses"):
                np.testing.assert_allclose(losses[0], first, 1e-4, err_msg=who)
                np.testing.assert_allclose(losses[0] - losses[2], first - third, 1e-2, err_msg=who)
        one, many = (np.array([run[who]["seconds"] for run in runs]) for runs in (alone, together))
        gains = one / many
        times = "".join(f"{np.median(seconds) * 1e3:10.4g}" for seconds in (one, many))
        spread = f"({gains.min():.2f} to {gains.max():.2f})"
        print(f"{name:<12}{who:<14}{times}{np.median(gains):8.2f}x {spread}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("nets", nargs="*", default=["vgg", "mlp"], help=f"of {', '.join(NETS)}")
    parser.add_argument("--ranks", type=int, default=2, help="it must divide the batch")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--meet", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.meet:
        return be_a_rank(args.nets, args.meet)
    rounds = [[launch(n, args.nets) for n in (1, args.ranks)] for _ in range(args.rounds)]
    print(f"{'ms for a batch':<26}{'1 rank':>10}{f'{args.ranks} ranks':>10}{'gain':>9}")
    for name in args.nets:
        report(name, *([run[name] for run in runs] for runs in zip(*rounds)))


if __name__ == "__main__":
    main()
