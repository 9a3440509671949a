"""`dl.fit`: from a model, data and options to a run."""

import gc
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dlcore import backends, models, nn
from dlcore.core import context
from dlcore.core.errors import InputError, OutOfMemoryError
from dlcore.core.job import job
from dlcore.data import Dataset, Split
from dlcore.data import load as load_data
from dlcore.data.augment import CENTRE, Preprocessing
from dlcore.data.dataset import Pixels
from dlcore.data.scale import check_scale, is_unscaled
from dlcore.ops.random import generator, seed
from dlcore.pages import is_interactive
from dlcore.trainer import adapt
from dlcore.trainer.callbacks import Callback, built_in, checked_callbacks
from dlcore.trainer.checkpoint import Checkpoints
from dlcore.trainer.display import Display
from dlcore.trainer.finetuning import starting_model
from dlcore.trainer.folder import RunFolder, claimed, latest_run
from dlcore.trainer.history import History
from dlcore.trainer.inference import Predictor
from dlcore.trainer.loop import Loop
from dlcore.trainer.modelfile import checked_model
from dlcore.trainer.recipes import settings_for
from dlcore.trainer.settings import Settings, as_toml, checked, read_toml
from dlcore.trainer.step import Stepper
from dlcore.trainer.together import agreed_options, end_together, start_together

HELD_OUT = 0.1  # of the training set, for early stopping to watch in place of a test set


def fit(model: nn.Module | str, data: Any, *, callbacks: Any = (), **options: Any) -> History:
    """Train a classifier, and return a line of metrics for each epoch.

    `model` is a Module, which is trained in place, or a name from `dl.models`. `data` is whatever
    `dl.data.load` takes. The options are the fields of `dl.Settings`; with `out=FOLDER` the run
    keeps checkpoints there. `callbacks` are `dl.Callback`s, or functions that take the history
    after each epoch. In a notebook, an interrupt returns the history so far.
    """
    options, own_model, own_data = sorted_out(model, data, options)
    history = train(options, own_model, own_data, callbacks=checked_callbacks(callbacks))
    history.data = own_data
    stopped_by = history.interrupted_by
    if stopped_by and not (stopped_by == signal.SIGINT and is_interactive()):
        try:
            signal.raise_signal(stopped_by)  # a script must not go on as if training had ended
        except KeyboardInterrupt as interrupt:
            vars(interrupt)["history"] = history
            raise
    return history


def sorted_out(
    model: nn.Module | str, data: Any, options: dict[str, Any]
) -> tuple[dict[str, Any], nn.Module | None, Any]:
    """The options with what was given by name, and the model and data that were not."""
    own_model = None if isinstance(model, str) else checked_model(model)
    own_data = None if isinstance(data, str | os.PathLike) else data
    if data is None:
        raise InputError("fit needs data: a name, a path, a Dataset or (images, labels)")
    if own_model is None:
        options["model"] = model
    elif "catalogue_name" in vars(own_model):
        options["model"] = vars(own_model)["catalogue_name"]
    if own_data is None:
        options["data"] = data
    return options, own_model, own_data


def train(
    options: dict[str, Any],
    model: nn.Module | None = None,
    data: Any = None,
    *,
    always_keep: bool = False,
    callbacks: Sequence[Callback] = (),
) -> History:
    """Run what the options describe. `always_keep` gives the run a folder even without `out`."""
    options = agreed_options(options, lambda given: gathered(given, model is None, always_keep))
    with ExitStack() as stack:
        folder = None
        if job.rank == 0 and (always_keep or "out" in options):
            name = options.get("model", Settings.model)
            folder = stack.enter_context(claimed(options.get("out"), name, options["resume"]))
        run = Run(options, model, data, folder)
        try:
            with precision_of(run.settings):
                return end_together(run.prepare().run([*callbacks, *built_in(run.settings)]))
        except MemoryError as error:
            reason = str(error)
        # Raised out here, so that no traceback keeps the run's memory for a notebook's lifetime.
        advice = _smaller_batch(run.settings)
        del run
        gc.collect()
        raise OutOfMemoryError(f"out of memory: {advice} ({reason})")


def gathered(given: dict[str, Any], is_named: bool, always_keep: bool) -> dict[str, Any]:
    """What was given, over the config file, over the settings of the run that is resumed."""
    options = checked(given)
    if "config" in options:
        options = read_toml(options["config"]) | options
    if is_named and "model" in options:
        options["model"] = models.checked_name(options["model"])
    if isinstance(options.get("pretrained"), str):
        options["pretrained"] = _absolute(str(Path(options["pretrained"]).expanduser()))
    if not options.setdefault("resume", False):
        return options
    if "out" not in options and not always_keep:
        raise InputError("resume needs the run's folder: pass out=FOLDER")
    if (out := options.get("out") or latest_run(options.get("model"))) is None:
        return options
    folder = RunFolder(out)
    earlier = read_toml(folder.config) if folder.config.exists() else {}
    listed = earlier.get("classes")
    if isinstance(listed, str) and not Path(listed).exists() and folder.classes.exists():
        earlier["classes"] = str(folder.classes)
    is_same_model = options.get("model", earlier.get("model")) == earlier.get("model")
    return (earlier if is_same_model else {}) | options | {"out": out}


def _smaller_batch(settings: Settings) -> str:
    if settings.batch_size == 1:
        return "use a smaller model or image_size"
    return (
        f"try batch_size={settings.batch_size // 2} (--batch-size), with "
        f"accumulate={settings.accumulate * 2} to keep the size of each update"
    )


@contextmanager
def precision_of(settings: Settings) -> Iterator[None]:
    backend = context.backend()
    before = backend.precision
    fastest = next(name for name in ("bf16", "fp16", "fp32") if name in backend.precisions)
    backends.set_precision(
        fastest if settings.precision == "fastest" else settings.precision or before
    )
    try:
        yield
    finally:
        backend.precision = before


def _absolute(source: Any) -> Any:
    """A path that still holds when the run is resumed from another folder."""
    return (
        str(Path(source).resolve()) if isinstance(source, str) and Path(source).exists() else source
    )


class Run:
    """Brings together the device, the data, the model and the settings."""

    def __init__(
        self, options: dict[str, Any], model: nn.Module | None, data: Any, folder: RunFolder | None
    ) -> None:
        if "device" in options:
            backends.set_device(options["device"])
        if "threads" in options:
            backends.set_threads(options["threads"])
        source = options.get("data", Settings.data) if data is None else data
        subset = {name: options.get(name) for name in ("classes", "per_class")}
        self.dataset: Dataset = load_data(source, **subset)
        self.look = adapt.look_at(self.dataset.train)
        recipe = options.get("model", Settings.model)
        if model is not None:
            recipe = getattr(model, "catalogue_name", None)
            # So that dl.seed decides it, and a second `fit` does not repeat the first's order.
            drawn = {"seed": job.first(int(generator.host.integers(2**31)))}
            options = drawn | options | {"model": recipe or type(model).__name__}
        if data is not None:
            options = options | {"data": self.dataset.source}
        if recipe and is_unscaled(self.dataset.train):
            options = {"normalize": True} | options
        is_pretrained = getattr(model, "is_pretrained", False)
        self.settings = settings_for(options, recipe, self.look.is_photos, is_pretrained)
        self.own_model, self.folder = model, folder
        self.display = Display(self.settings.verbose)

    def prepare(self) -> Loop:
        settings, dataset, folder = self.settings, self.dataset, self.folder
        seed(settings.seed)
        model = self._model()
        wanted = self._preprocessing(model)
        names = self._class_names(model, adapt.count_outputs(model, wanted))
        parts = self._parts(wanted)
        pixels, labels = self._ready(parts.pop("train"), wanted, names)
        if adapt.preprocessing_of(model) is None:
            wanted = adapt.measured(wanted, pixels, settings.normalize)
        check_scale(wanted, pixels)
        stepper = Stepper(model, pixels, labels, wanted, settings)
        validators = {}
        for name, split in parts.items():
            pixels, labels = self._ready(split, wanted, names)
            size = stepper.batches.size  # the training batch's, to share its kernels
            predictor = Predictor(model, pixels, wanted, len(names), size, settings.ten_crop)
            validators[name] = predictor, labels
        self.display.warn(dataset.notes)
        checkpoints = Checkpoints(folder.checkpoint, model, dataset, settings) if folder else None
        loop = Loop(settings, stepper, validators, self.display, folder, checkpoints)
        if checkpoints and checkpoints.path.exists():
            loop.progress, notes = checkpoints.resume(stepper.state())
            self.display.warn(notes)
        start_together(loop, dataset)
        trained_on = dataset.train.fingerprint() if dataset.whole else None
        vars(model).update(class_names=names, preprocessing=wanted, trained_on=trained_on)
        self._record()
        self._announce(loop, wanted)
        return loop

    def _model(self) -> nn.Module:
        if self.own_model is None:
            return starting_model(self.settings, self.dataset.classes, self.look.channels)
        if self.settings.pretrained:
            raise InputError("pretrained is for a model by name: or pass it to dl.models.create")
        if not self.own_model.parameters():
            raise InputError("the model has no parameters to train: keep its layers as attributes")
        return self.own_model

    def _preprocessing(self, model: nn.Module) -> Preprocessing:
        """A model that was trained before keeps its own."""
        side = self.settings.image_size
        if known := adapt.preprocessing_of(model):
            return replace(known, size=(side, side)) if side else known
        # Random crops show less than a whole photo, so validation does too.
        is_cropped = self.settings.crop < 1 and self.dataset.train.size is None
        wanted = adapt.first_preprocessing(model, self.look, side)
        return replace(wanted, centre=CENTRE) if is_cropped else wanted

    def _class_names(self, model: nn.Module, outputs: int) -> tuple[str, ...]:
        classes, known = self.dataset.classes, tuple(getattr(model, "class_names", ()))
        if len(classes) < 2:
            raise InputError(
                f"{self.dataset.source} has only the class {classes[0]!r}: a classifier needs two "
                "or more, such as a folder of images for each"
            )
        is_known = set(classes) <= set(known) and len(known) <= outputs
        return known if is_known else adapt.name_outputs(classes, outputs)

    def _parts(self, wanted: Preprocessing) -> dict[str, Split]:
        """The splits that have images."""
        dataset, is_stopping = self.dataset, self.settings.early_stopping
        parts = {"train": dataset.train, "val": dataset.val}
        if is_stopping and dataset.val_is_test:
            parts["train"], parts["holdout"] = dataset.train.hold_out(HELD_OUT)
        if is_stopping and not len(parts.get("holdout", dataset.val)):
            raise InputError("early_stopping needs images to watch: give each class two or more")
        return {name: split for name, split in parts.items() if len(split)}

    def _ready(
        self, split: Split, wanted: Preprocessing, names: tuple[str, ...]
    ) -> tuple[Pixels, np.ndarray]:
        pixels = split.pixels(wanted.decoded_size, wanted.channels)  # may leave damaged files out
        return pixels, adapt.output_numbers(split, self.dataset.classes, names)

    def _record(self) -> None:
        if folder := self.folder:
            settings = replace(self.settings, data=_absolute(self.settings.data))
            if settings.classes is not None:
                settings = replace(settings, classes=_absolute(settings.classes))
                if not folder.classes.exists():
                    folder.write_text(folder.classes, "\n".join([*self.dataset.classes, ""]))
            folder.write_text(folder.config, as_toml(settings))

    def _announce(self, loop: Loop, wanted: Preprocessing) -> None:
        settings, say = self.settings, self.display.say
        weights = sum(parameter.size for parameter in loop.model.parameters())
        shape = " x ".join(map(str, (*wanted.size, wanted.channels)))
        say("model", f"{settings.model}: {weights:,} parameters, on {shape} images")
        if settings.pretrained:
            say("weights", "ImageNet's" if settings.pretrained is True else settings.pretrained)
        if settings.freeze:
            say("frozen", "all but the last layer")
        say("data", self.dataset.description)
        if "holdout" in loop.validators:
            _, labels = loop.validators["holdout"]
            say("", f"early stopping watches {len(labels):,} training images")
        say("device", backends.describe_device())
        if job.size > 1:
            say("ranks", f"{job.size}, with {loop.stepper.batches.size} images of a batch each")
        why = ", the fastest that this device has" * (settings.precision == "fastest")
        say("precision", context.backend().precision + why)
        times = f" x {settings.accumulate}" if settings.accumulate > 1 else ""
        batch = f"batch {settings.batch_size}{times}"
        changes = [name if x is True else f"{name} {x:g}" for name, x in settings.in_use().items()]
        rate = f"{settings.optimizer}, {settings.schedule} lr {settings.lr:g}"
        rate += f" (x {settings.head_lr_factor:g} for the head)" * (settings.head_lr_factor != 1)
        say("recipe", ", ".join([rate, batch, *changes, f"seed {settings.seed}"]))
        if self.folder:
            say("folder", str(self.folder.path))
        if loop.epoch > 1 or loop.progress.batches:
            say("resuming", f"after {loop.epoch - 1} epochs and {loop.progress.batches} batches")
        elif settings.resume:
            say("resuming", "there is no checkpoint yet, so the run starts afresh")
