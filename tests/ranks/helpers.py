"""Launching ranks. A launch costs seconds, so one runs many of the functions in programs.py."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.trainer.helpers import ROOT

PATIENCE_SECONDS = 60  # then mpiexec ends the job, and the test fails


def launch(ranks, *arguments):
    """Run Python with these arguments on so many ranks."""
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent)
    if not mpiexec or not importlib.util.find_spec("mpi4py"):
        pytest.skip("needs the mpi extra")
    changes = {"PYTHONPATH": str(ROOT), "MPIEXEC_TIMEOUT": str(PATIENCE_SECONDS)}
    command = [mpiexec, "-n", ranks, sys.executable, *arguments]
    done = subprocess.run(
        list(map(str, command)), env=os.environ | changes, capture_output=True, text=True
    )
    assert "TIMED OUT" not in done.stdout + done.stderr
    return done


def run_programs(ranks, folder, *names):
    return launch(ranks, "-m", "tests.ranks.programs", folder, *names)


def results_of(ranks, folder, *names):
    """For each program, a list of what it returned on each rank."""
    done = run_programs(ranks, folder, *names)
    assert done.returncode == 0, done.stderr
    found = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]
    return {name: [own[name] for own in found] for name in names}


def flat(model):
    return np.concatenate([t.numpy().ravel() for t in model.state().values()]).tolist()


def assert_like_one_process(found, alone):
    """All ranks have the same bits, and those are one process's up to rounding."""
    assert all(own == found[0] for own in found)
    for name, values in alone.items():
        np.testing.assert_allclose(found[0][name], values, rtol=1e-5, atol=1e-5, err_msg=name)
