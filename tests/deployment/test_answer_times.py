"""When a site answers says nothing about its records. The clock here counts work, so nothing is really timed."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from consortium import OPEN_HANDED, SIZE, Consortium, rows

import hushgrad as hg
from hushgrad.data.records import Columns, MapStyle
from hushgrad.deployment import Policy, timing
from hushgrad.deployment.task import public_task
from hushgrad.deployment.wire import Code, Kind, Part

SECONDS_PER_ROW = 0.01
LAZY_TASK = """
import numpy as np
import torch

import hushgrad as hg


def loss(model, batch):
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")


def build(data, test):
    records = data and list(zip(*(torch.from_numpy(np.load(data)[name]) for name in ("x_train", "y_train"))))
    return hg.Task(lambda: torch.nn.Linear(4, 2), lambda weights: torch.optim.SGD(weights, lr=0.5), records, loss)
"""


@pytest.fixture(autouse=True)
def rows_take_time(clock, monkeypatch):
    read = Columns.groups

    def slowly(self, indices):
        clock.waited += SECONDS_PER_ROW * len(indices)
        return read(self, indices)

    monkeypatch.setattr(Columns, "groups", slowly)
    clock.monotonic = lambda: clock.waited


def seconds_to_answer(clock, consortium, site, part):
    start = clock.waited
    assert consortium.ask(site, part).code == Code.OK
    return clock.waited - start


def with_a_frequent_patient(home, **training):
    """Site 0 has a patient with 300 rows, in its training data and its test data. Site 1 has one row for each."""
    consortium = Consortium(home, 2, unit="patient", rounds=12, evaluation={"epsilon": 1}, **training)
    for site, count in enumerate((SIZE + 299, SIZE)):
        x, y = rows(site, count)
        ids = np.minimum(np.arange(count), SIZE - 1)
        arrays = {"x": x, "y": y, "patient": ids}
        np.savez(
            consortium.data(site), **{f"{name}_{part}": arrays[name] for name in arrays for part in ("train", "test")}
        )
    return consortium


def test_every_round_takes_the_announced_time_whoever_is_drawn(tmp_path, clock):
    consortium = with_a_frequent_patient(tmp_path).start()
    for number, site in consortium.sites.items():
        parts = [Part(Kind.TRAIN, index, consortium.weights(index)) for index in range(12)]
        announced = site.answer_times
        taken = [seconds_to_answer(clock, consortium, number, part) for part in parts]
        assert taken == pytest.approx([announced.round] * 12)
        evaluation = Part(Kind.EVALUATE, 12, consortium.weights(12))
        assert seconds_to_answer(clock, consortium, number, evaluation) == pytest.approx(announced.evaluation)


def test_the_announced_time_follows_from_the_manifest_alone(tmp_path):
    consortium = with_a_frequent_patient(tmp_path, batch_size=SIZE).start()
    assert consortium.manifest["training"]["cap"] == 8
    for site in consortium.sites.values():
        assert site.answer_times.round == pytest.approx(3 * SIZE * 8 * SECONDS_PER_ROW)
        assert site.answer_times.evaluation == pytest.approx(3 * SIZE * 4 * SECONDS_PER_ROW)


def test_a_site_whose_work_the_manifest_does_not_bound_must_declare_a_time_that_fits(tmp_path, clock):
    consortium = Consortium(tmp_path, 2, protect="client", local_epochs=2)
    with pytest.raises(hg.SettingError, match="--round-seconds"):
        consortium.start(0)
    consortium.start(0, policy=Policy(**{**vars(OPEN_HANDED), "round_seconds": 10}))
    assert seconds_to_answer(clock, consortium, 0, Part(Kind.TRAIN, 0, consortium.weights(0))) == pytest.approx(10)


def test_a_site_far_larger_than_it_declared_does_not_start(tmp_path):
    consortium = Consortium(tmp_path, 2)
    x, y = rows(0, 10 * SIZE)
    np.savez(consortium.data(0), x=x, y=y)
    with pytest.raises(hg.SettingError, match="would tell the coordinator"):
        consortium.start(0)


def test_records_that_are_loaded_on_demand_get_the_default_time(tmp_path):
    (tmp_path / "task.py").write_text(LAZY_TASK)
    consortium = Consortium(tmp_path, 2, task={"kind": "file", "file": "task.py:build"}).start(0)
    assert consortium.sites[0].answer_times.round == timing.DEFAULT_SECONDS


def test_an_error_and_an_overrun_show_only_a_whole_multiple(clock):
    told = []
    deadline = timing.Deadline(2, told.append)
    with pytest.raises(torch.OutOfMemoryError), deadline.enforced():
        raise torch.OutOfMemoryError
    assert (clock.waited, told) == (2, [])
    with deadline.enforced():
        clock.sleep(4.5)
    assert (clock.waited, deadline.seconds, len(told)) == (8, 4, 1)


def test_the_timeout_begins_when_the_announced_time_ends(tmp_path):
    consortium = Consortium(tmp_path, 2).start(policy=Policy(**{**vars(OPEN_HANDED), "round_seconds": 500}))
    timeouts = set()
    exchange = consortium.exchange
    consortium.exchange = lambda requests, timeout: timeouts.add(timeout) or exchange(requests, timeout)
    consortium.run(timeout=7)
    assert timeouts == {7, 507}


def test_one_costly_record_of_a_task_file_is_found_at_the_start(tmp_path, clock, monkeypatch):
    (tmp_path / "task.py").write_text(LAZY_TASK)
    consortium = Consortium(tmp_path, 2, task={"kind": "file", "file": "task.py:build"}, batch_size=2)
    read = MapStyle.groups

    def one_is_slow(self, indices):
        clock.waited += 5 * (77 in indices)
        return read(self, indices)

    monkeypatch.setattr(MapStyle, "groups", one_is_slow)
    with pytest.raises(hg.SettingError, match="--round-seconds"):
        consortium.start(0)


COSTLY_TASK = """
import numpy as np
import torch

import hushgrad as hg


def loss(model, batch):
    return torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"], reduction="none")


def build(data, test):
    records = data and {name: torch.from_numpy(values) for name, values in np.load(data).items()}
    return hg.Task(lambda: torch.nn.Linear(4, 2), lambda weights: torch.optim.SGD(weights, lr=0.5), records, loss)
"""
TEN_SECONDS = replace(OPEN_HANDED, round_seconds=10)


def with_costly_rows(home, clock, monkeypatch, costly, seconds, **training):
    """Site 0 has four rows of each patient, far apart. Each of its rows `costly` takes `seconds`."""
    (home / "task.py").write_text(COSTLY_TASK)
    consortium = Consortium(home, 2, task={"kind": "file", "file": "task.py:build"}, batch_size=2, **training)
    x, y = rows(0, 4 * SIZE)
    np.savez(consortium.data(0), x=x, y=y, patient=np.arange(4 * SIZE) % SIZE)
    read = Columns.groups

    def some_are_slow(self, indices):
        if len(self) > 1:
            clock.waited += seconds * np.isin(indices, costly).sum()
        return read(self, indices)

    monkeypatch.setattr(Columns, "groups", some_are_slow)
    return consortium


@pytest.mark.parametrize(("protect", "costly"), [("record", [77]), ("client", [72, 75, 79])])
def test_costly_records_must_fit_in_all_the_steps_of_a_round(tmp_path, clock, monkeypatch, protect, costly):
    consortium = with_costly_rows(tmp_path, clock, monkeypatch, costly, 3, protect=protect, local_steps=4)
    with pytest.raises(hg.SettingError, match="--round-seconds"):
        consortium.start(0, policy=TEN_SECONDS)
    consortium.start(0, policy=replace(OPEN_HANDED, round_seconds=30))


def test_the_costly_records_of_a_client_must_fit_in_its_epochs_together(tmp_path, clock, monkeypatch):
    consortium = with_costly_rows(tmp_path, clock, monkeypatch, [7, 77], 30, protect="client", local_epochs=2)
    with pytest.raises(hg.SettingError, match="--round-seconds"):
        consortium.start(0, policy=replace(OPEN_HANDED, round_seconds=100))


def test_the_rows_of_a_patient_are_timed_together_as_they_are_drawn_together(tmp_path, clock, monkeypatch):
    costly = 77 + SIZE * np.arange(4)
    consortium = with_costly_rows(tmp_path, clock, monkeypatch, costly, 3, unit="patient", local_steps=1)
    with pytest.raises(hg.SettingError, match="--round-seconds"):
        consortium.start(0, policy=TEN_SECONDS)
    consortium.start(0, policy=replace(OPEN_HANDED, round_seconds=30))


def test_a_costly_record_of_a_task_that_is_given_in_python_is_found_too(tmp_path, clock, monkeypatch):
    consortium = Consortium(tmp_path, 2, batch_size=1, local_steps=1)
    task = replace(public_task(consortium.manifest), data=list(zip(*map(torch.from_numpy, rows(0, SIZE)), strict=True)))
    read = MapStyle.groups

    def one_is_slow(self, indices):
        clock.waited += 5 * (77 in indices)
        return read(self, indices)

    monkeypatch.setattr(MapStyle, "groups", one_is_slow)
    with pytest.raises(hg.SettingError, match="--round-seconds"):
        consortium.start(0, data=task)
