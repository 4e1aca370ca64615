"""Time a whole private step beside an ordinary step and Opacus's fastest mode, interleaved.

A Poisson batch varies in size, so every time is scaled to the expected batch size.
"""

import argparse
import logging
import time
import warnings

import arms
import cases
from measuring import interleaved

BATCHES_OF_DATA = 20
# Opacus's other modes hold every example's gradient, and are left out where that would not fit.
MOST_PER_EXAMPLE_BYTES = 8 << 30


def fastest_opacus(model, data, batch_size):
    found = []
    per_example = batch_size * sum(p.nbytes for p in model.parameters() if p.requires_grad)
    for mode in arms.OPACUS_MODES if per_example <= MOST_PER_EXAMPLE_BYTES else ["ghost"]:
        try:
            step = arms.opacus(model, data, batch_size, mode)
            step()
            found.append((interleaved({mode: step}, seconds=1, least_rounds=2)[mode], mode))
        except Exception as error:
            logging.info("Opacus %s does not run: %s", mode, error)
    return min(found)[1] if found else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=24, help="time to spend on each case")
    parser.add_argument("--no-opacus", action="store_true")
    options, chosen = cases.choose(parser)
    warnings.filterwarnings("ignore", category=UserWarning, module="opacus|torch|arms")
    print("| Case | Batch | Ordinary step | Hushgrad | Opacus | Hushgrad's speed-up |\n|---|---|---|---|---|---|")
    for name, case in chosen.items():
        model, data = cases.prepared(case, BATCHES_OF_DATA * case.batch_size, options.device)
        setup = model, data, case.batch_size
        steps = {"ordinary": arms.ordinary(*setup), "hushgrad": arms.hushgrad(*setup)}
        if mode := not options.no_opacus and fastest_opacus(*setup):
            steps["opacus"] = arms.opacus(*setup, mode)
        for step in steps.values():
            warm = time.perf_counter() + 1
            while step() >= 0 and time.perf_counter() < warm:
                pass
        times = interleaved(steps, options.seconds)
        ordinary, ours = times["ordinary"], times["hushgrad"]
        peer = f"{times['opacus'] / ordinary:.2f} ({mode}) | {times['opacus'] / ours:.1f}" if mode else "not run | "
        milliseconds = 1000 * ordinary * case.batch_size
        print(f"| {name} | {case.batch_size} | {milliseconds:.4g} ms | {ours / ordinary:.2f} | {peer} |", flush=True)


if __name__ == "__main__":
    main()
