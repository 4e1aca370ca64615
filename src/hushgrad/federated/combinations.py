"""Which of a federation's settings can go together."""

import math
from typing import Any

import numpy as np

from hushgrad import checks
from hushgrad.errors import SettingError
from hushgrad.federated.local import LocalTraining
from hushgrad.federated.secure.terms import MOST_CLIENTS
from hushgrad.gradients.bounds import ClipPolicy, FlatClip
from hushgrad.mechanism import AdaptiveClip, PerLayerClip


def refuse_senseless(
    protect: str, trust: str, noise: str, policy: ClipPolicy, participations: Any, declared: Any, adjacency: Any
) -> None:
    if checks.choice("noise", noise, ("gaussian", "laplace")) == "laplace":
        if (protect, trust) != ("client", "local"):
            raise SettingError(
                "noise 'laplace' is for protect 'client' with trust 'local'. Over many sampled steps, a pure epsilon "
                "takes far more noise than the Gaussian mechanism: leave noise out."
            )
        if not isinstance(policy, FlatClip):
            raise SettingError(
                f"Laplace noise needs one bound on the L1 norm, but {type(policy).__name__} bounds L2 norms. "
                "Give clip as a number."
            )
    if trust == "central" and participations is not None:
        raise SettingError(
            "participations is for a server that is not trusted. Under central trust every client joins every round "
            "with the same chance, which is what is accounted. Leave it out."
        )
    if trust != "central" and (declared is not None or adjacency == "add-remove"):
        raise SettingError(
            f"Under {trust} trust the server sees who takes part and knows each silo's size, so neither adjacency "
            "'add-remove' nor dataset_size can hide them. Use adjacency 'zero-out' or 'replace'."
        )


def checked_sum(secure_sum: object, trust: str, cohort_size: int) -> bool | int:
    """In one form for each meaning. Under distributed trust, where it goes without saying, the one sum is False."""
    if not isinstance(secure_sum, bool):
        size = checks.count("secure_sum, as the size of a group,", secure_sum, least=2)
        if trust == "central":
            raise SettingError(
                "secure_sum cannot be a size of group under trust 'central': groups serve robust aggregators, which "
                "central noise does not cover. Sum the whole cohort, or choose trust 'local' or 'distributed'."
            )
        if size > cohort_size:
            raise SettingError(f"secure_sum must be at most the size of a cohort, {cohort_size}, but is {size}.")
        secure_sum = size if cohort_size // size > 1 else True
    if secure_sum and trust != "central":
        largest = math.ceil(cohort_size / count_sums(secure_sum, cohort_size))
        if largest > MOST_CLIENTS:
            raise SettingError(
                f"A secure sum takes at most {MOST_CLIENTS:,} clients, but would have {largest:,}. Lower cohort_size, "
                "or give secure_sum a smaller size of group."
            )
    return False if secure_sum is True and trust == "distributed" else secure_sum


def count_sums(secure_sum: bool | int, cohort_size: int) -> int:
    return 1 if isinstance(secure_sum, bool) else cohort_size // secure_sum


def refuse_unsummed(protect: str, trust: str, policy: ClipPolicy, participations: Any) -> None:
    proportional = trust == "local" and isinstance(policy, PerLayerClip) and policy.noise != "uniform"
    for refused, name, reason in (
        (
            protect == "client" and isinstance(policy, AdaptiveClip),
            "an adaptive clip",
            "a sum carries no count of norms",
        ),
        (proportional, "proportional noise", "all layers share one range"),
        (participations is not None, "participations", "clients that have used theirs would count as dropouts"),
    ):
        if refused:
            raise SettingError(f"secure_sum cannot go with {name}, as {reason}. Leave out one of them.")


def refuse_unshared(policy: ClipPolicy, sites: int, budget: dict[str, Any]) -> None:
    for refused, name, reason in (
        (isinstance(policy, AdaptiveClip), "an adaptive clip", "the sum carries no count of norms"),
        (isinstance(policy, PerLayerClip) and policy.noise != "uniform", "proportional noise", "layers are mixed"),
        (sites > 1, "sites_per_person above 1", "a person's sites would share one sum's noise"),
        (any(map(np.ndim, budget.values())), "a budget for each silo", "all share one sum's noise"),
    ):
        if refused:
            raise SettingError(f"trust 'distributed' cannot go with {name}, as {reason}. Change that, or the trust.")


def refuse_unpooled(local: LocalTraining | None, *, participations: Any, weight_cap: Any, sit_out: int) -> None:
    for refused, name in (
        (local is not None and (local.steps or 1, local.epochs) != (1, None), "local epochs or several local steps"),
        (local is not None and local.steps is None and local.batch_size is not None, "a local epoch (give steps=1)"),
        (participations is not None, "participations"),
        (weight_cap is not None, "weight_cap"),
        (sit_out, "a cohort_size below the number of silos"),
    ):
        if refused:
            raise SettingError(
                "At record level under distributed trust, every silo sends one clipped sum in every round. That "
                f"cannot go with {name}: leave it out, or choose trust 'local'."
            )
