"""An analysis on disk. It goes under `internal/` alone, as an experiment releases nothing."""

import json
import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from hushgrad.errors import OutputError
from hushgrad.files import check_run_folder, replace_text
from hushgrad.gradients.bounds import ClipPolicy
from hushgrad.mechanism import AdaptiveClip, AutomaticClip, PerLayerClip
from hushgrad.report import Page


def write_results(out: Path, page: Page, data: dict[str, Any], *, overwrite: bool, kind: str = "study") -> None:
    """`kind` names the file of figures and its format, for other analyses that are internal too."""
    check_run_folder(out, overwrite=overwrite)
    notice = {"notice": page.notice} if page.internal else {}
    versioned = {"format": f"hushgrad-{kind}", "format_version": 1}
    texts = {
        f"{kind}.json": json.dumps({**notice, **versioned, **data}, indent=2, allow_nan=False) + "\n",
        "report.html": page.to_html(),
    }
    try:
        (out / "internal").mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(f"Cannot write the {kind} to {str(out)!r}: {error.strerror or error}.") from error
    for name, text in texts.items():
        replace_text(out / "internal" / name, text, mode=0o600)


def plain_data(value: Any) -> Any:
    """As JSON can hold it: what is not finite becomes None."""
    if is_dataclass(value):
        return {field.name: plain_data(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {name: plain_data(each) for name, each in value.items()}
    if isinstance(value, tuple):
        return list(map(plain_data, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def describe_clipping(policy: ClipPolicy) -> str:
    size = f"{policy.sensitivity:.3g}"
    if isinstance(policy, AdaptiveClip):
        aim = f" to the {policy.quantile:g} quantile" * (policy.quantile != AdaptiveClip.quantile)
        return f"adaptive clipping{aim}" + ", not normalised" * (not policy.normalise)
    if isinstance(policy, PerLayerClip):
        uneven = " in given parts" * isinstance(policy.bounds, Mapping)
        return f"per-layer clipping to {size}{uneven}" + ", with proportional noise" * (policy.noise != "uniform")
    return f"automatic clipping to {size}" if isinstance(policy, AutomaticClip) else f"threshold {size}"
