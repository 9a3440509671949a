"""Results and gradients equal PyTorch's, computed in float64."""

import numpy as np
import pytest

from dlcore import nn
from tests.layers.helpers import disturbed, leaves, normal, results_and_gradients
from tests.ops.check import assert_close

torch = pytest.importorskip("torch", reason="needs PyTorch, from the `bench` extra")
pytestmark = pytest.mark.peer

ROWS, IMAGES = normal((3, 11, 4)), normal((2, 5, 7, 4))
STEPS, STATE = normal((3, 2, 4)), normal((4, 2, 5))
TOKENS = np.array([[1, 5, 1], [0, 2, 5]])

# (layer, arguments, inputs). Arguments are positional, to hold their order to PyTorch's.
CASES = [
    ("Conv1d", (4, 6, 3), [ROWS]),
    ("Conv1d", (4, 6, (3,), 2, 2, 2, 2, False), [ROWS]),
    ("Conv1d", (4, 6, 5, 1, "same"), [ROWS]),
    ("ConvTranspose2d", (4, 3, 4, 2, 1), [IMAGES]),
    ("ConvTranspose2d", (4, 6, (3, 2), (2, 3), (1, 0), (1, 2), 2, False), [IMAGES]),
    ("ConvTranspose2d", (4, 3, 3, 1, 3, 1, 1, True, 2), [IMAGES]),
    ("LPPool2d", (2, 2), [IMAGES]),
    ("LPPool2d", (2, 2), [IMAGES * (IMAGES > 1)]),
    ("LPPool2d", (1.5, (3, 2), 2, True), [abs(IMAGES)]),
    ("Embedding", (6, 4), [TOKENS]),
    ("Embedding", (6, 4, -1), [TOKENS]),
    ("RNN", (4, 5), [STEPS]),
    ("RNN", (4, 5, 2, "relu", False, False, 0, True), [STEPS, STATE]),
    ("LSTM", (4, 5, 1, True, True), [STEPS]),
    ("LSTM", (4, 5, 2, True, False, 0, True), [STEPS, (STATE, -STATE)]),
]


def their_axes(name, ndim):
    """The transpose that turns one of our weights into PyTorch's."""
    return (0, 1) if name == "Embedding" else (3, 2, 0, 1) if ndim == 4 else range(ndim)[::-1]


def expected(twin, inputs, is_spatial):
    def convert(x):
        if isinstance(x, tuple):
            return tuple(map(convert, x))
        return torch.tensor(x).double().requires_grad_() if x.dtype.kind == "f" else torch.tensor(x)

    inputs = convert(tuple(inputs))
    results = leaves(twin(inputs[0].movedim(-1, 1)).movedim(1, -1) if is_spatial else twin(*inputs))
    sum((y * torch.tensor(normal(y.shape, 1))).sum() for y in results).backward()
    return [y.detach().numpy() for y in results] + [
        x.grad.numpy() for x in leaves(inputs) if x.requires_grad
    ]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("name", "arguments", "inputs"), CASES)
def test_layer(name, arguments, inputs, compiled, host_device):
    layer, twin = disturbed(getattr(nn, name)(*arguments)), getattr(torch.nn, name)(*arguments)
    assert list(layer.state()) == list(twin.state_dict())
    for ours, theirs in zip(layer.parameters(), twin.parameters()):
        theirs.data = torch.tensor(ours.numpy().transpose(their_axes(name, ours.ndim))).double()
    wanted = expected(twin, inputs, name.endswith(("1d", "2d")))
    for theirs in twin.parameters():
        wanted.append(theirs.grad.numpy().transpose(np.argsort(their_axes(name, theirs.ndim))))
    found = results_and_gradients(layer, *inputs, compiled=compiled)
    for ours, theirs in zip(found, wanted, strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("window", "ceil_mode"), [((2,), False), ((2,), True), ((3, 2, 1), False), ((2, 3), False)]
)
def test_unpooling_what_was_pooled(window, ceil_mode, host_device):
    pooling = {"return_indices": True, "ceil_mode": ceil_mode}
    ours = nn.MaxUnpool2d(*window)(*nn.MaxPool2d(*window, **pooling)(IMAGES), IMAGES.shape)
    pooled = torch.nn.MaxPool2d(*window, **pooling)(torch.tensor(IMAGES).movedim(-1, 1))
    theirs = torch.nn.MaxUnpool2d(*window)(*pooled, IMAGES.shape[1:3])
    assert_close(ours, theirs.movedim(1, -1))
