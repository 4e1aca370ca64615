"""How the engine meets weights that are sharded over several ranks.

The engine is given an ordinary model in which each sharded weight is a `ShardedWeight`: a tensor that has a shape but
no values, and gathers them for each operation that reads it. That happens below `vmap` and autograd, so every tier of
the engine and the backward pass work unchanged, and no gathered weight outlives its operation.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from operator import itemgetter
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from hushgrad.errors import ModelError
from hushgrad.gradients import internals
from hushgrad.gradients.accumulator import Accumulator, Term


class Shards(Protocol):
    """The ranks that hold the shards of the weights, and those of the clipped sum."""

    @property
    def count(self) -> int:
        """The number of ranks."""

    def add_to_sum(self, name: str, values: Tensor) -> None:
        """Add a vector with the elements of the trained parameter `name` to the ranks' shards of the sum."""

    def own_sum(self) -> tuple[Tensor, dict[str, Tensor]]:
        """Return this rank's shard of the finished sum as a vector, and its views by parameter."""


class ShardedWeight(Tensor):
    """A sharded weight, or a view or cast of one. It cannot be written to.

    Args:
        template: A tensor on the meta device with the shape, strides and type.
        device: Where the values will be.
        gather: Returns the values.
        shards: Who holds them.
    """

    __torch_function__ = internals.no_torch_function

    def __new__(
        cls, template: Tensor, device: torch.device, gather: Callable[[], Tensor], shards: Shards
    ) -> "ShardedWeight":
        return internals.make_wrapper(
            cls, template.shape, template.stride(), template.storage_offset(), dtype=template.dtype, device=device
        )

    def __init__(self, template: Tensor, device: torch.device, gather: Callable[[], Tensor], shards: Shards) -> None:
        self.shards = shards
        self._template = template
        self._gather = gather
        self._identity = id(gather)

    def to_dense(self, *_: object, **__: object) -> Tensor:
        """Return the values as an ordinary tensor, which is what code that stores a tensor asks for first."""
        return self._gather()

    def data_ptr(self) -> int:
        """Return a number that the views of one weight have in common, as they would an address."""
        return self._identity

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, _: Tensor) -> None:
        _refuse_write()

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"ShardedWeight(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: internals.Operator, types: Collection[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with internals.modes_off():
            if _only_reinterprets(func, args, kwargs):
                return args[0]._deferred(func, args[1:], {key: kwargs[key] for key in kwargs.keys() - {"device"}})
            if any(map(has_sharded, internals.written_operands(func, args, kwargs))):
                _refuse_write()
            return func(*map(_gathered, args), **{key: _gathered(value) for key, value in kwargs.items()})

    def _deferred(self, func: internals.Operator, args: Any, kwargs: Any) -> "ShardedWeight | list[ShardedWeight]":
        """Return the result of a view or cast without its values, so that autograd keeps none for the backward pass."""
        gather = self._gather
        templates = func(self._template, *args, **kwargs)

        def derived(template: Tensor, pick: Callable[[Any], Tensor]) -> ShardedWeight:
            weight = ShardedWeight(template, self.device, lambda: pick(func(gather(), *args, **kwargs)), self.shards)
            weight._identity = self._identity
            return weight

        if isinstance(templates, Tensor):
            return derived(templates, lambda result: result)
        return [derived(template, itemgetter(index)) for index, template in enumerate(templates)]


def has_sharded(values: object) -> bool:
    """Return whether `values` is a `ShardedWeight`, or a list or tuple with one."""
    return any(map(has_sharded, values)) if isinstance(values, list | tuple) else isinstance(values, ShardedWeight)


def held_bytes(tensor: Tensor) -> int:
    """Return about how much of `tensor` this rank holds."""
    size = tensor.numel() * tensor.element_size()
    return size // tensor.shards.count if isinstance(tensor, ShardedWeight) else size


def _only_reinterprets(func: internals.Operator, args: Any, kwargs: Any) -> bool:
    """Return whether an operation is a view of a sharded weight, or a cast on its own device."""
    if not (func.is_view or func is internals.cast) or not isinstance(args[0], ShardedWeight):
        return False
    moves = kwargs.get("device") not in (None, args[0].device)
    return not moves and not any(isinstance(value, Tensor | torch.device) for value in args[1:])


def _gathered(value: Any) -> Any:
    if isinstance(value, ShardedWeight):
        return value.to_dense()
    return [_gathered(part) for part in value] if has_sharded(value) else value


def _refuse_write() -> NoReturn:
    raise ModelError(
        "Running the model writes to a sharded weight, or to a view or cast of one. Remove the write, or make it on a "
        "clone."
    )


class ScatteringAccumulator:
    """Takes the place of an `Accumulator` where the trained weights are sharded.

    One parameter at a time, it sums a microbatch's clipped gradients and hands the result to the ranks that hold that
    parameter's shards. What it gives back is this rank's shard of the sum over all the ranks.
    """

    def __init__(self, parameters: dict[str, Tensor], clip: float, dtype: torch.dtype, shards: Shards) -> None:
        self._parameters = parameters
        self._clip = clip
        self._dtype = dtype
        self._shards = shards

    def add(self, terms: Iterable[Term], units: int) -> None:
        """Add the scaled gradients of so many `units`."""
        by_parameter = defaultdict(list)
        for term in terms:
            by_parameter[term[0]].append(term)
        for name, own_terms in by_parameter.items():
            parameter = self._parameters[name]
            accumulator = Accumulator({name: parameter}, self._clip, self._dtype, parameter.device)
            accumulator.add(own_terms, units)
            self._shards.add_to_sum(name, accumulator.result()[0])

    def result(self) -> tuple[Tensor, dict[str, Tensor]]:
        """Return this rank's shard of the sum as a vector, and its views by parameter."""
        return self._shards.own_sum()

    def by_name(self, flat: Tensor) -> NoReturn:
        raise RuntimeError("No rank has a whole vector of a sharded sum.")

    assign = by_name
