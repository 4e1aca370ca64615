"""The part of a study's report that follows the gradients along training."""

from collections.abc import Callable
from typing import Any

from hushgrad.analysis.error_split import error_chart, least
from hushgrad.analysis.study.course import Moment
from hushgrad.analysis.study.results import ARMS, Results
from hushgrad.analysis.study.sections import COLOURS, above_threshold
from hushgrad.report import Chart, Mark, Reference, Section, Series, Table

_SHOWN_LAYERS = 8
# Dashed, so that an arm still shows where the same arm with noise lies on top of it.
_NOISED = ("noise_only", "private")


def along_training(study: Results) -> list[Section]:
    course = study.arms["private"].course
    if not course:
        return []
    steps, best = [moment.step for moment in course], least(study.errors)
    what = study.protocol.contribution
    clip_rates = _along(
        study, above_threshold(study), _by_arm(study, lambda m: m.clip_rate), percent=True, y_range=(0, 1.03)
    )
    norms = [
        Series(
            "Median",
            steps,
            [m.norms["p50"] for m in course],
            low=[m.norms["p10"] for m in course],
            high=[m.norms["p90"] for m in course],
        ),
        Series("99th percentile", steps, [moment.norms["p99"] for moment in course], colour=5),
        Series("Threshold", steps, [moment.threshold for moment in course], style="dashed", colour=6),
        Series("Threshold of least error", steps, [moment.best_clip for moment in course], style="points", colour=2),
    ]
    layer_charts, layer_tables = _layers(study, course)
    steady = len({moment.threshold for moment in course}) == 1
    charts = [
        clip_rates,
        _along(
            study,
            f"{what.capitalize()} norms in the private arm",
            norms,
            log_y=True,
            y_range=(
                min(min(m.norms["p50"], m.threshold, m.best_clip or m.threshold) for m in course) / 10 or None,
                None,
            ),
            note="The band runs from the 10th to the 90th percentile.",
        ),
        _cosines(
            study,
            f"Cosine of the clipped and the true mean {what}",
            lambda moment: (moment.cosine, moment.reversed),
            ("clipping_only", "private"),
            "A ring marks a reversal beyond sampling error. A gap is a mean too near zero to have a direction.",
        ),
        _cosines(
            study,
            f"Cosine of {study.protocol.optimizer}'s step and the true way down",
            lambda moment: (moment.update_cosine, moment.uphill),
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
            _cosine(m.cosine, "reversed" * m.reversed),
            _cosine(m.update_cosine, "uphill" * m.uphill),
            f"{m.best_clip:.3g}",
        ]
        for m in course
    ]
    tables = [Table(columns, rows, title="The private arm"), *layer_tables]
    return [Section("Along training", [*charts, *tables], in_text=False)]


def _along(study: Results, title: str, series: list[Series], **style: Any) -> Chart:
    return Chart(title, series, x_label=study.protocol.step.capitalize(), **style)


def _by_arm(
    study: Results, figure: Callable[[Moment], float | None], names: tuple[str, ...] = tuple(ARMS)
) -> list[Series]:
    courses = {name: study.arms[name].course for name in names}
    return [
        Series(
            ARMS[name],
            [m.step for m in course],
            list(map(figure, course)),
            style="dashed+points" if name in _NOISED else "line+points",
            colour=COLOURS[name],
        )
        for name, course in courses.items()
    ]


def _cosines(
    study: Results, title: str, read: Callable[[Moment], tuple[float | None, bool]], names: tuple[str, ...], note: str
) -> Chart:
    moments = [(moment.step, *read(moment)) for name in names for moment in study.arms[name].course]
    return _along(
        study,
        title,
        _by_arm(study, lambda moment: read(moment)[0], names),
        y_range=(-1.1, 1.1),
        marks=[Mark("", step, cosine) for step, cosine, flagged in moments if flagged and cosine is not None],
        references=[Reference("", y=0)],
        note=note,
    )


def _layers(study: Results, course: tuple[Moment, ...]) -> tuple[list[Chart], list[Table]]:
    layers = sorted(course[0].layer_norms, key=lambda name: -sum(m.layer_norms[name]["p90"] for m in course))
    if len(layers) < 2:
        return [], []
    shown = {name: f"Layer {name}" if name else "The model's own" for name in layers[:_SHOWN_LAYERS]}
    steps, last = [moment.step for moment in course], course[-1]
    series = [Series(label, steps, [m.layer_norms[name]["p90"] for m in course]) for name, label in shown.items()]
    note = f"The largest {len(shown)} of {len(layers)} layers. The study's figures have them all."
    note *= len(layers) > len(shown)
    chart = _along(study, "Norms by layer, 90th percentile", series, log_y=True, note=f"In the private arm. {note}")
    rows = [[label, *(f"{value:.3g}" for value in last.layer_norms[name].values())] for name, label in shown.items()]
    columns = ["Layer", "10th percentile", "Median", "90th percentile", "99th percentile"]
    return [chart], [
        Table(columns, rows, title=f"Its norms by layer at {study.protocol.step} {last.step:,}", note=note)
    ]


def _cosine(value: float | None, flag: str) -> str:
    return " ".join(filter(None, ["-" if value is None else f"{value:.2f}", flag]))
