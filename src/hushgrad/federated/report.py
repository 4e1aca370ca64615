"""The appendix on the training in a federated release's report. The guarantee covers all that it is given."""

import math

from hushgrad.accounting import Guarantee, format_epsilon
from hushgrad.accounting.correlation import FixedTurns
from hushgrad.federated.aggregators import Aggregator
from hushgrad.federated.faults import Faults
from hushgrad.federated.terms import Terms, silo_name
from hushgrad.federated.trust import TrustModel
from hushgrad.report import Page, Section, Table
from hushgrad.report.blocks import Cell


def federated_page(
    guarantee: Guarantee, terms: TrustModel, rounds: int, aggregator: Aggregator, faults: Faults
) -> Page:
    """Return the report on a run that has taken `rounds` rounds."""
    finding = []
    if guarantee.void is None and guarantee.epsilon < math.inf:
        finding.append(f"Epsilon is {format_epsilon(guarantee.epsilon)}. {terms.audience}")
    if rounds < terms.rounds:
        finding.append(f"Training stopped after {rounds:,} of {terms.rounds:,} rounds. The whole plan is charged.")
    sections = [Section("Protocol", [_protocol_table(guarantee, terms, rounds, aggregator, faults)])]
    if terms.protect == "record":
        sections.append(Section("Silos", [_silos_table(terms)]))
    return Page(title="The training", internal=False, finding=finding, sections=sections)


def _epsilon_text(guarantee: Guarantee) -> str:
    if guarantee.void is not None or guarantee.epsilon == math.inf:
        return "no guarantee"
    return format_epsilon(guarantee.epsilon)


def _protocol_table(guarantee: Guarantee, terms: Terms, rounds: int, aggregator: Aggregator, faults: Faults) -> Table:
    is_drawn = terms.trusts_server and not isinstance(guarantee.events[0].sampling, FixedTurns)
    rows: list[tuple[str, Cell]] = [
        ("Protects", f"each {guarantee.unit}"),
        ("Trust", terms.trust),
        ("Epsilon against readers", _epsilon_text(guarantee.against_readers)),
        ("Epsilon against the server", _epsilon_text(guarantee.against_server)),
        ("Clients", f"{terms.size:,}"),
        ("Cohort", f"{terms.cohort_size:,}, {'drawn by Poisson sampling' if is_drawn else 'in turn'}"),
        ("Secure sums in a round", f"{terms.sums:,}" if terms.sums else "none"),
        ("Rounds", f"{rounds:,} of {terms.rounds:,}"),
        ("Aggregator", aggregator.describe()),
        ("Simulated faults", faults.describe()),
    ]
    if terms.protect == "client":
        rows.append(("Most rounds for a client", f"{terms.participations[0]:,}"))
        rows.append(("Noise", f"{terms.noise.capitalize()}, multiplier {terms.noise_multiplier:.4g}"))
    return Table(("Setting", "Value"), rows)


def _silos_table(terms: Terms) -> Table:
    if terms.pooled:
        rate = terms.plans[0].sample_rate
        sizes = [(silo_name(silo), size, rate) for silo, size in enumerate(terms.silo_sizes) if size]
        return Table(("Silo", "Units", "Sample rate"), sizes)
    rows: list[tuple[Cell, ...]] = [
        (silo_name(silo), plan.size, plan.sample_rate, plan.noise_multiplier, rounds, terms.local_steps(silo))
        for silo, (plan, rounds) in enumerate(zip(terms.plans, terms.participations, strict=True))
        if rounds
    ]
    return Table(("Silo", "Units", "Sample rate", "Noise multiplier", "Most rounds", "Steps in a round"), rows)
