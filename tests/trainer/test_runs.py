"""Runs that are stopped, killed, resumed or diverge."""

import errno
import os
import signal
import sys

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.trainer import tensorfile
from dlcore.trainer.inference import Predictor
from tests.trainer.helpers import (
    after_batches,
    bars,
    fit,
    metrics,
    small_model,
    start,
    task,
    untimed,
    weights,
)

RECIPE = {"optimizer": "sgd", "lr": 0.05, "shift": 0.1}  # with the model's dropout
IN_A_NEW_PROCESS = f"""
import os, signal, sys, pytest
from dlcore.trainer import tensorfile
from tests.trainer.helpers import after_batches, fit
out, how, batches = sys.argv[1:]
def cut_off(arrays, path, header):
    path.write_bytes(b"half")
    os.kill(os.getpid(), signal.SIGKILL)
actions = {{
    "term": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "kill while saving": lambda: setattr(tensorfile, "save_file", cut_off),
    "wait": lambda: (print("waiting", flush=True), signal.pause()),
}}
after_batches(pytest.MonkeyPatch(), int(batches), actions[how])
fit(out=out, checkpoint_minutes=0, **{RECIPE})
"""


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)


def assert_resumes_to_the_same(folder, **options):
    alone = fit(**RECIPE | options)
    resumed = fit(small_model(seed=9), out=folder, resume=True, **RECIPE | options)
    assert weights(resumed.model) == weights(alone.model) == weights(dl.load(folder))
    assert untimed(resumed) == untimed(alone) == untimed(metrics(folder))
    assert not list(folder.glob(".*draft"))


@pytest.mark.parametrize(
    ("how", "batches", "saved"), [("term", 2, 2), ("kill", 7, 2), ("kill while saving", 3, 2)]
)
def test_a_new_process_continues_to_the_same_bits(tmp_path, how, batches, saved):
    process = start(IN_A_NEW_PROCESS, tmp_path, how, batches)
    _, errors = process.communicate(timeout=600)
    assert process.returncode == -(signal.SIGTERM if how == "term" else signal.SIGKILL), errors
    assert tensorfile.read(tmp_path / "checkpoint.safetensors")[1]["progress"]["batches"] == saved
    assert_resumes_to_the_same(tmp_path)


@pytest.mark.parametrize("options", [{}, {"accumulate": 3, "optimizer": "adamw"}])
@pytest.mark.parametrize("batches", [1, 4, 6, 8])
def test_ctrl_c_saves_and_the_run_resumes(host_device, tmp_path, monkeypatch, batches, options):
    after_batches(monkeypatch, batches, interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        fit(out=tmp_path, **RECIPE | options)
    assert len(caught.value.history) == (batches - 1) // 4
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert_resumes_to_the_same(tmp_path, **options)


def test_ctrl_c_does_not_wait_for_validation(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as caught:
        score = Predictor.score
        patch.setattr(Predictor, "score", lambda *given: (interrupt(), score(*given))[1])
        fit(out=tmp_path, **RECIPE)
    assert caught.value.history == []
    assert_resumes_to_the_same(tmp_path)


def test_in_a_notebook_an_interrupt_returns_the_history(monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    after_batches(monkeypatch, 6, interrupt)
    model = small_model()
    history = fit(model, epochs=5)
    assert (history["epoch"], history.interrupted_by) == ([1], signal.SIGINT)
    assert fit(model, epochs=6, lr=0.03)[-1]["val_top1"] == 1


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    def full(arrays, path, header):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        after_batches(patch, 6, lambda: patch.setattr(tensorfile, "save_file", full))
        with pytest.raises(dl.Error, match=r"checkpoint\.safetensors: No space left"):
            fit(out=tmp_path, **RECIPE)
    assert weights(dl.load(tmp_path / "checkpoint.safetensors")) == weights(dl.load(tmp_path))
    assert_resumes_to_the_same(tmp_path)


def test_files_that_a_kill_left_behind_the_checkpoint_catch_up(tmp_path):
    fit(out=tmp_path, **RECIPE)
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "metrics.jsonl").write_text("")
    assert_resumes_to_the_same(tmp_path)


def test_two_runs_cannot_share_a_folder_and_the_lock_dies_with_its_process(tmp_path):
    process = start(IN_A_NEW_PROCESS, tmp_path, "wait", 1)
    try:
        assert process.stdout.readline() == "waiting\n"
        with pytest.raises(dl.InputError, match="another run is writing"):
            fit(out=tmp_path, resume=True, **RECIPE)
    finally:
        process.kill()
        process.communicate()
    assert not (tmp_path / "checkpoint.safetensors").exists()
    assert len(fit(out=tmp_path, resume=True)) == 2


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: {"resume": False}, "already holds a run"),
        (
            lambda: {"lr": 0.5, "epochs": 3},
            "epochs was 2 and is now 3; lr was 0.003 and is now 0.5",
        ),
        (lambda: {"flip": True}, "flip was False and is now True"),
        (lambda: {"model": "mlp"}, "model was Sequential and is now mlp. Change"),
        (lambda: {"model": small_model(dropout=0.5)}, "the model has other layers"),
        (lambda: {"data": task(57)}, "data set was arrays: 56 training.*now arrays: 57"),
        (lambda: {"data": (bars(56, seed=2), task()[1])}, "data set has other images or labels"),
    ],
)
def test_a_changed_run_is_refused_by_name_and_left_alone(tmp_path, change, named):
    dl.set_device("numpy")
    fit(out=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(dl.InputError, match=named):
        fit(**{"out": tmp_path, "resume": True} | change())
    assert contents(tmp_path) == before


def test_a_model_whose_checkpoint_was_deleted_is_not_overwritten(tmp_path):
    fit(out=tmp_path, device="numpy")
    (tmp_path / "checkpoint.safetensors").unlink()
    before = contents(tmp_path)
    with pytest.raises(dl.InputError, match="would overwrite it"):
        fit(out=tmp_path, resume=True)
    assert contents(tmp_path) == before


def test_other_threads_keep_the_bits_and_another_device_says_that_they_may_differ(
    tmp_path, monkeypatch, capsys
):
    after_batches(monkeypatch, 2, interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(out=tmp_path, threads=1, **RECIPE)
    assert_resumes_to_the_same(tmp_path, threads=3)
    assert "may differ" not in capsys.readouterr().err
    if dl.get_device() != "numpy":
        fit(out=tmp_path, resume=True, device="numpy", **RECIPE)
        assert "is now numpy (plain NumPy), so the last bits" in capsys.readouterr().err


class Fuse(nn.Module):
    """Gives infinity once `blown` is set."""

    def __init__(self):
        self.blown = nn.Buffer.of(0.0)

    def forward(self, x):
        return x / (1 - self.blown)


def test_divergence_names_the_layer_and_keeps_the_checkpoint(host_device, tmp_path, monkeypatch):
    def build():
        first, rest = small_model()[:2], small_model()[2:]
        return nn.Sequential(first, nn.Sequential(Fuse()), rest)

    model, at_the_fault = build(), {}
    after_batches(
        monkeypatch, 6, lambda: (model[1][0].blown.assign(1.0), at_the_fault.update(weights(model)))
    )
    cause = r"epoch 2: at batch 3 of 4, layer 1\.0 \(Fuse\) was the first.*last good checkpoint"
    with pytest.raises(dl.DivergedError, match=cause):
        fit(model, out=tmp_path)
    assert weights(model) == at_the_fault
    assert len(metrics(tmp_path)) == 1
    assert dl.load(tmp_path / "checkpoint.safetensors", build())[1][0].blown.item() == 0


def test_weights_that_turn_non_finite_in_the_last_step_are_not_saved(tmp_path, monkeypatch):
    model = small_model()
    after_batches(monkeypatch, 8, lambda: model[4].bias.assign(np.full(3, np.nan, np.float32)))
    with pytest.raises(dl.DivergedError, match=r"layer 4 \(Linear\)"):
        fit(model, out=tmp_path, checkpoint_minutes=0)
    assert np.isfinite(dl.load(tmp_path / "checkpoint.safetensors")[4].bias.numpy()).all()
