"""A whole secure sum in one process."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from hushgrad import checks
from hushgrad.errors import DataError, SettingError
from hushgrad.federated.secure.client import SumClient
from hushgrad.federated.secure.server import Sum, SumServer
from hushgrad.federated.secure.terms import SumTerms
from hushgrad.federated.secure.transcript import STAGES

# Every client keeps its own copy of the roster, which at this size comes to 2 GB in one process.
MOST_SIMULATED = 4000


def simulate_sum(
    terms: SumTerms, vectors: Sequence[ArrayLike] | np.ndarray, *, leaves: Mapping[int, str] | None = None
) -> Sum:
    """Run every party's real code. `leaves` maps a client to the first stage that it does not answer.

    A vector is read once, when it is masked, so `vectors` may be lazy.
    """
    if terms.clients > MOST_SIMULATED:
        raise SettingError(
            f"One process simulates at most {MOST_SIMULATED:,} clients, not {terms.clients:,}. Sum smaller groups."
        )
    if len(vectors) != terms.clients:
        raise DataError(f"The terms are for {terms.clients} clients, but there are {len(vectors)} vectors.")
    silent = {(terms.client(index), checks.choice("A stage", stage, STAGES)) for index, stage in (leaves or {}).items()}
    server, clients = SumServer(terms), [SumClient(terms, index) for index in range(terms.clients)]
    answers = (
        lambda index: clients[index].advertise(),
        lambda index: clients[index].share(server.message_for(index)),
        lambda index: clients[index].mask(server.message_for(index), vectors[index]),
        lambda index: clients[index].reveal(server.message_for(index)),
    )
    for stage, answer in zip(STAGES, answers, strict=True):
        if stage != server.stage:
            server.advance()
        for index in server.waiting:
            if (index, stage) not in silent:
                server.receive(index, answer(index))
    return server.result()
