"""Rebuilding the input of a client with one example from its update."""

from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad.analysis.auditing.cast import Played
from hushgrad.analysis.auditing.results import Reconstruction
from hushgrad.analysis.auditing.rig import Rig
from hushgrad.analysis.auditing.updates import Sender, Unsuited
from hushgrad.gradients.records import Columns, Group
from hushgrad.gradients.structure import put_together

_EXAMPLES, _ITERATIONS = 4, 120
_RATE, _SMOOTHING = 0.3, 0.05
_MOST_WEIGHTS = 5_000_000
_SMALLEST_PICTURE, _LARGEST_PICTURE = 4, 128


def reconstruct(rig: Rig, sender: Sender) -> Reconstruction:
    rows: list[list[Tensor]] = []
    for place in rig.random.choice(len(rig.records), _EXAMPLES, replace=False):
        (read,) = Played(rig.records, rig.everyone.examples[[place]], None).groups(torch.arange(1))
        field = _input_field(read)
        # Kept as it was read, since a data set may augment it anew each time.
        truth, client = read.columns[field], Columns(read.batch(torch.device("cpu")))
        layer = _first_linear(sender, truth.numel())
        updates = (sender.send(client, protect) for protect in (None, "client"))
        rebuilt = [
            _matched(rig, sender, update, read, field) if layer is None else _solved(*(update[n] for n in layer))
            for update in updates
        ]
        finite = (values.detach().cpu().double().nan_to_num(0, 0, 0) for values in (truth, *rebuilt))
        rows.append([values.reshape(truth.shape[1:]) for values in finite])
    unprotected, private = (float(np.mean([_correlation(row[0], row[arm]) for row in rows])) for arm in (1, 2))
    shown = all(_is_picture(row[0]) for row in rows)
    return Reconstruction(
        method="gradient matching" if layer is None else "solving the first linear layer",
        examples=len(rows),
        unprotected=unprotected,
        private=private,
        pictures=[list(map(_picture, arm)) for arm in zip(*rows, strict=True)] if shown else None,
    )


def _input_field(group: Group) -> int:
    sizes = [c.numel() if isinstance(c, Tensor) and c.is_floating_point() else 0 for c in group.columns]
    if max(sizes) < 3:
        raise Unsuited("the records have no input of three or more real numbers")
    return int(np.argmax(sizes))


def _first_linear(sender: Sender, inputs: int) -> tuple[str, str] | None:
    """The names of the first weight and bias, if they look like a linear layer on the whole input."""
    for (weight, matrix), (bias, vector) in list(pairwise(sender.parameters.items()))[:1]:
        if matrix.shape[1:] == (inputs,) and vector.shape == matrix.shape[:1]:
            return weight, bias
    return None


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
