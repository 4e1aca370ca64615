"""Time `hushgrad.calibrate` beside Opacus's calibration, or measure the accountant's accuracy.

python benchmarks/speed/calibration.py
python benchmarks/speed/calibration.py --accuracy 200
python benchmarks/speed/calibration.py --accuracy 200 --extreme
"""

import argparse
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy import optimize, special

import hushgrad as hg

PLAN = {"sample_rate": 512 / 60_000, "steps": 2350}
DELTA = 1e-5

USUAL = {"sample_rate": (1e-3, 1), "noise_multiplier": (0.6, 20), "steps": (1, 2e4), "delta": (1e-8, 1e-4)}
EXTREME = {
    "sample_rate": (1e-6, 1),
    "noise_multiplier": (0.05, 1000),
    "steps": (1, 1e7),
    "delta": (1e-12, 1e-3),
}


def random_settings(count: int, ranges: dict[str, tuple[float, float]], seed: int) -> Iterator[dict[str, Any]]:
    """Arguments for `hushgrad.epsilon`, log-uniform in `ranges`, with each adjacency in turn."""
    generator = np.random.default_rng(seed)
    for index in range(count):
        drawn = {name: math.exp(generator.uniform(*np.log(span))) for name, span in ranges.items()}
        adjacency = ("add-remove", "zero-out", "replace")[index % 3]
        yield drawn | {"steps": round(drawn["steps"]), "adjacency": adjacency}


def peer_distribution(
    *,
    sample_rate: float,
    noise_multiplier: float,
    steps: int,
    adjacency: str,
    spacing: float,
    optimistic: bool = False,
) -> Any:
    """dp-accounting's privacy loss distribution. The optimistic one gives a lower bound on epsilon."""
    from dp_accounting import NeighboringRelation
    from dp_accounting.pld import privacy_loss_distribution

    relation = "REPLACE_ONE" if adjacency == "replace" else "ADD_OR_REMOVE_ONE"
    return privacy_loss_distribution.from_gaussian_mechanism(
        noise_multiplier,
        sampling_prob=sample_rate,
        value_discretization_interval=spacing,
        pessimistic_estimate=not optimistic,
        use_connect_dots=not optimistic,
        neighboring_relation=NeighboringRelation[relation],
    ).self_compose(steps)


def peer_epsilon(near: float, *, delta: float, **plan: Any) -> float:
    """dp-accounting's epsilon, on a grid that is fine for an answer close to `near`."""
    shift, rate = 1 / plan["noise_multiplier"], plan["sample_rate"]
    largest_loss = np.logaddexp(0, math.log(rate) + shift * (shift / 2 + 10))
    fine = min(near, math.sqrt(near)) / (400 * math.sqrt(plan["steps"]))
    spacing = max(fine, min(largest_loss, shift * (shift + 10)) / 50_000, near / 1e6)
    return float(peer_distribution(spacing=spacing, **plan).get_epsilon_for_delta(delta))


def inverted_epsilon(
    near: float, *, sample_rate: float, noise_multiplier: float, steps: int, delta: float, adjacency: str
) -> float | None:
    """The true epsilon with no grid of losses, or None where the integrals do not converge.

    With M the moment generating function of one step's loss, delta(epsilon) is the inverse Laplace transform
    of M(s)^steps / (s (s + 1)). Under add-remove this is the direction of removal, the costlier one.
    """
    shift = 1 / noise_multiplier
    # Leaving out the farthest outcomes lowers delta by a billionth, and keeps the moments finite in size.
    outcomes = np.linspace(-14, shift - special.ndtri(1e-9 * delta / steps), 2401)
    absent = math.log1p(-sample_rate) if sample_rate < 1 else -math.inf
    present = math.log(sample_rate) - shift**2 / 2
    log_ratio = np.logaddexp(absent, present + shift * outcomes)
    losses = log_ratio - (np.logaddexp(absent, present - shift * outcomes) if adjacency == "replace" else 0)
    log_p = special.log_softmax(log_ratio - outcomes**2 / 2)

    def saddle(log_tilt: float) -> float:
        tilt = math.exp(log_tilt)
        return steps * special.logsumexp(log_p + tilt * losses) - tilt * near - log_tilt - math.log1p(tilt)

    tilt = math.exp(optimize.minimize_scalar(saddle, bounds=(-14, 16), method="bounded").x)
    tilted = special.softmax(log_p + tilt * losses)
    mean = tilted @ losses
    deviation = math.sqrt(steps * (tilted @ (losses - mean) ** 2))
    frequencies = np.arange(600) * 2 * math.pi / (60 * deviation + 50 / tilt)
    waves = np.exp(1j * np.outer(frequencies, losses - mean))
    points = tilt + 1j * frequencies
    scale = steps * special.logsumexp(log_p + tilt * losses)

    def solve(stride: int, count: int) -> float:
        transform = waves[:count:stride, ::stride] @ tilted[::stride] / tilted[::stride].sum()
        terms = transform**steps / (points * (points + 1))[:count:stride] * stride * frequencies[1] / math.pi
        terms[0] /= 2

        def log_overshoot(epsilon: float) -> float:
            integral = (terms @ np.exp(1j * frequencies[:count:stride] * (steps * mean - epsilon))).real
            return math.log(integral / delta) + scale - tilt * epsilon

        reach = min(near / 2, deviation)
        return optimize.brentq(log_overshoot, near - reach, near + reach, xtol=1e-12 * near)

    try:
        fine, coarse = solve(1, 600), solve(2, 400)
    except ValueError:
        return None
    return fine if abs(fine - coarse) < 1e-7 * fine else None


def accuracy(count: int, ranges: dict[str, tuple[float, float]], seed: int) -> None:
    """Compare with the true epsilon where it can be had, and with dp-accounting where that is affordable."""
    gaps: dict[str, list[tuple[float, float, dict[str, Any]]]] = {"the truth": [], "dp-accounting": []}
    for settings in random_settings(count, ranges, seed):
        ours = hg.epsilon(**settings)
        if ours == 0:
            continue
        truth = inverted_epsilon(ours, **settings)
        if truth is not None:
            gaps["the truth"].append((ours, truth, settings))
        # dp-accounting's own round-off grows with the steps, and swamps a delta that is small beside it.
        trusted = settings["delta"] > 1e-14 * settings["steps"]
        if trusted and ours < 500 and (truth is None or ranges is USUAL):
            gaps["dp-accounting"].append((ours, peer_epsilon(ours, **settings), settings))

    measures: dict[str, Callable[[float, float], float]] = {
        "most above, as a share of max(0.01, 0.2%)": lambda a, b: (a - b) / max(0.01, 0.002 * b),
        "most above, relative": lambda a, b: (a - b) / max(b, 1e-3),
        "most below, relative": lambda a, b: (b - a) / max(a, 1e-3),
    }
    for reference, rows in gaps.items():
        print(f"Against {reference}: {len(rows)} of {count} settings")
        for name, measure in measures.items() if rows else ():
            ours, theirs, settings = max(rows, key=lambda row: measure(*row[:2]))
            print(f"  {name}: {measure(ours, theirs):.2e} ({ours:.7g} against {theirs:.7g})\n    {settings}")


def speed(repeats: int) -> None:
    from opacus.accountants.utils import get_noise_multiplier

    warnings.filterwarnings("ignore", module="opacus")
    print(f"rate 512/60000, {PLAN['steps']} steps, delta {DELTA}; median of {repeats}")
    print(f"{'epsilon':>7}  {'calibrator':<12} {'ms':>9} {'/ ours':>7} {'multiplier':>11}")
    for target in (1, 3, 8):
        opacus = partial(get_noise_multiplier, target_epsilon=target, target_delta=DELTA, **PLAN)
        calibrators = {
            "hushgrad": partial(hg.calibrate, epsilon=target, delta=DELTA, **PLAN),
            "opacus prv": partial(opacus, accountant="prv"),
            "opacus rdp": partial(opacus, accountant="rdp"),
        }
        seconds: dict[str, list[float]] = {name: [] for name in calibrators}
        multipliers = {}
        for _ in range(repeats):
            for name, calibrator in calibrators.items():
                start = time.perf_counter()
                multipliers[name] = calibrator()
                seconds[name].append(time.perf_counter() - start)
        medians = {name: statistics.median(times) for name, times in seconds.items()}
        for name, median in medians.items():
            ratio = median / medians["hushgrad"]
            print(f"{target:>7}  {name:<12} {1000 * median:>9.1f} {ratio:>7.1f} {multipliers[name]:>11.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3, help="timings of each calibrator")
    parser.add_argument("--accuracy", type=int, metavar="N", help="compare epsilon on N random settings")
    parser.add_argument("--extreme", action="store_true", help="draw those settings from far wider ranges")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.accuracy:
        accuracy(arguments.accuracy, EXTREME if arguments.extreme else USUAL, arguments.seed)
    else:
        speed(arguments.repeats)


if __name__ == "__main__":
    main()
