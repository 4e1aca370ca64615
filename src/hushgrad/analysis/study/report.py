"""`Study`, and the tables and charts of its report."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

from hushgrad.accounting import format_epsilon
from hushgrad.accounting.formatting import counted
from hushgrad.accounting.render import AUDIENCE_NAMES
from hushgrad.aliases import JsonObject
from hushgrad.analysis.error_split import SAMPLING_NAMES, error_chart, least_error
from hushgrad.analysis.experiments.estimates import IntervalEstimate
from hushgrad.analysis.experiments.measures import MEASURES
from hushgrad.analysis.experiments.output import plain_data
from hushgrad.analysis.study.arms import MAX_RATE_STEPS, RATE_FACTOR
from hushgrad.analysis.study.findings import advice, finding, format_difference, format_score
from hushgrad.analysis.study.results import ARMS, Arm, GradientSnapshot, GroupCost, GroupFigures, StudyResults
from hushgrad.report import (
    Chart,
    Highlight,
    Mark,
    Page,
    Reference,
    Reportable,
    Section,
    Series,
    Table,
    guarantee_blocks,
)

_COLOURS = {"ordinary": 6, "clipping_only": 0, "noise_only": 3, "private": 1}

_CHARTED_GROUPS = 10

_RUN_COLUMNS = ("Learning rate", "Failed", "Seconds")

_SHOWN_LAYERS = 8

# Dashed, so that an arm still shows where the same arm with noise lies on top of it.
_NOISED = ("noise_only", "private")


class Study(StudyResults, Reportable):
    """The result of `hg.study`. Print it, call `save_html`, or read its figures. No guarantee covers any of it."""

    def __repr__(self) -> str:
        return f"<Study: {finding(self)[0]}>"

    def to_dict(self) -> JsonObject:
        """Return the finding, the advice and every figure, as JSON can hold them."""
        data = {
            "finding": finding(self),
            "advice": advice(self),
            **{field.name: plain_data(getattr(self, field.name)) for field in fields(self)},
            "best_clip": least_error(self.errors).clip if self.errors else None,
            "planned_guarantee": self.planned_guarantee.to_dict(),
        }
        return {**data, "internal": list(data)}

    def page(self) -> Page:
        """Return the report."""
        protocol = self.protocol
        return Page(
            title="Where the loss came from"
            if self.measure == "loss"
            else f"Where the {self.primary_measure.name} went",
            subtitle=f"{counted(protocol.size, protocol.unit)}, {counted(protocol.steps, protocol.step)}, "
            f"{protocol.clip}, noise multiplier {protocol.noise_multiplier:.3g}, "
            f"{counted(len(protocol.seeds), 'seed')}",
            internal=True,
            finding=finding(self),
            highlights=_highlights(self),
            advice=advice(self),
            sections=[
                _arms_section(self),
                *_gaps_sections(self),
                *_groups_sections(self),
                *_comparisons_sections(self),
                *_gradient_sections(self),
                *_group_detail_sections(self),
                _guarantee_section(self),
                _protocol_section(self),
            ],
        )


def _highlights(study: StudyResults) -> list[Highlight]:
    show_score = partial(format_score, study)
    show_difference = partial(format_difference, study)
    found = []
    for arm in ("ordinary", "private"):
        score = study.score(study.arms[arm])
        if score is not None:
            label = f"{ARMS[arm]} {study.primary_measure.name}"
            found.append(Highlight(label, show_score(score.value), _range(score, show_score)))
    unit = " points" if study.measure == "accuracy" else ""
    for label, lost in (("Lost to clipping", study.lost.clipping), ("Lost to noise", study.lost.noise)):
        if lost is not None:
            found.append(Highlight(label, show_difference(lost.value) + unit, _range(lost, show_difference)))
    return found


def _arms_section(study: StudyResults) -> Section:
    lost = study.lost
    parts = {
        "To clipping": lost.clipping,
        "To noise, after clipping": lost.noise,
        "In all": lost.total,
        "To noise without clipping (a control)": lost.noise_alone,
    }
    scores = [study.score(arm) for arm in study.arms.values()]
    useless = "commonest class" if study.measure == "accuracy" else "chance"
    baseline = [Reference(useless, y=study.chance)] if study.chance else []
    charts = [
        _bars(study, _lost_title(study), [_series("", list(parts), list(parts.values()))]),
        _bars(study, f"Held-out {study.primary_measure.name}", [_series("", list(ARMS.values()), scores, 5)], baseline),
    ]
    rows = [[ARMS[name], *_score_cells(study, arm), *_run_cells(arm)] for name, arm in study.arms.items()]
    shared = "batches and steps" if study.protocol.federation is None else "cohorts, batches and rounds"
    note = (
        f"The arms share initial weights, {shared}. Only the private one would have a guarantee: "
        "noise without clipping protects nothing."
    )
    return Section("The four arms", [*charts, Table(["Arm", *_score_columns(study), *_RUN_COLUMNS], rows, note=note)])


def _gaps_sections(study: StudyResults) -> list[Section]:
    gaps = study.gaps
    if gaps is None:
        return []
    scores = {name: study.score(arm) for name, arm in study.arms.items()}
    steps = [
        ("Boosted trees, on the raw cells", gaps.trees, "", None),
        ("Boosted trees, on the encoded cells", gaps.encoded_trees, "the encoding", gaps.encoding),
        (ARMS["ordinary"], scores["ordinary"], "the model's form", gaps.form),
        (ARMS["clipping_only"], scores["clipping_only"], "clipping", study.lost.clipping),
        (ARMS["private"], scores["private"], "noise", study.lost.noise),
        ("Private and calibrated, as released", gaps.calibrated, "calibration", gaps.calibration),
    ]
    rows = [
        [name, _cell(score, study.primary_measure.shown), cause if lost else "-", _difference_cell(study, lost)]
        for name, score, cause, lost in steps
        if score is not None
    ]
    columns = ["Model", study.primary_measure.title, "Step", "Lost, points" if study.measure == "accuracy" else "Lost"]
    note = "Each loss is from the row above, and below zero it is a gain."
    if gaps.of_table and gaps.encoded_trees is None:
        note += " Boosted trees need scikit-learn, and at most 20 classes."
    return [Section("Step by step, to the released model", [Table(columns, rows, note=note)])]


def _groups_sections(study: StudyResults) -> list[Section]:
    if not study.groups:
        return []
    ranked = study.ranked_groups()
    shown = ranked[:_CHARTED_GROUPS]
    names = [group.name for group in shown]
    note = f"The {len(shown)} that lose most." if len(shown) < len(ranked) else ""
    causes = [
        _series("To clipping", names, [group.lost.clipping for group in shown], _COLOURS["clipping_only"]),
        _series("To noise", names, [group.lost.noise for group in shown], _COLOURS["noise_only"]),
    ]
    rates = [
        _series(ARMS[arm], names, [group.arms[arm].clip_rate for group in shown], _COLOURS[arm])
        for arm in ("ordinary", "private")
    ]
    clip_rate_charts = []
    if study.protocol.probe_size:
        clip_rate_charts.append(
            Chart(_clip_rate_title(study), rates, kind="bars", percent=True, y_range=(0, None), note=note)
        )
    if not study.groups_are_scored:
        title = f"Who is clipped, by {study.group_kind}"
        return [Section(title, clip_rate_charts, in_text=False)] if clip_rate_charts else []
    charts = [_bars(study, _lost_title(study), causes, note=note), *clip_rate_charts]
    unit = ", points" if study.measure == "accuracy" else ""
    columns = [
        study.group_kind.capitalize(),
        "Examples",
        f"Lost to clipping{unit}",
        f"Lost to noise{unit}",
        f"In all{unit}",
    ]
    rows = [
        [
            g.name,
            f"{g.examples:,}",
            *(_difference_cell(study, part) for part in (g.lost.clipping, g.lost.noise, g.lost.total)),
        ]
        for g in ranked
    ]
    return [Section(f"Who pays, by {study.group_kind}", [*charts, Table(columns, rows)])]


def _group_detail_sections(study: StudyResults) -> list[Section]:
    tables = [_group_table(study, group) for group in study.groups]
    title = f"Each {study.group_kind} in each arm"
    return [Section(title, tables, in_text=False)] if tables else []


def _comparisons_sections(study: StudyResults) -> list[Section]:
    if not study.comparisons:
        return []
    private = study.arms["private"]
    measure = study.primary_measure.title
    rows = [[f"{study.protocol.clip} (private arm)", _score_cells(study, private)[0], "-", *_run_cells(private)]]
    rows += [
        [c.name, _score_cells(study, c.arm)[0], _difference_cell(study, c.gain), *_run_cells(c.arm)]
        for c in study.comparisons
    ]
    note = "A gain is over the private arm, and above zero is better. Each setting has its own learning rate."
    if not all(each.unit == study.protocol.unit for each in study.comparisons):
        note += " The same epsilon for a smaller unit is weaker protection, so a gain there is not free."
    gain = "Gain, points" if study.measure == "accuracy" else "Gain"
    table = Table(["Setting", measure, gain, *_RUN_COLUMNS], rows, note=note)
    return [Section("Other settings at the same epsilon and delta", [table])]


def _guarantee_section(study: StudyResults) -> Section:
    planned = study.planned_guarantee
    against = "" if planned.federation is None else f", against {AUDIENCE_NAMES[planned.federation.binds]}"
    opening = (
        f"A real run with the private arm's settings would have epsilon {format_epsilon(planned.epsilon)} at delta "
        f"{format_epsilon(planned.delta)}, for one {planned.unit}{against}. The study itself has no guarantee. "
        "Settings chosen from it depend on the data, and a later run's guarantee does not cover that choice: study "
        "public or proxy data, or search with hushgrad tune, which is charged."
    )
    _, *facts = guarantee_blocks(replace(planned, void=None))
    return Section("The guarantee that a real run would have", [opening, *facts], in_text=False)


def _protocol_section(study: StudyResults) -> Section:
    p = study.protocol
    chooser = MEASURES[study.protocol.chosen_by].name
    source = "The test data" if p.has_test_data else "For want of test data, a quarter of the training data"
    search = "Every arm and setting keeps its starting rate, which may suit some better than others."
    if p.tuned:
        search = (
            f"On the first seed, each arm's rate is divided by {RATE_FACTOR} while that improves the validation "
            f"{chooser} by over a standard error, or else multiplied, at most {MAX_RATE_STEPS} times. "
            "The best run counts as that seed's."
        )
    probed = "training unit" if p.contribution == "gradient" else "client"
    rows = {
        "Training": f"{counted(p.steps, 'step')} of {p.optimizer} on {counted(p.size, p.unit)}, with "
        f"{SAMPLING_NAMES[p.sampling]}, batch {p.batch_size:,}, {p.clip} and "
        f"noise multiplier {p.noise_multiplier:.4g}.",
        "Seeds": f"{', '.join(map(str, p.seeds))}. A seed fixes the initial weights, the batches and the noise.",
        "Held-out data": f"{source} is divided by unit: {counted(p.validation_examples, 'example')} choose learning "
        f"rates, and the other {p.scored_examples:,} give every result.",
        "Learning rates": search,
        "Intervals": "95%, for other seeds and another sample of held-out units. Differences are paired by seed "
        "and example. Clip rates and norms by group have intervals over seeds alone.",
        "Probes": f"Each looks at a fresh sample of {counted(p.probe_size, probed)}. Squared bias and cosines "
        "are corrected for that sample's own error.",
        "Running time": "The median of one training, without probes and scoring. Arms that do not clip use "
        + ("plain autograd." if p.plain_autograd else "the private engine with no limit, which is slower than plain."),
    }
    if p.federation is not None:
        rows["Training"] = (
            f"{counted(p.steps, 'round')} on {p.federation}; {p.clip} and noise multiplier {p.noise_multiplier:.4g}. "
            f"The server steps by {p.optimizer}, and the learning rates shown are its."
        )
        rows["Running time"] = "The median of one training, without probes and scoring. Every arm runs the same code."
    if not p.probe_size:
        rows["Probes"] = "None: they need 8 units, Gaussian noise, and a clipping norm that all the clients share."
    named = {ARMS[name]: arm for name, arm in study.arms.items()} | {each.name: each.arm for each in study.comparisons}
    tried = Table(
        ["Arm", f"Validation {chooser} at each learning rate"],
        [(name, _tried(study, arm)) for name, arm in named.items()],
    )
    tables = [Table(["Part", "How"], list(rows.items()))]
    if p.tuned:
        tables.append(tried)
    return Section("Protocol", tables, in_text=False)


def _clip_rate_title(study: StudyResults) -> str:
    return f"{study.protocol.contribution.capitalize()}s above the clipping norm"


def _run_cells(arm: Arm) -> list[str]:
    rate = "-" if arm.learning_rate is None else f"{arm.learning_rate:.3g}"
    return [rate, f"{arm.failed} of {arm.runs}", "-" if arm.seconds is None else f"{arm.seconds:,.2f}"]


def _tried(study: StudyResults, arm: Arm) -> str:
    ordered = sorted(arm.tried, key=lambda tried: tried.learning_rate or 0)
    shown = MEASURES[study.protocol.chosen_by].shown
    return "; ".join(f"{'failed' if t.score is None else shown(t.score)} at {t.learning_rate:.3g}" for t in ordered)


def _score_columns(study: StudyResults) -> list[str]:
    return ["Loss"] if study.measure == "loss" else [study.primary_measure.title, "Loss"]


def _score_cells(study: StudyResults, figures: Arm | GroupFigures) -> list[str]:
    score = [] if study.measure == "loss" else [_cell(study.score(figures), study.primary_measure.shown)]
    return [*score, _cell(figures.loss, "{:#.3g}".format)]


def _group_table(study: StudyResults, group: GroupCost) -> Table:
    first = 0 if study.groups_are_scored else -1
    rows = [
        [
            ARMS[name],
            *_score_cells(study, own)[first:],
            _cell(own.clip_rate, "{:.1%}".format),
            _cell(own.median_norm, "{:.3g}".format),
        ]
        for name, own in group.arms.items()
    ]
    return Table(
        ["Arm", *_score_columns(study)[first:], "Above the clipping norm", "Median norm"], rows, title=group.name
    )


def _difference_cell(study: StudyResults, estimate: IntervalEstimate | None) -> str:
    return _cell(estimate, lambda value: format_difference(study, value))


def _cell(estimate: IntervalEstimate | None, show: Callable[[float], str]) -> str:
    if estimate is None:
        return "-"
    ends = _range(estimate, show)
    return f"{show(estimate.value)} ({ends})" if ends else show(estimate.value)


def _range(estimate: IntervalEstimate, show: Callable[[float], str]) -> str:
    return "" if estimate.low is None or estimate.high is None else f"{show(estimate.low)} to {show(estimate.high)}"


def _lost_title(study: StudyResults) -> str:
    return "Loss added" if study.measure == "loss" else f"{study.primary_measure.title} lost"


def _series(
    name: str, categories: Sequence[str], estimates: Sequence[IntervalEstimate | None], colour: int = 0
) -> Series:
    value, low, high = ([getattr(each, end, None) for each in estimates] for end in ("value", "low", "high"))
    return Series(name, categories, value, low=low, high=high, colour=colour)


def _bars(
    study: StudyResults, title: str, series: list[Series], references: Sequence[Reference] = (), note: str = ""
) -> Chart:
    return Chart(title, series, kind="bars", percent=study.measure == "accuracy", references=references, note=note)


def _gradient_sections(study: StudyResults) -> list[Section]:
    course = study.arms["private"].course
    if not course:
        return []
    steps = [snapshot.step for snapshot in course]
    best = least_error(study.errors)
    what = study.protocol.contribution
    clip_rates = _step_chart(
        study, _clip_rate_title(study), _series_by_arm(study, lambda m: m.clip_rate), percent=True, y_range=(0, 1.03)
    )
    norms = [
        Series(
            "Median",
            steps,
            [m.norms["p50"] for m in course],
            low=[m.norms["p10"] for m in course],
            high=[m.norms["p90"] for m in course],
        ),
        Series("99th percentile", steps, [snapshot.norms["p99"] for snapshot in course], colour=5),
        Series("Clipping norm", steps, [snapshot.threshold for snapshot in course], style="dashed", colour=6),
        Series(
            "Clipping norm of least error", steps, [snapshot.best_clip for snapshot in course], style="points", colour=2
        ),
    ]
    layer_charts, layer_tables = _layer_blocks(study, course)
    lowest = min(min(m.norms["p50"], m.threshold, m.best_clip or m.threshold) for m in course)
    steady = len({snapshot.threshold for snapshot in course}) == 1
    charts = [
        clip_rates,
        _step_chart(
            study,
            f"{what.capitalize()} norms in the private arm",
            norms,
            log_y=True,
            y_range=(lowest / 10 if lowest else None, None),
            note="The band runs from the 10th to the 90th percentile.",
        ),
        _cosine_chart(
            study,
            f"Cosine of the clipped and the true mean {what}",
            lambda snapshot: (snapshot.cosine, snapshot.reversed),
            ("clipping_only", "private"),
            "A ring marks a reversal beyond sampling error. A gap is a mean too near zero to have a direction.",
        ),
        _cosine_chart(
            study,
            f"Cosine of {study.protocol.optimizer}'s step and the true way down",
            lambda snapshot: (snapshot.update_cosine, snapshot.uphill),
            tuple(ARMS),
            "The step that was really taken, after any momentum, scaling and noise. A ring marks one that went uphill.",
        ),
        error_chart(
            study.errors,
            in_use=course[0].threshold if steady else None,
            note=f"Averaged over the private arm's steps. Least error, here at {best.clip:.3g}, need not train best: "
            "noise averages out over the steps, and a higher learning rate undoes mere shrinking.",
        ),
        *layer_charts,
    ]
    columns = [
        study.protocol.step.capitalize(),
        "Clipped",
        "Median norm",
        "99th percentile",
        "Cosine",
        "After the optimizer",
        "Least error at",
    ]
    rows = [
        [
            f"{m.step:,}",
            f"{m.clip_rate:.1%}",
            *(f"{m.norms[name]:.3g}" for name in ("p50", "p99")),
            _cosine_cell(m.cosine, "reversed" if m.reversed else ""),
            _cosine_cell(m.update_cosine, "uphill" if m.uphill else ""),
            f"{m.best_clip:.3g}",
        ]
        for m in course
    ]
    tables = [Table(columns, rows, title="The private arm"), *layer_tables]
    return [Section("Along training", [*charts, *tables], in_text=False)]


def _step_chart(study: StudyResults, title: str, series: list[Series], **style: Any) -> Chart:
    return Chart(title, series, x_label=study.protocol.step.capitalize(), **style)


def _series_by_arm(
    study: StudyResults, figure: Callable[[GradientSnapshot], float | None], names: tuple[str, ...] = tuple(ARMS)
) -> list[Series]:
    courses = {name: study.arms[name].course for name in names}
    return [
        Series(
            ARMS[name],
            [m.step for m in course],
            list(map(figure, course)),
            style="dashed+points" if name in _NOISED else "line+points",
            colour=_COLOURS[name],
        )
        for name, course in courses.items()
    ]


def _cosine_chart(
    study: StudyResults,
    title: str,
    read: Callable[[GradientSnapshot], tuple[float | None, bool]],
    names: tuple[str, ...],
    note: str,
) -> Chart:
    snapshots = [(snapshot.step, *read(snapshot)) for name in names for snapshot in study.arms[name].course]
    return _step_chart(
        study,
        title,
        _series_by_arm(study, lambda snapshot: read(snapshot)[0], names),
        y_range=(-1.1, 1.1),
        marks=[Mark("", step, cosine) for step, cosine, flagged in snapshots if flagged and cosine is not None],
        references=[Reference("", y=0)],
        note=note,
    )


def _layer_blocks(study: StudyResults, course: tuple[GradientSnapshot, ...]) -> tuple[list[Chart], list[Table]]:
    layers = sorted(course[0].layer_norms, key=lambda name: -sum(m.layer_norms[name]["p90"] for m in course))
    if len(layers) < 2:
        return [], []
    shown = {name: f"Layer {name}" if name else "The model's own" for name in layers[:_SHOWN_LAYERS]}
    steps = [snapshot.step for snapshot in course]
    last = course[-1]
    series = [Series(label, steps, [m.layer_norms[name]["p90"] for m in course]) for name, label in shown.items()]
    note = ""
    if len(layers) > len(shown):
        note = f"The largest {len(shown)} of {len(layers)} layers. The study's figures have them all."
    chart = _step_chart(
        study, "Norms by layer, 90th percentile", series, log_y=True, note=f"In the private arm. {note}"
    )
    rows = [[label, *(f"{value:.3g}" for value in last.layer_norms[name].values())] for name, label in shown.items()]
    columns = ["Layer", "10th percentile", "Median", "90th percentile", "99th percentile"]
    return [chart], [
        Table(columns, rows, title=f"Its norms by layer at {study.protocol.step} {last.step:,}", note=note)
    ]


def _cosine_cell(value: float | None, flag: str) -> str:
    return " ".join(filter(None, ["-" if value is None else f"{value:.2f}", flag]))
