"""The appendix on the training in a release's report. It is given nothing that the guarantee does not cover."""

from collections.abc import Sequence
from typing import Any

from hushgrad.accounting import Guarantee, Plan
from hushgrad.accounting.render import plan_rows
from hushgrad.aliases import JsonObject
from hushgrad.report import Chart, Facts, Page, Reference, Section, Series
from hushgrad.report.blocks import Block
from hushgrad.training.diagnostics import Findings, NoisedMean

_STDS_FOR_95_PERCENT = 1.96
_BIAS = {
    "reversed": "Clipping reversed the gradient: the updates went against the unclipped gradient.",
    "opposed": "Clipping bent the gradient: what it cut off pulled against the updates.",
    "none seen": "The diagnostics saw no sign that clipping worked against the true gradient. That is not proof.",
    "unmeasured": "The run was too short to measure clipping bias.",
}


def release_page(
    guarantee: Guarantee,
    plan: Plan,
    steps_taken: int,
    *,
    findings: Findings | None,
    validation: Sequence[JsonObject],
) -> Page:
    """Return the report of a run that took `steps_taken` of the steps of `plan`, with any diagnostics and checks."""
    finding = []
    advice = []
    sections = []
    if steps_taken < plan.steps:
        finding.append(f"Training stopped after {steps_taken:,} of {plan.steps:,} steps. All of them are charged.")
    if findings is not None:
        clip_rate = min(1, max(0, findings.clip_rate.value))
        clipped = f"About {clip_rate:.0%} of the gradients were longer than the clipping norm."
        finding.append(f"{_BIAS[findings.bias]} {clipped}")
        if findings.bias in ("reversed", "opposed"):
            advice.append(
                "Raise the clipping norm and lower the learning rate by the same factor, or weight rare cases in "
                "the loss."
            )
        sections.append(Section("Private diagnostics", _diagnostics(findings)))
    if validation:
        best = next(check for check in validation if check["best"])
        finding.append(f"The weights are those of the best validation check, after {best['steps']:,} steps.")
        steps = [check["steps"] for check in validation]
        scores = Series("score", steps, [check["score"] for check in validation], style="line+points")
        sections.append(Section("Validation", [Chart("Validation score", [scores], x_label="Step")]))
    sections.append(Section("Protocol", [Facts(plan_rows(plan))]))
    return Page(title="The training", internal=False, finding=finding, advice=advice, sections=sections)


def _diagnostics(findings: Findings) -> list[Block]:
    steps = [window.step + 1 for window in findings.windows]
    edges = [*findings.edges, 2 * findings.edges[-1]]
    blocks: list[Block] = [
        "Every figure here has noise, and was charged with the gradients. Bands and whiskers are 95% intervals.",
        Chart("Training loss", [_series("loss", steps, [w.loss for w in findings.windows])], x_label="Step"),
        Chart(
            "Gradients longer than the clipping norm",
            [_series("fraction", steps, [window.clip_rate for window in findings.windows])],
            x_label="Step",
            percent=True,
        ),
        Chart(
            "Gradient norms",
            [_series("fraction", edges, findings.histogram, style="line+points")],
            x_label="Upper edge of the bin, in clipping norms",
            log_x=True,
            percent=True,
            references=[Reference("clipping norm", x=1)],
            note="The first and last bins hold everything beyond them.",
        ),
    ]
    if findings.unclipped is not None and findings.clipped is not None:
        blocks.append(
            Chart(
                "Mean gradient along the previous update, in clipping norms",
                [_series("mean", ["clipped", "unclipped"], [findings.clipped, findings.unclipped])],
                kind="bars",
                references=[Reference("", y=0)],
                note="Opposite signs mean that clipping reversed the gradient.",
            )
        )
    if len({window.threshold for window in findings.windows}) > 1:
        norms = Series("clipping norm", steps, [window.threshold for window in findings.windows])
        blocks.append(Chart("Clipping norm", [norms], x_label="Step", log_y=True))
    return blocks


def _series(name: str, x: Sequence[float] | Sequence[str], estimates: Sequence[NoisedMean], **style: Any) -> Series:
    middle = [value for value, _ in estimates]
    low = [value - _STDS_FOR_95_PERCENT * error for value, error in estimates]
    high = [value + _STDS_FOR_95_PERCENT * error for value, error in estimates]
    return Series(name, x, middle, low=low, high=high, **style)
