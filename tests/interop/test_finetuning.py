"""Pretrained weights, a frozen body, and what is refused."""

import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import dlcore as dl
from dlcore import nn
from dlcore.cli import main
from dlcore.interop.pytorch import TORCHVISION
from tests.interop.helpers import PHOTOS, hub_weights, needs_shared
from tests.layers.helpers import normal
from tests.trainer.helpers import bars, fit, photo_folder, weights


@pytest.fixture(autouse=True)
def on_the_reference():
    dl.set_device("numpy")


def changed(before, model):
    return {name for name, values in weights(model).items() if values != before[name]}


@pytest.mark.extras
@needs_shared
def test_resnet18_names_most_photos():
    hub_weights()
    dl.set_device("cpu")
    found = dl.predict(dl.models.create("resnet18", pretrained=True), PHOTOS, batch_size=6)
    endings = [f"_{label.replace(' ', '_')}.JPEG" for label in found.labels]
    assert sum(map(str.endswith, found.names, endings)) >= 24  # of 30


def test_a_saved_resnet18_loads_from_its_file_alone(tmp_path):
    model, images = dl.models.create("resnet18", classes=3), normal((1, 9, 8, 3))
    dl.save(model, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(dl.load(tmp_path)(images), model(images))


def test_a_residual_does_not_broadcast():
    with pytest.raises(dl.InputError, match="shortcut"):
        nn.Residual(nn.Linear(3, 1))(normal((2, 3)))


class HeadFirst(nn.Module):
    def __init__(self):
        self.head = nn.Linear(12, 3)
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(80, 12), nn.BatchNorm1d(12))

    def forward(self, x):
        return self.head(self.body(x))


def test_freeze_fixes_all_but_the_last_layer_to_run_and_only_for_that_run(host_device):
    model = HeadFirst()
    before = weights(model)
    fit(model, freeze=True)
    assert changed(before, model) == {"head.weight", "head.bias"}
    fit(model)
    assert changed(before, model) == before.keys()


def in_pytorchs_layout(array):
    return (array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T).copy()


def test_the_command_fine_tunes_a_file_and_resumes_elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = dl.models.create("resnet18")
    theirs = {
        name.replace(ours, prefix, 1): in_pytorchs_layout(x.numpy())
        for prefix, ours in TORCHVISION["resnet18"].items()
        for name, x in source.state().items()
        if name.startswith(f"{ours}.")
    }
    save_file(theirs, "theirs.safetensors")
    flags = "--model resnet18 --pretrained theirs.safetensors --freeze --image-size 8 --epochs 1"
    data = photo_folder(tmp_path / "photos")
    assert main(["train", *flags.split(), "--data", str(data), "--out", "run"]) == 0
    model = dl.load("run")
    assert changed(weights(source), model) == {"22.weight", "22.bias"}
    assert (model.class_names, model.preprocessing.mean[0]) == (("blue", "red"), 0.485)
    monkeypatch.chdir(data)
    assert main(["train", "--resume", "--out", "../run"]) == 0


def test_an_earlier_run_keeps_its_head_only_for_the_same_classes(tmp_path):
    images, labels = bars(32)
    first = fit("mlp", (images, labels), out=tmp_path).model
    again = fit("mlp", (images, labels), pretrained=tmp_path, lr=0).model
    assert not changed(weights(first), again)
    other = fit("mlp", (images, labels % 2), pretrained=tmp_path, lr=0).model
    assert changed(weights(first), other) == {"9.weight", "9.bias"}
    assert other.class_names == ("0", "1")
    with pytest.raises(dl.InputError, match="set the model to mlp"):
        fit("lenet5", pretrained=tmp_path)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--pretrained", "no pretrained weights for lenet5"),
        ("--model alexnet --pretrained", "torchvision's weights"),
        ("--model resnet18 --pretrained", "pip install '.[hub]'"),
        ("--model resnet18 --freeze", "set pretrained"),
        ("--model resnet18 --pretrained absent.safetensors", "no file"),
        ("--model resnet18 --pretrained model.pth", "save_file"),
    ],
)
def test_the_command_refuses(flags, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    (tmp_path / "model.pth").write_bytes(b"PK\3\4 and a pickle")
    assert main(["train", *flags.split()]) == 1
    assert words in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ([nn.Flatten(), lambda x: x[:, :12]], r"transpose\(0, 3, 1, 2\)"),
        ([lambda x: x.mean((1, 2)).reshape(-1, 2, 2, 3), nn.MaxPool2d(1)], "0, 2, 3, 1"),
    ],
)
def test_an_order_that_cannot_be_followed_is_refused(layers, words):
    model = nn.Sequential(nn.Sequential(*layers), nn.Flatten(), nn.Linear(12, 2, bias=False))
    with pytest.raises(dl.InputError, match=words):
        dl.interop.load_pytorch(model, {"2.weight": normal((2, 12))}, example=normal((1, 2, 3, 12)))


def test_weights_that_do_not_fit_change_nothing(tmp_path):
    model = nn.Linear(3, 3)
    before, fitting = weights(model), {"weight": normal((3, 3)), "bias": normal(3)}
    dl.save(model, tmp_path / "ours.safetensors")
    for source, words in [
        ({"weight": fitting["weight"]}, "lack bias"),
        (fitting | {"scale": normal(3)}, "has no scale"),
        (fitting | {"bias": normal(4)}, r"\(4,\)"),
        (fitting, "example="),
        (tmp_path / "ours.safetensors", "dl.load"),
    ]:
        with pytest.raises(dl.InputError, match=words):
            dl.interop.load_pytorch(model, source)
    assert not changed(before, model)


@pytest.mark.parametrize("rule", [dl.optim.SGD, dl.optim.Momentum, dl.optim.AdamW])
def test_a_factor_acts_as_that_parameters_own_rate(rule):
    def moved(lr, factor=None):
        weights = [dl.tensor(normal(3)), dl.tensor(normal(3))]
        opt = rule(weights, lr, weight_decay=0.1)
        with dl.training():
            opt.lr = 0
            opt.update([normal(3, 1)] * 2)  # compiles before the factor is set
            opt.lr = lr
            opt.lr_factors.update({weights[1]: factor} if factor else {})
            opt.update([normal(3, 2)] * 2)
        return [weight.numpy() for weight in weights]

    np.testing.assert_allclose(moved(0.125, 4), [moved(0.125)[0], moved(0.5)[1]], rtol=1e-6)
