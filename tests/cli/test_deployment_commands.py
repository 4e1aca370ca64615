"""What the commands of a deployment do before they start any process."""

import os
import sys
from pathlib import Path

import pytest

DRAFT = """
name = "pilot"
coordinator = "{}"
task = {{ kind = "arrays", shape = [8], classes = 2 }}
training = {{ protect = "client", trust = "central", epsilon = 3, rounds = 20 }}
sites = [{{ name = "north", key = "{}" }}, {{ name = "south", key = "{}" }}]
"""
JOIN = "join manifest.json table.npz --folder north"
INVITE = "coordinate --target ill --unit row --epsilon 1 --site north --site south"


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))


@pytest.fixture
def approved(hushgrad, table):
    keys = [hushgrad(f"keys {words} --json").json()["key"] for words in ("hub --host 127.0.0.1", "north", "south")]
    Path("draft.toml").write_text(DRAFT.format(*keys))
    return hushgrad("manifest draft.toml --json").json()["hash"]


def test_keys_are_shown_again_and_replaced_only_when_asked(hushgrad):
    first, certificate = hushgrad("keys hub --host hub.example.org --json").json(), Path("hub/tls.crt").read_bytes()
    assert hushgrad("keys hub --json").json() == first
    assert "--overwrite" in hushgrad("keys hub --host other.example.org").refusal()
    assert Path("hub/tls.crt").read_bytes() == certificate
    assert hushgrad("keys hub --host other.example.org --overwrite --json").json() == first
    assert Path("hub/tls.crt").read_bytes() != certificate
    assert "without a port" in hushgrad("keys new --host hub:8443").refusal()


def test_a_manifest_is_shown_with_its_hash_and_never_replaced_unasked(hushgrad, approved):
    assert "already exists" in hushgrad("manifest draft.toml").refusal()
    assert approved in hushgrad("manifest manifest.json").out


def test_a_preflight_holds_the_manifest_to_the_sites_policy_and_spends_nothing(hushgrad, approved):
    join = f"{JOIN} --socket unused --preflight --approve {approved}"
    refusal = hushgrad(f"{join} --epsilon 2 --delta 1e-7 --least-noise 900 --least-cohort 3").refusal()
    assert all(word in refusal for word in ("above 2", "above 1e-07", "below 900", "below 3", "without noise"))
    assert hushgrad(f"{join} --epsilon 3 --allow-central --json").json()["site"] == "north"
    assert not Path("north/ledger.json").exists()


def test_a_coordinators_preflight_names_the_sites_that_are_missing(hushgrad, approved):
    coordinate = "coordinate manifest.json --folder hub --preflight --wait 0.01"
    assert "no .pub file" in hushgrad(coordinate).refusal()
    Path("north/node.pub").rename("hub/sites/north.pub")
    refusal = hushgrad(coordinate).refusal()
    assert all(word in refusal for word in ("Listening at 127.0.0.1:", "north: absent", "south: absent"))


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        (f"{JOIN} --approve 0 --epsilon 3", "--coordinator"),
        (f"{JOIN} --approve 0 --coordinator hub:1", "--epsilon"),
        ("coordinate manifest.json --folder hub --listen 8443", "HOST:PORT"),
        ("coordinate --target ill --epsilon 1", "give --unit, --site for each site"),
        ("coordinate manifest.json --site north", "Leave out --site"),
        (f"{INVITE} --site North", "the same name"),
        (f"{INVITE} --site east,west", "--site once for each"),
        (f"{INVITE} --listen 0.0.0.0:8443", "Give --address"),
        (f"{INVITE} --evaluation-epsilon 1", "a part of --epsilon"),
        ("loopback draft.toml --epsilon 3", "Leave out --epsilon"),
        ("loopback table.npz --epsilon 3 --data table.npz", "with a draft"),
        ("loopback table.npz --epsilon 3 --sites 33", "2 to 32"),
        ("loopback visits.csv --epsilon 3", "--target"),
    ],
)
def test_bad_input_is_refused_with_its_remedy(hushgrad, words, remedy):
    Path("manifest.json").write_text("{}")
    assert remedy in hushgrad(words).refusal()


def test_without_flower_the_extra_is_named(hushgrad, monkeypatch):
    monkeypatch.setitem(sys.modules, "flwr", None)
    assert "pip install '.[flower]'" in hushgrad("loopback example:adult --epsilon 3").refusal()
