"""Layers for sequences: embeddings, and recurrent nets unrolled over time."""

from collections.abc import Callable, Sequence
from typing import Any

from dlcore.core import context, faults
from dlcore.core.autograd import with_gradient
from dlcore.core.checks import check_counts, check_numbers
from dlcore.core.composite import composite
from dlcore.core.errors import InputError
from dlcore.core.tensor import Tensor, apply
from dlcore.nn.activations import dropout
from dlcore.nn.module import Module
from dlcore.nn.weights import filled, normal
from dlcore.ops.matmul import MatMul, as_floats
from dlcore.ops.pointwise import relu, sigmoid, tanh, where, zeros
from dlcore.ops.shape import Take, concatenate, stack

# A cell maps (its gates' inputs, [its memory, if it has one]) to (output, memory, way back).
# The way back maps the gradients of the output and the memory to those of the cell's arguments.
Back = Callable[[Tensor, list[Tensor]], tuple[Tensor, list[Tensor]]]
Cell = Callable[[Tensor, list[Tensor]], tuple[Tensor, list[Tensor], Back]]


class Embedding(Module):
    """Integers (...) -> their rows of the weight, (..., embedding_dim).

    The row `padding_idx` starts at zero and gets no gradient.
    """

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None
    ) -> None:
        check_counts(num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.weight = normal((num_embeddings, embedding_dim), 1)
        if padding_idx is not None:
            check_counts(-num_embeddings, padding_idx=padding_idx)
            if padding_idx >= num_embeddings:
                raise InputError(f"padding_idx must be below {num_embeddings}, got {padding_idx}")
            padding_idx %= num_embeddings
            rows = self.weight.numpy()
            rows[padding_idx] = 0
            self.weight.assign(rows)
        self.padding_idx = padding_idx

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype.kind not in "iu":
            raise InputError(f"Embedding takes integers, not {x.dtype}: use .astype('int32')")
        faults.check_range(x, 0, self.num_embeddings, faults.BAD_INDEX)
        x = x.astype("int32")
        rows = apply(Take(), self.weight, x)
        if self.padding_idx is None:
            return rows
        return where((x == self.padding_idx)[..., None], rows.detach(), rows)


def _tanh_cell(gates: Tensor, memory: list[Tensor]) -> tuple[Tensor, list[Tensor], Back]:
    h = tanh(gates)
    return h, [], lambda grad, _: (grad * (1 - h * h), [])


def _relu_cell(gates: Tensor, memory: list[Tensor]) -> tuple[Tensor, list[Tensor], Back]:
    h = relu(gates)
    return h, [], lambda grad, _: (where(h > 0, grad, 0), [])


@composite
def _lstm_forward(gates: Tensor, before: Tensor) -> tuple[Tensor, ...]:
    i, f, g, o = (gates.reshape(len(gates), 4, -1)[:, number] for number in range(4))
    i, f, g, o = sigmoid(i), sigmoid(f), tanh(g), sigmoid(o)
    c = f * before + i * g
    shown = tanh(c)
    return o * shown, c, i, f, g, o, shown


@composite
def _lstm_backward(dh: Tensor, dc: Tensor, before: Tensor, *kept: Tensor) -> tuple[Tensor, Tensor]:
    i, f, g, o, shown = kept
    dc = dc + dh * o * (1 - shown * shown)
    di, df = dc * g * i * (1 - i), dc * before * f * (1 - f)
    dg, do = dc * i * (1 - g * g), dh * shown * o * (1 - o)
    earlier = dc * f
    return concatenate([di, df, dg, do], 1), earlier


def _lstm_cell(gates: Tensor, memory: list[Tensor]) -> tuple[Tensor, list[Tensor], Back]:
    h, c, *kept = _lstm_forward(gates, *memory)

    def back(dh: Tensor, later: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        of_gates, of_memory = _lstm_backward(dh, *later, *memory, *kept)
        return of_gates, [of_memory]

    return h, [c], back


def _unroll(
    cell: Cell, inputs: Tensor, weight: Tensor, state: Sequence[Tensor], order: range
) -> tuple[Tensor, list[Tensor]]:
    """Run a cell over (time, batch, gates) inputs. Gives its outputs, and its last state.

    Backpropagation through time is written out, because the recorded form would make an
    input-sized gradient for each step's slice, and a weight gradient for each step.
    """
    read, written, backs = {}, {}, {}
    with context.inference():
        h, *memory = state
        for t in order:
            read[t] = h
            h, memory, backs[t] = cell(inputs[t] + h @ weight, memory)
            written[t] = h
        outputs = stack([written[t] for t in sorted(order)])

    def gradients(of_outputs: Tensor | None, of_memory: list[Tensor]) -> list[Tensor]:
        dh, of_gates = zeros(h.shape, h.dtype), {}
        for t in reversed(order):
            dh = dh if of_outputs is None else dh + of_outputs[t]
            of_gates[t], of_memory = backs[t](dh, of_memory)
            dh = apply(MatMul(transpose_b=True), of_gates[t], weight)
        all_read, all_gates = (concatenate([x[t] for t in sorted(x)]) for x in (read, of_gates))
        of_weight = apply(MatMul(transpose_a=True), all_read, all_gates)
        return [all_gates.reshape(inputs.shape), of_weight, dh, *of_memory]

    # Gradients add up, so each result can go back by itself, if the loss uses it at all.
    sources, unused = [inputs, weight, *state], [zeros(h.shape, h.dtype) for _ in memory]
    outputs = with_gradient(outputs, sources, lambda grad: gradients(grad, unused))
    memory = [with_gradient(c, sources, lambda grad: gradients(None, [grad])) for c in memory]
    return outputs, [outputs[order[-1]], *memory]


class Recurrent(Module):
    """Stacked layers in one or both directions. Weights have PyTorch's names, and are (in, out)."""

    def __init__(
        self,
        gates: int,
        input_size: int,
        hidden_size: int,
        num_layers: int,
        bias: bool,
        batch_first: bool,
        dropout: float,
        bidirectional: bool,
    ) -> None:
        check_counts(input_size=input_size, hidden_size=hidden_size, num_layers=num_layers)
        check_numbers(1, dropout=dropout)
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bias, self.batch_first = bool(bias), batch_first
        self.dropout, self.bidirectional = dropout, bidirectional
        for layer in range(num_layers):
            below = hidden_size * len(self._directions(layer)) if layer else input_size
            for name in self._directions(layer):
                for kind, rows in (("ih", below), ("hh", hidden_size)):
                    weight = normal((rows, gates * hidden_size), rows**-0.5)
                    setattr(self, f"weight_{kind}_{name}", weight)
                for kind in ("ih", "hh") if bias else ():
                    setattr(self, f"bias_{kind}_{name}", filled(gates * hidden_size))

    def _directions(self, layer: int) -> dict[str, int]:
        """The ending of each direction's weights, and its step through time."""
        return {f"l{layer}": 1} | ({f"l{layer}_reverse": -1} if self.bidirectional else {})

    def _first_state(self, given: Sequence[Any], batch: int) -> list[Tensor]:
        shape = (self.num_layers * len(self._directions(0)), batch, self.hidden_size)
        state = as_floats("the first state", *(zeros(shape) if x is None else x for x in given))
        if any(part.shape != shape for part in state):
            raise InputError(
                f"the first state must be (layers x directions, batch, hidden) = {shape}, but "
                f"got {' and '.join(str(part.shape) for part in state)}"
            )
        return state

    def _run(self, cell: Cell, x: Tensor, given: Sequence[Any]) -> tuple[Tensor, list[Tensor]]:
        if x.ndim != 3 or x.shape[2] != self.input_size:
            axes = "batch, time" if self.batch_first else "time, batch"
            raise InputError(
                f"{type(self).__name__} takes ({axes}, {self.input_size}), but got shape {x.shape}"
            )
        x = x.transpose(1, 0, 2) if self.batch_first else x
        first, own = self._first_state(given, x.shape[1]), vars(self)
        last: list[list[Tensor]] = []
        for layer in range(self.num_layers):
            x, outputs = dropout(x, self.dropout) if layer else x, []
            for name, step in self._directions(layer).items():
                inputs = x.reshape(-1, x.shape[2]) @ own[f"weight_ih_{name}"]
                if self.bias:
                    inputs = inputs + (own[f"bias_ih_{name}"] + own[f"bias_hh_{name}"])
                inputs, order = inputs.reshape(*x.shape[:2], -1), range(len(x))[::step]
                state = [part[len(last)] for part in first]
                output, state = _unroll(cell, inputs, own[f"weight_hh_{name}"], state, order)
                outputs.append(output)
                last.append(state)
            x = concatenate(outputs, 2) if self.bidirectional else outputs[0]
        x = x.transpose(1, 0, 2) if self.batch_first else x
        return x, [stack(parts) for parts in zip(*last)]


class RNN(Recurrent):
    """h = tanh(x W_ih + b_ih + h W_hh + b_hh) (Elman, 1990). Gives (outputs, h)."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise InputError(f'nonlinearity must be "tanh" or "relu", got {nonlinearity!r}')
        self.nonlinearity = nonlinearity
        sizes = input_size, hidden_size, num_layers
        super().__init__(1, *sizes, bias, batch_first, dropout, bidirectional)

    def forward(self, x: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        cell = _tanh_cell if self.nonlinearity == "tanh" else _relu_cell
        outputs, (h,) = self._run(cell, x, [hx])
        return outputs, h


class LSTM(Recurrent):
    """Long short-term memory (Hochreiter and Schmidhuber, 1997). Gives (outputs, (h, c)).

    The weights' columns are the input, forget, cell and output gates, in that order.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        sizes = input_size, hidden_size, num_layers
        super().__init__(4, *sizes, bias, batch_first, dropout, bidirectional)

    def forward(
        self, x: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise InputError("an LSTM's first state is a pair: pass (h, c)")
        outputs, (h, c) = self._run(_lstm_cell, x, hx or [None, None])
        return outputs, (h, c)


class FinalState(Module):
    """An RNN's or LSTM's result -> its top layer's last h, (batch, directions x hidden).

    With it, a `Sequential` can classify whole sequences.
    """

    def forward(self, result: tuple[Tensor, Any]) -> Tensor:
        if not isinstance(result, tuple):
            raise InputError("FinalState takes (outputs, state): put it after an RNN or LSTM")
        outputs, state = result
        h = state[0] if isinstance(state, tuple) else state
        return h[-1] if outputs.shape[2] == h.shape[2] else concatenate([h[-2], h[-1]], 1)
