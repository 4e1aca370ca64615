"""Whether a federation is likely to learn: each round is assessed as one step of a central run with the same noise."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from hushgrad.accounting import Plan
from hushgrad.aliases import KeywordArguments
from hushgrad.feasibility import (
    HOPELESS_MARGIN,
    TYPICAL_NORM,
    Assessment,
    Wording,
    assess,
    optimizer_gain,
    public_quantities,
    stepping_of,
)
from hushgrad.federated.clients import OptimizerFactory
from hushgrad.federated.terms import Terms

# An update's L2 norm is about this times its L1 norm over the root of its length. A normal vector's is 1.25 times.
_PEAKEDNESS = 1.5

_ROUNDS = Wording(
    step="round", contribution="update", mean="mean update", rate="server learning rate", batches="cohorts"
)
_SILOS = _ROUNDS._replace(
    contribution="gradient",
    mean="mean gradient",
    batches="local batches",
    more="{factor} times the data in each silo, in batches larger by as much, or a larger epsilon.",
)
_WORDING = {
    ("client", "central"): _ROUNDS._replace(
        more="{factor} times the clients, in cohorts larger by as much, or a larger epsilon; or protect records."
    ),
    ("client", "local"): _ROUNDS._replace(
        more="{squared} times the clients, as each adds all the noise itself; or trust the server, or protect records."
    ),
    ("client", "distributed"): _ROUNDS._replace(
        more="{factor} times the clients, in cohorts larger by as much; or trust the server, or protect records."
    ),
    ("record", "local"): _SILOS,
    ("record", "distributed"): _SILOS,
}


def assess_federation(
    terms: Terms,
    parameters: Mapping[str, Tensor],
    client_optimizer: OptimizerFactory,
    server_optimizer: Optimizer,
    *,
    decays: bool,
    model: nn.Module | None = None,
) -> Assessment:
    """Assess a federated run that is about to start, from the initial values of its trained `parameters`.

    `decays` says whether the server's learning rate has a schedule. No record is read.
    """
    found = federation_quantities(terms, parameters, client_optimizer, server_optimizer, decays=decays, model=model)
    return assess_terms(terms, **found)


def federation_quantities(
    terms: Terms,
    parameters: Mapping[str, Tensor],
    client_optimizer: OptimizerFactory,
    server_optimizer: Optimizer,
    *,
    decays: bool,
    model: nn.Module | None = None,
) -> KeywordArguments:
    """Return the public figures of a model and its optimizers, as the keyword arguments of `assess_terms`."""
    groups = map(stepping_of, client_optimizer(list(parameters.values())).param_groups)
    return {
        **public_quantities(terms.central_plan, terms.policy, parameters, server_optimizer, decays=decays, model=model),
        "client_stepping": max(groups, key=lambda group: group.get("learning_rate", 0)),
    }


def assess_terms(terms: Terms, *, client_stepping: KeywordArguments, **quantities: Any) -> Assessment:
    """Assess a federated run under `terms`, from figures alone.

    `quantities` are the arguments of `assess` for the server's optimizer. `client_stepping` describes the clients'.
    """
    assess_level = _assess_record_level if terms.protect == "record" else _assess_client_level
    assessment = assess_level(terms, dict(client_stepping), quantities)
    return replace(assessment, words=_WORDING[terms.protect, terms.trust])


def _assess_client_level(terms: Terms, client: KeywordArguments, quantities: KeywordArguments) -> Assessment:
    plan = terms.central_plan
    parameters = quantities["parameters"]
    local = terms.local
    # A protected client's size is private, so its number of steps is known only if it does not depend on that.
    steps = local.steps
    if steps is None and local.batch_size is None:
        steps = math.ceil(local.epochs or 1)
    rate = client.pop("learning_rate", None)
    typical = TYPICAL_NORM
    if steps and rate:
        typical *= min(1.0, rate * steps * optimizer_gain(steps, 0.0, 1.0, parameters, **client))
    scale = max(1.0, math.sqrt(parameters) / _PEAKEDNESS) if terms.noise == "laplace" else 1.0
    plan = replace(plan, noise_multiplier=plan.noise_multiplier * scale)
    assessment = assess(plan, **{**quantities, "clip": quantities["clip"] / scale}, typical_norm=typical)
    signal = assessment.checks["signal"]
    drift = assessment.checks.get("drift")
    # A clipping norm far above any likely update gets no benefit of the doubt once its noise scatters the weights.
    if drift is not None and drift.margin < 1 and signal.margin < HOPELESS_MARGIN:
        assessment = replace(assessment, checks={**assessment.checks, "signal": signal._replace(hopeless=True)})
    return replace(assessment, clip_scale=scale, small_batches=assessment.small_batches and terms.trusts_server)


def _assess_record_level(terms: Terms, client: KeywordArguments, quantities: KeywordArguments) -> Assessment:
    """A round's local steps count as one longer step on all their batches."""
    plan = terms.central_plan
    steps = plan.steps // terms.rounds
    noise = plan.noise_multiplier * quantities["clip"] / plan.batch_size
    # A server like Adam undoes whatever scale the clients give their updates.
    length = 1.0
    if not quantities.get("adaptive_optimizer"):
        length = client.pop("learning_rate", 0.0) * steps
        length *= optimizer_gain(steps, noise, quantities["clip"], quantities["parameters"], **client)
    rate = quantities.get("learning_rate")
    round_rate = None if rate is None else rate * length
    assessment = assess(_one_step_per_round(plan, steps), **{**quantities, "learning_rate": round_rate})
    suggested = assessment.suggested_learning_rate
    return replace(
        assessment,
        suggested_learning_rate=None if suggested is None else suggested / (length or 1),
        small_batches=any(own.noise_multiplier < 1 and 4 * own.batch_size < own.size for own in terms.plans),
    )


def _one_step_per_round(plan: Plan, steps: int) -> Plan:
    multiplier = plan.noise_multiplier * math.sqrt(steps)
    return replace(plan, batch_size=plan.batch_size * steps, steps=plan.steps // steps, noise_multiplier=multiplier)
