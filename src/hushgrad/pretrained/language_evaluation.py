"""A table of texts or chats as test data for a released language model."""

from collections.abc import Sequence
from dataclasses import replace

from hushgrad.data import Population
from hushgrad.errors import SettingError
from hushgrad.pretrained.language import open_language
from hushgrad.pretrained.language_predictor import LanguagePredictor
from hushgrad.tables.evaluation import TestTable, with_scored_rows
from hushgrad.tasks.release_files import StoredRelease
from hushgrad.tasks.sources import EACH_ROW
from hushgrad.tasks.splits import stored_split
from hushgrad.tasks.table_format import TableFormat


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
    if target is not None:
        raise SettingError("The release is a language model, which predicts no column. Leave out --target.")
    if unit is None:
        raise SettingError(f"Name the column that says whose each row is with --unit, or give --unit {EACH_ROW}.")
    released = LanguagePredictor(stored)
    held = None if whole else stored_split(stored.folder)
    task = open_language(
        source,
        unit=unit,
        text=None if released.is_chat else released.column,
        chat=released.column if released.is_chat else None,
        group=group,
        model=released.base,
        adapt=released.adaptation,
        max_length=released.max_length,
        holdout=None if held else 0,
        split_from=stored.folder if held else None,
        format=format,
    )
    task, notes = with_scored_rows(task, stored, held, whole=whole, names=names)
    size = len(Population(task.test, task.test_units))
    return TestTable(replace(task, model=lambda: released.model), size, None, notes)
