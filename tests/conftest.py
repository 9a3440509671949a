"""Fixtures for all tests: each device in turn, and a clean slate before each test."""

import os
import signal

import pytest
from hypothesis import HealthCheck, settings

import dlcore as dl
from dlcore import backends
from dlcore.core import context, faults, scaling
from tests.cuda import emulator

# Seeded and few: each new shape compiles kernels.
settings.register_profile(
    "dlcore",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=10,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("dlcore")

EMULATED = pytest.param("emulated", marks=pytest.mark.emulated)
REVERSED = pytest.param("emulated-reversed", marks=pytest.mark.emulated)  # the last thread first
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
DEVICES = ["numpy", "cpu", EMULATED, REVERSED, CUDA]


def use_device(name):
    """Make `name` the current device, or skip the test if this machine lacks it."""
    if name.startswith("emulated"):
        context.device.chosen = backend = emulator.emulated_backend()
        backend.driver.reverse = name.endswith("reversed")
        return name
    try:
        dl.set_device(name)
    except dl.DeviceError as error:
        pytest.skip(f'no "{name}" device: {error}')
    return name


@pytest.fixture(params=DEVICES)
def device(request):
    """Run the test on every device."""
    return use_device(request.param)


@pytest.fixture(params=["numpy", "cpu"])
def host_device(request):
    """Run the test on the reference and on the tuned CPU, whose kernels compile quickly."""
    return use_device(request.param)


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """One empty cache for the whole run, shared by pytest-xdist's workers and by subprocesses."""
    root = tmp_path_factory.getbasetemp()
    folder = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DLCORE_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_raises():
    """A job started in the background inherits an ignored SIGINT, and so would its children."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def clean_slate():
    """Start from seed 0 with no fault waiting, on the device that "auto" chooses."""
    context.device.chosen = backends.load("numpy")
    faults.flag().assign(0)
    scaling.restart()
    dl.seed(0)
    dl.set_threads(None)
    context.device.chosen = None
    yield
    if context.device.chosen:
        context.device.chosen.precision = "fp32"
