"""What layers do beyond their arithmetic."""

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from tests.core.helpers import make_step
from tests.ops.check import assert_close, on_reference


class Nested(nn.Module):
    def __init__(self):
        self.first = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.BatchNorm1d(3))
        self.heads = {"a": [nn.Linear(3, 4, bias=False)], "tied": self.first[0]}
        self.method = nn.Sequential(nn.Linear(3, 4, bias=False).forward)
        self.scale, self.order = dl.ones(3), dl.arange(3)
        self.mask = nn.Buffer.of([1.0, 0.0])
        self.first[2].owner = self


def test_parameters_are_found_once_and_in_order():
    model = Nested()
    assert list(model.named_parameters()) == [
        *("first.0.weight", "first.0.bias", "first.2.weight", "first.2.bias"),
        *("heads.a.0.weight", "method.0.weight", "scale"),
    ]
    others = model.state().keys() - model.named_parameters().keys()
    assert others == {"first.2.running_mean", "first.2.running_var", "order", "mask"}


@pytest.mark.filterwarnings("error")
def test_a_layer_that_only_a_function_holds_is_reported():
    block = nn.Linear(3, 3)
    assert len(nn.Sequential(block, lambda x: x @ block.weight.T).parameters()) == 2
    with pytest.warns(UserWarning, match="`block`, which is not part of the model"):
        nn.Sequential(lambda x: x + block(x)).parameters()


def test_a_model_prints_its_layers():
    model = nn.Sequential(nn.Linear(2, 3, bias=False), nn.Sequential(nn.ReLU(inplace=True)))
    assert repr(model).splitlines() == [
        "Sequential(",
        "  0: Linear(in_features=2, out_features=3, bias=False)",
        "  1: Sequential(",
        "    0: ReLU()",
        "  )",
        ")",
    ]


def test_initial_weights_are_hes_and_follow_the_seed():
    first = nn.Conv2d(32, 64, 5, groups=2).weight.numpy()
    assert first.var() == pytest.approx(2 / (5 * 5 * 16), rel=0.03)
    dl.seed(0)
    assert_close(nn.Conv2d(32, 64, 5, groups=2).weight, first, 0)


def test_updating_a_parameter_as_in_pytorch_is_refused_rather_than_ignored():
    for parameter in nn.Linear(2, 3).parameters():
        with pytest.raises(dl.UsageError, match=r"x.assign\(x - y\)"):
            parameter -= 0.1


@pytest.mark.parametrize("p", [0.2, 1])
def test_dropout_has_the_same_mask_on_every_device_and_in_its_gradient(device, p):
    def run():
        dl.seed(1)
        return [y.numpy() for y in both(np.ones((100, 101), np.float32))]

    @dl.compile
    def both(x):
        with dl.training():
            y = nn.Dropout(p)(x)
            return y, dl.grad(y.sum(), x)

    y, gradient = run()
    assert (y == 0).mean() == pytest.approx(p, abs=0.015)
    assert set(y.flat) <= {0, 1.25}
    assert_close(gradient, y, 0)
    with on_reference():
        assert_close(y, run()[0], 0)


def test_batch_norm_keeps_its_digits_far_from_zero(host_device):
    x = np.random.default_rng(0).standard_normal((64, 5)).astype(np.float32) + 1000
    with dl.training():
        assert nn.BatchNorm1d(5)(x).numpy().std(0) == pytest.approx(1, abs=1e-4)


def test_a_nan_batch_does_not_reach_the_running_statistics(host_device):
    layer = nn.BatchNorm1d(5)
    with dl.training():
        layer(np.full((4, 5), np.nan, np.float32))
    assert (layer.running_mean.tolist(), layer.running_var.tolist()) == ([0] * 5, [1] * 5)


class Residual(nn.Module):
    def __init__(self, channels):
        self.conv = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, x):
        return dl.relu(x + self.norm(self.conv(x)))


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda parameters: dl.optim.SGD(parameters, 0.01, 0.9, weight_decay=0.01, nesterov=True),
        lambda parameters: dl.optim.AdamW(parameters, eps=1e-4),
    ],
    ids=["sgd", "adamw"],
)
def test_compiled_training_equals_eager(host_device, optimizer):
    def train(wrap):
        dl.seed(0)
        model = nn.Sequential(
            *(nn.Conv2d(2, 5, 3), nn.ReLU(), nn.MaxPool2d(2), Residual(5)),
            *(nn.Flatten(), nn.Dropout(0.3), nn.Linear(4 * 6 * 5, 7)),
        )
        opt, rng = optimizer(model.parameters()), np.random.default_rng(0)
        step, losses = wrap(make_step(model, opt)), []
        for _ in range(5):
            opt.lr *= 0.8
            x = rng.standard_normal((3, 10, 14, 2), np.float32)
            losses.append(step(x, rng.integers(0, 7, 3)))
        return [*losses, *model.state().values(), *opt.state().values()]

    for found, expected in zip(train(dl.compile), train(lambda step: step), strict=True):
        assert_close(found, expected)
