"""A site's own limits, which no manifest can move."""

from collections.abc import Collection
from dataclasses import dataclass

from hushgrad import checks
from hushgrad.accounting import TRUSTS, Guarantee, format_epsilon, limits
from hushgrad.deployment.wire import MAX_SECONDS
from hushgrad.errors import SettingError


@dataclass(frozen=True, kw_only=True)
class Policy:
    """What a site accepts of one run.

    Attributes:
        epsilon, delta: the most that training and evaluation together may cost this site's data.
        noise_multiplier: the least that any release of it may have.
        trusts: under "central" a site sends updates without noise, so that is accepted only if it is listed.
        cohort: the fewest sites that a round, or a secure sum, may be planned for.
        round_seconds, evaluation_seconds: how long this site's answers take, whatever its records. The coordinator
            learns them. By default they are measured on made-up records.
    """

    epsilon: float
    delta: float = 1e-5
    noise_multiplier: float = 0.0
    trusts: Collection[str] = ("local", "distributed")
    cohort: int = 1
    round_seconds: float | None = None
    evaluation_seconds: float | None = None

    def __post_init__(self) -> None:
        limits.instance("trusts", self.trusts, tuple, list, set, frozenset)
        limits.settle(
            self,
            epsilon=limits.target(self.epsilon),
            delta=limits.delta(self.delta),
            noise_multiplier=checks.number("noise_multiplier", self.noise_multiplier, "at least 0", lambda x: x >= 0),
            trusts=tuple(checks.choice("each of trusts", trust, TRUSTS) for trust in self.trusts),
            cohort=checks.count("cohort", self.cohort),
        )
        for name in ("round_seconds", "evaluation_seconds"):
            if (seconds := getattr(self, name)) is not None:
                checks.number(name, seconds, f"above 0 and at most {MAX_SECONDS:,}", lambda x: 0 < x <= MAX_SECONDS)

    def check(self, cost: Guarantee, trust: str, cohort: int) -> None:
        """Refuse a run that would cost this site `cost`, naming all that is wrong with it."""
        noise = min(event.noise.noise_multiplier for part in (cost, *cost.inherited) for event in part.events)
        bare = ", under which this site's updates leave without noise" if trust == "central" else ""
        faults = [
            fault
            for beyond, fault in (
                (cost.epsilon > self.epsilon, f"epsilon {format_epsilon(cost.epsilon)}, above {self.epsilon:g}"),
                (cost.delta > self.delta, f"delta {cost.delta:g}, above {self.delta:g}"),
                (noise < self.noise_multiplier, f"a noise multiplier of {noise:.4g}, below {self.noise_multiplier:g}"),
                (trust not in self.trusts, f"trust {trust!r}{bare}, which is not among {list(self.trusts)}"),
                (cohort < self.cohort, f"a cohort of {cohort}, below {self.cohort}"),
            )
            if beyond
        ]
        if faults:
            raise SettingError(
                f"The manifest goes beyond this site's policy. It asks for {'; and for '.join(faults)}. "
                "Ask for another manifest, or change the policy."
            )
