import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from runs import classification_loss
from scipy.stats import binomtest, mannwhitneyu, norm
from torch import nn

import hushgrad as hg
from hushgrad.evaluation.estimates import NoisedValue, mean_estimate
from hushgrad.evaluation.metric_vector import MetricVector
from hushgrad.evaluation.metrics import Metric, accuracy, bounded_loss

NO_NOISE = 1e5


def scored(count=400, classes=2):
    """Examples that are their own class scores."""
    labels = torch.randint(classes, (count,))
    return torch.randn(count, classes) + F.one_hot(labels, classes), labels


def evaluate(data, epsilon=NO_NOISE, **settings):
    return hg.evaluate(nn.Identity(), data, epsilon=epsilon, **settings)


def test_with_little_noise_the_figures_are_the_exact_ones():
    x, y = scored()
    site = np.array(["north", "south", "secret"])[np.arange(400) % 3]
    result = evaluate((x, y), loss=classification_loss, groups=site, group_names=["south", "north"])
    right, losses = (x.argmax(1) == y).double(), F.cross_entropy(x, y, reduction="none").clamp(max=5)
    for estimates, rows in [(result.overall, slice(None)), *((e, site == name) for name, e in result.groups.items())]:
        assert estimates["accuracy"].value == pytest.approx(right[rows].mean().item(), abs=1e-3)
        assert estimates["loss"].value == pytest.approx(losses[rows].mean().item(), abs=2e-3)
        assert estimates["units"].value == pytest.approx(len(right[rows]), abs=0.1)
    margins = x[:, 1] - x[:, 0]
    auc = mannwhitneyu(margins[y == 1], margins[y == 0]).statistic / (y.sum() * (1 - y).sum()).item()
    assert result.overall["auc"].value == pytest.approx(auc, abs=5e-3)
    assert "secret" not in json.dumps(result.to_dict()) + result.page().to_html()


def test_class_names_alone_break_the_result_down_by_class():
    x, y = scored(classes=3)
    result = evaluate((x, y), group_names=["a", "b", "c"])
    recalls = [(x[y == label].argmax(1) == label).double().mean().item() for label in range(3)]
    assert [row["accuracy"].value for row in result.groups.values()] == pytest.approx(recalls, abs=1e-3)
    assert "auc" not in result.overall


def test_a_person_counts_once_however_many_examples_are_theirs():
    data = {"hit": torch.cat([torch.ones(1000), torch.zeros(9)]), "patient": torch.arange(-999, 10).clamp(min=0)}
    result = evaluate(data, metrics={"hit": lambda model, batch: batch["hit"]}, units="patient")
    assert result.overall["hit"].value == pytest.approx(0.1, abs=2e-3)
    assert (result.guarantee.unit, result.guarantee.dataset_size) == ("patient", 10)


def test_broken_outputs_count_as_the_worst():
    x, y = scored()
    overall = evaluate((x * math.nan, y), loss=classification_loss).overall
    assert [overall[name].value for name in ("accuracy", "loss", "auc")] == pytest.approx([0, 5, 0], abs=0.01)


@pytest.mark.parametrize("score", [0.3, -1e30, math.inf, math.nan])
@pytest.mark.parametrize("label", [0, 1])
@pytest.mark.parametrize("by_class", [False, True])
def test_no_example_needs_clipping_so_no_figure_is_biased(score, label, by_class):
    metrics = {"accuracy": accuracy(), "loss": bounded_loss(classification_loss)}
    layout = MetricVector(metrics=metrics, groups=2, by_class=by_class, size=None, bins=8, scores=None)
    vector = layout.vector(nn.Identity(), (torch.tensor([[0, score]]), torch.tensor([label])), torch.tensor([0]))
    assert vector.shape == (layout.length,)
    assert 0.86 < vector.norm() <= 1 + 1e-6


@pytest.mark.parametrize("adjacency", ["zero-out", "replace"])
def test_the_spread_of_the_figures_is_that_of_a_gaussian_mechanism_at_epsilon(adjacency):
    names = range(1000)
    result = evaluate(scored(4, 3), 1, delta=1e-5, groups=[-1] * 4, group_names=names, adjacency=adjacency)
    # Empty groups show pure noise, cut off at zero. A count shares its vector with the accuracy.
    spread = math.sqrt(2 * np.mean([row["units"].value ** 2 for row in result.groups.values()]))
    multiplier = result.guarantee.events[0].noise.noise_multiplier
    assert spread == pytest.approx(multiplier * math.sqrt(2), rel=0.2)
    shift = (2 if adjacency == "replace" else 1) / multiplier
    assert norm.cdf(shift / 2 - 1 / shift) - math.e * norm.cdf(-shift / 2 - 1 / shift) == pytest.approx(1e-5, rel=0.03)
    assert sum(row["accuracy"].value is not None for row in result.groups.values()) < 15


def test_a_declared_size_keeps_the_true_one_private():
    results = [evaluate(scored(count), 1, dataset_size=500) for count in (400, 400, 431)]
    assert len({result.overall["units"].value for result in results} | {400, 431}) == 5
    assert len({result.guarantee.events for result in results}) == 1
    assert (results[0].guarantee.adjacency, results[0].guarantee.dataset_size) == ("add-remove", 500)


def test_each_evaluation_is_charged_and_one_too_many_is_refused(tmp_path):
    ledger, data = hg.Ledger(tmp_path / "ledger.json", epsilon=2.5, delta=1e-4, composition="sum"), scored()
    first, _ = evaluate(data, 1, ledger=ledger), evaluate(data, 1, ledger=ledger.path)
    with pytest.raises(hg.BudgetExceeded):
        evaluate(data, 1, ledger=ledger)
    assert ledger.spent == pytest.approx(2, abs=0.01)
    assert hg.Guarantee.from_dict(first.to_dict()["guarantee"]) == first.guarantee


def test_data_that_cannot_be_scored_costs_nothing(tmp_path):
    ledger, (x, y) = hg.Ledger(tmp_path / "ledger.json", epsilon=2, delta=1e-4), scored(20)
    y[-1] = 9
    with pytest.raises(IndexError), pytest.warns(hg.SlowPathWarning):
        evaluate((x, y), 1, loss=classification_loss, ledger=ledger)
    assert not ledger.entries


def test_only_a_seed_repeats_the_noise_and_it_voids_the_guarantee():
    data = scored()
    assert evaluate(data, 1).overall != evaluate(data, 1).overall
    first, second = evaluate(data, 1, insecure_seed=3), evaluate(data, 1, insecure_seed=3)
    assert first.overall == second.overall
    assert first.to_dict()["internal"] == ["overall", "groups", "calibration"]
    assert "VOID" in str(first)


def test_group_names_stay_text_and_are_listed_as_public(tmp_path):
    names = ["<script>x</script>", "\x1b[2J"]
    result = evaluate(scored(), groups=names * 200, group_names=names)
    result.save_html(tmp_path / "result.html")
    assert "<script>" not in (tmp_path / "result.html").read_text()
    assert "\x1b" not in str(result)
    assert names[0] in " ".join(result.guarantee.public)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"groups": [0] * 400}, "Declare those to report"),
        ({"groups": [0] * 400, "group_names": "ab"}, "list of names"),
        ({"groups": [0] * 400, "group_names": [1, "1"]}, "different names"),
        ({"groups": [0] * 3, "group_names": [0]}, "each of the 400 examples"),
        ({"group_names": ["a", "b", "c"]}, "scores 2 classes"),
        ({"metrics": {"loss": lambda model, batch: -classification_loss(model, batch)}}, "Declare its range"),
        ({"metrics": {"scores": lambda model, batch: batch[0]}}, "one figure per example"),
        ({"metrics": [accuracy()]}, "map names to metrics"),
        ({"metrics": {"units": accuracy()}}, "none named 'units'"),
        ({"metrics": {}}, "nothing to report"),
        ({"scores": lambda model, batch: batch[0]}, "scores must return"),
        ({"delta": 0.01}, "below 1/N"),
        ({"epsilon": None}, "epsilon must be"),
    ],
)
def test_mistakes_are_refused_with_a_remedy(settings, message):
    with pytest.raises(hg.HushgradError, match=message):
        evaluate(scored(), **settings)


@pytest.mark.parametrize("ends", [{"high": 0}, {"low": -math.inf}, {"high": math.nan}])
def test_a_metric_needs_a_finite_range(ends):
    with pytest.raises(hg.SettingError, match="finite number"):
        Metric(classification_loss, **ends)


def test_three_examples_give_no_estimate():
    result = evaluate(scored(3), 0.001, insecure_seed=0)
    assert result.overall["accuracy"] == result.overall["auc"] == (None, 0, 1)
    assert "hides every figure" in str(result)


def test_without_noise_the_interval_is_wilsons():
    _, low, high = mean_estimate(NoisedValue(2 * 37 - 50, 0), NoisedValue(50, 0))
    assert ((low + 1) / 2, (high + 1) / 2) == pytest.approx(binomtest(37, 50).proportion_ci(method="wilson"))


@pytest.mark.parametrize("units", [0, 30, 100, 2000, 100_000])
@pytest.mark.parametrize("probability", [0.5, 0.85, 0.995])
def test_intervals_cover_the_true_mean_without_being_wider_than_they_need(units, probability):
    draws, noise_std = np.random.default_rng(0), 8.0
    sums = 2 * draws.binomial(units, probability, 2000) - units + draws.normal(0, noise_std, 2000)
    counts = units + draws.normal(0, noise_std, 2000)
    estimates = [
        mean_estimate(NoisedValue(s, noise_std), NoisedValue(n, noise_std)) for s, n in zip(sums, counts, strict=True)
    ]
    covered = np.mean([low <= 2 * probability - 1 <= high for _, low, high in estimates])
    assert 0.935 <= covered <= (0.985 if units >= 100 else 1)


def test_intervals_cover_the_truth_from_end_to_end_when_a_persons_examples_agree():
    covered = []
    for seed in range(12):
        person = torch.arange(1500).repeat_interleave(torch.randint(1, 5, (1500,)))
        data = {"hit": (torch.rand(1500) < 0.8)[person], "person": person, "site": person % 25}
        settings = {"units": "person", "groups": "site", "group_names": range(25), "insecure_seed": seed}
        result = evaluate(data, 2, metrics={"hit": lambda model, batch: batch["hit"]}, **settings)
        covered += [row["hit"].low <= 0.8 <= row["hit"].high for row in (result.overall, *result.groups.values())]
    assert 0.91 <= np.mean(covered) <= 0.985


def test_the_text_says_when_the_noise_hides_the_auc():
    scores, labels = scored()
    result = evaluate((scores, torch.zeros_like(labels)), epsilon=1, insecure_seed=0)
    assert result.overall["auc"].value is None
    assert "The noise hides the AUC" in str(result)
    assert "hides" not in str(evaluate((scores, labels)))
