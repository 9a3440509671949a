"""How the CPU's training step holds up (Linux only).

python benchmarks/limits.py memory    AlexNet's peak memory, beside PyTorch's
python benchmarks/limits.py busy      each named net, alone and beside a busy process
python benchmarks/limits.py scaling   ten times the batch, and ten times the depth
"""

import argparse
import gc
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

from nets import CLASSES, NETS, Net
from peers import MAKERS, Work, dlcore_step

import dlcore as dl
from dlcore import nn

CHANNELS = 32


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def mean_time(work: Work, seconds: float = 0.5) -> float:
    """The mean and not the median, so that stalls count."""
    start, calls = time.perf_counter(), 0
    while calls < 2 or time.perf_counter() - start < seconds:
        work()
        calls += 1
    return (time.perf_counter() - start) / calls


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def forget_peak() -> None:
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")


def peak_memory(who: str) -> float:
    dl.set_device("cpu" if who == "dlcore" else "numpy")
    work = MAKERS["train"][who](NETS["alexnet"].build(), *NETS["alexnet"].data())
    forget_peak()  # of copying the weights
    for _ in range(3):
        work()
    return megabytes("VmHWM")


def memory() -> None:
    peaks = {who: in_new_process(peak_memory, who) for who in ("dlcore", "torch", "torch-nhwc")}
    print("peak resident MB:", *(f"{who} {peak:.0f} " for who, peak in peaks.items()))
    print(f"{peaks.pop('dlcore') / min(peaks.values()):.2f}x the smaller of PyTorch's")


def busy() -> None:
    for name, net in NETS.items():
        work, ratios = dlcore_step(net.build(), *net.data()), []
        work()
        for _ in range(3):
            alone = mean_time(work)
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
                try:
                    ratios.append(mean_time(work) / alone)
                finally:
                    neighbour.kill()
        print(f"{name:<12} {statistics.median(ratios):.2f}x slower", flush=True)


def stack(depth: int) -> nn.Module:
    """Neighbouring layers differ in width, so that few share a kernel."""
    widths = [CHANNELS + (layer * 7 + 8) % 17 - 8 for layer in range(depth + 1)]
    convs = [nn.Conv2d(ins, outs, 3, padding=1) for ins, outs in pairwise(widths)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], CLASSES)]
    return nn.Sequential(*(layer for conv in convs for layer in (conv, nn.ReLU())), *head)


def costs(depth: int, batch: int) -> tuple[float, float, float]:
    """A step's milliseconds, the megabytes that training adds, and the seconds to compile it."""
    with tempfile.TemporaryDirectory() as empty:
        os.environ["DLCORE_CACHE"] = empty
        dl.set_device("cpu")
        work = dlcore_step(stack(depth), *Net(nn.Module, (24, 24, CHANNELS), batch).data())
        forget_peak()
        before, start = megabytes("VmRSS"), time.perf_counter()
        work()
        first, step = time.perf_counter() - start, mean_time(work, 1)
        return step * 1e3, megabytes("VmHWM") - before, first - step


def scaling() -> None:
    print(f"{'depth':>6}{'batch':>6}{'step ms':>18}{'MB':>18}{'compile s':>18}")
    sizes = [(8, 32), (8, 320), (80, 32)]
    rows = [in_new_process(costs, *size) for size in sizes]
    for (depth, batch), row in zip(sizes, rows):
        cells = (f"{cost:10.1f} ({cost / base:4.1f}x)" for cost, base in zip(row, rows[0]))
        print(f"{depth:6}{batch:6}{''.join(cells)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    tasks = {task.__name__: task for task in (memory, busy, scaling)}
    parser.add_argument("task", choices=tasks)
    dl.set_device("cpu")
    tasks[parser.parse_args().task]()
