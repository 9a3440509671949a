"""Each test here runs on the emulator, and most have a twin that runs on a real GPU."""

import pytest

import dlcore as dl
from dlcore.backends.cuda import CudaBackend
from dlcore.core import context
from tests.conftest import CUDA, EMULATED, REVERSED, use_device
from tests.cuda.emulator import H100, EmulatedDriver


@pytest.fixture(params=[EMULATED, REVERSED, CUDA])
def gpu(request):
    """The backend of each GPU, emulated in both thread orders or real, made the current one."""
    use_device(request.param)
    return context.backend()


@pytest.fixture(params=[EMULATED, CUDA])
def one_gpu(request):
    """As `gpu`, in one thread order."""
    use_device(request.param)
    return context.backend()


@pytest.fixture
def built(monkeypatch):
    """(label, name) of each launch that any GPU builds during the test."""
    found, build = [], CudaBackend.build

    def noting(backend, op, inputs):
        kernel = build(backend, op, inputs)
        found.append((op.label, kernel.name))
        return kernel

    monkeypatch.setattr(CudaBackend, "build", noting)
    return found


def fresh_emulator(card=H100):
    """Choose an emulated GPU that has built no kernel yet, and return its driver."""
    context.device.chosen = backend = CudaBackend(EmulatedDriver(card))
    return backend.driver


def use_precision(name):
    if name not in context.backend().precisions:
        pytest.skip(f"this GPU has no {name}")
    dl.set_precision(name)
