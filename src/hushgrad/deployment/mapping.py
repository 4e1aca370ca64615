"""A site's mapping file: how its own column names, codes and units of measurement become the consortium's.

Each cell is converted alone, by rules that the site's operator wrote, so a mapping changes no guarantee.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from hushgrad import checks
from hushgrad.accounting import limits
from hushgrad.aliases import FilePath, JsonValue
from hushgrad.deployment.manifest import read_toml
from hushgrad.deployment.manifest_schema import check_keys
from hushgrad.errors import DataError, SettingError
from hushgrad.tables.cells import Cells
from hushgrad.tables.headers import folded
from hushgrad.tables.schema import indices_in
from hushgrad.tasks.table_format import TableFormat

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class ColumnRule:
    """How one of the consortium's columns is made from the site's column `source`.

    Attributes:
        codes: The consortium's value for each of the site's. An empty text means a missing value.
        multiply: What every other number is multiplied by.
        add: What is then added to it.
    """

    source: str
    codes: Mapping[str, str | float] = field(default_factory=dict)
    multiply: float = 1.0
    add: float = 0.0

    @property
    def converts(self) -> bool:
        """Whether the rule changes any cell, and not only the column's name."""
        return bool(self.codes) or self._rescales

    @property
    def _rescales(self) -> bool:
        return (self.multiply, self.add) != (1, 0)

    def convert(self, column: pl.Series, cells: Cells, format: TableFormat) -> pl.Series:
        """Return `column` as text in `format`, with the rule applied. `cells` are its parsed cells."""
        text = column.cast(pl.String).to_numpy().astype(object)
        codes = indices_in(list(self.codes), cells) if self.codes else np.full(len(cells), -1)
        if self._rescales:
            rows = (codes < 0) & ~np.isnan(cells.numbers) & ~cells.dated
            numbers, inverse = np.unique(cells.numbers[rows], return_inverse=True)
            converted = [_cell_text(number * self.multiply + self.add, format) for number in numbers.tolist()]
            text[rows] = np.array(converted, object)[inverse]
        values = np.array([_cell_text(value, format) for value in self.codes.values()], object)
        text[codes >= 0] = values[codes[codes >= 0]]
        return pl.Series(column.name, text.tolist(), dtype=pl.String)


@dataclass(frozen=True, kw_only=True)
class ColumnMapping:
    """The `rules` by the consortium's column names, and the site's own columns that it does not offer (`drop`)."""

    rules: Mapping[str, ColumnRule] = field(default_factory=dict)
    drop: tuple[str, ...] = ()

    @classmethod
    def read(cls, path: FilePath | None) -> Self:
        """Return the mapping in a TOML file, or without a `path` one that changes nothing.

        Raises:
            DataError: If the file cannot be read, or is malformed.
        """
        if path is None:
            return cls()
        content = read_toml(Path(path), "mapping")
        try:
            check_keys("the whole", content, (), ("format_version", "drop", "columns"))
            if content.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
                raise SettingError(f"format_version must be {FORMAT_VERSION}. Correct it, or upgrade Hushgrad.")
            drop = content.get("drop", [])
            columns = content.get("columns", {})
            limits.instance("drop", drop, list)
            limits.instance("columns", columns, dict)
            if len(set(map(folded, columns))) < len(columns):
                raise SettingError("two columns differ only in letter case, spaces, _ or -. Keep one.")
            rules = {name: _rule(name, entry) for name, entry in columns.items()}
            return cls(rules=rules, drop=tuple(limits.text("each of drop", name) for name in drop))
        except (SettingError, DataError) as error:
            raise DataError(f"In the mapping {str(path)!r}, {error}") from None

    def rule_for(self, name: str) -> ColumnRule:
        """Return the rule for the consortium's column `name`. By default that is the site's column of the same name."""
        listed = (rule for own, rule in self.rules.items() if folded(own) == folded(name))
        return next(listed, ColumnRule(source=name))


def _rule(name: str, entry: JsonValue) -> ColumnRule:
    where = f"the column {name!r:.60}"
    entry = check_keys(where, entry, (), ("from", "codes", "multiply", "add"))
    codes = entry.get("codes", {})
    limits.instance(f"the codes of {where}", codes, dict)
    for index, (code, own) in enumerate(zip(codes, indices_in(list(codes), _parsed(list(codes))), strict=True)):
        limits.instance(f"the code {code!r:.40} of {where}", codes[code], str, int, float)
        if own != index:
            fault = "already means a missing value" if own < 0 else "is listed twice"
            raise SettingError(f"the code {code!r:.40} of {where} {fault}. Leave it out.")
    return ColumnRule(
        source=limits.text(f"the from of {where}", entry.get("from", name)),
        codes=codes,
        multiply=checks.number(
            f"the multiply of {where}", entry.get("multiply", 1), "finite and not 0", lambda x: 0 < abs(x) < math.inf
        ),
        add=checks.number(f"the add of {where}", entry.get("add", 0), "a finite number", math.isfinite),
    )


def _parsed(codes: list[str]) -> Cells:
    return Cells.of(codes, TableFormat(decimal_point=True))


def _cell_text(value: str | float, format: TableFormat) -> str:
    """Return `value` as a cell. A fraction gets an exponent, so that no format reads its point as thousands."""
    if isinstance(value, str | int):
        return str(value)
    if value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    text = f"{value:.11e}"
    return text.replace(".", ",") if format.decimal_comma else text
