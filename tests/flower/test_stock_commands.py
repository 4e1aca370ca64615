"""The example app trains on Flower's own `flower-superlink`, `flower-supernode` and `flwr run`, over TLS."""

import json
import os
import select
import socket
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest
from stock_flower import StockFederation

import hushgrad as hg
from hushgrad.flower.installation import isolate_flower
from hushgrad.flower.loopback import Loopback, SiteFiles

PATIENCE = 300
ROWS = 500
DRAFT = {
    "name": "stock",
    "task": {"kind": "arrays", "shape": [4], "classes": 2},
    "training": {"protect": "record", "trust": "local", "epsilon": 8, "rounds": 1},
    "sites": [{"name": "north", "size": ROWS}, {"name": "south", "size": ROWS}],
}


@pytest.fixture
def scratch():
    """A folder that is also the children's home. Their HTTP requests to any other host would stop at a proxy here."""
    saved = dict(os.environ)
    # A socket's path must be shorter than pytest's folders are.
    with tempfile.TemporaryDirectory() as name, socket.create_server(("127.0.0.1", 0)) as proxy:
        proxy_url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        os.environ.update(HOME=name, TMPDIR=name, OMP_NUM_THREADS="1", http_proxy=proxy_url, https_proxy=proxy_url)
        isolate_flower()
        yield Path(name)
        os.environ.clear()
        os.environ.update(saved)
        assert not select.select([proxy], [], [], 0)[0], "A process tried to reach another host."
        assert not Path(name, ".flwr").exists()


def test_the_example_app_trains_and_every_site_is_charged(scratch):
    site_files = [SiteFiles(scratch / f"{site['name']}.npz") for site in DRAFT["sites"]]
    for seed, files in enumerate(site_files):
        x = np.random.default_rng(seed).normal(size=(ROWS, 4))
        np.savez(files.data, x=x, y=x[:, 0] > x[:, 1])
    parties = Loopback(DRAFT, site_files, scratch, scratch)
    # Timing its own work on a busy machine could keep a site from starting.
    parties.site_options.append("--round-seconds=2")
    earlier = set(psutil.Process().children(recursive=True))

    with StockFederation(parties, scratch / "flower", PATIENCE) as federation:
        output = "".join(federation.run(scratch / "run"))
        assert "Round 1/1\n" in output, output
        assert [site.wait(PATIENCE) for site in federation.sites] == [0, 0]
        servers = set(psutil.Process().children()) - earlier
        listening = [it.laddr.ip for server in servers for it in server.net_connections() if it.status == "LISTEN"]
        assert listening == ["127.0.0.1"] * 3

    counts = json.loads((scratch / "run/release/rounds.json").read_text())
    assert (counts["taken"], counts["lost"]) == (1, 0)
    assert hg.load(scratch / "run").guarantee.epsilon == pytest.approx(8, abs=0.1)
    for folder in parties.site_folders:
        (entry,) = hg.Ledger(folder / "ledger.json").entries
        assert entry.steps_claimed == 1
