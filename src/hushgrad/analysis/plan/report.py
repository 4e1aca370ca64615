"""What `hg.plan` returns, as data and as a page."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hushgrad.accounting import format_epsilon
from hushgrad.aliases import JsonObject
from hushgrad.analysis.plan.changes import join_with_and
from hushgrad.analysis.plan.results import Change, Outlook
from hushgrad.feasibility import figure
from hushgrad.report import Chart, Highlight, Page, Reference, Reportable, Section, Series, Table

if TYPE_CHECKING:
    from hushgrad.analysis.plan.dry_run import DryRun

FORMAT = {"format": "hushgrad-plan", "format_version": 1}

_NOISE_ROWS: dict[str, Callable[[Outlook], str]] = {
    "Epsilon under replacement": lambda outlook: format_epsilon(outlook.epsilon_replace),
    "Noise multiplier": lambda outlook: figure(outlook.plan.noise_multiplier),
    "Noise per coordinate": lambda outlook: figure(outlook.assessment.noise),
    "Norm of the noise": lambda outlook: figure(outlook.assessment.noise_norm),
    "Largest possible signal": lambda outlook: figure(outlook.assessment.clip),
}
_CHECK_ROWS = {
    "signal": "Run's signal over noise (at least {})",
    "reach": "Reach of the weights (at least {})",
    "movement": "Movement in weight scales (at least {})",
    "drift": "Drift in weight scales (at most {})",
}


@dataclass(frozen=True, repr=False)
class Forecast(Reportable):
    """What a run would cost, and whether it can learn. It holds nothing private.

    Attributes:
        outlooks: One for each epsilon and trust model. `verdict`, `epsilon` and `changes` are the first one's.
        changes: What would help most, best first.
        unit: What is protected, such as "example".
        basis: What was read to make the forecast.
        public: What the task takes as public, and so what the forecast does.
        assumption: What the verdict assumes of a table's columns, whose values it may not use.
        rehearsal: What a dry run measured on the `stand_in`, or None if there was none.
    """

    outlooks: Sequence[Outlook]
    changes: Sequence[Change]
    unit: str
    basis: str
    public: tuple[str, ...] = ()
    assumption: str | None = None
    rehearsal: "DryRun | None" = None

    @property
    def verdict(self) -> str:
        """The heuristic's verdict: "hopeless", "doubtful" or "plausible", which is no promise of a good model."""
        return self.outlooks[0].verdict

    @property
    def epsilon(self) -> float:
        """What the run would cost."""
        return self.outlooks[0].epsilon

    @property
    def noise_multiplier(self) -> float:
        """The noise that the run would get, in multiples of the clipping norm."""
        return self.outlooks[0].plan.noise_multiplier

    def __repr__(self) -> str:
        return str(self)

    def to_dict(self) -> JsonObject:
        """Give the forecast as plain data, as `hushgrad plan --json` prints it.

        Returns:
            A dictionary. `verdict`, `message` and `checks` are the verdict, its reason, and each check's value and
                limit. `epsilon_replace` is what the same noise is worth under replacement. `noise_per_coordinate`,
                `noise_norm` and `largest_signal` are of one step's mean gradient. `changes` are best first, each with
                its `action`, `verdict`, full `settings` and whether it is `free`. `outlooks` has the figures for each
                epsilon and trust model, and `rehearsal` those of the dry run. A federation's outlooks add `protect`,
                `trust`, `clients`, `rounds`, `cohort_size`, `trusted`, `exchanges` and `epsilon_against_server`.
        """
        return {
            **FORMAT,
            **self.outlooks[0].to_dict(),
            "unit": self.unit,
            "basis": self.basis,
            "assumption": self.assumption,
            "public": list(self.public),
            "changes": [change.to_dict() for change in self.changes],
            "outlooks": [outlook.to_dict() for outlook in self.outlooks],
            "rehearsal": None if self.rehearsal is None else self.rehearsal.to_dict(),
            "internal": [],
        }

    def page(self) -> Page:
        """Return the report."""
        first = self.outlooks[0]
        assessment = first.assessment
        finding = [self._headline(), assessment.reason]
        if self.assumption is not None:
            finding.append(self.assumption)
        if self.rehearsal:
            finding.append(self.rehearsal.finding())
        sections = [] if self.rehearsal is None else [self.rehearsal.section()]
        sections.append(Section("Noise and signal", [self._table(), *self._chart()]))
        sections.append(Section("Basis", [self._caveats()]))
        return Page(
            title="Training plan",
            internal=False,
            subtitle=self._subtitle(),
            finding=finding,
            highlights=[
                Highlight("Verdict", first.verdict, "a heuristic"),
                Highlight("Epsilon", _budget_text(first), f"{format_epsilon(first.epsilon_replace)} under replacement"),
                Highlight("Noise multiplier", figure(first.plan.noise_multiplier)),
                Highlight(
                    "Norm of the noise", figure(assessment.noise_norm), f"signal at most {figure(assessment.clip)}"
                ),
            ],
            advice=[self._advice(change) for change in self.changes],
            sections=sections,
        )

    def _subtitle(self) -> str:
        first = self.outlooks[0]
        return (
            f"Trained parameters {first.quantities['parameters']:,}; {first.describe(self.unit)}; "
            f"delta {format_epsilon(first.plan.delta)} ({first.plan.adjacency})"
        )

    @property
    def _compares_trust(self) -> bool:
        return len({outlook.trust_model for outlook in self.outlooks}) > 1

    def _headline(self) -> str:
        first, *others = self.outlooks
        if self._compares_trust:
            alike = [outlook for outlook in self.outlooks if outlook.target == first.target]
            verdicts = join_with_and([f"{outlook.verdict} at {outlook.trust_model}" for outlook in alike])
            return f"At epsilon {_budget_text(first)} this run looks {verdicts}. What follows is about the first."
        rest = ", ".join(f"{outlook.verdict} at {_budget_text(outlook)}" for outlook in others)
        proviso = ", if its columns can be learned" if self.assumption and first.verdict != "hopeless" else ""
        headline = f"At epsilon {_budget_text(first)} this run looks {first.verdict}{proviso}."
        return f"{headline} It looks {rest}." if others else headline

    def _advice(self, change: Change) -> str:
        before = self.outlooks[0]
        after = change.outlook
        same = f" at epsilon {_budget_text(before)}" if after.budget == before.budget else ""
        effects = []
        for name, old in before.assessment.checks.items():
            new = after.assessment.checks.get(name, old)
            if figure(old.value) != figure(new.value) and (name == "signal" or old.verdict != "plausible"):
                effects.append(f"{name} {figure(old.value)} to {figure(new.value)}")
        if after.quantities["parameters"] != before.quantities["parameters"]:
            effects.append(f"signal needed {figure(after.assessment.checks['signal'].limit)}")
        work = after.plan.batch_size * after.plan.steps / (before.plan.batch_size * before.plan.steps)
        if change.free and work >= 2:
            effects.append(f"{figure(work, 2)} times the work")
        return f"{change.action}: {after.verdict}{same}" + (f" ({'; '.join(effects)})." if effects else ".")

    def _table(self) -> Table:
        outlooks = self.outlooks
        words = outlooks[0].assessment.words
        columns = list(map(self._column, outlooks))
        what = f"{words.step}'s mean " + ("contribution" if self._compares_trust else words.contribution)
        return Table(
            ["Quantity", *(f"Epsilon {_budget_text(outlook)}" for outlook in outlooks)],
            [[label, *(column.get(label, "-") for column in columns)] for label in columns[0]],
            note=f"Noise and signal are those of one {what}. The noise's norm may well exceed the signal: it "
            f"averages out over the {words.step}s, and most of it falls in directions that do not matter.",
        )

    @staticmethod
    def _column(outlook: Outlook) -> dict[str, str]:
        assessment = outlook.assessment
        rate = outlook.quantities.get("learning_rate")
        return {
            **outlook.rows(),
            **{label: cell(outlook) for label, cell in _NOISE_ROWS.items()},
            **({assessment.words.rate.capitalize(): figure(rate)} if rate else {}),
            **{
                _CHECK_ROWS[name].format(figure(each.limit)): figure(each.value)
                for name, each in assessment.checks.items()
            },
            "Verdict": outlook.verdict,
        }

    def _chart(self) -> list[Chart]:
        if len(self.outlooks) < 2 or self._compares_trust or any(outlook.target is None for outlook in self.outlooks):
            return []
        epsilons, signals = zip(*sorted((outlook.budget, outlook.signal) for outlook in self.outlooks), strict=True)
        needed = Reference("needed", y=self.outlooks[0].assessment.checks["signal"].limit)
        line = Series("Signal over noise", epsilons, signals, style="line+points")
        title = "The run's signal over its noise"
        return [Chart(title, [line], x_label="Epsilon", log_x=True, log_y=True, references=[needed])]

    def _caveats(self) -> str:
        checks = self.outlooks[0].assessment.checks
        sentences = [self.basis, "The verdict is a heuristic, and plausible is no promise of a good model."]
        if self.public:
            sentences.insert(1, f"Taken as public: {'; '.join(self.public)}.")
        if self.outlooks[0].quantities.get("fine_tuning"):
            if "drift" not in checks:
                sentences.append("The learning rate was not judged: for a pretrained model, that takes Adam.")
        elif "reach" not in checks:
            sentences.append("The learning rate was not judged: that takes the rate of an optimizer like SGD or Adam.")
        elif "drift" not in checks:
            sentences.append("The drift was not judged: that takes the scale of the initial weights.")
        return " ".join(sentences)


def _budget_text(outlook: Outlook) -> str:
    return format_epsilon(outlook.budget)
