"""DP-FedAvg: invite a cohort, let each client train, and step the model along their private mean update."""

import copy
import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from torch.optim import SGD, Optimizer

from hushgrad import checks
from hushgrad.accounting import Guarantee
from hushgrad.errors import ModelError, SettingError
from hushgrad.federated.aggregators import Aggregator, as_aggregator
from hushgrad.federated.clients import OptimizerFactory, Setup
from hushgrad.federated.faults import Faults
from hushgrad.federated.local import LocalTraining
from hushgrad.federated.roster import Identities, Roster
from hushgrad.federated.round import Round
from hushgrad.federated.run import FederatedRun
from hushgrad.federated.server import Server
from hushgrad.federated.simulation import Members, Simulation, open_ledgers
from hushgrad.federated.terms import DEFAULT_CLIENT_RATES, FederationSettings
from hushgrad.federated.tolerance import Tolerance
from hushgrad.federated.trust import TrustModel, resolve_terms, trust_model
from hushgrad.federated.trust.base import CLIENT
from hushgrad.gradients.bounds import ClipPolicy
from hushgrad.gradients.passes import Loss
from hushgrad.training import Checkpoints, Provenance, saving
from hushgrad.training.optimizing import Optimizing
from hushgrad.training.ranks import Ranks
from hushgrad.training.run import Place
from hushgrad.training.terms import digest, unit_for


class FederatedTraining(FederatedRun):
    """Trains `model` across `clients` under differential privacy, in one process. A step is a round.

    Args:
        clients: a sequence of each client's data. At client level, only those who are invited are read.
        client_ids: a lasting name or number for each client, by which a resumed run knows who has joined which
            rounds. Without them, a client is known by its records, which must then stay as they are.
        protect: "client" for all of a client's data, or "record" for each unit within a silo.
        trust: "central" if the server may see updates and add the noise, "local" if each client adds its own, or
            "distributed" if each adds a share and the server sees only their secure sum.
        epsilon: binds readers of the model under central trust, and otherwise the server too. Give this or
            `noise_multiplier`. For silos under local trust either may be a list with a value for each silo.
        cohort_size: the clients in a round; under central trust, as expected of Poisson sampling.
        client_optimizer: makes an optimizer from parameters, for each client and round. By default SGD, at a rate
            of 0.1, or of 1 in a silo.
        server_optimizer: the same for the server, or one that is built. By default SGD at 1, which is FedAvg.
        scheduler: makes a scheduler from the server's optimizer, or is one. It is stepped after every round.
        local: a client's steps in a round. By default one on all its data, or in a silo one of DP-SGD.
        clip: the bound on a client's update (by default 0.1) or on a unit's gradient (1), or a policy.
        units: at record level, a field's name, or each silo's ids or `hg.Units`.
        aggregator: "mean", or unless the server is trusted a robust rule such as "noise-aware".
        noise: "gaussian", or "laplace" for a pure epsilon at client level under local trust. `clip` then bounds L1.
        participations: unless the server is trusted, the most rounds that a client joins; or a list with each silo's.
        weight_cap: the size at which a client has full weight. By default protected clients weigh the same.
        sites_per_person: the most clients at which one person may appear. `epsilon` covers them together.
        dataset_size: under central trust, a public figure for the number of clients.
        secure_sum: True shows the server only the sum of a cohort's updates, as distributed trust always does. A
            number shows it the sums of groups of that size, for a robust aggregator to compare.
        tolerance: for secure sums, an `hg.Tolerance` for clients that collude or leave.
        faults: an `hg.Faults`, to simulate faulty clients and dropouts.
        ledger: one for the whole population, or at record level a list with each silo's own, or None.

    The other arguments are those of `PrivateTraining`.
    """

    def __init__(
        self,
        model: nn.Module,
        clients: Sequence[Any],
        loss: Loss,
        *,
        protect: str,
        trust: str,
        client_ids: Iterable[int | str] | None = None,
        epsilon: float | Sequence[float] | None = None,
        noise_multiplier: float | Sequence[float] | None = None,
        delta: float | None = None,
        rounds: int | None = None,
        cohort_size: int | None = None,
        client_optimizer: OptimizerFactory | None = None,
        server_optimizer: OptimizerFactory | Optimizer | None = None,
        scheduler: Any = None,
        local: LocalTraining | None = None,
        clip: float | ClipPolicy | None = None,
        units: Any = None,
        aggregator: str | Aggregator = "mean",
        noise: str = "gaussian",
        participations: int | Sequence[int] | None = None,
        weight_cap: int | None = None,
        sites_per_person: int = 1,
        dataset_size: int | None = None,
        adjacency: str | None = None,
        secure_sum: bool | int = False,
        tolerance: Tolerance | None = None,
        faults: Faults | None = None,
        moving_average: float | None = None,
        ledger: Any = None,
        init_from: Place | None = None,
        checkpoints: Checkpoints | Place | None = None,
        provenance: Provenance = Provenance(),  # noqa: B008
        insecure_seed: int | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ModelError(f"model must be a torch.nn.Module, but is a {type(model).__name__}.")
        if not isinstance(provenance, Provenance):
            raise SettingError(f"provenance must be an hg.Provenance, but is a {type(provenance).__name__}.")
        seed = None if insecure_seed is None else checks.count("insecure_seed", insecure_seed, least=0)
        self._faults = Faults() if faults is None else faults
        # Clients are counted by their number, so shuffling the caller's list between rounds must not reach the run.
        clients = copy.copy(clients) if isinstance(clients, list | deque | np.ndarray) else clients
        self._members = Members(clients, self._faults)
        trust_model(protect, trust, len(clients))
        self._identities = Identities(clients, client_ids)
        listed = isinstance(ledger, list | tuple)
        if protect == "client" and (units is not None or listed):
            raise SettingError(
                f"{'A ledger for each client' if listed else 'units'} is for protect 'record'. With protect 'client', "
                "the unit is the client, and one ledger holds the budget of them all."
            )
        self._populations = self._members.populations(units) if protect == "record" else {}
        self._ledgers = open_ledgers(ledger, len(clients)) if listed else {}
        super().__init__(model, Ranks(), None if listed else ledger, checkpoints)
        held = next((own for own in self._ledgers.values() if own.unit or own.adjacency), None) or self._ledger_terms()
        settings = FederationSettings(
            protect=protect,
            trust=trust,
            epsilon=epsilon,
            noise_multiplier=noise_multiplier,
            delta=delta,
            rounds=rounds,
            cohort_size=cohort_size,
            clip=clip,
            local=local,
            noise=noise,
            participations=participations,
            weight_cap=weight_cap,
            sites_per_person=sites_per_person,
            dataset_size=dataset_size,
            adjacency=held.adjacency if adjacency is None else adjacency,
            tolerance=tolerance,
            secure_sum=secure_sum,
        )
        terms = resolve_terms(settings, len(clients), [len(population) for population in self._populations.values()])
        terms.check_client_optimizer(client_optimizer)
        self._voided_by_faults = None
        if self._faults.alters_updates:
            self._voided_by_faults = terms.check_altered_updates(str(self._faults.kind))
        unit = unit_for(self._populations[0], held.unit) if self._populations else CLIENT
        factory = partial(SGD, lr=DEFAULT_CLIENT_RATES[protect]) if client_optimizer is None else client_optimizer
        setup = Setup(model, loss, factory, provenance, seed)
        optimizing = _server_optimizing(model, server_optimizer, scheduler)
        self._open(terms, setup, optimizing, as_aggregator(aggregator), unit=unit, moving_average=moving_average)
        self._settings = saving.plain(
            {
                **terms.describe(),
                "epsilon": epsilon,
                "noise_multiplier": noise_multiplier,
                "unit": self._unit,
                "each silo's combine and cap": [
                    p.units and [p.units.combine, p.units.cap] for p in self._populations.values()
                ],
                "aggregator": self._aggregator.describe(),
                "faults": self._members.faults.describe(),
                "moving_average": moving_average,
                "server_optimizer and scheduler": self._optimizing.kinds(),
                "client_optimizer": _described(factory(list(self._simulation.clients.parameters.values()))),
                "the list of silos with a ledger": list(self._ledgers),
                "what is taken as public": provenance.public,
                "use of insecure_seed": insecure_seed is not None,
            }
        )
        self._order_matters = listed or not terms.clients_are_interchangeable
        self._rosters_written: set[Path] = set()
        self._located: tuple[Members, Roster] | None = None
        if self._order_matters and checkpoints is not None:
            _ = self._roster  # A client that cannot be read is found before anything is charged.
        self._simulation.clients.dry_run(0)
        self._begin(self._first_guarantee, init_from)
        if not self.steps_taken:
            self._warn_if_unlikely_to_learn()

    def _connect(self, terms: TrustModel, setup: Setup) -> Server[Any]:
        self._simulation = Simulation(
            terms, setup, self._members, self._optimizing, self._aggregator, self._populations, self._ledgers
        )
        return self._simulation.server

    @cached_property
    def _roster(self) -> Roster:
        terms = self.terms
        one_pass = min(terms.rounds, math.ceil(terms.size / terms.cohort_size))
        numbers = np.unique(np.concatenate([terms.turn(index) for index in range(one_pass)]))
        return Roster(numbers, self._identities.at(numbers), self._identities.are_ids)

    def _write_beside(self, folder: Path) -> dict[str, Any]:
        if not self._order_matters:
            return {}
        file = Roster.file_in(folder, self._guarantee.run_id)
        if file not in self._rosters_written or not file.exists():
            self._roster.write(file)
            self._rosters_written.add(file)
        return {"roster": str(file), "roster_has_ids": self._roster.are_ids}

    def _check_checkpoint(self, state: dict[str, Any], path: Path) -> None:
        """Give each client the number that it had, wherever it stands in `clients` now."""
        self._located = None
        if "roster" not in state or state["finished"]:
            return
        written = Path(state["roster"])
        beside = path.resolve().with_name(written.name)
        file = written if written.exists() and not beside.exists() else beside
        if not file.exists() and self._identities.are_ids and not state["roster_has_ids"]:
            roster = Roster.by_index(self._roster.numbers)
        else:
            roster = Roster.read(file)
        indices = roster.locate(self._identities)
        moved = np.flatnonzero(indices != np.arange(len(indices)))
        if len(moved) and self.terms.protect == "record":
            changes = ", ".join(f"silo {silo} is now at index {indices[silo]}" for silo in moved)
            raise SettingError(
                f"The silos are in another order than in the checkpoint: {changes:.300}. Each has its own budget, so "
                "give them, and any list of their settings or ledgers, in the first order."
            )
        members = replace(self._members, indices=indices if len(moved) else None)
        identities = self._identities.at(indices[roster.numbers])
        self._located = members, Roster(roster.numbers, identities, self._identities.are_ids)

    def _restart(self, noise: dict[str, Any], start: int) -> None:
        """The checkpoint's numbering is adopted only here, once nothing can refuse the checkpoint."""
        if self._located is not None:
            self._members, self._roster = self._located
            self._rosters_written.clear()
        super()._restart(noise, start)

    def _statement(self) -> Guarantee:
        seed = None if self._setup.insecure_seed is None else digest([self._setup.insecure_seed, self._settings])
        silo_units = [population.units for population in self._populations.values()]
        return self.terms.guarantee(self._setup, unit=self._unit, silo_units=silo_units, simulated=True, seed=seed)

    def _first_guarantee(self) -> Guarantee:
        guarantee = self._statement()
        guarantee = replace(guarantee, void=guarantee.void or self._voided_by_faults)
        self._simulation.clients.enrol(guarantee, tentatively=True)
        return guarantee

    def _start(self) -> None:
        self._simulation.clients.enrol(self._guarantee)
        super()._start()

    def _round(self) -> Round:
        self._simulation.clients.check_parameters()
        finished = super()._round()
        self._stopping = self._simulation.clients.exhausted
        return finished

    def _exchange(self) -> Round:
        return self._simulation.round()

    def _forfeit(self, index: int) -> None:
        if not self.terms.trusts_server:
            for lost in range(self.steps_taken, index):
                self._simulation.clients.forfeit(self.terms.turn(lost))
        super()._forfeit(index)
        self._stopping = self._simulation.clients.exhausted

    def _parts(self) -> dict[str, Any]:
        return {**super()._parts(), "clients": self._simulation.clients}


def _server_optimizing(model: nn.Module, optimizer: Any, scheduler: Any) -> Optimizing:
    optimizer = partial(SGD, lr=1.0) if optimizer is None else optimizer
    if callable(optimizer):
        optimizer = optimizer(list(model.parameters()))
    if not isinstance(optimizer, Optimizer):
        raise SettingError(
            f"server_optimizer must be an optimizer or make one, but gives a {type(optimizer).__name__}."
        )
    return Optimizing(optimizer, scheduler(optimizer) if callable(scheduler) else scheduler)


def _described(optimizer: Optimizer) -> list[Any]:
    return [type(optimizer).__name__, [group.get("lr") for group in optimizer.param_groups]]
