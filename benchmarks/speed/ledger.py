"""Time a short run on a new ledger and on one that already holds many entries, in turns.

python benchmarks/speed/ledger.py [--entries 500] [--steps 1000]
"""

import argparse
import os
import secrets
import shutil
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from workloads import WORKLOADS, per_example_loss

import hushgrad as hg


def training(steps, ledger):
    model, (x, y) = WORKLOADS["mlp"]()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = x.repeat(20, *[1] * (x.ndim - 1)), y.repeat(20)
    settings = {"epsilon": 1, "steps": steps, "batch_size": 256, "clip": 1}
    return hg.PrivateTraining(model, optimizer, data, per_example_loss, ledger=ledger, **settings)


def seconds_of_a_run(template, folder, steps):
    """Each run gets a copy of the ledger, and a state folder that has not seen it."""
    folder.mkdir()
    os.environ["HUSHGRAD_STATE_DIR"] = str(folder)
    path = shutil.copy(template, folder)
    started = time.perf_counter()
    training(steps, hg.Ledger(path)).fit(progress=False)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--entries", type=int, default=500)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HUSHGRAD_STATE_DIR"] = scratch
        ledgers = [hg.Ledger(Path(scratch, f"{name}.json"), epsilon=1000, delta=1e-6) for name in ("new", "long")]
        guarantee = training(options.steps, None).guarantee
        for _ in range(options.entries):
            ledgers[1].charge(replace(guarantee, run_id=secrets.token_hex(16)))
        times = [[], []]
        for repeat in range(options.repeats):
            for found, ledger in zip(times, ledgers, strict=True):
                found.append(seconds_of_a_run(ledger.path, Path(f"{ledger.path}-{repeat}"), options.steps))
    new, long = map(statistics.median, times)
    print(f"New ledger {new:.2f} s, {options.entries} entries {long:.2f} s: {long / new:.2f} times")


if __name__ == "__main__":
    main()
