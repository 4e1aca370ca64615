import json
import math
import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from integrated import rho
from studied import at_zero, cross_entropy, plane, sgd, squared_error
from torch import nn

import hushgrad as hg
from hushgrad.accounting import Plan
from hushgrad.analysis.experiments.internals import seeded
from hushgrad.analysis.instances import instance_privacy, measurement, one_step, update_rules
from hushgrad.analysis.instances.levels import FULL
from hushgrad.analysis.instances.results import Spread
from hushgrad.analysis.instances.statistics import LeakageStatistics
from hushgrad.tasks import Settings
from hushgrad.tasks.pipeline import prepare

pytestmark = pytest.mark.filterwarnings("ignore::hushgrad.UtilityWarning")

QUICK = {
    "noise_multiplier": 2.0,
    "steps": 4,
    "batch_size": 8,
    "runs": 2,
    "order": 3,
    "compare": False,
    "progress": False,
}
SIZES = torch.tensor([0.0, 0.1, 0.5, 7.0]).repeat(10)


def steady(**more):
    """Whatever the weight, an example's gradient is its entry in SIZES."""
    return hg.Task(at_zero, sgd(0.1), (SIZES[:, None],), lambda model, batch: model(batch[0])[:, 0], **more)


@pytest.fixture(autouse=True)
def few_sampled_records(monkeypatch):
    monkeypatch.setattr(update_rules, "MAX_RECORDS", 2)


def started(task, settings):
    return measurement.MeasuredTrainer(task, settings, settings.population(task), None).start(0)


def two_layers():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))


def clipped(gradient, limit):
    return gradient * min(1, limit / gradient.norm())


@pytest.mark.parametrize(
    ("clip", "contribution"),
    [
        (1.2, lambda a, b: clipped(torch.cat([a, b]), 1.2) / 1.2),
        (hg.AutomaticClip(3.0, stability=0.5), lambda a, b: (g := torch.cat([a, b])) / (g.norm() + 0.5)),
        (hg.PerLayerClip({"0": 0.3, "2": 1.2}), lambda a, b: torch.cat([clipped(a, 0.3), clipped(b, 1.2)]) / 1.53**0.5),
        (
            hg.PerLayerClip({"0": 0.3, "2": 1.2}, noise="proportional"),
            lambda a, b: torch.cat([clipped(a, 0.3) / 0.3, clipped(b, 1.2) / 1.2]) / 2**0.5,
        ),
        (hg.AdaptiveClip(1.2), lambda a, b: clipped(torch.cat([a, b]), 1.2) / 1.2 * 0.9**0.5),
    ],
)
@pytest.mark.parametrize("per_unit", [1, 3])
def test_contributions_are_those_of_a_loop_over_the_units(clip, contribution, per_unit):
    task = plane(two_layers, rows=24, units=None if per_unit == 1 else torch.arange(24) // per_unit)
    settings = Settings(noise_multiplier=1.0, steps=1, batch_size=4, clip=clip, insecure_seed=0)
    (run, meter), expected = started(task, settings), []
    for rows in torch.arange(24).split(per_unit):
        loss = cross_entropy(run.model, [field[rows] for field in task.data]).mean()
        parts = [part.flatten() for part in torch.autograd.grad(loss, list(run.model.parameters()))]
        expected.append(contribution(torch.cat(parts[:2]), torch.cat(parts[2:])))
    expected, units = torch.stack(expected), torch.arange(len(expected))
    count_fraction = 0.1 * isinstance(clip, hg.AdaptiveClip)
    assert meter.sizes(units.flip(0)) == pytest.approx(
        (expected.square().sum(1) + count_fraction).sqrt().flip(0), rel=1e-5
    )
    assert meter.summed(units)[:-1] == pytest.approx(expected.sum(0), abs=1e-5)
    assert meter.summed(units[:1]).norm() == pytest.approx(meter.sizes(units[:1]).item(), rel=1e-5)


def test_an_adaptive_threshold_is_followed():
    result = instance_privacy(
        steady(), records=[2], **{**QUICK, "batch_size": 40, "noise_multiplier": 0.1}, clip=hg.AdaptiveClip(64.0)
    )
    assert result.steps[0].sizes < 0.03 < 0.08 < result.steps[-1].sizes


def test_a_gradient_that_is_not_finite_counts_as_zero_and_a_huge_one_in_full():
    task = replace(
        steady(), data=(torch.tensor([[math.nan, 1], [3e38, 3e38], [1e-3, 0], [0, 0]]),), model=lambda: at_zero(2)
    )
    settings = Settings(noise_multiplier=1.0, steps=1, insecure_seed=0)
    assert started(task, settings)[1].sizes(torch.arange(4)) == pytest.approx([0, 1, 1e-3, 0])


def test_measuring_leaves_the_run_as_training_alone_would_make_it():
    def model():
        return nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 6)), nn.Dropout(), nn.Linear(6, 2))

    task, settings = plane(model), Settings(noise_multiplier=1.0, steps=3, insecure_seed=5)
    with seeded(settings):
        alone = prepare(task, settings)
        alone.training.fit(progress=False)
    trainer = measurement.MeasuredTrainer.pinned(task, settings, alone.population, alone.plan, 0.5)
    watched = trainer.train(5, measurement.Trace(np.arange(9), np.arange(3)))
    torch.testing.assert_close(watched.state_dict(), alone.model.state_dict(), rtol=0, atol=0)


def test_known_gradients_give_their_known_leakage():
    result = instance_privacy(steady(groups=SIZES > 1), records=[3, 0, 2], **{**QUICK, "p": 1e9, "compare": True})
    add, remove, worst = result.leakage["add"], result.leakage["remove"], 4 * rho(3, 0.5, 0.2)
    expected = 4 * rho(3, np.array([1, 0, 0.5]) / 2, 0.2)
    assert add.worst == pytest.approx(worst)
    assert add.estimate[0] == add.worst
    assert (expected - 1e-12 <= add.estimate).all()
    assert add.estimate == pytest.approx(expected, rel=0.03)
    assert remove.estimate[2] == pytest.approx(4 * one_step.divergence(0.25, 0.2, 3, "remove"), rel=0.03)
    assert result.steps[0].divergence["add"] == pytest.approx(expected / 4, rel=0.03)
    assert result.steps[0].epsilon["add"][0] == pytest.approx(
        hg.epsilon(sample_rate=0.2, noise_multiplier=2, steps=1, delta=1e-5)
    )

    everyone = result.everyone
    assert (everyone.kind, result.steps[0].kind, result.classified_correctly) == ("bound", "bound", None)
    assert everyone.share == pytest.approx(4 * rho(3, SIZES.clamp_max(1).double().numpy() / 2, 0.2) / worst, rel=0.05)
    assert everyone.most_exposed.tolist() == list(range(3, 40, 4))
    assert (
        everyone.epsilon[0] < everyone.epsilon[1] < everyone.epsilon[2] < everyone.epsilon[3] == result.protocol.epsilon
    )
    assert [(group.name, group.units, group.share.mean > 0.99) for group in result.groups] == [
        ("False", 30, False),
        ("True", 10, True),
    ]

    shifts = {
        "As given": [1, 0, 0.5],
        "Half the noise": [2, 0, 1],
        "Threshold 0.25": [1, 0, 1],
        "Threshold 4": [1, 0, 0.125],
    }
    assert {each.name: each.divergence.mean for each in result.comparisons} == pytest.approx(
        {name: 4 * rho(3, np.array(each) / 2, 0.2).mean() for name, each in shifts.items()}, rel=0.01
    )
    assert [each.lower for each in result.comparisons] == [None, (0, 0), (0, 0), (1 / 3, 1 / 3)]


def test_each_direction_trains_on_its_own_data_under_one_plan(monkeypatch):
    seen = []

    def spying(task, settings):
        run = prepare(task, settings)
        records = run.population.records
        held = next(iter(records.groups(torch.arange(len(records))))).batch("cpu")[0]
        seen.append(
            (
                sorted(set(range(12)) - set(held.flatten().tolist())),
                replace(run.plan, adjacency=""),
                settings.insecure_seed,
            )
        )
        return run

    monkeypatch.setattr("hushgrad.analysis.experiments.runs.prepare", spying)
    task = replace(steady(), data=(torch.arange(12.0)[:, None],), units=[name for name in "abcdef" for _ in range(2)])
    result = instance_privacy(
        task, records=["c", "a"], forget=["f"], **{**QUICK, "runs": 3, "batch_size": 2, "steps": 2}
    )
    missing, plans, seeds = zip(*seen, strict=True)
    assert (missing, seeds, len(set(plans))) == (([], [], [0, 1, 4, 5], [10, 11]), (0, 1, 0, 0), 1)
    assert (result.records.tolist(), result.deletions[0].id, len(result.everyone.epsilon)) == (["c", "a"], "f", 6)
    assert [each.runs for each in result.leakage.values()] == [2, 1]


def test_interpolation_lowers_the_estimate_but_never_a_limit():
    options = {**QUICK, "records": [0], "every": 2, "refreshes": 2, "runs": 1, "p": 1e9}
    full, filled = (instance_privacy(steady(), **options, interpolate=each) for each in (False, True))
    assert (full.leakage["add"].share.mean, filled.leakage["add"].share.mean) == pytest.approx((0.5, 0))
    assert filled.leakage["add"].limit == full.leakage["add"].limit
    assert list(full.leakage) == ["add"]
    assert "charged in full" in str(full)
    assert "interpolated" in str(filled)
    assert full.everyone.kind == "estimate"
    assert full.everyone.epsilon[0] < 0.1 < full.everyone.epsilon_in_full[0]


def test_a_deletion_is_within_only_by_its_upper_limits_in_both_directions():
    plan = Plan(size=4, batch_size=4, steps=1, noise_multiplier=10.0, delta=1e-5, adjacency="zero-out")
    design = SimpleNamespace(plan=plan, order=32.0, measured=np.arange(1))

    def answers(runs):
        """Three records: one that never contributes, and one each that does in one direction's runs."""
        levels = {"add": [0, FULL, 0], "remove": [0, 0, FULL]}
        forgotten = {way: np.tile(np.uint8(each), (runs, 1, 1)) for way, each in levels.items()}
        figures = LeakageStatistics(design, SimpleNamespace(forgotten=forgotten, right=None), p=1.25, interpolate=False)
        return figures.deletions(np.arange(3), tolerance=0.33)

    few, many = answers(5), answers(5000)
    assert max(few[0].estimate.values()) < 0.33 < min(few[0].limit.values()) == plan.epsilon_after(1)
    assert {each.verdict for each in few} == {"not established"}
    assert [each.verdict for each in many] == ["within", "not established", "not established"]


def test_random_gradients_turn_bounds_into_estimates():
    result = instance_privacy(plane(lambda: nn.Sequential(nn.Dropout(), nn.Linear(4, 2)), rows=40), **QUICK, clip=1e-3)
    assert (result.protocol.random_gradients, result.steps[0].kind, result.everyone.kind) == (
        True,
        "estimate",
        "estimate",
    )


class Augmented:
    """Only the last record, which is not studied, goes through `change`."""

    def __init__(self, change):
        self.change, self.own = change, np.random.default_rng(0)

    def __len__(self):
        return 40

    def __getitem__(self, row):
        return (SIZES[row, None] * (self.change(self.own) if row == 39 else 1),)


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda own: 1, "bound"),
        (lambda own: 1 + (torch.rand(()).item() < 1e-6), "estimate"),
        (lambda own: 1 + (random.random() < 1e-6), "estimate"),
        (lambda own: 1 + int(own.random() < 1e-6), "estimate"),
        (lambda own: random.SystemRandom().random(), "estimate"),
    ],
)
def test_a_draw_for_any_record_rules_out_a_bound_even_if_it_changes_nothing(change, kind):
    result = instance_privacy(replace(steady(), data=Augmented(change)), **{**QUICK, "records": [1], "runs": 1})
    assert (result.everyone.kind, result.steps[0].kind) == (kind, kind)


def test_what_is_printed_names_no_record_and_holds_no_figure_of_a_few():
    names = [f"MRN-{row}" for row in range(40)]
    task = steady(units=names, groups=[f"MRN-ward-{row % 2}" for row in range(40)])
    result = instance_privacy(task, records=names[:10], forget=["MRN-2"], **QUICK)

    def printed(each):
        return str(each) + json.dumps(each.summary())

    def changed(each, **figures):
        return replace(each, leakage={way: replace(one, **figures) for way, one in each.leakage.items()})

    assert "MRN-2" in json.dumps(result.to_dict())
    assert "MRN" not in printed(result)
    other, request = Spread(0.1, 0.2, 0.3, 0.4), result.deletions[0]
    figures = dict.fromkeys(request.limit, 0.123)
    assert printed(replace(result, deletions=(replace(request, estimate=figures, limit=figures),))) == printed(result)
    assert printed(changed(result, share=other)) != printed(result)
    few = replace(result, records=result.records[:9])
    assert printed(changed(few, share=other)) == printed(few)
    one_wrong = replace(result, classified_correctly=np.arange(10) > 0)
    assert printed(changed(one_wrong, correct=other, wrong=other)) == printed(one_wrong)


def test_a_classifiers_report_is_internal_repeatable_and_sets_wrong_records_apart(capsys):
    inputs, labels = (task := plane(rows=100)).data
    labels[:4] = 1 - labels[:4]
    inputs[:12, 0] += 3 * (inputs[:12, 0] - inputs[:12, 1]).sign()
    options = {**QUICK, "steps": 12, "batch_size": 50, "records": range(12), "progress": True, "order": None}
    state = torch.get_rng_state()
    result = instance_privacy(task, **options)
    assert torch.equal(state, torch.get_rng_state())
    assert result.classified_correctly.tolist() == [False] * 4 + [True] * 8
    assert all(each.correct.mean < 0.6 < each.wrong.mean for each in result.leakage.values())
    assert [group.units for group in result.groups] == labels.bincount().tolist()
    progress = [line.rpartition(",")[0] for line in capsys.readouterr().err.splitlines()]
    assert progress == [
        f"Instances: {what}" for what in ("run 1 of 1 with the records", "run 1 of 1 without the records", "accounting")
    ]
    data = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert set(data) == {*data["internal"], "internal"}
    assert data == instance_privacy(task, **options).to_dict()
    assert str(result).startswith("INTERNAL")
    assert not any(map(str.isdigit, repr(result)))


SHARED = at_zero()


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (steady(), {"sampling": "fixed"}, "only for Poisson"),
        (steady(), {"adjacency": "replace"}, "with a record and without"),
        (steady(), {"records": 21}, "half of the 40"),
        (steady(), {"records": []}, "from 1 to half"),
        (steady(), {"forget": [3, 40]}, "entry 2 is not"),
        (steady(), {"forget": [3], "runs": 1}, "at least 2"),
        (steady(), {"forget": [3, "3"]}, "twice"),
        (steady(), {"forget": range(21)}, "at most 20"),
        (steady(), {"order": 1}, "order must be"),
        (steady(), {"p": 1.5}, "p must be"),
        (steady(), {"every": 0}, "every must be"),
        (steady(), {"ledger": "budget.json"}, "ledger"),
        (steady(), {"noise_multiplier": 1e-3}, "noise multiplier"),
        (replace(steady(), model=lambda: SHARED), {}, "same weights"),
        (hg.Task(at_zero, sgd(1e18, weight_decay=1e18), (SIZES[:, None], SIZES), squared_error), {}, "diverged"),
    ],
)
def test_what_the_theorems_do_not_cover_is_refused(task, options, message):
    with pytest.raises(hg.HushgradError, match=message):
        instance_privacy(task, **{**QUICK, **options})
