import json
import sys
from pathlib import Path

import numpy as np
import pytest

import hushgrad as hg
from hushgrad.federated.simulation import Simulation

pytestmark = pytest.mark.usefixtures("table")

SILOS = "federate table.npz --clients 4 --protect record --epsilon 8 --rounds 12"


@pytest.mark.parametrize(
    ("words", "unit", "trusted"),
    [
        ("--clients 250 --protect client", "client", True),
        ("--clients 500 --protect client --trust local --partition equal", "client", False),
        ("--clients 4 --protect record --partition dirichlet:5", "example", False),
    ],
)
def test_it_learns_and_reports_both_guarantees(hushgrad, words, unit, trusted):
    result = hushgrad(f"federate table.npz --epsilon 8 --rounds 15 --insecure-seed 0 --json {words}").json()
    guarantee = result["guarantee"]
    assert result["test"]["accuracy"] > 0.85
    assert result["internal"] == ["test"]
    assert (guarantee["unit"], guarantee["against_server"]["epsilon"] is None) == (unit, trusted)
    assert 7.9 < guarantee["against_readers"]["epsilon"] <= 8
    assert hushgrad("epsilon run --json").json()["epsilon"] == guarantee["epsilon"]


def test_columns_make_the_silos_and_the_patients(hushgrad):
    arrays, rows = dict(np.load("table.npz")), np.arange(500)
    columns = {"patient": rows // 4, "hospital": rows // 2 % 3}
    np.savez("visits.npz", **arrays, **{f"{n}_{part}": v for n, v in columns.items() for part in ("train", "test")})
    words = "federate visits.npz --protect record --partition column:hospital --unit patient --epsilon 8 --rounds 9"
    assert "at more clients than" in hushgrad(words).refusal()
    assert hushgrad(f"{words} --sites-per-person 2").status == 0
    guarantee = hg.Guarantee.read("run")
    assert (guarantee.unit, len(guarantee.sites), guarantee.sites_per_person) == ("patient", 3, 2)
    assert guarantee.epsilon <= 8


def test_faulty_clients_are_rejected(hushgrad, tmp_path):
    assert hushgrad(f"{SILOS} --faulty 1 --fault scale --aggregator noise-aware --insecure-seed 0").status == 0
    rounds = json.loads((tmp_path / "run/internal/training.json").read_text())["rounds"]
    assert all(0 in entry["rejected"] for entry in rounds)


def test_a_crashed_run_resumes_and_is_charged_once(hushgrad, monkeypatch):
    ledger, take = hg.Ledger("ledger", epsilon=20, delta=1e-4), Simulation.round
    with monkeypatch.context() as patch:
        patch.setattr(Simulation, "round", lambda self: 1 / 0 if self.server.rounds == 5 else take(self))
        with pytest.raises(ZeroDivisionError):
            hushgrad(f"{SILOS} --ledger ledger")
    assert "--resume" in hushgrad(f"{SILOS} --ledger ledger").refusal()
    assert "in the checkpoint" in hushgrad(f"{SILOS} --ledger ledger --resume --partition equal").refusal()
    resumed = hushgrad(f"{SILOS} --ledger ledger --resume --json")
    assert "skipped" in resumed.err
    assert [entry.run_id for entry in ledger.entries] == [resumed.json()["guarantee"]["run_id"]]


def test_a_hopeless_run_needs_force(hushgrad, tmp_path):
    words = "federate table.npz --clients 5 --protect client --trust local --epsilon 0.1 --rounds 2"
    assert "hopeless" in hushgrad(words).refusal()
    assert not (tmp_path / "run").exists()
    assert hushgrad(f"{words} --force").status == 0


@pytest.mark.parametrize("protect", ["client --clients 250", "record --clients 2"])
def test_a_task_file_trains_with_its_own_optimizer(hushgrad, tmp_path, protect):
    (tmp_path / "task.py").write_text(
        "import torch, hushgrad as hg\n"
        "def build():\n"
        "    x = torch.randn(1000, 4)\n"
        "    data = x, (x[:, 0] > 0).long()\n"
        "    loss = lambda model, b: torch.nn.functional.cross_entropy(model(b[0]), b[1], reduction='none')\n"
        "    return hg.Task(lambda: torch.nn.Linear(4, 2), lambda p: torch.optim.Adam(p, 0.1), data, loss, data)\n"
    )
    result = hushgrad(f"federate task.py:build --protect {protect} --epsilon 8 --rounds 20 --insecure-seed 0 --json")
    assert result.json()["test"]["accuracy"] > 0.85


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("--clients 4 --epsilon 1", "--protect client"),
        ("--protect record --epsilon 1", "--clients"),
        ("--clients 4 --protect record", "--epsilon 3"),
        ("--clients 4 --protect record --trust central --epsilon 1", "cannot go with"),
        ("--clients 400 --protect client --aggregator median --epsilon 1", "cannot go with"),
        ("--clients 4 --protect record --trust distributed --epsilon 1 --tolerate-corrupt 0.7", "fewer than 2"),
        ("--clients 4 --protect record --faulty 5 --epsilon 1", "faulty"),
        ("--clients 4 --protect record --partition column:ward --epsilon 1", "ward"),
        ("--clients 4 --protect record --local-steps 2 --local-epochs 1 --epsilon 1", "has both"),
    ],
)
def test_bad_input_is_refused(hushgrad, words, reason):
    assert reason in hushgrad(f"federate table.npz {words}").refusal()


def test_a_run_that_dealt_out_whole_people_does_not_resume_by_rows(hushgrad, monkeypatch):
    np.savez("visits.npz", x=np.ones((40, 2)), y=np.arange(40) % 2, person=np.arange(40) // 2)
    command = "federate visits.npz --clients 4 --protect client --trust local --epsilon 8 --force --resume"
    command += " --classes 2"
    with monkeypatch.context() as patch:
        patch.setattr(Simulation, "round", lambda _: sys.exit(9))
        assert hushgrad(f"{command} --unit person").status == 9
    assert "but 'person' in the run" in hushgrad(f"{command} --unit row").refusal()
    Path("run/checkpoint/request.json").unlink()  # The checkpoint refuses it too.
    assert "one person at a time" in hushgrad(f"{command} --unit row").refusal()
