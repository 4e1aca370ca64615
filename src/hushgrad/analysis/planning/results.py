"""One way to run a training: what it costs in privacy, and what the quick check makes of it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from hushgrad.accounting import Plan
from hushgrad.accounting.plan import delta_for
from hushgrad.mechanism.utility import VERDICTS, Assessment, assess, figure


@dataclass(frozen=True)
class Outlook:
    """`quantities` are the arguments of `assess`. `target` is the epsilon asked for, if one was."""

    plan: Plan
    quantities: Mapping[str, Any]
    target: float | None = None

    @cached_property
    def assessment(self) -> Assessment:
        return assess(self.plan, **self.quantities)

    @property
    def verdict(self) -> str:
        return self.assessment.verdict

    @property
    def rank(self) -> int:
        """Higher for a better verdict."""
        return VERDICTS.index(self.verdict)

    @property
    def signal(self) -> float:
        return self.assessment.checks["signal"].value

    @cached_property
    def epsilon(self) -> float:
        return self.plan.epsilon_after(self.plan.steps)

    @cached_property
    def epsilon_replace(self) -> float:
        """What the same noise is worth when a neighbour may swap a unit's data for any other."""
        return replace(self.plan, adjacency="replace").epsilon_after(self.plan.steps)

    @property
    def budget(self) -> float:
        return self.epsilon if self.target is None else self.target

    @property
    def settings(self) -> dict[str, Any]:
        """What `hg.plan` takes by the same names, and advice may change."""
        plan = self.plan
        return {
            "epsilon": finite(self.budget),
            "delta": plan.delta,
            "dataset_size": plan.size,
            "batch_size": plan.batch_size,
            "steps": plan.steps,
            **{name: self.quantities.get(name) for name in ("clip", "learning_rate", "parameters")},
        }

    @property
    def trust_model(self) -> str:
        """Empty unless the run is federated."""
        return ""

    def describe(self, unit: str) -> str:
        plan, clipping = self.plan, self.quantities.get("clipping", "fixed")
        return (
            f"size {plan.size:,}{'' if unit == 'unit' else f' by {unit}'}; "
            f"batch {plan.batch_size:,} ({plan.sampling}); steps {plan.steps:,}; "
            f"threshold {figure(self.quantities['clip'])}{'' if clipping == 'fixed' else f' ({clipping})'}"
        )

    def rows(self) -> dict[str, str]:
        """What a table of outlooks should show beside their noise and checks."""
        return {f"Budget's share for {each.purpose}": f"{each.share:.1%}" for each in self.plan.reserves}

    def given(self, **quantities: Any) -> "Outlook":
        return replace(self, quantities={**self.quantities, **quantities})

    def replanned(self, **changes: Any) -> "Outlook":
        """With the noise calibrated anew, to the same epsilon unless that is among the `changes`."""
        old = self.plan
        names = ("delta", "batch_size", "steps", "adjacency", "sampling")
        settings = {"epsilon": self.budget, "dataset_size": old.size, **{name: getattr(old, name) for name in names}}
        settings |= {"reserves": [reserve.unsettled for reserve in old.reserves], **changes}
        if settings["dataset_size"] != old.size:
            settings["delta"] = min(old.delta, delta_for(settings["dataset_size"], None))
        return Outlook(Plan.resolve(0, **settings), self.quantities, settings["epsilon"])

    def to_dict(self) -> dict[str, Any]:
        found = self.assessment
        return {
            "verdict": self.verdict,
            "message": found.message,
            **self.settings,
            "epsilon": finite(self.epsilon),
            "epsilon_replace": finite(self.epsilon_replace),
            "adjacency": self.plan.adjacency,
            "sampling": self.plan.sampling,
            "shares": {reserve.purpose: reserve.share for reserve in self.plan.reserves},
            "weight_scale": self.quantities.get("weight_scale"),
            "noise_multiplier": self.plan.noise_multiplier,
            "noise_per_coordinate": found.noise,
            "noise_norm": found.noise_norm,
            "largest_signal": found.clip,
            "checks": {
                name: {"value": finite(check.value), "limit": check.limit, "verdict": check.verdict}
                for name, check in found.checks.items()
            },
        }


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
