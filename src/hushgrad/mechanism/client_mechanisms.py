"""The noise that clients add themselves, where the server is not trusted."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hushgrad.accounting import Event, Laplace
from hushgrad.errors import BudgetExceeded
from hushgrad.gradients import GradientSum
from hushgrad.gradients.bounds import ClipPolicy, FlatClip, checked_limit
from hushgrad.mechanism.gradient_mechanism import noised_parts
from hushgrad.mechanism.noise import GaussianNoise
from hushgrad.mechanism.threshold import Threshold
from hushgrad.randomness import Keystream, Laplaces


class LaplaceNoise(GaussianNoise):
    """Laplace noise of scale `noise_multiplier` times an L1 sensitivity, rounded to the same grid."""

    def __init__(self, stream: Keystream, *, sensitivity: float, noise_multiplier: float) -> None:
        super().__init__(stream, sensitivity=sensitivity, noise_multiplier=noise_multiplier)
        self._normals: Any = Laplaces(stream, sensitivity * noise_multiplier / self._grid)


class UpdateMechanism:
    """Noises whole updates, one client's at a time, and counts each client's against the steps of `event`.

    Args:
        threshold: of an adaptive `policy`. It is set from outside, and the noise follows it.
    """

    def __init__(
        self, event: Event, policy: ClipPolicy, threshold: Threshold | None, *, clients: int, insecure_seed: int | None
    ) -> None:
        self._event, self._policy, self._threshold = event, policy, threshold
        self._laplace = isinstance(event.noise, Laplace)
        self._noise = (LaplaceNoise if self._laplace else GaussianNoise)(
            Keystream(insecure_seed, "noise"),
            sensitivity=policy.sensitivity,
            noise_multiplier=event.noise.noise_multiplier,
        )
        self.joined = np.zeros(clients, np.int32)
        """The updates that each client has released, or may have."""

    @property
    def clip(self) -> ClipPolicy:
        """How the coming updates must be clipped."""
        return self._policy if self._threshold is None else FlatClip(self._threshold.value)

    def propose(self, threshold: float | None) -> None:
        """Only an adaptive policy takes a threshold. Any value costs the same, as the noise is scaled to it."""
        if self._threshold is not None:
            self._threshold.value = checked_limit("threshold", threshold)

    def charge(self, client: int, total: GradientSum) -> None:
        """Spend one of `client`'s rounds on `total`. `release` does this itself."""
        limit = self.clip.sensitivity
        if len(total.unordered_norms()) > 1 or math.hypot(*total.bound.limits.values()) > limit * 1.000001:
            raise RuntimeError("The sum is larger than its noise is scaled to.")
        if self.joined[client] >= self._event.steps:
            raise BudgetExceeded(f"Client {client} has joined all {self._event.steps} rounds that were accounted for.")
        self.joined[client] += 1

    def release(self, client: int, total: GradientSum, share: float = 1.0) -> float:
        """Charge `client`, and noise in place a sum that holds its update alone, clipped by `clip`.

        The update is first scaled by `share`, at most 1. Returns its noised vote on an adaptive threshold, or 0.
        """
        self.charge(client, total)
        policy, share = self.clip, min(1.0, max(0.0, share))
        if self._laplace:
            # An L2 norm is never above the L1 norm, so the clipping so far took nothing that this would have left.
            update = total.flat.double()
            update.mul_((policy.sensitivity / update.abs().sum()).clamp_max_(1) * share)
            self._noise.add_to(update)
            total.flat.copy_(update)
            return 0.0
        if share < 1:
            total.flat.mul_(share)
        vote, left = 0.0, 1.0
        if self._threshold is not None:
            rider = self._threshold.rider(total.unordered_norms())
            self._noise.add_to(rider.values, sensitivity=rider.bound / math.sqrt(rider.share))
            vote, left = rider.values.item(), math.sqrt(1 - rider.share)
        for part, sensitivity in noised_parts(total, policy):
            self._noise.add_to(part, sensitivity=sensitivity / left)
        return vote

    def state_dict(self) -> dict[str, Any]:
        return {"joined": torch.from_numpy(self.joined)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.joined = np.maximum(self.joined, state["joined"].numpy())


def relative_noise(policy: ClipPolicy, threshold: Threshold | None, parameters: Mapping[str, Tensor]) -> float:
    """The root mean square of Gaussian noise over the coordinates, for a multiplier and a threshold of 1."""
    if threshold is not None:
        return 1 / math.sqrt(1 - threshold.share)
    parts = noised_parts(total := GradientSum(dict(parameters), policy.bound(parameters)), policy)
    return math.sqrt(sum(len(part) * scale**2 for part, scale in parts) / len(total.flat)) / policy.sensitivity
