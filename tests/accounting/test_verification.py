"""`hg.verify` and `hushgrad verify`."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from runs import classifier_run

import hushgrad as hg
from hushgrad.report.sign_off import seal_release

OLD_RELEASE = Path(__file__).parents[1] / "stored/v0.3.0/classifier/release"
FILES = ["model.safetensors", "model.json", "guarantee.json", "guarantee.txt", "report.html", "more/vocabulary.txt"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    ledger = hg.Ledger(folder / "ledger.json", epsilon=20, delta=1e-4)
    guarantee = classifier_run(ledger=ledger).fit(progress=False).release(folder, public={"model.json": {}})
    (folder / "release/more").mkdir()
    (folder / "release/more/vocabulary.txt").write_text("words")
    seal_release(folder / "release", guarantee)
    return folder


@pytest.fixture
def release(original, tmp_path):
    return shutil.copytree(original / "release", tmp_path / "release")


def failures(path, **options):
    return {check.name: check.detail for check in hg.verify(path, **options).checks if check.outcome == "failed"}


def test_a_copied_release_is_verified_and_lists_every_files_sha256(original, release):
    listed = json.loads((release / "contents.json").read_text())["sha256"]
    assert listed == {name: hashlib.sha256((release / name).read_bytes()).hexdigest() for name in FILES}
    result = hg.verify(release, fingerprint=hg.verify(original).fingerprint.upper(), ledger=original / "ledger.json")
    assert (result.verdict, len(result.checks)) == ("verified", 5)


@pytest.mark.parametrize("name", FILES)
def test_a_change_to_any_file_fails(release, name):
    with (release / name).open("ab") as file:
        file.write(b" ")
    assert failures(release)["files"] == f"Changed: {name}."


@pytest.mark.parametrize("name", ["model.json", "model.safetensors", "more/vocabulary.txt", "contents.json"])
def test_a_missing_file_fails(release, name):
    (release / name).unlink()
    assert name in failures(release)["files"]


@pytest.mark.parametrize("add", [Path.touch, os.mkfifo, lambda path: path.symlink_to(path.parent)])
def test_anything_added_fails_and_is_never_waited_for_or_followed(release, add):
    add(release / "more/.rows.csv")
    assert "not covered by the guarantee: more/.rows.csv" in failures(release)["files"]


def test_only_the_fingerprint_finds_a_change_whose_hashes_were_written_again(release):
    signed = hg.verify(release).fingerprint
    (release / "model.json").write_text('{"calibration": {}}')
    seal_release(release, hg.Guarantee.read(release))
    assert not failures(release)
    assert list(failures(release, fingerprint=signed)) == ["approval"]


def test_an_understated_epsilon_fails_though_its_hash_is_listed(release):
    guarantee = hg.Guarantee.read(release)
    (release / "guarantee.json").write_text(json.dumps(guarantee.to_dict() | {"epsilon": guarantee.epsilon / 2}))
    seal_release(release, guarantee)
    assert list(failures(release)) == ["epsilon"]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"format": "hushgrad-contents", "format_version": 2}',
        '{"format": "hushgrad-contents", "format_version": 1, "sha256": {"a": 1}}',
    ],
)
def test_a_damaged_list_of_hashes_fails(release, text):
    (release / "contents.json").write_text(text)
    assert "damaged or in a newer format" in failures(release)["files"]


def test_a_void_guarantee_and_a_ledger_without_the_run_fail(tmp_path):
    classifier_run(insecure_seed=0).release(tmp_path)
    ledger = hg.Ledger(tmp_path / "ledger.json", epsilon=1, delta=1e-5)
    assert list(failures(tmp_path, ledger=ledger)) == ["epsilon", "ledger"]


def test_an_old_release_is_partly_verified_and_says_what_could_not_be(tmp_path):
    release = shutil.copytree(OLD_RELEASE, tmp_path / "release")
    result = hg.verify(release)
    assert (result.verdict, result.passed) == ("partly verified", True)
    assert [check.name for check in result.checks if "model.json" in check.detail] == ["files"]
    (release / "model.safetensors").write_bytes(b"")
    assert list(failures(release)) == ["weights"]


def test_mistakes_are_refused(release, tmp_path):
    with pytest.raises(hg.SettingError, match="64 hex digits"):
        hg.verify(release, fingerprint="abc")
    with pytest.raises(hg.DataError, match="is a file"):
        hg.verify(release / "report.html")
    with pytest.raises(hg.DataError, match="no guarantee"):
        hg.verify(tmp_path / "nowhere")


def test_the_command_exits_with_1_on_a_failure_and_loads_no_torch(release):
    (release / "model.json").write_text("{ }")
    program = "import sys; sys.modules['torch'] = None; from hushgrad.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "verify", release, "--json"], capture_output=True, text=True)
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (1, "failed")
