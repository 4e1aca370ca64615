"""Time a step with correlated noise beside one with independent noise, and count the copies of the weights it keeps.

python benchmarks/speed/correlated_step.py --seconds 10 mlp mlp-batch-16 cnn transformer

The noise is the costliest that a run can have: three buffers.
"""

import argparse
import warnings
from unittest.mock import patch

import arms
import cases
from measuring import interleaved, peak_bytes

import hushgrad as hg
from hushgrad.accounting import correlation_design
from hushgrad.accounting.correlation import MAX_CORRELATED_STEPS, BufferedToeplitz, Correlation

THREE_BUFFERS = BufferedToeplitz(noise_multiplier=1, weights=(0.05, 0.15, 0.3), decays=(0.999, 0.95, 0.5))


def stepper(model, data, noise):
    """Every step takes all the examples, so that both arms do the same work apart from the noise."""
    with patch.object(
        correlation_design, "best_for", lambda turns, _: Correlation(matrix=THREE_BUFFERS, pattern=turns)
    ):
        step = arms.hushgrad(model, data, len(data[0]), noise_multiplier=0.01, steps=MAX_CORRELATED_STEPS, noise=noise)
    return lambda: bool(step())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=15, help="time to spend on each case")
    options, chosen = cases.choose(parser)
    warnings.simplefilter("ignore", hg.UtilityWarning)
    print("| Case | Independent step | Correlated, times that | Extra copies of the weights |\n|---|---|---|---|")
    for name, case in chosen.items():
        model, data = cases.prepared(case, case.batch_size, options.device)
        steps = {noise: stepper(model, data, noise) for noise in ("gaussian", "correlated")}
        peaks = {noise: peak_bytes(lambda step=step: (step(), step()), options.device) for noise, step in steps.items()}
        weights = sum(4 * parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        copies = (peaks["correlated"] - peaks["gaussian"]) / weights
        times = interleaved(steps, options.seconds)
        ratio = times["correlated"] / times["gaussian"]
        print(f"| {name} | {1000 * times['gaussian']:.3g} ms | {ratio:.2f} | {copies:.1f} |", flush=True)


if __name__ == "__main__":
    main()
