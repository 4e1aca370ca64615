"""A manifest and a site's folder of version 0.3.0 (commit 59045bb) still open, and keep their count of what was spent.

In `stored_v1/`, the site "north" has answered the first of eight rounds. `manifest.txt` is the manifest as that version
printed it. The site's `joined-*.txt` has had the absolute path of its ledger made relative.
"""

import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
from consortium import OPEN_HANDED, SIZE, rows
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import hushgrad as hg
from hushgrad.deployment import Coordinator, Manifest, Site

DIGEST = "948d49f595ca5a19534734ca9f1798198f50dfe06184f0160519c18a67e8e42d"
SITES = ("north", "south")


@pytest.fixture
def manifest(tmp_path, monkeypatch):
    """The manifest in a copy of the stored folder, with the parties' throw-away keys, which follow from their names."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stored_v1"), tmp_path / "copy"))
    for party in ("coordinator", *SITES):
        key = Ed25519PrivateKey.from_private_bytes(hashlib.sha256(party.encode()).digest())
        Path(party).mkdir(exist_ok=True)
        Path(party, "identity.pem").write_bytes(
            key.private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            )
        )
    x, y = rows(0, SIZE)
    np.savez("data.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    return Manifest.read("manifest.json")


def start(manifest, name):
    return Site(manifest, name, "data.npz", approve=DIGEST, policy=OPEN_HANDED)


def test_the_manifest_keeps_its_hash_and_its_text_and_pins_its_code(manifest):
    assert manifest.digest == DIGEST
    assert f"{manifest}\n" == Path("manifest.txt").read_text()
    with pytest.raises(hg.SettingError, match="same release everywhere"):
        start(manifest, "north")


@pytest.mark.filterwarnings("ignore:Steps 1 to 1 are skipped")
def test_the_site_goes_on_after_its_spent_round_without_a_second_charge(manifest, monkeypatch):
    monkeypatch.setattr("hushgrad.deployment.manifest._installed_hash", lambda: manifest["code"]["hushgrad"])
    charged = [(entry.run_id, entry.epsilon) for entry in hg.Ledger("north/ledger.json").entries]
    sites = {name: start(manifest, name) for name in SITES}
    assert sites["north"].account.rounds_spent == 1

    class Direct:
        def nodes(self):
            return list(sites)

        def exchange(self, requests, timeout):
            return {node: sites[node].answer(request) for node, request in requests.items()}

    result = Coordinator(manifest, Direct(), "run", folder="coordinator", force=True, progress=False).run()
    assert (result.rounds, result.lost_rounds, result.evaluation["sites"]) == (8, 1, list(SITES))
    assert result.guarantee.epsilon == pytest.approx(8.996181888702607, rel=1e-3)
    assert [(entry.run_id, entry.epsilon) for entry in hg.Ledger("north/ledger.json").entries] == charged
