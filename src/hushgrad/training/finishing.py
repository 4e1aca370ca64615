"""Getting exactly one answer to a run's finishing query, such as a table's calibration, whatever crashes.

The answer is worked out in memory, written to an owner-only file, and then claimed by its hash. Only a claimed answer
goes into a checkpoint or a release, and a run can claim only one. A crash before the file is written leaves an answer
that nobody saw, so asking again reveals no more. After that, the file has the answer.
"""

import hashlib
import json
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from hushgrad.files import replace_text
from hushgrad.training import checkpoint
from hushgrad.training.release import internal_json
from hushgrad.training.spending import Spending


def answer_file(checkpoint_path: Path, run_id: str) -> Path:
    """Where a run's answer waits until its checkpoint holds it."""
    return checkpoint_path.with_name(f".answer-{run_id}.json")


def answer_once(
    ask: Callable[[], dict[str, Any]], model: nn.Module, spending: Spending, file: Path | None
) -> dict[str, Any] | None:
    """The answer about `model`, from `file` or else from `ask`; None if the run has had another answer."""
    weights = checkpoint.digest(model.state_dict())
    answer = None if file is None else _stored_answer(file, weights)
    if answer is None:
        if spending.result_claimed:
            return None
        try:
            answer = ask()
        except Exception:
            spending.claim_result(secrets.token_hex(32))  # The error may tell of the answer.
            raise
        if file is not None:
            replace_text(file, internal_json({"weights": weights, "answer": answer}), mode=0o600)
    token = hashlib.sha256(json.dumps([weights, answer]).encode()).hexdigest()
    return answer if spending.claim_result(token) else None


def _stored_answer(file: Path, weights: str) -> dict[str, Any] | None:
    if not file.exists():
        return None
    stored = json.loads(file.read_bytes())
    return stored["answer"] if stored["weights"] == weights else None
