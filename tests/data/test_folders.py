"""Folders of images, in the layouts that people have."""

import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest

import dlcore as dl
from dlcore.data import load, load_inputs
from tests.data.helpers import (
    COLOURS,
    assert_colours_match_labels,
    by_file,
    class_folders,
    half_jpeg,
    picture,
    pixels,
    write,
)


def sizes(data):
    return len(data.train), len(data.val), data.classes


@pytest.mark.parametrize(
    "train, val, is_test",
    [
        ("train", "val", False),
        ("Train", "Validation", False),
        ("training_set", "test_set", True),
        ("seg_train/seg_train", "seg_test/seg_test", True),
        ("pets/pets/train", "pets/pets/valid", False),
        ("train/images", "val/images", False),
    ],
)
def test_train_and_val_folders(tmp_path, train, val, is_test):
    class_folders(tmp_path / train, 3, COLOURS)
    class_folders(tmp_path / val, 2, ("dog", "eel"))  # by position, these would be cat and dog
    data = load(tmp_path)
    assert sizes(data) == (9, 4, ["cat", "dog", "eel"])
    assert (data.val_is_test, data.whole, data.notes) == (is_test, None, [])
    assert data.train.is_photos and data.train.size is None and data.val.labels.dtype == np.int32
    assert_colours_match_labels(data)


def test_litter_is_passed_over_and_any_letter_case_is_read(tmp_path):
    for name in ("a.JPG", "b.Jpeg"):
        picture(tmp_path / "cat" / name)
    picture(tmp_path / "dog" / "nested" / "no extension", COLOURS["dog"], format="PNG")
    for name in (".ipynb_checkpoints/a.png", "__MACOSX/cat/a.png", "cat/@eaDir/a.jpg/thumb.jpg"):
        picture(tmp_path / name)
    litter = (
        ".DS_Store",
        "cat/._a.JPG",
        "cat/Thumbs.db",
        "cat/a.JPG:Zone.Identifier",
        "README.txt",
    )
    for name in (*litter, "dog/desktop.ini", "dog/LICENSE", "dog/a.xml", "docs/notes.md"):
        write(tmp_path / name, b"\0\x05\x16\x07")
    (tmp_path / "empty").mkdir()
    (tmp_path / "cat" / "loop").symlink_to(tmp_path)
    data = load(tmp_path)
    assert by_file(data, data.whole) == {"a.JPG": "cat", "b.Jpeg": "cat", "no extension": "dog"}
    assert data.classes == ["cat", "dog"]
    assert data.notes == [f"{tmp_path}: no images in docs/, empty/, so no such class"]


def test_linked_class_folders_are_followed(tmp_path):
    class_folders(tmp_path / "all", 2, COLOURS)
    (tmp_path / "some").mkdir()
    for name in ("cat", "eel"):
        (tmp_path / "some" / name).symlink_to(tmp_path / "all" / name)
    assert sizes(load(tmp_path / "some")) == (2, 2, ["cat", "eel"])


@pytest.mark.parametrize("names", [["bus", "car", "train"], ["test tube", "train_station"]])
def test_a_class_may_be_called_train(tmp_path, names):
    for name in names:
        picture(tmp_path / name / "a.png")
    assert load(tmp_path).classes == names


def test_images_outside_the_classes_are_named(tmp_path):
    picture(class_folders(tmp_path) / "cover.png")
    picture(tmp_path / "test" / "1.png")
    data = load(tmp_path)
    assert data.classes == ["cat", "dog"]
    assert "cover.png" in data.notes[0] and "1.png" in data.notes[0]


def test_an_unlabelled_test_folder_is_not_the_validation_set(tmp_path):
    class_folders(tmp_path / "train", 10)
    picture(tmp_path / "test" / "1.png")
    assert sizes(load(tmp_path)) == (18, 2, ["cat", "dog"])


def test_accents_match_however_a_system_spells_them(tmp_path):
    for split, form in (("train", "NFC"), ("val", "NFD")):
        picture(tmp_path / split / unicodedata.normalize(form, "café") / "a.png")
    assert sizes(load(tmp_path)) == (1, 1, ["café"])


def test_relative_paths_outlast_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(class_folders(tmp_path))
    data = load(".")
    monkeypatch.chdir(tmp_path.parent)
    assert_colours_match_labels(data)
    assert sizes(data) == (4, 2, ["cat", "dog"])


@pytest.mark.parametrize(
    "files, message",
    [
        (["train/cat/a.png", "val/cat/a.png", "val/fox/a.png"], "lack: 'fox'"),
        (["train/cat/a.png", "val/a.png"], "val have no labels.*LOC_val_solution.csv"),
        (["train/a.png", "val/a.png"], "2 images in .* have no labels"),
        (["images/a.png"], "have no labels"),
        (["a.png"], "have no labels"),
        (["train/cat/a.png", "val/cat/a.png", "valid/cat/a.png"], "train, val, valid"),
        (["train/steam/a.png", "car/sedan/a.png"], "car/ beside train/"),
        ([], "found no data"),
    ],
)
def test_a_layout_that_cannot_be_used_is_explained(tmp_path, files, message):
    for name in files:
        picture(tmp_path / name)
    with pytest.raises(dl.InputError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("inner", ["", "ILSVRC/Data/CLS-LOC"])
def test_imagenet(tmp_path, inner):
    class_folders(tmp_path / inner / "train", suffix=".JPEG")
    rows = ["ImageId,PredictionString"]
    for number, name in ((3, "dog"), (1, "cat"), (2, "dog")):
        picture(tmp_path / inner / "val" / f"ILSVRC2012_val_0000000{number}.JPEG", COLOURS[name])
        rows.append(f"ILSVRC2012_val_0000000{number}," + f"{name} 85 1 499 272 " * number)
    picture(tmp_path / inner / "test" / "ILSVRC2012_test_00000001.JPEG")
    write(tmp_path / "LOC_val_solution.csv", "\n".join(rows))
    write(tmp_path / "LOC_train_solution.csv", "ImageId,PredictionString\ncat0,cat 1 2 3 4")
    write(tmp_path / "LOC_synset_mapping.txt", "cat house cat, Felis catus\ndog dog")
    for path in {tmp_path, tmp_path / inner}:
        assert sizes(load(path)) == (6, 3, ["cat", "dog"])
        assert_colours_match_labels(load(path))
    assert len(load(tmp_path / inner / "val").whole) == 3


def test_tiny_imagenet(tmp_path):
    root = tmp_path / "tiny-imagenet-200"
    for number, name in enumerate(("dog", "cat")):
        picture(root / "train" / name / "images" / f"{name}_0.JPEG", COLOURS[name])
        write(root / "train" / name / f"{name}_boxes.txt", f"{name}_0.JPEG\t0\t10\t63\t58\n")
        picture(root / "val" / "images" / f"val_{number}.JPEG", COLOURS[name])
    picture(root / "test" / "images" / "test_0.JPEG")
    write(root / "wnids.txt", "dog\ncat\n")
    annotations = "val_0.JPEG\tdog\t0\t32\t44\t62\nval_1.JPEG\tcat\t52\t55\t57\t59\n"
    write(root / "val" / "val_annotations.txt", annotations)
    assert sizes(load(tmp_path)) == (2, 2, ["cat", "dog"])
    for path in (root, root / "train", root / "val"):
        assert load(path).classes == ["cat", "dog"]
        assert_colours_match_labels(load(path))


def test_the_held_out_part_is_stratified_and_stable(tmp_path):
    root = class_folders(tmp_path / "here", 40)
    class_folders(root, 2, ["eel"])
    data = load(root)
    assert np.bincount(data.val.labels).tolist() == [4, 4, 1]
    assert sorted(data.train.names + data.val.names) == data.whole.names
    moved = load(shutil.copytree(root, tmp_path / "there", copy_function=shutil.copy))
    assert by_file(moved, moved.val) == by_file(data, data.val)
    assert moved.train.fingerprint() == data.train.fingerprint() != data.val.fingerprint()
    picture(root / "cat" / "added.png")
    assert len(set(data.val.names) - set(load(root).val.names)) <= 1


def test_unreadable_files_are_named_and_left_out_on_loading(tmp_path):
    class_folders(tmp_path, 5)
    half_jpeg(tmp_path / "cat" / "half.jpg")
    write(tmp_path / "cat" / "empty.jpg", b"")
    write(tmp_path / "dog" / "half.png", picture(tmp_path / "dog" / "half.png").read_bytes()[:50])
    (tmp_path / "dog" / "gone.jpg").symlink_to(tmp_path / "nowhere")
    trailer = picture(tmp_path / "cat" / "motion.jpg")
    write(trailer, trailer.read_bytes() + b"a video, as some phones add")
    for _ in range(2):  # the second time, with a warm cache
        data = load(tmp_path)
        assert len(data.train) + len(data.val) == 11
        named = {Path(note.split(": ")[0]).name for note in data.notes[:-1]}
        assert named == {"half.jpg", "empty.jpg", "half.png", "gone.jpg"}
        assert data.notes[-1] == "left out 4 unreadable files of 15"
        assert_colours_match_labels(data)


def damaged_within(path):
    content = picture(path).read_bytes()
    return write(path, content[:45] + bytes(10) + content[55:])


def test_damage_that_only_decoding_reveals_leaves_the_split(tmp_path):
    class_folders(tmp_path / "train")
    class_folders(tmp_path / "val")
    damaged_within(tmp_path / "train" / "cat" / "cat1.png")
    data = load(tmp_path)
    before = data.train.fingerprint()
    assert len(pixels(data.train)) == len(data.train) == len(data.train.names) == 5
    assert "cat1.png" in data.notes[0] and data.train.fingerprint() == before
    assert_colours_match_labels(data)


@pytest.mark.parametrize("spoil", [half_jpeg, damaged_within])
@pytest.mark.parametrize("good, bad, stops", [(4, 5, False), (588, 6, True), (594, 6, False)])
def test_over_one_percent_and_over_five_files_stops(tmp_path, spoil, good, bad, stops):
    content = picture(tmp_path / "train" / "cat" / "0.png").read_bytes()
    for number in range(good):
        write(tmp_path / "train" / "cat" / f"{number}.png", content)
    for number in range(bad):
        spoil(tmp_path / "train" / "cat" / f"bad{number}.png")
    if stops:
        with pytest.raises(dl.InputError, match="6 unreadable files") as error:
            pixels(load(tmp_path).whole)
        assert all(f"bad{number}.png" in str(error.value) for number in range(bad))
    else:
        assert len(pixels(load(tmp_path).whole)) == good


def test_inputs_keep_their_order_and_name_what_is_unreadable(tmp_path):
    single = picture(tmp_path / "z.png", COLOURS["eel"])
    folder = class_folders(tmp_path / "folder", 1)
    for number in range(9):
        write(folder / f"empty{number}.jpg", b"")
    split = load_inputs([single, str(folder)])
    assert [Path(name).name for name in split.names] == ["z.png", "cat0.png", "dog0.png"]
    assert pixels(split)[:, 0, 0].argmax(axis=1).tolist() == [2, 0, 1]
    assert split.labels is None and len(split.notes) == 10


def test_inputs_that_cannot_be_predicted(tmp_path):
    (tmp_path / "bare").mkdir()
    write(tmp_path / "empty.png", b"")
    for name, message in {"gone": "no file", "bare": "no images", "empty.png": "is empty"}.items():
        with pytest.raises(dl.InputError, match=message):
            load_inputs([tmp_path / name])


def test_a_class_without_images_is_named(tmp_path):
    class_folders(tmp_path)
    (tmp_path / "eel").mkdir()
    write(tmp_path / "fox/1.jpg", b"")
    notes = "\n".join(load(tmp_path).notes)
    assert "no images in eel/" in notes and "left of the class fox" in notes


@pytest.mark.parametrize("name", ["pets_{}", "{}-pets-2019", "asl_alphabet_{0}/asl_alphabet_{0}"])
def test_split_folders_may_carry_the_name_of_the_set(tmp_path, name):
    class_folders(tmp_path / name.format("train"), 4)
    class_folders(tmp_path / name.format("test"), 1)
    data = load(tmp_path)
    assert (data.classes, len(data.train), len(data.val)) == (["cat", "dog"], 8, 2)
    assert_colours_match_labels(data)


def test_classes_whose_names_only_look_like_splits(tmp_path):
    for name in ("train_track", "test_track"):
        picture(tmp_path / name / "a.png")
    assert load(tmp_path).classes == ["test_track", "train_track"]


def test_a_class_that_swallows_several_folders_is_named(tmp_path):
    class_folders(class_folders(tmp_path) / "copy")
    (note,) = load(tmp_path).notes
    assert "copy/ is one class" in note


def test_splits_with_no_train_folder_are_pointed_to(tmp_path):
    for role in ("val", "test"):
        class_folders(tmp_path / role)
    with pytest.raises(dl.InputError, match=r"no train/.*pass one of"):
        load(tmp_path)
