from pathlib import Path

import pytest

from dlcore.models.pretrained import ON_THE_HUB

PHOTOS = Path(__file__).parents[3] / "shared" / "data" / "photos"
needs_shared = pytest.mark.skipif(not PHOTOS.is_dir(), reason="needs the photos in ../shared/data")


def hub_weights():
    hub = pytest.importorskip("huggingface_hub")
    return hub.hf_hub_download(ON_THE_HUB["resnet18"], "model.safetensors")
