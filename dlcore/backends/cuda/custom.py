"""The source of a user's own kernel, with its size and a check of its parameters."""

import re

from dlcore.backends.cuda.job import THREADS
from dlcore.backends.cuda.source import Source
from dlcore.backends.cuda.storage import c_type
from dlcore.core.checks import check_counts
from dlcore.core.errors import InputError
from dlcore.core.spec import Spec, ceil_div
from dlcore.ops.custom import CustomOp

KERNEL = re.compile(r'extern\s+"C"\s+__global__\s+void\s+(?:__launch_bounds__\(.*?\)\s*)?(\w+)')
# CuPy passes any pointers to any kernel, so the compiler is made to compare their types.
FRAME = """\
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
constexpr int SIZE = {size};
#line 1
{text}
template <class F> constexpr bool dlcore_fits = false;
template <> constexpr bool dlcore_fits<void({types})> = true;
static_assert(dlcore_fits<decltype({name})>, "the parameters of {name} must be ({types})");
"""


def custom_source(op: CustomOp, inputs: tuple[Spec, ...]) -> Source:
    shapes, result = [spec.shape for spec in inputs], op.infer(*inputs)
    text = op.cuda(*shapes) if callable(op.cuda) else op.cuda
    if not isinstance(text, str) or len(names := KERNEL.findall(text)) != 1:
        raise InputError(f'{op.label} needs one kernel that starts `extern "C" __global__ void`')
    threads = op.threads(*shapes) if op.threads else result.size
    check_counts(threads=threads)
    types = [*(f"const {c_type(spec.dtype)}*" for spec in inputs), f"{c_type(result.dtype)}*"]
    framed = FRAME.format(size=result.size, text=text, name=names[0], types=", ".join(types))
    return Source(framed, names[0], names[0], ceil_div(int(threads), THREADS), shared=0)
