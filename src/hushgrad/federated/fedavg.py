"""DP-FedAvg as an algorithm of the training loop: the server's side of a run, wherever the clients are."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hushgrad.accounting import Event, Guarantee, Reserve
from hushgrad.accounting.guarantee_file import decode_correlation, encode_correlation
from hushgrad.aliases import JsonObject, StateDict
from hushgrad.feasibility import Assessment
from hushgrad.federated.aggregators import Aggregator
from hushgrad.federated.clients import Setup
from hushgrad.federated.faults import Faults
from hushgrad.federated.feasibility import assess_federation
from hushgrad.federated.report import federated_page
from hushgrad.federated.round import Round
from hushgrad.federated.server import Server
from hushgrad.federated.trust import TrustModel
from hushgrad.report import Page
from hushgrad.training.algorithm import RunDocuments, Stateful, seed_from
from hushgrad.training.averaging import MovingAverage
from hushgrad.training.optimizer import OptimizerStep


class ClientLink(ABC):
    """How a server reaches its clients: in a simulation, or over a network.

    The methods that are not abstract do nothing, as suits clients that keep their own budgets elsewhere.

    Attributes:
        server: The server of the latest `connect`.
        faults: Those that are simulated.
    """

    server: Server[Any]
    faults = Faults()

    @abstractmethod
    def connect(self, terms: TrustModel, setup: Setup, optimizing: OptimizerStep, aggregator: Aggregator) -> None:
        """Build a new `server` for `terms`, and any clients that are in this process."""

    @abstractmethod
    def events(self, terms: TrustModel) -> list[Event]:
        """Return the events of a run under `terms`."""

    @abstractmethod
    def round(self) -> Round:
        """Carry the server's invitation to its cohort, and have it conclude from what comes back."""

    @abstractmethod
    def parts(self) -> Mapping[str, Stateful]:
        """Return what a checkpoint holds of the clients, by its key there."""

    @property
    def exhausted(self) -> bool:
        """Whether it is known that no client can join another round."""
        return False

    def start(self, guarantee: Guarantee) -> None:  # noqa: B027
        """Refuse a run under `guarantee` that the clients have no budget for."""

    def check_ready(self) -> None:  # noqa: B027
        """Refuse the coming round before it is begun, and so before it is spent."""

    def forfeit(self, rounds: range) -> None:  # noqa: B027
        """Count `rounds`, which were skipped, against the clients who may have joined them."""

    def write_beside(self, folder: Path, run_id: str) -> JsonObject:
        """As `Algorithm.write_beside`."""
        return {}

    def check_checkpoint(self, state: StateDict, path: Path) -> None:  # noqa: B027
        """As `Algorithm.check_checkpoint`."""

    def public_documents(self, *, finished: bool) -> JsonObject:
        """Return JSON files for `release/`, by name."""
        return {}

    def extend_page(self, page: Page) -> Page:
        """Return the release's report, with anything that the link adds to it."""
        return page


class FedAvg:
    """The `Algorithm` of a federation, simulated or deployed. A step is a round.

    Attributes:
        terms: The terms in force. After resuming, they have the checkpoint's noise.
        history: The internal figures of each round that this process has taken.
    """

    def __init__(
        self,
        terms: TrustModel,
        setup: Setup,
        link: ClientLink,
        optimizing: OptimizerStep,
        aggregator: Aggregator,
        moving_average: float | None,
    ) -> None:
        self.model = setup.model
        self.optimizing = optimizing
        self.aggregator = aggregator
        self.average = None if moving_average is None else MovingAverage(moving_average)
        self.stopping = False
        self.history: list[JsonObject] = []
        self._setup = setup
        self._link = link
        self._follow(terms, 0)

    @property
    def server(self) -> Server[Any]:
        """The server's side of the rounds."""
        return self._link.server

    @property
    def total_steps(self) -> int:
        return self.terms.rounds

    @property
    def steps_taken(self) -> int:
        return self.server.rounds

    def stepper(self) -> Callable[[], Round]:
        return self._round

    def _round(self) -> Round:
        self._link.check_ready()
        index = self.steps_taken
        try:
            finished = self._link.round()
        except BaseException:
            # Some clients may have answered, and the round must not be offered to them again.
            self.optimizing.skip(index + 1 - self.steps_taken)
            self.server.forfeit(index + 1)
            raise
        if self.average is not None:
            self.average.update(self.server.parameters)
        self.history.append({"round": index, **finished.internal})
        self.stopping = self._link.exhausted
        return finished

    def _follow(self, terms: TrustModel, start: int) -> None:
        """Set up both sides of `terms`, with fresh keys, for the rounds from `start` on."""
        self.terms = terms
        setup = replace(self._setup, insecure_seed=seed_from(self._setup.insecure_seed, start))
        self._link.connect(terms, setup, self.optimizing, self.aggregator)
        self.server.forfeit(start)

    def events(self) -> list[Event]:
        return self._link.events(self.terms)

    def feasibility(self) -> Assessment:
        decays = self.optimizing.scheduler is not None
        trained = self.server.parameters
        return assess_federation(
            self.terms, trained, self._setup.optimizer, self.optimizing.optimizer, decays=decays, model=self.model
        )

    def start(self, guarantee: Guarantee) -> None:
        self._link.start(guarantee)

    def forfeit(self, index: int) -> None:
        self._link.forfeit(range(self.steps_taken, index))
        self.optimizing.skip(index - self.steps_taken)
        self.server.forfeit(index)
        self.stopping = self._link.exhausted

    def result_weights(self) -> StateDict:
        return {} if self.average is None else self.average.weights

    def noise(self) -> JsonObject:
        noise: JsonObject = {"multipliers": [plan.noise_multiplier for plan in self.terms.plans]}
        if self.terms.reserves:
            noise["reserves"] = [list(map(vars, plan.reserves)) for plan in self.terms.plans]
        if self.terms.plans[0].correlation is not None:
            noise["correlation"] = encode_correlation(self.terms.plans[0].correlation)
        return noise

    def parts(self) -> Mapping[str, Stateful | None]:
        return {"server": self.server, "optimizing": self.optimizing, "average": self.average, **self._link.parts()}

    def future_bytes(self) -> int:
        return 0

    def write_beside(self, folder: Path, run_id: str) -> JsonObject:
        return self._link.write_beside(folder, run_id)

    def check_checkpoint(self, state: StateDict, path: Path) -> None:
        self._link.check_checkpoint(state, path)

    def restart(self, noise: JsonObject, start: int) -> None:
        terms = self.terms.with_noise(noise["multipliers"])
        if "reserves" in noise:
            terms = terms.with_reserves([[Reserve(**reserve) for reserve in own] for own in noise["reserves"]])
        if "correlation" in noise:
            terms = terms.with_correlation(decode_correlation(noise["correlation"]))
        self._follow(terms, start)

    def documents(self, steps_trained: int, *, finished: bool) -> RunDocuments:
        training = {"steps_taken": self.steps_taken, "steps_trained": steps_trained, "rounds": self.history}
        return RunDocuments(self._link.public_documents(finished=finished), {"training.json": training})

    def page(self, guarantee: Guarantee, steps_trained: int) -> Page:
        page = federated_page(guarantee, self.terms, steps_trained, self.aggregator, self._link.faults)
        return self._link.extend_page(page)
