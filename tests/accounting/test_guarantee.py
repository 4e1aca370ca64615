import json
import math
import os
from dataclasses import FrozenInstanceError, replace
from pathlib import Path

import numpy as np
import pytest

from hushgrad import DataError, SettingError
from hushgrad.accounting import (
    ClippedSum,
    Event,
    Gaussian,
    Guarantee,
    Poisson,
    calibrate,
    composition,
    epsilon,
    format_epsilon,
)

QUERY = ClippedSum(
    contribution="each patient's gradient",
    bound=1.5,
    bound_choice="fixed in advance",
    normalisation="sum divided by 500",
)
TRAINING = Event(
    purpose="training",
    query=QUERY,
    sampling=Poisson(rate=0.01),
    noise=Gaussian(noise_multiplier=1.1),
    steps=2000,
)
GUARANTEE = Guarantee(
    events=(TRAINING,),
    delta=1e-6,
    unit="patient",
    adjacency="zero-out",
    dataset_size=50_000,
    trust="whoever runs the training",
    initial_weights="drawn at random",
    public=("the number of classes",),
    not_covered=("the test accuracy",),
    weights_sha256="ab" * 32,
)


def with_noise(multiplier):
    return replace(GUARANTEE, events=(replace(TRAINING, noise=Gaussian(noise_multiplier=multiplier)),))


def words(guarantee):
    return " ".join(str(guarantee).split())


def altered(path, value):
    data = holder = GUARANTEE.to_dict()
    *parents, last = path
    for key in parents:
        holder = holder[key]
    if value is ...:
        del holder[last]
    else:
        holder[last] = value
    return json.dumps(data)


def test_a_calibrated_plan_reports_the_same_epsilon_within_its_target():
    plan = {"sample_rate": 0.01, "steps": 2000, "delta": 1e-6, "adjacency": "zero-out"}
    multiplier = calibrate(epsilon=3, **plan)
    assert with_noise(multiplier).epsilon == epsilon(noise_multiplier=multiplier, **plan) <= 3


def test_a_changed_copy_never_keeps_the_old_epsilon():
    before = GUARANTEE.epsilon
    for changes in ({"delta": 1e-9}, {"adjacency": "replace"}, {"events": (TRAINING, TRAINING)}):
        assert replace(GUARANTEE, **changes).epsilon > before
    with pytest.raises(FrozenInstanceError):
        GUARANTEE.delta = 0.1


def test_recording_the_hash_does_not_account_again(monkeypatch):
    before = GUARANTEE.epsilon
    monkeypatch.setattr(composition, "plan_epsilon", None)
    assert replace(GUARANTEE, weights_sha256="cd" * 32).epsilon == before


def test_the_text_opens_in_plain_language_and_lists_every_term():
    opening = " ".join(str(GUARANTEE).split("\n\n")[0].split())
    assert opening.startswith("This result is differentially private")
    assert f"epsilon {format_epsilon(GUARANTEE.epsilon)} and delta 1e-06" in opening
    assert f"factor of {format_epsilon(math.exp(GUARANTEE.epsilon))}" in opening
    for term in (
        *("Unit patient", "Adjacency zero-out", "50,000 units", "each patient's gradient", "L2 norm 1.5"),
        *("fixed in advance", "sum divided by 500", "Poisson", "probability 0.01", "deviation 1.1 times"),
        *("Steps 2,000", "PLD", "whoever runs the training", "drawn at random", "the number of classes"),
        *("the test accuracy", "initial weights were trained on", "tuning", "other runs", "ab" * 32),
        f"version {GUARANTEE.version}",
    ):
        assert term in words(GUARANTEE)


@pytest.mark.parametrize(
    ("adjacency", "status"),
    [
        ("zero-out", "treated as public"),
        ("replace", "treated as public"),
        ("add-remove", "a declared figure"),
    ],
)
def test_the_text_says_what_the_size_is(adjacency, status):
    assert f"the size is {status}" in words(replace(GUARANTEE, adjacency=adjacency))


def test_a_void_guarantee_says_so_first_and_stays_void():
    void = replace(GUARANTEE, void="the noise came from an insecure seed")
    assert str(void).startswith("THIS GUARANTEE IS VOID: the noise came from an insecure seed.")
    assert "is differentially private" not in words(void)
    assert json.loads(void.to_json())["void"] == Guarantee.from_json(void.to_json()).void == void.void


def test_a_huge_epsilon_is_called_weak_and_an_infinite_one_no_guarantee():
    assert "little formal protection" in words(with_noise(0.1))
    noiseless = with_noise(0)
    assert str(noiseless).startswith("THERE IS NO PRIVACY GUARANTEE")
    assert json.loads(noiseless.to_json())["epsilon"] is None
    assert Guarantee.from_json(noiseless.to_json()).epsilon == math.inf


def test_control_characters_never_reach_the_terminal():
    nasty = "é\x1b[2J\r\nEpsilon 0\x9b\u202e\ud800"
    query = replace(QUERY, contribution=nasty, bound_choice=nasty, normalisation=nasty)
    texts = dict.fromkeys(("unit", "trust", "initial_weights", "version"), nasty)
    events = (replace(TRAINING, purpose=nasty, query=query),)
    guarantee = replace(GUARANTEE, events=events, public=(nasty,), not_covered=(nasty,), **texts)
    for shown in (guarantee, replace(guarantee, void=nasty)):
        assert (str(shown) + shown.to_json()).replace("\n", "").isprintable()
        assert "\nEpsilon 0" not in str(shown)
        assert "é\\x1b[2J" in str(shown)
        assert Guarantee.from_json(shown.to_json()) == shown


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0, "0"),
        (3, "3"),
        (0.1, "0.1"),
        (2.9991, "3"),
        (1.0000001, "1.001"),
        (12341, "12350"),
        (math.inf, "inf"),
    ],
)
def test_epsilon_is_printed_to_four_digits(value, text):
    assert format_epsilon(value) == text


def test_a_printed_epsilon_is_never_lower():
    for value in 10 ** np.random.default_rng(0).uniform(-12, 18, 2000):
        assert value <= float(format_epsilon(value)) <= value * 1.001


def test_json_round_trips_even_from_numpy_numbers_and_lists():
    sampling, noise = Poisson(rate=np.float32(0.5)), Gaussian(noise_multiplier=np.float32(7.3))
    second = replace(TRAINING, sampling=sampling, noise=noise, steps=np.int64(3))
    guarantee = replace(GUARANTEE, events=[TRAINING, second], dataset_size=np.int64(9), public=["a"])
    assert Guarantee.from_json(guarantee.to_json()) == Guarantee.from_dict(guarantee.to_dict()) == guarantee
    data = json.loads(guarantee.to_json())
    assert [data[key] for key in ("epsilon", "delta", "unit")] == [guarantee.epsilon, 1e-6, "patient"]
    assert data["events"][0]["noise"] == {"kind": "gaussian", "noise_multiplier": 1.1}


def test_a_stored_version_1_file_always_opens():
    file = Path(__file__).with_name("guarantee_v1.json")
    stored, guarantee = json.loads(file.read_text()), Guarantee.read(file)
    assert guarantee.events[0] == TRAINING
    assert (guarantee.version, guarantee.unit, len(guarantee.events)) == ("0.1.0", "patient", 2)
    assert guarantee.epsilon == pytest.approx(stored["epsilon"], rel=5e-4)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (["epsilon"], GUARANTEE.epsilon * 0.999),
        (["delta"], 1e-7),
        (["adjacency"], "replace"),
        (["events", 0, "steps"], 2100),
        (["events", 0, "sampling", "rate"], 0.011),
        (["events", 0, "noise", "noise_multiplier"], 0),
    ],
)
def test_a_file_that_understates_its_epsilon_is_refused(path, value):
    with pytest.raises(DataError, match=r"states epsilon .* but its events cost"):
        Guarantee.from_json(altered(path, value))


@pytest.mark.parametrize("stated", [GUARANTEE.epsilon * 0.9999, 100, None])
def test_a_stated_epsilon_that_is_true_opens_and_is_recomputed(stated):
    assert Guarantee.from_json(altered(["epsilon"], stated)).epsilon == GUARANTEE.epsilon


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (GUARANTEE.to_json()[:200], "truncated"),
        ("", "truncated"),
        ("[" * 100_000, "not valid JSON"),
        (" " * 34_000_000, "at most 33,554,432 bytes"),
        ("[]", "not a Hushgrad guarantee"),
        (GUARANTEE.to_json().replace("{", '{"epsilon": 0.1,', 1), "'epsilon' appears twice"),
        (altered(["format_version"], 5), "newer format"),
        (altered(["epsilon"], math.nan), "NaN"),
        (altered(["epsilon"], "3"), "epsilon must"),
        (altered(["delta"], 10**400), "malformed"),
        (altered(["void"], ...), "lacks 'void'"),
        (altered(["void"], False), "void must"),
        (altered(["events"], []), "at least one"),
        (altered(["events"], {}), "events must"),
        (altered(["events", 0], 3), "an event must"),
        (altered(["events", 0, "steps"], 10**12), "steps must"),
        (altered(["events", 0, "repeats"], 2), "unknown field 'repeats'"),
        (altered(["events", 0, "noise", "kind"], "cauchy"), "kind of noise"),
        (altered(["events", 0, "sampling"], None), "sampling must"),
    ],
    ids=lambda value: value[:24],
)
def test_a_malformed_file_is_refused_with_its_cause(text, cause):
    with pytest.raises(DataError, match=cause):
        Guarantee.from_json(text)


def test_read_finds_the_file_from_a_release_or_a_run_and_ignores_a_byte_order_mark(tmp_path):
    file = tmp_path / "release" / "guarantee.json"
    file.parent.mkdir()
    file.write_text(GUARANTEE.to_json(), encoding="utf-8-sig")
    assert Guarantee.read(file) == Guarantee.read(file.parent) == Guarantee.read(str(tmp_path)) == GUARANTEE


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "no guarantee at"),
        (Path.mkdir, "no guarantee at"),
        (lambda path: os.mkfifo(path), "no guarantee at"),
        (lambda path: path.write_bytes(b"\xff\xfe\x00"), "UTF-8"),
        (lambda path: path.write_bytes(bytes(34_000_000)), "at most"),
        (lambda path: path.write_text("{"), "thing.*truncated"),
    ],
)
def test_read_refuses_what_is_not_a_guarantee(tmp_path, make, cause):
    make(tmp_path / "thing")
    with pytest.raises(DataError, match=cause):
        Guarantee.read(tmp_path / "thing")


@pytest.mark.parametrize(
    ("original", "name", "value"),
    [
        *[(GUARANTEE, "delta", 0), (GUARANTEE, "unit", " "), (GUARANTEE, "adjacency", "swap")],
        *[(GUARANTEE, "dataset_size", 0), (GUARANTEE, "public", "text"), (GUARANTEE, "not_covered", (1,))],
        *[(GUARANTEE, "void", ""), (GUARANTEE, "weights_sha256", "abc"), (GUARANTEE, "events", ())],
        *[(TRAINING, "steps", -1), (TRAINING, "noise", 1.0), (TRAINING, "sampling", 0.1)],
        *[(TRAINING, "query", None), (QUERY, "bound", math.nan), (QUERY, "contribution", None)],
        (TRAINING.sampling, "rate", 2),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_nonsense_is_refused_by_name(original, name, value):
    with pytest.raises(SettingError, match=f"{name} must"):
        replace(original, **{name: value})
