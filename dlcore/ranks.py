"""`dl.ranks`: for your own training steps under mpiexec or srun. Alone, these change nothing.

All ranks must call `broadcast`, `sum` and `mean` together.
"""

import hashlib
from collections.abc import Iterable
from typing import Any, TypeVar

from dlcore.core import context
from dlcore.core.autograd import with_gradient
from dlcore.core.errors import InputError, TraceError
from dlcore.core.job import job
from dlcore.core.tensor import Tensor, as_tensor
from dlcore.ops.exchange import all_reduce

Tensors = TypeVar("Tensors", Tensor, list[Tensor])


def rank() -> int:
    """This process's number, from 0."""
    return job.rank


def size() -> int:
    """How many processes train together."""
    return job.size


def share(batch: Any) -> Any:
    """This rank's rows of an array that all ranks have. Shares differ by at most one row."""
    count = len(batch)
    if count < job.size:
        raise InputError(
            f"{job.size} ranks cannot share {count} rows: join a short last batch to the one "
            "before it, or use fewer ranks"
        )
    return batch[count * job.rank // job.size : count * (job.rank + 1) // job.size]


def broadcast(tensors: Iterable[Tensor]) -> None:
    """Give the tensors rank 0's values, as an optimizer does for its parameters.

    From then on, their gradients from `dl.grad` inside `dl.training()` are means over the ranks.
    """
    if job.size == 1:
        return
    if context.mode.tracer:
        raise TraceError("make the optimizer, or broadcast, outside the compiled function")
    tensors, backend = list(tensors), context.backend()
    shapes = hashlib.sha256(repr([tensor.spec for tensor in tensors]).encode()).hexdigest()[:8]
    job.check_same(device=backend.name, precision=backend.precision, shapes=shapes)
    for tensor in tensors:
        tensor.assign(job.broadcast(tensor.numpy()))
        job.replicas[id(tensor)] = tensor


def sum(tensors: Tensors) -> Tensors:
    """The sum over the ranks of a tensor, or of each in a list, which travel together."""
    if not isinstance(tensors, list | tuple):
        return sum([tensors])[0]
    parts = [as_tensor(part) for part in tensors]
    if job.size == 1:
        return parts
    with context.inference():
        sums = all_reduce(parts)
    # Each part reaches the losses of all ranks.
    return [with_gradient(x, [part], lambda grad: [sum(grad)]) for x, part in zip(sums, parts)]


def mean(tensors: Tensors, weight: Tensor | float = 1.0) -> Tensors:
    """As `sum`, for the mean. With `weight=len(labels)`, shares' mean losses give the batch's."""
    if not isinstance(tensors, list | tuple):
        return mean([tensors], weight)[0]
    parts: list[Tensor] = [as_tensor(part) for part in tensors]
    if job.size == 1:
        return parts
    sums: list[Tensor] = sum([as_tensor(weight * 1.0), *(part * weight for part in parts)])
    return [x / sums[0] for x in sums[1:]]
