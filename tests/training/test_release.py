"""Contract rules 13 and 14: what a run writes, and where."""

import errno
import hashlib
import json
import re
import stat
from pathlib import Path

import pytest
import torch
from reference import assert_unchanged
from runs import classifier_run, separable
from safetensors.torch import load_file
from torch import nn

import hushgrad as hg


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def tied_model():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    return model


def test_a_release_holds_the_weights_and_a_guarantee_bound_to_them(tmp_path):
    model, fresh = tied_model(), tied_model()
    run = classifier_run(model).fit()
    run.release(tmp_path / "new" / "run")
    folder = tmp_path / "new" / "run" / "release"
    files = contents(folder)
    assert set(files) == {"model.safetensors", "guarantee.json", "guarantee.txt", "report.html", "contents.json"}
    fresh.load_state_dict(load_file(folder / "model.safetensors"))
    assert_unchanged(fresh, model.state_dict())
    guarantee = hg.Guarantee.read(folder)
    assert guarantee == run.guarantee
    assert guarantee.weights_sha256 == hashlib.sha256(files["model.safetensors"]).hexdigest()
    assert files["guarantee.txt"].decode().strip() == str(guarantee)


def test_the_guarantee_states_everything_a_reviewer_needs():
    provenance = hg.Provenance(initial_weights="from checkpoint X", public=("ten classes",), not_covered=("the scan",))
    run = classifier_run(clip=0.125, noise_multiplier=1.75, steps=37, provenance=provenance).fit()
    text = " ".join(str(run.guarantee).split())
    for fact in [
        *("example", "zero-out", "gradient", "0.125", "fixed before training", "expected batch size, 50"),
        *("Poisson", "0.25", "1.75", "37", "PLD", "1e-05", "whoever runs the training"),
        *("from checkpoint X", "ten classes", "the scan", "pretraining", "other runs", "tuning"),
        *(run.guarantee.weights_sha256, hg.__version__),
    ]:
        assert fact in text


def test_nothing_but_the_weights_in_a_release_or_in_metrics_depends_on_the_data(tmp_path):
    def public_outputs(name, count):
        run = classifier_run(data=separable(count), dataset_size=200)
        seen = [(step.metrics, repr(step)) for step in run]
        run.release(tmp_path / name)
        varying = b"(?<![.0-9])[0-9a-f]{16,}"  # The hashes of files, and the id of the run.
        files = {name: re.sub(varying, b"", text) for name, text in contents(tmp_path / name / "release").items()}
        weights = files.pop("model.safetensors")
        return seen, files, weights[: 8 + int.from_bytes(weights[:8], "little")]

    assert public_outputs("one", 150) == public_outputs("other", 251)


def test_internal_files_are_owner_only_and_say_what_they_are(tmp_path):
    classifier_run(steps=8).fit().release(tmp_path, internal={"test.json": {"accuracy": 1}})
    folder = tmp_path / "internal"
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {file.name for file in folder.iterdir()} == {"README.txt", "training.json", "test.json"}
    for file in folder.iterdir():
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        assert "INTERNAL" in file.read_text()[:30]
    assert [epoch["epoch"] for epoch in json.loads((folder / "training.json").read_text())["epochs"]] == [
        0,
        1,
    ]


def test_a_run_stopped_early_is_charged_in_full(tmp_path):
    run = classifier_run(steps=50)
    next(iter(run))
    run.release(tmp_path)
    assert hg.Guarantee.read(tmp_path).events[0].steps == 50


def test_a_run_is_never_overwritten_unasked(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    classifier_run().fit().release(tmp_path)
    before, run = contents(tmp_path), classifier_run().fit()
    with pytest.raises(hg.OutputError, match="overwrite"):
        run.release(tmp_path)
    assert contents(tmp_path) == before
    run.release(tmp_path, overwrite=True)
    assert contents(tmp_path).keys() == before.keys()
    assert hg.Guarantee.read(tmp_path) == run.guarantee


@pytest.mark.parametrize(("operation", "failing_call"), [("write_text", 2), *(("rename", n) for n in range(1, 5))])
def test_a_failed_write_leaves_the_earlier_run_whole(tmp_path, monkeypatch, operation, failing_call):
    classifier_run().fit().release(tmp_path)
    before, original, calls = contents(tmp_path), getattr(Path, operation), []

    def failing(*args, **kwargs):
        calls.append(args)
        if len(calls) == failing_call:
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(*args, **kwargs)

    monkeypatch.setattr(Path, operation, failing)
    with pytest.raises(hg.OutputError, match="No space"):
        classifier_run().release(tmp_path, overwrite=True)
    assert contents(tmp_path) == before


def test_a_place_that_is_no_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(hg.OutputError, match="not a folder"):
        classifier_run().release(tmp_path / "file" / "run")


@pytest.mark.parametrize("name", ["guarantee.json", "../x.json", "model.safetensors"])
def test_an_extra_file_cannot_replace_or_escape(tmp_path, name):
    with pytest.raises(hg.SettingError, match="extra file"):
        classifier_run().release(tmp_path, public={name: {}})


def test_weights_of_any_precision_are_released_as_they_are(tmp_path):
    model, (x, y) = nn.Linear(4, 2).bfloat16(), separable()
    classifier_run(model, data=(x.bfloat16(), y)).fit().release(tmp_path)
    assert torch.equal(load_file(tmp_path / "release" / "model.safetensors")["weight"], model.weight)
