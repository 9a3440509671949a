"""Each experiment's --quick run learns something, reports it and draws it."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

pytestmark = pytest.mark.experiments

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "scripts" / "experiments"
# name: (the start of a line of its report, what that line's first number must be under)
CHECKS = {
    "ablation": ("without 3, 4, 6, 7", 50),
    "activations": ("ReLU: error", 25),
    "committee": ("committee of 2", 30),
    "connectivity": ("max pooling", 50),
    "dbn": ("pre-trained", 25),
    "deconvnet": ("lenet5", 30),
    "descent": ("loss after 1,000 passes: backpropagation", 0.7),
    "dropout": ("dropout, ReLU, max-norm", 25),
    "features": ("HoG", 15),
    "lenet": ("with distortions", 30),
    "linear": ("softmax", 20),
    "regions": ("training error on rings: one", 1),
    "sequences": ("Conv1d", 70),
}


@pytest.fixture
def run(monkeypatch, tmp_path):
    """In this process, so that the experiments share their imports and kernels."""

    def run(name, *flags):
        script = str(SCRIPTS / f"{name}.py")
        monkeypatch.syspath_prepend(SCRIPTS)
        monkeypatch.setattr(sys, "argv", [script, "--quick", "--out", str(tmp_path), *flags])
        runpy.run_path(script, run_name="__main__")

    return run


@pytest.mark.parametrize("name", CHECKS)
def test_quick_run(name, run, tmp_path, capsys):
    if name == "features":
        pytest.importorskip("skimage", reason="needs scikit-image, from the `hog` extra")
    run(name)
    start, limit = CHECKS[name]
    line = re.search(rf"^{start}.* ours: ([\d.]+).* published: ", capsys.readouterr().out, re.M)
    assert float(line[1]) < limit
    with Image.open(tmp_path / f"{name}.png") as figure:
        assert np.asarray(figure.convert("L")).std() > 10


def test_every_script_is_checked():
    assert {path.stem for path in SCRIPTS.glob("*.py")} == {"common", *CHECKS}


def test_unsuitable_data_gets_one_line(run, tmp_path):
    images, labels = np.zeros((20, 8, 8), np.uint8), np.arange(20) % 2
    np.savez(tmp_path / "small.npz", images=images, labels=labels)
    with pytest.raises(SystemExit, match="error: this experiment needs 8-bit grey images of 28"):
        run("linear", "--data", str(tmp_path / "small.npz"))
