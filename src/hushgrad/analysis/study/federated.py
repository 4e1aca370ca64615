"""A study of a federated run. A step is a round, and at client level a contribution is a client's update."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from hushgrad.accounting import Plan
from hushgrad.accounting.formatting import counted
from hushgrad.analysis.experiments.internals import optimizer_filter
from hushgrad.analysis.experiments.probes import ProbeRecorder, ProbeTarget, UnitGradients
from hushgrad.analysis.experiments.runs import RunSetup, StartedRun, check_gradients, learning_rate_of
from hushgrad.analysis.study.design import (
    Choice,
    Compare,
    ProbeOptions,
    StudyDesign,
    comparison_setups,
    default_clips,
    schedule_for,
)
from hushgrad.analysis.study.held_out import MIN_UNITS, HeldOut
from hushgrad.analysis.study.results import ARMS
from hushgrad.errors import SettingError
from hushgrad.federated.clients import client_weights
from hushgrad.federated.local import CohortTrainer
from hushgrad.federated.terms import Terms
from hushgrad.federated.trust.distributed import DistributedClientDP
from hushgrad.gradients import GradientSum
from hushgrad.gradients.bounds import MAX_CLIPPING_NORM, ClipPolicy, as_policy
from hushgrad.gradients.engine import Parameters
from hushgrad.mechanism import AdaptiveClip
from hushgrad.mechanism.dpsgd import Reseed
from hushgrad.randomness import Keystream
from hushgrad.tasks import Task
from hushgrad.tasks.federation import FederatedSettings, SimulatedFederation, prepare
from hushgrad.tasks.settings import POLICIES

# The controls are real federated runs. One that does not clip has a clipping norm higher by this factor, and a
# noise multiplier lower by it, so that the same seed gives the same noise.
_UNREACHABLE_FACTOR = 1e9
_NO_NOISE = 1e-100


@dataclass(frozen=True, kw_only=True)
class FederatedSetup(RunSetup):
    """One way to train a federation. `settings` gives only the clipping policy and the seed.

    Attributes:
        federated: All the other settings.
        terms: The private arm's terms, from which the controls take their noise.
    """

    federated: FederatedSettings
    terms: Terms

    def prepared(self, seed: int | None) -> SimulatedFederation:
        """Return this arm's federated training, built from `seed`."""
        policy = self.settings.policy(self.task.recipe)
        settings = replace(self.federated, clip=policy, clipping=None, insecure_seed=seed)
        if not (self.clipped and self.noised):
            limit = (
                policy.sensitivity if self.clipped else min(MAX_CLIPPING_NORM, _UNREACHABLE_FACTOR * policy.sensitivity)
            )
            scale = policy.sensitivity / limit if self.noised else 0.0
            multipliers = [max(_NO_NOISE, scale * plan.noise_multiplier) for plan in self.terms.plans]
            each = multipliers if self.terms.protect == "record" else multipliers[0]
            settings = replace(settings, epsilon=None, noise_multiplier=each, clip=policy if self.clipped else limit)
        return prepare(self.task, settings)

    def start(self, seed: int) -> StartedRun:
        """Build the federation from `seed`, and return the run before its first round."""
        run = self.prepared(seed)
        recorder = None
        if self.schedule is not None:
            recorder = ProbeRecorder(run.model, _probe_target(run, self), _probed_plan(self.terms), self.schedule, seed)
        policy = self.settings.policy(self.task.recipe)

        def clip() -> ClipPolicy:
            return run.training.clip if self.clipped else policy

        return StartedRun(
            run.model, run.server_optimizer, run.scheduler, self.terms.rounds, _rounds(run), clip, recorder
        )


class ClientUpdates:
    """The `ProbeTarget` in which a unit is a client, and contributes the update that it would send."""

    def __init__(self, run: SimulatedFederation, task: Task) -> None:
        self._clients = run.clients
        self._terms = run.terms
        self._trainer = CohortTrainer(run.model, task.loss, run.client_optimizer, run.terms.local)

    def __len__(self) -> int:
        return len(self._clients)

    def parameters(self) -> Parameters:
        """Return the trained parameters, by name."""
        return self._trainer.parameters()

    def sums(
        self, units: Tensor, clips: list[float | ClipPolicy], stream: Keystream, reseed: Reseed
    ) -> list[GradientSum]:
        """Train the clients `units` locally, and return the sum of their updates under each of `clips`."""
        parameters = self.parameters()
        totals = [GradientSum(parameters, as_policy(clip).bound(parameters)) for clip in clips]
        for updates in self._trainer.updates(map(self._clients.__getitem__, units.tolist()), stream):
            weights = client_weights(self._terms, updates.examples, updates.losses)
            for total in totals:
                total.add(updates.blocks, updates.losses, updates.positions, weights_after=weights)
        return totals


def federated_design(
    held: HeldOut, settings: FederatedSettings, whole: Task, compare: Compare, probing: ProbeOptions
) -> StudyDesign:
    """Return the design of a study of federated training. `whole` is the task before any data was held out."""
    if settings.trust == DistributedClientDP.trust or settings.secure_sum:
        raise SettingError(
            "A study cannot run trust 'distributed' or secure_sum, whose grid has no room for an arm without clipping. "
            "Study trust 'central' for clients, or central training for records; or leave secure_sum out."
        )
    task, settings = held.for_partitioning(whole, settings)
    sample = prepare(task, settings)
    terms = sample.terms
    clients = sample.clients
    central = replace(settings.central, clip=terms.policy, clipping=None)
    private = FederatedSetup(name=ARMS["private"], task=task, settings=central, federated=settings, terms=terms)
    plan = _probed_plan(terms)
    guarantee = sample.training.guarantee
    by_client = terms.protect == "client"
    others = comparison_setups(_choices(compare, terms), private, plan, held)
    for other in others:
        assert isinstance(other, FederatedSetup)
        other.prepared(settings.insecure_seed)
    target = _probe_target(sample, private)
    if _can_be_probed(terms, len(target)):
        private = replace(private, schedule=schedule_for(target, plan, terms.policy.sensitivity, probing)[0])
    owners = central.population(task).owners
    if by_client:
        rows = [clients.rows(client) for client in range(len(clients))]
        owners = np.repeat(np.arange(len(rows)), list(map(len, rows)))[np.argsort(np.concatenate(rows))]
    return StudyDesign(
        private=private,
        others=[(other, guarantee.unit) for other in others],
        learning_rate=learning_rate_of(sample.server_optimizer),
        optimizer=type(sample.server_optimizer),
        guarantee=guarantee,
        owners=owners,
        facts={
            "unit": guarantee.unit,
            "size": plan.size,
            "batch_size": plan.batch_size,
            "steps": terms.rounds,
            "sampling": plan.sampling,
            "noise_multiplier": terms.noise_multiplier,
            "contribution": "update" if by_client else "gradient",
            "federation": f"{counted(terms.size, 'client')} ({clients.describe()}), {terms.cohort_size:,} in a round, "
            f"at {terms.protect} level with {terms.trust} trust and {terms.noise.capitalize()} noise",
        },
    )


def _choices(compare: Compare, terms: Terms) -> list[Choice]:
    if compare is None:
        return default_clips(terms.policy, may_adapt=terms.noise == "gaussian")
    choices: list[Any] = list(compare) if isinstance(compare, list | tuple) else [compare]
    for choice in choices:
        if not isinstance(choice, Real | ClipPolicy) and not (isinstance(choice, str) and choice in POLICIES):
            raise SettingError(
                f"A federated study compares clipping norms and policies, but compare has {choice!r:.80}."
            )
    return choices


def _can_be_probed(terms: Terms, units: int) -> bool:
    """Return whether probes apply. They measure L2 norms against one clipping norm that all the clients have."""
    own_clip_norms = terms.protect == "record" and isinstance(terms.policy, AdaptiveClip)
    return units >= MIN_UNITS and terms.noise == "gaussian" and not own_clip_norms


def _probe_target(run: SimulatedFederation, setup: RunSetup) -> ProbeTarget:
    if run.terms.protect == "client":
        return ClientUpdates(run, setup.task)
    held = optimizer_filter(run.server_optimizer)
    return UnitGradients(run.model, setup.task.loss, setup.settings.population(setup.task), None, held)


def _probed_plan(terms: Terms) -> Plan:
    """Return the plan that probes assume. Clients that noise their own updates take turns, in cohorts of one size."""
    turns = terms.protect == "client" and not terms.trusts_server
    return replace(terms.central_plan, steps=terms.rounds, sampling="fixed" if turns else "poisson")


def _rounds(run: SimulatedFederation) -> Iterator[None]:
    for finished in run.training:
        if run.terms.trusts_server:
            check_gradients(finished.internal["non_finite"], finished.internal["batch_size"])
        yield
