"""TRL's `SFTTrainer` with private gradients."""

import copy
from collections import UserDict
from collections.abc import Sized
from statistics import fmean
from typing import Any

from torch import nn
from transformers import Trainer
from trl import SFTConfig, SFTTrainer

from hushgrad.aliases import Batch
from hushgrad.errors import SettingError
from hushgrad.huggingface.records import unit_column
from hushgrad.huggingface.trainer import PrivateTrainer, Refusals, refuse_arguments

_REFUSED: Refusals = {
    "packing": (bool, "joins several people's records into one example. Turn it off"),
    "padding_free": (bool, "joins a batch's records into one row. Turn it off"),
    "loss_type": (
        lambda name: name not in ("nll", "chunked_nll"),
        "is not supported. Use 'nll'",
    ),
    "activation_offloading": (bool, "is not supported. Use activation checkpointing or a smaller microbatch_size"),
}


class PrivateSFTTrainer(PrivateTrainer, SFTTrainer):
    """A `trl.SFTTrainer` that takes DP-SGD steps. It has the arguments of that and of `PrivateTrainer`.

    TRL's exact figures of the training batches, such as the token count and accuracy, are not worked out.

    Raises:
        SettingError: for `packing`, which would put several people into one example, or for `units` that is not the
            name of a column.
    """

    _library_classes = (*PrivateTrainer._library_classes, SFTTrainer)

    def __init__(self, model: nn.Module | str, args: SFTConfig | None = None, *more: Any, **kwargs: Any) -> None:
        if kwargs.get("units") is not None and unit_column(kwargs["units"]) is None:
            raise SettingError("units must name a column, because TRL may reorder records.")
        refuse_arguments(args, _REFUSED)
        if getattr(args, "pad_to_multiple_of", None) == "auto":
            args = copy.copy(args)
            args.pad_to_multiple_of = None  # type: ignore[union-attr]
        super().__init__(model, args, *more, **kwargs)
        # What an evaluation writes to the trainer's plain containers is undone, but TRL's figures must add up.
        self._metrics: Any = UserDict(self._metrics)

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, *more: Any) -> Any:
        """Prepare as TRL does, but keep the training records that have no label left once they are cut to length.

        TRL drops those, and the size that the guarantee publishes would then tell exactly how many there are.
        """
        prepared = super()._prepare_dataset(dataset, processing_class, args, *more)
        if more[-1] != "train" or not isinstance(dataset, Sized) or len(prepared) == len(dataset):
            return prepared
        uncut = copy.copy(args)
        uncut.max_length = None
        kept = slice(-args.max_length, None) if args.truncation_mode == "keep_end" else slice(args.max_length)
        prepared = super()._prepare_dataset(dataset, processing_class, uncut, *more)
        return prepared.map(lambda record: {name: record[name][kept] for name in ("input_ids", "labels")})

    def compute_loss(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        """Return the model's own loss in training, and TRL's in evaluation, which records exact figures."""
        if not self._in_loss:
            return super().compute_loss(model, inputs, *args, **kwargs)
        routing = {"output_router_logits": True} if getattr(self, "aux_loss_enabled", False) else {}
        return Trainer.compute_loss(self, model, {**inputs, **routing, "use_cache": False}, *args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Log as `PrivateTrainer` does. TRL's exact figures go only to the caller of `evaluate`."""
        if self._in_evaluation:
            logs.update({f"eval_{name}": fmean(values) for name, values in self._metrics["eval"].items()})
        for figures in self._metrics.values():
            figures.clear()
        super().log(logs, *args, **kwargs)

    def _send_telemetry(self) -> None:
        """A run on protected records tells nobody of itself."""
