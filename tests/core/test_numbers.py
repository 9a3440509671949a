"""Small inputs on which other frameworks have given wrong numbers."""

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from tests.core.helpers import make_step
from tests.ops.check import assert_close


@pytest.fixture(params=["eager", "compiled"])
def wrap(request):
    return dl.compile if request.param == "compiled" else lambda function: function


def image(rows):
    return np.array(rows, np.float32)[None, :, :, None]


def value_and_gradient(function, x):
    @dl.compile
    def both(x):
        with dl.recording():
            y = function(x)
            return y, dl.grad(y.sum(), x)

    return [result.numpy().squeeze().tolist() for result in both(x)]


def test_max_pool_gives_a_tie_to_the_first(device):
    assert value_and_gradient(nn.MaxPool2d(2), image(np.ones((2, 2)))) == [1, [[1, 0], [0, 0]]]


def test_overlapping_windows_add_their_gradients(device):
    found = value_and_gradient(nn.MaxPool2d(2, 1), image([[0, 5, 0], [0, 0, 0]]))
    assert found == [[5, 5], [[0, 2, 0], [0, 0, 0]]]


def test_max_pool_of_minus_infinity_has_a_valid_index(device):
    found = value_and_gradient(nn.MaxPool2d(3, padding=1), image(np.full((2, 2), -np.inf)))
    assert found == [-np.inf, [[1, 0], [0, 0]]]


def test_max_pools_padding_is_not_zero(device):
    assert value_and_gradient(nn.MaxPool2d(3, padding=1), image([[-1]])) == [-1, 1]


@pytest.mark.parametrize("layer", [nn.MaxPool2d, nn.AvgPool2d])
def test_ceil_mode_starts_no_window_outside(host_device, layer):
    assert layer(1, 2, ceil_mode=True)(image([[1, 2], [3, 4]])).tolist() == [[[[1]]]]


def test_local_response_norm_of_ones(device):
    layer = dl.compile(nn.LocalResponseNorm(3, alpha=1, beta=1, k=1))
    assert_close(layer(np.ones((1, 1, 1, 3), np.float32)).reshape(3), [0.6, 0.5, 0.6])


def test_cross_entropy_of_a_huge_logit(device):
    logits = np.array([[1000, 0]], np.float32)
    assert value_and_gradient(lambda x: dl.losses.cross_entropy(x, [1]), logits) == [1000, [1, -1]]


def test_cross_entropy_of_one_unbatched_sample(host_device):
    assert dl.losses.cross_entropy([1000.0, 0.0], 1).item() == 1000


def test_cross_entropy_ignores_a_masked_class(host_device):
    logits = np.array([[0, -np.inf, 0]], np.float32)
    loss, gradient = value_and_gradient(lambda x: dl.losses.cross_entropy(x, [0]), logits)
    assert_close([loss, *gradient], [np.log(2), -0.5, 0, 0.5])


def small_training(wrap):
    model = nn.Linear(3, 10)
    opt = dl.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def state():
        return [t.tolist() for t in (*model.parameters(), *opt.state().values())]

    return wrap(make_step(model, opt)), state


def test_a_bad_label_raises_and_changes_no_weight(device, wrap):
    step, state = small_training(wrap)
    x = np.ones((2, 3), np.float32)
    step(x, np.array([0, 9]))
    before = state()
    for label in (10, -1):
        for convert in (np.array, dl.tensor):
            with pytest.raises(dl.InputError, match="with 10 classes, labels run from 0 to 9"):
                step(x, convert([0, label])).item()
            assert state() == before
    step(x, np.array([0, 9]))
    assert state() != before


def test_a_bad_label_computed_on_the_device_blocks_writes_until_it_is_raised(host_device):
    step, state = small_training(lambda step: dl.compile(lambda x, y: step(x, y + 1)))
    x, before = np.ones((2, 3), np.float32), state()
    step(x, np.array([0, 9]))
    loss = step(x, np.array([0, 1]))
    with pytest.raises(dl.InputError, match="label is out of range"):
        loss.item()
    assert state() == before


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_loss_that_is_not_finite_raises_and_changes_no_weight(host_device, wrap, value):
    step, state = small_training(wrap)
    before = state()
    with pytest.raises(dl.DivergedError, match="learning rate"):
        step(np.full((2, 3), value, np.float32), np.array([0, 1])).item()
    assert state() == before


def test_mse_does_not_broadcast():
    with pytest.raises(dl.InputError, match=r"\(2, 1\) and \(2,\)"):
        dl.losses.mse(np.ones((2, 1)), np.ones(2))


def test_a_last_batch_of_one_leaves_batch_norm_finite(host_device, wrap):
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5))
    step = wrap(make_step(model, dl.optim.SGD(model.parameters(), lr=0.1)))
    x, labels = np.random.default_rng(0).standard_normal((17, 3), np.float32), np.arange(17) % 5
    losses = [step(x[i : i + 16], labels[i : i + 16]).item() for i in (0, 16)]
    assert np.isfinite(losses).all()
    assert all(np.isfinite(tensor.numpy()).all() for tensor in model.state().values())


def test_predictions_repeat_with_dropout_in_the_model(host_device, wrap):
    predict = wrap(nn.Sequential(nn.Linear(3, 5), nn.Dropout(0.5)))
    x = np.ones((4, 3), np.float32)
    assert predict(x).tolist() == predict(x).tolist()


@pytest.mark.parametrize(
    "make",
    [
        lambda: dl.zeros((2**16, 2**15)),
        lambda: dl.zeros(np.array([2**16, 2**16], np.int32)),
        lambda: dl.tensor(np.broadcast_to(np.float32(0), (2**16, 2**15))),
        lambda: dl.compile(dl.relu)(np.broadcast_to(np.float32(0), (2**16, 2**15))),
        lambda: dl.ones((2**16, 1)) @ dl.ones((1, 2**16)),
        lambda: nn.Linear(2**16, 2**16),
    ],
)
def test_over_two_billion_elements_are_refused_from_the_shapes(make):
    with pytest.raises(dl.InputError, match=r"2\^31"):
        make()


def read_only(x):
    return np.broadcast_to(x, x.shape)


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        lambda x: np.repeat(x, 2, axis=2)[:, :, ::2],
        lambda x: x[::-1].copy()[::-1],
        read_only,
        lambda x: x.astype(np.float64),
        lambda x: x.astype(np.float16),
        lambda x: x.astype(">f4"),
    ],
)
def test_an_odd_array_gives_what_its_plain_copy_gives(device, wrap, disguise):
    x = np.random.default_rng(0).integers(0, 256, (2, 5, 7, 3)).astype(np.float32)
    layer = wrap(nn.Conv2d(3, 4, 3))
    assert_close(layer(disguise(x)), layer(x).numpy())


def test_raw_pixels_are_refused_with_the_fix(wrap):
    with pytest.raises(dl.InputError, match="images / 255"):
        wrap(nn.Conv2d(3, 4, 3))(np.zeros((2, 5, 7, 3), np.uint8))
