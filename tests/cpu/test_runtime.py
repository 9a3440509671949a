"""Threads, the kernel cache, and the vector maths."""

import os
import subprocess
import sys

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.backends.cpu import jit

PROGRAM = """
import dlcore as dl
dl.set_device("cpu")
print((dl.ones((40, 30)) @ dl.ones((30, 20))).sum().item())
"""


def start(cache):
    environment = os.environ | {"DLCORE_CACHE": str(cache)}
    command = [sys.executable, "-c", PROGRAM]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def assert_works(process):
    assert process.communicate()[0].strip() == "24000.0"
    assert process.returncode == 0


def test_two_processes_fill_the_cache_and_damaged_files_are_rebuilt(tmp_path):
    for process in [start(tmp_path), start(tmp_path)]:
        assert_works(process)
    files = {path: path.read_bytes() for path in (tmp_path / "kernels").iterdir()}
    assert files
    for path, content in files.items():
        path.write_bytes(content[: len(content) // 2])
    assert_works(start(tmp_path))
    assert {path: path.read_bytes() for path in files} == files


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()  # unlike permissions, this stops root too
    assert_works(start(tmp_path / "file" / "cache"))


def trained_weights(threads):
    dl.set_threads(threads)
    dl.seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 24, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(24, 40, 3), nn.BatchNorm2d(40),
        nn.Conv2d(40, 9, 3, stride=2), nn.Flatten(), nn.Dropout(), nn.Linear(9 * 5 * 6, 10),
    )  # fmt: skip
    optimizer = dl.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    @dl.compile
    def step(images, labels):
        with dl.training():
            loss = dl.losses.cross_entropy(model(images), labels)
            optimizer.update(dl.grad(loss, optimizer.parameters))

    rng = np.random.default_rng(0)
    for _ in range(5):
        step(rng.standard_normal((37, 30, 34, 3), np.float32), rng.integers(0, 10, 37))
    return [parameter.numpy().tobytes() for parameter in model.parameters()]


def test_the_bits_do_not_depend_on_threads_or_cores(monkeypatch):
    dl.set_device("cpu")
    expected = trained_weights(1)
    assert trained_weights(5) == expected
    monkeypatch.setattr("dlcore.backends.cpu.plan.available_cores", lambda: 48)
    dl.core.context.device.chosen = type(dl.core.context.backend())()
    assert trained_weights(2) == expected


def test_slices_that_differ_only_in_their_start_share_their_code():
    dl.set_device("cpu")
    rows = np.arange(60, dtype=np.float32).reshape(20, 3)
    x, counts = dl.tensor(rows), set()
    for start in range(0, 20, 4):
        with dl.recording():
            batch = x[start : start + 4]
            grad = dl.grad(batch.sum(), x)
        assert batch.tolist() == rows[start : start + 4].tolist()
        assert np.flatnonzero(grad.numpy()[:, 0]).tolist() == list(range(start, start + 4))
        counts.add(len(jit._loaded))
    assert len(counts) == 1


def test_the_mean_of_a_long_row_keeps_its_digits():
    dl.set_device("cpu")
    mean = dl.adaptive_avg_pool2d(dl.full((1, 1, 100_003, 1), 0.1), 1)
    assert mean.item() == pytest.approx(0.1, rel=1e-5)


def test_denormals_are_flushed_only_inside_kernels():
    dl.set_device("cpu")
    tiny = np.full(3, 1e-30, np.float32)
    assert (dl.tensor(tiny) * 1e-10).numpy().max() == 0
    assert (tiny * np.float32(1e-10)).min() > 0


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("exp", np.linspace(-87, 88, 100_001)),
        ("log", np.concatenate([np.geomspace(1e-37, 1e38, 50_001), np.linspace(0.5, 2, 50_001)])),
        ("tanh", np.concatenate([np.geomspace(1e-30, 100, 50_001), np.linspace(-3, 3, 50_001)])),
    ],
)
def test_vector_maths(name, inputs):
    dl.set_device("cpu")
    inputs = np.append(inputs, [0, -1, np.inf, -np.inf, np.nan]).astype(np.float32)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(inputs.astype(np.float64))
    np.testing.assert_allclose(getattr(dl, name)(inputs).numpy(), expected, rtol=5e-7)


@pytest.mark.parametrize("rows", [1, 3])
def test_skipping_zero_inputs_hides_no_nan_weight(rows):
    dl.set_device("cpu")
    layer, rng = nn.Linear(203, 1301), np.random.default_rng(0)
    forward = dl.compile(layer)
    x = np.maximum(rng.standard_normal((rows, 203), np.float32), 0)
    x[:, 200] = 0
    weight = layer.weight.numpy()
    np.testing.assert_allclose(forward(x).numpy(), x @ weight, atol=1e-5)
    assert "thin matmul" in forward.explain()
    weight[200, -1] = np.inf
    layer.weight.assign(weight)
    assert np.isnan(forward(x).numpy()).tolist() == [[False] * 1300 + [True]] * rows


def test_packed_weights_follow_updates_in_programs_that_share_them():
    def losses(wrap):
        dl.seed(0)
        layer, x = nn.Linear(12, 12), dl.randn((9, 12))
        optimizer = dl.optim.SGD(layer.parameters(), lr=0.5)
        score = wrap(lambda: (nn.Sequential(*[layer, dl.tanh] * 5)(x) ** 2).mean())

        @wrap
        def step():
            with dl.training():
                optimizer.update(dl.grad(score(), optimizer.parameters))

        found = []
        for updates in (1, 2, 0, 3):
            for _ in range(updates):
                step()
            found.append(score().item())
        return found

    dl.set_device("cpu")
    np.testing.assert_allclose(losses(dl.compile), losses(lambda function: function), rtol=1e-4)
