"""Rebuilding the input of a client with one example from its update."""

from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hushgrad.analysis.audit.harness import Rig
from hushgrad.analysis.audit.results import Reconstruction
from hushgrad.analysis.audit.units import Played
from hushgrad.analysis.audit.updates import Sender, Unsuited
from hushgrad.gradients.records import Columns, Group
from hushgrad.gradients.structure import put_together

_EXAMPLES, _ITERATIONS = 4, 120
_RATE, _SMOOTHING = 0.3, 0.05
_CANDIDATES_PER_EXAMPLE = 5
_MIN_VALUES = 3
# Below this, an attack on an update without any privacy has failed.
_MIN_CORRELATION = 0.3
_MOST_WEIGHTS = 5_000_000
_SMALLEST_PICTURE, _LARGEST_PICTURE = 4, 128


class _Attempt(NamedTuple):
    """One example's input, and what was rebuilt of it from an update without and with privacy."""

    truth: Tensor
    unprotected: Tensor
    private: Tensor
    method: str


def reconstruct(rig: Rig, sender: Sender) -> Reconstruction:
    """Rebuild a few examples from their updates.

    Raises:
        Unsuited: if that cannot be tried, or fails even without privacy. A low figure would then reassure falsely.
    """
    candidates = rig.random.permutation(len(rig.records))[: _EXAMPLES * _CANDIDATES_PER_EXAMPLE]
    attempts = list(islice(filter(None, (_attempt(rig, sender, index) for index in candidates)), _EXAMPLES))
    if not attempts:
        raise Unsuited("the examples that were tried have no gradient")
    unprotected = float(np.mean([_correlation(each.truth, each.unprotected) for each in attempts]))
    if unprotected < _MIN_CORRELATION:
        raise Unsuited(
            f"{attempts[0].method} fails on this model even without privacy, which says nothing about stronger attacks"
        )
    pictures = None
    if all(_is_picture(each.truth) for each in attempts):
        pictures = [list(map(_picture, arm)) for arm in zip(*(each[:3] for each in attempts), strict=True)]
    return Reconstruction(
        method=attempts[0].method,
        examples=len(attempts),
        unprotected=unprotected,
        private=float(np.mean([_correlation(each.truth, each.private) for each in attempts])),
        pictures=pictures,
    )


def _attempt(rig: Rig, sender: Sender, index: int) -> _Attempt | None:
    """None for an example without a gradient, such as a row without a label."""
    (example,) = Played(rig.records, rig.everyone.examples[[index]], None).groups(torch.arange(1))
    # Kept as it was read, since a data set may augment it anew each time.
    client = Columns(example.batch(torch.device("cpu")))
    updates = [sender.send(client, protect) for protect in (None, "client")]
    if not any(values.any() for values in updates[0].values()):
        return None
    features = _first_layer_input(rig, sender, example)
    if features is None:
        field = _input_field(example)
        truth = example.columns[field][0]
        rebuilt = [_matched(rig, sender, update, example, field) for update in updates]
        method = "gradient matching"
    else:
        fields = (column[0] for column in example.columns if isinstance(column, Tensor))
        raw = next((f for f in fields if torch.equal(f.flatten().to(features), features)), None)
        truth = features if raw is None else raw
        rebuilt = [_solved(*islice(update.values(), 2)) for update in updates]
        method = "solving the first linear layer" + (" for the encoded features" if raw is None else "")
    true, unprotected, private = (
        values.detach().cpu().double().nan_to_num(0, 0, 0).reshape(truth.shape) for values in (truth, *rebuilt)
    )
    return _Attempt(true, unprotected, private, method)


def _input_field(group: Group) -> int:
    sizes = [c.numel() if isinstance(c, Tensor) and c.is_floating_point() else 0 for c in group.columns]
    if max(sizes) < _MIN_VALUES:
        raise Unsuited("the records have no input of three or more real numbers")
    return int(np.argmax(sizes))


def _first_layer_input(rig: Rig, sender: Sender, example: Group) -> Tensor | None:
    """The one vector that enters the first trained layer, if that layer is linear and has a trained bias.

    For a table this is the row's encoding, from which its categories and numbers can be read.
    """
    first_two = list(map(id, islice(sender.parameters.values(), 2)))
    linear = (module for module in sender.model.modules() if isinstance(module, nn.Linear))
    layer = next((module for module in linear if [id(module.weight), id(module.bias)] == first_two), None)
    if layer is None or layer.in_features < _MIN_VALUES:
        return None
    inputs: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments)), torch.no_grad():
        rig.task.loss(sender.model, example.batch(layer.weight.device))
    return inputs[0].flatten() if [each.numel() for each in inputs] == [layer.in_features] else None


def _solved(weight: Tensor, bias: Tensor) -> Tensor:
    """Each row of the weight's gradient is the input, times that row's gradient of the bias."""
    return bias.double() @ weight.double() / bias.double().square().sum()


def _matched(rig: Rig, sender: Sender, update: dict[str, Tensor], example: Group, field: int) -> Tensor:
    """Search for an input whose gradient points as the update does (Geiping et al., 2020), given the other fields."""
    target, parameters = torch.cat([values.flatten() for values in update.values()]), list(sender.parameters.values())
    if len(target) > _MOST_WEIGHTS:
        raise Unsuited(f"gradient matching is tried on up to {_MOST_WEIGHTS:,} weights")
    fields = [column.to(target.device) if isinstance(column, Tensor) else column for column in example.columns]
    guess = fields[field] = (0.1 * torch.randn_like(fields[field])).requires_grad_()
    optimizer = torch.optim.Adam([guess], _RATE)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _ITERATIONS)
    for _ in range(_ITERATIONS):
        try:
            loss = rig.task.loss(sender.model, put_together(example.structure, iter(fields))).sum()
            gradients = torch.autograd.grad(loss, parameters, create_graph=True, materialize_grads=True)
            apart = 1 - F.cosine_similarity(torch.cat([values.flatten() for values in gradients]), target, 0)
            if _is_picture(guess[0]):
                apart = apart + _SMOOTHING * (guess.diff(dim=-1).abs().mean() + guess.diff(dim=-2).abs().mean())
            (guess.grad,) = torch.autograd.grad(apart, guess)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise Unsuited(f"the gradient cannot be differentiated by the input ({reason:.120})") from error
        optimizer.step()
        decay.step()
    return guess


def _correlation(one: Tensor, other: Tensor) -> float:
    return float(torch.corrcoef(torch.stack([one.flatten(), other.flatten()]))[0, 1].nan_to_num(0))


def _is_picture(values: Tensor) -> bool:
    return values.ndim == 3 and len(values) in (1, 3) and min(values.shape[1:]) >= _SMALLEST_PICTURE


def _picture(values: Tensor) -> np.ndarray:
    """(height, width, 3) from 0 to 1, at full contrast."""
    sides = [min(side, _LARGEST_PICTURE) for side in values.shape[1:]]
    pixels = F.adaptive_avg_pool2d(values, (sides[0], sides[1])).expand(3, -1, -1).permute(1, 2, 0).numpy()
    low, high = np.quantile(pixels, [0.01, 0.99])
    return np.clip((pixels - low) / (high - low or 1), 0, 1)
