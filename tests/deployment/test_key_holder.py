"""A deployment whose sums are taken under homomorphic encryption."""

import contextlib

import numpy as np
import pytest
from consortium import SIZE, Consortium

from hushgrad.deployment import KeyHolder, Manifest, public_key, wire
from hushgrad.deployment.identity import Identity
from hushgrad.deployment.network import SitesMissing
from hushgrad.deployment.secagg_homomorphic import round_bounds, signed_key
from hushgrad.deployment.site import Site
from hushgrad.deployment.wire import Code, Kind, Part
from hushgrad.errors import SettingError
from hushgrad.federated.secure.homomorphic import DecryptionKey
from hushgrad.federated.server import SecAggServer

pytestmark = pytest.mark.filterwarnings("ignore::hushgrad.errors.UtilityWarning")

HOLDER = "holder"


class WithKeyHolder(Consortium):
    def __init__(self, home, count=4, **training):
        super().__init__(home, count, **{"trust": "distributed", "secure_sum": True, **training})
        self.draft["training"]["secure_sum"] = "homomorphic"
        self.draft["key_holder"] = {"name": "notary", "key": public_key(home / HOLDER)}
        self.manifest = Manifest.create(self.draft, home)
        self.start().start_holder()

    def start_holder(self):
        self.sites[HOLDER] = KeyHolder(self.manifest, self.home / HOLDER, approve=self.manifest.digest)

    def sent_to_holder(self, kind):
        return [sent[HOLDER] for sent, _ in self.exchanges if any(self.asks(sent, HOLDER, kind, i) for i in range(3))]

    def spent(self):
        return [self.sites[number].account.rounds_spent for number in range(self.count)]


@pytest.fixture
def seen(monkeypatch):
    """What each site encrypted, by round, and the sums that the coordinator stepped on."""
    updates, totals = {}, []
    compute, conclude = Site._compute_update, SecAggServer.conclude

    def computed(site, index, body):
        update = updates.setdefault(index, {})[site._number] = compute(site, index, body)
        return update

    monkeypatch.setattr(Site, "_compute_update", computed)
    monkeypatch.setattr(SecAggServer, "conclude", lambda self, sums: totals.append(sums[0][1]) or conclude(self, sums))
    return updates, totals


@pytest.mark.parametrize("level", [{}, {"trust": "local"}, {"protect": "client"}], ids=["records", "local", "clients"])
def test_each_round_gives_the_exact_sum_from_one_message_of_each_site(level, seen, tmp_path):
    parties = WithKeyHolder(tmp_path, **level)
    result = parties.run()
    assert (result.state, result.lost_rounds) == ("trained", 0)
    assert "the server and the key holder do not collude" in result.guarantee.trust
    updates, totals = seen
    for index, total in enumerate(totals):
        assert np.array_equal(total.total, sum(update.long() for update in updates[index].values()))
    asked = [part.kind for sent, _ in parties.exchanges if 0 in sent for part in parties.parts(sent[0])]
    assert [kind for kind in asked if kind not in (Kind.HELLO, Kind.PROBE, Kind.QUERY, Kind.GOODBYE)] == [
        Kind.ENCRYPT
    ] * 3
    uploads = [got[0][20_000:20_100] for sent, got in parties.exchanges if parties.asks(sent, 0, Kind.ENCRYPT, 0)]
    assert uploads[0] not in b"".join(sent.get(HOLDER, b"") for sent, _ in parties.exchanges)
    assert parties.sites[HOLDER].finished


def test_a_site_whose_ciphertext_is_malformed_has_dropped_out(seen, tmp_path):
    parties = WithKeyHolder(tmp_path, 5, tolerate_dropout=0.2)

    def spoil(requests, replies):
        if parties.asks(requests, 2, Kind.ENCRYPT, 1):
            message = wire.unpack(replies[2], parties.manifest.largest_message)
            part = message.parts[0]._replace(body=message.parts[0].body[::-1])
            replies[2] = wire.pack(
                Identity(parties.folder(2)), message.manifest, message.recipient, message.nonce, [part]
            )

    parties.after = spoil
    assert parties.run().lost_rounds == 0
    updates, totals = seen
    assert totals[1].survivors == (0, 1, 3, 4)
    assert np.array_equal(totals[1].total, sum(updates[1][site].long() for site in (0, 1, 3, 4)))


def test_a_second_request_for_a_round_is_refused_also_after_a_restart(tmp_path):
    parties = WithKeyHolder(tmp_path)
    parties.run()
    for _ in ("before", "after"):
        requests = [parties.sent_to_holder(kind)[-1] for kind in (Kind.DECRYPT, Kind.ROUND_KEY)]
        answers = [parties.parts(parties.sites[HOLDER].answer(request))[0] for request in requests]
        assert [(answer.code, answer.body) for answer in answers] == [(Code.SPENT, b"")] * 2
        parties.start_holder()


@pytest.mark.parametrize(("dropout", "lost"), [(0, 0), (0.2, 1)])
def test_a_key_holder_that_restarts_within_a_round_costs_at_most_that_round(dropout, lost, tmp_path):
    parties = WithKeyHolder(tmp_path, 5, tolerate_dropout=dropout, rounds=5)
    restarts = [parties.start_holder]
    parties.after = lambda sent, _: parties.asks(sent, 0, Kind.ENCRYPT, 1) and restarts and restarts.pop()()
    with pytest.warns(UserWarning, match="released nothing") if lost else contextlib.nullcontext():
        assert parties.run().lost_rounds == lost
    assert parties.spent() == [5] * 5


def test_a_total_that_is_lost_on_its_way_back_costs_one_round(tmp_path):
    parties = WithKeyHolder(tmp_path, rounds=5)
    losses = [HOLDER]
    parties.after = lambda sent, got: parties.asks(sent, HOLDER, Kind.DECRYPT, 1) and losses and got.pop(losses.pop())
    with pytest.warns(UserWarning, match="released nothing"):
        assert parties.run().lost_rounds == 1


def test_without_its_key_holder_a_run_stops_before_anybody_pays_and_can_be_resumed(tmp_path):
    parties = WithKeyHolder(tmp_path)
    del parties.sites[HOLDER]
    with pytest.raises(SitesMissing, match="Start the key holder"):
        parties.run()
    assert not any(parties.sites[number].account.joined for number in range(4))
    parties.start_holder()
    assert parties.run(resume=True).lost_rounds == 0


def test_a_site_sends_its_update_only_under_the_key_holders_key_for_that_round(tmp_path):
    parties = WithKeyHolder(tmp_path)
    agreement = parties.sites[0]._agreement

    def encrypt(key_round, signer):
        key = signed_key(DecryptionKey(round_bounds(agreement, key_round)), Identity(tmp_path / signer))
        return parties.ask(0, Part(Kind.ENCRYPT, 0, wire.joined(key, parties.weights(0)))).code

    assert encrypt(0, "coordinator") == encrypt(1, HOLDER) == Code.UNPROVEN
    for kind in (Kind.TRAIN, Kind.ADVERTISE):
        assert parties.ask(0, Part(kind, 0, parties.weights(0))).code == Code.NOT_INVITED
    assert parties.spent()[0] == 0
    assert encrypt(0, HOLDER) == Code.OK


def test_only_the_listed_key_holder_holds_the_key_and_it_is_not_the_coordinator(tmp_path):
    parties = WithKeyHolder(tmp_path)
    with pytest.raises(SettingError, match="lists no key holder"):
        KeyHolder(parties.manifest, tmp_path / "coordinator", approve=parties.manifest.digest)
    with pytest.raises(SettingError, match="approved"):
        KeyHolder(parties.manifest, tmp_path / HOLDER, approve="0" * 64)
    with pytest.raises(SettingError, match="must not be the coordinator"):
        Manifest.create({**parties.draft, "key_holder": {"name": "notary", "key": parties.draft["coordinator"]}})


def test_the_key_holder_serves_a_model_whose_size_the_sites_learn_first(seen, tmp_path):
    class Tables(WithKeyHolder):
        def arguments(self, number, **changes):
            file = self.home / f"data-{number}.csv"
            file.write_text("ward,ill\n" + "".join(f"w{row % 2},{row % 2}\n" for row in range(SIZE)))
            return super().arguments(number, data=file, **changes)

    task = {"kind": "table", "target": "ill", "columns": ["ward"]}
    parties = Tables(tmp_path, 3, task=task, unit="row", epsilon=30, rounds=1)
    assert parties.run().lost_rounds == 0
    (total,) = seen[1]
    assert len(total.total) != round_bounds(parties.sites[HOLDER]._agreement, 0).length
