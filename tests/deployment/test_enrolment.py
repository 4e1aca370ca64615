"""Enrolment by invitation, in one process: a token works once, and the fingerprint shows what each party was told."""

import json
import stat
from dataclasses import replace
from functools import partial

import pytest

import hushgrad as hg
from hushgrad.deployment import Manifest, public_key
from hushgrad.deployment.enrolment import applicant, registrar
from hushgrad.deployment.enrolment.applicant import Applicant
from hushgrad.deployment.enrolment.invitation import Invitation, Proposal
from hushgrad.deployment.enrolment.messages import EnrolmentRequest, commitment
from hushgrad.deployment.enrolment.registrar import Enrolment, Registrar
from hushgrad.deployment.terms_page import terms_page

SITES = ("north", "south", "west")
COLUMNS = {"north": ["age", "Ward", "bmi"], "south": ["ward", "age"], "west": ["AGE", "ward", "pulse"]}
DAY = 86_400
pytestmark = pytest.mark.filterwarnings("ignore::hushgrad.errors.UtilityWarning")


class Waiting(Exception):
    """Raised where a party would sleep, so that the parties can take turns in one thread."""


class Hub:
    def __init__(self, home, **changes):
        self.home, self.lines = home, []
        settings = {"target": "ill", "unit": "patient", "epsilon": 2, "sites": SITES, "rounds": 5, **changes}
        public_key(home / "hub")
        begun = Enrolment.begin(
            home / "hub", Proposal.create(**settings), address="hub:1", certificate="", valid_days=7
        )
        self.invitations = {name: Invitation.read(begun.invitation_file(name)) for name in SITES}
        self.restart()

    def restart(self):
        self.enrolment = Enrolment.read(self.home / "hub")
        self.registrar = Registrar(self.enrolment, lambda key: None, self.lines.append)

    def turn(self, name, folder=None, tamper=lambda response: None, invitation=None, columns=None):
        """A new process of one party goes as far as it can. Returns its terms, or None if it has to wait."""

        def send(request):
            self.last_request = EnrolmentRequest.from_bytes(request)
            response = json.loads(self.registrar.answer(request))
            tamper(response)
            return json.dumps(response).encode()

        party = Applicant(invitation or self.invitations[name], self.home / (folder or name))
        try:
            return party.enrol(
                send, self.lines.append, node_key=folder or name, columns=columns or COLUMNS[name], size=900
            )
        except Waiting:
            return None

    def seal(self):
        assert [self.turn(name) for name in SITES] == [None] * 3
        return self.registrar.await_manifest()

    def finish(self):
        for name in SITES:
            self.turn(name)
        return [self.turn(name) for name in SITES]


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    class Clock:
        now = 1_900_000_000

        def time(self):
            return self.now

        def sleep(self, _):
            raise Waiting

    clock = Clock()
    for module in (applicant, registrar):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def hub(tmp_path):
    return Hub(tmp_path)


def test_all_parties_reach_one_manifest_and_fingerprint_through_restarts(hub):
    assert stat.S_IMODE(hub.enrolment.invitation_file("north").stat().st_mode) == 0o600
    manifest = hub.seal()
    hub.restart()
    first, *others = hub.finish()
    assert others == [first, first]
    assert (first.manifest.digest, manifest["task"]["columns"]) == (manifest.digest, ["age", "Ward"])
    assert [site.key.hex() for site in manifest.sites] == [public_key(hub.home / name) for name in SITES]
    assert "Waiting for south, west to enrol." in hub.lines
    assert hub.invitations["north"].token not in (hub.home / "hub" / "enrolment.json").read_text()

    north = Applicant(hub.invitations["north"], hub.home / "north")
    with pytest.raises(hg.SettingError, match="is not this party's fingerprint"):
        north.approve("yes")
    assert not north.approved
    north.approve(first.fingerprint.replace("-", " "))
    assert north.approved


def test_an_invitation_works_once(hub):
    hub.turn("north")
    assert not hub.enrolment.invitation_file("north").exists()
    hub.restart()
    with pytest.raises(hg.SettingError, match="has been used already"):
        hub.turn("north", folder="thief")
    assert hub.enrolment.applications["north"].key == public_key(hub.home / "north")


def test_only_an_unused_invitation_expires(hub, clock):
    hub.turn("north")
    clock.now += 7 * DAY + 1
    with pytest.raises(hg.SettingError, match="expired on"):
        hub.turn("south")
    with pytest.raises(hg.SettingError, match="has expired"):
        hub.turn("south", invitation=replace(hub.invitations["south"], expires=clock.now + DAY))
    assert hub.turn("north") is None
    with pytest.raises(hg.SettingError, match="south, west expired unused"):
        hub.registrar.await_manifest()


def test_unknown_tokens_shared_folders_unrelated_tables_and_noise_are_turned_down(hub):
    hub.turn("north")
    for turn, complaint in [
        (partial(hub.turn, "south", invitation=replace(hub.invitations["south"], token="0" * 64)), "does not know"),
        (partial(hub.turn, "south", folder="north"), "--folder of its own"),
        (partial(hub.turn, "south", columns=["alter"]), "no input in common"),
    ]:
        with pytest.raises(hg.SettingError, match=complaint):
            turn()
    unsigned = bytes(64) + hub.last_request.signed(applicant.Identity(hub.home / "south"))[64:]
    for data in (b"", bytes(64) + b"[1]", bytes(64) + b"\xff", unsigned):
        assert json.loads(hub.registrar.answer(data)) == {"rejected": "malformed"}
    assert list(hub.enrolment.applications) == ["north"]


def swapping(hub, name, nonce):
    """A coordinator who lists a key of its own for the party `name`, with a nonce that it knows."""
    key = public_key(hub.home / "puppet")

    def tamper(response):
        response["manifest"]["sites"][SITES.index(name)]["key"] = key
        response["commitments"][name] = commitment(key, nonce)
        response["nonces"][name] = nonce

    return tamper


def test_a_swapped_key_changes_the_fingerprint_and_a_site_notices_its_own(hub):
    hub.seal()
    with pytest.raises(hg.SettingError, match="lists another key"):
        hub.turn("west", tamper=swapping(hub, "west", "1" * 64))
    hub.turn("west")
    hub.turn("south")
    deceived = hub.turn("north", tamper=swapping(hub, "west", "1" * 64))
    assert deceived.fingerprint != hub.turn("south").fingerprint == hub.turn("west").fingerprint


def test_once_it_knows_a_sites_nonce_the_coordinator_cannot_move_that_sites_fingerprint(hub):
    hub.seal()
    seen = []

    def watch(response):
        (state,) = (hub.home / "north").glob("application-*.json")
        seen.append((hub.last_request.nonce is not None, "manifest" in json.loads(state.read_text())))

    assert hub.turn("north", tamper=watch) is None
    assert seen == [(False, False), (True, True)]
    hub.turn("south")
    honest = hub.turn("west")
    with pytest.raises(hg.SettingError, match="changed what it said about west"):
        hub.turn("north", tamper=swapping(hub, "west", "1" * 64))
    assert hub.turn("north", tamper=lambda response: response["manifest"].update(nonce="2" * 32)) == honest


def test_the_manifest_alone_does_not_give_the_fingerprint(hub):
    manifest = hub.seal()
    first = hub.finish()[0]
    (file,) = (hub.home / "north").glob("application-*.json")
    state = json.loads(file.read_text())
    state["nonces"]["north"] = "3" * 64
    file.write_text(json.dumps(state))
    second = hub.turn("north")
    assert (second.manifest.digest, second.fingerprint == first.fingerprint) == (manifest.digest, False)


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("training", lambda manifest: manifest["training"].update(epsilon=9)),
        ("training", lambda manifest: manifest["training"].update(trust="central")),
        ("unit", lambda manifest: manifest.update(unit="row")),
        ("task", lambda manifest: manifest["task"].update(text="notes")),
        ("parties", lambda manifest: manifest["sites"].append({"name": "east", "key": "4" * 64, "size": 9})),
    ],
)
def test_a_manifest_that_departs_from_the_invitation_gets_no_nonce(hub, part, change):
    hub.seal()
    with pytest.raises(hg.SettingError, match=f"differs from the invitation in its {part}"):
        hub.turn("north", tamper=lambda response: change(response["manifest"]))
    assert hub.enrolment.nonces == {}


def test_an_invitation_that_is_damaged_or_would_run_code_is_refused(hub):
    path = hub.enrolment.invitation_file("north")
    content = json.loads(path.read_text())
    for changes in (
        {"token": "short"},
        {"party": "east"},
        {"format_version": 2},
        {"proposal": content["proposal"] | {"task": {"kind": "file", "file": "task.py:build"}}},
        {"proposal": content["proposal"] | {"sites": ["north", "../south"]}},
    ):
        path.write_text(json.dumps(content | changes))
        with pytest.raises(hg.DataError, match="cannot be used"):
            Invitation.read(path)


def test_the_terms_state_the_cost_and_whom_they_rely_on_and_keep_text_as_text(tmp_path):
    manifest = Hub(tmp_path, name="<script>x</script>", sites_per_person=2, evaluation_epsilon=0.5).seal()
    page = terms_page(manifest, party="north", fingerprint="1234-5678-9012")
    text = " ".join(str(page).split())
    for phrase in ("epsilon 2 and", "at most 7.4%", "up to 2 sites", "at most 1 of the 3", "Telephone south, west"):
        assert phrase in text
    assert "<script>" not in page.to_html()
    content = manifest.to_dict()
    content["training"]["tolerate_corrupt"] = 0
    assert "EVERY OTHER SITE" in " ".join(str(terms_page(Manifest.from_dict(content))).split())


def test_the_terms_say_what_the_coordinator_sees_of_the_queries(hub):
    content = hub.seal().to_dict()
    assert "learns at which sites" in " ".join(str(terms_page(Manifest.from_dict(content))).split())
    content["training"].update(protect="client", trust="central")
    for site in content["sites"]:
        del site["size"]
    text = " ".join(str(terms_page(Manifest.from_dict(content))).split())
    assert "THEY TOO LEAVE WITHOUT NOISE" in text
    assert "sums with noise" not in text
    assert "any other exact figure" not in text


def test_a_manifest_may_not_use_a_column_that_the_invitation_drops(tmp_path):
    hub = Hub(tmp_path, drop=["age"])
    hub.seal()
    with pytest.raises(hg.SettingError, match="differs from the invitation in its columns"):
        hub.turn("north", tamper=lambda response: response["manifest"]["task"]["columns"].append("Age"))
