"""The nets that the benchmarks time, and the same nets in PyTorch."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import dlcore as dl
from dlcore import nn

CLASSES = 10


@dataclass(frozen=True)
class Net:
    build: Callable[[], nn.Module]
    shape: tuple[int, int, int]  # of one image
    batch: int
    classes: int = CLASSES

    def data(self, batch: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        rng, batch = np.random.default_rng(0), batch or self.batch
        images = rng.standard_normal((batch, *self.shape), np.float32)
        return images, rng.integers(0, self.classes, batch)


def vgg() -> nn.Module:
    def conv(ins: int, outs: int) -> list[nn.Module]:
        return [nn.Conv2d(ins, outs, 3, padding=1), nn.ReLU()]

    return nn.Sequential(
        *conv(3, 64), *conv(64, 64), nn.MaxPool2d(2),
        *conv(64, 128), *conv(128, 128), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(8 * 8 * 128, 256), nn.ReLU(), nn.Linear(256, CLASSES),
    )  # fmt: skip


def _built_in(name: str, shape: tuple[int, int, int], batch: int, classes: int = CLASSES) -> Net:
    return Net(lambda: dl.models.create(name, classes=classes), shape, batch, classes)


NETS = {
    "mlp": _built_in("mlp", (28, 28, 1), 128),
    "lenet5": _built_in("lenet5", (28, 28, 1), 128),
    "lenet-caffe": _built_in("lenet-caffe", (28, 28, 1), 128),
    "vgg": Net(vgg, (32, 32, 3), 128),
    "alexnet": _built_in("alexnet", (224, 224, 3), 64, classes=1000),
    "resnet18": _built_in("resnet18", (224, 224, 3), 32),
}


def _random_block(rng: np.random.Generator, ins: int, size: int) -> tuple[list[nn.Module], int]:
    """Layers for maps whose shorter side is `size`, and the channels that they give."""

    def pick(*options: Any) -> Any:
        return options[rng.integers(len(options))]

    kernel = pick(*[k for k in (1, 3, 3, 3, 5, 7) if k <= size])
    stride, dilation = pick((1, 1), (1, 1), (1, 1), (2, 1), (1, 2)) if size >= 8 else (1, 1)
    groups = pick(1, 1, 1, *[g for g in (2, 4, ins) if ins % g == 0 and ins > 4])
    outs = ins if groups == ins > 1 else groups * int(rng.integers(12, 130) // groups)
    layers: list[nn.Module] = [
        nn.Conv2d(ins, outs, kernel, stride, dilation * (kernel // 2), dilation, groups),
        *pick([], [], [nn.BatchNorm2d(outs)]),
        pick(nn.ReLU(), nn.ReLU(), nn.ReLU(), nn.Tanh()),
        *pick([], [], [], [nn.LocalResponseNorm(5)]),
    ]
    if rng.random() < 0.25:
        body = nn.Sequential(nn.Conv2d(outs, outs, 3, padding=1), nn.BatchNorm2d(outs))
        layers += [nn.Residual(body), nn.ReLU()]
    if size // stride >= 6:
        layers += pick([], [nn.MaxPool2d(2)], [nn.MaxPool2d(3, 2, pick(0, 1))], [nn.AvgPool2d(2)])
    return layers, outs


def random_net(seed: int) -> Net:
    """A net that nothing was tuned to: odd sizes, and every kind of layer."""
    rng = np.random.default_rng(seed)
    shape = (int(rng.integers(20, 64)), int(rng.integers(20, 64)), int(rng.choice([1, 3, 3, 5])))
    layers: list[nn.Module] = []
    x = np.zeros((1, *shape), np.float32)
    for _ in range(rng.integers(2, 5)):
        block, _ = _random_block(rng, x.shape[3], min(x.shape[1:3]))
        layers += block
        x = nn.Sequential(*block)(x).numpy()
    hidden = int(rng.integers(30, 300))
    pool = [nn.AdaptiveAvgPool2d(2)] if x.size > 8000 else []
    features = 4 * x.shape[3] if pool else x.size
    head = [nn.Flatten(), nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, CLASSES)]
    model = nn.Sequential(*layers, *pool, *head)
    return Net(lambda: copy.deepcopy(model), shape, int(rng.integers(9, 100)))


def torch_twin(model: nn.Module) -> Any:
    """The same net with the same weights in PyTorch, for NCHW images."""
    import torch

    class TorchResidual(torch.nn.Module):
        def __init__(self, body: Any, shortcut: Any) -> None:
            super().__init__()
            self.body, self.shortcut = body, shortcut

        def forward(self, x: Any) -> Any:
            return self.body(x).add_(self.shortcut(x))

    channels, flattened = None, None  # PyTorch flattens channels first, so a Linear's rows move

    def convert(layer: Any) -> Any:
        nonlocal channels, flattened
        if isinstance(layer, nn.Sequential):
            return torch.nn.Sequential(*[convert(inner) for inner in layer.layers])
        if isinstance(layer, nn.Residual):
            shortcut = torch.nn.Identity() if layer.shortcut is None else convert(layer.shortcut)
            return TorchResidual(convert(layer.body), shortcut)
        settings = layer.settings() | ({"inplace": True} if isinstance(layer, nn.ReLU) else {})
        twin = getattr(torch.nn, type(layer).__name__)(**settings)
        state = {name: tensor.numpy() for name, tensor in layer.state().items()}
        if isinstance(layer, nn.Conv2d):
            channels, state["weight"] = layer.out_channels, state["weight"].transpose(3, 2, 0, 1)
        elif isinstance(layer, nn.Flatten):
            flattened = channels
        elif isinstance(layer, nn.Linear):
            rows = state["weight"].T.reshape(layer.out_features, -1, flattened or 1)
            state["weight"], flattened = (
                rows.transpose(0, 2, 1).reshape(layer.out_features, -1),
                None,
            )
        twin.load_state_dict({k: torch.tensor(v) for k, v in state.items()}, strict=False)
        return twin

    return convert(model)
