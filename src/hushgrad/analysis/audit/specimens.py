"""A few of the task's records whose gradient is finite, tried outside the code that is audited."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from hushgrad.errors import DataError
from hushgrad.gradients.passes import Loss
from hushgrad.gradients.records import Records
from hushgrad.gradients.state import ModelState
from hushgrad.randomness.generators import PYTHON_GENERATORS, position, torch_generators

_WANTED, _MOST_TRIED = 8, 1000


class Specimens(NamedTuple):
    rows: list[int]
    """From the shortest gradient to the longest."""
    random: bool
    """Whether reading or scoring them drew from a generator, as dropout and augmentation do."""


@torch.enable_grad()
def find_specimens(model: nn.Module, loss: Loss, records: Records, random: np.random.Generator) -> Specimens:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    device = trained[0].device
    generators = [*torch_generators(device), *PYTHON_GENERATORS, *records.generators()]
    generators += ModelState(model, loss).generators
    before, lengths = list(map(position, generators)), {}
    tried = random.choice(len(records), min(len(records), _MOST_TRIED), replace=False).tolist()
    for row in tried:
        (group,) = records.groups(torch.tensor([row]))
        value = loss(model, group.batch(device)).sum()
        parts = torch.autograd.grad(value, trained, allow_unused=True) if value.requires_grad else ()
        length = math.hypot(*(part.to_dense().float().norm().item() for part in parts if part is not None))
        if value.isfinite() and math.isfinite(length):
            lengths[row] = length
        if len(lengths) == _WANTED:
            break
    if not lengths:
        raise DataError(
            f"An audit needs a record whose loss and gradient are finite, but none of the {len(tried):,} that it tried "
            "has them. Look for missing values in the data."
        )
    return Specimens(sorted(lengths, key=lengths.__getitem__), before != list(map(position, generators)))
