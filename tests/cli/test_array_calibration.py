"""A built-in classifier on arrays is calibrated under the budget, and whatever scores it uses that calibration."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.metrics import log_loss

import hushgrad as hg

QUICK = "--epsilon 3 --insecure-seed 0 --out run --json"


def save_rare_outcome():
    """Write `rare.npz`, and return its test inputs and labels, of which about 7% are positive."""
    random = np.random.default_rng(0)
    x = random.normal(size=(16_000, 4)).astype(np.float32)
    y = random.random(len(x)) < expit(x[:, 0] - 3)
    np.savez("rare.npz", x_train=x[:12_000], y_train=y[:12_000], x_test=x[12_000:], y_test=y[12_000:])
    return x[12_000:], y[12_000:]


@pytest.mark.parametrize("command", ["train", "tune --learning-rate 1,2 --trials 2"])
def test_a_rare_outcomes_probabilities_are_the_true_ones_and_are_paid_for(hushgrad, command):
    x, _ = save_rare_outcome()
    hushgrad(f"{command} rare.npz --epochs 10 {QUICK}").json()
    release = hg.load("run")
    truth = expit(x[:, 0] - 3)
    probabilities = release.predict_proba(x)[:, 1]
    assert probabilities.mean() == pytest.approx(np.load("rare.npz")["y_train"].mean(), rel=0.1)
    assert np.abs(probabilities - truth).mean() < 0.02
    assert release.guarantee.events[-1].purpose == "finishing"
    assert release.guarantee.epsilon <= 3


def test_the_test_metrics_and_a_private_evaluation_score_what_predict_gives(hushgrad):
    x, y = save_rare_outcome()
    test = hushgrad(f"train rare.npz --epochs 10 {QUICK}").json()["test"]
    release = hg.load("run")
    decisions = release.predict(x)
    probabilities = release.predict_proba(x)[:, 1]
    accuracy = np.mean(decisions == y)
    assert decisions.mean() > 0.05
    assert test["mean_probability"] == pytest.approx(probabilities.mean())
    assert test["accuracy"] == pytest.approx(accuracy)
    overall = hushgrad("evaluate run rare.npz --epsilon 8 --insecure-seed 0 --json").json()["overall"]
    assert overall["accuracy"]["value"] == pytest.approx(accuracy, abs=0.005)
    assert test["loss"] == pytest.approx(log_loss(y, probabilities), rel=1e-5)
    assert overall["loss"]["value"] == pytest.approx(test["loss"], abs=0.015)


def test_a_few_images_with_more_pixels_than_rows_keep_their_accuracy(hushgrad):
    random = np.random.default_rng(0)
    y = random.integers(0, 3, 1000)
    patterns = random.normal(size=(3, 28, 28))
    x = patterns[y] + random.normal(size=(1000, 28, 28))
    np.savez("images.npz", x_train=x[:500], y_train=y[:500], x_test=x[500:], y_test=y[500:])
    test = hushgrad(f"train images.npz --classes 3 --model linear {QUICK}").json()["test"]
    release = hg.load("run")
    assert release.description["reliable"]
    assert test["accuracy"] > 0.95
    assert log_loss(y[500:], release.predict_proba(x[500:])) < 0.3


def test_a_release_without_a_calibration_predicts_its_models_own_scores(hushgrad):
    x, _ = save_rare_outcome()
    hushgrad(f"train rare.npz --steps 4 {QUICK}").json()
    file = Path("run/release/model.json")
    described = json.loads(file.read_text())
    del described["calibration"], described["reliable"]
    file.write_text(json.dumps(described))
    with pytest.warns(hg.UtilityWarning, match="never calibrated"):
        release = hg.load("run")
    scores = release.model(torch.from_numpy(x)).detach().double()
    assert release.predict_proba(x) == pytest.approx(scores.softmax(1).numpy(), abs=1e-6)
    assert np.array_equal(release.predict(x), scores.argmax(1))


def test_a_model_with_small_outputs_keeps_its_decisions(hushgrad):
    random = np.random.default_rng(0)
    y = random.integers(0, 10, 5000)
    x = 0.02 * (0.7 * random.normal(size=(10, 64))[y] + random.normal(size=(5000, 64))).astype(np.float32)
    np.savez("small.npz", x_train=x[:3000], y_train=y[:3000], x_test=x[3000:], y_test=y[3000:])
    options = "--classes 10 --model linear --steps 30 --epsilon 1 --insecure-seed 0 --out run --json"
    assert hushgrad(f"train small.npz {options}").json()["test"]["accuracy"] > 0.25
