"""The networks. Each takes (batch, size, size, channels) and gives a logit for each class."""

from dlcore import nn


def mlp(classes: int, channels: int, size: int) -> nn.Sequential:
    """Four hidden dense layers."""
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(size * size * channels, 300), nn.ReLU(),
        nn.Linear(300, 100), nn.ReLU(),
        nn.Linear(100, 100), nn.ReLU(),
        nn.Linear(100, 100), nn.ReLU(),
        nn.Linear(100, classes),
    )  # fmt: skip


def lenet5(classes: int, channels: int, size: int) -> nn.Sequential:
    """LeCun et al., 1998, in its modern form: ReLU, max pooling and full connections."""
    side = (size // 2 - 4) // 2
    return nn.Sequential(
        nn.Conv2d(channels, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(side * side * 16, 120), nn.ReLU(),
        nn.Linear(120, 84), nn.ReLU(),
        nn.Linear(84, classes),
    )  # fmt: skip


def lenet_caffe(classes: int, channels: int, size: int) -> nn.Sequential:
    """The wider LeNet of Caffe's tutorial, with a ReLU after each convolution."""
    side = ((size - 4) // 2 - 4) // 2
    return nn.Sequential(
        nn.Conv2d(channels, 20, 5), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(20, 50, 5), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(side * side * 50, 500), nn.ReLU(),
        nn.Linear(500, classes),
    )  # fmt: skip


def alexnet(classes: int, channels: int, size: int) -> nn.Sequential:
    """The one-column AlexNet (Krizhevsky, 2014) in torchvision's shape, for images of any size."""
    return nn.Sequential(
        nn.Conv2d(channels, 64, 11, stride=4, padding=2), nn.ReLU(), nn.MaxPool2d(3, 2),
        nn.Conv2d(64, 192, 5, padding=2), nn.ReLU(), nn.MaxPool2d(3, 2),
        nn.Conv2d(192, 384, 3, padding=1), nn.ReLU(),
        nn.Conv2d(384, 256, 3, padding=1), nn.ReLU(),
        nn.Conv2d(256, 256, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2),
        nn.AdaptiveAvgPool2d(6), nn.Flatten(),
        nn.Dropout(0.5), nn.Linear(6 * 6 * 256, 4096), nn.ReLU(),
        nn.Dropout(0.5), nn.Linear(4096, 4096), nn.ReLU(),
        nn.Linear(4096, classes),
    )  # fmt: skip
