"""Time a step with units, policies or diagnostics beside a step with flat clipping, on the very same examples."""

import argparse
import warnings

import arms
import cases
import numpy as np
from measuring import interleaved

import hushgrad as hg


def variants(count):
    """Each arm's settings. Uneven users have a geometric number of examples, with mean 6."""
    uneven = np.arange(count).repeat(np.random.default_rng(0).geometric(1 / 6, count))[:count]
    return {
        "flat": {},
        "Users of 4": {"units": np.arange(count) // 4},
        "Uneven users": {"units": uneven},
        "Per-layer": {"clip": hg.PerLayerClip()},
        "Adaptive": {"clip": hg.AdaptiveClip()},
        "Automatic": {"clip": hg.AutomaticClip()},
        "Diagnostics": {"diagnostics": True},
    }


def whole_batch(model, data, settings):
    size = len(np.unique(settings["units"])) if "units" in settings else len(data[0])
    step = arms.hushgrad(model, data, size, noise_multiplier=0.01, **settings)
    # Diagnostics probe one step in four.
    return lambda: sum(bool(step()) for _ in range(4 if "diagnostics" in settings else 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="time to spend on each case")
    options, chosen = cases.choose(parser)
    warnings.simplefilter("ignore", hg.UtilityWarning)
    names = list(variants(1))[1:]
    print(f"| Case | Flat step | {' | '.join(names)} |\n|---|---|{'---|' * len(names)}")
    for name, case in chosen.items():
        model, data = cases.prepared(case, case.batch_size, options.device)
        steps = {arm: whole_batch(model, data, settings) for arm, settings in variants(case.batch_size).items()}
        for step in steps.values():
            step()
        times = interleaved(steps, options.seconds)
        ratios = " | ".join(f"{times[arm] / times['flat']:.2f}" for arm in names)
        print(f"| {name} | {1000 * times['flat']:.3g} ms | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
