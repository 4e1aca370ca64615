"""The results of a per-instance analysis, with their report."""

import json
from dataclasses import asdict, replace
from typing import Any

from hushgrad.accounting.wording import counted, format_epsilon
from hushgrad.analysis.instances import sections, step_sections
from hushgrad.analysis.instances.results import Results, Spread
from hushgrad.analysis.instances.sections import article, percent
from hushgrad.report import Highlight, Page, Reportable, Section, Table
from hushgrad.report.blocks import Cell

# A mean or a percentile of fewer records is as good as their own figures.
_FEWEST = 10


class InstancePrivacy(Results, Reportable):
    """Print it, `save_html` it, or read its figures. They are as private as the records, and none is a guarantee."""

    def __repr__(self) -> str:
        # A repr ends up in logs, so it holds no figure.
        return "<InstancePrivacy: internal>"

    def __str__(self) -> str:
        """Printed text ends up in logs too, so it names no record and holds only summaries of many."""
        shown = _without_small_summaries(self)
        verdicts: list[list[Cell]] = [[place, each.verdict] for place, each in enumerate(self.deletions, 1)]
        parts = [Section("Deletion requests", [Table(["Request", "Verdict"], verdicts)])] if verdicts else []
        if len(self.records) >= _FEWEST:
            parts += [sections.over_training(shown), *sections.comparisons(shown)]
        if self.protocol.size >= _FEWEST:
            parts.append(sections.everyone(shown, by_record=False))
        return replace(self.page(), finding=_finding(shown, _FEWEST), sections=parts).to_text()

    def summary(self) -> dict[str, Any]:
        """The main figures of the printed text. Those of too few records are None."""
        shown, everyone = _without_small_summaries(self), self.everyone
        wanted = "runs", "worst", "share", "correct", "wrong"
        leakage = {way: {name: getattr(each, name) for name in wanted} for way, each in shown.leakage.items()}
        along = {"kind": everyone.kind, "delta": everyone.delta, "epsilon": Spread.of(everyone.epsilon)}
        data = {
            "finding": _finding(shown, _FEWEST),
            "protocol": self.protocol,
            "leakage": leakage if len(self.records) >= _FEWEST else None,
            "everyone": along if self.protocol.size >= _FEWEST else None,
            "deletions": [{"request": place, "verdict": each.verdict} for place, each in enumerate(self.deletions, 1)],
        }
        return {**json.loads(json.dumps(data, default=asdict)), "internal": list(data)}

    def to_dict(self) -> dict[str, Any]:
        """Every figure, with the records' ids."""
        data = json.loads(json.dumps({"finding": _finding(self), **asdict(self)}, default=lambda array: array.tolist()))
        return {**data, "internal": list(data)}

    def page(self) -> Page:
        protocol, add = self.protocol, self.leakage["add"]
        shares = {"Mean": add.share.mean, "Best tenth": add.share.best_tenth, "Worst tenth": add.share.worst_tenth}
        return Page(
            title="How much each record leaks",
            subtitle=f"{len(self.records):,} of {counted(protocol.size, protocol.unit)}, "
            f"{counted(protocol.steps, 'step')}, {protocol.clip}, noise multiplier {protocol.noise_multiplier:.3g}, "
            f"Renyi order {protocol.order:g}",
            internal=True,
            finding=_finding(self),
            highlights=[
                *(Highlight(name, percent(each), "of the worst case; add, estimate") for name, each in shares.items()),
                Highlight(
                    "Worst case",
                    f"epsilon {format_epsilon(protocol.epsilon)}",
                    f"a bound, at delta {protocol.delta:.3g}",
                ),
            ],
            sections=[
                *sections.deletions(self),
                sections.over_training(self),
                sections.everyone(self),
                *sections.comparisons(self),
                step_sections.one_step(self),
                step_sections.any_rule(self),
                sections.method(self),
            ],
        )


def _without_small_summaries(results: Results) -> Results:
    """One small part takes the others with it, since the whole less those would give it away."""
    correct, leakage = results.classified_correctly, results.leakage
    if correct is not None and any(0 < side.sum() < _FEWEST for side in (correct, ~correct)):
        leakage = {direction: replace(each, correct=None, wrong=None) for direction, each in leakage.items()}
    # The names of the user's own groups may be ids.
    classes = results.group_kind == "class" and all(group.units >= _FEWEST for group in results.groups)
    everyone = results.everyone if len(results.records) >= _FEWEST else replace(results.everyone, largest_error=None)
    return replace(results, leakage=leakage, everyone=everyone, groups=results.groups if classes else ())


def _finding(results: Results, fewest: int = 1) -> list[str]:
    """It quotes no figure of fewer than `fewest` studied records, or units."""
    protocol, add, everyone = results.protocol, results.leakage["add"], results.everyone
    found = [f"Figures of fewer than {fewest} records are not printed. They are in the whole report."]
    if len(results.records) >= fewest:
        worst = "all of it" if add.share.worst_tenth == 1 else f"{percent(add.share.worst_tenth)} or more"
        limit = percent(add.limit_by_runs[add.runs].mean)
        found = [
            f"On average a studied record leaks {percent(add.share.mean)} of the worst case. The best tenth leak "
            f"{percent(add.share.best_tenth)} or less, and the worst tenth {worst}.",
            f'These are estimates for the "add" direction from {counted(add.runs, "run")}, and few runs err low. The '
            f"upper limit at {protocol.confidence:.0%} confidence averages {limit}.",
        ]
        if add.correct and add.wrong:
            found[-1] += (
                f" Records that are classified correctly leak {percent(add.correct.mean)}, and the others "
                f"{percent(add.wrong.mean)}."
            )
    if protocol.measured_steps < protocol.steps:
        rest = "interpolated" if protocol.interpolated else "charged in full"
        found[-1] += f" Only {protocol.measured_steps:,} of the steps were measured, and the rest are {rest}."
    if protocol.size >= fewest:
        capped = (everyone.epsilon >= protocol.epsilon).mean()
        limit = (
            "the steps' worst case, {}."
            if protocol.caution
            else "the guarantee's {}, which is all that may be promised."
        )
        found.append(
            f"Along one run, the mean epsilon of all {counted(protocol.size, protocol.unit)} is "
            f"{everyone.epsilon.mean():.3g}, {article(everyone.kind)} at delta {everyone.delta:.3g}. {percent(capped)} "
            f"of them do no better than {limit.format(format_epsilon(protocol.epsilon))}"
        )
    if results.deletions:
        within = sum(each.verdict == "within" for each in results.deletions)
        found.append(
            f"Deletion requests: {within} within epsilon {results.deletions[0].tolerance:g} of training without the "
            f"record, and {len(results.deletions) - within} not established."
        )
    return [*found, *filter(None, [protocol.caution])]
