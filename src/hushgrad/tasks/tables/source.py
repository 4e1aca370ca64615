"""A table as a source of the command line. `tasks.sources.SOURCES` names this module."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields

from hushgrad.errors import SettingError
from hushgrad.tasks.sources import SourceOptions
from hushgrad.tasks.tables.formats import TableFormat
from hushgrad.tasks.tables.opening import open_table
from hushgrad.tasks.task import Task


@contextmanager
def open_source(source: str, options: SourceOptions) -> Iterator[Task]:
    """Yield the task of the table in the file or pipe `source`."""
    if options.classes is not None:
        raise SettingError("A table's classes are learned, or declared with --schema. Leave out --classes.")
    format_names = {field.name for field in fields(TableFormat)}
    table_format = TableFormat(**{name: value for name, value in options.table.items() if name in format_names})
    arguments = {name: value for name, value in options.table.items() if name not in format_names}
    # It may be None, which `open_table` refuses with advice.
    arguments["unit"] = options.unit
    yield open_table(
        source,
        group=options.group,
        partition=options.partition,
        model=options.model,
        format=table_format,
        split_from=options.split_from,
        insecure_seed=options.insecure_seed,
        **arguments,
    )
