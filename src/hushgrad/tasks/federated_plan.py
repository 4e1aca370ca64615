"""The plan of a task's federated run: its terms and optimizers, with defaults that follow from the task's recipe."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from hushgrad import checks
from hushgrad.accounting import Ledger, Reserve
from hushgrad.accounting.ledger import as_ledger
from hushgrad.aliases import FilePath, StateDict
from hushgrad.errors import SettingError
from hushgrad.feasibility import Assessment
from hushgrad.federated.aggregators import Aggregator
from hushgrad.federated.clients import OptimizerFactory
from hushgrad.federated.faults import Faults
from hushgrad.federated.feasibility import assess_federation
from hushgrad.federated.local import LocalTraining
from hushgrad.federated.terms import (
    DEFAULT_CLIENT_RATES,
    DEFAULT_CLIPS,
    FederationSettings,
    Terms,
    TrafficAllowance,
    silo_batch_size,
)
from hushgrad.federated.tolerance import Tolerance
from hushgrad.federated.trust import TrustModel, resolve_terms, trust_model
from hushgrad.gradients.bounds import ClipPolicy, as_policy
from hushgrad.tasks.adam import AdamRecipe
from hushgrad.tasks.fitting import applied
from hushgrad.tasks.optimizers import clip_for_learning_rate, linear_decay, override
from hushgrad.tasks.partition import class_count
from hushgrad.tasks.plan import check_finishing_reserve
from hushgrad.tasks.preprocessing import FittedPreprocessor, reserves_for
from hushgrad.tasks.recipes import Recipe
from hushgrad.tasks.settings import Settings, usable_device
from hushgrad.tasks.table_predictions import is_plain_table
from hushgrad.tasks.task import Task
from hushgrad.training.sgd import SGD, is_plain_sgd

_DEFAULT_TRUST = {"client": "central", "record": "local"}
_CLIENT_STEPS = 2
_CLIENT_BATCH_SIZE = 10
# Silos take a fraction of the steps that a recipe was tuned for, so each may be longer, and drift further.
_SILO_PACE = 3.0
_SILO_DRIFT = 1.6
# With one step a round they take fewest of all. Nesterov's momentum keeps longer steps stable, up to `_MAX_STEP`
# clipping norms. Beyond that they overshoot, and a table's probabilities come out too sure.
_SINGLE_STEP_PACE = 6.0
_MAX_STEP = 5.0
# Silos that take few rounds draw larger batches, so as to pass over their data this often, or half as often as the
# recipe does if that is less.
_MIN_SILO_EPOCHS = 12
# In so few rounds a table's usual momentum has no time to settle, and its weights are best kept a little stiller.
_FEW_ROUNDS = 75
_MOMENTUM_IN_FEW_ROUNDS = 0.8
_DRIFT_IN_FEW_ROUNDS = 0.8


@dataclass(frozen=True, kw_only=True)
class FederatedSettings:
    """The settings of a task's federated run. What is None comes from the task and its recipe.

    Most are the arguments of `FederatedTraining`, or the fields of `Settings`, that have the same name. These are not:

    Attributes:
        clients: The number of clients, as `hg.partition` takes it.
        trust: By default "central" for clients and "local" for records.
        partition: The scheme of `hg.partition`.
        column: Each example's value, for the scheme "column".
        traffic: By default 30 megabytes, where it applies.
        learning_rate: The server's, at the first round.
        client_learning_rate: That of a client's steps.
        local_epochs: A client's passes over its data in a round.
        local_steps: A client's steps in a round: by default 2, or 1 in a silo.
        batch_size: The batch of a client's step: by default 10, or in a silo what suits the silos' sizes.
        tolerate_corrupt: The fraction `corrupt` of `hg.Tolerance`.
        tolerate_dropout: The fraction `dropout` of `hg.Tolerance`.
        faulty: The number of Byzantine clients to simulate.
        fault: What they do, as in `hg.Faults`. By default "sign-flip".
        dropout: The probability that a client misses a round.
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
    traffic: float | None = None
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
    secure_sum: bool | int | str = False
    tolerate_corrupt: float | None = None
    tolerate_dropout: float | None = None
    faulty: int | None = None
    fault: str | None = None
    dropout: float = 0.0
    moving_average: float | None = None
    ledger: Ledger | FilePath | None = None
    init_from: FilePath | None = None
    device: str | None = None
    insecure_seed: int | None = None

    @property
    def central(self) -> Settings:
        """The settings that central training has too. Its `batch_size` is a client's, and its rate the server's."""
        return Settings(**{f.name: getattr(self, f.name) for f in fields(Settings) if f.name in vars(self)})

    def federation(self, recipe: Recipe, silo_sizes: Sequence[int] | None) -> FederationSettings:
        """Return the settings that decide the run's privacy, completed from the recipe and the ledger."""
        adjacency = self.adjacency
        local = self._local_training(silo_sizes)
        clip = self.central.policy(replace(recipe, clip=_default_clip(self.protect, recipe)))
        if self.ledger is not None and adjacency is None:
            adjacency = as_ledger(self.ledger).adjacency
        return FederationSettings(
            protect=self.protect,
            trust=self.trust or _DEFAULT_TRUST[self.protect],
            epsilon=self.epsilon,
            noise_multiplier=self.noise_multiplier,
            delta=self.delta,
            rounds=self.rounds,
            cohort_size=self.cohort_size,
            clip=clip,
            local=local,
            noise=self.noise,
            participations=self.participations,
            weight_cap=self.weight_cap,
            sites_per_person=self.sites_per_person,
            dataset_size=self.dataset_size,
            adjacency=adjacency,
            tolerance=tolerance_of(self.tolerate_corrupt, self.tolerate_dropout),
            secure_sum=self.secure_sum,
        )

    def faults(self, task: Task) -> Faults:
        """Return the faults to simulate. Those of a raw task are good only for checking the settings."""
        kind = "sign-flip" if self.faulty and self.fault is None else self.fault
        classes = None
        if kind == "label-flip":
            classes = 2 if task.state == "raw" else class_count(task)
        return Faults(kind, clients=self.faulty or 0, dropout=self.dropout, classes=classes)

    def _local_training(self, silo_sizes: Sequence[int] | None) -> LocalTraining:
        """Return a client's steps in a round. The size of a protected client is private, so no default follows it."""
        in_silos = self.protect == "record"
        batch_size = self.batch_size or (silo_batch_size(silo_sizes or ()) if in_silos else _CLIENT_BATCH_SIZE)
        steps = self.local_steps or None
        if steps is None and not self.local_epochs:
            steps = 1 if in_silos else _CLIENT_STEPS
        return LocalTraining(epochs=self.local_epochs, steps=steps, batch_size=batch_size)


class ResolvedFederation:
    """A federation's calibrated terms, and the optimizers that will follow them. No record goes into it.

    Args:
        task: What to train. If it is still raw, the terms are final and the model is a placeholder.
        settings: What the user asked for.
        model: A new model of the task.
        optimizer: The task's optimizer for that model.
        size: The number of clients.
        silo_sizes: At record level, the number of units in each silo.
        terms: The terms, if they are resolved already, as they are once the task has been preprocessed.
        reserves: Each plan's reserves, if they are calibrated already, as a manifest's are. They come on top of the
            noise that `settings` gives.

    Attributes:
        terms: The plan of the run, under its trust model.
        client_optimizer: Makes a client's optimizer from parameters.
        server_optimizer: Steps the model along each round's mean update.
        scheduler: The recipe's decay of the server's rate, if it has one.
    """

    client_optimizer: OptimizerFactory

    def __init__(
        self,
        task: Task,
        settings: FederatedSettings,
        model: nn.Module,
        optimizer: Optimizer,
        size: int,
        silo_sizes: Sequence[int] | None,
        terms: TrustModel | None = None,
        reserves: Sequence[Sequence[Reserve]] | None = None,
    ) -> None:
        self.task = task
        self.settings = settings
        self.model = model
        recipe = task.recipe
        traffic = TrafficAllowance.for_model(model, settings.traffic)
        federation = replace(
            _with_enough_epochs(settings, task, silo_sizes).federation(recipe, silo_sizes), traffic=traffic
        )
        if terms is None:
            terms = resolve_terms(federation, size, silo_sizes or ())
            terms = terms.with_reserves(reserves) if reserves else _with_room_for_queries(terms, task, settings)
        check_finishing_reserve(task, terms.reserves)
        # Preprocessing may change the recipe's clipping norm, on which no cost depends.
        self.terms = replace(terms, policy=as_policy(federation.clip))
        self.terms.check_client_optimizer(settings.client_learning_rate)
        if self.terms.rounds <= _FEW_ROUNDS and _takes_single_steps(self.terms) and is_plain_table(task.description):
            recipe = _for_few_rounds(recipe)

        is_tuned = is_plain_sgd(optimizer) and recipe.learning_rate is not None
        if is_tuned or isinstance(recipe, AdamRecipe) or _takes_single_steps(self.terms):
            # An update is much like a gradient, so the task's optimizer and recipe serve the server.
            client_rate = settings.client_learning_rate or DEFAULT_CLIENT_RATES[settings.protect]
            self.client_optimizer = partial(SGD, lr=client_rate)
            self.server_optimizer = optimizer
            override(optimizer, "lr", _server_rate(self.terms, recipe, client_rate))
            override(optimizer, "momentum", recipe.momentum)
            if is_tuned and recipe.momentum and recipe.drift and _takes_single_steps(self.terms):
                override(optimizer, "nesterov", True)
        else:
            self.client_optimizer = partial(_own_optimizer, task, settings.client_learning_rate or recipe.learning_rate)
            self.server_optimizer = SGD(model.parameters(), lr=1.0)
        if settings.learning_rate is not None:
            override(self.server_optimizer, "lr", checks.positive("learning_rate", settings.learning_rate))
        self.scheduler = linear_decay(self.server_optimizer, recipe, self.terms.rounds)

    def feasibility(self) -> Assessment:
        """Return whether the run is likely to learn, without building it."""
        trained = {name: weights for name, weights in self.model.named_parameters() if weights.requires_grad}
        decays = self.scheduler is not None
        return assess_federation(
            self.terms, trained, self.client_optimizer, self.server_optimizer, decays=decays, model=self.model
        )


def resolve_for_sites(
    task: Task,
    settings: FederatedSettings,
    size: int,
    silo_sizes: Sequence[int] | None = None,
    reserves: Sequence[Sequence[Reserve]] | None = None,
) -> ResolvedFederation:
    """Return a new model and its terms for `size` sites that hold their own data. The task's data is not read."""
    check_settings(settings)
    model, optimizer = new_model(task, settings)
    return ResolvedFederation(task, settings, model, optimizer, size, silo_sizes, reserves=reserves)


def preprocessed_task(task: Task, learned: StateDict, reserves: tuple[Reserve, ...]) -> Task:
    """Return the raw `task` as its preprocessing encodes it, given what that has `learned` with `reserves`."""
    record = FittedPreprocessor(learned, reserves, {"the kind of run": "federated"})
    return replace(applied(task, learned), fitted=record)


def tolerance_of(corrupt: float | None, dropout: float | None) -> Tolerance | None:
    """Return the tolerance for these fractions, where None takes the default, or None if neither is given."""
    given = {name: value for name, value in (("corrupt", corrupt), ("dropout", dropout)) if value is not None}
    return Tolerance(**given) if given else None


def _with_room_for_queries(terms: TrustModel, task: Task, settings: FederatedSettings) -> TrustModel:
    """Return `terms` with the reserves that the task's queries need, which follow from public figures alone."""
    # A run that starts from an earlier release takes over its encoding too.
    preprocessing = task.preprocessing if settings.init_from is None else None
    if preprocessing is None and task.finishing is None:
        return terms
    noise_std = terms.query_noise(terms.whole_multipliers()).in_answer(terms.query_members)
    max_failure = 1.0
    if settings.ledger is not None:
        max_failure = as_ledger(settings.ledger).most_failure(terms.epsilon_after(terms.rounds))
    return terms.making_room_for(reserves_for(preprocessing, task.finishing, terms.unit_count, noise_std, max_failure))


def check_settings(settings: FederatedSettings) -> None:
    """Refuse a kind of federation that does not exist, before any slow work."""
    protect = checks.choice("protect", settings.protect, _DEFAULT_TRUST)
    trust_model(protect, settings.trust or _DEFAULT_TRUST[protect], 1)
    if protect == "client" and (settings.combine or settings.cap):
        raise SettingError("combine and cap are for protect 'record'. A client's examples all go into one update.")


def new_model(task: Task, settings: FederatedSettings) -> tuple[nn.Module, Optimizer]:
    """Return a new model of `task` and its optimizer, on the device and with any seed of `settings`."""
    settings.central.seed_torch()
    return task.build(usable_device(settings.device))


def _default_clip(protect: str, recipe: Recipe) -> float:
    """A recipe's clipping norm is for gradients, which silos clip. A protected client clips its whole update."""
    return recipe.clip if protect == "record" else DEFAULT_CLIPS[protect]


def _with_enough_epochs(settings: FederatedSettings, task: Task, silo_sizes: Sequence[int] | None) -> FederatedSettings:
    """Return `settings` with a larger batch, if few rounds of the default one would leave the silos' data little used.

    A run without queries keeps the default, since a manifest or a checkpoint of one may have been charged for that.
    """
    is_left_open = not (settings.batch_size or settings.local_steps or settings.local_epochs)
    if not (is_left_open and task.asks_queries and task.recipe.epochs and settings.rounds and silo_sizes):
        return settings
    epochs = min(_MIN_SILO_EPOCHS, task.recipe.epochs / 2)
    needed = math.ceil(epochs * sum(silo_sizes) / len(silo_sizes) / checks.count("rounds", settings.rounds))
    return replace(settings, batch_size=max(silo_batch_size(silo_sizes), needed))


def _for_few_rounds(recipe: Recipe) -> Recipe:
    if not (recipe.momentum and recipe.drift):
        return recipe
    momentum = min(recipe.momentum, _MOMENTUM_IN_FEW_ROUNDS)
    return replace(recipe, momentum=momentum, drift=_DRIFT_IN_FEW_ROUNDS * recipe.drift)


def _takes_single_steps(terms: Terms) -> bool:
    return terms.protect == "record" and terms.local.steps == 1


def _server_rate(terms: Terms, recipe: Recipe, client_rate: float) -> float | None:
    """Return the recipe's rate for a central run with as much noise, over the length of an update in gradients."""
    clip = clip_for_learning_rate(terms.policy, _default_clip(terms.protect, recipe))
    if isinstance(recipe, AdamRecipe):
        return recipe.learning_rate_for(terms.central_plan, clip)
    if terms.protect == "client":
        rate = recipe.learning_rate_for(terms.central_plan, recipe.clip)
        length = clip / recipe.clip
    else:
        if recipe.learning_rate and recipe.drift:
            fastest = min(_SINGLE_STEP_PACE, _MAX_STEP / (recipe.learning_rate * recipe.clip))
            pace = max(_SILO_PACE, fastest) if _takes_single_steps(terms) else _SILO_PACE
            recipe = replace(recipe, learning_rate=pace * recipe.learning_rate, drift=_SILO_DRIFT * recipe.drift)
        rate = recipe.learning_rate_for(terms.central_plan, clip)
        length = client_rate
    return None if rate is None else rate / length


def _own_optimizer(task: Task, rate: float | None, parameters: Iterable[nn.Parameter]) -> Optimizer:
    optimizer = task.optimizer(iter(parameters))
    override(optimizer, "lr", rate)
    override(optimizer, "momentum", task.recipe.momentum)
    return optimizer
