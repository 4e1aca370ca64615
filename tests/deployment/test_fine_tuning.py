"""A site's fine-tuning of the release: on which units it is judged, what it gains, and that it stays internal."""

import stat

import numpy as np
import polars as pl
import pytest
from consortium import Consortium
from sklearn.metrics import log_loss

import hushgrad as hg
from hushgrad.deployment import fine_tune

SHARED = 12
COLUMNS = [{"name": f"x{number}", "knots": [-3, 3]} for number in range(SHARED + 1)]
SCHEMA = {"target": "ill", "classes": ["no", "yes"], "columns": COLUMNS, "other_columns": "ignore"}


def patients(seed, count, local_effect=0.0):
    """Twelve weak effects that all sites share, and one that only some have."""
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(count, SHARED + 1))
    ill = generator.logistic(size=count) < 0.6 * x[:, 1:].sum(1) + local_effect * x[:, 0]
    frame = pl.DataFrame(x.round(3), schema=[column["name"] for column in COLUMNS])
    return frame.with_columns(patient=np.arange(count) + seed * count, ill=np.where(ill, "yes", "no"))


@pytest.fixture(scope="module")
def consortium(tmp_path_factory):
    """Site 1 is small, and has an effect of its own."""
    home = tmp_path_factory.mktemp("consortium")
    task = {"kind": "table", "schema": SCHEMA, "holdout": 0.2}
    consortium = Consortium(home, 2, task=task, unit="patient", epsilon=200, rounds=25, cap=1, trust="local")
    for site, size in zip(consortium.draft["sites"], (3200, 120), strict=True):
        site["size"] = size
    consortium.manifest = type(consortium.manifest).create(consortium.draft)
    patients(0, 4000).write_csv(home / "0.csv")
    patients(1, 150, local_effect=2).write_csv(home / "1.csv")
    patients(2, 3000, local_effect=2).write_csv(home / "later.csv")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HUSHGRAD_STATE_DIR", str(home / "state"))
        patch.setattr("hushgrad.deployment.timing.time.sleep", lambda _: None)
        for number in range(2):
            consortium.start(number, data=home / f"{number}.csv")
        consortium.run()
    return consortium


def test_a_small_site_gains_from_both_the_release_and_its_own_records(consortium, tmp_path):
    home = consortium.home
    found = fine_tune(consortium.sites[1].release, home / "1.csv", tmp_path / "own", test=home / "later.csv")
    assert found.gains["release"].low > 0
    assert found.gains["alone"].value > 0
    assert "INTERNAL" in str(found)

    own, later = hg.load(tmp_path / "own"), pl.read_csv(home / "later.csv")
    losses = [log_loss(later["ill"], model.predict_proba(later)) for model in (hg.load(home / "run"), own)]
    assert found.metrics["fine_tuned"]["loss"] == pytest.approx(losses[1], abs=1e-4)
    assert found.gains["release"].value == pytest.approx(losses[0] - losses[1], abs=1e-4)
    assert "fine-tuned without noise" in own.guarantee.void
    assert stat.S_IMODE((tmp_path / "own").stat().st_mode) == 0o700


def test_it_is_judged_on_the_units_that_the_site_kept_from_the_consortium(consortium, tmp_path):
    site, table = consortium.sites[0], consortium.home / "0.csv"
    found = fine_tune(site.release, table, tmp_path / "own", folder=consortium.folder(0))
    assert found.metrics["release"]["units"] == 4000 - len(site.population)
    with pytest.raises(hg.SettingError, match="No site took part"):
        fine_tune(site.release, table, tmp_path / "other", folder=consortium.home / "coordinator")
    with pytest.raises(hg.OutputError, match="is not empty"):
        fine_tune(site.release, table, site.release, folder=consortium.folder(0), overwrite=True)
