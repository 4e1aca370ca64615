"""DP-SGD as an algorithm of the training loop: the private step, then the optimizer, the average and validation."""

import itertools
import secrets
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from hushgrad.accounting import Event, Guarantee, Plan, Reserve
from hushgrad.accounting.guarantee_file import decode_correlation, encode_correlation
from hushgrad.aliases import JsonObject, StateDict
from hushgrad.data.units import UnitBatch
from hushgrad.errors import SettingError, UtilityWarning
from hushgrad.evaluation.validation import Validator
from hushgrad.feasibility import Assessment, assess_run
from hushgrad.gradients import ClippedGradient
from hushgrad.gradients.guard import Parameters
from hushgrad.mechanism import AutomaticClip, GradientMechanism
from hushgrad.mechanism.assumptions import build_guarantee, central_assumptions
from hushgrad.mechanism.diagnostics import DiagnosticsQuery
from hushgrad.mechanism.dpsgd import GuardedEngine
from hushgrad.mechanism.events import gradient_query
from hushgrad.randomness import Keystream
from hushgrad.report import Page
from hushgrad.training import checkpoint, divergence, loading
from hushgrad.training.algorithm import RunDocuments, Stateful, seed_from
from hushgrad.training.averaging import MovingAverage, holding
from hushgrad.training.diagnostics import Findings
from hushgrad.training.layout import Layout, is_distributed
from hushgrad.training.optimizer import OptimizerStep
from hushgrad.training.plan import RunPlan, TrainingOptions
from hushgrad.training.report import release_page
from hushgrad.training.resume_key import multipliers
from hushgrad.training.step import History, Step
from hushgrad.training.unit_order import UnitOrder

_DRY_RUN_UNITS = 4
# Ranks apply the same gradient, but unlike processors may round it differently.
_STEPS_PER_COPY = 100


class DPSGD:
    """The `Algorithm` of `PrivateTraining`.

    Attributes:
        plan: The plan in force. After resuming, it has the checkpoint's noise.
        mechanism: Takes the private part of each step.
        validator: What scores the validation data, if there is any. Only rank zero has one.
    """

    def __init__(
        self,
        model: nn.Module,
        engine: ClippedGradient,
        optimizing: OptimizerStep,
        resolved: RunPlan,
        options: TrainingOptions,
        layout: Layout,
    ) -> None:
        self.model = model
        self._layout = layout
        self.optimizing = optimizing
        self.average = None if options.moving_average is None else MovingAverage(options.moving_average)
        self.stopping = False
        self._engine = engine
        self._options = options
        self._population = resolved.population
        self._ranks = resolved.ranks
        self._shard = resolved.shard
        self._history = History()
        self._resolved = resolved
        self._unit_order = None if resolved.plan.correlation is None else UnitOrder(resolved, options.insecure_seed)
        self._resumed_order: UnitOrder | None = None
        self.plan = resolved.plan
        if self._ranks.size > 1:
            # Every rank adds noise, and its own calibration may differ a little from the one that rank zero charges.
            self.plan = self._plan_with(self._ranks.on_rank_zero(self.noise))
        self._follow(self.plan, 0)

    @property
    def total_steps(self) -> int:
        return self.plan.steps

    @property
    def steps_taken(self) -> int:
        return self.mechanism.steps.spent

    def stepper(self) -> Callable[[], Step]:
        batches: Iterator[UnitBatch] = iter(())
        expected = None

        def step() -> Step:
            nonlocal batches, expected
            # Batches are read ahead, each for one step of one mechanism. They are dropped if another comes instead.
            if expected != (self.mechanism, self.steps_taken):
                batches = self._batches()
            expected = None
            taken = self._step(batches)
            expected = self.mechanism, self.steps_taken
            return taken

        return step

    def _batches(self) -> Iterator[UnitBatch]:
        """Return this rank's part of the batch of every step from the coming one on."""
        draws = map(self._shard.of, map(self.mechanism.draw, itertools.count(self.steps_taken)))
        return loading.batches(self._population, draws, self._options.workers, self._guarded.stream)

    def _step(self, batches: Iterator[UnitBatch]) -> Step:
        index = self.steps_taken
        self.optimizing.clear()
        noised, observations = self.mechanism.step(self._guarded, loaded=next(batches), group=self._ranks)
        if self._layout.is_sharded:
            parameters = self._layout.own_parameters(noised.parameters)
            gradients = self._layout.own_gradients(parameters, noised.gradients)
            noised = noised._replace(parameters=parameters, gradients=gradients)
        if self.validator is not None:
            self.validator.note_training(noised.parameters)
        learning_rate = self.optimizing.step(noised.parameters, noised.gradients)
        if index % _STEPS_PER_COPY == _STEPS_PER_COPY - 1:
            self._ranks.copy_from_rank_zero(noised.parameters.values())
        if self.average is not None:
            self.average.update(noised.parameters)
        score = None
        # Noise could make the score of weights that are not finite the best.
        if index + 1 in self._checks_due and divergence.first_non_finite(noised.parameters) is None:
            score, self.stopping = self._ranks.on_rank_zero(self._validate)
        epoch = index * self.plan.batch_size // self.plan.size
        query = self.mechanism.diagnostics
        loss = None if query is None else query.last_loss
        step = Step(
            index, epoch, self.plan, noised.clipping_norm, noised.bound, learning_rate, observations, score, loss
        )
        self._history.append(step)
        return step

    def _validate(self) -> tuple[float, bool]:
        assert self.validator is not None
        with holding(self.model, self._average_weights()):
            return self.validator.check(self.steps_taken), self.validator.should_stop

    def _follow(self, plan: Plan, start: int) -> None:
        """Set up the mechanisms of `plan`, with fresh keys, for the steps from `start` on."""
        options = self._options
        population = self._population
        ranks = self._ranks
        seed = seed_from(options.insecure_seed, start)
        self.plan = plan
        self.mechanism = GradientMechanism(
            options.clip,
            plan,
            query=gradient_query(
                plan, options.clip.sensitivity, options.provenance, population.units, population.views
            ),
            population=self._shard.size,
            diagnostics=options.diagnostics,
            places_key=None if self._unit_order is None else self._unit_order.key,
            shard=ranks.rank if any(map(is_distributed, self._trained().values())) else 0,
            insecure_seed=seed,
        )
        self.mechanism.steps.forfeit(start)
        if ranks.size > 1 and seed is None:
            self.mechanism.draw_alike(ranks.on_rank_zero(partial(secrets.randbits, 256)))
        stream = Keystream(seed, "model" + "+" * ranks.rank)
        self._guarded = GuardedEngine(self._engine, population, stream, self.optimizing.held, self.optimizing.device)
        if self._layout.is_sharded:
            self._guarded = replace(self._guarded, choose=self._held_placeholders, summing=self._summing)
        self.validator: Validator | None = None

        def checks_due() -> list[int]:
            if options.validation is None:
                return []
            self.validator = Validator(options.validation, self.model, population, plan, insecure_seed=seed)
            return sorted(self.validator.schedule)

        self._checks_due = set(ranks.on_rank_zero(checks_due))

    def _trained(self) -> Parameters:
        """Return the parameters that a step would change now, as the optimizer knows them."""
        held = self.optimizing.held(self._layout.parameters(self.model))
        return {name: parameter for name, parameter in held.items() if parameter.requires_grad}

    def _held_placeholders(self, parameters: Parameters) -> Parameters:
        return {name: parameters[name] for name in self.optimizing.held(self._layout.own_parameters(parameters))}

    def _summing(self) -> AbstractContextManager[None]:
        return self._layout.summing(self._trained(), self.plan.batch_size)

    def dry_run(self) -> None:
        """Run a few units and discard their sum, so that what must be refused is refused before any step."""
        first = torch.arange(min(len(self._population), _DRY_RUN_UNITS))
        norms = self._guarded.clipped_sum(self._population.batch(first, Keystream(0)), self.mechanism.clip).norms
        with self._layout.gathering("check the loss"):
            self._engine.check_loss(self._population, self._guarded.choose)
        if len(norms) == _DRY_RUN_UNITS and not norms.any():
            warnings.warn(
                "The first examples all have zero gradient, so the model may learn only noise. Each example is "
                "scored alone: a loss that compares the examples of a batch, as a contrastive one does, cannot work.",
                UtilityWarning,
                stacklevel=4,
            )

    def events(self) -> list[Event]:
        events = [self.mechanism.event]
        if self.validator is not None and self.validator.event is not None:
            events.append(self.validator.event)
        return [*events, *(reserve.event for reserve in self.plan.reserves)]

    def guarantee(self, unit: str, seed: str | None) -> Guarantee:
        """Return the guarantee of the whole plan, with `seed` as in `build_guarantee`. Rank zero's is complete."""
        provenance = self._options.provenance
        if self.validator is not None:
            provenance = replace(provenance, public=(*provenance.public, *self.validator.public))
        assumptions = central_assumptions(unit, self._ranks.size, correlated=self.plan.correlation is not None)
        return build_guarantee(self.events(), self.plan, provenance, assumptions, unit=unit, seed=seed)

    def feasibility(self) -> Assessment:
        trained = self._trained()
        decays = self.optimizing.scheduler is not None
        return assess_run(
            self.plan, self._options.clip, trained, self.optimizing.optimizer, decays=decays, model=self.model
        )

    def diagnostics(self) -> Findings | None:
        """Return what the private diagnostics show so far, if there are any."""
        query = self.mechanism.diagnostics
        if not isinstance(query, DiagnosticsQuery) or not query.probes:
            return None
        return Findings.of(query, scales_up=isinstance(self._options.clip, AutomaticClip))

    def validation_history(self) -> list[JsonObject]:
        """Return the validation checks so far."""
        return [] if self.validator is None else self.validator.history

    def result_weights(self) -> StateDict:
        best = None if self.validator is None else self.validator.best_weights
        return best or self._average_weights()

    def _average_weights(self) -> dict[str, Tensor]:
        return {} if self.average is None else self.average.weights

    def start(self, guarantee: Guarantee) -> None:
        """The dry run has made every check."""

    def forfeit(self, index: int) -> None:
        self.optimizing.skip(index - self.steps_taken)
        self.mechanism.steps.forfeit(index)

    def noise(self) -> JsonObject:
        noise: JsonObject = multipliers(self.plan)
        if self.plan.reserves:
            noise["reserves"] = [vars(reserve) for reserve in self.plan.reserves]
        if self.plan.correlation is not None:
            noise["correlation"] = encode_correlation(self.plan.correlation)
        return noise

    def parts(self) -> Mapping[str, Stateful | None]:
        return {
            "optimizing": self.optimizing,
            "mechanism": self.mechanism,
            "average": self.average,
            "validation": self.validator,
        }

    def future_bytes(self) -> int:
        will_keep_best = self.validator is not None and self.validator.best_weights is None
        return checkpoint.tensor_bytes(divergence.trained_weights(self.model)) if will_keep_best else 0

    def write_beside(self, folder: Path, run_id: str) -> JsonObject:
        return {} if self._unit_order is None else self._unit_order.write_beside(folder, run_id)

    def check_checkpoint(self, state: StateDict, path: Path) -> None:
        """Find the places that the units had, if the noise is correlated. A recipe's choice of noise gives way."""
        self._resumed_order = None
        stored = "correlated" if "correlation" in state["noise"] else "gaussian"
        if self._resolved.requested_noise not in (None, stored):
            raise SettingError(
                f"noise is {self._resolved.requested_noise!r} here, but {stored!r} in the checkpoint. A run must go "
                "on as it was charged. To train on with other settings, release it and use init_from."
            )
        if stored == "correlated":
            order = UnitOrder(self._resolved, self._options.insecure_seed)
            order.resume(state, path)
            self._resumed_order = order

    def restart(self, noise: JsonObject, start: int) -> None:
        plan = self._plan_with(noise)
        if plan.correlation is not None and self._resumed_order is None:
            raise RuntimeError("Correlated noise can go on only from a checkpoint, which keeps the units' places.")
        self._unit_order = self._resumed_order
        self._follow(plan, start)

    def _plan_with(self, noise: JsonObject) -> Plan:
        """Return the plan with the `noise` of a checkpoint, or of another rank."""
        reserves = tuple(Reserve(**reserve) for reserve in noise.get("reserves", ()))
        correlation = decode_correlation(noise["correlation"]) if "correlation" in noise else None
        plan = replace(self.plan, **{name: noise[name] for name in multipliers(self.plan)}, reserves=reserves)
        return plan.with_correlation(correlation)

    def documents(self, steps_trained: int, *, finished: bool) -> RunDocuments:
        findings = self.diagnostics()
        public = {} if findings is None else {"diagnostics.json": findings.to_dict()}
        training = {
            "steps_taken": self.steps_taken,
            "steps_trained": steps_trained,
            "fallback": self._engine.fallback,
            "epochs": self._history.epochs(),
        }
        return RunDocuments(public, {"training.json": training})

    def page(self, guarantee: Guarantee, steps_trained: int) -> Page:
        return release_page(
            guarantee, self.plan, steps_trained, findings=self.diagnostics(), validation=self.validation_history()
        )
