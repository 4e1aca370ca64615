"""The check that a task's model function gives each run weights of its own."""

from torch import nn

from hushgrad.errors import ModelError


def refuse_shared_weights(first: nn.Module, second: nn.Module) -> None:
    """`first` and `second` come from two calls of the function."""
    one, other = (
        {p.untyped_storage().data_ptr() for p in model.parameters() if p.requires_grad and p.numel()}
        for model in (first, second)
    )
    if one & other:
        raise ModelError(
            "The task's model function returns the same weights each time, so each run would go on from the last. "
            "Build a new model in it, or return a copy.deepcopy."
        )
