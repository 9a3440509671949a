"""What the tests of compiled functions share."""

import numpy as np

import dlcore as dl

X = np.arange(6, dtype=np.float32).reshape(2, 3)
LABELS = np.array([1, 0])


def warmed(function, *args):
    """Compiled, and called four times: only a guard can notice a change on the fifth."""
    compiled = dl.compile(function)
    for _ in range(4):
        compiled(*args)
    return compiled


def make_step(model, opt):
    def step(x, labels):
        with dl.training():
            loss = dl.losses.cross_entropy(model(x), labels)
            opt.update(dl.grad(loss, opt.parameters))
        return loss

    return step
