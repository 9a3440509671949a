import gc
import weakref

import numpy as np
import pytest
from PIL import Image

import dlcore as dl
from dlcore import nn
from dlcore.core import context
from dlcore.trainer.adapt import look_at
from dlcore.trainer.step import Stepper
from tests.trainer.helpers import bars, fit, metrics, photo_folder, small_model, task, weights

PLAIN_SGD = {"optimizer": "sgd", "schedule": "constant", "lr": 0.1, "weight_decay": 0}


@pytest.fixture
def reference():
    dl.set_device("numpy")


def arrays(model):
    return np.concatenate([parameter.numpy().ravel() for parameter in model.parameters()])


def test_it_learns_on_every_device(device):
    history = fit(epochs=6, lr=0.03)
    assert history["epoch"] == [1, 2, 3, 4, 5, 6]
    assert history[-1]["val_top1"] == 1
    assert history[-1]["train_loss"] < history[0]["train_loss"] / 2


def test_it_equals_a_loop_written_by_hand(reference):
    history = fit(small_model(dropout=0), batch_size=56, epochs=3, clip_norm=0.5, **PLAIN_SGD)
    (images, labels), (val_images, val_labels) = task()
    model, losses = small_model(dropout=0), []
    optimizer = dl.optim.SGD(model.parameters(), 0.1, 0.9, nesterov=True)
    for _ in range(3):
        with dl.training():
            loss = dl.losses.cross_entropy(model(np.float32(images / 255)), labels)
            optimizer.update(dl.optim.clip_grad_norm(dl.grad(loss, model.parameters()), 0.5))
        losses.append(loss.item())
    np.testing.assert_allclose(arrays(history.model), arrays(model), atol=1e-5)
    np.testing.assert_allclose(history["train_loss"], losses, rtol=1e-5)
    val_loss = dl.losses.cross_entropy(model(np.float32(val_images / 255)), val_labels)
    assert history[-1]["val_loss"] == pytest.approx(val_loss.item(), rel=1e-5)


def test_the_filling_of_the_last_batch_counts_for_nothing(reference):
    history = fit(small_model(dropout=0), lr=0, epochs=1)
    whole = dl.evaluate(history.model, dl.data.load(task()).train, batch_size=56)
    assert history[0]["train_loss"] == pytest.approx(whole["loss"], rel=1e-5)


@pytest.mark.parametrize(("size", "accumulate"), [(8, 4), (16, 2)])
def test_accumulating_equals_a_larger_batch(host_device, size, accumulate):
    options = PLAIN_SGD | {"schedule": "cosine", "shift": 0.1}
    large = fit(small_model(dropout=0), batch_size=32, **options)
    small = fit(small_model(dropout=0), batch_size=size, accumulate=accumulate, **options)
    np.testing.assert_allclose(arrays(small.model), arrays(large.model), atol=1e-5)


def test_one_sample_over_a_batch_with_batch_norm(host_device):
    model = nn.Sequential(nn.Flatten(), nn.Linear(80, 12), nn.BatchNorm1d(12), nn.Linear(12, 3))
    assert len(fit(model, task(17))) == 2
    assert all(np.isfinite(tensor.numpy()).all() for tensor in model.state().values())
    assert model[2].running_mean.numpy().any()


def test_streaming_gives_the_same_bits(monkeypatch):
    resident = fit(shift=0.1)
    monkeypatch.setattr(context.backend(), "resident_bytes", 0)
    monkeypatch.setattr("dlcore.data.batches.WINDOW_BYTES", 3 * 16 * 80)
    streamed = fit(shift=0.1)
    assert weights(streamed.model) == weights(resident.model)
    assert streamed["val_loss"] == resident["val_loss"]
    assert streamed[0]["data_wait"] > 0 == resident[0]["data_wait"]


def test_one_loader_thread_gives_the_batches_of_four(reference, tmp_path, monkeypatch):
    step, seen = Stepper.step, {1: [], 4: []}

    def noting(self, rows, samples, lr):
        seen[dl.get_threads()].append(self.images(dl.tensor(rows), dl.tensor(samples)).numpy())
        step(self, rows, samples, lr)

    monkeypatch.setattr(Stepper, "step", noting)
    monkeypatch.setattr(context.backend(), "resident_bytes", 0)
    for threads in seen:
        fit("mlp", photo_folder(tmp_path / str(threads)), threads=threads, image_size=8)
    assert len(seen[1]) == 4
    np.testing.assert_array_equal(seen[1], seen[4])


def test_the_seed_decides_the_run(reference):
    def run(global_seed, **options):
        model = small_model()
        dl.seed(global_seed)
        return weights(fit(model, **options).model)

    assert run(1, seed=5) == run(2, seed=5) != run(1, seed=6)
    assert run(1, seed=None) == run(1, seed=None) != run(2, seed=None)


def test_early_stopping_keeps_the_best_epoch(reference, tmp_path):
    (images, labels), val = task()
    data = (images, np.random.default_rng(0).permutation(labels)), val
    history = fit(data=data, epochs=60, early_stopping=3, out=tmp_path, **PLAIN_SGD)
    losses = history["val_loss"]
    assert len(losses) == np.argmin(losses) + 4 < 60
    assert dl.evaluate(history.model, data)["loss"] == pytest.approx(min(losses), rel=1e-5)
    assert weights(dl.load(tmp_path)) == weights(history.model)
    again = fit(data=data, epochs=60, early_stopping=3, out=tmp_path, resume=True, **PLAIN_SGD)
    assert again == history == metrics(tmp_path)
    assert weights(again.model) == weights(history.model) == weights(dl.load(tmp_path))


def test_early_stopping_does_not_watch_a_test_set(reference, capsys):
    options = {"per_class": 20, "epochs": 40, "early_stopping": 2, "verbose": True}
    history = fit("mlp", "mnist-sample", image_size=7, **options | PLAIN_SGD)
    assert len(history) == np.argmin(history["holdout_loss"]) + 3
    assert "early stopping watches 20 training images" in capsys.readouterr().out


def test_photos_are_cropped_flipped_and_predicted_as_validated(reference, tmp_path, capsys):
    folder = photo_folder(tmp_path / "photos")
    history = fit("lenet5", folder, epochs=8, verbose=True, normalize=True, lr=0.003)
    assert "crop 0.6, flip" in capsys.readouterr().out
    assert history[-1]["val_top1"] == 1
    found = dl.predict(history.model, dl.data.load(folder).val.names)
    assert found.labels == ["blue", "red"]
    loss = -np.log(found.probabilities.diagonal()).mean()
    assert loss == pytest.approx(history[-1]["val_loss"], abs=1e-5)
    assert dl.predict(history.model, dl.data.read_image(folder / "red/3.png")).labels == ["red"]


def test_small_grey_files_are_not_mirrored(reference, tmp_path, capsys):
    for number, (image, label) in enumerate(zip(*bars(30))):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        Image.fromarray(image[..., 0]).save(tmp_path / str(label) / f"{number}.png")
    fit(data=tmp_path, verbose=True)
    shown = capsys.readouterr().out
    assert "8 x 10 x 1" in shown and "flip" not in shown


def test_floats_are_used_as_they_are_and_scales_are_never_mixed(reference):
    (images, labels), _ = task()
    on_pixels, on_unit = fit(data=(images, labels)), fit(data=(images / 255, labels))
    np.testing.assert_allclose(arrays(on_unit.model), arrays(on_pixels.model), atol=1e-4)
    assert (
        dl.predict(on_unit.model, images).labels == dl.predict(on_pixels.model, images / 255).labels
    )
    with pytest.raises(dl.InputError, match="trained on 8-bit pixels"):
        dl.predict(on_pixels.model, images * 1.0)
    with pytest.raises(dl.InputError, match="cannot take 8-bit pixels"):
        dl.predict(fit(data=(images / 50 - 2, labels)).model, images)


@pytest.mark.parametrize(("trained", "given"), [(1, 255), (255, 1), (1, -2)])
def test_floats_on_another_scale_than_in_training_are_refused(reference, trained, given):
    (images, labels), (others, other_labels) = task()
    data = images / 255 * trained, labels
    model = fit(data=data).model
    assert len(dl.predict(model, others / 255 * trained).labels) == len(others)
    with pytest.raises(dl.InputError, match="scaled in the same way"):
        dl.predict(model, others / 255 * given)
    with pytest.raises(dl.InputError, match="scaled in the same way"):
        fit(data=(data, (others / 255 * given, other_labels)))


def test_a_model_that_was_never_fitted_takes_any_scale(reference):
    images, _ = bars(4)
    for inputs in (images, images * -3.0):
        assert len(dl.predict(small_model(), inputs).labels) == 4


@pytest.mark.parametrize(("white", "mean"), [(255, 80), (1, 0)])
def test_a_recipe_normalises_floats_that_were_not_scaled(reference, white, mean):
    images, labels = bars(16)
    model = fit("mlp", (images / 255 * white, labels), epochs=1).model
    assert model.preprocessing.mean == pytest.approx((mean,), rel=0.1)


def test_predicting_inverted_images_gets_a_note(reference):
    (images, labels), _ = task()
    model = fit(data=(images // 2, labels)).model
    assert not dl.predict(model, images // 2).notes
    assert "invert the images" in dl.predict(model, 255 - images // 2).notes[0]


@pytest.mark.parametrize(("classes", "is_photos"), [("0123456789", False), ("01", True)])
def test_large_scans_of_digits_are_not_mirrored(tmp_path, classes, is_photos):
    for name in classes:
        (tmp_path / name).mkdir()
        Image.new("L", (90, 100), 200).save(tmp_path / name / "a.png")
    assert look_at(dl.data.load(tmp_path).train).is_photos == is_photos


def test_numbered_classes_keep_their_outputs(reference):
    images, labels = bars(60)
    images, labels = images[labels > 0], labels[labels > 0]
    model = fit(data=(images, labels), epochs=8, lr=0.03).model
    assert model(np.float32(images / 255)).argmax(1).tolist() == labels.tolist()


def test_a_stray_label_does_not_renumber_the_others(reference):
    images, labels = bars(60)
    labels[7] = -1
    with pytest.raises(dl.InputError, match=r"label is out of range.*from -1 to 2"):
        fit(nn.Sequential(nn.Flatten(), nn.Linear(80, 10)), (images, labels))


def test_evaluation_matches_classes_by_name(reference):
    images, labels = bars(60)
    names = np.array(["cat", "dog", "emu"])[labels]
    model = fit(data=(images, names), epochs=8, lr=0.03).model
    assert dl.evaluate(model, (images, names))["count"] == 6  # what it was not trained on
    scores = dl.evaluate(model, (images[labels > 0], names[labels > 0]))
    assert (scores["top1"], scores["count"]) == (1, 40)
    with pytest.raises(dl.InputError, match="does not know the class '0'"):
        dl.evaluate(model, (images, labels))


def test_top1_and_top5_count_ranks_and_ties_earn_nothing(reference):
    logits = np.random.default_rng(0).permuted(np.tile(np.arange(9.0), (90, 1)), axis=1)
    labels = np.arange(90) % 9
    own = logits[np.arange(90), labels]
    scores = dl.evaluate(nn.Flatten(), (logits, labels), batch_size=2)
    assert (scores["top1"], scores["top5"]) == ((own == 8).mean(), (own >= 4).mean())
    tied = dl.evaluate(nn.Flatten(), (logits * 0, labels))
    assert (tied["top1"], tied["top5"]) == (1 / 9, 5 / 9)


def test_ten_crop_averages_probabilities_so_mirroring_changes_nothing():
    images, model = bars(16)[0], small_model()
    ten = [dl.predict(model, x, ten_crop=True).probabilities for x in (images, images[:, :, ::-1])]
    np.testing.assert_allclose(ten[0], ten[1], atol=1e-5)
    np.testing.assert_allclose(ten[0].sum(axis=1), 1, atol=1e-5)
    assert abs(ten[0] - dl.predict(model, images).probabilities).max() > 0.01


def test_predicting_twice_with_dropout_gives_the_same():
    model, images = small_model(), bars(16)[0]
    with dl.training():
        first = dl.predict(model, images).probabilities
    np.testing.assert_array_equal(dl.predict(model, images).probabilities, first)


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        (lambda: [nn.Flatten(), nn.Linear(80, 2)], "from 0 to 2, but the model has 2 outputs"),
        (lambda: [nn.Flatten(), nn.Linear(64, 3)], r"cannot take \(batch, 8, 10, 1\).*Linear"),
        (lambda: [nn.Conv2d(1, 3, 3)], r"must give \(batch, classes\)"),
        (lambda: [nn.Flatten()], "no parameters"),
    ],
)
def test_a_model_that_does_not_suit_the_data_is_refused(reference, tmp_path, layers, cause):
    with pytest.raises(dl.InputError, match=cause):
        fit(nn.Sequential(*layers()), out=tmp_path / "a" / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("offered", "chosen"),
    [(("fp32",), "fp32"), (("fp32", "fp16"), "fp16"), (("fp32", "fp16", "bf16"), "bf16")],
)
def test_the_fastest_precision_is_named_and_lasts_for_the_run(
    reference, monkeypatch, capsys, offered, chosen
):
    monkeypatch.setattr(context.backend(), "precisions", offered)
    fit(precision="fastest", verbose=True, epochs=1)
    assert f"precision {chosen}, the fastest" in capsys.readouterr().out
    assert context.backend().precision == "fp32"


def test_out_of_memory_suggests_a_batch_size_and_frees_the_run(reference, tmp_path, monkeypatch):
    step, steppers = Stepper.step, []

    def cramped(self, *arguments):
        steppers.append(weakref.ref(self))
        if self.batches.size > 8:
            raise MemoryError("the GPU is full")
        step(self, *arguments)

    monkeypatch.setattr(Stepper, "step", cramped)
    model = small_model()
    gc.disable()
    try:
        with pytest.raises(dl.DeviceError, match="batch_size=8") as kept_by_the_notebook:
            fit(model, out=tmp_path)
    finally:
        gc.enable()
    assert kept_by_the_notebook.tb and steppers[0]() is None
    assert len(fit(model, batch_size=8, out=tmp_path)) == 2


@pytest.mark.parametrize("options", [{}, {"batch_size": 16}])
def test_the_default_recipe_survives_a_short_run(options):
    assert dl.fit("lenet5", "mnist-sample", epochs=1, verbose=False, **options)[0]["val_top1"] > 0.9


def test_one_image_gets_one_prediction_in_any_form(reference):
    images, labels = bars(12)
    images = np.tile(images, (1, 2, 2, 1))[:, :, :16]
    model = fit("mlp", (images, labels), image_size=16).model
    wanted = dl.predict(model, images).probabilities
    grey = images[0, ..., 0]
    for one in (grey, images[0], dl.tensor(grey), Image.fromarray(grey).convert("RGBA")):
        np.testing.assert_allclose(dl.predict(model, one).probabilities, wanted[:1], atol=1e-4)
    np.testing.assert_allclose(dl.predict(model, images.reshape(12, -1)).probabilities, wanted)
    with pytest.raises(dl.InputError, match="one image or many"):
        dl.predict(model, np.zeros((64, 64), np.uint8))


def test_scores_count_no_nan_as_right_and_survive_a_probability_of_zero(host_device):
    model, data = small_model(), (np.zeros((5, 8, 10), np.uint8), np.array([0, 0, 0, 0, 2]))
    model[4].bias.assign(np.array([0, -np.inf, 0], np.float32))
    for ten_crop in (False, True):
        scores = dl.evaluate(model, data, batch_size=3, ten_crop=ten_crop)
        assert scores == pytest.approx({"loss": np.log(2), "top1": 0.8, "top5": 1, "count": 5})
    model[4].bias.assign(np.full(3, np.nan, np.float32))
    assert dl.evaluate(model, data, batch_size=3)["top5"] == 0
