"""Record what seeded runs of every kind produce, to show that a refactoring changes nothing.

    python benchmarks/golden.py before      # on the old code
    python benchmarks/golden.py after       # on the new
    diff -r before after

Each run leaves one JSON file, with hashes in place of tensors. Only documented names are used. Floating point differs
between machines, so record both on the same one.
"""

import argparse
import contextlib
import hashlib
import io
import json
import os
import re
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import safetensors.torch
import torch
import torch.nn.functional as F

import hushgrad as hg
from hushgrad.cli import main as command_line

CENTRAL = {
    "plain": {},
    "units": {"units": hg.Units(np.arange(600) // 3, cap=2), "moving_average": 0.9},
    "fixed": {"sampling": "fixed"},
    "adaptive": {"clip": hg.AdaptiveClip(), "diagnostics": True},
    "per-layer": {"clip": hg.PerLayerClip({"0": 0.5, "2": 1.0}, noise="proportional"), "adjacency": "replace"},
    "declared": {"clip": hg.AutomaticClip(), "dataset_size": 650, "views": 2},
}
FEDERATED = {
    **{
        f"{protect}-{trust}{'-summed' if summed else ''}": {"protect": protect, "trust": trust, "secure_sum": summed}
        for protect, trust in (("client", "central"), ("client", "local"), ("record", "local"))
        for summed in (False, True)
    },
    "client-distributed": {"protect": "client", "trust": "distributed", "cohort_size": 6},
    "record-distributed": {"protect": "record", "trust": "distributed"},
    "laplace": {"protect": "client", "trust": "local", "noise": "laplace", "cohort_size": 4, "weight_cap": 60},
    "central-adaptive": {"protect": "client", "trust": "central", "clip": hg.AdaptiveClip(), "cohort_size": 6},
    "local-adaptive": {"protect": "client", "trust": "local", "clip": hg.AdaptiveClip(), "sites_per_person": 2},
    "robust-groups": {"protect": "record", "trust": "distributed", "secure_sum": 4, "aggregator": "median"},
    "faulty-silos": {
        "protect": "record",
        "trust": "local",
        "aggregator": "noise-aware",
        "local": hg.LocalTraining(steps=2, batch_size=20),
        "faults": hg.Faults("sign-flip", clients=2, dropout=0.1),
    },
}
TABLE = "table.csv --unit patient --epsilon 8 --insecure-seed 0"
ARRAYS = "arrays.npz --classes 2 --epsilon 8 --insecure-seed 0"
COMMANDS = {
    "classification": f"train {TABLE} --target ill --steps 20 --force",
    "regression": f"train {TABLE} --target cost --steps 20 --force --validate",
    "arrays": f"train {ARRAYS} --steps 20 --force",
    "images": "train images.npz --classes 2 --model scatter --epsilon 8 --insecure-seed 0 --steps 5 --force",
    "evaluate": "evaluate classification table.csv --unit patient --epsilon 2 --insecure-seed 0",
    "federate": f"federate {ARRAYS} --clients 4 --protect record --rounds 5 --force",
    "federate-clients": f"federate {ARRAYS} --clients 50 --protect client --rounds 5 --force",
    "plan": "plan table.csv --target ill --unit patient --epsilon 1 --holdout 0",
    "plan-federated": "plan arrays.npz --classes 2 --epsilon 1 --clients 5 --protect record",
    "tune": f"tune {ARRAYS} --epochs 2 --trials 3 --learning-rate 0.3,1 --force",
    "study": f"study {ARRAYS} --steps 6 --seeds 2",
    "study-federated": f"study {ARRAYS} --clients 4 --protect record --rounds 3 --seeds 2",
    "instances": f"instances {ARRAYS} --steps 5 --runs 3",
    "audit": f"audit {ARRAYS} --steps 4 --canaries 20",
}
# What differs between two runs of the same code.
VARYING = re.compile(r"run_id|seconds|counted_in|roster|^time$")


def plain(value):
    """`value` as JSON data, with a hash for each tensor and without what varies from run to run."""
    if isinstance(value, torch.Tensor):
        return hashlib.sha256(value.contiguous().flatten().view(torch.uint8).numpy().tobytes()).hexdigest()[:16]
    if isinstance(value, dict):
        return {key: plain(entry) for key, entry in value.items() if not VARYING.search(str(key))}
    if isinstance(value, list):
        is_pair = len(value) == 2 and isinstance(value[0], str) and VARYING.fullmatch(value[0])
        return value[:1] if is_pair else [plain(entry) for entry in value]
    return value


def files_of(folder):
    found = {}
    for file in sorted(Path(folder).glob("*/*")):
        name = str(file.relative_to(folder))
        if file.suffix == ".json" and not file.name.startswith("."):
            found[name] = json.loads(file.read_text())
        elif file.suffix == ".safetensors" and not file.name.startswith("."):
            with safetensors.safe_open(file, "pt") as stored:
                found[name] = [
                    json.loads((stored.metadata() or {}).get("state", "null")),
                    safetensors.torch.load_file(file),
                ]
    return found


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def python_run(name, settings):
    """Stop halfway, resume in a new run, and release."""

    def build():
        torch.manual_seed(0)
        inputs = torch.randn(600, 6)
        labels = (inputs[:, 0] > 0).long()
        model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
        common = {"epsilon": 4, "insecure_seed": 1, **settings}
        if "protect" in settings:
            clients = list(zip(inputs.split(50), labels.split(50), strict=True))
            return hg.FederatedTraining(model, clients, loss, rounds=4, **common)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
        return hg.PrivateTraining(model, optimizer, (inputs, labels), loss, steps=4, batch_size=60, **common)

    checkpoint = f"{name}/checkpoint/run.safetensors"
    first = build()
    metrics = [step.metrics for _, step in zip(range(2), first, strict=False)]
    first.save(checkpoint)
    resumed = build().load(checkpoint)
    metrics += [step.metrics for step in resumed]
    resumed.release(name)
    return {"metrics": metrics, "files": files_of(name)}


def command(name, words):
    out = [] if name.startswith(("plan", "evaluate")) else ["--out", name]
    printed = io.TextIOWrapper(io.BytesIO())
    with contextlib.redirect_stdout(printed), contextlib.suppress(SystemExit):
        command_line([*words.split(), *out, "--json"])
    printed.seek(0)
    return {"printed": json.loads(printed.read().replace(os.getcwd(), "")), "files": files_of(name)}


def write_sources():
    random = np.random.default_rng(0)
    x = random.normal(size=(3000, 4))
    ward = random.choice(["East", "West", "North"], 3000)
    columns = {"patient": np.arange(3000) // 2, "age": (60 + 10 * x[:, 0]).round(), "ward": ward}
    pl.DataFrame(
        {**columns, "ill": np.where(x[:, 0] + x[:, 1] > 1, "Yes", "No"), "cost": np.exp(5 + x[:, 0] / 2)}
    ).write_csv("table.csv")
    y = (x[:, 0] > x[:, 1]).astype(int)
    np.savez("arrays.npz", x_train=x[:600], y_train=y[:600], x_test=x[600:900], y_test=y[600:900])
    np.savez("images.npz", x=random.integers(256, size=(200, 16, 16), dtype=np.uint8), y=y[:200])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", default="", help="a pattern for the names of the runs to record")
    arguments = parser.parse_args()
    out = arguments.out.absolute()
    out.mkdir(parents=True, exist_ok=True)
    runs = {name: partial(python_run, name, settings) for name, settings in (CENTRAL | FEDERATED).items()}
    runs |= {name: partial(command, name, words) for name, words in COMMANDS.items()}
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_sources()
        for name, run in runs.items():
            if re.search(arguments.only, name):
                (out / f"{name}.json").write_text(json.dumps(plain(run()), indent=1) + "\n")


if __name__ == "__main__":
    main()
