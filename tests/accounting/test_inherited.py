"""A release that builds on earlier ones carries their spend."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
from spending import event, guarantee, run_at, words

from hushgrad import DataError, SettingError
from hushgrad.accounting import Guarantee, format_epsilon

FIRST = run_at(1, 1e-5, public=("the classes",), not_covered=("the labels",), weights_sha256="ab" * 32)
SECOND, THIRD = run_at(2, 1e-5, dataset_size=70_000), run_at(0.5, 1e-5)
CHAIN = THIRD.after(SECOND.after(FIRST))


def test_epsilons_and_deltas_are_summed_along_a_chain():
    assert CHAIN.epsilon == pytest.approx(FIRST.epsilon + SECOND.epsilon + THIRD.epsilon, rel=1e-14)
    assert (CHAIN.delta, CHAIN.own.delta, CHAIN.own.epsilon) == (3e-5, 1e-5, THIRD.epsilon)
    assert [(part.run_id, part.delta, part.inherited) for part in CHAIN.inherited] == [
        (FIRST.run_id, 1e-5, ()),
        (SECOND.run_id, 1e-5, ()),
    ]
    assert (CHAIN.public, CHAIN.not_covered) == (FIRST.public, FIRST.not_covered)
    assert replace(CHAIN, weights_sha256="cd" * 32).epsilon == CHAIN.epsilon


def test_a_tiny_delta_beside_a_large_one_is_not_lost():
    assert replace(THIRD, delta=1e-30).after(FIRST).delta > FIRST.delta


def test_a_shared_ancestor_counts_once_unless_it_has_no_name():
    assert THIRD.after(FIRST).after(SECOND.after(FIRST)).epsilon == CHAIN.epsilon
    unnamed = replace(FIRST, run_id=None)
    assert len(THIRD.after(unnamed).after(unnamed).inherited) == 2


@pytest.mark.parametrize("change", [{"unit": "visit"}, {"adjacency": "replace"}, {"run_id": SECOND.run_id}])
def test_another_unit_or_adjacency_or_the_same_run_is_refused(change):
    with pytest.raises(SettingError, match=next(iter(change.values()))):
        SECOND.after(replace(FIRST, **change))


def test_what_builds_on_a_void_or_noiseless_release_has_no_guarantee():
    void = THIRD.after(SECOND.after(replace(FIRST, void="an insecure seed")))
    assert words(void).startswith("THIS GUARANTEE IS VOID: it builds on a release whose guarantee is void: an insecure")
    with pytest.raises(DataError, match="void only if"):
        Guarantee.from_dict(void.to_dict() | {"void": None})
    assert SECOND.after(guarantee(event(1, 0, 1))).epsilon == math.inf


def test_the_text_shows_the_total_and_each_part():
    for term in (
        f"with epsilon {format_epsilon(CHAIN.epsilon)} and delta 3e-05",
        "cover 2 earlier releases",
        f"This run's part epsilon {format_epsilon(THIRD.epsilon)} and delta 1e-05",
        f"Inherited 2 epsilon {format_epsilon(SECOND.epsilon)}",
        *("70,000 units", FIRST.weights_sha256, FIRST.run_id, THIRD.run_id),
    ):
        assert term in words(CHAIN)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"epsilon": THIRD.epsilon}, "states epsilon"),
        ({"delta": 1e-5}, "above the total of the inherited"),
        ({"inherited": [FIRST.to_dict() | {"epsilon": 0.1}]}, "states epsilon 0.1"),
        ({"inherited": [SECOND.after(FIRST).to_dict()]}, "flat"),
        ({"inherited": None}, "inherited must"),
        ({"run_id": "7"}, "32 lower-case hex"),
    ],
)
def test_a_file_that_misstates_what_it_inherits_is_refused(change, cause):
    assert Guarantee.from_json(CHAIN.to_json()) == CHAIN
    with pytest.raises(DataError, match=cause):
        Guarantee.from_dict(CHAIN.to_dict() | change)


def test_a_stored_version_2_file_always_opens():
    file = Path(__file__).with_name("guarantee_v2.json")
    stored, opened = json.loads(file.read_text()), Guarantee.read(file)
    assert opened.epsilon == pytest.approx(stored["epsilon"], rel=5e-4)
    assert (opened.search.mean_trials, opened.events[0].sampling.kind, opened.run_id) == (8, "fixed-size", "5e" * 16)
    assert opened.inherited == (Guarantee.read(file.with_name("guarantee_v1.json")),)
    assert "Details - layer 1 is clipped to 0.6 - layer 2 is clipped to 0.8" in words(opened)
