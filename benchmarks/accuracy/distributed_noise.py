"""Test accuracy under distributed trust at epsilon 3, beside the trust models that it lies between.

python benchmarks/accuracy/distributed_noise.py FOLDER record|client [CASE ...]
"""

import argparse
import time
import warnings

import hushgrad as hg
from hushgrad.tasks import open_task
from hushgrad.tasks.evaluation import evaluate
from hushgrad.tasks.federation import FederatedSettings, prepare

DELTA = 1e-5
SILOS = {"protect": "record", "clients": 10, "epsilon": 3}
CLIENTS = {"protect": "client", "clients": 3000}
# With these rounds and cohorts, each client has one turn.
ONCE = {**CLIENTS, "rounds": 30, "cohort_size": 100}
UNAMPLIFIED = hg.calibrate(epsilon=3, delta=DELTA, sample_rate=1, steps=1)
CASES = {
    "record": {
        "distributed": {**SILOS, "trust": "distributed"},
        "local": {**SILOS, "trust": "local"},
    },
    "client": {
        "distributed": {**CLIENTS, "trust": "distributed", "epsilon": 3},
        # What `hushgrad plan` advises for that run. It takes five times as long.
        "advised": {**CLIENTS, "trust": "distributed", "epsilon": 3, "traffic": 150},
        "once": {**ONCE, "trust": "distributed", "epsilon": 3},
        "unamplified": {**ONCE, "trust": "central", "noise_multiplier": UNAMPLIFIED},
        "local": {**ONCE, "trust": "local", "epsilon": 3},
        "amplified": {**CLIENTS, "trust": "central", "epsilon": 3},
    },
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="Fashion-MNIST's IDX files")
    parser.add_argument("level", choices=CASES)
    parser.add_argument("cases", nargs="*", help="by default, all of that level")
    options = parser.parse_args()
    warnings.simplefilter("ignore", hg.UtilityWarning)
    with open_task(options.folder, model="mlp", classes=10) as task:
        for name in options.cases or CASES[options.level]:
            start = time.process_time()
            run = prepare(task, FederatedSettings(**CASES[options.level][name], delta=DELTA))
            run.training.fit(progress=False)
            accuracy, seconds = evaluate(task, run.model)["accuracy"], time.process_time() - start
            terms = run.terms
            schedule = f"{terms.rounds} rounds of {terms.cohort_size}, multiplier {terms.noise_multiplier:.3f}"
            print(f"{name}: {accuracy:.2%}, {schedule}, {seconds:.0f} CPU s", flush=True)


if __name__ == "__main__":
    main()
