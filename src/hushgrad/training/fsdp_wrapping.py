"""Sharding a plain model with FSDP2, for a user who leaves it to Hushgrad how."""

from collections import Counter
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from hushgrad.errors import ModelError
from hushgrad.training.distributed import Ranks
from hushgrad.training.layout import is_fully_sharded

# Trained weights that are at most this fraction of a model, as adapters are, stay whole and need no gathering.
_WHOLE_FRACTION = 1 / 16


def sharded_model(make: Callable[[], nn.Module], ranks: Ranks, device: torch.device) -> nn.Module:
    """Return the model that `make` gives, sharded by rows over all the `ranks`, unless it is sharded already.

    It goes to `device` a layer at a time, so no device holds it whole. All the ranks call this.
    """
    # The ranks keep different rows, which must be those of one model.
    state = torch.get_rng_state()
    ranks.copy_from_rank_zero([state])
    torch.set_rng_state(state)
    model = make()
    if is_fully_sharded(model):
        return model
    whole = _kept_whole(model)
    mesh = init_device_mesh(device.type, (ranks.size,))
    holders = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    for layer in _layers(model):
        # A weight that is tied to one in another layer is left to the whole model.
        own = Counter(parameter for _, parameter in layer.named_parameters(remove_duplicate=False))
        if own and all(holders[parameter] == count for parameter, count in own.items()):
            fully_shard(layer, mesh=mesh, ignored_params=whole)
    fully_shard(model, mesh=mesh, ignored_params=whole)
    for parameter in whole:
        parameter.data = parameter.data.to(device)
    return model


def _kept_whole(model: nn.Module) -> set[nn.Parameter]:
    """Return the parameters that every rank keeps whole. The trained ones are all among them, or none is."""
    parameters = dict(model.named_parameters())
    trained = {parameter for parameter in parameters.values() if parameter.requires_grad}
    scalars = {parameter for parameter in parameters.values() if not parameter.ndim}
    if sum(map(torch.numel, trained)) <= _WHOLE_FRACTION * sum(map(torch.numel, parameters.values())):
        return trained | scalars
    for name, parameter in parameters.items():
        if parameter.requires_grad and not parameter.ndim:
            raise ModelError(f"The trained parameter {name!r} has no rows to shard. Give it the shape (1,).")
    return scalars


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost members of the lists of modules in `module`, such as a transformer's blocks."""
    for child in module.children():
        is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if isinstance(module, nn.ModuleList | nn.Sequential) and not is_list:
            yield child
        else:
            yield from _layers(child)
