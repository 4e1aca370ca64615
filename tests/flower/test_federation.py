"""Real federations: every party is a process of its own, and they talk through Flower over TLS."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl
import psutil
import pytest

import hushgrad as hg
from hushgrad.cli import main

PATIENCE = 300
NAMES = ("north", "south", "west")
# A site stops in the middle of the round after N for as long as its folder holds a file named hold-N.
TASK = """
import sys
import time
from pathlib import Path

import numpy as np
import torch

import hushgrad as hg


def build(data, test):
    folder = Path(sys.argv[sys.argv.index("--folder") + 1] if "--folder" in sys.argv else "nowhere")
    x = torch.from_numpy(np.load(data)) if data else torch.zeros(1000, 4)
    y = (x[:, 0] > x[:, 1]).long()

    def loss(model, batch):
        for hold in folder.glob("hold-*"):
            if (folder / "site.log").exists() and f"round {hold.name[5:]} of" in (folder / "site.log").read_text():
                print("Held.", flush=True)
                while hold.exists():
                    time.sleep(0.05)
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")

    train, held_out = (x[:500], y[:500]), (x[500:], y[500:])
    return hg.Task(lambda: torch.nn.Linear(4, 2), lambda p: torch.optim.SGD(p, lr=4), train, loss, held_out)
"""
DRAFT = """
name = "pilot"
coordinator = "{hub}"
task = {{ kind = "file", file = "task.py:build" }}
evaluation = {{ epsilon = 2, metrics = ["accuracy"] }}
sites = [{sites}]

[training]
protect = "record"
trust = "distributed"
epsilon = 6
rounds = 8
tolerate_corrupt = 0
tolerate_dropout = 0.34
"""


class Party:
    def __init__(self, words, scratch):
        self.out, self.err = (Path(tempfile.mkstemp(dir=".")[1]) for _ in range(2))
        settings = {"HOME": str(Path("home").absolute()), "TMPDIR": scratch, "no_proxy": "*", "OMP_NUM_THREADS": "1"}
        with self.out.open("w") as out, self.err.open("w") as err:
            command = [sys.executable, "-m", "hushgrad", *words.split(), "--json"]
            self.process = psutil.Popen(
                command, stdin=subprocess.PIPE, stdout=out, stderr=err, env=os.environ | settings
            )

    def says(self, text):
        """Wait for a whole line that holds `text`, and return it."""
        deadline = time.monotonic() + PATIENCE
        while True:
            ended = self.process.poll() is not None
            said = self.err.read_text()
            if lines := [line for line in said.split("\n")[:-1] if text in line]:
                return lines[0]
            assert not ended, said
            assert time.monotonic() < deadline, said
            time.sleep(0.05)

    def result(self):
        assert self.process.wait(PATIENCE) == 0, self.err.read_text()
        return json.loads(self.out.read_text())

    def kill(self):
        family = self.process.children(recursive=True)
        self.process.kill()
        self.process.wait()
        assert_ended(family)


def assert_ended(processes, patience=PATIENCE):
    deadline = time.monotonic() + patience
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, process.cmdline()
                time.sleep(0.05)


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("home").mkdir()
    parties = []
    # A socket's path must be shorter than pytest's folders are.
    with tempfile.TemporaryDirectory() as scratch:

        def start(words):
            parties.append(Party(words, scratch))
            return parties[-1]

        start.scratch = Path(scratch)
        yield start
        for party in parties:
            if party.process.poll() is None:
                party.kill()
            party.process.stdin.close()
    assert not Path("home/.flwr").exists()


@pytest.fixture
def here(capfd):
    """Run a command in this process, and return its JSON, or what it said if it is to end with another status."""

    def here(words, status=0):
        with pytest.raises(SystemExit, match=str(status)):
            main([*words.split(), "--json"])
        printed = capfd.readouterr()
        return printed.err if status else json.loads(printed.out)

    return here


def visits(seed, patients):
    generator = np.random.default_rng(seed)
    glucose = generator.uniform(70, 220, patients).round()
    ward = generator.choice(["heart", "lung"], patients)
    died = generator.logistic(size=patients) < (glucose - 150) / 25 + (ward == "heart")
    return pl.DataFrame({"patient": np.arange(patients), "glucose": glucose, "ward": ward, "died": died.astype(int)})


def test_three_raw_tables_become_one_calibrated_model_with_one_command_each(start, here):
    visits(0, 2500).write_csv("north.csv")
    visits(1, 1500).with_columns(local_score=1).write_csv("south.csv")
    visits(2, 1000).with_columns(pl.col("glucose") / 18).rename({"glucose": "BZ"}).write_csv("west.csv")
    Path("west.toml").write_text('columns.glucose = { from = "BZ", multiply = 18 }')
    coordinate = "coordinate --target died --unit patient --epsilon 4 --rounds 12 --site " + " --site ".join(NAMES)
    coordinator = start(coordinate)
    coordinator.says("hushgrad join")
    shutil.copytree("hushgrad-coordinator/invitations", "post")
    joins = {name: f"join post/{name}.invitation {name}.csv --folder {name}" for name in NAMES}
    joins["west"] += " --mapping west.toml"
    assert here(f"{joins['west']} --preflight")["columns"] == ["glucose", "ward"]
    sites = [start(join) for join in joins.values()]

    fingerprints = [site.says("Fingerprint").split()[-1] for site in sites]
    assert "has been used already" in here("join post/north.invitation south.csv --folder thief", 2)
    assert not list(Path().glob("*/ledger.json"))
    # Approval may take weeks, so nothing may depend on the coordinator's process.
    coordinator.kill()
    coordinator = start(coordinate)
    for site, read_out in zip(sites, [*fingerprints[1:], fingerprints[0]], strict=True):
        site.process.stdin.write(f"{read_out}\n".encode())
        site.process.stdin.flush()
    result = coordinator.result()
    assert (result["state"], result["lost_rounds"], result["guarantee"]["unit"]) == ("trained", 0, "patient")
    assert 3.9 < result["guarantee"]["epsilon"] <= 4
    release, later = hg.load("run"), visits(3, 5000)
    assert "calibration" in release.description
    assert release.predict_proba(later)[:, 1].mean() == pytest.approx(later["died"].mean(), abs=0.05)

    for name, site in zip(NAMES, sites, strict=True):
        found = site.result()
        assert found["test"]["auc"] > 0.75
        ledger = hg.Ledger(f"{name}/ledger.json")
        assert (len(ledger.entries), ledger.epsilon) == (1, 12)
    assert sites[1].says("not used").endswith("local_score.")
    here(f"verify {found['paths']['release']}")
    tuned = here(f"finetune {found['paths']['release']} west.csv --folder west --mapping west.toml")
    assert tuned["metrics"]["release"]["auc"] == pytest.approx(found["test"]["auc"])


def test_a_secure_federation_outlives_a_killed_site_and_a_killed_coordinator(start, here):
    hub = here("keys hub --host 127.0.0.1")["key"]
    sites = []
    for seed, name in enumerate(NAMES):
        sites.append(f'{{ name = "{name}", size = 500, key = "{here(f"keys {name}")["key"]}" }}')
        shutil.copy(f"{name}/node.pub", f"hub/sites/{name}.pub")
        np.save(f"{name}/rows.npy", np.random.default_rng(seed).normal(size=(1000, 4)).astype(np.float32))
    Path("task.py").write_text(TASK)
    Path("draft.toml").write_text(DRAFT.format(hub=hub, sites=", ".join(sites)))
    approved = here("manifest draft.toml")["hash"]
    Path("west/hold-2").touch()
    Path("north/hold-4").touch()

    coordinate = f"coordinate manifest.json --folder hub --timeout {PATIENCE}"
    coordinator = start(coordinate)
    address = coordinator.says("Listening at").removesuffix(".").split()[-1]
    join = "join manifest.json {0}/rows.npy --folder {0} --certificate hub/tls.crt --epsilon 8 --delta 1e-4"
    join += f" --coordinator {address} --approve {approved}"
    north, south, west = (start(join.format(name)) for name in NAMES)

    # The others have masked their updates against this site's, which now never comes.
    west.says("Held.")
    west.kill()
    assert coordinator.says("Round 3/8") == "Round 3/8, without west"
    assert coordinator.says("Round 4/8") == "Round 4/8, without west"
    # The evaluation is charged only when it begins.
    (charged,) = hg.Ledger("west/ledger.json").entries
    found = here(f"{join.format('west')} --preflight")
    assert (found["rounds_spent"], found["coordinator"]) == (2, address)

    north.says("Held.")
    south.says("Answered round 5")
    coordinator.kill()
    Path("north/hold-4").unlink()
    Path("west/hold-2").unlink()
    west = start(join.format("west"))
    coordinator = start(f"{coordinate} --listen {address} --resume")
    result = coordinator.result()
    assert [site.result()["site"] for site in (north, south, west)] == list(NAMES)

    # The fifth round was answered to a coordinator that is gone, and no site answers a round twice.
    assert (result["state"], result["rounds"], result["lost_rounds"]) == ("trained", 8, 1)
    assert [line for line in coordinator.err.read_text().splitlines() if "Round" in line] == [
        f"Round {number}/8" for number in (6, 7, 8)
    ]
    assert result["evaluation"]["sites"] == list(NAMES)
    assert result["evaluation"]["overall"]["accuracy"]["value"] > 0.8
    assert result["guarantee"]["epsilon"] <= 8
    for name in NAMES:
        training, evaluation = hg.Ledger(f"{name}/ledger.json").entries
        assert (training.run_id, training.epsilon) == (charged.run_id, charged.epsilon)
        # Shared noise sets a millionth of delta aside, so it is calibrated to just below the target.
        assert 1.99999 < evaluation.epsilon <= 2
        assert (training.steps_claimed, evaluation.steps_claimed) == (8, 1)


@pytest.fixture
def table(start):
    x = np.random.default_rng(0).normal(size=(4000, 4))
    y = x[:, 0] > x[:, 1]
    np.savez("table.npz", x_train=x[:2000], y_train=y[:2000], x_test=x[2000:], y_test=y[2000:])
    return "loopback table.npz --sites 2 --epsilon 8"


def test_one_command_trains_over_loopback_and_leaves_only_the_run(start, table):
    run = start(f"{table} --rounds 5 --tolerate-corrupt 0")
    result = run.result()
    assert result["guarantee"]["epsilon"] == pytest.approx(8, abs=0.1)
    assert result["evaluation"]["overall"]["accuracy"]["value"] > 0.8
    assert Path("run/release/guarantee.json").exists()
    assert list(start.scratch.glob("hushgrad-*")) == []


def test_terminating_that_command_ends_every_process(start, table):
    run = start(f"{table} --trust local --rounds 1000 --force")
    run.says("Round 1/")
    family = run.process.children(recursive=True)
    listening = [it for each in (run.process, *family) for it in each.net_connections() if it.status == "LISTEN"]
    assert (len(family), [it.laddr.ip for it in listening]) == (4, ["127.0.0.1"])
    run.process.send_signal(signal.SIGTERM)
    assert run.process.wait(PATIENCE) == 143
    assert_ended(family, patience=0)
    assert list(start.scratch.glob("hushgrad-*")) == []
