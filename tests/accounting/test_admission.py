"""First charges, and runs that are charged in two stages, against dp-accounting and the worst adaptive analyst."""

import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution, privacy_loss_mechanism
from scipy.special import expit
from scipy.stats import norm
from spending import event, guarantee, laplace, run_at, silos

import hushgrad as hg
from hushgrad.accounting import Ledger, Plan, Reserve, Search
from hushgrad.accounting.search import events_of

pytestmark = pytest.mark.filterwarnings("ignore:.*only as its sole one")

DELTA = 1e-5


@pytest.fixture
def make(tmp_path):
    return lambda name="ledger", **terms: Ledger(tmp_path / name, **{"epsilon": 4, "delta": DELTA} | terms)


def fits(ledger, release):
    try:
        ledger.check(release)
    except hg.BudgetExceeded:
        return False
    return True


def largest_shift(ledger):
    """The sensitivity over the standard deviation of the least noisy Gaussian release that still fits."""
    low, high = 0.0, 4.0
    for _ in range(12):
        middle = (low + high) / 2
        if fits(ledger, guarantee(event(1, 1 / middle, 1))):
            low = middle
        else:
            high = middle
    return low


def two_stage_run(epsilon, *, batch_size=10_000, steps=1, delta=DELTA, most_failure=0.0):
    """A run that gives a quarter of its budget to preprocessing. By default both stages are Gaussian releases."""
    reserve = Reserve(purpose="preprocessing", share=0.25, most_failure=most_failure)
    plan = Plan.resolve(10_000, epsilon=epsilon, delta=delta, batch_size=batch_size, steps=steps, reserves=[reserve])
    return guarantee(*events_of(plan), delta=delta)


def gaussian_delta(shift, epsilons):
    return privacy_loss_mechanism.GaussianPrivacyLoss(1 / shift).get_delta_for_epsilon(epsilons)


def preprocessing_shift(run):
    return 1 / run.events[1].noise.noise_multiplier


def worst_delta(shift, epsilon, *continuations):
    """The delta of an analyst who sees a Gaussian release, and then picks the most revealing of `continuations`.

    Each gives its own delta at the epsilon that the first release's privacy loss leaves.
    """
    draws, width = np.linspace(-9, 9, 6001, retstep=True)
    left = epsilon - (shift**2 / 2 + shift * draws)
    return float(np.max([each(left[::-1])[::-1] for each in continuations], axis=0) @ norm.pdf(draws) * width)


FIRST_RUNS = {
    "short": lambda epsilon: run_at(epsilon, DELTA, steps=10),
    "rare sampling": lambda epsilon: run_at(epsilon, DELTA, rate=0.002, steps=300),
    "one release": lambda epsilon: run_at(epsilon, DELTA, rate=1, steps=1),
    "laplace": lambda epsilon: guarantee(laplace(2 / epsilon, 2), delta=0),
    "thresholds": lambda epsilon: two_stage_run(epsilon, most_failure=1.0),
    "silos": lambda epsilon: silos(*run_at(epsilon, DELTA, steps=10).events, delta=DELTA),
}


@pytest.mark.parametrize("kind", FIRST_RUNS)
def test_an_untouched_ledger_admits_every_run_within_its_budget(make, kind):
    ledger = make()
    assert [fits(ledger, FIRST_RUNS[kind](epsilon)) for epsilon in (1, 3, 4, 4.4)] == [True, True, True, False]


def test_an_untouched_ledger_admits_a_search_at_its_whole_budget(make):
    events = run_at(1, DELTA, steps=10).events
    search = guarantee(*events, search=Search(mean_trials=5, candidates=(events,)), delta=DELTA)
    assert fits(make("enough", epsilon=search.epsilon), search)
    assert not fits(make("too small", epsilon=0.99 * search.epsilon), search)


def test_a_first_run_with_a_larger_delta_is_judged_at_the_ledgers(make):
    ledger = make(delta=1e-6)
    strict = run_at(4, 1e-6, steps=10)
    ledger.charge(replace(strict, delta=1e-5))
    assert (ledger.spent, ledger.entries[0].delta) == (strict.epsilon, 1e-6)
    assert not fits(make("other", delta=1e-6), run_at(4, 1e-5, steps=10))


@pytest.mark.parametrize("epsilon", [2, 3])
def test_a_first_run_outside_the_filter_leaves_room_but_never_too_much(make, epsilon):
    ledger = make()
    first = run_at(epsilon, DELTA, steps=10)
    ledger.charge(first)
    assert ledger.spent == first.epsilon
    assert fits(ledger, run_at((4 - epsilon) / 2, DELTA))
    multiplier = first.events[0].noise.noise_multiplier
    gaussian = privacy_loss_distribution.from_gaussian_mechanism
    step = gaussian(multiplier, sampling_prob=0.03, value_discretization_interval=1e-3)
    rest = gaussian(1 / largest_shift(ledger), value_discretization_interval=1e-3)
    # An analyst may choose the rest after seeing the first, so their epsilons must fit when simply added.
    assert 3.7 < step.self_compose(10).get_epsilon_for_delta(DELTA / 2) + rest.get_epsilon_for_delta(DELTA / 2) <= 4


@pytest.mark.parametrize("epsilon", [3, 3.9, 4])
def test_no_analyst_gains_by_stopping_after_preprocessing_under_the_renyi_filter(make, epsilon):
    ledger = make()
    run = two_stage_run(epsilon)
    ledger.charge_preprocessing(run, max_epsilon=epsilon)
    assert [each["purpose"] for each in ledger.entries[0].events] == ["preprocessing"]
    if_stopped = largest_shift(ledger)
    ledger.charge(run)
    if_trained = math.hypot(1 / run.events[0].noise.noise_multiplier, largest_shift(ledger))
    assert if_stopped > 0.4 * if_trained
    outcomes = (lambda left: gaussian_delta(if_stopped, left)), (lambda left: gaussian_delta(if_trained, left))
    assert 0.1 * DELTA < worst_delta(preprocessing_shift(run), 4, *outcomes) <= DELTA


def test_no_analyst_gains_by_stopping_after_preprocessing_when_epsilons_are_summed(make):
    ledger = make(composition="sum")
    run = two_stage_run(4)
    ledger.charge_preprocessing(run, max_epsilon=4)
    rest = 4 - ledger.spent
    assert rest > 1

    def randomised_response(left):
        gain = np.maximum(0, -np.expm1(left - rest))
        return expit(rest) * gain + expit(-rest) * np.maximum(0, -np.expm1(left + rest))

    def training(left):
        return gaussian_delta(1 / run.events[0].noise.noise_multiplier, left)

    ledger.charge(run)
    assert 0.9 * DELTA < worst_delta(preprocessing_shift(run), ledger.spent, randomised_response, training) <= DELTA


@pytest.mark.parametrize("terms", [{}, {"composition": "sum"}])
@pytest.mark.parametrize(("epsilon", "steps"), [(2, 600), (3, 10), (4, 600)])
def test_a_run_charged_in_stages_ends_at_its_usual_price(make, terms, epsilon, steps):
    staged = make("staged", **terms)
    at_once = make("at once", **terms)
    run = two_stage_run(epsilon, batch_size=300, steps=steps, most_failure=staged.most_failure(epsilon))
    for _ in range(2):
        staged.charge_preprocessing(run, max_epsilon=epsilon)
    assert staged.spent < 0.75 * epsilon
    assert staged.has_unfinished(run)
    with pytest.raises(hg.BudgetExceeded, match="before its first step"):
        staged.journal(run.run_id, 1).claim(1)
    for ledger in (staged, staged, at_once):
        ledger.charge(run)
    assert len(staged.entries) == 1
    assert at_once.spent <= staged.spent <= epsilon
    assert staged.divide(1).epsilon == pytest.approx(at_once.divide(1).epsilon, rel=0.02)


@pytest.mark.parametrize("delta", [1e-7, 1e-5])
def test_a_summed_run_keeps_the_delta_that_it_had_before_its_preprocessing(make, delta):
    run = two_stage_run(2, delta=1e-6)
    ledgers = [make(name, composition="sum") for name in ("as planned", "restated")]
    for ledger, whole in zip(ledgers, (run, replace(run, delta=delta)), strict=True):
        ledger.charge_preprocessing(run, max_epsilon=2)
        ledger.charge(whole)
    planned, restated = (ledger.entries[0] for ledger in ledgers)
    assert (restated.epsilon, restated.delta) == (planned.epsilon, 1e-6)


def test_preprocessing_is_extended_only_to_the_plan_that_it_was_charged_under(make):
    ledger = make()
    run = two_stage_run(4)
    ledger.charge_preprocessing(run)
    with pytest.raises(hg.SettingError, match="other events"):
        ledger.charge(replace(run, events=(event(0.03, 5, 10), run.events[1])))
    ledger.charge(run_at(0.5))
    with pytest.raises(hg.BudgetExceeded):
        ledger.charge(run)


@pytest.mark.filterwarnings("ignore:.*restored from one")
@pytest.mark.parametrize("stages_in_backup", [0, 1])
def test_a_restored_ledger_recovers_a_first_charge_that_changed_its_order(make, tmp_path, stages_in_backup):
    ledger = make()
    run = two_stage_run(3, batch_size=300, steps=10)
    for number, charge in enumerate((ledger.charge_preprocessing, ledger.charge)):
        if number == stages_in_backup:
            shutil.copy(ledger.path, tmp_path / "backup")
        charge(run)
    assert Ledger(tmp_path / "backup").divide(1) == ledger.divide(1)


def test_a_release_that_follows_is_charged_early_only_if_it_would_not_fit_later(make):
    evaluation = run_at(0.5, 2e-6, rate=1, steps=1)
    for name, epsilon, entries in (("roomy", 1, 1), ("tight", 3.5, 2)):
        ledger = make(name)
        ledger.charge(run_at(epsilon, 8e-6, steps=10), followed_by=evaluation)
        assert len(ledger.entries) == entries
        ledger.charge(evaluation)
        assert len(ledger.entries) == 2


def test_a_charged_run_resumes_after_the_room_for_what_follows_it_is_gone(make):
    ledger = make(composition="sum")
    training = run_at(2)
    evaluation = run_at(1)
    ledger.charge(training, followed_by=evaluation)
    ledger.charge(run_at(1.5))
    ledger.charge(training, followed_by=evaluation)
    assert len(ledger.entries) == 2
    assert not fits(ledger, evaluation)


def test_no_analyst_gains_by_choosing_a_run_after_the_release_that_it_inherits(make):
    ledger = make()
    earlier = run_at(2, DELTA / 100, rate=1, steps=1)

    def largest_that_fits(failure):
        """The delta curve of the least noisy Laplace release that has this probability of failure."""
        low, high = 0.0, 4.0
        for _ in range(10):
            middle = (low + high) / 2
            release = guarantee(replace(laplace(1 / middle, 1), failure=failure), delta=failure)
            if fits(ledger, release.after(earlier)):
                low = middle
            else:
                high = middle
        if not low:
            return lambda left: np.maximum(0, -np.expm1(left))
        return lambda left: failure + np.maximum(0, -np.expm1(np.minimum(left, (left - low) / 2)))

    shift = 1 / earlier.events[0].noise.noise_multiplier
    assert fits(ledger, guarantee(laplace(1 / 1.5, 1), delta=0).after(earlier))
    assert worst_delta(shift, 4, largest_that_fits(0), largest_that_fits(0.99 * DELTA)) <= DELTA


@pytest.mark.parametrize("steps", [10, 600])
def test_an_inherited_release_costs_what_it_would_have_cost_at_the_time(make, steps):
    earlier = run_at(2, 2e-6, steps=steps)
    later = run_at(1, 2e-6).after(earlier)
    late = make("late")
    late.charge(later)
    in_time = make("in time")
    in_time.charge(earlier)
    in_time.charge(later)
    assert [entry.divergences for entry in late.entries] == [entry.divergences for entry in in_time.entries]


def test_a_run_that_is_inherited_as_two_releases_is_charged_once(make):
    first = run_at(2, 2e-6, steps=10)
    ledger = make()
    ledger.charge(run_at(0.5, 2e-6).after(first).after(replace(first, weights_sha256="ab" * 32)))
    alone = make("alone")
    alone.charge(run_at(0.5, 2e-6).after(first))
    assert [entry.divergences for entry in ledger.entries] == [entry.divergences for entry in alone.entries]


def test_a_run_is_recognised_however_its_events_are_worded(make):
    ledger = make()
    run = run_at(4, DELTA)
    ledger.charge(run)
    (training,) = run.events
    reworded = replace(run, events=(replace(training, query=replace(training.query, contribution="other words")),))
    ledger.charge(reworded)
    assert ledger.has_unfinished(reworded)
    assert len(ledger.entries) == 1
