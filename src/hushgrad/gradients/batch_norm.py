"""Replacing BatchNorm, which mixes examples, by GroupNorm, which does not."""

import copy

import torch
from torch import Tensor, nn

from hushgrad.errors import ModelError
from hushgrad.gradients import internals

_MAX_GROUPS = 32
_MIN_CHANNELS_PER_GROUP = 4


class GroupNormThenLayers(nn.GroupNorm):
    """GroupNorm followed by its submodules in order, such as the dropout and activation of timm's BatchNormAct2d."""

    def forward(self, input: Tensor) -> Tensor:
        """Normalise `input`, and return what the submodules make of it."""
        return _through_children(self, super().forward(input))


def replace_batch_norm(model: nn.Module) -> dict[str, str]:
    """Replace every BatchNorm in `model` by a GroupNorm, in place.

    The scale and shift stay the same parameter objects, so an optimizer made earlier still holds them. The running
    statistics are dropped, so for a pretrained network put the layers in eval mode instead. A layer gets at most 32
    groups, of at least four channels where there are that many. A subclass that applies its submodules after
    normalising keeps them.

    Args:
        model: the model to change.

    Returns:
        For each replaced layer's name, a description of what it became.

    Raises:
        ModelError: if a layer does anything else, has too few features, or is the model itself. Nothing is then
            replaced.
    """
    found = [item for item in model.named_modules(remove_duplicate=False) if isinstance(item[1], internals.BatchNorm)]
    for name, old in found:
        _check_replaceable(name, old)
    changes = {}
    for name, old in found:
        max_groups = max(1, min(_MAX_GROUPS, old.num_features // _MIN_CHANNELS_PER_GROUP))
        groups = next(n for n in range(max_groups, 0, -1) if old.num_features % n == 0)
        children = dict(old.named_children())
        kind = GroupNormThenLayers if children else nn.GroupNorm
        new = kind(groups, old.num_features, old.eps, old.affine).train(old.training)
        new.weight = old.weight
        new.bias = old.bias
        for child_name, child in children.items():
            new.add_module(child_name, child)
        model.set_submodule(name, new)
        layers = [f"GroupNorm({groups}, {old.num_features})", *(type(child).__name__ for child in children.values())]
        changes[name] = f"{type(old).__name__}({old.num_features}) -> {', '.join(layers)}"
    return changes


def _check_replaceable(name: str, layer: internals.BatchNorm) -> None:
    if not name:
        raise ModelError("The model itself is a BatchNorm. Put it in an nn.Sequential to replace it.")
    if layer.num_features < (2 if isinstance(layer, nn.BatchNorm1d) else 1):
        raise ModelError(
            f"{type(layer).__name__} {name!r} has {layer.num_features} features, so a group could hold a single "
            "value, which normalises to zero. Remove the layer, or initialise it if it is lazy."
        )
    is_plain = type(layer) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    has_additions = internals.has_forward_hooks(layer) or list(layer.children()) or "forward" in vars(layer)
    if (has_additions or not is_plain) and not _only_normalises_then_applies_children(layer):
        raise ModelError(
            f"{type(layer).__name__} {name!r} does more than normalise and then apply its submodules, and a GroupNorm "
            "would lose that. Put it in eval mode, or replace it yourself. Nothing was replaced."
        )


@torch.no_grad()
def _only_normalises_then_applies_children(layer: internals.BatchNorm) -> bool:
    """Compare a copy of the layer with plain batch normalisation followed by its submodules, on made-up input."""
    if not dict(layer.named_parameters(recurse=False)).keys() <= {"weight", "bias"}:
        return False
    if isinstance(layer, nn.BatchNorm3d):
        rank = 5
    elif isinstance(layer, nn.BatchNorm1d):
        rank = 3
    else:
        rank = 4
    generator = torch.Generator().manual_seed(0)
    inputs = 10 * torch.randn(4, layer.num_features, *[3] * (rank - 2), generator=generator)
    try:
        duplicate = copy.deepcopy(layer).to("cpu", torch.float32)
        for parameter in duplicate.parameters(recurse=False):
            parameter.uniform_(1, 5, generator=generator)
        for training in (False, True):
            duplicate.train(training)
            with torch.random.fork_rng(devices=[]):
                found = duplicate(inputs.clone())
            with torch.random.fork_rng(devices=[]):
                use_batch = training or duplicate.running_mean is None
                normalised = nn.functional.batch_norm(
                    inputs,
                    duplicate.running_mean,
                    duplicate.running_var,
                    duplicate.weight,
                    duplicate.bias,
                    use_batch,
                    0,
                    duplicate.eps,
                )
                expected = _through_children(duplicate, normalised)
            if found.shape != expected.shape or not torch.allclose(found, expected, rtol=1e-3, atol=1e-3):
                return False
    except Exception:  # It takes other arguments or shapes than a BatchNorm does.
        return False
    return True


def _through_children(layer: nn.Module, values: Tensor) -> Tensor:
    for child in layer.children():
        values = child(values)
    return values
