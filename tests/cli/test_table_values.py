"""What a table's values mean: their spelling, missing values as pandas reads them, and identifiers."""

import csv
import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from pandas._libs.parsers import STR_NA_VALUES

import hushgrad as hg
from hushgrad.sklearn import PrivateClassifier
from hushgrad.tables.cells import Cells
from hushgrad.tables.letter_case import join_spellings, opposite_label
from hushgrad.tables.schema import indices_in
from hushgrad.tasks import Settings, fit_preprocessor
from hushgrad.tasks.column_names import is_identifier

ROWS = 2400
AGE = np.random.default_rng(0).integers(20, 90, ROWS)
QUICK = {"epsilon": 8, "epochs": 3, "insecure_seed": 0}


def opened(table, **options):
    return hg.open_table(table, **{"target": "y", "unit": "row", "holdout": 0, **options})


def trained(table, out, **options):
    hg.train(opened(table, **options), out, progress=False, **QUICK)
    return hg.load(out)


def encoding_of(table, **options):
    return fit_preprocessor(opened(table, **options), Settings(**QUICK)).description["encoding"]


@pytest.mark.parametrize(
    "labels",
    [("No", "Yes"), ("FALSE", "TRUE"), ("3", "7"), ("None", "Très  élevé"), ("AA", "Aa", "aa")],
    ids="/".join,
)
def test_predictions_equal_the_tables_labels(hushgrad, labels):
    y = np.array(labels)[(AGE - 20) * len(labels) // 70]
    pl.DataFrame({"age": AGE, "y": y}).write_csv("table.csv")
    release = trained("table.csv", "run")
    assert np.mean(release.predict("table.csv") == pl.read_csv("table.csv")["y"].to_numpy()) > 0.85
    rows = list(csv.DictReader(hushgrad("predict run table.csv").out.splitlines()))
    assert np.mean([row["prediction"] for row in rows] == y) > 0.85
    assert set(rows[0]) == {"prediction", *(f"probability_{label}" for label in labels)}


@pytest.mark.parametrize("labels", [("01", "02"), ("007", "038.9", "250")], ids="/".join)
def test_labels_keep_their_leading_zeros(tmp_path, labels):
    y = np.array(labels)[(AGE - 20) * len(labels) // 70]
    table = pl.DataFrame({"age": AGE, "y": y})
    assert np.mean(trained(table, tmp_path).predict(table) == y) > 0.85


def test_a_number_is_one_class_however_it_is_padded_and_one_persons_padding_is_not_shown():
    y = np.resize(["01", "01", "1", "02"], ROWS).astype(object)
    y[:1000] = "0001"
    table = pl.DataFrame({"age": AGE, "who": np.maximum(np.arange(ROWS), 999), "y": y.tolist()})
    assert encoding_of(table, unit="who")["classes"] == ["01", "02"]


def test_one_persons_spelling_is_not_shown_however_many_rows_it_has():
    y = np.where(np.arange(ROWS) < 1500, "yES", np.where(AGE > 55, "Yes", "No"))
    table = pl.DataFrame({"age": AGE, "who": np.maximum(np.arange(ROWS), 1499), "y": y})
    assert encoding_of(table, unit="who")["classes"] == ["No", "Yes"]


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"AA": 810, "Aa": 180, "aa": 10}, {"AA": 810, "Aa": 180, "aa": 10}),
        ({"aabb": 400, "AABB": 300}, {"aabb": 400, "AABB": 300}),
        ({"AB": 980, "ab": 20}, {"AB": 1000}),
        ({"YES": 300, "yes": 400, "No": 200, "NO": 100}, {"No": 300, "yes": 700}),
        ({"Stage II": 300, "STAGE  II": 200}, {"Stage II": 500}),
        ({"M": 300, "m": 200, "F": 100, "f": 400}, {"f": 500, "M": 500}),
        ({"M": 300, "m": 200}, {"M": 300, "m": 200}),
    ],
)
def test_words_and_stray_spellings_join_and_common_codes_stay_apart(counts, expected):
    assert list(join_spellings(counts).items()) == list(expected.items())


def test_inputs_keep_common_codes_apart_and_give_strays_to_the_commonest():
    gene = np.resize(["aa", "aa", "Aa", "AA"], ROWS)
    smoker = np.resize(["YES", "yes", "No"], ROWS)
    columns = encoding_of(pl.DataFrame({"gene": gene, "smoker": smoker, "y": AGE > 55}))["columns"]
    assert sorted(columns[0]["categories"]) == ["AA", "Aa", "aa"]
    assert columns[1]["categories"] == ["no", "yes"]
    assert indices_in(["aa", "AA", "Yes"], Cells.of(["AA", "aA", " aa", "YES", "b"])).tolist() == [1, 0, 0, 2, -1]


def test_groups_join_words_and_initials_and_keep_codes_apart():
    task = opened(pl.DataFrame({"g": ["AA", "aa", "f", "F", "North", "NORTH"], "y": range(6)}), group="g")
    assert task.groups.tolist() == ["AA", "aa", "F", "F", "north", "north"]


def test_a_label_too_rare_to_learn_is_spelt_like_its_opposite():
    assert list(map(opposite_label, ["No", "FALSE", "n", "0", "Well"])) == ["Yes", "TRUE", "y", "1", None]


def test_an_estimator_keeps_labels_that_read_as_numbers_or_as_missing():
    y = np.array(["01", "1", "NA", "x-1"])[AGE % 4]
    assert PrivateClassifier(**QUICK).fit(AGE[:, None], y).classes_.tolist() == ["01", "1", "NA", "x-1"]


def test_a_release_with_lower_case_labels_predicts_as_its_own_code_did():
    folder = Path(__file__).parents[1] / "tasks" / "stored_releases" / "lower_case"
    expected = json.loads((folder / "expected.json").read_text())
    release = hg.load(folder)
    with pytest.warns(hg.UtilityWarning, match="does not know"):
        probabilities = release.predict_proba(expected["rows"])
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-5)
    assert release.classes.tolist() == ["no", "yes"]


@pytest.mark.parametrize("schema", [None, {"columns": [{"name": "test", "categories": ["None", "High"]}]}])
@pytest.mark.filterwarnings("ignore:.*does not know")
def test_a_file_gives_the_same_model_and_predictions_through_pandas_and_polars(tmp_path, schema):
    random = np.random.default_rng(0)
    blanks = sorted(STR_NA_VALUES)
    values = {
        "test": ["High"] * 10 + ["None"] * 20 + blanks,
        "count": ["1", "2", "30"] * 10 + blanks,
        "code": ["007", "010", "100"],
        "flag": ["True", "FALSE", "true", ""],
        "seen": ["2024-01-02", "2023-05-06", "2021-12-31", ""],
        "ratio": ["0.1", "2.5", "Infinity"],
        "y": ["No", "Yes"],
    }
    path = tmp_path / "table.csv"
    pd.DataFrame({name: random.choice(cells, ROWS) for name, cells in values.items()}).to_csv(path, index=False)
    frames = [pd.read_csv(path), pd.read_csv(path, parse_dates=["seen"]), pl.read_csv(path, try_parse_dates=True)]
    release = trained(path, tmp_path / "run", schema=schema)
    assert len(release.columns) == 6
    for frame in frames:
        np.testing.assert_array_equal(release.predict_proba(frame), release.predict_proba(path))
        assert encoding_of(frame, schema=schema) == release.description["encoding"]


def test_only_a_column_that_is_newly_missing_gets_a_warning():
    X = pl.DataFrame({"age": AGE, "sparse": np.where(np.arange(ROWS) % 5, np.nan, AGE)})
    classifier = PrivateClassifier(**QUICK).fit(X, AGE > 55)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        classifier.predict(X)
    for name in X.columns:
        with pytest.warns(hg.UtilityWarning, match=f"'{name}' of X are missing"):
            classifier.predict(X.with_columns(pl.lit(np.nan).alias(name)))


def test_identifiers_are_told_from_features_by_name():
    identifiers = (
        "id, ID, patient_id, PatientID, PATIENTID, patient.no, patient_nbr, SK_ID_CURR, subject, USUBJID, MRN, ssn, "
        "NHS Number, E-mail, email_address, name, LastName, first name, phone, Phone Number, phone2, account_no, uuid, "
        "Unnamed: 0, __index_level_0__"
    )
    features = (
        "fluid, paid, COVID, valid, lipid, opioid, IDH1, diagnosis_code, admission_type_id, drug_name, has_phone, "
        "PhoneService, number_of_visits, patient_age, body_mass_index, turkey, years_at_address, emails_sent"
    )
    assert [name for name in identifiers.split(", ") if not is_identifier(name)] == []
    assert list(filter(is_identifier, features.split(", "))) == []


def test_an_identifier_is_published_only_if_a_schema_lists_it(hushgrad):
    table = pl.DataFrame({"age": AGE, "MRN": [f"case{min(row, 2000)}" for row in range(ROWS)], "y": AGE > 55})
    table.write_csv("table.csv")
    with pytest.warns(hg.UtilityWarning) as caught:
        encoding = encoding_of(table)
    assert "case2000" not in json.dumps(encoding)
    assert "'MRN'" in str(caught[0].message)
    assert "rows share values of 'MRN'" in str(caught[1].message)
    assert "case2000" in json.dumps(encoding_of(table, schema={"columns": [{"name": "MRN", "kind": "category"}]}))
    result = hushgrad("train table.csv --target y --unit row --epsilon 8 --epochs 3")
    assert "Left out as identifiers: 'MRN'" in result.out
    with pytest.raises(hg.DataError, match="no column to learn from"):
        opened(table.drop("age"))


def test_a_plan_promises_nothing_of_cells_that_it_may_not_use():
    texts = pl.DataFrame({"x": [f"letter {row}" for row in range(ROWS)], "y": AGE > 55})
    forecast = hg.plan(opened(texts), epsilon=3)
    assert "if its columns can be learned" in " ".join(str(forecast).split())
    assert "Free text" in forecast.to_dict()["assumption"]
    assert forecast.to_dict() == hg.plan(opened(texts.with_columns(x=AGE)), epsilon=3).to_dict()
