"""What a folder's release says decides whether its run goes on, and a user's handling of it must not."""

import shutil
from dataclasses import replace

import pytest
import torch
from learning import learning_task
from runs import fail_at

import hushgrad as hg
from hushgrad.training.dpsgd import DPSGD


def train(task, out, **settings):
    return hg.train(task, out, **{"epsilon": 3, "resume": True, "progress": False, "force": True, **settings})


@pytest.mark.parametrize("moved", ["release", "release/incomplete.json"])
def test_an_interrupted_run_goes_on_after_its_release_was_moved(moved, tmp_path, monkeypatch):
    task = learning_task()
    out = tmp_path / "run"
    fail_at(monkeypatch, DPSGD, "_step", KeyboardInterrupt, call=4)
    with pytest.raises(KeyboardInterrupt):
        train(task, out)
    shutil.move(out / moved, tmp_path / "shared")
    with pytest.warns(hg.UtilityWarning, match="skipped"):
        assert train(task, out).state == "trained"
    assert len(task.preprocessing.asked) == len(task.finishing.asked) == 1


def test_a_finished_federation_is_not_passed_off_as_one_with_another_epsilon(tmp_path):
    task = learning_task()
    task = replace(task, preprocessing=None, finishing=None, data=(torch.randn(1200, 5), task.data[2]), test=None)
    settings = {"protect": "record", "clients": 2, "rounds": 2}
    train(task, tmp_path, **settings)
    assert train(task, tmp_path, **settings).state == "finished earlier"
    with pytest.raises(hg.SettingError, match="epsilon"):
        train(task, tmp_path, **settings, epsilon=1)
