import csv
import io
import os
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import dlcore as dl
from dlcore.cli import main
from dlcore.cli.commands import as_text
from tests.trainer.helpers import ROOT, after_batches, metrics, photo_folder, untimed

QUICK = ["--model", "mlp", "--per-class", "13", "--epochs", "2", "--device", "numpy"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command in an empty folder, and return (status, output, errors)."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:  # from the flag parser
            status = stop.code
        return status, *capsys.readouterr()

    return run


def config(folder):
    return tomllib.loads(Path(folder, "config.toml").read_text())


def test_the_script_trains_on_the_sample_and_fills_a_folder(tmp_path):
    command = [sys.executable, ROOT / "scripts/train.py", "--epochs", "1"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "a sample of MNIST" in done.stdout and dl.get_device() in done.stdout
    folder = tmp_path / "runs/lenet5-1"
    files = {"config.toml", "model.safetensors", "checkpoint.safetensors", "metrics.jsonl"}
    assert {path.name for path in folder.glob("[!.]*")} == files
    (line,) = metrics(folder)
    assert line.keys() >= {"epoch", "train_loss", "val_loss", "images_per_second"}
    assert 0.8 < line["val_top1"] <= line["val_top5"] <= 1


def test_a_terminal_gets_a_progress_bar(run, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "epoch 2/2:   0%" in run("train", *QUICK)[2]


def test_a_runs_config_repeats_it_in_a_new_folder(run):
    assert run("train", *QUICK, "--seed", 3, "--classes", 4)[0] == 0
    assert run("train", "--config", "runs/mlp-1/config.toml")[0] == 0
    first, second = Path("runs/mlp-1"), Path("runs/mlp-2")
    assert (first / "model.safetensors").read_bytes() == (second / "model.safetensors").read_bytes()
    assert (first / "classes.txt").read_text() == "0\n1\n2\n3\n"


def test_flags_override_the_file_even_with_their_default_values(run):
    Path("my.toml").write_text('model = "MLP"\nlr = 0.02\nseed = 4\nflip = true\nbatch-size = 7\n')
    flags = ["--seed=0", "--no-flip", "--batch_size", 128]
    assert run("train", "--config", "my.toml", *QUICK[2:], *flags)[0] == 0
    found = config("runs/mlp-1")
    assert [found[name] for name in ("lr", "seed", "flip", "batch_size")] == [0.02, 0, False, 128]


def test_resume_alone_continues_the_latest_run(run, monkeypatch):
    run("train", *QUICK, "--lr", 0.01, "--out", "alone")
    after_batches(monkeypatch, 3, lambda: os.kill(os.getpid(), signal.SIGTERM))
    status, _, errors = run("train", *QUICK, "--lr", 0.01)
    assert status == 143 and "--resume --out runs/mlp-1" in errors
    status, output, _ = run("train", "--resume")
    assert status == 0 and "after 1 epochs and 1 batches" in output
    assert untimed(metrics(Path("runs/mlp-1"))) == untimed(metrics(Path("alone")))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["train", "--epoch", 3], "--epoch"),
        (["train", "--epochs", "many"], "--epochs"),
        (["train", "--epochs", 0], "epochs must be 1 or more"),
        (["train", "--model", "vgg"], "no model 'vgg'"),
        (["train", "--data", "nowhere"], "nowhere"),
        (["train", "--config", "none.toml"], "no config file none.toml"),
        (["train", "--out", ROOT / "README.md"], "as a run's folder"),
        (["train", "--classes", 1], "needs two or more"),
        (["train", "--device", "numpy", "--precision", "bf16"], "has no bf16"),
        (["train", *QUICK, "--lr", 1e30], "diverged in epoch 1"),
        (["predict", "none.safetensors", "a.png"], "no model file"),
        (["predict", "none.safetensors"], "at least one"),
        (["evaluate", ROOT / "README.md", "mnist-sample"], "not a model file"),
        (["trian"], "no command 'trian'"),
    ],
)
def test_bad_input_gets_a_message_and_leaves_nothing(run, tmp_path, arguments, cause):
    status, _, errors = run(*arguments)
    assert status != 0 and cause in errors
    assert not list(tmp_path.iterdir())


def test_cuda_without_a_gpu_is_an_error(run):
    if dl.get_device() == "cuda":
        pytest.skip("this machine has a GPU")
    status, _, errors = run("train", "--device", "cuda")
    assert status == 1 and errors.startswith("error: ")


def test_the_model_file_alone_predicts_and_evaluates(run, tmp_path):
    photos = photo_folder(tmp_path / "photos", names=("=1+1", 'red, "ripe"'))
    flags = ["--model", "mlp", "--data", "photos", "--lr", 0.01, "--device", "numpy"]
    assert run("train", *flags, "--image-size", 8, "--out", "run")[0] == 0
    assert config("run")["data"] == str(photos.resolve())
    Path("run/model.safetensors").rename("m.safetensors")
    (photos / "=1+1/0.png").rename("@one.png")
    Path("empty.png").touch()
    inputs = ["@one.png", "empty.png", photos / 'red, "ripe"']
    status, output, errors = run("predict", "m.safetensors", *inputs, "--device", "numpy")
    header, first, *rest = csv.reader(io.StringIO(output))
    assert (status, header) == (0, ["path", "label", "probability"])
    assert first[:2] == ["'@one.png", "'=1+1"] and 0.5 < float(first[2]) <= 1
    assert [label for _, label, _ in rest] == ['red, "ripe"'] * 10
    assert "empty.png" in errors
    output = run("evaluate", "m.safetensors", photos, "--device", "numpy")[1]
    assert "all 19 images" in output and "top1      100.00%" in output


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("7", "7"),
        (" =1", "' =1"),
        ("\uff1d1", "'\uff1d1"),
        ("a\r=1", '"a\r=1"'),
        ("a;=1", '"a;=1"'),
        ('-"a"', '"\'-""a"""'),
    ],
)
def test_no_name_becomes_a_formula_or_starts_another_cell(name, cell):
    assert as_text(name) == cell


def test_output_is_utf8_whatever_the_locale(run, tmp_path, monkeypatch):
    photo_folder(tmp_path / "photos", names=("\u732b", "b"))
    run("train", *QUICK, "--data", "photos", "--out", "run")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["predict", "run", "photos", "--device", "numpy"]) == 0
    assert "\u732b" in sys.stdout.buffer.getvalue().decode()


def test_a_run_resumes_on_its_own_list_of_classes(run):
    Path("mine.txt").write_text("7\n3\n")
    run("train", *QUICK, "--classes", "mine.txt")
    Path("mine.txt").unlink()
    status, output, _ = run("train", "--resume")
    assert status == 0 and "in 2 classes" in output
