"""Everything that one run of a loss could read, apart from its batch. While none of it changes, nor does the loss.

The loss is run once, to see which Python functions it calls. From the model and the loss, a search then follows the
global variables, closures and attributes that those functions name. If it meets anything whose state Python cannot
see, such as a clock, a file or NumPy, nothing is claimed.
"""

import builtins
import dis
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from operator import call, is_
from types import (
    BuiltinFunctionType,
    CellType,
    ClassMethodDescriptorType,
    CodeType,
    FrameType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from hushgrad.aliases import Batch, UserModel
from hushgrad.data.snapshots import ATOMS, Snapshot
from hushgrad.gradients import internals
from hushgrad.gradients.interception import Interception
from hushgrad.gradients.passes import Loss

_PURE_MODULES = (*internals.PURE_MODULES, "typing", "abc")
_PURE_C_MODULES = (*internals.PURE_C_MODULES, "math")
_PURE_BUILTINS = frozenset({
    "abs", "all", "any", "bool", "dict", "divmod", "enumerate", "float", "int", "isinstance", "len", "list", "map",
    "max", "min", "pow", "range", "reversed", "round", "slice", "sorted", "str", "sum", "super", "tuple", "zip",
})  # fmt: skip
_PURE_CLASSES = (Tensor, nn.Parameter, torch.Size, torch.device, torch.dtype, torch.finfo, torch.iinfo)
_CONSTANT_TYPES = ATOMS | {range, slice, type(...), torch.Size, torch.layout, torch.memory_format}
# Classes written in C whose whole state a `Snapshot` holds.
_OPEN_C_CLASSES = (object, dict, OrderedDict, list, tuple, set, frozenset, int, str, SimpleNamespace)
_C_METHODS = (WrapperDescriptorType, MethodDescriptorType, ClassMethodDescriptorType, BuiltinFunctionType)
# These reach values by a name that is computed, or through the interpreter's own objects.
_REFLECTION = frozenset({"__dict__", "__globals__", "__closure__", "__getattribute__", "__getattr__"})
_OPERATIONS = (Interception.__torch_function__.__code__, handle_torch_function.__code__)
_MACHINERY = sys.stdlib_module_names | {"torch", "hushgrad"}
_MAX_OBJECTS = 20_000
_ABSENT = object()


class HiddenState(Exception):
    """The loss may read something whose changes cannot be noticed."""


class CallLog:
    """A loss that notes the Python functions which it runs. Inside a tensor operation, only callbacks count.

    Attributes:
        namespaces: The global variables of each function that ran, by its code.
    """

    def __init__(self, loss: Loss) -> None:
        self.namespaces: dict[CodeType, dict[str, object]] = {}
        self._loss = loss
        self._operation: FrameType | None = None

    def __call__(self, model: UserModel, batch: Batch) -> Tensor:
        if sys.getprofile() is not None:
            raise HiddenState("a profiler is running")
        sys.setprofile(self._note)
        try:
            return self._loss(model, batch)
        finally:
            sys.setprofile(None)

    def _note(self, frame: FrameType, event: str, _: object) -> None:
        if self._operation is not None:
            if event == "return" and frame is self._operation:
                self._operation = None
            elif event == "call" and not _is_machinery(frame.f_globals):
                self.namespaces[frame.f_code] = frame.f_globals
        elif event == "call" and frame.f_code in _OPERATIONS:
            self._operation = frame
        elif event == "call":
            self.namespaces[frame.f_code] = frame.f_globals


class Reads:
    """The values that the functions in `log` can reach from `roots`, as they are now.

    Args:
        roots: The model and the loss.
        log: The calls of one run of the loss.
        is_watched: Whether the caller itself notices when an object's contents change.

    Attributes:
        tensors: The tensors that can be reached. Their values may change, since operations read them afresh.

    Raises:
        HiddenState: if something can be reached whose changes cannot be noticed.
    """

    def __init__(self, roots: Iterable[object], log: CallLog, is_watched: Callable[[object], bool]) -> None:
        self.tensors: list[Tensor] = []
        self._is_watched = is_watched
        self._contents = Snapshot()
        self._getters: list[Callable[[], object]] = []
        self._values: list[object] = []
        self._ran = log.namespaces
        checked = {code: namespace for code, namespace in self._ran.items() if not _is_pure(namespace)}
        self._unfound = set(checked)
        self._names = {name for code in self._ran for name in (*code.co_names, *code.co_consts) if type(name) is str}
        self._checked_names = {name for code in checked for name in code.co_names}
        if self._checked_names & _REFLECTION:
            raise HiddenState("the loss looks values up by computed names")
        for code in self._ran.keys() - checked.keys():
            self._watch_library_names(code)
        self._search([*roots, *(value for item in checked.items() for value in self._globals_of(*item))])
        if self._unfound:
            raise HiddenState(f"{self._unfound.pop().co_qualname} is called, and it is not known from where")
        self._layouts = list(map(_layout, self.tensors))

    def are_unchanged(self) -> bool:
        """Return whether every variable and attribute holds the same object, and every tensor has the same layout."""
        return (
            all(map(is_, map(call, self._getters), self._values))
            and self._contents.is_current()
            and list(map(_layout, self.tensors)) == self._layouts
        )

    def _search(self, found: list[object]) -> None:
        seen: set[int] = set()
        for value in found:
            if len(found) > _MAX_OBJECTS:
                raise HiddenState("the loss can reach too many objects")
            if type(value) not in _CONSTANT_TYPES and id(value) not in seen:
                seen.add(id(value))
                found += self._watch_parts(value)

    def _watch_parts(self, value: object) -> list[object]:
        """Watch what `value` holds, and return the parts of it that the loss may read."""
        if type(value) in (Tensor, nn.Parameter):
            assert isinstance(value, Tensor)
            self.tensors.append(value)
            return self._watch_names(vars(value), self._checked_names & vars(value).keys())
        if isinstance(value, ModuleType):
            return [part for part in self._watch_names(vars(value), self._checked_names) if part is not _ABSENT]
        if isinstance(value, FunctionType):
            return self._watch_function(value)
        if type(value) is weakref.ref:
            return [self._watch(value)]
        if isinstance(value, MethodType):
            return [value.__self__, value.__func__]
        if type(value) is partial:
            return [value.func, value.args, value.keywords]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, BuiltinFunctionType) and _is_pure_c_function(value):
            return []
        if isinstance(value, type):
            return self._watch_class(value)
        return [*self._watch_contents(value), self._watch(partial(type, value))]

    def _watch_contents(self, value: object) -> list[object]:
        is_container = isinstance(value, dict | list | tuple | set | frozenset)
        parts = list((Snapshot() if self._is_watched(value) else self._contents).save(value))
        attributes = getattr(value, "__dict__", {})
        if is_container:
            keys = value if isinstance(value, dict) else ()
            return [*parts, *keys, *self._watch_names(attributes, attributes.keys())]
        skipped = {id(part) for name, part in attributes.items() if name not in self._names}
        skipped -= {id(part) for name, part in attributes.items() if name in self._names}
        if self._is_watched(value) and isinstance(value, nn.Module):
            # Its empty tables of hooks are watched with it.
            skipped |= {id(part) for part in parts if isinstance(part, dict | set) and not part}
        return [part for part in parts if id(part) not in skipped]

    def _watch_class(self, kind: type) -> list[object]:
        if kind in _PURE_CLASSES or kind in _OPEN_C_CLASSES or issubclass(kind, BaseException):
            return []
        members = vars(kind)
        if any(isinstance(member, _C_METHODS) for member in members.values()):
            raise HiddenState(f"the loss can reach a {kind.__qualname__}")
        self._watch(partial(_size_of, members))
        ran = {name for name, member in members.items() if getattr(member, "__code__", None) in self._ran}
        parts = self._watch_names(members, ran | (self._names & members.keys()))
        return [*kind.__bases__, *(part for part in parts if not _is_field_descriptor(part))]

    def _watch_function(self, function: FunctionType) -> list[object]:
        attributes = self._watch_names(vars(function), self._checked_names & vars(function).keys())
        if function.__code__ not in self._ran:
            return attributes
        self._unfound -= _with_inner_code(function.__code__)
        self._watch(partial(getattr, function, "__code__"))
        defaults = [self._watch(partial(getattr, function, name)) for name in ("__defaults__", "__kwdefaults__")]
        cells = [self._watch(partial(_contents_of, cell)) for cell in function.__closure__ or ()]
        return [*attributes, *defaults, *cells]

    def _globals_of(self, code: CodeType, namespace: dict[str, object]) -> list[object]:
        instructions = list(dis.get_instructions(code))
        if any(instruction.opname == "IMPORT_NAME" for instruction in instructions):
            raise HiddenState(f"{code.co_qualname} imports a module")
        names = {instruction.argval for instruction in instructions if instruction.opname.endswith("_GLOBAL")}
        for name in names - namespace.keys() - _PURE_BUILTINS:
            builtin = getattr(builtins, name, None)
            if not (isinstance(builtin, type) and issubclass(builtin, BaseException)):
                raise HiddenState(f"{code.co_qualname} uses {name}")
        return self._watch_names(namespace, names)

    def _watch_library_names(self, code: CodeType) -> None:
        """Watch what one of PyTorch's functions calls, such as `F.linear`, which a program may replace."""
        namespace = self._ran[code]
        for value in self._watch_names(namespace, namespace.keys() & code.co_names):
            if isinstance(value, ModuleType):
                self._watch_names(vars(value), vars(value).keys() & code.co_names)

    def _watch_names(self, namespace: Mapping[str, object], names: Iterable[str]) -> list[object]:
        return [self._watch(partial(namespace.get, name, _ABSENT)) for name in names]

    def _watch(self, getter: Callable[[], object]) -> object:
        """Note what `getter` gives now, and return it."""
        value = getter()
        self._getters.append(getter)
        self._values.append(value)
        return value


def _is_pure(namespace: Mapping[str, object]) -> bool:
    name = str(namespace.get("__name__"))
    return any(name == module or name.startswith(module + ".") for module in _PURE_MODULES)


def _is_machinery(namespace: Mapping[str, object]) -> bool:
    """Return whether `namespace` is of a module that tensor operations themselves use."""
    package = str(namespace.get("__name__")).partition(".")[0]
    return package in _MACHINERY or package.startswith("namedtuple_")


def _is_pure_c_function(function: BuiltinFunctionType) -> bool:
    if function.__module__ == "builtins":
        return function.__name__ in _PURE_BUILTINS
    if function is has_torch_function:  # A function that has a rule asks this, and in a pass it is always true.
        return True
    return function.__module__ in _PURE_C_MODULES or internals.is_tensor_operation(function)


def _is_field_descriptor(member: object) -> bool:
    """Return whether a class's member only gives access to a field of its instances, as slots and named tuples do."""
    return type(member).__name__ in ("member_descriptor", "getset_descriptor", "_tuplegetter")


def _with_inner_code(code: CodeType) -> set[CodeType]:
    return {code}.union(*(_with_inner_code(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _contents_of(cell: CellType) -> object:
    with suppress(ValueError):  # The variable is not yet assigned.
        return cell.cell_contents
    return _ABSENT


def _size_of(members: Mapping[str, object]) -> str:
    """Return the number of a class's members, as an object that is the same while the number is."""
    return sys.intern(str(len(members)))


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad
