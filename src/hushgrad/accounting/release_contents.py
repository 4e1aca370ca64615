"""contents.json: the hash of every file of a release, and the fingerprint that names the release as a whole."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from hushgrad.accounting import guarantee_file, limits
from hushgrad.errors import DataError, SettingError
from hushgrad.files import replace_text

FILE_NAME = "contents.json"
REPORT_NAME = "report.html"
MODEL_FILE = "model.safetensors"
ADAPTER_FILE = "adapter_model.safetensors"
FORMAT = "hushgrad-contents"
FORMAT_VERSION = 1
MAX_FILES = 10_000
_MAX_FILE_BYTES = 16 * 2**20
# In place of a hash: a pipe, a device, a broken link or a link to a folder, none of which is read.
NOT_A_FILE = "not a regular file"


def file_hashes(folder: Path) -> dict[str, str]:
    """Return the SHA-256 of each file in `folder` and its subfolders but contents.json, by its relative path."""
    return {name: sha256_of(folder / name) for name in _file_names(folder)}


def _file_names(folder: Path) -> list[str]:
    def refuse(error: OSError) -> None:
        raise DataError(f"Cannot list {str(error.filename)!r}: {error.strerror}.") from error

    names = []
    for parent, subfolders, files in os.walk(folder, onerror=refuse):
        linked = [name for name in subfolders if Path(parent, name).is_symlink()]
        names += [Path(parent, name).relative_to(folder).as_posix() for name in [*files, *linked]]
        if len(names) > MAX_FILES:
            raise DataError(f"{str(folder)!r} holds more than {MAX_FILES:,} files, which no release does.")
    return sorted(name for name in names if name != FILE_NAME)


def weight_file_names(names: Iterable[str]) -> list[str]:
    """Return those of a folder's file `names` that a guarantee's hash is taken of, end to end.

    That is the adapter if there is one, which loaders prefer too, and otherwise the model's file or its shards.
    """
    listed = sorted(names)
    if ADAPTER_FILE in listed:
        return [ADAPTER_FILE]
    return [name for name in listed if "/" not in name and fnmatchcase(name, "model*.safetensors")]


def sha256_of(*files: Path) -> str:
    """Return the SHA-256 of `files` taken end to end, in constant memory."""
    digest = hashlib.sha256()
    for file in files:
        if not file.is_file():
            return NOT_A_FILE
        try:
            with file.open("rb") as opened:
                hashlib.file_digest(opened, lambda: digest)
        except OSError as error:
            raise DataError(f"Cannot read {str(file)!r}: {error.strerror}.") from error
    return digest.hexdigest()


def fingerprint(hashes: Mapping[str, str]) -> str:
    """Return one SHA-256 over the names and hashes of a release's files.

    report.html is left out, since it states the fingerprint.
    """
    covered = {name: digest for name, digest in hashes.items() if name != REPORT_NAME}
    return hashlib.sha256(json.dumps(covered, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def write_contents(folder: Path, hashes: Mapping[str, str]) -> None:
    """Write contents.json, which lists `hashes`."""
    document = {"format": FORMAT, "format_version": FORMAT_VERSION, "sha256": dict(sorted(hashes.items()))}
    replace_text(folder / FILE_NAME, json.dumps(document, indent=2) + "\n")


def read_contents(folder: Path) -> dict[str, str] | None:
    """Return the hashes that the contents.json in `folder` lists, or None if there is no such file."""
    file = folder / FILE_NAME
    if not os.path.lexists(file):
        return None
    try:
        if not file.is_file() or file.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError(f"it must be a file of at most {_MAX_FILE_BYTES >> 20} MB")
        document = guarantee_file.strict_json(file.read_text(encoding="utf-8"))
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError("it does not list a release's files")
        if document.get("format_version") != FORMAT_VERSION:
            raise ValueError(f"its version is {document.get('format_version')!r:.20}")
        hashes = document.get("sha256")
        if not isinstance(hashes, dict):
            raise ValueError("it has no hashes")
        for digest in hashes.values():
            limits.hex_digits("a hash", digest, 64)
    except (OSError, ValueError, RecursionError, SettingError) as error:
        raise DataError(
            f"{FILE_NAME} is damaged or in a newer format: {str(error).rstrip('.'):.200}. Get the original release, "
            "or upgrade Hushgrad."
        ) from error
    return hashes
