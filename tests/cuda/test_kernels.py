"""Kernels against the reference: what the shared table of cases, which is float32, leaves out."""

import numpy as np
import pytest

import dlcore as dl
from dlcore.backends import PRECISIONS
from dlcore.backends.cuda import CudaBackend, parts, tiles
from dlcore.core import context
from tests.cuda.conftest import fresh_emulator, use_precision
from tests.cuda.emulator import T4, emulated_backend, runtime
from tests.ops.cases import CASES, PRODUCTS, Case, check_case, conv
from tests.ops.check import assert_close, on_reference

BY_NAME = {case.name: case for case in CASES}
SPLIT = [
    Case("split-dense", lambda x, w, b: dl.relu(x @ w + b), [(5, 1101), (1101, 12), (12,)]),
    conv("split-weight-gradient", (5, 17, 19, 8), (3, 3), 16, stride=(1, 1), padding=1),
]


def whole(array):
    """Whole numbers from -2 to 2: no precision rounds them, so results must be exact."""
    return np.clip(np.round(array), -2, 2)


def check_exactly(case, **options):
    check_case(case, tolerance=0, adjust=whole, **options)


@pytest.mark.parametrize("case", PRODUCTS + SPLIT, ids=str)
@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_products_on_tensor_cores(gpu, precision, case):
    use_precision(precision)
    check_exactly(case)


# fp16 differs from bf16 in two instructions. These reach each way to copy, multiply and store.
FEW = [*SPLIT, *map(BY_NAME.get, ["matmul-both-transposed", "conv-everything", "conv-wide-five"])]
FEW += map(BY_NAME.get, ["conv-large-kernel", "conv-relu-pool", "conv-relu-pool-overlap"])


@pytest.mark.parametrize("case", FEW, ids=str)
def test_products_in_fp16(gpu, case):
    use_precision("fp16")
    check_exactly(case)


@pytest.mark.parametrize("case", SPLIT, ids=str)
def test_split_sums_in_fp32(gpu, case):
    check_case(case)


@pytest.mark.emulated
@pytest.mark.parametrize("case", FEW[1:5], ids=str)
@pytest.mark.parametrize("precision", T4.precisions)
def test_products_on_a_card_with_no_asynchronous_copies(precision, case):
    context.device.chosen = backend = emulated_backend(T4)
    dl.set_precision(precision)
    for backend.driver.reverse in (False, True):
        check_exactly(case)


@pytest.mark.parametrize("name", ["relu", "conv-strided", "max-pool-overlap", "sum-long", "take"])
def test_eager_operations(gpu, name):
    check_case(BY_NAME[name], compiled=False)


def rounded(array, precision):
    """To nearest. Ties go to even, but in tf32 away from zero."""
    bits = array.view(np.uint32)
    return {
        "fp32": array,
        "tf32": ((bits + 0x1000) & 0xFFFFE000).view(np.float32),
        "bf16": ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32),
        "fp16": array.astype(np.float16),
    }[precision].astype(np.float64)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_precision_rounds_the_operands_and_nothing_else(one_gpu, precision):
    use_precision(precision)
    a, b = BY_NAME["matmul-tiles"].arrays()
    assert_close(dl.matmul(a, b), rounded(a, precision) @ rounded(b, precision))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_nan_reaches_its_own_row_and_no_other(one_gpu, precision):
    use_precision(precision)
    a, b = BY_NAME["matmul-tiles"].arrays()
    a[-1, 7] = np.uint32(0x7FFFFFFF).view(np.float32)  # the GPU's own NaN: rounding up would wrap
    is_nan = np.isnan(dl.matmul(a, b).numpy())
    assert is_nan[-1].all() and not is_nan[:-1].any()


@pytest.mark.emulated
def test_a_precision_that_the_card_lacks_is_an_error():
    fresh_emulator(T4)
    with pytest.raises(dl.DeviceError, match=r"T4, sm_75\) has no bf16: choose fp32 or fp16"):
        dl.set_precision("bf16")


def three_passes(x, w, above):
    with dl.recording():
        y = dl.conv2d(x, w, padding=1)
        return [y, *dl.grad((y * above).sum(), [x, w])]


def run_three_passes():
    rng = np.random.default_rng(0)
    shapes = [(3, 9, 11, 24), (3, 3, 24, 40), (3, 9, 11, 40)]
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    return [result.numpy() for result in dl.compile(three_passes)(*arrays)]


# Each tile in one precision. float32 has too few registers for the first four.
TILE_PRECISIONS = ["bf16", "fp16", "tf32", "bf16", *["fp32", "bf16", "tf32"] * 4]


@pytest.mark.parametrize(
    ("shape", "precision"),
    list(zip(tiles.SHAPES, TILE_PRECISIONS, strict=True)),
    ids=str,
)
def test_every_tile_gives_the_same_bits(one_gpu, shape, precision, monkeypatch, built):
    use_precision(precision)
    usual = run_three_passes()
    built.clear()
    monkeypatch.setattr(parts, "LARGE_PRODUCT", 0)
    monkeypatch.setattr(tiles, "SHAPES", [shape])
    context.device.chosen = forced = CudaBackend(one_gpu.driver)
    forced.precision, forced.searches = precision, False
    for found, expected in zip(run_three_passes(), usual):
        np.testing.assert_array_equal(found, expected)
    assert sum(name.startswith(f"{precision} {shape[0]}x{shape[1]}x") for _, name in built) == 3


@pytest.mark.emulated
@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_ldmatrix_meets_no_bank_conflict(precision):
    context.device.chosen = emulated_backend()
    dl.set_precision(precision)
    before = runtime().emulated_bank_conflicts()
    run_three_passes()
    assert runtime().emulated_bank_conflicts() == before


@pytest.mark.emulated
def test_the_search_keeps_its_fastest_tile_and_survives_a_damaged_cache(monkeypatch, cache, built):
    monkeypatch.setattr(parts, "LARGE_PRODUCT", 0)
    a, b = BY_NAME["matmul"].arrays()

    def search(fastest):
        """The tile that is chosen if that candidate is the fastest, and how many were timed."""
        driver, timed = fresh_emulator(), []

        def time(graph):
            graph()
            timed.append(graph)
            return float(timed.index(graph) != fastest)

        driver.time = time
        assert_close(dl.matmul(a, b), a @ b)
        return built[-1][1], len(timed)

    tile, timings = search(fastest=2)
    assert timings and search(fastest=1) == (tile, 0)
    for path in (cache / "tiles").iterdir():
        path.write_bytes(b"\xff")
    other, timings = search(fastest=1)
    assert timings and other != tile


def test_an_operation_with_no_kernel_runs_its_reference_between_graphs(one_gpu):
    def join(x):
        return dl.concatenate([x + 1] * 501) * 2  # more arrays than one launch can take

    x, compiled = np.arange(3, dtype=np.float32), dl.compile(join)
    with on_reference():
        expected = join(dl.tensor(x)).numpy()
    assert_close(compiled(x), expected, 0)
    assert "reference" in compiled.explain()
