import json
import math
from itertools import combinations, product

import numpy as np
import polars as pl
import pytest
from table_releases import STORED, TARGETS, random_release

import hushgrad as hg
from hushgrad.tables.explanation.levels import levels_of
from hushgrad.tables.explanation.results import explain
from hushgrad.tables.released_model import ReleasedModel
from hushgrad.tables.schema import InputColumn
from hushgrad.tasks.release_files import read_release

pytestmark = pytest.mark.filterwarnings("ignore::hushgrad.UtilityWarning")

COLUMNS = [
    {"name": "age", "knots": [20, 50, 80], "centres": [0.8, 0.3]},
    {"name": "ward", "categories": ["a", "<b>=b", "c"], "centres": [0.2, 0.5, 0.3]},
    {"name": "smoker", "knots": [0, 1], "centres": [0.1]},
]
# The frequencies that those centres stand for.
POPULATION = {
    "age": {20: 0.2, 50: 0.5, 80: 0.3},
    "ward": {"a": 0.2, "<b>=b": 0.5, "c": 0.3},
    "smoker": {0: 0.9, 1: 0.1},
}
EVERY_ROW = pl.DataFrame(list(product(*POPULATION.values())), schema=list(POPULATION), orient="row")
WEIGHTS = np.prod(list(product(*(each.values() for each in POPULATION.values()))), axis=1)


def scores(release, rows):
    """What effects add up in, from the release's own predictions."""
    if release.classes is None:
        values = release.predict(rows)[:, None]
        return np.log(values) if release.description["encoding"].get("link") else values
    logarithms = np.log(release.predict_proba(rows))
    reference = 0 if len(release.classes) == 2 else 1
    return np.delete(logarithms - logarithms[:, [reference]], reference, axis=1)


def mean_score(release, **fixed):
    return WEIGHTS @ scores(release, EVERY_ROW.with_columns(**{name: pl.lit(value) for name, value in fixed.items()}))


@pytest.mark.parametrize("target", TARGETS)
def test_effects_are_the_partial_dependence_of_the_predictions(tmp_path, target):
    release = random_release(tmp_path, COLUMNS, target)
    effects = release.explain().effects
    assert [effects[name].reference for name in POPULATION] == [None, "<b>=b", 0]
    for name, levels in POPULATION.items():
        effect = effects[name]
        assert dict(zip(effect.levels, effect.frequencies, strict=True)) == pytest.approx(levels)
        against = mean_score(release) if effect.reference is None else mean_score(release, **{name: effect.reference})
        expected = np.array([mean_score(release, **{name: level}) - against for level in levels])
        np.testing.assert_allclose(effect.values, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("model", "tolerance"), [("linear", 1e-6), ("interactions", 0.03), ("mlp", 0.05)])
def test_reasons_are_shapley_values_and_add_up_to_the_prediction(tmp_path, model, tolerance):
    release = random_release(tmp_path, COLUMNS, "three classes", model)
    row = {"age": 61.5, "ward": "unheard of", "smoker": 1}
    explanation = release.explain(row)
    contributions = explanation.reasons.contributions
    np.testing.assert_allclose(explanation.baseline + sum(contributions.values()), scores(release, [row])[0], atol=1e-6)
    for name, value in row.items():
        expected = 0
        for size in range(3):
            for others in combinations(set(row) - {name}, size):
                known = {other: row[other] for other in others}
                gain = mean_score(release, **known, **{name: value}) - mean_score(release, **known)
                expected += gain / 3 / math.comb(2, size)
        np.testing.assert_allclose(contributions[name], expected, atol=tolerance)


def test_importances_and_interactions_are_the_variances_of_the_predictions(tmp_path):
    release = random_release(tmp_path, COLUMNS)
    explanation = release.explain()
    grid = scores(release, EVERY_ROW).reshape(3, 3, 2)
    marginals = [np.array(list(each.values())) for each in POPULATION.values()]

    def due_to(*axes):
        part = grid
        for axis in axes:
            part = part - np.average(part, axis, marginals[axis], keepdims=True)
        return math.sqrt(WEIGHTS @ part.ravel() ** 2)

    names = list(POPULATION)
    for axis, name in enumerate(names):
        assert explanation.effects[name].importance == pytest.approx(due_to(axis), rel=0.15)
    assert len(explanation.interactions) == 3
    for pair in explanation.interactions:
        assert pair.strength == pytest.approx(due_to(*map(names.index, pair.columns)), rel=0.2)
    assert not random_release(tmp_path, COLUMNS, model="linear").explain().interactions


def test_levels_have_the_mean_features_that_the_release_states():
    centres = (0.7, 0.2, 0.1, 0.25, 0.1)
    column = InputColumn(name="x", knots=(0, 10, 20), categories=("n",), values=(5,), missing=True, centres=centres)
    levels = levels_of(column)
    assert (levels.numbers.tolist(), levels.labels) == ([0, 5, 10, 20], ("n", "(missing)"))
    np.testing.assert_allclose(levels.frequencies @ levels.features, 0, atol=1e-6)


def test_intervals_cover_the_mean_of_repeated_runs_and_are_not_far_too_wide():
    from hushgrad.sklearn import PrivateClassifier

    random = np.random.default_rng(0)
    frame = pl.DataFrame({name: random.choice(list("abcd"), 3000, p=[0.5, 0.25, 0.15, 0.1]) for name in "xyz"})
    labels = random.logistic(size=3000) < (frame["x"] == "b").to_numpy() - 2.0 * (frame["y"] == "c").to_numpy()
    runs = [PrivateClassifier(1, epochs=8, insecure_seed=seed).fit(frame, labels).explain() for seed in range(8)]
    values, low, high = (
        np.array([[getattr(run.effects[name], part)[1:4] for name in "xyz"] for run in runs])
        for part in ("values", "low", "high")
    )
    centre = values.mean(0)
    assert np.mean((low <= centre) & (centre <= high)) > 0.88
    assert np.mean(high - low) < 2.5 * 2 * 1.96 * values.std(0, ddof=1).mean()


def test_a_run_that_started_from_another_has_no_intervals_and_says_so():
    stored = read_release(STORED / "classifier")
    model = ReleasedModel.of(stored.described, stored.arrays)
    assert "sampling error" in " ".join(str(explain(model, stored.guarantee)).split())
    explanation = explain(model, stored.guarantee.after(read_release(STORED / "regression").guarantee))
    assert all(effect.low is None for effect in explanation.effects.values())
    assert "no intervals" in str(explanation)


def test_only_a_page_with_a_row_is_internal_and_text_stays_text(tmp_path):
    release = random_release(tmp_path / "release", COLUMNS[1:2])
    assert not release.explain().page().internal
    explanation = release.explain(EVERY_ROW.with_columns(ward=pl.lit("<script>\x1b")), row=4)
    explanation.save_html(tmp_path / "page.html")
    html = (tmp_path / "page.html").read_text()
    assert (tmp_path / "page.html").stat().st_mode & 0o077 == 0
    assert "&lt;script&gt;" in html
    assert "<script>" not in html
    assert "<b>=b" not in html
    assert "\x1b" not in str(explanation)
    assert json.loads(json.dumps(explanation.to_dict(), allow_nan=False))["internal"] == ["reasons"]
    with pytest.raises(hg.HushgradError, match="only 18 rows"):
        release.explain(EVERY_ROW, row=18)
