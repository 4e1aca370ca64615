"""A coordinator with its own key that departs from the secure sum's protocol."""

import numpy as np
import pytest
from consortium import Consortium

from hushgrad.deployment import public_key, wire
from hushgrad.deployment.identity import Identity
from hushgrad.deployment.secagg_client import KEYS
from hushgrad.deployment.wire import Code, Kind, Part
from hushgrad.federated.secure import SumClient, SumServer

EVERYBODY = range(5)


class Rogue:
    def __init__(self, consortium):
        self.consortium = consortium
        self.terms = consortium.sites[0]._agreement.groups(0)[0].terms
        self.server, self.signatures = SumServer(self.terms), {}

    def ask(self, site, kind, server=None, signatures=None):
        message = b"" if kind == Kind.ADVERTISE or server is False else (server or self.server).message_for(site)
        proof = wire.pack_signatures(self.signatures if signatures is None else signatures)
        body = wire.joined(message, self.consortium.weights(0) if kind == Kind.MASK else proof)
        return self.consortium.ask(site, Part(kind, 0, body))

    def collect(self, kind, sites=EVERYBODY):
        """Each site's message and signature."""
        return {site: wire.split(self.ask(site, kind).body, 2) for site in sites}

    def closed(self, answers, without=()):
        """A server that has ended the stage as if only some had answered."""
        server = SumServer.from_bytes(self.terms, self.server.to_bytes())
        for site in set(answers) - set(without):
            server.receive(site, answers[site][0])
        server.advance()
        return server

    def follow(self, *kinds):
        for kind in kinds:
            answers = self.collect(kind)
            self.server, self.signatures = self.closed(answers), signatures_of(answers)
        return self


def signatures_of(answers):
    return {site: signature for site, (_, signature) in answers.items()}


@pytest.fixture
def rogue(tmp_path):
    return Rogue(Consortium(tmp_path, 5, trust="distributed", tolerate_dropout=0.2).start())


def test_a_site_shares_nothing_with_an_invented_peer(rogue, tmp_path):
    answers = rogue.collect(Kind.ADVERTISE)
    public_key(tmp_path / "puppet")
    advert = SumClient(rogue.terms, 4).advertise()
    server = rogue.closed({**answers, 4: (advert, None)})
    for site, forged in enumerate([answers[4][1], Identity(tmp_path / "puppet").sign(KEYS, advert), answers[0][1]]):
        refused = rogue.ask(site, Kind.SHARE, server, {**signatures_of(answers), 4: forged})
        assert (refused.code, refused.body) == (Code.UNPROVEN, b"")
    assert rogue.ask(0, Kind.SHARE, rogue.closed(answers), signatures_of(answers)).code == Code.OUT_OF_ORDER
    assert rogue.ask(3, Kind.SHARE, rogue.closed(answers), signatures_of(answers)).code == Code.OK


def test_a_share_of_the_noise_never_leaves_unmasked(rogue):
    assert rogue.consortium.ask(0, Part(Kind.TRAIN, 0, rogue.consortium.weights(0))).code == Code.NOT_INVITED
    assert rogue.consortium.spent() == [0] * 5


def test_a_site_masks_once_a_round_and_a_restart_reopens_no_stage(rogue):
    rogue.follow(Kind.ADVERTISE, Kind.SHARE)
    answers = rogue.collect(Kind.MASK)
    assert rogue.ask(0, Kind.MASK).code == Code.OUT_OF_ORDER
    survivors = rogue.closed(answers)
    assert [rogue.ask(0, Kind.REVEAL, survivors, signatures_of(answers)).code for _ in range(2)] == [
        Code.OK,
        Code.OUT_OF_ORDER,
    ]
    rogue.consortium.start(0)
    assert rogue.ask(0, Kind.CONFIRM, rogue.closed(answers, [1]), signatures_of(answers)).code == Code.OUT_OF_ORDER
    assert rogue.ask(0, Kind.MASK).code == Code.OUT_OF_ORDER
    assert rogue.ask(0, Kind.ADVERTISE).code == Code.SPENT


def test_a_site_that_sent_no_vector_cannot_be_listed_as_a_survivor(rogue):
    answers = rogue.follow(Kind.ADVERTISE, Kind.SHARE).collect(Kind.MASK, range(4))
    server = rogue.closed(answers)
    server._transcript = rogue.server._transcript.close(np.ones(5, bool))
    assert rogue.ask(0, Kind.REVEAL, server, signatures_of(answers)).code == Code.UNPROVEN


def test_sites_that_were_told_different_peers_reveal_nothing(rogue):
    shares = rogue.follow(Kind.ADVERTISE).collect(Kind.SHARE)
    stories = [rogue.closed(shares, [4]), *[rogue.closed(shares)] * 4]
    answers = {site: wire.split(rogue.ask(site, Kind.MASK, story).body, 2) for site, story in enumerate(stories)}
    for site in (0, 1):
        story = SumServer.from_bytes(rogue.terms, stories[site].to_bytes())
        story._transcript = story._transcript.close(story._transcript.present)
        story._previous_context = stories[site]._transcript.context
        assert rogue.ask(site, Kind.REVEAL, story, signatures_of(answers)).code == Code.UNPROVEN


def test_no_share_of_a_dropout_leaves_until_enough_sites_were_told_the_same(rogue):
    answers = rogue.follow(Kind.ADVERTISE, Kind.SHARE).collect(Kind.MASK)
    masked = signatures_of(answers)
    assert rogue.ask(4, Kind.REVEAL, rogue.closed(answers, [0]), masked).code == Code.UNPROVEN
    stories = {site: rogue.closed(answers, [4 if site else 3]) for site in range(4)}
    confirmed = {site: wire.split(rogue.ask(site, Kind.CONFIRM, stories[site], masked).body, 2) for site in stories}
    assert not any(message for message, _ in confirmed.values())
    assert rogue.ask(3, Kind.CONFIRM, rogue.closed(answers, [1]), masked).code == Code.OUT_OF_ORDER
    assert {rogue.ask(site, Kind.REVEAL, False, signatures_of(confirmed)).code for site in stories} == {Code.UNPROVEN}
