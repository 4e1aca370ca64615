import numpy as np
import pytest

ONE_CLIENT = "plan --parameters 109386 --clip 10 --noise-multiplier 0.5 --batch-size 1 --dataset-size 1 --steps 1"
NUMBERS = "plan --parameters 5000 --dataset-size 2000 --steps 50"


def test_noise_of_five_on_every_weight_is_hopeless(hushgrad):
    figures = hushgrad(ONE_CLIENT, "--json").json()
    assert (figures["verdict"], figures["noise_per_coordinate"], figures["internal"]) == ("hopeless", 5, [])
    assert (round(figures["epsilon"], 1), round(figures["epsilon_replace"], 1)) == (10.0, 24.4)
    assert figures["changes"][0]["verdict"] == "plausible"
    text = hushgrad(ONE_CLIENT).out
    assert "looks hopeless" in text
    assert "heuristic" in text


def test_several_epsilons_can_be_listed_or_repeated(hushgrad):
    listed = hushgrad(NUMBERS, "--epsilon", "0.01,3,8", "--json").json()
    assert listed == hushgrad(NUMBERS, "--epsilon", "0.01", "--epsilon", "3, 8", "--json").json()
    assert [outlook["verdict"] != "plausible" for outlook in listed["outlooks"]] == [True, False, False]


@pytest.mark.usefixtures("table")
def test_a_source_is_planned_as_it_would_be_trained(hushgrad):
    planned = hushgrad("plan table.npz --epsilon 3 --epochs 3 --json").json()
    trained = hushgrad("train table.npz --epsilon 3 --epochs 3 --json").json()
    assert (planned["epsilon"], planned["parameters"]) == (trained["guarantee"]["epsilon"], 18)


@pytest.mark.usefixtures("table")
def test_a_dry_run_prints_its_table_and_never_overwrites_its_page_unasked(hushgrad, tmp_path):
    with np.load(tmp_path / "table.npz") as table:
        np.savez(tmp_path / "public.npz", **{name: -v if v.dtype.kind == "f" else v for name, v in table.items()})
    command = "plan table.npz --stand-in public.npz --epsilon 1,8 --steps 10 --out plan.html"
    first = hushgrad(command)
    assert "no noise" in first.out
    assert "Dry run" in first.err
    assert "Accuracy against noise" in (tmp_path / "plan.html").read_text()
    assert "--overwrite" in hushgrad(command).refusal()
    assert len(hushgrad(command, "--overwrite", "--json").json()["rehearsal"]["levels"]) == 3


@pytest.mark.usefixtures("table")
@pytest.mark.parametrize(
    ("command", "words"),
    [
        (NUMBERS, "--epsilon 3"),
        (f"{NUMBERS} --epsilon 1,,3", "1,3,8"),
        (f"{NUMBERS} --epsilon 1,-3", "above 0"),
        (f"{NUMBERS} --epsilon 1 --noise-multiplier 1", "exactly one"),
        (f"{NUMBERS} --epsilon 1 --model mlp", "describes a source"),
        (f"{NUMBERS} --epsilon 1 --out run", ".html file"),
        ("plan --epsilon 1", "--parameters"),
        ("plan table.npz --epsilon 1 --parameters 9", "read from the task"),
        ("plan table.npz --epsilon 1 --stand-in ./table.npz", "SOURCE itself"),
    ],
)
def test_bad_input_is_refused(hushgrad, command, words):
    assert words in hushgrad(command).refusal()


@pytest.mark.usefixtures("table")
def test_training_refuses_what_the_plan_calls_hopeless(hushgrad):
    settings = "table.npz --epsilon 0.1 --batch-size 1 --steps 3"
    assert hushgrad(f"plan {settings} --json").json()["verdict"] == "hopeless"
    assert "--force" in hushgrad(f"train {settings}").refusal()


def test_trust_models_are_set_side_by_side(hushgrad):
    command = "plan --parameters 109386 --clients 300 --dataset-size 60000 --epsilon 3"
    verdicts = {(o["protect"], o["trust"]): o["verdict"] for o in hushgrad(command, "--json").json()["outlooks"]}
    assert verdicts.pop(("client", "local")) == "hopeless"
    assert verdicts.pop(("client", "distributed")) == "doubtful"
    silos = [("record", trust) for trust in ("local", "distributed", "central")]
    assert verdicts == dict.fromkeys([("client", "central"), *silos], "plausible")
    chosen = hushgrad(f"{command} --protect client --trust local,central --rounds 20 --cohort-size 30 --json").json()
    found = [(o["trust"], o["rounds"], o["cohort_size"], o["epsilon_against_server"]) for o in chosen["outlooks"]]
    assert found == [("local", 20, 30, pytest.approx(3)), ("central", 20, 30, None)]
    assert "Give rounds" in hushgrad(command, "--steps", "5").refusal()


@pytest.mark.usefixtures("table")
def test_a_federation_is_planned_as_it_would_be_run(hushgrad):
    options = "table.npz --clients 3 --protect record --rounds 5 --noise-multiplier 2 --secure-sum all --json"
    planned, run = hushgrad(f"plan {options}").json(), hushgrad(f"federate {options} --force").json()["guarantee"]
    assert (planned["epsilon"], planned["delta"]) == (run["against_server"]["epsilon"], run["delta"])
    assert (planned["exchanges"], run["federation"]["secure_sums"]) == (2, 1)
