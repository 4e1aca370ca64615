"""Private estimators for scikit-learn. They train as `hushgrad train` does on a table, and every `fit` spends."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np
import polars as pl

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import assert_all_finite, check_consistent_length, column_or_1d
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError("hushgrad.sklearn needs scikit-learn: pip install 'scikit-learn>=1.9'.") from error

from hushgrad.accounting import Guarantee
from hushgrad.errors import DataError, SettingError, UtilityWarning
from hushgrad.tables import parsing
from hushgrad.tables.cells import spelt
from hushgrad.tables.explanation.results import Explanation, explain, read_row
from hushgrad.tables.input_checks import CheckedEncoder
from hushgrad.tables.reading import read_table
from hushgrad.tables.released_model import ReleasedModel
from hushgrad.tables.schema import Schema, Target, read_schema
from hushgrad.tables.source import open_table
from hushgrad.tasks.pipeline import finished_task, prepare
from hushgrad.tasks.settings import Settings
from hushgrad.tasks.sources import EACH_ROW
from hushgrad.tasks.table_format import TableFormat
from hushgrad.tasks.table_predictions import Predictions, warn_if_unreliable

__all__ = ["PrivateClassifier", "PrivateRegressor"]

_TARGET = "(target)"
_UNIT = "(unit)"
_ESCAPE = "x-"
_BATCH_ROWS = 4096


class _Estimator(BaseEstimator):
    """What both estimators share. A fitted one holds only what its guarantee covers, and its own parameters."""

    guarantee_: Guarantee

    def __init__(
        self,
        epsilon: float | None = None,
        *,
        delta: float | None = None,
        schema: Any = None,
        model: str | None = None,
        epochs: float | None = None,
        dataset_size: int | None = None,
        ledger: Any = None,
        insecure_seed: int | None = None,
    ) -> None:
        self.epsilon = epsilon
        self.delta = delta
        self.schema = schema
        self.model = model
        self.epochs = epochs
        self.dataset_size = dataset_size
        self.ledger = ledger
        self.insecure_seed = insecure_seed

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        tags.non_deterministic = self.insecure_seed is None
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "guarantee_")

    def _begin(self, X: Any, y: Any) -> tuple[pl.DataFrame, np.ndarray, Schema]:
        if self.epsilon is None:
            raise SettingError("Give epsilon, the privacy budget: 1 is strong, 3 moderate and 8 weak.")
        if y is None:
            raise DataError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        if self.__sklearn_is_fitted__():
            del self.guarantee_
        frame = self._frame(X, reset=True)
        y = column_or_1d(y, warn=True)
        check_consistent_length(frame, y)
        assert_all_finite(y, input_name="y")
        if len(y) == 1:
            raise DataError("Nothing can be learned privately from 1 sample.")
        return frame, y, Schema() if self.schema is None else read_schema(self.schema)

    def _train(self, frame: pl.DataFrame, labels: pl.Series, units: Any, schema: Schema, task: str) -> None:
        target = _TARGET if schema.target is None else schema.target.name
        if target in frame.columns:
            raise DataError(f"X has the target, {target!r}, among its columns. Leave it out.")
        frame = frame.with_columns(labels.alias(target))
        unit = EACH_ROW if units is None else units
        if not isinstance(unit, str):
            check_consistent_length(frame, units)
            frame = frame.with_columns(_series(column_or_1d(units)).alias(_UNIT))
            unit = _UNIT
        model = self.model or schema.model
        opened = open_table(frame, target=target, unit=unit, schema=schema.to_dict(), task=task, model=model, holdout=0)
        if unit == _UNIT:
            opened = replace(opened, units=replace(opened.units, name=None))
        settings = Settings(
            epsilon=self.epsilon,
            delta=self.delta,
            epochs=self.epochs,
            dataset_size=self.dataset_size,
            ledger=self.ledger,
            insecure_seed=self.insecure_seed,
        )
        run = prepare(opened, settings)
        run.training.fit(progress=False)
        self.description_ = dict(finished_task(run.task, run.training).description)
        self.model_ = run.model.double().eval()
        self.guarantee_ = run.training.guarantee
        warn_if_unreliable(self.description_)

    def _frame(self, X: Any, *, reset: bool) -> pl.DataFrame:
        """Return `X` as a frame, with the columns named as they were in `fit`, or x0, x1 and so on."""
        if isinstance(X, pl.LazyFrame):
            X = X.collect()
        if hasattr(X, "columns"):
            validate_data(self, X, reset=reset, skip_check_array=True)
            table = read_table(X)
            blocks = [block for _, block in table.blocks(table.columns)]
            if not blocks:
                raise DataError("X has no rows.")
            columns = pl.concat(blocks).get_columns()
        else:
            # NumPy would choose one type for a list, so that a single text turned every other row's True into "True".
            X = np.array(X, object) if isinstance(X, list | tuple) else X
            values = validate_data(self, X, reset=reset, dtype=None, ensure_all_finite=False)
            columns = [_series(column) for column in values.T]
        return pl.DataFrame([column.alias(name) for column, name in zip(columns, self._column_names(), strict=True)])

    def _column_names(self) -> list[str]:
        return list(getattr(self, "feature_names_in_", [f"x{index}" for index in range(self.n_features_in_)]))

    def _predictions(self, X: Any) -> Iterator[Predictions]:
        """Yield the predictions for some rows at a time, so that the caller need not keep every probability."""
        model = self._released()
        checked = CheckedEncoder(model.encoder)
        codes = checked.encode(read_table(self._frame(X, reset=False)).read(model.encoder.columns))
        checked.warn("X")
        for start in range(0, len(codes), _BATCH_ROWS):
            yield model.predict(codes[start : start + _BATCH_ROWS])

    def _released(self) -> ReleasedModel:
        check_is_fitted(self)
        weights = {name: values.cpu().numpy() for name, values in self.model_.state_dict().items()}
        return ReleasedModel.of(self.description_, weights)

    def explain(self, X: Any = None, *, row: int = 0) -> Explanation:
        """Explain the fitted model, as `Release.explain` does. This costs no privacy.

        Args:
            X: Inputs as `predict` takes them, to add the reasons for one prediction.
            row: The index of that row in `X`, from 0.

        Returns:
            Each column's effect and importance, and the strongest interactions.
        """
        model = self._released()
        found = None if X is None else read_row(read_table(self._frame(X, reset=False)), model.encoder, row)
        return explain(model, self.guarantee_, found)

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's importance, in the order of `X`. They add up to 1, and a column that was left out has 0."""
        importances = self.explain().importances
        return np.array([importances.get(name, 0.0) for name in self._column_names()])

    @property
    def coef_(self) -> np.ndarray:
        """The mean slope of the score along each column, in the shape that scikit-learn's linear models give."""
        return self._straight_lines()[0]

    @property
    def intercept_(self) -> np.ndarray:
        """The intercept that goes with `coef_`."""
        return self._straight_lines()[1]

    def _straight_lines(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the slopes and intercepts of the linear model that is nearest to the columns' effects."""
        explanation = self.explain()
        names = self._column_names()
        slopes = np.zeros((len(names), len(explanation.outputs)))
        intercepts = explanation.baseline
        for name, effect in explanation.effects.items():
            if effect.column.categories:
                raise AttributeError(f"{name!r} has categories, which have no slope. explain() gives their effects.")
            numbers = np.array([level for level in effect.levels if not isinstance(level, str)])
            weights = effect.frequencies[: len(numbers)] / effect.frequencies[: len(numbers)].sum()
            centred = numbers - weights @ numbers
            slope = (weights * centred) @ effect.values[: len(numbers)] / (weights @ centred**2)
            slopes[names.index(name)] = slope
            intercepts = intercepts - slope * (weights @ numbers)
        return self._by_output(explanation, slopes.T), self._by_output(explanation, intercepts)

    def _by_output(self, explanation: Explanation, values: np.ndarray) -> np.ndarray:
        """Return `values`, which has a row for each of the explanation's outputs, as scikit-learn arranges those."""
        return values[0]


class PrivateClassifier(ClassifierMixin, _Estimator):
    """A classifier whose preprocessing, labels, weights and calibration are all within `epsilon`.

    Args:
        epsilon: The budget of one `fit`. It has no default.
        delta: By default min(1e-5, 1 / (10 N)) for N units.
        schema: What is public about the columns and the target: a dict or a JSON file. An array's columns are `x0`,
            `x1` and so on. To declare only the labels: `{"target": "y", "classes": ["Well", "Ill"]}`.
        model: "interactions" (the default), "linear" or "mlp".
        epochs: Passes over the data. By default the model's own.
        dataset_size: A public figure to use for N, which keeps the true size private.
        ledger: An `hg.Ledger` or its path, which every `fit` is charged to.
        insecure_seed: Makes fits repeatable, and their guarantee void. There is no `random_state`, which tools would
            set unasked.

    Attributes:
        guarantee_: The `hg.Guarantee` of the last fit. The estimator holds nothing of the data that it does not cover.
        classes_: The declared labels, or those that enough units share to pass the noise, as `y` spells them. A rare
            label may be absent.
        positive_class_: Of two classes, the one that is predicted above `threshold_`. None for more.
        threshold_: Of two classes, the decision threshold, which for a rare outcome is below one half. None for more.
        description_: The encoding and the calibration, as a release's `model.json` would give them.
        model_: The PyTorch module.
        feature_importances_: Each column's importance, as `explain` gives it. They add up to 1.
        coef_: The mean slope of the score along each column, if all the columns are numbers.
        intercept_: The score at which those straight lines meet zero.
    """

    def fit(self, X: Any, y: Any, units: Any = None) -> Self:
        """Train on `X` and `y`, which spends `epsilon`.

        Args:
            X: The inputs: a polars or pandas frame, an array or a list of rows.
            y: Each row's label.
            units: Whose each row is: an id for each, or a column's name. By default each row is a person.

        Returns:
            The estimator itself.

        Raises:
            DataError: If the data cannot be used.
            BudgetExceeded: If the ledger has no room for this fit.
        """
        if isinstance(y, list | tuple) and len({np.dtype(type(label)).kind for label in np.array(y, object).flat}) > 1:
            # One label would otherwise decide the type of `classes_`.
            raise DataError("y mixes texts, whole numbers, floats or booleans. Give every label one type.")
        frame, y, schema = self._begin(X, y)
        check_classification_targets(y)
        declared = schema.target is not None and bool(schema.target.classes)
        texts = y.dtype.kind in "OUS"  # scikit-learn has refused any other objects
        labels = pl.Series([_escaped(str(label)) for label in y]) if texts and not declared else _series(y)
        self._train(frame, labels, units, schema, "classification")
        names = self._typed(self.description_, y.dtype, texts=texts, escaped=not declared)
        self._order = np.argsort(names.astype(str) if names.dtype == object else names)
        self.classes_ = names[self._order]
        two = len(names) == 2
        self.positive_class_ = names[1] if two else None
        self.threshold_ = self.description_["calibration"]["threshold"] if two else None
        return self

    @staticmethod
    def _typed(description: Mapping[str, Any], dtype: np.dtype, *, texts: bool, escaped: bool) -> np.ndarray:
        """Return the labels as `y` holds them. They come from the noised answers: `y` gives only its type."""
        target = read_schema(description).target
        assert isinstance(target, Target)
        listed = target.classes[: len(target.classes) - target.rest]
        if texts:
            labels: Any = np.array([_unescaped(name) if escaped else name for name in listed], object)
        elif dtype.kind == "b":
            labels = np.array([name.lower() == "true" for name in listed])
        else:
            labels = np.array(listed, float).astype(dtype if dtype.kind in "iuf" else float)
        if not target.rest:
            return labels
        warnings.warn(
            f"Only one label passed the noise, so all others are predicted as {target.classes[-1]!r}. "
            "Declare the classes in `schema`.",
            UtilityWarning,
            stacklevel=3,
        )
        return np.array([*labels.tolist(), target.classes[-1]], object)

    def _by_output(self, explanation: Explanation, values: np.ndarray) -> np.ndarray:
        """Of two classes, the log odds of the second of `classes_`. Of more, a centred row for each of `classes_`."""
        reference = self.description_["class_names"].index(explanation.reference_class)
        values = np.insert(values, reference, 0, axis=0)[self._order]
        return values[1:] - values[:1] if len(values) == 2 else values - values.mean(0)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return calibrated probabilities of shape (rows, classes), in the order of `classes_`."""
        return np.concatenate([batch.probabilities for batch in self._predictions(X)])[:, self._order]

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's likeliest class, or for a rare outcome the decision at `threshold_`."""
        decisions = np.concatenate([batch.decisions for batch in self._predictions(X)])
        return self.classes_[np.argsort(self._order)[decisions]]


class PrivateRegressor(RegressorMixin, _Estimator):
    """A regressor whose preprocessing, weights and calibration are all within `epsilon`.

    Args:
        epsilon: The budget of one `fit`. It has no default.
        delta: By default min(1e-5, 1 / (10 N)) for N units.
        schema: What is public about the columns and the target: a dict or a JSON file. An array's columns are `x0`,
            `x1` and so on.
        model: "interactions" (the default), "linear" or "mlp".
        epochs: Passes over the data. By default the model's own.
        dataset_size: A public figure to use for N, which keeps the true size private.
        ledger: An `hg.Ledger` or its path, which every `fit` is charged to.
        insecure_seed: Makes fits repeatable, and their guarantee void. There is no `random_state`, which tools would
            set unasked.

    Attributes:
        guarantee_: The `hg.Guarantee` of the last fit. The estimator holds nothing of the data that it does not cover.
        description_: The encoding and the calibration, as a release's `model.json` would give them.
        model_: The PyTorch module.
        feature_importances_: Each column's importance, as `explain` gives it. They add up to 1.
        coef_: The mean slope of the score along each column, if all the columns are numbers.
        intercept_: The score at which those straight lines meet zero.
    """

    def fit(self, X: Any, y: Any, units: Any = None) -> Self:
        """Train on `X` and `y`, which spends `epsilon`.

        Args:
            X: The inputs: a polars or pandas frame, an array or a list of rows.
            y: Each row's number.
            units: Whose each row is: an id for each, or a column's name. By default each row is a person.

        Returns:
            The estimator itself.

        Raises:
            DataError: If the data cannot be used.
            BudgetExceeded: If the ledger has no room for this fit.
        """
        frame, y, schema = self._begin(X, y)
        self._train(frame, pl.Series(y.astype(float)), units, schema, "regression")
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's predicted number."""
        return np.concatenate([batch.values for batch in self._predictions(X)])


def _series(values: np.ndarray) -> pl.Series:
    if values.dtype.kind in "biuf":
        return pl.Series(values.astype(values.dtype.newbyteorder("=")))
    return spelt(values.tolist(), TableFormat())


def _escaped(label: str) -> str:
    """Return `label`, or an escape for it if reading would take it for a number, a date or a missing value.

    To look the original up in `y` afterwards would reveal one person's spelling.
    """
    with suppress(parsing.AmbiguousCell):
        if parsing.parse(label, TableFormat()) == label and not label.startswith(_ESCAPE):
            return label
    escaped = _ESCAPE + label.encode().hex()
    if len(escaped) > parsing.MAX_TEXT_LENGTH:
        raise DataError("A label is longer than 99 bytes. Shorten it, or declare the classes in `schema`.")
    return escaped


def _unescaped(name: str) -> str:
    return bytes.fromhex(name.removeprefix(_ESCAPE)).decode() if name.startswith(_ESCAPE) else name
