"""PyTorch's weights, brought to dlcore's layouts."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from dlcore import nn
from dlcore.core.errors import InputError
from dlcore.core.spec import FLOAT32
from dlcore.core.tensor import Tensor
from dlcore.data.naming import some
from dlcore.interop.flattening import Order, reordered_weights
from dlcore.interop.tracing import sample_spec, traced

Arrays = dict[str, np.ndarray]
# PyTorch's axes, in the order in which each layer's weights have them.
AXES = {
    nn.Conv2d: (2, 3, 1, 0),
    nn.ConvTranspose2d: (2, 3, 1, 0),
    nn.Conv1d: (2, 1, 0),
    nn.Linear: (1, 0),
    nn.RNN: (1, 0),
    nn.LSTM: (1, 0),
}
BLOCK = {"conv1": "body.0", "bn1": "body.1", "conv2": "body.3", "bn2": "body.4"}
# torchvision's names for the layers of catalogue models, and ours. The head comes last.
TORCHVISION = {
    "alexnet": {f"features.{i}": str(i) for i in (0, 3, 6, 8, 10)}
    | {f"classifier.{i}": str(15 + i) for i in (1, 4, 6)},
    "resnet18": {"conv1": "0", "bn1": "1"}
    | {
        f"layer{1 + block // 2}.{block % 2}.{theirs}": f"{4 + 2 * block}.{ours}"
        for block in range(8)
        for theirs, ours in (BLOCK | {"downsample": "shortcut"}).items()
    }
    | {"fc": "22"},
}


def load_pytorch(
    model: nn.Module,
    weights: str | os.PathLike[str] | Mapping[str, Any],
    *,
    names: Mapping[str, str] | None = None,
    example: Any = None,
) -> nn.Module:
    """Give `model` all of a PyTorch model's weights or, if any does not fit, none.

    `weights` is a safetensors file or a `state_dict()`. `names` maps PyTorch's names for layers to
    the model's, where they differ. `example` is a batch of inputs, for a model that does not know
    its images' size.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must come first and be an nn.Module, but got {model!r:.60}")
    if names is None:
        names = TORCHVISION.get(getattr(model, "catalogue_name", ""), {})
    arrays = {_renamed(name, names): array for name, array in read_weights(weights).items()}
    tensors, layers = model.state(), model.named_modules()
    faults = [f"the model has no {name}" for name in arrays if name not in tensors]
    values = {}
    for name, tensor in tensors.items():
        layer = layers.get(name.rpartition(".")[0])
        if name in arrays:
            values[tensor] = array = _transposed(arrays[name], layer)
            if array.shape != tensor.shape:
                faults.append(f"{name} would be {array.shape} but is {tensor.shape} in the model")
        elif getattr(layer, "affine", True) or "running_" in name:
            faults.append(f"the weights lack {name}")
    if faults:
        raise InputError(
            f"the weights are of another model: {some(faults, 3)}. If only the layers' names "
            "differ, pass names={PyTorch's name: the model's} to dl.interop.load_pytorch"
        )
    for tensor, (axis, order) in _orders(model, example).items():
        if tensor in values:
            values[tensor] = values[tensor].take(order, axis)
    for tensor, array in values.items():
        tensor.assign(array)
    return model


def _renamed(name: str, names: Mapping[str, str]) -> str:
    """By the longest match of whole parts."""
    matches = [prefix for prefix in names if f"{name}.".startswith(f"{prefix}.")]
    prefix = max(matches, key=len, default="")
    parts = names.get(prefix, ""), name.removeprefix(prefix).lstrip(".")
    return ".".join(filter(None, parts))


def _transposed(array: np.ndarray, layer: nn.Module | None) -> np.ndarray:
    axes = next((axes for kind, axes in AXES.items() if isinstance(layer, kind)), ())
    return array.transpose(axes) if len(axes) == array.ndim else array


def _orders(model: nn.Module, example: Any) -> dict[Tensor, Order]:
    if all(tensor.ndim != 2 for tensor in model.state().values()):
        return {}  # no dense layer, so no need to know the input
    sample = sample_spec(model, example)
    if len(sample.shape) == 3:  # images, which the model takes as floats
        sample = sample._replace(dtype=FLOAT32)
    return reordered_weights(traced(model, sample, 2))


def read_weights(source: str | os.PathLike[str] | Mapping[str, Any]) -> Arrays:
    """A state dictionary's arrays, without batch norm's counters."""
    arrays = source if isinstance(source, Mapping) else _read_file(Path(source).expanduser())
    return {
        name: np.asarray(array)
        for name, array in arrays.items()
        if not name.endswith("num_batches_tracked")
    }


def _read_file(path: Path) -> Arrays:
    if not path.is_file():
        raise InputError(f"there is no file of weights {path}")
    try:
        with safe_open(path, "numpy") as file:
            if "dlcore" not in (file.metadata() or {}):
                return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, TypeError) as error:
        raise InputError(
            f"cannot read {path} as safetensors ({error}). A .pt or .pth file can run code, so "
            "dlcore opens none. In PyTorch, save it with "
            "safetensors.torch.save_file(model.float().state_dict(), 'model.safetensors')"
        ) from None
    raise InputError(f"{path} was written by dlcore, not PyTorch: read it with dl.load")
