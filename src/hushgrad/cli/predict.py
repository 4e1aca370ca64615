"""`hushgrad predict`."""

import sys
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Annotated

import typer

from hushgrad import checks
from hushgrad.cli import options, output
from hushgrad.cli.bundles import Given
from hushgrad.cli.derived_files import check_derived_file, load_release
from hushgrad.errors import OutputError, SettingError
from hushgrad.files import replacing
from hushgrad.tasks.table_format import TableFormat

New = Annotated[
    Path,
    typer.Argument(metavar="NEW", help="The rows to score: a table, image files, an .npz file or an IDX folder."),
]
Out = Annotated[Path | None, options.option("--out", "FILE", "The .csv file to write. By default, standard output.")]
Keep = Annotated[
    list[str] | None, options.option("--keep", "COLUMN", "A column to copy across, such as an id. May be repeated.")
]
MaxNewTokens = Annotated[
    int | None,
    options.option("--max-new-tokens", "N", "The most that a language model writes. By default 128.", checks.count),
]

_PROGRESS_SECONDS = 30
_NOTICE = "The predictions are as private as the rows that they are for: the guarantee does not cover them."


def predict(
    run: options.Run,
    new: New,
    saved_as: Annotated[Given, options.FORMAT.without("ids")],
    out: Out = None,
    keep: Keep = None,
    max_new_tokens: MaxNewTokens = None,
    device: options.Device = None,
    overwrite: options.OverwriteFile = False,
    as_json: options.Json = False,
) -> None:
    """Score new rows with a release, or complete prompts with a language model. This costs no privacy.

    Columns may be in any order. The result has a row for each row, and only you may read the file.
    """
    table_format = TableFormat(**saved_as)
    keep = list(dict.fromkeys(keep or ()))
    out = None if out == Path("-") else out
    if out is not None:
        _check_out(out, new, overwrite=overwrite)
    elif as_json:
        raise SettingError("With --json, standard output holds a summary. Name a file for the predictions with --out.")

    from hushgrad.tasks.prediction_files import csv_parts, header

    release = load_release(run, device)
    if max_new_tokens is not None:
        from hushgrad.tasks.perplexity import is_of_language  # Not above, as it imports PyTorch.

        if not is_of_language(release.description):
            raise SettingError("--max-new-tokens is for a language model, and this release is none. Leave it out.")
        release.model.generation_config.max_new_tokens = max_new_tokens  # type: ignore[union-attr]
    if "content" in release.description and release.columns and new.is_dir():
        keep = list(dict.fromkeys([release.columns[0], *keep]))  # Otherwise no row would say which file it is for.
    names = header(release.class_names, keep)
    rows = 0
    told = time.monotonic()
    with nullcontext(sys.stdout.buffer) if out is None else replacing(out, mode=0o600, parents=True) as file:
        for count, part in csv_parts(names, release.batches(new, format=table_format, keep=keep)):
            file.write(part)
            if (rows + count) // 10**6 > rows // 10**6 or time.monotonic() > told + _PROGRESS_SECONDS:
                output.tell(f"Scored {rows + count:,} rows")
                told = time.monotonic()
            rows += count
        file.flush()
    if out is not None:
        summary = {"out": str(out), "rows": rows, "columns": names, "notice": _NOTICE, "internal": ["rows"]}
        noun = "prediction" if rows == 1 else "predictions"
        output.result(summary, f"Wrote {rows:,} {noun} to {out}.\n{_NOTICE}", as_json=as_json)


def _check_out(out: Path, new: Path, *, overwrite: bool) -> None:
    with suppress(OSError):
        if out.samefile(new):
            raise OutputError(f"--out would replace the input {str(new)!r}. Choose another name.")
    check_derived_file(out, ".csv", overwrite=overwrite)
