"""The server's side and the clients' side that the terms call for, whatever carries the messages between them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hushgrad.accounting import Ledger, Site
from hushgrad.errors import SettingError
from hushgrad.federated.aggregators import Aggregator
from hushgrad.federated.clients import Clients, NoisingClients, Setup, TrustingClients
from hushgrad.federated.deviations import planned_deviations
from hushgrad.federated.distributed import Grid, SharingClients, SharingSilos
from hushgrad.federated.local import CohortTrainer
from hushgrad.federated.server import AggregatingServer, NoisingServer, Server
from hushgrad.federated.silos import Silo, Silos
from hushgrad.federated.summed import ClippingClients, MaskingClients, SummedSilos, SummingServer, SumNoisingServer
from hushgrad.federated.summing import Summing
from hushgrad.federated.terms import Terms
from hushgrad.gradients import Population, Units
from hushgrad.training.optimizing import Optimizing

# By what is protected, who is trusted, and whether replies are securely summed.
_CLIENTS: dict[tuple[str, str, bool], Any] = {
    ("client", "central", False): TrustingClients,
    ("client", "central", True): ClippingClients,
    ("client", "local", False): NoisingClients,
    ("client", "local", True): MaskingClients,
    ("client", "distributed", True): SharingClients,
    ("record", "local", False): Silos,
    ("record", "local", True): SummedSilos,
    ("record", "distributed", True): SharingSilos,
}


def summing_for(terms: Terms, setup: Setup) -> Summing | None:
    """How replies are securely summed. None if they travel as they are."""
    if not terms.sums:
        return None
    parameters = trained_parameters(terms, setup)
    if terms.trust == "distributed":
        return Grid.of(terms, parameters)
    if terms.trust == "central":
        return Summing.unnoised(terms, parameters)
    return Summing.noised(terms, parameters, planned_deviations(terms, parameters, setup.optimizer))


def client_side(
    terms: Terms, setup: Setup, data: Sequence[Any] | Mapping[int, Any], ledgers: Mapping[int, Ledger] | None = None
) -> Clients:
    """Speaks for the clients in `data`, by number. At record level each has a `Population`, and may have a ledger."""
    kind, own = _CLIENTS[terms.protect, terms.trust, bool(terms.sums)], [ledgers or {}] * (terms.protect == "record")
    clients: Clients = kind(terms, setup, data, *own, summing_for(terms, setup))
    return clients


def server_side(
    terms: Terms, setup: Setup, optimizing: Optimizing, aggregator: Aggregator, *, clients: int | None = None
) -> Server[Any]:
    """Steps `setup.model`. `clients` is their true number, where the terms have only a declared one."""
    parameters, summing = trained_parameters(terms, setup), summing_for(terms, setup)
    if idle := set(parameters) - set(optimizing.held(dict(setup.model.named_parameters()))):
        raise SettingError(
            f"The clients train {min(idle)!r}, but server_optimizer does not hold it. Freeze it, or give it to both."
        )
    check_aggregator(terms, aggregator)
    if summing is not None:
        summing.check_graphs()
    if terms.trust == "central":
        kind = NoisingServer if summing is None else SumNoisingServer
        parts, seed = (terms, parameters, optimizing, summing), setup.insecure_seed
        return kind(*parts, clients=clients or terms.size, provenance=setup.provenance, insecure_seed=seed)
    if summing is not None:
        return SummingServer(terms, parameters, optimizing, summing=summing, aggregator=aggregator)
    deviations = planned_deviations(terms, parameters, setup.optimizer)
    return AggregatingServer(terms, parameters, optimizing, aggregator=aggregator, deviations=deviations)


def planned_sites(terms: Terms, setup: Setup, units: Units | None = None) -> list[Site]:
    """The guarantee's sites, for a party that holds nobody's data. Of `units`, the ids are not read."""
    if terms.protect == "client":
        return client_side(terms, setup, {}).sites()
    stand_in = Population(torch.zeros(1, 1), units and replace(units, ids=[0]))
    return [Silo(n, terms, setup, stand_in, None).site for n in range(terms.size) if terms.units_at(n)]


def trained_parameters(terms: Terms, setup: Setup) -> dict[str, Tensor]:
    return CohortTrainer(setup.model, setup.loss, setup.optimizer, terms.local).parameters()


def check_aggregator(terms: Terms, aggregator: Aggregator) -> None:
    """Refuse a robust rule that would break the guarantee, or would have too few updates to compare."""
    if aggregator.is_sum:
        return
    if terms.trust == "central":
        raise SettingError(
            f"aggregator {aggregator.name!r} cannot go with trust 'central': the server's noise is scaled to what "
            "one client can do to a sum, and one client can move this rule's result further. Use the mean, whose "
            "clipping already bounds a faulty client, or trust 'local', where updates arrive private."
        )
    if 0 < terms.sums < aggregator.least_clients:
        one = "trust 'distributed'" if terms.trust == "distributed" else "secure_sum"
        raise SettingError(
            f"aggregator {aggregator.name!r} cannot go with {one} as it is: the server sees only "
            f"{'the sum of the updates' if terms.sums == 1 else f'{terms.sums} sums'}, and the rule compares at least "
            f"{aggregator.least_clients}. Use the mean, or give secure_sum a size of group that makes so many."
        )
