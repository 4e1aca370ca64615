"""A task from the user's own code, named as `file.py:function`."""

import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from hushgrad.errors import DataError, HushgradError, ModelError
from hushgrad.tasks.task import Task

# Not the file's own name, which could displace a module that is already imported.
_MODULE_NAME = "hushgrad_user_task"
_INSTALLED = (Path(__file__).parents[2], Path(sys.prefix), Path(sys.base_prefix))


def read_task(file: Path, function: str, **arguments: object) -> Task:
    """Run `file` as a module, with its siblings importable, and call `function` with `arguments`."""
    path = file.resolve()
    module = sys.modules[_MODULE_NAME] = ModuleType(_MODULE_NAME)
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
        place = _last_own_line(error, file.resolve().parent)
        if place is None:
            raise
        kind = "" if isinstance(error, HushgradError) else f"{type(error).__name__}: "
        text = error.msg if isinstance(error, SyntaxError) else error
        raise ModelError(f"{place}: {kind}{text}") from error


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
