"""Faults planted in the real source must fail the very checks that the other tests make."""

import numpy as np
import pytest

import dlcore as dl
from dlcore.core import context
from dlcore.core.spec import FLOAT32, INT32, Spec
from dlcore.ops.pointwise import Pointwise
from tests.cuda.conftest import fresh_emulator
from tests.cuda.emulator import KernelFault
from tests.ops.cases import Case, check_case

pytestmark = pytest.mark.emulated

PRODUCT = Case("product", dl.matmul, [(37, 300), (300, 44)], gradients=False)
SUM = Case("sum", lambda x: x.sum(), [(3000,)], gradients=False)
DOUBLE = Case("double", lambda x: x * 2, [(3, 37)], gradients=False)
WRONG = AssertionError, "Not equal to tolerance"
OUTSIDE = KernelFault, "outside an array"

FAULTS = {
    "no barrier between steps": (PRODUCT, "__syncthreads();  // the next", "//", WRONG),
    "no warp barrier": (PRODUCT, "n);\n    __syncwarp();", "n);", WRONG),
    "too short a wait": (PRODUCT, "copies<AHEAD - 1>", "copies<AHEAD>", WRONG),
    "no barrier in a sum": (SUM, "= values;\n  __syncthreads();", "= values;", WRONG),
    "a barrier that some skip": (
        SUM,
        "__syncthreads();\n  return",
        "if (threadIdx.x) __syncthreads();\n  return",
        (KernelFault, "not all threads reach a barrier"),
    ),
    "one element too many": (DOUBLE, "vector < end", "vector <= end", OUTSIDE),
    "a read before the start": (DOUBLE, "(x0 + (i))", "(x0 + int(i) - 1)", OUTSIDE),
    # Its values are never used, so only a guard page can show it.
    "a read past the last row": (PRODUCT, "smaller(row, LAST)", "row", OUTSIDE),
    "a write past the last row": (PRODUCT, "r < C::Rows::SIZE && ", "", OUTSIDE),
    "a wrong argument type": (
        DOUBLE,
        "(const float* p0, float* p1) {",
        "(const int* given, float* p1) { auto p0 = (const float*)given;",
        (KernelFault, "arguments do not match"),
    ),
}


@pytest.mark.parametrize(("case", "old", "new", "outcome"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_caught(case, old, new, outcome):
    def run(edit):
        driver = fresh_emulator()
        driver.edit = edit
        for driver.reverse in (True, False):
            check_case(case)

    run(lambda text: text)
    with pytest.raises(outcome[0], match=outcome[1]):
        run(lambda text: text.replace(old, new))


@pytest.mark.parametrize("spec", [Spec((3, 5), INT32), Spec((3, 4), FLOAT32), None], ids=str)
def test_the_launcher_refuses_an_array_that_cupy_would_pass_on(spec):
    fresh_emulator()
    backend, right = context.backend(), Spec((3, 5), FLOAT32)
    strided = backend.copy(np.zeros((3, 10), np.float32))[:, ::2]
    kernel = backend.kernel(Pointwise("relu"), (right,))
    with pytest.raises(TypeError, match="kernel relu takes"):
        kernel.bind([backend.empty(spec) if spec else strided], [backend.empty(right)], None)
