"""The number of classes of arrays is declared or learned under the budget. No single label decides it."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import hushgrad as hg
from hushgrad.tasks.class_count import MAX_CLASSES, estimate_class_count

X = np.random.default_rng(0).normal(size=(600, 2))
Y = (X > 0).sum(1)
QUICK = "--epsilon 3 --steps 6 --insecure-seed 0 --json"


def save(rare_label):
    labels = Y.copy()
    labels[7] = rare_label
    np.savez("data.npz", x=X, y=labels, x_test=X[:100], y_test=labels[:100])


@pytest.mark.parametrize("command", ["train", "tune --learning-rate 0.3,1 --trials 2"])
@pytest.mark.parametrize("rare_label", [3, 700])
def test_one_persons_label_does_not_show_in_the_release(hushgrad, command, rare_label):
    save(rare_label)
    hushgrad(f"{command} data.npz --epsilon 8 --epochs 1 --insecure-seed 0 --out run --json").json()
    release = hg.load("run")
    assert release.classes.tolist() == [0, 1, 2]
    assert not any("classes" in item for item in release.guarantee.public)
    assert "preprocessing" in [event.purpose for event in release.guarantee.events]


def test_later_commands_take_the_count_over_and_the_owner_hears_of_rare_labels(hushgrad):
    save(9)
    test = hushgrad(f"train data.npz {QUICK} --out run").json()["test"]
    assert test["unscored"] == 1
    assert "1 of the training rows have a label above 2" in test["notes"][0]
    hushgrad("evaluate run data.npz --epsilon 1 --insecure-seed 0 --json").json()
    hushgrad(f"train data.npz {QUICK} --init-from run --out more").json()
    assert hg.load("more").classes.tolist() == [0, 1, 2]


def test_a_plan_is_the_same_whatever_the_labels(hushgrad):
    save(2)
    first = hushgrad("plan data.npz --epsilon 3 --json").json()
    save(700)
    assert hushgrad("plan data.npz --epsilon 3 --json").json() == first


def test_a_federation_learns_the_count(hushgrad):
    save(2)
    hushgrad("federate data.npz --clients 2 --protect record --epsilon 8 --rounds 3 --insecure-seed 0 --json").json()
    assert len(hg.load("run").description["class_names"]) == 3


def test_a_run_that_read_the_count_from_its_labels_resumes_as_it_was_charged(hushgrad):
    shutil.copytree(Path(__file__).parent / "unfinished_arrays_v1", "run")
    np.savez("data.npz", x=X, y=Y)
    hushgrad("train data.npz --epsilon 3 --steps 6 --out run --resume --json").json()
    guarantee = hg.Guarantee.read("run")
    assert guarantee.run_id == "a2778679f3363b7723ec91e6e1fe0d7e"
    assert [event.purpose for event in guarantee.events] == ["training"]
    assert "the number of classes, 3, read from the largest training label" in guarantee.public


@pytest.mark.parametrize(
    ("sizes", "slack"),
    [([300, 300], 0), ([6000] * 10, 0), ([5000, 500, 90], 0), ([900, 900, *[0] * 400, 200], 0), ([30] * 100, 4)],
)
def test_the_count_is_found_through_the_noise(sizes, slack):
    random = np.random.default_rng(0)
    counts = np.pad(sizes, (0, MAX_CLASSES - len(sizes)))
    found = [estimate_class_count(counts + random.normal(0, 10, MAX_CLASSES), 10, sum(sizes)) for _ in range(100)]
    assert np.abs(np.array(found) - len(sizes)).max() <= slack
