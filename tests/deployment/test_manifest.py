import copy
import json
import stat

import pytest
from consortium import Consortium

import hushgrad as hg
from hushgrad.deployment import Coordinator, Manifest, public_key


@pytest.fixture(scope="module")
def pilot(tmp_path_factory):
    return Consortium(tmp_path_factory.mktemp("pilot"), trust="distributed", evaluation={"epsilon": 1})


def changed(content, path, value):
    content = place = copy.deepcopy(content)
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = value
    return content


def paths(content, above=()):
    for key, value in enumerate(content) if isinstance(content, list) else content.items():
        yield (*above, key)
        if isinstance(value, list | dict):
            yield from paths(value, (*above, key))


def test_the_hash_follows_the_content_and_not_the_layout(pilot, tmp_path):
    pilot.manifest.write(path := tmp_path / "manifest.json")
    with pytest.raises(hg.OutputError):
        pilot.manifest.write(path)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=7))
    assert Manifest.read(path).digest == pilot.manifest.digest
    assert (
        Manifest.from_dict(changed(pilot.manifest.to_dict(), ("sites", 0, "size"), 9)).digest != pilot.manifest.digest
    )
    assert Manifest.create(pilot.draft).digest != pilot.manifest.digest
    assert "epsilon 9, delta 1e-05 in all" in str(pilot.manifest)


def test_a_manifest_that_would_not_learn_is_warned_of_before_anybody_approves_it(pilot):
    with pytest.warns(hg.UtilityWarning, match="looks hopeless"):
        Manifest.create(changed(pilot.draft, ("training", "epsilon"), 0.01))


def test_a_manifest_says_so_if_it_trusts_the_other_sites(pilot):
    trusting = Manifest.from_dict(changed(pilot.manifest.to_dict(), ("training", "tolerate_corrupt"), 0))
    assert ["AGAINST ANY OTHER SITE" in str(each) for each in (pilot.manifest, trusting)] == [False, True]


def test_a_key_is_made_once_and_is_its_owners_alone(tmp_path):
    assert public_key(tmp_path / "site") == public_key(tmp_path / "site") != public_key(tmp_path / "other")
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "site", tmp_path / "site" / "identity.pem")]
    assert modes == [0o700, 0o600]


@pytest.mark.parametrize(
    ("path", "value", "complaint"),
    [
        (("training", "epsilom"), 1, "Did you mean 'epsilon'"),
        (("training", "insecure_seed"), 1, "cannot hold 'insecure_seed'"),
        (("training", "protect"), "client", "cannot hold 'size'"),
        (("training",), {"protect": "record", "epsilon": 1}, "lacks trust"),
        (("training", "moving_average"), 7, "moving_average"),
        (("sites", 0, "name"), "site 1", "same name"),
        (("sites", 0, "name"), "a\x1b[2J", "printable"),
        (("task",), {"kind": "file", "file": "../task.py:build"}, "manifest's folder or below"),
        (("task",), {"kind": "table", "schema": {}}, "Give the unit"),
        (("evaluation", "delta"), 0.1, "below 1/N"),
        (("evaluation", "metrics"), ["auc"], "beside 'auc'"),
    ],
)
def test_a_faulty_draft_is_refused_with_the_reason(pilot, path, value, complaint):
    with pytest.raises(hg.SettingError, match=complaint):
        Manifest.create(changed(pilot.draft, path, value))


def test_a_column_named_client_is_a_unit_like_any_other(pilot):
    draft = changed({**pilot.draft, "unit": "client"}, ("training", "combine"), "sum")
    assert "for each unit, the sum over" in Manifest.create(draft).guarantee.events[0].query.contribution


def test_what_no_site_could_honour_is_refused(pilot):
    sites = [{"name": site["name"], "key": site["key"]} for site in pilot.draft["sites"]]
    for changes, complaint in [
        (
            {"training": {"protect": "client", "trust": "central", "epsilon": 1, "secure_sum": True}, "sites": sites},
            "twice",
        ),
        (
            {"training": {**pilot.draft["training"], "tolerate_corrupt": 0, "tolerate_dropout": 0.5}},
            "twice the dropouts",
        ),
        ({"task": {"kind": "table", "schema": {"target": "y"}}, "unit": "row"}, "must be complete"),
        ({"coordinator": sites[0]["key"]}, "same key"),
    ]:
        with pytest.raises(hg.SettingError, match=complaint):
            Manifest.create({**pilot.draft, **changes})


def test_any_damage_to_a_manifest_is_a_clear_error(pilot):
    content = pilot.manifest.to_dict()
    for path in paths(content):
        for value in (None, -1, "x", [], {"x": 1}):
            try:
                Manifest.from_dict(damaged := changed(content, path, value))
            except hg.HushgradError:
                continue
            if path[0] not in ("name", "unit", "sites", "code"):
                with pytest.raises(hg.HushgradError):
                    _ = Manifest.from_dict(damaged).guarantee


def test_a_manifest_shows_no_hash_that_a_site_would_not_check(pilot):
    with pytest.raises(hg.SettingError, match="must be the task's"):
        Manifest.from_dict(changed(pilot.manifest.to_dict(), ("code", "files", "helper.py"), "ab" * 32))


def test_a_file_of_another_kind_or_version_is_refused(pilot, tmp_path):
    path = tmp_path / "manifest.json"
    newer = json.dumps({**pilot.manifest.to_dict(), "format_version": 3})
    for text, complaint in [
        ("[", "not JSON"),
        ('{"a": 1, "a": 2}', "twice"),
        ("{}", "not a Hush"),
        (newer, "version 3"),
    ]:
        path.write_text(text)
        with pytest.raises(hg.DataError, match=complaint):
            Manifest.read(path)


def test_only_the_listed_key_coordinates(pilot, tmp_path):
    with pytest.raises(hg.SettingError, match="not that of the manifest's coordinator"):
        Coordinator(pilot.manifest, pilot, tmp_path, folder=pilot.folder(0))
