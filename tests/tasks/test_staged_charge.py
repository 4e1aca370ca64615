"""A task pays for its training only when that begins, and for its preprocessing only once."""

import numpy as np
import polars as pl
import pytest
from learning import learning_task

import hushgrad as hg

pytestmark = pytest.mark.filterwarnings("ignore:.*only as its sole one")

LEDGERS = [{"epsilon": 8}, {"epsilon": 3}, {"epsilon": 3, "composition": "sum"}]


def purposes(ledger):
    return [[event["purpose"] for event in entry.events] for entry in ledger.entries]


@pytest.mark.parametrize("terms", LEDGERS)
def test_a_table_of_free_text_costs_only_its_preprocessing(tmp_path, terms):
    ledger = hg.Ledger(tmp_path / "ledger.json", delta=1e-5, **terms)
    table = pl.DataFrame({"remark": [f"free text {n}" for n in range(3000)], "y": np.arange(3000) % 2 == 0})
    with pytest.raises(hg.DataError, match="the ledger was charged"):
        hg.train(hg.open_table(table, target="y", unit="row"), tmp_path / "run", epsilon=3, ledger=ledger)
    assert purposes(ledger) == [["preprocessing"]]


@pytest.mark.parametrize("terms", LEDGERS)
def test_a_run_that_crashes_before_its_first_step_resumes_with_what_it_paid_for(tmp_path, monkeypatch, terms):
    def crash(run, **_):
        raise MemoryError

    def train():
        return hg.train(task, tmp_path / "run", epsilon=3, ledger=ledger, resume=True, progress=False)

    task = learning_task()
    ledger = hg.Ledger(tmp_path / "ledger.json", delta=1e-5, **terms)
    with monkeypatch.context() as patch:
        patch.setattr(hg.PrivateTraining, "fit", crash)
        with pytest.raises(MemoryError):
            train()
    assert purposes(ledger) == [["preprocessing"]]
    assert train().guarantee.epsilon <= ledger.spent <= 3
    assert purposes(ledger) == [["training", "preprocessing", "finishing"]]
    assert len(task.preprocessing.asked) == 1
