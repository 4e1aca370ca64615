"""`hushgrad explain`."""

from pathlib import Path
from typing import Annotated

from hushgrad import checks
from hushgrad.cli import options, output
from hushgrad.cli.bundles import Given
from hushgrad.cli.derived_files import check_derived_file, load_release
from hushgrad.errors import SettingError
from hushgrad.tasks.table_format import TableFormat

Out = Annotated[Path | None, options.option("--out", "FILE", "An .html file to write, with a chart for each column.")]
Data = Annotated[Path | None, options.option("--data", "TABLE", "A table, to add the reasons for one row of it.")]
Row = Annotated[
    int | None, options.option("--row", "N", "Which row, counted from 1 below the header. By default 1.", checks.count)
]


def explain(
    run: options.Run,
    saved_as: Annotated[Given, options.FORMAT.without("ids")],
    out: Out = None,
    data: Data = None,
    row: Row = None,
    overwrite: options.OverwriteFile = False,
    as_json: options.Json = False,
) -> None:
    """Show what a table model has learned. This costs no privacy.

    It gives each column's effect and importance, odds ratios for categories, and the strongest interactions.
    """
    table_format = TableFormat(**saved_as)
    if row is not None and data is None:
        raise SettingError("--row picks a row of the table that --data names. Give that too.")
    if out is not None:
        check_derived_file(out, ".html", overwrite=overwrite)
    explanation = load_release(run).explain(data, row=(row or 1) - 1, format=table_format)
    if out is not None:
        explanation.save_html(out, overwrite=overwrite)
    last = "For each column's effect as a chart, add --out FILE.html." if out is None else f"Wrote {out}."
    output.result(explanation.to_dict(), f"{explanation}\n\n{last}", as_json=as_json)
