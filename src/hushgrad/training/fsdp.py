"""Models that FSDP2's `fully_shard` has sharded.

FSDP's hooks would average gradients before they are clipped, and need every rank to run the same layers in the same
order. Here the ranks' parts of a batch are unequal or empty, and the engine splits, retries and falls back as the data
demands. So for the length of a `gathering` the hooks are taken off, and each sharded weight is replaced by a
`ShardedWeight`. A rank then asks for a weight whenever it needs one, and sends each parameter's clipped gradient to the
ranks that hold its shards. Every rank serves every request, until all are done. Outside, the model is as FSDP made it.

This module reads FSDP's private state, as `gradients.internals` does the rest of PyTorch's.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule
from torch.distributed.tensor import DTensor, Shard

from hushgrad.aliases import StateDict
from hushgrad.errors import ModelError
from hushgrad.gradients import internals
from hushgrad.gradients.accumulator import UNCHECKED_UNITS
from hushgrad.gradients.guard import Parameters
from hushgrad.gradients.sharded import ShardedWeight
from hushgrad.gradients.state import CopyOnWriteTensor, writes_undone
from hushgrad.training.distributed import OutOfStep, Ranks, describe_error, error_from
from hushgrad.training.layout import Layout
from hushgrad.training.shard_files import write_shard

# A weight this small, such as a bias, is gathered once in a gathering and then kept: an exchange costs more than it.
_KEPT_BYTES = 64 << 10
_WRITE_SHARDS = 1 << 62


class ShardedLayout(Layout):
    """The layout of a model whose weights, or some of them, are split by rows over all the `ranks`.

    A request is a number: below the count of the gathering's tensors it asks for that tensor, and from there on it
    announces a gradient of a trained parameter. `_WRITE_SHARDS` has all the ranks save their rows.

    Raises:
        ModelError: If the model is sharded in another way, or has a policy that only FSDP's hooks would apply.
    """

    is_sharded = True

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._model = model
        self._ranks = ranks
        self._placeholders: dict[int, tuple[DTensor, nn.Parameter]] = {}
        self._gathering = False
        self._tensors: list[DTensor] = []
        self._numbers: dict[int, int] = {}
        self._kept: dict[int, Tensor] = {}
        self._trained: dict[str, DTensor] = {}
        self._sum: tuple[Tensor, dict[str, Tensor]] | None = None
        self._mailbox = torch.empty(0)
        self._messages: list[bytes] = []
        self._sharded_parameters()

    @property
    def count(self) -> int:
        """The number of ranks."""
        return self._ranks.size

    @contextmanager
    def summing(self, trained: Parameters, batch_size: int) -> Iterator[None]:
        sharded = {name: tensor for name, tensor in trained.items() if isinstance(tensor, DTensor)}
        if sharded and len(sharded) < len(trained):
            raise ModelError(
                f"The trained parameter {next(iter(sharded))!r} is sharded, and "
                f"{next(name for name in trained if name not in sharded)!r} is not. Call fully_shard on the whole "
                "model last, or leave all the trained parameters out with ignored_params."
            )
        self._sum = None  # The last step's sum is freed before this one's is made.
        self._trained = sharded
        if sharded:
            self._sum = _zero_sum(sharded, batch_size)
        with self.running(f"clip gradients of the layers {_digest(list(trained))}"):
            yield

    @contextmanager
    def running(self, purpose: str) -> Iterator[None]:
        with self.gathering(purpose), _unwritten(self._tensors):
            yield

    @contextmanager
    def evaluating(self, model: nn.Module, loss: object) -> Iterator[None]:
        """FSDP runs the model here, so that the block may make collective calls. Its own state is not put back."""
        parameters = self._sharded_parameters()
        with _tables_kept(self._model), ExitStack() as saved:
            with self._as_plain_model(parameters):
                saved.enter_context(writes_undone(model, loss))
            try:
                with _unwritten(parameters):
                    yield
            finally:
                with self._as_plain_model(self._sharded_parameters()):
                    saved.close()

    def parameters(self, model: nn.Module) -> Parameters:
        self._sharded_parameters()
        return super().parameters(model)

    def own_parameters(self, parameters: Parameters) -> Parameters:
        originals = {id(placeholder): tensor for tensor, placeholder in self._placeholders.values()}
        return {name: originals.get(id(parameter), parameter) for name, parameter in parameters.items()}

    def own_gradients(self, parameters: Parameters, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._sum is None:
            return gradients
        self._sum = None
        return {name: _like(_cast_in_place(gradients[name], like.dtype), like) for name, like in parameters.items()}

    def whole(self, tensor: Tensor) -> Tensor:
        return self._gather(tensor) if isinstance(tensor, DTensor) else tensor

    def is_split(self, tensor: Tensor) -> bool:
        return self._number_of(tensor) is not None

    def write_shards(self, folder: Path, tensors: Mapping[str, Tensor]) -> list[str]:
        numbers = {key: self._number_of(tensor) for key, tensor in tensors.items()}
        self._messages = [json.dumps([str(folder), numbers]).encode()]
        self._ranks.request(_WRITE_SHARDS)
        return [checksum.decode() for checksum in self._messages]

    def _number_of(self, tensor: Tensor) -> int | None:
        """Return the gathering's number of the tensor that `tensor` is, or stands for as a whole."""
        if isinstance(tensor, ShardedWeight):
            for original, placeholder in self._placeholders.values():
                if placeholder.data_ptr() == tensor.data_ptr() and _form(placeholder) == _form(tensor):
                    return self._numbers[id(original)]
        return self._numbers.get(id(tensor))

    def _write_own_shard(self) -> None:
        own_order = self._messages[0] if self._ranks.leads else b""
        folder, numbers = json.loads(self._ranks.gather_while_serving(own_order)[0])
        rows = {key: _local(self._tensors[number]) for key, number in numbers.items()}
        checksum = write_shard(Path(folder), self._ranks.rank, rows)
        self._messages = self._ranks.gather_while_serving(checksum.encode())

    def own_part(self, values: Tensor, like: object) -> Tensor:
        if not isinstance(like, DTensor) or isinstance(values, DTensor) or values.shape != like.shape:
            return values
        rows = values.flatten().split(self._lengths(like))[self._ranks.rank]
        return _like(rows.to(like.device, copy=True).view(_local(like).shape), like)

    def own_state(self, weights: StateDict) -> StateDict:
        state = self._model.state_dict()
        return {
            name: self.own_part(value, state.get(name)) if isinstance(value, Tensor) else value
            for name, value in weights.items()
        }

    def add_to_sum(self, name: str, values: Tensor) -> None:
        """Add a vector with the elements of the trained parameter `name` to the ranks' shards of the sum."""
        assert self._gathering
        assert self._sum is not None
        self._mailbox = values.to(self._sum[0].dtype)
        self._ranks.request(len(self._tensors) + list(self._trained).index(name))
        self._mailbox = torch.empty(0)

    def own_sum(self) -> tuple[Tensor, dict[str, Tensor]]:
        """Return this rank's shard of the finished sum as a vector, and its views by parameter."""
        if self._gathering or self._sum is None:
            raise RuntimeError("A sharded sum is whole only once every rank has added its part, and until it is used.")
        return self._sum

    def _gather(self, tensor: DTensor) -> Tensor:
        if id(tensor) not in self._numbers:
            raise ModelError(
                "A sharded tensor is used where the other ranks do not serve it. Reach weights through the model that "
                "the loss is given, and keep an optimizer's state in the shapes of its parameters."
            )
        number = self._numbers[id(tensor)]
        if number not in self._kept:
            self._ranks.request(number)
            values = self._mailbox.view(tensor.dtype).view(tensor.shape)
            self._mailbox = torch.empty(0)
            if values.nbytes > _KEPT_BYTES:
                return values
            self._kept[number] = values
        # A copy, so that nothing written to it reaches another example.
        return self._kept[number].clone()

    def _serve(self, requests: list[int | None]) -> None:
        """Send this rank's shards to those who ask, and add up the gradients that come for them."""
        if _WRITE_SHARDS in requests:
            self._write_own_shard()
            requests = [None if each == _WRITE_SHARDS else each for each in requests]
        count = len(self._tensors)
        names = list(self._trained)
        wanted = [None if each is None or each >= count else self._tensors[each] for each in requests]
        offered = [None if each is None or each < count else names[each - count] for each in requests]
        with torch.no_grad():
            if any(name is not None for name in offered):
                self._exchange_gradients(offered)
            if any(tensor is not None for tensor in wanted):
                self._exchange_weights(wanted)

    def _exchange_weights(self, wanted: list[DTensor | None]) -> None:
        """The ranks may want tensors of different types, so these travel as bytes."""
        nothing = torch.empty(0, dtype=torch.uint8, device=self._tensors[0].device)
        outgoing = [
            nothing if tensor is None or not _local(tensor).numel() else _local(tensor).flatten().view(torch.uint8)
            for tensor in wanted
        ]
        own = wanted[self._ranks.rank]
        if own is None:
            self._ranks.all_to_all(outgoing, [0] * self.count)
        else:
            self._mailbox = self._ranks.all_to_all(outgoing, [n * own.element_size() for n in self._lengths(own)])

    def _exchange_gradients(self, offered: list[str | None]) -> None:
        assert self._sum is not None
        flat, parts = self._sum
        own = offered[self._ranks.rank]
        outgoing = [flat[:0]] * self.count if own is None else self._mailbox.split(self._lengths(self._trained[own]))
        lengths = [0 if name is None else parts[name].numel() for name in offered]
        for name, values in zip(offered, self._ranks.all_to_all(outgoing, lengths).split(lengths), strict=True):
            if name is not None:
                parts[name].view(-1).add_(values)

    def _lengths(self, tensor: Tensor) -> list[int]:
        """Return the number of elements in each rank's shard. The last ranks may have few rows, or none."""
        height = len(tensor)
        rows = math.ceil(height / self.count)
        return [max(0, min(rows, height - rank * rows)) * tensor.shape[1:].numel() for rank in range(self.count)]

    @contextmanager
    def gathering(self, purpose: str, also: Iterable[Tensor] = ()) -> Iterator[None]:
        if self._gathering:
            yield
            return
        parameters = self._sharded_parameters()
        tensors = [*parameters, *(tensor for tensor in also if self._is_split_by_rows(tensor))]
        self._ranks.meet(f"{purpose} (model {_digest([(tensor.shape, tensor.dtype) for tensor in tensors])})")
        self._tensors = tensors
        self._numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        self._ranks.server = self._serve
        self._gathering = True
        try:
            with self._errors_shared(), self._as_plain_model(parameters):
                yield
        finally:
            self._gathering = False
            self._ranks.server = None
            self._tensors = []
            self._numbers = {}
            self._kept = {}

    @contextmanager
    def _errors_shared(self) -> Iterator[None]:
        """After the block, serve the others until they are done. If it failed on any rank, raise on all."""
        try:
            yield
        except OutOfStep:
            raise  # So do the others, and none is left to tell.
        except BaseException as error:
            self._ranks.gather(describe_error(error))
            raise
        for rank, failure in enumerate(self._ranks.gather(b"")):
            if failure:
                raise error_from(rank, failure)

    @contextmanager
    def _as_plain_model(self, parameters: list[DTensor]) -> Iterator[None]:
        """Take FSDP off the model, and put in placeholders for its `parameters`: the same objects each time."""
        self._placeholders = {
            id(each): self._placeholders.get(id(each)) or self._placeholder(each) for each in parameters
        }
        with ExitStack() as undo:
            for module in list(self._model.modules()):
                own: Any = internals.own_parameters(module)
                for name, parameter in own.items():
                    if id(parameter) in self._placeholders:
                        undo.callback(own.__setitem__, name, parameter)
                        own[name] = self._placeholders[id(parameter)][1].requires_grad_(parameter.requires_grad)
                if isinstance(module, FSDPModule):
                    _take_fsdp_off(module, undo)
            yield

    def _placeholder(self, tensor: DTensor) -> tuple[DTensor, nn.Parameter]:
        template = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        weight = ShardedWeight(template, tensor.device, partial(self._gather, tensor), self)
        return tensor, nn.Parameter(weight, tensor.requires_grad)

    def _sharded_parameters(self) -> list[DTensor]:
        """Return the parameters that FSDP manages. Any other `DTensor` stays, and the engine refuses it."""
        managed: set[int] = set()
        for name, module in self._model.named_modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # A forward pass of the user's own leaves the outermost weights gathered.
                state = module._get_fsdp_state()
                groups = list(filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]))
                _check_policies(name, state._mp_policy, groups)
                managed.update(id(each.sharded_param) for group in groups for each in group.fsdp_params)
        found = []
        for name, parameter in self._model.named_parameters():
            if id(parameter) in managed and isinstance(parameter, DTensor) and not parameter.is_meta:
                if not self._is_split_by_rows(parameter):
                    raise ModelError(
                        f"{name!r} is placed as {parameter.placements} on a mesh {parameter.device_mesh.shape}, "
                        f"but only plain fully_shard over all the run's {self.count} rank(s) is supported: no tensor "
                        "parallelism, hybrid sharding, shard_placement_fn or parallel='off'."
                    )
                found.append(parameter)
        return found

    def _is_split_by_rows(self, tensor: Tensor) -> TypeGuard[DTensor]:
        return (
            isinstance(tensor, DTensor)
            and tensor.placements == (Shard(0),)
            and tensor.device_mesh.mesh.tolist() == list(range(self.count))
            and _local(tensor).numel() == self._lengths(tensor)[self._ranks.rank]
        )


@contextmanager
def _tables_kept(model: nn.Module) -> Iterator[None]:
    """Return a context after which each module has the parameters and forward hooks that it had, FSDP's included."""
    with ExitStack() as undo:
        for module in model.modules():
            tables: list[Any] = [internals.own_parameters(module), *internals.forward_hook_tables(module)]
            for table in tables:
                undo.callback(table.update, dict(table))
                undo.callback(table.clear)
        yield


@contextmanager
def _unwritten(tensors: list[DTensor]) -> Iterator[None]:
    """Undo and refuse a write to this rank's shards, which a loss can reach past the placeholders through a closure.

    Other ranks may have been sent what was written, so the step cannot go on.
    """
    saved = [CopyOnWriteTensor(_local(tensor)) for tensor in tensors]
    try:
        yield
    finally:
        written = [each.restore() for each in saved]
        CopyOnWriteTensor.free(saved)
    if any(written):
        raise ModelError("The loss writes to a sharded weight. Remove the write, or make it between steps.")


def _check_policies(name: str, precision: Any, groups: list[Any]) -> None:
    where = f"fully_shard was applied to {name or 'the model'!r} with"
    if precision.param_dtype is not None or precision.output_dtype is not None:
        raise ModelError(f"{where} a MixedPrecisionPolicy. Leave it out, and use torch.autocast in the loss.")
    if any(isinstance(group.offload_policy, CPUOffloadPolicy) for group in groups):
        raise ModelError(f"{where} a CPUOffloadPolicy, but offloading is not supported. Leave it out.")


def _take_fsdp_off(module: nn.Module, undo: ExitStack) -> None:
    """Give `module` back its own class, and remove FSDP's hooks and state, until `undo` closes."""
    undo.callback(setattr, module, "__class__", type(module))
    module.__class__ = type(module).__bases__[-1]
    for key in internals.fsdp_attribute_names():
        undo.callback(vars(module).__setitem__, key, vars(module).pop(key))
    for hooks in internals.forward_hook_tables(module):
        # The callbacks run last first, and bring the hooks back in their order.
        undo.callback(hooks.update, dict(hooks))
        undo.callback(hooks.clear)
        for number, hook in list(hooks.items()):
            if getattr(hook, "__module__", "").startswith("torch.distributed.fsdp"):
                del hooks[number]


def _zero_sum(trained: dict[str, DTensor], batch_size: int) -> tuple[Tensor, dict[str, Tensor]]:
    """Return zeros for this rank's shard of a sum. The ranks must agree on its type, so that follows from the plan."""
    shards = {name: _local(tensor) for name, tensor in trained.items()}
    is_wide = batch_size > UNCHECKED_UNITS or any(shard.dtype == torch.float64 for shard in shards.values())
    sizes = [shard.numel() for shard in shards.values()]
    flat = next(iter(shards.values())).new_zeros(sum(sizes), dtype=torch.float64 if is_wide else torch.float32)
    return flat, {name: part.view(shards[name].shape) for name, part in zip(shards, flat.split(sizes), strict=True)}


def _cast_in_place(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `values` in a type that is no wider, in their own memory."""
    if values.dtype == dtype or not values.numel():
        return values.to(dtype)
    return values.view(-1).view(dtype)[: values.numel()].view(values.shape).copy_(values.to(dtype))


def _form(tensor: Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype


def _local(tensor: DTensor) -> Tensor:
    return tensor._local_tensor.detach()


def _like(shard: Tensor, like: Any) -> DTensor:
    return DTensor.from_local(shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
