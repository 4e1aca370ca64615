"""One command for each party, over a real network stack with delay, a rate limit, loss and an outage.

The coordinator and three unequal sites run in network namespaces of their own, which needs Linux and root. They start
from raw tables and invitations, and one site's link is cut in the middle of the training. `shaper.py` makes the links.

    python benchmarks/deployment/slow_network.py
    python benchmarks/deployment/slow_network.py --table visits.csv --target died --unit patient

The script fails unless the run loses no round and each site's ledger has one charge.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import polars as pl
from shaper import HUB_ADDRESS, shaped_star, within

import hushgrad as hg
from hushgrad.accounting.storage import STATE_VARIABLE
from hushgrad.tables import adult

# Each site's tenths of the units.
SITES = {"north": range(5), "south": range(5, 8), "west": range(8, 10)}
PATIENCE_SECONDS = 1200


class Party:
    """A `hushgrad` command in `namespace`, whose output goes to files named `name` in `home`."""

    def __init__(self, home: Path, namespace: str, name: str, *words: object) -> None:
        self.result_file = home / f"{name}.json"
        self.log = home / f"{name}.log"
        command = within(namespace, sys.executable, "-m", "hushgrad", *words, "--json")
        environment = os.environ | {"OMP_NUM_THREADS": "1", "no_proxy": "*"}
        with self.result_file.open("w") as out, self.log.open("w") as err:
            self.process = subprocess.Popen(
                command, cwd=home, stdin=subprocess.PIPE, stdout=out, stderr=err, env=environment, text=True, bufsize=1
            )

    def says(self, pattern: str) -> str:
        """Wait until the party's progress matches `pattern`, and return the match."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (found := re.search(pattern, self.log.read_text())):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{self.log.stem} never said {pattern!r}:\n{self.log.read_text()}")
            time.sleep(0.05)
        return found[0]

    def result(self) -> dict:
        """Wait for the command to end, and return what it printed."""
        if self.process.wait(PATIENCE_SECONDS):
            raise SystemExit(f"{self.log.stem} failed:\n{self.log.read_text()}")
        return json.loads(self.result_file.read_text())

    def stop(self) -> None:
        """End the command if it is still running."""
        self.process.terminate()
        self.process.communicate()


def write_tables(table: Path, unit: str, home: Path) -> None:
    """Partition the units of `table` among the sites, as NAME.csv in `home`."""
    rows = pl.read_csv(table, infer_schema=False)
    tenth = (pl.int_range(pl.len()) if unit == "row" else pl.col(unit).rank("dense")) % 10
    for name, tenths in SITES.items():
        rows.filter(tenth.is_in(list(tenths))).write_csv(home / f"{name}.csv")


def run(arguments: argparse.Namespace, home: Path) -> dict[str, object]:
    """Run the consortium in `home`, and return its times and results."""
    write_tables(arguments.table, arguments.unit, home)
    hub = f"hushgrad{os.getpid()}"
    namespaces = {name: f"{hub}-{name}" for name in SITES}
    link = {"delay": arguments.delay / 1e3, "rate": arguments.rate * 1e6, "loss": arguments.loss / 100}
    with ExitStack() as stack:
        shaper = stack.enter_context(shaped_star(hub, list(namespaces.values()), **link))

        def start(namespace: str, name: str, *words: object) -> Party:
            party = Party(home, namespace, name, *words)
            stack.callback(party.stop)
            return party

        began = time.monotonic()
        proposal = [f"--target={arguments.target}", f"--unit={arguments.unit}", f"--epsilon={arguments.epsilon}"]
        proposal += [f"--site={name}" for name in SITES] + arguments.options
        coordinator = start(
            hub, "coordinator", "coordinate", *proposal, "--folder=hub", f"--address={HUB_ADDRESS}:8443"
        )
        coordinator.says("hushgrad join")
        sites = [
            start(namespace, name, "join", f"hub/invitations/{name}.invitation", f"{name}.csv", f"--folder={name}")
            for name, namespace in namespaces.items()
        ]
        fingerprints = [site.says(r"\b\d{4}-\d{4}-\d{4}\b") for site in sites]
        for site, read_out in zip(sites, [*fingerprints[1:], fingerprints[0]], strict=True):
            site.process.stdin.write(f"{read_out}\n")
        approved = time.monotonic()
        coordinator.says("Round 1/")
        first_round = time.monotonic()
        coordinator.says("Round 10/")
        tenth_round = time.monotonic()
        shaper.stdin.write(f"{len(SITES) - 1} {arguments.outage}\n")
        coordinator.says("Round 12/")
        recovered = time.monotonic()
        result = coordinator.result()
        at_sites = [site.result() for site in sites]
        ended = time.monotonic()
    return {
        "seconds in all": round(ended - began),
        "without the outage": round(ended - began - arguments.outage),
        "to enrol": round(approved - began),
        "to the end of round 1": round(first_round - approved),
        "for a round": round((tenth_round - first_round) / 9, 2),
        "to recover, beyond the outage": round(recovered - tenth_round - arguments.outage),
        "rounds": result["rounds"],
        "lost rounds": result["lost_rounds"],
        "epsilon": result["guarantee"]["epsilon"],
        "charges": [len(hg.Ledger(home / name / "ledger.json").entries) for name in SITES],
        "held-out AUC": [site["test"]["auc"] for site in at_sites],
    }


def main() -> None:
    """Print the figures of one run."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--table", type=Path, default=adult.TRAIN_FILE, help="a CSV file; by default Adult")
    parser.add_argument("--target", default=adult.declared_schema()["target"])
    parser.add_argument("--unit", default="row")
    parser.add_argument("--epsilon", type=float, default=1)
    parser.add_argument("--delay", type=float, default=100, help="milliseconds, in each direction")
    parser.add_argument("--rate", type=float, default=10, help="Mbit/s")
    parser.add_argument("--loss", type=float, default=1, help="percent of packets, in each direction")
    parser.add_argument("--outage", type=float, default=60, help="seconds")
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep the tables, logs and run")
    parser.add_argument("options", nargs="*", help="after --, more options for `hushgrad coordinate`")
    arguments = parser.parse_args()
    # So that the namespaces are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as scratch:
        home = (arguments.keep or Path(scratch)).absolute()
        home.mkdir(exist_ok=True)
        # This machine's record of the throw-away ledgers goes with them.
        os.environ[STATE_VARIABLE] = str(home / "state")
        found = run(arguments, home)
    print(json.dumps(found, indent=2))
    if found["lost rounds"] or set(found["charges"]) != {1}:
        raise SystemExit("The run lost a round, or a site was not charged exactly once.")


if __name__ == "__main__":
    main()
