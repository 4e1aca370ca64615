"""What a manifest and its draft may hold. Settings are checked further by what takes them."""

import math
from collections.abc import Collection, Mapping
from pathlib import PureWindowsPath
from typing import Any

from hushgrad import checks
from hushgrad.accounting import limits
from hushgrad.errors import SettingError

MOST_SITES, MOST_UNITS, MOST_VALUES, MOST_WEIGHTS, LONGEST_NAME = 1000, 10**9, 1 << 20, 10**8, 100
EACH_ROW = "row"
METRICS = ("accuracy", "auc", "loss")
TRUSTS = {
    "local": "each site adds all of its own noise",
    "distributed": "each site adds a share of the noise, and the coordinator sees only a secure sum",
    "central": "THE COORDINATOR AND THE NETWORK SEE EACH SITE'S UPDATES WITHOUT NOISE",
}
# No setting that a site would have to learn from the coordinator, or remember across a restart.
_TRAINING = (
    *("delta", "rounds", "cohort_size", "clip", "learning_rate", "client_learning_rate", "local_epochs", "local_steps"),
    *("batch_size", "aggregator", "weight_cap", "sites_per_person", "adjacency", "combine", "cap", "secure_sum"),
    *("tolerate_corrupt", "tolerate_dropout", "moving_average"),
)
_TASKS = {
    "arrays": (("shape", "classes"), ("dtype", "model")),
    "table": (("schema",), ("target", "model")),
    "file": (("file",), ("imports",)),
}
_SEALED = ("noise", "weights", "code", "nonce")


def checked(data: Any, *, sealed: bool) -> dict[str, Any]:
    """`data` with its unit, if it is a well-formed draft, or a `sealed` manifest."""
    needed = ("name", "task", "training", "coordinator", "sites", *(_SEALED if sealed else ()))
    _table("The manifest" if sealed else "The draft", data, needed, ("unit", "evaluation"))
    _name("name", data["name"])
    _check_task(data["task"], sealed)
    filled = ["delta"] * sealed
    training = _table("training", data["training"], ("protect", "trust", "epsilon", *filled), _TRAINING)
    records = checks.choice("protect", training["protect"], ("record", "client")) == "record"
    checks.choice("trust", training["trust"], TRUSTS)
    for name, value in training.items():
        limits.instance(name, value, str, int, float)
    checks.positive("client_learning_rate", training.get("client_learning_rate", 1))
    if records and data["task"]["kind"] == "table" and "unit" not in data:
        raise SettingError(f"Give the unit: the column that says whose each row is, or {EACH_ROW!r} for one row each.")
    data.setdefault("unit", EACH_ROW)
    _name("unit", data["unit"])
    if "evaluation" in data:
        evaluation = _table("evaluation", data["evaluation"], ("epsilon", *filled), ("delta", "metrics"))
        for metric in _items("evaluation's metrics", evaluation.get("metrics", METRICS), 1, len(METRICS)):
            checks.choice("each of evaluation's metrics", metric, METRICS)
    for part in filter(None, (training, data.get("evaluation"))):
        limits.target(part["epsilon"])
        limits.delta(part.get("delta", 0.5))
    _check_parties(data["coordinator"], data["sites"], sized=records)
    if sealed:
        _check_seal(data)
    return data


def task_files(task: Mapping[str, Any]) -> list[str]:
    return [task["file"].rpartition(":")[0], *task.get("imports", [])] if task["kind"] == "file" else []


def _check_task(task: Any, sealed: bool) -> None:
    limits.instance("task", task, dict)
    needed, optional = _TASKS[checks.choice("task's kind", task.get("kind"), _TASKS)]
    _table(f"A task of kind {task['kind']!r}", task, ("kind", *needed), optional)
    if task["kind"] == "arrays":
        lengths = [checks.count("each of task's shape", each) for each in _items("task's shape", task["shape"], 1, 3)]
        limits.at_most("the number of values in a row", math.prod(lengths), MOST_VALUES)
        checks.count("classes", task["classes"], least=2)
        checks.choice("task's dtype", task.get("dtype", "float"), ("float", "uint8"))
    elif task["kind"] == "table":
        limits.text("target", task.get("target", "the schema's"))
        # A path in a manifest would let each site read another schema under the same hash.
        limits.instance("schema", task["schema"], *((dict,) if sealed else (str, dict)))
    else:
        _name("task's file", task["file"])
        _items("task's imports", task.get("imports", []), 0, 100)
        for name in (names := task_files(task)):
            path = PureWindowsPath(_name("each of a task's files", name or task["file"]))
            if path.anchor or ".." in path.parts or not names[0].endswith(".py"):
                raise SettingError(
                    f"A task is named as in 'task.py:build', and its files lie in the manifest's folder or below it, "
                    f"but one is {name or task['file']!r}."
                )


def _check_parties(coordinator: Any, sites: Any, *, sized: bool) -> None:
    limits.hex_digits("coordinator", coordinator, 64)
    for site in _items("sites", sites, 2, MOST_SITES):
        # The size of a site that is protected as a whole is a secret.
        _table("Each of sites", site, ("name", "key", *["size"] * sized), ())
        limits.hex_digits(f"The key of {_name('A site name', site['name'])!r}", site["key"], 64)
        if sized:
            name = f"The size of {site['name']!r}"
            limits.at_most(name, checks.count(name, site["size"], least=2), MOST_UNITS)
    if len({site["name"] for site in sites}) < len(sites):
        raise SettingError("Two sites have the same name. Give each its own.")
    if len({coordinator, *(site["key"] for site in sites)}) <= len(sites):
        raise SettingError("Two parties have the same key. Each site, and the coordinator, must make its own.")


def _check_seal(data: dict[str, Any]) -> None:
    limits.hex_digits("nonce", data["nonce"], 32)
    limits.at_most("the number of weights", checks.count("weights", data["weights"]), MOST_WEIGHTS)
    noise = _table("noise", data["noise"], ("training", *["evaluation"] * ("evaluation" in data)), ())
    for multiplier in (*_items("noise's training", noise["training"], 1, MOST_SITES), noise.get("evaluation", 1)):
        checks.positive("each noise multiplier", multiplier)
    code = _table("code", data["code"], ("version", "hushgrad", "files"), ())
    _name("code's version", code["version"])
    limits.instance("code's files", code["files"], dict)
    for name, digest in [("hushgrad", code["hushgrad"]), *code["files"].items()]:
        limits.hex_digits(f"The hash of {_name('each file', name)!r}", digest, 64)
    if set(code["files"]) != set(task_files(data["task"])):
        raise SettingError("code's files must be the task's file and imports. It was edited: make a new manifest.")


def _table(name: str, value: Any, needed: Collection[str], optional: Collection[str]) -> dict[str, Any]:
    limits.instance(name, value, dict)
    known = dict.fromkeys([*needed, *optional])
    for key in value:
        if key not in known:
            raise SettingError(
                f"{name} cannot hold {key!r:.80}, only {', '.join(known)}.{checks.did_you_mean(key, known)}"
            )
    if missing := [key for key in needed if key not in value]:
        raise SettingError(f"{name} lacks {' and '.join(missing)}.")
    return value


def _items(name: str, value: Any, least: int, most: int) -> Collection[Any]:
    if not isinstance(value, list | tuple) or not least <= len(value) <= most:
        raise SettingError(f"{name} must be a list of {least} to {most:,} entries, but is {value!r:.80}.")
    return value


def _name(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip() or not value.isprintable() or len(value) > LONGEST_NAME:
        raise SettingError(f"{name} must be printable text of 1 to {LONGEST_NAME} characters, but is {value!r:.80}.")
    return value
