import subprocess
import sys
from pathlib import Path

import pytest
from spending import run_at, words

import hushgrad as hg

CREATE = "ledger budget.json --epsilon 4 --delta 1e-6"


def test_a_ledger_is_created_with_its_terms_and_shows_what_was_spent(hushgrad):
    created = hushgrad(f"{CREATE} --unit patient --adjacency zero-out --composition sum --json").json()
    terms = [created[key] for key in ("epsilon", "delta", "unit", "adjacency", "composition", "entries", "internal")]
    assert terms == [4, 1e-6, "patient", "zero-out", "sum", [], []]
    run = run_at(1, 5e-7)
    hg.Ledger("budget.json").charge(run, "spring")
    assert "Note spring" in words(hushgrad("ledger budget.json").out)
    again = hushgrad(f"{CREATE} --json").json()
    assert (again["spent"], again["share_used"], len(again["entries"])) == (run.epsilon, 0.5, 1)


@pytest.mark.parametrize("composition", ["renyi", "sum"])
def test_the_printed_share_fits_that_many_times(hushgrad, composition):
    *_, epsilon, _, delta = hushgrad(f"{CREATE} --composition {composition} --divide 3").out.split()
    divided = hushgrad("ledger budget.json --divide 3 --json").json()["divided"]
    assert divided == {"releases": 3, "epsilon": float(epsilon), "delta": float(delta)}
    ledger = hg.Ledger("budget.json")
    for _ in range(3):
        ledger.charge(run_at(float(epsilon), float(delta)))
    assert ledger.spent > 0.75 * 4


def test_a_spent_ledger_has_nothing_to_divide(hushgrad):
    hg.Ledger("budget.json", epsilon=1, delta=1e-6).charge(run_at(1))
    assert "may spend: nothing" in hushgrad("ledger budget.json --divide 2").out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("ledger other.json", "There is no ledger"),
        ("ledger other.json --epsilon 3", "both epsilon and delta"),
        ("ledger other.json --epsilon 3 --delta 2", "delta must"),
        ("ledger other.json --epsilon 3 --delta 1e-6 --composition pld", "'renyi', 'sum'"),
        ("ledger other.json --epsilon 3 --delta 1e-6 --divide 0", "--divide must"),
        ("ledger budget.json/inside --epsilon 3 --delta 1e-6", "cannot be read"),
        ("ledger budget.json --epsilon 9", "has epsilon 4.0, not 9.0"),
        ("ledger .", "regular file"),
    ],
)
def test_bad_input_is_refused_and_creates_nothing(hushgrad, command, message):
    hushgrad(CREATE)
    assert message in hushgrad(command).refusal()
    assert not Path("other.json").exists()


def test_it_needs_no_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "hushgrad", *CREATE.split(), "--divide", "2"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "filelock" in imported
    assert "torch" not in imported
