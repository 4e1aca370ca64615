"""What a federated run tells its caller after each round."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from hushgrad.aliases import JsonObject
from hushgrad.federated.terms import Terms
from hushgrad.gradients import GradientSum
from hushgrad.gradients.bounds import Bound, ClipPolicy
from hushgrad.gradients.clipping import Observations
from hushgrad.training import Step


@dataclass(frozen=True, kw_only=True)
class Round(Step):
    """One finished round. An epoch is as many rounds as it takes to invite every client once, on average."""

    _terms: Terms = field(repr=False)
    _seen: JsonObject | None = field(repr=False)

    @classmethod
    def of(
        cls,
        index: int,
        terms: Terms,
        policy: ClipPolicy,
        learning_rate: float | None,
        *,
        total: GradientSum | None = None,
        seen: JsonObject | None = None,
    ) -> Self:
        """Describe round `index`. A trusted server gives the `total` that it clipped, any other what it has `seen`."""
        plan = terms.plans[0]
        epoch = index * terms.cohort_size // terms.size
        bound = Bound({}) if total is None else total.bound
        observations = Observations() if total is None else total.observations
        return cls(index, epoch, plan, policy.sensitivity, bound, learning_rate, observations, _terms=terms, _seen=seen)

    @cached_property
    def spent(self) -> float:
        """The epsilon so far of whoever may have joined most. It shows progress: the whole run is charged."""
        return self._terms.epsilon_after(self.index + 1)

    @property
    def metrics(self) -> dict[str, float]:
        """The round's figures that the guarantee covers, by name, for a logger."""
        return {**super().metrics, "noise_multiplier": self._terms.noise_multiplier}

    @cached_property
    def internal(self) -> JsonObject:
        """What the server knows of the round. Keep it with the server.

        A trusted one has exact figures of the updates. Any other knows how many were `invited` and `answered`, and
        under local trust whose updates it `rejected`. A sum that is lost counts no answer.
        """
        return super().internal if self._seen is None else self._seen
