"""Noticing a loss that compares the examples of a batch, such as a Cox, contrastive or ranking loss.

The engine scores every example alone, where such a term has nothing to compare. All examples here are made up.
"""

import math
import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hushgrad.data.records import Group
from hushgrad.errors import ModelError, UtilityWarning
from hushgrad.gradients import made_up
from hushgrad.gradients.internals import TorchFunction
from hushgrad.gradients.passes import Passes, averaging
from hushgrad.gradients.state import ModelState
from hushgrad.gradients.stateful_losses import try_gradient

_BATCH_SIZE = 8
# These batches are not split into microbatches, so a larger model gets only two examples.
_LARGE_MODEL = 20_000_000
# Relative to a gradient's norm, a smaller difference may be rounding.
_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 5e-2
_REMEDY = (
    "Every example is scored alone, so a loss that compares the examples of a batch, as a Cox, contrastive or ranking "
    "loss does, has nothing to compare. Use a loss of one example, such as a discrete-time hazard or a classification "
    "loss, or put what is to be compared into one record."
)

Gradient = dict[str, Tensor]


class _PrecisionWatch(TorchFunctionMode):
    """Notes whether any operation gives a result in half precision."""

    saw_half = False

    def __torch_function__(
        self, func: TorchFunction, types: Collection[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.saw_half |= isinstance(result, Tensor) and result.dtype in (torch.float16, torch.bfloat16)
        return result


def check_loss_is_per_example(passes: Passes, state: ModelState, template: Group) -> None:
    """Refuse a loss that learns nothing from an example alone, and warn of one that has a term across examples."""
    if not any(isinstance(column, Tensor) and column.numel() for column in template.columns):
        return
    size = 2 if sum(parameter.numel() for parameter in passes.model.parameters()) > _LARGE_MODEL else _BATCH_SIZE

    def gradient(group: Group) -> Gradient | None:
        found = try_gradient(averaging(passes, len(group)), state, group)
        return None if found is None else {name: values for name, values in found.items() if name}

    for with_zeros in (True, False):
        batch = made_up.varied(template, size, seed=0, with_zeros=with_zeros)
        other = made_up.varied(template, size, seed=1, with_zeros=with_zeros)
        with _PrecisionWatch() as watch:
            base = gradient(batch)
        if base is not None:
            break
    else:
        return
    tolerance = _HALF_PRECISION_TOLERANCE if watch.saw_half else _TOLERANCE
    if _learns_only_from_batches(gradient, base, batch, other, tolerance):
        raise ModelError(f"The loss's gradient for a single example does not depend on that example. {_REMEDY}")
    if _halves_interact(gradient, base, batch, other, tolerance):
        message = f"A term of the loss combines several examples, and will not train the model as written. {_REMEDY}"
        warnings.warn(message, UtilityWarning, stacklevel=5)


def _learns_only_from_batches(
    gradient: Callable[[Group], Gradient | None], base: Gradient, batch: Group, other: Group, tolerance: float
) -> bool:
    """Return whether two batches have different gradients, although all their examples have the same one when alone."""
    first = None
    spread = 0.0
    for example in (group[row : row + 1] for row in range(len(batch)) for group in (batch, other)):
        if (alone := gradient(example)) is not None:
            first = alone if first is None else first
            spread = max(spread, _norm(plus=[alone], minus=[first]))
            if spread > _TOLERANCE * _norm(plus=[base]):
                return False
    changed = gradient(other)
    return changed is not None and _norm(plus=[base], minus=[changed]) > 10 * tolerance * _norm(plus=[base])


def _halves_interact(
    gradient: Callable[[Group], Gradient | None], base: Gradient, batch: Group, other: Group, tolerance: float
) -> bool:
    """Return whether changing the inputs of both halves of a batch does more than the two changes do separately.

    All four batches have one shape, and so the same dropout. They also have the same labels and counts of tokens, so
    any weighted mean of the examples' losses is additive here, with or without a penalty on the weights.
    """
    in_first_half = torch.arange(len(batch)) < len(batch) // 2
    first = gradient(_with_other_inputs(batch, other, in_first_half))
    second = gradient(_with_other_inputs(batch, other, ~in_first_half))
    both = gradient(_with_other_inputs(batch, other, torch.ones_like(in_first_half)))
    if first is None or second is None or both is None:
        return False
    size = max(_norm(plus=[each]) for each in (base, first, second, both))
    return _norm(plus=[base, both], minus=[first, second]) > tolerance * size


def _with_other_inputs(batch: Group, other: Group, rows: Tensor) -> Group:
    widest = made_up.widest_field(batch)
    shape = batch.columns[widest].shape
    changes: dict[int, object] = {}
    if shape[1:].numel() < 4:
        changes[widest] = column = batch.columns[widest].clone()
        column[rows] = other.columns[widest][rows]
        return made_up.with_fields(batch, changes)
    for index, field in enumerate(batch.columns):
        if isinstance(field, Tensor) and field.shape == shape:
            # The ends stay, as a language model's loss leaves out the first or last token.
            changes[index] = column = field.clone()
            inner = column.view(len(column), -1)[:, 1:-1]
            inner[rows] = inner[rows].roll(max(1, inner.shape[1] // 2), 1)
    return made_up.with_fields(batch, changes)


def _norm(plus: list[Gradient], minus: list[Gradient] | None = None) -> float:
    """Return the L2 norm of a signed sum of gradients. A parameter that one of them lacks counts as zero there."""
    norms = []
    for name in {name for each in (*plus, *(minus or ())) for name in each}:
        total = sum(each.get(name, 0) for each in plus) - sum(each.get(name, 0) for each in minus or ())
        norms.append(float(torch.as_tensor(total).norm()))
    return math.hypot(*norms)
