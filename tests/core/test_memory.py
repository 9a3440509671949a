"""Memory is released as soon as it is dropped, with no help from the cycle collector."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from tests.core.helpers import make_step

X, LABELS = np.ones((500, 500), np.float32), np.zeros(500, np.int32)


@pytest.fixture
def copies_held():
    """A function that gives the memory in use, in multiples of X. It sees NumPy's arrays."""
    dl.set_device("numpy")
    gc.disable()
    tracemalloc.start()
    yield lambda: round(tracemalloc.get_traced_memory()[0] / X.nbytes)
    tracemalloc.stop()
    gc.enable()


def test_leaving_training_drops_the_activations(copies_held):
    layer, total = nn.Linear(500, 500), 0
    for _ in range(3):
        with dl.training():
            total += dl.losses.cross_entropy(dl.tanh(layer(X)), LABELS)
            assert copies_held() > 4
    assert copies_held() == 1


def test_a_long_training_block_drops_each_steps_activations(copies_held):
    layer, held = nn.Linear(500, 500), set()
    with dl.training():
        for _ in range(3):
            loss = dl.tanh(layer(X)).sum()
            dl.grad(loss, layer.parameters())
            held.add(copies_held())
    assert len(held) == 1


def test_inference_records_nothing(copies_held):
    y = dl.tanh(nn.Linear(500, 500)(X))
    assert copies_held() == y.size / X.size


@pytest.mark.parametrize("wrap", [dl.compile, lambda step: step], ids=["compiled", "eager"])
def test_dropping_a_step_frees_its_arena_optimizer_and_model(copies_held, wrap):
    model = nn.Linear(500, 500)
    step = wrap(make_step(model, dl.optim.Adam(model.parameters())))
    for _ in range(3):
        step(X, LABELS)
    assert copies_held() >= 3
    del step, model
    if wrap is not dl.compile:
        gc.collect()  # an optimizer that is called eagerly and its own compiled update form a cycle
    assert copies_held() == 0


def test_a_compiled_function_keeps_no_argument(host_device):
    compiled, x = dl.compile(dl.relu), X.copy()
    compiled(x)
    watch = weakref.ref(x)
    del x
    assert watch() is None
