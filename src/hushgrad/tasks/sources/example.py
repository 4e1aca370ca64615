"""The examples that ship with the package, named as `example:NAME`."""

from collections.abc import Iterator
from contextlib import contextmanager

from hushgrad import checks
from hushgrad.errors import SettingError
from hushgrad.tasks.sources import SourceOptions, task_from_examples
from hushgrad.tasks.sources.adult import read_adult
from hushgrad.tasks.task import Task

_EXAMPLES = {"example:adult": read_adult}


@contextmanager
def open_source(source: str, options: SourceOptions) -> Iterator[Task]:
    """Yield the task of the example that `source` names."""
    if options.classes is not None:
        raise SettingError("An example's schema declares its classes. Leave out --classes.")
    read = _EXAMPLES[checks.choice("source", source, _EXAMPLES)]
    yield task_from_examples(read(), options)
