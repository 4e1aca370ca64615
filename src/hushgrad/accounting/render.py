"""A guarantee in words: a paragraph for a compliance reader, then the details for a reviewer."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from hushgrad.accounting.correlation import CorrelatedGaussian, FixedTurns
from hushgrad.accounting.events import Event
from hushgrad.accounting.federation import Federation, Site
from hushgrad.accounting.formatting import (
    Rows,
    Statement,
    as_html,
    as_text,
    counted,
    format_epsilon,
    format_spend,
    listed,
)
from hushgrad.accounting.reserves import PREPROCESSING
from hushgrad.accounting.search import Search
from hushgrad.accounting.shared_noise import SharedNoise

if TYPE_CHECKING:
    from hushgrad.accounting.plan import Plan

_WEAK_EPSILON = 10
_MAX_SITES_SHOWN = 20

CHANGES = {
    "add-remove": "added to the data or removed from it",
    "zero-out": "left in place but made to contribute nothing",
    "replace": "replaced by any other",
}
AUDIENCE_NAMES = {"readers": "readers of the model", "server": "the server"}
_WHO_ADDS_NOISE = {
    "central": "the server adds the noise",
    "local": "each site adds its own noise",
    "distributed": "the sites add shares of the noise, and only the sum is seen",
}
_NEVER_COVERED = (
    "pretraining: any data that the initial weights were trained on",
    "tuning or other choices made by looking at the same data, unless charged above",
    "other runs and releases on the same data that are not listed above, whose costs add to this one",
)


class GuaranteeFacts(Protocol):
    """The members of a `Guarantee` that its statement shows. That class imports this module, to print itself."""

    @property
    def epsilon(self) -> float: ...
    @property
    def delta(self) -> float: ...
    @property
    def unit(self) -> str: ...
    @property
    def adjacency(self) -> str: ...
    @property
    def dataset_size(self) -> int: ...
    @property
    def accountant(self) -> str: ...
    @property
    def events(self) -> Sequence[Event]: ...
    @property
    def search(self) -> Search | None: ...
    @property
    def federation(self) -> Federation | None: ...
    @property
    def sites_per_person(self) -> int: ...
    @property
    def trust(self) -> str: ...
    @property
    def initial_weights(self) -> str: ...
    @property
    def public(self) -> tuple[str, ...]: ...
    @property
    def not_covered(self) -> tuple[str, ...]: ...
    @property
    def void(self) -> str | None: ...
    @property
    def weights_sha256(self) -> str | None: ...
    @property
    def run_id(self) -> str | None: ...
    @property
    def version(self) -> str: ...
    @property
    def own(self) -> "GuaranteeFacts": ...
    @property
    def inherited(self) -> Sequence["GuaranteeFacts"]: ...
    @property
    def against_readers(self) -> "GuaranteeFacts": ...
    @property
    def against_server(self) -> "GuaranteeFacts": ...
    def views(self) -> Mapping[str, "GuaranteeFacts"]: ...


def statement(guarantee: GuaranteeFacts) -> str:
    """Return the text of guarantee.txt."""
    return as_text(statement_blocks(guarantee))


def statement_html(guarantee: GuaranteeFacts) -> str:
    """Return the statement as HTML for a notebook."""
    return as_html(statement_blocks(guarantee))


def statement_blocks(guarantee: GuaranteeFacts) -> Statement:
    """Return the statement's opening paragraph and its groups of rows."""
    blocks: Statement = [_opening(guarantee), _terms(guarantee)]
    if guarantee.search is not None:
        blocks.append(_search_rows(guarantee.search))
    if guarantee.federation is not None:
        blocks.append(_federation_rows(guarantee, guarantee.federation))
    blocks += [_event_rows(number, event) for number, event in enumerate(guarantee.events, 1)]
    blocks += [_inherited_rows(number, earlier) for number, earlier in enumerate(guarantee.inherited, 1)]
    return [*blocks, _scope(guarantee)]


def plan_rows(plan: "Plan") -> Rows:
    """Return the sizes, length and noise of a run."""
    found = [
        ("Units", f"{plan.size:,}"),
        ("Batch size", f"{plan.batch_size:,}"),
        ("Sampling", plan.sampling),
        ("Steps", f"{plan.steps:,}"),
        ("Noise", "correlated across steps" if plan.correlation else "independent in each step"),
        ("Noise multiplier", f"{plan.noise_multiplier:.4g}"),
        ("Delta", format_epsilon(plan.delta)),
        ("Adjacency", plan.adjacency),
    ]
    return found + listed("Budget set aside", (f"{each.share:.1%} for {each.purpose}" for each in plan.reserves))


def breakdown(guarantee: GuaranteeFacts) -> list[str]:
    """Return a line for each part of a guarantee that inherits or covers a search, and no lines for any other."""

    def line(name: str, part: GuaranteeFacts) -> str:
        search = "" if part.search is None else f", for a search of {part.search.mean_trials:g} trials on average"
        return f"  {name}: {format_spend(part.epsilon, part.delta)}{search}"

    lines = [line(f"Inherited {number}", earlier) for number, earlier in enumerate(guarantee.inherited, 1)]
    if lines or guarantee.search is not None:
        lines.append(line("This release", guarantee.own))
    return lines


def where_people_appear(guarantee: GuaranteeFacts) -> str:
    """Return the sentence that says at how many sites one person may appear."""
    if guarantee.sites_per_person == 1:
        return "A person may appear at one site only; whoever appears at more is protected less."
    return f"A person may appear at up to {guarantee.sites_per_person} sites, and the figures cover them together."


def shared_noise_conditions(guarantee: GuaranteeFacts) -> list[str]:
    """Return the conditions on which distributed noise rests, in this release and in those that it inherits."""
    found = [
        lead + _conditions(part.federation.shared_noise, part.federation)
        for lead, part in [("", guarantee), *(("For an earlier release: ", part) for part in guarantee.inherited)]
        if part.federation is not None and part.federation.shared_noise is not None
    ]
    return list(dict.fromkeys(found))


def _conditions(noise: SharedNoise, federation: Federation) -> str:
    groups = federation.secure_sums
    among = f"any one group's {noise.clients:,} or more" if groups else f"a round's {noise.clients:,}"
    text = f"It needs a server that follows the protocol, and at most {noise.corrupt:,} of {among}"
    alone = "" if noise.corrupt else " It does not hold against a client, which can take its own noise out of the sum."
    apart = (
        " The server and the key holder, which decrypts each sum, must not collude." if federation.key_holder else ""
    )
    return f"{text} clients sharing what they know, with it or with each other.{apart}{alone}"


def _audiences(guarantee: GuaranteeFacts, federation: Federation) -> str:
    """Against whom the opening's figures hold, and what holds against the other audience."""
    text = f"That holds against {AUDIENCE_NAMES[federation.binds]}"
    if federation.trust == "central" and federation.secure_sums:
        text += ", but not against a client, as a secure sum tells its members how many were drawn"
    if federation.audience is not None:
        text += ". "
    elif federation.binds == "readers":
        text += f". THERE IS NO GUARANTEE AGAINST THE SERVER: {guarantee.against_server.trust}. "
    else:
        epsilon = format_epsilon(guarantee.against_readers.epsilon)
        sent = _sent(federation)
        text += f", which sees who takes part and {sent}. Against readers of the model, epsilon is {epsilon}. "
    if _built_on(guarantee) and federation.binds == "server":
        text += "If an earlier release trusted this server, nothing bounds what it saw then. "
    return f"{text}{where_people_appear(guarantee)} "


def _sent(federation: Federation) -> str:
    """What a server that is not trusted sees of the sites' contributions."""
    sums = federation.secure_sums
    summed = (
        f"for each of {sums:,} groups the sum of what its members send" if sums > 1 else "the sum of what they send"
    )
    if federation.shared_noise is not None:
        return summed
    return f"{summed}. It would hold even if the server saw all that they send" if sums else "all that they send"


def _built_on(guarantee: GuaranteeFacts) -> int:
    """How many inherited releases came earlier. A federation's evaluation is added as one, but comes with the model."""
    return sum(part.federation is None or part.events[0].purpose != "evaluation" for part in guarantee.inherited)


def _opening(guarantee: GuaranteeFacts) -> str:
    if guarantee.void is not None:
        return (
            f"THIS GUARANTEE IS VOID: {guarantee.void.rstrip('.')}. Treat the result as having no privacy "
            "protection. The figures below say only what would otherwise have held."
        )
    epsilon = guarantee.epsilon
    federation = guarantee.federation
    if federation is not None and (federation.trust, federation.binds) == ("central", "server"):
        return f"THERE IS NO PRIVACY GUARANTEE AGAINST THE SERVER: {guarantee.trust}. Epsilon is infinite."
    if epsilon == math.inf:
        return "THERE IS NO PRIVACY GUARANTEE: a step added little or no noise, so epsilon is infinite."
    claim = (
        f"This result is differentially private, with epsilon {format_epsilon(epsilon)} and delta "
        f"{format_epsilon(guarantee.delta)}. It protects each single unit of the data, where the unit is: "
        f"{guarantee.unit}. Had any one unit been {CHANGES[guarantee.adjacency]}, the chance of any "
        "conclusion that someone draws from the result would have changed by at most "
    )
    factor = format_epsilon(math.exp(epsilon)) if epsilon <= _WEAK_EPSILON else f"e^{format_epsilon(epsilon)}"
    slack = f", plus {format_epsilon(guarantee.delta)}" if guarantee.delta else ""
    claim += f"a factor of {factor}{slack}, whatever else they know. "
    if federation is not None:
        claim += _audiences(guarantee, federation)
    claim += "".join(f"{condition} " for condition in shared_noise_conditions(guarantee))
    covered = _also_covered(guarantee)
    if covered:
        claim += f"The figures also cover {', and '.join(covered)}. "
    if epsilon > _WEAK_EPSILON:
        claim += "An epsilon this large gives little formal protection. "
    return claim + (
        "Smaller numbers mean stronger protection. Patterns shared by many units are not hidden, and a "
        "person whose data spans several units is protected less."
    )


def _also_covered(guarantee: GuaranteeFacts) -> list[str]:
    """Return a phrase for each thing that the figures cover beside the training."""
    covered = []
    if any(event.purpose == PREPROCESSING for event in guarantee.events):
        covered.append("what was learned from the data to encode it")
    if guarantee.search is not None:
        covered.append("the search that chose its settings")
    earlier = _built_on(guarantee)
    if earlier:
        covered.append(f"{counted(earlier, 'earlier release')} that it builds on")
    if earlier < len(guarantee.inherited):
        covered.append("the evaluation at the sites")
    return covered


def _terms(guarantee: GuaranteeFacts) -> Rows:
    void = " (VOID)" if guarantee.void is not None else ""
    size_status = "a declared figure" if guarantee.adjacency == "add-remove" else "treated as public"
    own = guarantee.own
    own_part = [("This run's part", format_spend(own.epsilon, own.delta))] if guarantee.inherited else []
    return [
        ("Epsilon", format_epsilon(guarantee.epsilon) + void),
        ("Delta", format_epsilon(guarantee.delta)),
        *own_part,
        ("Unit", guarantee.unit),
        ("Adjacency", f"{guarantee.adjacency}: one unit is {CHANGES[guarantee.adjacency]}"),
        ("Data set size", f"{guarantee.dataset_size:,} units; the size is {size_status}"),
        ("Accountant", guarantee.accountant),
    ]


def _federation_rows(guarantee: GuaranteeFacts, federation: Federation) -> Rows:
    found = [
        ("Federation", f"{counted(federation.rounds, 'round')}; {_WHO_ADDS_NOISE[federation.trust]}"),
        ("  Sites a person", f"at most {federation.sites_per_person}"),
    ]
    for name, view in guarantee.views().items():
        held = view.epsilon < math.inf
        figures = f"{format_spend(view.epsilon, view.delta)} ({view.adjacency})" if held else "no guarantee"
        found.append((f"  {name.replace('_', ' ').capitalize()}", figures))
    if federation.secure_sums:
        noised = "without noise" if federation.trust == "central" else "with the noise in it"
        found.append(("  Server sees", f"{counted(federation.secure_sums, 'secure sum')} a round, each {noised}"))
    if federation.shared_noise is not None:
        found += listed("  Secure sum", _shared_noise_facts(federation.shared_noise, federation))
    if federation.sites:
        shown = [_site_in_brief(site) for site in federation.sites[:_MAX_SITES_SHOWN]]
        hidden = federation.sites[_MAX_SITES_SHOWN:]
        if hidden:
            shown.append(f"and {sum(site.count for site in hidden):,} more, which the guarantee's file lists")
        found += listed("  Sites", shown)
    if len(federation.sites) > 1:
        found.append(("  Events below", "those of one site"))
    return found + listed("  Readers see", map(_in_brief, federation.reader_events))


def _shared_noise_facts(noise: SharedNoise, federation: Federation) -> list[str]:
    whole = "group" if federation.secure_sums else "round"
    return [
        f"of {noise.clients:,} clients, {noise.corrupt:,} may be corrupt and {noise.dropouts:,} may drop out; only the "
        f"noise of the other {noise.honest:,} is counted, and a {whole} with more dropouts releases nothing",
        f"{noise.length:,} rotated values on a grid on which the threshold is {noise.threshold:,} steps; after "
        f"{noise.rounding} rounding, one unit moves them by at most {math.ceil(noise.sensitivity):,}",
        f"each client adds discrete Gaussian noise of scale {noise.scale:.6g} steps",
        f"the events are Gaussian releases from which the sums could be computed, but for a chance of "
        f"{format_epsilon(federation.failure)}, which is charged to delta",
    ]


def _site_in_brief(site: Site) -> str:
    size = counted(site.size, "unit") if site.count == 1 else f"{site.count:,} alike, of {counted(site.size, 'unit')}"
    return f"{site.name} ({size}): {'; '.join(map(_in_brief, site.events))}"


def _event_rows(number: int, event: Event) -> Rows:
    failure = f"{format_epsilon(event.failure)}, the chance that a value passes a threshold because of one unit"
    found = [
        (f"Event {number}", event.purpose),
        ("  Clipped", event.query.contribution),
        ("  Threshold", f"{event.query.norm.upper()} norm {event.query.bound!r}"),
        ("  Threshold choice", event.query.bound_choice),
        ("  Normalisation", event.query.normalisation),
        *listed("  Details", event.query.details),
        ("  Sampling", event.sampling.describe()),
        ("  Noise", event.noise.describe()),
        ("  Steps", f"{event.steps:,}"),
        *([("  Charged to delta", failure)] if event.failure else []),
    ]
    return [(label, _with_short_numbers(value)) for label, value in found]


def _with_short_numbers(text: str) -> str:
    """Return `text` with each long decimal rounded to six digits. guarantee.json has them in full."""
    return re.sub(r"\b\d+\.\d{8,}(?:e[+-]\d+)?\b", lambda number: f"{float(number.group()):.6g}", text)


def _search_rows(search: Search) -> Rows:
    return [
        ("Search", "the events below are those of the best of several trials; the whole search is charged"),
        ("  Trials", f"a random, secret number: {search.distribution}, with mean {search.mean_trials:g}"),
        ("  Settings", "drawn at random for each trial, which is charged as the costliest candidate"),
        ("  Kept secret", "the number of trials, and the settings, scores and weights of all but the best"),
        *listed("  Candidates", ["; ".join(map(_in_brief, events)) for events in search.candidates]),
        *listed("  Charged once", map(_in_brief, search.beside)),
    ]


def _inherited_rows(number: int, earlier: GuaranteeFacts) -> Rows:
    search = [] if earlier.search is None else [f"a search of {earlier.search.mean_trials:g} trials on average"]
    return [
        (f"Inherited {number}", f"{format_spend(earlier.epsilon, earlier.delta)}, added in full"),
        *listed("  Spent on", [*search, *map(_in_brief, earlier.events)], repeats=True),
        ("  Data set size", f"{earlier.dataset_size:,} units"),
        ("  Trust", earlier.trust),
        ("  Initial weights", earlier.initial_weights),
        *_identity(earlier, "  "),
    ]


def _in_brief(event: Event) -> str:
    if isinstance(event.noise, CorrelatedGaussian):
        noise = "correlated noise"
    else:
        noise = "noise" if event.noise.kind == "gaussian" else f"{event.noise.kind.capitalize()} noise"
    rate = "" if isinstance(event.sampling, FixedTurns) else f" rate {event.sampling.rate:.4g}"
    return (
        f"{event.purpose}: {counted(event.steps, 'step')}, {event.sampling.kind}{rate}, "
        f"{noise} multiplier {event.noise.noise_multiplier:.4g}"
    )


def _identity(guarantee: GuaranteeFacts, indent: str = "") -> Rows:
    run = [] if guarantee.run_id is None else [(f"{indent}Run", guarantee.run_id)]
    return [(f"{indent}Weights SHA-256", guarantee.weights_sha256 or "none recorded"), *run]


def _scope(guarantee: GuaranteeFacts) -> Rows:
    return [
        ("Trust", guarantee.trust),
        ("Initial weights", guarantee.initial_weights),
        *listed("Taken as public", guarantee.public),
        *listed("Not covered", _NEVER_COVERED + guarantee.not_covered),
        *_identity(guarantee),
        ("Hushgrad version", guarantee.version),
    ]
