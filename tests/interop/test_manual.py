"""The samples of docs/shipping.md run, and its server answers as `dl.predict` does."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import dlcore as dl
from dlcore import nn
from tests.interop.helpers import hub_weights
from tests.layers.helpers import normal
from tests.trainer.helpers import photo_folder

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.extras
PAGE = Path(__file__).parents[2] / "docs" / "shipping.md"
SERVER, *SAMPLES = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    """One of them is smooth, partly transparent, and stored on its side."""
    dl.set_device("numpy")
    monkeypatch.chdir(tmp_path)
    photo_folder(tmp_path / "photos", ("cat", "dog"), count=2)
    coarse = np.random.default_rng(0).integers(0, 256, (3, 4, 4), np.uint8)
    image, exif = Image.fromarray(coarse).resize((300, 200)), Image.Exif()
    exif[274] = 6
    image.save("photos/cat/1.jpg", "PNG", exif=exif)


@pytest.mark.parametrize("channels", [1, 3])
def test_the_server_answers_as_predict_does(channels):
    model = nn.Sequential(nn.Conv2d(channels, 4, 16, 16), nn.Flatten(), nn.Linear(16, 2))
    dl.fit(model, "photos", image_size=32, normalize=True, epochs=1, verbose=False)
    assert model.preprocessing.centre < 1
    dl.export(model, "pets.onnx")
    exec(SERVER, server := {})
    label, probability = server["classify"]("photos/cat/1.jpg")
    wanted = dl.predict(model, "photos/cat/1.jpg")
    assert label == wanted.labels[0]
    assert probability == pytest.approx(wanted.probabilities.max(), abs=0.01)


def test_the_other_samples_run():
    hub_weights()
    shapes = {"conv.weight": (8, 3, 3, 3), "conv.bias": 8, "fc.weight": (2, 288), "fc.bias": 2}
    save_file({name: normal(shape) for name, shape in shapes.items()}, "theirs.safetensors")
    exec("\n".join([*SAMPLES, SERVER]), names := {})
    assert names["classes"] == ["cat", "dog"]
    assert Path("own.onnx").exists()
