"""The report that goes into a federated run's `release/`. It is given nothing that the guarantee does not cover."""

import math
from dataclasses import replace

from hushgrad.accounting import Guarantee, format_epsilon
from hushgrad.accounting.render import shared_noise_conditions
from hushgrad.federated.aggregators import Aggregator
from hushgrad.federated.faults import Faults
from hushgrad.federated.terms import Terms, silo_name
from hushgrad.federated.trust import TrustModel
from hushgrad.report import Highlight, Page, Preformatted, Section, Table
from hushgrad.report.blocks import Cell
from hushgrad.training.report import release_page


def federated_page(
    guarantee: Guarantee, terms: TrustModel, rounds: int, aggregator: Aggregator, faults: Faults
) -> Page:
    """Return the report on a run that has taken `rounds` rounds."""
    page = release_page(guarantee, terms.central_plan, rounds, findings=None, validation=())
    finding = [page.finding[0]]
    if guarantee.void is None and guarantee.epsilon < math.inf:
        finding.append(terms.audience)
        finding += shared_noise_conditions(guarantee)
    if rounds < terms.rounds:
        finding.append(f"Training stopped after {rounds:,} of {terms.rounds:,} rounds. The whole plan is charged.")
    is_void = guarantee.void is not None
    highlights = [
        _epsilon_highlight("readers", guarantee.against_readers.epsilon, is_void=is_void),
        _epsilon_highlight("the server", guarantee.against_server.epsilon, is_void=is_void),
    ]
    sections = [Section("Protocol", [_protocol_table(guarantee, terms, rounds, aggregator, faults)])]
    if terms.protect == "record":
        sections.append(Section("Silos", [_silos_table(terms)]))
    sections.append(Section("Guarantee", [Preformatted(str(guarantee))]))
    return replace(
        page,
        title="A model trained privately by a federation",
        finding=finding,
        highlights=[*highlights, *page.highlights[1:]],
        advice=page.advice[-1:],
        sections=sections,
    )


def _epsilon_highlight(audience: str, epsilon: float, *, is_void: bool) -> Highlight:
    label = f"Epsilon against {audience}"
    if epsilon < math.inf:
        return Highlight(label, format_epsilon(epsilon), "void" if is_void else "")
    return Highlight(label, "none", "no guarantee")


def _protocol_table(guarantee: Guarantee, terms: Terms, rounds: int, aggregator: Aggregator, faults: Faults) -> Table:
    rows: list[tuple[str, Cell]] = [
        ("Protects", f"each {guarantee.unit}"),
        ("Trust", terms.trust),
        ("Clients", f"{terms.size:,}"),
        ("Cohort", f"{terms.cohort_size:,}, {'drawn by Poisson sampling' if terms.trusts_server else 'in turn'}"),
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
