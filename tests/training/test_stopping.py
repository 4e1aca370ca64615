"""What ends a run early: signals, another run on its checkpoint, a full disk, and weights that are not finite."""

import math
import os
import signal
import sys
from contextlib import contextmanager

import pytest
import torch
from reference import assert_unchanged, snapshot
from runs import classification_loss, classifier_run, file_size_limit, separable
from torch import nn

import hushgrad as hg
from hushgrad.training import checkpoint

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")


@contextmanager
def handled_by(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def sgd_that(act, model, at_step):
    """An optimizer that calls `act` at the end of its step number `at_step`, counted from 1."""
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    steps = []

    def count(*_):
        steps.append(None)
        if len(steps) == at_step:
            act()

    optimizer.register_step_post_hook(count)
    return optimizer


def ledger_in(folder):
    return hg.Ledger(folder / "ledger.json", epsilon=50, delta=1e-5)


@pytest.mark.filterwarnings("error:Steps")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
@pytest.mark.parametrize("within_step", [True, False])
def test_termination_saves_every_step_and_exits_with_the_signals_status(name, within_step, tmp_path):
    number = getattr(signal, name)
    model = nn.Linear(4, 2)
    saved = hg.Checkpoints(tmp_path / "saved", every=1000, resume=True)
    optimizer = sgd_that(lambda: within_step and signal.raise_signal(number), model, at_step=4)

    def loop():
        for step in classifier_run(model, optimizer, steps=1000, checkpoints=saved):
            if step.index == 3:
                signal.raise_signal(number)

    with handled_by(number, signal.SIG_DFL):
        with pytest.raises(SystemExit) as stopped:
            loop()
        assert signal.getsignal(number) is signal.SIG_DFL
    assert stopped.value.code == 128 + number
    resumed = nn.Linear(4, 2)
    assert classifier_run(resumed, steps=1000, checkpoints=saved).steps_taken == 4
    assert_unchanged(resumed, snapshot(model))


@pytest.mark.parametrize("ignored", [True, False])
def test_a_signal_that_the_user_handles_or_ignores_does_not_stop_the_run(ignored, tmp_path):
    calls = []
    handler = signal.SIG_IGN if ignored else lambda *_: calls.append(None)
    model = nn.Linear(4, 2)
    optimizer = sgd_that(lambda: signal.raise_signal(signal.SIGHUP), model, at_step=2)
    with handled_by(signal.SIGHUP, handler):
        assert classifier_run(model, optimizer, checkpoints=tmp_path / "saved").fit(progress=False).finished
        assert signal.getsignal(signal.SIGHUP) is handler
    assert len(calls) == (0 if ignored else 1)


def test_a_handler_installed_in_the_loop_outlives_it(tmp_path):
    with handled_by(signal.SIGTERM, signal.SIG_DFL):
        for _ in classifier_run(checkpoints=tmp_path / "saved"):
            signal.signal(signal.SIGTERM, signal.default_int_handler)
        assert signal.getsignal(signal.SIGTERM) is signal.default_int_handler


def test_a_second_live_run_on_one_checkpoint_is_refused_uncharged(tmp_path):
    ledger = ledger_in(tmp_path)
    saved = hg.Checkpoints(tmp_path / "saved", overwrite=True)
    first, second = (classifier_run(ledger=ledger, checkpoints=saved) for _ in range(2))
    for _ in first:
        with pytest.raises(hg.OutputError, match="Another run is writing"):
            second.fit(progress=False)
    assert [entry.run_id for entry in ledger.entries] == [first.run_id]


def test_a_stale_resumption_does_not_replace_the_finished_checkpoint(tmp_path):
    saved = hg.Checkpoints(tmp_path / "saved", resume=True)
    classifier_run().save(saved.path)
    first, stale = (classifier_run(checkpoints=saved) for _ in range(2))
    first.fit(progress=False)
    finished = saved.path.read_bytes()
    with pytest.raises(hg.OutputError, match="Another run has saved"):
        stale.fit(progress=False)
    assert saved.path.read_bytes() == finished


def test_a_run_is_charged_only_if_its_last_checkpoint_will_fit(tmp_path):
    def build(name):
        model = nn.Sequential(nn.Linear(4, 30_000), nn.Linear(30_000, 2))
        optimizer = torch.optim.Adam(model.parameters())
        return classifier_run(model, optimizer, steps=1, moving_average=0.9, ledger=ledger, checkpoints=tmp_path / name)

    ledger = ledger_in(tmp_path)
    build("whole").fit(progress=False)
    needed = (tmp_path / "whole").stat().st_size
    # The first checkpoint, with no optimizer state or average, is a quarter of this.
    with file_size_limit(needed - 1), pytest.raises(hg.OutputError, match="Make room"):
        build("short").fit(progress=False)
    assert len(ledger.entries) == 1
    with file_size_limit(int(1.2 * needed)):
        assert build("enough").fit(progress=False).finished


def test_a_crash_costs_a_quick_small_run_at_most_a_tenth_of_its_steps(tmp_path):
    path = tmp_path / "saved"
    for step in classifier_run(steps=50, checkpoints=path):
        assert step.index - checkpoint.decode(path.read_bytes(), path)["steps_taken"] < 5


@pytest.mark.filterwarnings("ignore:Steps", "ignore:The model is only partly")
def test_weights_that_no_step_went_into_are_neither_fitted_nor_released(tmp_path):
    run = classifier_run()
    run.save(tmp_path / "saved")
    run.fit(progress=False)
    resumed = classifier_run().load(tmp_path / "saved")
    for act in (resumed.fit, lambda: resumed.release(tmp_path / "run")):
        with pytest.raises(hg.BudgetExceeded, match="None of the run's 3 steps"):
            act()
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("federated", [False, True])
@pytest.mark.parametrize(("diverges_at", "value"), [(1, math.nan), (3, math.inf), (24, -math.inf)])
def test_weights_that_stop_being_finite_stop_the_run_and_are_never_written(federated, diverges_at, value, tmp_path):
    model = nn.Linear(4, 2)
    optimizer = sgd_that(lambda: model.bias.data[:1].fill_(value), model, diverges_at)
    saved = hg.Checkpoints(tmp_path / "saved", every=1)
    if federated:
        terms = {"protect": "record", "trust": "local", "noise_multiplier": 1, "rounds": 24}
        clients = [separable(100)] * 2
        run = hg.FederatedTraining(
            model, clients, classification_loss, server_optimizer=optimizer, checkpoints=saved, **terms
        )
    else:
        run = classifier_run(model, optimizer, steps=24, checkpoints=saved)
    with pytest.raises(hg.DivergedError, match="'bias' are not finite"):
        run.fit(progress=False)
    assert run.steps_taken < diverges_at + 16
    for write in (run.save, run.release):
        with pytest.raises(hg.DivergedError):
            write(tmp_path / "other")
    assert not os.path.exists(tmp_path / "other")
    assert checkpoint.decode(saved.path.read_bytes(), saved.path)["steps_taken"] == diverges_at - 1


def test_a_validated_run_that_diverges_ends_with_its_best_finite_weights():
    model = nn.Linear(4, 2)
    optimizer = sgd_that(lambda: model.bias.data.fill_(math.nan), model, at_step=5)
    run = classifier_run(model, optimizer, steps=8, validation=hg.Validation(separable(5000), checks=4))
    with pytest.warns(hg.UtilityWarning, match="ends with the best weights"):
        run.fit(progress=False)
    assert [check["steps"] for check in run.validation] == [2, 4]
    assert model.bias.isfinite().all()


@pytest.mark.parametrize(
    ("dtype", "kind", "options", "cause"),
    [
        (torch.float16, torch.optim.AdamW, {}, "float16"),
        (torch.float16, torch.optim.RMSprop, {}, "float16"),
        (torch.float16, torch.optim.SGD, {"lr": 1e5}, "learning rate"),
        (torch.float64, torch.optim.SGD, {"lr": 1e308}, "learning rate"),
        (torch.float16, torch.optim.Adam, {"eps": 1e-3}, None),
        (torch.bfloat16, torch.optim.AdamW, {}, None),
    ],
)
def test_only_an_optimizer_that_is_bound_to_overflow_is_refused(dtype, kind, options, cause):
    model = nn.Linear(4, 2).to(dtype)
    inputs, labels = separable()
    parts = model, kind(model.parameters(), **options), (inputs.to(dtype), labels)
    if cause is None:
        assert classifier_run(*parts).fit(progress=False).finished
    else:
        with pytest.raises(hg.SettingError, match=cause):
            classifier_run(*parts)


def test_weights_that_start_as_nan_are_refused():
    model = nn.Linear(4, 2)
    model.weight.data[0, 0] = math.nan
    with pytest.raises(hg.ModelError, match="before training"):
        classifier_run(model)
