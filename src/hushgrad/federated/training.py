"""`FederatedTraining`: resolves a user's settings into terms, and builds the simulated run of DP-FedAvg from them."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from torch import nn
from torch.optim import Optimizer

from hushgrad.accounting import Ledger
from hushgrad.aliases import FilePath, JsonObject, JsonValue, StateDict, UserData
from hushgrad.data import refuse_stateful_clients
from hushgrad.data.units import UnitIds
from hushgrad.errors import ModelError, SettingError
from hushgrad.federated.aggregators import Aggregator, as_aggregator
from hushgrad.federated.clients import OptimizerFactory, Setup
from hushgrad.federated.faults import Faults
from hushgrad.federated.fedavg import FedAvg
from hushgrad.federated.local import LocalTraining
from hushgrad.federated.roster import Identities
from hushgrad.federated.simulation import SimulatedData, Simulation, open_ledgers
from hushgrad.federated.terms import DEFAULT_CLIENT_RATES, FederationSettings, TrafficAllowance
from hushgrad.federated.tolerance import Tolerance
from hushgrad.federated.trust import TrustModel, resolve_terms, trust_model
from hushgrad.gradients.bounds import ClipPolicy
from hushgrad.gradients.passes import Loss
from hushgrad.training import Checkpoints, Provenance, checkpoint
from hushgrad.training.distributed import Ranks
from hushgrad.training.finishing import TaskQueries
from hushgrad.training.optimizer import OptimizerStep, Scheduler
from hushgrad.training.plan import CommonOptions, OpenedLedger, open_ledger
from hushgrad.training.resume_key import digest, plain
from hushgrad.training.run import Run
from hushgrad.training.sgd import SGD

# The argument `ledger=`: one ledger or its path, or a list with an entry for each silo.
LedgerArgument = Ledger | FilePath | list[Ledger | FilePath | None] | tuple[Ledger | FilePath | None, ...] | None
# The argument `scheduler=`: a scheduler, or a function that builds one for the server's optimizer.
SchedulerArgument = Scheduler | Callable[[Optimizer], Scheduler] | None


@dataclass(frozen=True, kw_only=True, eq=False)
class FederatedOptions(CommonOptions):
    """The options of `FederatedTraining` that its terms do not hold.

    Attributes:
        learned: What a task's preprocessing learned, for the checkpoint.
        finish: Asks a task's finishing query under the run's terms, once the model is trained.
    """

    client_ids: Iterable[int | str] | None = None
    client_optimizer: OptimizerFactory | None = None
    server_optimizer: OptimizerFactory | Optimizer | None = None
    units: UnitIds = None
    aggregator: str | Aggregator = "mean"
    faults: Faults | None = None
    ledger: LedgerArgument = None
    scheduler: SchedulerArgument = None
    learned: StateDict | None = None
    finish: Callable[[TrustModel], JsonObject] | None = None


class FederatedTraining(Run):
    """Trains `model` across `clients` by DP-FedAvg, simulated in one process. A step is a round.

    Args:
        model: The global model, which is trained in place.
        clients: A sequence of each client's data. At client level only those who are invited are read, and the first
            three once before the run.
        loss: `loss(model, batch)`, ordinary batch code that returns one loss per example.
        protect: "client" for all of a client's data, or "record" for each unit within a silo.
        trust: "central" if the server may see updates and add the noise, "local" if each client adds its own, or
            "distributed" if each adds a noise share and the server sees only their sum, by secure aggregation.
        client_ids: A lasting name or number for each client, by which a resumed run knows who has joined which
            rounds. Without them, a client is known by its records, which must then stay as they are.
        epsilon: Binds readers of the model under central trust, and otherwise the server too. Give this or
            `noise_multiplier`. For silos under local trust either may be a list with a value for each silo.
        noise_multiplier: The noise's standard deviation over the clipping norm. Give this or `epsilon`.
        delta: As for `PrivateTraining`.
        rounds: By default 200. At client level without central trust, enough to invite everyone once, from 10 to 200.
        cohort_size: The clients in a round. Under central trust it is the mean of Poisson sampling, and by default a
            tenth of the clients, from 100 to 1,000. Otherwise it is by default `clients / rounds` and at least 100,
            and under distributed trust at most 1,000. At record level it is by default every silo.
        traffic: For clients under distributed trust, the megabytes that each may send and receive over the run. They
            then take several turns, and whichever of `rounds` and `cohort_size` is left out is chosen for the least
            predicted error. `hushgrad federate` allows 30.
        client_optimizer: Makes an optimizer from parameters, afresh for each client and round. By default SGD, at a
            rate of 0.1, or of 1 in a silo.
        server_optimizer: The same for the server, or one that is built. Its gradient is the mean of the global minus
            the local weights. By default SGD at 1, which is FedAvg.
        scheduler: Makes a scheduler from the server's optimizer, or is one. It is stepped after every round.
        local: An `hg.LocalTraining`: a client's steps in a round. By default one on all its data. In a silo, one of
            DP-SGD on a Poisson batch of a tenth of the median silo, and at least 64 and a fortieth of the largest.
        clip: The clipping norm of a client's update (by default 0.1) or of a unit's gradient (1), or a policy.
        units: At record level, a field's name, or each silo's ids or `hg.Units`.
        aggregator: "mean", or unless the server is trusted a Byzantine-robust rule such as "noise-aware".
        noise: "gaussian". Under central trust, "correlated" lets clients take public turns in place of secret
            sampling. At client level under local trust, "laplace" gives a pure epsilon, and `clip` then bounds L1.
        participations: Unless the server is trusted, the most rounds that a client joins, or a list with each silo's.
            By default it joins whenever it is invited.
        weight_cap: A client weighs its size over this, and at most 1. By default protected clients weigh the same,
            and for silos it is ten times the median size.
        sites_per_person: The most clients at which one person may appear. `epsilon` covers them together.
        dataset_size: Under central trust, a public figure for the number of clients.
        adjacency: As for `PrivateTraining`, but "add-remove" needs central trust.
        secure_sum: True shows the server only the sum of a cohort's updates, as distributed trust always does. A
            number shows it the sums of groups of that size, for a robust aggregator to compare. "homomorphic"
            sums the cohort under encryption for a key holder, in place of masks.
        tolerance: For secure aggregation, an `hg.Tolerance` of clients that collude or leave. By default a tenth each.
        faults: An `hg.Faults`, to simulate Byzantine clients and dropouts.
        moving_average: As for `PrivateTraining`.
        ledger: One for the whole population, or at record level a list with each silo's own, or None.
        init_from: As for `PrivateTraining`.
        checkpoints: As for `PrivateTraining`.
        provenance: As for `PrivateTraining`.
        insecure_seed: As for `PrivateTraining`.

    Raises:
        SettingError: A setting is out of range, or does not go with the trust model.
        DataError: There are no clients, or their data cannot be read.
        ModelError: The model or the loss could carry data past the clipping.
        BudgetExceeded: The ledgers have no room for the run.
    """

    algorithm: FedAvg

    def __init__(
        self,
        model: nn.Module,
        clients: Sequence[UserData],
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
        traffic: float | None = None,
        client_optimizer: OptimizerFactory | None = None,
        server_optimizer: OptimizerFactory | Optimizer | None = None,
        scheduler: SchedulerArgument = None,
        local: LocalTraining | None = None,
        clip: float | ClipPolicy | None = None,
        units: UnitIds = None,
        aggregator: str | Aggregator = "mean",
        noise: str = "gaussian",
        participations: int | Sequence[int] | None = None,
        weight_cap: int | None = None,
        sites_per_person: int = 1,
        dataset_size: int | None = None,
        adjacency: str | None = None,
        secure_sum: bool | int | str = False,
        tolerance: Tolerance | None = None,
        faults: Faults | None = None,
        moving_average: float | None = None,
        ledger: LedgerArgument = None,
        init_from: FilePath | None = None,
        checkpoints: Checkpoints | FilePath | None = None,
        provenance: Provenance = Provenance(),  # noqa: B008
        insecure_seed: int | None = None,
    ) -> None:
        options = FederatedOptions(
            client_ids=client_ids,
            client_optimizer=client_optimizer,
            server_optimizer=server_optimizer,
            scheduler=scheduler,
            units=units,
            aggregator=aggregator,
            faults=faults,
            moving_average=moving_average,
            ledger=ledger,
            init_from=init_from,
            checkpoints=checkpoints,
            provenance=provenance,
            insecure_seed=insecure_seed,
        )
        simulation = _simulation_of(model, clients, protect, trust, options)
        opened = _open_ledger(simulation, ledger)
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
            adjacency=opened.adjacency if adjacency is None else adjacency,
            tolerance=tolerance,
            secure_sum=secure_sum,
            traffic=None if traffic is None else TrafficAllowance.for_model(model, traffic),
        )
        silo_sizes = [len(population) for population in simulation.populations.values()]
        self._build(model, loss, resolve_terms(settings, len(clients), silo_sizes), simulation, options, opened)
        self._warn_if_infeasible()

    @classmethod
    def from_terms(
        cls, model: nn.Module, clients: Sequence[UserData], loss: Loss, terms: TrustModel, options: FederatedOptions
    ) -> Self:
        """Return the run of `terms` that were resolved already for these `clients`, as a task's are.

        It gives no warning of a run that is unlikely to learn: ask `feasibility`.
        """
        simulation = _simulation_of(model, clients, terms.protect, terms.trust, options)
        if terms.settings.dataset_size is None and terms.size != len(clients):
            raise SettingError(f"The terms are for {terms.size:,} clients, but there are {len(clients):,}.")
        run = cls.__new__(cls)
        run._build(model, loss, terms, simulation, options, _open_ledger(simulation, options.ledger))
        return run

    def _build(
        self,
        model: nn.Module,
        loss: Loss,
        terms: TrustModel,
        simulation: Simulation,
        options: FederatedOptions,
        opened: OpenedLedger,
    ) -> None:
        self._simulation = simulation
        terms.check_client_optimizer(options.client_optimizer)
        faults = simulation.faults
        voided_by_faults = terms.check_altered_updates(str(faults.kind)) if faults.alters_updates else None
        unit = simulation.unit(opened.unit)
        factory = options.client_optimizer
        if factory is None:
            factory = partial(SGD, lr=DEFAULT_CLIENT_RATES[terms.protect])
        setup = Setup(model, loss, factory, options.provenance, options.insecure_seed)
        optimizing = _server_optimizing(model, options.server_optimizer, options.scheduler)
        aggregator = as_aggregator(options.aggregator)
        algorithm = FedAvg(terms, setup, simulation, optimizing, aggregator, options.moving_average)
        silo_units = [population.units for population in simulation.populations.values()]
        # These names and their order are a stored format.
        settings = plain(
            {
                **terms.describe(),
                "epsilon": terms.settings.epsilon,
                "noise_multiplier": terms.settings.noise_multiplier,
                "unit": unit,
                "each silo's combine and cap": [None if own is None else [own.combine, own.cap] for own in silo_units],
                "aggregator": aggregator.describe(),
                "faults": faults.describe(),
                "moving_average": options.moving_average,
                "server_optimizer and scheduler": optimizing.kinds(),
                "client_optimizer": _described(factory(list(simulation.clients.parameters.values()))),
                "the list of silos with a ledger": list(simulation.ledgers),
                "what is taken as public": options.provenance.public,
                "use of insecure_seed": options.insecure_seed is not None,
            }
        )
        if terms.reserves:
            settings["the purposes of queries"] = [reserve.purpose for reserve in terms.reserves]
        if options.learned is not None:
            settings["the hash of what preprocessing learned"] = checkpoint.digest(options.learned)
        finish = options.finish
        if simulation.order_matters and options.checkpoints is not None:
            simulation.roster()  # A client that cannot be read is found before anything is charged.
        simulation.clients.dry_run(0)
        seed = None if options.insecure_seed is None else digest([options.insecure_seed, settings])
        guarantee = simulation.guarantee(terms, unit=unit, seed=seed)
        guarantee = replace(guarantee, void=guarantee.void or voided_by_faults)
        simulation.clients.enrol(guarantee, tentatively=True)
        super().__init__(
            algorithm,
            guarantee,
            settings,
            ranks=Ranks(),
            ledger=opened.ledger,
            checkpoints=options.checkpoints,
            init_from=options.init_from,
            queries=TaskQueries(options.learned, None if finish is None else lambda: finish(algorithm.terms)),
        )

    @property
    def terms(self) -> TrustModel:
        """What the server and the clients agree on beforehand. It is public, and calibrated."""
        return self.algorithm.terms

    @property
    def noise_multiplier(self) -> float:
        """The noise's standard deviation over the clipping norm."""
        return self.terms.noise_multiplier

    @property
    def clip(self) -> ClipPolicy:
        """How the coming round is clipped. A silo's adaptive clipping norm is its own, and is not shown."""
        return self.algorithm.server.clip


def _simulation_of(
    model: nn.Module, clients: Sequence[UserData], protect: str, trust: str, options: FederatedOptions
) -> Simulation:
    """Check the model and the clients, and open each silo's data and ledger."""
    if not isinstance(model, nn.Module):
        raise ModelError(f"model must be a torch.nn.Module, but is a {type(model).__name__}.")
    if isinstance(clients, list | deque | np.ndarray):
        # Clients are counted by their number, so shuffling the caller's list between rounds must not reach the run.
        clients = copy.copy(clients)
    members = SimulatedData(clients, Faults() if options.faults is None else options.faults)
    trust_model(protect, trust, len(clients))
    refuse_stateful_clients(clients)
    identities = Identities(clients, options.client_ids)
    listed = isinstance(options.ledger, list | tuple)
    if protect == "client" and (options.units is not None or listed):
        raise SettingError(
            f"{'A ledger for each client' if listed else 'units'} is for protect 'record'. With protect 'client', "
            "the unit is the client, and one ledger holds the budget of them all."
        )
    populations = members.populations(options.units) if protect == "record" else {}
    ledgers = open_ledgers(options.ledger, len(clients)) if isinstance(options.ledger, list | tuple) else None
    return Simulation(members, identities, populations, ledgers)


def _open_ledger(simulation: Simulation, given: LedgerArgument) -> OpenedLedger:
    """Open the whole population's ledger. With a list of the silos' own there is none, and they give the unit."""
    for own in simulation.ledgers.values():
        if own.unit or own.adjacency:
            return OpenedLedger(None, own.unit, own.adjacency)
    return open_ledger(None if isinstance(given, list | tuple) else given, Ranks())


def _server_optimizing(
    model: nn.Module, optimizer: OptimizerFactory | Optimizer | None, scheduler: SchedulerArgument
) -> OptimizerStep:
    optimizer = partial(SGD, lr=1.0) if optimizer is None else optimizer
    if callable(optimizer):
        optimizer = optimizer(list(model.parameters()))
    if not isinstance(optimizer, Optimizer):
        raise SettingError(
            f"server_optimizer must be an optimizer or make one, but gives a {type(optimizer).__name__}."
        )
    return OptimizerStep(optimizer, scheduler(optimizer) if callable(scheduler) else scheduler)


def _described(optimizer: Optimizer) -> list[JsonValue]:
    return [type(optimizer).__name__, [group.get("lr") for group in optimizer.param_groups]]
