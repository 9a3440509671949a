"""Seeded random shapes and settings, on every device, against the float64 reference."""

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import dlcore as dl
from tests.ops.check import Case, assert_close, check_case

# No shrinking: each attempt would compile kernels.
few = settings(max_examples=5, phases=[Phase.generate])
shapes = arrays.array_shapes(min_dims=1, max_dims=4, max_side=19)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def images(draw, least, channels):
    extra = draw(pairs(0, 9))
    return draw(st.integers(1, 5)), least[0] + extra[0], least[1] + extra[1], channels


@few
@given(
    st.data(), pairs(1, 5), pairs(1, 3), pairs(0, 3), pairs(1, 2), st.integers(1, 3), pairs(1, 20)
)
def test_convolution(device, data, kernel, stride, padding, dilation, groups, channels):
    least = [max((k - 1) * d + 1 - 2 * p, 1) for k, d, p in zip(kernel, dilation, padding)]
    x = data.draw(images(least, channels[0] * groups))
    weight = (*kernel, channels[0], channels[1] * groups)
    options = (None, stride, padding, dilation, groups)
    check_case(Case("conv", lambda x, w: dl.conv2d(x, w, *options), [x, weight]))


@few
@given(st.data(), pairs(1, 4), pairs(1, 3), st.integers(1, 20), st.booleans())
def test_pooling(device, data, kernel, stride, channels, ceil_mode):
    window = (kernel, stride, [data.draw(st.integers(0, size // 2)) for size in kernel])

    def both(x):
        return tuple(f(x, *window, ceil_mode=ceil_mode) for f in (dl.max_pool2d, dl.avg_pool2d))

    check_case(Case("pool", both, [data.draw(images(kernel, channels))]))


@few
@given(st.integers(1, 150), st.integers(1, 150), st.integers(1, 150))
def test_matrix_product(device, rows, depth, columns):
    check_case(Case("matmul", dl.matmul, [(rows, depth), (depth, columns)]))


@few
@given(arrays.mutually_broadcastable_shapes(num_shapes=3, max_dims=4, max_side=19))
def test_broadcasting(device, found):
    check_case(Case("broadcast", lambda a, b, c: a * b - c, list(found.input_shapes)))


@few
@given(st.data(), shapes)
def test_reductions(device, data, shape):
    axes = data.draw(arrays.valid_tuple_axes(len(shape), min_size=1))
    check_case(Case("reduce", lambda x: (abs(x).sum(axes), x.max(axes)), [shape]))


@settings(max_examples=100)
@given(st.data(), shapes)
def test_any_basic_index_is_numpys(data, shape):
    dl.set_device("numpy")
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    key = data.draw(arrays.basic_indices(shape, allow_newaxis=True).filter(lambda k: x[k].size))
    assert_close(dl.tensor(x)[key], x[key], 0)
