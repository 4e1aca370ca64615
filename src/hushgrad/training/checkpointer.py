"""Writing checkpoints: who may write to a path, and when the one that a run keeps up to date is due."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from torch import Tensor

from hushgrad import outputs
from hushgrad.aliases import JsonObject, StateDict
from hushgrad.errors import OutputError
from hushgrad.files import remove_partials, replacing, writing
from hushgrad.training import checkpoint, shard_files
from hushgrad.training.checkpoint import Checkpoints
from hushgrad.training.layout import Layout

_MIN_SECONDS = 1.0
_WORK_PER_SAVE = 30
# A run can be over within a second, and a crash would then cost all of it. Small files take no time to write.
_SMALL_BYTES = 4 << 20
_SAVES_OF_SMALL_RUN = 10
# Up to this size, rank zero writes sharded tensors quickly enough, and the checkpoint stays one file.
_MAX_GATHERED_BYTES = 64 << 20


class Checkpointer:
    """The file that `hg.Checkpoints` names, from the side of the one run that uses it.

    Attributes:
        path: The file.
        resumes: Whether the run is to go on from a checkpoint that is there.
    """

    def __init__(self, settings: Checkpoints) -> None:
        self.path = Path(settings.path).absolute()
        self._known_checksum = checkpoint.checksum_at(self.path)
        self.resumes = settings.resume and self.path.exists()
        self._every = settings.every
        self._overwrite = settings.overwrite
        self._next_time = 0.0
        self._saved_steps = 0
        self._small = False
        self._locked = False

    def check_replaceable(self, run_id: str | None) -> None:
        """Refuse to replace a file that is not a checkpoint of the run `run_id`, unless the user allowed it."""
        if not self._overwrite:
            check_replaceable(self.path, run_id)

    def note_use(self, path: Path) -> None:
        """Record that the run is up to date with `path`, which it has just written or is about to read."""
        if path.resolve() == self.path.resolve():
            self._known_checksum = checkpoint.checksum_at(self.path)

    @contextmanager
    def locked(self, run_id: str | None) -> Iterator[None]:
        """Keep other runs from this path during the block. Refuses if one has saved there behind this run's back."""
        if self._locked:
            yield
            return
        with outputs.locked(self.path, outputs.lock_file_for(self.path)):
            self.check_replaceable(run_id)
            if checkpoint.checksum_at(self.path) not in (None, self._known_checksum):
                raise OutputError(
                    f"Another run has saved to {str(self.path)!r} since this one was set up. Load that checkpoint to "
                    "go on from it, or choose another path."
                )
            _remove_stale_shards(self.path)  # Or they could take the room that the run checks for.
            self._locked = True
            try:
                yield
            finally:
                self._locked = False

    def check_room(self, checkpoint_bytes: int) -> None:
        """Refuse unless a checkpoint fits beside the one that it replaces. So then does a release: it is smaller."""
        growth = max(checkpoint_bytes - shard_files.stored_bytes(self.path), 1)
        outputs.check_room(self.path.resolve().parent, [growth, checkpoint_bytes])

    def due(self, steps_taken: int, total_steps: int) -> bool:
        """Return whether it is time to save, after `steps_taken` of `total_steps`."""
        if self._every is not None:
            return steps_taken % self._every == 0
        if self._small and (steps_taken - self._saved_steps) * _SAVES_OF_SMALL_RUN >= total_steps:
            return True
        return time.monotonic() >= self._next_time

    def save(self, write: Callable[[Path], None], steps_taken: int) -> None:
        """Call `write` with the path, and set the next save by how long that took."""
        started = time.monotonic()
        write(self.path)
        self._overwrite = False
        self._saved_steps = steps_taken
        self._small = shard_files.stored_bytes(self.path) <= _SMALL_BYTES
        self._next_time = next_save_time(started)


def next_save_time(last_save_started: float) -> float:
    """Return when to save again, on the monotonic clock, given the start of a save that has just ended."""
    now = time.monotonic()
    return now + max(_MIN_SECONDS, _WORK_PER_SAVE * (now - last_save_started))


def check_replaceable(path: Path, run_id: str | None) -> None:
    """Refuse to replace anything at `path` but an earlier checkpoint of the run `run_id`."""
    if os.path.exists(path) and checkpoint.run_id_at(path) != run_id:
        raise OutputError(
            f"{str(path)!r} exists, and is not a checkpoint of this run. To go on from it, load it first, as "
            "hg.Checkpoints(path, resume=True) does. Otherwise remove it, or choose another path."
        )


def make_folder(path: Path) -> Path:
    """Make the real folder of the checkpoint `path`, and return it."""
    folder = Path(os.path.realpath(path)).parent
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def write_checkpoint(path: Path, state: StateDict, run_id: str, layout: Layout) -> None:
    """Replace the file at `path` by a checkpoint of `state`, whole or not at all."""
    path = Path(os.path.realpath(path))
    remove_partials(path)
    _remove_stale_shards(path)
    with replacing(path) as file:
        if layout.is_sharded:
            checkpoint.write_in_pieces(file, state, run_id, layout.whole, partial(_write_shards, path, layout))
        else:
            file.write(checkpoint.encode(state, run_id))
    _remove_stale_shards(path)


def _remove_stale_shards(path: Path) -> None:
    """Remove the shards of earlier saves, and of any that failed. Beside a file that cannot be read, all stay."""
    if shard_files.has_any(path):
        needed = checkpoint.shards_at(path)
        if needed is not None or not path.exists():
            shard_files.remove_shards(path, keep=needed)


def _write_shards(path: Path, layout: Layout, tensors: dict[str, Tensor]) -> JsonObject | None:
    """Have every rank write its rows of `tensors`. Returns None if they are small, or the ranks share no disk."""
    sharded = {key: tensor for key, tensor in tensors.items() if layout.is_split(tensor)}
    if checkpoint.tensor_bytes(sharded) <= _MAX_GATHERED_BYTES:
        return None
    folder = shard_files.new_folder(path)
    checksums = layout.write_shards(folder, sharded)
    if all(checksums):
        return shard_files.described(folder, checksums, sharded)
    shutil.rmtree(folder, ignore_errors=True)
    return None


def spare_file(path: Path, base_sha256: str, run_id: str | None) -> Path:
    """Return where a run keeps its frozen weights, which the checkpoint at `path` leaves out."""
    return Path(os.path.realpath(path)).with_name(f".base-{base_sha256[:12]}-{run_id}.safetensors")


def remove_checkpoint(path: Path, run_id: str) -> None:
    """Remove a checkpoint and the run's hidden files beside it, and their folder if that leaves it empty."""
    for file in (path, *path.parent.glob(f".*-{run_id}.*")):
        remove_partials(file)
        with writing(file):
            file.unlink(missing_ok=True)
    shard_files.remove_shards(path)
    with suppress(OSError):
        path.parent.rmdir()
