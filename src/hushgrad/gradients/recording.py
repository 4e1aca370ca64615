"""Recording the kernels that some code calls, as a straight-line Python function that calls them again.

The recorder sits below `vmap` and autograd, so the function has neither. It refuses whatever would make the list of
kernels, or a constant in it, depend on a tensor's values.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hushgrad.aliases import KeywordArguments
from hushgrad.gradients import internals
from hushgrad.gradients.interception import READS_VALUES
from hushgrad.gradients.internals import Operator, TorchFunction

# These hand a tensor's values to Python without calling a kernel.
_EXPORTS = {*READS_VALUES, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__, Tensor.__format__}
_MAX_CALLS = 20_000
_VARIABLE = "_hushgrad_variable"


class Unrecordable(BaseException):
    """The code cannot be replayed. This is no `Exception`, so that a model's own handlers let it by."""


@dataclass(frozen=True)
class Program:
    """Recorded kernel calls. It is called with tensors like the recording's inputs, and returns its outputs.

    Attributes:
        shared: The tensors besides its arguments that it may read.
        operators: The kernels that it calls, other than views.
        written_bytes: The size of all their results.
        devices: Those of their operands and results.
    """

    function: Callable[..., list[Tensor]]
    shared: list[Tensor]
    operators: list[Operator]
    written_bytes: int
    devices: set[torch.device]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        return self.function(*inputs)


@dataclass(frozen=True, eq=False)
class _Variable:
    """A tensor of the program.

    Attributes:
        geometry: Its shape, strides, offset and type when it was made.
        view_of: The tensor that it is a view of, if any.
    """

    name: str
    recorder: "Recorder"
    geometry: tuple[object, ...]
    view_of: "_Variable | None" = None


@dataclass(frozen=True)
class _Call:
    """One line of the program. It is `needed` if it does more than give its results."""

    text: str
    operands: list[_Variable]
    results: list[_Variable]
    needed: bool


class _NoExports(TorchFunctionMode):
    def __init__(self, errors: list[BaseException]) -> None:
        super().__init__()
        self._errors = errors

    def __torch_function__(
        self, func: TorchFunction, types: Collection[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _EXPORTS:
            self._errors.append(Unrecordable("a tensor's values are read"))
            raise self._errors[-1]
        return func(*args, **(kwargs or {}))


class Recorder(internals.DispatchMode):
    """Records kernel calls.

    Args:
        inputs: The tensors that stand for the program's arguments.
        shared: The other tensors that the code may read, but not write. The program reads them afresh in every call.
    """

    def __init__(self, inputs: Sequence[Tensor], shared: Iterable[Tensor]) -> None:
        super().__init__()
        self._calls: list[_Call] = []
        self._scope: dict[str, object] = {}
        self._count = 0
        self._operators: list[Operator] = []
        self._written_bytes = 0
        self._devices: set[torch.device] = set()
        self._errors: list[BaseException] = []
        self._given = {id(tensor): (tensor, self._variable(tensor)) for tensor in (*inputs, *shared)}
        self._arguments = [self._given[id(tensor)][1].name for tensor in inputs]
        self._scope.update({variable.name: tensor for tensor, variable in self._given.values()})
        self._given_storages = {id(tensor.untyped_storage()) for tensor, _ in self._given.values()}

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Return a context in which the kernel calls are recorded.

        Raises:
            Unrecordable: if a call depends on values, or uses a tensor that was neither given nor computed.
        """
        with _NoExports(self._errors), self:
            yield
        if self._errors:
            raise Unrecordable("the code swallowed an error, and went another way than it usually does")

    def program(self, outputs: Sequence[Tensor]) -> Program:
        """Return a function of the inputs that computes `outputs`, and frees each tensor after its last use."""
        returned = [self._variable_of(tensor) for tensor in outputs]
        live = set(returned)
        given = {variable for _, variable in self._given.values()}
        lines = [f"return [{', '.join(variable.name for variable in returned)}]"]
        for call in reversed(self._calls):
            if call.needed or live.intersection(call.results):
                last_uses = dict.fromkeys([*call.operands, *call.results]).keys() - live - given
                lines += [f"del {variable.name}" for variable in last_uses]
                lines.append(call.text)
                live.update(call.operands)
        source = "\n    ".join([f"def program({', '.join(self._arguments)}):", *reversed(lines)])
        scope = {name: value for name, value in self._scope.items() if name not in self._arguments}
        # The source holds only names that were made up here. Every constant is an object in the scope.
        exec(compile(source, "<recorded pass>", "exec"), scope)
        function: Any = scope.pop("program")
        shared = [tensor for tensor, variable in self._given.values() if variable in live and variable.name in scope]
        return Program(function, shared, self._operators, self._written_bytes, self._devices)

    def __torch_dispatch__(
        self, func: Operator, types: Collection[type], args: Any = (), kwargs: KeywordArguments | None = None
    ) -> Any:
        try:
            return self._call(func, args, kwargs or {})
        except BaseException as error:
            self._errors.append(error)
            raise

    def _call(self, func: Operator, args: Any, kwargs: KeywordArguments) -> Any:
        """Run a kernel, and note the line that calls it again."""
        written = [tensor for operand in internals.written_operands(func, args, kwargs) for tensor in _tensors(operand)]
        if len(self._calls) > _MAX_CALLS or _depends_on_values(func, args):
            raise Unrecordable(f"{func} cannot be recorded")
        if any(id(tensor.untyped_storage()) in self._given_storages for tensor in written):
            raise Unrecordable(f"{func} writes to a tensor that outlives the pass")
        tensors = _tensors([*args, *kwargs.values()])
        operands = [self._variable_of(tensor) for tensor in tensors]
        arguments = [*map(self._text, args), *(f"{name}={self._text(value)}" for name, value in kwargs.items())]
        result = func(*args, **kwargs)
        # In inference mode `reshape` and `contiguous` arrive whole, and count as views even where they copy.
        is_view = func.is_view and (not isinstance(result, Tensor) or internals.share_memory(args[0], result))
        if is_view and isinstance(result, Tensor) and (same := _same_view(operands[0], result)):
            setattr(result, _VARIABLE, same)
            return result
        if not is_view:
            self._count_kernel(func, tensors, _tensors(result))
        results: list[_Variable] = []
        target = self._target(result, written, operands[0] if is_view else None, results)
        text = f"{target} = {self._constant(internals.kernel_of(func))}({', '.join(arguments)})"
        needed = bool(written) or not results or torch.Tag.nondeterministic_seeded in func.tags
        self._calls.append(_Call(text, operands, results, needed))
        return result

    def _count_kernel(self, func: Operator, operands: list[Tensor], results: list[Tensor]) -> None:
        self._operators.append(func)
        self._written_bytes += sum(tensor.numel() * tensor.element_size() for tensor in results)
        self._devices.update(tensor.device for tensor in (*operands, *results))

    def _target(self, result: object, written: list[Tensor], view_of: _Variable | None, made: list[_Variable]) -> str:
        """Return what to assign a kernel's `result` to, and append the new variables to `made`."""
        if isinstance(result, list | tuple):
            return "[" + ", ".join(self._target(part, written, view_of, made) for part in result) + "]"
        if result is None or any(result is tensor for tensor in written):
            return "_"
        if type(result) is not Tensor or result.layout != torch.strided or id(result) in self._given:
            raise Unrecordable(f"a kernel returns a {type(result).__name__}")
        made.append(self._variable(result, view_of))
        setattr(result, _VARIABLE, made[-1])
        return made[-1].name

    def _variable(self, tensor: Tensor, view_of: _Variable | None = None) -> _Variable:
        self._count += 1
        return _Variable(f"tensor{self._count}", self, _geometry(tensor), view_of)

    def _variable_of(self, tensor: Tensor) -> _Variable:
        variable = self._given[id(tensor)][1] if id(tensor) in self._given else getattr(tensor, _VARIABLE, None)
        if variable is None or variable.recorder is not self or variable.geometry != _geometry(tensor):
            raise Unrecordable("a tensor was made or reshaped where no kernel was seen")
        return variable

    def _text(self, value: object) -> str:
        if isinstance(value, Tensor):
            return self._variable_of(value).name
        if isinstance(value, list | tuple) and _tensors(value):
            return "[" + ", ".join(map(self._text, value)) + "]"
        return self._constant(value)

    def _constant(self, value: object) -> str:
        name = f"constant{len(self._scope)}"
        self._scope[name] = value
        return name


def _tensors(value: object) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value] if isinstance(value, Tensor) else []


def _geometry(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _same_view(variable: _Variable | None, view: Tensor) -> _Variable | None:
    """Return the tensor, of `variable` and those that it is a view of, which `view` merely repeats."""
    while variable is not None and variable.geometry != _geometry(view):
        variable = variable.view_of
    return variable


def _depends_on_values(operator: Operator, args: Sequence[object]) -> bool:
    """Return whether values decide the shape of an operator's result, or it changes a shape in place."""
    if operator is torch.ops.aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(args[1]))
    refused = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output, torch.Tag.inplace_view)
    return operator.namespace not in ("aten", "hushgrad") or any(tag in operator.tags for tag in refused)
