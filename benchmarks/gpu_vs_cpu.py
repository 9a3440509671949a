"""Time each model's training step and each kernel on "cuda", "cpu" and "numpy".

    python benchmarks/gpu_vs_cpu.py                    a table, and the chart gpu_vs_cpu.png
    python benchmarks/gpu_vs_cpu.py lenet5 conv-forward --precision bf16

Inputs are already on each device, and a result must equal the first device's before it is timed.
The kernels have the shapes of AlexNet's second layer. With no GPU, the other two devices run.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from nets import Net
from peers import dlcore_step

import dlcore as dl

DEVICES = ("cuda", "cpu", "numpy")
TURN_SECONDS, TURNS = 0.1, 5
TOLERANCES = {"fp32": 1e-3, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2}
Work = Callable[[], Any]
Times = dict[str, dict[str, float]]  # seconds, by row and device

MAPS, FILTERS, GRADS = (27, 27, 64), (5, 5, 64, 192), (27, 27, 192)


def seconds(work: Work, wait: Callable[[], None] = dl.synchronize) -> float:
    """The median time of a warm call, over turns in which the host runs ahead of the device."""

    def turn(calls: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        wait()
        return (time.perf_counter() - start) / calls

    first = turn(1)
    if first > TURNS * TURN_SECONDS:
        return min(first, turn(1))
    calls = math.ceil(TURN_SECONDS / turn(8))  # also takes in the calls that are traced again
    return statistics.median(turn(calls) for _ in range(TURNS))


def net_of(name: str, batch: int) -> Net:
    entry = dl.models.CATALOGUE[name]
    shape = (entry.image_size, entry.image_size, entry.channels)
    return Net(partial(dl.models.create, name), shape, batch, entry.classes)


def resident_step(model: dl.nn.Module, net: Net, **options: Any) -> Work:
    """A training step on a batch that stays on the device. It returns the loss, unread."""
    images, labels = map(dl.tensor, net.data())
    step = dlcore_step(model, images, labels, compiled=False, **options).compiled
    return dl.compile(lambda: step(images, labels))


def _gradient(function: Callable[..., dl.Tensor], position: int) -> Callable[..., dl.Tensor]:
    def run(above: dl.Tensor, *inputs: dl.Tensor) -> dl.Tensor:
        with dl.recording():
            return dl.grad((function(*inputs) * above).sum(), inputs[position])

    return run


def kernels(batch: int) -> dict[str, tuple[Callable[..., dl.Tensor], list[tuple[int, ...]]]]:
    maps, grads, conv = (batch, *MAPS), (batch, *GRADS), partial(dl.conv2d, padding=2)
    return {
        "conv-forward": (conv, [maps, FILTERS]),
        "conv-input-gradient": (_gradient(conv, 0), [grads, maps, FILTERS]),
        "conv-weight-gradient": (_gradient(conv, 1), [grads, maps, FILTERS]),
        "dense": (dl.matmul, [(batch, 4096), (4096, 4096)]),
        "max-pool": (lambda x: dl.max_pool2d(x, 3, 2), [grads]),
        "mean-pool": (lambda x: dl.avg_pool2d(x, 3, 2), [grads]),
        "relu": (dl.relu, [grads]),
        "sum": (lambda x: x.sum((0, 1, 2)), [grads]),
    }


def kernel_work(function: Callable[..., dl.Tensor], shapes: list[tuple[int, ...]]) -> Work:
    """The result is written in place, so that no copy is timed with the kernel."""
    rng = np.random.default_rng(0)
    inputs = [dl.tensor(rng.standard_normal(shape, np.float32)) for shape in shapes]
    result = dl.zeros(function(*inputs).shape)
    write = dl.compile(lambda: result.assign(function(*inputs)))
    return lambda: write() or result


def model_work(name: str, batch: int) -> Work:
    dl.seed(0)  # for equal weights and dropout masks on each device
    net = net_of(name, batch)
    return resident_step(net.build(), net)


def measure(make: Callable[[], Work], devices: list[str], precision: str) -> dict[str, float]:
    times, first = {}, None
    for device in devices:
        dl.set_device(device)
        dl.set_precision(precision if device == "cuda" else "fp32")
        work = make()
        found = work().numpy()
        first = found if first is None else first
        np.testing.assert_allclose(found, first, 0, TOLERANCES[precision] * abs(first).max())
        times[device] = seconds(work)
    return times


def rows(batch: int) -> dict[str, Callable[[], Work]]:
    models = {name: partial(model_work, name, batch) for name in dl.models.CATALOGUE}
    return models | {name: partial(kernel_work, *case) for name, case in kernels(batch).items()}


def usable(devices: list[str], precision: str) -> dict[str, str]:
    """The devices that work here, each in words. The others are reported."""
    found = {}
    for device in devices:
        try:
            dl.set_device(device)
            dl.set_precision(precision if device == "cuda" else "fp32")
        except dl.DeviceError as error:
            print(f"{device} is not measured: {error}")
        else:
            found[device] = f"{dl.describe_device()}, {precision if device == 'cuda' else 'fp32'}"
            print(found[device])
    return found


def draw(times: Times, devices: dict[str, str], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 1.8 + 0.45 * len(times)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(devices)
    for number, (device, words) in enumerate(devices.items()):
        places = np.arange(len(times)) + (number + 0.5) * height - 0.4
        lengths = [row[device] * 1e3 for row in times.values()]
        bars = axes.barh(places, lengths, height, label=words, color=f"C{DEVICES.index(device)}")
        axes.bar_label(bars, fmt="%.4g", padding=2, fontsize=8)
    axes.set(xscale="log", xlabel="milliseconds (shorter is better)", title=title)
    axes.set_yticks(range(len(times)), list(times))
    axes.invert_yaxis()
    axes.margins(x=0.1)
    figure.legend(loc="outside lower center")
    figure.savefig(path, dpi=120)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help=f"of {', '.join(rows(1))}")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--precision", choices=TOLERANCES, default="fp32", help="of the GPU")
    parser.add_argument("--devices", nargs="+", choices=DEVICES, default=DEVICES)
    parser.add_argument("--chart", type=Path, default=Path("gpu_vs_cpu.png"))
    args = parser.parse_args(arguments)
    makers = rows(args.batch)
    if unknown := set(args.names) - set(makers):
        parser.error(f"there is no {', '.join(unknown)}: choose from {', '.join(makers)}")
    if not (devices := usable(args.devices, args.precision)):
        parser.error("none of these devices works here")

    fastest, *others = devices
    titles = [*(f"{name}, ms" for name in devices), *(f"{name} / {fastest}" for name in others)]
    print(f"\n| batch {args.batch} | {' | '.join(titles)} |\n|---|{'--:|' * len(titles)}")
    times: Times = {}
    for name in args.names or makers:
        row = times[name] = measure(makers[name], list(devices), args.precision)
        cells = [f"{time * 1e3:.4g}" for time in row.values()]
        cells += [f"{row[other] / row[fastest]:.1f}x" for other in others]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    draw(times, devices, f"Training steps and kernels, batch {args.batch}", args.chart)


if __name__ == "__main__":
    main()
