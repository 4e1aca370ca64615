"""Products with a shared matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad.gradients import products
from hushgrad.gradients.factors import Dense, Outer, Product
from hushgrad.gradients.rules.registry import autocast, rule, value_of
from hushgrad.gradients.tape import Decline, Tape, Weight


def project(tape: Tape, inputs: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
    """Return `F.linear` of a physical tensor, and record the use of the weight and the bias."""
    if weight.value.ndim != 2 or inputs.ndim < 2 or not inputs.numel():
        raise Decline
    if bias is not None and bias.value.shape != weight.value.shape[:1]:
        raise Decline
    rows = autocast(inputs).flatten(0, -2)
    multiply = products.linear if tape.makes_gradients_of(weight, bias) else F.linear
    output = multiply(rows, weight.value, value_of(bias))
    record_product(tape, output, rows, weight, bias)
    return output.view(*inputs.shape[:-1], -1)


def record_product(tape: Tape, output: Tensor, inputs: Tensor, weight: Weight, bias: Weight | None) -> None:
    """Record that `output` is, or has as a term, `F.linear(inputs, weight, bias)`."""
    size = tape.size
    one_token = inputs.shape[:-1] == (size,)

    def by_token(tensor: Tensor) -> Tensor:
        return tensor.reshape(size, -1, tensor.shape[-1])

    def of_weight(gradient: Tensor, inputs: Tensor) -> Product | Outer:
        left = inputs if weight.transposed else gradient
        right = gradient if weight.transposed else inputs
        return Product(left, right) if one_token else Outer(by_token(left), by_token(right))

    def of_bias(gradient: Tensor) -> Dense:
        return Dense(by_token(gradient).sum(1, dtype=torch.float32 if gradient.dtype == torch.bfloat16 else None))

    tape.record(output, weight, of_weight, inputs, takes_bfloat16=not one_token)
    tape.record(output, bias, Dense if one_token else of_bias, takes_bfloat16=not one_token)


class Segments:
    """Rows that lie example after example, with `counts` for each. Each example may have any number, or none."""

    def __init__(self, counts: list[int], device: torch.device) -> None:
        self._counts = counts
        self._shape = len(counts), max(counts)
        self._slots = (torch.arange(max(counts)) < torch.tensor(counts)[:, None]).flatten().nonzero()[:, 0].to(device)

    def padded(self, rows: Tensor) -> Tensor:
        """Return `rows` as (examples, most rows of one, features), filled up with zeros."""
        zeros = rows.new_zeros(self._shape[0] * self._shape[1], *rows.shape[1:])
        return zeros.index_copy_(0, self._slots, rows).unflatten(0, self._shape)

    def unpadded(self, padded: Tensor) -> Tensor:
        """Return the rows that `padded` was made from."""
        return padded.flatten(0, 1).index_select(0, self._slots)

    def linear(self, tape: Tape, rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `F.linear` of `rows`: in one product, unless its shape must not depend on the other examples."""
        if not tape.fixed_shapes:
            return F.linear(rows, matrix, bias)
        return torch.cat([F.linear(own, matrix, bias) for own in rows.split(self._counts)])

    def outer(self, weight: Weight, gradient: Tensor, inputs: Tensor) -> Outer:
        """Return the per-sample gradients of `weight`, from the rows of `F.linear(inputs, weight)`."""
        factors = self.padded(gradient), self.padded(inputs)
        return Outer(*(reversed(factors) if weight.transposed else factors))


@rule(F.linear)
def linear(tape: Tape, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Run a linear layer on all the examples at once, and record the factors of its gradients."""
    return tape.batched(project(tape, tape.physical(input), tape.weight(weight), tape.optional_weight(bias)))


@rule(torch.addmm, Tensor.addmm)
def addmm(tape: Tape, input: Tensor, mat1: Tensor, mat2: Tensor) -> Tensor:
    """Treat `input + mat1 @ mat2`, which is how GPT-2 multiplies, as a linear layer."""
    return tape.batched(project(tape, tape.physical(mat1), _matrix(tape, mat2).t(), tape.weight(input)))


@rule(torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm)
def matmul(tape: Tape, input: Tensor, other: Tensor) -> Tensor:
    """Treat a product with a shared matrix, on either side, as a linear layer."""
    try:
        weight = _matrix(tape, other)
    except Decline:
        weight = _matrix(tape, input)
        columns = tape.physical(other)
        if other.ndim == 1:
            return tape.batched(project(tape, columns, weight))
        return tape.batched(project(tape, columns.mT, weight).mT.contiguous())
    return tape.batched(project(tape, tape.physical(input), weight.t()))


def _matrix(tape: Tape, tensor: Tensor) -> Weight:
    weight = tape.weight(tensor)
    if weight.value.ndim != 2:
        raise Decline
    return weight
