import json
import math
import warnings
from dataclasses import replace

import dp_accounting
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hushgrad as hg
from hushgrad.tasks import Settings
from hushgrad.tasks.evaluation import evaluate
from hushgrad.tasks.pipeline import prepare

SIZES = {"parameters": 100_000, "dataset_size": 2000}


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def make_task(size, *, seed=0, features=30, **fields):
    x = torch.randn(size + 1000, features, generator=torch.Generator().manual_seed(seed))
    y = x[:, :4].argmax(1)
    fields = {"model": lambda: nn.Linear(features, 4), "test": (x[size:], y[size:]), **fields}
    return hg.Task(optimizer=lambda p: torch.optim.SGD(p, lr=0.5), data=(x[:size], y[:size]), loss=loss, **fields)


def accuracy_with(size, settings):
    task = make_task(size)
    names = ("epsilon", "delta", "batch_size", "steps", "clip", "learning_rate")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hg.UtilityWarning)
        run = prepare(task, Settings(**{name: settings[name] for name in names}, insecure_seed=0))
        run.training.fit(progress=False)
    return evaluate(task, run.model)["accuracy"]


def test_the_noise_is_what_a_real_step_adds():
    task = make_task(500, features=2500)
    settings = {"epsilon": 2, "steps": 1, "batch_size": 100, "clip": 2.0, "learning_rate": 1.0}
    figures = hg.plan(task, **settings).to_dict()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hg.UtilityWarning)
        flat = replace(task, loss=lambda model, batch: 0 * loss(model, batch))
        run = prepare(flat, Settings(**settings, insecure_seed=0))
    before = nn.utils.parameters_to_vector(run.model.parameters()).detach()
    run.training.fit(progress=False)
    noise = nn.utils.parameters_to_vector(run.model.parameters()).detach() - before
    assert figures["parameters"] == len(noise)
    assert figures["noise_per_coordinate"] == pytest.approx(noise.std().item(), rel=0.03)
    assert figures["noise_norm"] == pytest.approx(noise.norm().item(), rel=0.03)
    assert figures["epsilon"] == run.training.guarantee.epsilon
    assert figures["largest_signal"] == 2


def test_both_epsilons_match_an_independent_accountant():
    figures = hg.plan(**SIZES, noise_multiplier=1.5, batch_size=100, steps=40).to_dict()
    event = dp_accounting.PoissonSampledDpEvent(0.05, dp_accounting.GaussianDpEvent(1.5))
    relations = dp_accounting.NeighboringRelation
    for key, relation in (("epsilon", relations.ADD_OR_REMOVE_ONE), ("epsilon_replace", relations.REPLACE_ONE)):
        accountant = dp_accounting.pld.PLDAccountant(relation, 1e-3).compose(event, 40)
        assert figures[key] == pytest.approx(accountant.get_epsilon(1e-5), rel=0.01)


@pytest.mark.parametrize(
    ("size", "settings", "free"),
    [
        (4000, {"epsilon": 1, "batch_size": 1, "steps": 10, "clip": 100.0}, True),
        (4000, {"epsilon": 1, "batch_size": 200, "steps": 100, "learning_rate": 1e-5}, True),
        (10, {"epsilon": 0.5, "batch_size": 5, "steps": 100}, False),
    ],
)
def test_following_the_advice_turns_a_hopeless_run_into_one_that_learns(size, settings, free):
    forecast = hg.plan(make_task(size), **settings)
    best = forecast.changes[0]
    assert (forecast.verdict, best.outlook.verdict, best.free) == ("hopeless", "plausible", free)
    assert accuracy_with(size, forecast.outlooks[0].settings) < 0.4
    advised = best.outlook.settings
    assert advised["epsilon"] == settings["epsilon"]
    assert accuracy_with(advised["dataset_size"], advised) > 0.8


def test_every_change_gives_the_verdict_that_it_claims_when_planned_afresh():
    start = {"epsilon": 0.2, "batch_size": 8, "steps": 50, "clip": 10, "learning_rate": 0.001}
    changes = hg.plan(**SIZES, **start, weight_scale=0.02).changes
    assert {change.free for change in changes} == {True, False}
    for change in changes:
        afresh = hg.plan(**change.outlook.settings, weight_scale=0.02)
        assert (afresh.verdict, afresh.outlooks[0].signal) == (change.outlook.verdict, change.outlook.signal)
        assert afresh.epsilon <= 0.2 or "epsilon" in change.action


def test_epsilons_side_by_side_equal_their_own_plans():
    task = make_task(300, recipe=hg.Recipe(learning_rate=2.0, drift=0.3, epochs=5))
    together = hg.plan(task, epsilon=(0.5, 8)).to_dict()["outlooks"]
    assert together == [hg.plan(task, epsilon=epsilon).outlooks[0].to_dict() for epsilon in (0.5, 8)]
    assert together[0]["learning_rate"] < together[1]["learning_rate"]


class Sealed(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        pytest.fail("A private record was read.")


def test_no_private_record_is_read_even_in_a_dry_run():
    private = replace(make_task(1), data=Sealed(5000), test=Sealed(10))
    state = torch.get_rng_state()
    forecast = hg.plan(private, epsilon=[1, 3], steps=5, stand_in=make_task(200), progress=False)
    assert forecast.to_dict()["dataset_size"] == 5000
    assert "If the stand-in shares no data with the task, then none of the task's records" in forecast.basis
    assert torch.equal(state, torch.get_rng_state())


def test_a_declared_size_hides_the_true_one():
    plans = [hg.plan(replace(make_task(1), data=Sealed(size)), epsilon=1, dataset_size=900) for size in (801, 977)]
    assert plans[0].to_dict() == plans[1].to_dict()


def test_sizes_count_units_and_frozen_weights_do_not_count():
    def model():
        return nn.Sequential(nn.Linear(30, 30).requires_grad_(False), nn.Linear(30, 4))

    figures = hg.plan(make_task(600, model=model, units=torch.arange(600) // 3), epsilon=1).to_dict()
    assert (figures["dataset_size"], figures["unit"], figures["parameters"]) == (200, "user", 124)


def test_a_smaller_stand_in_foretells_the_accuracy_of_the_full_run():
    settings = {"batch_size": 16_000, "steps": 30, "learning_rate": 4.0}
    forecast = hg.plan(stand_in=make_task(4000, seed=1), dataset_size=16_000, epsilon=[0.02, 1], **settings, repeats=3)
    noisy, quiet, clean = forecast.to_dict()["rehearsal"]["levels"]
    for level, outlook in zip((noisy, quiet), forecast.outlooks, strict=True):
        assert level["multiplier_used"] / 4000 == pytest.approx(outlook.plan.noise_multiplier / 16_000)
        assert level["accuracy"] == pytest.approx(accuracy_with(16_000, outlook.settings), abs=0.07)
    assert noisy["accuracy"] + 0.15 < quiet["accuracy"] <= clean["accuracy"] + 0.01


def test_a_dry_run_without_classes_reports_the_loss(tmp_path):
    x = torch.randn(400, 3, generator=torch.Generator().manual_seed(0))
    regression = hg.Task(
        lambda: nn.Linear(3, 1),
        lambda p: torch.optim.SGD(p, lr=0.2),
        (x[:300], x[:300, :1]),
        lambda model, batch: (model(batch[0]) - batch[1]).square().sum(1),
        (x[300:], x[300:, :1]),
    )
    forecast = hg.plan(stand_in=regression, epsilon=1, steps=20, progress=False)
    levels = forecast.to_dict()["rehearsal"]["levels"]
    assert levels[0]["loss"] > levels[2]["loss"] > levels[-1]["loss"]
    assert levels[0]["epsilon"] < levels[1]["epsilon"] < levels[2]["epsilon"] < levels[3]["epsilon"]
    forecast.save_html(tmp_path / "plan.html")
    assert "Loss against noise" in (tmp_path / "plan.html").read_text()


def test_a_dry_run_never_trains_the_users_own_model():
    model = nn.Linear(30, 4)
    before = model.weight.clone()
    with pytest.raises(hg.ModelError, match="same weights each time"):
        hg.plan(make_task(200, model=lambda: model), epsilon=1, steps=2, stand_in=make_task(200, seed=1))
    assert torch.equal(model.weight, before)


def test_what_the_task_takes_as_public_is_listed():
    forecast = hg.plan(make_task(200, provenance=hg.Provenance(public=("the four classes",))), epsilon=1)
    assert forecast.to_dict()["public"] == ["the four classes"]
    assert "Taken as public: the four classes." in " ".join(str(forecast).split())


def test_a_stand_in_that_cannot_serve_is_refused():
    task = make_task(100)
    for stand_in, words in [
        (task, "task's own data"),
        (replace(make_task(50, seed=3), data=tuple(part[20:60] for part in task.data)), "task's own data"),
        (replace(make_task(50, seed=3), test=tuple(part[20:60].clone() for part in task.data)), "task's own data"),
        (replace(make_task(50), data=tuple(part[:50] for part in task.data)), "task's own data"),
        (make_task(50, seed=3, test=None), "no test data"),
        (make_task(50, features=7), "shapes and classes"),
        ("public.npz", "must be an hg.Task"),
    ]:
        with pytest.raises(hg.HushgradError, match=words):
            hg.plan(task, epsilon=1, steps=2, stand_in=stand_in, progress=False)


@pytest.mark.parametrize(
    "settings",
    [
        {"noise_multiplier": 1e-100},
        {"noise_multiplier": 1e12, "learning_rate": 1e30, "weight_scale": 1e-30, "clip": 1e12},
        {"epsilon": 1000, "optimizer": "adam", "learning_rate": 1e-30, "clip": 1e-12},
        {"epsilon": 1, "parameters": 10**15, "dataset_size": 10**15, "batch_size": 10**14},
        {"epsilon": 1, "sampling": "fixed", "adjacency": "replace", "clipping": "adaptive"},
    ],
)
def test_extreme_settings_give_plain_finite_data(settings):
    forecast = hg.plan(**{**SIZES, "steps": 10, **settings})
    assert json.loads(json.dumps(forecast.to_dict(), allow_nan=False))["verdict"] in str(forecast)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"parameters": None}, "--parameters"),
        ({"parameters": 10**400}, "at most"),
        ({"epsilon": None}, "exactly one"),
        ({"epsilon": []}, "1 to 8 budgets"),
        ({"epsilon": [1, math.nan]}, "epsilon must be"),
        ({"epsilon": "3"}, "epsilon must be"),
        ({"clip": 0}, "clip must be"),
        ({"momentum": 1}, "momentum must be"),
        ({"optimizer": "adam", "momentum": 0.9}, "momentum is for"),
        ({"optimizer": "lion"}, "optimizer must be"),
        ({"task": make_task(10)}, "parameters is read from the task"),
    ],
)
def test_bad_settings_are_refused(settings, words):
    with pytest.raises(hg.SettingError, match=words):
        hg.plan(**{**SIZES, "epsilon": 1, **settings})
