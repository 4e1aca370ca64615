"""A site's own limits, which no manifest can move."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hushgrad import checks
from hushgrad.accounting import TRUSTS, Guarantee, format_epsilon, limits
from hushgrad.accounting.composition import plan_of
from hushgrad.deployment.wire import MAX_SECONDS
from hushgrad.errors import SettingError

if TYPE_CHECKING:
    from hushgrad.federated.terms import Terms


@dataclass(frozen=True, kw_only=True)
class Policy:
    """What a site accepts of one run. It refuses to start on a manifest that goes beyond this, whatever was approved.

    Attributes:
        epsilon: The most that training and evaluation together may cost this site's data.
        delta: The largest delta of the two together.
        budget: The epsilon of the ledger that the first charge makes if the site has none, for this run and all later
            ones. By default that ledger has this policy's `epsilon` and `delta`.
        noise_multiplier: The least noise multiplier that any release of its data may have. Under distributed trust
            that is a whole sum's noise, not the site's share. Correlated noise counts as one release.
        trusts: The trust models that it accepts. Under `"central"` its updates leave without noise, so that is
            accepted only if it is listed.
        cohort: The fewest sites that a round, or one sum of secure aggregation, may be planned for.
        round_seconds: How long its answer to a round takes, whatever its records; at most 86,400. The coordinator
            learns it, so choose a round figure. By default it is measured on made-up records.
        evaluation_seconds: The same for its answer to the evaluation.
    """

    epsilon: float
    delta: float = 1e-5
    budget: float | None = None
    noise_multiplier: float = 0.0
    trusts: Collection[str] = ("local", "distributed")
    cohort: int = 1
    round_seconds: float | None = None
    evaluation_seconds: float | None = None

    def __post_init__(self) -> None:
        limits.instance("trusts", self.trusts, tuple, list, set, frozenset)
        limits.set_fields(
            self,
            epsilon=limits.target(self.epsilon),
            delta=limits.delta(self.delta),
            budget=None if self.budget is None else limits.target(self.budget),
            noise_multiplier=checks.number("noise_multiplier", self.noise_multiplier, "at least 0", lambda x: x >= 0),
            trusts=tuple(checks.choice("each of trusts", trust, TRUSTS) for trust in self.trusts),
            cohort=checks.count("cohort", self.cohort),
        )
        for name, seconds in (("round_seconds", self.round_seconds), ("evaluation_seconds", self.evaluation_seconds)):
            if seconds is not None:
                checks.number(name, seconds, f"above 0 and at most {MAX_SECONDS:,}", lambda x: 0 < x <= MAX_SECONDS)


def check_policy(policy: Policy, cost: Guarantee, terms: "Terms") -> None:
    """Refuse a run under `terms` that would cost a site `cost`, naming everything in which it goes beyond `policy`."""
    noise = min(each.noise_multiplier for part in (cost, *cost.inherited) for _, each in plan_of(part.events))
    cohort = terms.group_sizes[0] if terms.sums else terms.cohort_size
    excesses = []
    if cost.epsilon > policy.epsilon:
        excesses.append(f"epsilon {format_epsilon(cost.epsilon)}, above {policy.epsilon:g}")
    if cost.delta > policy.delta:
        excesses.append(f"delta {cost.delta:g}, above {policy.delta:g}")
    if noise < policy.noise_multiplier:
        excesses.append(f"a noise multiplier of {noise:.4g}, below {policy.noise_multiplier:g}")
    if terms.trust not in policy.trusts:
        danger = ", under which this site's updates leave without noise" if terms.trusts_server else ""
        excesses.append(f"trust {terms.trust!r}{danger}, which is not among {list(policy.trusts)}")
    if cohort < policy.cohort:
        excesses.append(f"a cohort of {cohort}, below {policy.cohort}")
    if excesses:
        raise SettingError(
            f"The manifest goes beyond this site's policy. It asks for {'; and for '.join(excesses)}. "
            "Ask for another manifest, or change the policy."
        )
