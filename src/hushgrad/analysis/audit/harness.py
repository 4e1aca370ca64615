"""The audit's harness: it trains the user's set-up on any units through the real code, and shows what the optimizer
gets.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from hushgrad.accounting import Plan
from hushgrad.analysis.audit.units import AuditRecords, LabelField, UnitSet, audit_loss
from hushgrad.analysis.experiments.input_checks import refuse_shared_weights
from hushgrad.analysis.experiments.internals import DrawDetector, count_fraction, diagnostics_fraction, seeded
from hushgrad.analysis.experiments.runs import learning_rate_of
from hushgrad.data.records import Records, as_records
from hushgrad.errors import DataError, ModelError, SettingError
from hushgrad.evaluation.exact import class_predictions, score_examples
from hushgrad.federated.training import FederatedOptions, FederatedTraining
from hushgrad.federated.trust import resolve_terms
from hushgrad.gradients.bounds import ClipPolicy
from hushgrad.gradients.passes import Loss
from hushgrad.mechanism import AdaptiveClip
from hushgrad.tasks import Settings, Task
from hushgrad.tasks.federation import FederatedSettings, SimulatedFederation
from hushgrad.tasks.federation import prepare as prepare_federation
from hushgrad.tasks.pipeline import prepare
from hushgrad.training.run import Run

_FINITE_RECORDS = 8
_MAX_TRIED = 1000

NO_NOISE = 1e-100

MIN_UNITS = 16

# Cells of the matrix that no canary uses, where the optimizer is handed nothing but noise.
SPARE_CELLS = 1024

# A canary's gradient is this many clipping norms long, so that only the clipping keeps it from standing out.
_STRENGTH = 1000

_EXAMPLES_PER_UNIT = 3
_MAX_EXAMPLES_PER_CLIENT = 64


class FiniteRecords(NamedTuple):
    """A few of the task's records whose gradient is finite, found by ordinary autograd, outside the audited code."""

    rows: list[int]
    """Their indices, from the shortest gradient to the longest."""
    random: bool
    """Whether reading or scoring them drew from a generator, as dropout and augmentation do."""


@torch.enable_grad()
def _find_finite_records(model: nn.Module, loss: Loss, records: Records, random: np.random.Generator) -> FiniteRecords:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    device = trained[0].device
    detector = DrawDetector.for_model(model, loss, records, device)
    lengths = {}
    tried = random.choice(len(records), min(len(records), _MAX_TRIED), replace=False).tolist()
    for row in tried:
        (group,) = records.groups(torch.tensor([row]))
        value = loss(model, group.batch(device)).sum()
        parts = torch.autograd.grad(value, trained, allow_unused=True) if value.requires_grad else ()
        length = math.hypot(*(part.to_dense().float().norm().item() for part in parts if part is not None))
        if value.isfinite() and math.isfinite(length):
            lengths[row] = length
        if len(lengths) == _FINITE_RECORDS:
            break
    if not lengths:
        raise DataError(
            f"An audit needs a record whose loss and gradient are finite, but none of the {len(tried):,} that it tried "
            "has them. Look for missing values in the data."
        )
    return FiniteRecords(sorted(lengths, key=lengths.__getitem__), detector.drew())


@dataclass(frozen=True)
class AuditRun:
    """A run before its first step. `clip` returns the clipping policy of the coming step."""

    model: nn.Module
    optimizer: Optimizer
    training: Run
    clip: Callable[[], ClipPolicy]
    expected_batch_size: int
    batch_sizes: list[int] = field(default_factory=list, init=False)
    """The realised size of each batch that `Harness.watch` has seen."""


class Harness(ABC):
    """The user's set-up, with a matrix added to the model for the canaries' gradients.

    Attributes:
        own_units: The task's own units.
        nonempty: The indices of those that have data.
        strength: The length of a canary's gradient.
        canary_size: The number of examples in a canary's unit.
        matrix: The name of the parameter that canaries' gradients fall on.
        guarantee: What a real run would have. It is not void, so it must not leave the audit as it is.
        discards: Whether a step whose gradients are nearly all below the clipping norm is thrown away.
        rounding: The largest machine epsilon among the trained parameters' types.
        spare_random: A generator for choices that must not affect the canaries.
    """

    own_units: UnitSet
    canary_size: int

    def __init__(
        self,
        task: Task,
        settings: Settings | FederatedSettings,
        plan: Plan,
        policy: ClipPolicy,
        own: AuditRun,
        canaries: int,
    ) -> None:
        nonempty = np.flatnonzero(self.own_units.sizes)
        if len(nonempty) < MIN_UNITS:
            raise DataError(f"An audit needs at least {MIN_UNITS} units with data, but there are {len(nonempty)}.")
        refuse_shared_weights(own.model, task.build()[0])
        self.task = task
        self.plan = plan
        self.policy = policy
        self.nonempty = nonempty
        self.device: str | None = settings.device
        self.records = as_records(task.data)
        self.guarantee = replace(own.training.guarantee, void=None, run_id=None)
        self.discards = isinstance(policy, AdaptiveClip) and not policy.normalise
        self.strength = _STRENGTH * policy.sensitivity
        self.random = np.random.default_rng(settings.insecure_seed)
        (self.spare_random,) = self.random.spawn(1)
        self.is_seeded = settings.insecure_seed is not None
        self._global_seed = int(self.spare_random.integers(2**62))
        self.finite_records = _find_finite_records(own.model, task.loss, self.records, self.spare_random)
        self.labels = _label_field(task, own.model, self.records)
        self._side = math.isqrt(canaries + SPARE_CELLS - 1) + 1
        # A recipe lowers its rate for the noise, and a run without noise must not train at another.
        rate = learning_rate_of(own.optimizer) if task.recipe.drift else settings.learning_rate
        self._settings = replace(settings, epsilon=None, learning_rate=rate, adjacency=plan.adjacency)

        held = {id(parameter) for group in own.optimizer.param_groups for parameter in group["params"]}
        trained = [name for name, p in own.model.named_parameters() if p.requires_grad and id(p) in held]
        # Beside a trained parameter, the matrix joins a layer that has a bound and makes no new one.
        self._host = own.model.get_parameter(trained[0]).detach()
        self.rounding = max(torch.finfo(own.model.get_parameter(name).dtype).eps for name in trained)
        self.matrix = "".join(trained[0].rpartition(".")[:2]) + "audit_canaries"
        try:
            policy.bound([*trained, self.matrix])
        except SettingError as error:
            raise SettingError(
                f"An audit adds a parameter beside {trained[0]!r}, and the per-layer bounds have none for it. "
                "Give a bound to that parameter's module instead."
            ) from error
        self._audit_task = replace(task, model=self._model, loss=partial(audit_loss, task.loss, self.matrix), test=None)

    def seed(self) -> int | None:
        """Return a seed for a new run, or None if the audit is unseeded: runs then draw their keys as real ones do."""
        return int(self.random.integers(2**62)) if self.is_seeded else None

    def same_global_state(self) -> AbstractContextManager[None]:
        """Return a context in which the global generators always start from the same state.

        As in two scripts that seed PyTorch, a key that is wrongly drawn from there then comes again.
        """
        return seeded(Settings(insecure_seed=self._global_seed, device=self.device))

    def gradient_canaries(self, cells: np.ndarray, strengths: ArrayLike, size: int | None = None) -> UnitSet:
        """Return a canary for each of the matrix's `cells`, with a gradient of the given strength on it.

        Its input has a finite gradient, since zero times any other would void its own.
        """
        rows = np.full(len(cells), self.finite_records.rows[0])
        return UnitSet.copies(rows, self.canary_size if size is None else size, cells, strengths)

    def start(
        self,
        unit_set: UnitSet,
        seed: int | None,
        *,
        noise: bool = True,
        single_step: tuple[int, int] | None = None,
        one_local_step: bool = False,
    ) -> AuditRun:
        """Return a run on `unit_set` at the user's own sampling rate, steps and noise.

        Args:
            noise: If False, the noise is too small to show.
            single_step: A population size and a batch size, at which to take one step instead.
            one_local_step: Limit each client of a federation to one local step.
        """
        plan = self.plan
        if single_step is None:
            size = plan.size
            batch_size = plan.batch_size
            steps = plan.steps
        else:
            size, batch_size = single_step
            steps = 1
        settings = replace(
            self._settings,
            noise_multiplier=plan.noise_multiplier if noise else NO_NOISE,
            delta=plan.delta if single_step is None else None,
            dataset_size=size,
            insecure_seed=seed,
        )
        if isinstance(settings, Settings):
            settings = replace(settings, noise=plan.correlation or "gaussian")
        if one_local_step and isinstance(settings, FederatedSettings):
            settings = replace(settings, local_epochs=None, local_steps=1)
        with nullcontext() if seed is None else seeded(Settings(insecure_seed=seed, device=self.device)):
            return self._start(unit_set, settings, batch_size, steps, single_step is not None)

    def watch(self, run: AuditRun) -> Iterator[dict[str, Tensor]]:
        """Take the run's steps, and yield for each the noised sum that the optimizer was handed, in clipping norms."""
        handed: dict[str, Tensor] = {}
        parameters = dict(run.model.named_parameters())

        def look(*_: object) -> None:
            handed.update({name: p.grad.to_dense().clone() for name, p in parameters.items() if p.grad is not None})
            # A fault that lets NaN through must fail its check, and not end the audit as a run that diverged.
            for parameter in parameters.values():
                if parameter.grad is not None:
                    parameter.grad.nan_to_num_(0.0, 0.0, 0.0)

        run.optimizer.register_step_pre_hook(look)
        normalised = isinstance(self.policy, AdaptiveClip) and self.policy.normalise
        batch_size = run.expected_batch_size
        clip_norm = run.clip().sensitivity
        for step in run.training:
            if self.matrix not in handed:
                raise ModelError(
                    "An audit adds a parameter to the model, but the task's optimizer did not take it. "
                    "Build the optimizer from all the parameters that it is given, and freeze those it must leave."
                )
            run.batch_sizes.append(step.internal["batch_size"])
            # At zero, weight decay and penalties in the loss put no gradient on the matrix.
            parameters[self.matrix].detach().zero_()
            scale = batch_size / (1 if normalised else clip_norm)
            yield {name: values.cpu().double().flatten() * scale for name, values in handed.items()}
            handed.clear()
            clip_norm = run.clip().sensitivity

    def noise_stds(self, names: list[str], step: int) -> dict[str, float]:
        """Return the stated standard deviation of the noise on each parameter, in clipping norms."""
        plan = self.plan
        policy = self.policy
        diagnostics = getattr(self._settings, "diagnostics", None)
        taken = count_fraction(policy, plan) + diagnostics_fraction(diagnostics, plan, step)
        std = plan.noise_multiplier / math.sqrt(1 - taken)
        bound = policy.bound(names)
        by_layer = policy.noise_sensitivities(bound)
        if by_layer is None:
            return dict.fromkeys(names, std)
        return {name: std * by_layer[bound.column(name)] / policy.sensitivity for name in names}

    def discarded(self, sums: dict[str, Tensor]) -> bool:
        """Return whether adaptive clipping threw this step away, while its clipping norm was still far too high."""
        return self.discards and not any(values.any() for values in sums.values())

    def losses(self, model: nn.Module, unit_set: UnitSet, records: Records | None = None) -> np.ndarray:
        """Return each unit's mean loss under `model`. The rows are those of `records`, by default the training data."""
        selected = AuditRecords(self.records if records is None else records, unit_set.examples, self.labels)
        return unit_set.means(score_examples(self.task, model, selected).loss)

    def _model(self) -> nn.Module:
        model = self.task.model()
        module, _, name = self.matrix.rpartition(".")
        zeros = self._host.new_zeros(self._side, self._side, dtype=torch.promote_types(self._host.dtype, torch.float32))
        model.get_submodule(module).register_parameter(name, nn.Parameter(zeros))
        return model

    def _records(self, examples: np.ndarray) -> AuditRecords:
        return AuditRecords(self.records, examples, self.labels, self._side)

    @abstractmethod
    def _start(
        self, unit_set: UnitSet, settings: Any, batch_size: int, steps: int, is_single_step: bool
    ) -> AuditRun: ...


class CentralHarness(Harness):
    """The harness for central DP-SGD."""

    def __init__(self, task: Task, settings: Settings, canaries: int) -> None:
        own = prepare(task, settings)
        self.units = own.population.units
        self._unit = own.population.unit
        self.own_units = UnitSet.real(own.population.unit_of_each, len(own.population))
        self.canary_size = 1 if self.units is None else _EXAMPLES_PER_UNIT
        started = AuditRun(own.model, own.optimizer, own.training, lambda: own.mechanism.clip, own.training.batch_size)
        super().__init__(task, settings, own.plan, settings.policy(task.recipe), started, canaries)

    def _start(
        self, unit_set: UnitSet, settings: Settings, batch_size: int, steps: int, is_single_step: bool
    ) -> AuditRun:
        units = None if self.units is None else replace(self.units, ids=unit_set.owners, name=self._unit)
        task = replace(self._audit_task, data=self._records(unit_set.examples), units=units)
        run = prepare(task, replace(settings, batch_size=batch_size, steps=steps, epochs=None))
        return AuditRun(run.model, run.optimizer, run.training, lambda: run.mechanism.clip, run.training.batch_size)


class ClientHarness(Harness):
    """The harness for a federation in which a unit is a client, and the server adds the noise."""

    def __init__(self, task: Task, settings: FederatedSettings, canaries: int) -> None:
        own = prepare_federation(task, settings)
        client_of_row = np.empty(len(as_records(task.data)), np.int64)
        for client in range(len(own.clients)):
            client_of_row[own.clients.rows(client)] = client
        self.own_units = UnitSet.real(client_of_row, len(own.clients))
        self.canary_size = min(own.terms.weight_cap or 1, _MAX_EXAMPLES_PER_CLIENT)
        started = AuditRun(
            own.model, own.server_optimizer, own.training, lambda: own.training.clip, own.terms.cohort_size
        )
        super().__init__(task, settings, own.terms.plans[0], own.terms.policy, started, canaries)

    def _start(
        self, unit_set: UnitSet, settings: FederatedSettings, batch_size: int, steps: int, is_single_step: bool
    ) -> AuditRun:
        parts = SimulatedFederation(self._audit_task, replace(settings, cohort_size=batch_size, rounds=steps))
        matrix = parts.model.get_parameter(self.matrix)

        def client_optimizer(parameters: Iterable[Tensor]) -> Optimizer:
            """Return the user's optimizer, with a rate at which a canary's update is far beyond the clipping norm."""
            optimizer = parts.client_optimizer([p for p in parameters if p is not matrix])
            # Adam and its kin take steps as long as their rate, whatever the gradient.
            rate = 1.0 if isinstance(optimizer, SGD) else self.strength
            optimizer.add_param_group({"params": [matrix], "lr": rate, "weight_decay": 0.0})
            return optimizer

        options = FederatedOptions(
            # Neighbouring batches need updates of chosen lengths, and it is the server that must clip them.
            client_optimizer=partial(SGD, lr=1.0) if is_single_step else client_optimizer,
            server_optimizer=parts.server_optimizer,
            scheduler=parts.scheduler,
            moving_average=settings.moving_average,
            insecure_seed=settings.insecure_seed,
        )
        clients = list(map(self._records, unit_set.each()))
        terms = resolve_terms(parts.terms.settings, len(clients))
        training = FederatedTraining.from_terms(parts.model, clients, self._audit_task.loss, terms, options)
        return AuditRun(
            parts.model, parts.server_optimizer, training, lambda: training.clip, training.terms.cohort_size
        )


def _label_field(task: Task, model: nn.Module, records: Records) -> LabelField | None:
    """Return where the records hold their label, or None unless the task is a classifier with such a field."""
    group = next(iter(records.groups(torch.arange(MIN_UNITS))))
    scored = class_predictions(task, model, group)
    for index, column in reversed(list(enumerate(group.columns))):
        whole = isinstance(column, Tensor) and not column.is_floating_point() and column.dtype != torch.bool
        if scored is not None and whole and column[group.rows].tolist() == scored[1].tolist():
            return LabelField(index, scored[0].shape[1])
    return None
