"""A Hugging Face `Trainer` whose steps are private.

The trainer keeps its loop, schedule, callbacks and saved models. It is fed empty batches, and for each of its steps a
`PrivateTraining` draws a batch and steps the trainer's optimizer with the noised gradient.
"""

import copy
import math
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer, TrainerState
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import TrainOutput

from hushgrad import checks
from hushgrad.accounting import Guarantee, Ledger
from hushgrad.aliases import Batch, FilePath, KeywordArguments
from hushgrad.data import Population
from hushgrad.data.fingerprints import fingerprints
from hushgrad.data.records import as_records
from hushgrad.data.units import UnitIds
from hushgrad.errors import BudgetExceeded, DataError, HushgradError, ModelError, OutputError, SettingError
from hushgrad.gradients.bounds import ClipPolicy
from hushgrad.huggingface.records import CollatedAlone, unit_column, with_ids, with_length_buckets
from hushgrad.huggingface.resuming import ResumePoint, checkpoint_in, resume_point
from hushgrad.mechanism.diagnostics import Diagnostics
from hushgrad.mechanism.loss import NoisedLoss
from hushgrad.training import Checkpoints, PrivateTraining, Provenance, Step
from hushgrad.training.averaging import holding
from hushgrad.training.checkpointer import remove_checkpoint
from hushgrad.training.divergence import check_finite
from hushgrad.training.layout import is_fully_sharded
from hushgrad.training.release import write_guarantee
from hushgrad.training.run import evaluating_model, save_model
from hushgrad.training.unit_order import unit_order_file
from hushgrad.training.weight_files import weight_paths_in

Refusals = Mapping[str, tuple[Callable[[Any], object], str]]
"""For each training argument, a test of its value, and what it would break when that holds."""

_NOT_SHARDED = (
    "would combine gradients before they are clipped. Use plain torchrun, with one device to a process, and if need be "
    "give the trainer a model that fully_shard has sharded"
)
_REFUSED: Refusals = {
    "n_gpu": (lambda count: count > 1, _NOT_SHARDED),
    "deepspeed": (bool, _NOT_SHARDED),
    "fsdp": (bool, _NOT_SHARDED),
    "fp16": (bool, "scales the loss, which would change what is clipped. Use bf16"),
    "torch_compile": (bool, "hides the model's operations from clipping. Turn it off"),
    "auto_find_batch_size": (bool, "restarts training, which spends the budget again. Turn it off"),
    "optim": (lambda name: "lomo" in name, "updates the weights from gradients without noise. Choose another"),
    "group_by_length": (bool, "chooses batches by their content. Leave it out"),
    "train_sampling_strategy": (lambda name: name != "random", "is not Poisson sampling. Leave it out"),
    "lr_scheduler_type": (
        lambda name: name in ("reduce_lr_on_plateau", "greedy"),
        "follows exact metrics, and stores them in checkpoints. Choose a fixed schedule",
    ),
    "debug": (bool, "prints exact activations. Turn it off"),
}
_REFUSED_WHEN_SHARDED: Refusals = {
    "metric_for_best_model": (bool, "would load a saved model whole, which a sharded one cannot. Leave it out"),
    "push_to_hub": (bool, "does not work with a sharded model. Upload the saved folder afterwards"),
}
_OWN_METHODS = ("get_train_dataloader", "_get_train_sampler", "training_step")
_STATE_FILE = "trainer_state.json"
_MAX_COPIED_FRACTION = 0.05


class PrivateTrainer(Trainer):
    """A `transformers.Trainer` that takes DP-SGD steps. Give it either `epsilon` or `noise_multiplier`.

    The expected number of units in a batch is `per_device_train_batch_size * gradient_accumulation_steps` for each
    process. The collator sees one record at a time. Every saved model gets `guarantee.json` and `guarantee.txt`.

    Args:
        *args: the arguments of `transformers.Trainer`.
        epsilon: the budget of the whole run, to which the noise is calibrated.
        noise_multiplier: in place of `epsilon`, the noise's standard deviation in clipping norms.
        delta: the delta of the guarantee, with the default of `hg.PrivateTraining`.
        units: the column of `train_dataset` that says whose each record is, or an `hg.Units`. By default each record
            is a unit.
        ledger: an `hg.Ledger` or its path. The whole run is charged before the first step.
        clip: a clipping norm or a policy such as `hg.AdaptiveClip()`; by default `max_grad_norm`.
        diagnostics: where the logged loss comes from: by default an `hg.NoisedLoss()`, or an `hg.Diagnostics`. With
            False no loss is logged, and the gradient has the whole budget.
        dataset_size: a public figure for the number of units. Without it, their true number is taken as public.
        adjacency: as in `hg.PrivateTraining`.
        sampling: as in `hg.PrivateTraining`.
        noise: as in `hg.PrivateTraining`.
        init_from: an earlier release on the same people, whose weights and spend this run takes over.
        microbatch_size: the most examples to run at once; by default chosen to bound memory.
        provenance: what the guarantee should say about the data and the starting weights.
        insecure_seed: makes the run repeatable, and its guarantee void.
        **kwargs: the keyword arguments of `transformers.Trainer`.

    Attributes:
        run: the `hg.PrivateTraining` that takes the steps. Its `release` writes a release with its report.
        internal_evaluations: the exact metrics of each evaluation, with its `step`. No guarantee covers them, and
            `eval_dataset` may overlap the training data in ways that cannot be seen, so they are not logged or saved.

    Raises:
        SettingError: for a training argument that would break the guarantee, such as `fp16` or `deepspeed`.
        DataError: if `train_dataset` has no length or cannot be indexed.
    """

    args: Any
    optimizer: Any
    data_collator: Any
    state: Any
    _library_classes: tuple[type, ...] = (Trainer,)
    _in_loss = False
    _in_evaluation = False

    def __init__(
        self,
        *args: Any,
        epsilon: float | None = None,
        noise_multiplier: float | None = None,
        delta: float | None = None,
        units: UnitIds = None,
        ledger: Ledger | FilePath | None = None,
        clip: float | ClipPolicy | None = None,
        diagnostics: bool | Diagnostics | NoisedLoss | None = None,
        dataset_size: int | None = None,
        adjacency: str | None = None,
        sampling: str = "poisson",
        noise: str = "gaussian",
        init_from: FilePath | None = None,
        microbatch_size: int | None = None,
        provenance: Provenance = Provenance(),  # noqa: B008
        insecure_seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        # On the instance, so that a subclass's own method is guarded too.
        self.prediction_step: Callable[..., Any] = partial(self._without_writes, self.prediction_step)
        if diagnostics is None:
            diagnostics = NoisedLoss()
        self._is_sharded = is_fully_sharded(self.model)
        self._units = units
        self._ledger = ledger
        self._dataset_size = None if dataset_size is None else checks.count("dataset_size", dataset_size)
        self._privacy: KeywordArguments = {
            "epsilon": epsilon,
            "noise_multiplier": noise_multiplier,
            "delta": delta,
            "clip": checks.positive("max_grad_norm", self.args.max_grad_norm) if clip is None else clip,
            "diagnostics": diagnostics,
            "dataset_size": dataset_size,
            "adjacency": adjacency,
            "sampling": sampling,
            "noise": noise,
            "init_from": init_from,
            "microbatch_size": microbatch_size,
            "provenance": provenance,
            "insecure_seed": insecure_seed,
        }
        # The trainer would otherwise clip again, and shrink a gradient whose length is mostly noise.
        self.args = copy.copy(self.args)
        self.args.max_grad_norm = 0.0
        self._last_step: Step | None = None
        self._losses: list[float] = []
        self._losses_logged = 0
        self.internal_evaluations: list[dict[str, float]] = []
        self.run = self._planned_run(torch.optim.SGD(self.model.parameters()), checkpoints=None)

    @property
    def guarantee(self) -> Guarantee:
        """The guarantee of the planned run."""
        return self.run.guarantee

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, **kwargs: Any) -> Any:
        """Train once, and return the trainer's output. Its training loss is noised, or NaN if none was asked for.

        Args:
            resume_from_checkpoint: True for the last run in `output_dir`, or one of a run's `checkpoint-N` folders.
                The run goes on from the furthest point that it saved, under the charge that it has.
            trial: Refused.
            **kwargs: As for `transformers.Trainer`.

        Raises:
            SettingError: for a hyperparameter search, or if the best model would be chosen on training records.
            BudgetExceeded: if this trainer has trained before and is not resuming, or the ledger has no room.
            OutputError: if `output_dir` holds an unfinished run that a ledger has paid for, and this one is new.
        """
        if trial is not None:
            raise SettingError("hyperparameter_search is not charged to the budget. Search on public data.")
        if self.run.steps_taken and not resume_from_checkpoint:
            raise BudgetExceeded("This trainer has spent its budget. Another run needs its own, and their costs add.")
        point = resume_point(self.args.output_dir, resume_from_checkpoint) if resume_from_checkpoint else None
        self.create_optimizer()
        optimizer = getattr(self.optimizer, "optimizer", self.optimizer)
        # Scripts often change the arguments or the data after making the trainer.
        run = self._planned_run(optimizer, self._checkpoints(point))
        self._refuse_choosing_by_training_records()
        if point is not None:
            self._load(run, point)
        # Only now, so that a refusal leaves the trainer with the run that its weights came from.
        self.run = run
        with tempfile.TemporaryDirectory() as folder:
            if point is not None:
                self._resumed_state(point).save_to_json(Path(folder, _STATE_FILE))
            if self.run.finished:
                self._load_best_if_wanted()
                output = TrainOutput(self.run.steps_taken, math.nan, {})
            else:
                with self._stepping():
                    output = super().train(resume_from_checkpoint=point and folder, **kwargs)
        if not self._is_sharded:  # No rank can check those alone. They are checked when they are saved.
            check_finite(self.model, "The run has ended.")
        return output._replace(training_loss=fmean(self._losses) if self._losses else math.nan)

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Return exact metrics to the caller, and add them to `internal_evaluations` in place of the logs."""
        outer = self._in_evaluation  # With several datasets, the trainer calls this method again for each.
        self._in_evaluation = True
        try:
            return super().evaluate(*args, **kwargs)
        finally:
            self._in_evaluation = outer

    def _without_writes(self, prediction_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run a batch of an evaluation or a prediction, and undo what that writes to the model or the trainer."""
        with evaluating_model(self.run, self._example_loss):
            return prediction_step(*args, **kwargs)

    def get_train_dataloader(self) -> DataLoader[Any]:
        """Return a loader of empty batches, which only drive the trainer's loop."""
        count = self._steps_per_epoch * self.args.gradient_accumulation_steps
        return DataLoader([{}] * count, collate_fn=itemgetter(0))  # type: ignore[arg-type]

    def num_examples(self, dataloader: DataLoader[Any]) -> int:
        """Return the public number of units."""
        return self.run.plan.size

    def training_step(self, model: nn.Module, *_: Any, **__: Any) -> Tensor:
        """Take a private step where the trainer would step its optimizer, and return zero in place of the loss."""
        if self.accelerator.sync_gradients:
            model.train()
            if callable(getattr(self.optimizer, "train", None)):
                self.optimizer.train()
            self._last_step = next(self._steps, None)
            if self._last_step is None:
                raise BudgetExceeded(f"All {self.run.total_steps} steps that were accounted for have been taken.")
            if self._last_step.noised_loss is not None:
                self._losses.append(self._last_step.noised_loss)
            # The run has stepped the optimizer. With this off, the trainer's own call does nothing.
            self.accelerator.sync_gradients = False
        return torch.zeros((), device=self.args.device)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Log the noised training loss and the epsilon spent. Exact metrics go to `internal_evaluations`."""
        if self._in_loss:
            raise ModelError("compute_loss calls log, which would record one example's exact figures. Remove the call.")
        if self._in_evaluation:
            self.internal_evaluations.append({**logs, "step": self.state.global_step})
            return
        for name, losses in (("loss", self._losses[self._losses_logged :]), ("train_loss", self._losses)):
            if logs.pop(name, None) is not None and self._last_step is not None:
                logs["epsilon_spent"] = self._last_step.spent
                self._losses_logged = len(self._losses)
                if losses:
                    logs[name] = fmean(losses)
        super().log(logs, *args, **kwargs)

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        try:
            with closing(iter(self.run)) as self._steps:
                yield
        finally:
            self.accelerator.sync_gradients = True
            if self._saves_as_it_goes() and self.run.steps_taken and not self.run.finished:
                with suppress(HushgradError):  # An earlier checkpoint is there, and the cause of stopping matters more.
                    self.run.save(checkpoint_in(self.args.output_dir))

    def _saves_as_it_goes(self) -> bool:
        return self.args.save_strategy != "no" or self._ledger is not None

    def _checkpoints(self, point: ResumePoint | None) -> Checkpoints | None:
        """Return the file that the run keeps up to date. Like the trainer's folders, it replaces an earlier run's."""
        if not self._saves_as_it_goes():
            return None
        path = checkpoint_in(self.args.output_dir)
        if self._ledger is not None and path.exists() and (point is None or point.file != path):
            raise OutputError(
                f"{self.args.output_dir!r} holds a run that has not ended with a saved model. Go on with "
                f"train(resume_from_checkpoint=True), choose another output_dir, or remove {str(path.parent)!r}."
            )
        return Checkpoints(path, overwrite=True)

    def _load(self, run: PrivateTraining, point: ResumePoint) -> None:
        rates = [group["lr"] for group in self.optimizer.param_groups]
        run.load(point.file)
        # The schedule is followed again from its start, in `_load_optimizer_and_scheduler`.
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def _resumed_state(self, point: ResumePoint) -> TrainerState:
        """Return the state that the trainer is to go on from, once the run is loaded."""
        if point.folder is not None and (point.folder / _STATE_FILE).exists():
            self.state = TrainerState.load_from_json(point.folder / _STATE_FILE)
        else:
            callbacks = [*self.callback_handler.callbacks, self.control]
            self.state = TrainerState(stateful_callbacks=[c for c in callbacks if isinstance(c, ExportableState)])
            self.state.compute_steps(self.args, self.run.total_steps)
            self.state.train_batch_size = self.args.train_batch_size
        best = self.state.best_model_checkpoint
        if best is not None and Path(best).is_dir():
            # The best metric is exact and was not stored, so it is measured again.
            name = self.args.metric_for_best_model.removeprefix("eval_")
            stored = self.model.state_dict(keep_vars=True)
            trained = {key: value.detach() for key, value in stored.items() if getattr(value, "requires_grad", False)}
            with holding(self.model, trained):
                self._load_best_model()
                self.state.best_metric = self.evaluate()[f"eval_{name}"]
        self.state.global_step = self.run.steps_taken
        return self.state

    def _load_best_if_wanted(self) -> None:
        if self.args.load_best_model_at_end and self.state.best_metric is not None:
            self._load_best_model()

    # The run's checkpoint holds the weights and the optimizer. The trainer's own files for resuming are pickles.

    def _load_from_checkpoint(self, *_: Any, **__: Any) -> None:
        pass

    def _load_rng_state(self, *_: Any) -> None:
        pass

    def _save_rng_state(self, *_: Any) -> None:
        pass

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(self.run.steps_taken - max(self.lr_scheduler.last_epoch, 0)):
                self.lr_scheduler.step()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        file = checkpoint_in(output_dir)
        self.run.save(file, overwrite=True)
        # The trainer and its loggers may upload this folder whole. The run's own checkpoint keeps the internal file.
        unit_order_file(file.parent, self.run.run_id).unlink(missing_ok=True)

    def _save(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        check_finite(self.model, "They are not saved.")
        super()._save(output_dir, *args, **kwargs)
        if not self.args.should_save:
            return
        folder = Path(output_dir or self.args.output_dir)
        write_guarantee(folder, self.run._guarantee, weight_paths_in(folder))
        self._remove_finished_checkpoint()

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Save the model with its guarantee. With a sharded model, every rank must call this."""
        if not self._is_sharded:
            return super().save_model(output_dir, *args, **kwargs)
        folder = Path(output_dir or self.args.output_dir)
        save_model(self.run, folder)
        if self.run.leads and self.processing_class is not None:
            self.processing_class.save_pretrained(folder)
        self._remove_finished_checkpoint()

    def _wrap_model(self, model: nn.Module, training: bool = True, *args: Any, **kwargs: Any) -> nn.Module:
        """Hide a sharded model from Accelerate, which leaves a wrapped one alone and would replicate any other."""
        if self._is_sharded and training:
            return nn.ModuleList([self.model])
        return super()._wrap_model(model, training, *args, **kwargs)

    def _remove_finished_checkpoint(self) -> None:
        if self.run.finished and self.run.leads:
            remove_checkpoint(checkpoint_in(self.args.output_dir), self.run.run_id)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with self._without_best_metric():
            super()._save_checkpoint(*args, **kwargs)

    def save_state(self) -> None:
        """Save the trainer's state without its best metric, which is exact."""
        with self._without_best_metric():
            super().save_state()

    @contextmanager
    def _without_best_metric(self) -> Iterator[None]:
        best = self.state.best_metric
        self.state.best_metric = None
        try:
            yield
        finally:
            self.state.best_metric = best

    def _refuse_choosing_by_training_records(self) -> None:
        """The choice of a best checkpoint, or of when to stop, is not charged, so it must rest on other records."""
        if self.args.metric_for_best_model is None or self.eval_dataset is None:
            return
        ordinary = Trainer.get_train_dataloader(self)
        seen, counts = np.unique(fingerprints(as_records(ordinary.dataset), sort_fields=True), return_counts=True)
        # Different people can have equal records, such as short texts, about as often as within the training data.
        natural = counts[counts > 1].sum() / counts.sum()
        for name in self.eval_dataset if isinstance(self.eval_dataset, dict) else [None]:
            held_out = self.get_eval_dataloader(name).dataset
            if isinstance(held_out, IterableDataset):
                continue
            is_copy = np.isin(fingerprints(as_records(held_out), sort_fields=True), seen)
            if is_copy.mean() > natural + _MAX_COPIED_FRACTION:
                raise SettingError(
                    "eval_dataset holds records of train_dataset, so metric_for_best_model would choose the weights by "
                    "their exact metrics. Split the data first, and train on one part only."
                )

    def _planned_run(self, optimizer: torch.optim.Optimizer, checkpoints: Checkpoints | None) -> PrivateTraining:
        self._refuse_what_breaks_the_guarantee()
        args = self.args
        records = self._records()
        units = with_ids(self._units, self.train_dataset)
        size = self._dataset_size or (len(records) if units is None else len(Population(records, units)))
        batch_size = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
        self._steps_per_epoch = math.ceil(size / batch_size)
        return PrivateTraining(
            self.model.train(),
            optimizer,
            records,
            self._example_loss,
            steps=args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * self._steps_per_epoch),
            batch_size=batch_size,
            units=units,
            ledger=self._ledger,
            checkpoints=checkpoints,
            parallel="replicated",
            workers=args.dataloader_num_workers,
            **self._privacy,
        )

    def _records(self) -> CollatedAlone:
        """Return the training data without the columns that the model does not use."""
        given = self.data_collator
        self.data_collator = with_length_buckets(given, self.model)
        try:
            ordinary = Trainer.get_train_dataloader(self)
        finally:
            self.data_collator = given
        return CollatedAlone(ordinary.dataset, ordinary.collate_fn, unit_column(self._units))

    def _example_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        self._in_loss = True
        try:
            # Accelerate puts autocast into the forward of a model that it prepares, and it prepares no sharded one.
            autocast = self.accelerator.autocast() if self._is_sharded else nullcontext()
            with autocast, self.compute_loss_context_manager():
                return self.compute_loss(model, batch)
        finally:
            self._in_loss = False

    def _refuse_what_breaks_the_guarantee(self) -> None:
        refuse_arguments(self.args, _REFUSED)
        if self._is_sharded:
            refuse_arguments(self.args, _REFUSED_WHEN_SHARDED)
        for kind in type(self).__mro__:
            names = [name for name in _OWN_METHODS if name in vars(kind)]
            if names and kind not in (PrivateTrainer, *self._library_classes):
                raise SettingError(
                    f"{kind.__name__} overrides {names[0]}, but Hushgrad must draw the batches and take the "
                    "gradients itself. Put the change in compute_loss."
                )
        if self.model_init is not None:
            raise SettingError("model_init would replace the model that the run was planned for. Pass model.")
        if isinstance(self.train_dataset, IterableDataset) or not hasattr(self.train_dataset, "__len__"):
            raise DataError("train_dataset must have a length and be indexed, so that batches can be drawn from it.")
        tests = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        if any(test is self.train_dataset for test in tests):
            raise SettingError("eval_dataset is train_dataset, whose exact metrics are not private. Use other data.")
        if getattr(self.data_collator, "seed", None) is not None:
            raise SettingError("data_collator has a seed, which ties a record's masks to the others drawn. Remove it.")


def refuse_arguments(args: object, refusals: Refusals) -> None:
    """Raise a SettingError that names the first of the training arguments `args` that `refusals` rules out."""
    for name, (breaks, reason) in refusals.items():
        if hasattr(args, name) and breaks(getattr(args, name)):
            raise SettingError(f"{name}={getattr(args, name)!r} {reason}.")
