"""Whole training steps and runs."""

import copy

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn
from dlcore.backends.cuda import CudaBackend
from dlcore.backends.cuda.backend import Replay
from dlcore.core import context, scaling
from dlcore.data import batches
from tests.conftest import use_device
from tests.core.helpers import make_step
from tests.cuda.conftest import fresh_emulator, use_precision
from tests.ops.check import assert_close
from tests.trainer.helpers import fit, task, weights


def lenet():
    return dl.models.create("lenet5"), (9, 28, 28, 1)


def small_alexnet():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 11, stride=4, padding=2), nn.ReLU(), nn.LocalResponseNorm(5, 0.1),
        nn.MaxPool2d(3, 2),
        nn.Conv2d(8, 24, 5, padding=2, groups=2), nn.ReLU(), nn.MaxPool2d(3, 2),
        nn.Flatten(),
        nn.Dropout(0.5), nn.Linear(2 * 3 * 24, 40), nn.ReLU(),
        nn.Linear(40, 10),
    )  # fmt: skip
    return model, (5, 47, 63, 3)


def train(model, shape, steps=4):
    """The losses, and how far each weight moved."""
    model, rng = copy.deepcopy(model), np.random.default_rng(0)
    before = [parameter.numpy() for parameter in model.parameters()]
    dl.seed(1)
    step = dl.compile(make_step(model, dl.optim.SGD(model.parameters(), 0.001, momentum=0.9)))
    batch = rng.standard_normal(shape, np.float32), rng.integers(0, 10, shape[0])
    losses = [step(*batch).item() for _ in range(steps)]
    return losses, [after.numpy() - old for after, old in zip(model.parameters(), before)]


def train_here_and_on_the_cpu(net):
    model, shape = net()
    found = train(model, shape)
    context.backend().precision = "fp32"
    use_device("cpu")
    return found, train(model, shape)


@pytest.mark.parametrize("net", [lenet, small_alexnet])
def test_training_equals_the_cpus(gpu, net):
    (losses, moves), (cpu_losses, cpu_moves) = train_here_and_on_the_cpu(net)
    assert_close(losses, cpu_losses)
    for move, cpu_move in zip(moves, cpu_moves):
        assert_close(move, cpu_move, 1e-3)  # a difference of weights, so it has fewer good digits


@pytest.mark.parametrize(("precision", "error"), [("tf32", 0.003), ("fp16", 0.003), ("bf16", 0.02)])
def test_training_in_a_fast_precision_follows_the_cpus(gpu, precision, error):
    use_precision(precision)
    (losses, moves), (cpu_losses, cpu_moves) = train_here_and_on_the_cpu(small_alexnet)
    assert_close(losses, cpu_losses, error)
    # Rounding moves a few maxima and ReLUs, each of which changes some gradients outright.
    for move, cpu_move in zip(moves, cpu_moves):
        assert np.linalg.norm(move - cpu_move) < 10 * error * np.linalg.norm(cpu_move)


def test_a_large_weights_update_in_its_gradients_epilogue_equals_the_cpus(gpu, monkeypatch, built):
    context.device.chosen = CudaBackend(gpu.driver)
    monkeypatch.setattr("dlcore.backends.cuda.lower.LARGE_WEIGHT", 0)
    model = nn.Sequential(nn.Linear(70, 44), nn.ReLU(), nn.Linear(44, 10))
    (_, moves), (_, cpu_moves) = train_here_and_on_the_cpu(lambda: (model, (9, 70)))
    for move, cpu_move in zip(moves, cpu_moves):
        assert_close(move, cpu_move, 1e-3)
    assert any("MatMul > multiply add where subtract" in label for label, _ in built)


def test_lenets_step_is_one_graph_of_twenty_launches_or_fewer(one_gpu):
    model = dl.models.create("lenet5")
    step = dl.compile(make_step(model, dl.optim.SGD(model.parameters(), 0.1, 0.9, 0, 5e-4)))
    images = np.random.default_rng(0).standard_normal((128, 28, 28, 1), np.float32)
    assert np.isfinite(step(images, np.arange(128) % 10).item())
    replay = step._entries[0].program.replay
    assert isinstance(replay, Replay) and len(replay.launches) <= 20


@pytest.mark.emulated
@pytest.mark.parametrize("room", [1 << 20, 0], ids=["resident", "streamed"])
def test_the_host_waits_no_more_often_in_a_longer_epoch(room, monkeypatch):
    monkeypatch.setattr("dlcore.trainer.loop.LOOK_SECONDS", np.inf)
    monkeypatch.setattr(CudaBackend, "resident_bytes", room)
    monkeypatch.setattr(batches, "WINDOW_BYTES", 1)
    driver = fresh_emulator()

    def counts(images):
        driver.waits = driver.graph_launches = 0
        fit(data=task(images), epochs=1)
        return driver.waits, driver.graph_launches

    counts(56)  # the device's state moves in
    (waits, graphs), (more_waits, more_graphs) = counts(56), counts(56 + 5 * 16)
    assert (more_waits, more_graphs) == (waits, graphs + 5)


def test_a_streamed_set_gives_the_bits_of_a_resident_one(one_gpu, monkeypatch):
    resident = weights(fit().model)
    monkeypatch.setattr(CudaBackend, "resident_bytes", 0)
    monkeypatch.setattr(batches, "WINDOW_BYTES", 1)
    assert weights(fit().model) == resident


def address(array):
    return array.__cuda_array_interface__["data"][0]


def test_a_device_array_goes_in_and_out_with_no_copy(one_gpu):
    values = np.arange(24, dtype=np.float32).reshape(3, 8)
    array = one_gpu.copy(values)
    tensor = dl.tensor(array, copy=False)
    assert address(tensor.array()) == address(array)
    result = tensor * 2
    lent = one_gpu.xp.from_dlpack(result)
    assert (lent.ctypes.data if isinstance(lent, np.ndarray) else address(lent)) == address(
        result.array()
    )
    tensor.assign(result)  # not into the caller's array
    assert_close(one_gpu.download(array), values, 0)


@pytest.mark.parametrize("part", [np.s_[1:5], np.s_[::2]], ids=["misaligned", "strided"])
def test_a_device_array_that_kernels_cannot_read_is_copied(one_gpu, part):
    values = np.arange(8, dtype=np.float32)
    array = one_gpu.copy(values)[part]
    assert address(dl.tensor(array, copy=False).array()) != address(array)
    assert_close(dl.tensor(array, copy=False) * 2, values[part] * 2, 0)
    assert_close(dl.compile(lambda x: x * 2)(array), values[part] * 2, 0)


@pytest.fixture
def spare(one_gpu):
    """A function that leaves the GPU with only so many more bytes."""
    driver = one_gpu.driver
    if hasattr(driver, "memory"):
        whole = driver.memory
        yield lambda nbytes: setattr(driver, "memory", driver.in_use + nbytes)
        driver.memory = whole
        return
    pool = driver.xp.get_default_memory_pool()
    pool.free_all_blocks()
    yield lambda nbytes: pool.set_limit(size=pool.total_bytes() + nbytes)
    pool.set_limit(size=0)


def test_after_running_out_of_memory_the_suggested_batch_works(spare):
    def run(batch_size):
        model = nn.Sequential(nn.Conv2d(1, 128, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        images = np.random.default_rng(0).integers(0, 256, (64, 32, 32, 1), np.uint8)
        data = (images, np.arange(64) % 2), (images[:2], np.arange(2))
        return fit(model, data, epochs=1, batch_size=batch_size)

    spare(48 << 20)  # an image takes half a megabyte in training, and as much in validation
    with pytest.raises(MemoryError, match=r"try batch_size=32.*the GPU is full") as kept:
        run(64)
    assert len(run(32)) == 1
    assert isinstance(kept.value, dl.Error)  # held all along, as a notebook holds its last error


# fp16's loss scaling


def scaled_training(factor, clip=None):
    """A step whose loss is `factor` times the sum of a layer's outputs, and the layer."""
    use_precision("fp16")
    layer = nn.Linear(8, 8)
    optimizer = dl.optim.SGD(layer.parameters(), lr=0.25 / factor, momentum=0.5)

    @dl.compile
    def step(factor):
        with dl.training():
            grads = dl.grad(layer(dl.ones((4, 8))).sum() * factor, optimizer.parameters)
            optimizer.update(dl.optim.clip_grad_value(grads, clip) if clip else grads)

    return lambda: step(np.array(factor, np.float32)), layer, optimizer


def test_scaling_keeps_a_gradient_that_fp16_would_round_to_zero(one_gpu):
    step, layer, _ = scaled_training(2.0**-28)
    before = layer.weight.numpy()
    step()
    assert np.float16(2.0**-28) == 0
    assert_close(layer.weight, before - 1)


@pytest.mark.parametrize("clip", [None, 1e6])
def test_an_overflow_skips_the_step_and_halves_the_scale(one_gpu, clip):
    step, layer, optimizer = scaled_training(2.0**7, clip)
    before = layer.weight.numpy()
    for scale in (512, 256):  # 2^7 x 512 is just past fp16's largest
        step()
        assert (scaling.scale().item(), optimizer.steps.item()) == (scale, 0)
        assert_close(layer.weight, before, 0)
    step()
    assert optimizer.state()["loss_scale"].item() == 256
    assert_close(layer.weight, before - 1)


def test_the_scale_doubles_after_enough_good_steps(one_gpu):
    step, _, optimizer = scaled_training(1.0)
    optimizer.state()["loss_scale_streak"].assign(scaling.PATIENCE - 2)
    scales = []
    for _ in range(3):
        step()
        scales.append(scaling.scale().item())
    assert scales == [1024, 2048, 2048]


def test_gradients_that_overflow_at_any_scale_are_an_error(one_gpu):
    step, layer, _ = scaled_training(2.0**20)
    before = layer.weight.numpy()
    for _ in range(11):
        step()
    with pytest.raises(dl.DivergedError):
        layer.weight.numpy()
    assert_close(layer.weight, before, 0)


def test_a_run_in_fp16_learns_and_repeats_its_bits(one_gpu, monkeypatch):
    use_precision("fp16")
    monkeypatch.setattr(scaling, "PATIENCE", 2)
    first, second = (fit(epochs=6, lr=0.03) for _ in range(2))
    assert first[-1]["val_top1"] == 1 and scaling.scale().item() > scaling.FIRST
    assert weights(first.model) == weights(second.model)
