"""DP-SGD: draw a batch, clip each unit's gradient, noise the sum, and step."""

import json
import os
import secrets
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from hushgrad import checks
from hushgrad.accounting import Guarantee, Ledger, Plan, Reserve
from hushgrad.accounting.reserves import FINISHING
from hushgrad.errors import SettingError, UtilityWarning
from hushgrad.gradients import ClippedGradient, GradientSum, Population
from hushgrad.gradients.bounds import ClipPolicy, as_policy
from hushgrad.gradients.passes import Loss
from hushgrad.gradients.units import Batch
from hushgrad.mechanism import AutomaticClip, Diagnostics, GradientMechanism
from hushgrad.mechanism.assumptions import Provenance, build_guarantee, central_assumptions
from hushgrad.mechanism.gradient_mechanism import gradient_query
from hushgrad.mechanism.prospects import assess_run
from hushgrad.mechanism.queries import Queries
from hushgrad.randomness import Keystream
from hushgrad.randomness.generators import seed_secretly, torch_generators
from hushgrad.training import checkpoint, divergence, loading, saving, sharding, terms
from hushgrad.training.averaging import MovingAverage, holding
from hushgrad.training.checkpoint import Checkpoints
from hushgrad.training.findings import Findings
from hushgrad.training.finishing import answer_file, answer_once
from hushgrad.training.optimizing import Optimizing
from hushgrad.training.queried import Queried, finishing
from hushgrad.training.ranks import Ranks, join_ranks
from hushgrad.training.run import Run, seed_from
from hushgrad.training.sharding import Share
from hushgrad.training.step import History, Step
from hushgrad.training.summary import release_page
from hushgrad.training.validation import Validator, as_validation

_REHEARSED_UNITS = 4
# Ranks apply the same gradient, but unlike processors may round it differently.
_STEPS_PER_COPY = 100


class PrivateTraining(Run):
    """Trains `model` with `optimizer` under differential privacy. Neither is wrapped, replaced or hooked.

    Args:
        model: the module to train, in place.
        optimizer: built from the model's parameters. It is given only noised gradients.
        data: a tuple or dict of tensors with one row per example, or a map-style dataset.
        loss: `loss(model, batch)`, ordinary batch code that returns one loss per example.
        epsilon: the budget of the whole run. Give this or `noise_multiplier`.
        noise_multiplier: the noise's standard deviation over the clipping norm. Give this or `epsilon`.
        delta: by default min(1e-5, 1 / (10 N)) for N units.
        epochs: expected passes over the units, by default 20. Give this or `steps`.
        steps: the number of optimizer steps. Give this or `epochs`.
        batch_size: the expected units in a batch, by default N / 30 kept within 64 to 4096.
        clip: the L2 bound on each unit's gradient, or a policy such as `hg.AdaptiveClip()`.
        units: an id for each example, a field's name, or an `hg.Units`. By default each example is a unit.
        dataset_size: a public figure to use for N, which keeps the true size private.
        adjacency: "zero-out" by default, "add-remove" with `dataset_size`, or "replace".
        sampling: "poisson", or "fixed" for batches of exactly `batch_size` units, which cost far more.
        views: how many times to read each example, for augmentation. They are averaged before clipping.
        scheduler: a learning-rate scheduler, stepped after every step.
        moving_average: the decay of a moving average of the weights, which the run then ends with.
        validation: held-out data or an `hg.Validation`, to stop early and keep the best weights.
        diagnostics: True or an `hg.Diagnostics`, to release noised figures about the clipping.
        ledger: an `hg.Ledger` or its path. The whole plan is charged before the first step.
        init_from: an earlier release on the same people, whose weights and spend this run takes over.
        checkpoints: a path or an `hg.Checkpoints`, to save the run as it goes.
        parallel: under `torchrun`, whether the ranks hold the same data: "auto", "replicated", "sharded" or "off".
            A task, which has compared the ranks' data already, passes this rank's share of it.
        microbatch_size: the most examples to run at once; by default chosen to bound memory.
        workers: processes that read a map-style dataset ahead of time.
        provenance: what the guarantee should say of things that the library cannot see.
        queried: how a task passes on its preprocessing and its finishing query.
        insecure_seed: makes sampling, noise and dropout repeatable, and the guarantee void.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        data: Any,
        loss: Loss,
        *,
        epsilon: float | None = None,
        noise_multiplier: float | None = None,
        delta: float | None = None,
        epochs: float | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        clip: float | ClipPolicy = 1.0,
        units: Any = None,
        dataset_size: int | None = None,
        adjacency: str | None = None,
        sampling: str = "poisson",
        views: int = 1,
        scheduler: Any = None,
        moving_average: float | None = None,
        validation: Any = None,
        diagnostics: bool | Diagnostics | None = None,
        ledger: Ledger | str | os.PathLike[str] | None = None,
        init_from: str | os.PathLike[str] | None = None,
        checkpoints: Checkpoints | str | os.PathLike[str] | None = None,
        parallel: str | Share = "auto",
        microbatch_size: int | None = None,
        workers: int = 0,
        provenance: Provenance = Provenance(),  # noqa: B008
        queried: Queried = Queried(),  # noqa: B008
        insecure_seed: int | None = None,
    ) -> None:
        if not isinstance(provenance, Provenance):
            raise SettingError(f"provenance must be an hg.Provenance, but is a {type(provenance).__name__}.")
        self._seed = None if insecure_seed is None else checks.count("insecure_seed", insecure_seed, least=0)
        self._workers = checks.count("workers", workers, least=0)
        self._policy, self._provenance = as_policy(clip), provenance
        self._queried = queried
        self.finishing: dict[str, Any] = {}
        """What a task's finishing query found, once the run has ended. The guarantee covers it."""
        self.finishing_answered = False
        self._finishing_due = queried.finish is not None
        self._diagnostics = terms.diagnostics_from(diagnostics)
        self._validation = None if validation is None else as_validation(validation)
        self._average = None if moving_average is None else MovingAverage(moving_average)
        self.population = Population(data, units, views)
        self._engine = ClippedGradient(model, loss, clip=clip, microbatch_size=microbatch_size)
        self._optimizing = Optimizing(optimizer, scheduler)
        alone = not isinstance(parallel, Share) and checks.choice("parallel", parallel, sharding.MODES) == "off"
        super().__init__(model, Ranks() if alone else join_ranks(self._optimizing.device()), ledger, checkpoints)
        self._share = (
            parallel if isinstance(parallel, Share) else sharding.share_of(self.population, self._ranks, parallel)
        )

        held = self._ledger_terms()
        plan = Plan.resolve(
            self._share.size,
            epsilon=epsilon,
            noise_multiplier=noise_multiplier,
            delta=delta,
            epochs=epochs,
            steps=steps,
            batch_size=batch_size,
            dataset_size=dataset_size,
            adjacency=held.adjacency if adjacency is None else adjacency,
            sampling=sampling,
            reserves=queried.reserves,
            **terms.side_releases(self._validation),
        )
        unit = terms.unit_for(self.population, held.unit)
        self._settings = saving.plain(
            {
                **terms.describe(plan, self.population, self._policy, self._diagnostics, self._validation),
                "epsilon": epsilon,
                "noise_multiplier": noise_multiplier,
                "unit": unit,
                "moving_average": moving_average,
                "optimizer and scheduler": self._optimizing.kinds(),
                "use of insecure_seed": insecure_seed is not None,
                **queried.settings(),
            }
        )
        self._agree()
        self._follow(plan, 0)
        self._settings["the number of validation units"] = self._ranks.lead(
            lambda: self._validator and self._validator.size
        )
        self._history = History()
        self._rehearse()
        self._begin(partial(self._first_guarantee, unit), init_from)
        if not self.steps_taken:
            self._warn_if_unlikely_to_learn()

    @property
    def batch_size(self) -> int:
        return self.plan.batch_size

    @property
    def noise_multiplier(self) -> float:
        return self.plan.noise_multiplier

    @property
    def steps_taken(self) -> int:
        return self._mechanism.released

    @property
    def total_steps(self) -> int:
        return self.plan.steps

    @property
    def validation(self) -> list[dict[str, Any]]:
        """Each validation check's `steps` and noised `score`, and whether it is the `best`. Only rank 0 has them."""
        return [] if self._validator is None else self._validator.history

    @property
    def diagnostics(self) -> Findings | None:
        """What the private diagnostics show so far, if there are any. The guarantee covers it."""
        prober = self._mechanism.prober
        if prober is None or not prober.probes:
            return None
        return Findings.of(prober, scales_up=isinstance(self._policy, AutomaticClip))

    def averaged(self) -> Any:
        """A context in which the model holds the moving average of its weights."""
        return holding(self._model, {} if self._average is None or self._finished else self._average.weights)

    def _agree(self) -> None:
        """Refuse ranks that would not take the same steps."""
        if self._ranks.size > 1:
            rates = [float(group.get("lr") or 0) for group in self._optimizing.optimizer.param_groups]
            shapes = [[list(t.shape), str(t.dtype), t.requires_grad] for t in self._tensors()]
            mine = {**self._settings, "workers": self._workers, "the learning rate": rates}
            mine |= {"the model's layout": terms.digest(shapes), "insecure_seed": self._seed}
            first, *others = map(json.loads, self._ranks.gather(json.dumps(mine).encode()))
            for rank, theirs in enumerate(others, 1):
                remedy = "Give every rank the same settings, or parallel='off' for separate runs."
                saving.refuse_difference(first, theirs, where=f"on rank {rank}", remedy=remedy)

    def _follow(self, plan: Plan, start: int) -> None:
        """Set up the mechanisms of `plan`, with fresh keys, for the steps from `start` on."""
        self.plan, ranks = plan, self._ranks
        seed = seed_from(self._seed, start)
        self._mechanism = GradientMechanism(
            self._policy,
            plan,
            query=gradient_query(
                plan, self._policy.sensitivity, self._provenance, self.population.units, self.population.views
            ),
            population=self._share.size,
            diagnostics=self._diagnostics,
            insecure_seed=seed,
        )
        self._mechanism.forfeit(start)
        if ranks.size > 1 and seed is None:
            self._mechanism.draw_alike(ranks.lead(partial(secrets.randbits, 256)))
        self._model_randomness = Keystream(seed, "model" + "+" * ranks.rank)
        self._validator: Validator | None = None

        def checks_due() -> list[int]:
            if self._validation is None:
                return []
            self._validator = Validator(self._validation, self._model, self.population, plan, insecure_seed=seed)
            return sorted(self._validator.schedule)

        self._checks_due = set(ranks.lead(checks_due))

    def _events(self) -> list[Any]:
        scoring = None if self._validator is None else self._validator.event
        return [self._mechanism.event, *filter(None, [scoring]), *(each.event for each in self.plan.reserves)]

    def _first_guarantee(self, unit: str) -> Guarantee:
        public = () if self._validator is None else self._validator.public
        provenance = replace(self._provenance, public=(*self._provenance.public, *public))
        seed = None if self._seed is None else terms.digest([self._seed, self._settings])
        assumptions = central_assumptions(unit, self._ranks.size)
        return build_guarantee(self._events(), self.plan, provenance, assumptions, unit=unit, seed=seed)

    def _stepper(self) -> Any:
        def draw() -> torch.Tensor:
            return self._share.of(self._mechanism.draw())

        return partial(self._step, loading.batches(self.population, draw, self._workers, self._model_randomness))

    def _step(self, batches: Iterator[Batch]) -> Step:
        mechanism, index = self._mechanism, self.steps_taken
        self._optimizing.clear()
        policy = self._engine.clip = mechanism.clip
        total = self._clipped_sum(next(batches))
        mechanism.release_gradient(total, self._ranks)
        learning_rate = self._optimizing.step(total.parameters, total.gradients)
        if index % _STEPS_PER_COPY == _STEPS_PER_COPY - 1:
            self._ranks.copy_from_leader(total.parameters.values())
        if self._average is not None:
            self._average.update(total.parameters)
        score = None
        # Noise could make the score of weights that are not finite the best.
        if index + 1 in self._checks_due and divergence.first_non_finite(total.parameters) is None:
            score, self._stopping = self._ranks.lead(self._validate)
        epoch = index * self.plan.batch_size // self.plan.size
        step = Step(index, epoch, self.plan, policy.sensitivity, total.bound, learning_rate, total.observations, score)
        self._history.append(step)
        return step

    def _validate(self) -> tuple[float, bool]:
        assert self._validator is not None
        with self.averaged():
            return self._validator.check(self.steps_taken), self._validator.should_stop

    def _clipped_sum(self, batch: Batch) -> GradientSum:
        with ExitStack() as undo:
            hide = partial(seed_secretly, self._model_randomness, undo=undo)
            hide([*torch_generators(self._optimizing.device()), *self.population.records.generators()])
            return self._engine.of_batch(batch, self._optimizing.held, hide, self._mechanism.direction)

    def _rehearse(self) -> None:
        """Run a few units and discard their sum, so that what must be refused is refused before any step."""
        first = torch.arange(min(len(self.population), _REHEARSED_UNITS))
        norms = self._clipped_sum(self.population.batch(first, Keystream(0))).norms
        self._engine.check_loss(self.population, self._optimizing.held)
        if len(norms) == _REHEARSED_UNITS and not norms.any():
            warnings.warn(
                "The first examples all have zero gradient, so the model may learn only noise. Each example is "
                "scored alone: a loss that compares the examples of a batch, as a contrastive one does, cannot work.",
                UtilityWarning,
                stacklevel=3,
            )

    def _warn_if_unlikely_to_learn(self) -> None:
        optimizing = self._optimizing
        trained, decays = self._engine.trained(optimizing.held), optimizing.scheduler is not None
        assess_run(self.plan, self._policy, trained, optimizing.optimizer, decays=decays).warn()

    def _finish(self) -> None:
        def ask() -> dict[str, Any]:
            assert self._queried.finish is not None
            queries = Queries(self.population, self.plan.reserve(FINISHING), self.plan.size, self._seed)
            return finishing(self._queried.finish, queries, self._model)

        if self._finishing_due and self.steps_trained:
            self._save_periodic()
            self._spending.close()
            kept_in = None if self._periodic is None else answer_file(self._periodic.path, self.run_id)
            answer = self._ranks.lead(lambda: answer_once(ask, self._model, self._spending, kept_in))
            self.finishing = answer or {}
            self.finishing_answered = answer is not None
            self._finishing_due = False

    def _end(self) -> None:
        super()._end()
        if self._queried.finish is not None and self._periodic is not None and self.leads:
            answer_file(self._periodic.path, self.run_id).unlink(missing_ok=True)

    def _future_bytes(self) -> int:
        keeps_best = self._validator is not None and self._validator.best_weights is None
        return super()._future_bytes() + (checkpoint.tensor_bytes(self._model.state_dict()) if keeps_best else 0)

    def _kept(self) -> dict[str, Any]:
        return {
            "learned": self._queried.learned,
            "finishing": self.finishing,
            "finishing_answered": self.finishing_answered,
            "finishing_due": self._finishing_due,
        }

    def _take_back(self, state: dict[str, Any]) -> None:
        self.finishing = state.get("finishing", {})
        self.finishing_answered = state.get("finishing_answered", bool(self.finishing))
        # Under format 1 the query had no claim of its own, and was answered by whoever held the last step.
        due = state.get("finishing_due", state["steps_spent"] < self.total_steps)
        self._finishing_due = due and self._queried.finish is not None

    def _forfeit(self, index: int) -> None:
        self._optimizing.skip(index - self.steps_taken)
        self._mechanism.forfeit(index)

    def _result_weights(self) -> dict[str, Any]:
        best = None if self._validator is None else self._validator.best_weights
        return best or ({} if self._average is None else self._average.weights)

    def _parts(self) -> dict[str, Any]:
        parts = {"optimizing": self._optimizing, "mechanism": self._mechanism}
        return {**parts, "average": self._average, "validation": self._validator}

    def _noise(self) -> dict[str, Any]:
        noise: dict[str, Any] = terms.multipliers(self.plan)
        return noise | ({"reserves": list(map(vars, self.plan.reserves))} if self.plan.reserves else {})

    def _restart(self, noise: dict[str, Any], start: int) -> None:
        reserves = tuple(Reserve(**reserve) for reserve in noise.get("reserves", ()))
        self._follow(replace(self.plan, **{**noise, "reserves": reserves}), start)

    def _documents(self) -> tuple[dict[str, Any], dict[str, Any]]:
        findings = self.diagnostics
        training = {
            "steps_taken": self.steps_taken,
            "steps_trained": self.steps_trained,
            "fallback": self._engine.fallback,
            "epochs": self._history.epochs(),
        }
        return {} if findings is None else {"diagnostics.json": findings.to_dict()}, {"training.json": training}

    def _page(self, guarantee: Guarantee) -> Any:
        return release_page(
            guarantee, self.plan, self.steps_trained, findings=self.diagnostics, validation=self.validation
        )
