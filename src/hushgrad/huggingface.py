"""A Hugging Face `Trainer` whose gradients are private. It needs the `huggingface` extra.

The trainer keeps its own loop, optimizer, schedule, callbacks and checkpoints. It is fed empty
batches, and each of its optimizer steps finds the gradient that `PrivateTraining` left.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from hushgrad.aliases import Batch, KeywordArguments, UserData
from hushgrad.data.structure import Field

try:
    from transformers import Trainer
except ImportError as error:
    raise ImportError("hushgrad.huggingface needs its extra. In a clone: pip install '.[huggingface]'") from error

from hushgrad import checks
from hushgrad.accounting import Guarantee
from hushgrad.data.fingerprints import fingerprints
from hushgrad.data.records import as_records
from hushgrad.errors import BudgetExceeded, DataError, ModelError, SettingError
from hushgrad.training import PrivateTraining, Provenance, Step
from hushgrad.training.divergence import check_finite, check_optimizer
from hushgrad.training.release import write_guarantee

_ONE_PROCESS = "would combine gradients before they are clipped. Train in one process, on one device"
# What each argument would break, when the test holds.
_REFUSED: dict[str, tuple[Callable[[Any], object], str]] = {
    "world_size": (lambda count: count > 1, _ONE_PROCESS),
    "n_gpu": (lambda count: count > 1, _ONE_PROCESS),
    "deepspeed": (bool, _ONE_PROCESS),
    "fsdp": (bool, _ONE_PROCESS),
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
_OWN_METHODS = ("get_train_dataloader", "_get_train_sampler", "training_step")
_EXACT_LOGS = ("loss", "train_loss")
_MAX_COPIED_FRACTION = 0.05


class PrivateTrainer(Trainer):
    """A `transformers.Trainer` that takes DP-SGD steps. Give it either `epsilon` or `noise_multiplier`.

    The expected batch size is `per_device_train_batch_size * gradient_accumulation_steps`, and `max_grad_norm` is the
    clipping norm of each example's gradient. The collator sees one record at a time. Every saved model gets
    `guarantee.json` and `guarantee.txt`.

    Args:
        *args: the arguments of `transformers.Trainer`.
        epsilon: the budget of the whole run, to which the noise is calibrated.
        noise_multiplier: in place of `epsilon`, the noise's standard deviation in clipping norms.
        delta: the delta of the guarantee, with the default of `hg.PrivateTraining`.
        dataset_size: a public figure for the number of records. Without it, their true number is taken as public.
        provenance: what the guarantee should say about the data and the starting weights.
        insecure_seed: makes the run repeatable, and its guarantee void.
        **kwargs: the keyword arguments of `transformers.Trainer`.

    Attributes:
        run: the `hg.PrivateTraining` that makes the gradients.
        internal_evaluations: the exact metrics of each evaluation, with its `step`. No guarantee covers them, and
            `eval_dataset` may overlap the training data in ways that cannot be seen, so they are not logged or saved.

    Raises:
        SettingError: for a training argument that would break the guarantee, such as `fp16` or several processes.
        DataError: if `train_dataset` has no length or cannot be indexed.
    """

    args: Any
    optimizer: Any
    _in_loss = False
    _in_evaluation = False

    def __init__(
        self,
        *args: Any,
        epsilon: float | None = None,
        noise_multiplier: float | None = None,
        delta: float | None = None,
        dataset_size: int | None = None,
        provenance: Provenance = Provenance(),  # noqa: B008
        insecure_seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._clip = checks.positive("max_grad_norm", self.args.max_grad_norm)
        # The trainer would otherwise clip again, and shrink a gradient whose length is mostly noise.
        self.args = copy.copy(self.args)
        self.args.max_grad_norm = 0.0
        self._dataset_size = None if dataset_size is None else checks.count("dataset_size", dataset_size)
        self._privacy: KeywordArguments = {
            "epsilon": epsilon,
            "noise_multiplier": noise_multiplier,
            "delta": delta,
            "dataset_size": dataset_size,
            "insecure_seed": insecure_seed,
            "provenance": provenance,
        }
        self._last_step: Step | None = None
        self.internal_evaluations: list[dict[str, float]] = []
        self.run = self._planned_run()

    @property
    def guarantee(self) -> Guarantee:
        """The guarantee of the planned run."""
        return self.run.guarantee

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, **kwargs: Any) -> Any:
        """Train once, and return the trainer's output with NaN for the training loss, which is not private.

        Raises:
            SettingError: for `resume_from_checkpoint` or a hyperparameter search, or if the best model would be chosen
                on training records.
            BudgetExceeded: if this trainer has trained before.
        """
        if resume_from_checkpoint:
            raise SettingError("resume_from_checkpoint would repeat steps that were already spent. Start a new run.")
        if trial is not None:
            raise SettingError("hyperparameter_search is not charged to the budget. Search on public data.")
        if self.run.steps_taken:
            raise BudgetExceeded("This trainer has spent its budget. Another run needs its own, and their costs add.")
        # Scripts often change the arguments or the data after making the trainer.
        self.run = self._planned_run()
        self._refuse_choosing_by_training_records()
        self._steps = iter(self.run)
        output = super().train(**kwargs)
        check_finite(self.model, "The run has ended.")
        return output._replace(training_loss=math.nan)

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Return exact metrics to the caller, and add them to `internal_evaluations` in place of the logs."""
        outer = self._in_evaluation  # With several datasets, the trainer calls this method again for each.
        self._in_evaluation = True
        try:
            return super().evaluate(*args, **kwargs)
        finally:
            self._in_evaluation = outer

    def get_train_dataloader(self) -> DataLoader[Any]:
        """Return a loader of empty batches, which only drive the trainer's loop."""
        count = self._steps_per_epoch() * self.args.gradient_accumulation_steps
        return DataLoader([{}] * count, batch_size=None, collate_fn=dict)  # type: ignore[arg-type]

    def num_examples(self, dataloader: DataLoader[Any]) -> int:
        """Return the public number of records."""
        return self._dataset_size or len(self.train_dataset)

    def training_step(self, model: nn.Module, *_: Any, **__: Any) -> Tensor:
        """Leave a noised gradient in `.grad` before each optimizer step, and return zero in place of the loss."""
        if self.accelerator.sync_gradients:
            model.train()
            if callable(getattr(self.optimizer, "train", None)):
                self.optimizer.train()
            if self._last_step is None:
                check_optimizer(getattr(self.optimizer, "optimizer", self.optimizer))
            self._last_step = next(self._steps, None)
            if self._last_step is None:
                raise BudgetExceeded(f"All {self.run.total_steps} steps that were accounted for have been taken.")
        return torch.zeros((), device=self.args.device)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Log the epsilon spent in place of the training loss, which the guarantee would not cover."""
        if self._in_loss:
            raise ModelError("compute_loss calls log, which would record one example's exact figures. Remove the call.")
        if self._in_evaluation:
            self.internal_evaluations.append({**logs, "step": self.state.global_step})
            return
        exact = [name for name in _EXACT_LOGS if name in logs]
        for name in exact:
            del logs[name]
        if exact and self._last_step is not None:
            logs["epsilon_spent"] = self._last_step.spent
        super().log(logs, *args, **kwargs)

    def _save(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        check_finite(self.model, "They are not saved.")
        super()._save(output_dir, *args, **kwargs)
        folder = Path(output_dir or self.args.output_dir)
        weights = sorted(folder.glob("adapter_model.safetensors")) or sorted(folder.glob("model*.safetensors"))
        write_guarantee(folder, self.run._guarantee, weights)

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
        seen, counts = np.unique(fingerprints(as_records(ordinary.dataset)), return_counts=True)
        # Different people can have equal records, such as short texts, about as often as within the training data.
        natural = counts[counts > 1].sum() / counts.sum()
        for name in self.eval_dataset if isinstance(self.eval_dataset, dict) else [None]:
            held_out = self.get_eval_dataloader(name).dataset
            if isinstance(held_out, IterableDataset):
                continue
            if np.isin(fingerprints(as_records(held_out)), seen).mean() > natural + _MAX_COPIED_FRACTION:
                raise SettingError(
                    "eval_dataset holds records of train_dataset, so metric_for_best_model would choose the weights by "
                    "their exact metrics. Split the data first, and train on one part only."
                )

    def _planned_run(self) -> PrivateTraining:
        self._refuse_what_breaks_the_guarantee()
        args = self.args
        ordinary = Trainer.get_train_dataloader(self)
        return PrivateTraining(
            self.model.train(),
            _LeavesGradients(self.model),
            _CollatedAlone(ordinary.dataset, ordinary.collate_fn),
            self._example_loss,
            steps=args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * self._steps_per_epoch()),
            batch_size=self._batch_size(),
            clip=self._clip,
            workers=args.dataloader_num_workers,
            **self._privacy,
        )

    def _example_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        self._in_loss = True
        try:
            with self.compute_loss_context_manager():
                return self.compute_loss(model, batch)
        finally:
            self._in_loss = False

    def _batch_size(self) -> int:
        return self.args.per_device_train_batch_size * self.args.gradient_accumulation_steps

    def _steps_per_epoch(self) -> int:
        return math.ceil((self._dataset_size or len(self.train_dataset)) / self._batch_size())

    def _refuse_what_breaks_the_guarantee(self) -> None:
        for name, (breaks, reason) in _REFUSED.items():
            if hasattr(self.args, name) and breaks(getattr(self.args, name)):
                raise SettingError(f"{name}={getattr(self.args, name)!r} {reason}.")
        for kind in type(self).__mro__:
            names = [name for name in _OWN_METHODS if name in vars(kind)]
            if names and kind not in (PrivateTrainer, Trainer):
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


class _LeavesGradients(torch.optim.Optimizer):
    """Does nothing, so that the noised gradients stay in `.grad` for the trainer's optimizer."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model.parameters(), {})

    def step(self, closure: Any = None) -> Any:
        return None


class _CollatedAlone:
    """A collator pads to the longest record that it is given, so it is given one."""

    def __init__(self, dataset: UserData, collator: Callable[[list[Batch]], Batch]) -> None:
        self._dataset = dataset
        self._collator = collator

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> dict[str, Field]:
        batch = self._collator([self._dataset[index]])
        for name, field in batch.items():
            if not isinstance(field, Tensor | list) or getattr(field, "ndim", 1) == 0 or len(field) != 1:
                raise DataError(f"data_collator must give one row per record, but its field {name!r} does not.")
        return {name: field[0] for name, field in batch.items()}
