"""What the analyses print and save: progress, labels of settings, and the folder of results."""

import json
import math
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path

from hushgrad.aliases import JsonObject, JsonValue
from hushgrad.errors import OutputError
from hushgrad.files import check_run_folder, replace_text
from hushgrad.gradients.bounds import ClipPolicy
from hushgrad.mechanism import AdaptiveClip, AutomaticClip, PerLayerClip
from hushgrad.report import Page

Progress = Callable[[str], None]
"""Called with the name of each stage as it begins."""


def progress_printer(title: str, *, enabled: bool) -> Progress:
    """Return a function that prints a stage, with the seconds since this call, to standard error."""
    started = time.monotonic()

    def tell(stage: str) -> None:
        if enabled:
            print(f"{title}: {stage}, {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)

    return tell


def write_results(out: Path, page: Page, data: JsonObject, *, overwrite: bool, kind: str) -> None:
    """Write `page` as report.html and `data` as `kind`.json, readable only by their owner.

    Both go under `out`/internal, since an analysis releases nothing.
    """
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


def plain_data(value: object) -> JsonValue:
    """Return `value` as JSON can hold it: dataclasses as dicts, tuples as lists, and NaN or infinity as None."""
    if is_dataclass(value):
        return {field.name: plain_data(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {name: plain_data(each) for name, each in value.items()}
    if isinstance(value, tuple):
        return list(map(plain_data, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def describe_clipping(policy: ClipPolicy) -> str:
    """Return the label of a clipping policy, which names a setting in reports and in their JSON."""
    norm = f"{policy.sensitivity:.3g}"
    if isinstance(policy, AdaptiveClip):
        label = "adaptive clipping"
        if policy.quantile != AdaptiveClip.quantile:
            label += f" to the {policy.quantile:g} quantile"
        return label if policy.normalise else f"{label}, not normalised"
    if isinstance(policy, PerLayerClip):
        label = f"per-layer clipping to {norm}"
        if isinstance(policy.bounds, Mapping):
            label += " in given parts"
        return label if policy.noise == "uniform" else f"{label}, with proportional noise"
    if isinstance(policy, AutomaticClip):
        return f"automatic clipping to {norm}"
    return f"threshold {norm}"
