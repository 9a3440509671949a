"""Several ranks train as one process does."""

import signal

import numpy as np
import pytest

import dlcore as dl
from dlcore.backends.threads import available_cores
from tests.cuda import emulator
from tests.ranks import programs
from tests.ranks.helpers import assert_like_one_process, flat, launch, results_of
from tests.trainer.helpers import ROOT, after_batches, bars, fit, metrics, photo_folder

pytestmark = pytest.mark.mpi

AS_ALONE = [
    *["augmented", "accumulated", "fewer_images_than_ranks", "evaluated"],
    *["swept", "eager_steps", "compiled_steps"],
]
OTHERS = [
    *["resumed", "interrupted", "called_off", "diverged", "mismatched", "batch_norm"],
    *["photos", "cores", "bad_label", "local_gradients"],
]


@pytest.fixture(autouse=True)
def reference(clean_slate):
    dl.set_device("numpy")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds photos, and a run that one process has begun."""
    folder = tmp_path_factory.mktemp("ranks")
    photo_folder(folder / "photos")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_batches(patch, 6, lambda: signal.raise_signal(signal.SIGINT))
        fit(out=folder / "begun", device="numpy", **programs.LONG)
    return folder


@pytest.fixture(scope="module")
def three(folder):
    return results_of(3, folder, *AS_ALONE, *OTHERS)


def test_the_command_on_two_ranks_gives_one_process_s_mlp(tmp_path):
    options = {"epochs": 1, "batch_size": 127, "device": "cpu"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    done = launch(2, ROOT / "scripts/train.py", "--model=mlp", *flags, "--out", tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("val_top1") == 1
    alone = dl.fit("mlp", "mnist-sample", verbose=False, **options)
    np.testing.assert_allclose(flat(dl.load(tmp_path)), flat(alone.model), rtol=0, atol=1e-4)
    (line,) = metrics(tmp_path)
    assert (line["ranks"], alone["ranks"]) == (2, [1])
    assert line["val_loss"] == pytest.approx(alone[0]["val_loss"], abs=1e-4)


@pytest.mark.parametrize("name", AS_ALONE)
def test_three_ranks_do_as_one_process(three, name):
    assert_like_one_process(three[name], getattr(programs, name)(None))


def test_a_checkpoint_resumes_on_more_ranks(three, folder):
    assert_like_one_process(three["resumed"], programs._trained(**programs.LONG))
    assert [line["ranks"] for line in metrics(folder / "begun")] == [1, 3, 3, 3]


def test_a_signal_to_one_rank_stops_all_and_one_process_resumes(three, folder):
    assert three["interrupted"] == [[2, str(folder / "interrupted")]] * 3
    resumed = programs._trained(out=folder / "interrupted", resume=True, **programs.LONG)
    assert_like_one_process([resumed], programs._trained(**programs.LONG))


def test_a_callback_on_one_rank_stops_all(three):
    assert three["called_off"] == [2, 2, 2]


def test_a_fault_on_one_rank_raises_on_all_and_spoils_no_weights(three):
    for message, weights in three["diverged"]:
        assert "diverged in epoch 3: at batch 3 of 4" in message
        assert np.isfinite(weights).all()
    for message, is_unchanged in three["bad_label"]:
        assert "with 3 classes" in message and is_unchanged


def test_ranks_that_differ_are_refused(three):
    for *messages, out_of_step in three["mismatched"]:
        assert "at different points of the program" in out_of_step
        for message, name in zip(messages, ["lr", "data", "shapes"], strict=True):
            assert f"ranks 0 and 2 differ in {name}" in message


def test_batch_norm_keeps_the_mean_of_the_ranks_statistics(three):
    first = three["batch_norm"][0]
    assert three["batch_norm"] == [first] * 3
    np.testing.assert_allclose(first["mean"], bars(18)[0].mean(0).ravel() / 255, rtol=1e-5)
    assert "two or more images" in first["refusal"]


def test_only_replicas_gradients_are_averaged(three):
    expected = [[5 / 3, 2 * rank, rank**2, 3] for rank in range(3)]
    np.testing.assert_allclose(three["local_gradients"], expected, rtol=1e-6)


def test_ranks_share_the_machine(three):
    assert sum(three["photos"]) == 20
    assert three["cores"] == [max(1, available_cores() // 3)] * 3


@pytest.mark.parametrize("name", ["on_cpu", pytest.param("on_gpus", marks=pytest.mark.emulated)])
def test_buckets_start_while_the_backward_pass_goes_on(name, tmp_path):
    if name == "on_gpus":
        emulator.runtime()  # skips where it cannot run
    first, second = results_of(2, tmp_path, name)[name]
    assert_like_one_process([first[0], second[0]], programs.in_buckets(None)[0])
    order = first[1]
    assert order.count("StartSums") == 3 and order.count("AwaitSums") == 1
    assert order.index("StartSums") < order.rindex("MatMul") < order.index("AwaitSums")
    assert name == "on_cpu" or "launch one rank for each GPU" in first[2]
