"""Callbacks, TensorBoard, and the size of updates."""

import sys

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.trainer.updates import measuring
from tests.trainer.helpers import fit, metrics, small_model, weights


class Notes(dl.Callback):
    def __init__(self):
        self.progress, self.ended = [], []

    def on_progress(self, epochs, loss):
        self.progress.append((epochs, loss))

    def on_end(self, history):
        self.ended.append(len(history))


def test_callbacks_see_the_run_and_leave_it_as_it_is():
    notes, scores = Notes(), []
    images = np.zeros((3, 8, 10, 1), np.uint8)

    def look(history):
        scores.append((len(history), dl.predict(history.model, images).labels))
        return "anything but True goes on"

    history = fit(callbacks=[notes, look])
    assert [epoch for epoch, _ in scores] == [1, 2] and notes.ended == [2]
    assert {(1, history[0]["train_loss"]), (2, history[1]["train_loss"])} <= set(notes.progress)
    assert weights(history.model) == weights(fit().model)


def test_a_callback_ends_a_run_that_can_then_resume(tmp_path):
    assert len(fit(epochs=3, out=tmp_path, callbacks=lambda history: len(history) == 2)) == 2
    resumed = fit(epochs=3, out=tmp_path, resume=True)
    assert weights(resumed.model) == weights(fit(epochs=3).model)


def test_an_error_in_a_callback_loses_no_epoch(tmp_path):
    notes = Notes()
    with pytest.raises(ZeroDivisionError):
        fit(out=tmp_path, callbacks=[lambda history: 1 / 0, notes])
    assert len(metrics(tmp_path)) == 1 and notes.ended == [1]


@pytest.mark.parametrize("wrong", [Notes, "early_stopping", [3]])
def test_what_is_no_callback_is_refused(wrong):
    with pytest.raises(dl.InputError, match="functions or instances"):
        fit(callbacks=wrong)


def test_update_ratios_are_those_of_one_update():
    model = small_model()
    before = {name: t.numpy() for name, t in model.state().items() if t.ndim == 2}
    (line,) = fit(model, epochs=1, batch_size=56, schedule="constant")
    norm = np.linalg.norm
    exact = {name: norm(model.state()[name].numpy() - w) / norm(w) for name, w in before.items()}
    assert line["update_ratios"] == pytest.approx(exact, rel=5e-3)


def test_a_large_weight_is_sampled_over_all_its_units(device):
    layer, ratios = nn.Linear(1024, 64), {}
    layer.weight.assign(np.ones((1024, 64)))
    with measuring(layer, layer.parameters(), ratios):
        layer.weight.assign(np.ones((1024, 64)) + (np.arange(64) == 5))
    assert ratios == {"weight": pytest.approx(1 / 8, rel=0.05)}


@pytest.mark.extras
def test_tensorboard_reads_what_was_logged(tmp_path):
    pytest.importorskip("tensorboardX")
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    history = fit(tensorboard=tmp_path)
    log = reader.EventAccumulator(str(tmp_path)).Reload()
    assert [event.step for event in log.Scalars("val_loss")] == [1, 2]
    assert [event.value for event in log.Scalars("val_loss")] == pytest.approx(history["val_loss"])
    assert "update_ratio/1.weight" in log.Tags()["scalars"]


def test_without_the_extra_tensorboard_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(dl.InputError, match=r"\[tensorboard\]"):
        fit(tensorboard=tmp_path / "log", out=tmp_path / "run")
    assert not list(tmp_path.iterdir())
