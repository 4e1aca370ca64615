import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from scipy.stats import norm
from spending import event, guarantee

import hushgrad as hg

PLAN = "--sample-rate 0.2 --steps 500"


def test_epsilon_matches_a_published_value(hushgrad):
    # dp-accounting's PLD gives 38.17 for these settings.
    result = hushgrad(f"epsilon {PLAN} --noise-multiplier 1 --json").json()
    assert result["epsilon"] == pytest.approx(38.17, abs=0.08)
    assert (result["delta"], result["steps"], result["internal"]) == (1e-5, 500, [])


def test_the_printed_epsilon_is_never_below_the_computed_one(hushgrad):
    for multiplier in (2, 3, 4, 5):
        command = f"epsilon {PLAN} --noise-multiplier {multiplier}"
        exact = hushgrad(command, "--json").json()["epsilon"]
        assert exact <= float(hushgrad(command).out.split()[1]) < exact * 1.002


@pytest.mark.parametrize("option", ["--method rdp", "--adjacency replace", "--delta 1e-9", "--sampling fixed"])
def test_a_stricter_question_gets_a_larger_answer(hushgrad, option):
    for command, key in (
        ("epsilon --noise-multiplier 5", "epsilon"),
        ("calibrate --epsilon 3", "noise_multiplier"),
    ):
        usual, strict = (hushgrad(f"{command} {PLAN} {more} --json").json()[key] for more in ("", option))
        assert strict > usual * 1.01


def test_no_noise_is_an_infinite_epsilon_in_strict_json(hushgrad):
    assert hushgrad(f"epsilon {PLAN} --noise-multiplier 0 --json").json()["epsilon"] is None


def test_the_printed_multiplier_keeps_within_the_target(hushgrad):
    multiplier = hushgrad(f"calibrate {PLAN} --epsilon 2").out.split()[2]
    assert 1.99 < hushgrad(f"epsilon {PLAN} --json --noise-multiplier", multiplier).json()["epsilon"] <= 2


@pytest.mark.parametrize(("size", "batch", "epochs"), [(60_000, 512, 20), (490, 10, 1), (1000, 300, 2.5)])
def test_calibrate_plans_as_training_does(hushgrad, size, batch, epochs):
    from hushgrad.accounting import Plan

    command = f"calibrate --epsilon 3 --dataset-size {size} --batch-size {batch} --epochs {epochs} --json"
    result = hushgrad(command).json()
    plan = Plan.resolve(size, epsilon=3, epochs=epochs, batch_size=batch, dataset_size=size)
    assert (result["steps"], result["delta"]) == (plan.steps, plan.delta)
    assert result["noise_multiplier"] == pytest.approx(plan.noise_multiplier, rel=1e-3)


def test_a_guarantee_is_recomputed_from_its_file_alone(hushgrad, table):
    stated = hushgrad("train table.npz --epsilon 2 --steps 3 --json").json()["guarantee"]
    Path("alone.json").write_bytes(Path("run/release/guarantee.json").read_bytes())
    for path in ("alone.json", "run", "run/release"):
        assert hushgrad("epsilon --json", path).json()["epsilon"] == stated["epsilon"]
    assert "VOID" not in hushgrad("epsilon run").out

    Path("alone.json").write_text(json.dumps({**stated, "epsilon": 1}))
    assert "do not rely on it" in hushgrad("epsilon alone.json").refusal()


def test_a_file_shows_how_well_any_test_could_find_a_unit(hushgrad):
    Path("one.json").write_text(guarantee(event(1, 1, 1)).to_json())
    for test in hushgrad("epsilon one.json --json").json()["membership_tests"]:
        best = norm.cdf(norm.ppf(test["false_positive_rate"]) + 1)
        assert best <= test["true_positive_rate"] <= 1.02 * best
    assert "wrongly finds 0.1% of those absent finds at most 1.8" in hushgrad("epsilon one.json").out


def test_a_search_and_inherited_spend_are_recomputed_and_shown(hushgrad):
    file = Path(__file__).parents[1] / "accounting" / "guarantee_v2.json"
    stated = json.loads(file.read_text())["epsilon"]
    assert hushgrad("epsilon --json", str(file)).json()["epsilon"] == pytest.approx(stated, rel=5e-4)
    shown = hushgrad("epsilon", str(file)).out
    assert "Inherited 1: epsilon 2.51" in shown
    assert "for a search of 8 trials" in shown


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("epsilon", "--noise-multiplier"),
        ("epsilon nowhere.json", "nowhere.json"),
        ("epsilon run --delta 1e-6", "not both"),
        ("epsilon --noise-multiplier 1 --steps 5", "--sample-rate"),
        ("epsilon --noise-multiplier 1 --steps 5 --batch-size 5", "--dataset-size"),
        (f"epsilon --noise-multiplier 1 {PLAN} --batch-size 5 --dataset-size 9", "either --sample-rate"),
        (f"epsilon --noise-multiplier 1 {PLAN} --epochs 2", "either --steps or --epochs"),
        ("epsilon --noise-multiplier 1 --sample-rate 0.1", "either --steps or --epochs"),
        ("epsilon --noise-multiplier 1 --sample-rate 1e-300 --epochs 1e300", "steps"),
        (f"epsilon --noise-multiplier nan {PLAN}", "--noise-multiplier must be"),
        (f"epsilon --noise-multiplier 1 {PLAN} --method clt", "'pld', 'rdp'"),
        (f"epsilon --noise-multiplier 1 {PLAN} --sampling shuffle", "'poisson', 'fixed'"),
        (f"calibrate {PLAN}", "--epsilon 3"),
        (f"calibrate --epsilon 1 {PLAN} --adjacency swap", "'replace'"),
        (f"calibrate --epsilon 1 {PLAN} --dataset-size 1000 --delta 0.001", "delta must be"),
        ("calibrate --epsilon 1 --steps 5 --batch-size 10 --dataset-size 9", "at most"),
    ],
)
def test_a_bad_question_is_refused(hushgrad, command, message):
    assert message in hushgrad(command).refusal()


def test_version(hushgrad):
    assert hushgrad("--version").out == f"hushgrad {hg.__version__}\n"


@pytest.mark.parametrize(
    ("command", "status", "unwanted"),
    [
        ("--help", 0, {"torch", "numpy"}),
        ("train --help", 0, {"torch", "numpy"}),
        ("train example:adult", 2, {"torch", "numpy"}),
        ("train example:adult --epsilon nan", 2, {"torch", "numpy"}),
        (f"epsilon {PLAN} --noise-multiplier 1", 0, {"torch"}),
        ("epsilon missing.json", 2, {"torch"}),
        (f"calibrate {PLAN} --epsilon 1", 0, {"torch"}),
    ],
)
def test_light_commands_import_nothing_heavy(tmp_path, command, status, unwanted):
    arguments = [sys.executable, "-X", "importtime", "-m", "hushgrad", *shlex.split(command)]
    finished = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert finished.returncode == status
    assert "typer" in imported
    assert not unwanted & imported
