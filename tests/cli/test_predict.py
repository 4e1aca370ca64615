import csv
import io
import json
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import accuracy_score, log_loss, mean_absolute_error, roc_auc_score

import hushgrad as hg
from hushgrad.cli import main
from hushgrad.tables import delimited

STORED = Path(__file__).parents[1] / "tasks" / "stored_releases"


def visits(rows, seed):
    random = np.random.default_rng(seed)
    age, ward = random.integers(20, 90, rows), random.choice(["North", "South"], rows)
    risk = age + 15 * (ward == "North") + random.normal(0, 8, rows)
    outcome = np.where(risk > 85, "=back()", "Home")
    patient = [f"P{seed}-{row // 2}" for row in range(rows)]
    return pl.DataFrame({"patient": patient, "age": age, "ward": ward, "outcome": outcome, "cost": 100 * risk})


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    visits(3000, 0).write_csv(folder / "visits.csv")
    visits(400, 1).write_csv(folder / "new.csv")
    for target, other in (("outcome", "cost"), ("cost", "outcome")):
        options = f"--target {target} --drop {other} --unit patient --epsilon 20 --steps 20 --insecure-seed 0"
        with pytest.raises(SystemExit, match="0"):
            main(["train", str(folder / "visits.csv"), *options.split(), "--out", str(folder / target)])
    return folder


@pytest.fixture
def here(runs, tmp_path):
    shutil.copytree(runs, tmp_path, dirs_exist_ok=True)


def test_predictions_come_from_the_release_alone_in_order_and_stay_private(hushgrad, here, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 2000)
    shutil.move("outcome/release", "shared")
    summary = hushgrad("predict shared new.csv --keep patient --out scored/p.csv --json").json()
    new, scored = pl.read_csv("new.csv"), pl.read_csv("scored/p.csv")
    assert summary["columns"] == scored.columns == ["patient", "prediction", "probability_Home", "probability_=back()"]
    assert (summary["rows"], scored["patient"].to_list()) == (400, new["patient"].to_list())
    assert roc_auc_score(new["outcome"] != "Home", scored[:, 3]) > 0.9
    threshold = json.loads(Path("shared/model.json").read_text())["calibration"]["threshold"]
    assert scored["prediction"].to_list() == np.where(scored[:, 3] > threshold, "'=back()", "Home").tolist()
    np.testing.assert_allclose(scored[:, 2:], hg.load("shared").predict_proba(new.reverse())[::-1], atol=2e-6)
    assert os.name != "posix" or Path("scored/p.csv").stat().st_mode & 0o777 == 0o600


def test_a_regression_goes_to_standard_output_in_the_targets_units(hushgrad, here):
    scored, cost = pl.read_csv(hushgrad("predict cost new.csv").out.encode()), pl.read_csv("new.csv")["cost"]
    assert scored.columns == ["prediction"]
    assert mean_absolute_error(cost, scored) < 0.6 * mean_absolute_error(cost, [cost.median()] * 400)


def test_no_kept_cell_or_name_can_run_in_a_spreadsheet(hushgrad, here):
    cells = ["=1+1", " @SUM(1)", "-2+3", "a;=1", "\t+x", "\x1b[2J", "-1.5", "007", 'say "a, b"']
    pl.DataFrame({"=id": cells, "age": 50, "ward": "north"}).write_parquet("odd.parquet")
    kept = [row[0] for row in csv.reader(io.StringIO(hushgrad("predict cost odd.parquet --keep =id").out))]
    assert kept == ["'=id", "'=1+1", "' @SUM(1)", "'-2+3", "a;'=1", "'\t+x", "\ufffd[2J", *cells[6:]]


def test_a_refusal_leaves_every_file_as_it_was(hushgrad, here, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_CHARACTERS", 2000)
    Path("p.csv").write_text("earlier")
    Path("cut.csv").write_text(Path("new.csv").read_text() + "P9,40\n")
    pl.read_csv("new.csv").write_csv("semicolons.csv", separator=";")
    before = sorted(Path().rglob("*"))
    for words, message in {
        "new.csv --out p.csv": "--overwrite",
        "cut.csv --out p.csv --overwrite": "Row 402",
        "new.csv --out new.csv --overwrite": "replace the input",
        "new.csv --out cost/release/p.csv": "made to be shared",
        "new.csv --keep patent": "Did you mean 'patient'",
        "new.csv --json": "--out",
    }.items():
        assert message in hushgrad(f"predict cost {words}").refusal()
    assert (sorted(Path().rglob("*")), Path("p.csv").read_text()) == (before, "earlier")
    assert hushgrad("predict cost semicolons.csv").out == hushgrad("predict cost new.csv").out


@pytest.mark.parametrize(
    "command", ["train --model scatter --steps 2", "federate --protect record --clients 3 --rounds 2 --classes 2"]
)
def test_other_kinds_of_run_can_predict(hushgrad, command):
    bright = np.arange(120) % 2
    images = np.random.default_rng(0).integers(0, 100, (120, 8, 8)) + 150 * bright[:, None, None] * np.eye(8)
    np.savez("images.npz", x=images.astype(np.uint8), y=bright, x_test=images[:40].astype(np.uint8), y_test=bright[:40])
    accuracy = hushgrad(f"{command} images.npz --epsilon 8 --force --out run --json").json()["test"]["accuracy"]
    assert accuracy_score(bright[:40], hg.load("run").predict("images.npz")) == pytest.approx(accuracy)


def test_images_need_no_labels(hushgrad):
    expected = json.loads((STORED / "expected.json").read_text())["images"]
    images = np.array(expected["inputs"], np.uint8)
    np.savez("new.npz", pictures=images, name=["a", "b", "c"])
    Path("t10k-images-idx4-ubyte").write_bytes(struct.pack(">HBB4I", 0, 8, 4, *images.shape) + images.tobytes())
    for words in ("new.npz --keep name", ".", "t10k-images-idx4-ubyte"):
        scored = pl.read_csv(hushgrad("predict", str(STORED / "images"), *words.split()).out.encode())
        np.testing.assert_allclose(scored[:, -2:], expected["probabilities"], atol=1e-5)


def test_evaluate_scores_what_predict_gives_and_hides_how_many_rows_it_cannot_score(hushgrad, here):
    exact = "--unit patient --epsilon 10000 --insecure-seed 0 --json"
    new = pl.read_csv("new.csv")
    strange = visits(20, 2).with_columns(outcome=pl.lit("moved"))
    pl.concat([new, strange]).write_csv("test.csv")
    result = hushgrad(f"evaluate outcome --test test.csv --group ward --groups NORTH,south --loss-limit 20 {exact}")
    figures, release, back = result.json(), hg.load("outcome"), new["outcome"] != "Home"
    assert "20 rows" in result.err
    assert (figures["guarantee"]["dataset_size"], figures["guarantee"]["adjacency"]) == (210, "zero-out")
    overall = {name: estimate["value"] for name, estimate in figures["overall"].items()}
    assert overall["accuracy"] == pytest.approx(accuracy_score(back, release.predict(new) != "Home"), abs=0.002)
    assert overall["loss"] == pytest.approx(log_loss(back, release.predict_proba(new)), abs=0.01)
    assert figures["groups"]["NORTH"]["units"]["value"] == pytest.approx((new["ward"] == "North").sum() / 2, abs=0.5)

    error = hushgrad(f"evaluate cost/release --test new.csv {exact}").json()["overall"]["absolute error"]["value"]
    assert error == pytest.approx(mean_absolute_error(new["cost"], hg.load("cost").predict(new)), rel=0.01)


def test_a_first_version_release_is_still_evaluated(hushgrad):
    assert hushgrad("evaluate", str(STORED / "adult"), "example:adult", "--epsilon", "1", "--json").json()["overall"]


def test_evaluate_on_the_training_table_scores_only_the_held_out_units(hushgrad, here):
    command = "evaluate outcome visits.csv --epsilon 1 --insecure-seed 0 --json --unit"
    trained = hg.load("outcome").guarantee.dataset_size
    assert hushgrad(f"{command} patient").json()["guarantee"]["dataset_size"] == 1500 - trained
    assert "held units out by 'patient'" in hushgrad(f"{command} row").refusal()


def test_a_table_in_place_of_the_run_is_named(hushgrad):
    Path("new.csv").write_text("age\n1\n")
    assert "'new.csv' is a file, where a run's folder" in hushgrad("predict new.csv run").refusal()


def test_a_table_without_a_header_is_trained_on_scored_and_predicted_as_one_with(hushgrad, here):
    for name in ("visits", "new"):
        pl.read_csv(f"{name}.csv").write_csv(f"{name}.data", include_header=False, separator="|")
    columns = "--columns patient,age,ward,outcome,cost"
    train = "train visits.data --target cost --drop outcome --unit patient --epsilon 20 --steps 20 --insecure-seed 0"
    for words in (
        train,
        "predict cost new.data",
        "evaluate cost visits.data --unit patient --epsilon 1 --insecure-seed 0",
    ):
        assert "--columns A,B,C" in hushgrad(words).refusal()
    assert hushgrad(f"{train} {columns}").status == 0
    assert hushgrad(f"predict run new.data {columns}").out == hushgrad("predict cost new.csv").out
    evaluate = "--unit patient --epsilon 1 --insecure-seed 0 --json"
    scored = hushgrad(f"evaluate run visits.data {evaluate} {columns}").json()
    assert scored["overall"] == hushgrad(f"evaluate cost visits.csv {evaluate}").json()["overall"]


def test_predict_finds_the_header_by_the_releases_columns(hushgrad, here):
    european = pl.read_csv("new.csv").write_csv(separator=";", decimal_comma=True)
    Path("export.csv").write_text(f"New visits; by age\n\n{european}")
    assert hushgrad("predict outcome export.csv").out == hushgrad("predict outcome new.csv").out


def test_a_device_is_checked_and_changes_no_prediction(hushgrad, here, monkeypatch):
    assert hushgrad("predict outcome new.csv --device cpu").out == hushgrad("predict outcome new.csv").out
    assert "device 'abacus' cannot be used" in hushgrad("predict outcome new.csv --device abacus").refusal()
    monkeypatch.setattr("hushgrad.tasks.settings.usable_device", str)
    assert all(parameter.is_meta for parameter in hg.load("outcome", device="meta").model.parameters())
