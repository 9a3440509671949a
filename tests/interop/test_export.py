"""Exported files, run by onnxruntime and compared with dlcore."""

import json

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.cli import main
from dlcore.ops.formulas import FORMULAS
from tests.layers.helpers import disturbed, leaves, normal
from tests.layers.test_layers import LAYERS, Unpooled
from tests.trainer.helpers import bars, fit, small_model

onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.extras
IMAGES = normal((5, 6, 7, 3))


@pytest.fixture(autouse=True)
def on_the_reference():
    dl.set_device("numpy")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def served(path, inputs):
    session = runtime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: inputs})


def assert_agrees(path, inputs, expected):
    onnx.checker.check_model(path, full_check=True)
    for found, wanted in zip(served(path, inputs), leaves(expected), strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        wanted = wanted.numpy().astype(float)
        assert np.abs(found - wanted).max() <= 1e-4 * np.abs(wanted).max()


@pytest.mark.parametrize("name", dl.models.CATALOGUE)
def test_every_built_in_model(name, path):
    entry = dl.models.CATALOGUE[name]
    side = min(entry.image_size, 70)  # benchmarks/shipping.py checks them at full size
    model = dl.models.create(name, classes=7, image_size=side)
    dl.export(model, path)
    images = np.random.default_rng(1).integers(0, 256, (2, side, side, entry.channels), np.uint8)
    assert_agrees(path, images, model(images / np.float32(255)))


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "unpool"])
def test_the_classic_layers(name, path):
    build, example = LAYERS[name]
    layer, inputs = disturbed(build()), np.concatenate([example, example[::-1], example])
    if name in ("rnn", "lstm"):  # time comes first by default
        layer = nn.Sequential(lambda x: x.transpose(1, 0, 2), layer)
    taken = dl.export(layer, path, example=example).input
    assert_agrees(path, inputs.astype(taken.dtype), layer(inputs))


def pooled(x):
    """A value that the file holds as NCHW."""
    return dl.max_pool2d(x, 2, 1)


FORWARDS = {
    "pool with ceil and dilation": lambda x: dl.max_pool2d(x, 2, 3, 1, 3, ceil_mode=True),
    "padded mean": lambda x: dl.avg_pool2d(x, 3, 2, 1, True, count_include_pad=False),
    "adaptive mean": lambda x: dl.adaptive_avg_pool2d(x, (4, 9)),
    "same padding": lambda x: dl.conv2d(x, normal((2, 4, 1, 6)), padding="same", groups=3),
    "transposed": lambda x: dl.conv_transpose2d(x, normal((2, 3, 2, 3)), None, 2, 1, 2, 3, 3),
    "response norm": lambda x: (nn.LocalResponseNorm(3, 1)(x), nn.LocalResponseNorm(5)(pooled(x))),
    "branches": lambda x: tuple(dl.concatenate([pooled(x), x[:, 1:, 1:]], i) for i in range(4)),
    "gate": lambda x: pooled(x) * dl.sigmoid(pooled(x).mean((1, 2), keepdims=True)) - x[0, 0, 0],
    "reductions": lambda x: (pooled(x).max((0, 3)), x.min(), pooled(x).var(3), x.argmax(2)),
    "slices": lambda x: (x[::-1, ::-2, 1], x[-1], dl.pad(x, [(1, 2), (0, 0), (3, 0), (0, 1)])),
    "batch as a number": lambda x: x[:, 0, 0, 0] * dl.arange(len(x)) + x.mean() / len(x),
    "batch twice": lambda x: (x[:, None, 0, 0] - x[None, :, 0, 1]).reshape(len(x), len(x), 3, 1),
    "arithmetic": lambda x: dl.sin(x) / dl.exp(dl.cos(-x)) + dl.log(abs(x) ** 1.5) * dl.floor(x),
    "limits": lambda x: dl.clip(dl.maximum(x, 0.1) - dl.minimum(x, 0), 0.2, 1),
    "logic": lambda x: ((x < 0) ^ (x >= 1) | ~(x != 2) & (x == x), ~(x * 9).astype("int32") & 6),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_your_own_forward(name, path):
    model = nn.Sequential(FORWARDS[name])
    dl.export(model, path, example=IMAGES[:1])
    assert_agrees(path, IMAGES, model(IMAGES))


def test_every_formula_of_a_forward_pass_has_an_operator():
    from dlcore.interop.onnx_ops import POINTWISE

    assert FORMULAS.keys() - POINTWISE.keys() == {"relu_grad", "hash", "unit"}


def test_the_command_ships_what_predict_computes(tmp_path, path, capsys):
    dl.set_device("cpu")
    (images, labels), names = bars(56), np.array(["top", 'ü "=', "bottom"])
    model = fit(data=(images, names[labels]), normalize=True, out=tmp_path / "run").model
    assert main(["export", str(tmp_path / "run"), str(path)]) == 0
    assert "uint8, batch x 8 x 10 x 1" in capsys.readouterr().out
    proto = onnx.load(path)
    about = {entry.key: json.loads(entry.value) for entry in proto.metadata_props}
    assert (about["class_names"], proto.opset_import[0].version) == (sorted(names), 22)
    found = dl.softmax(served(path, images)[0]).numpy()
    np.testing.assert_allclose(found, dl.predict(model, images).probabilities, atol=1e-5)


def test_a_model_of_scaled_floats_takes_floats(path):
    images, labels = bars(56)
    floats = images.astype("float32") - 100
    model = fit(data=(floats, labels), normalize=True).model
    assert dl.export(model, path).input.dtype == "float32"
    found = dl.softmax(served(path, floats)[0]).numpy()
    np.testing.assert_allclose(found, dl.predict(model, floats).probabilities, atol=1e-5)


def test_dropout_is_off_even_inside_training(path):
    model, images = small_model(dropout=0.9), bars(4)[0]
    with dl.training():
        dl.export(model, path, example=images)
    assert_agrees(path, images, model(images / np.float32(255)))


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (Unpooled(), "indices"),
        (lambda x: x + dl.rand(x.shape), "random"),
        (lambda x: x + np.random.default_rng().random(3, "float32"), "random"),
        (lambda x: dl.stack(list(x)), "batch size"),
        (lambda x: x * (1 / len(x)), "batch size"),
        (lambda x: x * 2 if len(x) == 1 else x, "differ"),
        (lambda x: dl.log(x), "NaN"),
        (lambda x: None, "no tensor"),
    ],
)
def test_what_would_be_wrong_is_not_written(forward, words, path):
    path.write_text("the earlier file")
    with pytest.raises(dl.InputError, match=words):
        dl.export(nn.Sequential(forward), path, example=IMAGES)
    assert path.read_text() == "the earlier file"


def test_bad_arguments(tmp_path, path):
    with pytest.raises(dl.InputError, match="example="):
        dl.export(small_model(), path)
    with pytest.raises(dl.InputError, match=r"end with \.onnx"):
        dl.export(small_model(), tmp_path / "model.safetensors")
