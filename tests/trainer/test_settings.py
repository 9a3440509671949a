import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dlcore as dl
from dlcore.trainer.recipes import settings_for
from dlcore.trainer.settings import as_toml, checked, read_toml

CLEAN = 'model = "mlp"\nbatch_size = 32\nlr = 0.05\noptimizer = "sgd"\nflip = true\n'
VALUES = {"model": "mlp", "batch_size": 32, "lr": 0.05, "optimizer": "sgd", "flip": True}


def read(tmp_path, content):
    path = tmp_path / "run.toml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_toml(path)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n# My run\n\n" + CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace("batch_size", "Batch-Size").replace("lr", "LR").replace("sgd", "SGD"),
        CLEAN.rstrip(),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_result(tmp_path, content):
    assert read(tmp_path, content) == VALUES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("My first run\n" + CLEAN, "line 1.*# before any other text"),
        (CLEAN.replace(" =", ":"), "not TOML.*line 1"),
        (CLEAN.replace("0.05", "0,05"), "line 3"),
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
        ("[train]\n" + CLEAN, r"remove the \[train\] heading"),
        (CLEAN + "epoch = 3", "no setting 'epoch': did you mean epochs"),
        (CLEAN + "batch-size = 8", "batch_size is set twice"),
        (CLEAN + 'epochs = "3"', "run.toml: epochs must be a whole number, got '3'"),
        ("#" * 2**21, "over 1 MiB"),
    ],
    ids=lambda value: repr(value)[-24:],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, content, cause):
    with pytest.raises(dl.InputError, match=cause):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("epochs", 0), ("epochs", 2.5), ("epochs", True), ("batch_size", -1), ("seed", -1)],
        *[("lr", float("nan")), ("lr", float("inf")), ("lr", -0.1), ("momentum", 1), ("crop", 0)],
        *[("shift", 2), ("flip", 1), ("optimizer", "lion"), ("device", "gpu"), ("data", "")],
    ],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(dl.InputError, match=f"^{name} must be"):
        checked({name: value})


def test_numpy_numbers_and_whole_rates_are_taken():
    found = checked({"epochs": np.int64(3), "lr": 1, "crop": np.float32(0.5), "threads": None})
    assert found == {"epochs": 3, "lr": 1.0, "crop": 0.5}
    assert list(map(type, found.values())) == [int, float, float]


@given(
    data=st.text(st.characters(exclude_categories=["Cs"]), min_size=1),
    lr=st.floats(0, 1e30),
    seed=st.integers(0, 2**63 - 1),
)
def test_settings_come_back_from_their_file(tmp_path, data, lr, seed):
    settings = dl.Settings(data=data + '\x7f\u2028\\"\U0001f600', lr=lr, seed=seed, flip=True)
    assert dl.Settings(**read(tmp_path, as_toml(settings))) == settings


def test_the_users_choice_comes_before_the_recipes():
    assert settings_for({}, "alexnet", is_photos=True).in_use().keys() == {"crop", "flip"}
    assert settings_for({"flip": False}, "alexnet", is_photos=True).in_use().keys() == {"crop"}
    assert settings_for({"augment": False}, "alexnet", is_photos=True).in_use() == {}
    assert settings_for({"lr": 0.5}, "lenet5", is_photos=False).lr == 0.5


def test_another_optimizer_does_not_inherit_the_recipes_rate():
    assert settings_for({"optimizer": "adam"}, "mlp", is_photos=False).lr == 1e-3
    assert settings_for({"optimizer": "sgd"}, "alexnet", is_photos=False).lr == 0.02
