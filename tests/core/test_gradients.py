"""The rules of `dl.grad`, and `dl.check_gradients`."""

import numpy as np
import pytest

import dlcore as dl

X = np.array([1, 2, 3], np.float32)


def test_paths_add_up_and_an_unused_tensor_gets_zeros():
    x, unused = dl.tensor(X), dl.ones(2)
    with dl.recording():
        middle = x * x
        found = dl.grad((middle * x + middle + x.detach()).sum(), [x, middle, unused])
    assert [g.tolist() for g in found] == [[5, 16, 33], [2, 3, 4], [0, 0]]


def test_one_forward_pass_serves_two_losses():
    x = dl.tensor(X)
    with dl.recording():
        y = x * x
        assert dl.grad(y[0], x).tolist() == [2, 0, 0]
        assert dl.grad(y[2], x).tolist() == [0, 0, 6]


def test_a_long_chain_needs_no_recursion():
    dl.set_device("numpy")
    x = y = dl.ones(())
    with dl.recording():
        for _ in range(1500):
            y = y + x
        assert dl.grad(y, x).item() == 1501


def outside_the_block(x):
    return dl.grad(x.sum(), x)


def from_an_earlier_block(x):
    with dl.recording():
        loss = x.sum()
    with dl.recording():
        return dl.grad(loss, x)


@dl.recording()
def through_inference(x):
    with dl.inference():
        loss = x.sum()
    return dl.grad(loss, x)


@dl.recording()
def after_an_assignment(x):
    loss = (x * x).sum()
    x.assign(x + 1)
    return dl.grad(loss, x)


@dl.recording()
def of_a_gradient(x):
    return dl.grad(dl.grad((x**3).sum(), x).sum() + x.sum(), x)


@dl.recording()
def through_an_assignment(x):
    y = x * 2
    y.assign(dl.where(y > 3, y, 0))
    return dl.grad((x + y).sum(), x)


@dl.recording()
def through_a_list(x):
    return dl.grad(dl.tensor([x.sum(), x.max()]).sum() + x.sum(), x)


@dl.recording()
def of_class_weights(x):
    return dl.grad(dl.losses.cross_entropy(dl.ones((2, 3)), [0, 2], weight=x), x)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (outside_the_block, "inside the same"),
        (from_an_earlier_block, "inside the same"),
        (through_inference, "does not depend"),
        (after_an_assignment, "assigned after"),
        (of_a_gradient, "gradients of gradients"),
        (through_an_assignment, "write x = values"),
        (through_a_list, "dl.stack"),
        (of_class_weights, "class weights have no gradient"),
    ],
)
def test_a_gradient_that_would_be_wrong_is_refused(function, message, compiled):
    with pytest.raises(dl.UsageError, match=message):
        (dl.compile(function) if compiled else function)(dl.tensor(X))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda grad: grad, "a list of 1"),
        (lambda grad: [grad, grad], "a list of 1"),
        (lambda grad: [grad], "summed over any axes"),
        (lambda grad: [X], "gave ndarray"),
    ],
)
def test_a_rule_must_give_a_gradient_like_each_input(rule, message):
    x = dl.tensor(X)
    with dl.recording(), pytest.raises(dl.InputError, match=message):
        dl.grad(dl.with_gradient(x + dl.ones((2, 3)), [x], rule).sum(), x)


def test_a_compiled_update_outdates_a_recorded_loss():
    x = dl.tensor(X)
    opt = dl.optim.SGD([x], lr=0.1)
    with dl.training():
        loss = (x * x).sum()
        opt.update(dl.grad(loss, [x]))
        with pytest.raises(dl.UsageError, match="assigned after"):
            dl.grad(loss, x)


def test_check_gradients_tells_right_from_wrong_and_keeps_the_device(host_device):
    def cube(slope):
        return lambda x: dl.with_gradient(x**3, [x], lambda grad: [grad * slope * x * x])

    assert dl.check_gradients(cube(3), X) < 1e-8
    with pytest.raises(AssertionError, match="input 0 is off"):
        dl.check_gradients(cube(3.001), X)
    assert dl.get_device() == host_device
