"""Reading a release folder, which may have come from anybody."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from hushgrad.accounting import Guarantee, document
from hushgrad.errors import DataError, first_line
from hushgrad.tasks.tables.calibration import ENCODING_KINDS
from hushgrad.training import release

MODEL_FORMAT = {"format": "hushgrad-model", "format_version": 1}
MOST_DESCRIPTION_BYTES = 2**24


@dataclass(frozen=True)
class Stored:
    """A release's files. `described` is what `model.json` says; a release that was written from Python has none."""

    folder: Path
    guarantee: Guarantee
    weights: dict[str, Tensor]
    described: dict[str, Any]

    @property
    def built_in(self) -> bool:
        return all(isinstance(self.described.get(key), dict) for key in ("architecture", "encoding"))

    @property
    def of_table(self) -> bool:
        return self.built_in and self.described["encoding"].get("kind") in ENCODING_KINDS

    def fill(self, model: nn.Module) -> nn.Module:
        release.check_fit(model, self.weights, f"The release {str(self.folder)!r}")
        model.load_state_dict(self.weights)
        return model

    def rebuild(self, build: Callable[[], nn.Module]) -> nn.Module:
        """The model that `model.json` describes, with the weights. The caller's random state is left alone."""
        with self.blaming_description(), torch.random.fork_rng(devices=[]):
            return self.fill(build())

    @contextmanager
    def blaming_description(self) -> Iterator[None]:
        """For code that trusts `model.json`, where any value may be missing or of any type."""
        try:
            yield
        except Exception as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error).rstrip(".")
            raise _damaged(self.folder / "model.json", reason) from error


def read_release(path: str | os.PathLike[str]) -> Stored:
    """From a run or release folder, with the weights checked against the hash in the guarantee."""
    if Path(path).is_file() and Path(path).suffix != ".json":
        raise DataError(f"{str(path)!r} is a file, where a run's folder or its release/ is needed.")
    folder = document.load(path)[0].parent
    if not (folder / "model.safetensors").is_file():
        raise DataError(f"The release {str(folder)!r} has no file model.safetensors. Get the whole release.")
    try:
        weights, guarantee = release.read_weights(path)
    except (SafetensorError, KeyError) as error:
        raise _damaged(folder / "model.safetensors", first_line(error)) from error
    return Stored(folder, guarantee, weights, _description(folder / "model.json"))


def _description(file: Path) -> dict[str, Any]:
    if not file.exists():
        return {}
    if not file.is_file() or file.stat().st_size > MOST_DESCRIPTION_BYTES:
        raise _damaged(file, f"it must be a file of at most {MOST_DESCRIPTION_BYTES >> 20} MB")
    try:
        described = json.loads(file.read_bytes())
        json.dumps(described, allow_nan=False)
    except (OSError, ValueError, RecursionError) as error:
        raise _damaged(file, first_line(error)) from error
    if not isinstance(described, dict) or described.get("format") != MODEL_FORMAT["format"]:
        raise _damaged(file, "it does not describe a Hushgrad model")
    if (version := described.get("format_version")) != MODEL_FORMAT["format_version"]:
        raise _damaged(file, f"its version is {version!r:.20}")
    return described


def _damaged(file: Path, reason: str) -> DataError:
    return DataError(
        f"{str(file)!r} is damaged or in a newer format: {reason:.300}. Get the original release, or upgrade Hushgrad."
    )
