"""Users' own operations and kernels, and the call that checks them."""

from dataclasses import replace

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.core import context
from tests.conftest import CUDA, EMULATED, use_device

SOURCE = """
extern "C" __global__ void gated(const float* x, const float* gate, float* __restrict__ y) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < SIZE) y[i] = x[i] * tanhf(gate[i]);
}"""


def gated(xp, x, gate):
    return x * xp.tanh(gate)


def gated_backward(grad, y, x, gate):
    return grad * dl.tanh(gate), grad * x * (1 - dl.tanh(gate) ** 2)


GATED = dl.CustomOp(gated, gated_backward, cuda=SOURCE)
INPUTS = np.random.default_rng(0).standard_normal((2, 30, 11), "float32")


@pytest.fixture(params=[EMULATED, CUDA])
def gpu(request):
    use_device(request.param)


def test_without_a_gpu_the_check_says_that_the_kernel_did_not_run(host_device):
    check = dl.check_op(GATED, *INPUTS)
    assert len(check.errors) == 4 and list(check.seconds) == ["reference"]
    assert "NOT checked" in repr(check)


def test_a_kernel_is_checked_and_timed(gpu):
    check = dl.check_op(GATED, *INPUTS)
    assert 0 < check.errors["result"] < 1e-6 and check.seconds["kernel"] > 0
    assert "NOT" not in repr(check)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("tanhf", "sinf", "result of gated is off by"),
        ("i < SIZE", "i < SIZE - 1", "not all written"),
        ("\n}", "if (i == 0) const_cast<float*>(x)[0] = 0;\n}", "off by|writes to its inputs"),
    ],
)
def test_a_wrong_kernel_is_caught(gpu, old, new, message):
    with pytest.raises(AssertionError, match=message):
        dl.check_op(replace(GATED, cuda=SOURCE.replace(old, new)), *INPUTS)


def test_a_kernel_with_other_parameters_does_not_compile(gpu):
    with pytest.raises(Exception, match=r"must be \(const int\*, const float\*, float\*\)"):
        GATED(INPUTS[0].astype("int32"), INPUTS[1])


def test_a_kernel_can_have_its_own_shape_and_threads(gpu):
    def source(shape):
        return f"""extern "C" __global__ void spread(const float* x, float* y) {{
          const int i = blockIdx.x * blockDim.x + threadIdx.x;
          if (i < {shape[0]}) y[2 * i] = y[2 * i + 1] = x[i];
        }}"""

    spread = dl.CustomOp(
        lambda xp, x: xp.repeat(x, 2), shape=lambda x: 2 * x[0], cuda=source, threads=lambda x: x[0]
    )
    assert dl.check_op(spread, INPUTS.ravel()).errors == {"result": 0}


@pytest.mark.parametrize("name", ["cpu", EMULATED, CUDA])
def test_it_joins_a_compiled_step(name):
    use_device(name)
    dl.set_precision(context.backend().precisions[-1])  # 16-bit values must not reach it
    first, second = nn.Linear(11, 8), nn.Linear(8, 8)

    def step(x, gate):
        with dl.recording():
            return dl.grad((second(gate(first(x), first(x))) ** 2).sum(), first.weight)

    compiled = dl.compile(step)
    found, expected = compiled(INPUTS[0], GATED), step(INPUTS[0], lambda x, g: x * dl.tanh(g))
    assert abs(found - expected).max() < (1e-5 if name == "cpu" else 1e-2) * abs(expected).max()
    assert ("reference" in compiled.explain()) == (name == "cpu")


def test_a_wrong_gradient_is_caught():
    wrong = replace(GATED, backward=lambda grad, y, x, gate: (grad * dl.tanh(gate), grad * x))
    with pytest.raises(AssertionError, match="gradient of input 1 is off"):
        dl.check_op(wrong, *INPUTS)


@pytest.mark.parametrize(
    ("op", "inputs", "message"),
    [
        (GATED, (INPUTS[0], INPUTS[1, 0]), "inputs of one shape"),
        (dl.CustomOp(lambda xp, x: x.sum(0)), INPUTS[:1], "gave shape"),
        (replace(GATED, backward=lambda grad, *_: grad), INPUTS, "for each input"),
        (replace(GATED, backward=lambda grad, *_: (grad, grad[0])), INPUTS, "for each input"),
        (dl.relu, INPUTS[:1], "takes a dl.CustomOp"),
    ],
)
def test_slips_get_a_clear_error(op, inputs, message):
    with pytest.raises(dl.InputError, match=message):
        dl.check_op(op, *inputs)
