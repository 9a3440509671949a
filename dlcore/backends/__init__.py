"""Choosing the device. A backend's library is imported only when it is first needed."""

import importlib
from functools import cache

from dlcore.backends import threads
from dlcore.core import context
from dlcore.core.backend import Backend
from dlcore.core.errors import DeviceError, InputError

# Best first. Each class raises DeviceError, saying why, if it cannot run here.
BACKENDS = {
    "cuda": ("dlcore.backends.cuda", "CudaBackend"),
    "cpu": ("dlcore.backends.cpu", "CpuBackend"),
    "numpy": ("dlcore.backends.reference", "NumpyBackend"),
}
PRECISIONS = ("fp32", "tf32", "bf16", "fp16")

_passed_over: list[str] = []  # why "auto" did not choose a better device


@cache
def load(name: str) -> Backend:
    module, backend = BACKENDS[name]
    return getattr(importlib.import_module(module), backend)()


def _best() -> Backend:
    for name in ("cuda", "cpu"):
        try:
            return load(name)
        except DeviceError as error:
            _passed_over.append(f"not {name}: {error}")
    return load("numpy")


def set_device(name: str) -> None:
    """Choose "auto", "cuda", "cpu" or "numpy". Tensors follow when they are next used."""
    if name != "auto" and name not in BACKENDS:
        raise InputError(f"there is no device {name!r}: choose auto, {', '.join(BACKENDS)}")
    _passed_over.clear()
    context.device.chosen = _best() if name == "auto" else load(name)


def get_device() -> str:
    return context.backend().name


def describe_device() -> str:
    """The device in use and, if "auto" chose it, why."""
    backend = context.backend()
    return "; ".join([f"{backend.name} ({backend.description})", *_passed_over])


def set_precision(name: str) -> None:
    """Choose the arithmetic of convolutions and matrix products. Weights stay float32."""
    backend = context.backend()
    if name not in PRECISIONS:
        raise InputError(f"there is no precision {name!r}: choose {', '.join(PRECISIONS)}")
    if name not in backend.precisions:
        raise DeviceError(
            f"{backend.name} ({backend.description}) has no {name}: "
            f"choose {' or '.join(backend.precisions)}"
        )
    backend.precision = name


def synchronize() -> None:
    """Wait until the device has finished all that was launched."""
    context.backend().synchronize()


set_threads = threads.set_threads
get_threads = threads.get_threads
context.device.default = _best
