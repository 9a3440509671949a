"""The all-reduce: sums over the ranks of a job, which travel in buckets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dlcore.core import faults
from dlcore.core.backend import Backend, Kernel, Launch
from dlcore.core.errors import InputError
from dlcore.core.job import job
from dlcore.core.methods import register
from dlcore.core.op import Op
from dlcore.core.spec import FLOAT32, INT32, UINT8, Array, Spec
from dlcore.core.tensor import Tensor, apply_all
from dlcore.ops.pointwise import arange, where

BUCKET_BYTES = 4 << 20  # enough that a message's latency is small beside its time on the wire


def buckets(specs: Sequence[Spec]) -> list[list[int]]:
    """Which tensors travel together. The last go first, as a backward pass makes them first."""
    full: list[list[int]] = []
    filling: dict[np.dtype, list[int]] = {}
    for number, spec in reversed(list(enumerate(specs))):
        if spec.nbytes >= BUCKET_BYTES:
            full.append([number])
            continue
        filling.setdefault(spec.dtype, []).append(number)
        if sum(specs[other].nbytes for other in filling[spec.dtype]) >= BUCKET_BYTES:
            full.append(filling.pop(spec.dtype))
    return [*full, *filling.values()]


@dataclass
class LinkKernel:
    name: str
    binder: Callable[[Sequence[Array], Sequence[Array]], Launch]
    workspace: int = 0

    def bind(self, inputs: Sequence[Array], outputs: Sequence[Array], workspace: Array) -> Launch:
        return self.binder(inputs, outputs)


@dataclass(frozen=True)
class Exchange(Op):
    """An operation that no rank may launch alone."""

    def infer(self, *inputs: Spec) -> list[Spec]:
        return list(inputs)


@dataclass(frozen=True)
class AllReduce(Exchange):
    """Each input's sum over the ranks. The compiler splits it into `StartSums` and `AwaitSums`."""

    def kernel(self, backend: Backend, inputs: tuple[Spec, ...]) -> Kernel:
        link, groups = backend.link, buckets(inputs)

        def bind(parts: Sequence[Array], sums: Sequence[Array]) -> Launch:
            starts = [link.starter([parts[n] for n in g], [sums[n] for n in g]) for g in groups]
            return Backend.record(backend, [*starts, link.wait])

        return LinkKernel(link.name, bind)


@dataclass(frozen=True)
class StartSums(Exchange):
    """Sends a bucket off. Its results fill in while later nodes run."""

    def kernel(self, backend: Backend, inputs: tuple[Spec, ...]) -> Kernel:
        return LinkKernel(backend.link.name, backend.link.starter)


@dataclass(frozen=True)
class AwaitSums(Exchange):
    """Its inputs are all that travels, so that nothing else is given that memory meanwhile."""

    def infer(self, *inputs: Spec) -> list[Spec]:
        return [Spec((), UINT8)]  # never written or read

    def kernel(self, backend: Backend, inputs: tuple[Spec, ...]) -> Kernel:
        return LinkKernel(backend.link.name, lambda *arrays: backend.link.wait)


def all_reduce(tensors: Sequence[Any]) -> list[Tensor]:
    """Each tensor's sum over the ranks, with no gradient.

    The fault flag goes along, so that a fault on one rank blocks the writes of all. That also
    makes each all-reduce depend on the one before, so no rank's compiler can drop or swap them.
    """
    for tensor in tensors:
        if tensor.dtype.kind != "f" and tensor.dtype != INT32:
            raise InputError(f"ranks add up floats and int32, not {tensor.dtype}: use .astype()")
    flag = faults.flag()
    own = where(arange(job.size) == job.rank, flag, 0).astype(FLOAT32)
    flags, *sums = apply_all(AllReduce(), own, *tensors)
    flag.assign(where(flags.max() > 0, flags.max(), flags.min()).astype(INT32))
    return sums


@register
def averaged(tensors: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
    """The tensors' gradients, with those of replicas replaced by their mean over the ranks."""
    shared = [n for n, tensor in enumerate(tensors) if id(tensor) in job.replicas]
    sums = dict(zip(shared, all_reduce([grads[n] for n in shared]))) if shared else {}
    return [sums[n] * (1 / job.size) if n in sums else grad for n, grad in enumerate(grads)]
