"""A site's own model: the consortium's release fine-tuned on the site's records, without noise, for its own use.

The result is as private as the records. It is compared, on units that none of the three has been trained on, with the
release as it is and with a ridge-penalised linear model that the site could have fitted alone on the same features.
"""

import copy
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hushgrad.aliases import FilePath, JsonObject
from hushgrad.data import Population
from hushgrad.data.units import EXAMPLE
from hushgrad.deployment.identity import Identity
from hushgrad.deployment.manifest import Manifest
from hushgrad.deployment.manifest_schema import EACH_ROW
from hushgrad.deployment.site_table import SiteTable, train_and_test
from hushgrad.errors import DataError, OutputError, SettingError
from hushgrad.files import replace_bytes, replace_text, writing
from hushgrad.report import Page, Reportable, Section, Table
from hushgrad.tables.predictor import TablePredictor
from hushgrad.tables.schema import read_schema
from hushgrad.tables.source import open_table
from hushgrad.tasks.evaluation import Metrics, evaluate
from hushgrad.tasks.release_files import StoredRelease, read_release
from hushgrad.tasks.table_format import TableFormat
from hushgrad.tasks.table_predictions import Calibration, is_of_table, labelled
from hushgrad.tasks.task import Task
from hushgrad.training.release import INTERNAL_NOTICE, serialised, write_guarantee

MODELS = {"release": "The release", "fine_tuned": "Fine-tuned", "alone": "This site alone"}
_VOID = "the weights were fine-tuned without noise on one site's records, for that site's own use"
# The precisions of a Gaussian prior around the starting weights, from the strongest.
_PENALTIES = tuple(10 ** (exponent / 2) for exponent in range(8, -3, -1))
# Biases are nearly free, so that they can follow how common the outcome is at the site.
_MAX_BIAS_PENALTY = 0.5
_FOLDS = 4
# From so many rows, one fold is enough to choose the penalty.
_ROWS_FOR_ONE_FOLD = 20_000
_MAX_ITERATIONS = 60
_VALUES_PER_PASS = 1 << 18
_MIN_UNITS = 20
_Z_95 = 1.96
_HEADINGS = {"auc": "AUC", "r2": "R2", "accuracy": "Accuracy", "loss": "Loss"}


class Gain(NamedTuple):
    """By how much the fine-tuned model's loss on the held-out units is below another's, with a 95% interval."""

    value: float
    low: float
    high: float

    def verdict(self, other: str) -> str:
        """Return a sentence on whether the fine-tuned model beats `other`."""
        figures = f"Its loss is lower by {self.value:.4f} (95% interval {self.low:.4f} to {self.high:.4f})."
        if self.low > 0:
            return f"The fine-tuned model beats {other}. {figures}"
        if self.high < 0:
            return f"The fine-tuned model is WORSE than {other}. {figures}"
        return f"The held-out data cannot tell the fine-tuned model from {other}. {figures}"


@dataclass(frozen=True, kw_only=True)
class FineTuned(Reportable):
    """What `fine_tune` found. All of it is exact, and so internal. Print it for a summary.

    Attributes:
        model: The folder of the fine-tuned model, which `hg.load` and `hushgrad predict` open.
        metrics: The test metrics of `"release"`, `"fine_tuned"` and `"alone"`.
        gains: The fine-tuned model's gain over `"release"` and over `"alone"`.
        notes: Remarks on columns that differ from the consortium's.
    """

    model: Path
    metrics: dict[str, Metrics]
    gains: dict[str, Gain]
    notes: tuple[str, ...]

    def to_dict(self) -> JsonObject:
        """Return the result as plain data, as `--json` prints it."""
        found = {
            "metrics": self.metrics,
            "gains": {name: gain._asdict() for name, gain in self.gains.items()},
            "notes": list(self.notes),
        }
        return {**found, "paths": {"model": str(self.model)}, "internal": list(found)}

    def page(self) -> Page:
        """Return the comparison as a report."""
        tested = self.metrics["release"]
        shown = [name for name in _HEADINGS if tested.get(name) is not None]
        rows = [(label, *(self.metrics[model][name] for name in shown)) for model, label in MODELS.items()]
        table = Table(("Model", *map(_HEADINGS.__getitem__, shown)), rows, note=f"On {tested['examples']:,} rows.")
        where = f"The fine-tuned model is in {self.model}. It is NOT protected, so keep it at this site."
        return Page(
            title="The release, fine-tuned at this site",
            internal=True,
            finding=[
                self.gains["alone"].verdict("this site's model alone"),
                self.gains["release"].verdict("the release"),
            ],
            sections=[Section("Held-out data", [table, *self.notes, where])],
        )


def fine_tune(
    release: FilePath,
    data: FilePath,
    out: FilePath,
    *,
    folder: FilePath | None = None,
    test: FilePath | None = None,
    unit: str | None = None,
    format: TableFormat | None = None,
    mapping: FilePath | None = None,
    overwrite: bool = False,
) -> FineTuned:
    """Fine-tune a table's release on one site's records, and compare the result with the site's model alone.

    No noise is added and no ledger is charged, so the result must stay at the site. How far the weights may move from
    the release's is chosen by cross-validation on the training units.

    Args:
        release: The folder of a release that was trained on a table.
        data: The site's table, as it gave it to `hushgrad join`.
        out: A new, owner-only folder for the fine-tuned model.
        folder: The site's own folder. Its key says which units the site held out of the consortium's training.
        test: In place of those, a table of units that the release was not trained on.
        unit: The column that says whose each row is, or "row". By default it is the release's unit.
        format: How the site's tables were saved.
        mapping: The site's mapping file.
        overwrite: Replace a fine-tuned model that is in `out`.

    Returns:
        The comparison, and where the model is.

    Raises:
        DataError: If the release is not a table's, or the table does not fit it or has too few units.
        SettingError: If there is no `test`, and this site held nothing out.
        OutputError: If `out` holds anything else.
    """
    out = Path(out)
    _check_out(out, overwrite)
    stored = read_release(release)
    if not is_of_table(stored.described):
        raise DataError(f"Only a built-in model of a table can be fine-tuned, and {str(release)!r} holds another.")
    schema = read_schema(stored.described)
    assert schema.target is not None
    unit = unit or (EACH_ROW if stored.guarantee.unit == EXAMPLE else stored.guarantee.unit)
    inputs = [column.name for column in schema.columns]
    read = partial(SiteTable.read, target=schema.target.name, unit=unit, inputs=inputs, format=format, mapping=mapping)
    table = read(data)
    if test is None:
        table, held = table.split(*_holdout_of(stored, folder))
    else:
        held = read(test)
    task = _encoded(stored, table, held)
    train = _Examples.of(task.data, task.units)
    tested = _Examples.of(task.test, task.test_units)
    if min(train.units, tested.units) < _MIN_UNITS:
        raise DataError(f"Fine-tuning needs {_MIN_UNITS} units with a target to train on, and as many held out.")

    released = _Calibrated(TablePredictor(stored).model, stored.calibration())
    with torch.random.fork_rng(devices=[]):
        untrained = _Calibrated(task.model(), Calibration(threshold=released.calibration.threshold))
    models = {"release": released, "fine_tuned": _cross_validated(released, train)}
    models["alone"] = _cross_validated(untrained, train)
    descriptions = {
        name: {**stored.described, "calibration": model.calibration.to_dict()} for name, model in models.items()
    }
    metrics = {name: evaluate(replace(task, description=descriptions[name]), models[name].network) for name in models}
    losses = {name: tested.unit_losses(model) for name, model in models.items()}
    _save(out, stored, models["fine_tuned"].network, descriptions["fine_tuned"])
    return FineTuned(
        model=out,
        metrics=metrics,
        gains={name: _gain(losses[name] - losses["fine_tuned"]) for name in ("release", "alone")},
        notes=tuple(table.problems(schema, table.inputs)),
    )


def score_release(
    release: Path,
    manifest: Manifest,
    folder: Path,
    table: SiteTable,
    *,
    test: FilePath | None,
    format: TableFormat | None,
    mapping: FilePath | None,
) -> tuple[Metrics | None, list[str]]:
    """Return a release's exact metrics on what the site in `folder` held out, and notes on its `table`'s columns."""
    table, held = train_and_test(manifest, Identity(folder), table, test, format, mapping)
    stored = read_release(release)
    schema = read_schema(stored.described)
    notes = table.problems(schema, [column.name for column in schema.columns])
    if held is None:
        return None, notes
    task = replace(_encoded(stored, table, held), description=stored.described)
    return evaluate(task, TablePredictor(stored).model), notes


def _encoded(stored: StoredRelease, table: SiteTable, held: SiteTable) -> Task:
    """A task for a linear model, with the site's rows in the release's encoding."""
    unit = table.unit or EACH_ROW
    return open_table(table.open(), test=held.open(), unit=unit, schema=stored.described, model="linear")


def _holdout_of(stored: StoredRelease, folder: FilePath | None) -> tuple[Identity, float]:
    """The site's key and the fraction by which it held units out of the training of `stored`."""
    file = stored.folder / "manifest.json"
    manifest = Manifest.read(file) if file.exists() else None
    if manifest is None or not manifest["task"].get("holdout"):
        raise SettingError("The release may have been trained on all of this table. Give other units as --test.")
    if folder is None:
        raise SettingError("Give the site's --folder, whose key says which units it held out, or give --test.")
    identity = Identity(folder)
    if identity.key not in {site.key for site in manifest.sites}:
        raise SettingError(f"No site took part in this run with the key in {str(folder)!r}. Give that site's --folder.")
    return identity, manifest["task"]["holdout"]


class _Calibrated(nn.Module):
    """A `network` followed by a fixed `calibration`."""

    def __init__(self, network: nn.Module, calibration: Calibration) -> None:
        super().__init__()
        self.network = network
        self.calibration = calibration

    def forward(self, codes: Tensor) -> Tensor:
        return self.calibration.outputs(self.network, codes)


class _Examples(NamedTuple):
    """The rows that have a target. `owners` numbers their units from 0, and a unit's `weights` add up to 1."""

    codes: Tensor
    labels: Tensor
    owners: Tensor
    weights: Tensor

    @classmethod
    def of(cls, data: tuple[Tensor, Tensor], units: object) -> "_Examples":
        codes, labels = data
        kept = labelled(labels)
        _, owners, counts = np.unique(Population(data, units).unit_of_each[kept.numpy()], False, True, True)
        return cls(codes[kept], labels[kept], torch.from_numpy(owners), torch.from_numpy(1 / counts[owners]).float())

    @property
    def units(self) -> int:
        return len(self.owners.unique())

    def only(self, rows: Tensor) -> "_Examples":
        return _Examples(*(part[rows] for part in self))

    def losses(self, model: nn.Module) -> Iterator[Tensor]:
        """Yield each row's weighted loss, some rows at a time."""
        size = max(256, _VALUES_PER_PASS // self.codes.shape[1])
        for codes, labels, _, weights in zip(*(part.split(size) for part in self), strict=True):
            outputs = model(codes)
            if labels.is_floating_point():
                yield weights * (outputs[:, 0] - labels).square() / 2
            else:
                yield weights * F.cross_entropy(outputs, labels, reduction="none")

    @torch.no_grad()
    def unit_losses(self, model: nn.Module) -> np.ndarray:
        return np.bincount(self.owners.numpy(), torch.cat(list(self.losses(model))).numpy())


def _cross_validated(start: _Calibrated, examples: _Examples) -> _Calibrated:
    """Return a copy of `start` that is trained on `examples`, under the penalty that did best on held-out folds."""
    folds = range(1 if len(examples.labels) >= _ROWS_FOR_ONE_FOLD else _FOLDS)
    in_fold = [examples.owners % _FOLDS == fold for fold in folds]
    splits = [(examples.only(~rows), examples.only(rows)) for rows in in_fold]
    models = [copy.deepcopy(start) for _ in splits]
    losses: list[float] = []
    for penalty in _PENALTIES:
        for model, (train, _) in zip(models, splits, strict=True):
            _minimise(model, start, train, penalty)
        losses.append(sum(held.unit_losses(model).sum() for model, (_, held) in zip(models, splits, strict=True)))
        if len(losses) - np.argmin(losses) > 3:
            break
    final = copy.deepcopy(start)
    _minimise(final, start, examples, _PENALTIES[np.argmin(losses)])
    return final


def _minimise(model: _Calibrated, start: _Calibrated, examples: _Examples, penalty: float) -> None:
    """Move `model` to the least loss on `examples` plus `penalty` times half its squared distance from `start`."""
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=_MAX_ITERATIONS, line_search_fn="strong_wolfe")
    units = examples.weights.sum()

    def objective() -> Tensor:
        optimizer.zero_grad()
        prior = torch.zeros(())
        for (name, own), original in zip(model.named_parameters(), start.parameters(), strict=True):
            precision = min(penalty, _MAX_BIAS_PENALTY) if name.endswith("bias") else penalty
            prior = prior + precision * (own - original.detach()).square().sum() / 2
        total = torch.zeros(())
        for part in chain([prior], (losses.sum() for losses in examples.losses(model))):
            (part / units).backward()
            total += part.detach() / units
        return total

    optimizer.step(objective)


def _gain(differences: np.ndarray) -> Gain:
    mean = float(differences.mean())
    margin = _Z_95 * float(differences.std(ddof=1)) / math.sqrt(len(differences))
    return Gain(mean, mean - margin, mean + margin)


def _check_out(out: Path, overwrite: bool) -> None:
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    guarantee = out / "guarantee.json"
    if not overwrite or not guarantee.is_file() or _VOID not in guarantee.read_text():
        raise OutputError(
            f"{str(out)!r} is not empty. Choose another --out, or replace an earlier fine-tuned model with --overwrite."
        )


def _save(out: Path, stored: StoredRelease, network: nn.Module, description: JsonObject) -> None:
    with writing(out):
        out.mkdir(mode=0o700, parents=True, exist_ok=True)
        out.chmod(0o700)
    replace_text(out / "README.txt", f"{INTERNAL_NOTICE}\n")
    replace_bytes(out / "model.safetensors", serialised(network), mode=0o600)
    replace_text(out / "model.json", json.dumps(description, indent=2), mode=0o600)
    write_guarantee(out, replace(stored.guarantee, void=_VOID), [out / "model.safetensors"])
