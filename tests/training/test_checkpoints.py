"""Saving and resuming: the same training, fresh noise, and never more steps than were charged."""

import json
import os
import shutil
import signal
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from reference import assert_unchanged, dot_product, snapshot
from runs import classification_loss, classifier_run, separable
from torch import nn
from torch.optim import lr_scheduler

import hushgrad as hg
from hushgrad.training import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:This run looks")


def take(run, count):
    for _ in zip(range(count), run, strict=False):
        pass
    return run


def noise_run(**settings):
    """A run whose gradients are pure noise, and its model."""
    model, loss = dot_product(50)
    settings = {"noise_multiplier": 5, "steps": 10, "batch_size": 1, **settings}
    return hg.PrivateTraining(
        model, torch.optim.SGD(model.parameters(), 1), torch.zeros(3, 50), loss, **settings
    ), model


SCHEDULES = {
    "none": lambda optimizer: None,
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 12),
    "milestones": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [3, 8]),
    "cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=13),
    "sequence": lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)], [3]),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_resumed_run_ends_where_an_unbroken_one_does(schedule, tmp_path):
    data = separable(100)

    def build():
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        clip = hg.AdaptiveClip(0.05, quantile=0.3)
        settings = {"steps": 12, "batch_size": 100, "noise_multiplier": 1e-9, "moving_average": 0.9, "clip": clip}
        return classifier_run(model, optimizer, data, scheduler=SCHEDULES[schedule](optimizer), **settings), model

    whole, expected = build()
    whole.fit()
    take(build()[0], 5).save(tmp_path / "saved")
    resumed, model = build()
    assert [step.index for step in resumed.load(tmp_path / "saved")] == list(range(5, 12))
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-3, atol=1e-4)


def test_a_restart_from_the_same_seed_has_fresh_noise_and_keeps_its_spend(tmp_path):
    seen = []
    for first in (True, False):
        torch.manual_seed(0)
        run, model = noise_run()
        if not first:
            assert run.load(tmp_path / "saved").steps_taken == 5
        seen += [
            (model.weight.grad[0].clone(), step.spent, run.guarantee.run_id)
            for _, step in zip(range(5), run, strict=False)
        ]
        run.save(tmp_path / "saved")
    noises, spent, ids = zip(*seen, strict=True)
    assert (torch.corrcoef(torch.stack(noises)) - torch.eye(10)).abs().max() < 0.7
    assert list(spent) == sorted(set(spent))
    assert spent[-1] == run.guarantee.epsilon
    assert len(set(ids)) == 1


def test_steps_seen_after_the_checkpoint_are_not_taken_again(tmp_path):
    optimizer = torch.optim.SGD((model := nn.Linear(4, 2)).parameters(), 1)
    crashed = classifier_run(model, optimizer, steps=10, scheduler=SCHEDULES["lambda"](optimizer))
    take(crashed, 2).save(tmp_path / "saved")
    take(crashed, 4)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    resumed = classifier_run(model, optimizer, steps=10, scheduler=SCHEDULES["lambda"](optimizer))
    with pytest.warns(hg.UtilityWarning, match="Steps 3 to 6 are skipped"):
        resumed.load(tmp_path / "saved")
    assert [(step.index, step.metrics["learning_rate"]) for step in resumed] == [(i, 1 - i / 12) for i in range(6, 10)]


@pytest.mark.filterwarnings("ignore:Steps")
@pytest.mark.parametrize("with_ledger", [False, True])
def test_two_resumptions_of_one_checkpoint_share_the_steps_that_are_left(with_ledger, tmp_path):
    settings = {"steps": 250, "noise_multiplier": 50}
    if with_ledger:
        settings["ledger"] = hg.Ledger(tmp_path / "ledger", epsilon=8, delta=1e-5)
    take(noise_run(**settings)[0], 10).save(tmp_path / "one" / "saved")
    copy = Path(shutil.copy(tmp_path / "one" / "saved", tmp_path))
    if with_ledger:
        for count in tmp_path.glob("one/.steps-*"):
            count.unlink()
    loops = [iter(noise_run(**settings)[0].load(path)) for path in (tmp_path / "one" / "saved", copy)]
    indices = [step.index for _ in range(250) for loop in loops if (step := next(loop, None))]
    assert sorted(indices) == list(range(10, 250))


@pytest.mark.filterwarnings("ignore:Steps")
def test_a_folder_for_each_checkpoint_does_not_let_an_early_one_repeat_later_steps(tmp_path):
    run = noise_run()[0]
    for name in "abc":
        take(run, 2).save(tmp_path / name / "saved")
    shutil.rmtree(tmp_path / "b")
    assert len([*zip(range(1), run, strict=False), *noise_run()[0].load(tmp_path / "c" / "saved")]) == 4
    assert list(noise_run()[0].load(tmp_path / "a" / "saved")) == []


@pytest.mark.parametrize("steps", [0, 2])
def test_a_checkpoint_that_has_lost_its_count_needs_the_users_word(steps, tmp_path):
    take(noise_run()[0], steps).save(tmp_path / "old" / "saved")
    assert noise_run()[0].load(tmp_path / "old" / "saved").steps_taken == steps
    moved = shutil.move(tmp_path / "old" / "saved", tmp_path)
    shutil.rmtree(tmp_path / "old")
    with pytest.raises(hg.DataError, match="lost its count"):
        noise_run()[0].load(moved)
    assert len(list(noise_run()[0].load(moved, unused=True))) == 10 - steps


@pytest.mark.filterwarnings("ignore:Steps")
@pytest.mark.parametrize("change", ["move both", "rename the first", "delete the first"])
def test_folders_that_are_moved_or_deleted_still_share_one_count(change, tmp_path):
    run, home = noise_run()[0], tmp_path / "runs"
    for name in "ab":
        take(run, 2).save(home / name / "saved")
    first, second = "b", "a"
    if change == "move both":
        home = home.rename(tmp_path / "moved")
    elif change == "rename the first":
        second = (home / "a").rename(home / "best").name
    else:
        first, second = second, first
    assert len(list(noise_run()[0].load(home / first / "saved"))) == 6
    if change == "delete the first":
        shutil.rmtree(home / "a")
    assert list(noise_run()[0].load(home / second / "saved")) == []


def test_a_ledger_that_never_saw_the_run_is_no_count_of_its_steps(tmp_path):
    first, other = (hg.Ledger(tmp_path / name, epsilon=8, delta=1e-5) for name in ("first", "other"))
    take(noise_run(ledger=first)[0], 2).save(tmp_path / "saved")
    next(tmp_path.glob(".steps-*.json")).unlink()
    with pytest.raises(hg.DataError, match="lost its count"):
        noise_run(ledger=other)[0].load(tmp_path / "saved")


def test_a_handler_that_saves_waits_until_loading_is_over(tmp_path):
    path, (trained, weights) = tmp_path / "saved", noise_run()
    take(trained, 5).save(path)
    run, model = noise_run()
    model.register_load_state_dict_pre_hook(lambda *_: signal.raise_signal(signal.SIGTERM))
    before = signal.signal(signal.SIGTERM, lambda *_: run.save(path))
    try:
        run.load(path)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert torch.equal(checkpoint.decode(path.read_bytes(), path)["model"]["weight"], weights.weight)


def test_replacing_a_release_never_deletes_a_checkpoint(tmp_path):
    (run := classifier_run()).release(tmp_path)
    run.save(tmp_path / "internal" / "saved")
    with pytest.raises(hg.OutputError, match="checkpoint's count"):
        run.release(tmp_path, overwrite=True)


def test_a_signal_handler_saves_between_steps_and_nothing_saves_within_one(tmp_path):
    path, acts = tmp_path / "saved", []

    def loss(model, batch):
        while acts:
            acts.pop()()
        return classification_loss(model, batch)

    run = classifier_run(loss=loss, steps=500)
    before = signal.signal(signal.SIGTERM, lambda *_: run.save(path))
    try:
        acts.append(lambda: signal.raise_signal(signal.SIGTERM))
        take(run, 1)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert classifier_run(steps=500).load(path).steps_taken == 1
    for act in (run.save, run.release, run.load):
        acts.append(lambda act=act: act(path))
        with pytest.raises(hg.ModelError, match="middle of a step"):
            take(run, 1)


def test_a_forked_copy_of_a_run_leaves_the_parent_its_claimed_steps(tmp_path, monkeypatch):
    run = take(classifier_run(steps=500, checkpoints=tmp_path / "saved"), 1)
    monkeypatch.setattr("hushgrad.mechanism.budget.os", SimpleNamespace(getpid=lambda: -1, path=os.path))
    with pytest.warns(hg.UtilityWarning, match="Steps 2 to 5 are skipped"):
        assert next(iter(run)).index == 5


def test_resuming_from_another_release_than_the_run_began_with_is_refused(tmp_path):
    classifier_run().fit().release(tmp_path / "earlier")
    classifier_run().save(tmp_path / "saved")
    with pytest.raises(hg.SettingError, match="init_from"):
        classifier_run(init_from=tmp_path / "earlier", checkpoints=hg.Checkpoints(tmp_path / "saved", resume=True))


def test_rolling_back_in_one_process_refunds_nothing(tmp_path):
    run, model = noise_run()
    take(run, 2).save(tmp_path / "early")
    early = snapshot(model)
    run.fit()
    with pytest.warns(hg.UtilityWarning, match="skipped"):
        run.load(tmp_path / "early")
    assert list(run) == []
    assert_unchanged(model, early)


@pytest.mark.parametrize(
    "change",
    [
        {"steps": 4},
        {"noise_multiplier": 2.0},
        {"noise_multiplier": None, "epsilon": 1},
        {"batch_size": 51},
        {"clip": 2},
        {"clip": hg.AutomaticClip()},
        {"delta": 1e-6},
        {"adjacency": "replace"},
        {"sampling": "fixed"},
        {"units": torch.arange(200)},
        {"data": separable(201)},
        {"insecure_seed": 1},
        {"diagnostics": True},
        {"model": nn.Linear(4, 3)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_resuming_with_other_settings_is_refused_and_changes_nothing(change, tmp_path):
    take(classifier_run(), 1).save(tmp_path / "saved")
    model = change.get("model", nn.Linear(4, 2))
    before, run = snapshot(model), classifier_run(**{**change, "model": model})
    with pytest.raises(hg.HushgradError, match="checkpoint"):
        run.load(tmp_path / "saved")
    assert_unchanged(model, before)
    assert run.steps_taken == 0


def test_a_checkpoint_holds_nothing_of_the_data_but_what_was_noised(tmp_path):
    def saved(name, count):
        take(classifier_run(data=separable(count), dataset_size=200), 2).save(tmp_path / name)
        state = checkpoint.decode((tmp_path / name).read_bytes(), tmp_path)
        del state["model"], state["guarantee"]["run_id"]
        return state

    assert saved("one", 150) == saved("other", 251)


def test_the_stored_noise_is_kept_if_calibration_has_moved(tmp_path, monkeypatch):
    first = take(classifier_run(noise_multiplier=None, epsilon=1), 1)
    first.save(tmp_path / "saved")
    monkeypatch.setattr("hushgrad.accounting.plan.least_noise", lambda **_: first.noise_multiplier * 0.999)
    resumed = classifier_run(noise_multiplier=None, epsilon=1).load(tmp_path / "saved")
    assert (resumed.noise_multiplier, resumed.guarantee) == (first.noise_multiplier, first.guarantee)


DAMAGE = {
    "empty": (lambda data: b"", "not a Hushgrad checkpoint"),
    "cut in the header": (lambda data: data[:100], "cut short"),
    "cut in the tensors": (lambda data: data[:-3], "cut short"),
    "a weight edited": (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "edited"),
    "steps edited": (lambda data: data.replace(b'steps_taken\\", 2', b'steps_taken\\", 0'), "edited"),
    "newer": (lambda data: data.replace(b'"format_version":"3"', b'"format_version":"4"'), "Upgrade"),
    "plain weights": (lambda data: safetensors.torch.save({"w": torch.ones(1)}), "not a Hushgrad checkpoint"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_refused_and_left_as_it_is(damage, tmp_path):
    path, (edit, message) = tmp_path / "saved", DAMAGE[damage]
    take(classifier_run(), 2).save(path)
    path.write_bytes(damaged := edit(path.read_bytes()))
    with pytest.raises(hg.DataError, match=message):
        classifier_run(checkpoints=hg.Checkpoints(path, resume=True))
    assert path.read_bytes() == damaged


def test_a_full_disk_keeps_the_last_checkpoint_and_the_run(tmp_path, monkeypatch):
    run = take(classifier_run(), 1)
    run.save(tmp_path / "saved")
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def full(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        for act in (lambda: run.save(tmp_path / "saved"), run.fit):
            with pytest.raises(hg.OutputError, match="No space left"):
                act()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files
    assert [step.index for step in run] == [1, 2]


def test_another_runs_checkpoint_is_not_replaced_unasked(tmp_path):
    classifier_run().save(path := tmp_path / "saved")
    for act in (lambda: classifier_run().save(path), lambda: classifier_run(checkpoints=path)):
        with pytest.raises(hg.OutputError, match="not a checkpoint of this run"):
            act()
    (other := classifier_run()).save(path, overwrite=True)
    assert checkpoint.run_id_at(path) == other.guarantee.run_id


def test_periodic_checkpoints_come_at_the_stated_steps_and_at_the_end(tmp_path):
    path = tmp_path / "saved"
    run = classifier_run(steps=7, checkpoints=hg.Checkpoints(path, every=3))
    assert [checkpoint.decode(path.read_bytes(), path)["steps_taken"] for _ in run] == [0, 0, 3, 3, 3, 6, 7]
    assert classifier_run(steps=7, checkpoints=hg.Checkpoints(path, resume=True)).guarantee == run.guarantee


def test_ctrl_c_finishes_the_step_saves_and_loses_none(tmp_path):
    calls, path = [], tmp_path / "saved"

    class Interrupted(torch.optim.SGD):
        def step(self):
            calls.append(None)
            if len(calls) == 4:
                signal.raise_signal(signal.SIGINT)
            super().step()

    def build(model):
        optimizer = Interrupted(model.parameters(), 0.5)
        return classifier_run(model, optimizer, steps=1000, checkpoints=hg.Checkpoints(path, resume=True))

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            build(model := nn.Linear(4, 2)).fit()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    fresh = nn.Linear(4, 2)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Steps")
        assert build(fresh).steps_taken == 4
    assert_unchanged(fresh, snapshot(model))


def test_state_that_only_pickle_could_save_is_refused_before_the_first_step(tmp_path):
    optimizer = torch.optim.SGD((model := nn.Linear(4, 2)).parameters(), 1)
    optimizer.param_groups[0]["note"] = object()
    run = classifier_run(model, optimizer, checkpoints=tmp_path / "saved")
    with pytest.raises(hg.ModelError, match="pickling"):
        run.fit()
    assert run.steps_taken == 0


def stored_run():
    """The run whose fourth step `checkpoint_v1.safetensors` holds."""
    model = nn.Linear(4, 2)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    settings = {"epsilon": 8, "steps": 8, "batch_size": 50, "clip": hg.AdaptiveClip(), "moving_average": 0.9}
    more = {"diagnostics": True, "units": torch.arange(200) // 2}
    more["validation"] = hg.Validation(separable(2000), checks=2, units=torch.arange(2000) + 100)
    scheduler = lr_scheduler.StepLR(optimizer, 2)
    return hg.PrivateTraining(
        model, optimizer, separable(), classification_loss, scheduler=scheduler, **settings, **more
    )


def test_a_version_1_checkpoint_resumes_whole(tmp_path):
    run = stored_run().load(shutil.copy(Path(__file__).with_name("checkpoint_v1.safetensors"), tmp_path), unused=True)
    assert [check["steps"] for check in run.validation] == [4]
    assert [step.metrics["learning_rate"] for step in run] == pytest.approx([1e-3, 1e-3, 1e-4, 1e-4])
    assert len(run.diagnostics.windows) == 8
    run.release(tmp_path / "run")
    assert 7.9 < json.loads((tmp_path / "run/release/guarantee.json").read_text())["epsilon"] <= 8
