"""A rank that fails ends the job, and a launch that cannot work is an error."""

import pytest

import dlcore as dl
from tests.ranks import programs
from tests.ranks.helpers import assert_like_one_process, launch, run_programs
from tests.trainer.helpers import metrics, start


@pytest.mark.mpi
def test_a_killed_rank_ends_the_job_and_the_checkpoint_holds(tmp_path):
    assert run_programs(2, tmp_path, "killed").returncode != 0
    dl.set_device("numpy")
    resumed = programs._trained(out=tmp_path / "run", resume=True, **programs.LONG)
    assert_like_one_process([resumed], programs._trained(**programs.LONG))
    assert [line["ranks"] for line in metrics(tmp_path / "run")] == [2, 2, 1, 1]


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("name", "words"), [("raising", "ZeroDivisionError"), ("leaving", "rank 1 has ended")]
)
def test_a_rank_that_stops_ends_the_job_with_a_message(name, words, tmp_path):
    done = run_programs(2, tmp_path, name)
    assert done.returncode != 0 and words in done.stderr


@pytest.mark.mpi
def test_an_error_of_all_ranks_shows_once():
    done = launch(2, "-m", "dlcore", "train", "--epochs", 0)
    assert done.returncode != 0 and "Traceback" not in done.stderr
    assert done.stderr.count("error: epochs must be") == 1


@pytest.mark.mpi
def test_another_library_s_launcher_is_an_error():
    pytest.importorskip("mpi4py")
    process = start("import os; os.environ['OMPI_COMM_WORLD_SIZE'] = '2'; import dlcore")
    assert "error: 2 ranks were launched" in process.communicate()[1] and process.returncode


def test_a_launch_without_mpi4py_is_an_error():
    code = "import os, sys; os.environ['PMI_SIZE'] = '2'; sys.modules['mpi4py'] = None"
    process = start(f"{code}; import dlcore")
    (line,) = process.communicate()[1].splitlines()
    assert 'pip install ".[mpi]"' in line and process.returncode


def test_one_process_imports_no_mpi():
    process = start(
        "import os, sys; os.environ['SLURM_NTASKS'] = '4'\n"  # as in a batch script
        "from tests.trainer.helpers import fit; fit(device='numpy')\n"
        "assert not [name for name in sys.modules if name.startswith('mpi4py')]"
    )
    assert process.communicate()[1] == "" and process.returncode == 0
