"""A compiled function's arguments, results and state behave as they do eagerly."""

import copy
import dataclasses
import functools
import os
import types
from collections import OrderedDict, namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.compiler.compiled import MAX_PROGRAMS, WARN_AFTER_COMPILES
from tests.conftest import use_device
from tests.core.helpers import LABELS, X, make_step, warmed
from tests.ops.check import assert_close

pytestmark = pytest.mark.usefixtures("host_device")


def test_python_arguments_are_part_of_the_key():
    compiled = dl.compile(lambda x, a, b: x * a + b)
    for a, b in [(2, 3), (3, 2), (2.5, 3), (True, 3), (np.float32(4), 3), (2, 3)]:
        assert_close(compiled(X, a=a, b=b), X * a + b)
        assert_close(compiled(X, b=a, a=b), X * b + a)


def test_a_dictionary_in_another_order_is_another_argument():
    compiled = dl.compile(lambda d: d["x"] * d["a"] + d["b"])
    assert_close(compiled({"x": X, "a": 2, "b": 3}), X * 2 + 3)
    assert_close(compiled({"x": X, "b": 2, "a": 3}), X * 3 + 2)


@pytest.mark.parametrize("slots", [False, True])
def test_equal_frozen_settings_share_a_program(slots):
    settings = dataclasses.make_dataclass("Settings", ["k"], frozen=True, slots=slots)
    compiled = dl.compile(lambda x, c: x * c.k)
    for k in (2, 2, 3, 2):
        assert_close(compiled(X, settings(k)), X * k)
    assert compiled._compiles == 2


def test_an_object_argument_is_watched():
    batch = types.SimpleNamespace(x=X.copy(), k=2)
    compiled = warmed(lambda b: dl.tensor(b.x) * b.k, batch)
    batch.k = 3
    assert_close(compiled(batch), X * 3)
    batch.x += 1
    assert_close(compiled(batch), (X + 1) * 3)


def test_arguments_and_results_nest():
    pair = namedtuple("Pair", "a b")
    compiled = dl.compile(lambda p, d: OrderedDict(s=pair(p.a + d["k"][0], "text"), n=[p.b, None]))
    for shift in range(3):
        found = compiled(pair(X + shift, X), {"k": [X]})
        assert_close(found["s"].a, 2 * X + shift)
        assert_close(found["n"][0], X)
        assert (found["s"].b, found["n"][1]) == ("text", None)


def test_one_array_passed_twice_and_then_two():
    compiled = dl.compile(lambda a, b: a - 2 * b)
    assert_close(compiled(X, X), -X)
    assert_close(compiled(X, X + 1), -X - 2)


def test_a_shorter_batch_and_another_dtype():
    compiled = dl.compile(lambda x: x.mean(0))
    for x in (X, X[:1], X.astype(np.uint8), X.astype(np.int64), X):
        assert_close(compiled(x), x.mean(0))


def test_training_mode_is_part_of_the_key():
    ones = np.ones((8, 9), np.float32)
    compiled = warmed(nn.Dropout(0.5), ones)
    with dl.training():
        assert set(compiled(ones).numpy().flat) == {0, 2}
    assert_close(compiled(ones), ones)


def test_the_cache_is_bounded_and_warns():
    use_device("numpy")
    compiled = dl.compile(lambda x, k: x * k)
    with pytest.warns(UserWarning, match="keeps changing"):
        for k in range(WARN_AFTER_COMPILES):
            assert_close(compiled(X, k), X * k)
    assert len(compiled._entries) == MAX_PROGRAMS


def test_optimizer_settings_take_effect_without_compiling():
    def train(wrap):
        dl.seed(0)
        model = nn.Linear(3, 2)
        opt = dl.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
        step = wrap(make_step(model, opt))
        for i in range(6):
            opt.lr, opt.momentum, opt.weight_decay = 0.1 / (i + 1), 0.1 * i, 0.01 * i
            step(X, LABELS)
        return model.weight, step

    found, step = train(dl.compile)
    assert_close(found, train(lambda step: step)[0])
    assert step._compiles == 1


def test_a_setting_that_was_zero_can_be_turned_on():
    weight = dl.ones(3)
    opt = dl.optim.SGD([weight], lr=0.5)

    def step():
        with dl.training():
            opt.update([dl.zeros(3)])

    compiled = warmed(step)
    opt.weight_decay = 1.0
    compiled()
    assert weight.tolist() == [0.5] * 3


def test_random_numbers_differ_by_call_and_follow_the_seed():
    compiled = dl.compile(lambda: dl.rand(5))
    found = [compiled().tolist() for _ in range(3)]
    dl.seed(0)
    assert found == [dl.rand(5).tolist() for _ in range(3)]
    assert found[0] != found[1] != found[2]
    dl.seed(0)
    assert compiled().tolist() == found[0]


def test_side_effects_run_on_calls_1_2_4_8():
    traced = []

    @dl.compile
    def function(x):
        traced.append(None)
        return x + 1

    counts = [len(traced) for _ in range(9) if function(X) is not None]
    assert counts == [1, 2, 2, 3, 3, 3, 3, 4, 4]


@pytest.mark.parametrize(
    "read", [float, bool, np.asarray, dl.Tensor.item, dl.Tensor.numpy, "{:.2f}".format]
)
def test_reading_a_value_names_the_line_and_leaves_the_tracer_clean(read):
    def function(x):
        with dl.training():
            return read(x.sum())

    with pytest.raises(dl.TraceError, match=r"test_compile.py, line \d+: return read\(x.sum"):
        dl.compile(function)(X)
    assert not dl.is_training()
    assert function(dl.tensor(X))


def test_a_trace_that_raises_changes_nothing():
    total = dl.zeros(3)

    @dl.compile
    def add(x):
        total.assign(total + 1)
        total.assign(total + x)

    with pytest.raises(dl.InputError, match="shape"):
        add(X)
    add(X[0])
    assert total.tolist() == [1, 2, 3]


def test_a_tensor_kept_by_a_side_effect_raises_when_used():
    kept = []
    dl.compile(lambda x: kept.append(x * 2))(X)
    for use in (dl.Tensor.numpy, dl.relu, dl.compile(dl.relu), dl.compile(lambda _: kept[0] + 1)):
        with pytest.raises(dl.TraceError, match="made inside a compiled function"):
            use(kept[0])


def test_results_are_kept_from_later_calls():
    total = dl.zeros((2, 3))

    @dl.compile
    def function(x):
        before = total.detach()
        total.assign(total + x)
        return x, x * 2, before, total.reshape(-1), copy.copy(total)

    results = [function(X + i) for i in range(3)]
    for i, (same, doubled, before, after, copied) in enumerate(results):
        assert_close(same, X + i)
        assert_close(doubled, 2 * (X + i))
        assert_close(before, i * X + sum(range(i)))
        assert_close(after, before.numpy().ravel() + X.ravel() + i)
        assert_close(copied, after.reshape(2, 3))


def test_assigning_to_an_argument_reaches_the_caller():
    double = dl.compile(lambda x: x.assign(x * 2))
    a, b = dl.tensor(X), dl.tensor(X)
    for tensor in (a, b, a):
        double(tensor)
    assert_close(a, 4 * X)
    assert_close(b, 2 * X)


def test_tensors_can_be_swapped():
    a, b = dl.tensor(X), dl.tensor(-X)

    @dl.compile
    def swap():
        old = a.detach()
        a.assign(b)
        b.assign(old)

    for sign in (-1, 1, -1):
        swap()
        assert_close(a, sign * X)
        assert_close(b, -sign * X)


def test_prediction_follows_training():
    model = nn.Linear(3, 2)
    predict = warmed(model, X)
    step = dl.compile(make_step(model, dl.optim.SGD(model.parameters(), lr=0.1)))
    for _ in range(3):
        step(X, LABELS)
        assert_close(predict(X), X @ model.weight.numpy() + model.bias.numpy())


def test_tensors_follow_a_change_of_device_and_back(host_device):
    total = dl.zeros(3)
    add = dl.compile(lambda: total.assign(total + 1))
    for name in (host_device, "numpy", "cpu", host_device, "numpy", "cpu"):
        use_device(name)
        add()
    assert total.tolist() == [6] * 3


def test_gradients_flow_through_a_compiled_layer():
    model = nn.Sequential(dl.compile(nn.Linear(3, 2)))
    for _ in range(3):
        with dl.recording():
            weight, _ = dl.grad(model(X).sum(), model.parameters())
        assert_close(weight, np.tile(X.sum(0)[:, None], 2))


def test_a_compiled_layers_attributes_are_the_layers():
    model = warmed(nn.Linear(3, 3), X)
    model.weight = dl.tensor(np.eye(3, dtype=np.float32))
    assert_close(copy.deepcopy(model)(X), X)
    assert_close(model(X), X)
    assert model.parameters()[0] is model.weight


def test_a_returned_array_can_be_edited():
    compiled = warmed(lambda: [np.zeros(2)])
    compiled()[0][:] = 1
    assert_close(compiled()[0], np.zeros(2))


def test_a_compiled_function_can_differentiate_its_argument():
    weight = dl.ones(3)
    gradient = dl.compile(lambda loss: dl.grad(loss, weight))
    with dl.recording():
        assert_close(gradient((weight * X).sum()), X.sum(0))


def test_a_copied_model_with_a_compiled_method_uses_its_own_weights():
    class Scale(nn.Module):
        def __init__(self):
            self.weight = dl.ones(3)

        @dl.compile
        def forward(self, x):
            return x * self.weight

    first = Scale()
    first(X)
    second = copy.deepcopy(first)
    second.weight.assign(np.full(3, 2))
    assert_close(second(X), 2 * X)
    assert_close(first(X), X)


def test_calls_from_several_threads():
    compiled = dl.compile(functools.partial(dl.maximum, 3))

    def work(shift):
        return all(
            np.array_equal(compiled(X + shift).numpy(), np.maximum(X + shift, 3)) for _ in range(50)
        )

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_call_after_a_fork():
    dl.set_threads(2)
    x = np.ones((300, 400), np.float32)
    compiled = warmed(lambda x: x @ x.T, x)
    child = os.fork()
    if not child:
        try:
            os._exit(0 if (compiled(x).numpy() == 400).all() else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_explain_lists_kernels_and_changes_no_weight():
    model = nn.Linear(3, 2)
    step = dl.compile(make_step(model, dl.optim.Adam(model.parameters())))
    with pytest.raises(dl.UsageError, match="once"):
        step.explain()
    step(X, LABELS)
    before = model.weight.tolist()
    assert "MatMul" in step.explain()
    assert model.weight.tolist() == before


def test_arguments_are_read_afresh_whatever_their_layout(host_device):
    compiled = dl.compile(lambda x: (x, x.reshape(-1) * 2))
    whole = np.arange(60, dtype=np.float32).reshape(6, 10)
    frozen = whole[:3, :5].copy()
    frozen.flags.writeable = False
    for x in [whole[3:, 5:].copy(), whole[::2, ::2], frozen, whole[:5, :3].T, whole[3:, :5] + 1]:
        same, doubled = compiled(x)
        assert same.tolist() == x.tolist()
        assert doubled.tolist() == (x.reshape(-1) * 2).tolist()
