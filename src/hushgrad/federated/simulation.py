"""A whole federation in one process: the server and clients that the terms call for, and the network's faults."""

import os
import secrets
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
from hushgrad.federated.clients import Clients, Setup
from hushgrad.federated.faults import Faults
from hushgrad.federated.messages import Reply
from hushgrad.federated.round import Round
from hushgrad.federated.secure import RoundAborted, Sum, simulate_sum
from hushgrad.federated.secure.simulation import MOST_SIMULATED
from hushgrad.federated.server import MOST_GATHERED_BYTES, Server
from hushgrad.federated.sides import client_side, server_side
from hushgrad.federated.summing import Group, Summing, Totals
from hushgrad.federated.terms import Terms, each_silo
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


@dataclass(frozen=True)
class Simulation:
    server: Server[Any]
    clients: Clients
    faults: Faults
    stream: Keystream

    def round(self) -> Round:
        request, cohort = self.server.invite()
        present = [client for client in cohort if not self.faults.drops(client, self.stream)]
        return self.server.conclude(self._carried(cohort, self.clients.answer(request, present)))

    def _carried(self, cohort: list[int], replies: Iterable[Reply]) -> object:
        """What reaches the server."""
        return self._corrupted(replies) if self.faults.alters_updates else replies

    def _corrupted(self, replies: Iterable[Reply]) -> Iterator[Reply]:
        for reply in replies:
            if not any(map(self.faults.is_faulty, reply.clients.tolist())):
                yield reply
                continue
            for part in reply.split():
                deviations = self.server.deviations(part.clients)
                yield replace(
                    part, updates=self.faults.corrupt_updates(part.dense(), part.clients.tolist(), deviations)
                )


@dataclass(frozen=True)
class SecureSimulation(Simulation):
    """Every round runs the whole masking protocol. Those who miss it leave just before the vectors are sent."""

    summing: Summing

    def __post_init__(self) -> None:
        terms, kind = self.summing.terms, self.faults.kind
        if self.faults.alters_updates and terms.trust == "central":
            raise SettingError(
                f"The fault {kind!r} cannot go with secure_sum under trust 'central': it would alter an update after "
                "its clipping, which the server cannot check. Simulate 'label-flip' or dropouts, or leave out one."
            )
        if self.faults.alters_updates and (terms.trust, terms.sums) == ("distributed", 1):
            raise SettingError(
                f"The fault {kind!r} cannot go with trust 'distributed': it would alter a client's share "
                "of the noise, which protects the others. Simulate 'label-flip' or dropouts, or use trust 'local'."
            )
        held = MOST_GATHERED_BYTES // (4 * self.summing.length)
        if terms.cohort_size > held or (terms.group_sizes[-1] > MOST_SIMULATED and not self.summing.insists):
            raise SettingError(
                f"One process simulates a secure sum of at most {min(MOST_SIMULATED, held):,} clients with this model, "
                f"but a cohort has {terms.cohort_size:,}. Lower cohort_size."
            )

    def _carried(self, cohort: list[int], replies: Iterable[Reply]) -> Totals:
        # Each client has paid for the round by now, whether or not a sum comes of it.
        return self._totals(cohort, {int(reply.clients): self._sent(reply) for reply in replies})

    def _totals(self, cohort: Sequence[int], sent: dict[int, np.ndarray]) -> Totals:
        totals: list[tuple[Group, Sum | None]] = []
        for group in self.summing.groups(cohort, secrets.token_hex(16)):
            if (found := _summed(group, sent)) is None and self.summing.insists:
                totals += self._totals([client for client in group.members if client in sent], sent)
            else:
                totals.append((group, found))
        return totals

    def _sent(self, reply: Reply) -> np.ndarray:
        """A faulty client can send any integers within the range, and no others."""
        client, values, summing, index = int(reply.clients), reply.dense()[0].numpy(), self.summing, self.server.rounds
        if not (self.faults.alters_updates and self.faults.is_faulty(client)):
            return values
        deviations = torch.from_numpy(summing.deviations([client]))
        (update,) = self.faults.corrupt_updates(summing.restored(values, index)[None], [client], deviations)
        return summing.reply(client, np.rint(summing.in_steps(update, index))).dense()[0].numpy()


def _summed(group: Group, sent: dict[int, np.ndarray]) -> Sum | None:
    if group.terms is None:
        return Sum(sent[group.members[0]], (0,)) if group.members[0] in sent else None
    leaves = {place: "mask" for place, client in enumerate(group.members) if client not in sent}
    try:
        return simulate_sum(group.terms, [sent.get(client, ()) for client in group.members], leaves=leaves)
    except RoundAborted:
        return None


def simulate(
    terms: Terms,
    setup: Setup,
    members: Members,
    optimizing: Optimizing,
    aggregator: Aggregator,
    populations: dict[int, Population],
    ledgers: dict[int, Ledger],
) -> Simulation:
    clients = client_side(terms, setup, populations if terms.protect == "record" else members, ledgers)
    server = server_side(terms, setup, optimizing, aggregator, clients=len(members))
    parts = server, clients, members.faults, Keystream(setup.insecure_seed, "dropouts")
    return Simulation(*parts) if server.summing is None else SecureSimulation(*parts, server.summing)


def _indexable(value: object) -> bool:
    return hasattr(value, "__getitem__") and hasattr(value, "__len__")
