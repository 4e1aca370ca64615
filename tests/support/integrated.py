"""The true laws of one and two steps in one dimension, by enumerating the batches and integrating."""

import itertools
import math

import numpy as np
from scipy.optimize import brentq
from scipy.special import logsumexp


def batches(count, rate):
    """Every batch as a row of flags, and its chance."""
    flags = np.array(list(itertools.product([0, 1], repeat=count))).reshape(2**count, count)
    return flags, np.where(flags, rate, 1 - rate).prod(1).clip(1e-300)


def updates(gradients, rate, rule="sum"):
    """Each batch's update and chance. The last gradient is in every second batch."""
    flags, chances = batches(len(gradients), rate)
    return flags @ np.array(gradients) / (flags.sum(1).clip(1) if rule == "mean" else 1), chances


def log_density(points, means, chances, noise):
    exponents = -((points[..., None] - means) ** 2) / (2 * noise**2)
    return logsumexp(exponents, b=chances, axis=-1) - math.log(noise * math.sqrt(2 * math.pi))


def one_step_laws(gradients, added, rate, noise, rule="sum", points=4001):
    """The log masses of a fine grid, with the added gradient and without."""
    grid = np.linspace(-14 * noise - 12, 14 * noise + 12, points)
    sets = [*gradients, added], gradients
    return [log_density(grid, *updates(each, rate, rule), noise) + math.log(grid[1] - grid[0]) for each in sets]


def two_step_law(values, rate, noise, learning_rate, points=241):
    """The log masses of the two noised sums, and the weight after the first. A gradient is clip(weight - value)."""
    grid = np.linspace(-9 * noise - 7, 9 * noise + 7, points)
    flags, chances = batches(len(values), rate)
    weights = -learning_rate * grid
    first = log_density(grid, flags @ np.clip(-np.array(values), -1, 1), chances, noise)
    means = np.clip(weights[:, None] - np.array(values), -1, 1) @ flags.T
    second = log_density(grid[None], means[:, None], chances, noise)
    return first[:, None] + second + 2 * math.log(grid[1] - grid[0]), weights


def weights_after_one_step(values, rate, noise, learning_rate, count):
    """Evenly spaced quantiles, which stand for all runs as equally likely ones."""
    grid = np.linspace(-9 * noise - 3, 9 * noise + 3, 8001)
    masses = np.exp(log_density(grid, *updates(np.clip(-np.array(values), -1, 1), rate), noise))
    shares = (masses.cumsum() - masses / 2) / masses.sum()
    return -learning_rate * np.interp((np.arange(count) + 0.5) / count, shares, grid)


def renyi(first, second, order):
    return logsumexp(order * first + (1 - order) * second) / (order - 1)


def excess(first, second, epsilon):
    return (np.exp(first) * -np.expm1((epsilon + second - first).clip(max=0))).sum()


def true_epsilon(first, second, delta):
    return 0.0 if excess(first, second, 0) <= delta else brentq(lambda e: excess(first, second, e) - delta, 0, 100)


def rho(order, shifts, rate):
    """The sampled Gaussian's divergence at a whole order, by its binomial expansion."""
    k = np.arange(order + 1)
    chances = [math.comb(order, each) * (1 - rate) ** (order - each) * rate**each for each in range(order + 1)]
    return logsumexp(k * (k - 1) / 2 * np.square(shifts)[..., None], b=chances, axis=-1) / (order - 1)
