"""Arrays in memory, the bundled sample, and choosing classes."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dlcore as dl
from dlcore.data import load
from tests.data.helpers import (
    COLOURS,
    assert_colours_match_labels,
    class_folders,
    labels,
    noise,
    pixels,
    write,
)

IMAGES, LABELS = noise(30, 4, 4, 1), np.arange(30) % 3
MNIST = Path(__file__).parents[3] / "shared" / "data" / "mnist"


def test_the_sample_says_what_it_is():
    data = load("mnist-sample")
    assert (len(data.train), len(data.val), data.classes) == (10_000, 2_000, list("0123456789"))
    assert "a sample" in data.description and data.val_is_test and not data.train.is_photos
    assert (data.train.size, data.train.channels) == ((28, 28), 1)


@pytest.mark.skipif(not MNIST.is_dir(), reason="needs all of MNIST in ../shared/data")
def test_the_sample_is_cut_from_mnist_as_its_credit_says():
    sample, whole = load("mnist-sample"), load(MNIST)
    assert sample.train.fingerprint() == whole.train.subset(slice(10_000)).fingerprint()
    assert sample.val.fingerprint() == whole.val.subset(slice(None, None, 5)).fingerprint()


def test_importing_dlcore_leaves_the_slow_libraries_out():
    slow = {"PIL", "pooch", "tqdm", "filelock"}
    code = f"import sys, dlcore; print({slow} & set(sys.modules))"
    root = Path(dl.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True) == "set()\n"


@pytest.mark.parametrize(
    "images",
    [
        IMAGES[..., 0],
        IMAGES.reshape(30, 16),
        IMAGES.astype(np.int64),
        np.asfortranarray(IMAGES),
        list(IMAGES),
        IMAGES.tolist(),
    ],
)
def test_forms_of_images(images):
    result = pixels(load((images, LABELS)).whole)
    assert result.dtype == np.uint8 and result.flags.c_contiguous
    np.testing.assert_array_equal(result, IMAGES)


def test_floats_and_tensors_keep_their_values():
    for images in (IMAGES / 255, dl.tensor(IMAGES / np.float32(255))):
        result = pixels(load((images, LABELS)).whole)
        assert result.dtype == np.float32
        np.testing.assert_allclose(result, IMAGES / 255, rtol=1e-6)


@pytest.mark.parametrize(
    "given",
    [
        LABELS.tolist(),
        LABELS[:, None],
        LABELS / 1,
        np.eye(3)[LABELS],
        LABELS.astype(str),
        LABELS.astype(bytes),
        LABELS.astype(object),
    ],
)
def test_forms_of_labels(given):
    data = load((IMAGES, given))
    assert data.classes == ["0", "1", "2"] and data.whole.labels.tolist() == LABELS.tolist()


def test_labels_go_by_name_and_numbers_sort_as_numbers():
    data = load(((IMAGES[:3], [10, 2, 7]), (IMAGES[:2], [10, 7])))
    assert (data.classes, labels(data, data.val)) == (["2", "7", "10"], ["10", "7"])
    assert load(data, per_class=1).classes == ["2", "7", "10"]
    assert load((list(IMAGES[:2]), ["dog", "cat"])).whole.labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    "source, message",
    [
        ((noise(30, 3, 8, 8), LABELS), r"transpose\(0, 2, 3, 1\)"),
        ((noise(30, 15), LABELS), "reshape"),
        ((IMAGES[:0], LABELS[:0]), "no images"),
        (([noise(4, 4), noise(5, 5)], [0, 1]), "same size"),
        ((IMAGES * np.nan, LABELS), "NaN"),
        ((IMAGES.astype(int) * 2, LABELS), "0 to 255"),
        ((IMAGES, LABELS[1:]), "30 images but 29 labels"),
        ((IMAGES, LABELS / 2), "label 1 is 0.5"),
        ((IMAGES, np.ones((30, 3))), "one-hot"),
        ((IMAGES, [None, *LABELS[1:]]), "missing"),
        ((IMAGES, None), "no labels"),
        (((IMAGES, LABELS), (IMAGES, LABELS + 1)), "lack: '3'"),
        (((IMAGES, LABELS), (noise(30, 4, 4, 3), LABELS)), "channels"),
        (((IMAGES, LABELS), (IMAGES / 255, LABELS)), "uint8.*float32"),
        (IMAGES, r"\(images, labels\)"),
        ("mnsit", "did you mean mnist"),
        ("no/such/folder", "no/such/folder.*mnist-sample"),
        ("", "no data set"),
    ],
)
def test_bad_sources(source, message):
    with pytest.raises(dl.InputError, match=message):
        load(source)


def test_the_fingerprint_follows_pixels_and_labels():
    changed = IMAGES.copy()
    changed[-1, -1, -1] ^= 1
    sources = [(IMAGES, LABELS), (IMAGES.copy(), LABELS), (changed, LABELS), (IMAGES, LABELS[::-1])]
    first, same, *others = (load(source).whole.fingerprint() for source in sources)
    assert first == same and first not in others


def test_subsets_keep_pixels_labels_and_names_together():
    rest, held = load((IMAGES, LABELS)).whole.subset(np.arange(29, 5, -1)).hold_out(0.25)
    assert (len(rest), np.bincount(held.labels).tolist()) == (18, [2, 2, 2])
    for split in (rest, held):
        rows = [int(name.removeprefix("arrays[")[:-1]) for name in split.names]
        np.testing.assert_array_equal(pixels(split), IMAGES[rows])
        np.testing.assert_array_equal(split.labels, LABELS[rows])
        assert split.classes == ["0", "1", "2"]


NAMES = np.array(["n01440764", "n02102040", "Sea lion"])[LABELS]
NAMED = ((IMAGES, NAMES), (IMAGES, NAMES))


@pytest.mark.parametrize("classes", [2, "2", ["n01440764", "Sea lion"]])
def test_a_subset_of_classes(classes):
    data = load(NAMED, classes=classes, per_class=4)
    assert data.classes == ["Sea lion", "n01440764"]
    assert np.bincount(data.train.labels).tolist() == [4, 4] and len(data.val) == 20
    assert set(data.train.names) < set(load(NAMED, per_class=5).train.names)


@pytest.mark.parametrize(
    "content",
    [
        "n02102040\nSea lion",
        "\ufeffSEA LION \r\n\r\nn02102040\r\nn02102040\r\n",
        '# the ones to keep\n"Sea lion",\nn02102040 English springer, spaniel\n',
        "n02102040, Sea lion",
    ],
)
def test_a_file_of_classes(tmp_path, content):
    path = write(tmp_path / "classes.txt", content)
    assert load(NAMED, classes=str(path)).classes == ["Sea lion", "n02102040"]


def test_per_class_counts_training_images_after_holding_out():
    data = load((IMAGES, LABELS), per_class=5)
    assert (len(data.train), data.val.names) == (15, load((IMAGES, LABELS)).val.names)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"classes": 4}, "from 1 to the data's 3"),
        ({"classes": "-1"}, "from 1 to"),
        ({"classes": 1.5}, "count"),
        ({"classes": ["Sea lion", "fox"]}, "no class 'fox'"),
        ({"classes": []}, "empty list"),
        ({"classes": "gone.txt"}, "gone.txt"),
        ({"per_class": 0}, "above 0"),
    ],
)
def test_bad_subsets(options, message):
    with pytest.raises(dl.InputError, match=message):
        load(NAMED, **options)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
def test_zeros_and_ones_are_black_and_white(dtype, monkeypatch):
    monkeypatch.setattr("dlcore.data.arrays.CHUNK_BYTES", 1)
    images = (IMAGES > 127).astype(dtype)
    np.testing.assert_array_equal(pixels(load((images, LABELS)).whole), images * 255)
    images[-1, 0, 0] = 2
    np.testing.assert_array_equal(pixels(load((images, LABELS)).whole), images)


def test_pillow_images_give_their_colours_and_not_their_palettes_indices():
    images = [Image.new("RGB", (4, 4), colour).quantize(2) for colour in COLOURS.values()]
    assert_colours_match_labels(load((images * 2, [*COLOURS] * 2)))


@pytest.mark.parametrize("column", [list, lambda paths: np.array([*map(str, paths)], object)])
def test_a_list_of_paths_with_labels(tmp_path, column):
    paths = sorted(class_folders(tmp_path).glob("*/*"))
    data = load((column([*paths, tmp_path / "gone.png"]), [p.parent.name for p in paths] + ["cat"]))
    assert_colours_match_labels(data)
    assert len(data.whole) == 6 and "gone.png" in data.notes[0]


def test_a_class_of_one_image_is_named():
    assert not load((IMAGES, LABELS)).notes
    (note,) = load((IMAGES, ["cat", "dog"] * 14 + ["cat", "dgo"])).notes
    assert "only one image has the class 'dgo'" in note
