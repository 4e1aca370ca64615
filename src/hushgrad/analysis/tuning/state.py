"""How far a private search has come, in a form from which it can go on.

All of it is secret: the guarantee holds only while nobody learns the number of trials, or anything of the losers.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from hushgrad.accounting import Guarantee
from hushgrad.aliases import JsonObject, StateDict
from hushgrad.analysis.tuning.trials import Standings, Trial
from hushgrad.evaluation.validation import Score
from hushgrad.files import remove_partials, replace_bytes
from hushgrad.training import checkpoint, release


@dataclass(kw_only=True)
class SearchState:
    """What a search has drawn, and what its trials have found so far.

    Attributes:
        schedule: For each trial, the index of its choice of settings. It is drawn once, before the first trial.
        noise: The calibration that was charged, which a resumed search keeps.
        learned: What preprocessing found.
        snapshot: Of the trial that is under way, once that has been saved.
        finishing: The answer to the task's query about the winner; None until the search has concluded.
    """

    run_id: str
    schedule: list[int]
    noise: StateDict
    learned: JsonObject | None = None
    standings: Standings = field(default_factory=Standings)
    snapshot: StateDict | None = None
    finishing: StateDict | None = None

    def save(self, file: Path) -> None:
        """Replace `file`, which only its owner may read."""
        best = self.standings.best
        stored = {
            "notice": release.INTERNAL_NOTICE,
            **{name: getattr(self, name) for name in _PLAIN_FIELDS},
            "records": self.standings.records,
            "best": None if best is None else _plain_trial(best),
        }
        remove_partials(file)
        replace_bytes(file, checkpoint.encode(stored, self.run_id), mode=0o600)


_PLAIN_FIELDS = ("run_id", "schedule", "noise", "learned", "snapshot", "finishing")


def restored_state(stored: StateDict, new_model: Callable[[], nn.Module]) -> SearchState:
    """Return the state that `SearchState.save` wrote, from its decoded file."""
    standings = Standings(records=stored["records"])
    if stored["snapshot"] is not None:
        release.check_fit(new_model(), stored["snapshot"]["model"], "The search that is to be resumed")
    best = stored["best"]
    if best is not None:
        model = new_model()
        release.check_fit(model, best["weights"], "The search that is to be resumed")
        model.load_state_dict(best["weights"])
        guarantee = Guarantee.from_dict(best["guarantee"])
        standings.best = Trial(best["choice"], model, Score(*best["score"]), guarantee, best["diverged"])
    return SearchState(**{name: stored[name] for name in _PLAIN_FIELDS}, standings=standings)


def _plain_trial(trial: Trial) -> StateDict:
    return {
        "choice": trial.choice,
        "weights": trial.model.state_dict(),
        "score": trial.score,
        "guarantee": trial.guarantee.to_dict(),
        "diverged": trial.diverged,
    }
