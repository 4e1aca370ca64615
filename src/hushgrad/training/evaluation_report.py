"""The result of a private evaluation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hushgrad.accounting import Guarantee
from hushgrad.accounting.wording import format_spend
from hushgrad.gradients.units import EXAMPLE
from hushgrad.report import Chart, Highlight, Page, Preformatted, Reference, Reportable, Section, Series, Table
from hushgrad.report.text import cell_text
from hushgrad.training.intervals import CONFIDENCE, Estimate
from hushgrad.training.tallies import AUC, UNITS

FORMAT = {"format": "hushgrad-evaluation", "format_version": 1}

_MOST_BARS = 40


@dataclass(frozen=True, repr=False)
class Evaluation(Reportable):
    """Noised metrics, all covered by `guarantee`.

    Attributes:
        overall: an `Estimate` (value, low, high) for each metric by name, and for the number of "units".
        groups: the same for each declared group.
        ranges: what each metric was held within.
    """

    overall: Mapping[str, Estimate]
    groups: Mapping[str, Mapping[str, Estimate]]
    ranges: Mapping[str, tuple[float, float]]
    guarantee: Guarantee

    def __repr__(self) -> str:
        return str(self)

    def to_dict(self) -> dict[str, Any]:
        def plain(estimates: Mapping[str, Estimate]) -> dict[str, Any]:
            return {name: estimate._asdict() for name, estimate in estimates.items()}

        return {
            **FORMAT,
            "overall": plain(self.overall),
            "groups": {name: plain(estimates) for name, estimates in self.groups.items()},
            "ranges": {name: list(ends) for name, ends in self.ranges.items()},
            "confidence": CONFIDENCE,
            "guarantee": self.guarantee.to_dict(),
            "internal": [] if self.guarantee.void is None else ["overall", "groups"],
        }

    def page(self) -> Page:
        names = [name for name in self.overall if name != UNITS]
        known = {group: row for group, row in self.groups.items() if row[names[0]].value is not None}
        charts = [self._chart(name, known) for name in self.ranges if 0 < len(known) <= _MOST_BARS]
        return Page(
            title="Private evaluation",
            internal=self.guarantee.void is not None,
            finding=[self._headline(names), *self._gap(names[0]), *self._weighting(), self._claim()],
            highlights=[
                Highlight(self._label(name), self._value(name, self.overall[name].value), self._span(name, estimate))
                for name, estimate in self.overall.items()
                if name != UNITS
            ],
            sections=[
                Section("Metrics", [*charts, self._table()]),
                Section("Guarantee", [Preformatted(str(self.guarantee))], in_text=False),
            ],
        )

    def _headline(self, names: list[str]) -> str:
        known = [name for name in names if self.overall[name].value is not None]
        if not known:
            return "The noise hides every figure. More data or a larger epsilon is needed."
        figures = "; ".join(f"{self._label(name)} {self._cell(name, self.overall[name])}" for name in known)
        hidden = " and ".join(self._label(name) for name in names if name not in known)
        return f"{figures}. The noise hides the {hidden}." if hidden else f"{figures}."

    def _gap(self, name: str) -> list[str]:
        known = [(row[name].value, group) for group, row in self.groups.items() if row[name].value is not None]
        sentences = []
        if len(known) > 1:
            lowest, highest = min(known)[1], max(known)[1]
            apart = self.groups[lowest][name].high < self.groups[highest][name].low
            sentences.append(
                f"{self._label(name)} is lowest in {lowest!r}, at {self._value(name, min(known)[0])}, and highest in "
                f"{highest!r}, at {self._value(name, max(known)[0])}. Their intervals "
                + ("do not overlap." if apart else "overlap, so the gap may be chance.")
            )
        if hidden := len(self.groups) - len(known):
            sentences.append(f"The noise hides {hidden} of the {len(self.groups)} groups, as too small or absent.")
        return [" ".join(sentences)] if sentences else []

    def _weighting(self) -> list[str]:
        unit = self.guarantee.unit
        return [] if unit == EXAMPLE else [f"Each {unit} counts once, with the mean of its examples."]

    def _claim(self) -> str:
        guarantee = self.guarantee
        if guarantee.void is not None:
            return f"THE GUARANTEE IS VOID: {guarantee.void}."
        return (
            f"These figures are noised and safe to share, with {format_spend(guarantee.epsilon, guarantee.delta)} "
            f"for one {guarantee.unit} ({guarantee.adjacency})."
        )

    def _table(self) -> Table:
        rows = [("All", self.overall), *self.groups.items()]
        held = "".join(
            f" Each example's {name} is held within {low:g} and {high:g}."
            for name, (low, high) in self.ranges.items()
            if (low, high) != (0, 1) or name not in ("accuracy", "auc")
        )
        return Table(
            ["Group", "Units", *map(self._label, self.ranges)],
            [[group, _size(row[UNITS]), *(self._cell(name, row[name]) for name in self.ranges)] for group, row in rows],
            note=f"In brackets: {CONFIDENCE:.0%} intervals, which allow for the noise and for sampling.{held}",
        )

    def _chart(self, name: str, groups: Mapping[str, Mapping[str, Estimate]]) -> Chart:
        values, lows, highs = zip(*(row[name] for row in groups.values()), strict=True)
        overall = self.overall[name].value
        return Chart(
            f"{self._label(name)} by group",
            [Series(self._label(name), list(groups), values, low=lows, high=highs)],
            kind="bars",
            percent=name == "accuracy",
            references=[] if overall is None else [Reference("all", y=overall)],
        )

    def _label(self, name: str) -> str:
        return {"accuracy": "Accuracy", "loss": "Loss", AUC: "AUC"}.get(name, name)

    def _value(self, name: str, value: float | None) -> str:
        if value is None:
            return "no estimate"
        low, high = self.ranges.get(name, (0, 1))
        if name == "accuracy" and (low, high) == (0, 1):
            return f"{value:.1%}"
        return f"{value:.3f}" if 1 <= high - low <= 10 else cell_text(float(value))

    def _span(self, name: str, estimate: Estimate) -> str:
        return f"{self._value(name, estimate.low)} to {self._value(name, estimate.high)}"

    def _cell(self, name: str, estimate: Estimate) -> str:
        shown = self._value(name, estimate.value)
        return shown if estimate.value is None else f"{shown} ({self._span(name, estimate)})"


def _size(count: Estimate) -> str:
    public = count.low == count.high > 0
    return f"{count.value:,.0f}" + ("" if public else f" ({count.low:,.0f} to {count.high:,.0f})")
