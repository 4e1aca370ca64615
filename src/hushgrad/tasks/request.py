"""What a run's folder was asked to hold, so that resuming never passes one run off as another.

The record has a fingerprint of the data, so it is internal.
"""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hushgrad.accounting import Gaussian, Guarantee
from hushgrad.aliases import JsonObject, JsonValue, UserData
from hushgrad.data import Population
from hushgrad.data.fingerprints import cheap_fingerprints, hashes, sampled_fingerprints
from hushgrad.errors import DataError, SettingError
from hushgrad.tasks.release_files import read_release
from hushgrad.tasks.settings import Settings
from hushgrad.tasks.splits import SPLIT
from hushgrad.tasks.task import Task
from hushgrad.training import checkpoint
from hushgrad.training.resume_key import plain, refuse_difference

REQUEST_FILE = "request.json"
_FORMAT = {"format": "hushgrad-request", "format_version": 1}
# These change how a run is computed, but not what it computes. A partition's column is part of the data, and
# init_from is compared by its weights.
_IGNORED_SETTINGS = ("device", "microbatch_size", "parallel", "shard_model", "column", "init_from")
_SAMPLED_RECORDS = 128
# Calibration spends nearly all of the epsilon that it is given.
_EPSILON_SLACK = 0.02
_REMEDY = "To resume, give what that run was given. For a new run, choose another folder, or leave out --resume."


@dataclass(frozen=True, eq=False)
class RunRequest:
    """One call of "train", "federate" or "tune".

    Attributes:
        command: The name of the command.
        task: The task as it was opened, before any preprocessing.
        settings: The settings that every command has.
        options: The command's settings by name, as `given_settings` returns them.
    """

    command: str
    task: Task
    settings: Settings
    options: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def record(self) -> JsonObject:
        """The content of `request.json`."""
        settings = dict(self.options)
        if self.settings.init_from is not None:
            settings["the hash of init_from"] = Guarantee.read(self.settings.init_from).weights_sha256
        sections = {"task": self._task_section(), "settings": settings, "data": _data_fingerprint(self.task)}
        return plain({**_FORMAT, **sections})

    def check_same(self, file: Path) -> None:
        """Refuse unless the task, the settings and the data are those that `file` records."""
        stored = _read(file)
        for section in ("task", "settings"):
            _refuse_difference(self.record[section], stored[section], file.parent.parent)
        if self.record["data"] != stored["data"]:
            raise SettingError(f"The data is not that of the run in {str(file.parent.parent)!r}. {_REMEDY}")

    def check_unfinished(self, checkpoint_file: Path) -> None:
        """Refuse to go on from `checkpoint_file` with another task. Loading it compares the settings."""
        file = checkpoint_file.with_name(REQUEST_FILE)
        folder = checkpoint_file.parent.parent
        if file.exists():
            _refuse_difference(self.record["task"], _read(file)["task"], folder)
        elif self.task.preprocessing is not None and checkpoint_file.exists():
            learned = checkpoint.decode(checkpoint.read(checkpoint_file), checkpoint_file).get("learned")
            self._check_target(learned or {}, folder)

    def check_finished(self, folder: Path) -> None:
        """Refuse unless the finished run in `folder` is the one that is asked for."""
        stored = read_release(folder)
        file = folder / "internal" / REQUEST_FILE
        if file.exists():
            self.check_same(file)
        else:
            self._check_target(stored.described, folder)
            self._check_guarantee(stored.guarantee.own, folder)
        if self.task.preprocessing is None:
            stored.weights.for_model(self.task.model())

    def _task_section(self) -> JsonObject:
        task = self.task
        describe = getattr(task.preprocessing, "describe", dict)
        return {
            "the command": self.command,
            "target": _target_in(task.description),
            **{f"the task's {name}": value for name, value in task.description.items()},
            **describe(),
            "unit": Population(task.data, task.units).unit,
            "holdout": task.internal.get(SPLIT, {}).get("chance"),
        }

    def _check_target(self, description: Mapping[str, JsonValue], folder: Path) -> None:
        asked = self.record["task"]["target"]
        stored = _target_in(description)
        if isinstance(asked, str) and stored is not None:
            _refuse_difference({"target": asked}, {"target": stored}, folder)

    def _check_guarantee(self, guarantee: Guarantee, folder: Path) -> None:
        """Compare with what a guarantee shows of its run, for a folder that has no record."""
        settings = self.settings
        command = "federate" if guarantee.federation else "tune" if guarantee.search else "train"
        exact: dict[str, tuple[object, object]] = {
            "the command": (self.command, command),
            "delta": (settings.delta, guarantee.delta),
            "adjacency": (settings.adjacency, guarantee.adjacency),
            "dataset_size": (settings.dataset_size, guarantee.dataset_size),
            "use of insecure_seed": (settings.insecure_seed is not None, guarantee.void is not None),
        }
        if guarantee.federation is not None:
            for name in ("trust", "rounds", "sites_per_person"):
                exact[name] = (self.options.get(name), getattr(guarantee.federation, name))
        elif command == "train":
            exact |= self._central_terms(guarantee)
        for name, (asked, stored) in exact.items():
            if asked is not None:
                _refuse_difference({name: asked}, {name: stored}, folder)
        epsilon = settings.epsilon
        if isinstance(epsilon, int | float) and not math.isclose(epsilon, guarantee.epsilon, rel_tol=_EPSILON_SLACK):
            _refuse_difference({"epsilon": epsilon}, {"epsilon": round(guarantee.epsilon, 3)}, folder)

    def _central_terms(self, guarantee: Guarantee) -> dict[str, tuple[object, object]]:
        """What is asked for and what `guarantee` shows, by name. None was left open, or agrees within rounding."""
        settings = self.settings
        training = next(event for event in guarantee.events if event.purpose == "training")
        size = guarantee.dataset_size
        terms: dict[str, tuple[object, object]] = {"steps": (settings.steps, training.steps)}
        # A participation pattern does not show the size of a batch.
        if isinstance(training.noise, Gaussian):
            rate = training.sampling.rate
            epochs_agree = settings.epochs is None or abs(settings.epochs / rate - training.steps) <= 1
            terms["batch_size"] = settings.batch_size, round(rate * size)
            terms["epochs"] = None if epochs_agree else settings.epochs, round(training.steps * rate, 2)
        return terms | {
            "clip": (settings.clip if isinstance(settings.clip, int | float) else None, training.query.bound),
            "noise_multiplier": (settings.noise_multiplier, training.noise.noise_multiplier),
            "the number of units": (self._size_unlike(size), size),
        }

    def _size_unlike(self, stored_size: int) -> int | None:
        """The number of training units, unless a declared size or another holdout could explain `stored_size`."""
        task = self.task
        size = len(Population(task.data, task.units))
        # Two holdouts of one table differ in size by a standard deviation of at most the root of twice that size.
        slack = 6 * math.sqrt(2 * size * task.internal.get(SPLIT, {}).get("chance", 0))
        return None if self.settings.dataset_size or abs(size - stored_size) <= slack else size


def given_settings(settings: Any) -> JsonObject:
    """Return the fields of the dataclass `settings` that were set and that shape the result, as plain data."""
    given: JsonObject = {}
    for setting in fields(settings):
        value = getattr(settings, setting.name)
        if setting.name in _IGNORED_SETTINGS or value is None or value is setting.default:
            continue
        if setting.name == "ledger":
            given["use of a ledger"] = True
        elif hasattr(value, "describe"):
            given[setting.name] = value.describe()
        elif is_dataclass(value):
            given[setting.name] = [type(value).__name__, vars(value)]
        else:
            plain = np.asarray(value).tolist()
            if plain != setting.default:
                given[setting.name] = plain
    return given


def _data_fingerprint(task: Task) -> str:
    """A hash of the task's records and whose they are. It does not depend on which of them were held out."""
    training = _sum_of_records(task.data, task.units)
    test = 0 if task.test is None else _sum_of_records(task.test, task.test_units)
    sums = [(training + test) % 2**64] if SPLIT in task.internal else [training, test]
    return hashlib.sha256(json.dumps(sums).encode()).hexdigest()


def _sum_of_records(data: UserData, units: Any) -> int:
    population = Population(data, units)
    records = population.records
    row_hashes = cheap_fingerprints(records)
    if row_hashes is None:
        # Reading a whole dataset may take as long as an epoch, and its records may differ with every reading.
        sample, repeatable = sampled_fingerprints(records, _SAMPLED_RECORDS)
        return len(records) + (int(sample.sum()) if repeatable else 0)
    if population.ids is not None:
        id_hashes = hashes(str(name).encode() for name in population.ids.tolist())
        row_hashes = row_hashes * (id_hashes[population.unit_of_each] | 1)
    return int(row_hashes.sum())


def _target_in(description: Mapping[str, JsonValue]) -> str | None:
    encoding = description.get("encoding")
    return encoding.get("target") if isinstance(encoding, Mapping) else None


def _read(file: Path) -> JsonObject:
    try:
        stored = json.loads(file.read_bytes())
        if stored["format_version"] == _FORMAT["format_version"]:
            return {section: stored[section] for section in ("task", "settings", "data")}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(f"{str(file)!r} is damaged, so what the run was asked for is not known.") from error
    raise DataError(f"{str(file)!r} is in a newer format. Upgrade Hushgrad to open it.")


def _refuse_difference(asked: Mapping[str, JsonValue], stored: Mapping[str, JsonValue], folder: Path) -> None:
    refuse_difference(dict(asked), dict(stored), where=f"in the run in {str(folder)!r}", remedy=_REMEDY)
