"""The model that a run starts from, and the part of it that `freeze` leaves to train."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from dlcore import models, nn
from dlcore.core.errors import InputError
from dlcore.core.spec import FLOAT32, Spec
from dlcore.core.tensor import Tensor
from dlcore.data.augment import Preprocessing
from dlcore.interop.tracing import traced
from dlcore.trainer.modelfile import load
from dlcore.trainer.settings import Settings


def starting_model(settings: Settings, classes: list[str], channels: int) -> nn.Module:
    name, source, side = settings.model, settings.pretrained, settings.image_size
    if not source:
        if settings.freeze:
            raise InputError("freeze would keep a body of random weights: set pretrained too")
        return models.create(name, len(classes), channels, side)
    if isinstance(source, bool) or not _is_ours(Path(source)):
        return models.create(name, len(classes), image_size=side, pretrained=source)
    model = load(source)
    if (kind := getattr(model, "catalogue_name", None)) != name:
        fix = f"set the model to {kind}" if kind else "pass dl.load(path) to dl.fit"
        raise InputError(f"{source} does not hold a {name}: {fix}")
    if getattr(model, "class_names", None) != tuple(classes):
        assert isinstance(model, nn.Sequential)
        model[-1] = models.create(name, len(classes), channels, side)[-1]
        vars(model).pop("class_names", None)
    return model


def _is_ours(path: Path) -> bool:
    """Whether it is a run's folder or a model file, rather than PyTorch's weights."""
    try:
        with safe_open(path, "numpy") as file:
            return "dlcore" in (file.metadata() or {})
    except (SafetensorError, OSError):
        return path.is_dir()


def head_parameters(model: nn.Module, wanted: Preprocessing) -> list[Tensor]:
    """Those of the last layer to run that has any."""
    layers = traced(model, Spec((*wanted.size, wanted.channels), FLOAT32), 2).layers.values()
    found = (x.parameters() for x in reversed(layers) if isinstance(x, nn.Module))
    return next(filter(None, found))
