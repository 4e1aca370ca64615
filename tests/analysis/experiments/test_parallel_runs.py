import os
import sys
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl
import pytest
import torch

import hushgrad as hg
from hushgrad.analysis.experiments.parallel_runs import run_all
from hushgrad.tasks import Settings
from hushgrad.tasks.fitting import draft

pytestmark = pytest.mark.skipif(sys.platform != "linux" or torch.accelerator.is_available(), reason="nothing is forked")


@pytest.fixture(scope="module")
def task():
    x = np.random.default_rng(0).normal(size=(600, 2))
    table = pl.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": np.where(x.sum(1) > 0, "yes", "no")})
    return hg.open_table(table, target="y", unit="row", insecure_seed=0)


def on_two_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)


def test_only_a_tables_own_model_is_trained_in_other_processes(task, monkeypatch):
    on_two_threads(monkeypatch)
    task = draft(task, Settings(epsilon=3, insecure_seed=0))
    jobs = [partial(lambda index: (index, os.getpid()), index) for index in range(5)]
    indices, processes = zip(*run_all(jobs, task), strict=True)
    assert indices == (0, 1, 2, 3, 4)
    assert len(set(processes) - {os.getpid()}) == 2
    own = replace(task, model=lambda: torch.nn.Linear(2, 2))
    assert {process for _, process in run_all(jobs, own)} == {os.getpid()}
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    assert {process for _, process in run_all(jobs, task)} == {os.getpid()}


def test_a_runs_error_and_warning_arrive_as_they_were_raised(task, monkeypatch):
    def refuse():
        warnings.warn("Few rows.", hg.UtilityWarning, stacklevel=1)
        raise hg.DataError("Too few rows.")

    on_two_threads(monkeypatch)
    with pytest.warns(hg.UtilityWarning, match="Few"), pytest.raises(hg.DataError, match=r"^Too few rows\.$"):
        run_all([int, refuse], draft(task, Settings(epsilon=3, insecure_seed=0)))


def test_analyses_find_the_same_side_by_side(task, monkeypatch):
    def figures():
        settings = {"epsilon": 3, "steps": 6, "progress": False}
        study = hg.study(task, seeds=2, tune=False, compare=[0.5, 2], **settings)
        instances = hg.instance_privacy(task, runs=4, forget=[3, 5], **settings)
        return repr(study.lost), [each.name for each in study.comparisons], instances.to_dict()

    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    in_turn = figures()
    on_two_threads(monkeypatch)
    assert figures() == in_turn
