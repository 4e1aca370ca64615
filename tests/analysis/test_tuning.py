import json
import math
import random
import signal
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from runs import classification_loss, separable
from torch import nn

import hushgrad as hg
from hushgrad.accounting import Search
from hushgrad.analysis.tuning.private import PrivateSearch
from hushgrad.analysis.tuning.trials import Trials
from hushgrad.tasks import Settings
from hushgrad.training.release import read_weights

pytestmark = pytest.mark.filterwarnings("ignore:This run looks")

RATES = {"learning_rate": [1e-6, 1.0]}


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.5)


def toy(model=lambda: nn.Linear(4, 2), optimizer=sgd, loss=classification_loss, data=None, **settings):
    settings = {"recipe": hg.Recipe(epochs=4, batch_size=500), "test": separable(500), **settings}
    return hg.Task(model, optimizer, data or separable(1000), loss, **settings)


def tune(task=None, space=RATES, **settings):
    return hg.tune(task or toy(), space, **{"epsilon": 4, "progress": False, **settings})


@pytest.fixture
def count(monkeypatch):
    """Fixes the number of trials."""
    return lambda trials: monkeypatch.setattr(Search, "trials", lambda self, uniform: trials)


def test_the_best_trial_is_released_as_a_run_whose_guarantee_is_the_searchs(count, tmp_path):
    count(12)
    task = toy(description={"name": "toy"})
    result = tune(task, insecure_seed=0)
    assert result.best == {"learning_rate": 1}
    assert result.score == max(trial["score"] for trial in result.internal["trials"])
    accuracy = (result.model(task.data[0]).argmax(1) == task.data[1]).float().mean().item()
    assert accuracy > 0.9
    assert 0 < abs(result.score - accuracy) < 0.03

    result.release(tmp_path)
    weights, guarantee = read_weights(tmp_path)
    assert guarantee == result.guarantee
    assert torch.equal(weights["weight"], result.model.weight)
    assert 3.9 < guarantee.epsilon <= 4
    assert [event.purpose for event in guarantee.events] == ["training", "scoring"]
    assert result.trial_epsilon < 2.5
    assert json.loads((tmp_path / "release" / "model.json").read_text())["name"] == "toy"
    assert len(json.loads((tmp_path / "internal" / "trials.json").read_text())["trials"]) == 12


def test_every_trial_spends_what_a_candidate_was_charged_for(count, monkeypatch):
    count(10)
    trials, run = [], Trials.run
    monkeypatch.setattr(Trials, "run", lambda *arguments: trials.append(run(*arguments)) or trials[-1])
    result = tune(space={"epochs": [1, 2], "batch_size": [500, 1000], "clip": [0.5, 1]}, insecure_seed=0)
    assert len({trial.guarantee.events[0].noise for trial in trials}) > 2
    for trial in trials:
        training = trial.guarantee.events[0]
        assert result.guarantee.search.includes(trial.guarantee.events)
        assert training.steps == trial.choice["epochs"] * 1000 / trial.choice["batch_size"]
        assert training.query.bound == trial.choice["clip"]


def test_the_number_of_trials_is_geometric_and_each_draws_its_settings_alone():
    search = PrivateSearch(toy(), {"learning_rate": [1, 2, 3]}, Settings(epsilon=4), 4, None)
    draws = []
    for _ in range(4000):
        torch.default_generator.manual_seed(0)
        draws.append(tuple(search._selection.draw_trials(None)))
    lengths, pairs = Counter(map(len, draws)), Counter(draw[:2] for draw in draws if len(draw) > 1)
    assert [lengths[k] / 4000 for k in (1, 2, 3, 4)] == pytest.approx([0.25 * 0.75**k for k in range(4)], abs=0.04)
    assert np.mean(list(map(len, draws))) == pytest.approx(4, abs=0.35)
    assert [pairs[a, b] / pairs.total() for a in range(3) for b in range(3)] == pytest.approx([1 / 9] * 9, abs=0.035)


def test_nothing_but_the_internal_folder_tells_how_many_trials_ran(count, capsys, recwarn, tmp_path):
    def noisy_model():
        random.random(), np.random.random()
        return nn.Linear(4, 2)

    def observed(trials):
        count(trials)
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        result = tune(toy(noisy_model), {"learning_rate": [1e-9, 1e-8]}, progress=True)
        result.release(tmp_path, overwrite=True)
        shared = "".join(file.read_text(errors="replace") for file in (tmp_path / "release").iterdir())
        for loser in result.internal["trials"]:
            assert loser["score"] == result.score or str(loser["score"]) not in shared + repr(result.to_dict())
        warned = len(recwarn)
        recwarn.clear()
        draws = torch.rand(1).item(), random.random(), np.random.random()
        return (capsys.readouterr(), warned, draws, list(result.to_dict())), result.model.weight

    (one, first), (_, again), (five, _) = observed(1), observed(1), observed(5)
    assert one == five
    # Nor do the winner's initial weights follow the global seed, which would give away its place.
    assert not torch.allclose(first, again, atol=0.01)


def test_trials_that_fail_or_diverge_rank_last(count):
    class Fragile(torch.optim.SGD):
        def step(self):
            group = self.param_groups[0]
            if group["lr"] == 2:
                raise RuntimeError("a private detail")
            super().step()
            if group["lr"] == 3:
                group["params"][0].data.fill_(math.nan)

    count(12)
    task = toy(optimizer=lambda parameters: Fragile(parameters, 1))
    result = tune(task, {"learning_rate": [1, 2, 3]}, insecure_seed=1)
    assert {t["failure"] for t in result.internal["trials"]} == {None, "diverged", "RuntimeError: a private detail"}
    assert result.best == {"learning_rate": 1}
    assert "private detail" not in str(result) + json.dumps(result.to_dict())
    assert "diverged" in str(tune(task, {"learning_rate": [2, 3]}, insecure_seed=1))
    with pytest.raises(hg.ModelError, match=r"raised RuntimeError\. Any charge stands"):
        tune(task, {"learning_rate": 2, "clip": [1, 2]})


def test_the_ledger_is_charged_once_and_before_the_first_trial(count, tmp_path, monkeypatch):
    count(3)
    ledger = hg.Ledger(tmp_path / "ledger.json", epsilon=6, delta=1e-4, adjacency="replace", composition="sum")
    seen, run = [], Trials.run
    monkeypatch.setattr(Trials, "run", lambda *arguments: seen.append(ledger.spent) or run(*arguments))
    result = tune(ledger=ledger)
    assert seen == pytest.approx([result.guarantee.epsilon] * 3, abs=1e-3)
    assert result.guarantee.adjacency == "replace"
    ledger.charge(result.guarantee)
    assert len(ledger.entries) == 1
    with pytest.raises(hg.BudgetExceeded):
        tune(ledger=ledger)
    assert len(seen) == 3


def test_an_interrupted_search_gives_nothing_and_refunds_nothing(count, tmp_path):
    count(5)
    ledger, steps = hg.Ledger(tmp_path / "ledger.json", epsilon=6, delta=1e-4), []

    def interrupting(parameters):
        optimizer = sgd(parameters)
        optimizer.register_step_post_hook(
            lambda *_: steps.append(len(steps) == 12 and signal.raise_signal(signal.SIGINT))
        )
        return optimizer

    with pytest.raises(KeyboardInterrupt):
        tune(toy(optimizer=interrupting), ledger=ledger)
    assert (len(steps), len(ledger.entries)) == (13, 1)


def test_a_regression_over_people_is_scored_by_its_loss(count):
    def squared_error(model, batch):
        return F.mse_loss(model(batch["x"])[:, 0], batch["x"][:, 0], reduction="none")

    count(8)
    data = {"x": torch.randn(3000, 4), "patient": torch.arange(3000) // 3}
    task = toy(lambda: nn.Linear(4, 1), loss=squared_error, data=data, test=None, units="patient")
    result = tune(task, {"learning_rate": [1e-6, 0.3]}, insecure_seed=0)
    assert (result.best, result.metric_name, result.guarantee.unit) == ({"learning_rate": 0.3}, "loss", "patient")
    assert result.score == min(trial["score"] for trial in result.internal["trials"])


def test_a_declared_size_keeps_the_true_one_out_of_the_guarantee(count):
    count(1)
    guarantees = [tune(toy(data=separable(size)), dataset_size=1000).guarantee for size in (900, 1100)]
    assert guarantees[0].events == guarantees[1].events
    assert guarantees[0].search == guarantees[1].search


def test_public_data_gets_the_whole_grid_and_exact_test_scores(tmp_path):
    task = toy()
    result = tune(task, {**RATES, "epochs": [1, 4]}, public=True, insecure_seed=0)
    assert sorted(tuple(t["settings"].values()) for t in result.trials) == [(1e-6, 1), (1e-6, 4), (1, 1), (1, 4)]
    assert result.score == pytest.approx((result.model(task.test[0]).argmax(1) == task.test[1]).float().mean().item())
    assert result.guarantee is None
    assert "--epsilon 4 --learning-rate 1 --epochs" in result.command
    result.save_html(tmp_path / "tuning.html")
    with pytest.raises(hg.SettingError, match="no guarantee to release"):
        result.release(tmp_path)


def test_public_trials_have_the_noise_of_a_whole_run_and_do_not_repeat(monkeypatch):
    trials, run = [], Trials.run
    monkeypatch.setattr(Trials, "run", lambda *arguments: trials.append(run(*arguments)) or trials[-1])
    result = tune(space=None, public=True, trials=6)
    assert result.space == {"learning_rate": (0.05, 0.15, 0.5, 1.5, 5), "epochs": (2, 4, 8)}
    assert len({tuple(trial.choice.values()) for trial in trials}) == 6
    assert [trial.guarantee.epsilon for trial in trials] == pytest.approx([4] * 6, rel=0.01)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"space": {"lr": [1, 2]}}, "one of 'learning_rate'"),
        ({"space": [1, 2]}, "must map settings"),
        ({"space": {"learning_rate": [1, 1.0]}}, "or just train"),
        ({"space": {"learning_rate": [1, math.nan]}}, "each learning_rate"),
        ({"space": {"batch_size": [100, 2000]}}, "batch_size must be at most"),
        ({"space": {"learning_rate": np.arange(1, 40), "clip": range(1, 40)}}, "List fewer"),
        ({"space": {"epochs": range(1, 66)}}, "pairs of batch size and epochs"),
        ({"trials": 1}, "a mean above 1"),
        ({"metric": lambda model, batch: batch[0]}, "one figure per example"),
        ({"public": True}, "Leave out the ledger"),
        ({"public": "no"}, "True or False"),
        ({"task": "example:adult"}, "must be an hg.Task"),
        ({"task": toy(lambda shared=nn.Linear(4, 2): nn.Sequential(shared))}, "same weights"),  # noqa: B008
    ],
)
def test_mistakes_are_refused_before_anything_is_charged(settings, message, tmp_path):
    ledger = hg.Ledger(tmp_path / "ledger.json", epsilon=6, delta=1e-4)
    with pytest.raises(hg.HushgradError, match=message):
        tune(**settings, ledger=ledger)
    assert not ledger.entries


def test_the_score_does_not_follow_a_declared_size(count):
    count(3)
    assert tune(space={"learning_rate": [1.0, 2.0]}, dataset_size=2500, epsilon=20, insecure_seed=0).score > 0.85


def test_a_search_that_is_paid_for_survives_test_data_that_fails_at_the_end(count, monkeypatch):
    count(1)
    outcomes = iter([{}])
    monkeypatch.setattr("hushgrad.tasks.isolated_evaluation.evaluate", lambda *_: next(outcomes))
    with pytest.warns(hg.UtilityWarning, match="cannot be scored"):
        assert tune().internal["test"] is None
