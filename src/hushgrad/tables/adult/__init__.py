"""UCI Adult, which ships with the package as `example:adult`: two CSV files and a declared schema.

It is opened and trained like any other table. `CREDIT.md` says whose it is.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hushgrad import checks
from hushgrad.errors import SettingError
from hushgrad.tables.adult import version_0_3
from hushgrad.tables.source import open_table
from hushgrad.tasks.sources import EACH_ROW, SourceOptions
from hushgrad.tasks.task import Task

NAME = "example:adult"
TRAIN_FILE = Path(__file__).with_name("train.csv.gz")
TEST_FILE = Path(__file__).with_name("test.csv.gz")


def declared_schema() -> dict[str, Any]:
    """Return Adult's complete schema, as its JSON file holds it."""
    return json.loads(Path(__file__).with_name("schema.json").read_bytes())


@contextmanager
def open_source(source: str, options: SourceOptions) -> Iterator[Task]:
    """Yield the task of `example:adult`. `tasks.sources.SOURCES` names this function."""
    if options.classes is not None:
        raise SettingError("An example's schema declares its classes. Leave out --classes.")
    checks.choice("source", source, [NAME])
    schema = declared_schema()
    if options.split_from is not None and version_0_3.is_its_run(Path(options.split_from)):
        yield version_0_3.open_task(TRAIN_FILE, TEST_FILE, schema, options)
        return
    # Any column may be tried as the unit, which is never an input.
    schema["columns"] = [column for column in schema["columns"] if column["name"] != options.unit]
    yield open_table(
        TRAIN_FILE,
        test=TEST_FILE,
        schema=schema,
        unit=options.unit or EACH_ROW,
        group=options.group,
        partition=options.partition,
        model=options.model,
    )
