"""A whole round of secure aggregation in one process."""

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
MAX_SIMULATED = 4000


def simulate_sum(
    terms: SumTerms, vectors: Sequence[ArrayLike] | np.ndarray, *, leaves: Mapping[int, str] | None = None
) -> Sum:
    """Run one round of secure aggregation in this process, with every party's real code.

    Args:
        terms: The terms of the round, for at most 4,000 clients.
        vectors: Each client's vector of integers. One is read once, when it is masked, so the sequence may be lazy.
        leaves: Maps each client that drops out to the first stage that it does not answer.

    Returns:
        The sum of the survivors' vectors, and who they are.

    Raises:
        RoundAborted: If too many clients drop out.
        DataError: If the vectors do not fit the terms.
        SettingError: If there are too many clients, or `leaves` names an unknown client or stage.
    """
    if terms.clients > MAX_SIMULATED:
        raise SettingError(
            f"One process simulates at most {MAX_SIMULATED:,} clients, not {terms.clients:,}. Sum smaller groups."
        )
    if len(vectors) != terms.clients:
        raise DataError(f"The terms are for {terms.clients} clients, but there are {len(vectors)} vectors.")
    silent = {(terms.client(index), checks.choice("A stage", stage, STAGES)) for index, stage in (leaves or {}).items()}
    server = SumServer(terms)
    clients = [SumClient(terms, index) for index in range(terms.clients)]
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
