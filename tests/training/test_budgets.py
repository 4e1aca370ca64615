"""A run with a ledger, an earlier release, or a moving average."""

import pytest
import torch
from reference import assert_unchanged, snapshot
from runs import classifier_run, separable
from safetensors.torch import load_file
from torch import nn

import hushgrad as hg

pytestmark = pytest.mark.filterwarnings("ignore:This run looks")
BUDGET = {"noise_multiplier": None, "epsilon": 1, "delta": 1e-6}


@pytest.fixture
def ledger(tmp_path):
    return hg.Ledger(tmp_path / "ledger.json", epsilon=2.5, delta=1e-5, composition="sum")


def test_the_whole_plan_is_on_disk_before_the_first_weight_moves(ledger):
    seen = []

    class Watching(torch.optim.SGD):
        def step(self):
            seen.append(hg.Ledger(ledger.path).spent)

    model = nn.Linear(4, 2)
    run = classifier_run(model, Watching(model.parameters(), 1), ledger=ledger.path, **BUDGET)
    assert ledger.spent == 0
    next(iter(run))
    assert seen == [pytest.approx(run.guarantee.epsilon)]
    run.fit()
    assert len(ledger.entries) == 1


def test_a_growing_table_is_retrained_until_the_budget_refuses(ledger):
    for size in (200, 300):
        classifier_run(data=separable(size), ledger=ledger, **BUDGET).fit()
    with pytest.raises(hg.BudgetExceeded):
        classifier_run(data=separable(400), ledger=ledger, **BUDGET)
    before = snapshot(model := nn.Linear(4, 2))
    with pytest.raises(hg.BudgetExceeded):
        classifier_run(model, ledger=ledger, **BUDGET).fit()
    assert_unchanged(model, before)
    assert ledger.spent == pytest.approx(2, abs=0.01)


def test_a_run_that_took_the_last_of_the_budget_resumes_without_a_second_charge(ledger, tmp_path):
    settings = {**BUDGET, "epsilon": 2.4, "ledger": ledger}
    next(iter(first := classifier_run(**settings)))
    first.save(tmp_path / "saved")
    assert len(list(classifier_run(**settings).load(tmp_path / "saved"))) == 2
    assert len(ledger.entries) == 1
    with pytest.raises(hg.SettingError, match="ledger"):
        classifier_run(**{**settings, "ledger": None}).load(tmp_path / "saved")


def test_a_run_takes_the_ledgers_terms_and_may_not_change_them(tmp_path):
    ledger = hg.Ledger(tmp_path / "ledger.json", epsilon=8, delta=1e-5, unit="patient", adjacency="replace")
    ids = torch.arange(200) // 2
    guarantee = classifier_run(units=ids, ledger=ledger, **BUDGET).guarantee
    assert (guarantee.unit, guarantee.adjacency, guarantee.dataset_size) == ("patient", "replace", 100)
    for other in ({}, {"units": hg.Units(ids, name="ward")}, {"units": ids, "adjacency": "zero-out"}):
        with pytest.raises(hg.SettingError, match="one unit and one adjacency"):
            classifier_run(ledger=ledger, **BUDGET, **other)


def test_a_later_run_starts_from_a_releases_weights_and_inherits_its_spend(ledger, tmp_path):
    first = classifier_run(earlier := nn.Linear(4, 2), **BUDGET).fit()
    first.release(tmp_path / "first")
    second = classifier_run(model := nn.Linear(4, 2), init_from=tmp_path / "first", ledger=ledger, **BUDGET)
    assert_unchanged(model, snapshot(earlier))
    second.fit().release(tmp_path / "second")
    guarantee = hg.Guarantee.read(tmp_path / "second")
    assert (guarantee.epsilon, guarantee.delta) == (pytest.approx(2 * first.guarantee.epsilon), 2e-6)
    assert first.guarantee.weights_sha256 in guarantee.initial_weights
    assert ledger.spent == pytest.approx(guarantee.epsilon)


def test_a_release_that_does_not_fit_or_was_altered_is_not_continued(tmp_path):
    classifier_run().fit().release(tmp_path)
    before = snapshot(model := nn.Linear(4, 2))
    with pytest.raises(hg.ModelError, match=r"'weight' has shape \(2, 4\) there"):
        classifier_run(nn.Linear(4, 3), init_from=tmp_path)
    with pytest.raises(hg.SettingError, match="cannot be added"):
        classifier_run(model, init_from=tmp_path, units=torch.arange(200))
    weights = tmp_path / "release" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(hg.DataError, match="hashes differ"):
        classifier_run(model, init_from=tmp_path)
    assert_unchanged(model, before)


def test_with_units_sizes_and_epochs_count_units_and_whole_users_are_drawn():
    ids = torch.arange(60) // 3
    model = nn.Linear(60, 1, bias=False)
    data, optimizer = {"x": torch.eye(60), "patient": ids}, torch.optim.SGD(model.parameters(), 0)
    settings = {"noise_multiplier": 1e-4, "epochs": 10, "batch_size": 5, "units": "patient", "insecure_seed": 0}
    run = hg.PrivateTraining(model, optimizer, data, lambda model, batch: model(batch["x"]).sum(1), **settings)
    drawn = torch.stack([(model.weight.grad * 5 * 3).round().view(20, 3) for _ in run])
    assert (run.total_steps, run.guarantee.unit, run.guarantee.events[0].sampling.rate) == (40, "patient", 0.25)
    assert drawn.eq(drawn[..., :1]).all()
    assert drawn.mean().item() == pytest.approx(0.25, abs=0.05)


def test_workers_read_whole_users():
    records = [{"x": row, "who": index // 2} for index, row in enumerate(torch.eye(8))]
    model = nn.Linear(8, 1, bias=False)
    settings = {"noise_multiplier": 1e-4, "steps": 2, "batch_size": 4, "units": "who", "workers": 1, "clip": 0.1}
    optimizer = torch.optim.SGD(model.parameters(), 0)
    hg.PrivateTraining(model, optimizer, records, lambda model, batch: model(batch["x"]).sum(1), **settings).fit()
    assert model.weight.grad[0].tolist() == pytest.approx([0.1 / 2**0.5 / 4] * 8, rel=1e-3)


def test_the_run_ends_with_the_moving_average_and_releases_it_meanwhile(tmp_path):
    model = nn.Linear(4, 2)
    run = classifier_run(model, steps=30, moving_average=0.6)
    average = last = None
    for step in run:
        last = model.weight.detach().clone() if step.index < 29 else last - 0.5 * model.weight.grad
        decay = min(0.6, (step.index + 1) / (step.index + 10))
        average = last if average is None else decay * average + (1 - decay) * last
        if step.index == 20:
            run.release(tmp_path)
            torch.testing.assert_close(load_file(tmp_path / "release/model.safetensors")["weight"], average)
            assert torch.equal(model.weight, last)
    torch.testing.assert_close(model.weight.detach(), average)


def test_validation_cannot_protect_another_unit_than_training():
    validation = hg.Validation(separable(), units=hg.Units(torch.arange(200, 400), name="visit"))
    with pytest.raises(hg.SettingError, match="one kind of unit"):
        classifier_run(units=hg.Units(torch.arange(200), name="patient"), validation=validation)


@pytest.mark.filterwarnings("ignore:Each validation score")
def test_scores_of_another_amount_of_validation_data_are_not_compared_on_resuming(tmp_path):
    classifier_run(validation=separable(300)).save(tmp_path / "saved")
    with pytest.raises(hg.SettingError, match="validation units"):
        classifier_run(validation=separable(100)).load(tmp_path / "saved")
