"""The CUDA source of one launch: files from kernels/, the jobs' structs, and an entry point."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from dlcore.backends.cuda.job import Job, block
from dlcore.backends.cuda.parts import Bundle, Part, Product, Strand, product_in
from dlcore.backends.cuda.pointwise import pointwise_job
from dlcore.backends.cuda.reductions import reduce_job
from dlcore.backends.cuda.storage import c_type
from dlcore.core.spec import Spec
from dlcore.ops.fused import Map

PACKAGE = Path(__file__).parents[2]
# Inside the package once installed, and beside it in a checkout.
KERNELS = PACKAGE / "kernels" if (PACKAGE / "kernels").is_dir() else PACKAGE.parent / "kernels"
INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)

ProductJobs = Callable[[Part, Product], list[Job]]


@dataclass(frozen=True)
class Source:
    text: str
    function: str
    name: str  # for `explain()`
    blocks: int
    shared: int  # bytes


@cache
def library(files: tuple[str, ...]) -> str:
    """These files as one text, each once: CuPy's disk cache cannot see into included ones."""
    seen = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        return INCLUDE.sub(lambda match: expand(match[1]), (KERNELS / name).read_text("utf-8"))

    return "".join(map(expand, files))


def _runs(strand: Strand, product_jobs: ProductJobs) -> list[list[tuple[Job, Part]]]:
    """The strand as lists of jobs, each list with blocks of its own."""
    first = strand.parts[0]
    if product := product_in(first.op):
        return [[(job, first)] for job in product_jobs(first, product)]

    def job(part: Part) -> Job:
        reduces = isinstance(part.op, Map) and part.op.reductions
        return (reduce_job if reduces else pointwise_job)(part, strand.blocks)

    return [[(job(part), part) for part in strand.parts]]


def _entry(function: str, arrays: Iterable[str], body: list[str], jobs: Sequence[Job]) -> list[str]:
    resident = min((job.resident for job in jobs if job.resident), default=2)
    opening = f'extern "C" __global__ void __launch_bounds__(THREADS, {resident})'
    return [opening, *block(f"{function}({', '.join(arrays)})", body)]


def write_source(op: Bundle, inputs: tuple[Spec, ...], product_jobs: ProductJobs) -> Source:
    jobs: list[Job] = []
    structs, body, first = [], [], 0
    for run in (run for strand in op.strands for run in _runs(strand, product_jobs)):
        calls: list[str] = []
        for job, part in run:
            struct, arrays = f"Job{len(jobs)}", ", ".join(f"p{slot}" for slot in part.slots)
            structs += [f"// {part.op.label}", *block(f"struct {struct}", job.members, "};"), ""]
            calls += ["__syncthreads();"] * bool(calls)
            calls.append(f"{job.kernel}({struct}{{{arrays}}}, blockIdx.x - {first});")
            jobs.append(job)
        test = f"{'else if' if first else 'if'} (blockIdx.x < {first + run[0][0].blocks})"
        body += block(test, calls)
        first += run[0][0].blocks
    types = [f"const {c_type(spec.dtype)}" for spec in inputs]
    types += [c_type(spec.dtype) for spec in op.outputs]
    name = jobs[0].name if len(jobs) == 1 else f"{len(jobs)} jobs"
    function = "dlcore_" + name.replace(" ", "_")
    entry = _entry(function, (f"{kind}* p{n}" for n, kind in enumerate(types)), body, jobs)
    text = "\n".join([library(tuple(sorted({job.file for job in jobs}))), *structs, *entry, ""])
    return Source(text, function, name, first, max(job.shared for job in jobs))
