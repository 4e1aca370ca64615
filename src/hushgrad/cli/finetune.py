"""`hushgrad finetune`: a site adapts the consortium's release to its own records, for its own use."""

from pathlib import Path
from typing import Annotated

import typer

from hushgrad.cli import deployment_options as deployment
from hushgrad.cli import options, output
from hushgrad.cli.bundles import Given
from hushgrad.cli.options import option


def finetune(
    run: options.Run,
    data: Annotated[Path, typer.Argument(metavar="TABLE", help="This site's table, as it was given to `join`.")],
    table_format: Annotated[Given, options.FORMAT],
    folder: Annotated[
        Path, option("--folder", "FOLDER", "This site's folder, whose key says which units it held out.")
    ] = deployment.SITE_FOLDER,
    test: Annotated[
        Path | None, option("--test", "FILE", "In place of those: units that the release was not trained on.")
    ] = None,
    mapping: deployment.Mapping = None,
    unit: Annotated[str | None, option("--unit", "NAME", "Whose each row is. By default the release's unit.")] = None,
    out: Annotated[Path, option("--out", "FOLDER", "Where to write the fine-tuned model.")] = Path("finetuned"),
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier model in that folder.")] = False,
    as_json: options.Json = False,
) -> None:
    """Fine-tune a release on one site's table, and say whether that beats the site's model alone.

    No noise is added and nothing is charged, so the result is NOT protected, and must stay at the site.
    """
    from hushgrad.deployment.fine_tuning import fine_tune
    from hushgrad.tasks.table_format import TableFormat

    format = TableFormat(**table_format)
    found = fine_tune(
        run, data, out, folder=folder, test=test, unit=unit, format=format, mapping=mapping, overwrite=overwrite
    )
    output.result(found.to_dict(), str(found), as_json=as_json)
