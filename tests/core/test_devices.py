"""Choosing the device and the number of threads."""

import os

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.backends import threads
from tests.conftest import use_device
from tests.core.helpers import make_step


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "200000 100000\n"}, 2),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "max 100000\n"}, 192),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 192),
        ({}, 192),
    ],
)
def test_threads_follow_a_containers_quota(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(192), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert threads.available_cores(tmp_path) == expected


def test_threads_follow_the_cores_that_the_process_may_use(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 192)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {7, 8}, raising=False)
    assert threads.available_cores(tmp_path) == 2


def test_the_number_of_threads_changes_no_bit():
    def train(count):
        dl.set_threads(count)
        dl.seed(0)
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(1344, 10))
        step = dl.compile(make_step(model, dl.optim.SGD(model.parameters(), 0.01, 0.9)))
        for _ in range(3):
            step(dl.randn((67, 14, 16, 3)), np.arange(67) % 10)
        assert dl.get_threads() == count
        return [parameter.numpy().tobytes() for parameter in model.parameters()]

    use_device("cpu")
    assert train(1) == train(3)


def test_auto_says_why_it_passed_over_the_gpu():
    dl.set_device("auto")
    assert dl.describe_device().startswith(dl.get_device())
    assert ("not cuda: " in dl.describe_device()) == (dl.get_device() != "cuda")
