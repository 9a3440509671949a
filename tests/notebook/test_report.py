"""The report and the learning-rate finder."""

import shutil

import numpy as np
import pytest
from PIL import Image

import dlcore as dl
from dlcore import nn
from dlcore.cli import main
from dlcore.reporting import page
from dlcore.reporting.runs import read_run
from tests.trainer.helpers import bars, fit, photo_folder, small_model, task, weights


def section_of(history, data):
    return page._section(read_run(history), history.model, data)


def titles(history, data):
    return " ".join(finding.title for finding in section_of(history, data).findings)


def noise(count, seed):
    return np.random.default_rng(seed).integers(0, 256, (count, 8, 10, 1), "u1"), bars(count)[1]


@pytest.mark.parametrize(
    ("data", "options", "expected"),
    [
        (task(), {"lr": 0.02}, ""),
        (task(), {"lr": 5.0}, "The learning rate is too high Many ReLUs are dead"),
        (task(), {"lr": 1e-6}, "The learning rate is too low"),
        ((noise(56, 0), noise(21, 1)), {"lr": 0.01, "epochs": 50}, "The model is overfitting"),
        (task(), {"lr": 0.02, "callbacks": lambda h: len(h) == 14}, "The run is not finished"),
    ],
)
def test_each_fault_gets_its_finding_and_no_other(tmp_path, data, options, expected):
    history = fit(data=data, out=tmp_path, **{"epochs": 15} | options)
    assert titles(history, data) == expected


def test_dead_units_are_counted_behind_a_plain_relu(tmp_path):
    class Net(nn.Module):
        def __init__(self):
            self.first, self.last = nn.Linear(80, 12), nn.Linear(12, 3)
            self.first.bias.assign([-99] * 7 + [9] * 5)

        def forward(self, x):
            return self.last(dl.relu(self.first(x.reshape(len(x), -1))))

    history = fit(Net(), out=tmp_path)
    assert section_of(history, task()).seen.dead == {"forward": (7, 12)}
    (note,) = dl.report(tmp_path).notes
    assert "model=model" in note


def test_a_report_notices_other_data_and_leaves_the_model_alone(tmp_path):
    history = fit(out=tmp_path, epochs=15, lr=0.02)
    (images, labels), val = task()
    assert "not the run's data" in titles(history, ((images, labels), (val[0], val[1][::-1])))
    history.model[1].bias.assign(np.ones(12))
    before = weights(history.model)
    assert not dl.report(history).notes and weights(history.model) == before
    assert "as data=" in dl.report(tmp_path).notes[0]


def test_of_many_classes_the_matrix_keeps_the_commonest_mistakes(tmp_path, monkeypatch):
    section = section_of(fit(out=tmp_path), task())
    section.seen.truth, section.seen.guesses = np.array([[0, 1, 2, 2, 2], [0, 0, 0, 0, 1]])
    monkeypatch.setattr(page, "MATRIX_CLASSES", 2)
    names, matrix = section.confusion()
    assert names == ["0", "2", "(all others)"]
    assert matrix.tolist() == [[1, 0, 0], [2, 0, 1], [1, 0, 0]]


def test_the_command_refuses_bad_input(tmp_path, capsys):
    fit(out=tmp_path / "run")
    shutil.copytree(tmp_path / "run", tmp_path / "cut")
    (tmp_path / "cut" / "metrics.jsonl").write_text('{"epoch": 1, "train_')
    for arguments, message in [
        ([], "at least one run"),
        ([tmp_path], "has no metrics.jsonl"),
        ([tmp_path / "cut"], "is damaged"),
        ([tmp_path / "run", "--data", tmp_path / "gone"], "there is no data set"),
        ([tmp_path / "run", "--out", tmp_path / "run" / "model.safetensors"], "end in .html"),
    ]:
        assert main(["report", *map(str, arguments)]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.extras
def test_in_a_browser(tmp_path, monkeypatch):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium on the PATH")
    monkeypatch.chdir(tmp_path)
    names = ["<b>blue & $x^$", "red\" title='é猫'"]
    for part in ("train", "val"):
        photo_folder(tmp_path / "photos" / part, names, count=10 if part == "train" else 1)
    for file in tmp_path.glob("photos/val/*/0.png"):
        Image.open(file).rotate(180).save(file)
    # A red training image, in another format and under the wrong class.
    Image.open(f"photos/train/{names[1]}/3.png").save(f"photos/val/{names[0]}/<i>.bmp")
    runs = ["<u>one", "_two$"]
    for run, lr in zip(runs, (0.001, 0.002)):
        dl.fit("mlp", "photos", image_size=8, lr=lr, out=run, verbose=False)
    assert main(["report", *runs]) == 0

    with playwright.sync_playwright() as driver:
        tab = driver.chromium.launch(executable_path=chromium).new_page()
        requests, complaints = [], []
        tab.on("request", lambda request: requests.append(request.url))
        tab.on("console", lambda message: complaints.append(message.text))
        tab.goto(address := (tmp_path / runs[0] / "report.html").as_uri())
        assert requests == [address] and not complaints
        assert tab.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == (
            [True] * (3 + 2 * 5)
        )
        assert tab.locator("u, i, th b, td b, li b, figcaption div b, script").count() == 0
        assert tab.locator("h1").all_inner_texts() == ["2 runs compared", *runs]
        assert tab.locator(".differences td").all_inner_texts() == ["lr", "0.001", "0.002"]
        texts = lambda selector: first.locator(selector).all_inner_texts()  # noqa: E731
        first = tab.locator("section").nth(1)
        assert texts(".confusion tbody th") == names
        assert texts(".confusion td") == ["1", "1", "", "1"]
        assert texts(".classes td:nth-child(3)") == ["50.0%", "100.0%"]
        truth, guess, file = texts(".card div")
        assert (truth, file) == (f"is {names[0]}", "<i>.bmp") and names[1] in guess
        assert texts(".finding li")[0].endswith(
            f"<i>.bmp is {tmp_path}/photos/train/{names[1]}/3.png"
        )
        first.get_by_text("Settings").click()
        assert first.get_by_text("weight_decay", exact=True).is_visible()
        tab.set_viewport_size({"width": 375, "height": 700})
        assert tab.evaluate("document.documentElement.scrollWidth") == 375


@pytest.mark.parametrize("options", [{}, {"optimizer": "sgd", "accumulate": 2}])
def test_the_finder_suggests_a_rate_that_trains_and_changes_no_model(options):
    model = small_model()
    before = weights(model), set(vars(model))
    sweep = dl.find_lr(model, task(), batch_size=16, seed=0, **options)
    assert (weights(model), set(vars(model))) == before
    assert sweep.losses[0] > 2 * min(sweep.losses)
    assert fit(model, lr=sweep.suggestion, epochs=15, **options)[-1]["val_top1"] == 1
    assert f"lr={sweep.suggestion:g}" in sweep._repr_html_()


def test_the_finder_suggests_nothing_where_nothing_is_learned(tmp_path, capsys):
    np.savez(tmp_path / "blank.npz", images=np.zeros((40, 8, 8), "u1"), labels=np.arange(40) % 2)
    flags = ["--model", "mlp", "--image-size", "8", "--steps", "20"]
    assert main(["find-lr", "--data", str(tmp_path / "blank.npz"), *flags]) == 0
    assert "did not fall" in capsys.readouterr().out
