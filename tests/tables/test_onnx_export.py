import json
import subprocess
import sys
import unicodedata

import numpy as np
import polars as pl
import pytest
import torch
from table_releases import STORED, TARGETS, random_release

import hushgrad as hg
from hushgrad.tables.encoder import Encoder
from hushgrad.tables.reading import read_table
from hushgrad.tasks.table_predictions import interpret

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore::hushgrad.UtilityWarning")

CAFE = "Café d'été (x+y)"
COLUMNS = [
    {"name": "age", "knots": [18, 40.5, 90], "usual": 40, "missing": True, "scale": 0.7},
    {"name": "hour", "knots": [0, 8, 23], "values": [-1, 8, 17, 250.01], "usual": 17},
    {"name": "income", "thresholds": [0, 1e9]},
    {"name": "site", "categories": [1, 2, 10], "missing": True},
    {"name": "ward / room", "categories": ["north wing", CAFE, "none"]},
    {"name": "gene", "categories": ["Aa", "AA", "aa", "None"], "missing": True},
    {"name": "lab", "knots": [0, 10], "categories": ["<5", 999], "values": [3], "missing": True},
    {"name": "hushgrad/0", "categories": ["true", "false"]},
]
CELLS = {
    "age": [18, 30.25, 200, -5, np.nan, np.inf, -np.inf, 1e308],
    "hour": [0, 8, 8.5, 17, -1, 250.01, 250, np.nan],
    "income": [-1, 0, 1e9 - 1, 1e9, np.nan],
    "site": [1, 2, 10, 3, np.nan],
    "ward / room": [
        "north wing",
        " NORTH   Wing\t",
        "north",
        CAFE.upper(),
        unicodedata.normalize("NFD", CAFE),
        "",
        "NA",
    ],
    "gene": ["Aa", "AA", "aa", "aA", "None", "NONE", "", "n/a", "Bb", "7", "#NA"],
    "lab": ["<5", "999", "999.0", "3", " 3.0 ", "7.5", "-1e3", ".5", "high", "", "None", "inf", "1e999"],
    "hushgrad/0": ["True", "false", "", "maybe"],
}


def run_exported(release, file, table):
    kinds = release.export(file)
    onnx.checker.check_model(file, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    assert [each.name for each in session.get_inputs()] == list(release.columns)
    feeds = {
        name: (table[name].cast(float) if kind == "double" else table[name].cast(str).fill_null("")).to_numpy()
        for name, kind in kinds.items()
    }
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, feeds), strict=True))


def assert_agrees(release, file, table):
    outputs = run_exported(release, file, table)
    if release.classes is None:
        assert list(outputs) == ["prediction"]
        np.testing.assert_allclose(outputs["prediction"], release.predict(table), rtol=0, atol=1e-4)
    else:
        np.testing.assert_allclose(outputs["probabilities"], release.predict_proba(table), rtol=0, atol=1e-6)
        assert outputs["prediction"].tolist() == release.predict(table).tolist()


@pytest.fixture(scope="module")
def table():
    random = np.random.default_rng(0)
    return pl.DataFrame({name: random.choice(cells, 400) for name, cells in CELLS.items()})


@pytest.mark.parametrize("model", ["interactions", "linear", "mlp"])
@pytest.mark.parametrize("target", TARGETS)
def test_onnx_numpy_and_torch_agree_on_missing_unknown_and_oddly_spelt_cells(tmp_path, table, target, model):
    release = random_release(tmp_path / "release", COLUMNS, target, model)
    assert_agrees(release, tmp_path / "model.onnx", table)

    encoder = Encoder.from_dict(release.description["encoding"])
    codes = torch.from_numpy(encoder.encode(read_table(table).read(encoder.columns)))
    in_torch = interpret(release.description, release.model.double()(codes.double()))
    if release.classes is None:
        np.testing.assert_allclose(release.predict(table), in_torch.values, rtol=1e-5)
    else:
        np.testing.assert_allclose(release.predict_proba(table), in_torch.probabilities, atol=1e-5)


@pytest.mark.parametrize("name", ["adult", "classifier", "regression"])
def test_a_release_of_version_0_3_is_exported_and_explained_as_it_predicts(tmp_path, name):
    release = hg.load(STORED / name)
    table = pl.read_csv(STORED / ("adult-rows.csv" if name == "adult" else "visits.csv"), try_parse_dates=True)
    assert_agrees(release, tmp_path / "model.onnx", table)
    explanation = release.explain(table, row=2)
    score = (explanation.baseline + sum(explanation.reasons.contributions.values()))[0]
    if release.classes is None:
        assert score == pytest.approx(release.predict(table)[2])
    else:
        assert 1 / (1 + np.exp(-score)) == pytest.approx(release.predict_proba(table)[2, 1])


def test_turkish_and_full_width_categories_are_known(tmp_path):
    labels = ["\u0130zmir", "\uff21\u578b", "1\uff08a\uff09", "\u00c9", "\u00e9"]
    release = random_release(tmp_path / "release", [{"name": "place", "categories": labels}])
    cells = [*labels, "\u0130ZMIR", "izmir", "a\u578b", "1(A)", "other"]
    assert_agrees(release, tmp_path / "model.onnx", pl.DataFrame({"place": cells}))


def test_no_rows_give_no_predictions(tmp_path, table):
    outputs = run_exported(random_release(tmp_path / "release", COLUMNS), tmp_path / "model.onnx", table[:0])
    assert (outputs["prediction"].shape, outputs["probabilities"].shape) == ((0,), (0, 2))


def test_the_file_carries_the_guarantee_and_is_not_replaced_unasked(tmp_path):
    release = random_release(tmp_path / "release", COLUMNS, "three classes")
    release.export(tmp_path / "model.onnx")
    metadata = {entry.key: entry.value for entry in onnx.load(tmp_path / "model.onnx").metadata_props}
    (tmp_path / "guarantee.json").write_text(metadata["hushgrad.guarantee"])
    assert hg.Guarantee.read(tmp_path / "guarantee.json") == release.guarantee
    assert json.loads(metadata["hushgrad.classes"]) == [1, 2, 3]
    with pytest.raises(hg.HushgradError, match="already exists"):
        release.export(tmp_path / "model.onnx")


def test_a_column_named_like_an_output_and_a_model_of_arrays_are_refused(tmp_path):
    release = random_release(tmp_path / "release", [{"name": "prediction", "knots": [0, 1]}])
    with pytest.raises(hg.HushgradError, match="name of an exported model's output"):
        release.export(tmp_path / "model.onnx")
    with pytest.raises(hg.HushgradError, match="Only a built-in model of a table"):
        hg.load(STORED.parents[1] / "tasks/stored_releases/images").export(tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()


def test_predicting_explaining_and_exporting_a_table_model_load_no_torch(tmp_path):
    run = str(STORED / "classifier")
    script = f"""
import sys
import hushgrad as hg
from hushgrad.cli import app

app(["predict", {run!r}, {str(STORED / "visits.csv")!r}], standalone_mode=False)
str(hg.load({run!r}).explain())
hg.load({run!r}).export("model.onnx")
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path, stdout=subprocess.DEVNULL)
