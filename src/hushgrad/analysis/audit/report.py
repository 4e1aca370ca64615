"""An audit's results, with their report."""

from dataclasses import replace
from typing import Any

from hushgrad.accounting import format_epsilon
from hushgrad.analysis.audit import sections
from hushgrad.analysis.audit.canaries import shown_from_below
from hushgrad.analysis.audit.results import Results
from hushgrad.analysis.experiments.output import plain_data
from hushgrad.report import Highlight, Page, Preformatted, Reportable, Section

_CAUSES = {
    "sensitivity": "Look for clipping that is missing, or is applied to a batch or an example in place of a unit, and "
    "for a model or loss that carries state from one example to the next.",
    "sampling": "Look for a sampler that was replaced, or keyed from a global generator, and for extra steps.",
    "noise variance": "Look for noise that is missing or rescaled, and for hooks that change gradients.",
    "noise correlation": "Look for a key or a buffer of noise that is used twice, or a key from a global generator.",
}


class Audit(Results, Reportable):
    """Print it, `save_html` it, or read its figures. No guarantee covers any of it."""

    def __repr__(self) -> str:
        return f"<Audit: {self._finding()[0]}>"

    def to_dict(self) -> dict[str, Any]:
        summary = {
            "passed": self.passed,
            "epsilon_lower_bound": self.epsilon_lower_bound,
            "epsilon_claimed": self.epsilon_claimed,
            "confidence": self.confidence,
            "delta": self.planned_guarantee.delta,
            "checks": self.checks,
            "canaries": self.canaries,
        }
        reconstruction = self.reconstruction and plain_data(replace(self.reconstruction, pictures=None))
        data = {
            "finding": self._finding(),
            "audit": plain_data(summary),
            "ceiling": [{"false_positive_rate": a, "true_positive_rate": b} for a, b in self.ceiling.items()],
            "membership": plain_data(self.membership),
            "reconstruction": reconstruction and {k: v for k, v in reconstruction.items() if k != "pictures"},
            "class_mix": plain_data(self.class_mix),
            "left_out": dict(self.left_out),
            "planned_guarantee": self.planned_guarantee.to_dict(),
        }
        return {**data, "internal": list(data)}

    def page(self) -> Page:
        guarantee, held = self.planned_guarantee, len(self.checks) - len(self.failed)
        event = guarantee.events[0]
        return Page(
            title="Privacy audit",
            subtitle=f"Unit: {guarantee.unit}; {guarantee.dataset_size:,} units, {event.steps:,} steps, "
            f"noise multiplier {event.noise.noise_multiplier:.3g}",
            internal=True,
            finding=self._finding(),
            highlights=[
                Highlight("Checks passed", f"{held} of {len(self.checks)}"),
                Highlight("Epsilon is at least", shown_from_below(self.epsilon_lower_bound), self._confidently()),
                Highlight("Claimed epsilon", format_epsilon(self.epsilon_claimed), f"at delta {guarantee.delta:.3g}"),
                Highlight("Ceiling for any attack", sections.at_most(self.ceiling[0.01]), "at 1% false positives"),
            ],
            advice=self._advice(),
            sections=[
                sections.checks(self),
                *sections.demonstrations(self),
                Section("The claim", [Preformatted(str(guarantee))], in_text=False),
            ],
        )

    def _confidently(self) -> str:
        return f"with {100 * self.confidence:g}% confidence"

    def _finding(self) -> list[str]:
        verdict = f"All {len(self.checks)} checks passed." if self.passed else f"FAILED: {', '.join(self.failed)}."
        rates = self.ceiling.items()
        found = ", and ".join(f"{sections.at_most(most)} at {100 * rate:g}% false positives" for rate, most in rates)
        return [
            f"{verdict} The canaries show that epsilon is at least {shown_from_below(self.epsilon_lower_bound)}, "
            f"{self._confidently()}; the claim is at most {format_epsilon(self.epsilon_claimed)}.",
            f"If the claim holds, the best possible test for whether one {self.planned_guarantee.unit} was in the data "
            f"has a true-positive rate of at most {found}.",
            "An audit can refute a guarantee, but never prove one. A failed attack proves nothing: a better one may "
            "succeed, and the lower bound is no estimate of the true epsilon.",
            *filter(None, [self.caution]),
        ]

    def _advice(self) -> list[str]:
        if self.passed:
            return []
        causes = [_CAUSES[name] for name in self.failed if name in _CAUSES]
        chance = f"Sound code fails on canaries in up to {100 - 100 * self.confidence:.3g}% of audits: run another."
        return ["Release nothing from this set-up until you know the cause.", *(causes or [chance])]
