import numpy as np
import polars as pl
import pytest

import hushgrad as hg

pytest.importorskip("sklearn")


def studied(columns, **options):
    task = hg.open_table(pl.DataFrame(columns), target="y", unit="row", insecure_seed=0, **options)
    return hg.study(task, epsilon=2, seeds=2, compare=[], tune=False, steps=30, probes=2, progress=False)


def test_a_signal_in_rare_categories_is_put_down_to_the_encoding():
    random = np.random.default_rng(0)
    ward = random.integers(200, size=4000)
    other = random.normal(size=4000)
    study = studied({"ward": np.char.add("w", ward.astype(str)), "x": other, "y": ward % 2 * 4 + other}, holdout=0)
    # Wards explain 4 of a variance of 5, and none has the units to pass the count threshold.
    assert study.gaps.encoding.value == pytest.approx(0.8, abs=0.15)
    assert abs(study.gaps.form.value) < 0.1
    assert "declare the columns" in str(study)


def test_a_product_that_a_linear_model_misses_is_put_down_to_its_form():
    a, b = np.random.default_rng(0).normal(size=(2, 3000))
    study = studied({"a": a, "b": b, "y": a * b > 0}, model="linear")
    assert study.gaps.form.value > 0.4
    assert abs(study.gaps.encoding.value) < 0.05
    assert study.gaps.trees.value > 0.97


def test_calibration_wins_back_what_clipping_takes_from_a_skewed_amount():
    random = np.random.default_rng(0)
    x = random.normal(size=8000)
    study = studied({"x": x, "y": np.exp(x) * 10 * (random.random(8000) < 0.3)})
    private = study.arms["private"].r2.value
    assert study.gaps.calibrated.value > private + 0.03
    assert study.gaps.calibration.value == pytest.approx(private - study.gaps.calibrated.value)
    assert "Private and calibrated" in str(study)
