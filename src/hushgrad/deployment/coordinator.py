"""The party that holds no data: it waits for the sites, runs the rounds, and writes the release."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from hushgrad import checks
from hushgrad.accounting import Guarantee, limits
from hushgrad.accounting.formatting import counted, format_spend
from hushgrad.accounting.reserves import PREPROCESSING
from hushgrad.aliases import FilePath, JsonObject
from hushgrad.deployment.agreement import Agreement
from hushgrad.deployment.identity import Identity
from hushgrad.deployment.manifest import Manifest
from hushgrad.deployment.network import SiteNetwork, Transport
from hushgrad.deployment.release_transfer import pack_release
from hushgrad.deployment.run import EVALUATION, ROUNDS, DeployedRun, RunOptions, learn_encoding
from hushgrad.errors import OutputError, SettingError
from hushgrad.evaluation.metric_vector import UNITS
from hushgrad.tasks.pipeline import check_feasibility, check_room, train_and_release
from hushgrad.tasks.run_directory import RunDirectory
from hushgrad.training.checkpointer import Checkpointer
from hushgrad.training.distributed import Ranks


@dataclass(frozen=True, kw_only=True)
class Result:
    """What a coordinator's run released. The guarantee covers all of it.

    Attributes:
        guarantee: The guarantee of training and evaluation together.
        evaluation: The content of `release/evaluation.json`. None if the manifest has no evaluation, or the run was
            interrupted.
        state: `"trained"`; `"interrupted"`, with a release of the rounds so far; `"incomplete"`, if the run is over
            but more than a quarter of its rounds were lost; or `"finished earlier"`.
        rounds: The rounds that are spent.
        lost_rounds: Those of them that did not move the model.
        stop: The exception that Ctrl-C, SIGTERM or SIGHUP raised, if one did. Raise it to end the process as that
            signal would have.
    """

    guarantee: Guarantee
    evaluation: JsonObject | None
    state: str
    rounds: int
    lost_rounds: int
    stop: BaseException | None = None

    def to_dict(self) -> JsonObject:
        """Return the result as plain data, as `--json` prints it."""
        return {
            "guarantee": self.guarantee.to_dict(),
            "evaluation": self.evaluation,
            "state": self.state,
            "rounds": self.rounds,
            "lost_rounds": self.lost_rounds,
            "internal": [],
        }

    def __str__(self) -> str:
        rounds = f"{self.rounds:,}"
        if self.lost_rounds:
            rounds += f", of which {self.lost_rounds:,} released nothing"
        spend = format_spend(self.guarantee.epsilon, self.guarantee.delta)
        rows = [("Rounds", rounds), ("Guarantee", f"{spend} for each {self.guarantee.unit}")]
        if self.evaluation is not None:
            rows.append(("Evaluated", f"at {counted(len(self.evaluation['sites']), 'site')}, with noise"))
            for name, estimate in self.evaluation.get("overall", {}).items():
                if name != UNITS:
                    rows.append((f"  {name}", _format_estimate(**estimate)))
        return "\n".join(f"{label:<12}{text}" for label, text in rows)


class Coordinator:
    """Trains the model of a manifest with the sites that a transport reaches. It holds no data.

    Args:
        manifest: The manifest that every site has approved.
        transport: What carries bytes to the sites and back.
        out: The run's folder, which is written as `hushgrad train` writes it.
        folder: The coordinator's own folder. It holds the key that the manifest lists, and a count of rounds, so that
            a second run of one manifest repeats none.
        timeout: The seconds by which an answer may be later than the fixed time that its site has announced. By
            default it follows from the model's size and from an exchange that is timed before the first round.
        wait: The seconds to wait for all sites at the start, and for `quorum` of them whenever fewer are there. Then
            the run stops, and can be resumed. Below ten sites and without `quorum`, a round also waits so long for any
            site that has gone, unless the manifest tolerates dropouts.
        quorum: The fewest sites with which a round begins. By default all but the dropouts that secure aggregation
            tolerates, or without it a majority.
        resume: Go on with the unfinished run in `out`.
        overwrite: Replace a run that is in `out`. This refunds nothing.
        force: Run even if the model is very unlikely to learn. On resuming a run that has taken all its rounds, release
            the model uncalibrated if the sites for that stay away.
        progress: Whether to print a line for each round on standard error, or a function to give the lines to.

    Raises:
        SettingError: If the key in `folder` is not the coordinator's, or the code is not that of the manifest.
        DataError: If `folder` holds no key.
    """

    def __init__(
        self,
        manifest: Manifest,
        transport: Transport,
        out: FilePath,
        *,
        folder: FilePath,
        timeout: float | None = None,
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
        wait = checks.number("wait", wait, "at least 0", lambda x: x >= 0)
        manifest.check_code()
        say = _progress_reporter(progress)
        self._manifest = manifest
        # Paths are made absolute, since a task file may change the working directory as it loads.
        self._out = RunDirectory(Path(out).absolute(), overwrite, resume)
        self._options = RunOptions(folder=Path(folder).absolute(), wait=wait, quorum=quorum, force=force, say=say)
        timeout = None if timeout is None else checks.positive("timeout", timeout)
        self._network = SiteNetwork(manifest, identity, transport, timeout, say)

    def check(self) -> dict[str, str]:
        """Wait for the sites, and ask each whether it is ready. Nothing is spent.

        Returns:
            For each site's name, `"ready"`, `"absent"`, or `"refuses: "` and the code of its refusal.
        """
        self._network.await_parties(range(len(self._manifest.parties)), self._options.wait)
        return self._network.states()

    def run(self) -> Result:
        """Train to the end, with a checkpoint after every round, then evaluate and write the release.

        Returns:
            What was released. After Ctrl-C, SIGTERM or SIGHUP, that is the model so far.

        Raises:
            HushgradError: If too few sites are left, or three rounds in a row are lost. The checkpoint is kept.
            BudgetExceeded: If all the rounds of this manifest are spent.
            OutputError: If `out` holds another run.
        """
        agreement = Agreement(self._manifest)
        documents: JsonObject = {}
        with self._out.reserved() as finished_earlier:
            if finished_earlier:
                outcome = self._out.stored_outcome(Ranks())
            else:
                agreement, run = self._prepared(agreement)
                outcome = train_and_release(self._out, agreement.task, agreement.model, run, Ranks(), progress=False)
                documents = run.public_documents
        if outcome.guarantee.run_id != agreement.training.run_id:
            raise OutputError(f"{str(self._out.path)!r} holds the run of another manifest. Choose another folder.")
        if outcome.state != "interrupted":
            self._dismiss_sites()
        documents = documents or self._earlier_documents()
        return Result(
            guarantee=outcome.guarantee,
            evaluation=documents.get(EVALUATION),
            state=outcome.state,
            rounds=documents[ROUNDS]["taken"],
            lost_rounds=documents[ROUNDS]["lost"],
            stop=outcome.stop,
        )

    def _prepared(self, agreement: Agreement) -> tuple[Agreement, DeployedRun]:
        """Fit any preprocessing across the sites, and return the agreement that follows with its run."""
        checkpoints = replace(self._out.checkpoints, every=1)
        refuse_hopeless = not self._options.force
        preprocessing = None
        if agreement.task.state == "raw":
            if not self._options.queries(PREPROCESSING, self._manifest, self._network).has_begun:
                check_room(Checkpointer(checkpoints), agreement.model)
                # A milder verdict waits for the true model.
                if (feasibility := agreement.feasibility()).verdict == "hopeless":
                    check_feasibility(feasibility, refuse_hopeless=refuse_hopeless)
            agreement, preprocessing = learn_encoding(agreement, self._network, self._options)
            refuse_hopeless = False
        run = DeployedRun(agreement, self._network, checkpoints, self._options, preprocessing)
        if not run.steps_taken:
            check_feasibility(run.feasibility(), refuse_hopeless=refuse_hopeless)
        return agreement, run

    def _dismiss_sites(self) -> None:
        release = pack_release(self._out.path / "release", self._manifest.largest_message)
        absent = self._network.dismiss(release, self._options.wait)
        if absent:
            names = ", ".join(absent)
            self._options.say(f"Not connected: {names:.200}. A site that still lacks the release gets it on --resume.")

    def _earlier_documents(self) -> JsonObject:
        """The documents of a release that an earlier process wrote, by name."""
        files = [self._out.path / "release" / name for name in (ROUNDS, EVALUATION)]
        return {file.name: json.loads(file.read_bytes()) for file in files if file.exists()}


def _format_estimate(value: float | None, low: float, high: float) -> str:
    return "hidden by the noise" if value is None else f"{value:.3f} ({low:.3f} to {high:.3f})"


def _progress_reporter(progress: bool | Callable[[str], None]) -> Callable[[str], None]:
    if callable(progress):
        return progress
    if progress:
        return lambda line: print(line, file=sys.stderr, flush=True)
    return lambda _: None
