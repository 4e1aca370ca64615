"""What the guarantee of a federated run says, beside its numbers."""

from collections.abc import Sequence
from dataclasses import replace

from hushgrad.accounting import ClippedSum, Event, Federation, Guarantee, SharedNoise, Site
from hushgrad.accounting.wording import counted
from hushgrad.federated.terms import Terms
from hushgrad.training import Provenance
from hushgrad.training.statement import guarantee_of

CLIENT = "client"

_TRUST = {
    "central": "the server and the network, since updates travel without noise, and who took part in a round must "
    "stay secret; readers of the released model need not be trusted",
    "local": "only the machine that holds the unit's data, which adds the noise itself; neither the server, the other "
    "clients nor readers of the model need be trusted. In a simulation, one machine holds everybody's data",
    "distributed": "the machine that holds the unit's data; the server and all the clients, to follow the secure sum's "
    "protocol, over connections that nobody can alter; and all but the stated number of a round's clients, to add "
    "their share of the noise and keep it secret. A client knows its own share, so one that studies the model counts "
    "towards that number. In a simulation, one machine holds everybody's data",
}
_SUMMED_TRUST = {
    "central": "the server, which sees the sum of a round's updates without noise; the network, as who took part in a "
    "round must stay secret; and the clients, to clip their own updates, to follow the secure sum's protocol, and to "
    "keep secret how many were drawn, which it tells them; other readers of the released model need not be trusted",
    "local": f"{_TRUST['local']}. Secure sums hide single updates from a server that follows their protocol, but the "
    "figures do not rest on them",
    "distributed": _TRUST["distributed"].replace("a round's clients", "the clients in the unit's own group"),
}
_SEEN = "which clients take part in each round, and when they drop out"


def site_name(silo: int) -> str:
    return f"silo {silo}"


def update_query(terms: Terms, provenance: Provenance) -> ClippedSum:
    """A client's whole update as the thing that is clipped."""
    cap = terms.weight_cap
    weighted = "" if cap is None else f"after clipping, an update is scaled by its client's examples over {cap}, or 1; "
    summed = "the noised sum" if terms.trust == "central" else "the sum of the noised updates"
    if terms.trust == "central" and terms.secure_sum:
        weighted += "each update is rounded towards zero, and a lost secure sum is run again among those who remain; "
    return ClippedSum(
        contribution="each client's whole update in a round: the global weights less those that it trained from them",
        bound=terms.policy.sensitivity,
        norm="l1" if terms.noise == "laplace" else "l2",
        bound_choice=provenance.threshold_choice,
        normalisation=f"{weighted}{summed} is divided by the planned size of a cohort, {terms.cohort_size}",
    )


def federated_guarantee(
    terms: Terms,
    events: Sequence[Event],
    sites: Sequence[Site],
    provenance: Provenance,
    *,
    unit: str,
    seed: str | None,
    shared_noise: SharedNoise | None = None,
) -> Guarantee:
    """Of a run whose server releases `events`, or whose `sites` release their own."""
    federation = Federation(
        trust=terms.trust,
        rounds=terms.rounds,
        sites=tuple(sites),
        sites_per_person=terms.sites_per_person,
        shared_noise=shared_noise,
        secure_sums=terms.sums if terms.secure_sum else 0,
    )
    if sites:
        events = federation.costliest(terms.delta, terms.adjacency).events
        sizes = [] if terms.protect == "client" else ["the number of units in each silo"]
        provenance = replace(provenance, public=(_SEEN, *sizes, *provenance.public))
    size = terms.size if terms.protect == "client" else sum(site.size for site in sites)
    plain = guarantee_of(events, replace(terms.plans[0], size=size), provenance, unit=unit, ranks=1, seed=seed)
    beyond = f"a person whose data is at more than {counted(terms.sites_per_person, 'client')}"
    # Where the client is the unit, that is the only way for a person to span several.
    others = plain.not_covered[1:] if terms.protect == "client" else plain.not_covered
    trust = (_SUMMED_TRUST if terms.secure_sum else _TRUST)[terms.trust]
    return replace(plain, federation=federation, trust=trust, not_covered=(beyond, *others))
