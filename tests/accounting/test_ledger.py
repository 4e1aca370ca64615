"""What a ledger admits, refuses and says."""

import json
import math
import re
import shutil
import warnings
from dataclasses import replace
from datetime import date
from pathlib import Path

import dp_accounting
import pytest
from spending import event, guarantee, run_at, words

from hushgrad import BudgetExceeded, SettingError, UtilityWarning
from hushgrad.accounting import FixedSize, Ledger, Search, calibrate, composed_epsilon


@pytest.fixture
def make(tmp_path):
    return lambda name="ledger.json", **terms: Ledger(tmp_path / name, **{"epsilon": 4, "delta": 1e-6} | terms)


def fill(ledger, runs):
    """Charges those of `runs` that fit."""
    fitted = []
    for run in runs:
        try:
            ledger.charge(run)
        except BudgetExceeded:
            continue
        fitted.append(run)
    return fitted


def peer_epsilon(runs, orders):
    peer = dp_accounting.rdp.RdpAccountant(orders=orders)
    for each in (each for run in runs for each in run.events):
        noise = dp_accounting.GaussianDpEvent(each.noise.noise_multiplier)
        peer.compose(dp_accounting.PoissonSampledDpEvent(each.sampling.rate, noise), each.steps)
    return peer.get_epsilon(1e-6)


def test_the_filter_decides_as_dp_accounting_does_at_the_stored_order(make):
    ledger, expected = make(), []
    order = json.loads(ledger.path.read_text())["order"]
    runs = [guarantee(event(0.02, 1.4 + index % 5, 300), event(1, 30, 1 + index % 3)) for index in range(30)]
    for run in runs:
        if peer_epsilon([*expected, run], [order]) <= 4:
            expected.append(run)
    assert fill(ledger, runs) == expected
    assert 5 < len(expected) < 25
    assert expected != runs[: len(expected)]  # A refusal does not close the ledger to smaller runs.
    assert ledger.spent == pytest.approx(peer_epsilon(expected, [order]), rel=1e-4)


@pytest.mark.parametrize("budget", [0.1, 1, 8, 50])
def test_the_order_wastes_nothing_on_gaussian_releases(make, budget):
    best = calibrate(epsilon=budget, delta=1e-6, sample_rate=1, steps=20, method="rdp")
    assert len(fill(make(epsilon=budget), [guarantee(event(1, best * 1.001, 1)) for _ in range(22)])) == 20


def test_the_progress_figure_rises_and_never_shows_less_than_was_released(make):
    ledger, runs = make(), [run_at(0.2), run_at(1, rate=0.004, steps=1500), run_at(2), run_at(0.5, rate=1, steps=1)]
    assert (ledger.spent, ledger.remaining) == (0, 4)
    for count, run in enumerate(runs, 1):
        before = ledger.spent
        ledger.charge(run)
        together = composed_epsilon([each.events[0] for each in runs[:count]], delta=1e-6, adjacency="zero-out")
        assert before < ledger.spent <= 1.5 * together
        assert together <= ledger.spent == pytest.approx(4 - ledger.remaining)


def test_summing_stops_at_either_epsilon_or_delta(make):
    assert len(fill(make("a", composition="sum", delta=1e-5), [run_at(1) for _ in range(6)])) == 4
    ledger = make("b", composition="sum", delta=1e-5)
    assert len(fill(ledger, [run_at(0.1) for _ in range(12)])) == 10
    assert (ledger.spent, ledger.remaining, ledger.divide(1)) == (pytest.approx(1, rel=1e-3), 0, (0, 0))


def test_one_release_may_take_the_whole_budget_and_then_nothing_follows(make):
    ledger = make()
    assert fill(ledger, [run_at(4.01), run_at(4, delta=2e-6)]) == []
    ledger.charge(run_at(4))
    assert fill(ledger, [run_at(0.001)]) == []
    assert (ledger.spent <= 4, ledger.remaining, ledger.divide(1)) == (True, 0, (0, 0))


@pytest.mark.parametrize(("rate", "steps"), [(0.03, 600), (0.0005, 2000), (1, 1)])
@pytest.mark.parametrize("composition", ["renyi", "sum"])
def test_a_refusal_writes_nothing_and_names_an_epsilon_that_fits(make, composition, rate, steps):
    ledger = make(composition=composition)
    ledger.charge(run_at(3, 5e-7))
    stored = ledger.path.read_bytes()
    ledger.check(run_at(0.1, 5e-7))
    for attempt in (ledger.check, ledger.charge):
        with pytest.raises(BudgetExceeded, match="is left") as refused:
            attempt(run_at(3, 5e-7, rate, steps))
    assert ledger.path.read_bytes() == stored
    epsilon, delta = map(float, re.search(r"about epsilon (\S+) at delta (\S+) would", str(refused.value)).groups())
    ledger.check(run_at(epsilon, delta, rate, steps))
    with pytest.raises(BudgetExceeded):
        ledger.check(run_at(1.1 * epsilon, delta, rate, steps))


@pytest.mark.parametrize(
    ("budget", "releases", "terms"),
    [(1, 2, {}), (3, 2, {}), (8, 4, {}), (8, 12, {}), (3, 3, {"adjacency": "replace"}), (4, 3, {"composition": "sum"})],
)
def test_ordinary_runs_at_the_divided_epsilon_all_fit(make, new_machine, budget, releases, terms):
    adjacency = terms.get("adjacency", "zero-out")
    ledger = make(epsilon=budget, **terms)
    ledger.charge(run_at(budget / 5, 1e-7, adjacency=adjacency))
    each = ledger.divide(releases)
    assert each.epsilon > 0.75 * budget / releases
    for rate, epochs in [(1, 30), (0.4, 5), (0.1, 60), (0.033, 20), (0.008, 7), (0.004, 5), (0.004, 40)]:
        new_machine()
        copy = Ledger(shutil.copy(ledger.path, ledger.path.with_name("copy")))
        runs = [run_at(*each, rate, math.ceil(epochs / rate), adjacency=adjacency) for _ in range(releases)]
        assert fill(copy, runs) == runs


def test_a_run_is_charged_once_and_only_for_its_own_events(make):
    ledger, run = make(), run_at(3)
    ledger.charge(run, "first")
    Ledger(str(ledger.path)).charge(replace(run, weights_sha256="ab" * 32), "again")
    assert [(entry.run_id, entry.note) for entry in ledger.entries] == [(run.run_id, "first")]
    with pytest.raises(SettingError, match="for other events"):
        ledger.charge(run_at(0.1, run_id=run.run_id))


def test_unnamed_releases_about_the_same_weights_are_each_charged(make):
    ledger = make()
    fill(ledger, [run_at(1, run_id=None, weights_sha256="ab" * 32)] * 2)
    assert len(ledger.entries) == 2


def test_a_twin_of_a_charged_run_may_be_resuming_but_gets_nothing_free(make):
    ledger, twin = make(), run_at(3)
    ledger.charge(run_at(3))
    others = run_at(2), replace(twin, unit="visit"), replace(twin, void="a seed")
    assert [ledger.has_unfinished(run) for run in (twin, *others)] == [True, False, False, False]
    assert fill(ledger, [twin]) == []


@pytest.mark.parametrize("name", [{}, {"run_id": None, "weights_sha256": "ab" * 32}])
def test_an_inherited_release_is_charged_once(make, name):
    first = run_at(1, **name)
    second, third = run_at(0.5, dataset_size=60_000).after(first), run_at(0.6).after(first)
    for ledger, runs in ((make("a"), [first, second, third]), (make("b"), [second, third, second])):
        assert fill(ledger, runs) == runs
        assert [(round(entry.epsilon, 2), entry.delta) for entry in ledger.entries] == [
            (e, 1e-6) for e in (1, 0.5, 0.6)
        ]


def test_resuming_does_not_charge_a_nameless_ancestor_again(make):
    ledger = make()
    fill(ledger, [run_at(1).after(run_at(1, run_id=None))] * 2)
    assert len(ledger.entries) == 2


def test_a_release_and_what_it_inherits_are_refused_together(make):
    ledger = make()
    with pytest.raises(BudgetExceeded, match="1 earlier release"):
        ledger.charge(run_at(3).after(run_at(3)))
    assert (ledger.entries, ledger.unit) == ((), None)


def test_a_search_is_charged_whole_whichever_candidate_wins(make):
    candidates = run_at(1).events, run_at(1, steps=300).events
    planned = guarantee(*candidates[0], search=Search(mean_trials=8, candidates=candidates))
    ledger = make()
    fill(ledger, [planned, replace(planned, events=candidates[1])])
    assert len(ledger.entries) == 1
    assert ledger.spent == planned.epsilon > 2
    with pytest.raises(BudgetExceeded, match="would fit"):
        ledger.charge(replace(planned, run_id=None))


def test_void_and_noiseless_runs_are_refused(make):
    for ledger in (make("a"), make("b", composition="sum")):
        for void in (run_at(1, void="a seed"), run_at(1).after(run_at(1, void="a seed"))):
            with pytest.raises(SettingError, match="void"):
                ledger.charge(void)
        with pytest.raises(BudgetExceeded, match="infinite"):
            ledger.charge(guarantee(event(0.1, 0, 1, FixedSize)))


@pytest.mark.parametrize("other", [{"unit": "visit"}, {"adjacency": "add-remove"}])
def test_the_first_charge_fixes_the_unit_and_adjacency(make, other):
    ledger = make()
    ledger.charge(run_at(1))
    assert (ledger.unit, ledger.adjacency) == ("patient", "zero-out")
    with pytest.raises(SettingError, match="one unit and one adjacency"):
        ledger.charge(run_at(1, **other))


@pytest.mark.parametrize(
    "other", [{"epsilon": 5}, {"delta": 1e-5}, {"unit": "visit"}, {"adjacency": "replace"}, {"composition": "renyi"}]
)
def test_opening_with_other_terms_is_refused(make, other):
    path = make(unit="patient", adjacency="zero-out", composition="sum").path
    assert Ledger(path).epsilon == make().epsilon == 4
    with pytest.raises(SettingError, match=f"has {next(iter(other))} "):
        Ledger(path, **other)


@pytest.mark.parametrize(
    "terms", [{"epsilon": None}, {"delta": None}, {"epsilon": math.nan}, {"delta": 1}, {"unit": ""}, {"composition": 1}]
)
def test_a_ledger_with_missing_or_senseless_terms_is_not_created(make, tmp_path, terms):
    with pytest.raises(SettingError, match=next(iter(terms))):
        make(**terms)
    assert list(tmp_path.iterdir()) == []


def test_the_statement_separates_the_guarantee_from_progress_and_lists_each_release(make):
    ledger, second = make(), run_at(2, dataset_size=2_000_000)
    ledger.charge(run_at(1), "spring\x1b[2J\nRelease 9")
    ledger.charge(second)
    ledger.journal(second.run_id, 600).claim(40)
    assert str(ledger).replace("\n", "").isprintable()
    assert "\nRelease 9" not in str(ledger)
    for term in (
        *("private with epsilon 4 and delta 1e-06", "the unit is: patient", "progress figure, not a guarantee"),
        *("Note spring", "training (600 steps)", "50,000 units", "at most 40 of the 600", second.run_id),
        "delta is not below 1/N for 2,000,000 units",
    ):
        assert term in words(ledger)
    data = json.loads(json.dumps(ledger.to_dict(), allow_nan=False))
    assert [entry["spent"] for entry in data["entries"]] == [ledger.entries[0].epsilon, ledger.spent]


def test_a_stored_version_1_ledger_always_opens(tmp_path):
    ledger = Ledger(shutil.copy(Path(__file__).with_name("ledger_v1.json"), tmp_path), epsilon=8, delta=1e-6)
    assert [entry.note for entry in ledger.entries] == ["first quarter", "second quarter"]
    assert ledger.journal("1f" * 16, 600).claim(100) == range(250, 350)
    ledger.charge(guarantee(event(0.03, 3, 600), run_id="1f" * 16))
    assert len(ledger.entries) == 2
    assert len(fill(ledger, [run_at(3) for _ in range(6)])) == 3


def test_an_entry_tells_its_date_but_not_its_time(tmp_path):
    ledger = Ledger(tmp_path / "ledger.json", epsilon=8, delta=1e-5)
    ledger.charge(run_at(1))
    (entry,) = json.loads(ledger.path.read_text())["entries"]
    assert date.fromisoformat(entry["charged_at"]).isoformat() == entry["charged_at"]


def test_a_release_that_would_close_the_ledger_is_warned_of_once_before_its_charge(tmp_path):
    ledger, whole = Ledger(tmp_path / "ledger.json", epsilon=3, delta=1e-6), run_at(2.95)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ledger.check(run_at(1))
        with pytest.raises(UtilityWarning, match="only as its sole one"):
            ledger.check(whole)
        ledger.charge(whole)
    assert ledger.remaining == 0
