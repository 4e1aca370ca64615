"""All that follows from a manifest. Every party works it out for itself, and takes none of it from another."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from hushgrad.accounting import Guarantee, Site, format_epsilon, local_noise
from hushgrad.accounting.plan import delta_for
from hushgrad.deployment.fields import EACH_ROW
from hushgrad.deployment.manifest import Manifest
from hushgrad.deployment.measuring import Measure, usual_metrics
from hushgrad.deployment.problem import public_task
from hushgrad.errors import SettingError
from hushgrad.federated.aggregators import as_aggregator
from hushgrad.federated.assessing import assess_federation
from hushgrad.federated.clients import Setup
from hushgrad.federated.sides import planned_sites, server_side
from hushgrad.federated.statement import CLIENT, federated_guarantee, site_name
from hushgrad.federated.summing import Group
from hushgrad.gradients import Population, Units
from hushgrad.gradients.units import EXAMPLE
from hushgrad.tasks.federating import Agreed, FederatedSettings, agree
from hushgrad.tasks.task import Task
from hushgrad.training.averaging import MovingAverage
from hushgrad.training.optimizing import Optimizing

# Another platform's accountant may settle on another grid.
_SLACK = 1 + 5e-4
# The most rows of one unit in a step. Without a bound, no time could be fixed for a site's answer.
DEFAULT_CAP = 8
_SIMULATED = ". In a simulation, one machine holds everybody's data"
_NOT_COVERED = (
    "a site whose machine fails, runs out of memory, or is so overloaded that it misses its fixed time to answer",
    "a site that is moved to another machine with an older copy of its ledger",
)
_ONLY_IN_SIMULATION = ("steps repeated in a copy",)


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
            not_covered=(*provenance.not_covered, *_NOT_COVERED),
        )
        self.setup = Setup(self.model, self.task.loss, parts.client_optimizer, provenance)
        self.optimizing = Optimizing(parts.server_optimizer, parts.scheduler)
        self.aggregator = as_aggregator(self.settings.aggregator)
        self._server = server_side(self.terms, self.setup, self.optimizing, self.aggregator)
        self.summing, self.parameters = self._server.summing, self._server.parameters
        self.training = self._training()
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

    @cached_property
    def sites(self) -> list[Site]:
        """What they release with noise of their own."""
        ungrouped = self.terms.protect == "client" or self.manifest["unit"] == EACH_ROW
        units = None if ungrouped else Units((), name=self.unit)
        return planned_sites(self.terms, self.setup, self.settings.central.units(replace(self.task, units=units)))

    def population(self, task: Task) -> Population:
        return self.settings.central.population(task)

    def at_site(self, guarantee: Guarantee, number: int) -> Guarantee:
        """The part of `guarantee` that a site's ledger is charged. A trusted server's noise has no parts."""
        if self.terms.trust == "central":
            return guarantee
        return guarantee.at_site(site_name(number) if self.terms.protect == "record" else guarantee.sites[0].name)

    def groups(self, index: int) -> list[Group]:
        """A round's secure sums. Its sites' fresh keys tell one attempt from another."""
        name = f"{self.manifest.digest}/{index}"
        return [] if self.summing is None else self.summing.groups(self.terms.turn(index).tolist(), name)

    def warn_if_unlikely_to_learn(self) -> None:
        server, decays = self.optimizing.optimizer, self.optimizing.scheduler is not None
        assess_federation(self.terms, self.parameters, self.setup.optimizer, server, decays=decays).warn()

    def _training(self) -> Guarantee:
        parts = self.terms, self._server.events(), self.sites, self.setup.provenance
        plain = federated_guarantee(*parts, unit=self.unit, seed=None, shared_noise=self._server.shared_noise())
        return replace(
            plain,
            run_id=self.manifest.digest[:32],
            trust=plain.trust.replace(_SIMULATED, ""),
            not_covered=tuple(text for text in plain.not_covered if not text.startswith(_ONLY_IN_SIMULATION)),
        )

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
        if self.terms.trust == "central" and (self.terms.sums or self.terms.weight_cap):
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


def _agreed(manifest: Manifest, task: Task, settings: FederatedSettings) -> Agreed:
    sizes = [site.size or 0 for site in manifest.sites]
    # Frozen weights and buffers never travel, so every party must draw the same ones.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(manifest["nonce"][:15], 16))
        return agree(task, settings, len(sizes), sizes if settings.protect == "record" else None)


def _weights(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
