"""Private selection (Papernot and Steinke, 2022): run a secret, random number of trials, and release only the best."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from hushgrad.accounting import Event, Plan, Search, trial_epsilon
from hushgrad.aliases import KeywordArguments, StateDict
from hushgrad.randomness import Keystream

_UNIFORM_BITS = 53


@dataclass(frozen=True)
class PrivateSelection:
    """A search's trials, and the account of choosing among them.

    Attributes:
        search: What the accountant charges for.
        trial_epsilon: The budget of each trial.
        distinct_plans: The plans that differ from one another.
        plans: The plan of each candidate.
    """

    search: Search
    trial_epsilon: float
    distinct_plans: tuple[Plan, ...]
    plans: tuple[Plan, ...]

    @classmethod
    def calibrate(
        cls,
        size: int,
        candidates: Sequence[KeywordArguments],
        *,
        epsilon: float,
        mean_trials: float,
        beside: tuple[Event, ...],
        charged: StateDict | None = None,
    ) -> Self:
        """Return the selection that costs `epsilon` in all.

        Args:
            size: The number of units.
            candidates: For each candidate, the settings of `Plan.resolve` other than its epsilon.
            epsilon: The budget of the whole search.
            mean_trials: The expected number of trials.
            beside: What is released once, outside the trials.
            charged: The "trial_epsilon" and the "plans" of a search that is resumed, which keeps its noise.
        """
        distinct = list({tuple(settings.items()): settings for settings in candidates}.values())
        if charged is None:
            each = trial_epsilon(size, distinct, epsilon=epsilon, mean_trials=mean_trials, beside=beside)
        else:
            each = charged["trial_epsilon"]
        plans = [Plan.resolve(size, epsilon=each, **settings) for settings in distinct]
        if charged is not None:
            plans = [replace(plan, **noise) for plan, noise in zip(plans, charged["plans"], strict=True)]
        search = Search.over(plans, mean_trials=mean_trials, beside=beside)
        return cls(search, each, tuple(plans), tuple(plans[distinct.index(settings)] for settings in candidates))

    def draw_trials(self, insecure_seed: int | None) -> list[int]:
        """Return the trials to run, each as the index of its candidate. Their number must stay secret."""
        stream = Keystream(insecure_seed, "search")
        count = self.search.trials(_uniform(stream))
        return [int(_uniform(stream) * len(self.plans)) for _ in range(count)]


def _uniform(stream: Keystream) -> float:
    return (stream.read(1, np.uint64).item() >> (64 - _UNIFORM_BITS)) / 2**_UNIFORM_BITS
