"""`train` prints exactly the figures that `evaluate` estimates."""

import numpy as np
import polars as pl
import pytest


@pytest.mark.parametrize(
    ("target", "names"),
    [
        ("ill", {"loss": "loss", "accuracy": "accuracy", "auc": "auc"}),
        ("cost", {"loss": "loss", "mae": "absolute error"}),
    ],
)
def test_with_little_noise_they_agree_though_some_people_have_many_rows(hushgrad, target, names):
    draws = np.random.default_rng(0)
    visits = np.where(np.arange(1500) % 10, 1, 20)
    age = draws.normal(size=visits.sum())
    # Those who come often are harder to predict, and the outcome is rare, so training weights it.
    risk = np.where(visits.repeat(visits) == 1, 2 * age, 0) + draws.normal(size=len(age))
    outcome = risk > 2 if target == "ill" else risk
    pl.DataFrame({"patient": np.arange(1500).repeat(visits), "age": age, target: outcome}).write_csv("visits.csv")

    options = "visits.csv --unit patient --insecure-seed 0 --json"
    exact = hushgrad(f"train {options} --target {target} --epsilon 8 --steps 20 --out run").json()["test"]
    private = hushgrad(f"evaluate run {options} --epsilon 100000").json()["overall"]
    exact["loss"] = exact.get("bounded_loss", exact["loss"])
    for name, private_name in names.items():
        assert exact[name] == pytest.approx(private[private_name]["value"], abs=2e-3), name
    assert sum(band["examples"] for band in exact["calibration"]) == exact["examples"]
