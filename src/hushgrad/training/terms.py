"""A run's settings in plain form, to hold against a ledger, a checkpoint or another rank."""

import hashlib
import json
from typing import Any

from hushgrad.accounting import Plan
from hushgrad.errors import SettingError
from hushgrad.gradients import Population
from hushgrad.gradients.bounds import ClipPolicy
from hushgrad.mechanism import Diagnostics
from hushgrad.mechanism.assumptions import unit_for as unit_for
from hushgrad.training.validation import Validation

_SHARES = "the shares of queries"


def diagnostics_from(value: object) -> Diagnostics | None:
    if value is None or isinstance(value, bool):
        return Diagnostics() if value else None
    if not isinstance(value, Diagnostics):
        raise SettingError(f"diagnostics must be True, False or an hg.Diagnostics, but is {value!r:.80}.")
    return value


def side_releases(validation: Validation | None) -> dict[str, Any]:
    """What `Plan.resolve` must leave room for."""
    return {} if validation is None else {"side_releases": validation.releases, "side_share": validation.share}


def describe(
    plan: Plan,
    population: Population,
    policy: ClipPolicy,
    diagnostics: Diagnostics | None,
    validation: Validation | None,
) -> dict[str, Any]:
    """Checkpoints store these names and values: they are part of that format."""
    units = population.units
    return {
        "the number of units": plan.size,
        **{name: getattr(plan, name) for name in ("batch_size", "steps", "delta", "adjacency", "sampling")},
        "combine and cap": units and [units.combine, units.cap],
        "views": population.views,
        "clip": [type(policy).__name__, vars(policy)],
        "diagnostics": diagnostics and vars(diagnostics),
        "validation": validation and {name: getattr(validation, name) for name in ("checks", "share", "public")},
        **({_SHARES: {each.purpose: each.share for each in plan.reserves}} if plan.reserves else {}),
    }


def multipliers(plan: Plan) -> dict[str, float | None]:
    """What calibration found for `plan`, by the names of its fields."""
    return {"noise_multiplier": plan.noise_multiplier, "side_noise_multiplier": plan.side_noise_multiplier}


def comparable(settings: dict[str, Any]) -> dict[str, Any]:
    """`settings` as they are held against a checkpoint's.

    A resumed run keeps the shares that its queries were charged for, whatever the defaults have become.
    """
    return {**settings, _SHARES: sorted(settings.get(_SHARES, ()))}


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
