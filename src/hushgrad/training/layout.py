"""Where a model's weights are: whole on every rank, or sharded by FSDP2 as `training.fsdp` describes."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from torch import Tensor, nn

from hushgrad.aliases import StateDict
from hushgrad.gradients.guard import Parameters
from hushgrad.gradients.state import writes_undone


class Layout:
    """The layout of a model that every rank holds whole."""

    is_sharded = False

    def gathering(self, purpose: str, also: Iterable[Tensor] = ()) -> AbstractContextManager[None]:
        """Return a context that all the ranks enter for `purpose`. Inside it, any rank alone may use the whole model.

        It may call `whole` on the tensors `also`, too. An error on one rank is raised on all at the end.
        """
        return nullcontext()

    def running(self, purpose: str) -> AbstractContextManager[None]:
        """Return a `gathering` for the user's own code, whose writes to shards are undone and refused."""
        return nullcontext()

    def evaluating(self, model: nn.Module, loss: object) -> AbstractContextManager[None]:
        """Return a context in which all the ranks run `loss` on `model` in step. Whatever that writes is undone."""
        return writes_undone(model, loss)

    def summing(self, trained: Parameters, batch_size: int) -> AbstractContextManager[None]:
        """Return a `gathering` in which each rank clips its part of a batch of about `batch_size` units."""
        return nullcontext()

    def parameters(self, model: nn.Module) -> Parameters:
        """Return the parameters of `model` that the optimizer knows, by name."""
        return dict(model.named_parameters())

    def own_parameters(self, parameters: Parameters) -> Parameters:
        """Return the parameters that the optimizer knows, for those that the model has during a `gathering`."""
        return parameters

    def own_gradients(self, parameters: Parameters, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return this rank's noised `gradients` as the optimizer takes them for `parameters`. They are used up."""
        return gradients

    def whole(self, tensor: Tensor) -> Tensor:
        """Return all the values of `tensor`, during a `gathering`."""
        return tensor

    def is_split(self, tensor: Tensor) -> bool:
        """Return whether each rank holds some rows of `tensor`, during a `gathering`."""
        return False

    def write_shards(self, folder: Path, tensors: Mapping[str, Tensor]) -> list[str]:
        """Have every rank write its rows of split `tensors`, and return what `shard_files.write_shard` gave each.

        Only rank zero calls this, during a `gathering`.
        """
        raise NotImplementedError

    def own_part(self, values: Tensor, like: object) -> Tensor:
        """Return what this rank is to hold of `values`, if they are to be laid out as the tensor `like` is."""
        return values

    def own_state(self, weights: StateDict) -> StateDict:
        """Return `weights`, which the model is to load, laid out as its own are."""
        return weights


def is_fully_sharded(model: object) -> bool:
    """Return whether `fully_shard` was applied to `model` or a part of it."""
    fsdp = sys.modules.get("torch.distributed.fsdp")  # It is slow to import, and whoever shards a model has done so.
    if fsdp is None or not isinstance(model, nn.Module):
        return False
    return any(isinstance(module, fsdp.FSDPModule) for module in model.modules())


def is_distributed(tensor: object) -> bool:
    """Return whether `tensor` is a `DTensor`."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)
