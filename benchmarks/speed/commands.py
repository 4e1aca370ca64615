"""Wall time and peak memory of every command and Python entry point, start-up included, at one size and ten times it.

python benchmarks/speed/commands.py [--rows 10000 100000] [--only train predict]

The table is the synthetic one of tables.py: 30 columns, with three rows to a person.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TABLE = "t.csv --target label --unit person --epsilon 3"
FEDERATION = "t.csv --unit person --schema schema.json --epsilon 3 --protect record --clients 5"
SCHEMA = """{"target": "label", "classes": ["false", "true"], "other_columns": "ignore",
"columns": [{"name": "n0", "knots": [0, 0.5, 1, 2, 8]}, {"name": "c0", "categories": ["kind 1", "kind 2"]}]}"""
FRAME = "import polars as pl, hushgrad as hg; t = pl.read_csv('t.csv'); "
COMMANDS = {
    "--help": "-m hushgrad --help",
    "calibrate": "-m hushgrad calibrate --epsilon 3 --dataset-size {rows} --batch-size 512 --epochs 30",
    "plan": f"-m hushgrad plan {TABLE}",
    "train": f"-m hushgrad train {TABLE}",
    "epsilon": "-m hushgrad epsilon run",
    "ledger": "-m hushgrad ledger people.json --epsilon 4 --delta 1e-6",
    "predict": "-m hushgrad predict run t.csv --out predictions.csv",
    "evaluate": "-m hushgrad evaluate run t.csv --unit person --epsilon 1",
    "federate": f"-m hushgrad federate {FEDERATION} --out federated",
    "tune": f"-m hushgrad tune {TABLE} --out tuned --insecure-seed 1",
    "audit": f"-m hushgrad audit {TABLE}",
    "instances": f"-m hushgrad instances {TABLE}",
    "study": f"-m hushgrad study {TABLE}",
    "hg.train": f"""-c "{FRAME} hg.train(hg.open_table(t, target='label', unit='person'), 'own', epsilon=3)" """,
    "hg.load": f"""-c "{FRAME} hg.load('run').predict(t)" """,
    "PrivateClassifier": f"""-c "{FRAME} from hushgrad.sklearn import PrivateClassifier; """
    """PrivateClassifier(epsilon=3).fit(t.drop('label'), t['label'], units='person')" """,
}


def cost(words, folder):
    start = time.perf_counter()
    with tempfile.TemporaryFile() as said:
        run = subprocess.Popen([sys.executable, *shlex.split(words)], cwd=folder, stdout=said, stderr=said)
        _, status, usage = os.wait4(run.pid, 0)
        if status:
            said.seek(0)
            sys.exit(said.read().decode())
    return f"{time.perf_counter() - start:.1f} s | {usage.ru_maxrss / 1e3:,.0f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=COMMANDS, help="some need train before them")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folders = {rows: Path(scratch, str(rows)) for rows in options.rows}
        for rows, folder in folders.items():
            folder.mkdir()
            (folder / "schema.json").write_text(SCHEMA)
            # In a process of its own, since a child's peak memory starts at its parent's.
            write = f"import pathlib, tables; tables.write_large(pathlib.Path({str(folder / 't.csv')!r}), {rows})"
            subprocess.run([sys.executable, "-c", write], cwd=Path(__file__).parents[1] / "accuracy", check=True)
        print(f"| | {' | '.join(f'{rows:,} rows | Memory' for rows in folders)} |\n|---|{'---|---|' * len(folders)}")
        for name in options.only:
            costs = [cost(COMMANDS[name].format(rows=rows), folder) for rows, folder in folders.items()]
            print(f"| `{name}` | {' | '.join(costs)} |", flush=True)


if __name__ == "__main__":
    main()
