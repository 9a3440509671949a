"""Tensors behave as NumPy's arrays do, except that none ever changes another."""

import copy

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from tests.ops.check import assert_close

pytestmark = pytest.mark.usefixtures("host_device")

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)

DERIVED = [
    lambda x: x.detach(),
    lambda x: x.reshape(x.shape),
    lambda x: x.reshape(-1),
    lambda x: x.astype("float32"),
    lambda x: x.transpose(0, 1, 2),
    lambda x: x[...],
    lambda x: x[0],
    lambda x: x.sum(()),
    dl.tensor,
    copy.deepcopy,
    nn.Buffer.of,
]


@pytest.mark.parametrize("derive", DERIVED)
@pytest.mark.parametrize("assigned_before", [False, True])
def test_assign_changes_one_tensor_only(derive, assigned_before):
    x = dl.tensor(X)
    if assigned_before:
        x.assign(X)
    first, second = derive(x), derive(x)
    first.assign(-first)
    assert_close(x, X)
    x.assign(X + 1)
    assert_close(second, -first.numpy())


def test_arrays_going_in_and_out_are_copies():
    source = X.copy()
    x = dl.tensor(source)
    source[...] = -1
    x.numpy()[...] = -1
    np.asarray(x)[...] = -1
    assert_close(x, X)


def test_an_array_exported_by_dlpack_keeps_its_values():
    x = dl.tensor(X, copy=False)
    exported = np.from_dlpack(x)
    x.assign(-X)
    assert_close(exported, np.arange(24.0).reshape(X.shape))
    assert_close(X, exported)


@pytest.mark.parametrize(
    "key",
    np.s_[
        1, -1, :, 1:, ::-1, (0, 2), (..., 1), (None, ..., None), (1, 2, 3), [1, 0, -1],
        np.int64(1), np.s_[:, 5:0:-2], np.s_[:, -9:9, 1::2], np.array([[0], [1]]),
    ],
)  # fmt: skip
def test_indexing_is_numpys(key):
    assert_close(dl.tensor(X)[key], X[key], 0)


@pytest.mark.parametrize("name", ["sum", "max", "min", "mean", "var"])
@pytest.mark.parametrize("axis", [None, -1, (2, 0)])
def test_reductions_are_numpys(name, axis):
    for keepdims in (False, True):
        found = getattr(dl.tensor(X), name)(axis, keepdims=keepdims)
        assert_close(found, getattr(X, name)(axis, keepdims=keepdims))


def test_argmax_is_numpys():
    x = np.array([[1, 3, 3], [np.nan, 9, np.nan]], np.float32)
    for axis in (None, 0, 1):
        assert dl.tensor(x).argmax(axis).tolist() == x.argmax(axis).tolist()


def test_dtypes_are_32_bits_at_most():
    pixels, counts = dl.tensor(np.uint8([200])), dl.tensor(np.int64([3]))
    floats = [
        dl.tensor([0.5]),
        pixels / 255,
        counts * 0.5,
        counts / counts,
        dl.ones(1) * np.float64(2),
    ]
    assert {str(x.dtype) for x in floats} == {"float32"}
    assert {str(x.dtype) for x in (counts, counts + pixels, pixels.sum(), counts**2)} == {"int32"}


def test_the_mean_of_pixels_does_not_wrap():
    assert dl.tensor(np.full(300, 255, np.uint8)).mean().item() == 255


def test_an_array_on_the_left_gives_a_tensor():
    assert_close((X - dl.ones(4)).numpy(), X - 1)
    assert_close((X @ dl.ones(4)).numpy(), X.sum(-1))


def test_a_single_number_converts_and_prints():
    loss = dl.tensor(1.25)
    assert (float(loss), int(loss), f"{loss:.1f}", repr(loss)) == (1.25, 1, "1.2", "tensor(1.25)")
    assert ["cat", "dog"][dl.tensor([0.1, 0.9]).argmax()] == "dog"
    assert_close(X[dl.tensor([1])], X[[1]])


def test_augmented_assignment_makes_a_new_tensor():
    total = start = dl.zeros(())
    total += 2
    assert (start.item(), total.item()) == (0, 2)


def test_random_numbers_have_their_moments_and_no_pattern():
    uniform, again, normal = dl.rand(100_000).numpy(), dl.rand(100_000).numpy(), dl.randn(100_000)
    assert 0 <= uniform.min() < uniform.max() < 1
    found = [uniform.mean(), uniform.var(), normal.mean().item(), normal.var().item()]
    assert found == pytest.approx([1 / 2, 1 / 12, 0, 1], abs=0.015)
    assert abs(np.corrcoef(uniform, again)[0, 1]) < 0.015
    assert abs(np.corrcoef(uniform[1:], uniform[:-1])[0, 1]) < 0.015
