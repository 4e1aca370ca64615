"""What lies outside the four arms: a table's encoding and its model's form before them, and calibration after.

Boosted trees without privacy set the level. They are fitted to the raw cells and to the encoded ones, so the difference
is what the encoding costs, and the gap from there to the ordinary arm is what the model's form costs.
"""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor, nn

from hushgrad.accounting.reserves import FINISHING
from hushgrad.analysis.experiments.estimates import IntervalEstimate, over_seeds_and_units, over_units
from hushgrad.analysis.experiments.measures import LOSS
from hushgrad.analysis.experiments.output import Progress
from hushgrad.analysis.experiments.runs import RunSetup
from hushgrad.analysis.study.arms import ArmRuns
from hushgrad.analysis.study.held_out import HeldOut
from hushgrad.analysis.study.results import Gaps
from hushgrad.data.records import as_records
from hushgrad.evaluation.exact import Scores, score_examples
from hushgrad.mechanism.queries import Queries
from hushgrad.tables.cells import Cells
from hushgrad.tables.encoder import Encoder
from hushgrad.tables.preprocessor import TablePreprocessor
from hushgrad.tasks import Task
from hushgrad.tasks.calibration.calibrator import Calibrator
from hushgrad.tasks.central import ResolvedRun
from hushgrad.tasks.column_names import undeclared_identifiers
from hushgrad.tasks.table_predictions import (
    Calibration,
    is_plain_table,
    is_regression,
    labelled,
    standardised_range,
)
from hushgrad.training.finishing import ask_about

# scikit-learn's limit, less one for the rest.
_MAX_CATEGORIES = 254
# Trees are grown for each class in turn.
_MAX_CLASSES = 20

# A column as trees take it: each row's number and each row's category, NaN where it has none.
_Column = tuple[np.ndarray, np.ndarray]


def is_calibrated(opened: Task, drafted: Task) -> bool:
    """Return whether a real run of the task ends with a calibration that a study can repeat."""
    return isinstance(opened.finishing, Calibrator) and "content" not in drafted.description


def measure_gaps(
    opened: Task, held: HeldOut, setup: RunSetup, ordinary: ArmRuns, private: ArmRuns, seeds: range, tell: Progress
) -> Gaps | None:
    """Return the gaps for the task as it was `opened`, or None if it has neither columns nor a calibration."""
    trees = encoded_trees = None
    description = held.task.description
    is_table = is_plain_table(description)
    if is_table and len(description.get("class_names", ())) <= _MAX_CLASSES and find_spec("sklearn"):
        tell("Boosted trees")
        encoded_trees = _tree_scores(held, _encoded_columns(held))
        if isinstance(opened.preprocessing, TablePreprocessor):
            trees = _tree_scores(held, _raw_columns(held, opened.preprocessing))
    finished = [(run, seed) for run, seed in zip(private.runs, seeds, strict=True) if run.scores and run.model]
    calibrated = [_calibrated_scores(opened, held, setup, run.model, seed) for run, seed in finished if run.model]
    if not is_table and not calibrated:
        return None

    def values(found: Sequence[Scores | None]) -> np.ndarray:
        rows = [held.signed_values(scores, held.measure) for scores in found if scores is not None]
        return np.reshape(rows, (len(rows), len(held.scored)))

    def once(found: np.ndarray) -> IntervalEstimate | None:
        return over_units(found[0], held.owners) if len(found) else None

    sign = -1 if held.measure is LOSS else 1
    plain = values([run.scores for run in ordinary.runs])
    return Gaps(
        of_table=is_table,
        trees=once(sign * values([trees])),
        encoded_trees=once(sign * values([encoded_trees])),
        calibrated=over_seeds_and_units(sign * values(calibrated), held.owners),
        encoding=once(values([trees]) - values([encoded_trees])),
        form=None if encoded_trees is None else over_seeds_and_units(values([encoded_trees]) - plain, held.owners),
        calibration=over_seeds_and_units(values([run.scores for run, _ in finished]) - values(calibrated), held.owners),
    )


class _Calibrated(nn.Module):
    """A model whose outputs are calibrated, and in a regression held within `limits`, as its release's would be."""

    def __init__(self, model: nn.Module, calibration: Calibration, limits: tuple[float, float] | None) -> None:
        super().__init__()
        self.model = model
        self._calibration = calibration
        self._limits = limits

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self._calibration.outputs(self.model, inputs)
        return outputs if self._limits is None else outputs.clamp(*self._limits)


def _calibrated_scores(opened: Task, held: HeldOut, setup: RunSetup, model: nn.Module, seed: int) -> Scores:
    """Return the scores of a private run's `model`, after the noised calibration that a real run would give it."""
    finisher = opened.finishing
    assert finisher is not None
    run = ResolvedRun(setup.task, setup.settings)
    task = replace(setup.task, data=tuple(part[: held.training_size] for part in held.tensors()), test=None)
    queries = Queries(run.population, run.plan.reserve(FINISHING), run.plan.size, seed)
    answer = ask_about(model, lambda queries, copy: finisher.finish(queries, task, copy), queries)
    limits = standardised_range(task.description) if is_regression(task.description) else None
    return held.score(_Calibrated(model, Calibration(**answer["calibration"]), limits))


def _raw_columns(held: HeldOut, table: TablePreprocessor) -> list[_Column]:
    """Return every input that the encoding could have used, with the training rows first."""
    identifiers = undeclared_identifiers(table.unknown, table.schema.kinds)
    names = [*(column.name for column in table.schema.columns), *(n for n in table.unknown if n not in identifiers)]
    columns = []
    for name in names:
        cells = Cells.joined([rows.cells[name] for rows in (table.train, table.test) if rows is not None])[held.order]
        columns.append((cells.numbers, np.where(cells.codes < 0, np.nan, cells.codes)))
    return columns


def _encoded_columns(held: HeldOut) -> list[_Column]:
    """Return all that the encoding keeps of each input, with the training rows first."""
    columns = []
    encoder = Encoder.from_dict(held.task.description["encoding"])
    for column, codes in zip(encoder.inputs, held.tensors()[0].numpy().T, strict=True):
        positions = np.where(codes <= column.steps, codes, np.nan)
        for code, value in zip(column.value_codes, column.values, strict=True):
            positions[codes == code] = column.positions(np.array([value]))[0]
        columns.append((positions, np.where(np.isnan(positions), codes, np.nan)))
    return columns


def _tree_scores(held: HeldOut, columns: list[_Column]) -> Scores | None:
    """Return the held-out scores of scikit-learn's boosted trees, or None if there is nothing to learn."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    labels = held.tensors()[1]
    trained = np.flatnonzero(labelled(labels[: held.training_size]))
    numbers = [each for each, _ in columns if not np.isnan(each[trained]).all()]
    categories = [_commonest(each, trained) for _, each in columns if not np.isnan(each[trained]).all()]
    if not (numbers or categories) or len(labels[trained].unique()) < 2:
        return None
    inputs = np.stack([*numbers, *categories], 1)
    classes = len(held.task.description.get("class_names", ()))
    kind = HistGradientBoostingClassifier if classes else HistGradientBoostingRegressor
    is_category = np.arange(inputs.shape[1]) >= len(numbers)
    # Stopping early would set some rows aside by class, which fails for a class of one row.
    trees = kind(categorical_features=is_category, early_stopping=False, random_state=0)
    trees.fit(inputs[trained], labels[trained].numpy())
    tested = inputs[held.training_size :]
    if classes:
        probabilities = np.zeros((len(tested), classes))
        probabilities[:, trees.classes_] = trees.predict_proba(tested)
        outputs = np.log(probabilities + 1e-9)
    else:
        outputs = trees.predict(tested)[:, None]
    records = as_records((torch.from_numpy(outputs).float(), labels[held.training_size :]))
    # A model that passes its inputs on. Scoring finds its device from a weight.
    return score_examples(held.task, nn.PReLU(init=1.0), records)


def _commonest(codes: np.ndarray, trained: np.ndarray) -> np.ndarray:
    """Return `codes` with those that are rarest in the `trained` rows made missing, to keep within the trees' limit."""
    distinct, counts = np.unique(codes[trained], return_counts=True)
    return np.where(np.isin(codes, distinct[np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES]]), codes, np.nan)
