"""Judging a rare outcome or a regression by something other than accuracy."""

import warnings
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.metrics import brier_score_loss, r2_score, roc_auc_score

import hushgrad as hg
from hushgrad.analysis.experiments.estimates import over_units
from hushgrad.analysis.experiments.measures import AUC, R2
from hushgrad.evaluation.exact import Scores
from hushgrad.evaluation.metrics import bounded_loss
from hushgrad.tables.models import metrics_for
from hushgrad.tables.schema import Target
from hushgrad.tasks import Settings
from hushgrad.tasks.pipeline import prepare

QUICK = {"epsilon": 8, "steps": 12, "seeds": 2, "compare": [], "tune": False, "progress": False}


def table(target, rows=3000, **options):
    random = np.random.default_rng(0)
    x = random.normal(size=rows)
    number = x + random.normal(size=rows) / 2
    columns = {
        "x": x,
        "site": np.where(np.arange(rows) < 12, "small", random.choice(["a", "b"], rows)),
        "y": np.where(number > 1.8, "yes", "no") if target == "rare" else [None, *number[1:].tolist()],
    }
    frame = pl.DataFrame(columns)
    return hg.open_table(frame, test=frame, target="y", unit="row", drop=["site"], insecure_seed=0, **options)


def sample(random, measure, size=1000):
    hidden = random.normal(size=size)
    truth = hidden + random.normal(size=size)
    if measure is R2:
        return Scores(np.zeros(size), targets=truth, predictions=hidden), r2_score(truth, hidden)
    labels, margins = (truth > 2) * 1, hidden.round(1)
    scores = Scores(np.zeros(size), labels=labels, log_probabilities=np.stack([-margins, margins], 1))
    return scores, roc_auc_score(labels, margins)


@pytest.mark.parametrize("measure", [AUC, R2])
def test_a_measure_is_scikit_learns_and_its_interval_has_the_spread_of_other_samples(measure):
    random = np.random.default_rng(0)
    samples, references = zip(*(sample(random, measure) for _ in range(150)), strict=True)
    found = [over_units(measure.signed_values(scores), np.arange(1000)) for scores in samples]
    assert [each.value for each in found] == pytest.approx(references)
    assert np.mean([each.high - each.value for each in found]) == pytest.approx(1.96 * np.std(references), rel=0.15)


def test_the_metric_of_a_rare_outcome_is_the_brier_score_of_balanced_classes():
    metric = metrics_for(Target(name="y", classes=("no", "yes"), shares=(0.95, 0.05)))["metric"]
    labels, prior = (torch.arange(200) < 10).long(), torch.tensor([0.95, 0.05]).log()
    evidence = torch.randn(200, 2, generator=torch.Generator().manual_seed(0))
    expected = brier_score_loss(labels, evidence.softmax(1)[:, 1], sample_weight=np.where(labels, 19, 1))
    assert metric.function(torch.nn.Identity(), (evidence + prior, labels)).mean().item() == pytest.approx(expected)
    useless = metric.function(torch.nn.Identity(), (prior.expand(200, 2), labels))
    assert useless.mean().item() == pytest.approx(metric.baseline) == 0.25
    worst = metric.function(torch.nn.Identity(), (torch.tensor([[99.0, 0]] * 2), torch.tensor([1, -100])))
    assert worst.tolist() == pytest.approx([metric.high, 0])


def test_common_outcomes_are_still_judged_by_accuracy():
    assert metrics_for(Target(name="y", classes=("no", "yes"), shares=(0.7, 0.3))) == {}


def test_a_study_of_a_rare_outcome_leads_with_auc_and_names_the_clipped_class():
    study = hg.study(table("rare"), **QUICK)
    assert study.arms["private"].auc.low > 0.85
    assert "reaches AUC 0.9" in study.to_dict()["finding"][0]
    assert 'with the class "yes"' in " ".join(study.to_dict()["finding"])
    assert "Who is clipped" in study.page().to_html()


def test_a_group_without_enough_of_the_rare_outcome_has_no_auc():
    study = hg.study(table("rare", group="site"), **QUICK)
    assert {group.name: group.lost.total is None for group in study.groups} == {"a": False, "b": False, "small": True}
    assert "small" in str(study)


def test_a_study_of_a_regression_leads_with_r2_of_the_rows_that_have_a_target():
    study = hg.study(table("number", model="linear"), **QUICK)
    assert study.arms["ordinary"].r2.value == pytest.approx(0.8, abs=0.1)
    assert study.protocol.scored_examples + study.protocol.validation_examples == 2999
    assert "reaches R² 0." in repr(study)


def test_a_search_prefers_a_model_that_finds_the_rare_outcome_to_one_that_learned_nothing():
    space = {"learning_rate": [1e-6, 1], "epochs": 2}
    found = hg.tune(table("rare"), space, epsilon=8, public=True, progress=False, insecure_seed=0)
    assert found.trials[0]["score"] == pytest.approx(0.25, abs=0.04)
    assert found.best["learning_rate"] == 1
    assert found.score < 0.2
    assert "balanced Brier score" in str(found)


def test_a_search_by_the_loss_takes_the_loss_that_preprocessing_chose():
    task, space = table("number"), {"learning_rate": [1e-6, 1], "epochs": 1}
    found = hg.tune(task, space, epsilon=8, public=True, metric=bounded_loss(task.loss, 2), progress=False)
    assert (found.metric_name, found.best["learning_rate"]) == ("loss", 1)


def test_validation_warns_of_noise_that_is_small_only_beside_the_metrics_range():
    x, y = torch.randn(2000, 2), torch.arange(2000) % 2
    metric = hg.Metric(_sure, high=10, lower_is_better=True, baseline=0.25)
    task = hg.Task(_linear, torch.optim.SGD, (x[:1000], y[:1000]), _sure, (x[1000:], y[1000:]), metric=metric)
    settings = Settings(epsilon=3, steps=10, validate=True, learning_rate=10)
    with pytest.warns(hg.UtilityWarning, match="all that learning can gain"):
        prepare(task, settings)
    with warnings.catch_warnings(action="error"):
        prepare(replace(task, metric=replace(metric, baseline=None)), settings)


@pytest.mark.parametrize(("measure", "width"), [("r2", 2), ("auc", 1)])
def test_a_measure_that_the_model_cannot_give_is_refused(measure, width):
    data = torch.randn(100, 2), torch.zeros(100)
    task = hg.Task(lambda: torch.nn.Linear(2, width), torch.optim.SGD, data, _sure, measure=measure)
    with pytest.raises(hg.HushgradError, match=f"The measure '{measure}' needs"):
        hg.study(task, **QUICK)


def _linear():
    return torch.nn.Linear(2, 2)


def _sure(model, batch):
    return model(batch[0]).square().mean(1)
