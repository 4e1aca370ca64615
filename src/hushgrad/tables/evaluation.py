"""A table as test data for a release, through the release's own encoder, calibration and threshold."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from hushgrad.aliases import JsonObject, JsonValue
from hushgrad.data.units import EXAMPLE
from hushgrad.errors import DataError, SettingError
from hushgrad.evaluation.metrics import Metric, MetricFunction, ScoreFunction
from hushgrad.tables import adult
from hushgrad.tables.cells import Cells
from hushgrad.tables.image_folder import train_and_test_folders
from hushgrad.tables.predictor import TablePredictor
from hushgrad.tables.schema import indices_in
from hushgrad.tables.source import open_table
from hushgrad.tasks.release_files import StoredRelease
from hushgrad.tasks.sources import EACH_ROW, is_image_folder
from hushgrad.tasks.splits import SPLIT, inherited_notes, is_same_split, stored_split
from hushgrad.tasks.table_format import TableFormat
from hushgrad.tasks.table_predictions import Calibration, is_regression, labelled, standardised_range
from hushgrad.tasks.task import Task

_MAX_ERROR = 3  # in standard deviations of the target
# Imported only when it is needed, as pretrained models are a higher layer.
_OPEN_WITH_CONTENT = "hushgrad.pretrained.predictor:open_as_released"
_Batch = tuple[Tensor, Tensor]


class TestTable(NamedTuple):
    """A table, ready for a release to be evaluated on.

    Attributes:
        task: The release's model, with the rows that have a usable target as its test data.
        size: The number of units, counting those that have no such row.
        metrics: A regression's metrics. A classifier has the default ones.
        notes: Internal remarks on which rows are scored.
    """

    task: Task
    size: int
    metrics: dict[str, Metric] | None
    notes: list[str]


def open_test_table(
    stored: StoredRelease,
    source: str,
    *,
    whole: bool,
    target: str | None,
    unit: str | None,
    group: str | None,
    names: Sequence[str] | None,
    format: TableFormat,
) -> TestTable:
    """Return the units of `source` that the run held out, or all if it held out none or `whole` is true."""
    has_content = "content" in stored.described
    if not stored.of_table and not has_content:
        raise DataError("The release was not trained on a table. Give a source of the same form as its own.")
    if source == adult.NAME:
        source = str(adult.TEST_FILE)
        whole = True
        if unit is None and stored.guarantee.unit == EXAMPLE:
            unit = EACH_ROW
    own_test = train_and_test_folders(Path(source))[1] if is_image_folder(source) else None
    if own_test is not None and (whole or not stored_split(stored.folder)):
        source = str(own_test)
        whole = True
    held = None if whole else stored_split(stored.folder)
    task = (resolve_name(_OPEN_WITH_CONTENT) if has_content else _open_as_released)(
        stored,
        source,
        target=target,
        unit=unit,
        group=group,
        holdout=None if held else 0,
        split_from=stored.folder if held else None,
        format=format,
    )
    task, notes = with_scored_rows(task, stored, held, whole=whole, names=names)
    units = task.test_units
    groups = task.test_groups
    codes, labels = task.test
    usable = labelled(labels)
    if not usable.all():
        notes.append(f"{int((~usable).sum()):,} rows have no target, or one that the model does not know: not scored.")
    calibration = stored.calibration()
    loss, scores = calibrated_scoring(calibration, stored.described)
    regression = is_regression(stored.described)
    tested = replace(
        task,
        test=(codes[usable], labels[usable]),
        test_units=None if units is None else replace(units, ids=units.ids[usable.numpy()]),
        test_groups=None if groups is None else groups[usable.numpy()],
        loss=loss,
        scores=scores,
    )
    size = len(labels) if units is None else len(np.unique(units.ids))
    metrics = {"absolute error": _absolute_error(calibration, stored.described)} if regression else None
    return TestTable(tested, size, metrics, notes)


def calibrated_scoring(
    calibration: Calibration, description: Mapping[str, JsonValue]
) -> tuple[MetricFunction, ScoreFunction | None]:
    """Return the loss and the `scores` of a built-in model under its `calibration`. A regression has no scores."""
    if is_regression(description):
        return partial(_squared_error, calibration, description), None
    return calibration.log_loss, calibration.decisive_scores


def with_scored_rows(
    task: Task, stored: StoredRelease, held: JsonObject | None, *, whole: bool, names: Sequence[str] | None
) -> tuple[Task, list[str]]:
    """Return `task` with the rows to score as its test data, and internal notes on which those are.

    Args:
        task: The table, opened with the split `held`, or with nothing held out.
        stored: The release.
        held: The split of the release's run, if only its held-out units are to be scored.
        whole: Whether the user asked for every row to be scored.
        names: The groups to report, as which the rows' groups are spelt.
    """
    if held:
        unit_name = EXAMPLE if task.units is None else task.units.name or ""
        if unit_name.casefold() != stored.guarantee.unit.casefold():
            trained = EACH_ROW if stored.guarantee.unit == EXAMPLE else stored.guarantee.unit
            raise SettingError(f"The run held units out by {trained!r}. Give that --unit, or another table as --test.")
        if task.internal[SPLIT].get("ids") != held.get("ids"):
            raise SettingError(f"The run held units out with --ids {held.get('ids', 'loose')}. Give that here too.")
        if not is_same_split(task.internal[SPLIT], held):
            raise DataError(
                "The run held rows out by their place in its table, but these rows or their order are not the run's. "
                "Give the table as it was, or one of new people as --test."
            )
        data = task.test
        units = task.test_units
        groups = task.test_groups
        notes = ["Scoring the units that the run held out. To score every row of a table, give it as --test."]
        notes += inherited_notes(stored.folder)
    else:
        data = task.data
        units = task.units
        groups = task.groups
        notes = [] if whole else ["Scoring every row. If the model was trained on some, the figures will flatter it."]
    if data is None:
        raise DataError("The run held out none of this table's units. To score all of them, give it as --test.")
    if groups is not None and names is not None:
        groups = np.array([*names, ""])[indices_in(names, Cells.of(groups, TableFormat(decimal_point=True)))]
    return replace(task, test=data, test_units=units, test_groups=groups), notes


def _open_as_released(stored: StoredRelease, source: str, **options: Any) -> Task:
    """Return a task with the release's model, and the rows of `source` in the release's encoding."""
    model = TablePredictor(stored).model
    return replace(open_table(source, schema=stored.described, **options), model=lambda: model)


def _errors(calibration: Calibration, description: Mapping[str, JsonValue], model: nn.Module, batch: _Batch) -> Tensor:
    """Return each row's error, in standard deviations of the target."""
    low, high = standardised_range(description)
    return calibration.outputs(model, batch[0])[:, 0].clamp(low, high) - batch[1]


def _squared_error(
    calibration: Calibration, description: Mapping[str, JsonValue], model: nn.Module, batch: _Batch
) -> Tensor:
    return _errors(calibration, description, model, batch).square() / 2


def _absolute_error(calibration: Calibration, description: Mapping[str, JsonValue]) -> Metric:
    std = description["encoding"]["deviation"]

    def error(model: nn.Module, batch: _Batch) -> Tensor:
        return _errors(calibration, description, model, batch).abs() * std

    return Metric(error, high=_MAX_ERROR * std, lower_is_better=True)
