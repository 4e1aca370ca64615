"""Recurrent layers, unrolled so that each weight is one product over all time steps."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad.gradients import products
from hushgrad.gradients.rules.linear import project, record_product
from hushgrad.gradients.rules.registry import rule
from hushgrad.gradients.tape import Decline, Tape, Weight

State = tuple[Tensor, ...]
# From the input's and the hidden state's terms, and the state, to the next state.
Cell = Callable[[Tensor, Tensor, State], State]


def _lstm(fed: Tensor, recurrent: Tensor, state: State) -> State:
    gates = fed + recurrent
    admit, keep, _, show = gates.sigmoid().chunk(4, 1)
    memory = torch.addcmul(keep * state[1], admit, gates.chunk(4, 1)[2].tanh())
    return show * memory.tanh(), memory


def _gru(fed: Tensor, recurrent: Tensor, state: State) -> State:
    sizes = [2 * state[0].shape[1], state[0].shape[1]]
    (fed_gates, fed_new) = fed.split(sizes, 1)
    (gates, new) = recurrent.split(sizes, 1)
    reset, keep = (fed_gates + gates).sigmoid().chunk(2, 1)
    candidate = torch.addcmul(fed_new, reset, new).tanh()
    return (torch.addcmul(candidate, keep, state[0] - candidate),)


class _StepwiseProduct:
    """A product made at every time step, and recorded once.

    A term is added to each step's product. The gradient of those terms is that of the products.
    """

    def __init__(self, tape: Tape, weight: Weight, bias: Weight | None, rows: int, steps: int) -> None:
        self._tape = tape
        self._weight = weight
        self._bias = bias
        term = weight.value.new_zeros(len(weight.value), requires_grad=True) if bias is None else bias.value
        if not term.requires_grad:
            term = term.detach().requires_grad_()
        self._terms = term.expand(rows, steps, -1)
        self._each = self._terms.unbind(1)
        self._matrix = weight.value.t()
        is_large = products.prefers_onednn(weight.value, rows * weight.value.numel())
        self._is_fast = is_large and tape.makes_gradients_of(weight)
        self._inputs: dict[int, Tensor] = {}

    def __call__(self, step: int, inputs: Tensor) -> Tensor:
        self._inputs[step] = inputs.detach()
        if self._is_fast:
            return products.linear(inputs, self._weight.value, None).add_(self._each[step])
        return torch.addmm(self._each[step], inputs, self._matrix)

    def record(self) -> None:
        inputs = torch.stack([self._inputs[step] for step in sorted(self._inputs)], 1)
        record_product(self._tape, self._terms, inputs, self._weight, self._bias)


def _sweep(
    tape: Tape,
    cell: Cell,
    inputs: Tensor,
    state: State,
    weights: list[Weight],
    *,
    biased: bool,
    backwards: bool,
    present: Tensor | None,
) -> tuple[Tensor, State]:
    """Run one direction of one layer, over inputs of shape (rows, steps, features).

    A row keeps its state through the steps that are not `present`, which has shape (rows, steps, 1).
    """
    input_weight, hidden_weight, *rest = weights
    input_bias = rest.pop(0) if biased else None
    hidden_bias = rest.pop(0) if biased else None
    rows, steps = inputs.shape[:2]
    fed = project(tape, inputs, input_weight, input_bias).unbind(1)
    recurrence = _StepwiseProduct(tape, hidden_weight, hidden_bias, rows, steps)
    projections = [_StepwiseProduct(tape, weight, None, rows, steps) for weight in rest]
    outputs = []
    for step in reversed(range(steps)) if backwards else range(steps):
        before = state
        state = cell(fed[step], recurrence(step, state[0]), state)
        for projection in projections:
            state = (projection(step, state[0]), *state[1:])
        if present is not None:
            state = tuple(torch.where(present[:, step], new, old) for new, old in zip(state, before, strict=True))
        outputs.append(state[0])
    for product in (recurrence, *projections):
        product.record()
    return torch.stack(outputs[::-1] if backwards else outputs, 1), state


def unrolled(
    cell: Cell,
    tape: Tape,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: Any,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    *,
    present: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Run a recurrent layer of any depth. `present` marks the steps of each example that are not padding."""
    if not isinstance(has_biases, bool):
        raise Decline  # A packed sequence, whose arguments come in another order.
    weights = iter([tape.weight(tensor) for tensor in params])
    directions = 2 if bidirectional else 1
    each = len(params) // (num_layers * directions)
    values = tape.physical(input)
    values = (values if batch_first else values.transpose(1, 2)).flatten(0, 1)
    parts = [tape.physical(h).transpose(0, 1).flatten(1, 2) for h in ([hx] if isinstance(hx, Tensor) else hx)]
    starts = zip(*parts, strict=True)
    ends = []
    for layer in range(num_layers):
        if layer:
            values = F.dropout(values, dropout, train)
        outputs = []
        for direction in range(directions):
            own = list(islice(weights, each))
            backwards = direction == 1
            start = next(starts)
            output, end = _sweep(
                tape, cell, values, start, own, biased=has_biases, backwards=backwards, present=present
            )
            outputs.append(output)
            ends.append(end)
        values = torch.cat(outputs, 2) if bidirectional else outputs[0]
    values = values.unflatten(0, (tape.size, -1))
    finals = [torch.stack([h.unflatten(0, (tape.size, -1)) for h in part], 1) for part in zip(*ends, strict=True)]
    return tuple(map(tape.batched, [values if batch_first else values.transpose(1, 2).contiguous(), *finals]))


def _single_step(
    cell: Cell,
    tape: Tape,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor | State:
    state = tuple(tape.physical(h).flatten(0, 1) for h in ([hx] if isinstance(hx, Tensor) else hx))
    fed = project(tape, tape.physical(input).flatten(0, 1), tape.weight(w_ih), tape.optional_weight(b_ih))
    state = cell(fed, project(tape, state[0], tape.weight(w_hh), tape.optional_weight(b_hh)), state)
    state = tuple(tape.batched(h.unflatten(0, (tape.size, -1))) for h in state)
    return state[0] if isinstance(hx, Tensor) else state


CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda fed, recurrent, _: ((fed + recurrent).tanh(),),
    "rnn_relu": lambda fed, recurrent, _: ((fed + recurrent).relu(),),
}
for _name, _cell in CELLS.items():
    rule(getattr(torch, _name))(partial(unrolled, _cell))
    rule(getattr(torch, f"{_name}_cell"))(partial(_single_step, _cell))
