"""What `Release.explain` returns, and how it is put together."""

from dataclasses import dataclass
from itertools import combinations
from typing import Literal, NamedTuple

import numpy as np

from hushgrad import checks
from hushgrad.accounting import Guarantee
from hushgrad.aliases import JsonObject
from hushgrad.errors import DataError
from hushgrad.report import Page, Reportable
from hushgrad.tables.encoder import Encoder
from hushgrad.tables.explanation.decomposition import Decomposition
from hushgrad.tables.explanation.noise import STDS, TrainingNoise
from hushgrad.tables.input_checks import CheckedEncoder
from hushgrad.tables.released_model import ReleasedModel
from hushgrad.tables.schema import InputColumn
from hushgrad.tables.table import OpenTable

Scale = Literal["log odds", "log", "identity"]
Level = float | str

# Pairs are sought among this many of the most important columns, and this many of them are reported.
_MAX_PAIRED_COLUMNS = 24
_MAX_INTERACTIONS = 8
# A pair is reported from this fraction of the largest importance.
_MIN_STRENGTH = 0.02
_MAX_GIVEN_LEVELS = 4


class Row(NamedTuple):
    """One row to explain: the encoder's codes, and each cell as text."""

    codes: np.ndarray
    cells: tuple[str, ...]


def read_row(table: OpenTable, encoder: Encoder, index: int) -> Row:
    """Return the row of `table` at `index`, with a warning for any cell that the model does not know."""
    passed = 0
    index = checks.count("row", index, least=0)
    for row_numbers, frame in table.blocks(encoder.columns):
        if index < passed + len(frame):
            # The whole block is parsed, as other cells may show which decimal mark the file has.
            own = slice(index - passed, index - passed + 1)
            cells = {name: column[own] for name, column in table.parse((row_numbers, frame), encoder.columns).items()}
            checked = CheckedEncoder(encoder)
            codes = checked.encode(cells, row_numbers[own])[0]
            checked.warn(table.name)
            return Row(codes, tuple("".join(column.labels(spell=str)[1]) for column in cells.values()))
        passed += len(frame)
    raise DataError(f"There are only {passed:,} rows in {table.name}. Choose one of those.")


@dataclass(frozen=True, eq=False, kw_only=True)
class Effect:
    """How one column moves the score, on average over the other columns.

    Attributes:
        column: The column's encoding.
        importance: The standard deviation of the score that is due to the column, alone or with others.
        levels: Numbers in the column's own units, rising, and then categories. A date is its days since 1970.
        frequencies: How common each level is, by noised counts. Under a declared schema they are equal.
        reference: The level that the others are compared with, which is the commonest. A number with more than two
            levels has None, and is compared with its average.
        values: The change in the score at each level, of shape (levels, outputs).
        low: The lower end of each value's 95% interval for the noise, or None if the release has no intervals.
        high: The upper end.
    """

    column: InputColumn
    importance: float
    levels: tuple[Level, ...]
    frequencies: np.ndarray
    reference: Level | None
    values: np.ndarray
    low: np.ndarray | None
    high: np.ndarray | None

    @property
    def ratios(self) -> np.ndarray:
        """The exponential of `values`: a classifier's odds ratios, or under a log link the ratios of the amounts."""
        return np.exp(self.values)

    def to_dict(self) -> JsonObject:
        """Return the effect as plain data."""
        arrays = {"frequencies": self.frequencies, "values": self.values, "low": self.low, "high": self.high}
        listed = {name: None if values is None else values.tolist() for name, values in arrays.items()}
        return {"importance": self.importance, "levels": list(self.levels), "reference": self.reference, **listed}


@dataclass(frozen=True, eq=False, kw_only=True)
class Interaction:
    """Two columns whose effects depend on each other.

    Attributes:
        columns: Their names.
        strength: The standard deviation of the score that they make only together.
        given: A few levels of the second column.
        values: The change in the score, of shape (given, the first column's levels, outputs).
    """

    columns: tuple[str, str]
    strength: float
    given: tuple[Level, ...]
    values: np.ndarray

    def to_dict(self) -> JsonObject:
        """Return the interaction as plain data."""
        shown = {"given": list(self.given), "values": self.values.tolist()}
        return {"columns": list(self.columns), "strength": self.strength, **shown}


@dataclass(frozen=True, eq=False, kw_only=True)
class Reasons:
    """Why one row gets its prediction. It is as private as the row.

    Attributes:
        prediction: The predicted label, as text, or the predicted number.
        probabilities: Each class's probability by its name, or None for a number.
        cells: The row's cells as text, by column.
        contributions: Each column's Shapley value for each output, the largest first. With the explanation's
            `baseline` they add up to the row's score, before a number is held within its range.
    """

    prediction: Level
    probabilities: dict[str, float] | None
    cells: dict[str, str]
    contributions: dict[str, np.ndarray]

    def to_dict(self) -> JsonObject:
        """Return the reasons as plain data."""
        return {**vars(self), "contributions": {name: each.tolist() for name, each in self.contributions.items()}}


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Explanation(Reportable):
    """What a table model has learned. Print it, or call `save_html`. It may be shared unless it has `reasons`.

    Attributes:
        target: The name of the column that is predicted.
        scale: The score in which effects add up: a classifier's "log odds", the "log" of an amount under a log link,
            or the "identity", which is the target in its own units.
        outputs: What the last dimension of every array stands for: each class but the reference, or else the target.
        reference_class: The class that the odds are against: the first of two, or else the commonest.
        baseline: The average score, for each output.
        effects: Each column's `Effect` by its name, the most important first.
        interactions: The strongest pairs of columns, the strongest first.
        reasons: For the row that was given, if one was.
        reliable: False if calibration could not show that the model beats a constant.
        guarantee: That of the release.
    """

    target: str
    scale: Scale
    outputs: tuple[str, ...]
    reference_class: str | None
    baseline: np.ndarray
    effects: dict[str, Effect]
    interactions: tuple[Interaction, ...]
    reasons: Reasons | None
    reliable: bool
    guarantee: Guarantee

    @property
    def importances(self) -> dict[str, float]:
        """Each column's fraction of the summed importances, the largest first."""
        total = sum(effect.importance for effect in self.effects.values()) or 1.0
        return {name: effect.importance / total for name, effect in self.effects.items()}

    def to_dict(self) -> JsonObject:
        """Return the explanation as plain data, which is what `hushgrad explain --json` prints."""
        return {
            "format": "hushgrad-explanation",
            "format_version": 1,
            "target": self.target,
            "scale": self.scale,
            "outputs": list(self.outputs),
            "reference_class": self.reference_class,
            "baseline": self.baseline.tolist(),
            "reliable": self.reliable,
            "effects": {name: effect.to_dict() for name, effect in self.effects.items()},
            "interactions": [interaction.to_dict() for interaction in self.interactions],
            "reasons": None if self.reasons is None else self.reasons.to_dict(),
            "internal": [] if self.reasons is None else ["reasons"],
        }

    def page(self) -> Page:
        """Return the report."""
        from hushgrad.tables.explanation.report import page_of

        return page_of(self)

    def __repr__(self) -> str:
        return f"<Explanation of {self.target!r} by {len(self.effects)} columns>"


def explain(model: ReleasedModel, guarantee: Guarantee, row: Row | None = None) -> Explanation:
    """Return the explanation of `model`, with the reasons for `row` if one is given."""
    decomposition = Decomposition(model)
    noise = TrainingNoise.of(decomposition, guarantee)
    effects = [_effect(decomposition, noise, index) for index in range(len(model.encoder.inputs))]
    ranked = sorted(range(len(effects)), key=lambda index: -effects[index].importance)
    target = model.target
    scale: Scale = "log" if target.link == "log" else "identity"
    others = tuple(name for index, name in enumerate(target.classes) if index != decomposition.reference)
    return Explanation(
        target=target.name,
        scale="log odds" if target.classes else scale,
        outputs=others or (target.name,),
        reference_class=target.classes[decomposition.reference] if target.classes else None,
        baseline=decomposition.baseline,
        effects={effects[index].column.name: effects[index] for index in ranked},
        interactions=_interactions(decomposition, effects, ranked),
        reasons=None if row is None else _reasons(decomposition, row),
        reliable=model.description.get("reliable") is not False,
        guarantee=guarantee,
    )


def _effect(decomposition: Decomposition, noise: TrainingNoise | None, index: int) -> Effect:
    levels = decomposition.levels[index]
    named: tuple[Level, ...] = (*levels.numbers.tolist(), *levels.labels)
    commonest = int(levels.frequencies.argmax())
    is_curve = len(levels.numbers) > 2
    identity = np.eye(len(levels))
    contrasts = identity - (levels.frequencies if is_curve else identity[commonest])
    values = contrasts @ decomposition.effect(index)
    margins = None if noise is None else STDS * noise.std(index, contrasts, values)
    return Effect(
        column=levels.column,
        importance=decomposition.importance(index),
        levels=named,
        frequencies=levels.frequencies,
        reference=None if is_curve else named[commonest],
        values=values,
        low=None if margins is None else values - margins,
        high=None if margins is None else values + margins,
    )


def _interactions(decomposition: Decomposition, effects: list[Effect], ranked: list[int]) -> tuple[Interaction, ...]:
    strengths = {pair: decomposition.interaction(*pair) for pair in combinations(ranked[:_MAX_PAIRED_COLUMNS], 2)}
    min_strength = _MIN_STRENGTH * effects[ranked[0]].importance
    found = []
    for pair in sorted(strengths, key=strengths.__getitem__, reverse=True)[:_MAX_INTERACTIONS]:
        if strengths[pair] <= min_strength:
            break
        # A curve, or else the column with more levels, goes along the axis.
        second, first = sorted(pair, key=lambda index: (effects[index].reference is None, len(effects[index].levels)))
        levels = decomposition.levels[second]
        if effects[second].reference is None:
            given = np.unique(levels.sample(_MAX_GIVEN_LEVELS - 1))
        else:
            given = np.sort(np.argsort(-levels.frequencies, kind="stable")[:_MAX_GIVEN_LEVELS])
        interaction = Interaction(
            columns=(effects[first].column.name, effects[second].column.name),
            strength=strengths[pair],
            given=tuple(effects[second].levels[index] for index in given),
            values=decomposition.joint_effect(first, second, given),
        )
        found.append(interaction)
    return tuple(found)


def _reasons(decomposition: Decomposition, row: Row) -> Reasons:
    model = decomposition.model
    names = model.encoder.columns
    classes = model.target.classes
    contributions = decomposition.shapley_values(row.codes)
    ranked = np.argsort(-np.linalg.norm(contributions, axis=1), kind="stable")
    found = model.predict(row.codes[None])
    probabilities = None
    prediction: Level
    if found.probabilities is not None and found.decisions is not None:
        probabilities = dict(zip(classes, found.probabilities[0].tolist(), strict=True))
        prediction = classes[found.decisions[0]]
    else:
        assert found.values is not None
        prediction = float(found.values[0])
    return Reasons(
        prediction=prediction,
        probabilities=probabilities,
        cells=dict(zip(names, row.cells, strict=True)),
        contributions={names[index]: contributions[index] for index in ranked},
    )
