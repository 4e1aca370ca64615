"""All that follows from a manifest. Every party works it out for itself, and takes none of it from another."""

from dataclasses import replace

import torch

from hushgrad.accounting import Guarantee, format_epsilon, local_noise
from hushgrad.accounting.plan import delta_for
from hushgrad.aliases import JsonObject
from hushgrad.data import Population, Units
from hushgrad.data.units import EXAMPLE
from hushgrad.deployment.evaluation import FederatedEvaluation, default_metrics
from hushgrad.deployment.manifest import Manifest
from hushgrad.deployment.manifest_schema import EACH_ROW
from hushgrad.deployment.task import public_task
from hushgrad.errors import SettingError
from hushgrad.federated.aggregators import as_aggregator
from hushgrad.federated.clients import Setup
from hushgrad.federated.feasibility import assess_federation
from hushgrad.federated.secagg import SumGroup
from hushgrad.federated.terms import silo_name
from hushgrad.federated.trust import TrustModel
from hushgrad.federated.trust.base import CLIENT
from hushgrad.mechanism.assumptions import NotCovered
from hushgrad.tasks.federation import FederatedSettings, ResolvedFederation, resolve_for_sites
from hushgrad.tasks.task import Task
from hushgrad.training.averaging import MovingAverage
from hushgrad.training.optimizer import OptimizerStep

# Another platform's accountant may choose another grid.
_EPSILON_SLACK = 1 + 5e-4
# The most rows of one unit in a step. Without a bound, no time could be fixed for a site's answer.
DEFAULT_CAP = 8
# In a larger sum, each attempt draws another sparse graph, and so has another small probability of exposing a site.
_MAX_COMPLETE_GRAPH = 32


class Agreement:
    """What one party derives from `manifest`: a new model on `device`, its terms, and the guarantees.

    Making one runs the manifest's task file, and refuses a manifest that understates its cost.

    Attributes:
        task: The model's factory, loss and recipe, without data.
        secagg: How updates are aggregated securely, or None if they travel as they are.
        training: The guarantee of the training alone.
        evaluator: The federated evaluation, or None if the manifest has none.
    """

    def __init__(self, manifest: Manifest, device: str | None = None) -> None:
        manifest.check_code()
        self.manifest = manifest
        self.task = public_task(manifest)
        training = manifest["training"]
        noise = manifest["noise"]["training"]
        budget = {"epsilon": None, "noise_multiplier": noise[0] if len(noise) == 1 else noise}
        self.settings = FederatedSettings(**training | budget, device=device)
        parts = _build_model_and_terms(manifest, self.task, self.settings)
        self.model = parts.model
        self.terms = parts.terms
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
        self.evaluator = (
            FederatedEvaluation(manifest, self.task, self.training) if "evaluation" in manifest.to_dict() else None
        )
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

    def at_site(self, guarantee: Guarantee, number: int) -> Guarantee:
        """Return the part of `guarantee` that a site's ledger is charged. A trusted server's noise has no parts."""
        if self.terms.trusts_server:
            return guarantee
        return guarantee.at_site(silo_name(number) if self.terms.protect == "record" else guarantee.sites[0].name)

    def groups(self, index: int) -> list[SumGroup]:
        """Return the groups that round `index` sums securely. The sites' fresh keys tell one attempt from another."""
        name = f"{self.manifest.digest}/{index}"
        return [] if self.secagg is None else self.secagg.groups(self.terms.turn(index).tolist(), name)

    def warn_if_unlikely_to_learn(self) -> None:
        """Warn if the noise is likely to drown the updates. This reads no data."""
        server = self.optimizing.optimizer
        decays = self.optimizing.scheduler is not None
        assess_federation(self.terms, self.parameters, self.setup.optimizer, server, decays=decays).warn()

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
        if weights != self.manifest["weights"]:
            raise SettingError(f"The model has {weights:,} trained weights, not the manifest's. Make a new manifest.")
        if self.terms.trusts_server and (self.terms.sums or self.terms.weight_cap):
            raise SettingError(
                "Between machines, trust 'central' takes neither secure_sum nor weight_cap: a site would have to mask "
                "one update twice, or to tell its size. Leave it out, or choose trust 'distributed'."
            )
        for _, terms in self.groups(0):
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
    parts = _build_model_and_terms(draft, task, FederatedSettings(**training))
    terms = parts.terms
    training |= {"rounds": terms.rounds, "cohort_size": terms.cohort_size, "clip": terms.policy.sensitivity}
    if "moving_average" in training:
        MovingAverage(training["moving_average"])  # Refuses a bad value.
    if terms.tolerance is not None:
        training |= {"tolerate_corrupt": terms.tolerance.corrupt, "tolerate_dropout": terms.tolerance.dropout}
    noise: JsonObject = {"training": [plan.noise_multiplier for plan in terms.plans]}
    if evaluation:
        evaluation.setdefault("delta", delta)
        evaluation.setdefault("metrics", default_metrics(task))
        noise["evaluation"] = local_noise(
            epsilon=evaluation["epsilon"],
            delta=evaluation["delta"],
            participations=1,
            adjacency=terms.adjacency,
            sites_per_person=terms.sites_per_person,
        ).noise_multiplier
    return {**data, "noise": noise, "weights": _count_trained_weights(parts.model)}


def _build_model_and_terms(manifest: Manifest, task: Task, settings: FederatedSettings) -> ResolvedFederation:
    sizes = [site.size or 0 for site in manifest.sites]
    # Frozen weights and buffers never travel, so every party must draw the same ones.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(manifest["nonce"][:15], 16))
        return resolve_for_sites(task, settings, len(sizes), sizes if settings.protect == "record" else None)


def _count_trained_weights(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
