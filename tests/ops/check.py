"""Running a case on the current device and comparing it with the float64 reference."""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

import dlcore as dl
from dlcore import backends
from dlcore.core import context

TOLERANCE = 1e-5


@dataclass
class Case:
    name: str
    function: Callable  # tensors -> a tensor, or a tuple of them
    inputs: list  # arrays, or shapes that stand for standard normal float32
    gradients: bool = True  # whether the gradients of float inputs are compared too
    smooth: bool = True  # False where central differences mean nothing: ties, NaN, infinity
    float64: bool = True  # False if the operation takes only float32

    def __str__(self):
        return self.name

    def arrays(self):
        rng = np.random.default_rng(0)
        return [
            rng.standard_normal(x, np.float32) if isinstance(x, tuple) else x for x in self.inputs
        ]


@contextmanager
def on_reference():
    """Use the "numpy" device for a block."""
    before, context.device.chosen = context.device.chosen, backends.load("numpy")
    try:
        yield
    finally:
        context.device.chosen = before


def assert_close(found, expected, tolerance=TOLERANCE, what=""):
    """Floats agree relative to the largest finite expected value; all else agrees exactly."""
    found, expected = np.asarray(found), np.asarray(expected)
    assert found.shape == expected.shape, what
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(found, expected, what, strict=True)
        return
    assert found.dtype.kind == "f", what
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale, err_msg=what)


def _as_list(results):
    return list(results) if isinstance(results, tuple) else [results]


def _run(case, inputs, weights, compiled):
    """The results, then the gradients of their weighted sum."""

    def function(inputs, weights):
        if not case.gradients:
            return _as_list(case.function(*inputs))
        with dl.recording():
            results = _as_list(case.function(*inputs))
            loss = sum((y * w).sum() for y, w in zip(results, weights) if y.dtype.kind == "f")
            return results + dl.grad(loss, [x for x in inputs if x.dtype.kind == "f"])

    run = dl.compile(function) if compiled else function
    found = run([dl.tensor(x) for x in inputs], [dl.tensor(w) for w in weights])
    return [result.numpy() for result in found]


def check_case(case, compiled=True, tolerance=TOLERANCE, adjust=lambda array: array):
    """Assert that the case's results and gradients on the current device equal the reference's.

    `adjust` changes each input, and each gradient that flows in from above.
    """
    inputs = [adjust(array) for array in case.arrays()]

    def widened(arrays):
        return [x.astype(np.float64) if case.float64 and x.dtype.kind == "f" else x for x in arrays]

    with on_reference():
        shapes = [y.shape for y in _as_list(case.function(*map(dl.tensor, inputs)))]
        rng = np.random.default_rng(1)
        weights = [adjust(np.asarray(rng.standard_normal(shape, np.float32))) for shape in shapes]
        expected = _run(case, widened(inputs), widened(weights), compiled=False)
    found = _run(case, inputs, weights, compiled)
    assert len(found) == len(expected)
    for position, pair in enumerate(zip(found, expected)):
        kind = "result" if position < len(shapes) else "gradient"
        number = position if position < len(shapes) else position - len(shapes)
        assert_close(*pair, tolerance, f"{case.name}: {kind} {number}")
