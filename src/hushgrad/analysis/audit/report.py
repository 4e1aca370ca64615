"""`Audit`, and the tables and charts of its report."""

import math
from collections.abc import Iterator
from dataclasses import replace

from hushgrad.accounting import format_epsilon
from hushgrad.aliases import JsonObject
from hushgrad.analysis.audit.attacks import PROTECTIONS
from hushgrad.analysis.audit.canaries import format_lower_bound
from hushgrad.analysis.audit.results import AuditResults, ClassMix, Membership, Reconstruction
from hushgrad.analysis.experiments.output import plain_data
from hushgrad.report import (
    Chart,
    Highlight,
    Page,
    Pictures,
    Reportable,
    Section,
    Series,
    Table,
    guarantee_blocks,
)
from hushgrad.report.blocks import Block

_CAUSES = {
    "sensitivity": "Look for clipping that is missing, or is applied to a batch or an example in place of a unit, and "
    "for a model or loss that carries state from one example to the next.",
    "sampling": "Look for a sampler that was replaced, or keyed from a global generator, and for extra steps.",
    "noise variance": "Look for noise that is missing or rescaled, and for hooks that change gradients.",
    "noise correlation": "Look for a key or a buffer of noise that is used twice, or a key from a global generator.",
}

_CLASSES_SHOWN = 3

_CLASS_MIX = (
    "Record-level privacy does not hide a silo's class mix, nor anything else that many of its records share. Only "
    "client-level privacy covers that."
)


class Audit(AuditResults, Reportable):
    """The result of `hg.audit`. Print it, call `save_html`, or read its figures. No guarantee covers any of it."""

    def __repr__(self) -> str:
        return f"<Audit: {self._finding()[0]}>"

    def to_dict(self) -> JsonObject:
        """Return the finding and every figure but the pictures, as JSON can hold them."""
        summary = {
            "passed": self.passed,
            "epsilon_lower_bound": self.epsilon_lower_bound,
            "epsilon_claimed": self.epsilon_claimed,
            "epsilon_released": self.epsilon_released,
            "confidence": self.confidence,
            "delta": self.planned_guarantee.delta,
            "checks": self.checks,
            "canaries": self.canaries,
        }
        reconstruction = None
        if self.reconstruction is not None:
            reconstruction = plain_data(replace(self.reconstruction, pictures=None))
            del reconstruction["pictures"]
        data = {
            "finding": self._finding(),
            "audit": plain_data(summary),
            "ceiling": [{"false_positive_rate": a, "true_positive_rate": b} for a, b in self.ceiling.items()],
            "membership": plain_data(self.membership),
            "reconstruction": reconstruction,
            "class_mix": plain_data(self.class_mix),
            "left_out": dict(self.left_out),
            "planned_guarantee": self.planned_guarantee.to_dict(),
        }
        return {**data, "internal": list(data)}

    def page(self) -> Page:
        """Return the report."""
        guarantee = self.planned_guarantee
        held = len(self.checks) - len(self.failed)
        event = guarantee.events[0]
        return Page(
            title="Privacy audit",
            subtitle=f"Unit: {guarantee.unit}; {guarantee.dataset_size:,} units, {event.steps:,} steps, "
            f"noise multiplier {event.noise.noise_multiplier:.3g}",
            internal=True,
            finding=self._finding(),
            highlights=[
                Highlight("Checks passed", f"{held} of {len(self.checks)}"),
                Highlight(
                    "The release's epsilon", format_epsilon(self.epsilon_released), f"at delta {guarantee.delta:.3g}"
                ),
                Highlight("Shown by attack", format_lower_bound(self.epsilon_lower_bound), "a lower bound on epsilon"),
                Highlight("Ceiling for any attack", _percent_rounded_up(self.ceiling[0.01]), "at 1% false positives"),
            ],
            advice=self._advice(),
            sections=[
                _checks_section(self),
                *_attack_sections(self),
                Section("Appendix: the claim that was tested", self._claim(), in_text=False),
            ],
        )

    def _claim(self) -> list[Block]:
        # The statement's opening would say that this plan is void, or else that it was released.
        _, *facts = guarantee_blocks(replace(self.planned_guarantee, void=None))
        return [self.caution or "A real run with these settings would state this. The audit released nothing.", *facts]

    def _confidently(self) -> str:
        return f"with {100 * self.confidence:g}% confidence"

    def _finding(self) -> list[str]:
        verdict = f"All {len(self.checks)} checks passed." if self.passed else f"FAILED: {', '.join(self.failed)}."
        rates = self.ceiling.items()
        found = ", and ".join(
            f"{_percent_rounded_up(highest)} at {100 * rate:g}% false positives" for rate, highest in rates
        )
        claim = format_epsilon(self.epsilon_claimed)
        tested = f"the claim is at most {claim}."
        if self.release is not None:
            tested = f"the claim for the training steps, which are the part that the audit tests, is at most {claim}."
        return [
            f"{verdict} A release with these settings would state epsilon {format_epsilon(self.epsilon_released)}.",
            f"The canaries show that epsilon is at least {format_lower_bound(self.epsilon_lower_bound)}, "
            f"{self._confidently()}; {tested}",
            f"If the release's guarantee holds, the best possible test for whether one {self.planned_guarantee.unit} "
            f"was in the data has a true-positive rate of at most {found}.",
            "An audit can refute a guarantee, but never prove one. A failed attack proves nothing: a better one may "
            "succeed, and the lower bound is no estimate of the true epsilon.",
        ]

    def _advice(self) -> list[str]:
        if self.passed:
            return []
        causes = [_CAUSES[name] for name in self.failed if name in _CAUSES]
        false_alarm = (
            f"Sound code fails on canaries in up to {100 - 100 * self.confidence:.3g}% of audits: run another."
        )
        return ["Release nothing from this set-up until you know the cause.", *(causes or [false_alarm])]


def _percent_rounded_up(fraction: float) -> str:
    return f"{math.ceil(1e4 * fraction) / 100:g}%"


def _checks_section(results: AuditResults) -> Section:
    verdicts = [(check.name, f"{'passed' if check.passed else 'FAILED'}: {check.found}") for check in results.checks]
    canaries = [
        (
            kind,
            found.canaries,
            f"{found.right:,} of {found.guesses:,}",
            format_lower_bound(found.epsilon_lower_bound),
            f"{found.gaussian_estimate:.2f}",
        )
        for kind, found in results.canaries.items()
    ]
    note = (
        "Each canary joined one run with probability 1/2. Gradient canaries are guessed from what the optimizer was "
        "handed, and input canaries from the final model. The last column presumes a Gaussian trade-off curve, which "
        "sampled training need not have: it is not a lower bound, and no check uses it."
    )
    columns = ("Canaries", "Number", "Guessed right", "Lower bound on epsilon", "Gaussian-curve estimate")
    return Section("Checks", [Table(("Check", "Result"), verdicts), Table(columns, canaries, note=note)])


def _attack_sections(results: AuditResults) -> Iterator[Section]:
    if results.membership is not None:
        yield Section("Telling who was in the data", _membership(results.membership, results.ceiling))
    if results.reconstruction is not None:
        yield Section("Rebuilding an input from its gradient", _reconstruction(results.reconstruction))
    # Central training has no silos. Its figures stay in the result, for whoever audits a silo's steps that way.
    if results.class_mix is not None and results.planned_guarantee.federation is not None:
        yield Section("Inferring a silo's class mix", _class_mix(results.class_mix))


def _membership(found: Membership, ceiling: dict[float, float]) -> list[Block]:
    rates = found.false_positive_rates
    arms = {"without noise": found.noiseless, "with privacy": found.private}

    def cells(values: tuple[float, ...]) -> list[str | None]:
        known = dict(zip(rates, values, strict=True))
        return [f"{known[rate]:.2%}" if rate in known else None for rate in ceiling]

    rows = [(name, *cells(roc.true_positive_rates), f"{roc.auc:.3f}") for name, roc in arms.items()]
    others = "of the test data" if found.from_test_data else "that were held out"
    series = [
        *(Series(name, rates, roc.true_positive_rates) for name, roc in arms.items()),
        Series("ceiling for these steps", rates, found.ceiling, style="dashed"),
        Series("chance", rates, rates, style="dashed", colour=6),
    ]
    return [
        f"A low loss is taken as a sign of membership, among {found.members:,} training units and {found.others:,} "
        f"{others}. The run without noise keeps its clipping and all other settings, and has no guarantee.",
        Table(
            ("Model", "Found at 1% false positives", "At 0.1%", "AUC"),
            [*rows, ("ceiling for any attack", *map(_percent_rounded_up, ceiling.values()), None)],
            note="An AUC of 0.5 is chance. This attack is simple, and its failure proves nothing. A rate is left out "
            "if there are too few outsiders to measure it.",
        ),
        Chart(
            "Members found against false positives",
            series,
            x_label="False-positive rate",
            y_label="True-positive rate",
            log_x=True,
            log_y=True,
            note="The left end rests on a few units. There, or if the outsiders differ in kind from the training data, "
            "a curve can cross the ceiling without any fault.",
        ),
    ]


def _reconstruction(found: Reconstruction) -> list[Block]:
    blocks: list[Block] = [
        f"The gradients of {found.examples} single examples are taken at the initial weights. By {found.method}, the "
        f"rebuilt inputs correlate with the true ones by {found.unprotected:.2f} without privacy, and by "
        f"{found.private:.2f} when the gradient is clipped and the whole epsilon is spent on it. Whoever is trusted to "
        "add the noise sees the first kind."
    ]
    if found.pictures is not None:
        names = ("True input", "Rebuilt without privacy", "Rebuilt with privacy")
        blocks.append(Pictures(dict(zip(names, found.pictures, strict=True)), note="The first row is real data."))
    return blocks


def _class_mix(found: ClassMix) -> list[Block]:
    shown = [("truth", found.truth), *((name, found.inferred[name]) for name in PROTECTIONS)]
    largest = sorted(range(len(found.classes)), key=lambda index: -found.truth[index])[:_CLASSES_SHOWN]
    names = [f"class {found.classes[index]}" for index in largest]
    bars = [Series(name, names, [fractions[index] for index in largest]) for name, fractions in shown]
    return [
        f"{_CLASS_MIX} Here {found.silos} silos of {found.size:,} examples, with uneven frequencies of "
        f"{len(found.classes)} classes, each spend the whole epsilon on one update. The server knows other examples "
        "of each class.",
        Table(
            ("Protection", "Fraction put in the wrong class"),
            [(name, f"{error:.1%}") for name, error in found.errors.items()],
        ),
        Chart("One silo's largest classes, true and inferred", bars, kind="bars", percent=True),
    ]
