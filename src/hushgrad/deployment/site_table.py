"""A site's table in the consortium's names, codes and units, and the checks that it looks as the consortium expects.

The checks read the rows without noise. What they find is for the site's operator, before the site joins or after.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from hushgrad.aliases import FilePath
from hushgrad.deployment.identity import Identity
from hushgrad.deployment.manifest import Manifest, table_columns
from hushgrad.deployment.manifest_schema import EACH_ROW
from hushgrad.deployment.mapping import ColumnMapping
from hushgrad.errors import DataError, SettingError
from hushgrad.tables.cells import Cells
from hushgrad.tables.headers import folded
from hushgrad.tables.holdout import held_out
from hushgrad.tables.input_checks import ColumnCheck
from hushgrad.tables.reading import read_table
from hushgrad.tables.schema import UNLABELLED, InputColumn, Schema, Target, read_schema
from hushgrad.tables.table import Block, OpenTable, Rows
from hushgrad.tasks.column_names import is_identifier
from hushgrad.tasks.table_format import MAX_CELLS, TableFormat
from hushgrad.tasks.task import Task

_MIN_NUMBERS = 10
# Measurements in a unit that is many times larger fill less than this fraction of their declared range.
_MIN_SPAN = 0.05
_MIN_DISTINCT = 10
# The largest gap between a site's distribution function and the consortium's that passes without remark.
_MAX_DISTANCE = 0.45
_MAX_UNKNOWN_LABELS = 0.1
_OTHER_UNITS = "Is it in other units? A mapping file can convert them."


@dataclass(frozen=True, kw_only=True, eq=False)
class SiteTable:
    """The columns of a site's table that a consortium uses, mapped and held in memory. Make one with `read`.

    Attributes:
        name: What messages call the table.
        target: The name of the column to predict.
        unit: The name of the column of unit ids, or None if each row is a unit.
        inputs: The names of the other columns.
    """

    name: str
    target: str
    unit: str | None
    inputs: tuple[str, ...]
    _format: TableFormat = field(repr=False)
    _folder: Path = field(repr=False)
    _blocks: tuple[Block, ...] = field(repr=False)

    @classmethod
    def read(
        cls,
        path: FilePath,
        *,
        target: str,
        unit: str,
        inputs: Sequence[str] | None = None,
        format: TableFormat | None = None,
        mapping: FilePath | None = None,
        also: Sequence[str] = (),
        drop: Sequence[str] = (),
    ) -> Self:
        """Read a table's file through the site's `mapping` file. All names are the consortium's.

        Without `inputs`, they are all the other columns, except identifiers and those in `drop` or that the mapping
        drops. The inputs `also` are required, whatever they are called.

        Raises:
            DataError: If a file cannot be read, or a column is missing.
        """
        rules = ColumnMapping.read(mapping)
        keys = [target] if unit == EACH_ROW else [target, unit]
        needed = [rules.rule_for(name).source for name in (*keys, *also, *(inputs or ()))]
        table = read_table(path, format, expected=needed, min_columns=2)
        dropped = {table.find(name) for name in (*rules.drop, *drop)}
        offers_its_names = inputs is None
        if inputs is None:
            inputs = [*also, *_other_columns(table, rules, [*keys, *also], dropped)]
        sources = {name: table.find(rules.rule_for(name).source) for name in (*keys, *inputs)}
        for name, source in sources.items():
            if source in dropped:
                raise DataError(f"The consortium needs the column {name!r}, but the mapping drops {source!r}.")
        _refuse_misnamed_rules(table, rules, sources)
        blocks = []
        size = 0
        for block in table.blocks(list(dict.fromkeys(sources.values())), releasing_names=offers_its_names):
            size += len(block[0]) * len(sources)
            if size > MAX_CELLS:
                raise DataError(f"There are more than {MAX_CELLS:,} cells in {table.name}. Drop some in a mapping.")
            blocks.append(_mapped(table, block, sources, rules))
        return cls(
            name=table.name,
            target=target,
            unit=None if unit == EACH_ROW else unit,
            inputs=tuple(inputs),
            _format=table.format,
            _folder=table.folder,
            _blocks=tuple(blocks),
        )

    @classmethod
    def for_manifest(
        cls, manifest: Manifest, path: FilePath, format: TableFormat | None, mapping: FilePath | None
    ) -> Self:
        """Read the columns that the task of `manifest` names."""
        target, inputs = table_columns(manifest["task"])
        return cls.read(path, target=target, unit=manifest["unit"], inputs=inputs, format=format, mapping=mapping)

    def open(self) -> OpenTable:
        """Return the table for one pass over its rows. `open_table` and a release take it in place of a path."""
        header = [self.target, *([] if self.unit is None else [self.unit]), *self.inputs]

        def read_columns(positions: list[int]) -> Iterator[Block]:
            return ((rows, frame.select(pl.nth(positions))) for rows, frame in self._blocks)

        opened = OpenTable(self.name, header, self._format, read_columns, names_given=True)
        opened.folder = self._folder
        return opened

    def select(self, inputs: Sequence[str]) -> Self:
        """Return the table with only the columns `inputs`, in that order and spelling."""
        table = self.open()
        keys = len(table.columns) - len(self.inputs)
        positions = [*range(keys), *(table.columns.index(table.find(name)) for name in inputs)]
        blocks = tuple((rows, frame.select(pl.nth(positions))) for rows, frame in self._blocks)
        return replace(self, inputs=tuple(inputs), _blocks=blocks)

    def rows(self, inputs: Sequence[str]) -> Rows:
        """Return the parsed target, the columns `inputs`, and the ids of the units."""
        return Rows.read(self.open(), [self.target, *inputs], self.unit)

    @cached_property
    def _labelled(self) -> Rows:
        return self.rows(())

    @property
    def size(self) -> int:
        """The number of units. It is exact, and so internal."""
        ids = self._labelled.ids
        return len(self._labelled) if ids is None else len(np.unique(ids))

    def split(self, identity: Identity, fraction: float) -> tuple[Self, Self]:
        """Return the units to train on, and the `fraction` that is held out.

        The draws follow from the site's private key and a unit's id, or without ids a row's position. So a site holds
        out the same units after a restart and in every run, and nobody else can tell which.
        """
        # An Ed25519 signature is deterministic, and no message is ever signed for this purpose.
        key = hashlib.sha256(identity.sign("holdout key", b"")).hexdigest()
        is_held_out = held_out(key, fraction, len(self._labelled), self._labelled.ids)
        if is_held_out.all() or not is_held_out.any():
            raise DataError(f"There are too few units in {self.name} to hold some out and train on the rest.")
        return self._only(~is_held_out), self._only(is_held_out)

    def partition(self, count: int) -> list[Self]:
        """Return `count` tables that take the units in turn, each with all of a unit's rows."""
        ids = self._labelled.ids
        owners = np.arange(len(self._labelled)) if ids is None else np.unique(ids, return_inverse=True)[1]
        if owners.max() < count:
            raise DataError(f"There are too few units in {self.name} for {count} sites.")
        return [self._only(owners % count == number) for number in range(count)]

    def save(self, stem: Path) -> Path:
        """Write the table as text with its own separator, or else as Parquet, and return the file, named `stem`."""
        frame = pl.concat(frame for _, frame in self._blocks)
        frame.columns = list(self.open().columns)
        separator = self._format.separator
        path = stem.with_suffix(".parquet" if separator is None else ".csv")
        if separator is None:
            frame.write_parquet(path)
        else:
            frame.write_csv(path, separator=separator)
        return path

    def _only(self, kept: np.ndarray) -> Self:
        ends = np.cumsum([len(rows) for rows, _ in self._blocks])
        parts = zip(self._blocks, np.split(kept, ends[:-1]), strict=True)
        return replace(self, _blocks=tuple((rows[part], frame.filter(part)) for (rows, frame), part in parts))

    def problems(self, schema: Schema, inputs: Sequence[str]) -> list[str]:
        """Return a sentence on the target and on each of the columns `inputs` that does not look as `schema` says."""
        cells = self.rows(inputs).cells
        declared = {column.name: column for column in schema.columns}
        found = [_target_problem(schema.target, cells[self.target])]
        for name in inputs:
            if name in declared:
                found.append(_column_problem(declared[name], cells[name]))
            elif cells[name].missing.all():
                found.append(f"The column {name!r} is empty in every row.")
            elif schema.kinds.get(name) == "number" and np.isnan(cells[name].numbers).all():
                found.append(f"The column {name!r} holds no number.")
        return list(filter(None, found))


class SiteData(NamedTuple):
    """A site's training and held-out data as `own_task` takes them, and the `problems` of a table's columns."""

    data: FilePath | Task | OpenTable
    test: FilePath | OpenTable | None
    format: TableFormat | None
    problems: tuple[str, ...] = ()


def open_site_data(
    manifest: Manifest,
    identity: Identity,
    data: FilePath | Task | SiteTable,
    test: FilePath | None,
    format: TableFormat | None,
    mapping: FilePath | None,
) -> SiteData:
    """Map, split and check a site's table as `manifest` says. Data of any other kind is returned as it is."""
    task = manifest["task"]
    if not isinstance(data, SiteTable):
        if task["kind"] != "table" or isinstance(data, Task):
            if mapping is not None:
                raise SettingError("A mapping is for a table's file, under a manifest whose task is of kind 'table'.")
            return SiteData(data, test, format)
        data = SiteTable.for_manifest(manifest, data, format, mapping)
    data = data.select(table_columns(task)[1])
    problems = data.problems(read_schema(task.get("schema", {})), data.inputs)
    data, held = train_and_test(manifest, identity, data, test, format, mapping)
    return SiteData(data.open(), None if held is None else held.open(), None, tuple(problems))


def train_and_test(
    manifest: Manifest,
    identity: Identity,
    table: SiteTable,
    test: FilePath | None,
    format: TableFormat | None,
    mapping: FilePath | None,
) -> tuple[SiteTable, SiteTable | None]:
    """Return the part of a site's `table` to train on, and any to test on. The manifest's holdout always applies."""
    holdout = manifest["task"].get("holdout")
    train, held = table.split(identity, holdout) if holdout else (table, None)
    return train, held if test is None else SiteTable.for_manifest(manifest, test, format, mapping)


def _other_columns(table: OpenTable, mapping: ColumnMapping, taken: Sequence[str], dropped: set[str]) -> list[str]:
    """The consortium's names for the columns that a site offers beside those that are `taken`, in the table's order."""
    renamed: dict[str, list[str]] = {}
    for name, rule in mapping.rules.items():
        renamed.setdefault(table.find(rule.source), []).append(name)
    replaced = set(map(folded, mapping.rules))
    names = []
    for column in table.columns:
        if column not in dropped:
            names += renamed.get(column, [] if folded(column) in replaced else [column])
    excluded = set(map(folded, taken))
    return [name for name in names if folded(name) not in excluded and not is_identifier(name)]


def _refuse_misnamed_rules(table: OpenTable, mapping: ColumnMapping, sources: dict[str, str]) -> None:
    """A rule under a misspelt heading would leave its column unconverted, in silence."""
    needed = set(map(folded, sources))
    with_rules = set(map(folded, mapping.rules))
    without_rule = {source: name for name, source in sources.items() if folded(name) not in with_rules}
    for heading, rule in mapping.rules.items():
        source = table.find(rule.source)
        if folded(heading) not in needed and source in without_rule:
            raise DataError(
                f"The mapping makes {heading!r} from {source!r}, but the consortium calls that column "
                f"{without_rule[source]!r}. Correct the heading."
            )


def _mapped(table: OpenTable, block: Block, sources: dict[str, str], mapping: ColumnMapping) -> Block:
    rows, frame = block
    columns = {}
    for position, (name, source) in enumerate(sources.items()):
        rule = mapping.rule_for(name)
        column = frame.get_column(source)
        if rule.converts:
            column = rule.convert(column, table.parse(block, [source])[source], table.format)
        columns[str(position)] = column
    return rows, pl.DataFrame(columns)


def _target_problem(target: Target | None, cells: Cells) -> str | None:
    if target is None or not target.known:
        return None
    if target.range:
        return _range_problem(target.name, cells.numbers, *target.range)
    filled = np.count_nonzero(~cells.missing)
    unknown = np.count_nonzero((target.labels(cells) == UNLABELLED) & ~cells.missing)
    if unknown <= _MAX_UNKNOWN_LABELS * filled:
        return None
    return f"{unknown:,} of the {filled:,} values of the target {target.name!r} are none of the consortium's classes."


def _column_problem(column: InputColumn, cells: Cells) -> str | None:
    codes = column.codes(cells)
    check = ColumnCheck(column)
    check.count(cells, codes)
    # A number that is listed as a category, such as a code for "not measured", is no measurement.
    measured = cells.numbers[(codes <= column.steps) | np.isin(codes, column.value_codes)]
    problem = None
    if column.steps and column.centres:
        problem = _distribution_problem(column, column.positions(measured))
    elif column.knots:
        problem = _range_problem(column.name, measured, column.knots[0], column.knots[-1])
    return problem or check.warning("the training rows")


def _range_problem(name: str, numbers: np.ndarray, low: float, high: float) -> str | None:
    """Whether `numbers` lie mostly outside the declared range, or fill only a sliver of it."""
    numbers = numbers[~np.isnan(numbers)]
    if len(numbers) < _MIN_NUMBERS:
        return None
    declared = f"the consortium's range of {low:g} to {high:g}"
    for side, count in (("below", np.count_nonzero(numbers < low)), ("above", np.count_nonzero(numbers > high))):
        if count > len(numbers) / 2:
            return f"{count:,} of the {len(numbers):,} numbers in column {name!r} are {side} {declared}. {_OTHER_UNITS}"
    least, most = np.quantile(numbers, [0.005, 0.995])
    if most - least < _MIN_SPAN * (high - low) and len(np.unique(numbers)) >= _MIN_DISTINCT:
        return f"Nearly all of column {name!r} lies from {least:g} to {most:g}, a sliver of {declared}. {_OTHER_UNITS}"
    return None


def _distribution_problem(column: InputColumn, positions: np.ndarray) -> str | None:
    """Compare a site's numbers with a learned column, whose centres are the means of its features over all sites."""
    if len(positions) < _MIN_NUMBERS:
        return None
    own = np.array([np.clip(positions - step, 0, 1).mean() for step in range(column.steps)])
    gaps = own - np.array(column.centres[: column.steps])
    gap = gaps[np.abs(gaps).argmax()]
    if abs(gap) <= _MAX_DISTANCE:
        return None
    side = "higher" if gap > 0 else "lower"
    return f"The numbers in column {column.name!r} are far {side} here than in the consortium. {_OTHER_UNITS}"
