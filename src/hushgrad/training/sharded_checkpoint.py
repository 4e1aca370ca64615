"""Reading a checkpoint from or into a sharded run. Rank zero reads a tensor at a time, and each rank keeps its part."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import safetensors
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hushgrad.aliases import JsonValue, StateDict
from hushgrad.training import checkpoint, shard_files
from hushgrad.training.distributed import Ranks
from hushgrad.training.layout import Layout


def read_shards(path: Path, ranks: Ranks, layout: Layout, model: nn.Module, optimizer: Optimizer) -> StateDict:
    """Return the state in the checkpoint at `path`, with what belongs to a sharded parameter sharded like it.

    All the ranks call this. The checkpoint may be from any number of ranks, and from a model that was not sharded.
    """
    with ExitStack() as stack:
        readers: dict[str, Callable[[str], Tensor]] = {}

        def describe() -> JsonValue:
            checkpoint.verify(path)
            file = stack.enter_context(safetensors.safe_open(path, "pt"))
            metadata = file.metadata()
            kinds = shard_files.kinds_of({key: file.get_tensor(key) for key in file.keys()})  # noqa: SIM118
            readers.update(dict.fromkeys(kinds, lambda key: file.get_tensor(key).clone()))
            if "shards" in metadata:
                shards = json.loads(metadata["shards"])
                readers.update(dict.fromkeys(shards["tensors"], stack.enter_context(shard_files.opened(path, shards))))
                kinds |= shards["tensors"]
            return [json.loads(metadata["state"]), kinds]

        tree, kinds = ranks.on_rank_zero(describe)
        templates = shard_files.templates_of(kinds)
        owners = _owners(checkpoint.restored(tree, templates), model, optimizer)
        tensors = {}
        for key, template in templates.items():
            values = readers[key](key) if ranks.leads else torch.empty_like(template, device="cpu")
            ranks.copy_from_rank_zero([values])
            tensors[key] = layout.own_part(values, owners.get(id(template)))
    return checkpoint.restored(tree, tensors)


def _owners(state: StateDict, model: nn.Module, optimizer: Optimizer) -> dict[int, Tensor | None]:
    """Return the model's tensor that each weight, average and optimizer's buffer in `state` belongs to, by its id."""
    # An average goes by the parameters' names, which a wrapper, as for activation checkpointing, changes.
    own = model.state_dict() | dict(model.named_parameters())
    owners: dict[int, Tensor | None] = {}
    for weights in (state.get("model", {}), state.get("average", {}).get("weights", {})):
        owners |= {id(tensor): own.get(name) for name, tensor in weights.items()}
    parameters = dict(enumerate(parameter for group in optimizer.param_groups for parameter in group["params"]))
    for index, buffers in state.get("optimizing", {}).get("optimizer", {}).get("state", {}).items():
        owners |= {id(tensor): parameters.get(index) for tensor in checkpoint.tensors_in(buffers)}
    return owners
