"""The private AUC and calibration table, against populations whose true values are known."""

import numpy as np
import pytest
import torch
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score
from torch import nn

import hushgrad as hg
from hushgrad.evaluation.score_histogram import ScoreHistogram, auc_bin_count, encoded

UNITS = 2300
# That of epsilon 0.5, with the histogram's share of the budget.
NOISE_STD = 7.03 / 0.85**0.5


def calibrated(draws, size, prevalence=0.3):
    labels = draws.random(size) < prevalence
    return 1.35 * (draws.normal(size=size) + 1.35 * (labels - 0.5)) + logit(prevalence), labels


def vectors(log_odds, labels, bins):
    scores = torch.tensor(np.stack([np.zeros(len(labels)), log_odds], 1)[:, None])
    return torch.vmap(encoded, (0, 0, None))(scores, torch.tensor(labels)[:, None].long(), bins).double().numpy()


@pytest.mark.parametrize("bins", [8, 36, 256])
def test_every_score_has_a_vector_of_norm_one_and_a_label_that_is_no_class_has_none(bins):
    log_odds = np.array([*np.sinh(np.linspace(-4, 4, 600)), 0, np.inf, -np.inf, np.nan])
    for label, norm in [(0, 1), (1, 1), (-100, 0), (2, 0)]:
        norms = np.linalg.norm(vectors(log_odds, np.full(len(log_odds), label), bins), axis=1)
        assert norms == pytest.approx(norm, abs=1e-6)


@pytest.mark.parametrize(
    ("changed", "widest"),
    [
        (lambda log_odds, draws: log_odds, 0.075),
        (lambda log_odds, draws: draws.normal(size=len(log_odds)), 0.08),
        (lambda log_odds, draws: log_odds.round(), 0.25),
        # Scores that are much finer than the bins, in one bin and in five.
        (lambda log_odds, draws: log_odds / 100 - 0.5, 1),
        (lambda log_odds, draws: 1.1 * draws.integers(-2, 3, len(log_odds)) + 0.3 + log_odds / 200, 0.3),
    ],
)
def test_the_interval_covers_the_true_auc_and_is_narrow_where_it_can_be(changed, widest):
    draws = np.random.default_rng(0)
    log_odds, labels = calibrated(draws, 20_000)
    log_odds = changed(log_odds, draws)
    population = vectors(log_odds, labels, auc_bin_count(UNITS, 7.03))
    intervals = []
    for _ in range(300):
        total = population[draws.integers(len(labels), size=UNITS)].sum(0)
        intervals.append(ScoreHistogram.decoded(draws.normal(total, NOISE_STD), NOISE_STD).auc()[1:])
    low, high = np.array(intervals).T
    truth = roc_auc_score(labels, log_odds)
    assert np.mean((low <= truth) & (truth <= high)) >= 0.93
    assert np.mean(high - low) <= widest


def test_with_little_noise_the_calibration_table_is_the_exact_one_at_any_threshold():
    log_odds, labels = calibrated(np.random.default_rng(0), 3000, prevalence=0.1)
    shifted = torch.tensor(np.stack([np.zeros(3000), log_odds - logit(0.2)], 1))
    result = hg.evaluate(nn.Identity(), (shifted, torch.tensor(labels).long()), epsilon=1e5, threshold=0.2)
    assert len(result.calibration) == 5
    for band in result.calibration:
        inside = (band.low < expit(log_odds)) & (expit(log_odds) <= band.high)
        assert band.units == pytest.approx(inside.sum(), abs=0.5)
        assert 500 < band.units < 700
        assert band.predicted == pytest.approx(expit(log_odds[inside]).mean(), abs=1e-3)
        assert band.observed.value == pytest.approx(labels[inside].mean(), abs=1e-3)


def test_the_figures_that_come_from_the_histogram_have_the_noise_that_their_intervals_state():
    draws = np.random.default_rng(0)
    sizes = [ScoreHistogram.decoded(draws.normal(0, 3, 72), 3).size(1) for _ in range(1000)]
    assert np.std([size.value for size in sizes]) == pytest.approx(sizes[0].std, rel=0.07)


def test_a_group_that_is_too_small_shows_no_interval():
    log_odds, labels = calibrated(np.random.default_rng(0), 1000)
    data = torch.tensor(np.stack([np.zeros(1000), log_odds], 1)), torch.tensor(labels).long()
    groups = ["few"] * 3 + ["many"] * 997
    for epsilon in (1, 1e5):
        result = hg.evaluate(
            nn.Identity(), data, epsilon=epsilon, groups=groups, group_names=["few", "many"], insecure_seed=0
        )
        row = next(line for line in str(result).splitlines() if line.startswith("few"))
        assert not any(map(str.isdigit, row))
