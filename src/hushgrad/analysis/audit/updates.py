"""One client's update as a server receives it, with no protection or with the whole budget spent on it."""

from functools import partial

import torch
from torch import Tensor
from torch.optim import SGD

from hushgrad.accounting import analytic
from hushgrad.analysis.audit.harness import NO_NOISE, Rig
from hushgrad.federated.local import LocalTraining
from hushgrad.federated.training import FederatedTraining
from hushgrad.gradients.bounds import LARGEST_LIMIT
from hushgrad.gradients.records import Records

_LARGEST_EPSILON = 1e6


class Unsuited(Exception):
    """A demonstration cannot be made on this task, and why."""


class Sender:
    """Sends updates of one step on all of a client's data, from a new model that stays as it is."""

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self.model, _ = rig.task.build(rig.device)
        self.parameters = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        # Dropout would hide from the server what a client need not use.
        self.model.eval()
        epsilon = min(rig.guarantee.epsilon, _LARGEST_EPSILON)
        self._multiplier = 1 / analytic.shift_for(epsilon, rig.guarantee.delta)

    def send(self, data: Records, protect: str | None, *, noise: bool = True) -> dict[str, Tensor]:
        """`protect` is "client", "record", or None for neither clipping nor noise."""
        FederatedTraining(
            self.model,
            [data],
            self._rig.task.loss,
            protect=protect or "client",
            trust="local",
            noise_multiplier=self._multiplier if protect and noise else NO_NOISE,
            rounds=1,
            local=LocalTraining(steps=1, batch_size=len(data)),
            clip=self._rig.policy.sensitivity if protect else LARGEST_LIMIT,
            client_optimizer=partial(SGD, lr=1.0),
            server_optimizer=partial(SGD, lr=0.0),
            insecure_seed=self._rig.seed(),
        ).fit(progress=False)
        return {name: torch.zeros_like(p) if p.grad is None else p.grad.clone() for name, p in self.parameters.items()}
