"""What is learned about a table's columns, and that it is learned from noised answers alone."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from rare_outcome import visits
from scipy.special import expit, softmax

import hushgrad as hg
from hushgrad.mechanism.queries import Queries
from hushgrad.tables.encoder import Encoder
from hushgrad.tables.models import Features
from hushgrad.tasks import Settings, fit_preprocessor
from hushgrad.tasks.pipeline import prepare
from hushgrad.tasks.table_predictions import interpret

SETTINGS = Settings(epsilon=1, steps=1, insecure_seed=0)

ROWS = 6000


@pytest.fixture
def random():
    return np.random.default_rng(0)


def opened(columns, **options):
    return hg.open_table(pl.DataFrame(columns), **{"target": "y", "unit": "row", "holdout": 0, **options})


def learned(columns, settings=SETTINGS, **options):
    return fit_preprocessor(opened(columns, **options), settings).description["encoding"]


def by_name(encoding):
    return {column["name"]: column for column in encoding["columns"]}


@pytest.mark.filterwarnings("ignore:The first examples all have zero gradient")
@pytest.mark.parametrize("target", ["readmitted", "ward", "creatinine"])
def test_two_tables_that_get_the_same_answers_give_the_same_release(target, monkeypatch):
    answers = []

    def release(table, answer):
        with monkeypatch.context() as patch:
            for name in ("histograms", "counts_of_each", "totals"):
                patch.setattr(Queries, name, answer(getattr(Queries, name)))
            task = hg.open_table(table, target=target, unit="patient_id", holdout=0)
            run = prepare(task, replace(SETTINGS, epsilon=4, dataset_size=1000))
            run.training.fit(progress=False)
        guarantee = {**run.training.guarantee.to_dict(), "weights_sha256": None}
        return json.dumps([run.task.description, run.training.finishing, guarantee])

    def recording(query):
        return lambda *given, **named: answers.append((named, query(*given, **named))) or answers[-1][1]

    def replaying(query):
        def replay(*given, **named):
            asked, answer = answers.pop(0)
            assert named == asked
            query(*given, **named)
            return answer

        return replay

    first = release(visits(3000), recording)
    names = visits(5).columns
    other = visits(200, seed=1).rename(dict(zip(names[1:], np.roll(names[1:], 3), strict=True)))[names]
    assert release(other, replaying) == first
    assert not answers


def test_one_person_with_most_of_the_rows_leaves_no_value_behind():
    table = visits(3000)
    odd = pl.concat([table[:1]] * 5000).with_columns(
        patient_id=pl.lit("odd"), ward=pl.lit("zebra"), readmitted=pl.lit("quagga"), age=pl.lit(777_777, pl.Int64)
    )
    both, settings = pl.concat([table, odd]), replace(SETTINGS, epsilon=8)
    encoding = learned(both, settings, target="readmitted", unit="patient_id")
    assert (encoding["classes"], encoding["left_out"]) == (["no", "yes"], ["note"])
    assert "zebra" not in json.dumps(encoding)
    assert "patient_id" not in by_name(encoding)
    assert max(by_name(encoding)["age"]["knots"]) < 150
    assert "zebra" in json.dumps(learned(both, settings, target="readmitted"))


def test_grids_find_numbers_of_every_scale(random):
    numbers = {
        "age": random.integers(18, 90, ROWS),
        "income": random.lognormal(10, 1, ROWS).round(2),
        "year": random.integers(2005, 2025, ROWS),
        "day": random.integers(19_000, 19_365, ROWS),
        "temperature": random.uniform(36.6, 37.4, ROWS).round(1),
        "balance": random.normal(-200, 500, ROWS),
        "dose": random.uniform(2e-6, 9e-6, ROWS),
        "claims": random.exponential(900, ROWS) * (random.random(ROWS) < 0.4),
        "flag": random.integers(0, 2, ROWS),
    }
    task = fit_preprocessor(
        opened(numbers | {"day": numbers["day"].astype("datetime64[D]"), "y": numbers["flag"]}), SETTINGS
    )
    encoder = Encoder.from_dict(task.description["encoding"])
    assert encoder.columns == tuple(numbers)
    for values, column in zip(numbers.values(), encoder.inputs, strict=True):
        ranks = np.searchsorted(np.sort(values), values)
        assert np.corrcoef(ranks, column.positions(values))[0, 1] > 0.85
    assert Features(encoder)(task.data[0]).mean(0).abs().max() < 0.1


def test_identifiers_free_text_and_constants_are_left_out(random):
    columns = {
        "visit_id": np.arange(ROWS),
        "siteTypeID": random.choice([101, 205], ROWS),
        "note": [f"letter {row}" for row in range(ROWS)],
        "country": ["here"] * ROWS,
        "empty": [None] * ROWS,
        "count": random.choice(["1", "2", "3", "many", "NA"], ROWS),
        "y": random.integers(0, 2, ROWS),
    }
    encoding = learned(columns, replace(SETTINGS, epsilon=4))
    assert encoding["left_out"] == ["visit_id", "note", "country", "empty"]
    site, count = encoding["columns"]
    assert (site["categories"], "knots" in site) == (["101", "205"], False)
    assert (count["categories"], count["missing"], count["knots"][0], count["knots"][-1]) == (["many"], True, 1, 3)


@pytest.mark.parametrize(
    ("values", "task", "expected"),
    [
        (["Yes", "No", "No", "no "], None, {"classes": ["No", "Yes"]}),
        (["bad", "good", "good", "good"], None, {"classes": ["good", "bad"]}),
        ([0] * 199 + [1], None, {"classes": ["0", "1"]}),
        (["well"] * 199 + ["ill"], None, {"classes": ["well", "(other)"], "rest": True}),
        ([20, 100, 300], None, {"classes": ["20", "100", "300"]}),
        ([1, 2, 3], "regression", {"classes": None}),
        (range(1000, 1500), None, {"mean": pytest.approx(1250, abs=30), "deviation": pytest.approx(144, rel=0.3)}),
    ],
)
def test_the_target_is_told_apart(values, task, expected, random):
    encoding = learned({"x": random.normal(size=ROWS), "y": np.resize(np.array(values), ROWS)}, task=task)
    assert {key: encoding.get(key) for key in expected} == expected


def test_a_target_of_names_is_refused_without_quoting_one(random):
    with pytest.raises(hg.DataError, match="no label that enough units share") as refusal:
        learned({"x": random.normal(size=ROWS), "y": [f"name {row}" for row in range(ROWS)]})
    assert "name 1" not in str(refusal.value)


def calibrated(outputs, labels, target):
    """What the finishing query makes of a model whose outputs are `outputs`."""
    schema = {"target": "y", **target, "columns": [{"name": "x", "knots": [0, 1]}], "other_columns": "ignore"}
    task = opened({"x": np.zeros(len(labels)), "y": labels}, schema=schema)
    run = prepare(task, replace(SETTINGS, epsilon=3))
    queries = Queries(run.population, run.plan.reserves[0], run.plan.size, 0)
    model, outputs = torch.nn.Dropout(0), torch.tensor(outputs)
    model.unused = torch.nn.Parameter(torch.zeros(1))
    found = task.finishing.finish(queries, replace(task, data=(outputs, task.data[1])), model)
    return interpret({**task.description, **found}, outputs), found["calibration"]


def test_calibration_recovers_a_rare_outcomes_probabilities_and_the_best_threshold(random):
    logits = random.normal(-3.6, 1.3, 30_000)
    chances, outputs = expit(logits), np.stack([0 * logits, 1.6 * logits + 1], 1)
    found, calibration = calibrated(outputs, 1 * (random.random(len(logits)) < chances), {"classes": [0, 1]})
    assert np.abs(found.probabilities[:, 1] - chances).mean() < 0.006

    def f1(threshold):
        return 2 * chances[chances > threshold].sum() / ((chances > threshold).sum() + chances.sum())

    assert f1(calibration["threshold"]) > 0.98 * max(map(f1, np.linspace(0.01, 0.5, 50))) > 1.5 * f1(0.5)
    assert np.array_equal(found.decisions, found.probabilities[:, 1] > calibration["threshold"])


def test_calibration_cools_an_overconfident_model_of_several_classes(random):
    logits = random.normal(size=(20_000, 4))
    labels, chances = (logits + random.gumbel(size=logits.shape)).argmax(1), softmax(logits, 1)
    found, _ = calibrated(2 * logits + [0, 0, 0, -0.5], labels, {"classes": [0, 1, 2, 3]})
    assert np.abs(found.probabilities - chances).mean() < 0.015


def test_calibration_straightens_a_regression(random):
    truth = random.normal(size=20_000)
    labels = truth + random.normal(0, 0.5, len(truth))
    found, _ = calibrated(0.8 * truth[:, None] - 0.2, labels, {"range": [-9, 9], "mean": 0, "deviation": 1})
    assert np.abs(found.values - truth).mean() < 0.04
