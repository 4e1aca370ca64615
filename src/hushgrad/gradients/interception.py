"""The mode that sees every tensor operation of a vectorized pass and decides how it runs."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hushgrad.aliases import KeywordArguments
from hushgrad.gradients import internals
from hushgrad.gradients.autograd_hooks import new_hooks_noticed, refuse_autograd_hooks
from hushgrad.gradients.branches import Branches, BranchSplit
from hushgrad.gradients.indices import INDEXING_FUNCTIONS, check_indices
from hushgrad.gradients.internals import TorchFunction
from hushgrad.gradients.rules import RULES
from hushgrad.gradients.tape import Decline, Tape, Unbatchable
from hushgrad.gradients.validators import WEIGHTED_LOSSES, refuse_weighted_mean


def _members(*names: str) -> set[TorchFunction]:
    """Methods and properties of `Tensor`, as a mode receives them."""
    members = [getattr(Tensor, name) for name in names]
    return {member if callable(member) else member.__get__ for member in members}


# These pass on no gradient, so they may see a parameter itself.
_HARMLESS = _members(
    "shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_nested", "is_sparse", "is_meta",
    "size", "dim", "numel", "is_floating_point", "__len__", "__hash__", "detach",
)  # fmt: skip
READS_VALUES = _members("__bool__", "__int__", "__float__", "__index__", "item", "tolist")
# Under vmap these would do nothing, or depend on how the examples lie in memory.
NEEDS_REAL_TENSORS = {
    *_members("register_hook", "retain_grad", "backward", "grad", "grad_fn", "as_strided", "as_strided_"),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    torch.as_strided,
    torch.autograd.backward,
    torch.autograd.grad,
    # A custom autograd function may bring a vmap rule of its own, which need not keep examples apart.
    internals.custom_function_call,
}
(_REQUIRES_GRAD,) = _members("requires_grad")
(_GRAD_FN,) = _members("grad_fn")
_CONVERSIONS = _members("to", "type", "type_as", "float", "double", "half", "bfloat16")
# Whether these copy or alias, and whether `view` works at all, depends on the memory layout.
_RESHAPES = {
    *_members("view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "contiguous"),
    *(torch.reshape, torch.flatten, torch.ravel),
}
_READS_LAYOUT = _members("is_contiguous", "stride")
# What models do to their masks and lengths before branching on them. None of it draws.
_MASK_ARITHMETIC = {
    *_members("to", "bool", "int", "long", "all", "any", "sum", "cumsum", "max", "min", "__getitem__", "__invert__"),
    *_members("eq", "ne", "lt", "le", "gt", "ge", "__eq__", "__and__", "__or__", "add", "sub", "__rsub__", "mul"),
    *_members("view", "reshape", "flatten", "expand", "squeeze", "unsqueeze", "contiguous", "clone"),
    *(torch.all, torch.any, torch.sum, torch.max, torch.min, torch.eq, torch.ne, torch.cat, torch.diff, F.pad),
}
_FACTORIES = {torch.zeros, torch.ones, torch.empty, torch.full}
_COMPOSITES: dict[TorchFunction, TorchFunction] = {
    F.multi_head_attention_forward: internals.without_dispatch(F.multi_head_attention_forward)
}
if hasattr(F, "linear_cross_entropy"):
    _COMPOSITES[F.linear_cross_entropy] = internals.without_dispatch(F.linear_cross_entropy)
_SPECIAL = {
    *READS_VALUES, *NEEDS_REAL_TENSORS, *_CONVERSIONS, *_FACTORIES, *_COMPOSITES, *WEIGHTED_LOSSES,
    *_RESHAPES, *_READS_LAYOUT, _REQUIRES_GRAD,
}  # fmt: skip


class Interception(TorchFunctionMode):
    """Gives an operation to its rule, or else runs it under `vmap` on per-sample views of the parameters.

    Attributes:
        reduced_precision: Whether an operation gave a result in less than float32 while `watch_precision` was set.
    """

    def __init__(self, tape: Tape, branches: Branches, *, measure_memory: bool) -> None:
        super().__init__()
        self.tape = tape
        self.branches = branches
        self.watch_precision = False
        self.reduced_precision = False
        self._measure_memory = measure_memory
        self._interruption: BaseException | None = None
        self._reshaped: list[tuple[Tensor, int]] = []

    def result(self, loss: Tensor) -> Tensor:
        """Return what the loss gave, as a tensor that can be used outside this mode."""
        return loss

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Return the context for the user's code, in which this mode sees its operations and its hooks."""
        with new_hooks_noticed(self._note_interruption), self:
            yield

    def begin(self) -> None:
        """Get ready for the user's code, under `vmap`."""

    def check(self) -> None:
        """Raise if the pass went wrong, even if the model swallowed the error."""
        if self._interruption is not None:
            raise self._interruption
        if any(internals.version(tensor) != version for tensor, version in self._reshaped):
            raise Unbatchable("a reshaped tensor is written to")
        self._reshaped.clear()

    def __torch_function__(
        self, func: TorchFunction, types: Collection[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _HARMLESS:
            return func(*args, **(kwargs or {}))
        try:
            refuse_autograd_hooks()
            if self.branches.masked and internals.current_level() == self.tape.level:
                self.branches.overwrite_masked([*args, *(kwargs or {}).values()])
            if func in INDEXING_FUNCTIONS:
                check_indices(func, args, kwargs or {})
            result = (self._special if func in _SPECIAL else self._ordinary)(func, args, kwargs or {})
        except (Exception, BranchSplit, Unbatchable) as error:
            self._interrupt(func, error)
        on_a_mask = func in _MASK_ARITHMETIC and _is_batched_integer(result)
        if on_a_mask and self.branches.is_deterministic([*args, *(kwargs or {}).values()]):
            self.branches.mark_deterministic(result)
        if self._measure_memory and internals.current_level() == self.tape.level:
            self._count_bytes(result)
        if self.watch_precision:
            self._note_precision(result)
        return result

    def _guarded(self, handler: Callable[..., Any], func: TorchFunction, args: Any, kwargs: KeywordArguments) -> Any:
        """Return what `handler` makes of an operation, with the care that `__torch_function__` takes."""
        try:
            refuse_autograd_hooks()
            if self.branches.masked:
                self.branches.overwrite_masked([*args, *kwargs.values()])
            result = handler(func, args, kwargs)
        except (Exception, BranchSplit, Unbatchable) as error:
            self._interrupt(func, error)
        if self._measure_memory:
            self._count_bytes(result)
        if self.watch_precision:
            self._note_precision(result)
        return result

    def _note_precision(self, result: object) -> None:
        if type(result) is Tensor and result.dtype in (torch.bfloat16, torch.float16):
            self.reduced_precision = True

    def _interrupt(self, func: TorchFunction, error: BaseException) -> NoReturn:
        """End the pass. Were the model to handle an error, one example's would steer all the others."""
        if isinstance(error, internals.StopRecomputation):
            raise error
        if isinstance(error, BranchSplit | Unbatchable):
            self._interruption = error
            raise error
        self._interruption = Unbatchable(f"{_name(func)} cannot run on a batch")
        raise self._interruption from error

    def _note_interruption(self, error: Unbatchable) -> None:
        self._interruption = error

    def forget(self) -> None:
        """Drop the error that ended the pass. Its traceback holds the pass's tensors, and this mode."""
        self._interruption = None

    _rule: Callable[[TorchFunction], TorchFunction | None] = staticmethod(RULES.get)

    def _ordinary(self, func: TorchFunction, args: Any, kwargs: KeywordArguments) -> Any:
        rule = self._rule(func)
        if rule is not None and internals.current_level() == self.tape.level:
            layer = internals.leave_vmap()
            try:
                return rule(self.tape, *args, **kwargs)
            except (Decline, TypeError):  # A TypeError is an argument that the rule does not know.
                pass
            finally:
                internals.return_to_vmap(layer)
        if kwargs:
            if kwargs.get("generator") is not None:
                raise Unbatchable(f"{_name(func)} draws from a generator of its own")
            kwargs = dict(zip(kwargs, self._with_views(list(kwargs.values())), strict=True))
        return func(*self._with_views(args), **kwargs)

    def _special(self, func: TorchFunction, args: Any, kwargs: KeywordArguments) -> Any:
        if func == _GRAD_FN and not internals.is_batched(args[0]):
            return func(*args)  # No example's gradient passes through such a tensor.
        if func in NEEDS_REAL_TENSORS:
            raise Unbatchable(f"{_name(func)} needs an example's real tensors")
        if func in WEIGHTED_LOSSES and kwargs.get("options") is not None:
            # The chunked `linear_cross_entropy` asks which operands need a gradient, and under vmap none seems to.
            refuse_weighted_mean(func, args, kwargs)
            return self._each(func, args, kwargs)
        if func in _COMPOSITES:
            with self:
                return _COMPOSITES[func](*args, **kwargs)
        if func in WEIGHTED_LOSSES:
            refuse_weighted_mean(func, args, kwargs)
        elif func in _FACTORIES:
            made = self._ordinary(func, args, kwargs)
            needs_copies = self.tape.cautious and type(made) is Tensor  # A ragged one is each example's own.
            return self.tape.batched(self.tape.physical(made).clone()) if needs_copies else made
        elif func in _RESHAPES and self.tape.changed_layout and internals.is_batched(args[0]):
            return self._reshape(func, args, kwargs)
        elif func in _READS_LAYOUT:
            if self.tape.changed_layout and internals.is_batched(args[0]):
                raise Unbatchable("the model reads a memory layout that a rule has changed")
        elif func in _CONVERSIONS or func in _RESHAPES:
            # A conversion that changes nothing should leave a parameter recognisable to the rules.
            if id(args[0]) in self.tape.parameter_ids and func(*args, **kwargs) is args[0]:
                return args[0]
        elif not internals.is_batched(args[0]):
            return func(*args, **kwargs)
        elif internals.current_level() != self.tape.level:
            raise Unbatchable(f"{_name(func)} is used inside another transform")
        else:
            return func(internals.unbatched(args[0]) if func == _REQUIRES_GRAD else self.branches.choose(args[0]))
        return self._ordinary(func, args, kwargs)

    def _each(self, func: TorchFunction, args: Any, kwargs: KeywordArguments) -> Any:
        """Run an operation on each example's real tensors, which only the flexible mode can."""
        raise Unbatchable(f"{_name(func)} needs an example's real tensors")

    def _reshape(self, func: TorchFunction, args: Any, kwargs: KeywordArguments) -> Tensor:
        """After a rule chose a faster layout, a copy may stand for a view or the reverse, while nothing writes."""
        if func is Tensor.view and not isinstance(args[-1], torch.dtype) and not kwargs:
            func = Tensor.reshape
        result = self._ordinary(Tensor.reshape_as if func is Tensor.view_as else func, args, kwargs)
        self._reshaped += [
            (tensor, internals.version(tensor)) for tensor in map(internals.unbatched, (args[0], result))
        ]
        return result

    def _with_views(self, values: Any) -> Any:
        trained = self.tape.parameter_ids
        changed = None
        for index, value in enumerate(values):
            if id(value) in trained:
                replacement = self.tape.own_view(value)
            elif type(value) in (list, tuple):
                replacement = self._with_views(value)
                if replacement is value:
                    continue
            else:
                continue
            changed = changed or list(values)
            changed[index] = replacement
        return values if changed is None else type(values)(changed)

    def _count_bytes(self, result: object) -> None:
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if isinstance(tensor, Tensor) and internals.is_batched(tensor):
                self.tape.count_memory(internals.unbatched(tensor))


@contextmanager
def inference_kernels_off() -> Iterator[None]:
    """Return a context without PyTorch's fused transformer kernels for inference, which have no batching rule."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


def _is_batched_integer(result: object) -> bool:
    return isinstance(result, Tensor) and internals.is_batched(result) and not result.is_floating_point()


def _name(func: TorchFunction) -> str:
    name = getattr(func, "__name__", repr(func))
    return getattr(func, "__self__").__name__ if name in ("__get__", "__set__") else name  # noqa: B009
