"""Each command's result, as a JSON object and as text."""

import math
from collections.abc import Mapping
from pathlib import Path

from hushgrad.accounting import Guarantee, format_epsilon
from hushgrad.accounting.render import AUDIENCE_NAMES, shared_noise_conditions, where_people_appear
from hushgrad.accounting.tradeoff import DEFAULT_FALSE_POSITIVE_RATES, true_positive_rate
from hushgrad.aliases import JsonObject, JsonValue
from hushgrad.cli.model_summary import metric_lines, model_lines, table_model

Summary = tuple[JsonObject, str]

_STATES = {
    "trained": [],
    "interrupted": [
        "Interrupted. The model so far is released, and all planned steps are charged. To go on, add --resume.",
        "",
    ],
    "incomplete": [
        "INCOMPLETE. Crashes cost this run many of its steps or its calibration, and they cannot be taken again.",
        "",
    ],
    "finished earlier": ["The run in this folder has finished already, so nothing was trained.", ""],
}


def training_summary(guarantee: Guarantee, test: Mapping[str, JsonValue] | None, out: Path, state: str) -> Summary:
    """Return the summary of a run that has been released in `out`."""
    paths = {"release": str(out / "release"), "internal": str(out / "internal")}
    data = {"guarantee": guarantee.to_dict(), "test": test, "paths": paths, "state": state, "internal": ["test"]}
    lines = [*_STATES[state], _claim(guarantee), *(f"  Taken as public: {item}" for item in guarantee.public), ""]
    model = table_model(out)
    if model:
        data["model"] = model
        lines += [*model_lines(model), ""]
    if test is None:
        lines.append("The source has no test data, so the model was not scored.")
    else:
        lines.append("Test metrics (INTERNAL: exact, and not covered by the guarantee)")
        lines += [f"  {line}".rstrip() for line in metric_lines(test)]
    status = "the model and its guarantee" if _holds(guarantee) else "the model, which is NOT protected"
    lines += ["", f"{paths['release']}   {status}", f"{paths['internal']}  keep as private as the data"]
    return data, "\n".join(lines)


def guarantee_summary(guarantee: Guarantee) -> Summary:
    """Return the summary of a stored guarantee, with its bounds on membership tests."""
    rates = {rate: true_positive_rate(guarantee, rate) for rate in DEFAULT_FALSE_POSITIVE_RATES if _holds(guarantee)}
    tests = [{"false_positive_rate": wrong, "true_positive_rate": right} for wrong, right in rates.items()]
    lines = [
        f"  A test that wrongly finds {100 * wrong:g}% of those absent finds at most "
        f"{math.ceil(1e4 * right) / 100:g}% of those present."
        for wrong, right in rates.items()
    ]
    text = "\n".join([_claim(guarantee), *lines, "Recomputed from the file alone."])
    return {**guarantee.to_dict(), "membership_tests": tests, "internal": []}, text


def epsilon_summary(epsilon: float, settings: Mapping[str, JsonValue]) -> Summary:
    """Return the summary of the epsilon that `settings` cost."""
    data = {"epsilon": epsilon if math.isfinite(epsilon) else None, **settings, "internal": []}
    return data, f"epsilon {format_epsilon(epsilon)}\n{_listed(settings)}"


def calibration_summary(multiplier: float, settings: Mapping[str, JsonValue]) -> Summary:
    """Return the summary of the noise multiplier that `settings` need."""
    # In full: a multiplier that was rounded down would overspend.
    data = {"noise_multiplier": multiplier, **settings, "internal": []}
    return data, f"noise multiplier {multiplier!r}\n{_listed(settings)}"


def _holds(guarantee: Guarantee) -> bool:
    return guarantee.void is None and math.isfinite(guarantee.epsilon)


def _claim(guarantee: Guarantee) -> str:
    lines = [_headline(guarantee)]
    if guarantee.federation is not None and guarantee.epsilon < math.inf:
        for view in guarantee.views().values() or [guarantee]:
            assert view.federation is not None
            figures = f"epsilon {format_epsilon(view.epsilon)} ({view.adjacency})"
            claim = figures if view.epsilon < math.inf else f"NO GUARANTEE: {view.trust}"
            lines.append(f"  Against {AUDIENCE_NAMES[view.federation.binds]}: {claim}.")
        lines.append(f"  {where_people_appear(guarantee)}")
    lines += [f"  {condition}" for condition in shared_noise_conditions(guarantee)]
    return "\n".join(lines)


def _headline(guarantee: Guarantee) -> str:
    figures = (
        f"epsilon {format_epsilon(guarantee.epsilon)} at delta {format_epsilon(guarantee.delta)}, "
        f"for one {guarantee.unit} ({guarantee.adjacency})"
    )
    if _holds(guarantee):
        return f"Guarantee: {figures}."
    if guarantee.void is None:
        return "THERE IS NO GUARANTEE: epsilon is infinite."
    return f"THE GUARANTEE IS VOID: {guarantee.void.rstrip('.')}.\nIt would otherwise have been {figures}."


def _listed(settings: Mapping[str, JsonValue]) -> str:
    return "\n".join(f"  {name.replace('_', ' '):<18}{value}" for name, value in settings.items())
