"""All that follows from a manifest. Every party works it out for itself, and takes none of it from another."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from hushgrad.accounting import Guarantee, Reserve, format_epsilon
from hushgrad.accounting.guarantee_file import decode_correlation, encode_correlation
from hushgrad.accounting.plan import delta_for
from hushgrad.accounting.reserves import FINISHING, PREPROCESSING
from hushgrad.aliases import JsonObject, StateDict
from hushgrad.data import Population, Units
from hushgrad.data.records import as_records
from hushgrad.data.units import EXAMPLE
from hushgrad.deployment.evaluation import FederatedEvaluation, default_metrics, evaluation_multiplier
from hushgrad.deployment.manifest import Manifest
from hushgrad.deployment.manifest_schema import EACH_ROW
from hushgrad.deployment.task import public_task
from hushgrad.errors import SettingError
from hushgrad.feasibility import Assessment
from hushgrad.federated.aggregators import as_aggregator
from hushgrad.federated.clients import Setup
from hushgrad.federated.feasibility import assess_federation
from hushgrad.federated.secagg import SumGroup
from hushgrad.federated.terms import silo_name
from hushgrad.federated.trust import TrustModel
from hushgrad.federated.trust.base import CLIENT
from hushgrad.mechanism.assumptions import NotCovered
from hushgrad.mechanism.federated_queries import DeployedQueries, Party
from hushgrad.tasks.central import finishing_query
from hushgrad.tasks.federated_plan import FederatedSettings, ResolvedFederation, preprocessed_task, resolve_for_sites
from hushgrad.tasks.task import Task
from hushgrad.training.averaging import MovingAverage
from hushgrad.training.finishing import ask_about
from hushgrad.training.optimizer import OptimizerStep

# Another platform's accountant may choose another grid.
_EPSILON_SLACK = 1 + 5e-4
# The most rows of one unit in a step. Without a bound, no time could be fixed for a site's answer.
DEFAULT_CAP = 8
# Each round takes two exchanges with the sites, and a table gains little from more.
_TABLE_ROUNDS = 50
# In a larger sum, each attempt draws another sparse graph, and so has another small probability of exposing a site.
_MAX_COMPLETE_GRAPH = 32


class Agreement:
    """What one party derives from `manifest`: a new model on `device`, its terms, and the guarantees.

    Making one runs the manifest's task file, and refuses a manifest that understates its cost.

    Args:
        manifest: The federation's manifest.
        device: Where to put the model.
        learned: What the task's preprocessing has learned. Without it a task that has any stays raw: the terms and
            the costs are final, and the model is a placeholder.

    Attributes:
        task: The model's factory, loss and recipe, with placeholder rows at most.
        secagg: How updates are aggregated securely, or None if they travel as they are.
        training: The guarantee of the training alone.
        evaluator: The federated evaluation, or None if the manifest has none.
    """

    def __init__(self, manifest: Manifest, device: str | None = None, learned: StateDict | None = None) -> None:
        manifest.check_code()
        self.manifest = manifest
        self.task = public_task(manifest)
        reserves = _listed_reserves(manifest, self.task)
        if learned is not None:
            # Notes on the placeholder rows would be taken for notes on data.
            self.task = replace(preprocessed_task(self.task, learned, reserves[0]), internal={})
        training = manifest["training"]
        noise = manifest["noise"]["training"]
        budget = {"epsilon": None, "noise_multiplier": noise[0] if len(noise) == 1 else noise}
        self.settings = FederatedSettings(**training | budget, device=device)
        parts = _build_model_and_terms(manifest, self.task, self.settings, reserves)
        self.model = parts.model
        self.terms = parts.terms
        if "correlation" in manifest["noise"]:
            self.terms = self.terms.with_correlation(decode_correlation(manifest["noise"]["correlation"]))
        provenance = self.task.provenance
        if self.terms.policy.sensitivity != self.task.recipe.clip:
            provenance = replace(provenance, threshold_choice="fixed before training, in the manifest")
        provenance = replace(
            provenance,
            public=(*provenance.public, f"the manifest, with its declared sizes (SHA-256 {manifest.digest})"),
            not_covered=(*provenance.not_covered, NotCovered.SITE_FAILURE, NotCovered.OLD_SITE_LEDGER),
        )
        self.setup = Setup(self.model, self.task.loss, parts.client_optimizer, provenance)
        self.optimizing = OptimizerStep(parts.server_optimizer, parts.scheduler)
        self.aggregator = as_aggregator(self.settings.aggregator)
        self.terms.check_server(self.setup, self.optimizing, self.aggregator)
        self.secagg = self.terms.secure_aggregation(self.setup)
        self.parameters = self.setup.parameters
        self.training = self.training_guarantee(self.terms)
        self.evaluator = None
        if "evaluation" in manifest.to_dict():
            self.evaluator = FederatedEvaluation(manifest, self.task, self.terms, self.training)
        self._check_stated_costs()
        self._check_deployable()

    @property
    def unit(self) -> str:
        """What the guarantee protects."""
        if self.terms.protect == "client":
            return CLIENT
        unit = self.manifest["unit"]
        return EXAMPLE if unit == EACH_ROW else unit

    @property
    def repeats_answers(self) -> bool:
        """Whether a site gives the same noised update again when a round is tried again, so that none is lost.

        That tells nothing new if updates travel with all their noise, or if every sum must hold every member's update.
        Two sums of the same updates with different survivors would show the update of whoever is in only one.
        """
        terms = self.terms
        if terms.trusts_server:
            return False
        if not terms.sums:
            return True
        smallest, largest = terms.group_sizes
        _, dropouts = terms.tolerated(smallest)
        return not dropouts and largest <= _MAX_COMPLETE_GRAPH

    @property
    def guarantee(self) -> Guarantee:
        """The costs of training and evaluation added up, since a person may be in the held-out data too."""
        return self.training if self.evaluator is None else self.training.after(self.evaluator.guarantee)

    def population(self, task: Task) -> Population:
        """Return a site's training records, divided into units as the manifest says."""
        return self.settings.central.population(task)

    @property
    def min_query_members(self) -> int:
        """The fewest sites among which a query may be summed: all but the dropouts that a round tolerates."""
        terms = self.terms
        if terms.tolerance is None:
            return 1
        group = terms.group_sizes[0]
        corrupt = terms.query_noise(()).corrupt
        return max(corrupt + 2, terms.size - terms.tolerated(group)[1] * terms.size // group)

    def queries(self, purpose: str, task: Task, party: Party) -> DeployedQueries:
        """Return the queries of `party` for `purpose`, on the rows of `task`: a site's, or else the placeholders."""
        protects_records = self.terms.protect == "record"
        if protects_records and party.site is not None:
            population = self.population(task)
        else:
            records = as_records(task.data)
            has_units = not protects_records or self.manifest["unit"] != EACH_ROW
            population = Population(records, np.zeros(len(records), int) if has_units else None)
        size = sum(self.manifest.sites[member].size or 1 for member in party.members)
        return DeployedQueries(population, self.terms.plans[0].reserve(purpose), size, party)

    def learn(self, task: Task, party: Party) -> StateDict:
        """Return what the preprocessing of the raw `task` learns, as `party` to its queries."""
        assert task.preprocessing is not None
        return task.preprocessing.learn(self.queries(PREPROCESSING, task, party))

    def finish(self, task: Task, party: Party) -> JsonObject:
        """Return what the finishing queries of `task` find out about the model as it is now, as `party` to them."""
        finish = finishing_query(task)
        assert finish is not None
        return ask_about(self.model, finish, self.queries(FINISHING, task, party))

    def feasibility(self) -> Assessment:
        """Return whether the noise is likely to drown the updates. This reads no data."""
        server = self.optimizing.optimizer
        decays = self.optimizing.scheduler is not None
        return assess_federation(
            self.terms, self.parameters, self.setup.optimizer, server, decays=decays, model=self.model
        )

    def at_site(self, guarantee: Guarantee, number: int) -> Guarantee:
        """Return the part of `guarantee` that a site's ledger is charged. A trusted server's noise has no parts."""
        if self.terms.trusts_server:
            return guarantee
        return guarantee.at_site(silo_name(number) if self.terms.protect == "record" else guarantee.sites[0].name)

    def groups(self, index: int) -> list[SumGroup]:
        """Return the groups that round `index` sums securely. The sites' fresh keys tell one attempt from another."""
        name = f"{self.manifest.digest}/{index}"
        return [] if self.secagg is None else self.secagg.groups(self.terms.turn(index).tolist(), name)

    def training_guarantee(self, terms: TrustModel) -> Guarantee:
        """Return the guarantee of the training alone, under `terms`. The manifest's hash names the run."""
        ungrouped = terms.protect == "client" or self.manifest["unit"] == EACH_ROW
        units = self.settings.central.units(replace(self.task, units=None if ungrouped else Units((), name=self.unit)))
        guarantee = terms.guarantee(self.setup, unit=self.unit, silo_units=[units] * terms.size, simulated=False)
        return replace(guarantee, run_id=self.manifest.digest[:32])

    def _check_stated_costs(self) -> None:
        guarantees = {"training": self.training}
        if self.evaluator is not None:
            guarantees["evaluation"] = self.evaluator.guarantee
        for name, guarantee in guarantees.items():
            stated = self.manifest[name]["epsilon"]
            if guarantee.epsilon > stated * _EPSILON_SLACK:
                raise SettingError(
                    f"The manifest states epsilon {stated:g} for {name}, but its noise costs "
                    f"{format_epsilon(guarantee.epsilon)}. It was edited: make a new one from the draft."
                )

    def _check_deployable(self) -> None:
        weights = _count_trained_weights(self.model)
        # A manifest counts the weights of the placeholder that stands for a model which preprocessing shapes.
        if self.task.state != "fitted" and weights != self.manifest["weights"]:
            raise SettingError(f"The model has {weights:,} trained weights, not the manifest's. Make a new manifest.")
        if self.terms.trusts_server and (self.terms.sums or self.terms.weight_cap):
            raise SettingError(
                "Between machines, trust 'central' takes neither secure_sum nor weight_cap: a site would have to mask "
                "one update twice, or to tell its size. Leave it out, or choose trust 'distributed'."
            )
        for _, terms in self.groups(0) if self.manifest.key_holder is None else ():
            # Two lists of survivors could otherwise each be confirmed by enough sites, with no honest one in both.
            if terms is not None and terms.least_survivors + terms.least_honest <= terms.clients:
                raise SettingError(
                    f"In a secure sum of {terms.clients} sites, the corrupt and twice the dropouts must be fewer than "
                    "that. Lower tolerate_dropout or tolerate_corrupt."
                )


def complete_draft(draft: Manifest) -> JsonObject:
    """Return the content of a manifest: `draft` with its defaults written out, and its noise calibrated."""
    data = draft.to_dict()
    task = public_task(draft)
    training = data["training"]
    evaluation = data.get("evaluation")
    # By default the two deltas together are that of one ordinary run.
    delta = delta_for(sum(site.size or 1 for site in draft.sites), None) / (2 if evaluation else 1)
    training.setdefault("delta", delta)
    if training["protect"] == "record" and data["unit"] != EACH_ROW:
        training.setdefault("cap", DEFAULT_CAP)
    if training["protect"] == "record" and data["task"]["kind"] == "table":
        training.setdefault("rounds", _TABLE_ROUNDS)
    parts = _build_model_and_terms(draft, task, FederatedSettings(**training))
    terms = parts.terms
    training |= {"rounds": terms.rounds, "cohort_size": terms.cohort_size, "clip": terms.policy.sensitivity}
    if "moving_average" in training:
        MovingAverage(training["moving_average"])  # Refuses a bad value.
    if terms.tolerance is not None:
        training |= {"tolerate_corrupt": terms.tolerance.corrupt, "tolerate_dropout": terms.tolerance.dropout}
    noise: JsonObject = {"training": [plan.noise_multiplier for plan in terms.plans]}
    if terms.reserves:
        noise["queries"] = [
            {
                "purpose": reserve.purpose,
                "share": reserve.share,
                "failure": reserve.failure,
                "noise_multipliers": list(terms.reserved_noise(reserve.purpose).multipliers),
            }
            for reserve in terms.reserves
        ]
    if terms.plans[0].correlation is not None:
        noise["correlation"] = encode_correlation(terms.plans[0].correlation)
    if evaluation:
        evaluation.setdefault("delta", delta)
        if task.state != "raw":
            evaluation.setdefault("metrics", default_metrics(task))
        noise["evaluation"] = evaluation_multiplier(terms, evaluation["epsilon"], evaluation["delta"])
    return {**data, "noise": noise, "weights": _count_trained_weights(parts.model)}


def _listed_reserves(manifest: Manifest, task: Task) -> list[tuple[Reserve, ...]]:
    """Return each plan's reserves as the manifest lists them, which must be for just the queries of `task`."""
    noise = manifest["noise"]
    listed = noise.get("queries", [])
    asked = [purpose for purpose, code in ((PREPROCESSING, task.preprocessing), (FINISHING, task.finishing)) if code]
    plans = len(noise["training"])
    if [(each["purpose"], len(each["noise_multipliers"])) for each in listed] != [
        (purpose, plans) for purpose in asked
    ]:
        raise SettingError("The manifest's noise is not for its task's queries. It was edited: make a new one.")

    def reserve(entry: JsonObject, plan: int) -> Reserve:
        multiplier = entry["noise_multipliers"][plan]
        return Reserve(
            purpose=entry["purpose"], share=entry["share"], noise_multiplier=multiplier, failure=entry["failure"]
        )

    return [tuple(reserve(entry, plan) for entry in listed) for plan in range(plans)] if listed else []


def _build_model_and_terms(
    manifest: Manifest, task: Task, settings: FederatedSettings, reserves: Sequence[Sequence[Reserve]] = ()
) -> ResolvedFederation:
    sizes = [site.size or 0 for site in manifest.sites]
    # Frozen weights and buffers never travel, so every party must draw the same ones.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(manifest["nonce"][:15], 16))
        return resolve_for_sites(task, settings, len(sizes), sizes if settings.protect == "record" else None, reserves)


def _count_trained_weights(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
