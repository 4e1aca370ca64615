"""The life of a federated run as its server has it, wherever the clients are."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hushgrad.accounting import Event, Guarantee
from hushgrad.federated.aggregators import Aggregator
from hushgrad.federated.assessing import assess_federation
from hushgrad.federated.clients import Setup
from hushgrad.federated.faults import Faults
from hushgrad.federated.report import federated_page
from hushgrad.federated.round import Round
from hushgrad.federated.server import Server
from hushgrad.federated.trust import TrustModel
from hushgrad.gradients.bounds import ClipPolicy
from hushgrad.report import Page
from hushgrad.training.averaging import MovingAverage
from hushgrad.training.optimizing import Optimizing
from hushgrad.training.run import Run, seed_from


class FederatedRun(Run):
    """A step is a round. A subclass calls `_open`, sets `_settings`, and then calls `_begin` with `_statement`."""

    terms: TrustModel
    _server: Server[Any]
    _faults = Faults()

    def _open(
        self,
        terms: TrustModel,
        setup: Setup,
        optimizing: Optimizing,
        aggregator: Aggregator,
        *,
        unit: str,
        moving_average: float | None,
    ) -> None:
        self._setup, self._optimizing, self._aggregator, self._unit = setup, optimizing, aggregator, unit
        self._average = None if moving_average is None else MovingAverage(moving_average)
        self._history: list[dict[str, Any]] = []
        self._follow(terms, 0)

    @property
    def noise_multiplier(self) -> float:
        return self.terms.noise_multiplier

    @property
    def clip(self) -> ClipPolicy:
        """How the coming round is clipped. A silo's adaptive threshold is its own, and is not shown."""
        return self._server.clip

    @property
    def steps_taken(self) -> int:
        return self._server.rounds

    @property
    def total_steps(self) -> int:
        return self.terms.rounds

    def averaged(self) -> Any:
        """A context in which the model holds the moving average of its weights."""
        return self.result()

    @abstractmethod
    def _statement(self) -> Guarantee:
        """The guarantee of the run's present terms."""

    @abstractmethod
    def _exchange(self) -> Round:
        """Carry the server's invitation to its cohort, and have it conclude from what comes back."""

    def _connect(self, terms: TrustModel, setup: Setup) -> Server[Any]:
        return terms.build_server(setup, self._optimizing, self._aggregator)

    def _follow(self, terms: TrustModel, start: int) -> None:
        """Set up the sides of `terms`, with fresh keys, for the rounds from `start` on."""
        self.terms, seed = terms, seed_from(self._setup.insecure_seed, start)
        self._server = self._connect(terms, replace(self._setup, insecure_seed=seed))
        self._server.forfeit(start)

    def _events(self) -> list[Event]:
        return list(self._statement().events)

    def _stepper(self) -> Callable[[], Round]:
        return self._round

    def _round(self) -> Round:
        index = self.steps_taken
        try:
            finished = self._exchange()
        except BaseException:
            # Some clients may have answered, and the round must not be offered to them again.
            self._optimizing.skip(index + 1 - self.steps_taken)
            self._server.forfeit(index + 1)
            raise
        if self._average is not None:
            self._average.update(self._server.parameters)
        self._history.append({"round": index, **finished.internal})
        return finished

    def _warn_if_unlikely_to_learn(self) -> None:
        optimizing, trained = self._optimizing, self._server.parameters
        decays, factory = optimizing.scheduler is not None, self._setup.optimizer
        assess_federation(self.terms, trained, factory, optimizing.optimizer, decays=decays).warn()

    def _forfeit(self, index: int) -> None:
        self._optimizing.skip(index - self.steps_taken)
        self._server.forfeit(index)

    def _result_weights(self) -> dict[str, Any]:
        return {} if self._average is None else self._average.weights

    def _parts(self) -> dict[str, Any]:
        return {"server": self._server, "optimizing": self._optimizing, "average": self._average}

    def _noise(self) -> dict[str, Any]:
        return {"multipliers": [plan.noise_multiplier for plan in self.terms.plans]}

    def _restart(self, noise: dict[str, Any], start: int) -> None:
        self._follow(self.terms.with_noise(**noise), start)

    def _documents(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {}, {
            "training.json": {
                "steps_taken": self.steps_taken,
                "steps_trained": self.steps_trained,
                "rounds": self._history,
            }
        }

    def _page(self, guarantee: Guarantee) -> Page:
        return federated_page(guarantee, self.terms, self.steps_trained, self._aggregator, self._faults)
