"""Running one operation on each example in turn, inside a pass that is otherwise batched.

Where the results have one shape they are stacked, and the pass goes on batched. Where they do not, as after a boolean
mask, they stay apart as a `Ragged` tensor, and operations on that run per example too, until the shapes agree again.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from hushgrad.aliases import KeywordArguments
from hushgrad.data.snapshots import same_bits
from hushgrad.gradients import internals
from hushgrad.gradients.branches import Branches
from hushgrad.gradients.internals import TorchFunction
from hushgrad.gradients.tape import Tape, Unbatchable

_PLAIN_VALUES = (bool, int, float, str, type(None), torch.Size, torch.dtype, torch.device, torch.layout)
_AUGMENTED_ASSIGNMENTS = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow", "and", "or")}


class Ragged(Tensor):
    """Stands for a tensor whose shape differs between examples. Only the mode that made it can compute with it.

    Attributes:
        parts: Each example's ordinary tensor.
    """

    parts: Sequence[Tensor]

    @staticmethod
    def __new__(cls: type["Ragged"], parts: Sequence[Tensor]) -> "Ragged":
        ragged = internals.make_wrapper(cls, (0,), dtype=parts[0].dtype, device=parts[0].device)
        ragged.parts = parts
        return ragged

    @classmethod
    def __torch_function__(
        cls, func: TorchFunction, types: Collection[type], args: Any = (), kwargs: Any = None
    ) -> NoReturn:
        raise Unbatchable("a tensor whose shape depends on the data is used where operations cannot be seen")

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


def tensors_in(value: object) -> Iterator[Tensor]:
    """Yield the tensors among an operation's arguments or results, however they are nested."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from tensors_in(part)
    elif isinstance(value, dict):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, slice):
        yield from tensors_in((value.start, value.stop, value.step))


def holds_no_object(value: object) -> bool:
    """Return whether `value` is made of tensors and plain values only, and so has nowhere else to keep state."""
    if isinstance(value, list | tuple):
        return all(map(holds_no_object, value))
    return isinstance(value, (Tensor, *_PLAIN_VALUES))


class PerExample:
    """Runs operations per example for one pass. Its methods are called outside `vmap`.

    Attributes:
        made_ragged: Whether any `Ragged` tensor exists in this pass.
        unwritable: Tensors that share memory in plain PyTorch but not here, or the reverse, with their versions. The
            pass is wrong if one is written to.
    """

    def __init__(self, tape: Tape, branches: Branches) -> None:
        self.made_ragged = False
        self.unwritable: list[tuple[Tensor, int]] = []
        self._tape = tape
        self._branches = branches

    def rows(self, tensor: Tensor) -> Sequence[Tensor]:
        """Return each example's value of an operand."""
        return tensor.parts if isinstance(tensor, Ragged) else self._tape.physical(tensor).unbind()

    def joined(self, parts: Sequence[Tensor], *, one_shape: bool = False) -> Tensor:
        """Return one tensor that stands for each example's part: batched if their shapes agree, or else ragged.

        Shapes may agree by chance, and then one more example would change the kernels that the others go on in. So
        where those must be fixed, only scalars are batched, and parts that are known to have `one_shape`.
        """
        first = parts[0]
        if any(part.dtype != first.dtype or part.requires_grad != first.requires_grad for part in parts):
            raise Unbatchable("the type of a result depends on the data")
        may_batch = one_shape or not first.ndim or not self._tape.fixed_shapes
        if may_batch and first.layout == torch.strided and all(part.shape == first.shape for part in parts):
            return self._tape.batched(torch.stack(list(parts)))
        return self._ragged(parts)

    def run(self, func: TorchFunction, args: Sequence[Any], kwargs: KeywordArguments, *, one_shape: bool) -> Any:
        """Return what `func` gives when it is called on each example's own operands.

        `one_shape` is whether the shapes of its results are taken to follow from those of its operands.
        """
        tape = self._tape
        operands = {id(tensor): tensor for tensor in tensors_in([args, kwargs])}
        own = {key: self.rows(tensor) for key, tensor in operands.items() if self._differs(tensor)}
        target = args[0] if args and _writes_to_first(func, kwargs) and internals.is_batched(args[0]) else None
        if target is not None:
            own[id(target)] = [row.clone() for row in own[id(target)]]
        # The memory of these is not each example's own, or is behind autograd's back.
        lent = [
            own[key][0] if key in own else tensor
            for key, tensor in operands.items()
            if not isinstance(tensor, Ragged) and tensor is not target
        ]
        versions = list(map(internals.version, lent))
        # Versions miss some writes, as to running statistics. Frozen parameters are large, and guarded with the model.
        shared = [t for t in lent if id(t) in operands and type(t) is Tensor and t.layout == torch.strided]
        copies = [tensor.detach().clone() for tensor in shared]
        results = []
        for example in range(tape.size):
            example_args, example_kwargs = _replaced([args, kwargs], own, example)
            results.append(func(*example_args, **example_kwargs))
        if list(map(internals.version, lent)) != versions or not all(map(same_bits, shared, copies)):
            raise Unbatchable("an operation that runs per example writes to a tensor that the examples share")
        if target is not None:
            internals.unbatched(target).copy_(torch.stack(list(own[id(target)])))
            return None if results[0] is None else target
        ragged = [tensor for tensor in operands.values() if isinstance(tensor, Ragged)]
        return self._merged(results, lambda parts: self._result(parts, ragged, lent, one_shape and not ragged))

    def _differs(self, tensor: Tensor) -> bool:
        return isinstance(tensor, Ragged) or internals.is_batched(tensor) or id(tensor) in self._tape.parameter_ids

    def _result(self, parts: Sequence[Tensor], ragged: list[Ragged], lent: list[Tensor], one_shape: bool) -> Tensor:
        """Return the tensor for one result, which may be a view of one of the operands `ragged` or `lent`."""
        for operand in ragged:
            if all(part is source for part, source in zip(parts, operand.parts, strict=True)):
                return operand
        is_ragged_view = any(any(map(internals.share_memory, parts, operand.parts)) for operand in ragged)
        result = self._ragged(parts) if is_ragged_view else self.joined(parts, one_shape=one_shape)
        viewed = [tensor for tensor in lent if any(internals.share_memory(part, tensor) for part in parts)]
        if viewed:
            watched = [*viewed, *(parts if isinstance(result, Ragged) else [internals.unbatched(result)])]
            self.unwritable += [(tensor, internals.version(tensor)) for tensor in watched]
        return result

    def _merged(self, results: Sequence[Any], join: Callable[[Sequence[Tensor]], Tensor]) -> Any:
        """Return one value for all the examples' `results`. Where plain values differ, the examples part ways."""
        first = results[0]
        if all(isinstance(result, Tensor) for result in results):
            return join(results)
        if (
            isinstance(first, list | tuple)
            and not isinstance(first, torch.Size)
            and any(True for _ in tensors_in(results))
        ):
            if any(type(result) is not type(first) or len(result) != len(first) for result in results):
                raise Unbatchable("the number of results depends on the data")
            return type(first)([self._merged(parts, join) for parts in zip(*results, strict=True)])
        if not all(isinstance(result, (*_PLAIN_VALUES, list)) for result in results):
            raise Unbatchable(f"each example gives a {type(first).__name__} of its own")
        firsts: dict[str, int] = {}
        kinds = [firsts.setdefault(repr(result), example) for example, result in enumerate(results)]
        return (
            first if len(firsts) == 1 else results[int(self._branches.choose(self._tape.batched(torch.tensor(kinds))))]
        )

    def _ragged(self, parts: Sequence[Tensor]) -> Ragged:
        self.made_ragged = True
        return Ragged(parts)


def _writes_to_first(func: TorchFunction, kwargs: KeywordArguments) -> bool:
    name = getattr(func, "__name__", "")
    in_place = name.endswith("_") and not name.endswith("__")
    return in_place or name == "__setitem__" or name in _AUGMENTED_ASSIGNMENTS or bool(kwargs.get("inplace"))


def _replaced(value: Any, own: dict[int, Sequence[Tensor]], example: int) -> Any:
    """Return `value` with each tensor in `own` replaced by one example's row of it."""
    if isinstance(value, Tensor):
        return own[id(value)][example] if id(value) in own else value
    if type(value) in (list, tuple):
        return type(value)([_replaced(part, own, example) for part in value])
    if type(value) is dict:
        return {name: _replaced(part, own, example) for name, part in value.items()}
    if isinstance(value, slice):
        return slice(*_replaced((value.start, value.stop, value.step), own, example))
    return value
