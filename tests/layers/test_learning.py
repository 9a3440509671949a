"""Contrastive divergence, classical momentum and the max-norm constraint."""

import itertools

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from tests.layers.helpers import disturbed, normal
from tests.ops.check import assert_close

PATTERNS = np.repeat(np.eye(3, dtype=np.float32), 4, axis=1)[np.arange(300) % 3]


def test_cd_1_has_the_expected_gradient(host_device):
    """Three hidden units have few enough states to average over exactly."""
    rbm, v = disturbed(nn.RBM(4, 3)), np.array([[1, 0, 1, 1]], np.float32)
    w, b, a = (parameter.numpy() for parameter in rbm.parameters())
    states = np.array(list(itertools.product((0, 1), repeat=3)))
    h = 1 / (1 + np.exp(-v @ w - b))
    chances = np.where(states, h, 1 - h).prod(1)
    dreams = 1 / (1 + np.exp(-states @ w.T - a))
    dreamt = 1 / (1 + np.exp(-dreams @ w - b))
    wanted = [
        dreams.T * chances @ dreamt - v.T @ h,
        chances @ dreamt - h[0],
        chances @ dreams - v[0],
    ]
    grads, _ = dl.compile(rbm.contrastive_divergence)(v.repeat(40_000, 0))
    for found, exact in zip(grads, wanted, strict=True):
        np.testing.assert_allclose(found, exact, atol=0.005)


def test_pretraining_teaches_each_rbm_in_turn(host_device, tmp_path):
    model = nn.Sequential(nn.RBM(12, 6), nn.Dropout(), nn.RBM(6, 4), nn.Linear(4, 3))
    last = model[-1].weight.numpy()
    errors = dl.pretrain(model, PATTERNS, epochs=8, k=2, lr=0.2, batch_size=30)
    assert len(errors) == 2 and all(epochs[-1] < epochs[0] / 2 for epochs in errors)
    assert np.array_equal(model[0].reconstruct(model[0](PATTERNS)).numpy() > 0.5, PATTERNS)
    assert np.array_equal(model[-1].weight, last)
    dl.save(model, tmp_path / "model")
    assert np.array_equal(dl.load(tmp_path / "model")(PATTERNS), model(PATTERNS))


def test_pretraining_refuses_what_it_cannot_learn():
    with pytest.raises(dl.InputError, match="from 0 to 1"):
        dl.pretrain(nn.Sequential(nn.RBM(12, 6)), PATTERNS - 0.5)
    with pytest.raises(dl.InputError, match=r"nn\.RBM"):
        dl.pretrain(nn.Sequential(nn.Linear(12, 6)), PATTERNS)


def test_momentum_keeps_the_rate_inside_the_velocity(host_device):
    weight, w, v = dl.ones(3), np.ones(3), np.zeros(3)
    opt, annealed = dl.optim.Momentum([weight], weight_decay=0.1), dl.optim.linear(0.5, 0.99, 2)
    for step, (lr, momentum) in enumerate([(0.1, 0.5), (0.3, 0.745), (0.01, 0.99), (0.2, 0.99)]):
        opt.lr, opt.momentum = lr, annealed(step)
        with dl.training():
            opt.update([normal(3, step)])
        v = momentum * v - lr * (normal(3, step) + 0.1 * w)
        w += v
    assert_close(weight, w)


@pytest.mark.parametrize("rule", ["SGD", "Momentum", "AdamW"])
def test_max_norm_shortens_only_long_units(rule, host_device):
    start = normal((2, 3, 4)) * np.array([0, 0.1, 5, 9], np.float32)
    moved = []
    for max_norm in (None, 2):
        parameters = [dl.tensor(start), dl.full(4, 9.0)]
        opt = getattr(dl.optim, rule)(parameters, 0.01, max_norm=max_norm)
        with dl.training():
            opt.update([start, np.ones(4)])
        moved.append([parameter.numpy() for parameter in parameters])
    (free, free_bias), (limited, bias) = moved
    assert_close(limited[..., :2], free[..., :2])
    assert_close(limited[..., 2:], 2 * free[..., 2:] / np.linalg.norm(free[..., 2:], axis=(0, 1)))
    assert_close(bias, free_bias)


def test_fit_takes_max_norm():
    dl.set_device("numpy")
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 3))
    data = PATTERNS.reshape(-1, 3, 4, 1), np.arange(300) % 3
    dl.fit(model, data, epochs=1, max_norm=0.5, verbose=False)
    assert_close(np.linalg.norm(model[1].weight, axis=0), np.full(3, 0.5), 0.05)
