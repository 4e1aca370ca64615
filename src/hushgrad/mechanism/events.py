"""The accounting events of the mechanisms, as pure functions of a plan. A guarantee needs no live mechanism.

A ledger recognises a run by its events, their prose included, so the sentences here are a stored format.
"""

from dataclasses import replace

from hushgrad.accounting import ClippedSum, Event, Gaussian, Laplace, Plan, Poisson
from hushgrad.data import Units
from hushgrad.errors import SettingError
from hushgrad.gradients.bounds import ClipPolicy
from hushgrad.mechanism.assumptions import Provenance
from hushgrad.mechanism.clipping import AdaptiveClip, QuantileEstimator
from hushgrad.mechanism.diagnostics import Diagnostics
from hushgrad.mechanism.loss import NoisedLoss
from hushgrad.mechanism.sampling import sampler_for


def gradient_query(plan: Plan, clip: float, provenance: Provenance, units: Units | None, views: int = 1) -> ClippedSum:
    """Return the sum of a batch's clipped gradients, in the words of a guarantee. Of `units`, the ids are not read."""
    contribution = "each example's gradient"
    if views > 1:
        contribution += f" (the mean over {views} views of it)"
    if units is not None:
        drawn = "all its examples" if units.cap is None else f"at most {units.cap} of its examples (drawn afresh)"
        contribution = f"for each unit, the {units.combine} over {drawn} of {contribution}"
    return ClippedSum(
        contribution=f"{contribution}, over all trained parameters together",
        bound=clip,
        bound_choice=provenance.threshold_choice,
        normalisation=(
            "each example's loss is taken alone and unscaled; "
            f"the noised sum is divided by the {sampler_for(plan.sampler).divisor_name}, {plan.batch_size}"
        ),
    )


def check_noise_suits(plan: Plan, policy: ClipPolicy, diagnostics: Diagnostics | NoisedLoss | None) -> None:
    """Refuse what cannot go with the correlated noise of `plan`, if it has any."""
    if plan.correlation is not None and isinstance(policy, AdaptiveClip):
        raise SettingError(
            "noise 'correlated' cannot go with adaptive clipping: a step cannot take back noise that was scaled to "
            "another clipping norm. Use a fixed norm or automatic clipping, or leave noise out."
        )
    if plan.correlation is not None and isinstance(diagnostics, Diagnostics):
        raise SettingError(
            "noise 'correlated' cannot go with diagnostics: they compare each gradient with the one before, whose "
            "noise it would share. Leave out one of them."
        )


def training_event(
    policy: ClipPolicy, plan: Plan, query: ClippedSum, diagnostics: Diagnostics | NoisedLoss | None = None
) -> Event:
    """Return what the steps of `plan` release: `query`, clipped by `policy`, with any auxiliary queries."""
    check_noise_suits(plan, policy, diagnostics)
    auxiliary = []
    if isinstance(policy, AdaptiveClip):
        query = replace(query, bound_choice=f"adaptive, from a first value that was {query.bound_choice}")
        fraction = QuantileEstimator(policy, plan).fraction
        auxiliary.append(f"a count of the norms within the threshold takes {fraction:.3g} of each step")
    if diagnostics is not None:
        auxiliary.append(diagnostics.query(plan).describe())
    if auxiliary:
        auxiliary.append(
            "these are noised with the gradient, as one mechanism on the same batch. Shares are of "
            "1 / multiplier^2, so the gradient's own noise is larger than stated below, by 1 / sqrt(1 - shares)"
        )
        if plan.correlation is not None:
            auxiliary.append("only the gradient's noise is correlated; theirs is independent from step to step")
    return Event(
        purpose="training",
        query=replace(query, bound=policy.sensitivity, details=(*policy.details(), *auxiliary)),
        sampling=plan.sampler,
        noise=plan.noise,
        steps=plan.steps,
    )


def update_event(
    plan: Plan, policy: ClipPolicy, estimator: QuantileEstimator | None, query: ClippedSum, *, noise: str
) -> Event:
    """Return what one client releases under `plan`: its whole update in each of its rounds, with no subsampling."""
    details = list(policy.details())
    if estimator is not None:
        details.append(f"a vote on the threshold takes {estimator.fraction:.3g} of each release")
    kind = Laplace if noise == "laplace" else Gaussian
    return Event(
        purpose="training",
        query=replace(query, details=tuple(details)),
        sampling=Poisson(rate=1),
        noise=kind(noise_multiplier=plan.noise_multiplier),
        steps=plan.steps,
    )


def statistic_event(purpose: str, query: ClippedSum, noise_multiplier: float, releases: int) -> Event:
    """Return what `releases` Gaussian sums over all the units release."""
    noise = Gaussian(noise_multiplier=noise_multiplier)
    return Event(purpose=purpose, query=query, sampling=Poisson(rate=1), noise=noise, steps=releases)
