"""How often the quick utility check is right, on the runs that utility_sweep.py recorded in utility.csv.

python benchmarks/feasibility/utility.py
python benchmarks/feasibility/utility.py --set fitting
"""

import argparse
import csv
from collections import Counter
from pathlib import Path

from hushgrad.accounting import Plan
from hushgrad.feasibility import VERDICTS, assess

RECORDED = Path(__file__).with_name("utility.csv")
OUTCOMES = ("near chance", "under half way", "over half way", "within five points")


def recorded(name):
    runs = csv.DictReader(RECORDED.read_text().splitlines())
    words = ("set", "task", "optimizer")
    return [{k: v if k in words else float(v) for k, v in run.items()} for run in runs if run["set"] == name]


def append(path, row):
    """Add `row` to a CSV file, below a header if the file is new."""
    with path.open("a") as file:
        writer = csv.DictWriter(file, row, lineterminator="\n")
        if not file.tell():
            writer.writeheader()
        writer.writerow(row)


def progress(run):
    """The share of the way from chance to non-private accuracy that the run went."""
    return (run["accuracy"] - run["chance"]) / (run["ordinary"] - run["chance"])


def outcome(run):
    if round(run["ordinary"] - run["accuracy"], 3) <= 0.05:
        return "within five points"
    return "near chance" if progress(run) < 0.1 else "under half way" if progress(run) < 0.5 else "over half way"


def verdict(run):
    return assessment(run).verdict


def assessment(run):
    sizes = {name: int(run[name]) for name in ("size", "batch_size", "steps")}
    return assess(
        Plan(**sizes, noise_multiplier=run["multiplier"], delta=1e-5, adjacency="zero-out"),
        parameters=int(run["parameters"]),
        clip=run["clip"],
        learning_rate=run["learning_rate"],
        momentum=0.9 if run["optimizer"] == "momentum" else 0.0,
        adaptive_optimizer=run["optimizer"] == "adam",
        weight_scale=run["weight_scale"],
        decays=bool(run["decays"]),
    )


def table(runs):
    """In Markdown, as docs/planning.md shows it."""
    counts = Counter((outcome(run), verdict(run)) for run in runs)
    lines = ["| The run ended | Runs | Hopeless | Hopeless or doubtful |", "|---|---|---|---|"]
    for ending in OUTCOMES:
        hopeless, doubtful, plausible = (counts[ending, name] for name in VERDICTS)
        if total := hopeless + doubtful + plausible:
            cells = (f"{flagged} ({flagged / total:.1%})" for flagged in (hopeless, hopeless + doubtful))
            lines.append(f"| {ending.capitalize()} | {total} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--set", default="judging", help="the name that the sweep gave the runs")
    runs = recorded(parser.parse_args().set)
    for task in dict.fromkeys(run["task"] for run in runs):
        print(f"{task}\n{table(run for run in runs if run['task'] == task)}\n")
    print(f"All tasks\n{table(runs)}")


if __name__ == "__main__":
    main()
