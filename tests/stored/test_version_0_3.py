"""What version 0.3.0 (commit 59045bb) stored opens whole, predicts the same, and resumes without a second charge.

`v0.3.0/` holds its files. `visits.csv` is synthetic, and `adult-rows.csv` is five rows of UCI Adult (Becker and Kohavi,
1996; CC BY 4.0). The `stopped-` runs were interrupted halfway through the commands below.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import hushgrad as hg
from hushgrad.cli import main
from hushgrad.tasks.run_directory import RunDirectory

STORED = Path(__file__).with_name("v0.3.0")
EXPECTED = json.loads((STORED / "expected.json").read_text())
TABLE = "visits.csv --unit patient --epsilon 8 --force"
STOPPED = {
    "stopped-table": f"train {TABLE} --target ill --steps 40 --ledger ledger.json",
    "stopped-adult": "train example:adult --epsilon 1 --steps 20 --force",
    "stopped-federation": f"federate {TABLE} --schema schema.json --clients 3 --protect record --trust distributed "
    "--rounds 8 --ledger silos-ledger.json",
}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))


def run(words):
    with pytest.raises(SystemExit) as stopped:
        main(words.split())
    assert stopped.value.code == 0


def spent():
    return [(hg.Ledger(file).spent, len(hg.Ledger(file).entries)) for file in ("ledger.json", "silos-ledger.json")]


def test_releases_predict_the_same():
    rows = pl.read_csv("visits.csv")[:5]
    np.testing.assert_allclose(hg.load("classifier").predict_proba(rows), EXPECTED["classifier"], atol=1e-6)
    np.testing.assert_allclose(hg.load("regression").predict(rows), EXPECTED["regression"], rtol=1e-6)
    np.testing.assert_allclose(hg.load("adult").predict_proba("adult-rows.csv"), EXPECTED["adult"], atol=1e-6)


@pytest.mark.parametrize("folder", ["classifier", "regression", "adult"])
def test_guarantees_recompute_to_their_stated_epsilon(folder):
    stated = json.loads(Path(folder, "release", "guarantee.json").read_text())["epsilon"]
    assert hg.Guarantee.read(folder).epsilon == pytest.approx(stated, rel=1e-6)


def test_a_ledger_has_spent_the_same():
    assert spent()[0] == (pytest.approx(EXPECTED["spent"], rel=1e-6), 3)


def test_a_run_still_knows_its_held_out_units(capsys):
    run("evaluate classifier visits.csv --unit patient --epsilon 4 --json")
    found = json.loads(capsys.readouterr().out)
    assert (
        found["guarantee"]["dataset_size"]
        == json.loads(Path("evaluation.json").read_text())["guarantee"]["dataset_size"]
    )


def test_an_adult_run_that_has_finished_is_reported(capsys):
    words = f"{STOPPED['stopped-adult']} --out stopped-adult --resume --json"
    run(words)
    capsys.readouterr()
    run(words)
    assert json.loads(capsys.readouterr().out)["state"] == "finished earlier"


def test_a_run_that_starts_from_an_adult_release_inherits_its_spend_and_resumes(monkeypatch):
    words = "train example:adult --epsilon 1 --steps 4 --force --init-from adult --out second"
    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "remove_checkpoint", lambda self: None)
        run(words)
    first = hg.Guarantee.read("second")
    shutil.rmtree("second/release")
    shutil.rmtree("second/internal")
    run(f"{words} --resume")
    assert hg.Guarantee.read("second").run_id == first.run_id
    assert first.epsilon > hg.Guarantee.read("adult").epsilon
    assert hg.load("second").description["encoding"] == hg.load("adult").description["encoding"]


@pytest.mark.parametrize("folder", STOPPED)
def test_an_interrupted_run_resumes_without_a_second_charge(folder, capsys):
    before = spent()
    (journal,) = Path(folder, "checkpoint").glob(".steps-*.json")
    run(f"{STOPPED[folder]} --out {folder} --resume --json")
    assert json.loads(capsys.readouterr().out)["state"] == "trained"
    assert hg.Guarantee.read(folder).run_id in journal.name
    assert spent() == before
