"""The release on its way to the sites, in the coordinator's last message."""

from pathlib import Path

from hushgrad.deployment import wire
from hushgrad.deployment.manifest import Manifest
from hushgrad.files import replacing

# A site writes only these names, whatever it is sent.
_FILES = (
    "model.safetensors",
    "model.json",
    "guarantee.json",
    "guarantee.txt",
    "evaluation.json",
    "rounds.json",
    "incomplete.json",
    "manifest.json",
    "report.html",
    "contents.json",
)
_ENVELOPE_BYTES = 1024


def run_folder(site_folder: Path, manifest: Manifest) -> Path:
    """Return the folder in which a site keeps its copy of the terms and the release of `manifest`'s run."""
    return site_folder / f"run-{manifest.digest[:8]}"


def pack_release(folder: Path, max_bytes: int) -> bytes:
    """Return the files of the release in `folder` as one body, which is empty if they exceed `max_bytes` together."""
    paths = [folder / name for name in _FILES]
    if sum(path.stat().st_size for path in paths if path.exists()) > max_bytes - _ENVELOPE_BYTES:
        return b""
    return wire.joined(*(path.read_bytes() if path.exists() else b"" for path in paths))


def received_release(site_folder: Path, manifest: Manifest) -> Path | None:
    """Return the folder of a site's copy of the release, or None until all of it has arrived."""
    release = run_folder(site_folder, manifest) / "release"
    return release if (release / _FILES[-1]).exists() else None


def save_release(body: bytes, folder: Path) -> None:
    """Write the files in a `body` from `pack_release` to `folder`."""
    for name, content in zip(_FILES, wire.split(body, len(_FILES)), strict=True):
        if content:
            with replacing(folder / name, parents=True) as file:
                file.write(content)
