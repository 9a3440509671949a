"""`dlcore doctor`, and the advice for a broken install."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest

import dlcore as dl
from dlcore import backends
from dlcore.backends.cuda import install
from dlcore.backends.cuda.driver import Card
from dlcore.cli import main
from dlcore.cli.doctor import FAMILIES, check_kernels
from dlcore.core import context
from tests.cuda.conftest import fresh_emulator
from tests.cuda.emulator import EmulatedDriver

ONE, TWO = ["cupy-cuda13x"], ["cupy-cuda12x", "cupy-cuda13x"]
OLD_DRIVER = "cudaErrorInsufficientDriver: CUDA driver version is insufficient"


def test_every_family_passes_in_every_precision(one_gpu):
    lines = list(check_kernels(one_gpu))
    assert len(lines) == len(FAMILIES) + 2 * (len(one_gpu.precisions) - 1)
    assert all(passed for _, passed, _ in lines), lines


@pytest.mark.emulated
def test_a_wrong_kernel_is_named_and_fails_the_command(monkeypatch, capsys):
    driver = fresh_emulator()
    driver.edit = lambda text: text.replace("best[e] = values[e], places[e] = place;", ";")
    monkeypatch.setattr(backends, "set_device", lambda name: None)
    monkeypatch.setattr(context.backend(), "precisions", ("fp32",))
    monkeypatch.setattr(
        "dlcore.cli.doctor.FAMILIES", {n: FAMILIES[n] for n in ("max pooling", "loss")}
    )
    assert main(["doctor"]) == 1
    failed = [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert len(failed) == 1 and failed[0].startswith("max pooling")


def test_the_command_checks_the_cpu(capsys):
    assert main(["doctor", "--device", "cpu"]) == 0
    output = capsys.readouterr().out
    assert output.count(" ok: ") == len(FAMILIES) and "NVIDIA driver" in output


@pytest.fixture
def machine(monkeypatch):
    """Sets up a machine with these CuPy packages, this driver, and this way to start CuPy."""

    def set_up(packages, version, start):
        monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(__spec__=ModuleSpec("cupy", None)))
        monkeypatch.setattr(install, "cupy_packages", lambda: packages)
        monkeypatch.setattr(install, "driver_version", lambda: version)
        monkeypatch.setattr(install, "CupyDriver", start)

    return set_up


@pytest.mark.parametrize(
    ("packages", "version", "error", "advice"),
    [
        (ONE, None, OLD_DRIVER, "no NVIDIA driver"),
        (ONE, "12.4", OLD_DRIVER, r"stops at CUDA 12\.4.*uninstall cupy-cuda13x.*\[cuda12\]"),
        (ONE, "11.8", OLD_DRIVER, "update the driver$"),
        (TWO, "13.0", "anything", "pip uninstall cupy-cuda12x cupy-cuda13x, then"),
        (ONE, "13.0", 'Failure finding "libnvrtc.so.13"', r"NVRTC.* is missing.*\[cuda13\]"),
        (ONE, "13.0", "Failed to find CUDA headers.", r"headers.* are missing.*\[cuda13\]"),
        (ONE, "13.0", "cudaErrorNoDevice: no device", "CUDA_VISIBLE_DEVICES"),
        (ONE, "13.0", "===\nsomething new\n===", r"does not work \(something new\)"),
    ],
)
def test_a_broken_install_gets_its_own_fix(machine, packages, version, error, advice):
    def start():
        raise RuntimeError(error)

    machine(packages, version, start)
    with pytest.raises(dl.DeviceError, match=advice):
        install.working_driver()


def test_a_card_that_is_too_old_is_refused(machine):
    machine(ONE, "13.0", lambda: SimpleNamespace(card=Card("GTX 1080", 61, 20, 48 << 10)))
    with pytest.raises(dl.DeviceError, match="GTX 1080 is older than Volta"):
        install.working_driver()


@pytest.mark.emulated
def test_a_gpu_is_accepted_only_if_a_real_kernel_runs_right(machine):
    driver = EmulatedDriver()
    machine(ONE, "13.0", lambda: driver)
    assert install.working_driver() is driver
    driver.edit = lambda text: text.replace("= threadIdx.x", "= 0")
    with pytest.raises(dl.DeviceError, match="a test kernel gave a wrong result"):
        install.working_driver()
