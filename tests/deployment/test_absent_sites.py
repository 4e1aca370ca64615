"""Among three sites, one that is away delays a round, and nobody loses a round or pays twice."""

import numpy as np
import pytest
import safetensors.torch
from consortium import Consortium, Killed

import hushgrad as hg
from hushgrad.deployment import network
from hushgrad.deployment.network import SitesMissing
from hushgrad.deployment.secagg_client import SignedSumClient
from hushgrad.deployment.wire import Code, Kind, Part


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(network, "_POLL_SECONDS", 0)


@pytest.fixture
def masked(monkeypatch):
    """The distinct vectors that each site has masked in each round."""
    found, mask = {}, SignedSumClient.mask

    def recorded(self, message, vector):
        found.setdefault((self._identity.key, self.round), set()).add(np.asarray(vector).tobytes())
        return mask(self, message, vector)

    monkeypatch.setattr(SignedSumClient, "mask", recorded)
    return found


def three(home, trust="distributed", **training):
    return Consortium(home, 3, trust=trust, **training).start()


def goes_away(consortium, kind, *, after_answering, returns=True):
    """Site 2 dies at a stage of the second round, and is started again once the others are told to wait for it."""
    gone = []

    def leave(requests, replies=None):
        if not gone and consortium.asks(requests, 2, kind, 1):
            gone.append(consortium.sites.pop(2))
            (replies or {}).pop(2, None)

    def after(requests, replies):
        if after_answering:
            leave(requests, replies)
        if returns and consortium.asks(requests, 0, Kind.WAITING, 0):
            consortium.start(2)

    consortium.after = after
    consortium.before = (lambda _: None) if after_answering else leave


def assert_whole(consortium, result):
    assert (result.state, result.rounds, result.lost_rounds) == ("trained", 3, 0)
    assert [len(site.account.ledger.entries) for site in consortium.sites.values()] == [1, 1, 1]
    assert not list(consortium.home.glob("site-*/update-*"))


@pytest.mark.parametrize(
    ("kind", "after_answering"), [(Kind.SHARE, False), (Kind.MASK, False), (Kind.MASK, True), (Kind.REVEAL, True)]
)
def test_a_site_that_dies_at_any_stage_only_delays_the_round(tmp_path, masked, kind, after_answering):
    consortium, lines = three(tmp_path), []
    goes_away(consortium, kind, after_answering=after_answering)
    assert_whole(consortium, consortium.run(wait=60, progress=lines.append))
    assert [len(vectors) for vectors in masked.values()] == [1] * 9
    assert "Waiting for site 2" in lines
    assert "waiting for site 2" in (consortium.folder(0) / "site.log").read_text()


def test_a_site_that_is_killed_at_work_loses_no_round(tmp_path, monkeypatch):
    consortium = three(tmp_path)

    def killed(*_):
        raise Killed

    monkeypatch.setattr(consortium.sites[2].population, "batch", killed)
    with pytest.raises(Killed):
        consortium.run()
    assert_whole(consortium, consortium.start(2).run(resume=True))


def test_giving_up_in_the_middle_of_a_round_loses_none_and_the_sites_get_the_release(tmp_path, masked):
    consortium = three(tmp_path)
    goes_away(consortium, Kind.MASK, after_answering=False, returns=False)
    with pytest.raises(SitesMissing, match="Missing: site 2"):
        consortium.run()
    assert_whole(consortium, consortium.start().run(resume=True))
    assert [len(vectors) for vectors in masked.values()] == [1] * 9
    released = safetensors.torch.load_file(tmp_path / "run" / "release" / "model.safetensors")
    for name, weights in hg.load(consortium.sites[1].release).model.state_dict().items():
        assert weights.equal(released[name])


@pytest.mark.parametrize(("returns", "last"), [(True, "Round 2/3"), (False, "Round 2/3, without site 2")])
def test_under_local_trust_a_round_waits_for_a_site_but_not_for_ever(tmp_path, returns, last):
    consortium, lines = three(tmp_path, "local"), []
    goes_away(consortium, Kind.TRAIN, after_answering=False, returns=returns)
    consortium.run(wait=60 if returns else 0.05, progress=lines.append)
    start = lines.index("Waiting for site 2")
    assert lines[start + 1 : start + 3] == [last, last.replace("2/3", "3/3")]


def test_where_a_sum_may_leave_a_site_out_no_update_is_masked_twice(tmp_path):
    consortium = Consortium(tmp_path, trust="distributed", tolerate_dropout=0.25).start()

    def die(requests, _):
        if consortium.asks(requests, 0, Kind.MASK, 0):
            raise Killed

    consortium.after = die
    with pytest.raises(Killed):
        consortium.run()
    assert consortium.ask(0, Part(Kind.ADVERTISE, 0)).code == Code.SPENT


def test_timeouts_follow_the_measured_exchange_and_grow_when_an_answer_is_late(tmp_path, monkeypatch):
    consortium, timeouts, elapsed = three(tmp_path, "local", rounds=1), [], [0.0]
    monkeypatch.setattr(network, "time", type("Clock", (), {"monotonic": staticmethod(lambda: elapsed[0])}))
    exchange = consortium.exchange

    def slow(requests, timeout):
        elapsed[0] += 40
        replies = exchange(requests, timeout)
        if consortium.asks(requests, 0, Kind.TRAIN, 0):
            timeouts.append(timeout - consortium.sites[0].answer_times.round)
            if len(timeouts) == 1:
                return {}
        return replies

    consortium.exchange = slow
    assert consortium.run().lost_rounds == 0
    assert timeouts == pytest.approx([15 + 5 * 40, 2 * (15 + 5 * 40)], abs=2)
