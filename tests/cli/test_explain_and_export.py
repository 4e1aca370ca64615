import shutil
from pathlib import Path

import pytest
from table_releases import STORED

import hushgrad as hg


@pytest.fixture(autouse=True)
def saved(hushgrad):
    shutil.copytree(STORED / "classifier", "run")
    shutil.copy(STORED / "visits.csv", "visits.csv")


def test_explain_counts_rows_from_one_and_writes_a_page(hushgrad):
    found = hushgrad("explain run --data visits.csv --row 3 --out page.html --json").json()
    expected = hg.load("run").predict_proba("visits.csv")[2]
    assert list(found["reasons"]["probabilities"].values()) == pytest.approx(expected)
    assert Path("page.html").read_text().count("<svg") >= len(found["effects"])


def test_export_names_its_inputs_and_outputs(hushgrad):
    pytest.importorskip("onnx")
    found = hushgrad("export run --out model.onnx --json").json()
    assert (tuple(found["inputs"]), found["outputs"]) == (hg.load("run").columns, ["prediction", "probabilities"])
    assert "already exists" in hushgrad("export run --out model.onnx").refusal()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("explain run --row 2", "--data"),
        ("explain run --data visits.csv --row 9999", "only 1,200 rows"),
        ("explain run --out run/release/page.html", "is in a release"),
        ("export run --out model.csv", "must end in .onnx"),
    ],
)
def test_a_mistake_is_named(hushgrad, words, message):
    assert message in hushgrad(words).refusal()
