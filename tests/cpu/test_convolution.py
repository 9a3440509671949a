"""Each algorithm by itself, whichever the cost model would choose."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dlcore as dl
from dlcore.backends.cpu import CpuBackend
from dlcore.backends.cpu.kernels import batched, direct, sparse
from dlcore.backends.cpu.kernels.winograd import passes, tiling
from dlcore.core import context
from tests.ops.check import Case, check_case


def check(algorithm, images, kernel, maps, after=lambda y: y, **options):
    """Compare with the reference, and make sure that `algorithm` is what ran."""
    backend = context.device.chosen = CpuBackend(context.backend().target)
    weight = (*kernel, images[3] // options.get("groups", 1), maps)
    case = Case(algorithm, lambda x, w: after(dl.conv2d(x, w, **options)), [images, weight])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sparse, "cycles", lambda *_: -1 if algorithm == "sparse" else math.inf)
        patch.setattr(batched, "cycles", lambda *_: -1 if algorithm == "batch" else math.inf)
        if algorithm == "winograd":
            patch.setattr(direct, "cycles", lambda *_: 1e18)
        else:
            patch.setattr(tiling.Tiling, "cycles", lambda *_: math.inf)
        check_case(case)
    assert any(kernel.name.startswith(algorithm) for kernel, _ in backend._kernels.values())


def pool(*arguments):
    return lambda y: dl.max_pool2d(y, *arguments)


def test_direct(width):
    check("direct", (3, 13, 17, 7), (3, 4), 37, stride=(2, 1), padding=(2, 1))
    check("direct", (2, 71, 74, 10), (3, 2), 22, pool(3, 2), dilation=2, groups=2)


def test_winograd(width):
    check("winograd", (3, 13, 11, 19), (3, 3), 21, padding=1)
    check("winograd", (5, 14, 9, 10), (5, 2), 36, pool(3, 2), padding=(0, 2), groups=2)


def test_winograd_in_phases(width):
    check("winograd", (2, 47, 39, 3), (11, 7), 10, pool(3, 2), stride=(4, 2), padding=2)
    check("winograd", (2, 19, 22, 10), (3, 7), 14, dilation=(3, 2), padding=(1, 6), groups=2)


def test_sparse(width):
    check("sparse", (3, 17, 14, 1), (5, 4), 7, pool(2), padding=2)
    check("sparse", (2, 67, 90, 6), (7, 5), 10, pool(3, 2, 1), stride=2, groups=2)


def test_batch_in_lanes(width):
    check("batch", (19, 17, 14, 1), (5, 4), 6, pool(2), padding=2)
    check("batch", (3, 67, 90, 3), (3, 2), 13, pool(3, 2), stride=(1, 2), padding=(4, 1))
    check("batch", (9, 15, 12, 2), (2, 3), 1, dilation=(2, 3))


def test_depthwise(width):
    check("depthwise", (2, 60, 45, 21), (3, 5), 21, pool(2), padding=1, groups=21)
    check("depthwise", (3, 12, 15, 5), (7, 7), 5, stride=2, padding=6, dilation=2, groups=5)


def test_one_by_one_is_a_matrix_product(width):
    check("matmul", (3, 41, 37, 11), (1, 1), 29)


@pytest.mark.parametrize("floats", [0, 1 << 30], ids=["shared", "private"])
def test_winograd_in_several_rounds(monkeypatch, floats):
    dl.set_device("cpu")
    monkeypatch.setattr(passes, "SMALL_WEIGHTS", floats)
    monkeypatch.setattr(passes, "PARTS_FLOATS", floats)
    check("winograd", (39, 16, 21, 18), (3, 3), 70, padding=1, groups=2)


@pytest.mark.parametrize(
    ("images", "kernel", "maps"),
    [
        ((8, 13, 13, 384), 3, 256),
        ((4, 27, 27, 64), 5, 192),
        ((8, 14, 14, 256), 5, 256),
        ((4, 20, 20, 96), 7, 96),
        ((1, 13, 13, 192), 3, 384),  # so few tiles that short steps win
    ],
)
def test_winograd_keeps_its_accuracy_on_wide_layers(images, kernel, maps):
    dl.set_device("cpu")
    check("winograd", images, (kernel, kernel), maps, padding=kernel // 2)


@settings(max_examples=12)
@given(st.data())
def test_any_shape(data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    dl.set_device("cpu")
    algorithm = data.draw(st.sampled_from(["winograd", "direct", "sparse"]))
    kernel, groups = (draw(1, 7), draw(2, 7)), draw(1, 2)
    images = (draw(1, 5), kernel[0] + draw(4, 20), kernel[1] + draw(4, 20), groups * draw(2, 6))
    stride = draw(1, 3), draw(1, min(3, kernel[1] - 1))
    after = pool(2, draw(1, 3), draw(0, 1)) if algorithm == "sparse" or draw(0, 1) else dl.relu
    options = {"stride": stride, "padding": (draw(0, 4), draw(0, 4)), "groups": groups}
    check(algorithm, images, kernel, groups * draw(1, 40), after, **options)


def test_a_nan_in_the_input_reaches_the_result():
    dl.set_device("cpu")
    images = np.ones((4, 20, 20, 32), np.float32)
    images[2, 7, 9, 5] = np.nan
    layer = dl.nn.Conv2d(32, 48, 3, padding=1)
    run = dl.compile(lambda x: dl.max_pool2d(dl.relu(layer(x)), 2))
    found = np.isnan(run(images).numpy())
    assert "winograd" in run.explain()
    assert found[2, 3:5, 4:6].all()
    assert not found[[0, 1, 3]].any()
