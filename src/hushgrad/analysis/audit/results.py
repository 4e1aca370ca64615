"""The figures of an audit, as plain data."""

from dataclasses import dataclass, field

import numpy as np

from hushgrad.accounting import Guarantee

# The highest probability that correct code fails any one of the three checks on noise and sampling.
FALSE_ALARM = 1e-6 / 3


@dataclass(frozen=True)
class AuditCheck:
    """The outcome of one check. `found` says in words what was measured."""

    name: str
    passed: bool
    found: str


@dataclass(frozen=True, kw_only=True)
class Guesses:
    """The best of several sets of guesses about one kind of canary. The bound allows for that choice.

    Attributes:
        gaussian_estimate: the epsilon if the trade-off curve were a Gaussian's. It is not a general lower bound.
        reach: the bound that all guesses being right would have given.
    """

    canaries: int
    guesses: int
    right: int
    epsilon_lower_bound: float
    gaussian_estimate: float
    reach: float


@dataclass(frozen=True, kw_only=True)
class Roc:
    """The ROC curve of a membership attack. `true_positive_rates` are at `Membership.false_positive_rates`."""

    auc: float
    true_positive_rates: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class Membership:
    """A membership inference attack by the loss, on a private model and on one trained without noise.

    Attributes:
        members: The number of training units that were scored.
        others: The number of outsiders, which are the task's test data or were held out.
        ceiling: The highest true-positive rate that the guarantee allows, at each false-positive rate.
    """

    members: int
    others: int
    from_test_data: bool
    false_positive_rates: tuple[float, ...]
    ceiling: tuple[float, ...]
    private: Roc
    noiseless: Roc


@dataclass(frozen=True, kw_only=True)
class Reconstruction:
    """Inputs rebuilt from updates. The figures are mean correlations with the true inputs.

    Attributes:
        pictures: for images, the true ones, then those rebuilt without and with privacy. They are left out of JSON.
    """

    method: str
    examples: int
    unprotected: float
    private: float
    pictures: list[list[np.ndarray]] | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class ClassMix:
    """The frequency of each class in a silo, inferred from one update under each kind of protection.

    Attributes:
        errors: By protection, the mean fraction of a silo's records that is put in the wrong class.
        truth: The first silo's frequencies.
        inferred: By protection, what was inferred of them.
    """

    silos: int
    size: int
    classes: tuple[str, ...]
    errors: dict[str, float]
    truth: tuple[float, ...]
    inferred: dict[str, tuple[float, ...]]


@dataclass(frozen=True, kw_only=True)
class AuditResults:
    """All the figures of an audit. No guarantee covers them.

    Attributes:
        planned_guarantee: what a real run with these settings would have. It is marked void.
        release: if the task also makes queries, the guarantee of a real run with them. The checks test only the steps.
        canaries: by kind, "gradient" and "input".
        ceiling: the most that any membership test can find, by false-positive rate.
        left_out: why each attack whose figures are None does not apply.
        caution: if the task also makes queries, that the claim and the checks leave them out.
    """

    planned_guarantee: Guarantee
    confidence: float
    checks: tuple[AuditCheck, ...]
    canaries: dict[str, Guesses]
    ceiling: dict[float, float]
    membership: Membership | None = None
    reconstruction: Reconstruction | None = None
    class_mix: ClassMix | None = None
    left_out: dict[str, str] = field(default_factory=dict)
    caution: str | None = None
    release: Guarantee | None = None

    @property
    def epsilon_released(self) -> float:
        """The epsilon that a release with these settings would state. It is above the claim if the task has queries."""
        return (self.release or self.planned_guarantee).epsilon

    @property
    def epsilon_claimed(self) -> float:
        """The epsilon of the guarantee that was audited."""
        return self.planned_guarantee.epsilon

    @property
    def epsilon_lower_bound(self) -> float:
        """The true epsilon is at least this, with `confidence`."""
        return max(kind.epsilon_lower_bound for kind in self.canaries.values())

    @property
    def failed(self) -> list[str]:
        """The names of the checks that failed."""
        return [check.name for check in self.checks if not check.passed]

    @property
    def passed(self) -> bool:
        """Whether every check held."""
        return not self.failed
