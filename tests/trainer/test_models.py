import numpy as np
import pytest

import dlcore as dl
from dlcore.data.augment import Preprocessing
from dlcore.trainer.adapt import count_outputs
from dlcore.trainer.recipes import RECIPES

COUNTS = {"mlp": 286_810, "lenet5": 61_706, "lenet-caffe": 431_080, "alexnet": 61_100_840}
COUNTS |= {"lenet5-1998": 60_000, "ciresan": 76_040}
COUNTS |= {"alexnet-2012": 60_965_224, "zfnet": 62_357_608, "resnet18": 11_689_512}


@pytest.mark.parametrize("name", dl.models.CATALOGUE)
def test_has_the_published_size_and_a_recipe(name):
    model, entry = dl.models.create(name), dl.models.CATALOGUE[name]
    assert sum(parameter.size for parameter in model.parameters()) == COUNTS[name]
    assert name in RECIPES
    images = Preprocessing((entry.image_size,) * 2, entry.channels)
    assert count_outputs(model, images) == entry.classes


@pytest.mark.parametrize("name", dl.models.CATALOGUE)
def test_adapts_down_to_its_smallest_image(name):
    side = dl.models.CATALOGUE[name].smallest
    model = dl.models.create(name, classes=7, channels=2, image_size=side)
    assert count_outputs(model, Preprocessing((side, side), 2)) == 7
    with pytest.raises(dl.InputError, match="image_size"):
        dl.models.create(name, image_size=side - 1)


def test_an_unknown_name_lists_the_known():
    with pytest.raises(dl.InputError, match=r"no model 'lenet'.*lenet5"):
        dl.models.create("lenet")


def test_the_default_recipe_learns_the_sample():
    history = dl.fit("lenet5", "mnist-sample", epochs=3, verbose=False)
    assert history[-1]["val_top1"] > 0.96
    assert history.model.class_names == tuple("0123456789")
    assert np.all(np.diff(history["train_loss"]) < 0)
