"""Models and losses that cannot be trained privately as they are, and their remedies."""

from collections.abc import Iterable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from hushgrad.errors import ModelError

# Each loss that takes class weights, and the place of its target among its arguments.
WEIGHTED_LOSSES: dict[Any, int] = {F.cross_entropy: 1, F.nll_loss: 1}
if hasattr(F, "linear_cross_entropy"):
    WEIGHTED_LOSSES[F.linear_cross_entropy] = 2
_MOST_GROUPS = 32
_FEWEST_CHANNELS = 4


def screen_modules(modules: Iterable[tuple[str, nn.Module]]) -> None:
    """Refuse layers that would learn from data by any way but the clipped sum."""
    for name, module in modules:
        if isinstance(module, _BatchNorm) and (module.training or module.running_mean is None):
            problem = (
                "normalises by the statistics of a batch, which mixes examples and stores them without noise. "
                "Replace it with GroupNorm, as hg.replace_batch_norm(model) does, or keep fixed running "
                "statistics by putting it in eval mode"
            )
        elif isinstance(module, _InstanceNorm) and module.training and module.track_running_stats:
            problem = "stores running statistics without noise. Build it with track_running_stats=False"
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            problem = "rescales the rows that the data looks up, without noise. Build it with max_norm=None"
        elif isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            problem = "would exchange gradients before they are clipped. Pass its .module, under torchrun too"
        else:
            continue
        raise ModelError(f"{type(module).__name__} {name or '(the model)'!r} {problem}.")


def screen_parameters(parameters: dict[str, Tensor]) -> None:
    if not parameters:
        raise ModelError("The model has no trainable parameter. Set requires_grad=True on those to train.")
    for name, parameter in parameters.items():
        if nn.parameter.is_lazy(parameter):
            raise ModelError(f"Parameter {name!r} is uninitialised. Run the model once on made-up input first.")
        if not parameter.is_floating_point():
            raise ModelError(f"Parameter {name!r} is {parameter.dtype}; only real floating point is supported.")
        if parameter._post_accumulate_grad_hooks:
            raise ModelError(
                f"Parameter {name!r} has a post-accumulate-grad hook, which would see gradients without noise. "
                "Remove the hook."
            )
    if len(devices := {parameter.device for parameter in parameters.values()}) > 1:
        raise ModelError(f"The parameters lie on {sorted(map(str, devices))}. Move the model to one device.")


def refuse_weighted_mean(loss: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """The arguments are as a mode receives them: the tensors by place, and all the rest by name."""
    weighted_mean = kwargs.get("weight") is not None and kwargs.get("reduction") == "mean"
    if weighted_mean and not args[WEIGHTED_LOSSES[loss]].is_floating_point():
        raise ModelError(
            "The loss takes a class-weighted mean, which divides by the weights in the batch. Each example is a "
            'batch of its own here, so the weights would cancel. Use reduction="none".'
        )


def checked_loss(value: object) -> Tensor:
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


def replace_batch_norm(model: nn.Module) -> dict[str, str]:
    """Replace every BatchNorm in `model` by a GroupNorm, in place, and say what each became.

    The scale and shift stay the same parameter objects, so an optimizer made earlier still holds them.
    The running statistics are dropped. A group has at least four channels where there are that many.
    """
    found = [item for item in model.named_modules(remove_duplicate=False) if isinstance(item[1], _BatchNorm)]
    for name, old in found:
        if not name:
            raise ModelError("The model itself is a BatchNorm. Put it in an nn.Sequential to replace it.")
        if old.num_features < (2 if isinstance(old, nn.BatchNorm1d) else 1):
            raise ModelError(
                f"{type(old).__name__} {name!r} has {old.num_features} features, so a group could hold a single "
                "value, which normalises to zero. Remove the layer, or initialise it if it is lazy."
            )
    changes = {}
    for name, old in found:
        most = max(1, min(_MOST_GROUPS, old.num_features // _FEWEST_CHANNELS))
        groups = next(n for n in range(most, 0, -1) if old.num_features % n == 0)
        new = nn.GroupNorm(groups, old.num_features, old.eps, old.affine).train(old.training)
        new.weight, new.bias = old.weight, old.bias
        model.set_submodule(name, new)
        changes[name] = f"{type(old).__name__}({old.num_features}) -> GroupNorm({groups}, {old.num_features})"
    return changes
