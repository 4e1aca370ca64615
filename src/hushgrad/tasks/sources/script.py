"""A task from the user's own code, named as `file.py:function`."""

import inspect
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from hushgrad.errors import DataError, HushgradError, ModelError, SettingError
from hushgrad.tasks.examples import Column
from hushgrad.tasks.sources import SourceOptions, with_columns
from hushgrad.tasks.task import Task

# Not the file's own name, which could displace a module that is already imported.
_MODULE_NAME = "hushgrad_user_task"
_INSTALLED = (Path(__file__).parents[2], Path(sys.prefix), Path(sys.base_prefix))


@contextmanager
def open_source(source: str, options: SourceOptions) -> Iterator[Task]:
    """Yield the task that `file.py:function` returns. Inside the block, an error in that file is given its line."""
    if os.path.exists(source):
        raise DataError(f"Name the function that returns the task too, as in {source + ':build'!r}.")
    if options.model is not None or options.classes is not None:
        raise SettingError("A task file brings its own model. Leave out --model and --classes.")
    file, _, function = source.rpartition(":")
    with locating_errors(Path(file)):
        # The columns of such a task are the fields of its data, which go by their names.
        yield with_columns(read_task(Path(file), function), options, lambda name: Column(name, None))


def read_task(file: Path, function: str, **arguments: object) -> Task:
    """Run `file` as a module, with its siblings importable, and return the task that `function` makes."""
    path = file.resolve()
    module = ModuleType(_MODULE_NAME)
    sys.modules[_MODULE_NAME] = module
    module.__file__ = str(path)
    # This stays for the rest of the process: a loss or a model factory may import a sibling later.
    sys.path.insert(0, str(path.parent))
    try:
        text = path.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {str(file)!r}: {error.strerror}.") from error
    exec(compile(text, path, "exec"), vars(module))

    build = getattr(module, function, None)
    if not callable(build):
        own = [
            name
            for name, value in vars(module).items()
            if inspect.isfunction(value) and value.__module__ == _MODULE_NAME
        ]
        raise DataError(f"{str(file)!r} has no function {function!r}. Its functions are {own}.")
    try:
        inspect.signature(build).bind(**arguments)
    except TypeError as error:
        wanted = f"take the arguments {' and '.join(arguments)}" if arguments else "need no arguments"
        raise DataError(f"{function} in {str(file)!r} must {wanted}: {error}.") from error
    task = build(**arguments)
    if not isinstance(task, Task):
        raise DataError(f"{function} in {str(file)!r} must return an hg.Task, but returned {type(task).__name__}.")
    return task


@contextmanager
def locating_errors(file: Path) -> Iterator[None]:
    """Report what the user's code raises by its file and line, in place of a traceback."""
    try:
        yield
    except (Exception, SystemExit) as error:
        location = _last_own_line(error, file.resolve().parent)
        if location is None:
            raise
        kind = "" if isinstance(error, HushgradError) else f"{type(error).__name__}: "
        text = error.msg if isinstance(error, SyntaxError) else error
        raise ModelError(f"{location}: {kind}{text}") from error


def _last_own_line(error: BaseException, folder: Path) -> str | None:
    lines = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        lines.append((error.filename, error.lineno))
    for filename, line in reversed(lines):
        path = Path(filename)
        # A project's folder often holds its virtual environment too.
        installed = any(path.is_relative_to(home) and not folder.is_relative_to(home) for home in _INSTALLED)
        if path.is_relative_to(folder) and not installed:
            return f"{filename}, line {line}"
    return _last_own_line(error.__cause__, folder) if error.__cause__ else None
