"""`dl.export`: a model as an ONNX file, checked against onnxruntime."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dlcore import nn
from dlcore.backends import get_threads
from dlcore.compiler import compile
from dlcore.compiler.tree import map_leaves
from dlcore.core import context
from dlcore.core.errors import InputError
from dlcore.core.spec import FLOAT32, UINT8, Spec
from dlcore.core.tensor import Tensor
from dlcore.data.augment import Preprocessing
from dlcore.data.scale import is_unit
from dlcore.interop.extras import require
from dlcore.interop.tracing import sample_spec
from dlcore.trainer.adapt import preprocessing_of
from dlcore.trainer.fitting import precision_of
from dlcore.trainer.inference import as_model
from dlcore.trainer.modelfile import AnyPath
from dlcore.trainer.settings import Settings
from dlcore.trainer.tensorfile import replacing

TOLERANCE = 1e-4  # of each output's largest value
CHECKED_BATCHES = (1, 3)

Forward = Callable[[Tensor], Any]


class Exported(NamedTuple):
    input: Spec  # of one sample
    difference: float  # between onnxruntime's results and dlcore's, relative to the largest


def export(model: nn.Module | AnyPath, path: AnyPath, *, example: Any = None) -> Exported:
    """Write a model as ONNX, for any batch size. Nothing is written unless onnxruntime agrees.

    A model of images takes them as uint8 NHWC, and normalises them itself. `example` is a batch of
    inputs, for a model that does not know its own. Any but uint8 images reach the model unchanged.
    """
    path = Path(path).expanduser()
    if path.suffix.lower() != ".onnx":
        raise InputError(f"the exported file's name must end with .onnx, but is {path}")
    onnx, runtime = (require(name, "onnx", "exporting") for name in ("onnx", "onnxruntime"))
    from dlcore.interop.onnx_graph import to_onnx

    model = as_model(model)
    sample, wanted = _input_of(model, example)
    classes = tuple(getattr(model, "class_names", ()))
    forward = _served(model, wanted, len(classes))
    names = "images" if wanted else "input", "logits" if wanted else "output"
    proto = to_onnx(forward, sample, names)
    about = {"class_names": classes, "preprocessing": wanted and vars(wanted)}
    onnx.helper.set_model_props(proto, {key: json.dumps(x) for key, x in about.items() if x})
    content = proto.SerializeToString()
    del proto
    difference = _check(runtime, content, forward, _trial_inputs(sample, wanted, example))
    with replacing(path) as draft:
        draft.write_bytes(content)
    return Exported(sample, difference)


def _input_of(model: nn.Module, example: Any) -> tuple[Spec, Preprocessing | None]:
    """One sample of the file's input and, if that is an image, how to prepare it."""
    sample, wanted = sample_spec(model, example), preprocessing_of(model)
    if example is not None and (len(sample.shape) != 3 or sample.dtype != UINT8):
        return sample, None
    height, width, channels = sample.shape
    wanted = replace(wanted or Preprocessing((0, 0), 0), size=(height, width), channels=channels)
    is_pixels = not wanted.float_range or is_unit(*wanted.float_range)
    return Spec(sample.shape, UINT8 if is_pixels else FLOAT32), wanted


def _served(model: nn.Module, wanted: Preprocessing | None, classes: int) -> Forward:
    if wanted is None:
        return model
    mean, gain = np.array(wanted.mean, FLOAT32), 1 / np.array(wanted.std, FLOAT32)

    def forward(images: Tensor) -> Any:
        white = 255 if images.dtype == UINT8 else 1
        images = images.astype(FLOAT32)
        logits = model((images - mean * white if mean.any() else images) * (gain / white))
        return logits[:, :classes] if classes else logits  # further outputs have no name

    return forward


def _trial_inputs(sample: Spec, wanted: Preprocessing | None, example: Any) -> np.ndarray:
    """Noise for images. Other inputs may have rules, so the example's own rows stand for them."""
    shape = (max(CHECKED_BATCHES), *sample.shape)
    if wanted is None:
        return np.resize(np.asarray(example, sample.dtype), shape)
    low, high = wanted.float_range if wanted.float_range and sample.dtype != UINT8 else (0, 256)
    return np.random.default_rng(0).uniform(low, high, shape).astype(sample.dtype)


def _check(runtime: Any, content: bytes, forward: Forward, inputs: np.ndarray) -> float:
    options = runtime.SessionOptions()
    options.intra_op_num_threads = get_threads()
    batches = [inputs[:count] for count in CHECKED_BATCHES]
    try:
        session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])
        found = [y for x in batches for y in session.run(None, {session.get_inputs()[0].name: x})]
    except Exception as error:  # its errors share no other base
        raise InputError(f"cannot export the model: onnxruntime refuses it: {error}") from None
    with context.inference(), precision_of(Settings(precision="fp32")):
        leaves: list[Any] = []
        map_leaves(leaves.append, list(map(compile(forward), batches)))
    expected = [leaf.numpy() for leaf in leaves if isinstance(leaf, Tensor)]
    if any(np.isnan(y).any() for y in expected):
        raise InputError("cannot export the model: it gives NaN, so check its weights")
    difference = float(np.max([_difference(*pair) for pair in zip(found, expected)]))
    if not difference <= TOLERANCE:
        raise InputError(
            f"cannot export the model: onnxruntime's results differ from dlcore's by "
            f"{difference:.2g} of the largest, which is over {TOLERANCE:g}. Does its forward "
            "depend on the batch size, or change a tensor?"
        )
    return difference


def _difference(found: np.ndarray, expected: np.ndarray) -> float:
    if found.shape != expected.shape:
        return np.inf
    gaps = np.abs(found[found != expected].astype(float) - expected[found != expected])
    largest = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=1e-30)
    return gaps.max(initial=0) / largest
