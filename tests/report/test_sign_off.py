"""The page that a privacy officer signs."""

import html
import re
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
from federations import CENTRAL, SILOS, federation
from runs import classifier_run
from scipy.stats import norm

import hushgrad as hg
from hushgrad.accounting.tradeoff import true_positive_rate


def words(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


def page_of(folder):
    """The words before the place to sign, and those of the whole page."""
    text = words((folder / "release/report.html").read_text(encoding="utf-8").partition("<main>")[2])
    return text.partition(" Approval ")[0], text


def test_a_tables_page_opens_with_what_an_officer_asks_and_lists_the_values_that_it_shows(tmp_path):
    draws = np.random.default_rng(0)
    wards = draws.choice(["<b>east", "west"], 1200)
    table = pl.DataFrame(
        {"patient": np.arange(1200) // 2, "ward": wards, "age": draws.normal(50, 9, 1200), "ill": wards == "west"}
    )
    ledger = hg.Ledger(tmp_path / "budget.json", epsilon=16, delta=1e-4, composition="sum")
    task = hg.open_table(table, target="ill", unit="patient", holdout=0)
    days = {datetime.now(UTC).date()}
    hg.train(task, tmp_path, epsilon=8, steps=5, ledger=ledger, progress=False, force=True)
    days.add(datetime.now(UTC).date())
    summary, whole = page_of(tmp_path)

    facts = ["The column “ill”", "“ward”", "“age”", "Each “patient” (of 600)", "2 category values", "“budget.json”"]
    assert [fact for fact in [*facts, "50% of its budget"] if fact not in summary] == []
    assert any(str(day) in summary for day in days)
    assert not re.search("zero-out|clip|Poisson", summary)
    assert "“<b>east”" in whole
    assert not re.search(r"\d\.\d{8}", whole)
    assert str(tmp_path) not in whole
    assert f"Fingerprint {hg.verify(tmp_path).fingerprint} Name Role Date Signature" in whole


@pytest.mark.parametrize(("noise", "word"), [(4, "strong"), (1.5, "moderate"), (0.6, "limited"), (0.3, "weak")])
def test_the_strength_is_that_of_the_best_test_against_a_gaussian_mechanism(tmp_path, noise, word):
    classifier_run(noise_multiplier=noise, steps=1, batch_size=200).release(tmp_path)
    summary, _ = page_of(tmp_path)
    best = 100 * norm.cdf(norm.ppf(0.01) + 1 / noise)
    assert best <= float(re.search(r"finds at most ([\d.]+)%", summary).group(1)) < 1.03 * best + 0.1
    assert f"{word} protection" in summary


def test_a_large_epsilon_is_never_called_strong_though_few_are_sampled(tmp_path):
    guarantee = classifier_run(noise_multiplier=0.4, steps=1, batch_size=1).release(tmp_path)
    assert true_positive_rate(guarantee, 0.01) < 0.03 < 2 < guarantee.epsilon
    assert "strong protection" not in page_of(tmp_path)[0]


def test_a_python_run_states_its_purpose_or_leaves_room_for_it(tmp_path):
    run = classifier_run()
    run.release(tmp_path / "blank")
    run.release(tmp_path / "stated", predicts="readmission", inputs="four vital signs")
    assert page_of(tmp_path / "blank")[0].count("Not stated") == 2
    assert "It predicts Readmission. From Four vital signs." in page_of(tmp_path / "stated")[0]
    assert "None was charged" in page_of(tmp_path / "stated")[0]


def test_a_void_guarantee_has_no_place_to_sign(tmp_path):
    classifier_run(insecure_seed=0).release(tmp_path)
    _, whole = page_of(tmp_path)
    assert "DO NOT APPROVE" in whole
    assert "Signature" not in whole


@pytest.mark.parametrize("trust", [CENTRAL, SILOS])
def test_a_federations_summary_says_whether_the_server_is_trusted(tmp_path, trust):
    federation(**trust, epsilon=1).release(tmp_path)
    summary, _ = page_of(tmp_path)
    assert ("except from the server" in summary) == (trust is CENTRAL)
    assert ("and also the server" in summary) == (trust is SILOS)
    assert "simulated" in summary


def test_a_notebook_shows_guarantees_plans_and_ledgers_as_tables_with_names_as_text(tmp_path):
    ledger = hg.Ledger(tmp_path / "ledger.json", epsilon=9, delta=1e-4)
    run = classifier_run(units=hg.Units(range(200), name="<i>ward"), ledger=ledger).fit(progress=False)
    for shown in (run.guarantee, ledger):
        assert "<i>" not in shown._repr_html_()
        assert words(shown._repr_html_()) == " ".join(str(shown).split())
    assert "Batch size 50" in words(run.plan._repr_html_())
