"""Other processors than this one, and sizes that need several blocks, tasks or parts."""

import numpy as np
import pytest

import dlcore as dl
from dlcore.backends.cpu import CpuBackend, jit, kernels, workers
from dlcore.backends.cpu.target import Target, host_target
from dlcore.core import context
from dlcore.core.tensor import apply
from dlcore.ops.matmul import MatMul
from tests.cpu.conftest import WIDTHS, backend_with
from tests.ops.cases import CASES
from tests.ops.check import Case, check_case

LARGE = [
    Case("blocks", lambda a, b, c: dl.relu(a @ b + c), [(203, 531), (531, 345), (345,)]),
    Case("long-depth", lambda a, b: a @ b, [(21, 5003), (5003, 19)]),
    Case("one-row", lambda a, b: a @ b, [(1, 301), (301, 1003)]),
    Case("both-transposed", lambda a, b: apply(MatMul(True, True), a, b), [(45, 207), (77, 45)]),
    Case("column-sums", lambda x: (x * x).sum(0), [(9001, 37)]),
    Case("wide-column-sums", lambda x: x.sum(1), [(2, 150, 4501)]),
    Case("row-maxima", lambda x: x.max(1), [(3, 70001)]),
    Case("total", lambda x, y: (x * x + y).sum(), [(301, 5, 203), (301, 1, 203)]),
    Case("take-from-many", lambda x, i: x[i] * 2, [(3001, 3, 21), np.arange(500) ** 2 % 3001]),
    Case("take-numbers", lambda x, i: x[i], [(11,), np.arange(50) % 9]),
    Case("transposes", lambda x: x.transpose(0, 3, 1, 2), [(3, 17, 19, 35)]),
]
FOREIGN = {
    "aarch64": (Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", 4, 32), "fmla"),
    "apple": (Target("arm64-apple-darwin", "apple-m1", "+neon", 4, 32), "fmla"),
    "avx512": (Target("x86_64-unknown-linux-gnu", "skylake-avx512", "", 16, 32), "%zmm"),
    "sse2": (Target("x86_64-unknown-linux-gnu", "x86-64", "", 4, 16), "mulps"),
}


@pytest.mark.parametrize("case", LARGE, ids=str)
def test_large(case, width):
    check_case(case)


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("name", [n for n in WIDTHS if WIDTHS[n][0] != host_target().lanes])
def test_the_table_at_other_widths(case, name):
    context.device.chosen = backend_with(name)
    check_case(case)


@pytest.mark.parametrize("name", FOREIGN)
def test_a_training_step_compiles_for(name):
    target, expected = FOREIGN[name]
    backend = context.device.chosen = CpuBackend()
    nn = dl.nn
    model = nn.Sequential(
        nn.Conv2d(1, 24, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(24, 32, 3), nn.Tanh(),
        nn.Flatten(), nn.Dropout(), nn.Linear(2048, 10),
    )  # fmt: skip
    optimizer = dl.optim.Adam(model.parameters())

    @dl.compile
    def step(images, labels):
        with dl.training():
            loss = dl.losses.cross_entropy(model(images), labels)
            optimizer.update(dl.grad(loss, optimizer.parameters))

    step(np.zeros((8, 24, 24, 1), np.float32), np.arange(8))
    codes = [kernels.plan(op, inputs, target) for op, inputs, _ in backend._kernels]
    codes.append(workers.emit_runtime(target))
    machine = jit.machine(target)
    assembly = [machine.emit_assembly(jit.optimised(code.source(), target)) for code in codes]
    products = [
        text for code, text in zip(codes[:-1], assembly) if code.name in ("matmul", "sparse")
    ]
    assert products
    assert all(expected in text for text in products)
