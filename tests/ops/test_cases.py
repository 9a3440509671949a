"""The table of cases, on every device."""

import pytest

import dlcore as dl
from dlcore.backends.reference import NumpyBackend
from dlcore.core import context
from dlcore.core.op import Op
from dlcore.ops.exchange import Exchange
from dlcore.ops.formulas import FORMULAS
from tests.ops.cases import CASES, check_case


@pytest.mark.parametrize("case", CASES, ids=str)
def test_compiled(device, case):
    check_case(case, compiled=True)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_eager(host_device, case):
    check_case(case, compiled=False)


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.gradients and case.smooth], ids=str
)
def test_gradients_equal_central_differences(case):
    assert dl.check_gradients(case.function, *case.arrays()) < 1e-6


def descendants(base):
    return {leaf for child in base.__subclasses__() for leaf in descendants(child)} or {base}


def test_the_table_covers_every_operation_and_formula():
    backend = context.device.chosen = NumpyBackend()
    for case in CASES:
        check_case(case)
    used = {op for op, *_ in backend._kernels}
    operations = {op for op in descendants(Op) if op.__module__.startswith("dlcore.ops")}
    # tests/ranks has the exchanges, which need several processes.
    unused = {op.__name__ for op in operations - set(map(type, used)) - descendants(Exchange)}
    assert unused <= {"Reshape", "Map", "Chain", "CustomOp"}  # no kernel; the fuser's; the user's
    assert set(FORMULAS) <= {op.label for op in used}
