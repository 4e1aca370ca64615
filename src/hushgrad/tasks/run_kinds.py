"""Telling a federated run from a central one by its settings. It needs no torch, as a plan from numbers loads none."""

from collections.abc import Mapping

# The fields of `FederatedSettings` that `Settings` lacks.
FEDERATED_ONLY = frozenset(
    {
        "protect",
        "clients",
        "trust",
        "partition",
        "column",
        "rounds",
        "cohort_size",
        "traffic",
        "client_learning_rate",
        "local_epochs",
        "local_steps",
        "aggregator",
        "participations",
        "weight_cap",
        "sites_per_person",
        "secure_sum",
        "tolerate_corrupt",
        "tolerate_dropout",
        "faulty",
        "fault",
        "dropout",
    }
)


def is_federated(settings: Mapping[str, object]) -> bool:
    """Whether `settings`, by name, ask for a federation: whether one that only a federation has is not None."""
    return any(value is not None for name, value in settings.items() if name in FEDERATED_ONLY)
