"""A lasting fault stops a deployment with its cause, before it has used up the budget."""

import pytest
from consortium import Consortium

from hushgrad.cli.deployment_options import report
from hushgrad.deployment.network import SitesMissing
from hushgrad.deployment.wire import Kind
from hushgrad.errors import UtilityWarning

MODES = {
    "dropouts tolerated": {"trust": "distributed", "tolerate_dropout": 0.25},
    "central": {"protect": "client", "trust": "central"},
    "secret draws": {"protect": "client", "trust": "central", "cohort_size": 1},
}


def lose_replies(consortium, to):
    """The sites do the work, but their replies to a part for which `to` holds come too late."""

    def after(requests, replies):
        for node, request in requests.items():
            if any(map(to, consortium.parts(request))):
                del replies[node]

    consortium.after = after


def is_update(part):
    return part.kind in (Kind.TRAIN, Kind.MASK)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.filterwarnings("ignore:Round 1 released nothing")
def test_three_lost_rounds_stop_the_run_and_it_can_be_resumed(tmp_path, mode):
    consortium = Consortium(tmp_path, rounds=12, **MODES[mode]).start()
    lose_replies(consortium, is_update)
    with pytest.raises(SitesMissing, match=r"4 sites sent no answer within the timeout of 3 seconds.*9 of its 12"):
        consortium.run(timeout=3)
    assert consortium.spent() == [3] * 4
    assert not (tmp_path / "run" / "release").exists()

    lose_replies(consortium, lambda part: False)
    result = consortium.run(resume=True)
    assert (result.state, result.rounds) == ("trained", 12)
    assert all(len(site.account.ledger.entries) == 1 for site in consortium.sites.values())


def test_lost_rounds_between_good_ones_do_not_stop_it_but_leave_it_incomplete(tmp_path, capsys):
    consortium = Consortium(tmp_path, rounds=9, **MODES["dropouts tolerated"]).start()
    lose_replies(consortium, lambda part: is_update(part) and part.round % 3 != 2)
    with pytest.warns(UtilityWarning, match="partly trained"):
        result = consortium.run()
    assert (result.state, result.lost_rounds, result.stop) == ("incomplete", 6, None)
    assert all(site.finished for site in consortium.sites.values())
    report(result, tmp_path / "run", as_json=False)
    assert capsys.readouterr().out.startswith("INCOMPLETE")
    assert consortium.run(resume=True) == result


def test_a_link_too_slow_for_the_model_is_found_before_any_site_pays(tmp_path):
    task = {"kind": "arrays", "shape": [4], "classes": 5000}
    consortium = Consortium(tmp_path, 2, task=task).start()
    lose_replies(consortium, lambda part: len(part.body) > 50_000)
    with pytest.raises(SitesMissing, match=r"0.1 MB failed 5 times: 2 sites sent no answer"):
        consortium.run()
    assert [site.account.ledger for site in consortium.sites.values()] == [None, None]
