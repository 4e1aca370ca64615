import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from secure_rounds import STAGES, Round

from hushgrad.federated.secure import MessageError, SumClient
from hushgrad.federated.secure.transcript import Transcript
from hushgrad.federated.secure.wire import Reader


def overlapping(monkeypatch, owner, name, first, second):
    """Start `second` on another thread while `first` is inside `owner.name`, and give its future."""
    original = getattr(owner, name)
    futures = []

    def pausing(*arguments, **options):
        if threading.current_thread() is threading.main_thread() and not futures:
            futures.append(pool.submit(second))
            with pytest.raises(TimeoutError):
                futures[0].result(timeout=0.05)
        return original(*arguments, **options)

    with ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch:
        patch.setattr(owner, name, pausing)
        first()
    return futures[0]


@pytest.mark.parametrize("stage", STAGES)
def test_overlapping_calls_get_one_answer(stage, monkeypatch):
    round_ = Round(stage)
    again = partial(round_.call, 0, stage, None if stage == "advertise" else round_.server.message_for(0))
    with pytest.raises(MessageError, match="already answered"):
        overlapping(monkeypatch, SumClient, "_answer", partial(round_.answer, 0), again).result()
    assert round_.ends_exactly()


def test_a_client_is_not_saved_in_the_middle_of_a_stage(monkeypatch):
    round_ = Round("mask")
    save = round_.clients[0].to_bytes
    assert overlapping(monkeypatch, SumClient, "_answer", partial(round_.answer, 0), save).result() == save()


def test_a_vector_delivered_twice_at_once_is_added_once(monkeypatch):
    round_ = Round("mask")
    deliver = partial(round_.server.receive, 0, round_.answer(0))
    with pytest.raises(MessageError, match="duplicate"):
        overlapping(monkeypatch, Reader, "last", deliver, deliver).result()
    assert round_.ends_exactly()


def test_a_vector_that_arrives_while_the_stage_ends_is_left_out(monkeypatch):
    round_ = Round("mask", leaves={4: "mask"})
    round_.collect()
    deliver = partial(round_.server.receive, 4, round_.answer(4))
    with pytest.raises(MessageError, match="has left"):
        overlapping(monkeypatch, Transcript, "close", round_.server.advance, deliver).result()
    assert round_.ends_exactly()


@pytest.mark.parametrize("stage", STAGES)
def test_in_another_process_a_client_refuses_until_it_is_restored(stage, monkeypatch):
    round_ = Round(stage)
    child = os.getpid() + 1
    states = [client.to_bytes() for client in round_.clients]
    monkeypatch.setattr(os, "getpid", lambda: child)
    for call in (partial(round_.answer, 0), round_.clients[0].to_bytes):
        with pytest.raises(MessageError, match="another process"):
            call()
    round_.clients = [SumClient.from_bytes(round_.terms, index, state) for index, state in enumerate(states)]
    assert round_.ends_exactly()
