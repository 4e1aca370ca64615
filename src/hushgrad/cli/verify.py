"""`hushgrad verify`: check a release's files and its epsilon."""

from pathlib import Path
from typing import Annotated

import typer

from hushgrad.cli import options, output

Fingerprint = Annotated[
    str | None, options.option("--fingerprint", "HEX", "The one on the signed page, which the files must match.")
]
Ledger = Annotated[Path | None, options.option("--ledger", "FILE", "A ledger that must hold this run's charge.")]


def verify(
    run: options.Run, fingerprint: Fingerprint = None, ledger: Ledger = None, as_json: options.Json = False
) -> None:
    """Check the hash of every file in a release, and recompute its epsilon.

    It exits with 1 if a check fails.
    """
    from hushgrad.accounting import verification

    result = verification.verify(run, fingerprint=fingerprint, ledger=ledger)
    output.result(result.to_dict(), str(result), as_json=as_json)
    if not result.passed:
        raise typer.Exit(1)
