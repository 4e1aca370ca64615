"""Checking indices before a kernel does, since an accelerator answers one that is out of range by ending the process.

A check waits for the device, so it is made only where a failing example counts as zero and the process must go on.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad.aliases import KeywordArguments
from hushgrad.data import failures
from hushgrad.gradients import internals
from hushgrad.gradients.internals import TorchFunction


def check_indices(func: TorchFunction, args: tuple[Any, ...], kwargs: KeywordArguments) -> None:
    """Raise if one of the `INDEXING_FUNCTIONS` is given an index, a token or a label that is out of range."""
    if failures.are_contained():
        _CHECKS[func](*args, **kwargs)


def _lookup(input: Tensor, weight: Tensor, *_: object, **__: object) -> None:
    _require(input, 0, weight.shape[0] - 1)


def _class_loss(input: Tensor, target: Tensor, *_: object, ignore_index: int = -100, **__: object) -> None:
    if not target.is_floating_point():
        _require(target, 0, input.shape[min(1, input.ndim - 1)] - 1, ignored=ignore_index)


def _binary_loss(input: Tensor, target: Tensor, *_: object, **__: object) -> None:
    _require(input, 0, 1)
    _require(target, 0, 1)


def _one_hot(input: Tensor, num_classes: int = -1) -> None:
    _require(input, 0, num_classes - 1 if num_classes > 0 else torch.iinfo(torch.int64).max)


def _along(input: Tensor, dim: int, index: Tensor, *_: object, **__: object) -> None:
    _require(index, 0, input.shape[dim] - 1 if input.ndim else 0)


def _subscript(tensor: Tensor, key: object, *_: object) -> None:
    parts = key if isinstance(key, tuple) else (key,)
    widths = list(map(_dimensions_taken, parts))
    dimension = 0
    for part, width in zip(parts, widths, strict=True):
        if isinstance(part, Tensor) and not _is_mask(part):
            _require(part, -tensor.shape[dimension], tensor.shape[dimension] - 1)
        dimension += tensor.ndim - sum(widths) if part is ... else width


def _dimensions_taken(part: object) -> int:
    if isinstance(part, Tensor) and _is_mask(part):
        return part.ndim
    return 0 if part is None or part is ... or isinstance(part, bool) else 1


def _is_mask(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.bool, torch.uint8)


def _require(tensor: Tensor, lowest: int, highest: int, *, ignored: int | None = None) -> None:
    values = internals.unbatched(tensor) if internals.is_batched(tensor) else tensor
    values = values if values.is_floating_point() else values.long()
    valid = (values >= lowest) & (values <= highest)
    if ignored is not None:
        valid |= values == ignored
    if not valid.all():
        raise IndexError(f"An index, token, label or probability is outside {lowest} to {highest}.")


_TAKE_AN_INDEX = ("gather", "index_select", "scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy")
_CHECKS: dict[TorchFunction, Callable[..., None]] = {
    **dict.fromkeys([F.embedding, F.embedding_bag], _lookup),
    **dict.fromkeys([F.cross_entropy, F.nll_loss], _class_loss),
    F.binary_cross_entropy: _binary_loss,
    F.one_hot: _one_hot,
    **dict.fromkeys([Tensor.__getitem__, Tensor.__setitem__], _subscript),
    **{getattr(owner, name): _along for owner in (torch, Tensor) for name in _TAKE_AN_INDEX},
    **{getattr(Tensor, name + "_"): _along for name in _TAKE_AN_INDEX if hasattr(Tensor, name + "_")},
}
INDEXING_FUNCTIONS = frozenset(_CHECKS)
