"""A causal language model on a pretrained base: how it is built, its loss, and its default settings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hushgrad.errors import ModelError
from hushgrad.evaluation.metrics import Metric
from hushgrad.feasibility import FINE_TUNING_MOVEMENT
from hushgrad.pretrained.base import BaseModel, transformers
from hushgrad.pretrained.language_data import IGNORED
from hushgrad.pretrained.lora_balance import AdapterBalance
from hushgrad.tasks.adam import AdamRecipe

DEFAULT_TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M"
DEFAULT_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTATIONS = ("lora", "full")

_MAX_STEP = 0.4  # The highest learning rate, as a fraction of the drift.
# Outside the gradient engine, which sizes its own microbatches, this many tokens are run at once.
_TOKENS_AT_ONCE = 1024
# Guessing among 22,000 tokens has this loss, so few texts have more.
_LOSS_LIMIT = 10.0


def recipe_for(base: BaseModel, balance: AdapterBalance | None) -> AdamRecipe:
    """Return the default settings for adapters with this `balance`, or without one for training every weight.

    They were set on benchmarks/accuracy/language_sweep.csv.
    """
    movement = FINE_TUNING_MOVEMENT["full" if balance is None else "lora"]
    drift = movement.advised * (base.weight_scale() if balance is None else balance.weight_scale)
    return AdamRecipe(
        movement=movement,
        epochs=2,
        most_steps=2000,
        batch_size=256,
        batch_share=1 / 16,
        learning_rate=_MAX_STEP * drift,
        drift=drift,
        schedule="linear",
        # Correlated noise keeps copies of the trained weights, for which a whole model may leave no room.
        noise="gaussian" if balance is None else "auto",
    )


def check_causal(base: BaseModel, config: "transformers.PretrainedConfig") -> None:
    """Refuse a model that does not predict each token from those before it. One that sees ahead would learn nothing."""
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if is_encoder or config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ModelError(
            f"{base.name!r} is not a causal language model, which writes one token after another. Choose one, such as "
            f"{DEFAULT_TEXT_MODEL}. To predict a column from the text instead, name it with --target."
        )


def context_length(config: "transformers.PretrainedConfig") -> float:
    """Return the most tokens that the model can read, which is infinite if its configuration names no limit."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or math.inf


@dataclass(frozen=True)
class ModelFactory:
    """Makes the base model, with LoRA adapters that have this `balance` or with every weight trainable."""

    base: BaseModel
    adaptation: str
    balance: AdapterBalance | None = None

    def __call__(self) -> "transformers.PreTrainedModel":
        """Return a new model in float32."""
        return self._adapted(self.base.load(transformers.AutoModelForCausalLM))

    def mapped(self) -> "transformers.PreTrainedModel":
        """Return a new model whose base is still in its files, in their type."""
        return self._adapted(self.base.load(transformers.AutoModelForCausalLM, mapped=True))

    def _adapted(self, model: nn.Module) -> "transformers.PreTrainedModel":
        model = self.base.adapt(model, self.adaptation, task_type="CAUSAL_LM")
        if self.balance is not None:
            self.balance.apply(model)
        return model


def next_token_loss(model: "transformers.PreTrainedModel", batch: Mapping[str, Tensor]) -> Tensor:
    """Return each record's mean cross-entropy over its targets, for a batch of `TokenRecords`."""
    size = max(1, _TOKENS_AT_ONCE // batch["input_ids"].shape[1])
    parts = zip(*(batch[name].split(size) for name in ("input_ids", "positions", "targets")), strict=True)
    return torch.cat([_losses(model, *part) for part in parts])


def _losses(model: "transformers.PreTrainedModel", input_ids: Tensor, positions: Tensor, targets: Tensor) -> Tensor:
    def at_positions(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        (hidden,) = inputs
        return hidden.gather(1, positions[:, :, None].expand(-1, -1, hidden.shape[2]))

    # The output layer is the widest, so it runs only where there is a target. With a hook, whatever the model does to
    # its logits afterwards, such as scaling or capping them, still happens.
    with model.get_output_embeddings().register_forward_pre_hook(at_positions):
        logits = model(input_ids=input_ids, use_cache=False).logits
    losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED, reduction="none")
    return losses.view_as(targets).sum(1) / (targets != IGNORED).sum(1).clamp_min(1)


BOUNDED_LOSS = Metric(next_token_loss, high=_LOSS_LIMIT, lower_is_better=True, name="loss")
"""The loss as validation, searches and private evaluation report it."""
