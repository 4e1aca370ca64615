import re
import shutil
import stat
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from consortium import FEATURES, SIZE, Consortium, rows

import hushgrad as hg
from hushgrad.deployment import Manifest, Policy, Site, preflight, public_key, wire
from hushgrad.deployment.identity import Identity
from hushgrad.deployment.task import public_task
from hushgrad.deployment.wire import Code, Kind, Part
from hushgrad.federated.messages import Reply, Request

SECRET = "Mrs Okafor's diagnosis"
TASK_FILE = f"""
import numpy as np
import torch

import hushgrad as hg


def loss(model, batch):
    x, y = batch
    if (x[:, 0] > 1000).any():
        raise hg.ModelError({SECRET!r}) if (x[:, 1] > 0).any() else ValueError({SECRET!r})
    return torch.nn.functional.cross_entropy(model(x), y, reduction="none")


def model():
    return torch.nn.Sequential(torch.nn.Linear({FEATURES}, 3).requires_grad_(False), torch.nn.Linear(3, 2))


def build(data, test):
    rows = data and tuple(torch.from_numpy(np.load(data)[name]) for name in ("x_train", "y_train"))
    return hg.Task(model, lambda weights: torch.optim.SGD(weights, lr=0.5), rows, loss, rows)
"""


def from_file(home, source=TASK_FILE, **training):
    (home / "task.py").write_text(source)
    return Consortium(home, 2, task={"kind": "file", "file": "task.py:build"}, **training)


def train(consortium, index, number=0, **envelope):
    return consortium.ask(number, Part(Kind.TRAIN, index, consortium.weights(index)), **envelope)


def update(part):
    assert part.code == Code.OK
    return Reply.from_bytes(part.body).updates[0]


@pytest.fixture
def pair(tmp_path):
    return Consortium(tmp_path, 2, rounds=5, evaluation={"epsilon": 1})


def test_a_task_file_that_changes_directory_does_not_change_a_sites_ledger(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (elsewhere := tmp_path / "project").mkdir()
    meant, other = (hg.Ledger(place / "budget.json", epsilon=20, delta=1e-4) for place in (tmp_path, elsewhere))
    consortium = from_file(tmp_path, f"import os\nos.chdir({str(elsewhere)!r})\n{TASK_FILE}")
    monkeypatch.chdir(tmp_path)
    assert train(consortium.start(0, ledger="budget.json"), 0).code == Code.OK
    assert (len(meant.entries), len(other.entries)) == (1, 0)
    monkeypatch.chdir(tmp_path)
    assert train(consortium.start(1, folder="site-1", data="data-1.npz"), 0, 1).code == Code.OK
    assert (tmp_path / "site-1" / "ledger.json").exists()


def test_no_round_gets_a_second_update_or_one_out_of_order_even_after_a_restart(pair):
    first = train(pair.start(0), 0)
    assert (first.code, train(pair, 0)) == (Code.OK, first)
    third = train(pair, 2)
    assert [third.code, train(pair, 1).code, train(pair, 0).code] == [Code.OK, Code.SPENT, Code.SPENT]
    assert train(pair.start(0), 2) == third
    other = Request(2, {name: value + 1 for name, value in Request.from_bytes(pair.weights(2)).weights.items()})
    assert pair.ask(0, Part(Kind.TRAIN, 2, other.to_bytes())).code == Code.SPENT
    assert [train(pair, index).code for index in (3, 2, 5)] == [Code.OK, Code.SPENT, Code.NOT_INVITED]
    assert [entry.steps_claimed for entry in hg.Ledger(pair.folder(0) / "ledger.json").entries] == [4]


def test_two_processes_of_one_site_share_its_rounds(pair):
    assert train(pair.start(0), 0).code == Code.OK
    first = pair.sites[0]
    second = train(pair.start(0), 1)
    pair.sites[0] = first
    assert (second.code, train(pair, 1), train(pair, 2).code) == (Code.OK, second, Code.OK)


def test_of_two_processes_at_work_on_one_round_only_one_answers(pair, monkeypatch):
    rival = pair.start(0).sites[0]
    request = pair.start(0).signed(0, Part(Kind.TRAIN, 0, pair.weights(0)))
    answers, batch = [], pair.sites[0].population.batch

    def overtaken(*arguments):
        answers.extend(pair.parts(rival.answer(request)))
        return batch(*arguments)

    monkeypatch.setattr(pair.sites[0].population, "batch", overtaken)
    assert train(pair, 0).code == Code.SPENT
    assert (answers[0].code, train(pair, 0)) == (Code.OK, answers[0])


def test_a_stored_update_is_not_given_for_another_round(pair):
    train(pair.start(0), 0)
    (file,) = pair.folder(0).glob("update-*.bin")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    earlier = file.read_bytes()
    train(pair, 1)
    file.write_bytes(earlier)
    for weights in (pair.weights(0), pair.weights(1)):
        assert pair.ask(0, Part(Kind.TRAIN, 1, weights)).code == Code.SPENT


def test_the_run_is_paid_before_a_record_is_read_and_a_round_is_claimed_before_it_leaves(pair, monkeypatch):
    pair.start(0)
    seen, batch = [], pair.sites[0].population.batch

    def watched(*arguments):
        seen.append(len(hg.Ledger(pair.folder(0) / "ledger.json").entries))
        return batch(*arguments)

    monkeypatch.setattr(pair.sites[0].population, "batch", watched)
    train(pair, 1)
    assert set(seen) == {1}
    assert hg.Ledger(pair.folder(0) / "ledger.json").entries[-1].steps_claimed == 2


def test_strangers_and_other_runs_get_nothing_and_cost_nothing(pair):
    pair.start(0)
    public_key(pair.home / "stranger")
    assert train(pair, 0, sender="stranger") == Part(Kind.HELLO, code=Code.UNKNOWN_SENDER)
    assert train(pair, 0, sender="site-1").code == Code.UNKNOWN_SENDER
    assert train(pair, 0, digest="ab" * 32).code == Code.OTHER_MANIFEST
    diverted = pair.signed(1, Part(Kind.TRAIN, 0, pair.weights(0)))
    assert pair.parts(pair.sites[0].answer(diverted))[0].code == Code.NOT_INVITED
    assert not (pair.folder(0) / "ledger.json").exists()


def test_a_request_has_no_say_beyond_finite_weights(pair):
    weights = Request.from_bytes(pair.start(0).weights(0)).weights
    for request in (
        Request(0, weights, threshold=1e9),
        Request(1, weights),
        Request(0, {name: value + torch.nan for name, value in weights.items()}),
        Request(0, {name: value[:1] for name, value in weights.items()}),
    ):
        assert pair.ask(0, Part(Kind.TRAIN, 0, request.to_bytes())).code == Code.MALFORMED
    assert pair.spent() == [0]


def test_an_update_carries_the_manifests_noise(tmp_path):
    consortium = Consortium(tmp_path, 2, rounds=25, epsilon=0.5, local_steps=1, batch_size=SIZE).start(0)
    updates = torch.stack([update(train(consortium, index)) for index in range(25)])
    multiplier = hg.calibrate(epsilon=0.5, delta=1e-5, sample_rate=1, steps=25)
    assert updates.var(0).mean().sqrt() == pytest.approx(multiplier / SIZE, rel=0.25)


def test_a_protected_site_answers_only_in_its_turns(tmp_path):
    consortium = Consortium(tmp_path, 4, protect="client", cohort_size=1, rounds=8).start(0)
    codes = [train(consortium, index).code for index in range(8)]
    (event,) = consortium.sites[0].account.cost.events
    assert codes.count(Code.OK) == event.steps == 2


def test_an_update_for_a_trusted_server_holds_no_count_and_no_loss(tmp_path):
    consortium = Consortium(tmp_path, 2, protect="client", trust="central").start(0)
    reply = Reply.from_bytes(train(consortium, 0).body)
    assert (reply.examples, reply.losses) == (None, None)


def test_the_evaluation_is_answered_for_one_model_only(pair):
    weights = Request.from_bytes(pair.start(0).weights(5)).weights
    first = pair.ask(0, Part(Kind.EVALUATE, 5, pair.weights(5)))
    assert first.code == Code.OK
    assert pair.start(0).ask(0, Part(Kind.EVALUATE, 5, pair.weights(5))) == first
    other = Request(5, {name: value + 1 for name, value in weights.items()})
    assert pair.ask(0, Part(Kind.EVALUATE, 5, other.to_bytes())).code == Code.SPENT


@pytest.mark.parametrize("rounds_before_the_backup", [0, 1])
def test_a_site_restored_from_a_backup_answers_no_round_again(pair, rounds_before_the_backup):
    pair.start(0)
    for index in range(rounds_before_the_backup):
        train(pair, index)
    shutil.copytree(pair.folder(0), pair.home / "backup")
    assert train(pair, 2).code == Code.OK
    shutil.rmtree(pair.folder(0))
    shutil.copytree(pair.home / "backup", pair.folder(0))
    assert train(pair.start(0), 2).code == Code.SPENT
    assert train(pair, 3).code == Code.OK


def test_an_evaluation_that_never_begins_is_not_charged(pair):
    train(pair.start(0), 0)
    assert pair.sites[0].account.ledger.spent == pytest.approx(8, abs=0.01)


def test_a_new_manifest_is_a_new_charge_and_a_lost_ledger_is_noticed(pair, new_machine):
    train(pair.start(0, policy=Policy(epsilon=9)), 0)
    other = Manifest.create(pair.draft)
    again = pair.arguments(0, manifest=other, approve=other.digest)
    with pytest.raises(hg.BudgetExceeded):
        Site(**again)
    with pytest.raises(hg.DataError, match="already joined this run"):
        pair.start(0, ledger=hg.Ledger(pair.home / "fresh.json", epsilon=20, delta=1e-4))
    (pair.folder(0) / "ledger.json").unlink()
    with pytest.raises(hg.BudgetExceeded):
        Site(**again)
    (pair.folder(0) / "ledger.json").unlink()
    new_machine()
    with pytest.raises(hg.DataError, match="has joined runs before"):
        Site(**again)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"policy": Policy(epsilon=8.5)}, "epsilon .*, above 8.5"),
        ({"policy": Policy(epsilon=9, delta=6e-6)}, "delta 1e-05, above 6e-06"),
        ({"policy": Policy(epsilon=9, noise_multiplier=3, cohort=3)}, "below 3; and for a cohort of 2, below 3"),
        ({"policy": Policy(epsilon=9, trusts=["distributed"])}, "trust 'local'"),
        ({"approve": "ab" * 32}, "this site has approved"),
    ],
)
def test_a_site_refuses_what_it_has_not_agreed_to(pair, changes, complaint):
    with pytest.raises(hg.SettingError, match=complaint):
        pair.start(0, **changes)


def test_central_trust_must_be_accepted_expressly(tmp_path):
    with pytest.raises(hg.SettingError, match="updates leave without noise"):
        Consortium(tmp_path, 2, protect="client", trust="central").start(0, policy=Policy(epsilon=9))


def test_under_central_trust_a_site_is_charged_for_a_person_at_several(tmp_path):
    consortium = Consortium(tmp_path, protect="client", trust="central", sites_per_person=2, evaluation={"epsilon": 1})
    assert consortium.start(0).ask(0, Part(Kind.EVALUATE, 3, consortium.weights(3))).code == Code.OK
    assert consortium.sites[0].account.ledger.spent == pytest.approx(9, abs=0.1)


def test_a_manifest_that_understates_its_cost_is_refused(pair):
    content = pair.manifest.to_dict()
    content["noise"]["training"][1] /= 2
    forged = Manifest.from_dict(content)
    with pytest.raises(hg.SettingError, match="states epsilon 8 for training, but its noise costs"):
        pair.start(0, manifest=forged, approve=forged.digest)


def test_other_code_is_refused_before_it_runs(tmp_path, monkeypatch):
    consortium = from_file(tmp_path)
    (tmp_path / "task.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n{TASK_FILE}")
    with pytest.raises(hg.SettingError, match="is not the file that the manifest lists"):
        consortium.start(0)
    monkeypatch.setattr("hushgrad.deployment.manifest._installed_hash", lambda: "0" * 64)
    with pytest.raises(hg.SettingError, match="Install the same release"):
        consortium.start(0)
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore::hushgrad.errors.SlowPathWarning")
@pytest.mark.parametrize(("protect", "sign"), [("record", 1), ("record", -1), ("client", -1)])
def test_a_record_that_raises_changes_no_reply_and_its_text_stays_at_the_site(tmp_path, protect, sign):
    consortium = from_file(
        tmp_path, protect=protect, rounds=1, local_steps=1, batch_size=SIZE, evaluation={"epsilon": 1}
    )
    x, y = rows(0, 12)
    np.savez(consortium.data(0), x_train=x, y_train=y)
    consortium.start()
    consortium.sites[0].population.records.source[0][7, :2] = torch.tensor([2000.0, sign])
    consortium.run()
    sent = [data for _, replies in consortium.exchanges for data in replies.values()]
    assert {part.code for data in sent for part in consortium.parts(data)} == {Code.OK}
    assert all(len({len(data) for data in replies.values()}) == 1 for _, replies in consortium.exchanges)
    assert not any(SECRET.encode() in data for data in sent)
    log = consortium.folder(0) / "site.log"
    assert SECRET in log.read_text()
    assert stat.S_IMODE(log.stat().st_mode) == 0o600
    frozen = [site._agreement.model[0].weight for site in consortium.sites.values()]
    assert torch.equal(*frozen)


@pytest.mark.filterwarnings("ignore::hushgrad.errors.SlowPathWarning")
def test_a_record_that_raises_counts_as_zero_and_the_others_in_full(tmp_path):
    consortium = from_file(tmp_path, epsilon=1e3, rounds=1, local_steps=1, batch_size=SIZE)
    x, y = rows(0, 12)
    np.savez(consortium.data(0), x_train=x, y_train=y)
    np.savez(consortium.data(1), x_train=x[:-1], y_train=y[:-1])
    consortium.start().sites[0].population.records.source[0][-1, 0] = 2000
    with_it, without = (update(train(consortium, 0, number)) * SIZE for number in range(2))
    assert (with_it - without).norm() < 0.3 < without.norm()


@pytest.mark.filterwarnings("ignore::hushgrad.errors.SlowPathWarning")
@pytest.mark.parametrize(("protect", "result"), [("record", "model(x)[:0, 0]"), ("record", "0.0"), ("client", "None")])
def test_a_record_for_which_the_loss_gives_no_loss_changes_no_reply(tmp_path, protect, result):
    source = re.sub("raise .*", f"return {result}", TASK_FILE)
    consortium = from_file(tmp_path, source, protect=protect, rounds=1, local_steps=1, batch_size=SIZE)
    x, y = rows(0, 12)
    np.savez(consortium.data(0), x_train=x, y_train=y)
    consortium.start(0).sites[0].population.records.source[0][7, 0] = 2000
    assert update(train(consortium, 0)).isfinite().all()
    np.savez(consortium.data(0), x_train=x + 2000, y_train=y)
    with pytest.raises(hg.ModelError, match="The loss must return"):
        consortium.start(0)


class Remembering:
    """A loss that would let each record move the gradients of all that come after it."""

    def __init__(self):
        self.seen = torch.zeros(())

    def __call__(self, model, batch, scale=1):
        self.seen = self.seen + batch[0].sum()
        return scale * self.seen * torch.nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")


@pytest.mark.parametrize(
    ("protect", "form"),
    [("record", lambda own: own), ("record", lambda own: partial(own, scale=2)), ("client", lambda own: own.__call__)],
)
def test_what_a_loss_writes_to_its_own_object_is_undone(tmp_path, monkeypatch, protect, form):
    consortium, own = Consortium(tmp_path, 2, protect=protect), Remembering()
    task = replace(public_task(consortium.manifest), loss=form(own))
    monkeypatch.setattr("hushgrad.deployment.agreement.public_task", lambda _: task)
    update(train(consortium.start(0), 0))
    assert own.seen == 0


def test_any_other_failure_leaves_as_a_code(pair, monkeypatch):
    lines = []
    pair.start(0, report=lines.append)
    monkeypatch.setattr(pair.sites[0].population, "batch", lambda *_: {}[SECRET])
    assert train(pair, 0) == Part(Kind.TRAIN, 0, b"", Code.FAILED)
    assert train(pair, 0).code == Code.SPENT
    assert SECRET in (pair.folder(0) / "site.log").read_text()
    assert SECRET not in "".join(lines)


def test_no_bytes_make_a_site_raise_or_spend(pair):
    generator, site = np.random.default_rng(0), pair.start(0).sites[0]
    good, coordinator = pair.signed(0, Part(Kind.TRAIN, 0, pair.weights(0))), Identity(pair.home / "coordinator")
    header = len(good) - 64 - 10 - len(pair.weights(0))
    attempts = [b"", "text", good * 2, bytes(pair.manifest.largest_message + 1)]
    for _ in range(100):
        flipped = bytearray(good)
        flipped[generator.integers(len(good))] ^= 1 << generator.integers(8)
        # Signed by the real coordinator, so that they reach the parsers behind the signature.
        content = good[:header] + generator.integers(0, 3, generator.integers(40), np.uint8).tobytes() + b"\xff"
        part = Part(
            Kind(generator.integers(1, 8)), int(generator.integers(2**32)), generator.bytes(generator.integers(99))
        )
        signed = [content + coordinator.sign("message", content), pair.signed(0, part, part._replace(round=0))]
        attempts += [good[: generator.integers(len(good))], bytes(flipped), *signed]
    parts = [part for attempt in attempts for part in pair.parts(site.answer(attempt))]
    assert {part.code for part in parts} == {Code.MALFORMED, Code.NOT_INVITED, Code.OUT_OF_ORDER}
    assert not any(part.body for part in parts)
    assert site.account.ledger is None


def test_a_malformed_message_is_told_apart(pair):
    good = pair.signed(0, Part(Kind.HELLO))
    for data, complaint in [
        (good[:50], "truncated"),
        (good + bytes(1000), "oversized"),
        (b"HTTP" + good[4:], "not one of a Hushgrad federation"),
        (good[:4] + b"\x02" + good[5:], "version 2, not 1"),
        (good[:-1] + bytes([good[-1] ^ 1]), "signature does not match"),
        (pair.signed(0, *[Part(Kind.HELLO)] * 5), "1 to 4 whole parts"),
    ]:
        with pytest.raises(hg.DataError, match=complaint):
            wire.unpack(data, 1000)


def test_a_preflight_checks_the_data_and_spends_nothing(pair):
    x, y = rows(0, 60)
    np.savez(pair.data(0), x_train=x, y_train=y, x_test=x[:9], y_test=y[:9])
    found = preflight(**pair.arguments(0))
    assert (found.size, found.declared_size, found.test_size, found.ledger) == (60, SIZE, 9, None)
    assert "far from the declared" in str(found)
    assert [file.name for file in pair.folder(0).iterdir()] == ["identity.pem"]
    for arrays, complaint in [
        ({"x_train": x[:, 1:], "y_train": y}, "does not fit the manifest"),
        ({"x_train": x, "y_train": y + 1}, "a label above 1"),
        ({"x_train": x, "y_train": y}, "no test data"),
    ]:
        np.savez(pair.data(0), **arrays)
        with pytest.raises(hg.DataError, match=complaint):
            preflight(**pair.arguments(0))


def test_a_task_that_protects_another_unit_than_the_manifests_is_refused(tmp_path):
    consortium, ids = from_file(tmp_path, unit="patient"), np.arange(SIZE) // 2
    task = replace(public_task(consortium.manifest), data=tuple(map(torch.from_numpy, rows(0, SIZE))))
    for units in (ids, hg.Units(ids, name="patient")):
        assert preflight(**consortium.arguments(0, data=replace(task, units=units))).size == SIZE // 2
    for units in ("visit", hg.Units(ids, name="visit")):
        with pytest.raises(hg.DataError, match="each 'visit', but the manifest protects each 'patient'"):
            preflight(**consortium.arguments(0, data=replace(task, units=units)))


def test_the_true_size_is_in_no_guarantee(pair):
    x, y = rows(0, 77)
    np.savez(pair.data(0), x_train=x, y_train=y, x_test=x, y_test=y)
    assert pair.start(0).sites[0].account.cost.dataset_size == SIZE


def test_a_preflight_names_labels_and_values_that_the_schema_spells_otherwise(tmp_path):
    columns = [{"name": "ward", "categories": ["north", "south"]}]
    schema = {"target": "ill", "classes": ["no", "yes"], "columns": columns, "other_columns": "ignore"}
    consortium = Consortium(tmp_path, 2, task={"kind": "table", "schema": schema}, unit="row")

    def notes(*rows):
        (tmp_path / "own.csv").write_text("\n".join(["ward,ill", *rows * (SIZE // 2)]))
        return " ".join(preflight(**consortium.arguments(0, data=tmp_path / "own.csv")).notes)

    assert notes("north,no", "south,yes") == ""
    assert "does not know ('ja')" in notes("north,no", "south,ja")
    assert "values in column 'ward'" in notes("north,no", "süd,yes")
