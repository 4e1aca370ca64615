"""Wall time for each trust model over real Flower on loopback: Fashion-MNIST, five unequal silos, epsilon 3.

python benchmarks/deployment/deployment.py FOLDER [TRUST ...]
python benchmarks/deployment/deployment.py FOLDER distributed --rounds 3 --stock

Every party is a process of its own, and they talk over TLS with node authentication. With --stock the same sites run
behind Flower's own flower-superlink, flower-supernode and `flwr run examples/flower_app`.

A trusted server can protect only whole silos, and five are too few to learn from: that row is there for its time.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from few_rounds import BUDGET, SHARES
from stock_flower import StockFederation

import hushgrad as hg
from hushgrad.deployment import Coordinator
from hushgrad.flower.installation import isolate_flower
from hushgrad.tasks.sources.idx import read_idx_folder

PROTECTS = {"local": "record", "distributed": "record", "central": "client"}


def partition(train, trust, rounds, scratch):
    from hushgrad.flower.loopback import Loopback, SiteFiles

    x, y = (array.values for array in train)
    homes = np.random.default_rng(0).choice(len(SHARES), len(y), p=SHARES)
    site_files = [SiteFiles(scratch / f"{silo}.npz") for silo in range(len(SHARES))]
    for silo, files in enumerate(site_files):
        np.savez(files.data, x=x[homes == silo], y=y[homes == silo])
    draft = {
        "name": "benchmark",
        "task": {"kind": "arrays", "shape": [28, 28], "dtype": "uint8", "classes": 10, "model": "mlp"},
        "training": {"protect": PROTECTS[trust], "trust": trust, "rounds": rounds, **BUDGET},
        "sites": [{"name": f"silo {silo}"} for silo in range(len(SHARES))],
    }
    if PROTECTS[trust] == "record":
        for site, size in zip(draft["sites"], np.bincount(homes).tolist(), strict=True):
            site["size"] = size
    return Loopback(draft, site_files, scratch, scratch)


def own_commands(parties, out):
    """Yields the coordinator's lines with their times."""
    lines = []

    def note(line):
        lines.append((time.perf_counter(), line))

    with parties.running() as link:
        Coordinator(parties.manifest, link, out, folder=parties.folder, force=True, progress=note).run()
    yield from lines


def stock_commands(parties, out):
    """As `own_commands`, through Flower's own commands."""
    with StockFederation(parties, out.parent / "flower") as federation:
        for line in federation.run(out):
            yield time.perf_counter(), line


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="Fashion-MNIST's IDX files")
    parser.add_argument("trusts", nargs="*", help="by default, all three")
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--stock", action="store_true", help="run Flower's own commands")
    options = parser.parse_args()
    isolate_flower()
    train, test = read_idx_folder(options.folder)
    print("| Trust | Protects | Test accuracy | Seconds a round | Seconds in all |\n|---|---|---|---|---|")
    for trust in options.trusts or PROTECTS:
        with tempfile.TemporaryDirectory() as scratch:
            parties = partition(train, trust, options.rounds, Path(scratch))
            out = Path(scratch, "run")
            started = time.perf_counter()
            lines = (stock_commands if options.stock else own_commands)(parties, out)
            ends = [moment for moment, line in lines if line.startswith("Round ")]
            seconds = time.perf_counter() - started
            accuracy = np.mean(np.asarray(hg.load(out).predict(test.inputs.values), int) == test.labels.values)
        row = f"| {trust} | {PROTECTS[trust]} | {accuracy:.1%} | {np.diff(ends).mean():.2f} | {seconds:.0f} |"
        print(row, flush=True)


if __name__ == "__main__":
    main()
