"""A table's calibration is right for rows, and says when the model cannot be trusted."""

import math
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from scipy.special import expit, softmax
from scipy.stats import halfnorm, lognorm
from torch.utils._python_dispatch import TorchDispatchMode

import hushgrad as hg
from hushgrad.accounting import Reserve
from hushgrad.data import Population
from hushgrad.mechanism.queries import Queries
from hushgrad.tasks.calibration import classes as class_calibration
from hushgrad.tasks.calibration import scores
from hushgrad.tasks.calibration.evidence import RowCounts, log_prior
from hushgrad.tasks.evaluation import evaluate
from hushgrad.tasks.quantiles import Distribution
from hushgrad.tasks.table_predictions import interpret

# The standard deviation of a count that takes a whole budget, at delta 1e-5.
NOISE_AT_EPSILON = {1: 3.73, 3: 1.39}
NUMBER = {"range": [0, 1e4], "mean": 0, "deviation": 1}


class Given(torch.nn.Module):
    """A model whose inputs are its outputs."""

    def __init__(self):
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(1))

    def forward(self, outputs):
        return outputs


def task_of(labels, target, people=None):
    schema = {"target": "y", **target, "columns": [{"name": "x", "knots": [0, 1]}], "other_columns": "ignore"}
    table = pl.DataFrame({"x": np.zeros(len(labels)), "y": labels, "person": people})
    return hg.open_table(table, unit="row" if people is None else "person", schema=schema, holdout=0)


def calibrations(outputs, labels, target, *, people=None, epsilon=3, runs=1):
    """For each of `runs` draws of the noise, the calibrated predictions and whether they are said to be reliable."""
    task = task_of(labels, target, people)
    task = replace(task, data=(torch.tensor(outputs), task.data[1]))
    population = Population(task.data, task.units)
    share = task.finishing.share(len(population), NOISE_AT_EPSILON[epsilon])
    reserve = Reserve(purpose="finishing", share=share, noise_multiplier=NOISE_AT_EPSILON[epsilon] / math.sqrt(share))
    for seed in range(runs):
        found = task.finishing.finish(Queries(population, reserve, len(population), seed), task, Given())
        yield interpret({**task.description, **found}, task.data[0]), found["reliable"]


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture(params=[(0.2, 5), (0.03, 60)], ids=["5 visits", "60 visits"])
def visits(request, random):
    """Each visit's patient, the part of its risk that a model knows, and its risk, which is higher for the frail."""
    fraction, count = request.param
    frail = random.random(12_000) < fraction
    people = np.repeat(np.arange(len(frail)), np.where(frail, count, 1))
    known = random.normal(size=len(people))
    return people, known, known + 1.5 * frail[people]


def test_probabilities_are_right_for_visits_when_sicker_patients_visit_more(visits, random):
    people, known, risk = visits
    labels = 1 * (random.random(len(risk)) < expit(risk - 2.8))
    outputs = np.stack([0 * known, known - 2.6], 1)
    ((found, reliable),) = calibrations(outputs, labels, {"classes": [0, 1]}, people=people)
    assert found.probabilities[:, 1].mean() == pytest.approx(labels.mean(), rel=0.05)
    assert reliable


def test_class_frequencies_are_right_for_visits(visits, random):
    people, known, risk = visits
    labels = (np.outer(risk, [0, 0.5, 1]) + random.gumbel(size=(len(risk), 3))).argmax(1)
    ((found, reliable),) = calibrations(np.outer(known, [0, 0.5, 1]), labels, {"classes": [0, 1, 2]}, people=people)
    assert found.probabilities.mean(0) == pytest.approx(np.bincount(labels) / len(labels), abs=0.02)
    assert reliable


def test_mean_costs_are_right_for_visits(visits, random):
    people, known, risk = visits
    costs = np.exp(0.5 * risk + 0.7 * random.normal(size=len(risk)))
    ((found, reliable),) = calibrations(np.exp(0.5 * known)[:, None], costs, NUMBER, people=people)
    assert found.values.mean() == pytest.approx(costs.mean(), rel=0.05)
    assert reliable


@pytest.mark.parametrize("zeros", [0, 0.7])
def test_a_skewed_amounts_mean_is_recovered_from_a_model_of_its_median(zeros, random):
    known = random.normal(size=20_000)
    costs = np.exp(0.5 * known + 1.3 * random.normal(size=len(known))) * (random.random(len(known)) >= zeros)
    # The lowest outputs are below the range, so holding them within it raises their mean.
    for found, _ in calibrations((0.3 + 0.3 * known)[:, None], costs, NUMBER, runs=3):
        assert found.values.mean() == pytest.approx(costs.mean(), rel=0.06)


@pytest.mark.parametrize("classes", [None, 2, 4])
def test_a_useless_model_is_shrunk_to_the_mean_and_said_to_be_unreliable(classes, random):
    outputs = random.normal(size=(1500, classes or 1))
    labels = random.integers(classes, size=len(outputs)) if classes else random.normal(size=len(outputs))
    target = {"classes": list(range(classes))} if classes else {**NUMBER, "range": [-9, 9]}
    truth = np.eye(classes)[labels] if classes else labels
    for found, reliable in calibrations(outputs, labels, target, epsilon=1, runs=5):
        predictions = found.probabilities if classes else found.values
        assert np.mean((predictions - truth) ** 2) < 1.03 * truth.var(0).mean()
        assert not reliable


def test_a_tail_that_noise_gave_the_scores_histogram_is_no_evidence_of_skill(random, monkeypatch):
    outputs = random.normal(0, 0.35, (300, 1))
    sample = np.concatenate([np.full(125, -6.0), random.normal(0, 0.35, 375)])
    counted = scores._counted
    monkeypatch.setattr(scores, "_counted", lambda *arguments: counted(*arguments)._replace(sample=sample))
    labels = random.normal(0, 0.7, len(outputs))
    runs = calibrations(outputs, labels, {**NUMBER, "range": [-9, 9]}, epsilon=1, runs=20)
    assert sum(reliable for _, reliable in runs) <= 3  # The check takes a risk of 5%.


@pytest.mark.parametrize("centre", [-7.0, 7.5])
def test_quiet_counts_find_both_tails_of_scores_that_crowd_into_one_bin(centre, random):
    values = random.normal(centre, 0.8, 2600)
    reserve = Reserve(purpose="finishing", share=0.3, noise_multiplier=3)
    queries = Queries(Population((torch.zeros(len(values), 1),)), reserve, len(values), 0)
    distribution = Distribution(values, "score", len(values))
    for _ in range(3):
        distribution.refine(queries, 0.1)
    levels = np.array([0.05, 0.5, 0.95])
    np.testing.assert_allclose(distribution.quantiles(levels), np.quantile(values, levels), atol=0.2)


def test_noise_that_lifts_the_evidence_at_every_scale_is_no_evidence_of_skill(random, monkeypatch):
    smoother = class_calibration._smoother

    def lifted(sums, noise, *scales):
        # A useless model's sums fall from zero. These have 1.5 standard deviations of noise, all of one sign.
        sums[:] = 1.5 * noise - np.linspace(0, 0.3 * noise, len(sums))
        return smoother(sums, noise, *scales)

    monkeypatch.setattr(class_calibration, "_smoother", lifted)
    outputs = random.normal(size=(750, 3))
    runs = calibrations(outputs, random.integers(3, size=len(outputs)), {"classes": [0, 1, 2]}, epsilon=1, runs=3)
    assert not any(reliable for _, reliable in runs)


def test_a_good_model_of_a_small_table_with_wide_scores_is_kept(random):
    logits = random.normal(-1, 3, 800)
    labels = 1 * (random.random(len(logits)) < expit(logits))
    outputs = np.stack([0 * logits, logits], 1)
    runs = list(calibrations(outputs, labels, {"classes": [0, 1]}, epsilon=1, runs=10))
    errors = [np.abs(found.probabilities - softmax(outputs, 1)).mean() for found, _ in runs]
    assert np.mean(errors) < 0.05
    assert all(reliable for _, reliable in runs)


def skills(runs, truth):
    """Each run's R2, or for probabilities the same figure for the Brier score."""
    predictions = (found.values if truth.ndim == 1 else found.probabilities for found, _ in runs)
    return np.array([1 - np.mean((each - truth) ** 2) / truth.var(0).mean() for each in predictions])


@pytest.mark.parametrize(("units", "classes", "sureness"), [(300, 3, 3), (450, 3, 1.6), (600, 5, 2)])
def test_a_good_model_of_several_classes_is_kept_on_a_few_hundred_units(units, classes, sureness, random):
    outputs = sureness * random.normal(size=(units, classes))
    truth = np.eye(classes)[(outputs + random.gumbel(size=outputs.shape)).argmax(1)]
    as_trained = 1 - np.mean((softmax(outputs, 1) - truth) ** 2) / truth.var(0).mean()
    target = {"classes": list(range(classes)), "shares": [1 / classes] * classes}
    assert skills(calibrations(outputs, truth.argmax(1), target, epsilon=1, runs=20), truth).min() > as_trained - 0.1


@pytest.mark.parametrize(("fitted", "is_good"), [(0.2, True), (0.9, False)])
def test_a_wide_model_of_several_classes_is_kept_unless_it_could_have_memorised_its_rows(fitted, is_good, random):
    outputs = 4 * random.normal(size=(400, 4))
    labels = torch.tensor((outputs + random.gumbel(size=outputs.shape)).argmax(1))
    reserve = Reserve(purpose="finishing", share=0.1, noise_multiplier=2)
    for seed in range(5):
        queries = Queries(Population((labels,)), reserve, 400, seed)
        given = torch.tensor(outputs).float().__getitem__
        rows = RowCounts(400, 0, 1, 1, 400)
        fit = class_calibration.calibrate_classes(queries, given, labels, [1] * 4, rows, optimism=fitted * 400)
        assert fit.reliable == is_good
        assert (fit.calibration.scale > 0.4) == is_good


@pytest.mark.parametrize("sureness", [0.5, 2, 8])
def test_a_useless_model_of_several_classes_is_found_out_on_a_few_hundred_units(sureness, random):
    outputs = sureness * random.normal(size=(400, 3))
    target = {"classes": [0, 1, 2], "shares": [1 / 3] * 3}
    runs = calibrations(outputs, random.integers(3, size=len(outputs)), target, epsilon=1, runs=20)
    assert not any(reliable for _, reliable in runs)


def standardised_calibrations(predictions, amounts, runs, **target):
    target = {"range": [0, 100], "mean": amounts.mean(), "deviation": amounts.std(), **target}
    outputs = (predictions[:, None] - target["mean"]) / target["deviation"]
    return list(calibrations(outputs, amounts, target, epsilon=1, runs=runs))


@pytest.mark.parametrize("link", ["identity", "log"])
@pytest.mark.parametrize(("units", "fraction"), [(500, 0.125), (1200, 0.125), (5000, 0.02)])
def test_a_good_regression_keeps_a_second_peak_that_the_histogram_misses(link, units, fraction, random):
    rates = np.where(np.arange(units) < fraction * units, 61, 5)
    counts = random.poisson(rates).astype(float)
    predictions = rates * np.exp(0.1 * random.normal(size=units))
    as_trained = 1 - np.mean((predictions - counts) ** 2) / counts.var()
    found = skills(standardised_calibrations(predictions, counts, 5, link=link), counts)
    assert np.median(found) > as_trained - 0.03
    assert found.mean() > as_trained - 0.2


@pytest.mark.parametrize("link", ["identity", "log"])
def test_a_second_peak_is_kept_when_the_targets_standard_deviation_left_it_out_too(link, random):
    rates = np.where(np.arange(1200) < 150, 61, 5)
    counts = random.poisson(rates).astype(float)
    predictions = rates + 0.5 * random.normal(size=len(rates))
    runs = standardised_calibrations(predictions, counts, 6, link=link, mean=6, deviation=4)
    assert skills(runs, counts).min() > 0.85


def test_a_good_classifier_keeps_a_rare_class_that_the_histogram_misses(random):
    truth = np.eye(2)[1 * (np.arange(600) < 72)]
    outputs = 4 * truth + 0.5 * random.normal(size=truth.shape)
    runs = calibrations(outputs, truth.argmax(1), {"classes": [0, 1], "shares": [0.88, 0.12]}, epsilon=1, runs=12)
    assert np.sum(skills(runs, truth) < 0.75) <= 1


def test_a_second_peak_that_the_labels_do_not_have_is_shrunk_and_said_to_be_unreliable(random):
    amounts = np.exp(1.3 * random.normal(size=800))
    predictions = np.where(np.arange(800) < 80, 15, 1.2) * np.exp(0.1 * random.normal(size=800))
    runs = standardised_calibrations(predictions, amounts, 5)
    assert skills(runs, amounts).min() > -0.1
    assert not any(reliable for _, reliable in runs)


def test_labels_that_fill_little_of_a_declared_range_are_no_sign_of_a_hidden_peak(random):
    outputs = random.normal(0, 0.2, (600, 1))
    runs = list(calibrations(outputs, random.normal(0, 0.2, 600), {"range": [-2, 2]}, epsilon=1, runs=5))
    assert np.median([found.values.std() for found, _ in runs]) < outputs.std() / 4
    assert not any(reliable for _, reliable in runs)


def test_a_rare_outcomes_threshold_is_among_the_scores(random):
    logits = random.normal(-4.6, 1.4, 2000)
    labels = 1 * (random.random(len(logits)) < expit(logits))
    for found, _ in calibrations(np.stack([0 * logits, logits], 1), labels, {"classes": [0, 1]}, epsilon=1, runs=15):
        assert 0.02 < found.decisions.mean() < 0.4


def test_a_model_that_only_memorised_its_rows_says_so_without_test_data(random, tmp_path):
    table = pl.DataFrame(random.normal(size=(4500, 20))).with_columns(y=random.normal(size=4500))
    task = hg.open_table(table[:500], target="y", unit="row", holdout=0)
    with pytest.warns(hg.UtilityWarning, match="no better than predicting the mean"):
        hg.train(task, tmp_path, epsilon=8, steps=60, batch_size=250, insecure_seed=0, progress=False)
    with pytest.warns(hg.UtilityWarning, match="no better than predicting the mean"):
        errors = hg.load(tmp_path).predict(table[500:]) - table["y"][500:].to_numpy()
    assert np.mean(errors**2) < 1.03 * table["y"][500:].var()


@pytest.mark.parametrize(("error", "noted"), [(0.9, False), (1.2, True)])
def test_test_metrics_note_a_model_that_is_worse_than_the_mean(error, noted, random):
    labels = random.normal(size=1000)
    task = task_of(labels, {**NUMBER, "range": [-9, 9]})
    outputs = torch.tensor(labels + error * random.normal(size=len(labels)))[:, None]
    notes = evaluate(replace(task, test=(outputs, task.data[1])), Given()).get("notes", [])
    assert any("larger than that of predicting their mean" in note for note in notes) == noted


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_calibration_and_test_metrics_never_hold_every_row_for_every_class(random):
    rows = 5000
    classes = 300
    task = task_of(random.integers(classes, size=rows), {"classes": list(range(classes))})
    reserve = Reserve(purpose="finishing", share=0.1, noise_multiplier=3)
    model = task.model()
    with LargestTensor() as largest, torch.no_grad():
        task.finishing.finish(Queries(Population(task.data), reserve, rows, 0), task, model)
        evaluate(replace(task, test=task.data), model)
    assert classes < largest.elements < rows * classes / 3


def test_the_prior_on_the_scale_is_a_mixture_of_a_half_normal_and_a_log_normal():
    scales = np.linspace(0, 8, 81)
    expected = 0.25 * halfnorm.pdf(scales, scale=0.15) + 0.75 * lognorm.pdf(scales, 0.55, scale=0.7)
    np.testing.assert_allclose(np.exp(log_prior(scales, 0.7)), expected, rtol=1e-12)
