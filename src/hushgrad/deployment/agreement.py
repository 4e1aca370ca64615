"""All that follows from a manifest. Every party works it out for itself, and takes none of it from another."""

from dataclasses import replace
from typing import Any

import torch

from hushgrad.accounting import Guarantee, format_epsilon, local_noise
from hushgrad.accounting.plan import delta_for
from hushgrad.deployment.fields import EACH_ROW
from hushgrad.deployment.manifest import Manifest
from hushgrad.deployment.measuring import Measure, usual_metrics
from hushgrad.deployment.problem import public_task
from hushgrad.errors import SettingError
from hushgrad.federated.aggregators import as_aggregator
from hushgrad.federated.assessing import assess_federation
from hushgrad.federated.clients import Setup
from hushgrad.federated.secagg import SumGroup
from hushgrad.federated.terms import silo_name
from hushgrad.federated.trust import TrustModel
from hushgrad.federated.trust.base import CLIENT
from hushgrad.gradients import Population, Units
from hushgrad.gradients.units import EXAMPLE
from hushgrad.mechanism.assumptions import NotCovered
from hushgrad.tasks.federating import FederatedSettings, ResolvedFederation, resolve_for_sites
from hushgrad.tasks.task import Task
from hushgrad.training.averaging import MovingAverage
from hushgrad.training.optimizing import Optimizing

# Another platform's accountant may settle on another grid.
_SLACK = 1 + 5e-4
# The most rows of one unit in a step. Without a bound, no time could be fixed for a site's answer.
DEFAULT_CAP = 8


class Agreement:
    """A new model with its terms, and the guarantees of training and of evaluation."""

    def __init__(self, manifest: Manifest, device: str | None = None) -> None:
        manifest.check_code()
        self.manifest, self.task, training = manifest, public_task(manifest), manifest["training"]
        noise = manifest["noise"]["training"]
        budget = {"epsilon": None, "noise_multiplier": noise[0] if len(noise) == 1 else noise}
        self.settings = FederatedSettings(**training | budget, device=device)
        parts = _agreed(manifest, self.task, self.settings)
        self.model, self.terms = parts.model, parts.terms
        provenance = self.task.provenance
        if self.terms.policy.sensitivity != self.task.recipe.clip:
            provenance = replace(provenance, threshold_choice="fixed before training, in the manifest")
        provenance = replace(
            provenance,
            public=(*provenance.public, f"the manifest, with its declared sizes (SHA-256 {manifest.digest})"),
            not_covered=(*provenance.not_covered, NotCovered.SITE_FAILURE, NotCovered.OLD_SITE_LEDGER),
        )
        self.setup = Setup(self.model, self.task.loss, parts.client_optimizer, provenance)
        self.optimizing = Optimizing(parts.server_optimizer, parts.scheduler)
        self.aggregator = as_aggregator(self.settings.aggregator)
        self.terms.check_server(self.setup, self.optimizing, self.aggregator)
        self.secagg = self.terms.secure_aggregation(self.setup)
        self.parameters = self.setup.parameters
        self.training = self.training_guarantee(self.terms)
        self.measure = Measure(manifest, self.task, self.training) if "evaluation" in manifest.to_dict() else None
        self._check(training["epsilon"])

    @property
    def unit(self) -> str:
        unit = self.manifest["unit"]
        return CLIENT if self.terms.protect == "client" else EXAMPLE if unit == EACH_ROW else unit

    @property
    def guarantee(self) -> Guarantee:
        """Nothing says that held-out records are other people's, so the two costs are added."""
        return self.training if self.measure is None else self.training.after(self.measure.guarantee)

    def population(self, task: Task) -> Population:
        return self.settings.central.population(task)

    def at_site(self, guarantee: Guarantee, number: int) -> Guarantee:
        """The part of `guarantee` that a site's ledger is charged. A trusted server's noise has no parts."""
        if self.terms.trusts_server:
            return guarantee
        return guarantee.at_site(silo_name(number) if self.terms.protect == "record" else guarantee.sites[0].name)

    def groups(self, index: int) -> list[SumGroup]:
        """A round's secure sums. Its sites' fresh keys tell one attempt from another."""
        name = f"{self.manifest.digest}/{index}"
        return [] if self.secagg is None else self.secagg.groups(self.terms.turn(index).tolist(), name)

    def warn_if_unlikely_to_learn(self) -> None:
        server, decays = self.optimizing.optimizer, self.optimizing.scheduler is not None
        assess_federation(self.terms, self.parameters, self.setup.optimizer, server, decays=decays).warn()

    def training_guarantee(self, terms: TrustModel) -> Guarantee:
        """The guarantee of the training alone. The manifest's hash names the run."""
        ungrouped = terms.protect == "client" or self.manifest["unit"] == EACH_ROW
        units = self.settings.central.units(replace(self.task, units=None if ungrouped else Units((), name=self.unit)))
        guarantee = terms.guarantee(self.setup, unit=self.unit, silo_units=[units] * terms.size, simulated=False)
        return replace(guarantee, run_id=self.manifest.digest[:32])

    def _check(self, epsilon: float) -> None:
        claims = [("training", self.training, epsilon)]
        if self.measure is not None:
            claims += [("evaluation", self.measure.guarantee, self.manifest["evaluation"]["epsilon"])]
        for name, guarantee, stated in claims:
            if guarantee.epsilon > stated * _SLACK:
                raise SettingError(
                    f"The manifest states epsilon {stated:g} for {name}, but its noise costs "
                    f"{format_epsilon(guarantee.epsilon)}. It was edited: make a new one from the draft."
                )
        if (weights := _weights(self.model)) != self.manifest["weights"]:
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


def completed(draft: Manifest) -> dict[str, Any]:
    """The content of a manifest: `draft` with its defaults written out, and its noise calibrated."""
    data, task = draft.to_dict(), public_task(draft)
    training, evaluation = data["training"], data.get("evaluation")
    # By default the two deltas together are that of one ordinary run.
    delta = delta_for(sum(site.size or 1 for site in draft.sites), None) / (2 if evaluation else 1)
    training.setdefault("delta", delta)
    if training["protect"] == "record" and data["unit"] != EACH_ROW:
        training.setdefault("cap", DEFAULT_CAP)
    parts = _agreed(draft, task, FederatedSettings(**training))
    terms = parts.terms
    training |= {"rounds": terms.rounds, "cohort_size": terms.cohort_size, "clip": terms.policy.sensitivity}
    if "moving_average" in training:
        MovingAverage(training["moving_average"])
    if terms.tolerance is not None:
        training |= {f"tolerate_{name}": share for name, share in vars(terms.tolerance).items()}
    noise: dict[str, Any] = {"training": [plan.noise_multiplier for plan in terms.plans]}
    if evaluation:
        evaluation.setdefault("delta", delta)
        evaluation.setdefault("metrics", usual_metrics(task))
        shape: dict[str, Any] = {"adjacency": terms.adjacency, "sites_per_person": terms.sites_per_person}
        budget = {name: evaluation[name] for name in ("epsilon", "delta")}
        noise["evaluation"] = local_noise(**budget, participations=1, **shape).noise_multiplier
    return {**data, "noise": noise, "weights": _weights(parts.model)}


def _agreed(manifest: Manifest, task: Task, settings: FederatedSettings) -> ResolvedFederation:
    sizes = [site.size or 0 for site in manifest.sites]
    # Frozen weights and buffers never travel, so every party must draw the same ones.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(manifest["nonce"][:15], 16))
        return resolve_for_sites(task, settings, len(sizes), sizes if settings.protect == "record" else None)


def _weights(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
