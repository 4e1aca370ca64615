"""A study on disk. It goes under `internal/` alone: a study releases nothing."""

import json
from pathlib import Path
from typing import Any

from hushgrad.errors import OutputError
from hushgrad.files import check_run_folder, replace_text
from hushgrad.report import Page

STUDY_FORMAT = {"format": "hushgrad-study", "format_version": 1}


def write_study(out: Path, page: Page, data: dict[str, Any], *, overwrite: bool) -> None:
    check_run_folder(out, overwrite=overwrite)
    notice = {"notice": page.notice} if page.internal else {}
    texts = {
        "study.json": json.dumps({**notice, **STUDY_FORMAT, **data}, indent=2, allow_nan=False) + "\n",
        "report.html": page.to_html(),
    }
    try:
        (out / "internal").mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(f"Cannot write the study to {str(out)!r}: {error.strerror or error}.") from error
    for name, text in texts.items():
        replace_text(out / "internal" / name, text, mode=0o600)
