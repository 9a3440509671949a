"""Each figure shows the right numbers, for a model with a forward of its own."""

import subprocess
import sys

import numpy as np
import pytest
from matplotlib import pyplot

import dlcore as dl
from dlcore import nn
from dlcore.data.augment import Preprocessing
from dlcore.viz.deconvnet import project
from tests.ops.check import assert_close

IMAGES = np.random.default_rng(0).random((40, 12, 12, 3), np.float32)


class Own(nn.Module):
    def __init__(self):
        self.first, self.norm = nn.Conv2d(3, 4, 3), nn.LocalResponseNorm(3, alpha=1)
        self.second, self.head = nn.Conv2d(4, 4, 2), nn.Linear(64, 3)
        self.spare = nn.ReLU()

    def forward(self, x):
        x = self.second(self.norm(dl.max_pool2d(dl.relu(self.first(x)), 2)))
        return self.head(x.reshape(len(x), -1))


@pytest.fixture(autouse=True)
def no_figures_left():
    dl.set_device("numpy")
    yield
    pyplot.close("all")


def picture(figure, number=0):
    return np.asarray(figure.axes[0].images[number].get_array())


def test_importing_dlcore_leaves_matplotlib_alone():
    code = "import sys, dlcore; dlcore.viz.filters; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_filters_are_in_rows_with_zero_as_grey():
    model = Own()
    third = model.first.weight.numpy()[..., 2]
    assert_close(picture(dl.viz.filters(model))[4:, :3], 0.5 + 0.5 * third / abs(third).max())


def test_dense_weights_are_shown_as_images_on_the_axes_given():
    figure, ax = pyplot.subplots()
    assert dl.viz.filters(nn.Sequential(nn.Flatten(), nn.Linear(25, 4)), ax=ax) is figure
    assert picture(figure).shape == (11, 11, 3)


def test_maps_are_of_the_image_as_training_prepared_it():
    model, pixels = Own(), (IMAGES[0] * 255).astype(np.uint8)
    model.preprocessing = Preprocessing((12, 12), 3, mean=(0.5, 0.4, 0.3), std=(0.1, 0.2, 0.3))
    second = model.first((pixels[None] / 255 - [0.5, 0.4, 0.3]) / [0.1, 0.2, 0.3]).numpy()[
        0, ..., 1
    ]
    shown = picture(dl.viz.feature_maps(model, pixels, "first"))
    assert_close(shown[:10, 11:, 0], (second - second.min()) / np.ptp(second))
    assert "forward" not in vars(model.first)


def test_a_projection_is_unpool_rectify_and_transpose(host_device):
    model, x = Own(), dl.tensor(IMAGES[:2])
    pooled, switches = nn.MaxPool2d(2, return_indices=True)(dl.relu(model.first(x)))
    maps = model.second(model.norm(pooled)).numpy()
    chosen = (maps == maps.max(axis=(1, 2), keepdims=True)) & (np.arange(4) == 1)
    back = dl.conv_transpose2d(chosen.astype(np.float32), model.second.weight)
    back = dl.conv_transpose2d(dl.relu(dl.max_unpool2d(back, switches, 2)), model.first.weight)
    assert_close(project(model, model.second, x, 1), back)


def test_projections_show_the_strongest_patch():
    model = Own()
    maps = model.first(IMAGES).numpy()[..., 2]
    image, top, left = np.unravel_index(maps.argmax(), maps.shape)
    shown = picture(dl.viz.projections(model, IMAGES, model.first, maps=[2], top=1))
    assert_close(shown[-3:], IMAGES[image, top : top + 3, left : left + 3])


def test_occlusion_finds_the_pixel_that_matters():
    model, image = nn.Sequential(nn.Flatten(), nn.Linear(35, 2)), np.zeros((5, 7), np.float32)
    image[1, 4] = 1
    model[1].weight.assign(np.outer(image, [0, 5]))
    heat = picture(dl.viz.occlusion(model, image, size=1), 1)
    assert np.argwhere(heat < 0.9).tolist() == [[1, 4]]


def test_nearest_ranks_by_distance_at_the_layer():
    model = Own()
    codes = model(IMAGES).numpy()
    order = np.argsort(((codes - codes[35]) ** 2).sum(1))
    shown = picture(dl.viz.nearest(model, IMAGES[[0, 35]], IMAGES, "head", count=3))
    for place, row in enumerate([35, *order[:3]]):
        assert_close(shown[13:, 13 * place : 13 * place + 12], IMAGES[row])


def test_regions_have_x_across_and_y_upwards():
    figure = dl.viz.regions(lambda p: p[:, 0] - 0.5, [[-1, -1], [1, 1]], [0, 1])
    assert picture(figure)[:, :200].max() == 0 and picture(figure)[:, 230:].min() == 1
    assert figure.axes[0].images[0].origin == "lower"


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        (lambda m: dl.viz.filters(m, "third"), "choose from 'first'"),
        (lambda m: dl.viz.filters(m, "norm"), "has no filters"),
        (lambda m: dl.viz.feature_maps(m, IMAGES[0], "head"), "before the maps are flattened"),
        (lambda m: dl.viz.feature_maps(m, IMAGES[0], "spare"), "never calls"),
        (lambda m: dl.viz.occlusion(m, IMAGES), "one image"),
        (lambda m: dl.viz.occlusion(m, IMAGES[0], "cat"), "class's name"),
        (lambda m: dl.viz.projections(m, IMAGES, "first", maps=[4]), "maps 0 to 3"),
        (lambda m: dl.viz.regions(m, IMAGES), r"\(count, 2\)"),
    ],
)
def test_slips_are_named(slip, words):
    with pytest.raises(dl.InputError, match=words):
        slip(Own())
