"""Tables of pixels and tables of labels, as people and spreadsheets save them."""

import csv
import io
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dlcore as dl
from dlcore.data import load, load_inputs
from tests.data.helpers import (
    COLOURS,
    assert_colours_match_labels,
    by_file,
    class_folders,
    labels,
    noise,
    picture,
    pixels,
    write,
)

IMAGES, DIGITS = noise(6, 784), [5, 0, 4, 1, 9, 10]
COLUMNS = [f"pixel{i}" for i in range(784)]
ROWS = [[digit, *image] for digit, image in zip(DIGITS, IMAGES.tolist())]
PETS = {"a.png": "dog", "b.png": "cat", "c.png": "dog"}


def table(rows, separator=",", **options):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, **{"lineterminator": "\n", **options}).writerows(rows)
    return out.getvalue()


@st.composite
def as_saved(draw, header, rows):
    """The same table with any separator, letter case, line end, mark, empty rows and title."""
    case = draw(st.sampled_from([str.lower, str.upper, str.title]))
    rows = [list(map(case, header))] * draw(st.booleans()) + [list(row) for row in rows]
    padding = [""] * (len(header) - 1)
    for _ in range(draw(st.integers(0, 3))):
        rows.insert(draw(st.integers(0, len(rows))), draw(st.sampled_from([[], ["", *padding]])))
    titles = [
        ["My data, v2; final"],
        ["Labels 2024", *padding],
        ["Exported", "2024-05-01"],
        ["sep=;"],
    ]
    rows = draw(st.lists(st.sampled_from(titles), max_size=2)) + rows
    content = table(
        rows,
        draw(st.sampled_from(",;\t|")),
        lineterminator=draw(st.sampled_from(["\n", "\r\n", "\r"])),
        quoting=draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
    )
    return draw(st.sampled_from(["", "\ufeff"])) + content


def assert_digits(data):
    assert labels(data, data.whole) == [str(digit) for digit in DIGITS]
    assert data.classes == ["0", "1", "4", "5", "9", "10"]
    np.testing.assert_array_equal(pixels(data.whole), IMAGES.reshape(6, 28, 28, 1), strict=True)


@settings(max_examples=80)
@given(as_saved(["label", *COLUMNS], ROWS))
def test_pixels_however_the_table_is_saved(tmp_path, content):
    assert_digits(load(write(tmp_path / "train.csv", content)))


@pytest.mark.parametrize(
    "content",
    [
        table(ROWS),
        table(ROWS, " "),
        table(ROWS).replace(",", ", "),
        table(ROWS).replace("\n", ",\n"),
        table([[*COLUMNS, "class"], *([*row[1:], row[0]] for row in ROWS)]),
        table([[*COLUMNS, "Ziffer"], *([*row[1:], row[0]] for row in ROWS)]),
        table([["", "label", *COLUMNS], *([i, *row] for i, row in enumerate(ROWS))]),
        table([["id", "label", *COLUMNS], *([i, *row] for i, row in enumerate(ROWS))]),
        table([range(785), *ROWS]),
        table([["label", *COLUMNS, "note"], [*ROWS[0], "a, b"], *([*row, ""] for row in ROWS[1:])]),
        table([*ROWS[:2], ["# checked", "twice"], *ROWS[2:], ["the end"]]),
        table([["label", *range(784)], *ROWS]),
        table([[f"{value:.18e}" for value in row] for row in ROWS]),
        table([[f"{value},0" for value in row] for row in ROWS], ";"),
        table([["label", *COLUMNS], *ROWS[:2], ["label", *COLUMNS], *ROWS[2:]]),
        table(zip(*sorted(zip(["label", *COLUMNS], *ROWS)))),
    ],
    ids=range(16),
)
def test_pixels_as_programs_write_them(tmp_path, content):
    assert_digits(load(write(tmp_path / "digits.csv", content)))


def test_a_long_table_loses_no_row_and_keeps_fractions(tmp_path):
    values = noise(1100, 10).astype(float)
    values[-1, -1] = 0.5
    data = load(write(tmp_path / "a.csv", table(values.tolist())))
    np.testing.assert_array_equal(pixels(data.whole).reshape(-1, 9), values[:, 1:])


@pytest.mark.parametrize("header", [[COLUMNS], []], ids=["header", "none"])
def test_kaggles_test_table_is_predicted_but_not_scored(tmp_path, header):
    path = write(tmp_path / "test.csv", table(header + IMAGES.tolist()))
    split = load_inputs([path])
    assert split.labels is None and split.names[0] == f"{path}[0]"
    np.testing.assert_array_equal(pixels(split).reshape(6, 784), IMAGES)
    with pytest.raises(dl.InputError, match=r"test\.csv has no labels.*predicted"):
        load(path)
    write(tmp_path / "train.csv", table(ROWS))
    write(tmp_path / "sample_submission.csv", "ImageId,Label\n1,0\n")
    assert_digits(load(tmp_path))


def test_a_folder_of_two_labelled_tables(tmp_path):
    write(tmp_path / "mnist_train.csv", table(ROWS))
    write(tmp_path / "mnist_test.csv", table(ROWS[4:]))
    data = load(tmp_path)
    assert (len(data.train), labels(data, data.val), data.val_is_test) == (6, ["9", "10"], True)


def edited(column, value):
    return table([*ROWS[:2], [*ROWS[2][:column], value, *ROWS[2][column + 1 :]], *ROWS[3:]])


@pytest.mark.parametrize(
    "content, cause",
    [
        (edited(7, "x"), "line 3, column 8: 'x'"),
        (edited(7, ""), "line 3, column 8: ''"),
        (edited(7, "nan"), "line 3, column 8: 'nan'"),
        (edited(0, ""), "line 3 has no label"),
        (edited(0, "NaN"), "line 3 has no label"),
        (edited(0, "#DIV/0!"), "line 3 has no label"),
        (edited(0, "about 4"), "whole numbers but for about 4"),
        (table(ROWS)[:-900], "line 6 has"),
        (table([ROWS[0][1:], *ROWS[1:]]), "line 2 has 785 cells"),
        (table([[1, 2, *row] for row in ROWS]), "no square"),
        (table([[0, *row[2:], i % 2] for i, row in enumerate(ROWS)]), "last rather than first"),
        (table([["label", *COLUMNS]]), "neither an image"),
        (table(ROWS).encode("utf-16"), "CSV UTF-8"),
        ("1," * 10_000_000, "over the limit"),
    ],
    ids=range(14),
)
def test_a_bad_table_of_pixels_names_the_cause(tmp_path, content, cause):
    with pytest.raises(dl.InputError, match=f"a.csv.*{cause}"):
        load(write(tmp_path / "a.csv", content))


@pytest.fixture
def pets(tmp_path):
    for name, label in PETS.items():
        picture(tmp_path / "images" / name, COLOURS[label])
    return tmp_path


@settings(max_examples=150)
@given(st.data(), st.permutations(list(PETS.items())), st.sampled_from([1, -1]))
def test_labels_however_the_table_is_saved(pets, drawn, rows, order):
    content = drawn.draw(as_saved(["file", "label"][::order], [row[::order] for row in rows]))
    write(pets / "labels.csv", content)
    data = load(pets)
    assert (by_file(data, data.whole), data.notes) == (PETS, [])


@pytest.mark.parametrize(
    "content",
    [
        "a.png dog\nb.png cat\nc.png dog",
        "id,breed\na,dog\nb,cat\nc,dog",
        "Datei;Tier\nA.PNG;dog\nB.PNG;cat\nC.PNG;dog",
        ",Image Name,Width,Class\n0,a.png,12,dog\n1,b.png,12,cat\n2,c.png,12,dog",
        ",file,animal\n0,a.png,dog\n1,b.png,cat\n2,c.png,dog",
        "path,label\nimages\\a.png,dog\n./images/b.png,cat\nC:\\Users\\me\\images\\c.png,dog",
        "file , label\n a.png , dog \n b.png , cat\n c.png , dog\n a.png , dog\nthe end",
        'file,label,note\na.png,dog,"two\nlines"\nb.png,cat,\nc.png,Dog.,"a, b"',
        "file,label\na.png,dog\nfile,label\nb.png,cat\n# checked, twice\nc.png,dog",
    ],
)
def test_labels_as_people_type_them(pets, content):
    path = write(pets / "labels.csv", content)
    for data in (load(pets), load(path)):
        assert by_file(data, data.whole) == PETS
        assert_colours_match_labels(data)


def test_numbered_images_are_not_confused_with_an_index_or_labels(tmp_path):
    for number in range(3):
        picture(tmp_path / f"{number}.png")
    data = load(write(tmp_path / "a.csv", ",label,id\n0,2.0,1\n1,10.0,2\n2,1.0,0\n"))
    assert by_file(data, data.whole) == {"0.png": "1", "1.png": "2", "2.png": "10"}
    assert data.classes == ["1", "2", "10"]


def test_rows_and_images_without_their_match_are_named(pets):
    write(pets / "labels.csv", "file,label\ngone.png,fox\na.png,dog\nb.png,\n")
    data = load(pets)
    assert by_file(data, data.whole) == {"a.png": "dog"} and data.classes == ["dog"]
    assert all(word in " ".join(data.notes) for word in ("gone.png (line 2)", "b.png", "c.png"))


@pytest.mark.parametrize(
    "tables",
    [
        {"train.csv": "a.png,dog\nb.png,cat", "val.csv": "c.png,dog", "test.csv": "id\nc.png"},
        {"all.csv": "file,label,split\na.png,dog,Train\nb.png,cat,train\nc.png,dog,valid"},
    ],
)
def test_tables_can_split_the_images(pets, tables):
    for name, content in tables.items():
        write(pets / name, content)
    data = load(pets)
    assert (len(data.train), by_file(data, data.val)) == (2, {"c.png": "dog"})


@pytest.mark.parametrize(
    "tables",
    [
        {"train.csv": "1.png,cat\n2.png,dog", "val.csv": "1.png,dog"},
        {"train/labels.csv": "1.png,cat\n2.png,dog", "val/labels.csv": "1.png,dog"},
        {"labels.csv": "train/1.png,cat\ntrain/2.png,dog\nval/1.png,dog"},
    ],
)
def test_split_folders_may_share_file_names(tmp_path, tables):
    for name, label in {"train/1.png": "cat", "train/2.png": "dog", "val/1.png": "dog"}.items():
        picture(tmp_path / name, COLOURS[label])
    for name, content in tables.items():
        write(tmp_path / name, content)
    data = load(tmp_path)
    assert (len(data.train), len(data.val)) == (2, 1)
    assert_colours_match_labels(data)


def test_a_table_overrules_folders_only_where_they_are_not_classes(tmp_path):
    root = class_folders(tmp_path / "classes", 1)
    write(root / "predicted.csv", "path,label,probability\ncat0.png,dog,0.6\ndog0.png,dog,0.9")
    assert load(root).classes == ["cat", "dog"] and "predicted.csv" in load(root).notes[0]
    for part, name in zip((1, 1, 2), PETS):
        picture(tmp_path / "batches" / f"part{part}" / name)
    data = load(write(tmp_path / "batches" / "labels.csv", table(PETS.items())).parent)
    assert by_file(data, data.whole) == PETS


@pytest.mark.parametrize(
    "content, cause",
    [
        ("file,label\na.png,dog\na.png,cat", "line 3: a.png is labelled both 'dog' and 'cat'"),
        ("file,colour,age\na.png,red,3", "which of colour, age"),
        ("file,label\na.png,dog, small\nb.png,cat", "line 2 has 3 cells"),
        ('file,label\na.png,"dog\nb.png,cat', "line 2.*quotation marks"),
        ("file,label,split\na.png,dog,train\nb.png,cat,later", "line 3: the split is 'later'"),
        ("file,label\na.png,dog\ntwin.png,cat", "line 3: twin.png could be any of"),
        ("file,label\na.png,dog\n" + "gone.png,cat\n" * 6, "6 images that are not in"),
        ("file,label\nx.png,dog", "has an image's name"),
        ("file,label\na.png,caf\xe9".encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_a_bad_table_of_labels_names_the_cause(pets, content, cause):
    picture(pets / "images" / "x" / "twin.png")
    picture(pets / "images" / "x" / "y" / "twin.png")
    write(pets / "labels.csv", content)
    with pytest.raises(dl.InputError, match=f"labels.csv.*{cause}"):
        load(pets)


def test_a_spreadsheet_must_be_saved_as_csv(pets):
    path = write(pets / "labels.xlsx", b"PK")
    for source in (pets, path):
        with pytest.raises(dl.InputError, match=r"labels\.xlsx.*CSV UTF-8"):
            load(source)


PIECES = ["a.png", "b", "dog", "label", "file", "split", "train", "7", "1.5", "1,2,3,4,5,6,7,8,9"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*PIECES, *',,,;\t \n\n\n"#\0/']), max_size=25))
def test_any_text_gives_a_data_set_or_a_clear_error(pets, pieces):
    with suppress(dl.InputError):
        data = load(write(pets / "labels.csv", "".join(pieces)))
        assert len(pixels(data.train)) == len(data.train.labels) > 0


@pytest.mark.parametrize("stray", [2555, -1])
def test_a_stray_value_does_not_turn_bytes_into_floats(tmp_path, stray):
    rows = np.column_stack([np.arange(9) % 3, noise(9, 16)])
    rows[6, 4] = stray
    np.savetxt(tmp_path / "a.csv", rows, "%d", ",")
    with pytest.raises(dl.InputError, match=f"line 7: {stray} is not a pixel"):
        load(tmp_path / "a.csv")


def test_a_column_that_counts_the_rows_holds_no_labels(tmp_path):
    images = noise(120, 16)
    np.savetxt(tmp_path / "a.csv", np.column_stack([np.arange(120), images]), "%d", ",")
    np.testing.assert_array_equal(pixels(load_inputs(tmp_path / "a.csv")).reshape(120, 16), images)
    with pytest.raises(dl.InputError, match="no labels"):
        load(tmp_path / "a.csv")


@pytest.mark.parametrize(
    "table",
    [
        "id,label\n7,cat\n10,dog\n0,dog",
        ",photo,label\n0,007,cat\n7,010,dog\n10,000,dog",
        "filename, cat, dog\n007.png, 1, 0\n010.png, 0, 1\n000.png, 0, 1",
        "x,y\n007.png,cat\n010.png,dog\n000.png,dog",
    ],
)
def test_numbers_that_lost_their_zeros_and_one_hot_columns(tmp_path, table):
    wanted = {"007.png": "cat", "010.png": "dog", "000.png": "dog"}
    for name in wanted:
        picture(tmp_path / name)
    data = load(write(tmp_path / "a.csv", table))
    assert by_file(data, data.whole) == wanted


@pytest.mark.parametrize("table", ["file,x,y,species\na.png,3,4,cat", "file,cat,dog\na.png,1,1"])
def test_coordinates_and_several_labels_are_not_taken_for_a_class(tmp_path, table):
    picture(tmp_path / "a.png")
    with pytest.raises(dl.InputError, match="cannot tell which of"):
        load(write(tmp_path / "a.csv", table))
