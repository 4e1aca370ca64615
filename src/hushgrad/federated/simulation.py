"""A whole federation in one process: the server and clients that the terms call for, and the network's faults."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hushgrad.accounting import Event, Guarantee, Ledger
from hushgrad.accounting.ledger import as_ledger
from hushgrad.aliases import FilePath, JsonObject, StateDict, UserData
from hushgrad.data import Population, Units
from hushgrad.errors import DataError, SettingError
from hushgrad.federated.aggregators import Aggregator
from hushgrad.federated.clients import Setup
from hushgrad.federated.faults import Faults
from hushgrad.federated.fedavg import ClientLink
from hushgrad.federated.messages import Reply
from hushgrad.federated.quantization import clamped
from hushgrad.federated.roster import Identities, Roster
from hushgrad.federated.round import Round
from hushgrad.federated.secagg import SecureAggregation
from hushgrad.federated.server import MAX_GATHERED_BYTES
from hushgrad.federated.terms import each_silo
from hushgrad.federated.trust import TrustModel
from hushgrad.federated.trust.base import CLIENT
from hushgrad.mechanism.assumptions import unit_for
from hushgrad.randomness import Keystream
from hushgrad.training.algorithm import Stateful
from hushgrad.training.optimizer import OptimizerStep


@dataclass(frozen=True)
class SimulatedData(Sequence[UserData]):
    """Each client's data as it trains on it, read when it is asked for.

    Attributes:
        indices: where each client stands in `data`, by its number, if that is not its number.
    """

    data: Sequence[UserData]
    faults: Faults
    indices: np.ndarray | None = None

    def __post_init__(self) -> None:
        fields = isinstance(self.data, tuple) and len({isinstance(p, Tensor) and p.shape[1:] for p in self.data}) > 1
        if fields or hasattr(self.data, "keys") or isinstance(self.data, str) or not _indexable(self.data):
            raise DataError(
                f"clients must be a list or other sequence with each client's data, but is a {type(self.data).__name__}"
                f"{' of fields' if fields else ''}. hg.partition divides one data set among simulated clients."
            )
        if not isinstance(self.faults, Faults):
            raise SettingError(f"faults must be an hg.Faults, but is {self.faults!r:.80}.")
        self.faults.check(len(self))

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, client: Any) -> UserData:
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
        names = sorted({population.unit for population in found.values()})
        if len(names) > 1:
            raise SettingError(f"Every silo must protect the same kind of unit, but there are {names}.")
        return found


def open_ledgers(given: Sequence[Ledger | FilePath | None], silos: int) -> dict[int, Ledger]:
    """The silos' own. An entry is a ledger, its path, or None."""
    entries = enumerate(each_silo("ledger", given, silos))
    ledgers = {silo: as_ledger(own) for silo, own in entries if own is not None}
    if len({os.fspath(ledger.path) for ledger in ledgers.values()}) < len(ledgers):
        raise SettingError("Two silos are given the same ledger. For one budget over them all, give it once, unlisted.")
    return ledgers


class Simulation(ClientLink):
    """The server and all the clients in one process, with the faults of `members` between them.

    Args:
        members: Each client's data.
        identities: What each client is known by.
        populations: At record level, each silo's data.
        ledgers: The silos' own, if they were given as a list.

    Attributes:
        clients: The clients' side of the rounds, from the latest `connect`.
    """

    def __init__(
        self,
        members: SimulatedData,
        identities: Identities,
        populations: dict[int, Population],
        ledgers: dict[int, Ledger] | None,
    ) -> None:
        self.faults = members.faults
        self.populations = populations
        self.ledgers = ledgers or {}
        self._has_ledger_list = ledgers is not None
        self._members = members
        self._identities = identities
        self._roster: Roster | None = None
        self._rosters_written: set[Path] = set()
        self._located: tuple[SimulatedData, Roster] | None = None

    def connect(self, terms: TrustModel, setup: Setup, optimizing: OptimizerStep, aggregator: Aggregator) -> None:
        if self._located is not None:
            # A checkpoint's numbering is adopted only here, once nothing can refuse the checkpoint.
            self._members, self._roster = self._located
            self._rosters_written.clear()
        self._terms = terms
        self._setup = setup
        self.clients = terms.build_clients(setup, self.populations or self._members, self.ledgers)
        self.server = terms.build_server(setup, optimizing, aggregator, clients=len(self._members))
        self._stream = Keystream(setup.insecure_seed, "dropouts")
        if self.server.secagg is not None:
            _check_size(self.server.secagg)

    def unit(self, of_ledger: str | None = None) -> str:
        """Return the name of the protected unit, given that of a ledger."""
        return unit_for(self.populations[0], of_ledger) if self.populations else CLIENT

    def guarantee(self, terms: TrustModel, *, unit: str, seed: str | None) -> Guarantee:
        """Return the guarantee of a run under `terms`, with `seed` as in `build_guarantee`."""
        silo_units = [population.units for population in self.populations.values()]
        return terms.guarantee(self._setup, unit=unit, silo_units=silo_units, simulated=True, seed=seed)

    def events(self, terms: TrustModel) -> list[Event]:
        return list(self.guarantee(terms, unit=self.unit(), seed=None).events)

    @property
    def exhausted(self) -> bool:
        return self.clients.exhausted

    def start(self, guarantee: Guarantee) -> None:
        self.clients.enrol(guarantee)

    def check_ready(self) -> None:
        self.clients.check_parameters()

    def forfeit(self, rounds: range) -> None:
        if not self._terms.trusts_server:
            for lost in rounds:
                self.clients.forfeit(self._terms.turn(lost))

    def parts(self) -> Mapping[str, Stateful]:
        return {"clients": self.clients}

    @property
    def order_matters(self) -> bool:
        """Whether a resumed run must give each client the number that it had."""
        return self._has_ledger_list or not self._terms.clients_are_interchangeable

    def roster(self) -> Roster:
        """Return who has which number, among the clients whose turn comes. The first call reads them."""
        if self._roster is None:
            terms = self._terms
            one_pass = min(terms.rounds, math.ceil(terms.size / terms.cohort_size))
            numbers = np.unique(np.concatenate([terms.turn(index) for index in range(one_pass)]))
            self._roster = Roster(numbers, self._identities.at(numbers), self._identities.are_ids)
        return self._roster

    def write_beside(self, folder: Path, run_id: str) -> JsonObject:
        if not self.order_matters:
            return {}
        file = Roster.file_in(folder, run_id)
        if file not in self._rosters_written or not file.exists():
            self.roster().write(file)
            self._rosters_written.add(file)
        return {"roster": str(file), "roster_has_ids": self.roster().are_ids}

    def check_checkpoint(self, state: StateDict, path: Path) -> None:
        """Find the number that each client had, wherever it stands in the list now."""
        self._located = None
        if "roster" not in state or state["finished"]:
            return
        written = Path(state["roster"])
        beside = path.resolve().with_name(written.name)
        file = written if written.exists() and not beside.exists() else beside
        if not file.exists() and self._identities.are_ids and not state["roster_has_ids"]:
            roster = Roster.by_index(self.roster().numbers)
        else:
            roster = Roster.read(file)
        indices = roster.locate(self._identities)
        moved = np.flatnonzero(indices != np.arange(len(indices)))
        if len(moved) and self.populations:
            changes = ", ".join(f"silo {silo} is now at index {indices[silo]}" for silo in moved)
            raise SettingError(
                f"The silos are in another order than in the checkpoint: {changes:.300}. Each has its own budget, so "
                "give them, and any list of their settings or ledgers, in the first order."
            )
        members = replace(self._members, indices=indices if len(moved) else None)
        identities = self._identities.at(indices[roster.numbers])
        self._located = members, Roster(roster.numbers, identities, self._identities.are_ids)

    def round(self) -> Round:
        """Carry one round. Under secure aggregation, those who miss it leave just before the vectors are sent."""
        request, cohort = self.server.invite()
        present = [client for client in cohort if not self.faults.drops(client, self._stream)]
        replies = self.clients.answer(request, present)
        secagg = self.server.secagg
        if secagg is not None:
            # Each client pays for the round here, whether or not a sum comes of it.
            vectors = ((int(reply.clients), self._sent_vector(reply, secagg)) for reply in replies)
            # A trusted server runs a lost sum again among those who remain. Whether a sum is lost depends on who was
            # drawn, and a model that showed it would undo what secret sampling earns.
            return self.server.conclude(secagg.simulate(present if self._terms.trusts_server else cohort, vectors))
        return self.server.conclude(self._with_faults(replies) if self.faults.alters_updates else replies)

    def _with_faults(self, replies: Iterable[Reply]) -> Iterator[Reply]:
        for reply in replies:
            if not any(map(self.faults.is_faulty, reply.clients.tolist())):
                yield reply
                continue
            for part in reply.split():
                noise_stds = self.server.noise_stds(part.clients)
                updates = self.faults.corrupt_updates(part.dense(), part.clients.tolist(), noise_stds)
                yield replace(part, updates=updates)

    def _sent_vector(self, reply: Reply, secagg: SecureAggregation) -> np.ndarray:
        """The integers that a client hides. A Byzantine client can send any within the range, and no others."""
        client = int(reply.clients)
        values = reply.dense()[0].numpy()
        if not (self.faults.alters_updates and self.faults.is_faulty(client)):
            return values
        quantizer = secagg.quantizer
        index = self.server.rounds
        noise_stds = torch.from_numpy(quantizer.noise_stds_of([client]))
        (update,) = self.faults.corrupt_updates(quantizer.decode(values, index)[None], [client], noise_stds)
        return clamped(np.rint(quantizer.to_grid(update, index)), secagg.limit)


def _check_size(secagg: SecureAggregation) -> None:
    terms = secagg.terms
    max_sums = MAX_GATHERED_BYTES // (8 * secagg.quantizer.length)
    if terms.sums > max_sums:
        raise SettingError(
            f"One process simulates at most {max_sums:,} secure sums a round with this model, but there are "
            f"{terms.sums:,}. Lower cohort_size, or give secure_sum a larger size of group."
        )


def _indexable(value: object) -> bool:
    return hasattr(value, "__getitem__") and hasattr(value, "__len__")
