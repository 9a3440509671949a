"""Training steps and forward passes of one net in dlcore and in each peer, from equal weights.

Each maker takes (model, images, labels) and returns a function of no arguments that does the work
once and returns a NumPy value: the loss, or the logits.
"""

import copy
import io
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from nets import torch_twin

import dlcore as dl
from dlcore import nn

# A rate so low that no net leaves its starting point, where its activations are typical.
LR, MOMENTUM = 1e-5, 0.9
Work = Callable[[], Any]


def dlcore_step(
    model: nn.Module,
    images: Any,
    labels: Any,
    compiled: bool = True,
    lr: float = LR,
    local: bool = False,
) -> Work:
    model = copy.deepcopy(model)
    optimizer = dl.optim.SGD(model.parameters(), lr, MOMENTUM)

    def step(images: Any, labels: Any) -> dl.Tensor:
        with dl.training():
            loss = dl.losses.cross_entropy(model(images), labels)
            optimizer.update(dl.grad(loss, optimizer.parameters, local=local))
        return loss

    run = dl.compile(step) if compiled else step

    def work() -> float:
        return run(images, labels).item()

    work.compiled = run
    return work


def dlcore_forward(model: nn.Module, images: Any, labels: Any) -> Work:
    forward = dl.compile(model)

    def work() -> np.ndarray:
        return forward(images).numpy()

    work.compiled = forward
    return work


def _in_torch(model: nn.Module, images: Any, channels_last: bool) -> tuple[Any, Any]:
    import torch

    torch.set_num_threads(dl.get_threads())
    layout = torch.channels_last if channels_last else torch.contiguous_format
    inputs = torch.tensor(images).permute(0, 3, 1, 2).contiguous(memory_format=layout)
    return torch_twin(model).to(memory_format=layout), inputs


def torch_step(
    model: nn.Module,
    images: Any,
    labels: Any,
    channels_last: bool,
    compiled: bool = False,
    lr: float = LR,
    wrap: Callable[[Any], Any] | None = None,
) -> Work:
    import torch

    twin, inputs = _in_torch(model, images, channels_last)
    twin, targets = wrap(twin) if wrap else twin, torch.tensor(labels)
    optimizer = torch.optim.SGD(twin.parameters(), lr, MOMENTUM, fused=True)

    def loss_of(inputs: Any, targets: Any) -> Any:
        return torch.nn.functional.cross_entropy(twin(inputs), targets)

    if compiled:
        torch.compiler.reset()
        loss_of = torch.compile(loss_of, dynamic=False)

    def work() -> float:
        optimizer.zero_grad()
        loss = loss_of(inputs, targets)
        loss.backward()
        optimizer.step()
        return loss.item()

    return work


def torch_forward(model: nn.Module, images: Any, labels: Any, channels_last: bool) -> Work:
    import torch

    twin, inputs = _in_torch(model, images, channels_last)
    twin.eval()
    return torch.inference_mode()(lambda: twin(inputs).numpy())


def onnxruntime_forward(model: nn.Module, images: Any, labels: Any) -> Work:
    import onnxruntime
    import torch

    twin, inputs = _in_torch(model, images, channels_last=False)
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(twin.eval(), (inputs,), file, input_names=["images"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = dl.get_threads()
    session, feed = (
        onnxruntime.InferenceSession(file.getvalue(), options),
        {"images": inputs.numpy()},
    )
    return lambda: session.run(None, feed)[0]


def _in_jax(layer: Any, x: Any, weights: Callable[[dl.Tensor], Any], key: Any) -> Any:
    """One of dlcore's layers, in training, on JAX arrays."""
    import jax
    from jax import lax
    from jax import numpy as jnp

    def pooled(start: float, combine: Any) -> Any:
        size, stride, pad = layer.kernel_size, layer.stride or layer.kernel_size, layer.padding
        pads = [(0, 0), (pad, pad), (pad, pad), (0, 0)]
        return lax.reduce_window(
            x, start, combine, (1, size, size, 1), (1, stride, stride, 1), pads
        )

    match layer:
        case nn.Sequential():
            for number, inner in enumerate(layer.layers):
                x = _in_jax(inner, x, weights, jax.random.fold_in(key, number))
            return x
        case nn.Residual():
            skipped = x if layer.shortcut is None else _in_jax(layer.shortcut, x, weights, key)
            return skipped + _in_jax(layer.body, x, weights, key)
        case nn.Conv2d():
            bias = 0 if layer.bias is None else weights(layer.bias)
            return bias + lax.conv_general_dilated(
                x,
                weights(layer.weight),
                (layer.stride,) * 2,
                [(layer.padding,) * 2] * 2,
                rhs_dilation=(layer.dilation,) * 2,
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
                feature_group_count=layer.groups,
            )
        case nn.Linear():
            return x @ weights(layer.weight) + weights(layer.bias)
        case nn.MaxPool2d():
            return pooled(-np.inf, lax.max)
        case nn.AvgPool2d():
            return pooled(0.0, lax.add) / layer.kernel_size**2
        case nn.AdaptiveAvgPool2d():
            for axis, count in enumerate(layer.output_size, 1):
                if (n := x.shape[axis]) != count:
                    spans = [(i * n // count, -(-(i + 1) * n // count)) for i in range(count)]
                    x = jnp.stack(
                        [lax.slice_in_dim(x, *s, axis=axis).mean(axis) for s in spans], axis
                    )
            return x
        case nn.BatchNorm2d():
            centred = x - x.mean((0, 1, 2))
            scale = weights(layer.weight) * lax.rsqrt((centred**2).mean((0, 1, 2)) + layer.eps)
            return centred * scale + weights(layer.bias)
        case nn.LocalResponseNorm():
            sums = lax.reduce_window(x * x, 0.0, lax.add, (1, 1, 1, layer.size), (1,) * 4, "SAME")
            return x * (layer.k + layer.alpha / layer.size * sums) ** -layer.beta
        case nn.Dropout():
            return x * jax.random.bernoulli(key, 1 - layer.p, x.shape) / (1 - layer.p)
        case nn.Flatten():
            return x.reshape(len(x), -1)
    return {nn.ReLU: jax.nn.relu, nn.Tanh: jnp.tanh}[type(layer)](x)


def jax_step(model: nn.Module, images: Any, labels: Any, lr: float = LR) -> Work:
    import jax
    from jax import numpy as jnp

    order = {tensor: position for position, tensor in enumerate(model.parameters())}
    inputs = jnp.asarray(images), jnp.asarray(labels)

    def loss_of(weights: Any, key: Any, images: Any, labels: Any) -> Any:
        logits = _in_jax(model, images, lambda tensor: weights[order[tensor]], key)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()

    @partial(jax.jit, donate_argnums=0)
    def step(state: Any, images: Any, labels: Any) -> Any:
        weights, velocities, count = state
        key = jax.random.fold_in(jax.random.key(0), count)
        loss, grads = jax.value_and_grad(loss_of)(weights, key, images, labels)
        velocities = [MOMENTUM * v + g for v, g in zip(velocities, grads)]
        return ([w - lr * v for w, v in zip(weights, velocities)], velocities, count + 1), loss

    weights = [jnp.array(tensor.numpy()) for tensor in order]
    state = weights, [jnp.zeros_like(w) for w in weights], jnp.array(0)

    def work() -> float:
        nonlocal state
        state, loss = jax.block_until_ready(step(state, *inputs))
        return float(loss)

    return work


# For each kind of work, dlcore comes first.
MAKERS: dict[str, dict[str, Callable[..., Work]]] = {
    "train": {
        "dlcore": dlcore_step,
        "torch": partial(torch_step, channels_last=False),
        "torch-nhwc": partial(torch_step, channels_last=True),
        "torch-compile": partial(torch_step, channels_last=True, compiled=True),
        "jax": jax_step,
    },
    "eager": {
        "dlcore": partial(dlcore_step, compiled=False),
        "torch": partial(torch_step, channels_last=False),
        "torch-nhwc": partial(torch_step, channels_last=True),
    },
    "infer": {
        "dlcore": dlcore_forward,
        "torch": partial(torch_forward, channels_last=False),
        "torch-nhwc": partial(torch_forward, channels_last=True),
        "onnxruntime": onnxruntime_forward,
    },
}
