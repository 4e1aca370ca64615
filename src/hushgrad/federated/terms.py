"""The plan of a federated run: what the server and its clients agree on before the first round. All of it is public.

`FederationSettings` is what the user asked for. `trust.resolve_terms` completes and calibrates it, once, and the result
is a `Terms`. Each trust model in `trust/` is one kind of `Terms`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from torch import nn

from hushgrad.accounting import Plan
from hushgrad.aliases import JsonObject, KeywordArguments
from hushgrad.errors import DataError, SettingError
from hushgrad.federated.local import LocalTraining
from hushgrad.federated.tolerance import Tolerance
from hushgrad.gradients.bounds import ClipPolicy
from hushgrad.mechanism import AdaptiveClip
from hushgrad.mechanism.clipping import QuantileEstimator

MAX_CLIENTS = 100_000_000
MAX_SILOS = 1000
# The value of `secure_sum` that asks for encryption in place of masks.
HOMOMORPHIC = "homomorphic"
DEFAULT_CLIPS = {"client": 0.1, "record": 1.0}
# At a rate of 1, the update of a silo's one step is a gradient, and the server's rate means what it does centrally.
DEFAULT_CLIENT_RATES = {"client": 0.1, "record": 1.0}
_SILO_BATCHES_PER_EPOCH = 10
_MAX_BATCHES_PER_EPOCH = 40
_MIN_SILO_BATCH_SIZE = 64


class TrafficAllowance(NamedTuple):
    """What one client may send and receive over a whole run of a model with `parameter_count` trained weights.

    `megabytes` is None for the default allowance, which a run that cannot use it ignores.
    """

    parameter_count: int
    megabytes: float | None = None

    @classmethod
    def for_model(cls, model: nn.Module, megabytes: float | None) -> Self:
        """The allowance for a run of `model`, of which only the trained weights travel."""
        return cls(sum(weight.numel() for weight in model.parameters() if weight.requires_grad), megabytes)


@dataclass(frozen=True, kw_only=True)
class FederationSettings:
    """The arguments of `FederatedTraining` that decide its privacy, as the user gave them. None asks for a default."""

    protect: str
    trust: str
    epsilon: float | Sequence[float] | None = None
    noise_multiplier: float | Sequence[float] | None = None
    delta: float | None = None
    rounds: int | None = None
    cohort_size: int | None = None
    clip: float | ClipPolicy | None = None
    local: LocalTraining | None = None
    noise: str = "gaussian"
    participations: int | Sequence[int] | None = None
    weight_cap: int | None = None
    sites_per_person: int = 1
    dataset_size: int | None = None
    adjacency: str | None = None
    tolerance: Tolerance | None = None
    secure_sum: bool | int | str = False
    traffic: TrafficAllowance | None = None

    @property
    def homomorphic(self) -> bool:
        """Whether updates are encrypted for a key holder, which decrypts one sum of the whole cohort."""
        return isinstance(self.secure_sum, str) and self.secure_sum == HOMOMORPHIC

    @property
    def grouping(self) -> bool | int:
        """`secure_sum` without its choice of protocol: False, True for the whole cohort, or the size of a group."""
        if not isinstance(self.secure_sum, str):
            return self.secure_sum
        if not self.homomorphic:
            raise SettingError(
                f"secure_sum must be True, False, {HOMOMORPHIC!r} or the size of a group, but is "
                f"{self.secure_sum!r:.80}."
            )
        return True

    @property
    def budget(self) -> KeywordArguments:
        """The epsilon or noise multiplier as `Plan.resolve` takes them, which refuses a list."""
        return {"epsilon": self.epsilon, "noise_multiplier": self.noise_multiplier}


@dataclass(frozen=True, kw_only=True)
class Terms(ABC):
    """The settings of `FederatedTraining`, completed and calibrated.

    Attributes:
        protect: "client" or "record".
        trust: "central", "local" or "distributed".
        trusts_server: whether the server sees updates without noise, and draws each cohort in secret.
        pooled: whether a round is one step of DP-SGD on all the silos' records, each adding a share of its noise.
        settings: what the user asked for.
        size: the public number of clients.
        plans: the steps and noise of whoever adds it: the server's one plan, one plan that holds for every client,
            a plan for each silo, or if the silos are `pooled` one plan for all their records.
        participations: the most rounds that a client may join, for each of `plans`. An empty silo joins none.
        silo_sizes: at record level, the number of units that each silo trains on.
        tolerance: for collusion and dropouts in secure aggregation. None if updates travel as they are.
        secure_sum: True to sum a whole cohort securely, or the size of the groups that are summed apart.
    """

    protect: ClassVar[str]
    trust: ClassVar[str]
    trusts_server: ClassVar[bool] = False
    pooled: ClassVar[bool] = False

    settings: FederationSettings
    size: int
    rounds: int
    cohort_size: int
    policy: ClipPolicy
    local: LocalTraining
    noise: str
    weight_cap: int | None
    sites_per_person: int
    tolerance: Tolerance | None
    secure_sum: bool | int
    plans: tuple[Plan, ...] = ()
    participations: tuple[int, ...] = ()
    silo_sizes: tuple[int, ...] = ()

    @property
    @abstractmethod
    def central_plan(self) -> Plan:
        """A central run whose steps have as much noise as the mean of a cohort's updates. It guarantees nothing."""

    @abstractmethod
    def epsilon_after(self, rounds: int) -> float:
        """The epsilon, after so many rounds, of whoever may have joined most of them."""

    @property
    def delta(self) -> float:
        return self.plans[0].delta

    @property
    def adjacency(self) -> str:
        return self.plans[0].adjacency

    @property
    def noise_multiplier(self) -> float:
        """The noise multiplier; where each silo has its own, the smallest."""
        return min(plan.noise_multiplier for plan in self.plans if plan.size)

    @property
    def clients_are_interchangeable(self) -> bool:
        """Whether a client's number makes no difference to what it spends."""
        in_every_round = self.cohort_size == self.size and set(self.participations) == {self.rounds}
        return self.trusts_server or (in_every_round and len(set(self.plans)) == 1)

    @property
    def divisor(self) -> float:
        """What the weighted sum of a round's updates is divided by: the expected total weight of a cohort."""
        return float(self.cohort_size)

    def weights(self, clients: np.ndarray) -> np.ndarray:
        """What the server weighs these clients' updates by. It knows a silo's size, but not a protected client's."""
        return np.ones(len(clients))

    @property
    def sums(self) -> int:
        """The number of secure sums in a round. With none, the server sees each update."""
        return 0 if self.tolerance is None else count_sums(self.secure_sum, self.cohort_size)

    @property
    def group_sizes(self) -> tuple[int, int]:
        """The fewest and the most clients that are invited to one secure sum, unless the cohort is drawn."""
        return self.cohort_size // self.sums, math.ceil(self.cohort_size / self.sums)

    def tolerated(self, clients: int) -> tuple[int, int]:
        """How many in a secure sum of `clients` may be corrupt, and how many may drop out.

        A group with one member more than the smallest tolerates no more of them.
        """
        assert self.tolerance is not None
        return self.tolerance.counts(self.group_sizes[0])

    def plan_of(self, silo: int) -> Plan:
        """The plan by which a silo samples its records."""
        return self.plans[0 if self.pooled else silo]

    def participations_of(self, silo: int) -> int:
        """The most rounds that a silo may join."""
        return self.participations[0 if self.pooled else silo]

    def local_steps(self, silo: int) -> int:
        """The steps of DP-SGD that a silo takes in one round."""
        return self.plan_of(silo).steps // max(1, self.participations_of(silo))

    def quantile_estimator(self) -> QuantileEstimator | None:
        """A fresh estimator of the clipping norm for whole updates, if the policy is adaptive."""
        return QuantileEstimator(self.policy, self.central_plan) if isinstance(self.policy, AdaptiveClip) else None

    def turns_in(self, rounds: int) -> int:
        """The most turns that one client has in the first `rounds` rounds of the rotation."""
        return math.ceil(rounds * self.cohort_size / self.size)

    def turn(self, index: int) -> np.ndarray:
        """The clients that an untrusted server invites to round `index`: the next `cohort_size` in a public rotation.

        Subsampling would amplify nothing against a server that sees who takes part. Taking turns uses every client's
        budget, and tells who may have joined a round that was lost in a crash.
        """
        positions = (index * self.cohort_size % self.size + np.arange(self.cohort_size)) % self.size
        # Strides of the golden section spread a cohort over clients that may have been listed by kind.
        stride = round(self.size * 0.618)
        while math.gcd(stride, self.size) > 1:
            stride += 1
        return np.sort(positions * stride % self.size)

    def with_noise(self, multipliers: Sequence[float]) -> Self:
        """These terms with another noise multiplier in each of `plans`."""
        pairs = zip(self.plans, multipliers, strict=True)
        return replace(self, plans=tuple(replace(plan, noise_multiplier=multiplier) for plan, multiplier in pairs))

    def describe(self) -> JsonObject:
        """All but the noise, as plain data. Checkpoints store these names and values: they are part of that format."""
        described = {
            "protect": self.protect,
            "trust": self.trust,
            "rounds": self.rounds,
            "cohort_size": self.cohort_size,
            "noise": self.noise,
            "participations": self.participations,
            "weight_cap": self.weight_cap,
            "sites_per_person": self.sites_per_person,
            "delta": self.delta,
            "adjacency": self.adjacency,
            "the number of clients": self.size,
            "the number of units": list(self.silo_sizes) or [plan.size for plan in self.plans],
        }
        if self.tolerance is not None:
            described["tolerance"] = vars(self.tolerance)
        if self.secure_sum:
            described["secure_sum"] = self.secure_sum
        if self.settings.homomorphic:
            described["secure_sum"] = HOMOMORPHIC
        return {**described, "local": vars(self.local), "clip": [type(self.policy).__name__, vars(self.policy)]}


def count_sums(secure_sum: bool | int, cohort_size: int) -> int:
    """The number of groups that a cohort is summed in."""
    return 1 if isinstance(secure_sum, bool) else cohort_size // secure_sum


def silo_name(silo: int) -> str:
    """What a guarantee and a ledger call a silo."""
    return f"silo {silo}"


def silo_batch_size(silo_sizes: Sequence[int]) -> int:
    """The default batch size: the median silo's, unless a far larger silo would then leave its data unused."""
    for_median = median_size(silo_sizes) // _SILO_BATCHES_PER_EPOCH
    return max(_MIN_SILO_BATCH_SIZE, for_median, max(silo_sizes) // _MAX_BATCHES_PER_EPOCH)


def median_size(silo_sizes: Sequence[int]) -> int:
    """The median size of the silos that are not empty."""
    if not any(silo_sizes):
        raise DataError("Every silo is empty. Give at least one record.")
    return int(np.median([size for size in silo_sizes if size]))


def is_list(value: object) -> bool:
    """Whether a setting holds several values: a list, a tuple, or an array or tensor that is not a scalar."""
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def each_silo(name: str, value: Any, silos: int) -> list[Any]:
    """The setting `name` for each silo, from one `value` for all or a list with each one's."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if not is_list(value):
        return [value] * silos
    if len(value) != silos:
        raise SettingError(f"{name} must be one value, or one for each of the {silos} silos, but has {len(value)}.")
    return list(value)
