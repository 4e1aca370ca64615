"""Training on a user's own table."""

import json
import stat
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from rare_outcome import visits
from rich.cells import cell_len
from sklearn import metrics

import hushgrad as hg
from hushgrad.cli.model_summary import metric_lines
from hushgrad.sklearn import PrivateClassifier
from hushgrad.tables.holdout import held_out
from hushgrad.tasks import Settings, fit_preprocessor
from hushgrad.tasks.fitting import for_federation

TRAIN = "train visits.csv --target readmitted --unit patient_id --epsilon 4 --insecure-seed 0"
SCHEMA = {
    "target": "readmitted",
    "classes": ["No", "Yes"],
    "columns": [
        {"name": "age", "knots": [18, 50, 99]},
        {"name": "admitted", "knots": ["2022-01-01", "2024-01-01"]},
        {"name": "sex", "categories": ["F", "M"]},
    ],
    "other_columns": "ignore",
}


@pytest.fixture
def saved(tmp_path):
    visits(3000).write_csv(tmp_path / "visits.csv")


def test_a_rare_outcome_is_found_and_its_metrics_are_scikit_learns(hushgrad):
    visits(8000).write_csv("visits.csv")
    test = visits(6000, seed=1)
    test.write_csv("later.csv")
    result = hushgrad(f"{TRAIN} --epochs 10 --test later.csv --group sex --json").json()
    release, truth = hg.load("run"), (test["readmitted"] == "yes").to_numpy()
    chances, decided = release.predict_proba(test)[:, 1], release.predict(test) == "yes"
    women = (test["sex"] == "F").to_numpy()
    weights = test.select(1 / pl.len().over("patient_id")).to_series().to_numpy()
    expected = {
        "auc": metrics.roc_auc_score(truth, chances, sample_weight=weights),
        "average_precision": metrics.average_precision_score(truth, chances, sample_weight=weights),
        "recall": metrics.recall_score(truth, decided, sample_weight=weights),
        "precision": metrics.precision_score(truth, decided, sample_weight=weights),
        "accuracy": metrics.accuracy_score(truth, decided, sample_weight=weights),
        "brier": metrics.brier_score_loss(truth, chances, sample_weight=weights),
        "loss": metrics.log_loss(truth, chances, sample_weight=weights),
    }
    assert {name: result["test"][name] for name in expected} == pytest.approx(expected, abs=1e-5)
    among_women = metrics.roc_auc_score(truth[women], chances[women], sample_weight=weights[women])
    assert result["test"]["groups"]["F"]["auc"] == pytest.approx(among_women)
    assert (expected["auc"] > 0.75, expected["recall"] > 0.2) == (True, True)
    assert chances.mean() == pytest.approx(truth.mean(), abs=0.015)
    assert (result["model"]["left_out"], result["model"]["threshold"] < 0.3) == (["note"], True)
    assert (result["guarantee"]["unit"], result["guarantee"]["epsilon"] <= 4) == ("patient_id", True)


def test_a_regression_is_scored_in_the_targets_own_units(hushgrad):
    train, test = (visits(3000, seed).with_columns(cost=900 * pl.col("days") + 40 * pl.col("age")) for seed in (0, 1))
    train.write_parquet("visits.parquet")
    test.write_csv("later.csv")
    words = "train visits.parquet --target cost --unit row --test later.csv --epsilon 4 --epochs 8 --model mlp"
    assert "for the mean" in hushgrad(f"{words} --insecure-seed 0").out
    found, values = json.loads(Path("run/internal/test.json").read_text()), hg.load("run").predict(test)
    scores = {"rmse": metrics.root_mean_squared_error, "mae": metrics.mean_absolute_error, "r2": metrics.r2_score}
    for name, score in scores.items():
        assert found[name] == pytest.approx(score(test["cost"], values), rel=1e-4)
    assert found["r2"] > 0.8


def test_unseen_labels_and_shared_units_are_reported_and_stay_internal(hushgrad, saved):
    labels = pl.Series(["Quagga"] * 7 + [None] * 3 + ["no", "yes"] * 45)
    visits(3000)[:100].with_columns(readmitted=labels).write_csv("later.csv")
    out = hushgrad(f"{TRAIN} --steps 2 --test later.csv").out.partition("INTERNAL")[2]
    assert "7 of the test rows have a label that the model does not know ('quagga')" in out
    assert "3 of the test rows have no target" in out
    assert f"{visits(3000)[:100]['patient_id'].n_unique()} values of 'patient_id' are in both" in out
    test = json.loads(Path("run/internal/test.json").read_text())
    by_patient = pl.read_csv("later.csv")[10:].group_by("patient_id").agg(yes=(pl.col("readmitted") == "yes").mean())
    majority = max(by_patient["yes"].mean(), 1 - by_patient["yes"].mean())
    assert (test["examples"], test["unscored"], test["majority_baseline"]) == (90, 10, pytest.approx(majority))
    assert not any(b"quagga" in file.read_bytes().lower() for file in Path("run/release").iterdir())


@pytest.mark.parametrize("target", [{"classes": ["a", "b"], "shares": [0.9, 0.1]}, {"range": [0, 9]}])
def test_a_row_without_a_usable_label_stays_and_has_no_gradient(target):
    table = pl.DataFrame({"x": [1, 2, 3, 4], "y": ["a", None, "odd", "7"]})
    schema = {"target": "y", **target, "columns": [{"name": "x", "knots": [0, 5]}]}
    task = hg.open_table(table, unit="row", schema=schema, holdout=0)
    norms = hg.ClippedGradient(task.model(), task.loss, clip=1)(task.data).norms
    assert (norms > 0).tolist() == ["classes" in target, False, False, "range" in target]


def test_a_units_coin_depends_on_its_id_and_the_key_alone():
    ids = np.array([f"p{number // 2}" for number in range(8000)])
    coins = held_out("ab" * 32, 0.2, len(ids), ids)
    assert np.array_equal(coins[::2], coins[1::2])
    assert np.array_equal(held_out("ab" * 32, 0.2, 100, ids[::-80]), coins[::-80])
    assert coins.mean() == pytest.approx(0.2, abs=0.02)
    assert (coins & held_out("cd" * 32, 0.2, len(ids), ids)).mean() == pytest.approx(0.04, abs=0.01)


def test_no_seed_of_torch_or_numpy_fixes_the_split():
    def tested():
        torch.manual_seed(0)
        np.random.seed(0)
        task = hg.open_table(visits(600), target="readmitted", unit="patient_id")
        assert not set(task.units.ids) & set(task.test_units.ids)
        return set(task.test_units.ids)

    assert tested() != tested()


@pytest.mark.parametrize("unit", ["patient_id", "row"])
def test_a_resumed_run_holds_out_the_same_units(hushgrad, saved, monkeypatch, unit):
    def interrupted(run, **_):
        next(iter(run))
        raise KeyboardInterrupt

    def split():
        return json.loads(Path("run/internal/task.json").read_text())["holdout"]["key"]

    words = f"train visits.csv --target readmitted --unit {unit} --epsilon 8 --steps 3 --resume --json --force"
    with monkeypatch.context() as patch:
        patch.setattr(hg.PrivateTraining, "fit", interrupted)
        first = json.loads(hushgrad(words).out)
    key = split()
    second = hushgrad(words).json()
    assert (first["state"], second["state"], split()) == ("interrupted", "trained", key)
    assert first["test"]["examples"] == second["test"]["examples"]
    assert stat.S_IMODE(Path("run/internal/task.json").stat().st_mode) == 0o600
    assert not any(key.encode() in file.read_bytes() for file in Path("run/release").iterdir())


@pytest.mark.parametrize("change", ["key", "order", "holdout"])
@pytest.mark.parametrize("federated", [False, True])
def test_a_run_is_not_resumed_on_another_split(tmp_path, monkeypatch, change, federated):
    def interrupted(run, **_):
        next(iter(run))
        raise KeyboardInterrupt

    def train(table, **options):
        task = hg.open_table(table, unit="row", schema=SCHEMA, **options)
        length = {"protect": "record", "clients": 2, "rounds": 3} if federated else {"steps": 3, "dataset_size": 500}
        return hg.train(task, run, epsilon=8, **length, resume=True, force=True, progress=False)

    run, table = tmp_path / "run", visits(600)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(hg.FederatedTraining if federated else hg.PrivateTraining, "fit", interrupted)
        train(table)
    options = {"key": {}, "order": {"split_from": run}, "holdout": {"holdout": 0}}[change]
    with pytest.raises(hg.SettingError, match=r"holds out other units|holdout is None here, but 0\.2"):
        train(table.reverse() if change == "order" else table, **options)
    assert train(table, split_from=run).state == "trained"


def test_rows_that_were_trained_on_never_pass_for_held_out(hushgrad, saved):
    def notes(words):
        return " ".join(hushgrad(f"{train} {words}").json()["test"].get("notes", ()))

    Path("schema.json").write_text(json.dumps(SCHEMA))
    visits(3000).sort("age").write_csv("sorted.csv")
    train = "train --schema schema.json --unit row --epsilon 4 --steps 2 --force --json"
    assert notes("visits.csv") == notes("visits.csv --init-from run/release --out same") == ""
    assert "may have been trained on" in notes("sorted.csv --init-from run --out other")
    assert "not the run's" in hushgrad("evaluate run sorted.csv --unit row --epsilon 1").refusal()
    # As when a run that was to overwrite this one has crashed.
    Path("run/checkpoint").mkdir()
    Path("run/checkpoint/task.json").write_text(json.dumps({"holdout": {"key": "ab", "chance": 0.6}}))
    scored = hushgrad("evaluate run visits.csv --unit row --epsilon 1 --json").json()["guarantee"]["dataset_size"]
    assert scored + hg.load("run").guarantee.dataset_size == 3000


def test_ids_that_are_read_another_way_are_another_split(hushgrad, saved):
    train, evaluate = f"{TRAIN} --steps 2 --force --json", "evaluate run visits.csv --unit patient_id --epsilon 1"
    trained = hushgrad(f"{train} --ids exact").json()["guarantee"]["dataset_size"]
    assert "--ids exact" in hushgrad(f"{evaluate} --insecure-seed 0").refusal()
    scored = hushgrad(f"{evaluate} --insecure-seed 0 --ids exact --json").json()["guarantee"]["dataset_size"]
    assert trained + scored == visits(3000)["patient_id"].n_unique()


def test_a_ledgers_unit_can_be_used_however_a_table_spells_its_column(hushgrad):
    visits(3000).rename({"patient_id": "Patient ID"}).write_csv("export.csv")
    ledger = hg.Ledger("ledger.json", epsilon=20, delta=1e-5, unit="patient_id")
    train = "train export.csv --target readmitted --epsilon 4 --steps 2 --force --ledger ledger.json --json"
    assert "use its unit" in hushgrad(f"{train} --unit row").refusal()
    assert hushgrad(f"{train} --unit patient_id").json()["guarantee"]["unit"] == "patient_id"
    assert hushgrad("evaluate run export.csv --unit patient_id --epsilon 1 --ledger ledger.json").status == 0
    assert len(ledger.entries) == 2


def test_a_complete_schema_learns_nothing_and_describes_the_model_without_data():
    task, empty = (hg.open_table(source, unit="patient_id", schema=SCHEMA) for source in (visits(300), None))
    assert task.preprocessing is None
    assert (task.description, task.provenance) == (empty.description, empty.provenance)
    assert task.description["class_names"] == ["No", "Yes"]


def test_a_partial_schema_is_kept_and_the_rest_is_learned():
    schema = {"columns": [SCHEMA["columns"][0], {"name": "days", "kind": "category"}]}
    task = hg.open_table(visits(3000), target="readmitted", unit="row", schema=schema, drop=["ward"], holdout=0)
    columns = fit_preprocessor(task, Settings(epsilon=4, steps=1, insecure_seed=0)).description["encoding"]["columns"]
    assert (columns[0], "3" in columns[1]["categories"]) == (SCHEMA["columns"][0], True)
    assert {"temperature", "ward"} & {column["name"] for column in columns} == {"temperature"}


def test_a_learned_schema_is_used_only_with_the_spend_of_its_release(hushgrad, saved):
    def encoding(run):
        return json.loads(Path(run, "release/model.json").read_text())["encoding"]

    hushgrad(f"{TRAIN} --steps 2 --json").json()
    hushgrad(f"{TRAIN} --steps 2 --drop age --out other --json").json()
    for place, words in enumerate(["--init-from run", "--init-from run --schema run"]):
        assert hushgrad(f"{TRAIN} --steps 2 {words} --out more{place} --json").json()["guarantee"]["epsilon"] > 7.9
        assert encoding(f"more{place}") == encoding("run")
    Path("copy.json").write_text(json.dumps(encoding("more0")))
    for words in (
        f"{TRAIN} --schema run",
        f"{TRAIN} --schema copy.json",
        f"{TRAIN} --schema run --init-from other",
        f"{TRAIN.replace('train', 'tune')} --schema run",
        f"{TRAIN.replace('train', 'federate')} --schema run --protect record --clients 2",
    ):
        assert "learned from private data" in hushgrad(f"{words} --out refused").refusal()
    table = visits(3000)
    with pytest.raises(hg.SettingError, match="learned from private data"):
        PrivateClassifier(4, schema="run").fit(table.drop("readmitted"), table["readmitted"])
    shared = for_federation(hg.open_table("visits.csv", unit="patient_id", schema="run"))
    assert "an earlier run learned" in shared.provenance.public[-1]
    assert "earlier run that learned the schema" in shared.provenance.not_covered[-1]


def test_a_copy_of_the_table_is_no_public_stand_in(hushgrad, saved):
    visits(3000).reverse().write_parquet("copy.parquet")
    words = "plan visits.csv --target readmitted --unit row --epsilon 1 --steps 2 --stand-in copy.parquet"
    assert "stand-in" in hushgrad(words).refusal()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("visits.csv --target readmitted", "give --unit row"),
        ("visits.csv --unit row", "needs --target"),
        ("visits.csv --target readmited --unit row", "Did you mean 'readmitted'"),
        ("visits.csv --target ward --unit ward", "cannot also be the unit"),
        ("visits.csv --target ward --unit row --task regression", "holds no number"),
        ("visits.csv --target ward --unit row --holdout 1", "holdout must be from 0 to 0.9"),
        ("visits.csv --target ward --unit row --holdout 0.1 --test visits.csv", "not both"),
        ("visits.csv --target ward --unit row --model cnn", "'linear', 'mlp'"),
        ("visits.csv --target ward --unit row --classes 3", "Leave out --classes"),
        ("visits.csv --unit row --schema visits.csv", "Cannot read the schema"),
        ("example:adult --target age", "--target is for a table of your own"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(hushgrad, saved, words, message):
    assert message in hushgrad(f"train {words} --epsilon 1").refusal()
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 4}, "upgrade Hushgrad"),
        ({"clases": []}, "Did you mean 'classes'"),
        ({"classes": ["No", "No "]}, "twice"),
        ({"classes": ["a", "b"]}, "none of the schema's classes"),
        ({"range": [0, 1]}, "or else a range"),
        ({"columns": [{"name": "age", "knots": [2, 1]}]}, "for column 'age', knots must .* rising"),
        ({"columns": [{"name": "age", "knots": "old"}]}, "must be a list"),
        ({"columns": [{"name": "age", "knots": [0, 1], "centres": [0, 1]}]}, "must list 1 numbers"),
        ({"columns": [{"name": "sex", "categories": ["f", "NA"]}]}, "means a missing value"),
        ({"columns": [{"name": "sex", "categories": ["f"], "usual": "x"}]}, "usual must be"),
        ({"columns": [{"name": "sex", "categories": ["f"], "values": [1]}]}, "values go with knots"),
        ({"link": "log"}, "link needs a range"),
        ({"columns": [{"name": "sex"}]}, "give its categories"),
        ({"columns": [{"name": "patient_id", "kind": "category"}]}, "neither is ever an input"),
        ({"columns": [{"name": "agee", "kind": "number"}]}, "Did you mean 'age'"),
    ],
)
def test_a_wrong_schema_is_refused_by_its_place(change, message):
    with pytest.raises(hg.HushgradError, match=message):
        hg.open_table(visits(50), unit="patient_id", schema=SCHEMA | change)


@pytest.mark.parametrize(
    ("column", "note"),
    [
        (pl.col("readmitted").alias("billed"), "nearly perfect"),
        (pl.lit("no").alias("readmitted"), "No training row has the label 'yes'"),
        (pl.col("age"), None),
    ],
)
def test_a_leaked_or_constant_target_gets_a_note(hushgrad, column, note):
    table = visits(3000).select("patient_id", "age", readmitted=np.random.default_rng(0).choice(["no", "yes"], 3000))
    table.with_columns(column).write_csv("visits.csv")
    notes = hushgrad(f"{TRAIN} --epochs 3 --json").json()["test"].get("notes", [])
    assert [note in each for each in notes] == [True] * (note is not None)


def test_errors_of_ten_thousand_or_more_are_written_out():
    lines = metric_lines({"rmse": 45271.3, "mean_baseline_rmse": 155540.0, "r2": 0.9})
    assert lines[0].split() == ["RMSE", "45,271", "155,540", "for", "the", "mean"]


def test_groups_line_up_whatever_their_script():
    groups = {name: {"examples": 7, "accuracy": 0.5} for name in ("婦人科", "ward")}
    rows = metric_lines({"accuracy": 0.5, "groups": groups})[-2:]
    assert len({cell_len(row) for row in rows}) == 1


def test_notes_are_shown_without_test_data(hushgrad, saved):
    Path("schema.json").write_text(json.dumps(SCHEMA | {"classes": ["No", "Ja"]}))
    result = hushgrad(f"{TRAIN} --epochs 2 --holdout 0 --schema schema.json")
    assert "a label that the model does not know ('yes')" in result.err


def test_a_list_of_columns_is_told_to_repeat_the_option(hushgrad, saved):
    assert "may be repeated" in hushgrad(f"{TRAIN} --drop age,sex").refusal()
