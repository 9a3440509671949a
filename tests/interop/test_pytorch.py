"""PyTorch's weights give PyTorch's results."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import dlcore as dl
from dlcore import nn
from tests.interop.helpers import PHOTOS, hub_weights, needs_shared
from tests.layers.helpers import normal

torch = pytest.importorskip("torch")
tn = torch.nn
pytestmark = pytest.mark.peer
IMAGES = normal((2, 6, 7, 3))


@pytest.fixture(autouse=True)
def on_the_reference():
    dl.set_device("numpy")
    torch.manual_seed(0)


class Block(tn.Module):
    def __init__(self, inputs, maps, stride):
        super().__init__()
        self.conv1, self.bn1 = (
            tn.Conv2d(inputs, maps, 3, stride, 1, bias=False),
            tn.BatchNorm2d(maps),
        )
        self.conv2, self.bn2 = tn.Conv2d(maps, maps, 3, 1, 1, bias=False), tn.BatchNorm2d(maps)
        shortcut = tn.Conv2d(inputs, maps, 1, stride, bias=False), tn.BatchNorm2d(maps)
        self.downsample = tn.Sequential(*shortcut) if stride > 1 else tn.Identity()

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (y + self.downsample(x)).relu()


def named(**layers):
    model = tn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model


def torch_resnet18():
    widths = [(64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 2)]
    stages = [tn.Sequential(Block(i, o, stride), Block(o, o, 1)) for i, o, stride in widths]
    return named(
        conv1=tn.Conv2d(3, 64, 7, 2, 3, bias=False), bn1=tn.BatchNorm2d(64), relu=tn.ReLU(),
        maxpool=tn.MaxPool2d(3, 2, 1), **{f"layer{i}": x for i, x in enumerate(stages, 1)},
        avgpool=tn.AdaptiveAvgPool2d(1), flatten=tn.Flatten(), fc=tn.Linear(512, 1000),
    )  # fmt: skip


def torch_alexnet():
    features = tn.Sequential(
        tn.Conv2d(3, 64, 11, 4, 2), tn.ReLU(), tn.MaxPool2d(3, 2),
        tn.Conv2d(64, 192, 5, padding=2), tn.ReLU(), tn.MaxPool2d(3, 2),
        tn.Conv2d(192, 384, 3, padding=1), tn.ReLU(), tn.Conv2d(384, 256, 3, padding=1), tn.ReLU(),
        tn.Conv2d(256, 256, 3, padding=1), tn.ReLU(), tn.MaxPool2d(3, 2),
    )  # fmt: skip
    classifier = tn.Sequential(
        tn.Dropout(), tn.Linear(9216, 4096), tn.ReLU(),
        tn.Dropout(), tn.Linear(4096, 4096), tn.ReLU(), tn.Linear(4096, 1000),
    )  # fmt: skip
    pool = tn.AdaptiveAvgPool2d(6)
    return named(features=features, avgpool=pool, flatten=tn.Flatten(), classifier=classifier)


def difference(ours, theirs, x):
    """Relative to the largest output."""
    with torch.no_grad():
        wanted = theirs.eval()(torch.tensor(np.moveaxis(x, -1, 1))).numpy()
    return np.abs(ours(x).numpy() - wanted).max() / np.abs(wanted).max()


@needs_shared
def test_resnet18_gives_pytorchs_logits_for_photos():
    from safetensors.torch import load_file

    dl.set_device("cpu")
    path, theirs = hub_weights(), torch_resnet18()
    theirs.load_state_dict(load_file(path))
    ours = dl.models.create("resnet18", pretrained=path)
    photos = dl.data.load_inputs([PHOTOS]).pixels((224, 224), 3)[np.arange(6)]
    images = ((photos / 255 - ours.preprocessing.mean) / ours.preprocessing.std).astype("float32")
    assert difference(dl.compile(ours), theirs, images) < 1e-4


def test_torchvisions_alexnet(tmp_path):
    theirs, path = torch_alexnet(), tmp_path / "alexnet.safetensors"
    for weight in theirs.parameters():
        if weight.ndim > 1:  # or the biases would drown out the image
            weight.data *= 2.5
    save_file({name: x.numpy() for name, x in theirs.state_dict().items()}, path)
    ours = dl.models.create("alexnet", pretrained=path)
    assert difference(ours, theirs, normal((1, 224, 224, 3))) < 1e-4


def flatten(x):
    return x.reshape(len(x), -1)


def flatten_as_pytorch(x):
    return flatten(x.transpose(0, 3, 1, 2))


PAIRS = {
    "a reshape": lambda n, flat: [n.Conv2d(3, 4, (2, 3)), flat, n.ReLU(), n.Linear(100, 100)],
    "pixels": lambda n, flat: [flat, n.Linear(126, 126), n.Tanh(), n.Linear(126, 5)],
    "batch norm between": lambda n, flat: [
        n.ConvTranspose2d(3, 3, 2), n.BatchNorm2d(3, affine=False), n.MaxPool2d(2), flat,
        n.Dropout(), n.BatchNorm1d(36), n.Linear(36, 5),
    ],
}  # fmt: skip


def imported(build, flat, x):
    theirs = tn.Sequential(*build(tn, tn.Flatten()))
    for values in theirs.state_dict().values():
        if values.ndim == 1:
            values.uniform_(0.5, 1.5)
    ours = nn.Sequential(*build(nn, flat))
    return dl.interop.load_pytorch(ours, theirs.state_dict(), example=x), theirs


@pytest.mark.parametrize("flat", [nn.Flatten(), flatten, flatten_as_pytorch])
@pytest.mark.parametrize("name", PAIRS)
def test_however_the_model_flattens(name, flat):
    assert difference(*imported(PAIRS[name], flat, IMAGES), IMAGES) < 1e-5


def test_sequences():
    x = normal((2, 7, 3))
    pair = imported(lambda n, flat: [n.Conv1d(3, 4, 3), flat, n.Linear(20, 5)], flatten, x)
    assert difference(*pair, x) < 1e-5
    theirs, ours = (n.LSTM(3, 4, 2, batch_first=True, bidirectional=True) for n in (tn, nn))
    dl.interop.load_pytorch(nn.Sequential(ours), theirs.state_dict(), names={"": "0"}, example=x)
    np.testing.assert_allclose(ours(x)[0], theirs(torch.tensor(x))[0].detach(), atol=1e-6)
