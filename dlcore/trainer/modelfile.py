"""`dl.save` and `dl.load`: a model's weights, layers, class names and preprocessing in one file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dlcore import nn
from dlcore.core import faults
from dlcore.core.errors import InputError
from dlcore.core.tensor import Tensor
from dlcore.data.augment import Preprocessing
from dlcore.data.naming import some
from dlcore.trainer import architecture, tensorfile

MODEL_FILE = "model.safetensors"
TRAINING = "training/"  # before the names of what a checkpoint holds besides the model
# What `fit` and `models.create` leave on a model, besides `preprocessing`.
ATTRIBUTES = ("class_names", "trained_on", "catalogue_name", "image_size", "is_pretrained")

AnyPath = str | os.PathLike[str]


def checked_model(model: Any) -> nn.Module:
    model = getattr(model, "__wrapped__", model)  # a compiled model
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must come first and be an nn.Module, but got {model!r:.60}")
    return model


def on_host(tensors: Mapping[str, Tensor], prefix: str = "") -> dict[str, np.ndarray]:
    """The tensors' values, to be read at once: those in host memory are not copied."""
    faults.raise_if_faulted()
    return {
        prefix + name: t.storage if isinstance(t.storage, np.ndarray) else t.numpy()
        for name, t in tensors.items()
    }


def about_model(model: nn.Module) -> dict[str, Any]:
    preprocessing = getattr(model, "preprocessing", None)
    return {
        "architecture": architecture.describe(model),
        "preprocessing": vars(preprocessing) if isinstance(preprocessing, Preprocessing) else None,
        **{name: np.asarray(getattr(model, name, None)).tolist() for name in ATTRIBUTES},
    }


def save(model: nn.Module, path: AnyPath) -> None:
    """Write a model as a safetensors file. An earlier file is replaced only by a whole one."""
    model, path = checked_model(model), Path(path).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a folder: name a file, such as {path / MODEL_FILE}")
    tensorfile.write(path, on_host(model.state()), about_model(model))


def load(path: AnyPath, model: nn.Module | None = None) -> nn.Module:
    """The model in a file, a checkpoint or a run's folder.

    One with layers of your own cannot be rebuilt from a file: build it, and pass it as `model`.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError("dl.load takes the path first: dl.load(path) or dl.load(path, model)")
    path = Path(path).expanduser()
    path = path / MODEL_FILE if path.is_dir() else path
    arrays, about = tensorfile.read(path)
    weights = {name: array for name, array in arrays.items() if not name.startswith(TRAINING)}
    if model is None and about.get("architecture") is None:
        raise InputError(
            f"{path} holds a model with its own layers, functions or shared weights, and a file "
            "never holds code: build the model in Python, and call dl.load(path, model)"
        )
    try:
        attributes = _attributes(about)
        if model is None:
            elements = sum(array.size for array in weights.values())
            model = architecture.build(about["architecture"], elements)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(f"cannot rebuild the model in {path}: {error}") from None
    model = checked_model(model)
    restore(model.state(), weights, path)
    vars(model).update(attributes)
    return model


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _attributes(about: dict[str, Any]) -> dict[str, Any]:
    found = {name: _frozen(about[name]) for name in ATTRIBUTES if about.get(name) is not None}
    if fields := about.get("preprocessing"):
        found["preprocessing"] = Preprocessing(**{k: _frozen(v) for k, v in fields.items()})
    return found


def restore(tensors: Mapping[str, Tensor], arrays: Mapping[str, np.ndarray], path: Path) -> None:
    """Assign all of the arrays or, if any does not fit, none."""
    faults = [f"the file lacks {name}" for name in tensors if name not in arrays]
    faults += [f"the model has no {name}" for name in arrays if name not in tensors]
    faults += [
        f"{name} is {arrays[name].shape} in the file but {tensor.shape} in the model"
        for name, tensor in tensors.items()
        if name in arrays and arrays[name].shape != tensor.shape
    ]
    if faults:
        raise InputError(f"{path} is of another model: {some(faults, 3)}")
    for name, tensor in tensors.items():
        tensor.assign(arrays[name])
