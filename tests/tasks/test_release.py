import csv
import gzip
import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from torch import nn

import hushgrad as hg
from hushgrad.tables import adult

# As version 1 of model.json was first written, with what that code's models gave for the first training rows.
STORED = Path(__file__).parent / "stored_releases"
EXPECTED = json.loads((STORED / "expected.json").read_text())


def inputs(name):
    if name == "adult":
        with gzip.open(Path(adult.__file__).with_name("train.csv.gz"), "rt") as file:
            return [row for row, _ in zip(csv.DictReader(file), range(3), strict=False)]
    return np.array(EXPECTED[name]["inputs"], np.uint8 if name == "images" else float)


def edited(tmp_path, name, edit):
    folder = shutil.copytree(STORED / name, tmp_path / "release")
    described = json.loads((folder / "model.json").read_text())
    edit(described)
    (folder / "model.json").write_text(json.dumps(described))
    return folder


@pytest.mark.parametrize("name", EXPECTED)
def test_a_first_version_release_predicts_as_its_own_code_did(name):
    state = torch.get_rng_state()
    release, expected = hg.load(STORED / name), np.array(EXPECTED[name]["probabilities"])
    np.testing.assert_allclose(release.predict_proba(inputs(name)), expected, atol=1e-5)
    assert release.predict(inputs(name)).tolist() == release.classes[expected.argmax(1)].tolist()
    assert release.classes.tolist() == {"adult": ["<=50K", ">50K"], "table": [0, 1, 2], "images": [0, 1]}[name]
    assert torch.equal(state, torch.get_rng_state())


def test_a_table_may_come_in_any_form_and_column_order(tmp_path):
    release, rows = hg.load(STORED / "adult"), inputs("adult")
    frame = pl.DataFrame(rows).cast({"age": pl.Int32})
    frame = frame.select(reversed(frame.columns)).rename(str.upper)
    frame.write_csv(tmp_path / "new.csv", separator=";")
    saved = {"format": hg.TableFormat(separator=";")}
    array = [[row[name] for name in release.columns] for row in rows]
    for data, options in ((frame, {}), (pd.DataFrame(rows), {}), (array, {}), (tmp_path / "new.csv", saved)):
        np.testing.assert_allclose(
            release.predict_proba(data, **options), EXPECTED["adult"]["probabilities"], atol=1e-5
        )
    assert release.predict_proba(frame[:0]).shape == (0, 2)
    with pytest.raises(hg.DataError, match=r"needs 'age', 'sex'.*Did you mean 'AGES'"):
        release.predict(frame.rename({"AGE": "AGES"}).drop("SEX"))


def test_a_column_of_which_no_value_is_known_gets_a_warning():
    rows = [{**inputs("adult")[0], "sex": "M"}] * 10
    with pytest.warns(hg.UtilityWarning, match="column 'sex'") as caught:
        hg.load(STORED / "adult").predict(rows)
    assert len(caught) == 1


def test_images_must_be_saved_as_the_training_images_were():
    release, images = hg.load(STORED / "images"), inputs("images")
    for wrong, message in ((images / 255, "uint8"), (images[0], "first axis"), ([[1], [1, 2]], "one shape")):
        with pytest.raises(hg.DataError, match=message):
            release.predict(wrong)


def test_a_users_own_model_is_filled_with_the_released_weights(tmp_path):
    model, x = nn.Linear(3, 1), torch.randn(64, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run = hg.PrivateTraining(model, optimizer, (x,), lambda m, b: m(b[0]).sum(1), noise_multiplier=1, steps=1)
    run.fit()
    run.release(tmp_path)
    with pytest.raises(hg.DataError, match=r"hg.load\(path, model="):
        hg.load(tmp_path)
    with pytest.raises(hg.ModelError, match="another model"):
        hg.load(tmp_path, model=nn.Linear(4, 1))
    release = hg.load(tmp_path, model=lambda: nn.Linear(3, 1))
    np.testing.assert_allclose(release.predict(x.double().numpy()), model(x).detach(), atol=1e-6)
    with pytest.raises(hg.ModelError, match="no probabilities"):
        release.predict_proba(x)


def test_weights_must_be_those_that_the_guarantee_is_for(tmp_path):
    folder = edited(tmp_path, "table", lambda described: None)
    weights, guarantee = folder / "model.safetensors", folder / "guarantee.json"
    before = hashlib.sha256(weights.read_bytes()).hexdigest()
    weights.write_bytes(b"no tensors")
    with pytest.raises(hg.DataError, match="hashes differ"):
        hg.load(tmp_path)
    guarantee.write_text(guarantee.read_text().replace(before, hashlib.sha256(b"no tensors").hexdigest()))
    with pytest.raises(hg.DataError, match="damaged"):
        hg.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("table", lambda d: d.update(format_version=99)),
        ("table", lambda d: d["architecture"].update(shape=[10**6, 10**6])),
        ("table", lambda d: d["architecture"].update(name=["linear"])),
        ("table", lambda d: d.pop("class_names")),
        ("table", lambda d: d.update(class_names=["a", "a", "b"])),
        ("images", lambda d: d["encoding"].update(spread=float("nan"))),
        ("images", lambda d: d["architecture"].update(shape=[90])),
        ("adult", lambda d: d["encoding"]["columns"].pop()),
        ("adult", lambda d: d["encoding"].update(columns=[None])),
        ("adult", lambda d: d["encoding"]["columns"][0].update(thresholds=list(range(10**5)))),
        ("adult", lambda d: d.update(calibration="none")),
    ],
)
def test_a_damaged_description_is_named(tmp_path, name, edit):
    with pytest.raises(hg.DataError, match=r"model\.json' is damaged"):
        hg.load(edited(tmp_path, name, edit)).predict(inputs(name))
