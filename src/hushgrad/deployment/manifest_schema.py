"""What a manifest and its draft may hold. Settings are checked further by what takes them."""

import math
from collections.abc import Collection, Mapping
from pathlib import PureWindowsPath

from hushgrad import checks
from hushgrad.accounting import TRUSTS, limits
from hushgrad.aliases import JsonObject, JsonValue
from hushgrad.errors import SettingError
from hushgrad.tasks.table_format import MAX_COLUMNS

MAX_SITES = 1000
MAX_UNITS = 10**9
MAX_ROW_VALUES = 1 << 20
MAX_WEIGHTS = 10**8
MAX_NAME_LENGTH = 100
MAX_IMPORTS = 100
MAX_QUERIES = 100
EACH_ROW = "row"
METRICS = ("accuracy", "auc", "loss")

# No setting that a site would have to learn from the coordinator, or remember across a restart.
_OPTIONAL_TRAINING_KEYS = (
    "delta",
    "rounds",
    "cohort_size",
    "noise",
    "clip",
    "learning_rate",
    "client_learning_rate",
    "local_epochs",
    "local_steps",
    "batch_size",
    "aggregator",
    "weight_cap",
    "sites_per_person",
    "adjacency",
    "combine",
    "cap",
    "secure_sum",
    "tolerate_corrupt",
    "tolerate_dropout",
    "moving_average",
)
_ENCODER_KEYS = ("text", "image", "adapt", "max_length", "model_sha256")
# For each kind of task, the keys that it needs and those that it may have.
_TASK_KEYS = {
    "arrays": (("shape", "classes"), ("dtype", "model")),
    "table": ((), ("target", "columns", "schema", "task", "model", "holdout", *_ENCODER_KEYS)),
    "file": (("file",), ("imports",)),
}
_DRAFT_KEYS = ("name", "task", "training", "coordinator", "sites")
_OPTIONAL_KEYS = ("unit", "evaluation", "key_holder")
# What a manifest adds to its draft.
_SEAL_KEYS = ("noise", "weights", "code", "nonce")


def validate(data: JsonValue, *, sealed: bool) -> JsonObject:
    """Return `data` with its unit filled in, if it is a well-formed draft, or with `sealed` a well-formed manifest.

    Raises:
        SettingError: If it is not.
    """
    if sealed:
        check_keys("The manifest", data, (*_DRAFT_KEYS, *_SEAL_KEYS), _OPTIONAL_KEYS)
    else:
        check_keys("The draft", data, _DRAFT_KEYS, _OPTIONAL_KEYS)
    _check_name("name", data["name"])
    _check_task(data["task"], sealed)
    budget_keys = ("epsilon", "delta") if sealed else ("epsilon",)
    training = check_keys("training", data["training"], ("protect", "trust", *budget_keys), _OPTIONAL_TRAINING_KEYS)
    protects_records = checks.choice("protect", training["protect"], ("record", "client")) == "record"
    checks.choice("trust", training["trust"], TRUSTS)
    for name, value in training.items():
        limits.instance(name, value, str, int, float)
    checks.choice("noise", training.get("noise", "gaussian"), ("gaussian", "correlated"))
    checks.positive("client_learning_rate", training.get("client_learning_rate", 1))
    if protects_records and data["task"]["kind"] == "table" and "unit" not in data:
        raise SettingError(f"Give the unit: the column that says whose each row is, or {EACH_ROW!r} for one row each.")
    data.setdefault("unit", EACH_ROW)
    _check_name("unit", data["unit"])
    if "evaluation" in data:
        evaluation = check_keys("evaluation", data["evaluation"], budget_keys, ("delta", "metrics"))
        for metric in _check_list("evaluation's metrics", evaluation.get("metrics", METRICS), 1, len(METRICS)):
            checks.choice("each of evaluation's metrics", metric, METRICS)
    for part in filter(None, (training, data.get("evaluation"))):
        limits.target(part["epsilon"])
        if "delta" in part:
            limits.delta(part["delta"])
    _check_parties(data["coordinator"], data["sites"], sized=protects_records)
    _check_key_holder(data)
    if sealed:
        _check_seal(data)
    return data


def task_files(task: Mapping[str, JsonValue]) -> list[str]:
    """Return the paths, from the manifest's folder, of a task's own code: its file, and then its imports."""
    if task["kind"] != "file":
        return []
    return [task["file"].rpartition(":")[0], *task.get("imports", [])]


def _check_task(task: JsonValue, sealed: bool) -> None:
    limits.instance("task", task, dict)
    needed, optional = _TASK_KEYS[checks.choice("task's kind", task.get("kind"), _TASK_KEYS)]
    check_keys(f"A task of kind {task['kind']!r}", task, ("kind", *needed), optional)
    if task["kind"] == "arrays":
        shape = _check_list("task's shape", task["shape"], 1, 3)
        lengths = [checks.count("each of task's shape", length) for length in shape]
        limits.at_most("the number of values in a row", math.prod(lengths), MAX_ROW_VALUES)
        checks.count("classes", task["classes"], least=2)
        checks.choice("task's dtype", task.get("dtype", "float"), ("float", "uint8"))
    elif task["kind"] == "table":
        _check_table(task, sealed)
    else:
        _check_name("task's file", task["file"])
        _check_list("task's imports", task.get("imports", []), 0, MAX_IMPORTS)
        names = task_files(task)
        for name in names:
            path = PureWindowsPath(_check_name("each of a task's files", name or task["file"]))
            if path.anchor or ".." in path.parts or not names[0].endswith(".py"):
                raise SettingError(
                    f"A task is named as in 'task.py:build', and its files lie in the manifest's folder or below it, "
                    f"but one is {name or task['file']!r}."
                )


def _check_table(task: JsonObject, sealed: bool) -> None:
    if "schema" not in task and ("target" not in task or task.keys().isdisjoint({"columns", "text", "image"})):
        raise SettingError("A task of kind 'table' needs its target and columns, or a schema.")
    for key in task.keys() & {"target", "text", "image"}:
        limits.text(key, task[key])
    if "columns" in task:
        names = [limits.text("each column", name) for name in _check_list("columns", task["columns"], 1, MAX_COLUMNS)]
        if len({*names, task.get("target")}) <= len(names):
            raise SettingError("columns lists a name twice, or lists the target. List each input once.")
    if "model_sha256" in task:
        limits.hex_digits("model_sha256", task["model_sha256"], 64)
    if "task" in task:
        checks.choice("a table's task", task["task"], ("classification", "regression"))
    checks.number("holdout", task.get("holdout", 0), "from 0 to 0.9", lambda x: 0 <= x <= 0.9)
    # A path in a manifest would let each site read another schema under the same hash.
    limits.instance("schema", task.get("schema", {}), *((dict,) if sealed else (str, dict)))


def _check_key_holder(data: JsonObject) -> None:
    if ("key_holder" in data) != (data["training"].get("secure_sum") == "homomorphic"):
        raise SettingError("secure_sum 'homomorphic' needs a key_holder, with a name and a key, and nothing else does.")
    if "key_holder" not in data:
        return
    holder = check_keys("key_holder", data["key_holder"], ("name", "key"), ())
    _check_name("The key holder's name", holder["name"])
    limits.hex_digits("The key holder's key", holder["key"], 64)
    is_site = any(holder["name"] == site["name"] or holder["key"] == site["key"] for site in data["sites"])
    if is_site or holder["key"] == data["coordinator"]:
        raise SettingError(
            "The key holder must not be the coordinator or a site: it needs a name and a key of its own."
        )


def _check_parties(coordinator: JsonValue, sites: JsonValue, *, sized: bool) -> None:
    limits.hex_digits("coordinator", coordinator, 64)
    # The size of a site that is protected as a whole is a secret.
    site_keys = ("name", "key", "size") if sized else ("name", "key")
    for site in _check_list("sites", sites, 2, MAX_SITES):
        check_keys("Each of sites", site, site_keys, ())
        _check_name("A site name", site["name"])
        limits.hex_digits(f"The key of {site['name']!r}", site["key"], 64)
        if sized:
            name = f"The size of {site['name']!r}"
            limits.at_most(name, checks.count(name, site["size"], least=2), MAX_UNITS)
    if len({site["name"] for site in sites}) < len(sites):
        raise SettingError("Two sites have the same name. Give each its own.")
    if len({coordinator, *(site["key"] for site in sites)}) <= len(sites):
        raise SettingError("Two parties have the same key. Each site, and the coordinator, must make its own.")


def _check_seal(data: JsonObject) -> None:
    limits.hex_digits("nonce", data["nonce"], 32)
    limits.at_most("the number of weights", checks.count("weights", data["weights"]), MAX_WEIGHTS)
    stages = [stage for stage in ("training", "evaluation") if stage in data]
    noise = check_keys("noise", data["noise"], stages, ("queries", "correlation"))
    limits.instance("noise's correlation", noise.get("correlation", {}), dict)
    for query in _check_list("noise's queries", noise.get("queries", []), 0, MAX_QUERIES):
        check_keys("Each of noise's queries", query, ("purpose", "share", "failure", "noise_multipliers"), ())
        _check_name("A query's purpose", query["purpose"])
        checks.number("A query's share", query["share"], "above 0 and below 1", lambda x: 0 < x < 1)
        checks.number("A query's failure", query["failure"], "at least 0 and below 1", lambda x: 0 <= x < 1)
        for multiplier in _check_list("A query's noise_multipliers", query["noise_multipliers"], 1, MAX_SITES):
            checks.positive("each noise multiplier", multiplier)
    for multiplier in (*_check_list("noise's training", noise["training"], 1, MAX_SITES), noise.get("evaluation", 1)):
        checks.positive("each noise multiplier", multiplier)
    code = check_keys("code", data["code"], ("version", "hushgrad", "files"), ())
    _check_name("code's version", code["version"])
    limits.instance("code's files", code["files"], dict)
    for name, digest in [("hushgrad", code["hushgrad"]), *code["files"].items()]:
        limits.hex_digits(f"The hash of {_check_name('each file', name)!r}", digest, 64)
    if set(code["files"]) != set(task_files(data["task"])):
        raise SettingError("code's files must be the task's file and imports. It was edited: make a new manifest.")


def check_keys(name: str, value: JsonValue, needed: Collection[str], optional: Collection[str]) -> JsonObject:
    """Return `value`, which messages call `name`, if it is a dict with all `needed` keys and only `optional` others."""
    limits.instance(name, value, dict)
    known = dict.fromkeys([*needed, *optional])
    for key in value:
        if key not in known:
            raise SettingError(
                f"{name} cannot hold {key!r:.80}, only {', '.join(known)}.{checks.did_you_mean(key, known)}"
            )
    missing = [key for key in needed if key not in value]
    if missing:
        raise SettingError(f"{name} lacks {' and '.join(missing)}.")
    return value


def _check_list(name: str, value: JsonValue, min_length: int, max_length: int) -> Collection[JsonValue]:
    if not isinstance(value, list | tuple) or not min_length <= len(value) <= max_length:
        raise SettingError(f"{name} must be a list of {min_length} to {max_length:,} entries, but is {value!r:.80}.")
    return value


def _check_name(name: str, value: JsonValue) -> str:
    if not isinstance(value, str) or not value.strip() or not value.isprintable() or len(value) > MAX_NAME_LENGTH:
        raise SettingError(f"{name} must be printable text of 1 to {MAX_NAME_LENGTH} characters, but is {value!r:.80}.")
    return value
