import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import hushgrad as hg
from hushgrad.tasks.scatter import preprocessing

SCATTER = "stripes.npz --model scatter --insecure-seed 0 --json"


@pytest.fixture
def stripes(tmp_path):
    """Colour images whose class is the direction of their stripes. The phase is random, so no pixel tells it."""
    random = np.random.default_rng(0)
    y = random.integers(2, size=500)
    waves = np.sin(np.indices((20, 24))[y] * 1.5 + random.uniform(0, 7, (500, 1, 1)))
    x = (128 + 40 * waves[..., None] + random.uniform(-60, 60, (500, 20, 24, 3))).astype(np.uint8)
    np.savez(tmp_path / "stripes.npz", x_train=x[:400], y_train=y[:400], x_test=x[400:], y_test=y[400:])
    return x[400:], y[400:]


def whitening_of(run):
    weights = load_file(f"{run}/release/model.safetensors")
    return {name: value for name, value in weights.items() if name.startswith("whitening")}


def purposes(result):
    return [event["purpose"] for event in result["guarantee"]["events"]]


def test_a_release_pays_for_its_whitening_and_predicts_from_images_alone(hushgrad, stripes):
    x, y = stripes
    ran = hushgrad(f"train {SCATTER} --epsilon 8 --epochs 5 --validate")
    result = ran.json()
    assert "Features: step 100/100" in ran.err
    assert "preprocessing" in purposes(result)
    assert 7.99 < result["guarantee"]["epsilon"] <= 8
    assert result["test"]["accuracy"] > 0.95
    chances = hg.load("run").predict_proba(x)[np.arange(len(y)), y]
    assert -np.log(chances).mean() == pytest.approx(result["test"]["loss"], rel=1e-3)
    scored = hushgrad("evaluate run stripes.npz --epsilon 8 --insecure-seed 0")
    assert (scored.status, scored.err) == (0, "")


def test_features_are_computed_once_and_later_runs_keep_the_whitening(hushgrad, stripes, monkeypatch):
    def interrupted(run, **_):
        next(iter(run))
        raise KeyboardInterrupt

    transformed, transform = [], preprocessing.scattering
    monkeypatch.setattr(preprocessing, "scattering", lambda x: transformed.append(len(x)) or transform(x))
    train = f"train {SCATTER} --epsilon 8 --epochs 3"
    with monkeypatch.context() as patch:
        patch.setattr(hg.PrivateTraining, "fit", interrupted)
        assert hushgrad(train).status == 130
    assert sum(transformed) == 500
    learned = whitening_of("run")
    assert learned["whitening.mean"].any()

    monkeypatch.delattr(preprocessing, "learn_whitening")
    assert hushgrad(f"{train} --resume").json()["state"] == "trained"
    assert "preprocessing" not in purposes(hushgrad(f"{train} --init-from run --out later").json())
    for run in ("run", "later"):
        torch.testing.assert_close(whitening_of(run), learned, atol=0, rtol=0)


def test_a_federation_learns_the_whitening(hushgrad, stripes):
    result = hushgrad(f"federate {SCATTER} --classes 2 --epsilon 8 --protect record --clients 2 --rounds 20").json()
    assert "preprocessing" in purposes(result)
    assert whitening_of("run")["whitening.mean"].any()
    assert result["test"]["accuracy"] > 0.95


def test_what_scatter_cannot_take_is_refused(hushgrad, stripes, table, monkeypatch):
    assert "needs images" in hushgrad("train table.npz --model scatter --epsilon 8").refusal()
    hushgrad("train stripes.npz --model linear --epsilon 8 --epochs 3 --insecure-seed 0 --json").json()
    assert "release of the model" in hushgrad(f"train {SCATTER} --epsilon 8 --init-from run --out later").refusal()
    monkeypatch.setattr(preprocessing, "MAX_FEATURES", 499 * 107 * 49)
    assert "at most 499 images" in hushgrad(f"train {SCATTER} --epsilon 8 --out later").refusal()
