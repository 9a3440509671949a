"""The networks. Each takes (batch, size, size, channels) and gives a logit for each class."""

from dlcore import nn
from dlcore.models.glyphs import digit_glyphs

# The maps of LeNet-5's layer S2 that each map of C3 reads.
C3_INPUTS = "012 123 234 345 045 015 0123 1234 2345 0345 0145 0125 0134 1245 0235 012345"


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


def _for_tanh(model: nn.Sequential) -> nn.Sequential:
    """Halve the variance of He's weights, which make up for what a ReLU cuts off."""
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.assign(weight.numpy() * 0.5**0.5)
    return model


def lenet5_1998(classes: int, channels: int, size: int) -> nn.Sequential:
    """LeCun et al., 1998, as published. Smaller images are padded to 32, as MNIST's were."""
    padding = max(33 - size, 0) // 2
    side = ((size + 2 * padding - 4) // 2 - 4) // 2
    table = [[str(row) in inputs for inputs in C3_INPUTS.split()] for row in range(6)]
    # Glyphs lie about 100 apart, which unscaled is far too steep for a softmax.
    output = nn.RBF(84, classes, gamma=1 / 16, trainable=False)
    codes = digit_glyphs() if classes == 10 else 2.0 * (output.centres.numpy() > 0) - 1
    output.centres.assign(codes)
    return _for_tanh(nn.Sequential(
        nn.Conv2d(channels, 6, 5, padding=padding), nn.ScaledTanh(),
        nn.Subsampling2d(6), nn.ScaledTanh(),
        nn.TableConv2d(table, 5), nn.ScaledTanh(),
        nn.Subsampling2d(16), nn.ScaledTanh(),
        nn.Flatten(),
        nn.Linear(side * side * 16, 120), nn.ScaledTanh(),
        nn.Linear(120, 84), nn.ScaledTanh(),
        output,
    ))  # fmt: skip


def ciresan(classes: int, channels: int, size: int) -> nn.Sequential:
    """One member of the committees of Ciresan, Meier, Gambardella and Schmidhuber, 2011."""
    side = ((size - 3) // 2 - 4) // 3
    return _for_tanh(nn.Sequential(
        nn.Conv2d(channels, 20, 4), nn.MaxPool2d(2), nn.ScaledTanh(),
        nn.Conv2d(20, 40, 5), nn.MaxPool2d(3), nn.ScaledTanh(),
        nn.Flatten(),
        nn.Linear(side * side * 40, 150), nn.ScaledTanh(),
        nn.Linear(150, classes),
    ))  # fmt: skip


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
        _quiet_head(4096, classes),
    )  # fmt: skip


def _quiet_head(features: int, classes: int) -> nn.Linear:
    """He's weights would make the first gradients huge, and Adam would slow for a whole run."""
    head = nn.Linear(features, classes)
    head.weight.assign(head.weight * 0.05)
    return head


def _pooled(side: int, times: int = 1) -> int:
    """What overlapping pooling, 3 wide at stride 2, leaves of a side."""
    return side if times == 0 else _pooled((side - 1) // 2, times - 1)


def _response_norm() -> nn.LocalResponseNorm:
    """The paper's alpha is 1e-4, which this layer divides by the size."""
    return nn.LocalResponseNorm(5, alpha=5e-4, beta=0.75, k=2.0)


def _dense_head(features: int, classes: int) -> list[nn.Module]:
    return [
        nn.Flatten(),
        nn.Linear(features, 4096), nn.ReLU(), nn.Dropout(0.5),
        nn.Linear(4096, 4096), nn.ReLU(), nn.Dropout(0.5),
        nn.Linear(4096, classes),
    ]  # fmt: skip


def alexnet_2012(classes: int, channels: int, size: int) -> nn.Sequential:
    """Krizhevsky, Sutskever and Hinton, 2012. The two groups were their two GPUs."""
    side = _pooled((size - 11) // 4 + 1, times=3)
    return nn.Sequential(
        nn.Conv2d(channels, 96, 11, stride=4), nn.ReLU(), _response_norm(), nn.MaxPool2d(3, 2),
        nn.Conv2d(96, 256, 5, padding=2, groups=2), nn.ReLU(), _response_norm(), nn.MaxPool2d(3, 2),
        nn.Conv2d(256, 384, 3, padding=1), nn.ReLU(),
        nn.Conv2d(384, 384, 3, padding=1, groups=2), nn.ReLU(),
        nn.Conv2d(384, 256, 3, padding=1, groups=2), nn.ReLU(), nn.MaxPool2d(3, 2),
        *_dense_head(side * side * 256, classes),
    )  # fmt: skip


def zfnet(classes: int, channels: int, size: int) -> nn.Sequential:
    """Zeiler and Fergus, 2014. The padding gives maps of 110, 55, 26, 13 and 6 from 224 pixels."""
    first = _pooled((size - 5) // 2 + 1 + 2)
    side = _pooled(_pooled((first - 5) // 2 + 1 + 2))
    return nn.Sequential(
        nn.Conv2d(channels, 96, 7, 2, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1), _response_norm(),
        nn.Conv2d(96, 256, 5, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1), _response_norm(),
        nn.Conv2d(256, 384, 3, padding=1), nn.ReLU(),
        nn.Conv2d(384, 384, 3, padding=1), nn.ReLU(),
        nn.Conv2d(384, 256, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2),
        *_dense_head(side * side * 256, classes),
    )  # fmt: skip
