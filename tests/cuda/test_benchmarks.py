"""The logic of the GPU's benchmarks, which must work the first time that they meet one."""

import importlib
import importlib.metadata
import json
import sys
from pathlib import Path

import pytest

import dlcore as dl
from dlcore import backends
from tests.cuda.emulator import emulated_backend

SAY = 'import time; print(\'FINDING {"device": "cuda (X 1)", "card": "X 1", "a": 1}\')'


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


def test_a_stage_that_hangs_or_crashes_loses_no_finding(load, monkeypatch, tmp_path):
    check = load("gpu_check")
    scripts = {"hangs": f"{SAY}; time.sleep(600)", "crashes": f"{SAY}; 1 / 0", "works": SAY}
    monkeypatch.setattr(check, "LIMITS", {"hangs": 3, "crashes": 60, "works": 60})
    monkeypatch.setattr(check, "command_for", lambda name, _: [sys.executable, "-c", scripts[name]])
    assert check.main(["--out", str(tmp_path)]) == 1
    stages = json.loads((tmp_path / "gpu-x-1.json").read_text())["stages"]
    assert [stage["outcome"] for stage in stages.values()] == ["out of time", "failed", "finished"]
    assert [stage["a"] for stage in stages.values()] == [1, 1, 1]
    assert "ZeroDivisionError" in stages["crashes"]["output"][-1]


def test_with_no_gpu_nothing_is_written(load, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert load("gpu_check").main(["--out", str(tmp_path)]) == 1
    assert "no cuda device" in capsys.readouterr().out and not list(tmp_path.iterdir())


def test_with_no_gpu_the_comparison_runs_the_other_two(load, monkeypatch, tmp_path, capsys):
    real = backends.load

    def without_gpu(name):
        if name == "cuda":
            raise dl.DeviceError("there is none")
        return real(name)

    monkeypatch.setattr(backends, "load", without_gpu)
    monkeypatch.setattr(load("gpu_vs_cpu"), "TURN_SECONDS", 0.001)
    load("gpu_vs_cpu").main(["relu", "--batch", "1", "--chart", str(tmp_path / "chart.png")])
    output = capsys.readouterr().out
    assert "cuda is not measured: there is none" in output and "| cpu, ms | numpy, ms |" in output
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.emulated
def test_the_comparison_times_no_wrong_result(load, monkeypatch):
    compare, real = load("gpu_vs_cpu"), backends.load
    monkeypatch.setattr(backends, "load", lambda n: emulated_backend() if n == "cuda" else real(n))
    monkeypatch.setattr(compare, "seconds", lambda work: 1.0)

    def measure(function):
        make = lambda: compare.kernel_work(function, [(3, 37)])  # noqa: E731
        return compare.measure(make, ["cuda", "numpy"], "fp32")

    assert list(measure(dl.relu)) == ["cuda", "numpy"]
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        measure(lambda x: dl.relu(x) if dl.get_device() == "cuda" else x)


def test_the_kernel_report_fails_on_a_spill_and_on_too_much_shared_memory(
    load, monkeypatch, capsys
):
    report = load("kernel_report")
    try:
        report.nvrtc.library()
    except importlib.metadata.PackageNotFoundError:
        pytest.skip('NVRTC is not installed: pip install ".[nvrtc]"')
    monkeypatch.setattr("dlcore.backends.cuda.parts.LARGE_PRODUCT", 0)
    monkeypatch.setattr("dlcore.backends.cuda.tiles.SHAPES", [(128, 128, 2)])
    backend = report.collect("mlp", report.CARDS[80], "fp32", tiles=1)
    product = next(source for source in backend.sources if source.name.startswith("fp32"))
    starved = product.text.replace("__launch_bounds__(THREADS, 1)", "__launch_bounds__(THREADS, 4)")
    monkeypatch.setattr(report, "collect", lambda *_: backend)
    for changes, words in [
        ({}, "No kernel spills"),
        ({"text": starved}, "(MatMul) spills"),
        ({"shared": 200_000}, "wants 200000 bytes"),
    ]:
        backend.sources = {type(product)(**vars(product) | changes): "MatMul"}
        assert report.main(["mlp", "--arch", "80"]) == bool(changes)
        assert words in capsys.readouterr().out
