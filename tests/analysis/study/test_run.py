import json
import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from studied import QUICK, at_zero, cross_entropy, plane, points, sgd, skewed, squared_error
from torch import nn

import hushgrad as hg
from hushgrad.analysis.study.held_out import HeldOut


def whole(study):
    """The study's text, once its other forms have been made."""
    data = json.loads(json.dumps(study.to_dict(), allow_nan=False))
    assert set(data["internal"]) == set(data) - {"internal"}
    assert "Protocol" in study.page().to_html()
    return " ".join(str(study).split())


@pytest.fixture(scope="module")
def of_skewed():
    return hg.study(
        skewed(), epsilon=8, batch_size=500, probes=5, probe_size=2000, **QUICK | {"steps": 60, "compare": [25]}
    )


def test_a_cost_of_clipping_is_put_down_to_clipping(of_skewed):
    lost, text = of_skewed.lost, whole(of_skewed)
    # Ordinary training ends at the mean, 1.1. Clipped, it ends where 0.9 (w + 1) = 0.1.
    assert lost.clipping.low < (1.1 + 8 / 9) ** 2 / 2 < lost.clipping.high
    assert lost.total.value == pytest.approx(lost.clipping.value + lost.noise.value)
    assert (of_skewed.measure, lost.cause, abs(lost.noise.value) < 0.05) == ("loss", "clipping", True)
    assert text.index("due to clipping") < text.index("Clipping reverses") < text.index("Use threshold 25")
    assert of_skewed.errors[-1].squared_bias == pytest.approx(0)


def test_the_group_that_pays_is_named_with_its_mechanism(of_skewed):
    common, rare = of_skewed.groups
    assert (common.pays_more, rare.pays_more, rare.lost.cause) == (False, True, "clipping")
    assert rare.arms["private"].clip_rate.value == 1 > 0.2 > common.arms["private"].clip_rate.value
    assert rare.arms["private"].median_norm.value == pytest.approx(20 + 8 / 9, abs=0.1)
    assert 'The group "rare" pays more than the rest' in str(of_skewed)
    assert of_skewed.comparisons[0].gain_by_group["rare"].low > 0


def test_a_study_is_internal_and_its_guarantee_only_what_would_be(of_skewed):
    assert str(of_skewed).startswith("INTERNAL")
    assert 7.9 < of_skewed.planned_guarantee.epsilon <= 8
    assert "study" in of_skewed.planned_guarantee.void


def test_a_cost_of_noise_is_put_down_to_noise():
    study = hg.study(plane(lambda: nn.Linear(40, 2), rows=400, width=40), epsilon=0.1, clip=10, seeds=4, **QUICK)
    assert (study.measure, study.lost.cause) == ("accuracy", "noise")
    assert [group.name for group in study.groups] == ["0", "1"]
    assert "Against noise" in whole(study)


def test_no_cost_is_claimed_where_there_is_none():
    study = hg.study(plane(), noise_multiplier=1e-9, clip=100, **QUICK)
    assert (study.lost.total.value, study.lost.cause) == (0, None)
    assert "cannot tell the two apart" in str(study.page().finding)
    assert not any(group.pays_more for group in study.groups)


def test_one_seed_claims_nothing():
    text = whole(hg.study(skewed(), epsilon=8, seeds=1, **QUICK))
    assert "cannot show whether the difference is real" in text
    assert "pays m" not in text


def test_failed_runs_are_counted_and_left_out():
    study = hg.study(replace(skewed(), optimizer=sgd(1e6)), epsilon=8, seeds=2, **QUICK)
    assert {name: arm.failed for name, arm in study.arms.items() if arm.failed} == {"ordinary": 2, "noise_only": 2}
    assert (study.arms["ordinary"].loss, study.lost.total, study.lost.noise is None) == (None, None, False)
    assert "2 of 2 runs of the ordinary arm" in whole(study)


def test_a_study_in_which_everything_fails_still_reports():
    study = hg.study(
        replace(skewed(), optimizer=sgd(1e18)),
        epsilon=8,
        seeds=2,
        probe_size=8,
        batch_size=16,
        **QUICK | {"compare": [2]},
    )
    assert "every private run failed" in whole(study)


def test_each_arm_finds_its_own_rate_without_the_data_that_scores_it():
    task = replace(skewed(), optimizer=sgd(9))
    settings = {**QUICK, "epsilon": 8, "seeds": 1, "tune": True, "steps": 12, "batch_size": 1000}
    study = hg.study(task, **settings)
    assert study.arms["ordinary"].learning_rate < 2
    assert study.arms["ordinary"].loss.value < study.arms["private"].loss.value
    targets = task.test[1].clone()
    targets[HeldOut(task, at_zero()).scored] = -50
    other = hg.study(replace(task, test=(task.test[0], targets)), **settings)
    assert [arm.tried for arm in other.arms.values()] == [arm.tried for arm in study.arms.values()]
    assert other.arms["private"].loss != study.arms["private"].loss


def test_a_rate_far_too_low_is_raised_though_accuracy_is_flat():
    task = plane(lambda: nn.Linear(4, 2), sgd(0.003))
    study = hg.study(task, epsilon=8, seeds=1, **QUICK | {"tune": True, "steps": 10})
    assert all(arm.accuracy.value > 0.85 for arm in study.arms.values())
    assert "Train with learning rate" in str(study)


def test_without_test_data_whole_units_are_held_out():
    who = torch.arange(400) // 5
    data = {"x": who[:, None].float(), "who": who, "site": ["odd" if each % 2 else "even" for each in who]}
    task = hg.Task(at_zero, sgd(0.1), data, lambda m, b: m(b["x"])[:, 0] + b["x"][:, 0], units="who", groups="site")
    held = HeldOut(task, at_zero())
    training = {int(each) for batch in held.task.data.batches(99, "cpu") for each in batch["who"]}
    validation, scored = (set(held.untrained.loss[rows].tolist()) for rows in (held.validation, held.scored))
    assert (len(training), len(validation), len(scored), len(training | validation | scored)) == (60, 5, 15, 80)
    assert [held.group_names[g] == "odd" for g in held.groups] == (held.untrained.loss[held.scored] % 2 == 1).tolist()


def test_comparisons_share_epsilon_and_delta_whatever_their_unit(monkeypatch):
    guarantees, original = [], hg.PrivateTraining.__iter__

    def recording(training):
        guarantees.append(training.guarantee)
        return original(training)

    monkeypatch.setattr(hg.PrivateTraining, "__iter__", recording)
    task = replace(plane(rows=400), test=None, units=torch.arange(400) // 4)
    families = hg.Units(torch.arange(400) // 8, name="family", cap=3)
    compare = [2, "per-layer", "adaptive", hg.AutomaticClip(), "sum", "row", families]
    study = hg.study(task, epsilon=2, seeds=1, **QUICK | {"steps": 5, "compare": compare})
    assert [each.unit for each in study.comparisons] == [each.unit for each in guarantees[1:]]
    assert [each.unit for each in guarantees] == ["user"] * 6 + ["example", "family"]
    assert all(1.99 < each.epsilon <= 2 and each.delta == 1e-5 for each in guarantees)
    assert all(each.arm.seconds > 0 for each in study.comparisons)
    assert "weaker protection" in whole(study)


def test_records_of_unequal_shape_with_a_scalar_loss_are_scored_in_order():
    def loss(model, batch):
        return (model(batch["x"]).mean() - batch["x"].shape[1]) ** 2

    records = [{"x": torch.ones(1 + row % 3, 1), "length": 1 + row % 3} for row in range(60)]
    task = hg.Task(at_zero, sgd(1e-9), records, loss, records, groups="length")
    study = hg.study(task, epsilon=1, seeds=2, **QUICK | {"steps": 2})
    assert [group.arms["ordinary"].loss.value for group in study.groups] == pytest.approx([1, 4, 9])
    assert not study.protocol.plain_autograd


def test_a_study_repeats_itself_and_leaves_the_global_generators_alone():
    def model():
        built = nn.Linear(4, 2)
        built.bias.data += np.random.normal() + random.random()
        return built

    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    task, settings = plane(model), {**QUICK, "epsilon": 1, "steps": 3}
    before, first = states(), hg.study(task, **settings)
    assert states() == before
    assert hg.study(task, **settings).lost == first.lost != hg.study(task, **settings, insecure_seed=3).lost


def test_a_frozen_part_may_be_shared_and_keeps_its_mode():
    frozen = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1)).requires_grad_(False)
    task = plane(lambda: nn.Sequential(frozen, nn.Linear(4, 3), nn.Linear(3, 2)))
    study = hg.study(task, epsilon=1, seeds=2, **QUICK | {"steps": 3})
    assert list(study.arms["private"].course[0].layer_norms) == ["1", "2"]
    assert "Norms by layer" in study.page().to_html()
    assert frozen.training


SHARED = nn.Linear(4, 2)


def unseeded():
    model = nn.Linear(4, 2)
    model.bias.data += np.random.default_rng().normal()
    return model


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ({}, {"epsilon": None}, "epsilon"),
        ({}, {"seeds": 0}, "seeds"),
        ({}, {"seeds": 101}, "at most 100"),
        ({}, {"probes": 1}, "probes"),
        ({}, {"ledger": "budget.json"}, "a setting's name"),
        ({}, {"compare": ["adaptiv"]}, "compare takes"),
        ({}, {"compare": [-1]}, "clip must be"),
        ({}, {"compare": "sum"}, "units of several examples"),
        ({"model": lambda: SHARED}, {}, "same weights each time"),
        ({"model": unseeded}, {}, "different weights for the same seed"),
        ({"test": points(5)}, {}, "at least 8 units in the test data"),
        ({"data": points(20), "test": None}, {}, "at least 32 units"),
        ({"data": points(5)}, {}, "at least 8 units to train on"),
        ({"groups": [0] * 200}, {}, "test_groups"),
        ({"test_groups": range(600)}, {}, "at most 100 groups"),
        ({"loss": lambda model, batch: cross_entropy(model, batch) * math.inf}, {}, "not finite before"),
    ],
)
def test_what_cannot_be_studied_is_refused_before_any_run(capsys, task, settings, message):
    with pytest.raises(hg.HushgradError, match=message):
        hg.study(replace(plane(), **task), **{"epsilon": 1} | settings)
    assert not capsys.readouterr().err


def test_an_error_in_the_users_code_is_not_taken_for_a_failed_run():
    def loss(model, batch):
        if model.weight.abs().item() > 0.3:
            raise KeyError("mine")
        return squared_error(model, batch)

    with pytest.raises(KeyError, match="mine"):
        hg.study(replace(skewed(), loss=loss), epsilon=8, **QUICK)
