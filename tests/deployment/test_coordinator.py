import json
import signal
import stat
from contextlib import suppress
from functools import partial

import numpy as np
import polars as pl
import pytest
import safetensors.torch
import torch
from consortium import SIZE, Consortium, Killed, rows

import hushgrad as hg
from hushgrad.deployment import Manifest, Site, agreement
from hushgrad.deployment.network import SitesMissing
from hushgrad.deployment.wire import Code, Kind
from hushgrad.federated.clients import Setup

SHARED = {"trust": "distributed", "tolerate_dropout": 0.25}
SUM_STAGES = [Kind.ADVERTISE, Kind.SHARE, Kind.MASK, Kind.REVEAL]
pytestmark = pytest.mark.filterwarnings("ignore:Steps .* are skipped", "ignore:Round .* released nothing")


def released(home, name="run"):
    return safetensors.torch.load_file(home / name / "release" / "model.safetensors")


def answered(consortium, *kinds):
    """Each (site, round) for which something computed from records left a site."""
    replies = ((node, data) for _, replies in consortium.exchanges for node, data in replies.items())
    parts = ((node, part) for node, data in replies for part in consortium.parts(data))
    return [(node, part.round) for node, part in parts if part.kind in kinds and part.code == Code.OK]


def distinct_updates(consortium):
    """As `answered` for updates, in which an unmasked one that is sent again byte for byte counts once."""
    replies = ((node, data) for _, replies in consortium.exchanges for node, data in replies.items())
    parts = {(node, part) for node, data in replies for part in consortium.parts(data) if part.code == Code.OK}
    return [(node, part.round) for node, part in parts if part.kind == Kind.TRAIN] + answered(consortium, Kind.MASK)


def once(consortium, node, kind, index, action):
    def hook(requests, *_):
        if not done and consortium.asks(requests, node, kind, index):
            done.append(True)
            action()

    done = []
    return hook


def die():
    raise Killed


@pytest.mark.parametrize(
    ("training", "count"),
    [({"trust": "local"}, 3), ({"protect": "client", "trust": "central", "cohort_size": 2, "rounds": 5}, 4)],
)
def test_a_seeded_run_equals_the_simulation(tmp_path, monkeypatch, training, count):
    monkeypatch.setattr(agreement, "Setup", partial(Setup, insecure_seed=7))
    consortium = Consortium(tmp_path, count, local_steps=1, batch_size=SIZE if count > 3 else 20, **training)
    twin = agreement.Agreement(consortium.manifest)
    result = consortium.start().run()

    terms = twin.terms
    run = hg.FederatedTraining(
        twin.model,
        [tuple(map(torch.from_numpy, rows(number, SIZE))) for number in range(count)],
        twin.task.loss,
        **{name: getattr(terms, name) for name in ("protect", "trust", "rounds", "cohort_size", "local", "delta")},
        epsilon=8,
        clip=terms.policy,
        client_optimizer=twin.setup.optimizer,
        server_optimizer=twin.optimizing.optimizer,
        scheduler=twin.optimizing.scheduler,
        insecure_seed=7,
    ).fit(progress=False)
    torch.testing.assert_close(released(tmp_path), dict(twin.model.state_dict()), rtol=0, atol=1e-5)
    assert result.guarantee.epsilon == run.guarantee.epsilon


@pytest.mark.parametrize("training", [SHARED, {"secure_sum": True, "tolerate_dropout": 0.25}])
def test_secure_sums_give_the_step_that_a_loop_over_the_records_gives(tmp_path, training):
    budget = {"epsilon": 50, "rounds": 1, "local_steps": 1, "batch_size": SIZE, "learning_rate": 1.0}
    consortium = Consortium(tmp_path, **training, **budget)
    twin = agreement.Agreement(consortium.manifest)
    model, (optimizer,) = twin.model, twin.optimizing.optimizer.param_groups
    consortium.start(0, 1, 3).run()

    total = 0
    for number in (0, 1, 3):
        for x, y in zip(*map(torch.from_numpy, rows(number, SIZE)), strict=True):
            loss = torch.nn.functional.cross_entropy(model(x[None]), y[None])
            gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])
            total = total + gradient / gradient.norm().clamp(min=1)
    after = released(tmp_path)
    step = torch.cat([(weight.detach() - after[name]).flatten() for name, weight in model.named_parameters()])
    torch.testing.assert_close(
        step / (1 + optimizer["nesterov"] * optimizer["momentum"]), total / (4 * SIZE), rtol=0, atol=3e-3
    )


def test_a_secure_round_takes_two_exchanges(tmp_path):
    consortium = Consortium(tmp_path, rounds=5, **SHARED).start()
    assert consortium.run().lost_rounds == 0
    greeting, probe, first_keys, goodbye = 1, 1, 2, 1
    assert len(consortium.exchanges) == greeting + probe + first_keys + 2 * 5 + goodbye
    assert all(site.finished for site in consortium.sites.values())


@pytest.mark.parametrize("kind", SUM_STAGES)
@pytest.mark.parametrize("reply_is_lost", [False, True])
def test_a_site_that_is_killed_at_any_stage_stops_nothing_and_joins_again(tmp_path, kind, reply_is_lost):
    consortium = Consortium(tmp_path, rounds=4, **SHARED).start()
    if reply_is_lost:
        restart = once(consortium, 2, kind, 1, lambda: (consortium.exchanges[-1][1].pop(2), consortium.start(2)))
        consortium.after = restart
    else:
        consortium.before = once(consortium, 2, kind, 1, lambda: consortium.start(2))
    assert consortium.run().lost_rounds == 0
    masked = answered(consortium, Kind.MASK)
    assert len(set(masked)) == len(masked)
    assert (2, 3) in masked
    assert (len(consortium.sites[2].account.ledger.entries), consortium.spent()) == (1, [4] * 4)


def test_a_round_with_too_many_dropouts_releases_nothing(tmp_path):
    consortium = Consortium(tmp_path, rounds=1, **SHARED).start()
    consortium.before = once(consortium, 0, Kind.MASK, 0, lambda: consortium.start(0, 1))
    with pytest.warns(hg.UtilityWarning), pytest.raises(hg.BudgetExceeded, match="None of the run's 1 steps"):
        consortium.run()
    assert answered(consortium, Kind.CONFIRM, Kind.REVEAL) == []
    assert not (tmp_path / "run" / "release").exists()


def test_too_few_sites_cost_no_round_and_the_run_can_be_resumed(tmp_path):
    consortium = Consortium(tmp_path, **SHARED).start()
    consortium.after = once(consortium, 0, Kind.REVEAL, 0, lambda: [consortium.sites.pop(n) for n in (0, 1)])
    with pytest.raises(SitesMissing, match=r"Only 2 of 4 .* Missing: site 0, site 1"):
        consortium.run()
    result = consortium.start(0).run(resume=True)
    assert (result.rounds, result.lost_rounds) == (3, 0)


def test_a_late_site_joins(tmp_path):
    consortium, lines = Consortium(tmp_path, 3).start(0, 1), []
    consortium.after = once(consortium, 0, Kind.TRAIN, 0, lambda: consortium.start(2))
    consortium.run(progress=lines.append)
    assert (lines[1], lines[-1]) == ("Round 1/3, without site 2", "Round 3/3")


@pytest.mark.parametrize(
    ("training", "kind", "index", "lost"),
    [
        ({}, Kind.TRAIN, 1, 0),
        ({}, Kind.TRAIN, 2, 0),
        ({}, Kind.EVALUATE, 3, 0),
        ({}, Kind.GOODBYE, 0, 0),
        (SHARED, Kind.SHARE, 0, 0),
        (SHARED, Kind.MASK, 1, 1),
        (SHARED, Kind.REVEAL, 1, 1),
    ],
)
def test_a_killed_coordinator_resumes_and_repeats_nothing(tmp_path, training, kind, index, lost):
    consortium = Consortium(tmp_path, evaluation={"epsilon": 2}, **training).start()
    consortium.after = once(consortium, 0, kind, index, die)
    with pytest.raises(Killed):
        consortium.run()
    result = consortium.start(1).run(resume=True)
    assert (result.rounds, result.lost_rounds, len(result.evaluation["sites"])) == (3, lost, 4)
    updates = distinct_updates(consortium)
    assert sorted(updates) == [(site, index) for site in range(4) for index in range(3)]
    assert all(site.finished for site in consortium.sites.values())
    assert not (tmp_path / "run" / "checkpoint").exists()


@pytest.mark.parametrize("forgets", [False, True])
def test_a_second_coordinator_gets_only_the_rounds_that_are_left(tmp_path, forgets):
    consortium = Consortium(tmp_path, 2).start()
    consortium.after = once(consortium, 0, Kind.TRAIN, 1, die)
    with pytest.raises(Killed):
        consortium.run()
    for count in (tmp_path / "coordinator").glob(".*") if forgets else ():
        count.unlink()
    assert consortium.run("second").lost_rounds == 2
    with pytest.raises(hg.BudgetExceeded, match="All the rounds"):
        consortium.run("third")
    assert len(answered(consortium, Kind.TRAIN)) == 2 * 3


def test_a_trusted_coordinator_counts_the_rounds_for_which_it_drew_nobody(tmp_path, monkeypatch):
    consortium = Consortium(tmp_path, 2, protect="client", trust="central", cohort_size=1).start()
    monkeypatch.setattr("hushgrad.federated.server.TrustedServer._cohort", lambda _: np.array([], int))
    lines = []
    consortium.run(progress=lines.append)
    assert (consortium.spent(), lines[1:]) == ([3, 3], ["Round 1/3", "Round 2/3", "Round 3/3"])
    with pytest.raises(hg.BudgetExceeded):
        consortium.run("second")


def test_a_site_is_charged_whether_or_not_a_trusted_coordinator_draws_it(tmp_path, monkeypatch):
    consortium = Consortium(tmp_path, 3, protect="client", trust="central", cohort_size=1).start(0, 1)
    monkeypatch.setattr("hushgrad.federated.server.TrustedServer._cohort", lambda _: np.array([0]))
    consortium.after = once(consortium, 0, Kind.TRAIN, 0, lambda: consortium.start(2))
    result = consortium.run()
    for number in range(3):
        ledger = hg.Ledger(consortium.folder(number) / "ledger.json")
        assert ledger.spent == pytest.approx(result.guarantee.epsilon)
        assert stat.S_IMODE(ledger.path.stat().st_mode) == 0o600
    assert consortium.spent() == [3, 3, 3]


def test_a_trusted_coordinator_uses_only_the_updates_of_the_sites_that_it_drew(tmp_path, monkeypatch):
    consortium = Consortium(tmp_path, 3, protect="client", trust="central", cohort_size=1).start()
    monkeypatch.setattr("hushgrad.federated.server.TrustedServer._cohort", lambda _: np.array([1]))
    consortium.run()
    rounds = json.loads((tmp_path / "run" / "internal" / "training.json").read_text())["rounds"]
    assert [each["batch_size"] for each in rounds] == [1, 1, 1]


def test_an_interrupted_run_is_released_so_far_and_is_evaluated_once_finished(tmp_path):
    consortium = Consortium(tmp_path, 2, evaluation={"epsilon": 1}).start()
    consortium.after = once(consortium, 0, Kind.TRAIN, 1, lambda: signal.raise_signal(signal.SIGINT))
    first = consortium.run()
    assert (first.state, first.rounds, first.evaluation, consortium.sites[0].finished) == (
        "interrupted",
        1,
        None,
        False,
    )
    last = consortium.run(resume=True)
    assert (last.state, last.rounds, last.lost_rounds, len(last.evaluation["sites"])) == ("trained", 3, 0, 2)


@pytest.mark.parametrize("seed", range(3))
def test_random_losses_repeats_and_kills_never_draw_a_second_answer(tmp_path, seed):
    training = [SHARED, {**SHARED, "protect": "client", "cohort_size": 4}, {"cohort_size": 3}][seed % 3]
    consortium, chance = Consortium(tmp_path, 5, rounds=6, **training).start(), np.random.default_rng(seed).random

    def havoc(requests, replies):
        for node in list(replies):
            if chance() < 0.05:
                consortium.start(node)
            if chance() < 0.1:
                consortium.exchanges.append(({}, {node: consortium.sites[node].answer(requests[node])}))
            if chance() < 0.05:
                consortium.exchanges.append(({}, {node: replies.pop(node)}))
        if chance() < 0.05:
            die()

    consortium.after, result = havoc, None
    while result is None:
        with suppress(Killed, SitesMissing):
            result = consortium.run(resume=True)
    updates = distinct_updates(consortium)
    assert (result.rounds, len(set(updates))) == (6, len(updates))
    assert result.lost_rounds < 6
    assert all(
        part.code != Code.FAILED
        for _, sent in consortium.exchanges
        for data in sent.values()
        for part in consortium.parts(data)
    )


def test_a_run_is_not_resumed_under_another_manifest(tmp_path):
    consortium = Consortium(tmp_path, 2).start()
    consortium.after = once(consortium, 0, Kind.TRAIN, 1, die)
    with pytest.raises(Killed):
        consortium.run()
    consortium.manifest = Manifest.create(consortium.draft)
    with pytest.raises(hg.SettingError, match="the manifest's hash"):
        consortium.run(resume=True)


def test_replies_that_are_replayed_altered_or_another_sites_count_as_dropouts(tmp_path):
    consortium, lines = Consortium(tmp_path, 4, rounds=2).start(), []

    def tamper(requests, replies):
        if consortium.asks(requests, 0, Kind.TRAIN, 1):
            replies.update({0: consortium.exchanges[-2][1][0], 1: replies[1][:-1] + b"x", 2: replies[3]})

    consortium.after = tamper
    consortium.run(progress=lines.append, quorum=1)
    assert "Round 2/2, without site 0, site 1, site 2" in lines


def test_on_a_sparse_graph_nothing_is_revealed_unconfirmed_even_if_nobody_left(tmp_path, monkeypatch):
    consortium = Consortium(tmp_path, 33, trust="distributed", rounds=2).start()
    monkeypatch.setattr("hushgrad.deployment.secagg_server.always_confirmed", lambda _: False, raising=False)
    consortium.after = once(consortium, 0, Kind.REVEAL, 0, monkeypatch.undo)
    assert consortium.run().lost_rounds == 1
    assert {index for _, index in answered(consortium, Kind.CONFIRM, Kind.REVEAL)} == {1}


def test_robust_rules_compare_securely_summed_groups(tmp_path):
    consortium = Consortium(tmp_path, 6, secure_sum=2, tolerate_corrupt=0, aggregator="median", rounds=2).start()
    assert consortium.run().lost_rounds == 0
    assert (len(answered(consortium, Kind.REVEAL)), answered(consortium, Kind.TRAIN)) == (12, [])


def test_the_connection_check_names_each_sites_trouble_and_spends_nothing(tmp_path):
    consortium = Consortium(tmp_path).start(0)
    other = Manifest.create(consortium.draft)
    consortium.sites[1] = Site(**consortium.arguments(1, manifest=other, approve=other.digest))
    ledger = hg.Ledger(tmp_path / "ledger.json", epsilon=9, delta=2e-5, composition="sum")
    consortium.start(2, ledger=ledger)
    ledger.charge(agreement.Agreement(other).training)
    states = ["ready", "refuses: other manifest", "refuses: no budget", "absent"]
    assert list(consortium.coordinator().check().values()) == states
    assert not list(tmp_path.glob("site-*/ledger.json"))


def test_evaluation_is_noised_as_charged_and_is_in_the_guarantee(tmp_path):
    evaluation = {"epsilon": 3, "metrics": ["accuracy", "auc", "loss"]}
    consortium = Consortium(tmp_path, evaluation=evaluation, **SHARED).start()
    result = consortium.run()
    assert 10.9 < hg.Guarantee.read(tmp_path / "run").epsilon == result.guarantee.epsilon <= 11
    assert "also cover the evaluation at the sites" in " ".join(str(result.guarantee).split())
    assert all(site.account.ledger.spent == pytest.approx(11, abs=0.1) for site in consortium.sites.values())
    assert json.loads((tmp_path / "run" / "release" / "evaluation.json").read_text()) == result.evaluation

    x, y = map(np.concatenate, zip(*(rows(100 + number, SIZE) for number in range(4)), strict=True))
    exact = (np.asarray(hg.load(tmp_path / "run").predict(x)).astype(int) == y).mean()
    assert result.evaluation["overall"]["accuracy"]["value"] == pytest.approx(exact, abs=0.06)

    site = consortium.sites[0]
    evaluator, (event,) = site._agreement.evaluator, result.guarantee.inherited[0].events
    noised = partial(evaluator.noised, evaluator.statistic(site._agreement.model, site.held_out))
    draws = torch.stack([evaluator.read(noised()) for _ in range(30)])
    assert draws.var(0).mean().sqrt() == pytest.approx(event.noise.noise_multiplier, rel=0.2)


def test_a_model_is_released_even_if_no_site_is_left_to_evaluate_it(tmp_path):
    consortium = Consortium(tmp_path, 2, evaluation={"epsilon": 1}, rounds=1).start()
    consortium.after = once(consortium, 0, Kind.TRAIN, 0, consortium.sites.clear)
    result = consortium.run()
    assert (result.state, result.evaluation["sites"]) == ("trained", [])
    assert "at 0 sites" in str(result)


def test_sites_train_on_their_own_tables_and_the_release_predicts(tmp_path):
    columns = [{"name": "ward", "categories": ["north", "south"]}, {"name": "age", "knots": [0, 100]}]
    schema = {"target": "ill", "classes": ["no", "yes"], "columns": columns, "other_columns": "ignore"}
    task = {"kind": "table", "schema": schema}
    consortium = Consortium(tmp_path, 2, task=task, unit="patient", evaluation={"epsilon": 4}, rounds=8)
    for number in range(2):
        generator = np.random.default_rng(number)
        ward = generator.choice(["north", "south"], 2 * SIZE)
        table = {"patient": np.arange(2 * SIZE) // 2, "ward": ward, "age": generator.integers(0, 100, 2 * SIZE)}
        frame = pl.DataFrame({**table, "ill": np.where(ward == "north", "yes", "no")})
        frame.write_csv(path := tmp_path / f"{number}.csv", separator=",;"[number])
        consortium.start(number, data=path, test=path, format=hg.TableFormat(separator=",;"[number]))
    result = consortium.run()
    assert 'column "ill", classes ["no", "yes"]\nFrom         "ward", "age"\n' in str(consortium.manifest)
    assert (result.guarantee.unit, len(consortium.sites[0].population)) == ("patient", SIZE)
    assert (np.asarray(hg.load(tmp_path / "run").predict(frame)) == frame["ill"].to_numpy()).mean() > 0.95
