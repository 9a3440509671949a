"""ONNX's own node cases, on our layers and kernels."""

import warnings
from collections import Counter

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.core.tensor import apply, apply_all
from dlcore.ops.conv import Conv
from dlcore.ops.matmul import MatMul
from dlcore.ops.pool import MaxPool
from dlcore.ops.window import Window

onnx = pytest.importorskip("onnx", "1.24")
pytestmark = pytest.mark.extras

# Parts of the names of the cases that dlcore has no operation for, and their counts.
OUTSIDE = {
    "_3d_": 10,
    "averagepool_1d_dilations": 2,
    "averagepool_2d_dilations": 3,
    "empty": 4,  # a tensor has at least one element
    "float16": 1,
    "uint8": 1,
    "peepholes": 1,
}
COUNTS = {"AveragePool": 13, "BatchNormalization": 4, "Conv": 6, "Gemm": 18, "LRN": 2}
COUNTS |= {"LSTM": 5, "MaxPool": 14, "Softmax": 7}


def nhwc(x):
    return dl.tensor(np.moveaxis(x[:, :, None] if x.ndim == 3 else x, 1, 3))


def nchw(y, ndim=4):
    y = np.moveaxis(y.numpy(), 3, 1)
    return y[:, :, 0] if ndim == 3 else y


def window_of(x, kernel_shape, strides=(), pads=(0,) * 4, dilations=(), auto_pad=b""):
    size, stride, dilation = ((1, 1, *xs)[-2:] for xs in (kernel_shape, strides, dilations))
    if not auto_pad.startswith(b"SAME"):
        return Window(size, stride, tuple(pads[:2]), tuple(pads[2:]), dilation)
    totals = [(n - 1) // s * s + k - n for n, s, k in zip(x.shape[2:], stride, size)]
    halves = tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals)
    return Window(size, stride, *halves[:: 1 if auto_pad == b"SAME_UPPER" else -1], dilation)


def conv(x, w, **geometry):
    weight = dl.tensor(w.transpose(2, 3, 1, 0))
    return [nchw(apply(Conv(window_of(x, **geometry)), nhwc(x), weight))]


def max_pool(x, ceil_mode=0, storage_order=0, **geometry):
    w = window_of(x, **geometry)
    if ceil_mode:
        return [nchw(dl.max_pool2d(nhwc(x), w.size, w.stride, w.before, w.dilation, True))]
    maxima, places = apply_all(MaxPool(w), nhwc(x))
    # Ours count within the window, and ONNX's within the image.
    taps, cells = np.divmod(nchw(places).astype(int), w.size[1]), np.indices(maxima.shape[1:3])
    pixels = [cells[i] * w.stride[i] + taps[i] * w.dilation[i] - w.before[i] for i in (0, 1)]
    indices = np.ravel_multi_index(pixels, nhwc(x).shape[1:3], order="CF"[storage_order])
    return [nchw(maxima, x.ndim), indices]


def average_pool(x, ceil_mode=0, count_include_pad=0, **geometry):
    w = window_of(x, **geometry)
    if w.before == w.after and all(2 * pad <= size for pad, size in zip(w.before, w.size)):
        means = dl.avg_pool2d(nhwc(x), w.size, w.stride, w.before, ceil_mode, count_include_pad)
        return [nchw(means, x.ndim)]

    def padded_mean(values):  # our layer, like PyTorch's, pads evenly and by half a window at most
        padded = dl.pad(nhwc(values), [(0, 0), *zip(w.before, w.after), (0, 0)])
        return dl.avg_pool2d(padded, w.size, w.stride)

    return [nchw(padded_mean(x) / (1 if count_include_pad else padded_mean(np.ones_like(x))))]


def lrn(x, size, alpha=1e-4, beta=0.75, bias=1.0):
    return [nchw(nn.LocalResponseNorm(size, alpha, beta, bias)(nhwc(x)))]


def gemm(a, b, c=0.0, alpha=1.0, beta=1.0, transA=0, transB=0):
    if a.ndim == 2:
        product = apply(MatMul(bool(transA), bool(transB)), dl.tensor(a), dl.tensor(b))
    else:
        product = dl.matmul(a.swapaxes(-1, -2) if transA else a, b.T if transB else b)
    return [(alpha * product + beta * dl.tensor(c)).numpy()]


def softmax(x, axis=-1):
    return [dl.softmax(x, axis).numpy()]


def batch_norm(x, *vectors, epsilon=1e-5, training_mode=0):
    layer = nn.BatchNorm2d(x.shape[1], epsilon)
    for tensor, values in zip(layer.state().values(), vectors):
        tensor.assign(values)
    with dl.training() if training_mode else dl.inference():
        y = layer(nhwc(x))
    # We track the unbiased variance, as PyTorch does, and ONNX the biased.
    kept, count = 0.9 * vectors[3], x.size // x.shape[1]
    variance = kept + (layer.running_var.numpy() - kept) * (count - 1) / count
    return [nchw(y), layer.running_mean.numpy(), variance]


def lstm(x, w, r, b=None, *, hidden_size, layout=0, direction=b"forward"):
    def in_our_order(gates):  # ONNX's is input, output, forget, cell
        return np.concatenate([np.split(gates, 4)[i] for i in (0, 2, 3, 1)]).T

    layer = nn.LSTM(x.shape[2], hidden_size, 1, b is not None, layout, 0, len(w) == 2)
    biases = [] if b is None else np.split(b, 2, axis=1)
    arrays = [part[side] for side in range(len(w)) for part in (w, r, *biases)]
    for tensor, array in zip(layer.parameters(), arrays, strict=True):
        tensor.assign(in_our_order(array))
    y, state = layer(x[::-1] if direction == b"reverse" else x)
    h, c = (part.numpy().swapaxes(0, layout) for part in state)
    return [y.numpy()[:, :, None], h, c]  # only the case with the batch first asks for y


RUNNERS = {"AveragePool": average_pool, "BatchNormalization": batch_norm, "Conv": conv}
RUNNERS |= {"Gemm": gemm, "LRN": lrn, "LSTM": lstm, "MaxPool": max_pool, "Softmax": softmax}


def run_case(case):
    (node,), ((inputs, expected),) = case.model.graph.node, case.data_sets
    settings = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    results = RUNNERS[node.op_type](*inputs, **settings)
    found = [result for result, name in zip(results, node.output) if name]
    for result, wanted in zip(found, expected, strict=True):
        assert result.shape == wanted.shape, case.name
        np.testing.assert_allclose(result, wanted, case.rtol, case.atol, err_msg=case.name)
    return node.op_type


def test_the_node_cases_pass_on_the_reference_and_the_tuned_kernels():
    """One test, since making the cases takes seconds in each process."""
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):  # of overflows in other operators' cases
        cases = load_model_tests(kind="node")
    cases = [c for c in cases if [n.op_type in RUNNERS for n in c.model.graph.node] == [True]]
    assert {part: sum(part in case.name for case in cases) for part in OUTSIDE} == OUTSIDE
    cases = [case for case in cases if not any(part in case.name for part in OUTSIDE)]
    for device in ("numpy", "cpu"):
        dl.set_device(device)
        assert Counter(map(run_case, cases)) == COUNTS
