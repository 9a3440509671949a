"""The stages of gpu_check.py. Each prints its findings, and fails if a result is wrong.

A time that misses its target is a finding, not a failure.
"""

import argparse
import copy
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gpu_vs_cpu
import numpy as np
from gpu_check import HERE, MARK
from gpu_vs_cpu import Work, net_of, resident_step, seconds
from nets import Net, torch_twin
from peers import LR, MOMENTUM

import dlcore as dl
from dlcore.backends.cuda import install
from dlcore.core import context

CHECK_LR = 3e-5  # moves the loss well beyond rounding, and not so far that the path is chaotic
# PyTorch's ways to run a step, as (channels last, compiled, one CUDA graph). Slow to build is last.
PEERS = {
    "eager": (False, False, False),
    "eager channels-last": (True, False, False),
    "graph": (False, False, True),
    "graph channels-last": (True, False, True),
    "compiled": (True, True, False),
    "compiled graph": (True, True, True),
}


def find(**findings: Any) -> None:
    print(MARK + json.dumps(findings), flush=True)


def fastest_precision() -> str:
    return next(name for name in ("bf16", "fp16", "fp32") if name in context.backend().precisions)


def torch_trainer(twin: Any, forward: Any, precision: str, optimizer: Any) -> Callable[..., Any]:
    """A step on (images, labels) that returns the loss and never waits for the device."""
    import torch

    device = next(twin.parameters()).device.type
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
    scaler = torch.amp.GradScaler(device, init_scale=1024, enabled=precision == "fp16")

    def step(images: Any, labels: Any) -> Any:
        optimizer.zero_grad()
        with torch.autocast(device, dtype, enabled=bool(dtype), cache_enabled=False):
            loss = forward(twin, images, labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return step


def torch_loss(twin: Any, images: Any, labels: Any) -> Any:
    import torch

    return torch.nn.functional.cross_entropy(twin(images), labels)


def as_graph(work: Work) -> Work:
    import torch

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # PyTorch must warm up off the default stream
        for _ in range(3):
            work()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        work()

    def replay(keeps_its_tensors_alive: Work = work) -> None:
        graph.replay()

    return replay


def torch_step(model: dl.nn.Module, net: Net, way: str, lr: float = LR) -> Work:
    """On dlcore's present device, in its precision."""
    import torch

    channels_last, compiled, is_graph = PEERS[way]
    layout = torch.channels_last if channels_last else torch.contiguous_format
    twin = torch_twin(model).to(dl.get_device(), memory_format=layout)
    images, labels = (torch.tensor(array, device=dl.get_device()) for array in net.data())
    images = images.permute(0, 3, 1, 2).contiguous(memory_format=layout)
    forward = torch.compile(torch_loss, dynamic=False) if compiled else torch_loss
    optimizer = torch.optim.SGD(twin.parameters(), lr, MOMENTUM, fused=True)
    step = torch_trainer(twin, forward, context.backend().precision, optimizer)
    work = partial(step, images, labels)
    return as_graph(work) if is_graph else work


def wait_for_torch() -> None:
    import torch

    torch.get_device_module(dl.get_device()).synchronize()


class Stages:
    def __init__(self, args: argparse.Namespace) -> None:
        self.mnist, self.imagenette, self.is_rehearsal = args.mnist, args.imagenette, args.rehearse
        self.device, self.batch = ("cpu", 2) if args.rehearse else ("cuda", 128)
        # Given to `fit`.
        self.small = {"per_class": 2, "epochs": 2, "batch_size": 4} if args.rehearse else {}

    def doctor(self) -> bool:
        from dlcore.cli.doctor import LIBRARIES, check_kernels

        find(driver=install.driver_version(), packages=install.packages(*LIBRARIES, "torch"))
        verdicts = []
        for name, passed, seen in check_kernels(context.backend()):
            find(**{name: seen if passed else f"FAILED: {seen[:2000]}"})
            verdicts.append(passed)
        return all(verdicts)

    def tests(self) -> bool:
        # The data tests have no GPU twin, and import packages that nothing else here needs.
        chosen = ["-m", "gpu", f"-n{min(os.cpu_count() or 1, 12)}", "--ignore=tests/data"]
        if self.is_rehearsal:
            chosen = ["tests/cuda/test_uploads.py"]
        command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-rfE", *chosen]
        lines = []
        with subprocess.Popen(command, cwd=HERE.parent, stdout=subprocess.PIPE, text=True) as run:
            for line in run.stdout or ():
                print(line, end="")  # so that a run that is out of time shows how far it came
                lines.append(line.rstrip())
        failures = [line[:200] for line in lines if line.startswith(("FAILED", "ERROR"))]
        find(summary=lines[-1:], failures=failures)
        return run.returncode == 0 and " passed" in lines[-1]

    def lenet5(self) -> bool:
        return self._race("lenet5", "fp32")

    def alexnet(self) -> bool:
        return self._race("alexnet", fastest_precision())

    def _race(self, name: str, precision: str) -> bool:
        dl.seed(0)
        dl.set_precision(precision)
        net = net_of(name, self.batch)
        model = net.build()
        work = resident_step(model, net)
        work()
        ours = seconds(work)
        find(precision=precision, batch=self.batch, dlcore_ms=ours * 1e3)
        find(launches=work.explain().splitlines())
        agrees = self._agrees(model, net, gpu_vs_cpu.TOLERANCES[precision])
        theirs = {}
        for way in list(PEERS)[:2] if self.is_rehearsal else PEERS:
            try:
                peer = torch_step(model, net, way)
                for _ in range(3):  # cuDNN's search, and compiling
                    peer()
                theirs[way] = seconds(peer, wait_for_torch)
            except Exception as error:  # one broken peer must not cost the rest
                find(**{f"torch {way}": f"{type(error).__name__}: {error}"[:500]})
                continue
            again = seconds(work)  # so that each ratio is of neighbouring turns
            find(**{f"torch {way}": {"ms": theirs[way] * 1e3, "over_dlcore": theirs[way] / again}})
        return agrees and bool(theirs)

    def _agrees(self, model: dl.nn.Module, net: Net, tolerance: float) -> bool:
        """The first loss, and its fall over two updates, with no dropout."""
        model = copy.deepcopy(model)
        for layer in model.named_modules().values():
            if isinstance(layer, dl.nn.Dropout):
                layer.p = 0.0
        works = resident_step(model, net, lr=CHECK_LR), torch_step(model, net, "eager", CHECK_LR)
        ours, theirs = ([work().item() for _ in range(3)] for work in works)
        agrees = np.isclose(ours[0], theirs[0], tolerance) and np.isclose(
            ours[0] - ours[2], theirs[0] - theirs[2], 5 * tolerance
        )
        find(losses={"dlcore": ours, "torch": theirs, "agree": bool(agrees)})
        return bool(agrees)

    def accuracy(self) -> bool:
        runs = {
            "mnist-sample": ("lenet5", "mnist-sample", {}, 0.975),
            "mnist": ("lenet5", self.mnist, {"epochs": 3}, 0.99),
            "imagenette": ("alexnet", self.imagenette, {"epochs": 10}, 0.63),
        }
        verdicts = []
        for name, (model, data, options, target) in runs.items():
            if data is None:
                find(**{name: f"not run: pass --{name}"})
                continue
            last = dl.fit(model, data, verbose=False, **options | self.small)[-1]
            verdicts.append(last["val_top1"] >= target)
            find(**{name: {"target": target} | last})
        return all(verdicts) or self.is_rehearsal

    def memcheck(self) -> bool:
        """Work for the sanitizer. Eagerly, each array is an allocation that it can watch."""
        from dlcore.cli.doctor import FAMILIES, check_kernels

        if not self.is_rehearsal:
            context.backend().xp.cuda.set_allocator(None)  # the pool would hide an overrun
        for family in FAMILIES.values():
            with dl.recording():
                inputs = [dl.rand(shape) for shape in family.shapes]
                total = family.function(*inputs).sum()
                if family.has_gradient:
                    dl.grad(total, inputs)
        net = net_of("lenet5", 5)
        resident_step(net.build(), net)().item()
        return all(passed for _, passed, _ in check_kernels(context.backend()))

    racecheck = memcheck

    def epoch(self) -> bool:
        """AlexNet from image files. dlcore decodes them once, and then keeps them on the device."""
        if self.imagenette is None:
            find(epoch="not run: pass --imagenette")
            return True
        options = {"epochs": 3, "batch_size": self.batch, "verbose": False} | self.small
        with tempfile.TemporaryDirectory() as cache:
            os.environ["DLCORE_CACHE"] = cache  # no decoded images yet; CuPy's cache is elsewhere
            start = time.perf_counter()
            data = dl.data.load(self.imagenette, per_class=options.pop("per_class", None))
            history = dl.fit("alexnet", data, **options)
        whole = time.perf_counter() - start
        ours = history["images_per_second"]
        find(dlcore={"images_per_second": ours, "seconds_with_decoding_and_compiling": whole})
        theirs = self._torch_epochs(len(data.train), options["epochs"])
        find(torch={"images_per_second": theirs}, last_epoch_speedup=ours[-1] / theirs[-1])
        return True

    def _torch_epochs(self, count: int, epochs: int) -> list[float]:
        import torch
        from loader import MEAN, STD, Photos

        photos = Photos(self.imagenette / "train", as_floats=False)
        photos.paths = photos.paths[:count]
        batches = torch.utils.data.DataLoader(
            photos,
            self.batch,
            shuffle=True,
            num_workers=dl.get_threads(),
            pin_memory=not self.is_rehearsal,
            persistent_workers=True,
        )
        layout = torch.channels_last
        twin = torch_twin(dl.models.create("alexnet", 10)).to(self.device, memory_format=layout)
        optimizer = torch.optim.AdamW(twin.parameters(), 3e-4, fused=True)
        step = torch_trainer(twin, torch_loss, fastest_precision(), optimizer)
        mean, std = (255 * torch.tensor(x, device=self.device)[:, None, None] for x in (MEAN, STD))
        rates = []
        for _ in range(epochs):
            start = time.perf_counter()
            for batch in batches:
                images, labels = (part.to(self.device, non_blocking=True) for part in batch)
                step(((images - mean) / std).contiguous(memory_format=layout), labels)
            wait_for_torch()
            rates.append(len(photos) / (time.perf_counter() - start))
        return rates

    def devices(self) -> bool:
        """Against dlcore's own CPU kernels."""
        precision, makers = fastest_precision(), gpu_vs_cpu.rows(self.batch)
        devices = [self.device, "numpy" if self.is_rehearsal else "cpu"]
        find(precision=precision, batch=self.batch, cpu_threads=dl.get_threads())
        for name in ["alexnet", "lenet5", *gpu_vs_cpu.kernels(self.batch)]:
            times = gpu_vs_cpu.measure(makers[name], devices, precision)
            ratio = times[devices[1]] / times[devices[0]]
            find(**{name: {f"{d}_ms": t * 1e3 for d, t in times.items()} | {"speedup": ratio}})
        return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage")
    parser.add_argument("--mnist", type=Path)
    parser.add_argument("--imagenette", type=Path)
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    stages = Stages(args)
    try:
        dl.set_device(stages.device)
    except dl.DeviceError as error:
        sys.exit(f"no {stages.device} device: {error}")
    card = re.sub(r"^NVIDIA |,.*", "", context.backend().description)
    find(device=dl.describe_device(), card="cpu" if args.rehearse else card)
    return 0 if getattr(stages, args.stage)() else 1


if __name__ == "__main__":
    sys.exit(main())
