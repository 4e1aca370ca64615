"""The evidence in a study's report: its tables and charts, the guarantee and the protocol."""

from collections.abc import Callable, Sequence

from hushgrad.accounting import format_epsilon
from hushgrad.accounting.statement import AUDIENCE_NAMES
from hushgrad.accounting.wording import counted
from hushgrad.analysis.error_split import SAMPLERS
from hushgrad.analysis.experiments.estimates import Estimate
from hushgrad.analysis.experiments.measures import MEASURES
from hushgrad.analysis.study.phrases import difference, level
from hushgrad.analysis.study.rate_search import FACTOR, FARTHEST
from hushgrad.analysis.study.results import ARMS, Arm, Group, GroupFigures, Results
from hushgrad.report import Chart, Highlight, Preformatted, Reference, Section, Series, Table

COLOURS = {"ordinary": 6, "clipping_only": 0, "noise_only": 3, "private": 1}

_CHARTED_GROUPS = 10
_EFFORT = ("Learning rate", "Failed", "Seconds")


def highlights(study: Results) -> list[Highlight]:
    levels = {f"{ARMS[name]} {study.judged_by.name}": study.score(study.arms[name]) for name in ("ordinary", "private")}
    losses = {"Lost to clipping": study.lost.clipping, "Lost to noise": study.lost.noise}
    unit = " points" if study.measure == "accuracy" else ""
    return [
        *(
            Highlight(name, level(study, e.value), _range(e, lambda x: level(study, x)))
            for name, e in levels.items()
            if e
        ),
        *(
            Highlight(name, difference(study, e.value) + unit, _range(e, lambda x: difference(study, x)))
            for name, e in losses.items()
            if e
        ),
    ]


def arms(study: Results) -> Section:
    lost = study.lost
    parts = {"To clipping": lost.clipping, "To noise, after clipping": lost.noise, "In all": lost.total}
    parts |= {"To noise without clipping (a control)": lost.noise_alone}
    scores = [study.score(arm) for arm in study.arms.values()]
    useless = "commonest class" if study.measure == "accuracy" else "chance"
    baseline = [Reference(useless, y=study.chance)] if study.chance else []
    charts = [
        _bars(study, _lost_title(study), [_series("", list(parts), list(parts.values()))]),
        _bars(study, f"Held-out {study.judged_by.name}", [_series("", list(ARMS.values()), scores, 5)], baseline),
    ]
    rows = [[ARMS[name], *_figures(study, arm), *_effort(arm)] for name, arm in study.arms.items()]
    shared = "batches and steps" if study.protocol.federation is None else "cohorts, batches and rounds"
    note = (
        f"The arms share initial weights, {shared}. Only the private one would have a guarantee: "
        "noise without clipping protects nothing."
    )
    return Section("The four arms", [*charts, Table(["Arm", *_measures(study), *_EFFORT], rows, note=note)])


def groups(study: Results) -> list[Section]:
    if not study.groups:
        return []
    ranked = study.ranked_groups()
    shown = ranked[:_CHARTED_GROUPS]
    names = [group.name for group in shown]
    note = f"The {len(shown)} that lose most." if len(shown) < len(ranked) else ""
    causes = [
        _series("To clipping", names, [group.lost.clipping for group in shown], COLOURS["clipping_only"]),
        _series("To noise", names, [group.lost.noise for group in shown], COLOURS["noise_only"]),
    ]
    rates = [
        _series(ARMS[arm], names, [group.arms[arm].clip_rate for group in shown], COLOURS[arm])
        for arm in ("ordinary", "private")
    ]
    charts = [
        _bars(study, _lost_title(study), causes, note=note),
        Chart(above_threshold(study), rates, kind="bars", percent=True, y_range=(0, None), note=note),
    ][: 2 if study.protocol.probe_size else 1]
    if not study.groups_are_scored:
        return [Section(f"Who is clipped, by {study.group_kind}", charts[1:], in_text=False)] if charts[1:] else []
    unit = ", points" if study.measure == "accuracy" else ""
    columns = [
        study.group_kind.capitalize(),
        "Examples",
        f"Lost to clipping{unit}",
        f"Lost to noise{unit}",
        f"In all{unit}",
    ]
    rows = [
        [g.name, f"{g.examples:,}", *(_gap(study, part) for part in (g.lost.clipping, g.lost.noise, g.lost.total))]
        for g in ranked
    ]
    return [Section(f"Who pays, by {study.group_kind}", [*charts, Table(columns, rows)])]


def groups_in_full(study: Results) -> list[Section]:
    tables = [_group_table(study, group) for group in study.groups]
    title = f"Each {study.group_kind} in each arm"
    return [Section(title, tables, in_text=False)] if tables else []


def comparisons(study: Results) -> list[Section]:
    if not study.comparisons:
        return []
    private, measure = study.arms["private"], study.judged_by.title
    rows = [[f"{study.protocol.clip} (private arm)", _figures(study, private)[0], "-", *_effort(private)]]
    rows += [[c.name, _figures(study, c.arm)[0], _gap(study, c.gain), *_effort(c.arm)] for c in study.comparisons]
    note = "A gain is over the private arm, and above zero is better. Each setting has its own learning rate."
    if not all(each.unit == study.protocol.unit for each in study.comparisons):
        note += " The same epsilon for a smaller unit is weaker protection, so a gain there is not free."
    gain = "Gain, points" if study.measure == "accuracy" else "Gain"
    table = Table(["Setting", measure, gain, *_EFFORT], rows, note=note)
    return [Section("Other settings at the same epsilon and delta", [table])]


def guarantee(study: Results) -> Section:
    planned = study.planned_guarantee
    against = "" if planned.federation is None else f", against {AUDIENCE_NAMES[planned.federation.binds]}"
    opening = (
        f"A real run with the private arm's settings would have epsilon {format_epsilon(planned.epsilon)} at delta "
        f"{format_epsilon(planned.delta)}, for one {planned.unit}{against}. The study itself has no guarantee. "
        "Settings chosen from it depend on the data, and a later run's guarantee does not cover that choice: study "
        "public or stand-in data, or search with hushgrad tune, which is charged."
    )
    return Section("The guarantee that a real run would have", [opening, Preformatted(str(planned))], in_text=False)


def protocol(study: Results) -> Section:
    p, chooser = study.protocol, MEASURES[study.protocol.chosen_by].name
    source = "The test data" if p.has_test_data else "For want of test data, a quarter of the training data"
    search = "Every arm and setting keeps its starting rate, which may suit some better than others."
    if p.tuned:
        search = (
            f"On the first seed, each arm's rate is divided by {FACTOR} while that improves the validation "
            f"{chooser} by over a standard error, or else multiplied, at most {FARTHEST} times. "
            "The best run counts as that seed's."
        )
    probed = "training unit" if p.contribution == "gradient" else "client"
    rows = {
        "Training": f"{counted(p.steps, 'step')} of {p.optimizer} on {counted(p.size, p.unit)}, with "
        f"{SAMPLERS[p.sampling]}, batch {p.batch_size:,}, {p.clip} and noise multiplier {p.noise_multiplier:.4g}.",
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
        rows["Probes"] = "None: they need 8 units, Gaussian noise, and a threshold that all the clients share."
    named = {ARMS[name]: arm for name, arm in study.arms.items()} | {each.name: each.arm for each in study.comparisons}
    tried = Table(
        ["Arm", f"Validation {chooser} at each learning rate"],
        [(name, _tried(study, arm)) for name, arm in named.items()],
    )
    return Section(
        "Protocol", [Table(["Part", "How"], list(rows.items())), *([tried] if p.tuned else [])], in_text=False
    )


def above_threshold(study: Results) -> str:
    return f"{study.protocol.contribution.capitalize()}s above the threshold"


def _effort(arm: Arm) -> list[str]:
    rate = "-" if arm.learning_rate is None else f"{arm.learning_rate:.3g}"
    return [rate, f"{arm.failed} of {arm.runs}", "-" if arm.seconds is None else f"{arm.seconds:,.2f}"]


def _tried(study: Results, arm: Arm) -> str:
    ordered = sorted(arm.tried, key=lambda tried: tried.learning_rate or 0)
    shown = MEASURES[study.protocol.chosen_by].shown
    return "; ".join(f"{'failed' if t.score is None else shown(t.score)} at {t.learning_rate:.3g}" for t in ordered)


def _measures(study: Results) -> list[str]:
    return ["Loss"] if study.measure == "loss" else [study.judged_by.title, "Loss"]


def _figures(study: Results, figures: Arm | GroupFigures) -> list[str]:
    score = [] if study.measure == "loss" else [_cell(study.score(figures), study.judged_by.shown)]
    return [*score, _cell(figures.loss, "{:#.3g}".format)]


def _group_table(study: Results, group: Group) -> Table:
    first = 0 if study.groups_are_scored else -1
    rows = [
        [
            ARMS[name],
            *_figures(study, own)[first:],
            _cell(own.clip_rate, "{:.1%}".format),
            _cell(own.median_norm, "{:.3g}".format),
        ]
        for name, own in group.arms.items()
    ]
    return Table(["Arm", *_measures(study)[first:], "Above the threshold", "Median norm"], rows, title=group.name)


def _gap(study: Results, estimate: Estimate | None) -> str:
    return _cell(estimate, lambda value: difference(study, value))


def _cell(estimate: Estimate | None, show: Callable[[float], str]) -> str:
    if estimate is None:
        return "-"
    return show(estimate.value) + (f" ({ends})" if (ends := _range(estimate, show)) else "")


def _range(estimate: Estimate, show: Callable[[float], str]) -> str:
    return "" if estimate.low is None or estimate.high is None else f"{show(estimate.low)} to {show(estimate.high)}"


def _lost_title(study: Results) -> str:
    return "Loss added" if study.measure == "loss" else f"{study.judged_by.title} lost"


def _series(name: str, categories: Sequence[str], estimates: Sequence[Estimate | None], colour: int = 0) -> Series:
    value, low, high = ([getattr(each, end, None) for each in estimates] for end in ("value", "low", "high"))
    return Series(name, categories, value, low=low, high=high, colour=colour)


def _bars(
    study: Results, title: str, series: list[Series], references: Sequence[Reference] = (), note: str = ""
) -> Chart:
    return Chart(title, series, kind="bars", percent=study.measure == "accuracy", references=references, note=note)
