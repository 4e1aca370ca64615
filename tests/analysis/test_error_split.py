import itertools
import json
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn

import hushgrad as hg
from hushgrad.analysis.study.reversal import reversal

REVERSAL = {"gradients": [1, -10], "weights": [0.9, 0.1], "batch_size": 32, "noise_multiplier": 1}
GRADIENTS = np.random.default_rng(0).normal(size=(5, 3)) * [[0.1], [0.5], [1], [3], [0]]


def clipped(vector, clip):
    return vector * min(1, clip / (math.hypot(*vector) or 1))


def test_the_reversal_has_its_known_errors():
    split = hg.split_error(**REVERSAL, clip=[1, 5, 10])
    assert [e.total for e in split.errors] == pytest.approx([0.8222265625, 0.3756640625, 0.43796875], abs=1e-14)
    assert split.reversed_at == [1, 5]
    assert split.best.clip == 5
    assert split.true_mean == pytest.approx([-0.1])


@pytest.mark.parametrize("clip", [0.01, 0.5, 1, 1.5, 5, 9, 9.5, 10, 40])
def test_the_reversal_agrees_with_the_second_moment_summed_over_every_batch(clip):
    c, p = Fraction(str(clip)), Fraction(9, 10)
    means = [(k * min(1, c) - (32 - k) * min(10, c)) / Fraction(32) for k in range(33)]
    chances = [math.comb(32, k) * p**k * (1 - p) ** (32 - k) for k in range(33)]
    first, second = (sum(chance * mean**power for chance, mean in zip(chances, means, strict=True)) for power in (1, 2))
    truth = Fraction(-1, 10)
    split = hg.split_error(**REVERSAL, clip=clip)
    assert split.best.total == pytest.approx(float(second + (c / 32) ** 2 - 2 * truth * first + truth**2), abs=1e-13)
    assert split.clipped_means.item() == pytest.approx(0.8 * clip if clip <= 1 else max(0.9 - 0.1 * clip, -0.1))
    assert split.cosines[0] == (None if clip == 9 else pytest.approx(-1 if clip < 9 else 1))


def every_batch(sampling, size, batch_size):
    if sampling == "poisson":
        q = batch_size / size
        return [
            (q**k * (1 - q) ** (size - k), b) for k in range(size + 1) for b in itertools.combinations(range(size), k)
        ]
    draws = itertools.product(range(size), repeat=batch_size)
    batches = [batch for batch in draws if sampling == "independent" or len(set(batch)) == batch_size]
    return [(1 / len(batches), batch) for batch in batches]


@pytest.mark.parametrize("sampling", ["independent", "poisson", "fixed"])
@pytest.mark.parametrize("batch_size", [1, 3, 5])
def test_each_sampler_agrees_with_enumeration(sampling, batch_size):
    rows = np.array([clipped(row, 0.7) for row in GRADIENTS])
    outcomes = [(p, rows[list(batch)].sum(0) / batch_size) for p, batch in every_batch(sampling, 5, batch_size)]
    mean = sum(p * value for p, value in outcomes)
    error = hg.split_error(GRADIENTS, clip=0.7, batch_size=batch_size, noise_multiplier=2, sampling=sampling).best
    assert error.variance == pytest.approx(sum(p * np.square(value - mean).sum() for p, value in outcomes), abs=1e-12)
    noiseless = sum(p * np.square(value - GRADIENTS.mean(0)).sum() for p, value in outcomes)
    assert error.total == pytest.approx(noiseless + 3 * (2 * 0.7 / batch_size) ** 2)


@pytest.mark.parametrize("sampling", ["independent", "poisson", "fixed"])
def test_weights_stand_for_repeated_rows(sampling):
    counts, settings = [3, 0, 1, 2, 4], {"batch_size": 4, "noise_multiplier": 1, "sampling": sampling, "clip": [0.3, 2]}
    weighted = hg.split_error(torch.tensor(GRADIENTS), counts, dataset_size=10, **settings)
    repeated = hg.split_error(GRADIENTS.repeat(counts, 0), **settings)
    for one, other in zip(weighted.errors, repeated.errors, strict=True):
        assert vars(one) == pytest.approx(vars(other))


@pytest.mark.parametrize("gradients", [GRADIENTS, np.zeros((3, 2, 2))])
def test_the_default_thresholds_end_without_bias_and_make_a_report(gradients):
    split = hg.split_error(gradients, batch_size=2, noise_multiplier=0)
    assert split.errors[-1].squared_bias == pytest.approx(0)
    assert json.loads(json.dumps(split.to_dict(), allow_nan=False))["best_clip"] == split.best.clip
    assert str(split).startswith("INTERNAL")
    assert "<svg" in split.page().to_html()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gradients": [1, math.nan]}, "finite"),
        ({"gradients": [[1], [1, 2]]}, "one shape"),
        ({"gradients": []}, "real numbers"),
        ({"gradients": ["a", "b"]}, "real numbers"),
        ({"weights": [1, -1]}, "none below 0"),
        ({"weights": [1]}, "one for each"),
        ({"clip": []}, "empty"),
        ({"clip": [1, 0]}, "above 0"),
        ({"sampling": "shuffled"}, "one of"),
        ({"sampling": "poisson"}, "dataset_size"),
        ({"sampling": "fixed", "dataset_size": 10}, "at most the size"),
        ({"noise_multiplier": -1}, "noise_multiplier"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(hg.HushgradError, match=message):
        hg.split_error(**REVERSAL | change)


@pytest.mark.parametrize("batch_size", [10, 70, 10_000])
def test_the_engine_reverses_a_batch_of_any_size(batch_size):
    batch = torch.tensor([[1.0]] * 9 + [[-10.0]]).repeat(batch_size // 10, 1)
    for clip, mean in [(1, 0.8), (5, 0.4), (9, 0), (10, -0.1)]:
        engine = hg.ClippedGradient(nn.Linear(1, 1, bias=False), lambda model, x: model(x)[:, 0], clip=clip)
        assert engine(batch).flat.item() / batch_size == pytest.approx(mean, abs=1e-5)


def test_private_training_goes_uphill_at_every_batch_size():
    shown = reversal()
    assert shown.engine_means == pytest.approx(shown.split.clipped_means[:, 0], abs=1e-6)
    for mean in shown.trained.values():
        assert mean.low > 0
        assert abs(mean.value - 0.8) < mean.high - mean.low
    assert all(total in str(shown) for total in ("0.8222265625", "0.3756640625", "0.43796875"))
