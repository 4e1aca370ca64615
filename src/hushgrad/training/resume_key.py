"""What must be the same for a checkpoint to go on, or for ranks to train together: a run's settings as plain data.

Checkpoints store the names here, English phrases included, and each policy's class name and fields.
"""

import hashlib
import json
from typing import Any

from hushgrad.accounting import Plan
from hushgrad.aliases import JsonObject, JsonValue
from hushgrad.errors import SettingError
from hushgrad.training import checkpoint
from hushgrad.training.optimizer import OptimizerStep
from hushgrad.training.plan import RunPlan, TrainingOptions

_RESERVES = "the shares of queries"
_PATTERN = "the participation pattern"


def central_settings(resolved: RunPlan, options: TrainingOptions, optimizing: OptimizerStep, unit: str) -> JsonObject:
    """Return the settings of a run of DP-SGD. Their order decides a seeded run's id."""
    plan = resolved.plan
    units = resolved.population.units
    validation = None
    if options.validation is not None:
        validation = {name: getattr(options.validation, name) for name in ("checks", "share", "public")}
    settings: JsonObject = {
        "the number of units": plan.size,
        "batch_size": plan.batch_size,
        "steps": plan.steps,
        "delta": plan.delta,
        "adjacency": plan.adjacency,
        "sampling": plan.with_correlation(None).sampling,
        "combine and cap": None if units is None else [units.combine, units.cap],
        "views": resolved.population.views,
        "clip": [type(options.clip).__name__, vars(options.clip)],
        "diagnostics": None if options.diagnostics is None else vars(options.diagnostics),
        "validation": validation,
    }
    if plan.reserves:
        settings[_RESERVES] = {reserve.purpose: reserve.share for reserve in plan.reserves}
    if plan.correlation is not None:
        settings[_PATTERN] = plan.sampler.describe()
    settings |= {
        "epsilon": resolved.requested_epsilon,
        "noise_multiplier": resolved.requested_noise_multiplier,
        "unit": unit,
        "moving_average": options.moving_average,
        "optimizer and scheduler": optimizing.kinds(),
        "use of insecure_seed": options.insecure_seed is not None,
    }
    if resolved.learned is not None:
        # A checkpoint can go on only with the encoding that its weights were trained on.
        settings["the hash of what preprocessing learned"] = checkpoint.digest(resolved.learned)
    return plain(settings)


def multipliers(plan: Plan) -> dict[str, float | None]:
    """Return what calibration found for `plan`, by the names of its fields."""
    return {"noise_multiplier": plan.noise_multiplier, "side_noise_multiplier": plan.side_noise_multiplier}


def comparable(settings: JsonObject) -> JsonObject:
    """Return `settings` as they are held against a checkpoint's.

    A resumed run keeps the shares of its queries and its participation pattern, whatever the defaults have become.
    """
    return {**settings, _RESERVES: sorted(settings.get(_RESERVES, ())), _PATTERN: None}


def plain(settings: JsonObject) -> JsonObject:
    """Return `settings` as they would be read back from JSON."""

    def convert(value: Any) -> JsonValue:
        return value.item() if hasattr(value, "item") else dict(value)

    return json.loads(json.dumps(settings, default=convert))


def refuse_difference(these: JsonObject, those: JsonObject, *, where: str, remedy: str) -> None:
    """Raise a SettingError that names the first setting in which `these` differ from `those`, which are `where`."""
    for name in {**those, **these}:
        if these.get(name) != those.get(name):
            raise SettingError(
                f"{name} is {these.get(name)!r:.200} here, but {those.get(name)!r:.200} {where}. {remedy}"
            )


def digest(value: object) -> str:
    """Return a short hash of plain data."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
