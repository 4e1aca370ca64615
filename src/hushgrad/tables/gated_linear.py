"""The wide part of the "interactions" model as one operation, with a rule for its per-sample gradients.

Written as a product and two linear layers, it costs the engine three times as many passes over a batch's features,
which is most of a step on a large table.
"""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from hushgrad.gradients.factors import Dense, Outer, Product
from hushgrad.gradients.rules.registry import autocast, rule
from hushgrad.gradients.tape import Decline, Tape


def gated_linear(
    features: Tensor, gates: Tensor, weights: list[Tensor], column_of_feature: Tensor, widths: Sequence[int]
) -> Tensor:
    """Multiply each feature by its column's gate, and return the products with all the `weights`, side by side.

    Args:
        features: Of shape (rows, features), column after column. They may be overwritten.
        gates: One value for each column.
        weights: Matrices of shape (outputs, features).
        column_of_feature: For each feature, the index of its column.
        widths: How many features each column has.
    """
    operands = (features, gates, *weights)
    if has_torch_function(operands):
        return handle_torch_function(gated_linear, operands, features, gates, weights, column_of_feature, widths)
    return F.linear(features, torch.cat(weights) * gates.index_select(0, column_of_feature))


@rule(gated_linear)
def _gated_linear(
    tape: Tape, features: Tensor, gates: Tensor, weights: list[Tensor], column_of_feature: Tensor, widths: Sequence[int]
) -> Tensor:
    inputs = tape.physical(features)
    shared_gates = tape.weight(gates)
    matrices = [tape.weight(weight) for weight in weights]
    if not inputs.numel() or autocast(inputs) is not inputs or any(matrix.transposed for matrix in matrices):
        raise Decline
    if shared_gates.block is None or inputs.requires_grad or not tape.makes_gradients_of(*matrices):
        raise Decline  # Only the gates tie the output to autograd.
    rows = inputs.flatten(0, -2)
    joined = torch.cat([matrix.value.detach() for matrix in matrices])
    # With the rows last, the sums over the other two dimensions are quick.
    by_column = rows.new_empty(len(widths), len(joined), len(rows))
    columns = zip(joined.split_with_sizes(widths, 1), rows.t().split_with_sizes(widths), by_column, strict=True)
    for weight, values, product in columns:
        torch.mm(weight, values, out=product)
    output = (shared_gates.value[None] @ by_column.flatten(1)).view(len(joined), -1).t().contiguous()
    gate_of_feature = shared_gates.value.detach().index_select(0, tape.weight(column_of_feature).value)
    gated = rows.mul_(gate_of_feature) if rows.is_contiguous() else rows * gate_of_feature

    def by_example(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (tape.size, -1))

    def of_matrix(outputs: slice, gradient: Tensor, gated: Tensor) -> Product | Outer:
        left = gradient[:, outputs]
        return Product(left, gated) if len(gated) == tape.size else Outer(by_example(left), by_example(gated))

    def of_gates(gradient: Tensor, by_column: Tensor) -> Dense:
        sums = by_column.new_zeros(len(widths), len(gradient))
        for products, of_output in zip(by_column.unbind(1), gradient.t().contiguous(), strict=True):
            sums.addcmul_(products, of_output)
        by_row = sums.t().contiguous()
        return Dense(by_row if len(by_row) == tape.size else by_example(by_row).sum(1))

    start = 0
    for matrix in matrices:
        stop = start + len(matrix.value)
        tape.record(output, matrix, partial(of_matrix, slice(start, stop)), gated)
        start = stop
    tape.record(output, shared_gates, of_gates, by_column)
    return tape.batched(output.view(*inputs.shape[:-1], -1))
