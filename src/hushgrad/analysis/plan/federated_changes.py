"""The changes that would help a federated plan most."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from hushgrad.analysis.plan import changes
from hushgrad.analysis.plan.federated import TRUST_FACTS, FederatedOutlook
from hushgrad.analysis.plan.results import Outlook
from hushgrad.feasibility import figure
from hushgrad.federated.secagg import PROTOCOL
from hushgrad.federated.terms import MAX_CLIENTS
from hushgrad.federated.trust.local import LocalClientDP
from hushgrad.federated.turns import DEFAULT_MEGABYTES, gains_from_turns

# Settings that a remedy resets to their defaults, by giving None for each.
_TUNING = dict.fromkeys(
    (
        "rounds",
        "cohort_size",
        "traffic",
        "participations",
        "noise",
        "clip",
        "clipping",
        "learning_rate",
        "client_learning_rate",
    )
)
_LOCAL_TRAINING = dict.fromkeys(("local_epochs", "local_steps", "batch_size"))
_LARGER_BY = 4
_MORE_TRAFFIC = 5
# A task's own data can be partitioned among more clients only while each still has enough to train on.
_MIN_UNITS_PER_CLIENT = 10


def _default_settings(outlook: FederatedOutlook) -> Outlook:
    return outlook.replanned(**_TUNING)


def _larger_rounds(outlook: FederatedOutlook) -> FederatedOutlook:
    """Enlarge the cohort or the batch. A client that noises its own update gains nothing from a larger cohort."""
    terms = outlook.terms
    if terms.protect == "record":
        batch = max(plan.batch_size for plan in terms.plans) / (terms.size if terms.pooled else 1)
        return outlook.replanned(batch_size=math.ceil(_LARGER_BY * batch))
    if isinstance(terms, LocalClientDP):
        return outlook
    if outlook.traffic is not None and gains_from_turns(replace(terms.settings, rounds=None)):
        traffic = changes.rounded(max(_MORE_TRAFFIC * outlook.traffic, DEFAULT_MEGABYTES))
        return outlook.replanned(traffic=traffic, rounds=None, cohort_size=None, participations=None)
    most = terms.size if terms.trusts_server else min(terms.size, PROTOCOL.max_clients)
    return outlook.replanned(cohort_size=min(most, _LARGER_BY * terms.cohort_size))


def _all_free_changes(outlook: FederatedOutlook) -> Outlook:
    own = changes.lower_clipping_norm(_larger_rounds(outlook))
    options = [changes.with_suitable_learning_rate(each) for each in (own, _default_settings(outlook))]
    return max(options, key=lambda option: (option.rank, option.assessment.checks["signal"].margin))


# Weaker protection is offered only to a run that needs it.
def _trusted_server(outlook: FederatedOutlook) -> FederatedOutlook:
    if outlook.terms.protect == "record" or outlook.terms.trusts_server or outlook.verdict == "plausible":
        return outlook
    return outlook.replanned(trust="central", secure_sum=None, **_TUNING)


def _trusted_server_with_more_clients(outlook: FederatedOutlook) -> Outlook:
    trusting = _trusted_server(outlook)
    return outlook if trusting is outlook or trusting.verdict == "plausible" else _more_data(trusting)


def _protected_records(outlook: FederatedOutlook) -> Outlook:
    if outlook.terms.protect == "record" or outlook.verdict == "plausible":
        return outlook
    declared = {} if outlook.source.task is None else {"dataset_size": None}
    return outlook.replanned(protect="record", trust="local", **_TUNING, **_LOCAL_TRAINING, **declared)


def _more_data(outlook: FederatedOutlook) -> Outlook:
    terms = outlook.terms
    source = outlook.source
    factor = changes.growth_needed(outlook)
    if terms.protect == "record":
        if source.task is not None:
            return outlook
        return outlook.replanned(dataset_size=math.ceil(changes.rounded(outlook.plan.size * factor)), batch_size=None)
    most = MAX_CLIENTS if source.task is None or source.units is None else source.units // _MIN_UNITS_PER_CLIENT
    # Noise that each client adds falls only as the root of their number.
    if isinstance(terms, LocalClientDP):
        factor **= 2
    clients = min(most, math.ceil(changes.rounded(terms.size * factor)))
    if clients <= terms.size:
        return outlook
    grown = outlook.replanned(clients=clients, delta=None, **_TUNING)
    return grown if grown.verdict == "plausible" else _all_free_changes(grown)


def _phrases(old: FederatedOutlook, new: FederatedOutlook, unit: str) -> list[str]:
    phrases: dict[str, Callable[[Any], str]] = {
        "protect": lambda _: f"protect each {unit} in place of each client's data as a whole",
        "trust": lambda trust: "let each silo add the noise" if TRUST_FACTS[trust].binds_server else "trust the server",
        "clients": lambda count: f"train across {count:,} clients",
        "dataset_size": lambda size: f"train on {size:,} units in all",
        "epsilon": changes.PHRASES["epsilon"],
        "parameters": changes.PHRASES["parameters"],
        "traffic": lambda traffic: (
            f"allow each client {figure(traffic)} MB of traffic, for {new.terms.rounds:,} rounds of "
            f"{new.terms.cohort_size:,} clients"
        ),
        "cohort_size": lambda size: f"invite {size:,} clients a round",
        "batch_size": lambda size: f"use local batches of {size:,}",
        "clip": changes.PHRASES["clip"],
        "learning_rate": lambda rate: f"set the server's learning rate to {figure(rate)}",
    }
    before, after = ({**each.settings, "parameters": each.quantities["parameters"]} for each in (old, new))
    said = [phrase(after[name]) for name, phrase in phrases.items() if after.get(name) not in (None, before.get(name))]
    dropped = [name for name in before if name not in after]
    if dropped:
        said.append(f"leave out {changes.join_with_and(dropped)}")
    return said


REMEDIES = changes.Remedies(
    free=(_all_free_changes, changes.with_suitable_learning_rate, changes.lower_clipping_norm),
    costly=(
        _trusted_server,
        _protected_records,
        _trusted_server_with_more_clients,
        _more_data,
        partial(changes.larger_epsilon, adjusted=changes.with_suitable_learning_rate),
        changes.fewer_parameters,
    ),
    phrases=_phrases,
)
