"""Refusing layers, parameters and losses that cannot be trained privately as they are, with their remedies."""

from collections.abc import Iterable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from hushgrad.aliases import KeywordArguments
from hushgrad.errors import ModelError
from hushgrad.gradients import internals
from hushgrad.gradients.internals import TorchFunction

# Each loss that takes class weights, and the position of its target among its arguments.
WEIGHTED_LOSSES: dict[TorchFunction, int] = {F.cross_entropy: 1, F.nll_loss: 1}
if hasattr(F, "linear_cross_entropy"):
    WEIGHTED_LOSSES[F.linear_cross_entropy] = 2


def validate_modules(modules: Iterable[tuple[str, nn.Module]], *, minibatches: bool = False) -> None:
    """Refuse layers that would learn from data by any way but the clipped sum.

    Args:
        modules: the layers, with their names.
        minibatches: whether the model is run on minibatches of one unit's examples, which it may then mix.
    """
    for name, module in modules:
        if isinstance(module, internals.BatchNorm):
            problem = _batch_norm_problem(module, minibatches)
        elif isinstance(module, internals.InstanceNorm) and module.training and module.track_running_stats:
            problem = "stores running statistics without noise. Build it with track_running_stats=False"
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            problem = "rescales the rows that the data looks up, without noise. Build it with max_norm=None"
        elif isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            problem = "would exchange gradients before they are clipped. Pass its .module, under torchrun too"
        elif _has_base(module, "DDP", "FSDPModule", "FullyShardedDataParallel"):
            problem = (
                "is replicated or sharded by torch.distributed (replicate, fully_shard or FSDP), which would exchange "
                "gradients before they are clipped. Pass the plain model. Only the model of a central training run "
                "may be sharded, and only by fully_shard"
            )
        elif type(module).__module__.startswith("deepspeed."):
            problem = "is DeepSpeed's, which would exchange gradients before they are clipped. Use fully_shard"
        else:
            problem = _placement_problem(module)
        if problem is not None:
            raise ModelError(f"{type(module).__name__} {name or '(the model)'!r} {problem}.")


def _batch_norm_problem(layer: internals.BatchNorm, minibatches: bool) -> str | None:
    replace = "replace it with GroupNorm, as hg.replace_batch_norm(model) does"
    if layer.running_mean is None or (layer.training and not layer.track_running_stats):
        return None if minibatches else f"normalises over a batch, but each example runs alone. To train it, {replace}"
    if not layer.training:
        return None
    stores = "is in training mode, where it stores the statistics of its inputs without noise"
    frozen = layer.weight is not None and not layer.weight.requires_grad
    pretrained = not nn.parameter.is_lazy(layer.running_mean) and bool(layer.running_mean.any())
    if frozen or pretrained:
        return (
            f"{stores}. Put it in eval mode, which keeps the statistics that it has. Only to train the network from "
            f"scratch, {replace}"
        )
    untracked = "build it with track_running_stats=False, or " if minibatches else ""
    return f"{stores}. To train it from scratch, {untracked}{replace}. For a pretrained network, put it in eval mode"


def _placement_problem(module: nn.Module) -> str | None:
    for parameter in internals.own_parameters(module).values():
        if parameter is not None and parameter.is_meta:
            return (
                "has weights on the meta device, as after offloading by device_map. Load the whole model onto one "
                "device, or shard it with fully_shard"
            )
        if _has_base(parameter, "DTensor"):
            return "has DTensor weights, as under tensor parallelism. Pass the plain model, or use only fully_shard"
        if hasattr(parameter, "ds_id"):
            return "has weights that DeepSpeed's ZeRO has partitioned. Load the plain model, and use fully_shard"
    return None


def _has_base(value: object, *names: str) -> bool:
    """Return whether `value` is of one of the named classes of torch.distributed, which are slow to import."""
    return any(
        base.__name__ in names and base.__module__.startswith("torch.distributed") for base in type(value).__mro__
    )


def validate_parameters(parameters: dict[str, Tensor]) -> None:
    """Refuse trainable parameters whose gradients cannot be clipped, or would be seen without noise."""
    if not parameters:
        raise ModelError("The model has no trainable parameter. Set requires_grad=True on those to train.")
    for name, parameter in parameters.items():
        if nn.parameter.is_lazy(parameter):
            raise ModelError(f"Parameter {name!r} is uninitialised. Run the model once on made-up input first.")
        if not parameter.is_floating_point():
            raise ModelError(f"Parameter {name!r} is {parameter.dtype}; only real floating point is supported.")
        if internals.post_accumulate_hooks(parameter):
            raise ModelError(
                f"Parameter {name!r} has a post-accumulate-grad hook, which would see gradients without noise. "
                "Remove the hook."
            )
    devices = {parameter.device for parameter in parameters.values()}
    if len(devices) > 1:
        raise ModelError(
            f"The parameters lie on {sorted(map(str, devices))}, as device_map can leave them. Move the model to one "
            "device, or shard it with fully_shard."
        )


def refuse_weighted_mean(loss: TorchFunction, args: tuple[Any, ...], kwargs: KeywordArguments) -> None:
    """Refuse a class-weighted mean. A mode receives a loss's tensors by position, and all the rest by name."""
    weighted_mean = kwargs.get("weight") is not None and kwargs.get("reduction") == "mean"
    if weighted_mean and not args[WEIGHTED_LOSSES[loss]].is_floating_point():
        raise ModelError(
            "The loss takes a class-weighted mean, which divides by the weights in the batch. Each example is a "
            'batch of its own here, so the weights would cancel. Use reduction="none".'
        )


def checked_loss(value: object) -> Tensor:
    """Return the loss of one example, and refuse anything but a single floating-point value."""
    if not isinstance(value, Tensor) or not value.is_floating_point():
        kind = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise ModelError(f"The loss must return a floating-point tensor, one loss per example, but gave {kind}.")
    if value.numel() != 1:
        raise ModelError(
            f"The loss must return one value per example, shape (B,), but gave shape {tuple(value.shape)} for a "
            "batch of one. Reduce over the other dimensions. Every example is scored alone, so a loss cannot "
            "compare the examples of a batch."
        )
    return value
