"""Marking a release that lacks some of its training, so that whoever loads it is told."""

import json
import warnings
from typing import Any

from hushgrad.accounting.reserves import FINISHING
from hushgrad.errors import UtilityWarning
from hushgrad.tasks.stored import Stored
from hushgrad.training.run import Run

INCOMPLETE_FILE = "incomplete.json"


def incomplete_document(run: Run) -> dict[str, Any]:
    """The content of `incomplete.json` for a release of `run`."""
    return {
        "format": "hushgrad-incomplete",
        "format_version": 1,
        "steps_trained": run.steps_trained,
        "steps_planned": run.total_steps,
    }


def warn_if_incomplete(stored: Stored) -> None:
    """Warn if the release was written before its run had done all that it planned."""
    faults = []
    marker = stored.folder / INCOMPLETE_FILE
    if marker.is_file():
        with stored.blaming_description():
            counts = json.loads(marker.read_bytes())
            trained = counts["steps_trained"]
            planned = counts["steps_planned"]
            if trained < planned:
                faults.append(f"It had {trained:,d} of its {planned:,d} training steps.")
    planned_calibration = any(event.purpose == FINISHING for event in stored.guarantee.events)
    if stored.of_table and planned_calibration and "calibration" not in stored.described:
        faults.append("It was never calibrated, so its probabilities, decisions and values may be far off.")
    if faults:
        warnings.warn(
            f"The model in {str(stored.folder)!r} is incomplete. {' '.join(faults)} If its run was interrupted, "
            "finish it with --resume.",
            UtilityWarning,
            stacklevel=3,
        )
