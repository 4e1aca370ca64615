"""The checkpoint's file format: safetensors, with the rest as JSON in its header and a checksum over it all."""

import hashlib
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from hushgrad import checks
from hushgrad.aliases import FilePath, JsonObject, JsonValue, StateDict
from hushgrad.errors import DataError, ModelError, SettingError
from hushgrad.training.shard_files import templates_of
from hushgrad.training.streaming import safetensors_pieces

FORMAT = "hushgrad-checkpoint"
FORMAT_VERSION = 3

_BLANK = "0" * 64
_CHECKSUM = re.compile(rb'(?<!\\)"sha256":"([0-9a-f]{64})"')
_MAX_HEADER_BYTES = 100_000_000  # The limit of safetensors itself.
_PIECE_BYTES = 16 << 20
_SEQUENCES = {"list": list, "tuple": tuple, "set": set}


@dataclass(frozen=True)
class Checkpoints:
    """Saves a run to `path` before its first step, at intervals, on Ctrl-C, SIGTERM or SIGHUP, and at its end.

    Attributes:
        path: One file, which each save replaces whole. A large sharded model also has the folder `PATH.shards`.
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
    tensors, metadata = _contents(state, run_id)
    data = safetensors.torch.save(_copies(tensors), metadata=metadata)
    return _with_checksum(data, hashlib.sha256(data).hexdigest())


def write_in_pieces(
    file: BinaryIO,
    state: StateDict,
    run_id: str,
    whole: Callable[[Tensor], Tensor],
    write_shards: Callable[[dict[str, Tensor]], JsonObject | None],
) -> None:
    """Write what `encode` returns to an empty `file`, holding one tensor at a time, which `whole` fetches.

    `write_shards` may store some of the tensors elsewhere, and then returns what `shard_files.described` does.
    """
    tensors, metadata = _contents(state, run_id)
    by_key = {str(index): tensor for index, tensor in enumerate(tensors)}
    if shards := write_shards(by_key):
        metadata["shards"] = json.dumps(shards)
        by_key = {key: tensor for key, tensor in by_key.items() if key not in shards["tensors"]}
    pieces = safetensors_pieces(by_key, metadata, whole)
    header = next(pieces)
    checksum = hashlib.sha256()
    for piece in itertools.chain([header], pieces):
        checksum.update(piece)
        file.write(piece)
    file.seek(0)
    file.write(_with_checksum(header, checksum.hexdigest()))


def _contents(state: StateDict, run_id: str) -> tuple[list[Tensor], dict[str, str]]:
    """Return a checkpoint's tensors, and its metadata with a blank checksum."""
    tensors: list[Tensor] = []
    tree = json.dumps(_plain(state, tensors))
    version = str(FORMAT_VERSION)
    return tensors, {"format": FORMAT, "format_version": version, "run_id": run_id, "state": tree, "sha256": _BLANK}


def _copies(tensors: list[Tensor]) -> dict[str, Tensor]:
    return {
        str(index): tensor.detach().to_dense().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for index, tensor in enumerate(tensors)
    }


def decode(data: bytes, path: Path) -> StateDict:
    """Return the state in `data`, which was read from `path`. Raises DataError unless it is an intact checkpoint.

    Tensors that are kept in shards have no values here. `sharded_checkpoint.read_shards` reads those too.
    """
    header = _checked_header(data, (), path)
    in_shards = templates_of(json.loads(header["shards"])["tensors"]) if "shards" in header else {}
    return restored(json.loads(header["state"]), safetensors.torch.load(data) | in_shards)


def verify(path: Path) -> None:
    """Raise DataError unless the file at `path` is an intact checkpoint. It is read in pieces."""
    with _opened(path) as file:
        start = file.read(8)
        start += file.read(min(_MAX_HEADER_BYTES, int.from_bytes(start, "little")))
        _checked_header(start, iter(lambda: file.read(_PIECE_BYTES), b""), path)


def _checked_header(start: bytes, rest: Iterable[bytes], path: Path) -> dict[str, str]:
    """Return the metadata of a checkpoint whose bytes are `start`, with the whole header, and then `rest`."""
    header = _header(start)
    name = f"The checkpoint {str(path)!r}"
    if header is None:
        raise DataError(f"{str(path)!r} is not a Hushgrad checkpoint, or is cut short. Is it the right file?")
    if header.get("format_version") not in [str(version) for version in range(1, FORMAT_VERSION + 1)]:
        raise DataError(
            f"{name} has format version {header.get('format_version')!r:.20}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade Hushgrad to open it."
        )
    checksum = hashlib.sha256(_with_checksum(start, _BLANK))
    for piece in rest:
        checksum.update(piece)
    if checksum.hexdigest() != header.get("sha256"):
        raise DataError(f"{name} is cut short, damaged or edited: its checksum fails. Use an intact copy.")
    return header


def digest(state: object) -> str:
    """Return a short hash of a tree of tensors and plain data."""
    tensors: list[Tensor] = []
    tree = json.dumps(_plain(state, tensors)).encode()
    return hashlib.sha256(tree + safetensors.torch.save(_copies(tensors))).hexdigest()[:32]


def tensor_bytes(state: object) -> int:
    """Return the room that the tensors in `state` take in a file, however deep they lie."""
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(state))


def tensors_in(state: object) -> Iterator[Tensor]:
    """Yield the tensors in `state`, however deep they lie."""
    if isinstance(state, Tensor):
        yield state
    elif isinstance(state, Mapping | list | tuple):
        for part in state.values() if isinstance(state, Mapping) else state:
            yield from tensors_in(part)


def read(path: Path) -> bytes:
    """Return the bytes of the checkpoint at `path`, or raise DataError."""
    with _opened(path) as file:
        return file.read()


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        if not path.is_file():
            raise DataError(f"There is no checkpoint at {str(path)!r}.")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise DataError(f"Cannot read the checkpoint {str(path)!r}: {error.strerror}.") from error


def run_id_at(path: Path) -> str | None:
    """Return the id of the run whose checkpoint is at `path`, if one is."""
    return _metadata_at(path).get("run_id")


def checksum_at(path: Path) -> str | None:
    """Return what tells the checkpoint at `path` from every other, if it is one."""
    return _metadata_at(path).get("sha256")


def shards_at(path: Path) -> str | None:
    """Return the name of the save whose shards the checkpoint at `path` needs: "" if none, and None if unreadable."""
    metadata = _metadata_at(path)
    if "sha256" in metadata:
        with suppress(KeyError, TypeError, ValueError):
            return json.loads(metadata["shards"])["save"] if "shards" in metadata else ""
    return None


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
        tensors.append(value)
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


def restored(value: JsonValue, tensors: dict[str, Tensor]) -> Any:
    """Return the state that a checkpoint's header describes as `value`, with the file's `tensors` in their places."""
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "tensor":
        return tensors[content]
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](restored(part, tensors) for part in content)
    pairs = {restored(key, tensors): restored(part, tensors) for key, part in content}
    return Counter(pairs) if tag == "counter" else pairs
