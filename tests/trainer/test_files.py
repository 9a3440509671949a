"""Model files."""

import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import dlcore as dl
from dlcore import nn
from dlcore.trainer import architecture, tensorfile
from tests.layers.test_layers import LAYERS as CLASSIC_LAYERS
from tests.trainer.helpers import bars, fit, small_model, weights


@pytest.fixture(autouse=True)
def on_the_reference():
    dl.set_device("numpy")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


class Own(nn.Module):
    def __init__(self, width=3):
        self.dense = nn.Linear(80, width)

    def forward(self, x):
        return self.dense(x.reshape(len(x), -1))


def test_every_built_in_layer_is_rebuilt(path):
    model = nn.Sequential(
        nn.Conv2d(1, 4, (3, 2), padding="same", bias=False), nn.BatchNorm2d(4, 1e-3), nn.ReLU(),
        nn.Conv2d(4, np.int64(6), 2, (1, 2), (2, 1), 2, groups=2), nn.LocalResponseNorm(3, k=2),
        nn.Sequential(nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.AvgPool2d(2, 1, 1), nn.Tanh()),
        nn.AdaptiveAvgPool2d((2, 3)), nn.Flatten(), nn.Dropout(0.3), nn.Linear(36, 5),
        nn.BatchNorm1d(5, affine=False), nn.Residual(nn.Sigmoid(), nn.Linear(5, 5)),
        nn.Linear(5, 3, bias=False),
    )  # fmt: skip
    others = [build() for build, _ in CLASSIC_LAYERS.values()]  # which have a test like this one
    tested = {type(x).__name__ for own in (model, *others) for x in own.named_modules().values()}
    assert architecture.LAYERS.keys() - tested == {"MaxUnpool2d", "RBM"}  # no part of a Sequential
    fit(model, normalize=True)
    dl.save(model, path)
    loaded, images = dl.load(path), bars(5)[0]
    assert weights(loaded) == weights(model)
    assert (loaded.class_names, loaded.preprocessing) == (model.class_names, model.preprocessing)
    found, wanted = dl.predict(loaded, images), dl.predict(model, images)
    np.testing.assert_array_equal(found.probabilities, wanted.probabilities)


def test_a_file_of_format_1_still_predicts():
    """The file is `small_model`, trained on `bars` with named classes and `normalize`."""
    found = dl.predict(Path(__file__).with_name("format1.safetensors"), bars(3, seed=5)[0])
    assert found.labels == ["top", "middle", "bottom"]
    np.testing.assert_allclose(
        found.probabilities.max(axis=1), [0.99562, 0.98946, 0.93014], atol=1e-4
    )


def test_loading_draws_no_random_numbers(path):
    dl.save(small_model(), path)
    dl.seed(1)
    wanted = weights(Own())
    dl.seed(1)
    dl.load(path)
    assert weights(Own()) == wanted


def shared():
    layer = nn.Linear(3, 3)
    return nn.Sequential(layer, layer)


@pytest.mark.parametrize("build", [Own, shared, lambda: nn.Sequential(nn.Linear(2, 3), dl.relu)])
def test_a_model_that_needs_its_code_loads_into_one_built_by_it(path, build):
    model = build()
    dl.save(model, path)
    with pytest.raises(dl.InputError, match=r"dl\.load\(path, model\)"):
        dl.load(path)
    assert weights(dl.load(path, build())) == weights(model)


def test_weights_of_another_model_change_nothing(path):
    dl.save(Own(4), path)
    model = Own()
    before = weights(model)
    with pytest.raises(dl.InputError, match=r"dense.weight is \(80, 4\) in the file but \(80, 3\)"):
        dl.load(path, model)
    assert weights(model) == before


def test_a_transposed_array_is_saved_in_c_order(path):
    arrays = {"turned": np.arange(6.0).reshape(2, 3).T, "one": np.array(7, np.int32)}
    tensorfile.write(path, arrays, {})
    for found in (load_file(path), tensorfile.read(path)[0]):
        assert {k: v.tolist() for k, v in found.items()} == {
            "turned": [[0, 3], [1, 4], [2, 5]],
            "one": 7,
        }


@settings(max_examples=300)
@given(st.data())
def test_any_flipped_bit_or_cut_is_refused(path, data):
    dl.save(nn.Sequential(nn.Linear(5, 7)), path)
    content = bytearray(path.read_bytes())
    place = data.draw(st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        del content[place:]
    else:
        content[place] ^= 1 << data.draw(st.integers(0, 7))
    path.write_bytes(content)
    with pytest.raises(dl.InputError, match=r"model\.safetensors"):
        dl.load(path)


@pytest.mark.parametrize(
    ("layer", "options", "cause"),
    [
        ("Linear", {"in_features": 40_000, "out_features": 40_000}, "claim more weights"),
        ("BatchNorm1d", {"num_features": 2**30}, "claim more weights"),
        ("Lambda", {}, "no layer 'Lambda'"),
        ("Dropout", {"chance": 0.5}, "cannot rebuild"),
    ],
)
def test_layers_that_do_not_match_the_file_are_refused_unbuilt(path, layer, options, cause):
    about = {"architecture": {"layer": layer, "settings": options}}
    tensorfile.write(path, {"weight": np.zeros(4, np.float32)}, about)
    with pytest.raises(dl.InputError, match=cause):
        dl.load(path)


def test_other_files_say_what_to_do(path, tmp_path):
    with pytest.raises(dl.InputError, match="there is no model file"):
        dl.load(tmp_path)
    save_file({"weight": np.zeros(3)}, path)
    with pytest.raises(dl.InputError, match="not written by dlcore"):
        dl.load(path)
    tensorfile.write(path, {}, {"format": 2})
    with pytest.raises(dl.InputError, match=r"format 2.*upgrade"):
        dl.load(path)
    (tmp_path / "model.pt").write_bytes(b"PK\x03\x04" + bytes(40))
    with pytest.raises(dl.InputError, match=r"will not open it.*convert it"):
        dl.load(tmp_path / "model.pt")


def test_saving_where_it_cannot_names_the_place(tmp_path):
    with pytest.raises(dl.InputError, match="is a folder"):
        dl.save(small_model(), tmp_path)
    with pytest.raises(dl.InputError, match=r"cannot write .*missing"):
        dl.save(small_model(), tmp_path / "missing" / "model.safetensors")
    with pytest.raises(dl.InputError, match="model must come first"):
        dl.save("model.safetensors", small_model())


def test_a_saved_file_has_ordinary_permissions(path, tmp_path):
    dl.save(small_model(), path)
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    assert sorted(os.listdir(tmp_path)) == ["model.safetensors", "plain"]  # noqa: PTH208
