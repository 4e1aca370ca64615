"""The noise that clients add themselves, where the server is not trusted."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from hushgrad.accounting import Event, Laplace
from hushgrad.aliases import StateDict
from hushgrad.devices import in_float64
from hushgrad.errors import BudgetExceeded
from hushgrad.gradients import GradientSum
from hushgrad.gradients.bounds import ClipPolicy, FlatClip, checked_limit
from hushgrad.mechanism.clipping import QuantileEstimator, check_clipped, noised_parts
from hushgrad.mechanism.noise import noise_of
from hushgrad.mechanism.noise_share import NoiseShare
from hushgrad.randomness import Keystream


class UpdateMechanism(ABC):
    """Noises whole updates, one client's at a time, and counts each client's against the steps of `event`."""

    def __init__(self, event: Event, policy: ClipPolicy, clients: int) -> None:
        self._event = event
        self._policy = policy
        # The updates that each client has released, or may have.
        self._joined = np.zeros(clients, np.int32)

    def clip_for(self, proposed_norm: float | None) -> ClipPolicy:
        """How the coming updates must be clipped. Only an adaptive policy takes the server's proposal."""
        return self._policy

    def privatize(self, client: int, clipped: GradientSum, weight: float, round_index: int) -> tuple[Tensor, float]:
        """Charge `client` one round, and noise `clipped`, which holds its update alone, times `weight` (at most 1).

        Returns the update as it may leave the client, and its noised vote on an adaptive clipping norm, or 0.
        """
        if len(clipped.unordered_norms()) > 1:
            raise RuntimeError("The sum holds more than one client's update.")
        check_clipped(clipped, self._clip.sensitivity)
        if not self.has_budget(client):
            raise BudgetExceeded(f"Client {client} has joined all {self._event.steps} rounds that were accounted for.")
        self._joined[client] += 1
        return self._noised(clipped, min(1.0, max(0.0, weight)), round_index)

    def has_budget(self, client: int) -> bool:
        """Return whether `client` may join another round."""
        return bool(self._joined[client] < self._event.steps)

    @property
    def exhausted(self) -> bool:
        """Whether every client has used all its participations."""
        return bool(self._joined.min() >= self._event.steps)

    def forfeit(self, clients: np.ndarray) -> None:
        """Count a round against each of `clients`, who may have joined it elsewhere."""
        self._joined[clients] += 1

    def state_dict(self) -> StateDict:
        """Return how many rounds each client has joined."""
        return {"joined": torch.from_numpy(self._joined)}

    def load_state_dict(self, state: StateDict) -> None:
        """Go on from a `state_dict`. No count is ever lowered."""
        self._joined = np.maximum(self._joined, state["joined"].numpy())

    @property
    def _clip(self) -> ClipPolicy:
        return self._policy

    @abstractmethod
    def _noised(self, clipped: GradientSum, weight: float, round_index: int) -> tuple[Tensor, float]: ...


class LocalUpdateMechanism(UpdateMechanism):
    """Adds all the noise of `event` to each update.

    `estimator` holds the clipping norm of an adaptive `policy`. Any value costs the same, as noise is scaled to it.
    """

    def __init__(
        self,
        event: Event,
        policy: ClipPolicy,
        estimator: QuantileEstimator | None,
        *,
        clients: int,
        insecure_seed: int | None,
    ) -> None:
        super().__init__(event, policy, clients)
        self._estimator = estimator
        self._laplace = isinstance(event.noise, Laplace)
        self._noise = noise_of(event, Keystream(insecure_seed, "noise"))

    def clip_for(self, proposed_norm: float | None) -> ClipPolicy:
        if self._estimator is not None:
            self._estimator.value = checked_limit("threshold", proposed_norm)
        return self._clip

    @property
    def _clip(self) -> ClipPolicy:
        return self._policy if self._estimator is None else FlatClip(self._estimator.value)

    def _noised(self, clipped: GradientSum, weight: float, round_index: int) -> tuple[Tensor, float]:
        policy = self._clip
        if self._laplace:
            # An L2 norm is never above the L1 norm, so the clipping so far took nothing that this would have left.
            update = in_float64(clipped.flat)
            update.mul_((policy.sensitivity / update.abs().sum()).clamp_max_(1) * weight)
            self._noise.add_to(update)
            return clipped.flat.copy_(update.to(clipped.flat.dtype)), 0.0
        if weight < 1:
            clipped.flat.mul_(weight)
        vote = 0.0
        left_for_update = 1.0
        if self._estimator is not None:
            query = self._estimator.query(clipped.unordered_norms())
            self._noise.add_to(query.values, sensitivity=query.sensitivity)
            vote = query.values.item()
            left_for_update = math.sqrt(1 - query.fraction)
        for part, sensitivity in noised_parts(clipped, policy):
            self._noise.add_to(part, sensitivity=sensitivity / left_for_update)
        return clipped.flat, vote


class SharedUpdateMechanism(UpdateMechanism):
    """Adds one `share` of the noise of `event` to each update. The result is integers, for secure aggregation only."""

    def __init__(self, event: Event, policy: ClipPolicy, share: NoiseShare, *, clients: int) -> None:
        super().__init__(event, policy, clients)
        self._share = share

    def _noised(self, clipped: GradientSum, weight: float, round_index: int) -> tuple[Tensor, float]:
        clipped.flat.mul_(weight)
        return torch.from_numpy(self._share.encode(clipped, self._share.rotation(round_index))), 0.0


def relative_noise(policy: ClipPolicy, estimator: QuantileEstimator | None, parameters: Mapping[str, Tensor]) -> float:
    """Return the root mean square of Gaussian noise over the coordinates, at a multiplier and clipping norm of 1."""
    if estimator is not None:
        return 1 / math.sqrt(1 - estimator.fraction)
    total = GradientSum(dict(parameters), policy.bound(parameters))
    parts = noised_parts(total, policy)
    return math.sqrt(sum(len(part) * scale**2 for part, scale in parts) / len(total.flat)) / policy.sensitivity
