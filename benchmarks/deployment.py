"""Wall time for each trust model over real Flower on loopback: Fashion-MNIST, five unequal silos, epsilon 3.

python benchmarks/deployment.py FOLDER [TRUST ...]
python benchmarks/deployment.py FOLDER distributed --rounds 3 --stock

Every party is a process of its own, and they talk over TLS with node authentication. With --stock the same sites run
behind Flower's own flower-superlink, flower-supernode and `flwr run examples/flower_app`.

A trusted server can protect only whole silos, and five are too few to learn from: that row is there for its time.
"""

import argparse
import os
import socket
import subprocess
import sysconfig
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
from few_rounds import BUDGET, SHARES

import hushgrad as hg
from hushgrad.deployment import Coordinator
from hushgrad.flower import processes
from hushgrad.flower.installation import isolate_flower
from hushgrad.tasks.sources.idx import read_idx_folder

PROTECTS = {"local": "record", "distributed": "record", "central": "client"}
APP = Path(__file__).parents[1] / "examples" / "flower_app"


def deal(train, trust, rounds, scratch):
    from hushgrad.flower.loopback import Holding, Loopback

    x, y = (array.values for array in train)
    homes = np.random.default_rng(0).choice(len(SHARES), len(y), p=SHARES)
    holdings = [Holding(scratch / f"{silo}.npz") for silo in range(len(SHARES))]
    for silo, holding in enumerate(holdings):
        np.savez(holding.data, x=x[homes == silo], y=y[homes == silo])
    draft = {
        "name": "benchmark",
        "task": {"kind": "arrays", "shape": [28, 28], "dtype": "uint8", "classes": 10, "model": "mlp"},
        "training": {"protect": PROTECTS[trust], "trust": trust, "rounds": rounds, **BUDGET},
        "sites": [{"name": f"silo {silo}"} for silo in range(len(SHARES))],
    }
    if PROTECTS[trust] == "record":
        for site, size in zip(draft["sites"], np.bincount(homes).tolist(), strict=True):
            site["size"] = size
    return Loopback(draft, holdings, scratch, scratch)


def own_commands(parties, out):
    """Yields the coordinator's lines with their times."""
    lines = []

    def note(line):
        lines.append((time.perf_counter(), line))

    with parties.running() as link:
        Coordinator(parties.manifest, link, out, folder=parties.folder, force=True, progress=note).run()
    yield from lines


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def stock_commands(parties, out):
    """The same, as the page on deployment describes a federation of one's own."""
    home, hub, port = out.parent / "flwr", parties.folder, free_port()
    home.mkdir()
    (home / "config.toml").write_text(
        f'[superlink.hub]\naddress = "127.0.0.1:{port}"\nroot-certificates = "{hub}/tls.crt"\n'
    )
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    settings = {**os.environ, "FLWR_HOME": str(home), "PATH": path, "no_proxy": "*", "PYTHONUNBUFFERED": "1"}
    with ExitStack() as stack:

        def start(words, output=subprocess.DEVNULL):
            process = subprocess.Popen(words, env=settings, stdout=output, stderr=output, text=True)
            stack.enter_context(process)
            stack.callback(process.terminate)
            return process

        tls = f"--ssl-certfile {hub}/tls.crt --ssl-ca-certfile {hub}/tls.crt --ssl-keyfile {hub}/tls.key"
        link = start(f"flower-superlink --host 127.0.0.1 --port {port} --enable-supernode-auth {tls}".split())
        while link.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.2)
        for number, folder in enumerate(parties.site_folders):
            start(f"flwr supernode register {folder}/node.pub hub".split()).wait()
            stack.callback(processes.stop, parties.start_site(number, "--socket", folder / "site"))
            node = f"flower-supernode --superlink 127.0.0.1:{port} --root-certificates {hub}/tls.crt"
            node += f" --auth-supernode-private-key {folder}/node.key --port {free_port()}"
            start([*node.split(), "--node-config", f'hushgrad-socket="{folder}/site"'])
        config = f'manifest="{parties.manifest_file}" folder="{hub}" out="{out}" force=true'
        for line in start(["flwr", "run", APP, "hub", "--stream", "--run-config", config], subprocess.PIPE).stdout:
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
            parties, out = deal(train, trust, options.rounds, Path(scratch)), Path(scratch, "run")
            started = time.perf_counter()
            lines = (stock_commands if options.stock else own_commands)(parties, out)
            ends = [moment for moment, line in lines if line.startswith("Round ")]
            seconds = time.perf_counter() - started
            accuracy = np.mean(np.asarray(hg.load(out).predict(test.inputs.values), int) == test.labels.values)
        row = f"| {trust} | {PROTECTS[trust]} | {accuracy:.1%} | {np.diff(ends).mean():.2f} | {seconds:.0f} |"
        print(row, flush=True)


if __name__ == "__main__":
    main()
