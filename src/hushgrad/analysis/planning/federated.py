"""The outlook of a federated run, under one trust model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from hushgrad import checks
from hushgrad.accounting import format_epsilon
from hushgrad.accounting.wording import counted
from hushgrad.analysis.planning.results import Outlook, finite
from hushgrad.analysis.planning.task_inputs import same_first_weights, trained_by
from hushgrad.errors import SettingError
from hushgrad.federated.assessing import assess_terms, quantities_of
from hushgrad.federated.local import LocalTraining
from hushgrad.federated.round import Round
from hushgrad.federated.terms import DEFAULT_CLIENT_RATES, DEFAULT_CLIPS, FederationSettings, Terms, silo_batch_size
from hushgrad.federated.trust import resolve_terms, trust_model
from hushgrad.mechanism.prospects import clipping_of
from hushgrad.mechanism.utility import Assessment, figure
from hushgrad.tasks import Recipe, Settings, Task
from hushgrad.tasks.federating import FederatedSettings, configure, tolerance_of

SUMMING = ("tolerate_corrupt", "tolerate_dropout")
# Who must be trusted, beside the machine that holds a unit's data.
_TRUSTED = {"central": "the server", "local": "nobody", "distributed": "most clients"}
# Of a deployed round in which nobody leaves. The keys of a secure sum travel with the round before.
_EXCHANGES = {False: 1, True: 2}

_FEDAVG_RATE = 1.0
_TERMS = ("epsilon", "noise_multiplier", "delta", "rounds", "cohort_size", "adjacency", "noise", "participations")


@dataclass(frozen=True, eq=False)
class Federations:
    """Makes outlooks from settings: for `task`, or else for a model and a server optimizer that are `described`.

    Attributes:
        units: How many the clients hold together, if that is known.
    """

    task: Task | None
    described: Mapping[str, Any]
    units: int | None

    def outlook(self, asked: Mapping[str, Any]) -> "FederatedOutlook":
        given = {name: value for name, value in asked.items() if value is not None}
        if given["trust"] != "distributed" and not given.get("secure_sum"):
            given = {name: value for name, value in given.items() if name not in SUMMING}
        terms, quantities = self._of_numbers(given) if self.task is None else self._of_task(self.task, given)
        plan = replace(terms.central_plan, noise_multiplier=terms.noise_multiplier)
        return FederatedOutlook(plan, quantities, given.get("epsilon"), terms=terms, asked=given, source=self)

    def _of_task(self, task: Task, given: dict[str, Any]) -> tuple[Terms, dict[str, Any]]:
        with same_first_weights():
            run = configure(task, FederatedSettings(**given))
        trained = trained_by(run.server_optimizer, run.model)
        optimizers = run.client_optimizer, run.server_optimizer
        return run.terms, quantities_of(run.terms, trained, *optimizers, decays=run.scheduler is not None)

    def _of_numbers(self, given: dict[str, Any]) -> tuple[Terms, dict[str, Any]]:
        protect, clients, get = given["protect"], checks.count("clients", given.get("clients")), given.get
        trust_model(protect, given["trust"], clients)
        sizes, epochs, steps, batch_size = None, get("local_epochs"), get("local_steps"), get("batch_size")
        if protect == "record":
            if (units := get("dataset_size", 0)) < clients:
                raise SettingError(
                    "protect 'record' needs dataset_size (--dataset-size), the number of units in all the silos "
                    "together, with at least one for each."
                )
            sizes = [units // clients] * clients
            steps, batch_size = steps or (None if epochs else 1), batch_size or silo_batch_size(sizes)
        settings = FederationSettings(
            protect=protect,
            trust=given["trust"],
            clip=Settings(clip=get("clip"), clipping=get("clipping")).policy(Recipe(clip=DEFAULT_CLIPS[protect])),
            local=LocalTraining(epochs=epochs, steps=steps, batch_size=batch_size),
            **{name: given[name] for name in (*_TERMS, "sites_per_person", "secure_sum") if name in given},
            tolerance=tolerance_of(*map(get, SUMMING)),
        )
        terms = resolve_terms(settings, clients, sizes or ())
        terms.check_client_optimizer(get("client_learning_rate"))
        client_rate = get("client_learning_rate", DEFAULT_CLIENT_RATES[protect])
        return terms, {
            **self.described,
            "clipping": "fixed",
            **clipping_of(terms.policy),
            "learning_rate": get("learning_rate", _FEDAVG_RATE),
            "client_stepping": {"learning_rate": checks.positive("client_learning_rate", client_rate)},
        }


@dataclass(frozen=True, kw_only=True)
class FederatedOutlook(Outlook):
    """`plan` has the whole federation's batch and steps, and the multiplier that its least noisy member uses."""

    terms: Terms
    asked: Mapping[str, Any]
    source: Federations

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
    def settings(self) -> dict[str, Any]:
        """What `hg.plan` takes, and with a task `hushgrad federate` too. What is left out has its default."""
        asked = {name: value for name, value in self.asked.items() if name not in ("noise_multiplier", "column")}
        if not isinstance(asked.get("clip", 0), int | float):
            asked["clip"] = self.terms.policy.sensitivity
        described = {"parameters": self.quantities["parameters"]} if self.source.task is None else {}
        return {**asked, "epsilon": finite(self.budget), **described}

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
            **trust_rows(terms.protect, terms.trust, self.budget, **self._demands),
            "Rounds": f"{terms.rounds:,}",
            "Clients in a round": f"{terms.cohort_size:,}",
            "Threshold": figure(terms.policy.sensitivity),
        }

    def given(self, **quantities: Any) -> Outlook:
        return super().given(**quantities) if "parameters" in quantities else self._asking(**quantities)

    def replanned(self, **changes: Any) -> "FederatedOutlook":
        """A setting that is changed to None takes its default."""
        return self._asking(**{"epsilon": self.budget, "noise_multiplier": None, **changes})

    def to_dict(self) -> dict[str, Any]:
        terms = self.terms
        return {
            **super().to_dict(),
            **{name: getattr(terms, name) for name in ("protect", "trust", "rounds", "cohort_size", "noise", "delta")},
            **{name: self.quantities.get(name) for name in ("clip", "learning_rate", "parameters")},
            **self._demands,
            "clients": terms.size,
            "epsilon_against_server": None if terms.trusts_server else finite(self.epsilon),
        }

    @property
    def _demands(self) -> dict[str, Any]:
        return {"trusted": _TRUSTED[self.terms.trust], "exchanges": _EXCHANGES[bool(self.terms.sums)]}

    def _asking(self, **changes: Any) -> "FederatedOutlook":
        new = self.source.outlook({**self.asked, **changes})
        quantities = {**new.quantities, "parameters": self.quantities["parameters"]}
        return replace(new, quantities=quantities)


def trust_rows(protect: str, trust: str, epsilon: float, *, trusted: str, exchanges: int) -> dict[str, str]:
    return {
        "Protects": protect,
        "Trust": trust,
        "Who else is trusted": trusted,
        "Epsilon against the server": "none" if trust == "central" else format_epsilon(epsilon),
        "Exchanges in a round": str(exchanges or "-"),
    }


def _epsilon(terms: Terms) -> float:
    return Round.of(terms.rounds - 1, terms, terms.policy, None).spent
