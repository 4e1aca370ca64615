"""A manifest's task: as everybody knows it, with placeholder rows at most, and with one site's data."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from hushgrad.aliases import FilePath, JsonObject
from hushgrad.data import Units
from hushgrad.data.records import as_records
from hushgrad.deployment.manifest import Manifest, table_columns
from hushgrad.deployment.manifest_schema import EACH_ROW
from hushgrad.errors import DataError, SettingError
from hushgrad.tables.schema import read_schema
from hushgrad.tables.source import open_table
from hushgrad.tables.table import Block, OpenTable
from hushgrad.tasks.arrays import NamedArray, Split, examples_from_arrays
from hushgrad.tasks.calibration.calibrator import with_array_calibration
from hushgrad.tasks.classification import classification_task
from hushgrad.tasks.fitting import for_federation
from hushgrad.tasks.sources import open_task
from hushgrad.tasks.sources.script import locating_errors, read_task
from hushgrad.tasks.table_format import TableFormat
from hushgrad.tasks.task import Task

_TABLE_OPTIONS = ("target", "schema", "task", "model", "text", "image", "adapt", "max_length")


def public_task(manifest: Manifest) -> Task:
    """Return the model, loss and recipe. Every party takes them from here, so that no site's data can shape them."""
    spec = manifest["task"]
    unit = manifest["unit"]
    if spec["kind"] == "arrays":
        row = np.zeros((1, *spec["shape"]), np.uint8 if spec.get("dtype") == "uint8" else np.float32)
        split = Split(NamedArray("The task", row), NamedArray("Its labels", np.zeros(1)))
        task = classification_task(examples_from_arrays(split, None, classes=spec["classes"]), spec.get("model"))
        task = with_array_calibration(replace(task, units=None if unit == EACH_ROW else Units([0], name=unit)))
    else:
        task = _opened(manifest, _placeholder_table(manifest) if spec["kind"] == "table" else None, None, None)
    found = task.description.get("base_model", {}).get("sha256")
    if spec.get("model_sha256", found) != found:
        raise SettingError(
            f"The model {spec.get('model')!r} on this machine is not the one that the manifest lists: their hashes "
            "differ. Get the same files as the other parties."
        )
    # The coordinator runs the code of the queries too, which needs rows of the right shape.
    if task.data is None or not len(as_records(task.data)):
        task = for_federation(task)
    return replace(_as_manifest_asks(manifest, task), test=None, test_units=None, internal={})


def pinned_base(draft: Manifest) -> JsonObject:
    """Return the entries of a task that hold every party to the pretrained model that this machine finds."""
    base = public_task(draft).description["base_model"]
    on_hub = {} if base["revision"] is None else {"model": f"{base['name']}@{base['revision']}"}
    return {**on_hub, "model_sha256": base["sha256"]}


def _as_manifest_asks(manifest: Manifest, task: Task) -> Task:
    """Return `task` without its queries, unless the manifest pays for them or is a draft that still may."""
    noise = manifest.to_dict().get("noise")
    if noise is not None and "queries" not in noise:
        return for_federation(task)
    # Sites have no earlier release to inherit from. The task's provenance discloses a borrowed encoding.
    return replace(task, borrowed=False)


def _placeholder_table(manifest: Manifest) -> OpenTable:
    """Return a table of the manifest's columns, with one row that holds nothing but a valid label."""
    spec = manifest["task"]
    target, inputs = table_columns(spec)
    known = read_schema(spec.get("schema", {})).target
    label = known.classes[0] if known is not None and known.classes else "0"
    row: dict[str, str | bytes] = {target: label, **dict.fromkeys(inputs, "")}
    if "image" in spec:
        from hushgrad.pretrained.images import blank_image

        row[spec["image"]] = blank_image()
    if manifest["unit"] != EACH_ROW:
        row[manifest["unit"]] = "0"
    frame = pl.DataFrame({str(position): [cell] for position, cell in enumerate(row.values())})

    def read_columns(positions: list[int]) -> Iterator[Block]:
        yield np.ones(1, int), frame.select(pl.nth(positions))

    return OpenTable("the manifest", list(row), TableFormat(), read_columns, names_given=True)


def own_task(
    manifest: Manifest,
    public: Task,
    data: FilePath | OpenTable | Task,
    test: FilePath | OpenTable | None,
    format: TableFormat | None,
) -> Task:
    """Return `public` with a site's data, test data and units, and the code that asks queries of them."""
    if isinstance(data, Task) and test is not None:
        raise SettingError("A Task brings its own test data. Leave out test.")
    own = _as_manifest_asks(manifest, data if isinstance(data, Task) else _opened(manifest, data, test, format))
    own_outline = _outline(own)
    for name, listed in _outline(public).items():
        found = own_outline[name]
        if listed != found:
            raise DataError(
                f"This site's data does not fit the manifest. Its {name} is {found:.300}, but must be {listed:.300}."
            )
    unit = manifest["unit"]
    task = replace(public, data=own.data, test=own.test, units=None, internal=own.internal)
    # A task file's finishing query may read that file's own data.
    task = replace(
        task, preprocessing=own.preprocessing, finishing=public.finishing and (own.finishing or public.finishing)
    )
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


def _outline(task: Task) -> dict[str, str]:
    """Return, as JSON by name, what must be the same in every party's task."""
    outline = {name: task.description.get(name) for name in ("architecture", "encoding", "class_names", "content")}
    # The name of a pretrained model may be a folder's path, which differs between machines.
    outline["pretrained model's hash"] = task.description.get("base_model", {}).get("sha256")
    outline["state"] = "raw" if task.state == "raw" else "encoded"
    # Columns are asked about in this order.
    outline["list of columns to learn"] = getattr(task.preprocessing, "unknown", None)
    return {name: json.dumps(value) for name, value in outline.items()}


def _opened(
    manifest: Manifest, data: FilePath | OpenTable | None, test: FilePath | OpenTable | None, format: TableFormat | None
) -> Task:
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
        options: dict[str, Any] = {name: spec.get(name) for name in _TABLE_OPTIONS}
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
