"""Sites learn an encoding and a calibration together, and no coordinator gets more from one than it has paid for."""

import shutil
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from consortium import SIZE, Consortium, Killed
from encoders import reviews, save_text_encoder
from scipy.stats import norm

import hushgrad as hg
from hushgrad.accounting.reserves import EVALUATION, FINISHING, PREPROCESSING
from hushgrad.deployment import Manifest, query_wire
from hushgrad.deployment.network import SitesMissing
from hushgrad.deployment.query_wire import Opening, Progress
from hushgrad.deployment.wire import Code, Kind, Part
from hushgrad.mechanism import federated_queries
from hushgrad.mechanism.federated_queries import SumRequest

pytestmark = pytest.mark.filterwarnings("ignore::hushgrad.errors.UtilityWarning")

TABLE = {"kind": "table", "target": "ill", "columns": ["age", "ward"], "holdout": 0.2}
RARE = "Isolation room 9"
ROWS = 2 * SIZE * 5 // 4


def visits(seed):
    random = np.random.default_rng(seed)
    ward = random.choice(["north", "south"], ROWS).astype(object)
    ward[:2] = RARE
    age = random.integers(20, 90, ROWS)
    ill = np.where((ward == "north") | (age > 80), "yes", "no")
    return pl.DataFrame({"ward": ward.tolist(), "ill": ill, "patient": np.arange(ROWS) // 2, "age": age})


class Hospitals(Consortium):
    """Three sites with raw tables."""

    def __init__(self, home, **settings):
        settings = {"trust": "distributed", "epsilon": 30, "unit": "patient", **settings}
        super().__init__(home, 3, task=TABLE, calibrates=True, **settings)
        for number in range(3):
            visits(number).write_csv(home / f"data-{number}.csv")

    def arguments(self, number, **changes):
        return super().arguments(number, data=self.home / f"data-{number}.csv", **changes)

    def tell(self, number, entries, purpose=PREPROCESSING):
        answer = self.ask(number, query_wire.request_for(purpose, entries, 0))
        return answer.code or Progress.from_bytes(answer.body).contribution

    def opening(self, members=range(3), subject=b"", purpose=PREPROCESSING):
        return Opening({number: self.tell(number, [], purpose) for number in members}, subject).to_bytes()

    def on_query(self, purpose, number, action):
        """Call `action` once, after the sites have answered that many requests for `purpose`."""
        seen = []

        def after(requests, replies):
            if self.asks(requests, 0, Kind.QUERY, query_wire.PURPOSES.index(purpose)):
                seen.append(replies)
                if len(seen) == number:
                    action(replies)

        self.after = after


def die(_):
    raise Killed


def sent_by_sites(consortium):
    return b"".join(data for _, replies in consortium.exchanges for data in replies.values())


def test_raw_tables_become_a_calibrated_model_for_one_charge_at_each_site(tmp_path):
    hospitals = Hospitals(tmp_path, rounds=10, evaluation={"epsilon": 20}).start()
    result = hospitals.run()
    release = hg.load(tmp_path / "run")
    assert result.state == "trained"
    assert {column["name"]: column.get("categories") for column in release.description["encoding"]["columns"]} == {
        "age": None,
        "ward": ["north", "south"],
    }
    assert release.description["reliable"]
    assert not (tmp_path / "run" / "internal" / "task.json").exists()
    assert RARE.lower().encode() not in sent_by_sites(hospitals).lower()
    fresh = visits(9)
    accuracy = np.mean(release.predict(fresh) == fresh["ill"].to_numpy())
    assert accuracy > 0.85
    assert result.evaluation["overall"]["accuracy"]["value"] == pytest.approx(accuracy, abs=0.12)
    assert result.guarantee.inherited[0].federation.trust == "distributed"
    for site in hospitals.sites.values():
        training, evaluation = site.account.ledger.entries
        assert [event["purpose"] for event in training.events] == ["training", PREPROCESSING, FINISHING]
        assert (training.epsilon, evaluation.epsilon) == pytest.approx((30, 20), rel=0.01)
        assert site.account.ledger.spent <= 50


def test_a_head_on_a_pretrained_encoder_is_whitened_and_calibrated_across_sites(tmp_path):
    task = {"kind": "table", "target": "mood", "text": "review", "model": save_text_encoder(tmp_path / "encoder")}
    consortium = Consortium(tmp_path, 2, task=task, unit="author", epsilon=30, rounds=10)
    for number in range(2):
        reviews(2 * SIZE, number).write_csv(tmp_path / f"{number}.csv")
        consortium.start(number, data=tmp_path / f"{number}.csv")
    consortium.run()
    release = hg.load(tmp_path / "run")
    fresh = reviews(100, 9)
    assert release.model.whitening.mean.any()
    assert "calibration" in release.description
    assert np.mean(release.predict(fresh) == fresh["mood"].to_numpy()) > 0.9


def test_a_site_and_the_coordinator_can_restart_in_the_middle_and_no_noise_is_drawn_twice(tmp_path):
    hospitals = Hospitals(tmp_path, rounds=1, evaluation={"epsilon": 1}).start(1, 2)
    for purpose in (PREPROCESSING, FINISHING, EVALUATION):
        hospitals.on_query(purpose, 2, die)
        with pytest.raises(Killed):
            hospitals.start(0).run(resume=True)
    result = hospitals.start(0).run(resume=True)
    assert (result.state, len(result.evaluation["sites"])) == ("trained", 3)
    contributions = {}
    for _, replies in hospitals.exchanges:
        for site, data in replies.items():
            for part in hospitals.parts(data):
                if part.kind == Kind.QUERY and (progress := Progress.from_bytes(part.body)).contribution:
                    contributions.setdefault((site, part.round, progress.held), []).append(progress.contribution)
    assert max(map(len, contributions.values())) == 2
    assert all(len(set(sent)) == 1 for sent in contributions.values())


def test_a_site_pays_for_preprocessing_before_its_first_part_and_for_no_more(tmp_path):
    hospitals = Hospitals(tmp_path).start()
    opening = hospitals.opening()
    assert hospitals.sites[0].account.ledger is None
    assert hospitals.tell(0, [opening])
    (entry,) = hospitals.sites[0].account.ledger.entries
    assert [event["purpose"] for event in entry.events] == [PREPROCESSING]
    assert entry.epsilon < 20
    assert hospitals.ask(0, Part(Kind.ADVERTISE, 0)).code == Code.OUT_OF_ORDER


def test_a_site_follows_one_transcript_only_even_from_a_backup(tmp_path):
    hospitals = Hospitals(tmp_path).start()
    opening = hospitals.opening()
    length = len(hospitals.tell(0, [opening])) // 8 - 1
    shutil.copytree(hospitals.folder(0), tmp_path / "backup")
    answer, other = (query_wire.pack_values(np.full(length, value)) for value in (1 << 30, 0))
    second = hospitals.tell(0, [opening, answer])
    assert hospitals.tell(0, [opening, answer]) == second
    assert hospitals.tell(0, [opening, other]) == Code.SPENT
    shutil.rmtree(hospitals.folder(0))
    shutil.copytree(tmp_path / "backup", hospitals.folder(0))
    assert hospitals.start(0).tell(0, [opening, other]) == Code.SPENT
    assert hospitals.start(0).tell(0, [opening, answer]) == Code.SPENT


def test_a_site_hides_its_part_only_among_enough_members_with_signed_keys(tmp_path):
    hospitals = Hospitals(tmp_path).start()
    assert hospitals.tell(0, [hospitals.opening(members=(0, 1))]) == Code.UNPROVEN
    adverts = Opening.from_bytes(hospitals.opening()).adverts
    forged = {**adverts, 2: query_wire.public_key_of(bytes(32)) + adverts[2][32:]}
    assert hospitals.tell(0, [Opening(forged, b"").to_bytes()]) == Code.UNPROVEN
    assert hospitals.sites[0].account.ledger is None


@pytest.mark.parametrize("differs", [None, "opening", "index", "terms"])
def test_masks_cancel_only_where_all_members_agree_on_the_sum(differs):
    secrets = [bytes([number + 1]) * 32 for number in range(3)]
    adverts = {number: query_wire.public_key_of(secret) + bytes(64) for number, secret in enumerate(secrets)}
    sent = []
    for number, secret in enumerate(secrets):
        odd = differs if number == 2 else None
        masks = query_wire.PairMasks(secret, number, Opening(adverts, b"x" if odd == "opening" else b"").to_bytes())
        request = SumRequest(2, "less noise" if odd == "terms" else "", lambda: np.array([5, -7]))
        sent.append(masks.masked(2 if odd == "index" else 1, request))
    assert all(np.abs(np.frombuffer(each, "<i8")).min() > 1 << 32 for each in sent)
    assert query_wire.unmasked_sum(sent[:2], 2) is None
    total = query_wire.unmasked_sum(sent, 2)
    assert (total is None) if differs else (total.tolist() == [15, -21])


def test_the_time_of_an_answer_is_the_one_that_was_announced(tmp_path, clock):
    hospitals = Hospitals(tmp_path).start()
    opening = hospitals.opening()
    start = clock.monotonic()
    hospitals.tell(0, [opening])
    assert clock.monotonic() - start >= hospitals.sites[0].answer_times.query / 2 > 0.25


def test_a_site_that_missed_the_preprocessing_catches_up(tmp_path):
    hospitals = Hospitals(tmp_path, trust="local").start(0, 1)
    hospitals.on_query(PREPROCESSING, 3, lambda _: hospitals.start(2))
    assert hospitals.run().state == "trained"
    assert hospitals.spent() == [3, 3, 3]


def test_calibration_waits_for_its_sites_unless_it_is_forced_to_give_up(tmp_path):
    consortium = Consortium(tmp_path, 2, calibrates=True, rounds=1).start()
    Hospitals.on_query(consortium, FINISHING, 2, lambda _: consortium.sites.pop(1))
    with pytest.raises(SitesMissing, match=r"site 1.*--force"):
        consortium.run()
    assert consortium.run(resume=True, force=True).state == "incomplete"
    assert "calibration" not in hg.load(tmp_path / "run").description


@pytest.mark.parametrize("edit", ["less noise", "no preprocessing"])
def test_a_manifest_that_understates_its_queries_is_refused(tmp_path, edit):
    hospitals = Hospitals(tmp_path)
    content = hospitals.manifest.to_dict()
    if edit == "less noise":
        content["noise"]["queries"][1]["noise_multipliers"][0] /= 2
    else:
        del content["noise"]["queries"][0]
    forged = Manifest.from_dict(content)
    with pytest.raises(hg.SettingError, match="It was edited"):
        hospitals.start(0, manifest=forged, approve=forged.digest)


def test_a_used_renyi_ledger_pays_for_the_higher_threshold_that_its_site_keeps_to(tmp_path, monkeypatch):
    ledger = hg.Ledger(tmp_path / "renyi.json", epsilon=40, delta=1e-5)
    (tmp_path / "earlier").mkdir()
    Consortium(tmp_path / "earlier", 2, unit="row", rounds=1).start(1).start(0, ledger=ledger).run()
    thresholds = []
    histogram = federated_queries.SiteHistogram.__init__

    def recording(self, excess, add_noise, threshold):
        thresholds.append(threshold)
        histogram(self, excess, add_noise, threshold)

    monkeypatch.setattr(federated_queries.SiteHistogram, "__init__", recording)
    hospitals = Hospitals(tmp_path, unit="row", rounds=1, epsilon=12).start(1, 2).start(0, ledger=ledger)
    result = hospitals.run()
    assert result.state == "trained"
    charged = ledger.entries[-1].events[1]["failure"]
    stated = hospitals.manifest["noise"]["queries"][0]["failure"]
    usual, _, own = sorted(thresholds[:3])
    assert (own - 2) / (usual - 2) == pytest.approx(norm.isf(charged) / norm.isf(stated), rel=0.1)
    # The site can restart, and a later run can build on the release without paying for it again.
    hospitals.start(0, ledger=ledger)
    later = replace(result.guarantee.at_site(result.guarantee.sites[0].name), run_id="0" * 32, federation=None)
    later = later.with_failure_at_most(0)
    ledger.check(later.after(result.guarantee))
