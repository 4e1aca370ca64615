"""How often the audit raises a false alarm, which checks each planted fault fails, and a default audit of Adult."""

import sys
import time
from collections import Counter

import numpy as np
import pytest
from audit_faults import CENTRAL, CLIENTS, FAULTS, sampling_twice_as_often, small_task

from hushgrad.analysis.audit import audit
from hushgrad.tasks import open_task

SOUND = {
    "12 sampled steps": CENTRAL,
    "one step on all the data": {"epsilon": 2, "steps": 1, "batch_size": 200},
    "adaptive, diagnostics, fixed size": CENTRAL | {"clipping": "adaptive", "diagnostics": True, "sampling": "fixed"},
    "clients": CLIENTS | {"canaries": 200},
}


def audits(settings, seeds):
    return [audit(small_task(), quick=True, progress=False, insecure_seed=seed, **settings) for seed in range(seeds)]


def show(name, results):
    bounds = [result.epsilon_lower_bound for result in results]
    failed = Counter(check for result in results for check in result.failed)
    print(
        f"{name}: {len(results)} audits, claim {results[0].epsilon_claimed:.2f}, lower bound {np.median(bounds):.2f} "
        f"(largest {max(bounds):.2f}), failed {dict(failed)}",
        flush=True,
    )


def main(seeds=100):
    for name, settings in SOUND.items():
        show(name, audits(settings, seeds // 2 if "clients" in settings else seeds))
    for fault in (*FAULTS, sampling_twice_as_often):
        with pytest.MonkeyPatch.context() as patch:
            fault(patch)
            show(fault.__name__, audits(CENTRAL, max(1, seeds // 10)))
    with open_task("example:adult") as task:
        started = time.process_time()
        print(audit(task, epsilon=3, insecure_seed=0, progress=False))
        print(f"{time.process_time() - started:.0f} s of processor time")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
