"""Each command takes its arguments and returns an exit status."""

import re
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import tyro

from dlcore import backends, data, reporting
from dlcore.cli.doctor import doctor
from dlcore.core.errors import InputError
from dlcore.trainer import fitting, inference, rates, shipping
from dlcore.trainer.display import Display
from dlcore.trainer.modelfile import load
from dlcore.trainer.recipes import settings_for
from dlcore.trainer.settings import Device, Settings

Flags = TypeVar("Flags")
FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")  # with the full-width forms


def _parse(command: str, flags: type[Flags], arguments: list[str], **options: Any) -> Flags:
    style = (tyro.conf.DisallowNone,)
    return tyro.cli(flags, args=arguments, prog=f"dlcore {command}", config=style, **options)


def _switch_or_path(words: list[str]) -> bool | str:
    if len(words) > 1:
        raise ValueError("give one path at most")
    return {"true": True, "false": False}.get(words[0].lower(), words[0]) if words else True


SWITCH_OR_PATH = tyro.constructors.PrimitiveConstructorSpec(
    nargs="*",
    metavar="[PATH]",
    instance_from_str=_switch_or_path,
    is_instance=lambda value: isinstance(value, bool | str),
    str_from_instance=lambda value: [str(value)],
)


@dataclass(frozen=True, kw_only=True)
class Train(Settings):
    """Train a model. What you do not set comes from the model's recipe."""

    pretrained: Annotated[bool | str, SWITCH_OR_PATH] = False
    """Start from ImageNet's weights, or from those in a safetensors file or an earlier run."""


def _settings(command: str, flags: type[Train], arguments: list[str]) -> dict[str, Any]:
    # The help shows the default model's recipe, but only flags that were typed count as set.
    shown = flags(**vars(settings_for({}, Settings.model, is_photos=False)))
    parsed = vars(_parse(command, flags, arguments, default=shown))
    typed = {word[2:].split("=")[0].replace("-", "_") for word in arguments if word[:2] == "--"}
    return {name: value for name, value in parsed.items() if typed & {name, f"no_{name}"}}


def train(arguments: list[str]) -> int:
    """Train a model."""
    history = fitting.train(_settings("train", Train, arguments), always_keep=True)
    if history.interrupted_by:
        again = f"--resume --out {shlex.quote(str(history.folder))}"
        print(f"stopped, and saved: continue with dlcore train {again}", file=sys.stderr)
        return 128 + history.interrupted_by
    return 0


@dataclass(frozen=True, kw_only=True)
class FindLr(Train):
    """Train briefly at a rising rate, and suggest --lr. Give it the flags that train will get."""

    steps: int = rates.STEPS
    """Updates from the lowest rate to the highest."""


def find_lr(arguments: list[str]) -> int:
    """Suggest a learning rate."""
    options = _settings("find-lr", FindLr, arguments)
    steps = options.pop("steps", FindLr.steps)
    print(rates.sweep(options, None, None, steps))
    return 0


@dataclass(frozen=True, kw_only=True)
class Report:
    """Write one self-contained page on a run, or on several, which it compares."""

    runs: Annotated[tuple[Path, ...], tyro.conf.Positional, tyro.conf.arg(metavar="RUN [RUN ...]")]
    """Runs' folders."""
    data: str | None = None
    """The runs' data, if it has moved."""
    out: Path | None = None
    """The page's file. If not set, report.html in the first run's folder."""


def report(arguments: list[str]) -> int:
    """Write a page of curves, mistakes and findings."""
    flags = _parse("report", Report, arguments)
    print(reporting.report(*flags.runs, data=flags.data, out=flags.out))
    return 0


@dataclass(frozen=True, kw_only=True)
class Inference:
    model: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="MODEL")]
    """A model.safetensors, or a run's folder."""
    batch_size: int = 128
    """Images in each pass through the model."""
    ten_crop: bool = False
    """Use the mean of ten crops of each image."""
    device: Device = "auto"
    """Where to run."""
    threads: int | None = None
    """CPU threads. If not set, one for each core."""

    def choose_device(self) -> None:
        backends.set_device(self.device)
        backends.set_threads(self.threads)
        print(f"device: {backends.describe_device()}", file=sys.stderr)


@dataclass(frozen=True, kw_only=True)
class Predict(Inference):
    """Classify images, and print CSV: path,label,probability."""

    inputs: Annotated[
        tuple[Path, ...], tyro.conf.Positional, tyro.conf.arg(metavar="INPUT [INPUT ...]")
    ]
    """Image files, folders of them, or a file that holds many images."""


@dataclass(frozen=True, kw_only=True)
class Evaluate(Inference):
    """Print a model's loss and its top-1 and top-5 accuracy on a data set."""

    data: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="DATA")]
    """A data set's name or path."""
    classes: str | None = None
    """Use only some classes: a count, or a file of names, such as a run's classes.txt."""


def as_text(name: str) -> str:
    """A CSV cell that no spreadsheet takes for a formula.

    The csv module would not quote a semicolon, tab or lone carriage return, which start new cells.
    """
    cell = "'" + name if FORMULA.match(name) else name
    return '"' + cell.replace('"', '""') + '"' if re.search(r'[,;"\t\r\n]', cell) else cell


def predict(arguments: list[str]) -> int:
    """Classify image files and folders, as CSV."""
    flags = _parse("predict", Predict, arguments)
    if not flags.inputs:
        raise InputError("name at least one image file or folder after the model")
    flags.choose_device()
    found = inference.predict(
        flags.model, flags.inputs, batch_size=flags.batch_size, ten_crop=flags.ten_crop
    )
    print("path,label,probability")
    for name, label, best in zip(found.names, found.labels, found.probabilities.max(axis=1)):
        print(f"{as_text(name)},{as_text(label)},{best:.4f}")
    Display(verbose=True).warn(found.notes)
    return 0


def evaluate(arguments: list[str]) -> int:
    """Score a model on a data set."""
    flags = _parse("evaluate", Evaluate, arguments)
    flags.choose_device()
    model, dataset = load(flags.model), data.load(flags.data, classes=flags.classes)
    split = inference.choose_split(model, dataset)
    scores = inference.evaluate(model, split, batch_size=flags.batch_size, ten_crop=flags.ten_crop)
    display = Display(verbose=True)
    display.warn(dataset.notes)
    role = "test" if dataset.val_is_test else "validation"
    part = f"all {len(split):,}" if split is dataset.whole else f"the {len(split):,} {role}"
    display.say("data", f"{dataset.source}: {part} images")
    display.say("loss", f"{scores['loss']:.4f}")
    display.say("top1", f"{scores['top1']:.2%}")
    display.say("top5", f"{scores['top5']:.2%}")
    return 0


@dataclass(frozen=True, kw_only=True)
class Export:
    """Write a model as ONNX, for any batch size, and check it against onnxruntime."""

    model: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="MODEL")]
    """A model.safetensors, or a run's folder."""
    out: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="OUT.onnx")]
    """The file to write."""


def export(arguments: list[str]) -> int:
    """Write a model as ONNX."""
    flags = _parse("export", Export, arguments)
    (shape, dtype), difference = shipping.export(flags.model, flags.out)
    say = Display(verbose=True).say
    say("wrote", f"{flags.out} ({flags.out.expanduser().stat().st_size / 1e6:.1f} MB)")
    say("input", f"images: {dtype}, batch x {' x '.join(map(str, shape))}")
    say("output", "logits, in the order of the metadata's class_names")
    say("checked", f"onnxruntime differs by {difference:.1e} of the largest logit")
    return 0


COMMANDS: dict[str, Callable[[list[str]], int]] = {
    "train": train,
    "predict": predict,
    "evaluate": evaluate,
    "export": export,
    "report": report,
    "find-lr": find_lr,
    "doctor": doctor,
}
