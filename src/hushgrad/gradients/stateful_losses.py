"""Refusing a loss or a dataset whose result for one example depends on the examples before it.

Both checks ask the same question, wherever the state is kept: with every known generator seeded alike, does the same
example give the same result before and after other examples?
"""

import os
import random
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hushgrad.errors import DataError, ModelError
from hushgrad.gradients import internals, made_up
from hushgrad.gradients.passes import Passes
from hushgrad.gradients.records import Group, MapStyle, Records, as_records
from hushgrad.gradients.state import ModelState
from hushgrad.gradients.surroundings import SavedSurroundings, Surroundings
from hushgrad.randomness import Keystream
from hushgrad.randomness.generators import (
    PYTHON_GENERATORS,
    distinct,
    generators_in,
    position,
    seed_secretly,
    torch_generators,
)

_RECORDS_READ = 16
_CLIENTS_READ = 3
_RECORDS_OF_A_CLIENT = 4
# Not a round number, at which a loss may print or save something.
_MANY_CALLS = 1_000_003
# A prime, so that it does not line up with the rows of a weight matrix.
_SKETCH_SIZE = 4099
# Relative differences up to these are rounding. An accelerator's kernels may add in any order, and in half precision.
_CPU_TOLERANCE = 1e-5
_ACCELERATOR_TOLERANCE = 2e-2
_STRAY_GENERATOR = (
    "The {} draws from a random generator in a global variable, closure, class attribute or slot. One more example "
    "shifts the draws of all that follow, so whoever knows the seed could tell. Make the generator an ordinary "
    "attribute of the {}, or draw from the global generators of PyTorch, NumPy or `random`: Hushgrad seeds those "
    "secretly."
)


@contextmanager
def dry_run(generators: Iterable[Any], seed: int = 0) -> Iterator[None]:
    """A context with repeatable randomness and no warnings, which leaves the generators as they were."""
    with ExitStack() as undo, warnings.catch_warnings(action="ignore"):
        seed_secretly(Keystream(seed), generators, undo)
        yield


def _draws_from(generators: list[Any], call: Callable[[], object], others: list[Any]) -> bool:
    """Whether `call` moves any of `generators`. They and the `others` are left as they were."""
    with dry_run([*others, *generators]):
        before = list(map(position, generators))
        with suppress(Exception):
            call()
        return list(map(position, generators)) != before


def refuse_stray_generators(stray: list[Any], passes: Passes, example: Group) -> None:
    """Refuse a loss that draws from a generator that belongs to neither the model nor the loss."""
    others = [*torch_generators(passes.device), *passes.unseen_generators]
    if stray and _draws_from(stray, lambda: passes.forward_sequential(example), others):
        raise ModelError(_STRAY_GENERATOR.format("loss", "model"))


def try_gradient(passes: Passes, state: ModelState, group: Group) -> dict[str, Tensor] | None:
    """A sketch of each gradient of `group`, and its loss under the name "". None if they fail or are not finite."""
    generators = [*torch_generators(passes.device), *passes.unseen_generators]
    try:
        # Made-up indices must raise an error, where a sparse tensor would otherwise read out of bounds.
        with dry_run(generators), torch.sparse.check_sparse_tensor_invariants():
            result = passes.backward_sequential(group)
    except (Exception, SystemExit):
        return None
    finally:
        state.restore()
    found = {"": result.losses, **{block.name: _sketch(gradient.build()) for block, gradient in result.blocks.items()}}
    return found if all(values.isfinite().all() for values in found.values()) else None


def _sketch(gradient: Tensor) -> Tensor:
    """A linear summary of bounded size, so that comparing gradients needs no copies of a large model."""
    values = gradient.flatten()
    tail = len(values) % _SKETCH_SIZE
    return torch.cat([values[tail:].view(-1, _SKETCH_SIZE).sum(0), values[:tail]]) if len(values) > tail else values


def refuse_stateful_loss(passes: Passes, state: ModelState, outside: SavedSurroundings, example: Group) -> None:
    """Refuse a loss or model whose result for a probe changes after extreme examples.

    The probe is made up too, unless only the real `example` gives a gradient.
    """
    for probe in (made_up.ordinary(example), example.compact()):
        outside.restore()
        before = _observe(passes, state, probe)
        if before is not None and any(values.any() for name, values in before.gradients.items() if name):
            break
    if before is None:
        return
    for first, *singly in made_up.extremes(probe, example, passes.device):
        if try_gradient(passes, state, first) is None:
            for group in singly:
                try_gradient(passes, state, group)
    tolerance = _CPU_TOLERANCE if passes.device.type == "cpu" else _ACCELERATOR_TOLERANCE
    if _same_observations(before, _observe(passes, state, probe), tolerance):
        # State that only the first example sets shows when another one comes first.
        outside.restore()
        try_gradient(passes, state, made_up.unlike(probe))
        if _same_observations(before, _observe(passes, state, probe), tolerance):
            # A count of the calls may matter only later, as in `if step > warm_up`.
            later = _observe(passes, state, probe) if outside.advance_counters(_MANY_CALLS) else None
            if later is None or _same_observations(before, later, tolerance):
                return
    if not _is_fresh_randomness(lambda: try_gradient(passes, state, probe), outside):
        raise ModelError(
            "The loss, or a metric, gives another result for the same example after it has seen others, so one example "
            "could move all the rest. It keeps state outside the model, such as a running scale, a count or a "
            "random generator that Hushgrad cannot find. Use constants that you change only between steps, and draw "
            "from the global generators of PyTorch, NumPy or `random`."
        )


def refuse_stateful_dataset(records: Records) -> None:
    """Refuse a dataset whose records change with the order of reading them.

    A dataset cannot be given made-up records, so this reads a few real ones, and undoes what that writes.
    """
    if not isinstance(records, MapStyle) or records.is_plain_list:
        return
    indices = torch.linspace(0, len(records) - 1, min(len(records), _RECORDS_READ), dtype=torch.float64).long().tolist()
    surroundings = Surroundings(records.source)
    generators = [torch.default_generator, *records.generators()]

    def read(index: int) -> list[Any] | None:
        # A record that cannot be read is reported by whatever needs it.
        with suppress(Exception), dry_run(generators, index):
            (group,) = records.groups(torch.tensor([index]))
            return group.columns
        return None

    with surroundings.saved() as outside, _refusing_writes_to_buffers():
        stray = surroundings.stray_generators(records.own_generators)
        if stray and _draws_from(stray, lambda: list(records.groups(torch.tensor(indices))), generators):
            raise DataError(_STRAY_GENERATOR.format("dataset", "dataset"))
        if _depends_on_order(read, indices, outside):
            raise DataError(
                "A record of the dataset changes with the records read before it, so one record could move the "
                "gradients of all the rest. The dataset, or a transform or collator of it, keeps state such as "
                "running statistics, or a random generator that Hushgrad cannot find. Make each record a function of "
                "its index, and draw from the global generators of PyTorch, NumPy or `random`."
            )


def refuse_stateful_clients(clients: Sequence[Any]) -> None:
    """Refuse a sequence of clients in which one client's records change with the clients read before it.

    This reads the first records of the first few clients, and undoes what that writes.
    """
    indices = list(range(min(len(clients), _CLIENTS_READ)))
    if type(clients) is list and not any(isinstance(as_records(clients[index]), MapStyle) for index in indices):
        return
    surroundings = Surroundings(clients)
    own_generators = generators_in(clients)
    generators = distinct([torch.default_generator, *PYTHON_GENERATORS, *own_generators, *surroundings.generators()])

    def read(index: int) -> list[Any] | None:
        # A client that cannot be read is reported by whatever needs it.
        with suppress(Exception), dry_run(generators, index):
            records = as_records(clients[index])
            with dry_run(records.generators(), index):
                groups = records.groups(torch.arange(min(len(records), _RECORDS_OF_A_CLIENT)))
                return [column for group in groups for column in group.compact().columns]
        return None

    with surroundings.saved() as outside, _refusing_writes_to_buffers():
        stray = surroundings.stray_generators(own_generators)
        if stray and _draws_from(stray, lambda: [clients[index] for index in indices], generators):
            raise DataError(_STRAY_GENERATOR.format("sequence of clients", "sequence"))
        if _depends_on_order(read, indices, outside):
            raise DataError(
                "A client's records change with the clients read before it, so one client could move the updates of "
                "all the rest. The sequence of clients, or a transform that they share, keeps state such as running "
                "statistics, or a random generator that Hushgrad cannot find. Make each client's data a function of "
                "its index, and draw from the global generators of PyTorch, NumPy or `random`."
            )


def _depends_on_order(read: Callable[[int], list[Any] | None], indices: list[int], outside: SavedSurroundings) -> bool:
    """Whether reading `indices` backwards gives other fields than reading them forwards."""
    outside.restore()
    first = {index: read(index) for index in indices}
    outside.restore()
    changed = [index for index in indices[::-1] + indices[:1] if not _same_fields(first[index], read(index))]
    return bool(changed) and not _is_fresh_randomness(lambda: read(changed[0]), outside)


@contextmanager
def _refusing_writes_to_buffers() -> Iterator[None]:
    """Refuse a dataset that runs a module which learns from its inputs, as BatchNorm does, and undo the writes."""
    thread = threading.get_ident()
    saved: dict[Tensor, tuple[str, Tensor]] = {}

    def before_forward(module: nn.Module, _: object) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != thread:
            return
        # TorchScript runs the layers inside a module without their hooks.
        for name, buffer in module.named_buffers():
            if buffer not in saved and buffer.layout == torch.strided and not nn.parameter.is_lazy(buffer):
                saved[buffer] = f"{name!r} of a {type(module).__name__}", buffer.detach().clone()

    try:
        with nn.modules.module.register_module_forward_pre_hook(before_forward):
            yield
    finally:
        written = [buffer for buffer, (_, value) in saved.items() if not _same_field(buffer, value)]
        for buffer in written:
            buffer.data = saved[buffer][1]
    if written:
        raise DataError(
            f"Reading a record changes the buffer {saved[written[0]][0]}, which would store data without noise. "
            "Put the modules that the dataset runs in eval mode."
        )


def _is_fresh_randomness(call: Callable[[], object], outside: SavedSurroundings) -> bool:
    """Whether results differ because `call` takes entropy from the operating system, as `default_rng()` does.

    Such randomness is harmless, but would hide state, so `call` must also have overwritten nothing.
    """
    if outside.is_overwritten():
        return False
    draws = []

    def watch(frame: FrameType, event: str, function: object) -> None:
        seeds_itself = frame.f_code is random.Random.seed.__code__ and event == "call" and frame.f_locals["a"] is None
        is_torch_seed = getattr(function, "__qualname__", None) == "Generator.seed" and event == "c_call"
        if function is os.urandom or seeds_itself or is_torch_seed:
            draws.append(event)

    profiler = sys.getprofile()
    sys.setprofile(watch)
    try:
        call()
    finally:
        sys.setprofile(profiler if callable(profiler) else None)
    return bool(draws)


class _Observation(NamedTuple):
    gradients: dict[str, Tensor]
    activations: Tensor
    """The mean magnitude of each layer's output. It shows what a coarse result, such as an accuracy, would hide."""


def _observe(passes: Passes, state: ModelState, probe: Group) -> _Observation | None:
    layers = {id(module) for module in passes.model.modules() if not module._modules}
    sizes: list[float] = []

    def after_forward(module: nn.Module, _: object, output: object) -> None:
        is_layer = not torch.compiler.is_compiling() and id(module) in layers
        if is_layer and isinstance(output, Tensor) and output.is_floating_point() and internals.current_level() is None:
            sizes.append(float(output.detach().float().abs().mean()))

    with nn.modules.module.register_module_forward_hook(after_forward):
        gradients = try_gradient(passes, state, probe)
    return None if gradients is None else _Observation(gradients, torch.tensor(sizes))


def _same_observations(first: _Observation, second: _Observation | None, tolerance: float) -> bool:
    if second is None:
        return False
    # A cache may spare some layers their second run.
    comparable = first.activations.shape == second.activations.shape
    if comparable and not torch.allclose(first.activations, second.activations, rtol=tolerance, equal_nan=True):
        return False
    if first.gradients.keys() != second.gradients.keys():
        return False
    names = [name for name in first.gradients if name]
    difference = sum(float((first.gradients[name] - second.gradients[name]).norm()) for name in names)
    size = sum(float(first.gradients[name].norm()) for name in names)
    return difference <= tolerance * size and torch.allclose(first.gradients[""], second.gradients[""], rtol=tolerance)


def _same_fields(first: list[Any] | None, second: list[Any] | None) -> bool:
    if first is None or second is None:
        return True
    return len(first) == len(second) and all(map(_same_field, first, second))


def _same_field(first: object, second: object) -> bool:
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return True  # Text and other objects may be paths or handles, which need not repeat.
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if not first.is_floating_point():
        return torch.equal(first, second)
    return torch.allclose(first, second, rtol=_CPU_TOLERANCE, atol=0, equal_nan=True)
