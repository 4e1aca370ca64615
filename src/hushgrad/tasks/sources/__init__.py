"""The kinds of source that a command takes, each opened as a `Task`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hushgrad import checks
from hushgrad.errors import DataError, SettingError
from hushgrad.tasks.arrays import examples_from_arrays
from hushgrad.tasks.classification import classification_task
from hushgrad.tasks.examples import Examples
from hushgrad.tasks.sources.adult import read_adult
from hushgrad.tasks.sources.idx import read_idx_folder
from hushgrad.tasks.sources.npz import read_npz
from hushgrad.tasks.sources.script import locating_errors, read_task
from hushgrad.tasks.task import Task

_EXAMPLES = {"example:adult": read_adult}
_KINDS = "A source is example:adult, a folder of IDX files, an .npz file, or file.py:function."


@contextmanager
def open_task(source: str, *, model: str | None = None, classes: int | None = None) -> Iterator[Task]:
    """The task that `source` names. Inside the block, an error in a task file is given its file and line."""
    file, _, function = source.rpartition(":")
    if not file.lower().endswith(".py"):
        yield classification_task(_read_examples(source, classes), model)
        return
    if model is not None or classes is not None:
        raise SettingError("A task file brings its own model. Leave out --model and --classes.")
    with locating_errors(Path(file)):
        yield read_task(Path(file), function)


def _read_examples(source: str, classes: int | None) -> Examples:
    if source.startswith("example:"):
        if classes is not None:
            raise SettingError("An example's schema declares its classes. Leave out --classes.")
        return _EXAMPLES[checks.choice("source", source, _EXAMPLES)]()
    path = Path(source)
    if os.path.isdir(source):
        return examples_from_arrays(*read_idx_folder(path), classes=classes)
    if not os.path.exists(source):
        raise DataError(f"{source!r} does not exist. {_KINDS}")
    if path.suffix.lower() == ".npz":
        return examples_from_arrays(*read_npz(path), classes=classes)
    if path.suffix.lower() == ".py":
        raise DataError(f"Name the function that returns the task too, as in {source + ':build'!r}.")
    raise DataError(f"Cannot train on {source!r}. {_KINDS}")
