"""The results of a per-instance analysis, with their report."""

import json
from dataclasses import asdict
from typing import Any

from hushgrad.accounting.statement import counted, format_epsilon
from hushgrad.analysis.instances import sections, step_sections
from hushgrad.analysis.instances.results import Results
from hushgrad.analysis.instances.sections import article, percent
from hushgrad.report import Highlight, Page, Reportable


class InstancePrivacy(Results, Reportable):
    """Print it, `save_html` it, or read its figures. They are as private as the records, and none is a guarantee."""

    def __repr__(self) -> str:
        # A repr ends up in logs, so it holds no figure.
        return "<InstancePrivacy: internal>"

    def to_dict(self) -> dict[str, Any]:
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


def _finding(results: Results) -> list[str]:
    protocol, add, everyone = results.protocol, results.leakage["add"], results.everyone
    worst = "all of it" if add.share.worst_tenth == 1 else f"{percent(add.share.worst_tenth)} or more"
    found = [
        f"On average a studied record leaks {percent(add.share.mean)} of the worst case. The best tenth leak "
        f"{percent(add.share.best_tenth)} or less, and the worst tenth {worst}.",
        f'These are estimates for the "add" direction from {counted(add.runs, "run")}, and few runs err low. The upper '
        f"limit at {protocol.confidence:.0%} confidence averages {percent(add.limit_by_runs[add.runs].mean)}.",
    ]
    if add.correct and add.wrong:
        found[1] += (
            f" Records that are classified correctly leak {percent(add.correct.mean)}, and the others "
            f"{percent(add.wrong.mean)}."
        )
    if protocol.measured_steps < protocol.steps:
        rest = "interpolated" if protocol.interpolated else "charged in full"
        found[1] += f" Only {protocol.measured_steps:,} of the steps were measured, and the rest are {rest}."
    capped = (everyone.epsilon >= protocol.epsilon).mean()
    found.append(
        f"Along one run, the mean epsilon of all {counted(protocol.size, protocol.unit)} is "
        f"{everyone.epsilon.mean():.3g}, {article(everyone.kind)} for that run alone. {percent(capped)} of them do no "
        f"better than the guarantee's {format_epsilon(protocol.epsilon)}, which is all that may be promised."
    )
    if results.deletions:
        within = sum(each.verdict == "within" for each in results.deletions)
        found.append(
            f"Deletion requests: {within} within epsilon {results.deletions[0].tolerance:g} of training without the "
            f"record, and {len(results.deletions) - within} not established."
        )
    return found
