"""Time dlcore's CPU against its peers, after checking that they all compute the same.

    python benchmarks/step.py                       training steps of the named nets
    python benchmarks/step.py --fresh 8 --seed 100  eight random nets in their place
    python benchmarks/step.py --work infer --batch 1
    python benchmarks/step.py lenet5 --explain      each kernel's time

All take turns in one process, on the same threads. The ratio is the fastest peer's time over
dlcore's, as the median over the rounds.
"""

import argparse
import copy
import faulthandler
import statistics
import time

import numpy as np
from nets import NETS, Net, random_net
from peers import MAKERS, Work

import dlcore as dl
from dlcore.nn.linear import he_normal

TURN_SECONDS = 0.25
REST_SECONDS = 0.1  # for the last library's threads to stop spinning
PATIENCE_SECONDS = 900  # PyTorch's channels-last 1 x 1 gradient hangs on a few random nets
CHECK_LR = 3e-4  # moves the loss enough to show a wrong gradient


def check(kind: str, peers: list[str], net: Net, model: dl.nn.Module, batch: int) -> None:
    """Logits must agree; for training, the first loss and its fall over two updates."""
    model = copy.deepcopy(model)
    for layer in model.named_modules().values():
        if isinstance(layer, dl.nn.Dropout):
            layer.p = 0.0  # each library draws other masks
    model[-1].weight.assign(he_normal(model[-1].weight.shape))  # a small head hides the body
    found = {}
    for name in ["dlcore", *peers]:
        if kind == "infer":
            found[name] = MAKERS[kind][name](model, *net.data(batch))()
        elif name != "torch-compile":  # the same code as torch-nhwc, and a minute to build
            work = MAKERS[kind][name](model, *net.data(batch), lr=CHECK_LR)
            found[name] = np.array([work() for _ in range(3)])
    ours = found.pop("dlcore")
    for name, theirs in found.items():
        if kind == "infer":
            np.testing.assert_allclose(ours, theirs, 0, 1e-4 * abs(theirs).max(), err_msg=name)
        else:
            np.testing.assert_allclose(ours[0], theirs[0], 1e-4, err_msg=name)
            np.testing.assert_allclose(ours[0] - ours[2], theirs[0] - theirs[2], 1e-2, err_msg=name)


def turn(work: Work) -> float:
    """The median time of one call, over at least two."""
    time.sleep(REST_SECONDS)
    times: list[float] = []
    while len(times) < 2 or sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def race(works: dict[str, Work], rounds: int) -> str:
    """A line of results. Peers that are far behind in both of the first two rounds drop out."""
    for work in works.values():
        work()
    times: dict[str, list[float]] = {name: [] for name in works}
    for name in [*works, *works]:
        times[name].append(turn(works[name]))
    best = min(min(seconds) for name, seconds in times.items() if name != "dlcore")
    close = [name for name in works if name != "dlcore" and min(times[name]) < 1.5 * best]
    for _ in range(rounds - 2):
        for name in ["dlcore", *close]:
            times[name].append(turn(works[name]))
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    fastest = min(close, key=medians.__getitem__)
    ratio = statistics.median(a / b for a, b in zip(times[fastest], times["dlcore"]))
    cells = "  ".join(f"{name} {seconds * 1e3:.4g}" for name, seconds in medians.items())
    return f"{ratio:5.2f}x {fastest:<14} ms: {cells}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("nets", nargs="*", help=f"of {', '.join(NETS)}")
    parser.add_argument("--work", choices=MAKERS, default="train")
    parser.add_argument("--fresh", type=int, default=0, help="this many random nets")
    parser.add_argument("--seed", type=int, default=0, help="of the first random net")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--skip", nargs="*", default=[], help="peers to leave out")
    parser.add_argument("--explain", action="store_true")
    args = parser.parse_args()

    dl.set_device("cpu")
    print(f"{args.work} on {dl.describe_device()}, {dl.get_threads()} threads")
    dl.seed(0)
    nets = {name: NETS[name] for name in args.nets or ([] if args.fresh else NETS)}
    nets |= {
        f"random-{seed}": random_net(seed) for seed in range(args.seed, args.seed + args.fresh)
    }
    peers = [name for name in MAKERS[args.work] if name not in ("dlcore", *args.skip)]
    for name, net in nets.items():
        faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True)
        model, batch = net.build(), args.batch or net.batch
        check(args.work, peers, net, model, batch)
        works = {who: MAKERS[args.work][who](model, *net.data(batch)) for who in ["dlcore", *peers]}
        print(f"{name:<12} batch {batch:<4}{race(works, args.rounds)}", flush=True)
        if args.explain:
            print(works["dlcore"].compiled.explain())


if __name__ == "__main__":
    main()
