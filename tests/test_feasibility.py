import csv
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import advice
import pytest
import torch
import utility as benchmark
from torch import nn, optim

import hushgrad as hg
from hushgrad.accounting import Plan
from hushgrad.feasibility import assess, assess_run, public_quantities, weight_scale_of
from hushgrad.tasks.models import MODELS
from hushgrad.tasks.recipes import RECIPES

PLAN = Plan(size=10_000, batch_size=200, steps=200, noise_multiplier=1.0, delta=1e-5, adjacency="zero-out")


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Linear(50, 4)


def judged(model, optimizer, clip=1.0):
    return assess_run(PLAN, clip, dict(model.named_parameters()), optimizer, decays=False)


def test_runs_that_set_no_threshold_are_flagged_at_the_promised_rates():
    runs = benchmark.recorded("judging")
    assert {run["task"] for run in runs} > {run["task"] for run in benchmark.recorded("fitting")}

    def verdicts(ending):
        return [benchmark.verdict(run) for run in runs if benchmark.outcome(run) == ending]

    failed, good = verdicts("near chance"), verdicts("within five points")
    assert min(len(failed), len(good)) >= 60
    assert failed.count("plausible") <= 0.05 * len(failed)
    assert good.count("plausible") >= 0.95 * len(good)
    assert "hopeless" not in good + verdicts("over half way")


def test_the_manual_shows_the_rates_of_the_shipped_rule():
    manual = Path(__file__).parents[1] / "docs" / "performance.md"
    assert benchmark.table(benchmark.recorded("judging")) in manual.read_text()


@pytest.mark.parametrize(
    ("kind", "shape", "classes", "size", "epsilons"),
    [
        ("table", (155,), 2, 32_561, (0.5, 8)),
        ("image", (1, 28, 28), 10, 60_000, (0.5, 8)),
        ("table", (10,), 2, 1000, (3,)),
    ],
)
def test_the_built_in_recipes_are_plausible(kind, shape, classes, size, epsilons):
    for name, recipe in RECIPES[kind].items():
        parameters = dict(MODELS[name](shape, classes).named_parameters())
        for epsilon in epsilons:
            plan = Plan.resolve(size, epsilon=epsilon, epochs=recipe.epochs, batch_size=recipe.batch_size_for(size))
            optimizer = optim.SGD(parameters.values(), recipe.learning_rate_for(plan, recipe.clip), recipe.momentum)
            assert assess_run(plan, recipe.clip, parameters, optimizer, decays=True).verdict == "plausible"


@pytest.mark.parametrize("decays", [False, True])
@pytest.mark.parametrize(
    "make", [optim.SGD, lambda p, lr: optim.SGD(p, lr, 0.9), lambda p, lr: optim.SGD(p, lr, 0.9, 0.5), optim.Adam]
)
def test_reach_and_drift_match_a_real_optimizer(make, decays):
    torch.manual_seed(0)
    weights = nn.Parameter(torch.randn(10_000, dtype=torch.float64))
    start, optimizer = weights.detach().clone(), make([weights], 0.01)
    found = assess_run(PLAN, 1.0, {"w": weights}, optimizer, decays=decays)
    schedule = optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - decays * step / PLAN.steps)
    signal = torch.full_like(start, 0.01)  # Of norm 1. Adam's formula takes the noise to be the larger part.
    share = 0.3 if make is optim.Adam else 1.0
    for _ in range(PLAN.steps):
        weights.grad = share * signal + torch.randn_like(start) * PLAN.noise_multiplier / PLAN.batch_size
        optimizer.step()
        schedule.step()
    moved = start - weights.detach()
    assert found.checks["reach"].value == pytest.approx((moved @ signal).item() / share, rel=0.15)
    assert found.checks["drift"].value == pytest.approx((moved.std() / start.std()).item(), rel=0.2)


def test_each_way_to_fail_is_named_with_its_remedy():
    def found(plan=PLAN, **changes):
        return assess(plan, **{"parameters": 10_000, "clip": 1, "learning_rate": 1, "weight_scale": 0.03, **changes})

    assert (found().verdict, found().remedy) == ("plausible", "")
    for rate, verdict, weakest in [(1e-5, "hopeless", "reach"), (0.01, "doubtful", "reach"), (99, "doubtful", "drift")]:
        wrong = found(learning_rate=rate)
        assert (wrong.verdict, wrong.weakest) == (verdict, weakest)
        assert "learning rate near" in wrong.message
        assert found(learning_rate=wrong.suggested_learning_rate).verdict == "plausible"
    assert "threshold of 1" in found(clip=500, learning_rate=None).message
    alone = Plan(size=1, batch_size=1, steps=1, noise_multiplier=0.5, delta=1e-5, adjacency="zero-out")
    assert found(alone).verdict == "hopeless"
    assert found(alone).remedy.startswith("It needs 47.4 times the data")
    assert "larger batches first" in found(replace(alone, size=1000)).remedy


def test_a_pretrained_model_is_judged_by_its_own_limits():
    """On distilgpt2, these adapters learned at a rate of 0.003 and diverged at 0.032."""
    plan = replace(PLAN, batch_size=32, steps=50)

    def found(rate, **changes):
        lora = {"parameters": 590_000, "weight_scale": 0.021, "adaptive_optimizer": True, "fine_tuning": "lora"}
        return assess(plan, clip=1, learning_rate=rate, **lora | changes)

    assert found(0.003).verdict == "plausible"
    for rate, weakest in [(0.032, "drift"), (1e-5, "movement")]:
        assert (found(rate).verdict, found(rate).weakest) == ("doubtful", weakest)
        assert found(rate).suggested_learning_rate == pytest.approx(0.003, rel=0.1)
    assert found(0.003, fine_tuning="full").weakest == "drift"
    assert list(found(0.003, adaptive_optimizer=False).checks) == ["signal"]


def test_no_rate_is_advised_where_none_was_measured_to_help():
    unknown_model = assess(PLAN, parameters=10_000, clip=1, learning_rate=1e-5, adaptive_optimizer=True)
    # Here the noise would scatter the weights at any rate that gives more reach.
    noisy = assess(replace(PLAN, steps=10), parameters=10_000, clip=1, learning_rate=1, weight_scale=0.01)
    for found in (unknown_model, noisy):
        assert (found.verdict, found.weakest) == ("doubtful", "reach")
        assert found.remedy == "No other learning rate is known to do better here."


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_rescaling_the_loss_never_makes_a_run_hopeless(scale):
    assert assess(PLAN, parameters=1000, clip=scale, learning_rate=1 / scale, weight_scale=0.1).verdict != "hopeless"


def test_a_warm_up_is_judged_by_the_rate_that_it_rises_to(model):
    plain = judged(model, optim.SGD(model.parameters(), 0.5))
    for warm_up in (
        lambda optimizer: optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10),
        lambda optimizer: optim.lr_scheduler.OneCycleLR(optimizer, 0.5, 200, cycle_momentum=False),
    ):
        warm_up(optimizer := optim.SGD(model.parameters(), 0.5))
        assert judged(model, optimizer) == plain


def test_a_rate_that_cannot_be_read_is_not_judged(model):
    for optimizer in (
        optim.Optimizer(model.parameters(), {}),
        optim.Optimizer(model.parameters(), {"lr": None}),
        optim.SGD(model.parameters(), 0.0),
        optim.Adadelta(model.parameters(), 1e-9),
        optim.Adafactor(model.parameters()),
    ):
        assert list(judged(model, optimizer).checks) == ["signal"]


def test_one_group_that_can_learn_is_enough_if_it_is_trained(model):
    groups = [{"params": [model.weight], "lr": 1e-9}, {"params": [model.bias], "lr": torch.tensor(0.5)}]
    optimizer = optim.SGD(groups)
    assert judged(model, optimizer).verdict == "plausible"
    assert assess_run(PLAN, 1.0, {"weight": model.weight}, optimizer, decays=False).verdict == "hopeless"


def test_the_weight_scale_ignores_zeros_and_small_tensors():
    assert weight_scale_of([torch.full((90_000,), -0.25), torch.zeros(10**6), torch.ones(300)]) == 0.25
    assert weight_scale_of([torch.zeros(5), torch.zeros(0), torch.tensor(math.nan)]) is None


def test_weights_that_start_at_zero_are_never_stuck(model):
    optimizer = optim.SGD(model.parameters(), 1e-6)
    assert judged(model, optimizer).verdict == "hopeless"
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert judged(model, optimizer).verdict == "doubtful"


def test_policies_are_judged_by_how_they_clip(model):
    optimizer = optim.SGD(model.parameters(), 0.5)
    for start in (0.001, 1000.0):
        assert judged(model, optimizer, start).verdict != "plausible"
        assert judged(model, optimizer, hg.AdaptiveClip(start)).verdict == "plausible"
    assert judged(model, optim.SGD(model.parameters(), 0.001), hg.AutomaticClip(500)).verdict == "plausible"
    layers = hg.PerLayerClip({"weight": 3, "bias": 4})
    assert public_quantities(PLAN, layers, dict(model.named_parameters()), optimizer, decays=False)[
        "clip"
    ] == pytest.approx(5)


def test_a_plan_from_numbers_loads_no_torch():
    code = "import sys, hushgrad as hg; str(hg.plan(parameters=9, dataset_size=99, epsilon=1)); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "hushgrad.feasibility" in loaded
    assert not {"torch", "matplotlib"} & set(loaded)


def test_the_manual_shows_that_following_the_advice_wins_nine_times_in_ten():
    assert advice.table() in (Path(__file__).parents[1] / "docs" / "planning.md").read_text()
    pairs = list(csv.DictReader(advice.RECORDED.read_text().splitlines()))
    gains = [(float(p["followed"]) - float(p["ignored"])) * (1 if p["kind"] == "classifier" else -1) for p in pairs]
    assert sum(gain > 0 for gain in gains) >= 0.9 * len(gains)
