"""One class gives the command's flags, the keys of a TOML file and the options of `fit`."""

import dataclasses
import difflib
import json
import math
import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args

import numpy as np

from dlcore.core.errors import InputError
from dlcore.data.augment import Augmentation

Device = Literal["auto", "cuda", "cpu", "numpy"]
Precision = Literal["fp32", "tf32", "bf16", "fp16", "fastest"]
MAX_CONFIG_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Basics:
    """All settings but those of augmentation."""

    model: str = "lenet5"
    """mlp, lenet5, lenet5-1998, lenet-caffe, ciresan, alexnet, alexnet-2012, zfnet or resnet18."""
    data: str = "mnist-sample"
    """A data set's name or path."""
    classes: int | str | None = None
    """Use only some classes: a count, or a file of names."""
    per_class: int | None = None
    """Use at most this many training images of each class."""
    image_size: int | None = None
    """The side of the model's input in pixels, if not its usual one."""
    pretrained: bool | str = False
    """Start from ImageNet's weights, or from those in a safetensors file or an earlier run."""
    freeze: bool = False
    """Train only the last layer. The rest stays fixed, its batch-norm statistics too."""

    epochs: int = 10
    """Passes over the training images."""
    batch_size: int = 64
    """Images in each pass through the model."""
    accumulate: int = 1
    """Add up this many batches' gradients for each update."""
    optimizer: Literal["sgd", "adam", "adamw"] = "adamw"
    """SGD uses Nesterov's momentum."""
    lr: float = 3e-3
    """The highest learning rate."""
    head_lr_factor: float = 1.0
    """The last layer's rate is this many times lr."""
    momentum: float = 0.9
    """SGD's momentum, or Adam's first beta."""
    weight_decay: float = 0.01
    """As the optimizer defines it."""
    schedule: Literal["one-cycle", "cosine", "step", "constant"] = "one-cycle"
    """How the rate changes. "step" divides it by 10 after each third of the run."""
    warmup: float = 0.3
    """The share of a one-cycle run in which the rate rises."""
    label_smoothing: float = 0.0
    """The share of each target that is spread over all classes."""
    clip_norm: float | None = None
    """Limit the joint norm of the gradients."""
    max_norm: float | None = None
    """Limit the length of each unit's incoming weights."""
    early_stopping: int | None = None
    """Stop after this many epochs with no lower validation loss, and keep the best weights."""
    seed: int = 0
    """Decides initial weights, order, augmentation and dropout."""

    device: Device | None = None
    """Where to run. If not set: auto, or in Python the device in use."""
    precision: Precision | None = None
    """Of convolutions and matrix products. "fastest" is bf16, else fp16, else fp32."""
    threads: int | None = None
    """CPU threads. If not set, one for each core."""

    config: Path | None = None
    """A TOML file of these settings, which flags override."""
    out: Path | None = None
    """The run's folder. If not set, the command makes runs/MODEL-N."""
    resume: bool = False
    """Continue the run in --out, or else the latest in runs/."""
    checkpoint_minutes: float = 5.0
    """Also save a checkpoint this often within an epoch."""
    verbose: bool = True
    """Show progress."""
    tensorboard: Path | None = None
    """Also log each epoch to this folder, for TensorBoard."""

    normalize: bool = False
    """Bring each channel to mean 0 and deviation 1, rather than only dividing pixels by 255."""
    ten_crop: bool = False
    """Validate on the mean of ten crops of each image."""
    augment: bool = True
    """If false, none of the changes below is made."""


@dataclass(frozen=True, kw_only=True)
class Settings(Augmentation, Basics):
    """Train a model. What you do not set comes from the model's recipe."""


TYPES: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(Settings)}
# Not kept with a run, so that its config.toml can start another.
PASSING = ("config", "out", "resume", "verbose", "tensorboard")

# Numbers that are not listed may be 0 or more.
LIMITS: list[tuple[str, Callable[[Any], bool], tuple[str, ...]]] = [
    ("1 or more", lambda x: x >= 1, ("epochs", "batch_size", "accumulate", "early_stopping")),
    ("1 or more", lambda x: x >= 1, ("classes", "per_class", "threads")),
    ("from 1 to 8192", lambda x: 1 <= x <= 8192, ("image_size",)),
    ("above 0", lambda x: x > 0, ("clip_norm", "max_norm", "elastic_blur")),
    ("above 0 and at most 1", lambda x: 0 < x <= 1, ("crop",)),
    ("at least 0 and below 1", lambda x: 0 <= x < 1, ("momentum", "warmup", "label_smoothing")),
    ("a share, at least 0 and below 1", lambda x: 0 <= x < 1, ("shift", "zoom")),
    ("from 0 to 180", lambda x: 0 <= x <= 180, ("rotate",)),
    ("from 0 to 60", lambda x: 0 <= x <= 60, ("shear",)),
    ("from 0 to 2^63 - 1", lambda x: 0 <= x < 2**63, ("seed",)),
]
WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
}


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options under their proper names and with their proper types. None means not set."""
    found = {}
    for key, value in options.items():
        name = key.lower().replace("-", "_").replace(" ", "_")
        if name not in TYPES:
            raise InputError(f"there is no setting {key!r}: {_hint(name, value)}")
        if name in found:
            raise InputError(f"{name} is set twice: remove one")
        if value is not None:
            found[name] = _within_limits(name, _converted(name, value))
    return found


def _hint(name: str, value: Any) -> str:
    if isinstance(value, dict):
        return f"remove the [{name}] heading, as settings stand at the top level"
    close = ["lr"] if name == "learning_rate" else difflib.get_close_matches(name, TYPES, 1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(TYPES)}"


def _allowed(annotation: Any) -> list[Any]:
    """The types and the literal words of an annotation."""
    parts = get_args(annotation)
    return [item for part in parts for item in _allowed(part)] if parts else [annotation]


def _converted(name: str, value: Any) -> Any:
    allowed = [item for item in _allowed(TYPES[name]) if item is not NoneType]
    if isinstance(value, bool | np.bool_):
        if bool in allowed:
            return bool(value)
    elif isinstance(value, Integral) and int in allowed:
        return int(value)
    elif isinstance(value, Real) and float in allowed and value < 1e38:
        return float(value)
    elif isinstance(value, str | os.PathLike) and (text := os.fspath(value)):
        if Path in allowed:
            return Path(text).expanduser()
        if str in allowed:
            return text
        if (word := text.lower().replace("_", "-")) in allowed:
            return word
    wanted = " or ".join(WORDS.get(item, item) for item in allowed)
    raise InputError(f"{name} must be {wanted}, got {value!r}")


def _within_limits(name: str, value: Any) -> Any:
    if type(value) in (int, float):
        rules = ((words, test) for words, test, names in LIMITS if name in names)
        words, test = next(rules, ("0 or more", lambda x: 0 <= x < math.inf))
        if not test(value):
            raise InputError(f"{name} must be {words}, got {value}")
    return value


def read_toml(path: Path) -> dict[str, Any]:
    if not path.exists() or path.is_dir():
        raise InputError(f"there is no config file {path}")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"{path} is over 1 MiB, so it is not a config file")
    try:
        return checked(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f'{path} is not TOML: {error}. Write a setting a line, as in model = "mlp" or '
            "lr = 0.05, with # before any other text, and / in paths"
        ) from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def lasting(settings: Settings) -> dict[str, Any]:
    """The settings that are kept with a run."""
    return {name: value for name, value in vars(settings).items() if name not in PASSING}


def _toml_value(value: Any) -> str:
    """JSON's values are TOML's, once the last unprintable characters are escaped."""
    quoted = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in quoted)


def as_toml(settings: Settings) -> str:
    pairs = ((name, value) for name, value in lasting(settings).items() if value is not None)
    return "".join(f"{name} = {_toml_value(value)}\n" for name, value in pairs)
