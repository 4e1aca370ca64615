"""Where a trainer's run is saved, and which of its checkpoints to go on from.

Steps that were taken after a checkpoint cannot be taken again. So beside the trainer's occasional `checkpoint-N`
folders, the run keeps one file up to date, and a crash costs a few seconds of steps.
"""

from pathlib import Path
from typing import NamedTuple

from hushgrad.aliases import FilePath
from hushgrad.errors import DataError
from hushgrad.training import checkpoint


class ResumePoint(NamedTuple):
    """The checkpoint `file` of a run, and the trainer's last `folder` of the same run, if there is one."""

    file: Path
    folder: Path | None


def checkpoint_in(folder: FilePath) -> Path:
    """Return the run's checkpoint in a trainer's folder. The trainer uploads nothing that starts with `_`."""
    return Path(folder, "_hushgrad", "run.safetensors")


def resume_point(output_dir: FilePath, requested: FilePath | bool) -> ResumePoint:
    """Return the furthest point of the run in the folder `requested`, or for True of the last run in `output_dir`."""
    current = checkpoint_in(output_dir)
    if isinstance(requested, bool):
        saved = [file.parents[1] for file in Path(output_dir).glob(str(checkpoint_in("checkpoint-*")))]
        folders = sorted(saved, key=lambda folder: checkpoint_in(folder).stat().st_mtime_ns, reverse=True)
    else:
        folders = [Path(requested)]
    if current.exists():
        run_id = checkpoint.run_id_at(current)
        own = [folder for folder in folders if checkpoint.run_id_at(checkpoint_in(folder)) == run_id]
        if own or requested is True:
            return ResumePoint(current, own[0] if own else None)
    if not folders or not checkpoint_in(folders[0]).exists():
        raise DataError(
            f"resume_from_checkpoint finds no private run in {str(folders[0] if folders else output_dir)!r}. To train "
            "on from a finished run, give what trainer.run.release wrote as init_from, which carries over its spend."
        )
    return ResumePoint(checkpoint_in(folders[0]), folders[0])
