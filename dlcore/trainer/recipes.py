"""The settings that suit each model, and the optimizer and schedule that settings describe."""

from typing import Any

from dlcore import optim
from dlcore.core.spec import ceil_div
from dlcore.core.tensor import Tensor
from dlcore.data.augment import Augmentation
from dlcore.trainer.settings import Settings

# On the LeNets, SGD needs a rate of 0.2 or more to do as well, and then a short run or a small
# batch can kill every ReLU.
DIGITS = {"lr": 0.01, "weight_decay": 0.1, "batch_size": 128, "label_smoothing": 0.1}
LARGE = {
    "lr": 3e-4,
    "weight_decay": 0.05,
    "label_smoothing": 0.1,
    "normalize": True,
    "precision": "fastest",
}
RECIPES: dict[str, dict[str, Any]] = {
    # As accurate as AdamW here, and it amplifies rounding less, so ranks and devices agree better.
    "mlp": {**DIGITS, "optimizer": "sgd", "lr": 0.1, "weight_decay": 5e-4},
    "lenet5": {**DIGITS, "lr": 0.015},
    "lenet5-1998": DIGITS,
    "lenet-caffe": DIGITS,
    "ciresan": {**DIGITS, "lr": 0.003, "elastic": 36.0, "rotate": 15.0, "zoom": 0.15},
    "alexnet": {**LARGE, "batch_size": 32},
    "alexnet-2012": {**LARGE, "color_noise": 0.1},
    "zfnet": LARGE,
    "resnet18": {**LARGE, "lr": 2e-3, "batch_size": 32},
}
# A rate high enough for a new head would damage the trained body.
FROZEN = {"lr": 0.02, "weight_decay": 0.05, "batch_size": 32, "epochs": 5}
FINE_TUNING = {**FROZEN, "lr": 2e-4, "head_lr_factor": 100.0}
PHOTOS: dict[str, Any] = {"crop": 0.6, "flip": True}
# In ten epochs AlexNet is far from overfitting, so harder crops only slow it down.
OWN_PHOTOS = {"alexnet": {**PHOTOS, "crop": 0.8}}
# A recipe's rate and decay mean nothing to another optimizer.
OTHER_OPTIMIZER = {
    "sgd": {"lr": 0.02, "weight_decay": 5e-4},
    "adam": {"lr": 1e-3, "weight_decay": 0.0},
    "adamw": {"lr": 1e-3, "weight_decay": 0.01},
}


def settings_for(
    options: dict[str, Any], recipe_name: str | None, is_photos: bool, is_pretrained: bool = False
) -> Settings:
    """What the user set, and for the rest what suits the model and the data."""
    name = recipe_name or ""
    recipe = RECIPES.get(name, {}) | (OWN_PHOTOS.get(name, PHOTOS) if is_photos else {})
    if is_pretrained or options.get("pretrained"):
        recipe |= {"optimizer": "adamw"} | (FROZEN if options.get("freeze") else FINE_TUNING)
    usual = recipe.get("optimizer", Settings.optimizer)
    if options.get("optimizer", usual) != usual:
        recipe |= OTHER_OPTIMIZER[options["optimizer"]]
        if "head_lr_factor" in recipe:  # those rates suit the head
            recipe |= {"lr": recipe["lr"] / 10, "head_lr_factor": 10.0}
    unchanged = {} if options.get("augment", True) else vars(Augmentation())
    return Settings(**recipe | options | unchanged)


def make_optimizer(parameters: list[Tensor], settings: Settings) -> optim.Optimizer:
    lr, momentum, decay = settings.lr, settings.momentum, settings.weight_decay
    limits: dict[str, Any] = {"weight_decay": decay, "max_norm": settings.max_norm}
    if settings.optimizer == "sgd":
        return optim.SGD(parameters, lr, momentum, nesterov=momentum > 0, **limits)
    rule = optim.AdamW if settings.optimizer == "adamw" else optim.Adam
    return rule(parameters, lr, (momentum, 0.999), **limits)


def make_schedule(settings: Settings, steps: int) -> optim.Schedule:
    match settings.schedule:
        case "one-cycle":
            return optim.one_cycle(settings.lr, steps, settings.warmup)
        case "cosine":
            return optim.cosine(settings.lr, steps)
        case "step":
            return optim.step_decay(settings.lr, ceil_div(steps, 3))
    return lambda step: settings.lr
