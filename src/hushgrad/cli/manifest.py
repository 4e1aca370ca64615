"""`hushgrad manifest`: the document that all parties to a deployment approve."""

from pathlib import Path
from typing import Annotated

import typer

from hushgrad.cli import options, output
from hushgrad.errors import SettingError
from hushgrad.files import check_new_file


def manifest(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A draft (.toml) to complete, or a manifest to show.")],
    out: Annotated[
        Path | None, options.option("--out", "FILE", "Where to write. By default manifest.json, beside the draft.")
    ] = None,
    terms: Annotated[
        Path | None, options.option("--terms", "FILE", "Also write the terms in plain words, as an HTML page to print.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace those files.")] = False,
    as_json: options.Json = False,
) -> None:
    """Write the manifest of a deployment from a draft, or show one with the hash that a site approves."""
    if file.suffix.lower() == ".toml":
        out = (out or file.with_name("manifest.json")).absolute()
        check_new_file(out, overwrite=overwrite)
    elif out:
        raise SettingError(f"--out is for a draft, whose name ends in .toml, but the file is {str(file)!r}.")
    if terms:
        terms = terms.absolute()
        check_new_file(terms, overwrite=overwrite)

    from hushgrad.deployment import Manifest

    with output.prints_to_stderr():
        agreed = Manifest.from_draft(file) if out else Manifest.read(file)
    if out:
        agreed.write(out, overwrite=overwrite)
        output.tell(f"Wrote {out}.")
    if terms:
        from hushgrad.deployment.terms_page import terms_page

        terms_page(agreed).save_html(terms, overwrite=overwrite)
        output.tell(f"Wrote {terms}.")
    output.result({"manifest": agreed.to_dict(), "hash": agreed.digest, "internal": []}, str(agreed), as_json=as_json)
