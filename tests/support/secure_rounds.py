"""A round of secure aggregation, taken one message at a time."""

import numpy as np

from hushgrad.federated.secagg import PairwiseMasking
from hushgrad.federated.secure import RoundAborted, SumClient, SumServer, SumTerms, simulate_sum

STAGES = ("advertise", "share", "mask", "reveal")


def terms_for(clients=5, **changes):
    return SumTerms(**{"round_id": "test", "clients": clients, "length": 6, "bound": 1000, **changes})


def vectors_for(terms):
    return np.random.default_rng(1).integers(-terms.bound, terms.bound, (terms.clients, terms.length), endpoint=True)


class Round:
    """A round that has been taken to the start of `stage`."""

    def __init__(self, stage="advertise", terms=None, *, leaves=None, vectors=None):
        self.terms = terms or terms_for()
        self.leaves = leaves or {}
        self.vectors = vectors_for(self.terms) if vectors is None else vectors
        self.server = SumServer(self.terms)
        self.clients = [SumClient(self.terms, index) for index in range(self.terms.clients)]
        self.asked = {}
        self.answered = {}
        self.reach(stage)

    def call(self, index, stage, message):
        arguments = {"advertise": [], "mask": [message, self.vectors[index]]}.get(stage, [message])
        return getattr(self.clients[index], stage)(*arguments)

    def answer(self, index):
        """The client's answer to the open stage, computed once."""
        stage = self.server.stage
        if (stage, index) not in self.answered:
            self.asked[stage, index] = None if stage == "advertise" else self.server.message_for(index)
            self.answered[stage, index] = self.call(index, stage, self.asked[stage, index])
        return self.answered[stage, index]

    def collect(self):
        for index in self.server.waiting:
            if self.leaves.get(index) != self.server.stage:
                self.server.receive(index, self.answer(index))

    def reach(self, stage):
        while self.server.stage != stage:
            self.collect()
            self.server.advance()

    def ends_exactly(self):
        self.reach("reveal")
        self.collect()
        result = self.server.result()
        survivors = [index for index in range(self.terms.clients) if self.leaves.get(index, "reveal") == "reveal"]
        return list(result.survivors) == survivors and np.array_equal(result.total, self.vectors[survivors].sum(0))


class _MaskedSum:
    """A simulation's sum, by every party's real code. `vectors` holds () for a client that leaves."""

    def __init__(self, terms):
        self.terms = terms
        self.vectors = [()] * terms.clients

    def add(self, position, vector):
        self.vectors[position] = vector

    def result(self):
        leaves = {index: "mask" for index, vector in enumerate(self.vectors) if not len(vector)}
        try:
            return simulate_sum(self.terms, self.vectors, leaves=leaves)
        except RoundAborted:
            return None


def play_the_masks(monkeypatch):
    """Make simulations run the masking protocol itself. Returns a list that gets each sum's terms and vectors."""
    found = []

    def begin(_, terms):
        played = _MaskedSum(terms)
        found.append((terms, played.vectors))
        return played

    monkeypatch.setattr(PairwiseMasking, "simulate", begin)
    return found
