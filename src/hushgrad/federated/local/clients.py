"""Reading the examples that clients will see in a round, a bounded number at a time."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor

from hushgrad.aliases import UserData
from hushgrad.data.records import Group, Records, as_records
from hushgrad.federated.local.schedule import LocalTraining, Minibatch
from hushgrad.randomness import Keystream
from hushgrad.randomness.generators import PYTHON_GENERATORS, seed_secretly

# Clients are read ahead until their examples take this much, to find those that can train together.
WINDOW_BYTES = 64 << 20
_MAX_CLIENTS = 4096


@dataclass(slots=True)
class Client:
    """One client's examples and minibatches for a round.

    Attributes:
        position: its index in the cohort.
        examples: how many examples it holds.
        minibatches: its steps, as ranges of `order`.
        order: the indices of the examples that it sees, one minibatch after another.
    """

    position: int
    examples: int
    minibatches: list[Minibatch]
    order: Tensor
    groups: list[Group]
    """A copy of the examples in `order`, by shape."""
    unread: Records | None = None
    """In place of `groups`, where those would fill a window."""
    kind: Hashable = None
    """Equal for clients whose examples can be stacked; None if this one's cannot."""

    @property
    def seen(self) -> int:
        """How many examples its minibatches hold together."""
        return self.order.shape[0]

    def read(self, minibatch: Minibatch) -> Iterable[Group]:
        """Return the examples of one minibatch, in groups of equal shape."""
        start = minibatch.start
        stop = minibatch.start + minibatch.size
        if self.unread is not None:
            return self.unread.groups(self.order[start:stop])
        if len(self.groups) == 1:
            return [self.groups[0][start:stop]]
        edges = torch.tensor([start, stop])
        return filter(len, (g[slice(*torch.searchsorted(g.positions, edges).tolist())] for g in self.groups))


def next_window(cohort: Iterator[tuple[int, UserData]], local: LocalTraining, stream: Keystream) -> list[Client]:
    """Read the next clients of a numbered cohort, as many as fit in a window. The list is empty at its end."""
    window = []
    size = 0
    with ExitStack() as undo:
        # A client that is loaded on demand may draw as it loads.
        seed_secretly(stream, [torch.default_generator, *PYTHON_GENERATORS], undo)
        for position, data in cohort:
            client, held = _read(position, as_records(data), local, stream)
            window.append(client)
            size += held
            if size > WINDOW_BYTES or len(window) == _MAX_CLIENTS:
                break
    return window


def _read(position: int, records: Records, local: LocalTraining, stream: Keystream) -> tuple[Client, int]:
    """Return a client, and the bytes of the examples that it sees."""
    examples = len(records)
    order = torch.from_numpy(local.order(examples, stream))
    client = Client(position, examples, local.minibatches(examples), order, [])
    if generators := records.generators():
        with ExitStack() as undo:
            seed_secretly(stream, [torch.default_generator, *generators], undo)
            return client, _copy_examples(client, records)
    return client, _copy_examples(client, records)


def _copy_examples(client: Client, records: Records) -> int:
    """Copy the examples that `client` will see, and return their bytes. A loader may reuse its buffer."""
    size = 0
    for group in records.groups(client.order):
        size += len(group) * sum([c.nbytes // c.shape[0] for c in group.columns if isinstance(c, Tensor)])
        if size > WINDOW_BYTES:
            client.groups = []
            client.unread = records
            return size
        client.groups.append(group.compact())
    if len(client.groups) == 1:
        columns = client.groups[0].columns
        fields = [(c.shape[1:], c.dtype, c.device) if isinstance(c, Tensor) else None for c in columns]
        client.kind = group.structure, tuple(fields)
    return size
