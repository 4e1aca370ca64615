"""What a search found."""

import shlex
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn

from torch import nn

from hushgrad.accounting import Guarantee, Ledger, format_epsilon
from hushgrad.accounting.formatting import format_spend
from hushgrad.aliases import FilePath, JsonObject, JsonValue
from hushgrad.analysis.tuning.space import Choice, Space, described, listed
from hushgrad.errors import SettingError
from hushgrad.evaluation.metrics import MAX_USEFUL_NOISE, Metric
from hushgrad.report import Chart, Highlight, Page, Preformatted, Reportable, Section, Series, Table, guarantee_blocks
from hushgrad.tasks.release_files import MODEL_FORMAT
from hushgrad.training import release

FORMAT = {"format": "hushgrad-tuning", "format_version": 1}


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Tuning(Reportable):
    """What a search found.

    Attributes:
        best: The best settings, by name.
        score: The score of their model.
        model: That model, trained.
        metric_name: What the score measures.
        metric: The metric, with its range.
        space: The values that were searched among, by setting.
    """

    best: Choice
    score: float
    model: nn.Module
    metric_name: str
    metric: Metric
    space: Space

    def __repr__(self) -> str:
        return str(self)

    @abstractmethod
    def release(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write the best model as a run folder, if a guarantee covers it."""

    def to_dict(self) -> JsonObject:
        metric = {name: getattr(self.metric, name) for name in ("low", "high", "lower_is_better")}
        return {
            **FORMAT,
            "best": dict(self.best),
            "score": self.score,
            "metric": {"name": self.metric_name, **metric},
            "space": {name: list(values) for name, values in self.space.items()},
        }

    def _shown(self, score: float) -> str:
        return f"{score:.2%}" if self.metric_name == "accuracy" else f"{score:.4g}"

    def _scale(self) -> str:
        baseline = self.metric.baseline
        known = "" if baseline is None else f", and a model that learned nothing gets {self._shown(baseline)}"
        if self.metric.lower_is_better:
            return f" Lower is better{known}."
        return f" Higher is better{known}." if known else ""

    def _highlights(self) -> list[Highlight]:
        return [Highlight(_label(name), f"{value:.12g}") for name, value in self.best.items()]

    def _saturation(self) -> list[str]:
        worst = self.metric.high if self.metric.lower_is_better else self.metric.low
        if abs(self.score - worst) > 0.1 * self.metric.half_width:
            return []
        return [
            f"The best {self.metric_name} is near the worst end of its range, {self.metric.low:g} to "
            f"{self.metric.high:g}, where trials cannot be told apart. Check that the range suits the task."
        ]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PrivateTuning(Tuning):
    """The winner of a charged search. `guarantee` covers everything here but `internal`.

    Attributes:
        guarantee: That of the whole search.
        diverged: Whether even the best trial diverged.
        description: What `model.json` says of the model.
        trial_epsilon: What each trial spent.
        score_noise: About the standard deviation of the noise on a trial's score.
        internal: All the "trials", and the winner's exact "test" metrics. The guarantee holds only while the
            trials, and even their number, stay secret.
        internal_files: What the task keeps in `internal/`.
        processors: What the task saves beside the weights, such as a tokenizer.
        ledger: The ledger that was charged.
    """

    guarantee: Guarantee
    trial_epsilon: float
    score_noise: float
    diverged: bool
    description: Mapping[str, JsonValue]
    internal: Mapping[str, JsonValue]
    internal_files: Mapping[str, JsonValue] = field(default_factory=dict)
    processors: Sequence[release.Processor] = ()
    ledger: Ledger | None = None

    def to_dict(self) -> JsonObject:
        void = [] if self.guarantee.void is None else ["best", "score"]
        return {**self._summary(), "guarantee": self.guarantee.to_dict(), "internal": void}

    def _summary(self) -> JsonObject:
        figures = {"mean_trials": self._mean_trials, "trial_epsilon": self.trial_epsilon, "diverged": self.diverged}
        return {**super().to_dict(), "public": False, **figures, "score_noise": self.score_noise}

    @property
    def _mean_trials(self) -> float:
        assert self.guarantee.search is not None
        return self.guarantee.search.mean_trials

    def _advice(self) -> list[str]:
        metric = self.metric
        advice = []
        if metric.baseline is not None and abs(self.score - metric.best) >= metric.max_gain:
            advice.append(
                "The best score is no better than that of a model that learned nothing. The trials that were drawn "
                "may all have had poor settings, so test this model before you rely on it."
            )
        if self.score_noise > MAX_USEFUL_NOISE * metric.max_gain:
            advice.append(
                "The scores are too noisy to tell similar settings apart, so a search can only weed out very poor "
                "ones. On data like this, one run with the usual settings and the whole epsilon may well do better."
            )
        again = "training again with these settings is a new cost."
        return [*advice, again.capitalize() if advice else f"Use this model as it is: {again}"]

    def release(self, path: FilePath, *, overwrite: bool = False) -> None:
        """Write `path/release`, which the guarantee covers, and the owner-only `path/internal`."""
        test = self.internal["test"]
        release.write_run(
            Path(path),
            self.model,
            self.guarantee,
            public={"model.json": {**self.description, **MODEL_FORMAT}, "tuning.json": self._summary()},
            internal={
                **self.internal_files,
                "trials.json": {"trials": self.internal["trials"]},
                **({"test.json": test} if test else {}),
            },
            overwrite=overwrite,
            processors=self.processors,
            ledger=self.ledger,
            # The signable page states the guarantee itself.
            page=lambda _: replace(self.page(), sections=self.page().sections[:1]),
        )

    def page(self) -> Page:
        guarantee = self.guarantee
        score = self._shown(self.score)
        claim = (
            f"The whole search costs {format_spend(guarantee.epsilon, guarantee.delta)} for one {guarantee.unit} "
            f"({guarantee.adjacency}). Each trial spent epsilon {format_epsilon(self.trial_epsilon)}. Their number "
            f"was random, with mean {self._mean_trials:g}, and must stay secret."
        )
        finding = [
            f"Best settings: {described(self.best)}.",
            f"The model's {self.metric_name} on the training data is {score}, with noise of about "
            f"{self._shown(float(f'{self.score_noise:.2g}'))}. As the best of several scores, it errs on the good side."
            + self._scale(),
            claim if guarantee.void is None else f"THE GUARANTEE IS VOID: {guarantee.void}.",
        ]
        if self.diverged:
            finding.insert(0, "Even the best trial diverged, so the model is useless. Try smaller learning rates.")
        rows = [(_label(name), self.best[name], listed(values)) for name, values in self.space.items()]
        return Page(
            title="Private search for settings",
            internal=guarantee.void is not None,
            finding=finding,
            highlights=[
                *self._highlights(),
                Highlight(_label(self.metric_name), score, "noised"),
                Highlight("Epsilon", format_epsilon(guarantee.epsilon), "void" if guarantee.void else "whole search"),
            ],
            advice=[*self._saturation(), *self._advice()],
            sections=[
                Section("Search space", [Table(("Setting", "Best", "Values"), rows)]),
                Section("Guarantee", guarantee_blocks(guarantee), in_text=False),
            ],
        )


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PublicTuning(Tuning):
    """A search on data that was declared public, for a private run at `epsilon`. Nothing here has a guarantee.

    Attributes:
        epsilon: The budget of the private run that was tuned for.
        delta: Its delta, if one was given.
        scored_on: "test" or "training": the data that the trials were scored on.
        guarantee: Always None.
        trials: Each one's "settings", exact "score" and "failure".
        shared_options: More words for `command`.
    """

    epsilon: float
    delta: float | None
    trials: Sequence[Mapping[str, JsonValue]]
    scored_on: str
    shared_options: Sequence[str] = ()
    guarantee: None = None

    @property
    def command(self) -> str:
        """The command that trains with the best settings, once the private source's name is put in."""
        settings = {"epsilon": self.epsilon, **({} if self.delta is None else {"delta": self.delta}), **self.best}
        words = [word for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", f"{value:.12g}")]
        return shlex.join(["hushgrad", "train", "PRIVATE_SOURCE", *self.shared_options, *words])

    def to_dict(self) -> JsonObject:
        details = {name: getattr(self, name) for name in ("epsilon", "scored_on", "trials", "command", "guarantee")}
        return {**super().to_dict(), "public": True, **details, "internal": ["best", "score", "trials", "command"]}

    def release(self, path: FilePath, *, overwrite: bool = False) -> NoReturn:
        """Raise a SettingError, since there is no guarantee."""
        raise SettingError(f"A search on public data has no guarantee to release. Train privately: {self.command}")

    def page(self) -> Page:
        sign = 1 if self.metric.lower_is_better else -1
        ranked = sorted(self.trials, key=lambda trial: (bool(trial["failure"]), sign * (trial["score"] or 0)))
        rows = [
            (
                *(f"{value:.12g}" for value in trial["settings"].values()),
                trial["failure"] or self._shown(trial["score"]),
            )
            for trial in ranked
        ]
        varied = [name for name, values in self.space.items() if len(values) > 1]
        edges = [
            f"The best {_label(name).lower()} is the {end} of those listed. Try {further} ones."
            for name in varied
            for end, further, pick in (("smallest", "smaller", min), ("largest", "larger", max))
            if len(self.space[name]) > 2 and self.best[name] == pick(self.space[name])
        ]
        table = Table([*map(_label, self.space), _label(self.metric_name)], rows)
        return Page(
            title="Search for settings on public data",
            subtitle="The data was declared public. Nothing was charged, and no guarantee covers these figures.",
            internal=False,
            finding=[
                f"Best settings: {described(self.best)}.",
                f"With the noise of a private run at epsilon {self.epsilon:g}, their {self.metric_name} on the "
                f"{self.scored_on} data is {self._shown(self.score)}. They suit private data of about the same size."
                + self._scale(),
            ],
            highlights=[*self._highlights(), Highlight(_label(self.metric_name), self._shown(self.score))],
            advice=[*self._saturation(), *edges],
            sections=[
                Section("To train with them", [Preformatted(self.command)]),
                Section("Trials", [*map(self._chart, varied), table]),
            ],
        )

    def _chart(self, name: str) -> Chart:
        done = [trial for trial in self.trials if not trial["failure"]]
        points = Series("trial", [t["settings"][name] for t in done], [t["score"] for t in done], style="points")
        title = f"{_label(self.metric_name)} by {_label(name).lower()}"
        return Chart(title, [points], x_label=_label(name), log_x=True, percent=self.metric_name == "accuracy")


def _label(name: str) -> str:
    return name[0].upper() + name[1:].replace("_", " ")
