"""Compiled equals eager over several calls, on random programs that read and write state."""

import random

import numpy as np
import pytest

import dlcore as dl
from dlcore.backends.reference import NumpyBackend
from dlcore.core import context
from tests.conftest import use_device
from tests.ops.check import assert_close, on_reference

SHAPES = [(2, 4, 6, 3), (2, 4, 6, 3), (3,), (3,), (6, 1), (), (3, 3), (3, 3, 3, 3), (8, 18)]


class FusingBackend(NumpyBackend):
    """The reference's kernels in float64, with every fusion that the compiler can propose."""

    fuses = True

    def can_chain(self, chain, inputs):
        return True


def like(rng, values, test):
    return rng.choice([value for value in values if test(value.shape)])


def broadcasts(a, b):
    return all(m == n or 1 in (m, n) for m, n in zip(a[::-1], b[::-1]))


def combine(rng, x, values):
    y = like(rng, values, lambda shape: broadcasts(shape, x.shape) and len(shape) <= x.ndim)
    return rng.choice([x + y, y - x, x * dl.tanh(y), x / (y * y + 1), dl.where(y > 0.1, x, y)])


def unary(rng, x, values):
    return rng.choice([dl.relu, dl.tanh, dl.sigmoid, dl.sin, dl.Tensor.detach, lambda x: x * 0.5])(
        x
    )


def reduce(rng, x, values):
    axes = [axis for axis in range(x.ndim) if rng.random() < 0.6]
    return rng.choice([x.mean, x.mean, x.max])(axes, keepdims=rng.random() < 0.6)


def move(rng, x, values):
    other = like(rng, values, lambda shape: np.prod(shape) == x.size)
    choices = [x.T, x.reshape(other.shape), x.reshape(-1), x[None][::-1][0]]
    return rng.choice([*choices, x[::-1]] if x.ndim else choices)


def fill(rng, x, values):
    one = like(rng, values, lambda shape: not shape)
    return rng.choice([dl.broadcast_to(one, x.shape), dl.ones(x.shape, x.dtype)])


def dense(rng, x, values):
    x = like(rng, values, lambda shape: shape[-1:] == (3,))
    return x @ like(rng, values, (3, 3).__eq__) * 0.5 + like(rng, values, (3,).__eq__)


def block(rng, x, values):
    """Convolution, bias, ReLU and pooling, any of whose values something else may read."""
    made = [like(rng, values, SHAPES[0].__eq__)]
    weight, bias = like(rng, values, (3, 3, 3, 3).__eq__), like(rng, values, (3,).__eq__)
    stages = [
        lambda x: dl.conv2d(x, weight * 0.2 if rng.random() < 0.3 else weight, padding=1),
        lambda x: x + bias,
        dl.relu,
        lambda x: dl.max_pool2d(x, *rng.choice([(2,), (3, 1, 1), (3, 2)])),
    ]
    for stage in stages:
        if rng.random() < 0.85:
            made.append(stage(made[-1]))
    values += [value for value in made[1:-1] if rng.random() < 0.2]
    return made[-1]


MOVES = [combine, combine, combine, unary, unary, reduce, reduce, move, fill, dense, block]


def program(seed, state, *arguments):
    """Random operations, their gradients, and writes to `state` before and after them."""
    rng = random.Random(seed)
    values = [*state, *arguments]

    def write():
        target = rng.choice(state)
        source = like(rng, values, target.shape.__eq__)
        values.append(target.detach())
        target.assign(dl.tanh(source + target) if rng.random() < 0.5 else source)

    def grow(moves):
        for _ in range(rng.randrange(12)):
            x = rng.choice(values[-3:] if rng.random() < 0.7 else values)
            result = rng.choice(moves)(rng, x, values)
            if result is not None:
                values.append(result)

    for _ in range(rng.randrange(3)):
        write()
    with dl.recording():
        grow(MOVES)
        loss = sum(dl.sin(x).mean() for x in [rng.choice(state), *values[-2:]])
        grads = dl.grad(loss, state)
    for tensor, grad in zip(state, grads):
        if rng.random() < 0.6:
            tensor.assign(tensor - 0.1 * grad)
    values += rng.sample(grads, 2)
    grow([*MOVES, *[lambda *_: write()] * 4])
    return [x.detach() for x in [loss, *values[-2:], *rng.sample(values, 2)]]


def run(seed, wrap, dtype):
    rng = np.random.default_rng(seed)

    def draw(shapes):
        return [dl.tensor(rng.standard_normal(shape, np.float32), dtype) for shape in shapes]

    state, function = draw(SHAPES), wrap(program)
    for tensor in state:
        tensor.pin()
    calls = [function(seed, state, *draw([SHAPES[0], (3,)])) for _ in range(3)]
    return [x.numpy() for results in [*calls, state] for x in results]


def check_program(seed, dtype, tolerance):
    with on_reference():
        expected = run(seed, lambda function: function, "float64")
    for found, wanted in zip(run(seed, dl.compile, dtype), expected, strict=True):
        # Against 1 at least: a result may be what is left of larger terms that cancel.
        assert_close([*found.flat, 1], [*wanted.flat, 1], tolerance)


@pytest.mark.parametrize("seed", range(40))
def test_fusion_and_memory_planning(seed):
    context.device.chosen = FusingBackend()
    check_program(seed, "float64", 1e-10)


@pytest.mark.parametrize("seed", range(100, 105))
def test_tuned_kernels(seed):
    use_device("cpu")
    check_program(seed, "float32", 1e-4)
