"""The safetensors files in which the ranks each keep their own rows of a large checkpoint's tensors.

Those of the checkpoint `NAME` are `NAME.shards/SAVE/RANK.safetensors`, where `SAVE` is new for each save. The
checkpoint names that folder and the files' checksums, and is replaced last. So a save is still whole or absent.
"""

import hashlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from hushgrad.aliases import JsonObject
from hushgrad.errors import DataError, OutputError
from hushgrad.files import replacing, sync_folder, writing
from hushgrad.training.streaming import safetensors_pieces

_SAVE_BYTES = 8
_SAVES = "[0-9a-f]" * (2 * _SAVE_BYTES)


def new_folder(path: Path) -> Path:
    """Make an empty folder for the shards of a save to the checkpoint `path`, and return it."""
    folder = _folder_of(path) / secrets.token_hex(_SAVE_BYTES)
    with writing(folder):
        folder.mkdir(parents=True)
        sync_folder(folder.parent)
        sync_folder(folder.parent.parent)
    return folder


def write_shard(folder: Path, rank: int, rows: Mapping[str, Tensor]) -> str:
    """Write a rank's `rows`, and return the file's checksum, or "" if this machine cannot write to `folder`."""
    checksum = hashlib.sha256()
    try:
        with replacing(_file(folder, rank)) as file:
            for piece in safetensors_pieces(rows, {}, lambda tensor: tensor):
                checksum.update(piece)
                file.write(piece)
    except OutputError:
        return ""
    return checksum.hexdigest()


def described(folder: Path, checksums: list[str], tensors: Mapping[str, Tensor]) -> JsonObject:
    """Return what a checkpoint says of its shards, in which the ranks wrote `tensors`."""
    return {"save": folder.name, "checksums": checksums, "tensors": kinds_of(tensors)}


def kinds_of(tensors: Mapping[str, Tensor]) -> JsonObject:
    """Return each tensor's shape and type."""
    return {key: [list(tensor.shape), str(tensor.dtype).removeprefix("torch.")] for key, tensor in tensors.items()}


def templates_of(kinds: JsonObject) -> dict[str, Tensor]:
    """Return tensors without values, of the `kinds` that `kinds_of` gave."""
    return {
        key: torch.empty(shape, dtype=getattr(torch, dtype), device="meta") for key, (shape, dtype) in kinds.items()
    }


@contextmanager
def opened(path: Path, shards: JsonObject) -> Iterator[Callable[[str], Tensor]]:
    """Check the `shards` that the checkpoint at `path` describes, and yield a function that reads a tensor whole.

    Raises:
        DataError: If one is missing or damaged.
    """
    folder = _folder_of(path) / Path(shards["save"]).name
    with ExitStack() as stack:
        files = []
        for rank, checksum in enumerate(shards["checksums"]):
            file = _file(folder, rank)
            if _checksum_of(file) != checksum:
                raise DataError(
                    f"The checkpoint {str(path)!r} needs its shard {str(file)!r}, which is missing or damaged. Copy or "
                    f"rename the folder {folder.parent.name!r} together with the checkpoint."
                )
            files.append(stack.enter_context(safetensors.safe_open(file, "pt")))
        yield lambda key: torch.cat([file.get_tensor(key).flatten() for file in files]).view(shards["tensors"][key][0])


def has_any(path: Path) -> bool:
    """Return whether there are shards of any save to the checkpoint `path`."""
    return _folder_of(path).is_dir()


def stored_bytes(path: Path) -> int:
    """Return the size of the checkpoint at `path` with its shards, or 0 if there is none."""
    files = [path, *_folder_of(path).glob(f"{_SAVES}/*")]
    return sum(file.stat().st_size for file in files if file.exists())


def remove_shards(path: Path, keep: str | None = None) -> None:
    """Remove the shards of every save to the checkpoint `path` but the save `keep`."""
    for folder in _folder_of(path).glob(_SAVES):
        if folder.name != keep:
            shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        _folder_of(path).rmdir()


def _folder_of(path: Path) -> Path:
    return Path(f"{os.path.realpath(path)}.shards")


def _file(folder: Path, rank: int) -> Path:
    return folder / f"{rank}.safetensors"


def _checksum_of(file: Path) -> str | None:
    try:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError:
        return None
