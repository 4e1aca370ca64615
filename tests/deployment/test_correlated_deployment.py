"""A deployment whose sites take public turns, under a trusted coordinator's correlated noise."""

import pytest
from consortium import Consortium, Killed

import hushgrad as hg
from hushgrad.accounting.guarantee_file import decode_correlation
from hushgrad.deployment import Manifest
from hushgrad.deployment.wire import Code, Kind, Part

IN_TURNS = {"protect": "client", "trust": "central", "noise": "correlated", "cohort_size": 2, "rounds": 4}
pytestmark = pytest.mark.filterwarnings("ignore::hushgrad.errors.UtilityWarning")


def test_only_a_rounds_cohort_is_asked_also_after_the_coordinator_is_killed(tmp_path):
    consortium = Consortium(tmp_path, 4, **IN_TURNS).start()

    def die_in_the_second_round(requests, _):
        if any(consortium.asks(requests, site, Kind.TRAIN, 1) for site in requests):
            consortium.after = lambda *_: None
            raise Killed

    consortium.after = die_in_the_second_round
    with pytest.raises(Killed):
        consortium.run()
    consortium.run(resume=True)
    for site in range(4):
        exchanges = (requests for requests, _ in consortium.exchanges)
        asked = [
            index for requests in exchanges for index in range(4) if consortium.asks(requests, site, Kind.TRAIN, index)
        ]
        assert asked in ([0, 2], [1, 3])
    guarantee = hg.Guarantee.read(tmp_path / "run")
    stated = decode_correlation(consortium.manifest["noise"]["correlation"])
    assert (guarantee.events[0].sampling, guarantee.events[0].noise.decays) == (stated.pattern, stated.matrix.decays)
    assert 7.9 < guarantee.epsilon <= 8


def test_a_site_refuses_a_round_out_of_its_turn(tmp_path):
    consortium = Consortium(tmp_path, 4, **IN_TURNS).start(0)
    assert consortium.ask(0, Part(Kind.TRAIN, 1, consortium.weights(1))).code == Code.NOT_INVITED


def test_a_manifest_whose_matrix_or_turns_were_edited_is_refused(tmp_path):
    manifest = Consortium(tmp_path, 4, **IN_TURNS).manifest
    for part, changes, words in (
        ("matrix", {"weights": [1.0], "decays": [1.0]}, "It was edited"),
        ("pattern", {"participations": 1}, "other turns"),
    ):
        data = manifest.to_dict()
        data["noise"]["correlation"][part] |= changes
        with pytest.raises(hg.SettingError, match=words):
            _ = Manifest.from_dict(data).guarantee
