"""Unit ids. They stay text, as a float would merge long ones, and a doubt about who is who refuses the table."""

import polars as pl

from hushgrad.tasks.tables import parsing
from hushgrad.tasks.tables.cells import BadCell, spelt
from hushgrad.tasks.tables.formats import TableFormat

_NOBODY = sorted(parsing.MISSING | {"none", "unknown", "missing", "-", "--", "inf", "-inf"})
_LONG_FLOAT = r"^-?([0-9]([.,][0-9]+)?[eE]\+[0-9]+|(9|[0-9]{2,})[0-9]{15}[.,]0)$"
_ROUNDED = (
    "is a number so long that digits may have been lost, which would mix up units. Export the ids again, as text."
)


def exact_ids(column: pl.Series, format: TableFormat) -> pl.Series:
    """Each id without what only the kind of file adds: spacing, the .0 of a float, and the midnight of a date."""
    if column.dtype == pl.Object:
        column = spelt(column.to_list(), format)
    if column.dtype.is_nested():
        raise BadCell(0, f"is of type {column.dtype}, but an id must be a number or text.")
    if column.dtype.is_float():
        digits = 53 if column.dtype == pl.Float64 else 24 if column.dtype == pl.Float32 else 11
        _refuse(column.is_finite() & (column.abs() >= 2.0**digits), _ROUNDED)
    text = (column.bin.encode("hex") if column.dtype == pl.Binary else column.cast(pl.String)).fill_null("")
    untidy = text.str.contains("[^!-~]").arg_true()
    text = text.clone().scatter(untidy, pl.Series(map(parsing.tidy, text.gather(untidy)), dtype=pl.String))
    _refuse(
        text.str.to_lowercase().is_in(_NOBODY),
        "has no id, so nobody can tell whose row it is. Fill it in or remove the row.",
    )
    _refuse(text.str.contains(_LONG_FLOAT), _ROUNDED)
    if column.dtype == pl.Decimal:
        text = text.str.replace(r"\.0*$|(\.[0-9]*[1-9])0+$", "$1")
    text = text.str.replace(r"^(-?[0-9]+)[.,]00?$", "$1").str.replace(r" 00:00:00(\.0+)?$", "")
    return text.str.replace(r"^(-?[0-9]+),([0-9]+)$", "$1.$2") if format.decimal_comma else text


def loose_ids(exact: pl.Series, format: TableFormat) -> pl.Series:
    """Also without letter case, spaces, and what spreadsheets do to numbers: leading zeros, marks and apostrophes."""
    text = exact.str.normalize("NFKC").str.to_lowercase().str.replace_all(" ", "", literal=True).str.strip_prefix("'")
    thousand = "[.']([0-9]{3})" if format.decimal_comma else "[,']([0-9]{3})"
    text = text.str.replace(f"^([0-9]{{1,3}}){thousand}(?:{thousand})?(?:{thousand})?$", "$1$2$3$4")
    return text.str.replace(r"^\+?0*([0-9]+)(\.0+)?$", "$1")


def first_doubt(exact: pl.Series, loose: pl.Series) -> tuple[int, int] | None:
    """Two rows whose ids are equal only loosely."""
    if exact.n_unique() == loose.n_unique():
        return None
    spellings = pl.DataFrame({"exact": exact, "loose": loose}).with_row_index().unique("exact", keep="first")
    doubts = spellings.filter(pl.col("loose").is_duplicated()).sort("index")
    first, second, *_ = doubts.filter(pl.col("loose") == doubts["loose"][0])["index"]
    return first, second


def _refuse(cells: pl.Series, problem: str) -> None:
    if cells.any():
        raise BadCell(cells.arg_true()[0], problem)
