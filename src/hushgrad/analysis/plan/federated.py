"""The outlook of a federated run under one trust model, and the trust models side by side."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from hushgrad import checks
from hushgrad.accounting import format_epsilon
from hushgrad.accounting.formatting import counted
from hushgrad.aliases import JsonObject, KeywordArguments
from hushgrad.analysis.plan.results import Outlook, finite_or_none
from hushgrad.analysis.plan.task_inputs import fixed_initial_weights, trained_parameters
from hushgrad.errors import SettingError
from hushgrad.feasibility import Assessment, clipping_of, figure
from hushgrad.federated.feasibility import assess_terms, federation_quantities
from hushgrad.federated.local import LocalTraining
from hushgrad.federated.round import Round
from hushgrad.federated.terms import (
    DEFAULT_CLIENT_RATES,
    DEFAULT_CLIPS,
    FederationSettings,
    Terms,
    TrafficAllowance,
    silo_batch_size,
)
from hushgrad.federated.trust import resolve_terms, trust_model
from hushgrad.federated.trust.distributed import DistributedClientDP
from hushgrad.federated.turns import megabytes_per_turn
from hushgrad.tasks import Recipe, Settings, Task
from hushgrad.tasks.federation import FederatedSettings, SimulatedFederation, tolerance_of

_TOLERANCES = ("tolerate_corrupt", "tolerate_dropout")
# The exchanges of a deployed round in which nobody leaves, without and with secure aggregation, whose keys travel with
# the round before.
_EXCHANGES = {False: 1, True: 2}

_FEDAVG_RATE = 1.0
_TERMS = ("epsilon", "noise_multiplier", "delta", "rounds", "cohort_size", "adjacency", "noise", "participations")


LevelAndTrust = tuple[str, str]

# No federation does this. It is the yardstick for the silos: training on all their records in one place.
_POOLED = ("record", "central")
_POOLED_REQUIREMENTS: JsonObject = {"trusted": "the one holder", "exchanges": 0}
# Each level's usual trust comes first.
_DEFAULT_MODELS = (("client", "central"), ("client", "local"), ("record", "local"))
_TAKES_TRAFFIC = ("client", "distributed")
_MODELS = (*_DEFAULT_MODELS, _TAKES_TRAFFIC, ("record", "distributed"), _POOLED)


class TrustFacts(NamedTuple):
    """What a plan needs to know of a trust model before it has any terms.

    Attributes:
        trusted: Who must be trusted, beside the machine that holds a unit's data.
        binds_server: Whether epsilon holds against the server.
        needs_secure_aggregation: Whether the server may only ever see sums.
    """

    trusted: str
    binds_server: bool
    needs_secure_aggregation: bool


TRUST_FACTS = {
    "central": TrustFacts("the server", binds_server=False, needs_secure_aggregation=False),
    "local": TrustFacts("nobody", binds_server=True, needs_secure_aggregation=False),
    "distributed": TrustFacts("most clients", binds_server=True, needs_secure_aggregation=True),
}


@dataclass(frozen=True, eq=False)
class FederationPlanner:
    """Makes the outlooks of a federation from its settings.

    Attributes:
        task: What is trained, or None if the run is given as numbers.
        described: Without a task, the public facts of the model and the server's optimizer.
        units: How many units the clients hold together, if that is known.
    """

    task: Task | None
    described: KeywordArguments
    units: int | None

    def outlook(self, asked: KeywordArguments) -> "FederatedOutlook":
        """Return the outlook under the settings `asked`, of which those that are None take their default."""
        given = {name: value for name, value in asked.items() if value is not None}
        if (given["protect"], given["trust"]) != _TAKES_TRAFFIC:
            given.pop("traffic", None)
        if not TRUST_FACTS[given["trust"]].needs_secure_aggregation and not given.get("secure_sum"):
            given = {name: value for name, value in given.items() if name not in _TOLERANCES}
        terms, quantities = self._from_numbers(given) if self.task is None else self._from_task(self.task, given)
        plan = replace(terms.central_plan, noise_multiplier=terms.noise_multiplier)
        return FederatedOutlook(plan, quantities, given.get("epsilon"), terms=terms, asked=given, source=self)

    def _from_task(self, task: Task, given: KeywordArguments) -> tuple[Terms, KeywordArguments]:
        with fixed_initial_weights():
            run = SimulatedFederation(task, FederatedSettings(**given))
        trained = trained_parameters(run.server_optimizer, run.model)
        return run.terms, federation_quantities(
            run.terms,
            trained,
            run.client_optimizer,
            run.server_optimizer,
            decays=run.scheduler is not None,
            model=run.model,
        )

    def _from_numbers(self, given: KeywordArguments) -> tuple[Terms, KeywordArguments]:
        protect = given["protect"]
        clients = checks.count("clients", given.get("clients"))
        trust_model(protect, given["trust"], clients)
        sizes = None
        epochs = given.get("local_epochs")
        steps = given.get("local_steps")
        batch_size = given.get("batch_size")
        if protect == "record":
            units = given.get("dataset_size", 0)
            if units < clients:
                raise SettingError(
                    "protect 'record' needs dataset_size (--dataset-size), the number of units in all the silos "
                    "together, with at least one for each."
                )
            sizes = [units // clients] * clients
            if not steps:
                steps = None if epochs else 1
            batch_size = batch_size or silo_batch_size(sizes)
        settings = FederationSettings(
            protect=protect,
            trust=given["trust"],
            clip=Settings(clip=given.get("clip"), clipping=given.get("clipping")).policy(
                Recipe(clip=DEFAULT_CLIPS[protect])
            ),
            local=LocalTraining(epochs=epochs, steps=steps, batch_size=batch_size),
            **{name: given[name] for name in (*_TERMS, "sites_per_person", "secure_sum") if name in given},
            tolerance=tolerance_of(given.get("tolerate_corrupt"), given.get("tolerate_dropout")),
            traffic=TrafficAllowance(self.described["parameters"], given["traffic"]) if "traffic" in given else None,
        )
        terms = resolve_terms(settings, clients, sizes or ())
        terms.check_client_optimizer(given.get("client_learning_rate"))
        client_rate = given.get("client_learning_rate", DEFAULT_CLIENT_RATES[protect])
        return terms, {
            **self.described,
            "clipping": "fixed",
            **clipping_of(terms.policy),
            "learning_rate": given.get("learning_rate", _FEDAVG_RATE),
            "client_stepping": {"learning_rate": checks.positive("client_learning_rate", client_rate)},
        }


@dataclass(frozen=True, kw_only=True)
class FederatedOutlook(Outlook):
    """The outlook of a federation. `plan` has its whole batch and steps, and its least noisy member's multiplier.

    Attributes:
        terms: The resolved run.
        asked: The settings that were given.
        source: The planner that made it, which makes its variants too.
    """

    terms: Terms
    asked: KeywordArguments
    source: FederationPlanner

    @cached_property
    def assessment(self) -> Assessment:
        return assess_terms(self.terms, **self.quantities)

    @cached_property
    def epsilon(self) -> float:
        return _epsilon(self.terms)

    @cached_property
    def epsilon_replace(self) -> float:
        plans = tuple(replace(plan, adjacency="replace") for plan in self.terms.plans)
        return _epsilon(replace(self.terms, plans=plans))

    @property
    def traffic(self) -> float | None:
        """About how many megabytes a client sends and receives in all, for clients under distributed trust."""
        terms = self.terms
        if not isinstance(terms, DistributedClientDP):
            return None
        each = megabytes_per_turn(terms.settings, self.quantities["parameters"], terms.group_sizes[-1])
        return terms.participations[0] * each

    @property
    def settings(self) -> JsonObject:
        """The settings given, as `hg.plan` takes them, and with a task `hushgrad federate` too."""
        asked = {name: value for name, value in self.asked.items() if name not in ("noise_multiplier", "column")}
        if not isinstance(asked.get("clip", 0), int | float):
            asked["clip"] = self.terms.policy.sensitivity
        described = {"parameters": self.quantities["parameters"]} if self.source.task is None else {}
        return {**asked, "epsilon": finite_or_none(self.budget), **described}

    @property
    def trust_model(self) -> str:
        return f"{self.terms.protect} level with {self.terms.trust} trust"

    def describe(self, unit: str) -> str:
        terms = self.terms
        units = f" holding {counted(self.plan.size, unit)}" if terms.protect == "record" else ""
        return f"{counted(terms.size, 'client')}{units}; {self.trust_model}"

    def rows(self) -> dict[str, str]:
        terms = self.terms
        return {
            **_trust_rows(terms.protect, terms.trust, self.budget, **self._requirements),
            "Rounds": f"{terms.rounds:,}",
            "Clients in a round": f"{terms.cohort_size:,}",
            "Traffic of a client": "-" if self.traffic is None else f"{figure(self.traffic, 2)} MB",
            "Threshold": figure(terms.policy.sensitivity),
        }

    def given(self, **quantities: Any) -> Outlook:
        return super().given(**quantities) if "parameters" in quantities else self._with_settings(**quantities)

    def replanned(self, **changes: Any) -> "FederatedOutlook":
        """Return the outlook after `changes`. A setting that is changed to None takes its default."""
        return self._with_settings(**{"epsilon": self.budget, "noise_multiplier": None, **changes})

    def to_dict(self) -> JsonObject:
        terms = self.terms
        return {
            **super().to_dict(),
            **{name: getattr(terms, name) for name in ("protect", "trust", "rounds", "cohort_size", "noise", "delta")},
            **{name: self.quantities.get(name) for name in ("clip", "learning_rate", "parameters")},
            **self._requirements,
            "clients": terms.size,
            "traffic": self.traffic,
            "epsilon_against_server": None if terms.trusts_server else finite_or_none(self.epsilon),
        }

    @property
    def _requirements(self) -> JsonObject:
        terms = self.terms
        trusted = TRUST_FACTS[terms.trust].trusted
        if terms.settings.homomorphic:
            is_needed = terms.trusts_server or TRUST_FACTS[terms.trust].needs_secure_aggregation
            return {"trusted": f"{trusted} and the key holder" if is_needed else trusted, "exchanges": 1}
        return {"trusted": trusted, "exchanges": _EXCHANGES[bool(terms.sums)]}

    def _with_settings(self, **changes: Any) -> "FederatedOutlook":
        new = self.source.outlook({**self.asked, **changes})
        quantities = {**new.quantities, "parameters": self.quantities["parameters"]}
        return replace(new, quantities=quantities)


def _trust_rows(protect: str, trust: str, epsilon: float, *, trusted: str, exchanges: int) -> dict[str, str]:
    return {
        "Protects": protect,
        "Trust": trust,
        "Who else is trusted": trusted,
        "Epsilon against the server": format_epsilon(epsilon) if TRUST_FACTS[trust].binds_server else "none",
        "Exchanges in a round": str(exchanges or "-"),
    }


def _epsilon(terms: Terms) -> float:
    return Round.of(terms.rounds - 1, terms, terms.policy, None).spent


@dataclass(frozen=True)
class PooledOutlook(Outlook):
    """Central training, as a column among federations."""

    @property
    def trust_model(self) -> str:
        return "record level with central trust"

    def rows(self) -> dict[str, str]:
        rows = _trust_rows("record", "central", self.budget, **_POOLED_REQUIREMENTS)
        return {**rows, "Threshold": figure(self.quantities["clip"])}

    def to_dict(self) -> JsonObject:
        federation = dict.fromkeys(("rounds", "cohort_size", "clients", "traffic", "epsilon_against_server"))
        trust = {"protect": "record", "trust": "central", **_POOLED_REQUIREMENTS}
        return {**super().to_dict(), **federation, **trust, "noise": "gaussian"}


def compare_trust(
    source: FederationPlanner,
    asked: KeywordArguments,
    budgets: Sequence[KeywordArguments],
    central: Callable[..., Outlook],
) -> tuple[list[Outlook], list[str]]:
    """Return an outlook for each trust model and budget, and notes, such as why a model was left out.

    `central` gives the outlook of central training at a budget.
    """
    protect = asked["protect"]
    trust = asked["trust"]
    trusts = []
    if isinstance(trust, Iterable) and not isinstance(trust, str):
        trusts = list(trust)
    elif trust:
        trusts = [trust]
    # Only one epsilon is compared in full. Equal multipliers would not be equal privacy.
    models = _models(protect, trusts, every=len(budgets) == 1 and budgets[0]["epsilon"] is not None)
    summed = asked.get("secure_sum") or any(TRUST_FACTS[kind].needs_secure_aggregation for _, kind in models)
    if not summed and any(asked.get(name) is not None for name in _TOLERANCES):
        raise SettingError("A tolerance is for trust 'distributed'. Name that trust, or leave the tolerance out.")
    if asked.get("traffic") is not None and _TAKES_TRAFFIC not in models:
        raise SettingError("traffic is for protect 'client' under trust 'distributed'. Name those, or leave it out.")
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
        pooled = [central(**budget) for budget in budgets]
        found.append([PooledOutlook(each.plan, each.quantities, each.target) for each in pooled])
        notes.append("Central trust at record level is no federation: it is central training, at its own defaults.")
    return [outlook for outlooks in found for outlook in outlooks], notes


def _models(protect: str | None, trusts: list[str], *, every: bool) -> list[LevelAndTrust]:
    """Return the pairs of level and trust to compare. With `every`, all are compared unless some are named."""
    if protect is not None:
        checks.choice("protect", protect, DEFAULT_CLIPS)
    for each in trusts:
        trust_model("client", each, 1)
    if trusts and protect is not None:
        return [(protect, each) for each in dict.fromkeys(trusts)]
    if trusts:
        return [model for model in _MODELS if model[1] in trusts and model != _POOLED]
    models = [model for model in (_MODELS if every else _DEFAULT_MODELS) if protect in (None, model[0])]
    return models if every or protect is None else models[:1]
