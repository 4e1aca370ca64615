"""The queries that a run makes on all the data, before its first step and with its last."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hushgrad.accounting import Reserve
from hushgrad.errors import ModelError
from hushgrad.mechanism.queries import Queries
from hushgrad.training import checkpoint

Finish = Callable[[Queries, nn.Module], dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Queried:
    """What a task adds to a run.

    Attributes:
        reserves: what the plan sets aside.
        learned: what preprocessing found, which checkpoints keep.
        finish: asks about the trained model, and returns what JSON can hold.
    """

    reserves: tuple[Reserve, ...] = ()
    learned: dict[str, Any] | None = None
    finish: Finish | None = None

    def settings(self) -> dict[str, Any]:
        """A checkpoint can go on only with the encoding that its weights were trained on."""
        return (
            {} if self.learned is None else {"the hash of what preprocessing learned": checkpoint.digest(self.learned)}
        )


def finishing(finish: Finish, queries: Queries, model: nn.Module) -> dict[str, Any]:
    # A module that remembers its inputs must not carry them into the release.
    twin = copy.deepcopy(model).eval()
    with torch.no_grad():
        found = finish(queries, twin)
    try:
        return json.loads(json.dumps(dict(found), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ModelError(f"finish must return a dict that JSON can hold: {error}.") from error
