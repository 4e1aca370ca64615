"""One source partitioned among the sites of a loopback deployment, a row at a time."""

import gzip
import json
from pathlib import Path
from typing import Any

import numpy as np

from hushgrad.errors import SettingError
from hushgrad.flower.loopback import Loopback, SiteFiles, check_site_count
from hushgrad.tasks.arrays import examples_from_arrays
from hushgrad.tasks.class_count import NEEDS_CLASSES
from hushgrad.tasks.sources import adult
from hushgrad.tasks.sources.idx import read_idx_folder
from hushgrad.tasks.sources.npz import read_npz

_ROUNDS, _EVALUATION_FRACTION = 50, 0.1

_Partition = tuple[dict[str, Any], int, list[SiteFiles], bool]
"""The manifest's task, the number of training rows, each site's files, and whether they hold test rows."""


def partition_source(
    source: str, scratch: Path, *, sites: int = 3, model: str | None = None, classes: int | None = None, **training: Any
) -> Loopback:
    """Each row is a unit. If the source has test rows, a tenth of the budget goes to evaluating on them."""
    stems = [scratch / f"data-{number}" for number in range(check_site_count(sites))]
    if source != "example:adult":
        task, rows, site_files, tested = _partition_arrays(source, stems, classes)
    elif classes is None:
        task, rows, site_files, tested = _partition_adult(stems)
    else:
        raise SettingError("--classes is for an .npz file or IDX files. Leave it out.")
    draft: dict[str, Any] = {
        "name": "loopback",
        "unit": "row",
        "task": task | ({"model": model} if model else {}),
        "training": {"protect": "record", "trust": "distributed", "rounds": _ROUNDS, **training},
        "sites": [{"name": f"site-{site + 1}", "size": len(range(site, rows, sites))} for site in range(sites)],
    }
    if tested:
        budget = {name: training[name] for name in ("epsilon", "delta") if name in training}
        for part, fraction in (("training", 1 - _EVALUATION_FRACTION), ("evaluation", _EVALUATION_FRACTION)):
            draft.setdefault(part, {}).update(
                {name: float(f"{fraction * whole:.12g}") for name, whole in budget.items()}
            )
    return Loopback(draft, site_files, scratch, scratch)


def _partition_adult(stems: list[Path]) -> _Partition:
    home, rows = Path(adult.__file__).parent, {}
    for split in ("train", "test"):
        header, *lines = gzip.decompress((home / f"{split}.csv.gz").read_bytes()).splitlines(keepends=True)
        rows[split] = len(lines)
        for site, stem in enumerate(stems):
            stem.with_suffix(f".{split}.csv").write_bytes(b"".join([header, *lines[site :: len(stems)]]))
    site_files = [SiteFiles(stem.with_suffix(".train.csv"), stem.with_suffix(".test.csv")) for stem in stems]
    schema = {**json.loads((home / "schema.json").read_bytes()), "other_columns": "ignore"}
    return {"kind": "table", "schema": schema}, rows["train"], site_files, True


def _partition_arrays(source: str, stems: list[Path], classes: int | None) -> _Partition:
    path = Path(source)
    if not path.is_dir() and path.suffix.lower() != ".npz":
        raise SettingError(
            f"{source!r} is not example:adult, a folder of IDX files or an .npz file. For a table or a task file, "
            "give the draft of a manifest, and --data for each site."
        )
    train, test = read_idx_folder(path) if path.is_dir() else read_npz(path)[:2]
    classes = len(examples_from_arrays(train, test, classes=classes).class_names)
    if not classes:
        raise SettingError(NEEDS_CLASSES)
    named = dict(zip(("x_train", "y_train", "x_test", "y_test"), (*train, *(test or ())), strict=False))
    for site, stem in enumerate(stems):
        own: dict[str, Any] = {name: array.values[site :: len(stems)] for name, array in named.items()}
        np.savez(stem, **own)
    inputs = train.inputs.values
    dtype = "uint8" if inputs.dtype == np.uint8 else "float"
    task = {"kind": "arrays", "shape": inputs.shape[1:] or [1], "dtype": dtype, "classes": classes}
    return task, len(inputs), [SiteFiles(stem.with_suffix(".npz")) for stem in stems], test is not None
