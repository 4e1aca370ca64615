"""One source partitioned among the sites of a loopback deployment, a unit at a time."""

import gzip
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hushgrad.deployment.enrolment.invitation import DEFAULT_HOLDOUT
from hushgrad.deployment.manifest_schema import EACH_ROW
from hushgrad.deployment.site_table import SiteTable
from hushgrad.errors import SettingError
from hushgrad.flower.loopback import Loopback, SiteFiles, check_site_count
from hushgrad.tables import adult
from hushgrad.tasks.arrays import examples_from_arrays
from hushgrad.tasks.class_count import NEEDS_CLASSES
from hushgrad.tasks.sources.idx import read_idx_folder
from hushgrad.tasks.sources.npz import identifier_arrays, read_npz
from hushgrad.tasks.table_format import SUFFIXES, TableFormat

_DEFAULT_ROUNDS = 50
_EVALUATION_FRACTION = 0.1


class _Partition(NamedTuple):
    """A source whose rows have been written to the sites' files. `task` is the draft's entry of that name."""

    task: dict[str, Any]
    sizes: list[int]
    site_files: list[SiteFiles]
    has_test_rows: bool


def partition_source(
    source: str,
    scratch: Path,
    *,
    sites: int = 3,
    model: str | None = None,
    classes: int | None = None,
    target: str | None = None,
    unit: str | None = None,
    drop: Sequence[str] = (),
    format: TableFormat | None = None,
    **training: Any,
) -> Loopback:
    """Partition the rows of `source` among `sites` files in `scratch`, and return a deployment that trains on them.

    `target`, `unit`, `drop` and `format` are for a table's file. In any other source, each row is a unit. `training`
    has more settings for the draft. If there are test rows, a tenth of the budget goes to evaluating on them.
    """
    stems = [scratch / f"data-{number}" for number in range(check_site_count(sites))]
    is_table = source.lower().endswith(SUFFIXES)
    if classes is not None and (is_table or source == adult.NAME):
        raise SettingError("--classes is for an .npz file or IDX files. Leave it out.")
    if is_table:
        partition = _partition_table(source, stems, target, unit, drop, format)
    elif target or unit or drop or format not in (None, TableFormat()):
        raise SettingError(f"--target, --unit, --drop and a table's format are for a table's file, not {source!r}.")
    elif source == adult.NAME:
        partition = _partition_adult(stems)
    else:
        partition = _partition_arrays(source, stems, classes)
    draft: dict[str, Any] = {
        "name": "loopback",
        "unit": unit or EACH_ROW,
        "task": partition.task,
        "training": {"protect": "record", "trust": "distributed", "rounds": _DEFAULT_ROUNDS, **training},
        "sites": [{"name": f"site-{number}", "size": size} for number, size in enumerate(partition.sizes, start=1)],
    }
    if model:
        draft["task"]["model"] = model
    if partition.has_test_rows:
        draft["training"] |= _budget_fraction(training, 1 - _EVALUATION_FRACTION)
        draft["evaluation"] = _budget_fraction(training, _EVALUATION_FRACTION)
    return Loopback(draft, partition.site_files, scratch, scratch)


def _budget_fraction(settings: dict[str, Any], fraction: float) -> dict[str, float]:
    """That `fraction` of the epsilon and any delta in `settings`, rounded so that a manifest shows short figures."""
    return {name: float(f"{fraction * settings[name]:.12g}") for name in ("epsilon", "delta") if name in settings}


def _turns(rows: int, sites: int) -> list[int]:
    """How many rows each site gets if they take them in turn."""
    return [len(range(site, rows, sites)) for site in range(sites)]


def _partition_table(
    source: str,
    stems: list[Path],
    target: str | None,
    unit: str | None,
    drop: Sequence[str],
    format: TableFormat | None,
) -> _Partition:
    if target is None or unit is None:
        raise SettingError(
            "A table needs --target, the column to predict, and --unit: the column that says whose each row is, or "
            f"{EACH_ROW} if each row is one person."
        )
    table = SiteTable.read(source, target=target, unit=unit, format=format, drop=drop)
    parts = table.partition(len(stems))
    site_files = [SiteFiles(part.save(stem)) for part, stem in zip(parts, stems, strict=True)]
    task = {"kind": "table", "target": target, "columns": list(table.inputs), "holdout": DEFAULT_HOLDOUT}
    sizes = [round(part.size * (1 - DEFAULT_HOLDOUT)) for part in parts]
    return _Partition(task, sizes, site_files, has_test_rows=True)


def _partition_adult(stems: list[Path]) -> _Partition:
    site_files = [SiteFiles(stem.with_suffix(".train.csv"), stem.with_suffix(".test.csv")) for stem in stems]
    training_rows = _partition_csv(adult.TRAIN_FILE, [files.data for files in site_files])
    _partition_csv(adult.TEST_FILE, [files.test for files in site_files if files.test])
    task = {"kind": "table", "schema": adult.declared_schema()}
    return _Partition(task, _turns(training_rows, len(stems)), site_files, has_test_rows=True)


def _partition_csv(compressed: Path, targets: list[Path]) -> int:
    """Write the header and every nth line to each of n `targets`, and return the number of rows."""
    header, *lines = gzip.decompress(compressed.read_bytes()).splitlines(keepends=True)
    for site, target in enumerate(targets):
        target.write_bytes(b"".join([header, *lines[site :: len(targets)]]))
    return len(lines)


def _partition_arrays(source: str, stems: list[Path], classes: int | None) -> _Partition:
    path = Path(source)
    if path.is_dir():
        train, test = read_idx_folder(path)
    elif path.suffix.lower() == ".npz":
        _refuse_identifiers(path)
        train, test = read_npz(path)[:2]
    else:
        raise SettingError(
            f"{source!r} is not a table, example:adult, a folder of IDX files or an .npz file. For a task file, "
            "give the draft of a manifest, and --data for each site."
        )
    classes = len(examples_from_arrays(train, test, classes=classes).class_names)
    if not classes:
        raise SettingError(NEEDS_CLASSES)
    inputs = train.inputs.values
    arrays = {"x_train": inputs, "y_train": train.labels.values}
    if test is not None:
        arrays |= {"x_test": test.inputs.values, "y_test": test.labels.values}
    site_files = [SiteFiles(stem.with_suffix(".npz")) for stem in stems]
    for site, files in enumerate(site_files):
        shard: dict[str, Any] = {name: values[site :: len(stems)] for name, values in arrays.items()}
        np.savez(files.data, **shard)
    dtype = "uint8" if inputs.dtype == np.uint8 else "float"
    task = {"kind": "arrays", "shape": inputs.shape[1:] or [1], "dtype": dtype, "classes": classes}
    return _Partition(task, _turns(len(inputs), len(stems)), site_files, has_test_rows=test is not None)


def _refuse_identifiers(path: Path) -> None:
    """Refuse to take each row for a person if an array's name suggests otherwise. The names are public."""
    names = identifier_arrays(path)
    if names:
        raise SettingError(
            f"{str(path)!r} has an array {names[0]!r:.60}, so one person may have several rows, but loopback would "
            "protect each row alone. Give the draft of a manifest whose unit is the array that says whose each row "
            "is, and --data for each site, with all of a person's rows in one file. If each row is one person, save "
            "the file without that array."
        )
