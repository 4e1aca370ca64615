"""The trust models of a federation, side by side."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hushgrad import checks
from hushgrad.analysis.planning.federated import SUMMING, Federations, trust_rows
from hushgrad.analysis.planning.results import Outlook
from hushgrad.errors import SettingError
from hushgrad.federated.terms import DEFAULT_CLIPS
from hushgrad.federated.trust import trust_model
from hushgrad.mechanism.utility import figure

Model = tuple[str, str]

# No federation does this. It is the yardstick for the silos: training on all their records in one place.
_POOLED = ("record", "central")
_DEMANDS: dict[str, Any] = {"trusted": "the one holder", "exchanges": 0}
# Each level's usual trust comes first.
_USUAL = (("client", "central"), ("client", "local"), ("record", "local"))
_MODELS = (*_USUAL, ("client", "distributed"), ("record", "distributed"), _POOLED)


@dataclass(frozen=True)
class PooledOutlook(Outlook):
    """Central training, as a column among federations."""

    @property
    def trust_model(self) -> str:
        return "record level with central trust"

    def rows(self) -> dict[str, str]:
        rows = trust_rows(*_POOLED, self.budget, **_DEMANDS)
        return {**rows, "Threshold": figure(self.quantities["clip"])}

    def to_dict(self) -> dict[str, Any]:
        federation = dict.fromkeys(("rounds", "cohort_size", "clients", "epsilon_against_server"))
        trust = {"protect": "record", "trust": "central", **_DEMANDS}
        return {**super().to_dict(), **federation, **trust, "noise": "gaussian"}


def compare_trust(
    source: Federations,
    asked: Mapping[str, Any],
    budgets: Sequence[Mapping[str, Any]],
    central: Callable[..., Outlook],
) -> tuple[list[Outlook], list[str]]:
    """An outlook for each trust model and budget, and notes, such as why a model that was not named is missing.

    `central` gives the outlook of central training at a budget.
    """
    protect, trust = asked["protect"], asked["trust"]
    trusts = list(trust) if isinstance(trust, Iterable) and not isinstance(trust, str) else [trust] * bool(trust)
    # Only one epsilon is compared in full. Equal multipliers would not be equal privacy.
    models = _models(protect, trusts, every=len(budgets) == 1 and budgets[0]["epsilon"] is not None)
    summed = asked.get("secure_sum") or any(kind == "distributed" for _, kind in models)
    if not summed and any(asked.get(name) is not None for name in SUMMING):
        raise SettingError("A tolerance is for trust 'distributed'. Name that trust, or leave the tolerance out.")
    federated = [model for model in models if model != _POOLED] or models
    found: list[list[Outlook]] = []
    notes: list[str] = []
    for level, kind in federated:
        try:
            found.append([source.outlook({**asked, **budget, "protect": level, "trust": kind}) for budget in budgets])
        except SettingError as error:
            if (protect is not None and (trusts or not found)) or len(notes) == len(federated) - 1:
                raise
            notes.append(f"The {level} level with {kind} trust is left out: {error}")
    if protect is None:
        found.sort(key=lambda outlooks: -outlooks[0].rank)
    if _POOLED in models and any(outlooks[0].trust_model.startswith("record") for outlooks in found):
        found.append(
            [PooledOutlook(each.plan, each.quantities, each.target) for each in (central(**b) for b in budgets)]
        )
        notes.append("Central trust at record level is no federation: it is central training, at its own defaults.")
    return [outlook for outlooks in found for outlook in outlooks], notes


def _models(protect: Any, trusts: list[Any], *, every: bool) -> list[Model]:
    if protect is not None:
        checks.choice("protect", protect, DEFAULT_CLIPS)
    for each in trusts:
        trust_model("client", each, 1)
    if trusts and protect is not None:
        return [(protect, each) for each in dict.fromkeys(trusts)]
    if trusts:
        return [model for model in _MODELS if model[1] in trusts and model != _POOLED]
    models = [model for model in (_MODELS if every else _USUAL) if protect in (None, model[0])]
    return models if every or protect is None else models[:1]
