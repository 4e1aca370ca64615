"""Budgets, checkpoints, crashes and releases of federated runs."""

import json

import pytest
import torch
from federations import CENTRAL, LOCAL, MODELS, NOISELESS, SILOS, federation, sgd
from runs import separable
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR

import hushgrad as hg
from hushgrad.training import checkpoint

every_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
untrusted = pytest.mark.parametrize("model", [LOCAL, SILOS], ids=["local", "silos"])


def answered(run):
    return [step.internal["answered"] for step in run]


def take(run, rounds):
    steps = iter(run)
    return [next(steps) for _ in range(rounds)]


def test_a_silo_whose_budget_is_spent_sits_out_and_training_halts_when_none_is_left():
    run = federation(clients=[separable(20)] * 3, **SILOS, epsilon=2, rounds=9, participations=[1, 2, 4])
    assert answered(run) == [3, 2, 1, 1]
    assert run.finished
    assert [site.events[0].steps for site in run.guarantee.sites] == [1, 2, 4]


def test_clients_stop_at_their_cap():
    assert answered(federation(**LOCAL, rounds=9, cohort_size=4, participations=1)) == [4, 2]


def test_each_silo_pays_from_its_own_ledger(tmp_path):
    ledgers = [hg.Ledger(tmp_path / str(e), epsilon=e, delta=1e-4, composition="sum") for e in (1.5, 2.5)]
    silos = [separable(20), separable(50)]
    first = federation(clients=silos, **SILOS, epsilon=1, ledger=ledgers)
    assert not ledgers[0].entries
    assert answered(first) == [2] * 3
    assert [ledger.entries[0].dataset_size for ledger in ledgers] == [20, 50]
    with pytest.warns(hg.UtilityWarning, match="Silo 0 sits this run out"):
        assert answered(federation(clients=silos, **SILOS, epsilon=1, ledger=ledgers)) == [1] * 3
    assert [len(ledger.entries) for ledger in ledgers] == [1, 2]
    with pytest.raises(hg.BudgetExceeded, match="No silo has the budget"):
        federation(clients=silos, **SILOS, epsilon=0.9, ledger=ledgers)
    with pytest.raises(hg.BudgetExceeded, match="No silo has the budget"):
        federation(clients=silos, **SILOS, epsilon=1, ledger=ledgers).fit()
    with pytest.raises(hg.SettingError, match="the same ledger"):
        federation(clients=silos, **SILOS, epsilon=0.1, ledger=[ledgers[0], ledgers[0].path])


def test_a_silos_ledger_counts_its_rounds_even_if_the_coordinator_forgets(tmp_path, new_machine):
    ledger, silos = hg.Ledger(tmp_path / "ledger", epsilon=9, delta=1e-4), [separable(20)] * 2
    settings = {**SILOS, "clients": silos, "epsilon": 1, "rounds": 4, "ledger": [ledger, None]}
    first = federation(**settings)
    first.save(tmp_path / "saved")
    take(first, 3)
    new_machine()
    for journal in tmp_path.glob(".steps-*"):
        journal.unlink()
    assert answered(federation(**settings).load(tmp_path / "saved", unused=True)) == [2, 1, 1, 1]
    assert len(ledger.entries) == 1


@every_model
def test_one_ledger_is_charged_the_whole_run(model, tmp_path):
    ledger = hg.Ledger(tmp_path / "ledger", epsilon=1.5, delta=1e-4, composition="sum")
    run = federation(**model, epsilon=1, ledger=ledger).fit(progress=False)
    assert (ledger.unit, ledger.spent) == (run.guarantee.unit, pytest.approx(1, abs=0.01))
    with pytest.raises(hg.BudgetExceeded):
        federation(**model, epsilon=0.9, ledger=ledger)


@every_model
def test_a_resumed_run_ends_where_an_unbroken_one_does(model, tmp_path):
    clients = [separable(8) for _ in range(5)]

    def start():
        torch.manual_seed(1)
        network = nn.Linear(4, 2)
        return network, federation(
            network,
            clients,
            **model,
            rounds=6,
            noise_multiplier=NOISELESS,
            clip=hg.AdaptiveClip(0.1),
            server_optimizer=sgd(0.1, momentum=0.9),
            scheduler=lambda optimizer: ExponentialLR(optimizer, 0.8),
            moving_average=0.9,
        )

    (whole, unbroken), (_, first), (resumed, second) = start(), start(), start()
    unbroken.fit(progress=False)
    take(first, 3)
    first.save(tmp_path / "saved")
    assert [step.index for step in second.load(tmp_path / "saved")] == [3, 4, 5]
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())
    assert second.guarantee.run_id == first.guarantee.run_id


@untrusted
def test_rounds_lost_in_a_crash_count_against_those_who_were_invited(model, tmp_path):
    settings = {**model, "rounds": 6, "cohort_size": 2, "participations": 1}
    settings["clients"] = [separable(20) for _ in range(6)]
    crashed = federation(**settings)
    take(crashed, 1)
    crashed.save(tmp_path / "saved")
    take(crashed, 1)
    with pytest.warns(hg.UtilityWarning, match="skipped"):
        resumed = federation(**settings).load(tmp_path / "saved")
    assert answered(resumed) == [2]
    assert (resumed.steps_taken, resumed.finished) == (3, True)


@every_model
@pytest.mark.filterwarnings("ignore::hushgrad.SlowPathWarning")
def test_a_round_that_fails_is_not_offered_again(model):
    def loss(model, batch):
        if broken:
            raise ZeroDivisionError("broken")
        return model(batch[0]).sum(1)

    broken = False
    run = federation(loss=loss, **model)
    broken = True
    with pytest.raises(ZeroDivisionError):
        run.fit(progress=False)
    broken = False
    assert [step.index for step in run] == [1, 2]


def test_a_checkpoint_does_not_say_who_took_part_under_central_trust(tmp_path):
    def saved(name):
        model = nn.Linear(4, 2)
        nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
        run = federation(model, [separable(2)] * 50, **CENTRAL, cohort_size=10, server_optimizer=sgd(0))
        run.fit(progress=False).save(tmp_path / name)
        state = checkpoint.decode((tmp_path / name).read_bytes(), tmp_path)
        del state["guarantee"]["run_id"]
        return repr(state)

    assert saved("one") == saved("other")


@pytest.mark.parametrize(
    "change", [{"rounds": 4}, {"cohort_size": 3}, {"aggregator": "median"}, {"client_optimizer": sgd(7)}, LOCAL]
)
def test_a_checkpoint_goes_on_only_with_its_own_settings(change, tmp_path):
    federation(**SILOS).save(tmp_path / "saved")
    with pytest.raises(hg.SettingError, match="in the checkpoint"):
        federation(**SILOS | change).load(tmp_path / "saved")


@every_model
def test_noise_ignores_the_global_seed(model):
    def trained():
        torch.manual_seed(0)
        federation(network := nn.Linear(4, 2), **model).fit(progress=False)
        return network.weight

    assert not torch.equal(trained(), trained())


@every_model
def test_a_release_gives_both_guarantees_and_can_be_built_on(model, tmp_path):
    run = federation(**model, epsilon=1).fit(progress=False)
    run.release(tmp_path / "run")
    assert hg.Guarantee.read(tmp_path / "run") == run.guarantee
    page = (tmp_path / "run/release/report.html").read_text()
    assert "Epsilon against the server" in page
    assert ("this figure does not hold" in page) == (model is CENTRAL)
    assert len(json.loads((tmp_path / "run/internal/training.json").read_text())["rounds"]) == 3
    assert federation(**model, epsilon=1, init_from=tmp_path / "run").guarantee.epsilon == pytest.approx(2, abs=0.01)
