"""Per-instance privacy of the built-in mlp on a folder of IDX files, such as Fashion-MNIST.

python benchmarks/speed/instances.py findings FOLDER    # the default analysis, read at its own order and at order 8
python benchmarks/speed/instances.py speed FOLDER       # norms against Opacus, and accounting for every record
"""

import copy
import sys
import time
import warnings
from dataclasses import replace

import numpy as np
import torch
from measuring import interleaved

from hushgrad.analysis.experiments.internals import seeded
from hushgrad.analysis.instances import output_specific
from hushgrad.analysis.instances.appendix import update_rules_section
from hushgrad.analysis.instances.levels import StepDivergences, to_levels
from hushgrad.analysis.instances.measurement import MeasuredTrainer, measure_runs
from hushgrad.analysis.instances.run import checked_p, design_for, results_of
from hushgrad.report.text import block_text
from hushgrad.tasks import Settings, open_task

SETTINGS = Settings(epsilon=10, insecure_seed=0)
RECORDS, PAPERS_ORDER = 500, 8.0


def findings(task):
    """What `hushgrad instances FOLDER --model mlp --epsilon 10` does, but that one set of runs serves two orders."""
    started = time.perf_counter()
    options = {"records": RECORDS, "runs": 10, "order": None, "every": 1, "refreshes": None, "forget": ()}
    with seeded(SETTINGS):
        trainer, design = design_for(task, SETTINGS, **options, compare=True)
        measurements = measure_runs(trainer, design, lambda what: print(what, file=sys.stderr))
    p = checked_p(None, design.plan.steps)
    result = results_of(trainer, design, measurements, p=p)
    result.page().to_html()
    print(f"The analysis and its report took {time.perf_counter() - started:.0f} s.")
    for each in (result, results_of(trainer, replace(design, order=PAPERS_ORDER), measurements, p=p)):
        print(f"\n{each}\n")
        for direction, leakage in each.leakage.items():
            print(f"Share of the last step, {direction}: {leakage.per_step[design.plan.steps]}")
        print(block_text(update_rules_section(each).blocks[0]))


def norms(task):
    """Seconds for the norms of 500 records, by the analysis and from Opacus's per-example gradients."""
    from opacus import GradSampleModule

    # A threshold that clips nothing lets the two be compared, and takes the same time as any other.
    run, meter = MeasuredTrainer(task, replace(SETTINGS, clip=1e3), SETTINGS.population(task), None).start(0)
    hooked, units = GradSampleModule(copy.deepcopy(run.model), loss_reduction="sum"), torch.arange(RECORDS)

    def by_opacus():
        hooked.zero_grad(set_to_none=True)
        task.loss(hooked, [field[units] for field in task.data]).sum().backward()
        return torch.stack([each.grad_sample.flatten(1).norm(dim=1) for each in hooked.parameters()]).norm(dim=0)

    np.testing.assert_allclose(1e3 * meter.sizes(units), by_opacus(), rtol=1e-3)
    arms = {"hushgrad": lambda: len(meter.levels(units)) / RECORDS, "opacus": lambda: len(by_opacus()) / RECORDS}
    return interleaved(arms, seconds=6)


def accounting(records=60_000, steps=1000):
    """Seconds from clipped norms to every record's epsilon, the table of costs included."""
    sizes = np.random.default_rng(0).random((steps, records), dtype=np.float32)
    started = time.perf_counter()
    levels, tilts = np.stack([to_levels(step) for step in sizes]), output_specific.TILTS
    sums = output_specific.path_sums(levels, np.arange(steps), steps, StepDivergences(0.034, 0.92, "add"), tilts + 1)
    output_specific.epsilons(sums.bound, tilts, 1e-6)
    return time.perf_counter() - started


def speed(task):
    ours, theirs = norms(task).values()
    print("| Measure | Result |\n|---|---|")
    print(f"| Norms of {RECORDS} records | {1e3 * ours:.1f} ms |")
    print(f"| The same from Opacus | {1e3 * theirs:.0f} ms, {theirs / ours:.0f} times as long |")
    print(f"| Accounting for 60,000 records over 1,000 steps | {accounting():.1f} s |")


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in ("findings", "speed"):
        sys.exit(__doc__)
    warnings.simplefilter("ignore")
    with open_task(sys.argv[2], model="mlp", classes=10) as opened:
        {"findings": findings, "speed": speed}[sys.argv[1]](opened)
