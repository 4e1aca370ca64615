"""A simulated federation preprocesses and calibrates under its own trust model, and pays for both."""

import json
import math
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from learning import Vocabulary, learning_task
from scipy.optimize import brentq
from scipy.special import expit, logit, ndtr
from sklearn.linear_model import LogisticRegression

import hushgrad as hg
from hushgrad.federated.fedavg import FedAvg
from hushgrad.tasks.federation import FederatedSettings, SimulatedFederation

SILOS = {"protect": "record", "clients": 3, "rounds": 3, "epsilon": 4}
TRUSTS = {
    "local silos": {**SILOS, "trust": "local"},
    "distributed silos": {**SILOS, "trust": "distributed"},
    "central clients": {"protect": "client", "trust": "central", "clients": 600, "rounds": 2, "epsilon": 8},
}


def train(task, out, **settings):
    return hg.train(task, out, progress=False, force=True, **settings)


def described(out):
    return json.loads((out / "release" / "model.json").read_text())


@pytest.mark.parametrize("name", TRUSTS)
def test_the_release_holds_what_was_learned_and_its_epsilon_covers_it(tmp_path, name):
    settings = TRUSTS[name]
    train(learning_task(3000), tmp_path, insecure_seed=0, **settings)
    guarantee = hg.Guarantee.read(tmp_path)
    assert [event.purpose for event in guarantee.events] == ["training", "preprocessing", "finishing"]
    assert 0.99 * settings["epsilon"] < guarantee.epsilon <= settings["epsilon"]
    assert described(tmp_path)["words"] == ["w0", "w1", "w2"]
    units = 3000 if settings["protect"] == "record" else settings["clients"]
    assert sum(described(tmp_path)["decisions"]) == pytest.approx(units, rel=0.05)


@pytest.mark.parametrize(
    ("protect", "trust", "sites_per_person", "shift_per_site"),
    [
        ("record", "local", 1, 1),
        ("record", "local", 2, math.sqrt(2)),
        ("record", "distributed", 1, 1),
        ("record", "distributed", 2, 2),
        ("client", "local", 2, math.sqrt(2)),
        ("client", "distributed", 1, 1),
        ("client", "central", 2, 2),
    ],
)
def test_without_sampling_the_run_costs_what_one_gaussian_does(protect, trust, sites_per_person, shift_per_site):
    settings = FederatedSettings(
        protect=protect,
        trust=trust,
        clients=3,
        partition="equal",
        epsilon=2,
        rounds=4,
        batch_size=1200,
        sites_per_person=sites_per_person,
    )
    guarantee = SimulatedFederation(learning_task(), settings).planned_guarantee()
    shift = shift_per_site * math.sqrt(sum(each.steps / each.noise.noise_multiplier**2 for each in guarantee.events))
    delta = guarantee.delta - sites_per_person * sum(each.failure for each in guarantee.events)

    def excess(epsilon):
        return ndtr(shift / 2 - epsilon / shift) - math.exp(epsilon) * ndtr(-shift / 2 - epsilon / shift) - delta

    assert (delta < guarantee.delta) == (protect == "record")
    assert 1.99 < brentq(excess, 0, 10, xtol=1e-12) - 1e-12 <= guarantee.epsilon <= 2
    assert guarantee.epsilon == pytest.approx(brentq(excess, 0, 10), rel=1e-3)


def test_each_silo_s_queries_fit_its_own_epsilon():
    settings = FederatedSettings(**{**TRUSTS["local silos"], "epsilon": [1, 2, 4]})
    guarantee = SimulatedFederation(learning_task(), settings).planned_guarantee()
    costs = np.array([guarantee.at_site(site.name).epsilon for site in guarantee.sites]) / [1, 2, 4]
    assert ((costs > 0.9) & (costs <= 1)).all()


@pytest.mark.parametrize("composition", ["sum", "renyi"])
def test_a_stopped_run_resumes_with_one_charge_and_asks_nothing_again(tmp_path, monkeypatch, composition):
    task = learning_task()
    ledger = hg.Ledger(tmp_path / "ledger.json", epsilon=20, delta=1e-4, composition=composition)
    settings = {**TRUSTS["distributed silos"], "ledger": ledger}
    with monkeypatch.context() as patch:
        patch.setattr(FedAvg, "start", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(task, tmp_path / "run", **settings)
    (staged,) = ledger.entries
    assert [event["purpose"] for event in staged.events] == ["preprocessing"]
    assert train(task, tmp_path / "run", resume=True, **settings).state == "trained"
    (entry,) = ledger.entries
    assert staged.epsilon < 2.5 < 3.98 < entry.epsilon <= 4
    assert (len(task.preprocessing.asked), len(task.finishing.asked)) == (1, 1)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"epsilon": 30}, "ledger"),
        ({"moving_average": 2}, "moving_average"),
        ({"aggregator": "median"}, "median"),
        ({"faulty": 1}, "sign-flip"),
    ],
)
def test_a_refusal_on_public_grounds_comes_before_any_query(tmp_path, changes, cause):
    task = learning_task()
    ledger = hg.Ledger(tmp_path / "ledger.json", epsilon=20, delta=1e-5)
    with pytest.raises(hg.HushgradError, match=cause):
        train(task, tmp_path / "run", ledger=ledger, **{**TRUSTS["distributed silos"], **changes})
    assert (task.preprocessing.asked, ledger.entries) == ([], ())


def test_a_failure_after_the_queries_is_charged_for_them(tmp_path):
    class Failing(Vocabulary):
        def apply(self, task, learned):
            raise hg.DataError("No word stands out.")

    ledger = hg.Ledger(tmp_path / "ledger.json", epsilon=20, delta=1e-4, composition="sum")
    with pytest.raises(hg.DataError, match="the ledger was charged"):
        train(learning_task(vocabulary=Failing), tmp_path / "run", ledger=ledger, **TRUSTS["local silos"])
    assert 1 < ledger.spent < 2.5


def test_a_run_that_was_charged_for_no_queries_resumes_without_any(tmp_path, monkeypatch):
    task = learning_task()
    plain = task.preprocessing.apply(replace(task, preprocessing=None), {"words": ["w1"], "mean": task.data[1][0]})
    with monkeypatch.context() as patch:
        patch.setattr(FedAvg, "_round", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(replace(plain, finishing=None), tmp_path, **TRUSTS["local silos"])
    outcome = train(plain, tmp_path, resume=True, **TRUSTS["local silos"])
    assert ([event.purpose for event in outcome.guarantee.events], task.finishing.asked) == (["training"], [])


def patients(count, seed):
    random = np.random.default_rng(seed)
    age = random.normal(60, 12, count)
    ward = random.choice(["heart", "lung", "skin"], count)
    died = random.random(count) < expit((age - 75) / 8 + (ward == "heart"))
    return pl.DataFrame({"age": age.round(), "ward": ward, "died": np.where(died, "yes", "no")})


def test_a_raw_table_gives_calibrated_probabilities(tmp_path):
    test = patients(10_000, 1)
    task = hg.open_table(patients(6000, 0), target="died", unit="row", holdout=0)
    settings = {"protect": "record", "trust": "distributed", "clients": 3, "partition": "dirichlet:5"}
    train(task, tmp_path, epsilon=2, rounds=20, insecure_seed=0, **settings)
    risk = hg.load(tmp_path).predict_proba(test)[:, 1]
    died = (test["died"] == "yes").to_numpy()
    assert risk.mean() == pytest.approx(died.mean(), abs=0.02)
    assert 0.85 < LogisticRegression(C=1e6).fit(logit(risk)[:, None], died).coef_.item() < 1.18
