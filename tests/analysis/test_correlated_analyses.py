"""Audits, plans, studies and recipes of runs with correlated noise."""

from dataclasses import replace
from functools import partial

import pytest
from audit_faults import no_clipping, reshuffling_every_epoch, small_task, uncorrelated_by_restarts
from studied import plane

import hushgrad as hg
from hushgrad.tasks import Settings
from hushgrad.tasks.central import ResolvedRun

pytestmark = pytest.mark.filterwarnings("ignore::hushgrad.errors.UtilityWarning")

audit = partial(hg.audit, noise="correlated", canaries=100, quick=True, progress=False, insecure_seed=0)
PATTERNS = {
    "fixed-turns": {"noise_multiplier": 4, "steps": 12, "batch_size": 50},
    "cyclic-poisson": {"epsilon": 2, "steps": 16, "batch_size": 20},
}
SMALL_BATCHES = {"epsilon": 8, "epochs": 1, "batch_size": 2}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_an_audit_passes_the_real_code(pattern):
    result = audit(small_task(), **PATTERNS[pattern])
    assert result.planned_guarantee.events[0].sampling.kind == pattern
    assert result.failed == []
    assert result.epsilon_lower_bound <= result.epsilon_claimed


@pytest.mark.parametrize(
    ("fault", "pattern", "check"),
    [
        (reshuffling_every_epoch, "fixed-turns", "sampling"),
        (reshuffling_every_epoch, "cyclic-poisson", "sampling"),
        (uncorrelated_by_restarts, "fixed-turns", "noise correlation"),
        (no_clipping, "fixed-turns", "gradient canaries"),
    ],
)
def test_an_audit_catches_a_planted_fault(fault, pattern, check, monkeypatch):
    fault(monkeypatch)
    assert check in audit(small_task(), **PATTERNS[pattern], canaries=300).failed


def test_a_plan_advises_correlated_noise_for_small_batches_and_its_advice_can_be_planned():
    numbers = {"parameters": 100_000, "dataset_size": 60_000, "epsilon": 3, "steps": 2000}
    forecast = hg.plan(**numbers, batch_size=30, learning_rate=0.05)
    (change,) = [change for change in forecast.changes if "correlated noise" in change.action]
    assert change.free
    assert change.outlook.settings["learning_rate"] > 0.15
    assert hg.plan(**change.outlook.settings).outlooks[0].plan == change.outlook.plan
    assert not any("correlated" in change.action for change in hg.plan(**numbers, batch_size=4096).changes)


def test_a_study_keeps_the_noise_in_every_comparison():
    study = hg.study(plane(), noise="correlated", epsilon=3, steps=6, seeds=1, probes=2, tune=False, progress=False)
    assert study.planned_guarantee.events[0].noise.kind != "gaussian"
    assert len(study.comparisons) == 2
    assert "correlated noise" in repr(study.page())


def choosing():
    return plane(recipe=hg.Recipe(learning_rate=10.0, drift=0.1, noise="auto"))


def test_a_recipe_that_chooses_correlated_noise_raises_its_rate_unless_a_setting_stands_in_the_way():
    def resolved(**settings):
        return ResolvedRun(choosing(), Settings(**SMALL_BATCHES, **settings))

    chosen, plain = resolved(), resolved(noise="gaussian")
    assert chosen.plan.correlation is not None
    assert chosen.optimizer.param_groups[0]["lr"] > 1.5 * plain.optimizer.param_groups[0]["lr"]
    for setting in ({"clipping": "adaptive"}, {"diagnostics": True}, {"sampling": "poisson"}, {"learning_rate": 0.1}):
        assert resolved(**setting).plan.correlation is None


def test_a_run_that_began_with_independent_noise_keeps_it_where_a_recipe_would_now_choose_otherwise(tmp_path):
    task = choosing()
    settings = Settings(**SMALL_BATCHES)
    earlier = replace(task, recipe=replace(task.recipe, noise="gaussian"))
    first = ResolvedRun(earlier, settings).build_training()
    next(iter(first))
    first.save(tmp_path / "run")
    second = ResolvedRun(task, settings).build_training().load(tmp_path / "run")
    assert second.plan == first.plan
    assert second.fit(progress=False).guarantee.events == first.guarantee.events


def test_a_search_keeps_to_independent_noise_and_per_instance_bounds_refuse_any_other():
    space = {"epochs": [1], "batch_size": [2, 3]}
    found = hg.tune(choosing(), space=space, epsilon=30, trials=1.01, progress=False, insecure_seed=0)
    assert {event.noise.kind for events in found.guarantee.search.candidates for event in events} == {"gaussian"}
    with pytest.raises(hg.SettingError, match="correlated"):
        hg.instance_privacy(plane(), epsilon=3, noise="correlated")
