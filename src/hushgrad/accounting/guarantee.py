"""A privacy guarantee that a reviewer can read, and can recompute from its file alone."""

import json
import math
import os
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

from hushgrad import checks
from hushgrad.accounting import guarantee_file, limits
from hushgrad.accounting.composition import composed_epsilon, failure_of, plan_of
from hushgrad.accounting.correlation import CorrelatedGaussian, CyclicPoisson, FixedTurns
from hushgrad.accounting.events import ADJACENCIES, Event, Gaussian, Laplace, Poisson
from hushgrad.accounting.federation import Federation, Site
from hushgrad.accounting.formatting import counted, format_epsilon
from hushgrad.accounting.numerics import decimal_sum, rounded_down, rounded_up
from hushgrad.accounting.render import statement, statement_html
from hushgrad.accounting.search import Search
from hushgrad.aliases import FilePath, JsonObject
from hushgrad.errors import DataError, SettingError
from hushgrad.version import __version__

# Another platform or version may choose another grid, which moves the bound by less than this.
_RELATIVE_TOLERANCE = 5e-4
_ABSOLUTE_TOLERANCE = 1e-7

_INHERITED_VOID = "it builds on a release whose guarantee is void: "
_SERVER_SEES_ALL = (
    "the server sees who takes part, and what they contribute before any noise is added, so nothing protects them "
    "from it"
)
_SERVER_SEES_SUM = (
    "the server sees who takes part, and the sum of what they contribute before any noise is added. No epsilon holds "
    "for that sum, and where only one takes part it is that one's contribution"
)
_READERS_TRUST = "readers of the model need not be trusted: all they see is computed from what the server receives"
_NOISIER_FOR_READERS = "the server and the other sites, to keep each site's own noised contribution from readers"

# Keyed by everything that epsilon depends on, so a copy is cheap and a changed copy is never stale.
_cached_epsilon = lru_cache(maxsize=64)(composed_epsilon)


@dataclass(frozen=True, kw_only=True)
class Guarantee:
    """An (epsilon, delta) guarantee. The events are the source of truth: epsilon is derived from them.

    `str(guarantee)` is its statement in words. `Guarantee.read` opens a stored one and recomputes its epsilon.

    Attributes:
        events: Every noised release that is charged; after a search, those of the winning trial; in a federation
            whose sites add their own noise, those of one site.
        delta: The delta at which epsilon is stated, the inherited deltas included. 0 needs Laplace noise.
        unit: What is protected, such as "example" or "patient".
        adjacency: How neighbouring data sets differ: "add-remove", "zero-out" or "replace".
        dataset_size: The public number of units; under "add-remove", a declared figure.
        trust: Who must be trusted for the guarantee to hold.
        initial_weights: Where the weights came from before training.
        public: What was taken as public, and so not charged.
        not_covered: What else the guarantee says nothing about.
        void: Why the guarantee does not hold, if it does not.
        weights_sha256: The hash of the released weights.
        version: The version of Hushgrad that made the guarantee.
        run_id: 32 random hex digits, which name the run in ledgers and checkpoints.
        search: The search that chose this result, if one did. It is charged in place of `events`.
        inherited: Up to 256 earlier releases that this one builds on, each with only its own spend. See `after`.
        federation: How a federated run was arranged. Epsilon is then against readers of the model under central
            trust, and otherwise against the server.

    Raises:
        SettingError: A field is out of range, or the fields contradict each other.
    """

    events: tuple[Event, ...]
    delta: float
    unit: str
    adjacency: str
    dataset_size: int
    trust: str
    initial_weights: str
    public: tuple[str, ...] = ()
    not_covered: tuple[str, ...] = ()
    void: str | None = None
    weights_sha256: str | None = None
    version: str = __version__
    run_id: str | None = None
    search: Search | None = None
    inherited: tuple["Guarantee", ...] = ()
    federation: Federation | None = None

    def __post_init__(self) -> None:
        if not plan_of(self.events):
            raise SettingError("events must hold at least one Event, but is empty.")
        checks.choice("adjacency", self.adjacency, ADJACENCIES)
        for name in ("unit", "trust", "initial_weights", "version"):
            limits.text(name, getattr(self, name))
        if self.void is not None:
            limits.text("void", self.void)
        for name, length in (("weights_sha256", 64), ("run_id", 32)):
            if getattr(self, name) is not None:
                limits.hex_digits(name, getattr(self, name), length)
        if self.search is not None:
            limits.instance("search", self.search, Search)
            if not self.search.includes(self.events):
                raise SettingError("events must have the sampling, noise and steps of one of the search's candidates.")
        if self.federation is not None:
            limits.instance("federation", self.federation, Federation)
            if self.search is not None:
                raise SettingError("A search over federated runs cannot be accounted: give search or federation.")
            self.federation.check(self.events, self.adjacency)
            self._check_federated_patterns()
        limits.instance("inherited", self.inherited, tuple, list)
        limits.set_fields(
            self,
            events=tuple(self.events),
            delta=limits.delta(self.delta, pure=self._pure),
            dataset_size=checks.count("dataset_size", self.dataset_size),
            public=limits.texts("public", self.public),
            not_covered=limits.texts("not_covered", self.not_covered),
            inherited=tuple(self.inherited),
        )
        self._check_inherited()

    def _check_federated_patterns(self) -> None:
        """A federation's turns are public and go by a client's number, and a person may be at several clients."""
        for event in self.events:
            is_shifted = isinstance(event.sampling, FixedTurns) and self.adjacency == "add-remove"
            if is_shifted or isinstance(event.sampling, CyclicPoisson):
                raise SettingError(
                    "In a federation, correlated noise needs fixed turns, and adjacency 'zero-out' or 'replace'."
                )

    def _check_inherited(self) -> None:
        limits.at_most("the number of inherited releases", len(self.inherited), limits.MAX_INHERITED)
        for earlier in self.inherited:
            limits.instance("each of inherited", earlier, Guarantee)
            if (earlier.unit, earlier.adjacency) != (self.unit, self.adjacency):
                raise SettingError(
                    f"The earlier release protects one {earlier.unit!r} under {earlier.adjacency}, but this one "
                    f"protects one {self.unit!r} under {self.adjacency}. Their costs cannot be added: "
                    "use the earlier unit and adjacency."
                )
            if earlier.sites_per_person < self.sites_per_person:
                raise SettingError(
                    f"The earlier release covers a person at {counted(earlier.sites_per_person, 'site')}, but this one "
                    f"is to cover {self.sites_per_person}. Their costs cannot be added: lower sites_per_person."
                )
            if earlier.run_id is not None and earlier.run_id == self.run_id:
                raise SettingError(f"A run cannot inherit from itself, but both have the run_id {self.run_id}.")
            if earlier.inherited or (earlier.void is not None and self.void is None):
                raise SettingError("inherited must be flat, and void only if this guarantee is. Build it with after().")
        if self._own_delta < limits.MIN_DELTA and not (self._pure and self._own_delta == 0):
            raise SettingError(f"delta must be above the total of the inherited deltas, but is {self.delta!r}.")

    @property
    def _pure(self) -> bool:
        """Whether a delta of 0 makes sense. A step without noise has an infinite epsilon at any delta."""
        events = [*self.events, *(event for site in self.sites for event in site.events)]
        return self.search is None and all(
            isinstance(event.noise, Laplace) or event.noise.noise_multiplier == 0 for event in events
        )

    @property
    def _own_delta(self) -> float:
        return rounded_down(decimal_sum([self.delta, *(-earlier.delta for earlier in self.inherited)]))

    @property
    def own(self) -> Self:
        """This release's spend alone, without what it inherits."""
        return replace(self, delta=self._own_delta, inherited=()) if self.inherited else self

    @property
    def epsilon(self) -> float:
        """An upper bound on the whole cost, what is inherited included. It means nothing if `void` is set."""
        if self.inherited:
            parts = [part.epsilon for part in (*self.inherited, self.own)]
            return math.inf if math.inf in parts else rounded_up(decimal_sum(parts))
        if self.search is not None:
            return self.search.epsilon(delta=self.delta, adjacency=self.adjacency)
        if self.federation is not None:
            return self.federation.epsilon(self.events, self.delta, self.adjacency)
        return float(_cached_epsilon(self.events, delta=self.delta, adjacency=self.adjacency))

    @property
    def failure(self) -> float:
        """The part of this release's own delta that goes to the failure probability of count thresholds."""
        if self.federation is not None:
            return self.federation.threshold_failure(self.events)
        return failure_of(self.events if self.search is None else self.search.beside)

    @property
    def accountant(self) -> str:
        """A description of how epsilon was bounded."""
        method = "the smaller of two upper bounds: privacy loss distribution (PLD) and Renyi (RDP)"
        if self.search is not None:
            method = "Renyi (RDP), with Papernot and Steinke's bound for the best of a random number of trials"
        elif self._pure and self._own_delta == 0:
            method = "pure epsilon: the releases' epsilons are added"
        if any(isinstance(event.noise, CorrelatedGaussian) for event in self.events):
            method += ", for independent Gaussian releases from which the steps with correlated noise could be computed"
        if self.federation is not None and self.federation.failure:
            method += ", for the Gaussian mechanism that covers the shares; the secure sums' failures go to delta"
        if self.failure:
            method += "; the chance that a threshold fails is taken out of delta first"
        if len(self.sites) > 1 or self.sites_per_person > 1:
            most = self.sites_per_person
            method += "; for the costliest site" if most == 1 else f"; bounded over any {most} sites together"
        if self.inherited:
            method += "; the inherited epsilons and deltas are added"
        return method

    @property
    def sites(self) -> tuple[Site, ...]:
        """The sites that add noise of their own."""
        return () if self.federation is None else self.federation.sites

    @property
    def sites_per_person(self) -> int:
        """The most sites at which one person may appear and be covered; 1 outside a federation."""
        return 1 if self.federation is None else self.federation.sites_per_person

    @property
    def against_readers(self) -> Self:
        """The guarantee against anyone who sees the model after every round, and nothing else."""
        if self.federation is None or self.federation.audience == "readers":
            return self
        federation = replace(self.federation, audience="readers", reader_events=())
        if self.federation.binds == "readers":
            return replace(self, federation=federation)
        # The model is computed from what the server sees, so whatever holds against the server holds here too.
        derived = replace(self, federation=federation, trust=self.trust if federation.shared_noise else _READERS_TRUST)
        if not self.federation.reader_events or self._own_delta == 0:
            return derived
        events = self.federation.reader_events
        federation = replace(federation, sites=())
        noisier = replace(self, events=events, federation=federation, trust=_NOISIER_FOR_READERS)
        return min(derived, noisier, key=lambda view: view.epsilon)

    @property
    def against_server(self) -> Self:
        """The guarantee against whoever coordinates the run. If they are trusted, its epsilon is infinite."""
        federation = self.federation
        if federation is not None and federation.binds == "server":
            return replace(self, federation=replace(federation, audience="server", reader_events=()))
        if federation is not None and federation.trust != "central":
            raise SettingError("This is only the guarantee against readers. Ask the run's own for against_server.")
        unnoised = Gaussian(noise_multiplier=0)
        seen = _SERVER_SEES_SUM if federation is not None and federation.secure_sums else _SERVER_SEES_ALL
        return replace(
            self.own,
            events=tuple(replace(event, sampling=Poisson(rate=1), noise=unnoised) for event in self.events),
            adjacency="replace" if self.adjacency == "replace" else "zero-out",
            trust=self.trust if federation is None else seen,
            search=None,
            federation=None if federation is None else replace(federation, audience="server"),
        )

    def views(self) -> dict[str, Self]:
        """Return `against_readers` and `against_server` by name; nothing unless this is a whole federated run's."""
        if self.federation is None or self.federation.audience is not None:
            return {}
        return {"against_readers": self.against_readers, "against_server": self.against_server}

    def at_site(self, name: str) -> Self:
        """Narrow the guarantee to the data of one site.

        Args:
            name: The site's name.

        Returns:
            The guarantee that this site's own ledger is charged.

        Raises:
            SettingError: No site has that name.
        """
        site = next((site for site in self.sites if site.name == name), None)
        if site is None or self.federation is None:
            raise SettingError(f"name must be that of one of the guarantee's sites, but is {name!r:.80}.")
        alone = replace(self.federation, sites=(replace(site, count=1),), sites_per_person=1, reader_events=())
        return replace(self, events=site.events, dataset_size=site.size, federation=alone)

    def with_failure_at_most(self, failure: float) -> Self:
        """Give the count thresholds a lower failure probability, for a site that raises its own thresholds to match.

        Args:
            failure: The most that any event may have, at one site.

        Returns:
            The guarantee for that site's data.
        """

        def lowered(events: tuple[Event, ...]) -> tuple[Event, ...]:
            return tuple(replace(event, failure=min(event.failure, failure)) for event in events)

        federation = self.federation
        if federation is not None:
            sites = tuple(replace(site, events=lowered(site.events)) for site in federation.sites)
            federation = replace(federation, sites=sites)
        return replace(self, events=lowered(self.events), federation=federation)

    def after(self, earlier: "Guarantee") -> Self:
        """Add the cost of a release that this result builds on, such as by starting from its weights.

        The later settings were chosen after seeing the earlier release, so the epsilons and deltas are summed.

        Args:
            earlier: The guarantee of that release.

        Returns:
            A guarantee that covers both. It is void if either is.

        Raises:
            SettingError: The two differ in unit or adjacency, or the earlier covers a person at fewer sites.
        """
        limits.instance("earlier", earlier, Guarantee)
        # A run that is reached along two lines of descent happened once.
        parts = (*earlier.inherited, earlier.own)
        added = [part for part in parts if part.run_id is None or part not in self.inherited]
        void = self.void
        if void is None and earlier.void is not None:
            void = earlier.void if earlier.void.startswith(_INHERITED_VOID) else _INHERITED_VOID + earlier.void
        return replace(
            self,
            inherited=(*self.inherited, *added),
            delta=rounded_up(decimal_sum([self.delta, *(part.delta for part in added)])),
            public=tuple(dict.fromkeys(self.public + earlier.public)),
            not_covered=tuple(dict.fromkeys(self.not_covered + earlier.not_covered)),
            void=void,
        )

    def __str__(self) -> str:
        return statement(self)

    def _repr_html_(self) -> str:
        return statement_html(self)

    def to_dict(self) -> JsonObject:
        """Return the content of guarantee.json as plain data, in which an infinite epsilon is None."""
        federation = (
            {} if self.federation is None else {"federation": guarantee_file.encode_federation(self.federation)}
        )
        return {
            "format": guarantee_file.FORMAT,
            "format_version": guarantee_file.FORMAT_VERSION,
            "void": self.void,
            "epsilon": guarantee_file.encode_epsilon(self.epsilon),
            "delta": self.delta,
            "unit": self.unit,
            "adjacency": self.adjacency,
            "dataset_size": self.dataset_size,
            "accountant": self.accountant,
            "events": [guarantee_file.encode_event(event) for event in self.events],
            **self._view_summaries(),
            **federation,
            "search": None if self.search is None else guarantee_file.encode_search(self.search),
            "inherited": [earlier.to_dict() for earlier in self.inherited],
            "trust": self.trust,
            "initial_weights": self.initial_weights,
            "public": list(self.public),
            "not_covered": list(self.not_covered),
            "weights_sha256": self.weights_sha256,
            "run_id": self.run_id,
            "version": self.version,
        }

    def _view_summaries(self) -> dict[str, dict[str, object]]:
        return {
            name: {
                "epsilon": guarantee_file.encode_epsilon(view.epsilon),
                "delta": view.delta,
                "adjacency": view.adjacency,
                "trust": view.trust,
            }
            for name, view in self.views().items()
        }

    def to_json(self) -> str:
        """Return the text of guarantee.json."""
        return json.dumps(self.to_dict(), indent=2, allow_nan=False) + "\n"

    @classmethod
    def from_dict(cls, data: object) -> Self:
        """Rebuild a guarantee from plain data, and check the epsilon that it states.

        Args:
            data: What `to_dict` returned, in this or an earlier version.

        Returns:
            The guarantee, whose epsilon is recomputed from its events.

        Raises:
            DataError: The data is malformed, is in a newer format, or understates its epsilon.
        """
        try:
            settings, views = guarantee_file.decode(data, cls)
            settings["inherited"] = [cls.from_dict(earlier) for earlier in settings["inherited"]]
            guarantee = cls(**settings)
            guarantee_file.check_views(views, guarantee._view_summaries())
            claims = [(data, guarantee), *((views[name], view) for name, view in guarantee.views().items())]
            epsilons = [(guarantee_file.stated_epsilon(claim), part.epsilon) for claim, part in claims]
        except (SettingError, OverflowError, RecursionError) as error:
            raise DataError(f"The guarantee is malformed: {error}") from error
        for stated, cost in epsilons:
            if stated < cost * (1 - _RELATIVE_TOLERANCE) - _ABSOLUTE_TOLERANCE:
                raise DataError(
                    f"The guarantee states epsilon {stated!r}, but its events cost {format_epsilon(cost)}. "
                    "It was altered or damaged: do not rely on it, and get the original."
                )
        return guarantee

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Rebuild a guarantee from the text of its file, as `from_dict` does from plain data.

        Args:
            text: The text of a guarantee.json.

        Returns:
            The guarantee.

        Raises:
            DataError: The text is not strict JSON, or `from_dict` refuses it.
        """
        return cls.from_dict(guarantee_file.parse(text))

    @classmethod
    def read(cls, path: FilePath) -> Self:
        """Open a stored guarantee, and check the epsilon that it states.

        Args:
            path: A JSON file, a release folder, or a run folder that holds `release/`.

        Returns:
            The guarantee, whose epsilon is recomputed from its events.

        Raises:
            DataError: There is no guarantee at `path`, or it is malformed or understates its epsilon.
        """
        limits.instance("path", path, str, os.PathLike)
        file, text = guarantee_file.load(path)
        try:
            return cls.from_json(text)
        except DataError as error:
            raise DataError(f"{str(file)!r}: {error}") from error
