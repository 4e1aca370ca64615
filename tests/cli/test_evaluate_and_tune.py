import json
from pathlib import Path

import numpy as np
import pytest

import hushgrad as hg

TASK = """
import torch, hushgrad as hg
def build():
    x = torch.randn(900, 4, generator=torch.Generator().manual_seed(0))
    rows = {"x": x, "y": (x[:, 0] > 0).long(), "person": torch.arange(900) // 3, "site": torch.arange(900) % 2}
    def scores(model, batch):
        return model(batch["x"]), batch["y"]
    def loss(model, batch):
        return torch.nn.functional.cross_entropy(*scores(model, batch), reduction="none")
    train, test = ({name: part[half] for name, part in rows.items()} for half in (slice(600), slice(600, None)))
    return hg.Task(lambda: torch.nn.Linear(4, 2), lambda p: torch.optim.SGD(p, 1), train, loss, test, scores=scores)
"""


@pytest.fixture
def trained(hushgrad, table):
    return hushgrad("train table.npz --model mlp --epsilon 8 --epochs 2 --json").json()


def test_a_release_is_scored_by_class_and_the_result_is_bound_to_its_weights(hushgrad, trained):
    result = hushgrad("evaluate run table.npz --epsilon 10000 --out figures/test.json --json").json()
    assert result["overall"]["accuracy"]["value"] == pytest.approx(trained["test"]["accuracy"], abs=1e-3)
    assert (len(result["groups"]), result["internal"]) == (2, [])
    assert json.loads(Path("figures/test.json").read_text()) == result
    guarantee = hg.Guarantee.from_dict(result["guarantee"])
    assert guarantee.weights_sha256 == trained["guarantee"]["weights_sha256"]
    assert guarantee.run_id != trained["guarantee"]["run_id"]


def test_mistakes_in_an_evaluation_cost_nothing(hushgrad, trained):
    ledger = hg.Ledger("ledger.json", epsilon=2, delta=1e-5)
    Path("taken.html").touch()
    with np.load("table.npz") as table:
        np.savez("narrow.npz", **{name: rows[:, :3] if rows.ndim == 2 else rows for name, rows in table.items()})
        np.savez("untested.npz", x_train=table["x_train"], y_train=table["y_train"])
    for words, message in [
        ("run table.npz", "Choose a privacy budget"),
        ("run table.npz --epsilon 9", "ledger.json"),
        ("nowhere table.npz --epsilon 1", "nowhere"),
        ("run narrow.npz --epsilon 1", "differ in their encoding"),
        ("run untested.npz --epsilon 1", "no test data"),
        ("run table.npz --epsilon 1 --groups a,b", "Name the column"),
        ("run table.npz --epsilon 1 --out taken.html", "--overwrite"),
        ("run table.npz --epsilon 1 --out figures.pdf", ".html or .json"),
    ]:
        assert message in hushgrad(f"evaluate {words} --ledger ledger.json").refusal()
    weights = Path("run/release/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    assert "hashes differ" in hushgrad("evaluate run table.npz --epsilon 1 --ledger ledger.json").refusal()
    assert not ledger.entries


def test_a_task_file_is_scored_by_person_and_by_declared_group(hushgrad):
    Path("task.py").write_text(TASK)
    hushgrad("train task.py:build --unit person --epsilon 8 --epochs 2 --json").json()
    command = "evaluate run task.py:build --epsilon 8 --group site"
    assert "--unit" in hushgrad(f"{command} --groups 0,1").refusal()
    assert "--groups" in hushgrad(f"{command} --unit person").refusal()
    result = hushgrad(f"{command} --unit person --groups 1,7 --out test.html --json").json()
    assert (result["guarantee"]["unit"], result["overall"]["units"]["value"]) == ("person", 100)
    assert result["groups"]["1"]["units"]["value"] == pytest.approx(50, abs=8)
    assert "Private evaluation" in Path("test.html").read_text()


def test_a_search_writes_a_run_that_other_commands_accept(hushgrad, table):
    ledger = hg.Ledger("ledger.json", epsilon=9, delta=1e-4)
    command = "tune table.npz --epsilon 6 --learning-rate 0.3,1 --epochs 2 --trials 2 --ledger ledger.json --json"
    run = hushgrad(command)
    result = run.json()
    assert result["internal"] == ["test"]
    assert [line[:9] for line in run.err.splitlines() if not line.startswith("Warning")] == ["Searching"]
    assert 5.9 < hushgrad("epsilon run --json").json()["epsilon"] == result["guarantee"]["epsilon"] <= 6
    assert hushgrad("evaluate run table.npz --epsilon 1").status == 0
    assert "--overwrite" in hushgrad(command).refusal()
    assert len(ledger.entries) == 1


def test_a_public_search_gives_a_command_that_trains(hushgrad, table):
    command = "tune table.npz --public --epsilon 3 --model mlp --clip 0.5,1 --epochs 2 --out found --json"
    result = hushgrad(command).json()
    assert (len(result["trials"]), result["guarantee"]) == (2, None)
    assert [file.name for file in Path("found").iterdir()] == ["tuning.html"]
    trained = hushgrad(result["command"].removeprefix("hushgrad ").replace("PRIVATE_SOURCE", "table.npz"), "--json")
    assert trained.json()["guarantee"]["events"][0]["query"]["bound"] == result["best"]["clip"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Choose a privacy budget"),
        ("--epsilon 3 --learning-rate 1,,2", "with commas between them"),
        ("--epsilon 3 --batch-size 10,0.5", "whole numbers"),
        ("--epsilon 3 --clip 1,-1", "each --clip"),
        ("--epsilon 3 --clip 1", "or just train"),
        ("--epsilon 0.05 --model mlp --learning-rate 50,100 --epochs 2", "--force"),
    ],
)
def test_a_bad_search_is_refused(hushgrad, table, words, message):
    assert message in hushgrad(f"tune table.npz {words}").refusal()
    assert not Path("run").exists()


def test_figures_of_a_void_release_are_never_called_safe(hushgrad, table):
    hushgrad("train table.npz --epsilon 8 --epochs 2 --insecure-seed 0")
    assert "no guarantee" in hushgrad("evaluate run table.npz --epsilon 1").refusal()
    assert "VOID" in hushgrad("evaluate run table.npz --epsilon 1 --insecure-seed 0").out


@pytest.mark.parametrize("command", ["train", "tune"])
def test_replacing_a_run_never_deletes_a_ledger(command, hushgrad, trained):
    assert hushgrad("ledger run/internal/budget --epsilon 9 --delta 1e-5 --unit row").status == 0
    assert "ledger" in hushgrad(f"{command} table.npz --epsilon 3 --ledger run/internal/budget --overwrite").refusal()
    ledger = hg.Ledger("run/internal/budget")
    assert (ledger.spent, ledger.unit) == (0, "example")


def test_a_report_never_replaces_a_ledger_and_may_lie_beside_one(hushgrad, trained):
    hg.Ledger("run/internal/budget.json", epsilon=9, delta=1e-5)
    command = "evaluate run table.npz --epsilon 1 --overwrite --out"
    assert "ledger" in hushgrad(f"{command} run/internal/budget.json").refusal()
    assert hushgrad(f"{command} run/figures.json").status == 0
