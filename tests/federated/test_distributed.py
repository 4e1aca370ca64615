"""Training under distributed trust: what the server is given, how much noise is in it, and what is charged."""

import math
import warnings

import numpy as np
import pytest
import torch
from federations import NOISELESS, federation, projection, sgd
from runs import separable
from secure_rounds import play_the_masks
from studied import plane

import hushgrad as hg
from hushgrad.federated.secagg import SecureAggregation
from hushgrad.federated.terms import FederationSettings
from hushgrad.federated.trust import resolve_terms

RECORDS = {"protect": "record", "trust": "distributed"}
CLIENTS = {"protect": "client", "trust": "distributed"}
BOTH = pytest.mark.parametrize("level", [RECORDS, CLIENTS], ids=["records", "clients"])
WHOLE = hg.LocalTraining(steps=1)


def projecting(clients, level, **settings):
    """A run in which each example's gradient is the example itself."""
    model, loss = projection(clients[0].shape[1])
    own = {"client_optimizer": sgd(1)} if level is CLIENTS else {}
    settings = {"server_optimizer": sgd(0), "insecure_seed": 0, "clip": 1.0, **own, **level, **settings}
    return model, federation(model, clients, loss, **settings)


def seen(clients, level, **settings):
    model, run = projecting(clients, level, **settings)
    return run, torch.stack([model.weight.grad[0].clone() for _ in run])


def leaving(monkeypatch, clients):
    monkeypatch.setattr(hg.Faults, "drops", lambda self, client, stream: client in clients)


@pytest.fixture
def sums(monkeypatch):
    """The terms and vectors of each secure sum."""
    return play_the_masks(monkeypatch)


def clipped(rows):
    return rows / rows.norm(dim=-1, keepdim=True).clamp_min(1)


def test_without_noise_the_server_gets_the_mean_of_the_clipped_contributions():
    torch.manual_seed(0)
    silos = [torch.randn(size, 37) * torch.rand(size, 1) for size in (5, 30, 12, 2)]
    silos[1][0] = math.nan
    _, steps = seen(silos, RECORDS, noise_multiplier=NOISELESS, local=WHOLE)
    assert torch.allclose(steps, clipped(torch.cat(silos)).nan_to_num().mean(0), atol=1e-5)
    _, steps = seen(silos, CLIENTS, noise_multiplier=NOISELESS)
    assert torch.allclose(steps, clipped(torch.stack([s.mean(0) for s in silos])).nan_to_num().mean(0), atol=1e-5)


@BOTH
def test_the_fewest_honest_survivors_hold_all_the_accounted_noise(level, monkeypatch, sums):
    clients, tolerance = [torch.zeros(4, 5000)] * 10, hg.Tolerance(corrupt=0.25, dropout=0.25)
    settings = {"noise_multiplier": 2.0, "clip": 0.5, "tolerance": tolerance, "local": WHOLE, "rounds": 2}
    divisor = 40 if level is RECORDS else 10
    run, steps = seen(clients, level, **settings)
    noise = run.guarantee.federation.shared_noise
    assert (noise.corrupt, noise.dropouts) == (3, 2)
    assert all(terms.least_honest == noise.honest == 5 for terms, _ in sums)
    assert steps.std() * divisor == pytest.approx(math.sqrt(10 / 5), rel=0.03)
    assert run.terms.central_plan.noise_multiplier == pytest.approx(2 * math.sqrt(10 / 5))
    honest = np.stack([np.sum(vectors[:5], 0) for _, vectors in sums])
    assert honest.std() / noise.threshold == pytest.approx(2, rel=0.03)
    assert abs(np.corrcoef(*honest)[0, 1]) < 0.05
    leaving(monkeypatch, {1, 7})
    assert seen(clients, level, **settings)[1].std() * divisor == pytest.approx(math.sqrt(8 / 5), rel=0.03)
    assert len({terms.round_id for terms, _ in sums}) == 4


@BOTH
def test_a_round_with_too_few_releases_nothing_and_is_charged(level, monkeypatch):
    leaving(monkeypatch, {0, 1})
    model, run = projecting([torch.ones(4, 3)] * 10, level, server_optimizer=sgd(1))
    with pytest.warns(hg.UtilityWarning, match="released nothing"):
        rounds = list(run)
    assert [each.internal["answered"] for each in rounds] == [0, 0, 0]
    assert not model.weight.any()
    assert run.finished
    assert run._simulation.clients._has_budget(0)
    assert not run._simulation.clients._has_budget(2)


def test_every_record_is_sampled_at_the_accounted_rate_whatever_its_silo():
    silos = list(torch.eye(400).split([20, 300, 79, 1, 0]))
    local = hg.LocalTraining(steps=1, batch_size=33)
    run, steps = seen(silos, RECORDS, noise_multiplier=NOISELESS, local=local, rounds=30)
    drawn = (steps * 99).round()
    assert set(drawn.unique().tolist()) == {0, 1}
    assert [site.events[0].sampling.rate for site in run.guarantee.sites] == [99 / 399] * 3
    for part in drawn.split([20, 300, 79, 1], 1)[:3]:
        assert part.mean() == pytest.approx(99 / 399, abs=4 * math.sqrt(0.19 / part.numel()))
    assert not drawn[:, -1].any()
    assert drawn.sum(1).std() > 4


@pytest.mark.parametrize("adjacency", ["zero-out", "replace"])
def test_records_cost_what_central_training_does_and_clients_get_no_amplification(adjacency, tmp_path):
    budget = {"epsilon": 2, "delta": 1e-5, "adjacency": adjacency}
    run = federation(**RECORDS, **budget, local=hg.LocalTraining(steps=1, batch_size=5))
    assert run.noise_multiplier == pytest.approx(hg.calibrate(**budget, sample_rate=0.25, steps=3), rel=2e-3)
    clients = federation(**CLIENTS, **budget, cohort_size=3, rounds=8, participations=2)
    assert clients.noise_multiplier == pytest.approx(hg.calibrate(**budget, sample_rate=1, steps=2), rel=2e-3)
    for each, rounds in ((run, 3), (clients, 4)):
        taken = list(each)
        assert len(taken) == rounds
        each.release(tmp_path, overwrite=True)
        found = hg.Guarantee.read(tmp_path)
        assert found == each.guarantee
        assert 1.99 < found.against_server.epsilon == found.against_readers.epsilon <= 2
        assert taken[-1].spent == pytest.approx(found.epsilon)


def test_the_statement_says_when_a_client_could_remove_its_own_noise():
    usual, trusting = (federation(**RECORDS, tolerance=each) for each in (None, hg.Tolerance(corrupt=0)))
    assert "at most 1 of a round's 6 clients" in " ".join(str(usual.guarantee).split())
    assert "does not hold against a client" not in " ".join(str(usual.guarantee).split())
    assert "does not hold against a client" in " ".join(str(trusting.guarantee).split())


@pytest.mark.parametrize("protect", ["record", "client"])
@pytest.mark.parametrize("multiplier", [NOISELESS, 0.5, 300])
@pytest.mark.parametrize(("clients", "weights"), [(3, 1), (10, 109_386), (32, 1000)])
def test_the_grid_fills_32_bits_and_covers_the_multiplier(protect, multiplier, clients, weights):
    settings = {"protect": protect, "trust": "distributed", "noise_multiplier": multiplier}
    terms = resolve_terms(FederationSettings(**settings), clients, [6000] * clients)
    grid = terms.quantizer(weights)
    assert grid.noise.noise_multiplier >= multiplier
    (group,) = SecureAggregation(terms, grid).groups(range(clients), "any")
    assert group.terms.bits == 32 or grid.noise.threshold == 2**30


@BOTH
def test_a_resumed_run_keeps_its_terms_and_its_counts(level, tmp_path):
    clients = [separable(20) for _ in range(6)]
    run = federation(clients=clients, **level, ledger=hg.Ledger(tmp_path / "all.json", epsilon=20, delta=1e-5))
    next(iter(run))
    run.save(tmp_path / "run.pt")
    again = federation(clients=clients, **level, ledger=tmp_path / "all.json").load(tmp_path / "run.pt")
    assert [each.index for each in again] == [1, 2]
    assert again.guarantee.federation == run.guarantee.federation
    assert hg.Ledger(tmp_path / "all.json").remaining < 20
    other = federation(clients=clients, **level, ledger=tmp_path / "all.json", tolerance=hg.Tolerance(corrupt=0))
    with pytest.raises(hg.SettingError, match="tolerance"):
        other.load(tmp_path / "run.pt")


def test_a_silo_that_cannot_pay_is_a_dropout(tmp_path):
    ledgers = [hg.Ledger(tmp_path / f"{n}.json", epsilon=5 if n else 0.1, delta=1e-5) for n in range(6)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Silo 0 sits", hg.UtilityWarning)
        with pytest.raises(hg.BudgetExceeded, match="no round would release"):
            federation(**RECORDS, epsilon=1, ledger=ledgers)
        run = federation(**RECORDS, epsilon=1, ledger=ledgers, tolerance=hg.Tolerance(dropout=0.2))
        assert [each.internal["answered"] for each in run] == [5, 5, 5]
    assert [hg.Ledger(ledger.path).remaining < ledger.epsilon for ledger in ledgers] == [False] + [True] * 5


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({**CLIENTS, "aggregator": "median"}, "sees only the sum"),
        ({**CLIENTS, "clip": hg.AdaptiveClip()}, "an adaptive clip"),
        ({**CLIENTS, "clip": hg.PerLayerClip(noise="proportional")}, "proportional noise"),
        ({**CLIENTS, "noise": "laplace"}, "trust 'local'"),
        ({**CLIENTS, "adjacency": "add-remove"}, "sees who takes part"),
        ({**CLIENTS, "faults": hg.Faults("scale", clients=1)}, "share of the noise"),
        ({**CLIENTS, "cohort_size": 2}, "fewer than 2"),
        ({**CLIENTS, "tolerance": 0.1}, "Tolerance"),
        ({**CLIENTS, "epsilon": 100}, "does not fit in delta"),
        ({**CLIENTS, "noise_multiplier": 1e8}, "so coarse"),
        ({**CLIENTS, "trust": "local", "tolerance": hg.Tolerance()}, "tolerance is for"),
        ({**RECORDS, "epsilon": [1] * 6}, "a budget for each silo"),
        ({**RECORDS, "local": hg.LocalTraining(steps=2)}, "several local steps"),
        ({**RECORDS, "local": hg.LocalTraining(batch_size=5)}, "local epoch"),
        ({**RECORDS, "cohort_size": 5}, "cohort_size"),
        ({**RECORDS, "participations": 1}, "participations"),
        ({**RECORDS, "weight_cap": 5}, "weight_cap"),
        ({**RECORDS, "client_optimizer": sgd(0.1)}, "takes no step"),
    ],
)
def test_what_shared_noise_does_not_cover_is_refused_by_name(settings, reason):
    with pytest.raises(hg.SettingError, match=reason):
        federation(**settings)


def test_a_plan_shows_what_sharing_the_noise_gains_and_a_study_is_refused():
    numbers = {"parameters": 10_000, "clients": 10, "dataset_size": 60_000, "protect": "record", "epsilon": 3}
    local, shared = hg.plan(**numbers, trust=["local", "distributed"], tolerate_corrupt=0.2).outlooks
    assert shared.signal / local.signal == pytest.approx(math.sqrt(7), rel=0.01)
    assert shared.epsilon == pytest.approx(3, rel=2e-3)
    hopeless = hg.plan(parameters=10**6, clients=30, dataset_size=9000, epsilon=0.1, **CLIENTS)
    assert hopeless.verdict == "hopeless"
    assert hopeless.changes
    with pytest.raises(hg.SettingError, match="cannot run trust 'distributed'"):
        hg.study(plane(), clients=4, epsilon=1, **RECORDS)


def test_the_conditions_on_collusion_follow_the_weights_into_a_later_run(tmp_path):
    first = federation(**RECORDS, epsilon=1, tolerance=hg.Tolerance(corrupt=0)).fit(progress=False)
    assert first.guarantee.against_readers.trust == first.guarantee.trust
    first.release(tmp_path / "first")
    later = federation(protect="record", trust="local", epsilon=1, init_from=tmp_path / "first")
    later.release(tmp_path / "later")
    report = (tmp_path / "later/release/report.html").read_text()
    for opening in (str(later.guarantee).partition("\n\n")[0], report.partition("<pre")[0]):
        assert "does not hold against a client" in " ".join(opening.split())


@pytest.mark.parametrize("budget", [60, 1000])
def test_a_huge_budget_admits_ordinary_runs_at_about_the_price_of_their_noise(budget, tmp_path):
    ledgers = [hg.Ledger(tmp_path / f"{name}.json", epsilon=budget, delta=1e-5) for name in ("shared", "own")]
    for _ in range(2):
        run = federation(**CLIENTS, epsilon=3, ledger=ledgers[0]).fit(progress=False)
        federation(protect="client", trust="local", noise_multiplier=run.noise_multiplier, ledger=ledgers[1]).fit(
            progress=False
        )
    shared, own = (ledger.entries[-1].divergences[0] for ledger in ledgers)
    assert own < shared < own + 1e-5 * budget


def test_where_a_sums_failure_does_not_fit_a_huge_budget_the_epsilon_on_offer_does(tmp_path):
    ledger = hg.Ledger(tmp_path / "ledger.json", epsilon=200, delta=1e-5)
    federation(**CLIENTS, epsilon=3, ledger=ledger).fit(progress=False)
    with pytest.raises(hg.BudgetExceeded, match="At most about epsilon") as refusal:
        federation(**CLIENTS, epsilon=40, ledger=ledger).fit(progress=False)
    offered = float(str(refusal.value).split("about epsilon ")[1].split()[0])
    assert offered > 10
    federation(**CLIENTS, epsilon=offered, ledger=ledger).fit(progress=False)
