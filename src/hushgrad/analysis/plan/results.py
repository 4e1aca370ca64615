"""The parts of a forecast: the outlook of one way to run a training, and a change that would improve it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from hushgrad.accounting import Plan
from hushgrad.accounting.plan import delta_for
from hushgrad.aliases import JsonObject, KeywordArguments
from hushgrad.feasibility import VERDICTS, Assessment, assess, figure


@dataclass(frozen=True)
class Outlook:
    """One way to run a training: what it costs in privacy, and whether it looks able to learn.

    Attributes:
        plan: The run's sizes, length and noise.
        quantities: The public facts of its model and optimizer, as arguments of `assess`.
        target: The epsilon that was asked for, or None if a noise multiplier was given.
    """

    plan: Plan
    quantities: KeywordArguments
    target: float | None = None

    @cached_property
    def assessment(self) -> Assessment:
        """The feasibility check's verdict and figures."""
        return assess(self.plan, **self.quantities)

    @property
    def verdict(self) -> str:
        """The verdict: "hopeless", "doubtful" or "plausible"."""
        return self.assessment.verdict

    @property
    def rank(self) -> int:
        """The verdict as a number, which is higher for a better one."""
        return VERDICTS.index(self.verdict)

    @property
    def signal(self) -> float:
        """The whole run's signal over its noise."""
        return self.assessment.checks["signal"].value

    @cached_property
    def epsilon(self) -> float:
        """What the run would cost."""
        return self.plan.epsilon_after(self.plan.steps)

    @cached_property
    def epsilon_replace(self) -> float:
        """What the same noise is worth when a neighbour may swap a unit's data for any other."""
        return replace(self.plan, adjacency="replace").epsilon_after(self.plan.steps)

    @property
    def budget(self) -> float:
        """The epsilon that was asked for, or else the run's cost."""
        return self.epsilon if self.target is None else self.target

    @property
    def settings(self) -> JsonObject:
        """The settings that advice may change, by the names that `hg.plan` takes."""
        plan = self.plan
        return {
            "epsilon": finite_or_none(self.budget),
            "delta": plan.delta,
            "dataset_size": plan.size,
            "batch_size": plan.batch_size,
            "steps": plan.steps,
            "noise": "gaussian" if plan.correlation is None else "correlated",
            **{name: self.quantities.get(name) for name in ("clip", "learning_rate", "parameters")},
        }

    @property
    def trust_model(self) -> str:
        """A federation's level of protection and its trust, in words; empty for a central run."""
        return ""

    def describe(self, unit: str) -> str:
        """Return the run's size and settings as part of a subtitle."""
        plan = self.plan
        clipping = self.quantities.get("clipping", "fixed")
        correlated = "" if plan.correlation is None else ", with correlated noise"
        return (
            f"size {plan.size:,}{'' if unit == 'unit' else f' by {unit}'}; "
            f"batch {plan.batch_size:,} ({plan.sampling}{correlated}); steps {plan.steps:,}; "
            f"threshold {figure(self.quantities['clip'])}{'' if clipping == 'fixed' else f' ({clipping})'}"
        )

    def rows(self) -> dict[str, str]:
        """Return the labelled cells that a table of outlooks shows beside the noise and the checks."""
        return {f"Budget's share for {each.purpose}": f"{each.share:.1%}" for each in self.plan.reserves}

    def given(self, **quantities: Any) -> "Outlook":
        """Return a copy with other `quantities`, which leave the noise as it is."""
        return replace(self, quantities={**self.quantities, **quantities})

    def replanned(self, **changes: Any) -> "Outlook":
        """Return the outlook after `changes`, with the noise calibrated again; to the same epsilon by default."""
        old = self.plan
        settings: KeywordArguments = {
            "epsilon": self.budget,
            "dataset_size": old.size,
            "delta": old.delta,
            "batch_size": old.batch_size,
            "steps": old.steps,
            "adjacency": old.adjacency,
            "sampling": old.with_correlation(None).sampling,
            "noise": self.settings["noise"],
            "reserves": [reserve.uncalibrated for reserve in old.reserves],
            **changes,
        }
        if settings["dataset_size"] != old.size:
            settings["delta"] = min(old.delta, delta_for(settings["dataset_size"], None))
        return Outlook(Plan.resolve(0, **settings), self.quantities, settings["epsilon"])

    def to_dict(self) -> JsonObject:
        """Return the verdict, settings and figures as plain data."""
        assessment = self.assessment
        return {
            "verdict": self.verdict,
            "message": assessment.message,
            **self.settings,
            "epsilon": finite_or_none(self.epsilon),
            "epsilon_replace": finite_or_none(self.epsilon_replace),
            "adjacency": self.plan.adjacency,
            "sampling": self.plan.sampling,
            "shares": {reserve.purpose: reserve.share for reserve in self.plan.reserves},
            "weight_scale": self.quantities.get("weight_scale"),
            "noise_multiplier": self.plan.noise_multiplier,
            "noise_per_coordinate": assessment.noise,
            "noise_norm": assessment.noise_norm,
            "largest_signal": assessment.clip,
            "checks": {
                name: {"value": finite_or_none(check.value), "limit": check.limit, "verdict": check.verdict}
                for name, check in assessment.checks.items()
            },
        }


@dataclass(frozen=True)
class Change:
    """A piece of advice, with the outlook of the run that follows it.

    Attributes:
        action: What to change, in words.
        outlook: The changed run. Its `settings` can be given to `hg.plan`.
        free: Whether the change needs no more data, no more budget and no new model.
    """

    action: str
    outlook: Outlook
    free: bool

    def to_dict(self) -> JsonObject:
        """Return the change and its effect as plain data."""
        outlook = self.outlook
        return {
            "action": self.action,
            "free": self.free,
            "verdict": outlook.verdict,
            "signal": outlook.signal,
            "noise_multiplier": outlook.plan.noise_multiplier,
            "settings": outlook.settings,
        }


def finite_or_none(value: float) -> float | None:
    """Return `value` as strict JSON can hold it."""
    return value if math.isfinite(value) else None
