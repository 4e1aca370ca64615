"""A manifest's task: as everybody knows it, without data, and with one site's data."""

import json
import os
from dataclasses import replace
from typing import Any

import numpy as np

from hushgrad.aliases import FilePath
from hushgrad.data import Units
from hushgrad.deployment.manifest import Manifest
from hushgrad.deployment.manifest_schema import EACH_ROW
from hushgrad.errors import DataError, SettingError
from hushgrad.tasks.arrays import NamedArray, Split, examples_from_arrays
from hushgrad.tasks.classification import classification_task
from hushgrad.tasks.fitting import for_federation
from hushgrad.tasks.sources import open_task
from hushgrad.tasks.sources.script import locating_errors, read_task
from hushgrad.tasks.table_format import TableFormat
from hushgrad.tasks.task import Task


def public_task(manifest: Manifest) -> Task:
    """Return the model, loss and recipe. Every party takes them from here, so that no site's data can shape them."""
    spec = manifest["task"]
    if spec["kind"] == "arrays":
        row = np.zeros((1, *spec["shape"]), np.uint8 if spec.get("dtype") == "uint8" else np.float32)
        split = Split(NamedArray("The task", row), NamedArray("Its labels", np.zeros(1)))
        task = classification_task(examples_from_arrays(split, None, classes=spec["classes"]), spec.get("model"))
    else:
        task = _opened(manifest, None, None, None)
    return replace(for_federation(task), test=None, test_units=None, finishing=None, internal={})


def own_task(
    manifest: Manifest, public: Task, data: FilePath | Task, test: FilePath | None, format: TableFormat | None
) -> Task:
    """Return `public` with a site's data, test data and units."""
    if isinstance(data, Task) and test is not None:
        raise SettingError("A Task brings its own test data. Leave out test.")
    own = for_federation(data if isinstance(data, Task) else _opened(manifest, data, test, format))
    for name in ("architecture", "encoding", "class_names"):
        listed = json.dumps(public.description.get(name))
        found = json.dumps(own.description.get(name))
        if listed != found:
            raise DataError(
                f"This site's data does not fit the manifest. Its {name} is {found:.300}, but must be {listed:.300}."
            )
    unit = manifest["unit"]
    task = replace(public, data=own.data, test=own.test, units=None, internal=own.internal)
    if manifest["training"]["protect"] == "client":
        return task
    if isinstance(data, Task) or manifest["task"]["kind"] == "file":
        for units in (own.units, own.test_units):
            _refuse_other_unit(units, unit)
    if own.test is None or "evaluation" not in manifest.to_dict():
        return replace(task, test=None, units=_units(own.units, unit))
    if own.units is not None and own.test_units is None:
        raise DataError(f"This site's test data does not say which {unit!r} each row belongs to. Add that column.")
    return replace(task, units=_units(own.units, unit), test_units=_units(own.test_units, unit))


def _opened(manifest: Manifest, data: FilePath | None, test: FilePath | None, format: TableFormat | None) -> Task:
    spec = manifest["task"]
    unit = manifest["unit"]
    if format not in (None, TableFormat()) and spec["kind"] != "table":
        raise SettingError(f"A format is for tables, but the manifest's task is of kind {spec['kind']!r}.")
    if spec["kind"] == "file":
        file, _, function = spec["file"].rpartition(":")
        with locating_errors(manifest.folder / file):
            data_path = None if data is None else str(data)
            test_path = None if test is None else str(test)
            return read_task(manifest.folder / file, function, data=data_path, test=test_path)
    if spec["kind"] == "table":
        from hushgrad.tables.source import open_table

        options: dict[str, Any] = {name: spec.get(name) for name in ("target", "schema", "model")}
        return open_table(data, unit=unit, test=test, holdout=0, format=format, **options)
    if test is not None:
        raise SettingError("Arrays hold their own test data, as x_test and y_test. Leave out test.")
    if not os.path.isdir(str(data)) and not str(data).lower().endswith(".npz"):
        raise DataError(f"The manifest's task is on arrays, so give an .npz file or an IDX folder, not {str(data)!r}.")
    with open_task(str(data), model=spec.get("model"), classes=spec["classes"], unit=unit) as task:
        return task


def _refuse_other_unit(given: Any, unit: str) -> None:
    """Visits must not be protected under the name of patients. Ids without a name are taken at their word."""
    named = (given.name, given.ids) if isinstance(given, Units) else (given,)
    names = [name for name in named if isinstance(name, str)]
    if names and unit not in names:
        raise DataError(
            f"This site's task protects each {names[0]!r}, but the manifest protects each {unit!r}. "
            "Name the same unit in both."
        )


def _units(given: Any, unit: str) -> Units | None:
    if unit == EACH_ROW:
        if given is not None:
            raise DataError("This site's task has units, but the manifest protects each row. Name the unit in it.")
        return None
    if given is None:
        return Units(unit, name=unit)
    return Units(given.ids if isinstance(given, Units) else given, name=unit)
