"""What the commands that make a file from a release share: `predict`, `explain` and `export`."""

from pathlib import Path
from typing import TYPE_CHECKING

from hushgrad.cli import output
from hushgrad.errors import OutputError, SettingError
from hushgrad.files import check_new_file

if TYPE_CHECKING:
    from hushgrad.tasks.release import Release


def load_release(run: Path, device: str | None = None) -> "Release":
    """Return the release of `run` on `device`, with a warning if its guarantee is void."""
    from hushgrad.tasks.release import load

    release = load(run, device=device)
    if release.guarantee.void is not None:
        output.tell("Warning: this release's guarantee is void, so its predictions could reveal its training data.")
    return release


def check_derived_file(out: Path, suffix: str, *, overwrite: bool) -> None:
    """Refuse an `--out` that does not end in `suffix`, lies in a release, or cannot be written."""
    if out.suffix.lower() != suffix:
        raise SettingError(f"--out must end in {suffix}, but is {out.name!r}.")
    parent = out.parent.resolve()
    if any(folder.name == "release" and (folder / "guarantee.json").exists() for folder in (parent, *parent.parents)):
        raise OutputError(
            f"{str(out)!r} is in a release, which is made to be shared, and must hold only the files that its "
            "guarantee covers. Choose another place."
        )
    check_new_file(out, overwrite=overwrite)
