"""The party that holds no data: it waits for the sites, conducts the rounds, and writes the release."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from hushgrad import checks
from hushgrad.accounting import Guarantee, limits
from hushgrad.accounting.wording import counted, format_spend
from hushgrad.deployment.agreement import Agreement
from hushgrad.deployment.identity import Identity, Place
from hushgrad.deployment.manifest import Manifest
from hushgrad.deployment.network import Network, Transport
from hushgrad.deployment.run import EVALUATION, ROUNDS, Conduct, DeployedRun
from hushgrad.deployment.wire import Kind, Part
from hushgrad.errors import OutputError, SettingError
from hushgrad.tasks.folder import RunFolder
from hushgrad.training import Checkpoints
from hushgrad.training.tallies import UNITS


@dataclass(frozen=True, kw_only=True)
class Result:
    """What was released. The guarantee covers all of it.

    Attributes:
        evaluation: `release/evaluation.json`, if the manifest has one and the run is finished.
        state: "trained", "interrupted" with a release of the rounds so far, or "finished earlier".
        rounds, lost_rounds: those that are spent, and those of them that did not move the model.
    """

    guarantee: Guarantee
    evaluation: dict[str, Any] | None
    state: str
    rounds: int
    lost_rounds: int

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "guarantee": self.guarantee.to_dict(), "internal": []}

    def __str__(self) -> str:
        guarantee, measured = self.guarantee, self.evaluation or {}
        rows = [
            (
                "Rounds",
                f"{self.rounds:,}" + f", of which {self.lost_rounds:,} released nothing" * bool(self.lost_rounds),
            ),
            ("Guarantee", f"{format_spend(guarantee.epsilon, guarantee.delta)} for each {guarantee.unit}"),
            *([("Evaluated", f"at {counted(len(measured['sites']), 'site')}, with noise")] if measured else []),
            *((f"  {name}", _shown(**figure)) for name, figure in measured.get("overall", {}).items() if name != UNITS),
        ]
        return "\n".join(f"{label:<12}{text}" for label, text in rows)


class _Ready(NamedTuple):
    model: nn.Module
    training: DeployedRun


class Coordinator:
    """Trains the model of `manifest` with the sites that `transport` reaches, into the run folder `out`.

    Args:
        folder: holds the key that the manifest lists as the coordinator's, and its count of rounds.
        timeout: the seconds by which an answer may be later than the fixed time that its site has announced.
        wait: the seconds to wait for all sites at the start, and for `quorum` of them whenever fewer are there.
        quorum: by default all but the dropouts that a secure sum tolerates, or without one a majority.
        force: run even if the model is very unlikely to learn.
        progress: whether to print a line for each round on standard error, or a function to give the lines to.
    """

    def __init__(
        self,
        manifest: Manifest,
        transport: Transport,
        out: Place,
        *,
        folder: Place,
        timeout: float = 120,
        wait: float = 600,
        quorum: int | None = None,
        resume: bool = False,
        overwrite: bool = False,
        force: bool = False,
        progress: bool | Callable[[str], None] = True,
    ) -> None:
        identity = Identity(folder)
        if identity.key != manifest.coordinator:
            raise SettingError(f"The key in {str(folder)!r} is not that of the manifest's coordinator.")
        if quorum is not None:
            limits.at_most("quorum", checks.count("quorum", quorum), len(manifest.sites))
        manifest.check_code()
        # A task file may change the working directory as it loads.
        self._manifest, self._folder, self._force = manifest, RunFolder(Path(out).absolute(), overwrite, resume), force
        say = progress if callable(progress) else _print if progress else lambda _: None
        wait = checks.number("wait", wait, "at least 0", lambda x: x >= 0)
        self._conduct = Conduct(folder=Path(folder).absolute(), wait=wait, quorum=quorum, say=say)
        self._network = Network(manifest, identity, transport, checks.positive("timeout", timeout), say)

    def check(self) -> dict[str, str]:
        """Wait for the sites, and say of each whether it is "ready", "absent", or why it refuses. Nothing is spent."""
        self._network.gather(len(self._manifest.sites), self._conduct.wait)
        return self._network.states()

    def run(self) -> Result:
        """Train to the end, saving after every round. If too few sites are left, raise and keep the checkpoint."""
        agreed = Agreement(self._manifest)

        def prepare(checkpoints: Checkpoints) -> _Ready:
            run = DeployedRun(agreed, self._network, replace(checkpoints, every=1), self._conduct)
            return _Ready(agreed.model, run)

        outcome = self._folder.train(agreed.task, prepare, force=self._force, progress=False)
        if outcome.guarantee.run_id != agreed.training.run_id:
            raise OutputError(f"{str(self._folder.path)!r} holds the run of another manifest. Choose another folder.")
        if outcome.state != "interrupted":
            self._network.gather(len(self._manifest.sites), 0)
            self._network.ask({site: [Part(Kind.GOODBYE)] for site in self._network.present})
        release = self._folder.path / "release"
        rounds, evaluation = (release / name for name in (ROUNDS, EVALUATION))
        counts = json.loads(rounds.read_bytes())
        return Result(
            guarantee=outcome.guarantee,
            evaluation=json.loads(evaluation.read_bytes()) if evaluation.exists() else None,
            state=outcome.state,
            rounds=counts["taken"],
            lost_rounds=counts["lost"],
        )


def _shown(value: float | None, low: float, high: float) -> str:
    return "hidden by the noise" if value is None else f"{value:.3f} ({low:.3f} to {high:.3f})"


def _print(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
