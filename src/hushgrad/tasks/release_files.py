"""The files of a release: reading a folder that may have come from anybody, and marking one that is incomplete."""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from hushgrad.accounting import Guarantee, guarantee_file
from hushgrad.accounting.reserves import FINISHING
from hushgrad.aliases import FilePath, JsonObject
from hushgrad.errors import DataError, UtilityWarning, first_line
from hushgrad.tasks.table_predictions import Calibration, is_built_in

# A table's model is scored without torch, so whatever needs it is imported where it is used.
if TYPE_CHECKING:
    from torch import nn

    from hushgrad.training.weight_files import StoredWeights

MODEL_FORMAT = {"format": "hushgrad-model", "format_version": 2}
INCOMPLETE_FILE = "incomplete.json"
# The kinds of encoding in a table's `model.json`. "schema" lists nothing but the target's name and the columns.
TABLE_ENCODINGS = ("schema", "columns")
_MAX_DESCRIPTION_BYTES = 2**24


@dataclass(frozen=True)
class StoredRelease:
    """A release's files. `described` is what `model.json` says; a release that was written from Python has none."""

    folder: Path
    guarantee: Guarantee
    described: JsonObject

    @cached_property
    def weights(self) -> StoredWeights:
        """The weights as tensors, checked against the hash in the guarantee."""
        from hushgrad.training.release import read_weights
        from hushgrad.training.weight_files import weights_file_in

        with _reading_weights(weights_file_in(self.folder)):
            weights, guarantee = read_weights(self.folder)
        if guarantee.weights_sha256 != self.guarantee.weights_sha256:
            raise DataError(f"The release {str(self.folder)!r} was replaced after it was opened. Open it again.")
        return weights

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        """The weights of a table's model as arrays, checked against the hash in the guarantee."""
        file = self.folder / "model.safetensors"
        with _reading_weights(file):
            data = file.read_bytes()
            if hashlib.sha256(data).hexdigest() != self.guarantee.weights_sha256:
                raise DataError(
                    f"{str(file)!r} is not the file that its guarantee is for: their hashes differ. "
                    "Get the original release."
                )
            return safetensors.numpy.load(data)

    @property
    def built_in(self) -> bool:
        """Whether `model.json` describes a built-in model, which can be rebuilt without the user's code."""
        return all(isinstance(self.described.get(key), dict) for key in ("architecture", "encoding"))

    @property
    def of_table(self) -> bool:
        """Whether the release holds a built-in model of a table's columns alone, with no text or image."""
        if not self.built_in or "content" in self.described:
            return False
        return self.described["encoding"].get("kind") in TABLE_ENCODINGS

    def calibration(self) -> Calibration:
        """Return a built-in model's calibration. Where the release has none, it leaves the outputs as they are."""
        with self.blaming_description():
            return Calibration(**self.described.get("calibration", {}))

    def fill(self, model: nn.Module) -> nn.Module:
        """Load the weights into `model` and return it. Weights that do not fit are refused."""
        from hushgrad.training.frozen_base import load_weights

        load_weights(model, self.weights.for_model(model))
        return model

    def rebuild(self, build: Callable[[], nn.Module]) -> nn.Module:
        """Return the model that `build` makes, with the weights. The caller's random state is left alone."""
        import torch

        with self.blaming_description(), torch.random.fork_rng(devices=[]):
            return self.fill(build())

    @contextmanager
    def blaming_description(self) -> Iterator[None]:
        """Report any error in the block as damage to `model.json`, where a value may be missing or of any type."""
        try:
            yield
        except Exception as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error).rstrip(".")
            raise _damaged(self.folder / "model.json", reason) from error


def read_release(path: FilePath) -> StoredRelease:
    """Read the release in a run or release folder, and check its weights against the hash in the guarantee."""
    if Path(path).is_file() and Path(path).suffix != ".json":
        raise DataError(f"{str(path)!r} is a file, where a run's folder or its release/ is needed.")
    folder = guarantee_file.load(path)[0].parent
    stored = StoredRelease(folder, Guarantee.read(path), _description(folder / "model.json"))
    _ = stored.arrays if stored.of_table else stored.weights
    return stored


@contextmanager
def _reading_weights(file: Path) -> Iterator[None]:
    if not file.is_file():
        raise DataError(f"The release {str(file.parent)!r} has no file model.safetensors. Get the whole release.")
    try:
        yield
    except (SafetensorError, KeyError, TypeError) as error:
        raise _damaged(file, first_line(error)) from error
    except OSError as error:
        raise DataError(f"Cannot read the weights {str(file)!r}: {error.strerror}.") from error


def incomplete_document(steps_trained: int, steps_planned: int) -> JsonObject:
    """Return the content of `incomplete.json`, by which whoever loads a partly trained release is warned."""
    return {
        "format": "hushgrad-incomplete",
        "format_version": 1,
        "steps_trained": steps_trained,
        "steps_planned": steps_planned,
    }


def warn_if_incomplete(stored: StoredRelease) -> None:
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
    if is_built_in(stored.described) and planned_calibration and "calibration" not in stored.described:
        faults.append("It was never calibrated, so its probabilities, decisions and values may be far off.")
    if faults:
        warnings.warn(
            f"The model in {str(stored.folder)!r} is incomplete. {' '.join(faults)} If its run was interrupted, "
            "finish it with --resume.",
            UtilityWarning,
            stacklevel=3,
        )


def _description(file: Path) -> JsonObject:
    if not file.exists():
        return {}
    if not file.is_file() or file.stat().st_size > _MAX_DESCRIPTION_BYTES:
        raise _damaged(file, f"it must be a file of at most {_MAX_DESCRIPTION_BYTES >> 20} MB")
    try:
        described = json.loads(file.read_bytes())
        json.dumps(described, allow_nan=False)
    except (OSError, ValueError, RecursionError) as error:
        raise _damaged(file, first_line(error)) from error
    if not isinstance(described, dict) or described.get("format") != MODEL_FORMAT["format"]:
        raise _damaged(file, "it does not describe a Hushgrad model")
    version = described.get("format_version")
    if version not in (1, MODEL_FORMAT["format_version"]):
        raise _damaged(file, f"its version is {version!r:.20}")
    return described


def _damaged(file: Path, reason: str) -> DataError:
    return DataError(
        f"{str(file)!r} is damaged or in a newer format: {reason:.300}. Get the original release, or upgrade Hushgrad."
    )
