"""Federated training of a task: its data dealt to simulated clients, and defaults that follow from its recipe."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from hushgrad import checks
from hushgrad.accounting import Ledger
from hushgrad.accounting.ledger import as_ledger
from hushgrad.errors import SettingError
from hushgrad.federated.aggregators import Aggregator
from hushgrad.federated.clients import OptimizerFactory
from hushgrad.federated.faults import Faults
from hushgrad.federated.local import LocalTraining
from hushgrad.federated.terms import DEFAULT_CLIENT_RATES, DEFAULT_CLIPS, FederationSettings, Terms, silo_batch_size
from hushgrad.federated.tolerance import Tolerance
from hushgrad.federated.training import FederatedTraining
from hushgrad.federated.trust import TrustModel, resolve_terms, trust_model
from hushgrad.gradients.bounds import ClipPolicy
from hushgrad.tasks.folder import CHECKPOINT, Outcome, RunFolder
from hushgrad.tasks.partition import Partition, class_count, partition
from hushgrad.tasks.recipes import Recipe
from hushgrad.tasks.request import Request, given_settings
from hushgrad.tasks.run import check_resumed_rate, override, usable_device, usual_threshold
from hushgrad.tasks.settings import Settings
from hushgrad.tasks.settling import check_borrowed, for_federation
from hushgrad.tasks.splits import on_same_split
from hushgrad.tasks.task import Task
from hushgrad.training import Checkpoints

_USUAL_TRUST = {"client": "central", "record": "local"}
_CLIENT_STEPS, _CLIENT_BATCH = 2, 10
# Silos take a fraction of the steps that a recipe was tuned for, so each may be longer, and drift further.
_SILO_PACE, _SILO_DRIFT = 3.0, 1.6
# With one step a round they take fewest of all. Nesterov's momentum keeps longer steps stable, up to this many
# thresholds. Beyond that they overshoot, and a table's probabilities come out too sure.
_SINGLE_STEP_PACE, _LONGEST_STEP = 6.0, 5.0


@dataclass(frozen=True, kw_only=True)
class FederatedSettings:
    """As for `FederatedTraining` and `Settings`. What is None comes from the task and its recipe.

    Attributes:
        clients, partition, column: as `hg.partition` takes them.
        trust: by default "central" for clients and "local" for records.
        learning_rate: the server's, at the first round.
        local_epochs, local_steps, batch_size: as in `hg.LocalTraining`.
        tolerate_corrupt, tolerate_dropout: the shares of `hg.Tolerance`.
        faulty, fault, dropout: how many clients are faulty, the kind of their fault, and the chance of dropping out.
    """

    protect: str
    clients: int | None = None
    trust: str | None = None
    partition: str = "iid"
    column: Any = field(default=None, repr=False)
    epsilon: Any = None
    noise_multiplier: Any = None
    delta: float | None = None
    rounds: int | None = None
    cohort_size: int | None = None
    clip: float | ClipPolicy | None = None
    clipping: str | None = None
    learning_rate: float | None = None
    client_learning_rate: float | None = None
    local_epochs: int | None = None
    local_steps: int | None = None
    batch_size: int | None = None
    aggregator: str | Aggregator = "mean"
    noise: str = "gaussian"
    participations: Any = None
    weight_cap: int | None = None
    sites_per_person: int = 1
    dataset_size: int | None = None
    adjacency: str | None = None
    combine: str | None = None
    cap: int | None = None
    secure_sum: bool | int = False
    tolerate_corrupt: float | None = None
    tolerate_dropout: float | None = None
    faulty: int | None = None
    fault: str | None = None
    dropout: float = 0.0
    moving_average: float | None = None
    ledger: Ledger | str | os.PathLike[str] | None = None
    init_from: str | os.PathLike[str] | None = None
    device: str | None = None
    insecure_seed: int | None = None

    @property
    def central(self) -> Settings:
        """Those of the settings that central training has too."""
        return Settings(**{f.name: getattr(self, f.name) for f in fields(Settings) if f.name in vars(self)})

    @property
    def tolerance(self) -> Tolerance | None:
        return tolerance_of(self.tolerate_corrupt, self.tolerate_dropout)

    def faults(self, task: Task) -> Faults:
        kind = "sign-flip" if self.faulty and self.fault is None else self.fault
        classes = class_count(task) if kind == "label-flip" else None
        return Faults(kind, clients=self.faulty or 0, dropout=self.dropout, classes=classes)


@dataclass(frozen=True)
class Agreed:
    """A run's parts before it is built. `agreed` holds the arguments that gave `terms`."""

    model: nn.Module
    terms: TrustModel
    client_optimizer: OptimizerFactory
    server_optimizer: Optimizer
    scheduler: LambdaLR | None
    agreed: dict[str, Any]


@dataclass(frozen=True)
class Configured(Agreed):
    clients: Partition


@dataclass(frozen=True)
class Prepared(Configured):
    training: FederatedTraining


def tolerance_of(corrupt: float | None, dropout: float | None) -> Tolerance | None:
    """A share that is None has its default."""
    given = {name: share for name, share in (("corrupt", corrupt), ("dropout", dropout)) if share is not None}
    return Tolerance(**given) if given else None


def configure(task: Task, settings: FederatedSettings) -> Configured:
    """A new model, its clients and their terms."""
    task = _checked(task, settings)
    settings.central.seed_torch()
    built = task.build(usable_device(settings.device))
    clients = partition(
        replace(task, units=settings.central.units(task)),
        settings.clients,
        settings.partition,
        column=settings.column,
        sites=settings.sites_per_person,
    )
    sizes = clients.sizes.tolist() if settings.protect == "record" else None
    return Configured(**vars(_agreed(task, settings, built, len(clients), sizes)), clients=clients)


def agree(task: Task, settings: FederatedSettings, size: int, silo_sizes: Sequence[int] | None = None) -> Agreed:
    """A new model and its terms for `size` clients, from public things alone: the task's data is not read."""
    if _checked(task, settings) is not task:
        raise SettingError("The task is still to be preprocessed. Pass it through for_federation first.")
    settings.central.seed_torch()
    return _agreed(task, settings, task.build(usable_device(settings.device)), size, silo_sizes)


def _checked(task: Task, settings: FederatedSettings) -> Task:
    """The task as a federation takes it. That can be slow, so what the settings alone rule out is refused first."""
    protect = checks.choice("protect", settings.protect, _USUAL_TRUST)
    trust_model(protect, settings.trust or _USUAL_TRUST[protect], 1)
    if protect == "client" and (settings.combine or settings.cap):
        raise SettingError("combine and cap are for protect 'record'. A client's examples all go into one update.")
    check_borrowed(task, settings.init_from)
    return for_federation(task)


def _agreed(
    task: Task,
    settings: FederatedSettings,
    built: tuple[nn.Module, Optimizer],
    size: int,
    silo_sizes: Sequence[int] | None,
) -> Agreed:
    (model, own), protect, central, recipe = built, settings.protect, settings.central, task.recipe
    trust = settings.trust or _USUAL_TRUST[protect]
    usual_clip = recipe.clip if protect == "record" else DEFAULT_CLIPS[protect]
    shared = "epsilon noise_multiplier delta rounds cohort_size noise participations weight_cap sites_per_person"
    agreed = {name: getattr(settings, name) for name in (*shared.split(), "dataset_size", "adjacency", "tolerance")}
    agreed["secure_sum"] = settings.secure_sum
    agreed |= {"protect": protect, "trust": trust, "local": _local(settings, silo_sizes)}
    agreed["clip"] = central.policy(replace(recipe, clip=usual_clip))
    if (ledger := settings.ledger) is not None and settings.adjacency is None:
        agreed["adjacency"] = as_ledger(ledger).adjacency
    terms = resolve_terms(FederationSettings(**agreed), size, silo_sizes or ())
    terms.check_client_optimizer(settings.client_learning_rate)

    tuned = type(own) is SGD and recipe.learning_rate is not None
    factory: OptimizerFactory
    if tuned or _single_steps(terms):
        # An update is much like a gradient, so the task's optimizer and recipe serve the server.
        client_rate = settings.client_learning_rate or DEFAULT_CLIENT_RATES[protect]
        factory, server = partial(SGD, lr=client_rate), own
        override(server, "lr", _server_rate(terms, recipe, usual_clip, client_rate))
        override(server, "momentum", recipe.momentum)
        if tuned and recipe.momentum and recipe.drift and _single_steps(terms):
            override(server, "nesterov", True)
    else:
        factory = partial(_own_optimizer, task, settings.client_learning_rate or recipe.learning_rate)
        server = SGD(model.parameters(), lr=1.0)
    if settings.learning_rate is not None:
        override(server, "lr", checks.positive("learning_rate", settings.learning_rate))
    decay = LambdaLR(server, lambda index: 1 - index / terms.rounds) if recipe.schedule == "linear" else None
    return Agreed(model, terms, factory, server, decay, agreed)


def prepare(task: Task, settings: FederatedSettings, checkpoints: Checkpoints | None = None) -> Prepared:
    """The same, with its run."""
    task = _checked(task, settings)
    parts, provenance = configure(task, settings), task.provenance
    if settings.clip is not None:
        provenance = replace(provenance, threshold_choice="fixed before training: chosen by the user")
    whole = parts.clients.unit
    dealt = f"the rule that dealt the data, one {whole} at a time, to simulated clients: {parts.clients.describe()}"
    not_covered = (*provenance.not_covered, *parts.clients.not_covered)
    training = FederatedTraining(
        parts.model,
        parts.clients,
        task.loss,
        **parts.agreed,
        client_optimizer=None if parts.terms.pooled else parts.client_optimizer,
        server_optimizer=parts.server_optimizer,
        scheduler=parts.scheduler,
        units=parts.clients.units if settings.protect == "record" else None,
        aggregator=settings.aggregator,
        faults=settings.faults(task),
        moving_average=settings.moving_average,
        ledger=settings.ledger,
        init_from=settings.init_from,
        checkpoints=checkpoints,
        provenance=replace(provenance, public=(*provenance.public, dealt), not_covered=not_covered),
        insecure_seed=settings.insecure_seed,
    )
    check_resumed_rate(parts.server_optimizer, settings.learning_rate)
    return Prepared(**vars(parts), training=training)


def federate_task(
    task: Task,
    settings: FederatedSettings,
    out: Path,
    *,
    overwrite: bool = False,
    resume: bool = False,
    force: bool = False,
    progress: bool = True,
) -> Outcome:
    """As `train_task`, across a federation."""
    task = _checked(task, settings)
    folder = RunFolder(out, overwrite, resume, Request("federate", task, settings.central, given_settings(settings)))
    saved = out / CHECKPOINT
    task = on_same_split(task, saved if resume and saved.exists() else None, settings.init_from)
    return folder.train(task, partial(prepare, task, settings), force=force, progress=progress)


def _local(settings: FederatedSettings, silo_sizes: Sequence[int] | None) -> LocalTraining:
    """The size of a protected client is private, so no default follows it."""
    silos = settings.protect == "record"
    batch_size = settings.batch_size or (silo_batch_size(silo_sizes or ()) if silos else _CLIENT_BATCH)
    usual_steps = None if settings.local_epochs else 1 if silos else _CLIENT_STEPS
    return LocalTraining(epochs=settings.local_epochs, steps=settings.local_steps or usual_steps, batch_size=batch_size)


def _single_steps(terms: Terms) -> bool:
    return terms.protect == "record" and terms.local.steps == 1


def _server_rate(terms: Terms, recipe: Recipe, usual_clip: float, client_rate: float) -> float | None:
    """The recipe's rate for a central run with as much noise, over the length of an update in gradients."""
    threshold = usual_threshold(terms.policy, usual_clip)
    if terms.protect == "client":
        rate, length = recipe.learning_rate_for(terms.central_plan, recipe.clip), threshold / recipe.clip
    else:
        if recipe.learning_rate and recipe.drift:
            fastest = min(_SINGLE_STEP_PACE, _LONGEST_STEP / (recipe.learning_rate * recipe.clip))
            pace = max(_SILO_PACE, fastest) if _single_steps(terms) else _SILO_PACE
            recipe = replace(recipe, learning_rate=pace * recipe.learning_rate, drift=_SILO_DRIFT * recipe.drift)
        rate, length = recipe.learning_rate_for(terms.central_plan, threshold), client_rate
    return rate and rate / length


def _own_optimizer(task: Task, rate: float | None, parameters: Any) -> Optimizer:
    optimizer = task.optimizer(iter(parameters))
    override(optimizer, "lr", rate)
    override(optimizer, "momentum", task.recipe.momentum)
    return optimizer
