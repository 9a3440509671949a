"""The classic layers against their definitions, on every device, and through a file."""

import itertools

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from tests.conftest import use_device
from tests.layers.helpers import disturbed, leaves, normal, results_and_gradients
from tests.ops.check import assert_close

IMAGES, STEPS = normal((2, 6, 7, 3)), normal((2, 2, 3))
TABLE = [[1, 0], [1, 1], [0, 1]]


class Unpooled(nn.Module):
    def forward(self, x):
        values, indices = nn.MaxPool2d(3, 2, 1, return_indices=True)(x)
        return nn.MaxUnpool2d(3, 2, 1)(values * values, indices, x.shape)


LAYERS = {
    "conv1d": (lambda: nn.Conv1d(3, 4, 2, padding=1), STEPS),
    "transposed": (lambda: nn.ConvTranspose2d(3, 2, 3, 2, 1, 1), IMAGES),
    "local": (lambda: nn.LocallyConnected2d(3, 2, (6, 7), (2, 3), (3, 2)), IMAGES),
    "table": (lambda: nn.TableConv2d(TABLE, 3), IMAGES),
    "subsampling": (lambda: nn.Sequential(nn.Subsampling2d(3), nn.ScaledTanh()), IMAGES),
    "l2": (lambda: nn.LPPool2d(2, 2), IMAGES),
    "unpool": (Unpooled, IMAGES),
    "global contrast": (nn.GlobalContrastNorm, IMAGES),
    "local contrast": (lambda: nn.LocalContrastNorm(5), IMAGES),
    "rbf": (lambda: nn.RBF(3, 2), STEPS),
    "embedding": (lambda: nn.Embedding(4, 3), np.array([[0, 3, 3]])),
    "rnn": (lambda: nn.RNN(3, 2, bias=False), STEPS),
    "lstm": (lambda: nn.Sequential(nn.LSTM(3, 2), nn.FinalState()), STEPS),
    "ensemble": (lambda: nn.Ensemble(nn.Linear(3, 4), nn.Sequential(nn.Linear(3, 4))), STEPS),
}


@pytest.mark.parametrize("name", LAYERS)
def test_compiled_on_a_device_equals_eager_on_the_reference(name, device):
    build, x = LAYERS[name]
    layer = disturbed(build())
    found = results_and_gradients(layer, x, compiled=True)
    use_device("numpy")
    for ours, wanted in zip(found, results_and_gradients(layer, x), strict=True):
        assert_close(ours, wanted)


@pytest.mark.parametrize("name", LAYERS)
def test_gradients_match_central_differences(name):
    use_device("numpy")
    build, x = LAYERS[name]
    layer = disturbed(build())
    owners = [
        (module, key)
        for module in layer.named_modules().values()
        for key, value in vars(module).items()
        if any(value is parameter for parameter in layer.parameters())
    ]

    def function(x, *parameters):
        for (module, key), parameter in zip(owners, parameters):
            setattr(module, key, parameter)
        return leaves(layer(x))[0]

    dl.check_gradients(function, x, *(getattr(*owner).numpy() for owner in owners))


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "unpool"])
def test_survives_a_file(name, tmp_path):
    use_device("numpy")
    build, x = LAYERS[name]
    layer = disturbed(build())
    dl.save(layer, tmp_path / "model")
    np.testing.assert_array_equal(leaves(dl.load(tmp_path / "model")(x))[0], leaves(layer(x))[0])


def test_each_locally_connected_pixel_has_its_own_filters():
    layer = disturbed(LAYERS["local"][0]())
    weight, bias = layer.weight.numpy().reshape(2, 3, 3, 2, 3, 2), layer.bias.numpy()
    found = layer(IMAGES).numpy() - bias.reshape(2, 3, 2)
    for i, j in itertools.product(range(2), range(3)):
        patch = IMAGES[:, 3 * i : 3 * i + 2, 2 * j : 2 * j + 3]
        assert_close(found[:, i, j], np.tensordot(patch, weight[:, :, :, i, j], 3))


def test_a_table_connects_only_its_maps():
    layer = nn.TableConv2d(TABLE, 3)
    dense = np.zeros((3, 3, 3, 2), np.float32)
    dense[:, :, np.array(TABLE, bool)] = layer.weight
    assert_close(layer(IMAGES), dl.conv2d(IMAGES, dense))


def test_subsampling_scales_sums():
    layer = disturbed(nn.Subsampling2d(3))
    sums = IMAGES[:, :, :6].reshape(2, 3, 2, 3, 2, 3).sum(axis=(2, 4))
    assert_close(layer(IMAGES), sums * layer.weight.numpy() + layer.bias.numpy())


def test_scaled_tanh_keeps_one():
    assert_close(nn.ScaledTanh()(np.array([-1.0, 1, 50])), [-1, 1, 1.7159])


def test_rbf_gives_minus_squared_distances():
    layer = nn.RBF(3, 4, 0.5, trainable=False)
    assert_close(layer(STEPS), -((STEPS[..., None] - layer.centres.numpy()) ** 2).sum(-2) / 2)
    assert not layer.parameters()


def test_global_contrast_is_by_sample():
    axes = {"axis": (1, 2, 3), "keepdims": True}
    wanted = (IMAGES - IMAGES.mean(**axes)) / IMAGES.std(**axes)
    assert_close(nn.GlobalContrastNorm()(3 * IMAGES + 2), wanted)


def test_local_contrast_follows_its_definition():
    def local_mean(x):
        means = np.empty((2, 6, 7, 1))
        for i, j in np.ndindex(6, 7):
            down, across = np.ogrid[-i : 6 - i, -j : 7 - j]
            weights = np.exp(-(down**2 + across**2) / 8) * (abs(down) < 3) * (abs(across) < 3)
            means[:, i, j, 0] = (x.mean(3) * weights).sum(axis=(1, 2)) / weights.sum()
        return means

    centred = IMAGES - local_mean(IMAGES)
    deviation = np.sqrt(local_mean(centred**2))
    wanted = centred / np.maximum(deviation, deviation.mean(axis=(1, 2), keepdims=True))
    assert_close(nn.LocalContrastNorm(5)(IMAGES), wanted)


@pytest.mark.parametrize("layer", [nn.GlobalContrastNorm(), nn.LocalContrastNorm(5)])
def test_a_blank_image_gives_finite_contrast(layer):
    assert all(np.isfinite(x).all() for x in results_and_gradients(layer, 0 * IMAGES))


def test_final_state_joins_the_ends_of_both_directions():
    result = nn.LSTM(3, 2, 2, bidirectional=True)(STEPS)
    outputs = result[0].numpy()
    assert_close(nn.FinalState()(result), np.hstack([outputs[-1, :, :2], outputs[0, :, 2:]]))


def test_recurrent_dropout_acts_between_layers_in_training():
    use_device("numpy")
    layer = nn.RNN(3, 8, 2, dropout=0.5)
    with dl.training():
        trained = layer(STEPS)[1].numpy()
    plain = layer(STEPS)[1].numpy()
    assert np.array_equal(trained[0], plain[0]) and not np.allclose(trained[1], plain[1])


def test_an_ensemble_averages_probabilities():
    members = [nn.Linear(3, 4) for _ in range(3)]
    mean = np.mean([dl.softmax(member(STEPS)).numpy() for member in members], axis=0)
    assert_close(dl.exp(nn.Ensemble(*members)(STEPS)), mean)


def test_an_ensemble_keeps_its_members_classes_and_refuses_a_mixture():
    members = [nn.Linear(3, 2) for _ in range(2)]
    members[0].class_names = members[1].class_names = ("cat", "dog")
    assert nn.Ensemble(*members).class_names == ("cat", "dog")
    members[1].class_names = ("dog", "cat")
    with pytest.raises(dl.InputError, match="class_names differs"):
        nn.Ensemble(*members)


def test_lenet5_reads_32_pixels_or_pads_28(tmp_path):
    use_device("numpy")
    digit, padding = normal((1, 28, 28, 1)), [(0, 0), (2, 2), (2, 2), (0, 0)]
    dl.save(dl.models.create("lenet5-1998"), tmp_path / "model")
    small = dl.load(tmp_path / "model", dl.models.create("lenet5-1998", image_size=28))
    assert_close(small(digit), dl.load(tmp_path / "model")(np.pad(digit, padding)))
    assert len(np.unique(small[-1].centres.numpy(), axis=1).T) == 10


PLACES = np.zeros(IMAGES.shape, np.uint8)


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        (lambda: nn.Conv1d(2, 4, 1)(STEPS), "channels go last"),
        (lambda: nn.Conv1d(3, 4, (2, 2)), "kernel_size"),
        (lambda: nn.ConvTranspose2d(3, 4, 3, 2, 0, 2), "output_padding"),
        (lambda: nn.ConvTranspose2d(3, 4, 1, padding=3)(IMAGES), "leaves nothing"),
        (lambda: nn.ConvTranspose2d(3, 4, 1, groups=2), "must divide"),
        (lambda: nn.LocallyConnected2d(3, 2, 6, 3)(IMAGES), "input_size"),
        (lambda: nn.TableConv2d([[0, 1, 2], [1, 2]], 3), "matrix of 0 and 1"),
        (lambda: nn.LPPool2d(0, 2), "above 0"),
        (lambda: nn.MaxUnpool2d(2)(IMAGES, PLACES.astype(int)), "return_indices"),
        (lambda: nn.MaxUnpool2d(2)(IMAGES, PLACES + 4), "out of range"),
        (lambda: nn.MaxUnpool2d(2)(IMAGES, PLACES, (20, 14)), "within a stride"),
        (lambda: nn.LocalContrastNorm(4), "odd"),
        (lambda: nn.Embedding(4, 2)(np.array([-1])), "out of range"),
        (lambda: nn.Embedding(4, 2)(np.array([1.0])), "integers"),
        (lambda: nn.LSTM(4, 2)(STEPS), "time, batch, 4"),
        (lambda: nn.LSTM(3, 2)(STEPS, STEPS), "pair"),
        (lambda: nn.RNN(3, 2)(STEPS, STEPS), "first state"),
        (lambda: nn.FinalState()(STEPS), "after an RNN"),
        (lambda: nn.Ensemble([nn.ReLU()]), r"Ensemble\(\*models\)"),
    ],
)
def test_slips_are_named(slip, words):
    with pytest.raises(dl.InputError, match=words):
        slip()
