"""What a trained model predicts from, and how well, as text."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from rich.cells import cell_len, set_cell_size

from hushgrad.aliases import JsonObject, JsonValue
from hushgrad.report.text import cell_text

_MAX_LISTED = 12
# Each metric's label, its format if it has a fixed scale, and what to set beside it.
_METRICS = {
    "auc": ("AUC", ".3f", "0.500 by chance"),
    "average_precision": ("Average precision", ".3f", "{positive_share:.3f} by chance"),
    "recall": ("Recall", ".1%", ""),
    "precision": ("Precision", ".1%", ""),
    "accuracy": ("Accuracy", ".2%", ""),
    "majority_baseline": ("Majority baseline", ".2%", ""),
    "mean_probability": ("Mean probability", ".1%", "{positive_share:.1%} are positive"),
    "rmse": ("RMSE", None, "{mean_baseline_rmse} for the mean"),
    "mae": ("MAE", None, "{mean_baseline_mae} for the mean"),
    "r2": ("R2", ".3f", "0.000 for the mean"),
    "perplexity": ("Perplexity", ".2f", "{initial_perplexity:.2f} before this run"),
    "loss": ("Loss", None, ""),
    "bounded_loss": ("Bounded loss", None, "with each row's held within 0 and 5, as in evaluate"),
}
_BY_GROUP = ("auc", "average_precision", "recall", "accuracy", "rmse", "mae", "r2", "perplexity")


def table_model(out: Path) -> JsonObject | None:
    """Return the gist of the released `model.json`, if the model is a table's. The guarantee covers it."""
    # Not at the top, as the accounting commands share this module and load no torch.
    from hushgrad.tasks.column_names import is_identifier
    from hushgrad.tasks.table_predictions import is_of_table

    try:
        described = json.loads((out / "release" / "model.json").read_bytes())
    except (OSError, ValueError):
        return None
    if not is_of_table(described):
        return None
    encoding = described["encoding"]
    classes = described.get("class_names")
    threshold = described.get("calibration", {}).get("threshold", 0.5)
    content = described.get("content")
    name = described["architecture"]["name"]
    if content is not None:
        name = f"{described['base_model']['name']} (--adapt {content['adapt']})"
    return {
        "name": name,
        "target": encoding["target"],
        "classes": classes,
        "threshold": threshold if len(classes or ()) == 2 else None,
        "calibrated": "calibration" in described,
        "columns": ([] if content is None else [content["column"]]) + [each["name"] for each in encoding["columns"]],
        "left_out": encoding["left_out"],
        "identifiers": list(filter(is_identifier, encoding["left_out"])),
        "reliable": described.get("reliable"),
    }


def model_lines(model: Mapping[str, JsonValue]) -> list[str]:
    """Return the lines that describe what `table_model` found."""
    what = f"one of {_listed(model['classes'])}" if model["classes"] else "a number"
    count = len(model["columns"])
    noun = "columns" if count > 1 else "column"
    lines = [f"Model: {model['name']}, predicting {model['target']!r} ({what}) from {count} {noun}."]
    if model["threshold"] is not None:
        kind = "a calibrated probability" if model["calibrated"] else "an uncalibrated probability"
        lines.append(
            f"  The positive outcome, {model['classes'][1]!r}, is decided above {kind} of {model['threshold']:.3g}."
        )
    elif model["classes"] and all(name.lstrip("-").isdecimal() for name in model["classes"]):
        lines.append("  To predict these as a number and not as classes, add --task regression.")
    if model["reliable"] is False:
        lines.append("  It may be no better than predicting the mean, so its predictions were shrunk towards that.")
    if model["identifiers"]:
        lines.append(f"  Left out as identifiers: {_listed(model['identifiers'])}.")
    others = [name for name in model["left_out"] if name not in model["identifiers"]]
    if others:
        lines.append(f"  Left out, as no values stood out from the noise: {_listed(others)}.")
    return lines


def metric_lines(test: Mapping[str, JsonValue]) -> list[str]:
    """Return the lines that show the exact test metrics, overall and by group."""
    lines = []
    known = {key: float("nan") if value is None else value for key, value in test.items()}
    known |= {key: cell_text(value) for key, value in test.items() if key.startswith("mean_baseline")}
    if "units" in test and test["units"] < test["examples"]:
        lines.append(f"Each of {test['units']:,} units counts once, with the mean of its rows.")
    for name, (label, _, beside) in _METRICS.items():
        if test.get(name) is not None:
            beside = "" if name == "perplexity" and "initial_perplexity" not in test else beside
            lines.append(f"{label:<19}{_figure(name, test[name]):<8} {beside.format_map(known)}".rstrip())
    lines += _calibration_lines(test)
    groups = test.get("groups")
    if groups:
        shown = [name for name in _BY_GROUP if test.get(name) is not None]
        rows = [["Group", "Rows", *(_METRICS[name][0] for name in shown)]]
        for group, found in groups.items():
            cells = ("" if found.get(name) is None else _figure(name, found[name]) for name in shown)
            rows.append([f"{group!r:.30}", f"{found['examples']:,}", *cells])
        lines += ["", *_aligned(rows)]
    return lines + [f"Note: {note}" for note in test.get("notes", ())]


def _calibration_lines(test: Mapping[str, JsonValue]) -> list[str]:
    """Return the calibration table on its side, with a column for each band."""
    bands = test.get("calibration")
    if not bands:
        return []
    is_regression = "rmse" in test
    names = ("Predicted", "Observed") if is_regression or "brier" in test else ("Confidence", "Accuracy")
    rows = [
        [f"  {name}", *(cell_text(band[key]) if is_regression else f"{band[key]:.1%}" for band in bands)]
        for name, key in zip(names, ("predicted", "observed"), strict=True)
    ]
    return ["", "Calibration: means in bands of the test data, from the lowest predictions up", *_aligned(rows)]


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(set_cell_size, row, widths)).rstrip() for row in rows]


def _figure(name: str, value: float) -> str:
    style = _METRICS[name][1]
    return cell_text(value) if style is None else format(value, style)


def _listed(names: Iterable[str]) -> str:
    shown = [f"{name!r:.40}" for name in names]
    more = len(shown) - _MAX_LISTED
    listed = ", ".join(shown[:_MAX_LISTED])
    return f"{listed} and {more} more" if more > 0 else listed
