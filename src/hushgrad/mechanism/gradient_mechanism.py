"""One step's release: the noised gradient, and whatever else is learned from the same batch."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hushgrad.accounting import ClippedSum, Event, Gaussian, Plan
from hushgrad.gradients import GradientSum, Units
from hushgrad.gradients.accumulator import MAX_FLOAT32_SUM
from hushgrad.gradients.bounds import ClipPolicy, FlatClip, as_policy
from hushgrad.mechanism.assumptions import Provenance
from hushgrad.mechanism.diagnostics import Diagnostics, Prober
from hushgrad.mechanism.policies import AdaptiveClip
from hushgrad.mechanism.sampled_gaussian import SampledGaussian
from hushgrad.mechanism.threshold import Threshold


class Pool:
    """The processes that each hold part of a batch. This one is a single process."""

    leads = True
    size = 1

    def add_up(self, sums: list[Tensor]) -> None:
        """Leave the totals over all the processes with the one that leads, in place."""

    def hand_out(self, values: list[Tensor]) -> None:
        """Give every process the leader's values, in place."""


class GradientMechanism(SampledGaussian):
    """Draws batches, says how to clip them, and noises the result.

    Args:
        query: the words for the event. Its bound and details are taken from `clip`.
        population: the true number of units.
    """

    def __init__(
        self,
        clip: float | ClipPolicy,
        plan: Plan,
        *,
        query: ClippedSum,
        population: int,
        diagnostics: Diagnostics | None = None,
        insecure_seed: int | None = None,
    ) -> None:
        self._policy, self._plan = as_policy(clip), plan
        self._threshold = Threshold(self._policy, plan) if isinstance(self._policy, AdaptiveClip) else None
        self.prober = None if diagnostics is None else Prober(diagnostics, plan)
        event = training_event(self._policy, plan, query, diagnostics)
        super().__init__(
            purpose=event.purpose,
            query=event.query,
            population=population,
            rate=plan.sample_rate,
            noise_multiplier=plan.noise_multiplier,
            steps=plan.steps,
            fixed_size=None if plan.sampling == "poisson" else plan.batch_size,
            insecure_seed=insecure_seed,
        )

    @property
    def clip(self) -> ClipPolicy:
        """How the coming step must be clipped."""
        return self._policy if self._threshold is None else FlatClip(self._threshold.value)

    @property
    def direction(self) -> Tensor | None:
        """What the coming step's gradients must be projected on."""
        return None if self.prober is None else self.prober.direction

    def release_gradient(self, total: GradientSum, pool: Pool = Pool()) -> None:  # noqa: B008
        """Charge one step, and turn a sum that was clipped by `clip` into the optimizer's gradient, in place."""
        index, policy = self.released, self.clip
        threshold = policy.sensitivity
        check_clipped(total, threshold)
        probed = self.prober is not None and self.prober.due(index)
        counts = [] if self._threshold is None else [self._threshold.rider(total.unordered_norms())]
        probes = self.prober.riders(total, threshold) if self.prober is not None and probed else []
        riders = [*counts, *probes]
        if pool.size > 1:
            # The processes must agree on a type, so it follows from the plan and not from their sums.
            total.assign(total.flat.to(total.dtype if self._plan.batch_size <= MAX_FLOAT32_SUM else torch.float64))
        sums = [total.flat, *(rider.values for rider in riders)]

        pool.add_up(sums)
        if pool.leads:
            widened = pool.size == 1 and total.flat.dtype != total.dtype
            divisor = 1 if widened else self._plan.batch_size
            self.release_jointly(noised_parts(total, policy), divisor=divisor, riders=riders)
            if widened:
                # Whether the sum needed float64 depends on the data, and would show in how the division rounds.
                total.assign(total.flat.to(total.dtype))
                total.flat.mul_(1 / self._plan.batch_size)
        pool.hand_out(sums)
        self.forfeit(index + 1)

        if self.prober is not None:
            if probed:
                self.prober.record(index, threshold, [rider.values for rider in probes], total.flat)
            self.prober.look_ahead(index, total.flat)
        if self._threshold is not None:
            total.flat.mul_(self._threshold.follow(counts[0].values.item()))

    def state_dict(self) -> dict[str, Any]:
        """What was learned from noised values. It holds no key and no exact figure."""
        return {name: part.state_dict() for name, part in self._learners().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._learners().items():
            part.load_state_dict(state[name])

    def _learners(self) -> dict[str, Threshold | Prober]:
        learners: dict[str, Threshold | Prober | None] = {"threshold": self._threshold, "prober": self.prober}
        return {name: part for name, part in learners.items() if part is not None}


def gradient_query(plan: Plan, clip: float, provenance: Provenance, units: Units | None, views: int = 1) -> ClippedSum:
    """The sum of a batch's clipped gradients, in the words of a guarantee. Of `units`, the ids are not read."""
    contribution = "each example's gradient"
    if views > 1:
        contribution += f" (the mean over {views} views of it)"
    if units is not None:
        drawn = "all its examples" if units.cap is None else f"at most {units.cap} of its examples (drawn afresh)"
        contribution = f"for each unit, the {units.combine} over {drawn} of {contribution}"
    expected = "expected " if plan.sampling == "poisson" else ""
    return ClippedSum(
        contribution=f"{contribution}, over all trained parameters together",
        bound=clip,
        bound_choice=provenance.threshold_choice,
        normalisation=(
            "each example's loss is taken alone and unscaled; "
            f"the noised sum is divided by the {expected}batch size, {plan.batch_size}"
        ),
    )


def training_event(policy: ClipPolicy, plan: Plan, query: ClippedSum, diagnostics: Diagnostics | None = None) -> Event:
    """What the steps of `plan` release. It follows from the settings alone, and the mechanism is built from it."""
    auxiliary = []
    if isinstance(policy, AdaptiveClip):
        query = replace(query, bound_choice=f"adaptive, from a first value that was {query.bound_choice}")
        fraction = Threshold(policy, plan).share
        auxiliary.append(f"a count of the norms within the threshold takes {fraction:.3g} of each step")
    if diagnostics is not None:
        prober = Prober(diagnostics, plan)
        auxiliary.append(
            "diagnostics (a histogram of the norms, the bounded loss, and the bounded gradient along the previous "
            f"update) take {prober.share:.3g} of one step in {prober.every}"
        )
    if auxiliary:
        auxiliary.append(
            "these are noised with the gradient, as one mechanism on the same batch. Shares are of "
            "1 / multiplier^2, so the gradient's own noise is larger than stated below, by 1 / sqrt(1 - shares)"
        )
    return Event(
        purpose="training",
        query=replace(query, bound=policy.sensitivity, details=(*policy.details(), *auxiliary)),
        sampling=plan.sampler,
        noise=Gaussian(noise_multiplier=plan.noise_multiplier),
        steps=plan.steps,
    )


def check_clipped(total: GradientSum, sensitivity: float) -> None:
    """Refuse to noise a sum whose clipping norm is above the `sensitivity` that the noise is scaled to."""
    if math.hypot(*total.bound.limits.values()) > sensitivity * (1 + 1e-12):
        raise RuntimeError("The sum was clipped to a larger bound than its noise is scaled to.")


def noised_parts(total: GradientSum, policy: ClipPolicy) -> list[tuple[Tensor, float]]:
    by_layer = policy.noise_sensitivities(total.bound)
    if by_layer is None:
        return [(total.flat, policy.sensitivity)]
    return [(part.view(-1), by_layer[total.bound.column(name)]) for name, part in total.gradients.items()]
