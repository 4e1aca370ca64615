"""The middle tier: a batched pass for models that plain `vmap` cannot run.

It runs an awkward operation per example and keeps the rest batched. It also follows activation checkpointing, custom
autograd functions, changes to `requires_grad`, and losses that take gradients. Each gives what it would give one
example alone, or the pass raises `Unbatchable`.
"""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function

from hushgrad.aliases import KeywordArguments
from hushgrad.data.surroundings import Surroundings
from hushgrad.gradients import internals
from hushgrad.gradients.autograd_hooks import refuse_autograd_hooks
from hushgrad.gradients.branches import Branches
from hushgrad.gradients.indices import INDEXING_FUNCTIONS, check_indices
from hushgrad.gradients.interception import NEEDS_REAL_TENSORS, Interception, inference_kernels_off
from hushgrad.gradients.internals import TorchFunction
from hushgrad.gradients.monkeypatches import Monkeypatches
from hushgrad.gradients.per_example import PerExample, Ragged, holds_no_object, tensors_in
from hushgrad.gradients.rules.differentiated import differentiable_linear, gradients_in_loss
from hushgrad.gradients.rules.ragged import RAGGED_RULES
from hushgrad.gradients.tape import Decline, Differentiates, Tape, Unbatchable
from hushgrad.gradients.validators import WEIGHTED_LOSSES, refuse_weighted_mean

_SETS_REQUIRES_GRAD = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
# Products with a quantised weight that treat each row of their first argument alone. With an outlier threshold,
# `MatMul8bitLt` picks columns from all its rows, so it is not here.
_ROW_WISE = {
    "bitsandbytes.autograd._functions.MatMul4Bit",
    "bitsandbytes.autograd._functions.MatMul8bitFp",
    "bitsandbytes.gemm_4bit.default",
}
# These are given a layer's state, but carry only its quantised weight to the next call or to the backward pass.
_KEEP_ONLY_WEIGHTS = {*_ROW_WISE, "bitsandbytes.autograd._functions.MatMul8bitLt"}
_ORIGINAL_APPLY = vars(torch.autograd.Function)["apply"]
_ORIGINAL_CHECKPOINT_SETUP = getattr(torch.utils.checkpoint, internals.CHECKPOINT_SETUP)


@dataclass(frozen=True)
class _Apply:
    """The `apply` of a custom autograd function, as an operation that a mode can be given."""

    function: type[torch.autograd.Function]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _ORIGINAL_APPLY.__get__(None, self.function)(*args, **kwargs)

    def __str__(self) -> str:
        return f"{self.function.__module__}.{self.function.__qualname__}"

    __repr__ = __str__


class FlexibleInterception(Interception):
    """An `Interception` that finds another way where `vmap` has none.

    Args:
        tape: The pass's tape.
        branches: The pass's branches.
        parameters: The trained parameters, by name.
        measure_memory: Whether to count the memory of the results.
    """

    def __init__(self, tape: Tape, branches: Branches, parameters: dict[str, Tensor], *, measure_memory: bool) -> None:
        super().__init__(tape, branches, measure_memory=measure_memory)
        tape.follows_checkpoints = True
        self._parameters = parameters
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._per_example = PerExample(tape, branches)
        self._surroundings: dict[_Apply, Surroundings] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Return a context for the whole pass, in which custom functions and checkpoints come to this mode."""
        outer = getattr(_THREAD, "mode", None)
        _THREAD.mode = self
        try:
            with _PATCHES:
                yield
        finally:
            _THREAD.mode = outer

    def begin(self) -> None:
        if self.tape.differentiated:
            # Inside another transform, such as `torch.func.grad`, no view can be made.
            for parameter in self._parameters.values():
                self.tape.own_view(parameter)

    def result(self, loss: Tensor) -> Tensor:
        return loss.reshape(()).clone() if isinstance(loss, Ragged) else loss

    def check(self) -> None:
        super().check()
        if any(internals.version(tensor) != version for tensor, version in self._per_example.unwritable):
            raise Unbatchable("a view that was made per example is written to")
        self._per_example.unwritable.clear()

    def recompute(self, segment: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        """Run a checkpointed `segment` again in the backward pass, just as it ran in the forward pass."""
        outer = self.tape.recomputing
        self.tape.recomputing = True
        try:
            with self.installed(), inference_kernels_off(), internals.vmap_level(self.tape.size), self.watching():
                segment(*args, **kwargs)
        finally:
            self.tape.recomputing = outer

    def __torch_function__(
        self, func: TorchFunction, types: Collection[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._per_example.made_ragged and any(isinstance(t, Ragged) for t in tensors_in([args, kwargs])):
            return self._guarded(self._on_ragged, func, args, kwargs or {})
        if func is internals.custom_function_call:
            return self._guarded(self._custom_function, _Apply(args[0]), args[1:], kwargs or {})
        if isinstance(func, _Apply):
            return self._guarded(self._custom_function, func, args, kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)

    def _special(self, func: TorchFunction, args: Any, kwargs: KeywordArguments) -> Any:
        if func in _SETS_REQUIRES_GRAD:
            return self._set_requires_grad(func, args, kwargs)
        if func is not torch.autograd.grad:
            return super()._special(func, args, kwargs)
        if not self.tape.differentiated:
            raise Differentiates("the loss takes a gradient")
        if not self._at_own_level():
            return func(*args, **kwargs)  # This is how `torch.func.grad` works.
        with internals.outside_vmap():
            return gradients_in_loss(self.tape, *args, **kwargs)

    def _ordinary(self, func: TorchFunction, args: Any, kwargs: KeywordArguments) -> Any:
        if func is Tensor.requires_grad_:
            return self._set_requires_grad(func, args, kwargs)
        if not self._at_own_level():
            return super()._ordinary(func, args, kwargs)
        try:
            if isinstance(func, internals.Operator) and str(func) in _ROW_WISE:
                return self._row_wise(func, args, kwargs)
            return super()._ordinary(func, args, kwargs)
        except (torch.OutOfMemoryError, internals.StopRecomputation):
            raise
        except (RuntimeError, Decline):
            # What `vmap` refuses, it refuses before it writes. An error in the data comes again from one example.
            return self._each(func, args, kwargs)

    def _note_precision(self, result: object) -> None:
        for tensor in tensors_in(result):
            super()._note_precision(tensor.parts[0] if isinstance(tensor, Ragged) else tensor)

    def _rule(self, func: TorchFunction) -> TorchFunction | None:
        if not self.tape.differentiated:
            return super()._rule(func)
        # A rule's backward pass uses its weight without a record, so a gradient of that gradient would be lost.
        return differentiable_linear if func is F.linear else None

    def _at_own_level(self) -> bool:
        return internals.current_level() == self.tape.level

    def _each(self, func: TorchFunction, args: Any, kwargs: KeywordArguments, *, one_shape: bool = False) -> Any:
        if not self._at_own_level() or kwargs.get("generator") is not None or kwargs.get("out") is not None:
            raise Unbatchable(f"{func} cannot run per example")
        if getattr(func, "__name__", "") == "__set__":
            raise Unbatchable("an attribute of a tensor, such as its `data`, is assigned")
        with internals.outside_vmap():
            return self._per_example.run(func, args, kwargs, one_shape=one_shape)

    def _on_ragged(self, func: TorchFunction, args: Any, kwargs: KeywordArguments) -> Any:
        # A masked example's part could hold an index that only its own branch keeps in range.
        if func in NEEDS_REAL_TENSORS or self.branches.masked:
            raise Unbatchable("a tensor whose shape depends on the data is used in a way that cannot be followed")
        if func in WEIGHTED_LOSSES:
            refuse_weighted_mean(func, args, kwargs)
        if isinstance(func, _Apply):
            return self._custom_function(func, args, kwargs)
        if func in RAGGED_RULES and self._at_own_level() and not self.tape.differentiated:
            try:
                with internals.outside_vmap():
                    return RAGGED_RULES[func](self.tape, self._per_example, *args, **kwargs)
            except (Decline, TypeError):
                pass
        return self._each(_with_index_check(func), args, kwargs)

    def _custom_function(self, func: Any, args: Any, kwargs: KeywordArguments) -> Any:
        if func.function.__name__ == internals.CHECKPOINT_INPUT_SAVER:
            with internals.outside_vmap():
                return func(*args, **kwargs)
        if func.function is torch.utils.checkpoint.CheckpointFunction:
            return self._reentrant_checkpoint(*args)
        if str(func) in _ROW_WISE:
            try:
                return self._row_wise(func, args, kwargs)
            except Decline:
                pass
        guarded = partial(_without_trained_parameters, func, self.tape.parameter_ids)
        with self._sharing_nothing(func, args, kwargs):
            return self._each(guarded, args, kwargs, one_shape=True)

    @contextmanager
    def _sharing_nothing(self, func: _Apply, args: Any, kwargs: KeywordArguments) -> Iterator[None]:
        """Refuse a custom function that can keep something outside its context object.

        All the examples go forward before any goes back, and nothing is restored in between. So what it kept there for
        one example would reach the others.
        """
        if func not in self._surroundings:
            self._surroundings[func] = Surroundings(func.function)
        surroundings = self._surroundings[func]
        if surroundings.modules or not (str(func) in _KEEP_ONLY_WEIGHTS or holds_no_object([*args, *kwargs.values()])):
            raise Unbatchable(f"{func} is given a module or another object, through which examples could mix")
        with surroundings.saved() as saved:
            yield
            if saved.has_changed():
                raise Unbatchable(f"{func} writes to its class, a closure or a global variable")

    def _row_wise(self, func: TorchFunction, args: Any, kwargs: KeywordArguments) -> Tensor:
        """Run `func` once on the rows of all the examples. Its other operands must be frozen, and shared."""
        tape = self.tape
        others = tensors_in([args[1:], kwargs])
        if isinstance(args[0], Ragged) or any(tape.weight(tensor).block is not None for tensor in others):
            raise Decline
        with internals.outside_vmap():
            inputs = tape.physical(args[0])
            return tape.batched(
                func(inputs.flatten(0, -2), *args[1:], **kwargs).unflatten(0, inputs.shape[:-1]).clone()
            )

    def _reentrant_checkpoint(self, segment: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        """Run the other kind of checkpoint, whose backward pass would add to the parameters' `.grad`."""
        with self:
            # This kind passes no gradient into a segment whose inputs need none, nor out of a nested result.
            needs_gradient = any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
            with torch.set_grad_enabled(needs_gradient and torch.is_grad_enabled()):
                result = torch.utils.checkpoint.checkpoint(
                    segment, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state
                )
        if not all(
            part is None or isinstance(part, Tensor) for part in (result if type(result) is tuple else [result])
        ):
            raise Unbatchable("a reentrant checkpoint returns something other than tensors")
        return result

    def _set_requires_grad(self, func: TorchFunction, args: Any, kwargs: KeywordArguments) -> Any:
        tensor = args[0]
        if not self._at_own_level():
            return func(*args, **kwargs)
        with internals.outside_vmap():
            result = func(internals.wrapped(tensor) if internals.is_batched(tensor) else tensor, *args[1:], **kwargs)
            if id(tensor) in self._names:
                self.tape.set_trained(tensor, self._names[id(tensor)], tensor.requires_grad)
        return None if result is None else tensor


def _with_index_check(func: TorchFunction) -> TorchFunction:
    """Return `func`, or if it takes indices a function that checks them first, as `check_indices` does."""
    if func not in INDEXING_FUNCTIONS:
        return func

    @wraps(func)  # Its name says whether it writes in place.
    def checked(*args: Any, **kwargs: Any) -> Any:
        check_indices(func, args, kwargs)
        return func(*args, **kwargs)

    return checked


class _RefusesParameters(TorchFunctionMode):
    def __init__(self, parameter_ids: Collection[int]) -> None:
        super().__init__()
        self._parameter_ids = parameter_ids

    def __torch_function__(
        self, func: TorchFunction, types: Collection[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(id(tensor) in self._parameter_ids for tensor in tensors_in([args, kwargs])):
            raise Unbatchable("a custom autograd function uses a trained parameter that is not among its arguments")
        return func(*args, **(kwargs or {}))


def _without_trained_parameters(func: _Apply, parameter_ids: Collection[int], *args: Any, **kwargs: Any) -> Any:
    """Call `func`. One that reaches for a parameter itself would find that parameter's gradient out of sight."""
    with _RefusesParameters(parameter_ids):
        return func(*args, **kwargs)


def _apply(function: type[torch.autograd.Function], *args: Any, **kwargs: Any) -> Any:
    if getattr(_THREAD, "mode", None) is None or not internals.is_mode_active() or internals.current_level() is None:
        return _Apply(function)(*args, **kwargs)
    return handle_torch_function(_Apply(function), (), *args, **kwargs)


def _checkpoint_setup(segment: Callable[..., object], *args: Any, **kwargs: Any) -> Any:
    mode = getattr(_THREAD, "mode", None)
    if mode is not None and internals.current_level() == mode.tape.level:
        refuse_autograd_hooks()
        segment = partial(mode.recompute, segment)
    return _ORIGINAL_CHECKPOINT_SETUP(segment, *args, **kwargs)


_THREAD = threading.local()
_PATCHES = Monkeypatches(
    {
        (torch.autograd.Function, "apply"): classmethod(_apply),
        (torch.utils.checkpoint, internals.CHECKPOINT_SETUP): _checkpoint_setup,
    }
)
