"""IDX, .npz and CIFAR files, and pickles, which are never opened."""

import gzip
import io
import pickle
import struct
import zipfile
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import dlcore as dl
from dlcore.data import load, load_inputs
from dlcore.data.idx import DTYPES, read_idx
from tests.data.helpers import cifar_folder, idx_bytes, idx_folder, labels, noise, pixels, write

IMAGES, LABELS = noise(12, 5, 7), np.arange(12) % 3
NAME = "train-images-idx3-ubyte.gz"


@pytest.mark.parametrize(
    "name, compress",
    [
        ("{}-{}-idx{}-ubyte.gz", gzip.compress),
        ("{}-{}-idx{}-ubyte", bytes),
        ("{}-{}.idx{}-ubyte", bytes),
        ("{}-{}-idx{}-ubyte.gz", bytes),  # a browser unpacked it
        ("MNIST/raw/{}-{}-idx{}-ubyte", gzip.compress),
        ("{0}-{1}-idx{2}-ubyte/{0}-{1}-idx{2}-ubyte", bytes),  # an archiver gave each a folder
        ("EMNIST-digits-{}_{}_IDX{}_UBYTE.GZ", gzip.compress),
    ],
)
def test_idx_folders(tmp_path, name, compress):
    parts = idx_folder(tmp_path, name, compress)
    data = load(tmp_path)
    assert data.val_is_test and data.train.size == (5, 7)
    for split, (images, numbers) in zip((data.train, data.val), parts.values()):
        np.testing.assert_array_equal(pixels(split)[..., 0], images)
        np.testing.assert_array_equal(split.labels, numbers)


def test_one_idx_file_is_scored_with_its_labels_or_predicted_without(tmp_path):
    images, numbers = idx_folder(tmp_path)["train"]
    np.testing.assert_array_equal(load(tmp_path / NAME).whole.labels, numbers)
    split = load_inputs([write(tmp_path / "digits", idx_bytes(images)), tmp_path / NAME])
    np.testing.assert_array_equal(pixels(split)[..., 0], [*images, *images])
    assert split.names[11:13] == [f"{tmp_path / 'digits'}[11]", f"{tmp_path / NAME}[0]"]


HUGE = b"\0\0\x08\x03" + struct.pack(">III", *[2**32 - 1] * 3)


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"<!DOCTYPE html><title>403</title>", "web page"),
        (gzip.compress(b"\n<html>"), "web page"),
        (b"", "empty"),
        (idx_bytes(IMAGES)[:-1], "cut off"),
        (gzip.compress(idx_bytes(IMAGES))[:-20], "cut off"),
        (gzip.compress(idx_bytes(IMAGES) + b"more"), "does not fit"),
        (HUGE, "does not fit"),
        (gzip.compress(HUGE), "does not fit"),
        (idx_bytes(IMAGES[:11]), "11 images but 12 labels"),
        (idx_bytes(IMAGES[:, 0, 0]), "holds labels"),
    ],
    ids=range(10),
)
def test_a_bad_idx_file_is_named(tmp_path, content, cause):
    idx_folder(tmp_path)
    write(tmp_path / NAME, content)
    with pytest.raises(dl.InputError, match=f"{NAME}.*{cause}"):
        load(tmp_path)


def test_missing_and_mixed_idx_files(tmp_path):
    idx_folder(tmp_path)
    (tmp_path / "t10k-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(dl.InputError, match=r"t10k-images.* no IDX file of labels"):
        load(tmp_path)
    idx_folder(tmp_path, "letters-{}-{}-idx{}-ubyte")
    with pytest.raises(dl.InputError, match="several data sets"):
        load(tmp_path)


def test_an_array_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("dlcore.data.arrays.MAX_ARRAY_BYTES", 100)
    idx_folder(tmp_path)
    np.savez(tmp_path / "a.npz", x=IMAGES, y=LABELS)
    for path in (tmp_path, tmp_path / "a.npz"):
        with pytest.raises(dl.InputError, match="over the limit"):
            load(path)


@settings(max_examples=60)
@given(st.sampled_from(list(DTYPES)), st.sampled_from([bytes, gzip.compress]), st.data())
def test_any_idx_array_is_read_back(tmp_path_factory, code, compress, data):
    array = data.draw(arrays.arrays(DTYPES[code], arrays.array_shapes(max_dims=4)))
    path = write(tmp_path_factory.mktemp("idx") / "a", compress(idx_bytes(array, code)))
    np.testing.assert_array_equal(read_idx(path), array, strict=True)


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_test y_test",
        "X_TRAIN Y_TRAIN X_VAL Y_VAL",
        "train_images train_labels val_images val_labels",
        "trainX trainY testX testY",
        "xtrain ytrain xtest ytest",
    ],
)
def test_npz_with_two_parts(tmp_path, keys):
    values = (IMAGES[:9], LABELS[:9], IMAGES[9:], LABELS[9:])
    np.savez_compressed(tmp_path / "a.npz", **dict(zip(keys.split(), values)))
    for key, value in zip(keys.split(), values):
        np.save(write(tmp_path / "loose" / f"{key}.npy", b""), value)
    for path in (tmp_path / "a.npz", tmp_path / "loose"):
        data = load(path)
        assert data.val_is_test == ("test" in keys) and labels(data, data.val) == list("012")
        np.testing.assert_array_equal(pixels(data.train)[..., 0], IMAGES[:9])


def test_npz_with_one_part(tmp_path):
    np.savez(tmp_path / "named.npz", images=IMAGES, labels=LABELS, version=1)
    np.savez(tmp_path / "unnamed.npz", IMAGES, LABELS)
    for name in ("named.npz", "unnamed.npz"):
        assert (
            load(tmp_path / name).whole.fingerprint() == load((IMAGES, LABELS)).whole.fingerprint()
        )
    np.save(tmp_path / "bare.npy", IMAGES)
    np.testing.assert_array_equal(pixels(load_inputs(tmp_path / "bare.npy"))[..., 0], IMAGES)


def test_npz_that_cannot_be_used(tmp_path):
    np.savez(tmp_path / "names.npz", foo=IMAGES, bar=LABELS)
    np.savez(tmp_path / "twice.npz", x=IMAGES, images=IMAGES, y=LABELS)
    write(tmp_path / "page.npz", "<html>")
    header = io.BytesIO()
    claim = {"descr": "|u1", "fortran_order": False, "shape": (10**6, 10**3, 10**3)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    causes = {"names": "foo, bar", "twice": "keep one", "page": "NumPy file", "huge": "claims"}
    for name, cause in causes.items():
        with pytest.raises(dl.InputError, match=f"{name}.npz.*{cause}"):
            load(tmp_path / f"{name}.npz")


class Marker:
    """Leaves a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize(
    "name", ["a.pt", "a.PKL", "a.pkl.gz", "data_batch_1", "b.npy", "a.npz", "a.npy"]
)
def test_nothing_is_unpickled(tmp_path, name):
    marker, path = Marker(tmp_path / "unpickled"), write(tmp_path / "data" / name, b"")
    if name == "a.npz":
        np.savez(path, x=np.array([marker]), y=[0])
    elif name == "a.npy":
        np.save(path, np.array([marker]))
    else:
        write(path, pickle.dumps(marker))
    for read, source in ((load, path), (load, path.parent), (load_inputs, path)):
        with pytest.raises(dl.InputError, match=rf"{name}.*never unpickles.*np\.savez"):
            read(source)
    assert not marker.path.exists()


def test_cifar_10(tmp_path):
    images = cifar_folder(tmp_path / "cifar-10-batches-bin")
    data = load(tmp_path)
    np.testing.assert_array_equal(pixels(data.train), images)
    assert labels(data, data.val) == ["bird", "airplane"]
    assert data.val_is_test and data.train.is_photos


def test_cifar_100_gives_the_fine_labels(tmp_path):
    write(tmp_path / "train.bin", b"".join(bytes([1, fine]) + bytes(3072) for fine in (99, 20)))
    data = load(tmp_path)
    assert labels(data, data.whole) == ["99", "20"]


@pytest.mark.parametrize(
    "content, cause", [(bytes(3000), "cut off"), (b"\7" * 3073, "label 7")], ids=range(2)
)
def test_a_bad_cifar_file_is_named(tmp_path, content, cause):
    cifar_folder(tmp_path)
    write(tmp_path / "test_batch.bin", content)
    with pytest.raises(dl.InputError, match=f"test_batch.bin.*{cause}"):
        load(tmp_path)


def damaged(content, data):
    at = data.draw(st.integers(0, len(content) - 1))
    flipped = bytes([content[at] ^ 1 << data.draw(st.integers(0, 7))])
    return content[:at] + data.draw(st.sampled_from([b"", flipped + content[at + 1 :]]))


@settings(max_examples=200)
@given(st.sampled_from([NAME, "a.npz", "b.npz"]), st.data())
def test_damage_to_a_checksummed_file_never_changes_the_images(tmp_path, name, data):
    write(tmp_path / NAME, gzip.compress(idx_bytes(IMAGES), mtime=0))
    np.savez(tmp_path / "a.npz", x=IMAGES)
    np.savez_compressed(tmp_path / "b.npz", x=IMAGES)
    path = write(tmp_path / name, damaged((tmp_path / name).read_bytes(), data))
    with suppress(dl.InputError):
        np.testing.assert_array_equal(pixels(load_inputs(path))[..., 0], IMAGES)


@settings(max_examples=60)
@given(st.integers(1, 4), st.integers(0, 3072), st.integers(0, 99))
def test_cifar_records_are_read_whole_or_refused(tmp_path_factory, count, extra, seed):
    records = noise(count, 3073, seed=seed) % 10
    path = write(
        tmp_path_factory.mktemp("cifar") / "test_batch.bin", records.tobytes() + bytes(extra)
    )
    if extra:
        with pytest.raises(dl.InputError, match="cut off"):
            load(path)
    else:
        planes = pixels(load(path).whole).transpose(0, 3, 1, 2)
        np.testing.assert_array_equal(planes.reshape(count, -1), records[:, 1:])


@pytest.mark.parametrize("shape", [(28, 28), (64, 64), (20, 30), (28, 28, 3), (28, 28, 1)])
def test_an_npy_file_of_one_image_is_one_input(tmp_path, shape):
    np.save(tmp_path / "a.npy", noise(*shape))
    split = load_inputs(tmp_path / "a.npy")
    assert (len(split), split.size) == (1, shape[:2])


def test_arrays_that_are_not_used_are_named(tmp_path):
    np.savez(tmp_path / "a.npz", IMAGES, LABELS, IMAGES, LABELS)
    (note,) = load(tmp_path / "a.npz").notes
    assert "a.npz:arr_2" in note and "a.npz:arr_3" in note and "arr_1" not in note
