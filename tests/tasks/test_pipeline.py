"""The pipeline does each piece of work once, and no warning filter decides what it refuses."""

import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import fields, replace

import pytest
from learning import Vocabulary, learning_task

import hushgrad as hg
from hushgrad.accounting import Plan
from hushgrad.data import Population
from hushgrad.errors import HopelessWarning
from hushgrad.federated import training as federated_training
from hushgrad.tasks import Settings, federated_plan, fit_preprocessor
from hushgrad.tasks.federation import FederatedSettings
from hushgrad.tasks.fitting import without_queries
from hushgrad.tasks.pipeline import prepare
from hushgrad.tasks.run_kinds import FEDERATED_ONLY, is_federated

SETTINGS = Settings(epsilon=3)


@pytest.fixture
def plain_task():
    return without_queries(fit_preprocessor(learning_task(), SETTINGS))


@contextmanager
def counting(**functions):
    """Count the calls of each function, which is given as its owner and its name."""
    calls = Counter()

    def counted(label, function):
        def call(*arguments, **keywords):
            calls[label] += 1
            return function(*arguments, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for label, (owner, name) in functions.items():
            patch.setattr(owner, name, counted(label, getattr(owner, name)))
        yield calls


def counting_central_work():
    return counting(plans=(Plan, "resolve"), models=(hg.Task, "build"), populations=(Population, "__init__"))


def test_a_plain_run_makes_one_plan_one_model_and_one_population(plain_task):
    with counting_central_work() as calls:
        prepare(plain_task, SETTINGS)
    assert calls == {"plans": 1, "models": 1, "populations": 1}


def test_preprocessing_adds_only_a_probe_a_placeholder_model_and_the_raw_population():
    with counting_central_work() as calls:
        prepare(learning_task(), SETTINGS)
    assert calls == {"plans": 2, "models": 2, "populations": 2}


def test_nothing_after_the_planning_resolves_a_plan_again(plain_task, tmp_path):
    with counting(plans=(Plan, "resolve"), models=(hg.Task, "build")) as calls:
        hg.train(plain_task, tmp_path, epsilon=3, progress=False)
    assert calls == {"plans": 1, "models": 1}


@pytest.mark.parametrize("settings", [{"protect": "record", "clients": 2}, {"protect": "client", "clients": 50}])
def test_a_federation_resolves_its_terms_once_and_builds_one_model(plain_task, tmp_path, settings):
    with counting(
        terms=(federated_plan, "resolve_terms"), again=(federated_training, "resolve_terms"), models=(hg.Task, "build")
    ) as calls:
        hg.train(plain_task, tmp_path, epsilon=3, rounds=2, force=True, progress=False, **settings)
    assert calls == {"terms": 1, "models": 1}


@pytest.mark.parametrize("settings", [{}, {"protect": "client", "clients": 5, "rounds": 2}])
@pytest.mark.filterwarnings("ignore")
def test_a_hopeless_run_is_refused_whatever_the_warning_filters(plain_task, tmp_path, settings):
    with pytest.raises(hg.SettingError, match=r"hopeless.*`hushgrad plan`.*--force"):
        hg.train(plain_task, tmp_path, epsilon=1e-3, progress=False, **settings)
    assert not (tmp_path / "release").exists()


def test_a_run_that_has_paid_survives_a_filter_that_makes_hopeless_runs_errors():
    class Stalling(Vocabulary):
        def apply(self, task, learned):
            return replace(super().apply(task, learned), recipe=replace(task.recipe, learning_rate=1e-9))

    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        warnings.simplefilter("error", HopelessWarning)
        prepare(learning_task(vocabulary=Stalling), SETTINGS)
    assert ["hopeless" in str(each.message) for each in given] == [True]


def test_a_run_is_federated_if_it_has_any_setting_that_a_central_one_lacks(plain_task, tmp_path):
    assert {each.name for each in fields(FederatedSettings)} - {
        each.name for each in fields(Settings)
    } == FEDERATED_ONLY
    assert not is_federated({"epsilon": 3, "batch_size": 10, "clients": None})
    for run in (lambda **given: hg.train(plain_task, tmp_path, **given), lambda **given: hg.study(plain_task, **given)):
        with pytest.raises(hg.SettingError, match="protect must"):
            run(epsilon=3, rounds=5)
