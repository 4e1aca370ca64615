"""The quick utility check for a federation: each round is judged as one step of a central run with the same noise."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hushgrad.accounting import Plan
from hushgrad.federated.terms import Terms
from hushgrad.mechanism.prospects import public_quantities, stepping_of
from hushgrad.mechanism.utility import HOPELESS_MARGIN, TYPICAL_NORM, Assessment, Wording, assess, optimizer_gain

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
_WORDS = {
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
    client_optimizer: Callable[[Any], Optimizer],
    server_optimizer: Optimizer,
    *,
    decays: bool,
) -> Assessment:
    """Judge a federated run that is about to start, from the initial values of its trained `parameters`."""
    return assess_terms(terms, **quantities_of(terms, parameters, client_optimizer, server_optimizer, decays=decays))


def quantities_of(
    terms: Terms,
    parameters: Mapping[str, Tensor],
    client_optimizer: Callable[[Any], Optimizer],
    server_optimizer: Optimizer,
    *,
    decays: bool,
) -> dict[str, Any]:
    """The arguments of `assess_terms`."""
    groups = map(stepping_of, client_optimizer(list(parameters.values())).param_groups)
    return {
        **public_quantities(terms.central_plan, terms.policy, parameters, server_optimizer, decays=decays),
        "client_stepping": max(groups, key=lambda group: group.get("learning_rate", 0)),
    }


def assess_terms(terms: Terms, *, client_stepping: Mapping[str, Any], **quantities: Any) -> Assessment:
    """`quantities` are as for `assess`, with the server's optimizer. `client_stepping` describes the clients'."""
    judge = _judge_records if terms.protect == "record" else _judge_updates
    return replace(judge(terms, dict(client_stepping), quantities), words=_WORDS[terms.protect, terms.trust])


def _judge_updates(terms: Terms, client: dict[str, Any], quantities: dict[str, Any]) -> Assessment:
    plan, parameters, local = terms.central_plan, quantities["parameters"], terms.local
    # A protected client's size is private, so its number of steps is known only if it does not depend on that.
    steps = local.steps or (math.ceil(local.epochs or 1) if local.batch_size is None else None)
    typical = TYPICAL_NORM
    if steps and (rate := client.pop("learning_rate", None)):
        typical *= min(1.0, rate * steps * optimizer_gain(steps, 0.0, 1.0, parameters, **client))
    scale = max(1.0, math.sqrt(parameters) / _PEAKEDNESS) if terms.noise == "laplace" else 1.0
    plan = replace(plan, noise_multiplier=plan.noise_multiplier * scale)
    found = assess(plan, **{**quantities, "clip": quantities["clip"] / scale}, typical_norm=typical)
    signal, drift = found.checks["signal"], found.checks.get("drift")
    # A threshold far above any likely update is given no benefit of the doubt once its noise scatters the weights.
    if drift is not None and drift.margin < 1 and signal.margin < HOPELESS_MARGIN:
        found = replace(found, checks={**found.checks, "signal": signal._replace(hopeless=True)})
    return replace(found, threshold_scale=scale, small_batches=found.small_batches and terms.trusts_server)


def _judge_records(terms: Terms, client: dict[str, Any], quantities: dict[str, Any]) -> Assessment:
    """A round's local steps count as one longer step on all their batches."""
    plan, rate = terms.central_plan, quantities.get("learning_rate")
    steps = plan.steps // terms.rounds
    noise = plan.noise_multiplier * quantities["clip"] / plan.batch_size
    # A server like Adam undoes whatever scale the clients give their updates.
    length = 1.0
    if not quantities.get("adaptive_optimizer"):
        length = client.pop("learning_rate", 0.0) * steps
        length *= optimizer_gain(steps, noise, quantities["clip"], quantities["parameters"], **client)
    found = assess(_by_round(plan, steps), **{**quantities, "learning_rate": rate and rate * length})
    return replace(
        found,
        suggested_learning_rate=found.suggested_learning_rate / (length or 1),
        small_batches=any(own.noise_multiplier < 1 and 4 * own.batch_size < own.size for own in terms.plans),
    )


def _by_round(plan: Plan, steps: int) -> Plan:
    multiplier = plan.noise_multiplier * math.sqrt(steps)
    return replace(plan, batch_size=plan.batch_size * steps, steps=plan.steps // steps, noise_multiplier=multiplier)
