"""DP-SGD: draw a batch, clip each example's gradient, noise the sum, and step."""

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer

from hushgrad import checks
from hushgrad.accounting import Guarantee, Plan
from hushgrad.errors import SettingError, UtilityWarning
from hushgrad.gradients import ClippedGradient, GradientSum
from hushgrad.gradients.passes import Loss
from hushgrad.gradients.records import Columns, Group, as_records
from hushgrad.gradients.units import Batch
from hushgrad.mechanism import SampledGaussian
from hushgrad.randomness import Keystream
from hushgrad.randomness.generators import seed_secretly, torch_generators
from hushgrad.training import loading, release
from hushgrad.training.optimizing import Optimizing
from hushgrad.training.progress import with_progress
from hushgrad.training.statement import Provenance, gradient_query, guarantee_of
from hushgrad.training.step import History, Step

_REHEARSED_EXAMPLES = 4


class PrivateTraining:
    """Trains `model` with `optimizer` under differential privacy. Neither is wrapped, replaced or hooked.

    Args:
        data: a tuple or dict of tensors with one row per example, or a map-style dataset.
        loss: `loss(model, batch)`, ordinary batch code that returns one loss per example.
        epsilon: the budget of the whole run. Give this or `noise_multiplier`.
        delta: by default min(1e-5, 1 / (10 N)) for N examples.
        epochs: expected passes over the data, by default 20. Give this or `steps`.
        batch_size: the expected size of a batch, by default N / 30 kept within 64 to 4096.
        clip: the L2 bound on each example's gradient.
        dataset_size: a public figure to use for N, which keeps the true size private.
        adjacency: "zero-out" by default, "add-remove" with `dataset_size`, or "replace".
        sampling: how batches are drawn; "poisson".
        scheduler: a learning-rate scheduler, stepped after every step.
        microbatch_size: the most examples to run at once; by default chosen to bound memory.
        workers: processes that read a map-style dataset ahead of time.
        provenance: what the guarantee should say of things that the library cannot see.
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
        clip: float = 1.0,
        dataset_size: int | None = None,
        adjacency: str | None = None,
        sampling: str = "poisson",
        scheduler: Any = None,
        microbatch_size: int | None = None,
        workers: int = 0,
        provenance: Provenance = Provenance(),  # noqa: B008
        insecure_seed: int | None = None,
    ) -> None:
        if not isinstance(sampling, str) or sampling != "poisson":
            raise SettingError(
                f"sampling must be 'poisson', but is {sampling!r}. The guarantee holds only for batches that "
                "Hushgrad draws itself. In place of a weighted sampler, put class weights inside the loss."
            )
        if insecure_seed is not None:
            insecure_seed = checks.count("insecure_seed", insecure_seed, least=0)
        if not isinstance(provenance, Provenance):
            raise SettingError(f"provenance must be an hg.Provenance, but is a {type(provenance).__name__}.")
        self._model, self._records = model, as_records(data)
        self._workers = checks.count("workers", workers, least=0)
        self._engine = ClippedGradient(model, loss, clip=clip, microbatch_size=microbatch_size)
        self._optimizing = Optimizing(optimizer, scheduler)
        self._plan = Plan.resolve(
            len(self._records),
            epsilon=epsilon,
            noise_multiplier=noise_multiplier,
            delta=delta,
            epochs=epochs,
            steps=steps,
            batch_size=batch_size,
            dataset_size=dataset_size,
            adjacency=adjacency,
        )
        self._mechanism = SampledGaussian(
            purpose="training",
            query=gradient_query(self._plan, self._engine.clip, provenance),
            population=len(self._records),
            rate=self._plan.sample_rate,
            noise_multiplier=self._plan.noise_multiplier,
            steps=self._plan.steps,
            insecure_seed=insecure_seed,
        )
        self._guarantee = guarantee_of(self._mechanism.event, self._plan, provenance, seeded=insecure_seed is not None)
        self._model_randomness = Keystream(insecure_seed, "model")
        self._history = History()
        self._rehearse()

    @property
    def total_steps(self) -> int:
        return self._plan.steps

    @property
    def steps_taken(self) -> int:
        return self._mechanism.released

    @property
    def batch_size(self) -> int:
        return self._plan.batch_size

    @property
    def noise_multiplier(self) -> float:
        return self._plan.noise_multiplier

    @property
    def guarantee(self) -> Guarantee:
        """The guarantee of the whole planned run. After the last step it carries the weights' hash."""
        if self.steps_taken < self.total_steps:
            return self._guarantee
        return release.bound_to(self._guarantee, [release.serialised(self._model)])

    def __len__(self) -> int:
        return self.total_steps

    def __iter__(self) -> Iterator[Step]:
        """Take the steps that are left. A loop that was left early can be entered again."""
        if self.steps_taken == self.total_steps:
            message = f"The budget is spent: all {self.total_steps} steps were taken, and no more will be."
            warnings.warn(message, UtilityWarning, stacklevel=2)
            return
        workers = 0 if isinstance(self._records, Columns) else self._workers
        batches = loading.batches(self._records, self._mechanism.draw, workers, self._model_randomness)
        while self.steps_taken < self.total_steps:
            yield self._step(next(batches))

    def fit(self, *, progress: bool = True) -> Self:
        """Take all the steps that are left, showing progress on standard error."""
        steps = iter(self)
        for _ in with_progress(steps, done=self.steps_taken, total=self.total_steps) if progress else steps:
            pass
        return self

    def release(
        self,
        path: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        public: release.Documents | None = None,
        internal: release.Documents | None = None,
    ) -> None:
        """Write `path/release`, which the guarantee covers, and the owner-only `path/internal`.

        Args:
            overwrite: replace a run that is already there.
            public: more JSON files for `release/`, by name. They must not depend on the records.
            internal: more JSON files for `internal/`, by name.
        """
        training = {
            "steps_taken": self.steps_taken,
            "fallback": self._engine.fallback,
            "epochs": self._history.epochs(),
        }
        documents = {"training.json": training, **(internal or {})}
        release.write_run(
            Path(path),
            self._model,
            self._guarantee,
            public=public or {},
            internal=documents,
            overwrite=overwrite,
        )

    def _step(self, batch: Iterable[Group]) -> Step:
        self._optimizing.clear()
        total = self._clipped_sum(batch)
        index = self.steps_taken
        self._mechanism.release(total.flat, divisor=self._plan.batch_size)
        learning_rate = self._optimizing.step(total.parameters, total.gradients)
        epoch = index * self._plan.batch_size // self._plan.size
        step = Step(index, epoch, self._plan, self._engine.clip, learning_rate, total.observations)
        self._history.append(step)
        return step

    def _clipped_sum(self, batch: Iterable[Group]) -> GradientSum:
        with ExitStack() as undo:
            hide = partial(seed_secretly, self._model_randomness, undo=undo)
            hide([*torch_generators(self._optimizing.device()), *self._records.generators()])
            return self._engine.of_batch(Batch(batch), self._optimizing.held, hide)

    def _rehearse(self) -> None:
        """Run a few examples and discard their sum, so that what must be refused is refused before any step."""
        first = torch.arange(min(len(self._records), _REHEARSED_EXAMPLES))
        norms = self._clipped_sum(self._records.groups(first)).norms
        if len(norms) == _REHEARSED_EXAMPLES and not norms.any():
            warnings.warn(
                "The first examples all have zero gradient, so the model may learn only noise. Each example is "
                "scored alone: a loss that compares the examples of a batch, as a contrastive one does, cannot work.",
                UtilityWarning,
                stacklevel=3,
            )
