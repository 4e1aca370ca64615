"""A whole federation in one process: the server and clients that the terms call for, and the network's faults."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hushgrad.accounting import Ledger
from hushgrad.accounting.ledger import as_ledger
from hushgrad.errors import DataError, SettingError
from hushgrad.federated.aggregators import Aggregator
from hushgrad.federated.clients import Setup
from hushgrad.federated.faults import Faults
from hushgrad.federated.messages import Reply
from hushgrad.federated.quantization import clamped
from hushgrad.federated.round import Round
from hushgrad.federated.secagg import PROTOCOL, SecureAggregation
from hushgrad.federated.server import MAX_GATHERED_BYTES
from hushgrad.federated.terms import each_silo
from hushgrad.federated.trust import TrustModel
from hushgrad.gradients import Population, Units
from hushgrad.randomness import Keystream
from hushgrad.training.optimizing import Optimizing


@dataclass(frozen=True)
class Members(Sequence[Any]):
    """Each client's data as it trains on it, read when it is asked for.

    Attributes:
        indices: where each client stands in `data`, by its number, if that is not its number.
    """

    data: Sequence[Any]
    faults: Faults
    indices: np.ndarray | None = None

    def __post_init__(self) -> None:
        fields = isinstance(self.data, tuple) and len({isinstance(p, Tensor) and p.shape[1:] for p in self.data}) > 1
        if fields or hasattr(self.data, "keys") or isinstance(self.data, str) or not _indexable(self.data):
            raise DataError(
                f"clients must be a list or other sequence with each client's data, but is a {type(self.data).__name__}"
                f"{' of fields' if fields else ''}. hg.partition deals one data set to simulated clients."
            )
        if not isinstance(self.faults, Faults):
            raise SettingError(f"faults must be an hg.Faults, but is {self.faults!r:.80}.")
        self.faults.check(len(self))

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, client: Any) -> Any:
        index = client if self.indices is None else int(self.indices[client])
        return self.faults.corrupt_data(client, self.data[index])

    def populations(self, units: Any) -> dict[int, Population]:
        """The clients as silos. `units` names a field, or has an entry for each."""
        if not (units is None or isinstance(units.ids if isinstance(units, Units) else units, str)):
            if not _indexable(units) or len(units) != len(self):
                raise SettingError(
                    f"units must name a field, or hold the ids of each of the {len(self)} silos in turn."
                )
            units = [units[silo] for silo in range(len(self))]
        found = {silo: Population(self[silo], own) for silo, own in enumerate(each_silo("units", units, len(self)))}
        if len(names := sorted({population.unit for population in found.values()})) > 1:
            raise SettingError(f"Every silo must protect the same kind of unit, but there are {names}.")
        return found


def open_ledgers(given: Sequence[Any], silos: int) -> dict[int, Ledger]:
    """The silos' own. An entry is a ledger, its path, or None."""
    entries = enumerate(each_silo("ledger", given, silos))
    ledgers = {silo: as_ledger(own) for silo, own in entries if own is not None}
    if len({os.fspath(ledger.path) for ledger in ledgers.values()}) < len(ledgers):
        raise SettingError("Two silos are given the same ledger. For one budget over them all, give it once, unlisted.")
    return ledgers


class Simulation:
    """The server and all the clients of `terms` in one process, with the faults of `members` between them.

    Args:
        populations: at record level, each silo's data.
        ledgers: the silos' own, for those that keep one.
    """

    def __init__(
        self,
        terms: TrustModel,
        setup: Setup,
        members: Members,
        optimizing: Optimizing,
        aggregator: Aggregator,
        populations: dict[int, Population],
        ledgers: dict[int, Ledger],
    ) -> None:
        self.clients = terms.build_clients(setup, populations or members, ledgers)
        self.server = terms.build_server(setup, optimizing, aggregator, clients=len(members))
        self._faults = members.faults
        self._stream = Keystream(setup.insecure_seed, "dropouts")
        if self.server.secagg is not None:
            _check_size(self.server.secagg)

    def round(self) -> Round:
        """Carry one round. Under secure aggregation, those who miss it leave just before the vectors are sent."""
        request, cohort = self.server.invite()
        present = [client for client in cohort if not self._faults.drops(client, self._stream)]
        replies = self.clients.answer(request, present)
        if (secagg := self.server.secagg) is not None:
            # Each client pays for the round here, whether or not a sum comes of it.
            vectors = {int(reply.clients): self._sent_vector(reply, secagg) for reply in replies}
            return self.server.conclude(secagg.simulate(cohort, vectors))
        return self.server.conclude(self._with_faults(replies) if self._faults.alters_updates else replies)

    def _with_faults(self, replies: Iterable[Reply]) -> Iterator[Reply]:
        for reply in replies:
            if not any(map(self._faults.is_faulty, reply.clients.tolist())):
                yield reply
                continue
            for part in reply.split():
                noise_stds = self.server.noise_stds(part.clients)
                updates = self._faults.corrupt_updates(part.dense(), part.clients.tolist(), noise_stds)
                yield replace(part, updates=updates)

    def _sent_vector(self, reply: Reply, secagg: SecureAggregation) -> np.ndarray:
        """The integers that a client masks. A Byzantine client can send any within the range, and no others."""
        client = int(reply.clients)
        values = reply.dense()[0].numpy()
        if not (self._faults.alters_updates and self._faults.is_faulty(client)):
            return values
        quantizer = secagg.quantizer
        index = self.server.rounds
        noise_stds = torch.from_numpy(quantizer.noise_stds_of([client]))
        (update,) = self._faults.corrupt_updates(quantizer.decode(values, index)[None], [client], noise_stds)
        return clamped(np.rint(quantizer.to_grid(update, index)), secagg.limit)


def _check_size(secagg: SecureAggregation) -> None:
    terms = secagg.terms
    max_held = MAX_GATHERED_BYTES // (4 * secagg.quantizer.length)
    max_played = PROTOCOL.max_simulated_clients
    if terms.cohort_size > max_held or (terms.group_sizes[-1] > max_played and not terms.trusts_server):
        raise SettingError(
            f"One process simulates a secure sum of at most {min(max_played, max_held):,} clients with this model, "
            f"but a cohort has {terms.cohort_size:,}. Lower cohort_size."
        )


def _indexable(value: object) -> bool:
    return hasattr(value, "__getitem__") and hasattr(value, "__len__")
