"""The changes that would help a plan most. Each is worked out with the accountant, and assessed like the plan."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from hushgrad.analysis.plan.results import Change, Outlook
from hushgrad.errors import SettingError
from hushgrad.feasibility import figure

_MIN_GAIN = 1.25  # The least factor by which a change must help to be named.
_AMPLE_MARGIN = 10  # By the measured runs, a signal that only just passes seldom trains a good model.
_ENOUGH_STEPS = 100
_MANY_STEPS = 500
_MAX_BATCH = 16_384
_LARGER_EPSILONS = (1.0, 3.0, 8.0)
_LARGE_MODEL = 50_000
_SMALLER_BY = 100


class Remedies(NamedTuple):
    """What may be tried on one kind of outlook. Each remedy returns the outlook that results.

    Attributes:
        free: Remedies that change only settings. The first does most.
        costly: Remedies that need more data, more budget, weaker protection or another model.
        phrases: Words the differences between two outlooks, given the unit's name.
    """

    free: Sequence[Callable[[Any], Outlook]]
    costly: Sequence[Callable[[Any], Outlook]]
    phrases: Callable[[Any, Any, str], list[str]]


def changes_for(start: Outlook, unit: str, remedies: Remedies) -> list[Change]:
    """Return the `remedies` that help `start`: the best verdict first, and among equals the free ones."""
    found: list[Change] = []

    def attempt(step: Callable[[Outlook], Outlook], base: Outlook, *, free: bool) -> None:
        with suppress(SettingError):  # The accountant cannot calibrate to every epsilon that a multiplier gives.
            changed = with_suitable_learning_rate(step(base))
            if _helps(changed, base) and all(changed != change.outlook for change in found):
                sentence = join_with_and(remedies.phrases(start, changed, unit))
                found.append(Change(sentence[0].upper() + sentence[1:], changed, free))

    for step in remedies.free:
        attempt(step, start, free=True)
    best = found[0].outlook if found else start
    # Nobody should be sent for more data or a weaker guarantee where other settings would do.
    if best.verdict != "plausible" or start.verdict == "plausible":
        for step in remedies.costly:
            attempt(step, best, free=False)
    # The best free change is always named, if only to show that settings alone are not enough.
    kept = [
        change
        for change in found
        if change.outlook is best or change.outlook.verdict == "plausible" or _verdict_gain(change.outlook, best) > 0
    ]
    return sorted(kept, key=lambda change: (-_verdict_gain(change.outlook, start), not change.free))


def _verdict_gain(new: Outlook, old: Outlook) -> int:
    return new.rank - old.rank


def _helps(new: Outlook, old: Outlook) -> bool:
    stronger = new.assessment.checks["signal"].margin >= _MIN_GAIN * old.assessment.checks["signal"].margin
    return _verdict_gain(new, old) > 0 or (_verdict_gain(new, old) == 0 and stronger)


def _has_ample_signal(outlook: Outlook) -> bool:
    return outlook.assessment.checks["signal"].margin >= _AMPLE_MARGIN


def _all_free_changes(outlook: Outlook) -> Outlook:
    if outlook.verdict != "plausible" and outlook.plan.steps < _ENOUGH_STEPS:
        outlook = outlook.replanned(steps=_ENOUGH_STEPS)
    return _larger_batches(lower_clipping_norm(outlook))


def with_suitable_learning_rate(outlook: Outlook) -> Outlook:
    """Return the outlook at the suggested learning rate, if its own rate fails a check and there is one."""
    found = outlook.assessment
    passes = all(check.verdict == "plausible" for name, check in found.checks.items() if name != "signal")
    if passes or found.suggested_learning_rate is None:
        return outlook
    return outlook.given(learning_rate=rounded(found.suggested_learning_rate))


def lower_clipping_norm(outlook: Outlook) -> Outlook:
    """Return the outlook at the suggested clipping norm, if its own adds noise that it cannot afford."""
    # Where the signal is ample anyway, a high clipping norm was probably chosen to spare long gradients.
    wasteful = outlook.assessment.oversized_clip and not _has_ample_signal(outlook)
    return outlook.given(clip=outlook.assessment.suggested_clip) if wasteful else outlook


def _larger_batches(outlook: Outlook) -> Outlook:
    """Grow the batch fourfold until its signal is close to that of the largest batch, which is the strongest."""
    most = min(outlook.plan.size, _MAX_BATCH)
    start = outlook.plan.batch_size
    if start >= most:
        return outlook

    def enlarged(batch_size: int) -> Outlook:
        # Fewer steps keep the work down, and at a given epsilon cost little signal.
        steps = max(min(outlook.plan.steps, _MANY_STEPS), outlook.plan.steps * start // batch_size)
        return outlook.replanned(batch_size=batch_size, steps=steps)

    enough = enlarged(most).signal / _MIN_GAIN
    if outlook.signal >= enough:
        return outlook
    larger = [min(most, start * 4**power) for power in range(1, math.ceil(math.log(most / start, 4)) + 1)]
    return enlarged(larger[bisect_left(larger[:-1], enough, key=lambda batch_size: enlarged(batch_size).signal)])


def _correlated_noise(outlook: Outlook) -> Outlook:
    """Correlate the noise, and raise the learning rate until the noise moves the weights as far as before."""
    if outlook.plan.correlation is not None or "adaptive" in outlook.quantities.get("clipping", ""):
        return outlook
    changed = outlook.replanned(noise="correlated")
    rate = outlook.quantities.get("learning_rate")
    if rate is None:
        return changed
    factor = changed.signal / outlook.signal
    if outlook.quantities.get("adaptive_optimizer"):
        # Adam divides by each step's own noise, which has grown.
        factor *= changed.assessment.noise / outlook.assessment.noise
    return changed.given(learning_rate=rounded(rate * factor))


def growth_needed(outlook: Outlook) -> float:
    """Return the factor by which the signal should grow."""
    return max(2, _AMPLE_MARGIN / outlook.assessment.checks["signal"].margin) if outlook.verdict != "plausible" else 2


def _more_data(outlook: Outlook) -> Outlook:
    """Grow the data set. At a fixed sample rate the multiplier stays, so the signal grows in step with it."""
    plan = outlook.plan
    size = math.ceil(rounded(plan.size * growth_needed(outlook)))
    grown = outlook.replanned(dataset_size=size, batch_size=math.ceil(size * plan.batch_size / plan.size))
    return grown if outlook.verdict == "plausible" else _all_free_changes(grown)


def larger_epsilon(outlook: Outlook, adjusted: Callable[[Any], Outlook] = _larger_batches) -> Outlook:
    """Return the outlook, once `adjusted`, at the first larger epsilon that is plausible, or else at the last."""
    raised = outlook
    if _has_ample_signal(outlook):
        return outlook
    for epsilon in _LARGER_EPSILONS:
        if epsilon >= 1.5 * outlook.budget:
            raised = with_suitable_learning_rate(adjusted(outlook.replanned(epsilon=epsilon)))
            if raised.verdict == "plausible":
                break
    return raised


def fewer_parameters(outlook: Outlook) -> Outlook:
    """Return the outlook of a far smaller model, if this one is large and short of signal."""
    parameters = outlook.quantities["parameters"]
    if parameters < _LARGE_MODEL or outlook.quantities.get("fine_tuning") == "lora" or _has_ample_signal(outlook):
        return outlook
    return outlook.given(parameters=round(rounded(parameters / _SMALLER_BY)))


PHRASES: dict[str, Callable[[Any], str]] = {
    "epsilon": lambda epsilon: f"raise epsilon to {figure(epsilon)}",
    "parameters": lambda count: f"train only {count:,} parameters (a head or LoRA on a pretrained model)",
    "batch_size": lambda size: f"use batches of {size:,}",
    "steps": lambda steps: f"take {steps:,} steps",
    "clip": lambda clip: f"clip at {figure(clip)}",
    "learning_rate": lambda rate: f"set the learning rate to {figure(rate)}",
}


def _phrases(old: Outlook, new: Outlook, unit: str) -> list[str]:
    phrases = {"dataset_size": lambda size: f"train on {size:,} {unit if unit.isalpha() else 'unit'}s", **PHRASES}
    phrases = {"noise": lambda noise: f"use {noise} noise", **phrases}
    before = old.settings
    after = new.settings
    said = {name: phrase(after[name]) for name, phrase in phrases.items() if after[name] != before[name]}
    # A run that is given in epochs would otherwise be shortened by its larger batches.
    if "batch_size" in said and not said.keys() & {"steps", "dataset_size"}:
        said["batch_size"] += f" for the same {after['steps']:,} steps"
    return list(said.values())


def join_with_and(items: Sequence[str]) -> str:
    """Return a phrase such as "a, b and c"."""
    *first, last = items
    return f"{', '.join(first)} and {last}" if first else last


def rounded(value: float) -> float:
    """Return `value` to two significant digits."""
    return float(f"{value:.2g}")


REMEDIES = Remedies(
    free=(_all_free_changes, with_suitable_learning_rate, lower_clipping_norm, _larger_batches, _correlated_noise),
    costly=(_more_data, larger_epsilon, fewer_parameters),
    phrases=_phrases,
)
