import numpy as np
import pytest
from PIL import Image

import dlcore as dl
from dlcore.data import batches
from dlcore.data.augment import TEN_VIEWS, Augmentation, Pipeline, Preprocessing
from dlcore.ops.random import fold

EVERYTHING = Augmentation(
    crop=0.5, flip=True, shift=0.1, rotate=10, zoom=0.1, shear=5, elastic=8, color_noise=0.1
)


@pytest.fixture(autouse=True)
def on_the_reference():
    dl.set_device("numpy")


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def plain(pixels, wanted, view=None):
    rows = dl.arange(len(pixels))
    return Pipeline(pixels, wanted).plain(dl.tensor(pixels), rows, view).numpy()


def augmented(pixels, wanted, changes, rows, samples=None, wrap=lambda function: function):
    pipeline, table = Pipeline(pixels, wanted, changes), dl.tensor(pixels)
    run = wrap(lambda rows, samples: pipeline.augmented(table, rows, fold(7, samples)))
    samples = np.arange(len(rows)) if samples is None else samples
    return run(dl.tensor(np.asarray(rows)), dl.tensor(np.asarray(samples))).numpy()


def points(changes, size=(21, 31), count=400):
    """Where each pixel of `count` results was read: (count, height, width, 2), from the centre."""
    ramps = np.indices(size, np.float32).transpose(1, 2, 0)[None]
    found = augmented(ramps, Preprocessing(size, 2), changes, [0] * count)
    return found - (np.array(size) - 1) / 2


def test_pixels_are_scaled_and_normalised():
    pixels = noise(2, 5, 7, 3)
    found = plain(pixels, Preprocessing((5, 7), 3, mean=(0.1, 0.2, 0.3), std=(1, 2, 4)))
    np.testing.assert_allclose(found, (pixels / 255 - [0.1, 0.2, 0.3]) / [1, 2, 4], atol=1e-6)


def test_channels_are_converted_as_pillow_does():
    pixels = noise(1, 5, 7, 3)
    grey = np.asarray(Image.fromarray(pixels[0]).convert("L"))
    np.testing.assert_allclose(
        plain(pixels, Preprocessing((5, 7), 1))[0, ..., 0] * 255, grey, atol=0.51
    )
    assert (plain(pixels[..., :1], Preprocessing((5, 7), 3)) * 255).round().tolist() == np.repeat(
        pixels[..., :1], 3, 3
    ).tolist()
    with pytest.raises(dl.InputError, match="takes 2 channels, but the images have 3"):
        plain(pixels, Preprocessing((5, 7), 2))


def test_enlarging_equals_pillows():
    pixels = noise(1, 5, 7, 1).astype(np.float32)
    wanted = Image.fromarray(pixels[0, ..., 0]).resize((21, 15), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(
        plain(pixels, Preprocessing((15, 21), 1))[0, ..., 0], wanted, atol=1e-3
    )


def test_shrinking_covers_the_centre_and_skips_no_pixel():
    pixels = noise(2, 12, 30, 1)
    wanted = pixels[:, :, 7:23].reshape(2, 3, 4, 4, 4, 1).mean((2, 4)) / 255
    np.testing.assert_allclose(plain(pixels, Preprocessing((3, 4), 1)), wanted, atol=1e-5)


def test_the_ten_crops_are_centre_corners_and_mirrors():
    pixels, wanted = noise(2, 16, 32, 3), Preprocessing((14, 28), 3, centre=0.875)
    places = [(1, 2), (0, 0), (0, 4), (2, 0), (2, 4)]
    crops = [pixels[:, y : y + 14, x : x + 28] / 255 for y, x in places]
    crops += [crop[:, :, ::-1] for crop in crops]
    np.testing.assert_allclose([plain(pixels, wanted, v) for v in TEN_VIEWS], crops, atol=1e-5)
    np.testing.assert_allclose(plain(pixels, wanted), crops[0], atol=1e-5)


def test_half_of_the_images_are_mirrored():
    left = points(Augmentation(flip=True))[:, 0, 0, 1]
    assert set(left) == {-15, 15}
    assert 0.4 < (left > 0).mean() < 0.6


def test_crops_range_over_their_areas_and_stay_inside():
    found = points(Augmentation(crop=0.3))
    steps = found[:, 11, 16] - found[:, 10, 15]
    areas, aspects = steps.prod(axis=1), steps[:, 1] / steps[:, 0]
    assert 0.299 < areas.min() < 0.33 and 0.9 < areas.max() < 1.001
    assert 0.749 < aspects.min() < 0.8 and 1.25 < aspects.max() < 1.334
    edges = abs(found[:, 10, 15]) + steps * [21, 31] / 2
    assert (edges < np.array([10.5, 15.5]) + 1e-3).all()
    assert found[:, 10, 15].std(axis=0).min() > 1


def test_each_affine_change_reaches_its_limit_and_no_further():
    def reaches(values, limit):
        return limit * 0.95 < min(values.max(), -values.min()) and abs(values).max() < limit * 1.001

    def angle(found, down, across):
        step = found[:, 10 + down, 15 + across] - found[:, 10, 15]
        return np.degrees(np.arctan2(step[:, 1], step[:, 0]))

    assert reaches(points(Augmentation(shift=0.2))[:, 10, 15, 1], 0.2 * 31)
    assert reaches(1 / points(Augmentation(zoom=0.2))[:, 11, 15, 0] - 1, 0.2)
    turned, slanted = points(Augmentation(rotate=30)), points(Augmentation(shear=20))
    assert reaches(angle(turned, 1, 0), 30) and reaches(angle(slanted, 1, 0), 20)
    np.testing.assert_allclose(angle(turned, 0, 1) - angle(turned, 1, 0), 90, atol=0.01)
    np.testing.assert_allclose(angle(slanted, 0, 1), 90, atol=0.01)


def test_elastic_distortion_is_blurred_uniform_noise():
    shifts = points(Augmentation(elastic=10, elastic_blur=2))[:, 10, 15:17] - [[0, 0], [0, 1]]
    # A Gaussian blur divides white noise's deviation by 2 sigma sqrt(pi).
    assert shifts.std() == pytest.approx(10 / np.sqrt(3) / (4 * np.sqrt(np.pi)), rel=0.1)
    assert np.corrcoef(shifts[:, 0, 0], shifts[:, 1, 0])[0, 1] > 0.9
    assert abs(np.corrcoef(shifts[:, 0, 0], shifts[:, 0, 1])[0, 1]) < 0.15


def test_colour_noise_lies_along_the_colours_own_axis():
    axis = np.array([2, 1, 2], np.float32) / 3
    amounts = np.random.default_rng(0).normal(0, 2, (1, 9, 11, 1)).astype(np.float32)
    pixels = amounts * axis
    found = augmented(pixels, Preprocessing((9, 11), 3), Augmentation(color_noise=0.1), [0] * 400)
    added = (found - pixels)[:, 0, 0]
    np.testing.assert_allclose(added, np.outer(added @ axis, axis), atol=1e-4)
    assert (added @ axis).std() == pytest.approx(0.1 * amounts.var(), rel=0.15)


def test_changes_follow_the_sample_not_its_place_in_the_batch():
    pixels, wanted = noise(3, 9, 11, 3), Preprocessing((6, 7), 3)
    first = augmented(pixels, wanted, EVERYTHING, [0, 1, 2, 2], samples=[5, 6, 7, 8])
    second = augmented(pixels, wanted, EVERYTHING, [2, 0], samples=[7, 5])
    np.testing.assert_allclose(second, first[[2, 0]], atol=1e-5)
    assert abs(first[2] - first[3]).max() > 0.1


def test_every_device_gives_the_references_images(device):
    def run(wrap):
        return augmented(
            noise(3, 9, 11, 3), Preprocessing((6, 7), 3), EVERYTHING, [2, 0], wrap=wrap
        )

    found = run(dl.compile)
    dl.set_device("numpy")
    np.testing.assert_allclose(found, run(lambda function: function), atol=1e-4)


@pytest.mark.parametrize("room", [0, 1 << 20])
def test_batches_hold_each_sample_once_whether_resident_or_streamed(monkeypatch, room):
    monkeypatch.setattr(batches.context.backend(), "resident_bytes", room)
    monkeypatch.setattr(batches, "WINDOW_BYTES", 2 * 4 * 30)
    pixels, order = noise(19, 2, 5, 3), np.random.default_rng(0).permutation(19)
    source, seen = batches.Batches(pixels, 4), []
    for rows, samples in source.over(batches.plan_batches(order, 4)):
        images = source.table[batches.unmarked(dl.tensor(rows))].numpy()
        seen += list(images[samples >= 0])
    assert len(source.table) == (19 if room else 8)
    np.testing.assert_array_equal(seen, pixels[order])
