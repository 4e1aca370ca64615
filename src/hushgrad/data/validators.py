"""Refusing a dataset, or a sequence of clients, whose result for one index depends on those read before it.

Wherever the state is kept, the question is the same: with every known generator seeded alike, does an index give the
same fields when the indices are read in another order?
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn

from hushgrad.aliases import UserData
from hushgrad.data.records import MapStyle, Records, as_records
from hushgrad.data.structure import Field
from hushgrad.data.surroundings import STRAY_GENERATOR_MESSAGE, SavedSurroundings, Surroundings, is_fresh_randomness
from hushgrad.errors import DataError
from hushgrad.randomness.generators import PYTHON_GENERATORS, distinct, draws_from, dry_run, generators_in

_RECORDS_READ = 16
_CLIENTS_READ = 3
_RECORDS_OF_A_CLIENT = 4
# These checks show no made-up values to the dataset, so a larger tensor, most likely the data, is not worth a copy.
_MAX_SAVED_BYTES = 4 << 20
# A relative difference up to this is rounding.
_TOLERANCE = 1e-5


def refuse_stateful_dataset(records: Records) -> None:
    """Refuse a dataset whose records change with the order of reading them.

    A dataset cannot be given made-up records, so this reads a few real ones, and undoes what that writes.
    """
    if not isinstance(records, MapStyle) or records.is_plain_list:
        return
    indices = torch.linspace(0, len(records) - 1, min(len(records), _RECORDS_READ), dtype=torch.float64).long().tolist()
    surroundings = Surroundings(records.source)
    generators = [torch.default_generator, *records.generators()]

    def read(index: int) -> list[Field] | None:
        # A record that cannot be read is reported by whatever needs it.
        with suppress(Exception), dry_run(generators, index):
            (group,) = records.groups(torch.tensor([index]))
            return group.columns
        return None

    with surroundings.saved(max_bytes=_MAX_SAVED_BYTES) as outside, _refusing_writes_to_buffers():
        stray = surroundings.stray_generators(records.own_generators)
        if stray and draws_from(stray, lambda: list(records.groups(torch.tensor(indices))), generators):
            raise DataError(STRAY_GENERATOR_MESSAGE.format("dataset", "dataset"))
        if _depends_on_order(read, indices, outside):
            raise DataError(
                "A record of the dataset changes with the records read before it, so one record could move the "
                "gradients of all the rest. The dataset, or a transform or collator of it, keeps state such as "
                "running statistics, or a random generator that Hushgrad cannot find. Make each record a function of "
                "its index, and draw from the global generators of PyTorch, NumPy or `random`."
            )


def refuse_stateful_clients(clients: Sequence[UserData]) -> None:
    """Refuse a sequence of clients in which one client's records change with the clients read before it.

    This reads the first records of the first few clients, and undoes what that writes.
    """
    indices = list(range(min(len(clients), _CLIENTS_READ)))
    if type(clients) is list and not any(isinstance(as_records(clients[index]), MapStyle) for index in indices):
        return
    surroundings = Surroundings(clients)
    own_generators = generators_in(clients)
    generators = distinct([torch.default_generator, *PYTHON_GENERATORS, *own_generators, *surroundings.generators()])

    def read(index: int) -> list[Field] | None:
        # A client that cannot be read is reported by whatever needs it.
        with suppress(Exception), dry_run(generators, index):
            records = as_records(clients[index])
            with dry_run(records.generators(), index):
                groups = records.groups(torch.arange(min(len(records), _RECORDS_OF_A_CLIENT)))
                return [column for group in groups for column in group.compact().columns]
        return None

    with surroundings.saved(max_bytes=_MAX_SAVED_BYTES) as outside, _refusing_writes_to_buffers():
        stray = surroundings.stray_generators(own_generators)
        if stray and draws_from(stray, lambda: [clients[index] for index in indices], generators):
            raise DataError(STRAY_GENERATOR_MESSAGE.format("sequence of clients", "sequence"))
        if _depends_on_order(read, indices, outside):
            raise DataError(
                "A client's records change with the clients read before it, so one client could move the updates of "
                "all the rest. The sequence of clients, or a transform that they share, keeps state such as running "
                "statistics, or a random generator that Hushgrad cannot find. Make each client's data a function of "
                "its index, and draw from the global generators of PyTorch, NumPy or `random`."
            )


def _depends_on_order(
    read: Callable[[int], list[Field] | None], indices: list[int], outside: SavedSurroundings
) -> bool:
    """Return whether reading `indices` backwards gives other fields than reading them forwards."""
    outside.restore()
    first = {index: read(index) for index in indices}
    outside.restore()
    changed = [index for index in indices[::-1] + indices[:1] if not _same_fields(first[index], read(index))]
    return bool(changed) and not is_fresh_randomness(lambda: read(changed[0]), outside)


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


def _same_fields(first: list[Field] | None, second: list[Field] | None) -> bool:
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
    return torch.allclose(first, second, rtol=_TOLERANCE, atol=0, equal_nan=True)
