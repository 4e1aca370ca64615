"""Guarantees to spend, for tests of accounting that need no training."""

import itertools

from hushgrad.accounting import ClippedSum, Event, Federation, Gaussian, Guarantee, Laplace, Poisson, Site, calibrate

_RUNS = itertools.count(1)


def event(rate, multiplier, steps, sampler=Poisson):
    query = ClippedSum(contribution="gradient", bound=1, bound_choice="fixed", normalisation="none")
    noise = Gaussian(noise_multiplier=multiplier)
    return Event(purpose="training", query=query, sampling=sampler(rate=rate), noise=noise, steps=steps)


def guarantee(*events, **changes):
    """A guarantee with a run id of its own."""
    terms = {"delta": 1e-6, "unit": "patient", "adjacency": "zero-out", "dataset_size": 50_000}
    terms |= {"trust": "the trainer", "initial_weights": "random", "run_id": f"{next(_RUNS):032x}"}
    return Guarantee(events=events, **terms | changes)


def run_at(epsilon, delta=1e-6, rate=0.03, steps=600, **changes):
    adjacency = changes.get("adjacency", "zero-out")
    multiplier = calibrate(epsilon=epsilon, delta=delta, sample_rate=rate, steps=steps, adjacency=adjacency)
    return guarantee(event(rate, multiplier, steps), delta=delta, **changes)


def laplace(multiplier, steps):
    query = ClippedSum(contribution="update", bound=1, bound_choice="fixed", normalisation="none", norm="l1")
    noise = Laplace(noise_multiplier=multiplier)
    return Event(purpose="training", query=query, sampling=Poisson(rate=1), noise=noise, steps=steps)


def silos(*events, sites_per_person=1, count=1, **changes):
    """The guarantee of a federation under local trust, with a site for each event."""
    sites = [Site(name=f"silo {n}", size=1000 + n, events=(each,), count=count) for n, each in enumerate(events)]
    federation = Federation(trust="local", rounds=50, sites=sites, sites_per_person=sites_per_person)
    return guarantee(events[0], federation=federation, **changes)


def words(statement):
    return " ".join(str(statement).split())
