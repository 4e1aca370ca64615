"""The coverage and width of the private AUC's interval, and the coverage of the private calibration table.

python benchmarks/accuracy/auc_intervals.py [SCORES.csv ...]    # each with the columns log_odds and label

Each population's true AUC is known. A trial samples units from it, and adds the noise of an evaluation with the loss.
"""

import sys

import numpy as np
from scipy.special import expit

from hushgrad.accounting import calibrate
from hushgrad.evaluation import score_histogram
from hushgrad.evaluation.exact import auc
from hushgrad.evaluation.score_histogram import ScoreHistogram, auc_bin_count

POPULATION = 400_000
HISTOGRAM_SHARE = 0.85
SETTINGS = [(500, 1.0), (2300, 0.5), (2300, 8.0), (50_000, 1.0)]


def populations(draws):
    """Yield a name, log odds and labels for ordinary models, and for some that bins suit badly."""

    def normal(prevalence, gap):
        labels = draws.random(POPULATION) < prevalence
        evidence = gap * (draws.normal(size=POPULATION) + gap * (labels - 0.5))
        return evidence + np.log(prevalence / (1 - prevalence)), labels

    usual, labels = normal(0.25, 1.35)
    yield "calibrated, 25% positive", usual, labels
    yield "calibrated, balanced", *normal(0.5, 1.35)
    yield "calibrated, 5% positive", *normal(0.05, 1.35)
    yield "nearly perfect", *normal(0.3, 3.5)
    yield "learned nothing", draws.normal(size=POPULATION), labels
    yield "10 times too sure", 10 * usual, labels
    yield "10 times too timid", usual / 10, labels
    yield "100 times too timid", usual / 100 - 0.5, labels
    yield "whole-number scores", usual.round(), labels
    yield "positives spread widely", np.where(labels, 3 * draws.normal(size=POPULATION) + 2, usual), labels
    yield "five narrow clusters", 1.1 * draws.integers(-2, 3, POPULATION) + 0.3 + usual / 200, labels


def trials(log_odds, labels, size, epsilon, draws, count):
    """Return the interval's coverage and mean width, and the calibration table's coverage."""
    noise_multiplier = calibrate(epsilon=epsilon, delta=1e-5, sample_rate=1, steps=1)
    noise_std = noise_multiplier / np.sqrt(HISTOGRAM_SHARE)
    bins = auc_bin_count(size, noise_multiplier)
    cells = labels * bins + np.searchsorted(score_histogram._edges(bins)[1:-1], log_odds)
    frequencies = np.bincount(cells, minlength=2 * bins) / len(cells)
    truth = auc(log_odds, labels)
    ordered = np.sort(expit(log_odds))
    positives_below = np.append(0, labels[np.argsort(log_odds)].cumsum())
    intervals = []
    bands_covered = []
    for _ in range(count):
        total = draws.multinomial(size, frequencies).reshape(2, bins) @ score_histogram._encodings(bins)
        histogram = ScoreHistogram.decoded(total + draws.normal(0, noise_std, total.shape), noise_std)
        intervals.append(histogram.auc()[1:])
        for band in histogram.calibration(0.5):
            start, end = np.searchsorted(ordered, [band.low or -1, band.high], side="right")
            rate = (positives_below[end] - positives_below[start]) / max(end - start, 1)
            bands_covered.append(band.observed.low <= rate <= band.observed.high)
    low, high = np.array(intervals).T
    bands = f"{np.mean(bands_covered):.0%}" if bands_covered else "-"
    return f"{np.mean((low <= truth) & (truth <= high)):.1%}, {np.mean(high - low):.3f}, {bands}"


def main(files, count=1000):
    draws = np.random.default_rng(0)
    tables = ((file, np.loadtxt(file, delimiter=",", skiprows=1)) for file in files)
    given = [(file, table[:, 0], table[:, 1] > 0) for file, table in tables]
    print("Each cell: the AUC's coverage, its interval's width, and the calibration table's coverage.\n")
    print("| Scores | AUC |" + "".join(f" {size:,} units, epsilon {epsilon:g} |" for size, epsilon in SETTINGS))
    print("|---|---|" + "---|" * len(SETTINGS))
    for name, log_odds, labels in given or populations(draws):
        cells = [trials(log_odds, labels, size, epsilon, draws, count) for size, epsilon in SETTINGS]
        print(f"| {name} | {auc(log_odds, labels):.3f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
