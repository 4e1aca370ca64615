"""How far each client has strayed from the aggregate over earlier rounds, and how much of that is noise.

A shift that lasts adds up as the number of rounds, and noise only as its root.
"""

from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad.errors import DataError
from hushgrad.federated.aggregators.base import Round, gram

# About ten rounds, which soon shows a client that turns bad; and the whole run, which shows the smallest shifts.
_DECAYS = (0.9, 1.0)
TALLIES = 3


class Memory:
    """Decaying sums of each client's update less the aggregate, so that those who missed rounds still compare."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.load_state_dict({})

    def averages(self, clients: list[int], size: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """For each decay: the rows of `clients` that are known, their averages' inner products, and the covariance
        of their noise in one coordinate."""
        if self._slots and self._sums.shape[2] != size:
            raise DataError(
                f"The aggregator remembers updates of {self._sums.shape[2]:,} values, but these have {size:,}. "
                "Give each run an aggregator of its own."
            )
        rows, slots = self._find(dict(enumerate(clients)))
        if len(rows):
            for sums, noise, rounds in zip(self._sums, self._noise, self._rounds, strict=True):
                scale = rounds[slots].outer(rounds[slots])
                yield rows, gram(sums, slots) / scale, noise[slots][:, slots] / scale

    def totals(self, clients: list[int]) -> tuple[Tensor, Tensor]:
        """The rows of `clients` that are known, and the sums of their tallies, (TALLIES, rows)."""
        rows, slots = self._find(dict(enumerate(clients)))
        return rows, self._tallies[:, slots]

    def add(self, round: Round, chosen: Tensor, shares: Tensor, value: Tensor, tallies: Tensor) -> None:
        """Remember the `chosen` updates of a round whose aggregate, `value`, took these `shares` of each."""
        if round.clients is None:
            return
        clients = {row: client for row, client in enumerate(round.clients) if chosen[row]}
        self._make_room(list(clients.values()), value)
        rows, slots = self._find(clients)
        self._tallies[:, slots] += tallies[:, rows]
        # The aggregate holds a share of each client's own noise, and all who took part hold the aggregate's.
        shared = (shares * round.variances)[rows]
        added = round.variances[rows].diag() - shared[:, None] - shared + shares.square() @ round.variances
        for decay, sums, noise, rounds in zip(_DECAYS, self._sums, self._noise, self._rounds, strict=True):
            for row, slot in zip(rows.tolist(), slots.tolist(), strict=True):
                torch.add(round.updates[row], sums[slot], alpha=decay, out=sums[slot]).sub_(value)
            noise[slots] *= decay
            noise[:, slots] *= decay
            noise[slots[:, None], slots] += added
            rounds[slots] = decay * rounds[slots] + 1

    def state_dict(self) -> dict[str, Tensor]:
        if not self._slots:
            return {}
        parts = {"sums": self._sums, "noise": self._noise, "rounds": self._rounds, "tallies": self._tallies}
        return {"clients": torch.tensor(list(self._slots))} | {k: v.to("cpu", copy=True) for k, v in parts.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        count, size = (len(state["clients"]), state["sums"].shape[-1]) if {"clients", "sums"} <= set(state) else (0, 0)
        each = (len(_DECAYS), count)
        shapes = {"clients": (count,), "sums": (*each, size), "noise": (*each, count), "rounds": each}
        shapes["tallies"] = (TALLIES, count)
        if state and {name: tuple(part.shape) for name, part in state.items()} != shapes:
            raise DataError("The saved state is not that of a noise-aware aggregator, or is damaged.")
        state = state or {name: torch.zeros(shape) for name, shape in shapes.items()}
        self._slots = {client: slot for slot, client in enumerate(state["clients"].tolist())}
        self._sums = state["sums"].clone()
        self._noise, self._rounds, self._tallies = (
            state[name].to("cpu", torch.float64, copy=True) for name in ("noise", "rounds", "tallies")
        )

    def _find(self, clients: dict[int, int]) -> tuple[Tensor, Tensor]:
        """The rows whose client is known, and those clients' slots."""
        found = [(row, self._slots[client]) for row, client in clients.items() if client in self._slots]
        rows, slots = torch.tensor(found, dtype=torch.int64).reshape(-1, 2).T
        return rows, slots

    def _make_room(self, clients: list[int], like: Tensor) -> None:
        room = max(0, self.capacity - len(self._slots))
        new = sorted(client for client in clients if client not in self._slots)[:room]
        self._sums = self._sums.to(like) if self._slots else like.new_zeros(len(_DECAYS), 0, len(like))
        if new:
            self._slots |= {client: slot for slot, client in enumerate(new, len(self._slots))}
            self._sums = F.pad(self._sums, (0, 0, 0, len(new)))
            self._noise = F.pad(self._noise, (0, len(new), 0, len(new)))
            self._rounds, self._tallies = F.pad(self._rounds, (0, len(new))), F.pad(self._tallies, (0, len(new)))
