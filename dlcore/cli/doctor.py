"""`dlcore doctor`: what is installed, and whether this device's kernels are right."""

import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tyro

from dlcore import backends, losses, nn
from dlcore.backends.cuda import install
from dlcore.compiler import compile
from dlcore.core import context
from dlcore.core.autograd import grad
from dlcore.core.backend import Backend
from dlcore.core.spec import Shape
from dlcore.core.tensor import Tensor, apply, tensor
from dlcore.ops.conv import conv2d
from dlcore.ops.image import Sample
from dlcore.ops.pointwise import arange, exp, relu, tanh
from dlcore.ops.pool import avg_pool2d, max_pool2d
from dlcore.trainer.settings import Device

IMAGES = (3, 13, 17, 8)
# Of the largest value. Each leaves room for the rounding of a product's operands.
TOLERANCES = {"fp32": 2e-5, "tf32": 2e-3, "fp16": 2e-3, "bf16": 2e-2}
LIBRARIES = ("numpy", "llvmlite", "cupy", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime")


@dataclass(frozen=True)
class Family:
    function: Callable[..., Tensor]
    shapes: list[Shape]
    is_product: bool = False  # and so checked in every precision
    has_gradient: bool = True


FAMILIES = {
    "convolution": Family(lambda x, w: conv2d(x, w, None, 2, 1), [IMAGES, (3, 3, 8, 24)], True),
    "dense": Family(lambda x, w: x @ w, [(37, 70), (70, 19)], True),
    "max pooling": Family(lambda x: max_pool2d(x, 3, 2), [IMAGES]),
    "mean pooling": Family(lambda x: avg_pool2d(x, 2), [IMAGES]),
    "pointwise": Family(lambda x, y: relu(x) * tanh(y) + exp(y), [IMAGES, (8,)]),
    "reductions": Family(lambda x: x.var((0, 1, 2)) + x.max(), [IMAGES]),
    "copies": Family(lambda x: x.transpose(0, 3, 1, 2)[:, 1::2], [IMAGES]),
    "local response": Family(nn.LocalResponseNorm(5, alpha=0.5), [IMAGES]),
    "loss": Family(lambda x: losses.cross_entropy(x, arange(7)), [(7, 10)]),
    "sampling": Family(
        lambda x, maps: apply(Sample(5, 6), x, arange(3), abs(maps)),
        [IMAGES, (3, 2, 3)],
        has_gradient=False,
    ),
}


@dataclass(frozen=True)
class Doctor:
    """Show the device and libraries, and check each family of kernels against the reference."""

    device: Device = "auto"
    """What to check. With cuda, a GPU that cannot be used is an error."""


def _results(family: Family, backend: Backend) -> list[np.ndarray]:
    """The family's result and gradients, compiled as a training step is."""

    def run(*inputs: Tensor) -> list[Tensor]:
        with context.recording():
            result = family.function(*inputs)
            return [result, *(grad((result * result).sum(), inputs) if family.has_gradient else [])]

    rng = np.random.default_rng(0)
    context.device.chosen = backend
    inputs = [tensor(rng.standard_normal(shape, np.float32)) for shape in family.shapes]
    return [result.numpy() for result in compile(run)(*inputs)]


def _error(family: Family, backend: Backend, precision: str) -> float:
    before, backend.precision = backend.precision, precision
    try:
        pairs = zip(_results(family, backends.load("numpy")), _results(family, backend))
    finally:
        context.device.chosen, backend.precision = backend, before
    return float(np.max([abs(found - wanted).max() / abs(wanted).max() for wanted, found in pairs]))


def check_kernels(backend: Backend) -> Iterator[tuple[str, bool, str]]:
    """For each family and precision: its name, whether it passed, and what was seen."""
    for name, family in FAMILIES.items():
        for precision in backend.precisions if family.is_product else ["fp32"]:
            try:
                error = _error(family, backend, precision)
            except Exception as fault:  # the other families still say how far the damage goes
                yield f"{name}, {precision}", False, f"{type(fault).__name__}: {fault}"
            else:
                yield f"{name}, {precision}", error <= TOLERANCES[precision], f"error {error:.1e}"


def _say(topic: str, text: Any) -> None:
    print(f"{topic:<22} {text}", flush=True)


def doctor(arguments: list[str]) -> int:
    """Check the install, the device and its kernels."""
    flags = tyro.cli(Doctor, args=arguments, prog="dlcore doctor")
    _say("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for name, version in sorted(install.packages(*LIBRARIES).items()):
        _say(name, version)
    cuda = install.driver_version()
    _say("NVIDIA driver", f"supports CUDA {cuda}" if cuda else "none")
    if conflict := install.conflict():
        _say("FAILED", conflict)
    backends.set_device(flags.device)
    _say("device", backends.describe_device())
    _say("precisions", ", ".join(context.backend().precisions))
    failures = 0
    for name, passed, seen in check_kernels(context.backend()):
        _say(name, f"{'ok' if passed else 'FAILED'}: {seen}")
        failures += not passed
    if failures:
        print("Do not train on this device: pass another --device, and report the lines above.")
    return 1 if failures or conflict else 0
