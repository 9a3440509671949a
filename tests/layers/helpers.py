import numpy as np

import dlcore as dl


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def leaves(result):
    return [x for part in result for x in leaves(part)] if isinstance(result, tuple) else [result]


def disturbed(layer):
    """With no parameter left at zero or one, where a slip would not show."""
    for seed, parameter in enumerate(layer.parameters()):
        parameter.assign(parameter.numpy() + 0.1 * normal(parameter.shape, seed))
    return layer


def results_and_gradients(layer, *inputs, compiled=False):
    """The results, then the gradients of their weighted sum for float inputs and parameters."""

    def function(*inputs):
        with dl.recording():
            results = leaves(layer(*inputs))
            loss = sum((y * normal(y.shape, 1)).sum() for y in results)
            floats = [x for x in leaves(inputs) if x.dtype.kind == "f"]
            return [*results, *dl.grad(loss, [*floats, *layer.parameters()])]

    tensors = [tuple(map(dl.tensor, x)) if isinstance(x, tuple) else dl.tensor(x) for x in inputs]
    return [y.numpy() for y in (dl.compile(function) if compiled else function)(*tensors)]
