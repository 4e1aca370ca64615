"""A whole federation in one process: the server and clients that the terms call for, and the network's faults."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from hushgrad.accounting import Ledger
from hushgrad.accounting.ledger import as_ledger
from hushgrad.errors import DataError, SettingError
from hushgrad.federated.aggregators import Aggregator
from hushgrad.federated.clients import Clients, NoisingClients, Setup, TrustingClients
from hushgrad.federated.deviations import planned_deviations
from hushgrad.federated.distributed import Grid, SharingClients, SharingSilos, SummingServer
from hushgrad.federated.faults import Faults
from hushgrad.federated.messages import Reply
from hushgrad.federated.round import Round
from hushgrad.federated.secure import RoundAborted, Sum, simulate_sum
from hushgrad.federated.secure.simulation import MOST_SIMULATED
from hushgrad.federated.server import MOST_GATHERED_BYTES, AggregatingServer, NoisingServer, Server
from hushgrad.federated.silos import Silos
from hushgrad.federated.terms import Terms, each_silo
from hushgrad.gradients import Population, Units
from hushgrad.randomness import Keystream
from hushgrad.training.optimizing import Optimizing

_CLIENTS: dict[str, Any] = {"central": TrustingClients, "local": NoisingClients, "distributed": SharingClients}


@dataclass(frozen=True)
class Members(Sequence[Any]):
    """Each client's data as it trains on it, read when it is asked for."""

    data: Sequence[Any]
    faults: Faults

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
        return self.faults.corrupt_data(client, self.data[client])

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

    grid: Grid

    def __post_init__(self) -> None:
        if self.faults.alters_updates:
            raise SettingError(
                f"The fault {self.faults.kind!r} cannot go with trust 'distributed': it would alter a client's share "
                "of the noise, which protects the others. Simulate 'label-flip' or dropouts, or use trust 'local'."
            )
        noise = self.grid.noise
        if noise.clients > (most := min(MOST_SIMULATED, MOST_GATHERED_BYTES // (4 * noise.length))):
            raise SettingError(
                f"One process simulates a secure sum of at most {most:,} clients with this model, but a cohort has "
                f"{noise.clients:,}. Lower cohort_size."
            )

    def _carried(self, cohort: list[int], replies: Iterable[Reply]) -> Sum | None:
        # Each client has paid for the round by now, whether or not a sum comes of it.
        sent = {int(reply.clients): reply.dense()[0].numpy() for reply in replies}
        leaves = {place: "mask" for place, client in enumerate(cohort) if client not in sent}
        try:
            return simulate_sum(self.grid.sum_terms(), [sent.get(client, ()) for client in cohort], leaves=leaves)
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
    clients: Clients
    server: Server[Any]
    if terms.protect == "record":
        clients = (SharingSilos if terms.pooled else Silos)(terms, setup, populations, ledgers)
    else:
        clients = _CLIENTS[terms.trust](terms, setup, members)
    parameters, seed = clients.parameters, setup.insecure_seed
    if idle := set(parameters) - set(optimizing.held(dict(setup.model.named_parameters()))):
        raise SettingError(
            f"The clients train {min(idle)!r}, but server_optimizer does not hold it. Freeze it, or give it to both."
        )
    dropouts = Keystream(seed, "dropouts")
    if terms.trust == "distributed":
        if not aggregator.is_sum:
            raise SettingError(
                f"aggregator {aggregator.name!r} cannot go with trust 'distributed': the server sees only the sum of "
                "the updates. Use the mean, or trust 'local', where each update arrives private."
            )
        server = SummingServer(terms, parameters, optimizing)
        return SecureSimulation(server, clients, members.faults, dropouts, Grid.of(terms, parameters))
    if terms.trust == "central":
        if not aggregator.is_sum:
            raise SettingError(
                f"aggregator {aggregator.name!r} cannot go with trust 'central': the server's noise is scaled to what "
                "one client can do to a sum, and one client can move this rule's result further. Use the mean, whose "
                "clipping already bounds a faulty client, or trust 'local', where updates arrive private."
            )
        server = NoisingServer(
            terms, parameters, optimizing, clients=len(members), provenance=setup.provenance, insecure_seed=seed
        )
    else:
        deviations = planned_deviations(terms, parameters, setup.optimizer)
        server = AggregatingServer(terms, parameters, optimizing, aggregator=aggregator, deviations=deviations)
    return Simulation(server, clients, members.faults, dropouts)


def _indexable(value: object) -> bool:
    return hasattr(value, "__getitem__") and hasattr(value, "__len__")
