"""Units, policies, budgets and resuming through `hushgrad train`."""

import json
from pathlib import Path

import numpy as np
import pytest

import hushgrad as hg
from hushgrad.training.dpsgd import DPSGD

TRAIN = "train visits.npz --epsilon 8 --steps 20"


@pytest.fixture(autouse=True)
def visits(tmp_path):
    x, patient = np.random.default_rng(0).normal(size=(1600, 4)), np.array([f"p{i // 2}" for i in range(1600)])
    arrays = {"x": x, "y": x[:, 0] > 0, "Owner": patient}
    parts = {"train": slice(1200), "test": slice(1200, None)}
    np.savez(
        tmp_path / "visits.npz", **{f"{k}_{part}": v[rows] for k, v in arrays.items() for part, rows in parts.items()}
    )


@pytest.fixture
def stopping(monkeypatch):
    """Makes the next run raise the given error in place of its sixth step."""

    def arm(error):
        step = DPSGD._step

        def failing(self, batches):
            if self.steps_taken == 5:
                monkeypatch.setattr(DPSGD, "_step", step)
                raise error
            return step(self, batches)

        monkeypatch.setattr(DPSGD, "_step", failing)

    return arm


def test_a_column_names_the_unit(hushgrad):
    guarantee = hushgrad(f"{TRAIN} --unit owner --combine sum --cap 3 --validate --json").json()["guarantee"]
    assert (guarantee["unit"], guarantee["dataset_size"]) == ("owner", 600)
    assert [event["purpose"] for event in guarantee["events"]] == ["training", "validation", "finishing"]
    assert "the sum over at most 3" in guarantee["events"][0]["query"]["contribution"]
    assert guarantee["epsilon"] <= 8


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"{TRAIN} --unit person", "array named person"),
        (f"{TRAIN} --cap 2", "--unit"),
        (f"{TRAIN} --clipping soft", "per-layer"),
        (f"{TRAIN} --sampling shuffle", "poisson"),
        (f"{TRAIN} --ledger missing.json", "no ledger"),
        (f"{TRAIN} --init-from missing", "no guarantee"),
        ("train example:adult --epsilon 1 --unit rase", "Did you mean 'race'"),
        ("train visits.npz --epsilon 0.001", "--force"),
    ],
)
def test_bad_options_are_refused_and_leave_nothing(words, message, hushgrad):
    assert message in hushgrad(words).refusal()
    assert not Path("run").exists()


@pytest.mark.parametrize("clipping", ["per-layer", "adaptive", "automatic"])
def test_every_policy_learns_with_the_other_options_on(clipping, hushgrad):
    more = "--model mlp --clip 2 --sampling fixed --views 2 --moving-average 0.9 --diagnostics --json"
    result = hushgrad(f"{TRAIN} --clipping {clipping} {more}").json()
    event, _calibration = result["guarantee"]["events"]
    assert (event["query"]["bound"], event["sampling"]["kind"]) == (2, "fixed-size")
    assert result["test"]["accuracy"] > 0.75
    assert json.loads(Path("run/release/diagnostics.json").read_text())["format_version"] == 1


def test_an_interrupted_run_is_released_kept_and_resumed_under_one_charge(hushgrad, stopping):
    ledger, command = hg.Ledger("ledger.json", epsilon=9, delta=1e-5), f"{TRAIN} --ledger ledger.json --json"
    stopping(KeyboardInterrupt)
    interrupted = hushgrad(command)
    assert (interrupted.status, json.loads(interrupted.out)["state"]) == (130, "interrupted")
    partial = hg.Guarantee.read("run")
    assert "--resume" in hushgrad(command).refusal()
    assert "checkpoint" in hushgrad(f"{command} --resume --clip 2").refusal()
    assert "checkpoint" in hushgrad(f"{command} --resume --learning-rate 0.123").refusal()

    done = hushgrad(f"{command} --resume").json()
    assert (done["state"], done["guarantee"]["run_id"]) == ("trained", partial.run_id)
    assert hushgrad(f"{command} --resume").json() == {**done, "state": "finished earlier"}
    assert len(ledger.entries) == 1
    assert "budget" in hushgrad(f"{command} --out second").refusal()
    assert not Path("second").exists()


def test_a_finished_run_is_not_given_up_for_part_of_one(hushgrad, stopping):
    finished = hushgrad(f"{TRAIN} --json").json()["guarantee"]
    stopping(KeyboardInterrupt)
    assert hushgrad(f"{TRAIN} --overwrite").status == 130
    assert "--overwrite" in hushgrad(f"{TRAIN} --resume").refusal()
    assert hg.Guarantee.read("run").to_dict() == finished
    assert hushgrad(f"{TRAIN} --resume --overwrite --json").json()["guarantee"]["run_id"] != finished["run_id"]


def test_the_users_own_files_in_a_checkpoint_folder_are_kept(hushgrad):
    Path("checkpoint").mkdir()
    Path("checkpoint/pretrained.pt").write_text("mine")
    assert hushgrad(f"{TRAIN} --out .").status == 0
    assert [path.name for path in Path("checkpoint").iterdir()] == ["pretrained.pt"]
