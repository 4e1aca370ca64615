"""Getting exactly one answer to a run's finishing query, such as a table's calibration, whatever crashes.

The answer is worked out in memory, written to an owner-only file, and then claimed by its hash. Only a claimed answer
goes into a checkpoint or a release, and a run can claim only one. A crash before the file is written leaves an answer
that nobody saw, so asking again reveals no more. After that, the file has the answer.
"""

import copy
import hashlib
import json
import secrets
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from hushgrad.aliases import JsonObject, StateDict
from hushgrad.errors import ModelError
from hushgrad.files import replace_text
from hushgrad.gradients.state import writes_undone
from hushgrad.mechanism.budget import StepBudget
from hushgrad.mechanism.queries import Queries
from hushgrad.stages import stage
from hushgrad.training import checkpoint
from hushgrad.training.distributed import Ranks
from hushgrad.training.release import internal_json

Finish = Callable[[Queries, nn.Module], JsonObject]
"""Asks about the trained model, and returns what JSON can hold."""


class TaskQueries:
    """A task's queries around a run: what its preprocessing `learned`, and the finishing query that `ask` makes.

    Attributes:
        due: Whether the finishing query is still to be asked.
        answer: What it found, which the guarantee covers.
        answered: Whether this copy of the run has that answer.
    """

    def __init__(self, learned: JsonObject | None, ask: Callable[[], JsonObject] | None) -> None:
        self.due = ask is not None
        self.answer: JsonObject = {}
        self.answered = False
        self._learned = learned
        self._ask = ask

    def finish(self, model: nn.Module, budget: StepBudget, ranks: Ranks, file: Path | None) -> None:
        """Get the one answer about `model`. It waits in `file` until a checkpoint holds it."""
        ask = self._ask
        assert ask is not None
        answer = ranks.on_rank_zero(lambda: _answer_once(ask, model, budget, file))
        self.answer = answer or {}
        self.answered = answer is not None
        self.due = False

    def state_dict(self) -> StateDict:
        """Return the entries that a checkpoint holds at its top level."""
        return {
            "learned": self._learned,
            "finishing": self.answer,
            "finishing_answered": self.answered,
            "finishing_due": self.due,
        }

    def restore(self, state: StateDict, *, steps_left: bool) -> None:
        """Go on from the checkpoint `state`. `steps_left` says whether any step is unspent, by any copy of the run."""
        self.answer = state.get("finishing", {})
        self.answered = state.get("finishing_answered", bool(self.answer))
        # Under format 1 the query had no claim of its own, and was answered by whoever held the last step.
        self.due = state.get("finishing_due", steps_left) and self._ask is not None


def ask_about(model: nn.Module, finish: Finish, queries: Queries) -> JsonObject:
    """Return what `finish` finds out about `model` with `queries`, as plain data."""
    # A module that remembers its inputs must not carry them into the release.
    copied = copy.deepcopy(model).eval()
    with writes_undone(model), torch.no_grad(), stage("Calibrating"):
        found = finish(queries, copied)
    try:
        return json.loads(json.dumps(dict(found), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ModelError(f"finish must return a dict that JSON can hold: {error}.") from error


def answer_file(checkpoint_path: Path, run_id: str) -> Path:
    """Return where a run's answer waits until its checkpoint holds it."""
    return checkpoint_path.with_name(f".answer-{run_id}.json")


def _answer_once(
    ask: Callable[[], JsonObject], model: nn.Module, budget: StepBudget, file: Path | None
) -> JsonObject | None:
    """Return the answer about `model`, from `file` or else from `ask`, or None if the run has had another answer."""
    weights = checkpoint.digest(model.state_dict())
    answer = None if file is None else _stored_answer(file, weights)
    if answer is None:
        if budget.result_claimed:
            return None
        try:
            answer = ask()
        except Exception:
            budget.claim_result(secrets.token_hex(32))  # The error may tell of the answer.
            raise
        if file is not None:
            replace_text(file, internal_json({"weights": weights, "answer": answer}), mode=0o600)
    token = hashlib.sha256(json.dumps([weights, answer]).encode()).hexdigest()
    return answer if budget.claim_result(token) else None


def _stored_answer(file: Path, weights: str) -> JsonObject | None:
    if not file.exists():
        return None
    stored = json.loads(file.read_bytes())
    return stored["answer"] if stored["weights"] == weights else None
