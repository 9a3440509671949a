"""Layers, losses, optimizers, schedules and whole steps equal PyTorch's, computed in float64."""

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from tests.ops.check import assert_close

torch = pytest.importorskip("torch", reason="needs PyTorch, from the `bench` extra")
pytestmark = pytest.mark.peer

IMAGES = (3, 9, 11, 6)


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def wide(array):
    return torch.tensor(np.asarray(array), dtype=torch.float64)


def channels_first(array):
    return wide(np.moveaxis(array, -1, 1))


def channels_last(tensor):
    return np.moveaxis(tensor.detach().numpy(), 1, -1)


def their_layout(weight):
    array = weight.numpy()
    return array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T


class FlattenChannelsLast(torch.nn.Module):
    def forward(self, x):
        return x.movedim(1, -1).flatten(1)


def twins(*layers):
    """One model in both frameworks, with the same weights, from (name, arguments, options)."""
    classes = vars(torch.nn) | {"Flatten": FlattenChannelsLast}
    ours = nn.Sequential(*(getattr(nn, name)(*args, **kw) for name, args, kw in layers))
    theirs = torch.nn.Sequential(
        *(classes[name](*args, **kw) for name, args, kw in layers)
    ).double()
    for seed, (mine, other) in enumerate(zip(ours.parameters(), theirs.parameters(), strict=True)):
        mine.assign(mine + 0.1 * normal(mine.shape, seed))  # biases are zero at first
        other.data = wide(their_layout(mine))
    return ours, theirs


def assert_same_state(ours, theirs):
    state = ours.state()
    for name, expected in theirs.state_dict().items():
        if not name.endswith("num_batches_tracked"):
            assert_close(their_layout(state[name]), expected, what=name)


def layer(name, *args, **options):
    return name, args, options


LAYERS = [
    (layer("Linear", 7, 5), (3, 7)),
    (layer("Linear", 7, 5, False), (3, 7)),
    (layer("Conv2d", 6, 4, 3), IMAGES),
    (layer("Conv2d", 6, 4, (3, 2), (2, 1), (1, 2), (1, 2), 2, False), IMAGES),
    (layer("Conv2d", 6, 12, (4, 2), padding="same", dilation=(1, 3), groups=6), IMAGES),
    (layer("MaxPool2d", 2), IMAGES),
    (layer("MaxPool2d", (3, 2), 2, 1, (2, 1), ceil_mode=True), IMAGES),
    (layer("AvgPool2d", 2), IMAGES),
    (layer("AvgPool2d", (4, 3), 3, 1, True), IMAGES),
    (layer("AvgPool2d", (4, 3), 3, 1, True, False), IMAGES),
    (layer("AdaptiveAvgPool2d", (4, 13)), IMAGES),
    (layer("BatchNorm2d", 6), IMAGES),
    (layer("BatchNorm1d", 6, 0.1, 0.3), (5, 6)),
    (layer("BatchNorm1d", 6, affine=False), (5, 4, 6)),
    (layer("LocalResponseNorm", 5), IMAGES),
    (layer("LocalResponseNorm", 3, 0.9, 0.6, 2), IMAGES),
    (layer("ReLU", True), IMAGES),
    (layer("Tanh"), IMAGES),
    (layer("Sigmoid"), IMAGES),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("description", "shape"), LAYERS, ids=[row[0][0] for row in LAYERS])
def test_layer(host_device, description, shape):
    ours, theirs = twins(description)
    for mode in (dl.training, dl.recording):
        x, their_x = dl.tensor(normal(shape)), channels_first(normal(shape)).requires_grad_()
        with mode():
            y = ours(x)
            weights = normal(y.shape, 1)
            x_grad, *grads = dl.grad((y * weights).sum(), [x, *ours.parameters()])
        their_y = theirs.train(mode is dl.training)(their_x.clone())
        their_x_grad, *their_grads = torch.autograd.grad(
            their_y, [their_x, *theirs.parameters()], channels_first(weights)
        )
        assert_close(y, channels_last(their_y))
        assert_close(x_grad, channels_last(their_x_grad))
        for found, expected in zip(grads, their_grads, strict=True):
            assert_close(their_layout(found), expected)
        assert_same_state(ours, theirs)


def assert_same_function(ours, theirs, values):
    x, their_x = dl.tensor(values), wide(values).requires_grad_()
    with dl.recording():
        y = ours(x)
        weights = normal(y.shape, 1)
        gradient = dl.grad((y * weights).sum(), x)
    their_y = theirs(their_x)
    their_y.backward(wide(weights))
    assert_close(y, their_y.detach())
    assert_close(gradient, their_x.grad)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("weight", [None, [0.5, 2, 0, 1, 3]])
def test_cross_entropy(host_device, reduction, smoothing, weight):
    labels, options = np.arange(7) % 5, {"reduction": reduction, "label_smoothing": smoothing}
    assert_same_function(
        lambda x: dl.losses.cross_entropy(x, labels, weight, **options),
        lambda x: torch.nn.CrossEntropyLoss(weight and wide(weight), **options)(
            x, torch.tensor(labels)
        ),
        3 * normal((7, 5)),
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_mse(host_device, reduction):
    targets = normal((7, 5), 2)
    assert_same_function(
        lambda x: dl.losses.mse(x, targets, reduction=reduction),
        lambda x: torch.nn.functional.mse_loss(x, wide(targets), reduction=reduction),
        normal((7, 5)),
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.relu(x) + abs(x),
        lambda m, x: m.maximum(x, x * x) + m.minimum(x, -x),
        lambda m, x: m.clip(x, -1, 1),
        lambda m, x: x.max() + x.min(),
        lambda m, x: m.softmax(x, 0) + m.log_softmax(x, 1),
        lambda m, x: x**0 + x**1 + abs(x) ** 1.5,
    ],
)
def test_gradients_at_ties_and_corners(host_device, function):
    values = np.array([[-2, -1, 0, 1, 2], [2, 1, 0, 0.5, -2]], np.float32)
    assert_same_function(lambda x: function(dl, x), lambda x: function(torch, x), values)


@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        layer("SGD"),
        layer("SGD", 0.1, 0.9, 0.3, 0.05),
        layer("SGD", 0.1, 0.9, weight_decay=0.05, nesterov=True),
        layer("Adam"),
        layer("Adam", 0.1, (0.5, 0.9), 1e-3, 0.05),
        layer("AdamW"),
        layer("AdamW", 0.1, (0.0, 0.99), weight_decay=0.3),
    ],
)
def test_optimizer(host_device, name, args, options):
    # Weights of the size of a step, so that an error in a step is not lost in them.
    start = 1e-3 * normal((7, 5))
    weight, their_weight = dl.tensor(start), wide(start)
    ours = getattr(dl.optim, name)([weight], *args, **options)
    theirs = getattr(torch.optim, name)([their_weight], *args, **options)
    for step in range(1, 9):
        their_weight.grad = wide(normal((7, 5), step))
        theirs.step()
        with dl.training():
            ours.update([normal((7, 5), step)])
        assert_close(weight, their_weight)
        ours.lr = theirs.param_groups[0]["lr"] = ours.lr * 0.9


@pytest.mark.parametrize(
    ("name", "options", "first"),
    [("Adam", {}, 1e25), ("SGD", {"momentum": 0.9, "dampening": 0.5}, 1)],
    ids=["a square that overflows", "dampening with momentum turned off"],
)
def test_optimizer_corners(host_device, name, options, first):
    weight, their_weight = dl.ones(1), torch.ones(1)
    ours = getattr(dl.optim, name)([weight], 0.1, **options)
    theirs = getattr(torch.optim, name)([their_weight], 0.1, **options)
    for grad in (first, 2, 3):
        their_weight.grad = torch.full((1,), float(grad))
        theirs.step()
        with dl.training():
            ours.update([dl.full(1, grad)])
        ours.momentum = theirs.param_groups[0]["momentum"] = 0
    assert_close(weight, their_weight)


@pytest.mark.parametrize("name", ["clip_grad_norm", "clip_grad_value"])
@pytest.mark.parametrize("limit", [0.5, 100])
def test_clipping(host_device, name, limit):
    grads = [normal((7, 5)), normal(3, 1)]
    holders = [wide(grad) for grad in grads]
    for holder in holders:
        holder.grad = holder.clone()
    getattr(torch.nn.utils, f"{name}_")(holders, limit)
    for found, holder in zip(getattr(dl.optim, name)(map(dl.tensor, grads), limit), holders):
        assert_close(found, holder.grad)


@pytest.mark.parametrize(
    ("ours", "name", "options"),
    [
        (dl.optim.one_cycle(0.1, 23), "OneCycleLR", {"max_lr": 0.1, "total_steps": 23}),
        (
            dl.optim.one_cycle(0.1, 23, 0.1, 10, 100),
            "OneCycleLR",
            {"max_lr": 0.1, "total_steps": 23, "pct_start": 0.1}
            | {"div_factor": 10, "final_div_factor": 100},
        ),
        (dl.optim.cosine(0.1, 23, 0.01), "CosineAnnealingLR", {"T_max": 23, "eta_min": 0.01}),
        (dl.optim.step_decay(0.1, 5), "StepLR", {"step_size": 5}),
    ],
)
def test_schedule(ours, name, options):
    opt = torch.optim.SGD([wide(0.0)], lr=0.1)
    theirs = getattr(torch.optim.lr_scheduler, name)(opt, **options)
    for step in range(23):
        assert ours(step) == pytest.approx(theirs.get_last_lr()[0], rel=1e-12)
        opt.step()
        theirs.step()


LENET = [
    *(layer("Conv2d", 1, 6, 5, padding=2), layer("ReLU"), layer("MaxPool2d", 2)),
    *(layer("Conv2d", 6, 16, 5), layer("ReLU"), layer("MaxPool2d", 2), layer("Flatten")),
    *(layer("Linear", 3 * 5 * 16, 30), layer("ReLU"), layer("Linear", 30, 10)),
]
ALEXNET = [
    *(layer("Conv2d", 3, 16, 11, 4, 2), layer("ReLU"), layer("LocalResponseNorm", 5, 0.1)),
    *(layer("MaxPool2d", 3, 2), layer("Conv2d", 16, 32, 5, padding=2, groups=2), layer("ReLU")),
    *(layer("Conv2d", 32, 32, 3, padding=1, bias=False), layer("BatchNorm2d", 32), layer("Tanh")),
    *(layer("AdaptiveAvgPool2d", 2), layer("Flatten"), layer("Linear", 128, 10)),
]


@pytest.mark.parametrize(
    ("layers", "shape", "name", "options"),
    [
        (LENET, (7, 20, 28, 1), "SGD", {"lr": 0.003, "momentum": 0.9, "weight_decay": 0.01}),
        # With the default eps, the step for a gradient near 0 is decided by its rounding.
        (ALEXNET, (5, 39, 47, 3), "AdamW", {"eps": 1e-4}),
    ],
    ids=["lenet", "alexnet"],
)
def test_training_steps(device, layers, shape, name, options):
    ours, theirs = twins(*layers)
    opt = getattr(dl.optim, name)(ours.parameters(), **options)
    their_opt = getattr(torch.optim, name)(theirs.parameters(), **options)

    @dl.compile
    def step(x, labels):
        with dl.training():
            loss = dl.losses.cross_entropy(ours(x), labels, label_smoothing=0.1)
            opt.update(dl.optim.clip_grad_norm(dl.grad(loss, opt.parameters), 5.0))
        return loss

    for seed in range(4):
        x, labels = normal(shape, seed), np.arange(seed, seed + shape[0])
        loss = torch.nn.CrossEntropyLoss(label_smoothing=0.1)(
            theirs(channels_first(x)), torch.tensor(labels)
        )
        their_opt.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 5.0)
        their_opt.step()
        assert_close(step(x, labels), loss.detach())
        assert_same_state(ours, theirs)


def test_pytorchs_tensors_are_taken_as_arrays(host_device):
    model, x = nn.Linear(7, 5), normal((3, 7))
    for function in (model, dl.compile(model)):
        assert_close(function(torch.tensor(x)), model(x))
