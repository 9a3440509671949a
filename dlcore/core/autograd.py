"""Reverse-mode differentiation. Gradient rules are ordinary operations, so they trace too."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import overload

from dlcore.core import context, faults, scaling
from dlcore.core.errors import InputError, UsageError
from dlcore.core.executor import executor
from dlcore.core.job import job
from dlcore.core.methods import register
from dlcore.core.op import Op
from dlcore.core.spec import Shape
from dlcore.core.tensor import Origin, Tensor, call, record

Rule = Callable[[Tensor], Sequence[Tensor | None]]


@dataclass(frozen=True)
class Custom(Op):
    """Stands in the tape for a whole formula whose gradient is given by hand."""

    rule: Rule

    def gradients(
        self, indices: Shape, grad: Tensor, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Iterable[Tensor | None]:
        given = self.rule(grad)
        if not isinstance(given, list | tuple) or len(given) != len(inputs):
            raise InputError(
                f"with_gradient's rule must return a list of {len(inputs)}, one for each input"
            )
        return [_checked_gradient(given[index], inputs[index]) for index in indices]


def _checked_gradient(part: Tensor | None, of: Tensor) -> Tensor | None:
    if part is None or (isinstance(part, Tensor) and part.shape == of.shape):
        return part
    found = part.spec if isinstance(part, Tensor) else type(part).__name__
    raise InputError(
        f"with_gradient's rule gave {found} as the gradient of {of.spec}: return a Tensor of the "
        "input's shape, summed over any axes along which the input was broadcast"
    )


def with_gradient(result: Tensor, inputs: Sequence[Tensor], rule: Rule) -> Tensor:
    """`result`, with `rule(grad)` as the gradients of `inputs` in place of what was recorded.

    For formulas whose derivative simplifies, such as batch norm and cross-entropy.
    """
    if isinstance(inputs, Tensor):
        raise InputError("with_gradient takes a list of inputs, as in with_gradient(y, [x], rule)")
    result = result.detach()
    record(Custom(rule), inputs, [result])
    return result


def without_gradient(result: Tensor, inputs: Sequence[Tensor], message: str) -> Tensor:
    """`result`, marked so that differentiating it raises rather than giving a silent zero."""

    def refuse(grad: Tensor) -> Sequence[Tensor]:
        raise UsageError(message)

    return with_gradient(result, inputs, refuse)


@overload
def grad(loss: Tensor, tensors: Tensor, *, local: bool = False) -> Tensor: ...  # type: ignore[overload-overlap]
@overload
def grad(loss: Tensor, tensors: Iterable[Tensor], *, local: bool = False) -> list[Tensor]: ...
def grad(
    loss: Tensor, tensors: Tensor | Iterable[Tensor], *, local: bool = False
) -> Tensor | list[Tensor]:
    """The gradient of a one-element `loss` for each tensor; zeros for those that it ignores.

    In training on several ranks, an optimizer's parameters get the ranks' mean, unless `local`.
    """
    if isinstance(tensors, Tensor):
        return grad(loss, [tensors], local=local)[0]
    tensors = list(tensors)
    _check_request(loss, tensors)
    executor().note_gradient()
    is_scaled = context.mode.training and scaling.is_needed()
    with context.using(tape=None):
        if context.mode.training:
            faults.flag_diverged(loss)
        seed = call("full", loss.shape, scaling.scale() if is_scaled else 1, loss.dtype)
        found = backward(loss, seed, tensors)
        if found and is_scaled:
            found = [scaling.unscaled(gradient, scaling.scale()) for gradient in found]
        if found and job.size > 1 and context.mode.training and not local:
            found = call("averaged", tensors, found)
    if found is None:
        raise UsageError(
            "the loss does not depend on any of these tensors: compute it from them inside the "
            "same `with dl.training():` block, with no .detach() or .numpy() on the way"
        )
    message = "gradients of gradients are not supported: call .detach() on the first gradient"
    return [without_gradient(gradient, [loss], message) for gradient in found]


def _check_request(loss: Tensor, tensors: Sequence[Tensor]) -> None:
    if context.mode.tape is None:
        raise UsageError("dl.grad needs the loss to be computed inside the same "
                         "`with dl.training():` or `with dl.recording():` block")  # fmt: skip
    for tensor in (loss, *tensors):
        if not isinstance(tensor, Tensor) or tensor.dtype.kind != "f":
            found = tensor.spec if isinstance(tensor, Tensor) else type(tensor).__name__
            raise InputError(f"dl.grad takes floating-point Tensors, but got {found}")
    if loss.size != 1:
        raise InputError(f"the loss must be one number, but is {loss.spec}: take its .mean()")


def _key(tensor: Tensor) -> Origin | int:
    """Gradients are collected by origin, and by identity for tensors that have none."""
    return tensor.origin or id(tensor)


def _input_keys(origin: Origin) -> list[Origin | int]:
    return [parent or id(tensor) for parent, tensor in zip(origin.parents, origin.inputs)]


def _ancestry(last: Origin | None) -> list[Origin]:
    """`last` and all that it came from, in the order of computing."""
    found = {last} if last else set()
    pending = list(found)
    while pending:
        parents = {parent for parent in pending.pop().parents if parent} - found
        found |= parents
        pending += parents
    return sorted(found, key=lambda origin: origin.serial)


@register
def backward(loss: Tensor, seed: Tensor, tensors: Sequence[Tensor]) -> list[Tensor] | None:
    """The tensors' gradients, given that of `loss`. None if it depends on none of them."""
    wanted = {_key(tensor) for tensor in tensors}
    needed = set(wanted)
    path = []
    for origin in _ancestry(loss.origin):
        if needed.intersection(_input_keys(origin)):
            needed.add(origin)
            path.append(origin)
    if _key(loss) not in needed:
        return None
    grads = {_key(loss): seed}
    for origin in reversed(path):
        if origin in grads:
            incoming = grads[origin] if origin in wanted else grads.pop(origin)
            for key, part in _input_gradients(origin, incoming, needed):
                grads[key] = grads[key] + part if key in grads else part
    return [
        grads[_key(t)] if _key(t) in grads else call("full", t.shape, 0, t.dtype) for t in tensors
    ]


def _input_gradients(
    origin: Origin, incoming: Tensor, needed: set[Origin | int]
) -> Iterable[tuple[Origin | int, Tensor]]:
    if origin.versions != [executor().version(tensor) for tensor in origin.inputs]:
        raise UsageError(
            "a tensor was assigned after the loss was computed from it: "
            "call dl.grad before update() or assign()"
        )
    keys = _input_keys(origin)
    indices = tuple([index for index, key in enumerate(keys) if key in needed])
    parts = origin.op.gradients(indices, incoming, origin.inputs, origin.outputs)
    for index, part in zip(indices, parts):
        if part is not None:
            yield keys[index], call("astype", part, origin.inputs[index].dtype)
