"""ResNet-18 (He, Zhang, Ren and Sun, 2016), in torchvision's and timm's shape."""

from dlcore import nn


def _conv_norm(inputs: int, maps: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, maps, size, stride, size // 2, bias=False), nn.BatchNorm2d(maps)]


def _block(inputs: int, maps: int) -> list[nn.Module]:
    """A block that adds maps also halves their sides."""
    stride = 1 if maps == inputs else 2
    body = [*_conv_norm(inputs, maps, 3, stride), nn.ReLU(), *_conv_norm(maps, maps, 3)]
    shortcut = None if maps == inputs else nn.Sequential(*_conv_norm(inputs, maps, 1, stride))
    return [nn.Residual(nn.Sequential(*body), shortcut), nn.ReLU()]


def resnet18(classes: int, channels: int, size: int) -> nn.Sequential:
    """For images of any size."""
    return nn.Sequential(
        *_conv_norm(channels, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1),
        *_block(64, 64), *_block(64, 64),
        *_block(64, 128), *_block(128, 128),
        *_block(128, 256), *_block(256, 256),
        *_block(256, 512), *_block(512, 512),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(),
        nn.Linear(512, classes),
    )  # fmt: skip
