import zlib

import numpy as np
import pytest
from cryptography.exceptions import InvalidTag
from secure_rounds import STAGES, Round, terms_for

from hushgrad.federated.secure import MessageError, RoundAborted, SumClient, SumServer, keys

HEADER = 40


def checked(content):
    """With a right checksum, so that it gets past the envelope."""
    return bytes(content) + zlib.crc32(content).to_bytes(4, "little")


def edited(message, start, replacement):
    return checked(message[:start] + replacement + message[start + len(replacement) : -4])


def spoiled(message):
    return [
        (b"", "truncated"),
        (message[:20], "truncated"),
        (message[:-1], "truncated"),
        (checked(message[:-5]), "truncated"),
        (checked(message[:-4] + b"\0"), "oversized"),
        (message + bytes(1 << 20), "oversized"),
        (message[:HEADER] + bytes([message[HEADER] ^ 1]) + message[HEADER + 1 :], "damaged"),
        (edited(message, 0, b"\x80\x04"), "no message of secure aggregation"),
        (edited(message, 4, b"\2"), "version 2"),
        (edited(message, 6, b"\1"), "that of client 1"),
        (message.hex(), "as bytes"),
        (None, "as bytes"),
    ]


def mutated(message, random):
    content = bytearray(message[:-4])
    for _ in range(random.integers(1, 4)):
        start = random.integers(min(len(content), random.choice([HEADER + 12, 10_000])) + 1)
        size = random.choice([1, 1, 2, 32, 100])
        filling = random.bytes(size) if random.random() < 0.5 else bytes([random.choice([0, 1, 255])]) * size
        removed, added = [(size, filling), (size, filling), (size, b""), (0, filling)][random.integers(4)]
        content[start : start + removed] = added
    return checked(content)


def refused(party, call, *arguments, error=MessageError, match):
    before = party.to_bytes()
    with pytest.raises(error, match=match):
        call(*arguments)
    assert party.to_bytes() == before


@pytest.fixture
def finished():
    round_ = Round(terms=terms_for(round_id="another"))
    assert round_.ends_exactly()
    return round_


@pytest.mark.parametrize("stage", STAGES)
def test_the_server_refuses_bad_messages_and_goes_on(stage, finished):
    round_ = Round(stage, leaves={4: "share"})
    server = round_.server
    answer = round_.answer(0)
    others = [(finished.answered[each, 0], "replayed" if each == stage else "out of order") for each in STAGES]
    for message, reason in (*spoiled(answer), *others):
        refused(server, server.receive, 0, message, match=reason)
    server.receive(0, answer)
    refused(server, server.receive, 0, answer, match="duplicate")
    assert round_.ends_exactly()


@pytest.mark.parametrize("stage", STAGES[1:])
def test_a_client_refuses_bad_messages_and_goes_on(stage, finished):
    round_ = Round(stage, leaves={4: "share"})
    others = [(finished.asked[each, 0], "replayed" if each == stage else "out of order") for each in STAGES[1:]]
    for message, reason in (*spoiled(round_.server.message_for(0)), *others):
        refused(round_.clients[0], round_.call, 0, stage, message, match=reason)
    assert round_.ends_exactly()


@pytest.mark.parametrize("stage", STAGES[1:])
def test_messages_of_an_earlier_attempt_under_the_same_terms_are_refused(stage):
    earlier = Round(stage)
    round_ = Round(stage)
    refused(round_.server, round_.server.receive, 0, earlier.answer(0), match="replayed")
    refused(round_.clients[0], round_.call, 0, stage, earlier.asked[stage, 0], match="replayed")
    assert round_.ends_exactly()


@pytest.mark.parametrize("change", [{"dropout": 0.4}, {"bound": 999}, {"length": 7}, {"noise": 1}])
def test_a_server_cannot_impose_other_terms(change):
    theirs = Round("share", terms_for(**change))
    client = SumClient(terms_for(), 0)
    client.advertise()
    refused(client, client.share, theirs.server.message_for(0), match="other terms")


@pytest.mark.parametrize("stage", STAGES)
def test_a_client_answers_each_stage_once_and_in_order_even_when_restored(stage):
    round_ = Round(stage)
    round_.answer(0)
    client = round_.clients[0] = SumClient.from_bytes(round_.terms, 0, round_.clients[0].to_bytes())
    for each in STAGES:
        if each != client.stage:
            reason = "already answered" if (each, 0) in round_.asked else "out of order"
            refused(client, round_.call, 0, each, round_.asked.get((each, 0)), match=reason)
    assert round_.ends_exactly()


def test_a_second_survivor_list_does_not_get_the_other_share():
    round_ = Round("reveal")
    round_.answer(0)
    without_the_last = edited(round_.asked["reveal", 0], HEADER + 4, b"\0")
    refused(round_.clients[0], round_.clients[0].reveal, without_the_last, match="already answered")


@pytest.mark.parametrize("stage", STAGES[1:])
def test_a_client_enforces_the_least_survivors_itself(stage):
    round_ = Round(stage)
    content = edited(round_.server.message_for(0), HEADER + 3, b"\0\0")[:-4]
    message = checked(content[: -2 * 96] if stage == "share" else content)
    refused(round_.clients[0], round_.call, 0, stage, message, error=RoundAborted, match="needs at least 4")
    assert round_.ends_exactly()


def test_a_client_enforces_the_threshold_itself():
    terms = terms_for(60, corrupt=0, dropout=0.1, abort_failure=0.5)
    round_ = Round("mask", terms)
    completed = np.ones(60, np.uint8)
    completed[round_.server._transcript.peers(0)[1][: terms.degree - terms.threshold + 1]] = 0
    message = edited(round_.server.message_for(0), HEADER, completed.tobytes())
    refused(round_.clients[0], round_.call, 0, "mask", message, error=RoundAborted, match="threshold")


@pytest.mark.parametrize(
    ("place", "flag", "reason"), [(0, 0, "having left"), (4, 1, "already left"), (1, 2, "damaged")]
)
def test_a_client_refuses_an_impossible_survivor_list(place, flag, reason):
    round_ = Round("reveal", leaves={4: "share"})
    message = edited(round_.server.message_for(0), HEADER + place, bytes([flag]))
    refused(round_.clients[0], round_.clients[0].reveal, message, match=reason)


def test_a_late_client_is_refused():
    round_ = Round("mask", leaves={4: "mask"})
    late = round_.answer(4)
    round_.reach("reveal")
    refused(round_.server, round_.server.receive, 4, late, match="has left")
    refused(round_.server, round_.server.message_for, 4, match="has left")
    assert round_.ends_exactly()


def test_a_server_rolled_back_cannot_mix_two_versions_of_a_stage():
    round_ = Round("share", leaves={4: "share"})
    round_.collect()
    older = SumServer.from_bytes(round_.terms, round_.server.to_bytes())
    older.receive(4, round_.answer(4))
    older.advance()
    round_.server.advance()
    refused(older, older.receive, 0, round_.answer(0), match="another list of clients")


def test_the_server_may_wait_for_more_after_too_few():
    round_ = Round()
    server = round_.server
    refused(server, server.message_for, 0, match="no message")
    for stage in STAGES[:-1]:
        round_.reach(stage)
        refused(server, server.advance, error=RoundAborted, match="Only 0 of 5")
        refused(server, server.result, match="out of order")
    round_.reach("reveal")
    refused(server, server.result, error=RoundAborted, match="threshold is 3")
    refused(server, server.advance, match="last stage")
    assert round_.ends_exactly()
    assert round_.ends_exactly()


@pytest.mark.parametrize("kind", [keys.PAIR_MASKS, keys.CHANNEL])
def test_the_server_refuses_a_public_key_of_low_order(kind):
    round_ = Round()
    message = edited(round_.answer(0), HEADER + 32 * kind, bytes(32))
    refused(round_.server, round_.server.receive, 0, message, match="no secret")


def test_a_client_refuses_a_public_key_of_low_order():
    round_ = Round("share")
    message = edited(round_.server.message_for(0), HEADER + 5 + 96 + 32 * keys.CHANNEL, bytes(32))
    refused(round_.clients[0], round_.clients[0].share, message, match="no secret")


def test_sealed_shares_open_only_for_their_round_sender_and_recipient():
    key = bytes(32)
    sealed = keys.seal(key, b"shares", b"round", 1, 2)
    assert keys.unseal(key, sealed, b"round", 1, 2) == b"shares"
    for route in ((b"other", 1, 2), (b"round", 2, 1), (b"round", 3, 2), (b"round", 1, 3)):
        with pytest.raises(InvalidTag):
            keys.unseal(key, sealed, *route)


def test_a_client_refuses_its_own_shares_sent_back():
    round_ = Round("mask")
    message = edited(round_.server.message_for(0), HEADER + 5, round_.answered["share", 0][HEADER:-4])
    refused(round_.clients[0], round_.call, 0, "mask", message, match="not sealed for client 0")


@pytest.mark.parametrize(("stage", "reason"), [("mask", "out of range"), ("reveal", "do not give its secret")])
def test_a_garbled_answer_loses_the_round(stage, reason):
    round_ = Round(stage)
    answer = round_.answer(0)
    round_.answered[stage, 0] = edited(answer, HEADER, np.random.default_rng(0).bytes(len(answer) - HEADER - 4))
    with pytest.raises(RoundAborted, match=reason):
        round_.ends_exactly()


def test_a_saved_state_opens_only_whole_and_as_what_it_is():
    round_ = Round("mask")
    terms = round_.terms
    client = round_.clients[0].to_bytes()
    server = round_.server.to_bytes()
    for state, reason in (*spoiled(client), (server, "server state")):
        with pytest.raises(MessageError, match=reason):
            SumClient.from_bytes(terms, 0, state)
    for state, reason in (*spoiled(server), (client, "client state")):
        with pytest.raises(MessageError, match=reason):
            SumServer.from_bytes(terms, state)
    with pytest.raises(MessageError, match="other terms"):
        SumClient.from_bytes(terms_for(dropout=0.4), 0, client)


@pytest.mark.parametrize("stage", STAGES)
def test_fuzzed_bytes_are_taken_or_refused_cleanly(stage):
    round_ = Round(stage)
    random = np.random.default_rng(2)
    terms = round_.terms
    client_state = round_.clients[0].to_bytes()
    server_state = round_.server.to_bytes()
    answer = round_.answer(0)

    def outcome(party, call, *arguments):
        before = party.to_bytes()
        try:
            call(*arguments)
        except (MessageError, RoundAborted) as error:
            assert party.to_bytes() == before
            return str(error)[:12]
        return "taken"

    outcomes = set()
    for _ in range(250):
        server = SumServer.from_bytes(terms, server_state)
        client = SumClient.from_bytes(terms, 0, client_state)
        round_.clients[0] = client
        outcomes |= {
            outcome(server, SumServer.from_bytes, terms, mutated(server_state, random)),
            outcome(client, SumClient.from_bytes, terms, 0, mutated(client_state, random)),
            outcome(server, server.receive, 0, mutated(answer, random)),
        }
        if stage != "advertise":
            outcomes.add(outcome(client, round_.call, 0, stage, mutated(round_.asked[stage, 0], random)))
    assert "taken" in outcomes
    assert len(outcomes) > 5
