"""How many rounds, of how many clients, where whole clients are protected under distributed trust.

A client's budget is spread over its turns, so more turns cost no privacy, only traffic. With k turns each, N clients
fill R rounds of m = k N / R. The noise on the run's mean update falls as the root of m, and the error of stopping early
as the root of R. The schedule is the one that balances the two within an allowance of traffic.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from hushgrad import checks
from hushgrad.accounting import analytic, limits
from hushgrad.accounting.plan import delta_for
from hushgrad.errors import SettingError
from hushgrad.federated.quantization import rotated_length
from hushgrad.federated.secagg import protocol_of
from hushgrad.federated.terms import FederationSettings, TrafficAllowance
from hushgrad.federated.tolerance import Tolerance
from hushgrad.federated.trust.base import (
    DEFAULT_ROUNDS,
    MAX_DEFAULT_COHORT_SIZE,
    MIN_DEFAULT_COHORT_SIZE,
    MIN_DEFAULT_ROUNDS,
)

DEFAULT_MEGABYTES = 30.0
# The largest cohort that is chosen for an allowance that the user states.
_MAX_COHORT_SIZE = 4000
# The weight of the error of few rounds beside that of the noise, fitted to runs of the mlp on Fashion-MNIST.
_STOPPING_ERROR = 3.3
# Twice the turns must lower the predicted error by 7% or more.
_PRICE_OF_TURNS = 0.1
_BYTES_PER_WEIGHT = 4


class Schedule(NamedTuple):
    """The number of rounds, and of clients in each."""

    rounds: int
    cohort_size: int

    def turns(self, clients: int) -> int:
        """The most rounds that one of so many `clients` is invited to."""
        return math.ceil(self.rounds * self.cohort_size / clients)


def megabytes_per_turn(settings: FederationSettings, parameter_count: int, cohort_size: int) -> float:
    """About what a client receives and sends in one round: the weights, its hidden update, and the protocol's keys."""
    hidden = protocol_of(settings).client_bytes(rotated_length(parameter_count), cohort_size)
    return (_BYTES_PER_WEIGHT * parameter_count + hidden) / 1e6


def gains_from_turns(settings: FederationSettings) -> bool:
    """Whether more turns make a better model at the same epsilon.

    At a given noise multiplier they would cost more. In groups, the noise on the mean does not fall with the cohort.
    """
    in_groups = not isinstance(settings.grouping, bool)
    return settings.epsilon is not None and not in_groups and None in (settings.rounds, settings.cohort_size)


def choose_schedule(
    settings: FederationSettings, allowance: TrafficAllowance, clients: int, one_turn: Schedule
) -> Schedule:
    """Return the schedule with the least predicted error within `allowance`. It keeps what `settings` give.

    `one_turn` is the schedule that the run would have without an allowance. The default allowance never gives less.

    Raises:
        SettingError: If the user has stated an allowance that no schedule meets.
    """
    is_stated = allowance.megabytes is not None
    megabytes = checks.positive("traffic", allowance.megabytes) if is_stated else DEFAULT_MEGABYTES
    noise = _noise_norm(settings, allowance.parameter_count, clients)
    max_turns = math.inf
    if settings.participations is not None:
        max_turns = checks.count("participations", settings.participations)

    def traffic(schedule: Schedule) -> float:
        return schedule.turns(clients) * megabytes_per_turn(settings, allowance.parameter_count, schedule.cohort_size)

    def cost(schedule: Schedule) -> tuple[bool, float]:
        error = noise / math.sqrt(schedule.cohort_size) + _STOPPING_ERROR / math.sqrt(schedule.rounds)
        return schedule.rounds < MIN_DEFAULT_ROUNDS, error * schedule.turns(clients) ** _PRICE_OF_TURNS

    candidates = set(_candidates(settings, clients, _MAX_COHORT_SIZE if is_stated else MAX_DEFAULT_COHORT_SIZE))
    allowed = [each for each in candidates if each.turns(clients) <= max_turns and traffic(each) <= megabytes]
    if not is_stated:
        allowed.append(one_turn)
    if not allowed:
        raise SettingError(
            f"traffic allows each client {megabytes:g} MB, but this run takes at least "
            f"{min(map(traffic, candidates)):.3g} MB. Raise it, or give fewer rounds or more participations."
        )
    return min(sorted(allowed), key=cost)


def _noise_norm(settings: FederationSettings, parameter_count: int, clients: int) -> float:
    """The norm of the noise on the whole run's mean update, in clipping norms, times the root of the cohort's size."""
    multiplier = 1 / analytic.shift_for(limits.target(settings.budget["epsilon"]), delta_for(clients, settings.delta))
    sensitivity = checks.count("sites_per_person", settings.sites_per_person)
    if settings.adjacency == "replace":
        sensitivity *= 2
    tolerance = settings.tolerance if isinstance(settings.tolerance, Tolerance) else Tolerance()
    honest = max(1 / clients, 1 - tolerance.corrupt - tolerance.dropout)
    return multiplier * sensitivity * math.sqrt(parameter_count / (honest * clients))


def _candidates(settings: FederationSettings, clients: int, max_cohort_size: int) -> Iterator[Schedule]:
    """For each number of rounds and of turns, the largest cohort."""
    smallest = min(clients, MIN_DEFAULT_COHORT_SIZE)
    largest = min(clients, max_cohort_size)
    for rounds in range(1, DEFAULT_ROUNDS + 1) if settings.rounds is None else [settings.rounds]:
        if settings.cohort_size is not None:
            yield Schedule(rounds, settings.cohort_size)
            continue
        for turns in range(1, min(math.ceil(rounds * largest / clients), DEFAULT_ROUNDS) + 1):
            yield Schedule(rounds, max(smallest, min(largest, turns * clients // rounds)))
