"""The checkpoint's file format: safetensors, with the rest as JSON in its header and a checksum over it all."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from hushgrad import checks
from hushgrad.aliases import FilePath, JsonValue, StateDict
from hushgrad.errors import DataError, ModelError, SettingError

FORMAT = "hushgrad-checkpoint"
FORMAT_VERSION = 3

_BLANK = "0" * 64
_CHECKSUM = re.compile(rb'(?<!\\)"sha256":"([0-9a-f]{64})"')
_MAX_HEADER_BYTES = 100_000_000  # The limit of safetensors itself.
_SEQUENCES = {"list": list, "tuple": tuple, "set": set}


@dataclass(frozen=True)
class Checkpoints:
    """Saves a run to `path` before its first step, at intervals, on Ctrl-C, SIGTERM or SIGHUP, and at its end.

    Attributes:
        path: One file, which each save replaces whole.
        every: The steps between saves. By default, at most once a second and under 3% of the time; a checkpoint
            of up to 4 MB is also saved after each tenth of the run.
        resume: Go on from the checkpoint at `path`, if there is one. Otherwise one that is there is refused.
        overwrite: Replace a file that is there and is not resumed.
    """

    path: FilePath
    _: KW_ONLY
    every: int | None = None
    resume: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike):
            raise SettingError(f"A checkpoint needs a path, but this is {self.path!r:.80}.")
        if self.every is not None:
            checks.count("every", self.every)


def encode(state: StateDict, run_id: str) -> bytes:
    """Return `state`, a tree of tensors and plain data, as the bytes of a checkpoint of the run `run_id`."""
    tensors: list[Tensor] = []
    tree = json.dumps(_plain(state, tensors))
    header = {"format": FORMAT, "format_version": str(FORMAT_VERSION), "run_id": run_id, "state": tree}
    data = safetensors.torch.save({str(i): t for i, t in enumerate(tensors)}, metadata={**header, "sha256": _BLANK})
    return _with_checksum(data, hashlib.sha256(data).hexdigest())


def decode(data: bytes, path: Path) -> StateDict:
    """Return the state in `data`, which was read from `path`. Raises DataError unless it is an intact checkpoint."""
    header = _header(data)
    name = f"The checkpoint {str(path)!r}"
    if header is None:
        raise DataError(f"{str(path)!r} is not a Hushgrad checkpoint, or is cut short. Is it the right file?")
    if header.get("format_version") not in [str(version) for version in range(1, FORMAT_VERSION + 1)]:
        raise DataError(
            f"{name} has format version {header.get('format_version')!r:.20}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade Hushgrad to open it."
        )
    if hashlib.sha256(_with_checksum(data, _BLANK)).hexdigest() != header.get("sha256"):
        raise DataError(f"{name} is cut short, damaged or edited: its checksum fails. Use an intact copy.")
    return _restored(json.loads(header["state"]), safetensors.torch.load(data))


def digest(state: object) -> str:
    """Return a short hash of a tree of tensors and plain data."""
    tensors: list[Tensor] = []
    tree = json.dumps(_plain(state, tensors)).encode()
    return hashlib.sha256(tree + safetensors.torch.save({str(i): t for i, t in enumerate(tensors)})).hexdigest()[:32]


def tensor_bytes(state: object) -> int:
    """Return the room that the tensors in `state` take in a file, however deep they lie."""
    if isinstance(state, Tensor):
        return state.numel() * state.element_size()
    if isinstance(state, Mapping):
        return sum(map(tensor_bytes, state.values()))
    if isinstance(state, list | tuple):
        return sum(map(tensor_bytes, state))
    return 0


def read(path: Path) -> bytes:
    """Return the bytes of the checkpoint at `path`, or raise DataError."""
    try:
        if not path.is_file():
            raise DataError(f"There is no checkpoint at {str(path)!r}.")
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read the checkpoint {str(path)!r}: {error.strerror}.") from error


def run_id_at(path: Path) -> str | None:
    """Return the id of the run whose checkpoint is at `path`, if one is."""
    return _metadata_at(path).get("run_id")


def checksum_at(path: Path) -> str | None:
    """Return what tells the checkpoint at `path` from every other, if it is one."""
    return _metadata_at(path).get("sha256")


def _metadata_at(path: Path) -> dict[str, str]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return file.metadata() or {}
    except (OSError, safetensors.SafetensorError):
        return {}


def _header(data: bytes) -> dict[str, str] | None:
    try:
        header = json.loads(data[8 : 8 + min(_MAX_HEADER_BYTES, int.from_bytes(data[:8], "little"))])["__metadata__"]
        return header if header["format"] == FORMAT else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def _with_checksum(data: bytes, checksum: str) -> bytes:
    return _CHECKSUM.sub(f'"sha256":"{checksum}"'.encode(), data, count=1)


def _plain(value: object, tensors: list[Tensor]) -> JsonValue:
    """Return `value` as JSON in which every container is tagged, since an optimizer's state has numbers for keys."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        tensors.append(value.detach().to_dense().to("cpu", memory_format=torch.contiguous_format, copy=True))
        return {"tensor": str(len(tensors) - 1)}
    if isinstance(value, Mapping):
        pairs = [[_plain(key, tensors), _plain(part, tensors)] for key, part in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    for tag, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return {tag: [_plain(part, tensors) for part in value]}
    raise ModelError(
        f"The state of the model, optimizer or scheduler holds a {type(value).__name__}, which only pickling could "
        "save. Keep tensors, numbers, texts and plain containers in its state_dict."
    )


def _restored(value: JsonValue, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "tensor":
        return tensors[content]
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](_restored(part, tensors) for part in content)
    pairs = {_restored(key, tensors): _restored(part, tensors) for key, part in content}
    return Counter(pairs) if tag == "counter" else pairs
