"""A small task to audit, and faults to plant in the real code."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import hushgrad as hg
from hushgrad.gradients.bounds import Bound
from hushgrad.mechanism import GradientMechanism, sampling
from hushgrad.mechanism.correlated_noise import CorrelatedNoise
from hushgrad.mechanism.noise import GaussianNoise
from hushgrad.randomness import Keystream, Normals

CENTRAL = {"epsilon": 2, "steps": 12, "batch_size": 100}
CLIENTS = {"epsilon": 2, "rounds": 6, "clients": 40, "cohort_size": 30, "protect": "client"}


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def small_task(model=None, **more):
    x = torch.randn(400, 8, generator=torch.Generator().manual_seed(0))
    y = x[:, :3].argmax(1)
    return hg.Task(
        model or (lambda: nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))),
        more.pop("optimizer", lambda parameters: torch.optim.SGD(parameters, lr=0.3)),
        (x[:200], y[:200]),
        loss,
        (x[200:], y[200:]),
        **more,
    )


def no_clipping(patch):
    patch.setattr(Bound, "scales", lambda self, norms: torch.ones_like(norms))


def clipping_the_batch(patch):
    no_clipping(patch)
    release = GradientMechanism.add_noise

    def clipped_whole(self, total, *group):
        total.flat.mul_((self.clip.sensitivity / total.flat.norm()).clamp_max(1))
        return release(self, total, *group)

    patch.setattr(GradientMechanism, "add_noise", clipped_whole)


def noise_over_batch_size(patch):
    add_to = GaussianNoise.add_to

    def too_little(self, total, *, divisor=1, sensitivity):
        add_to(self, total, divisor=divisor, sensitivity=sensitivity / divisor)

    patch.setattr(GaussianNoise, "add_to", too_little)


def repeated_noise(patch):
    add_to = GaussianNoise.add_to

    def from_the_start(self, total, **options):
        self._draws = Normals(Keystream(1), self._sensitivity * self._multiplier / self._grid)
        add_to(self, total, **options)

    patch.setattr(GaussianNoise, "add_to", from_the_start)


def sampling_twice_as_often(patch):
    draw = sampling.bernoulli_indices
    patch.setattr(sampling, "bernoulli_indices", lambda stream, size, rate: draw(stream, size, min(1, 2 * rate)))


def reshuffling_every_epoch(patch):
    """Under correlated noise, units take new places in each round of the pattern, as with an ordinary loader."""
    units = sampling.Places.units
    random = np.random.default_rng(0)

    def reshuffled(self, start, stop):
        if start == 0 < stop:
            random.shuffle(self._units)
        return units(self, start, stop)

    patch.setattr(sampling.Places, "units", reshuffled)


def uncorrelated_by_restarts(patch):
    """Correlated noise forgets its past at every step, so it is not the noise that is stated."""
    add_to_step = CorrelatedNoise.add_to_step
    patch.setattr(CorrelatedNoise, "add_to_step", lambda self, _, *parts, **more: add_to_step(self, 0, *parts, **more))


# Each with the check that must expose it.
FAULTS = {
    no_clipping: "sensitivity",
    clipping_the_batch: "sensitivity",
    noise_over_batch_size: "noise variance",
    repeated_noise: "noise correlation",
}
