"""`hushgrad evaluate`: noised test metrics of a release, which are safe to publish."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hushgrad.cli import options, output
from hushgrad.cli.advice import require_budget
from hushgrad.cli.bundles import Given
from hushgrad.errors import SettingError
from hushgrad.files import check_new_file, replace_text

if TYPE_CHECKING:
    from hushgrad.evaluation.private import Evaluation

Source = Annotated[
    str | None, typer.Argument(metavar="SOURCE", help="What the run was trained on. Not needed with --test.")
]
Test = Annotated[Path | None, options.option("--test", "FILE", "A table, every row of which is scored.")]
Groups = Annotated[
    str | None,
    options.option(
        "--groups",
        "A,B,...",
        "The values of --group to report, unless a schema declares them. The guarantee takes them as public.",
    ),
]
Out = Annotated[Path | None, options.option("--out", "FILE", "Also write the result, as .html or .json.")]


def evaluate(
    context: typer.Context,
    run: options.Run,
    source: Source = None,
    *,
    privacy: Annotated[Given, options.PRIVACY.without("noise_multiplier", "combine", "cap")],
    table_format: Annotated[Given, options.FORMAT],
    out: Out = None,
    test: Test = None,
    target: options.Target = None,
    group: options.Group = None,
    groups: Groups = None,
    unit: options.Unit = None,
    loss_limit: options.LossLimit = None,
    device: options.Device = None,
    insecure_seed: options.InsecureSeed = None,
    overwrite: options.OverwriteFile = False,
    as_json: options.Json = False,
) -> None:
    """Score a release on the source's test data, with noise, so that the figures can be shared.

    Only --epsilon is needed, and each evaluation costs it again. Results are by class, or by --group.
    """
    require_budget(privacy, context.obj)
    if out is not None:
        # A task file may change the working directory.
        out = out.absolute()
        if out.suffix.lower() not in (".html", ".json"):
            raise SettingError(f"--out must end in .html or .json, but is {out.name!r}.")
        check_new_file(out, overwrite=overwrite)

    from hushgrad.outputs import reserved
    from hushgrad.tasks import Settings
    from hushgrad.tasks.release_evaluation import evaluate_release

    settings = Settings(**privacy, device=device, insecure_seed=insecure_seed)
    group_names = None if groups is None else groups.split(",")
    table_options = {"test": test, "target": target, **table_format}
    given_options = {name: value for name, value in table_options.items() if value is not None}
    with nullcontext() if out is None else reserved(out):
        if out is not None:
            # Another evaluation may have written it since the first check.
            check_new_file(out, overwrite=overwrite)
        with output.prints_to_stderr():
            result = evaluate_release(
                run,
                source,
                settings,
                unit=unit,
                group=group,
                group_names=group_names,
                loss_limit=loss_limit,
                tell=output.tell,
                **given_options,
            )
        # The budget is spent, so neither way of giving the figures may be lost because the other fails.
        try:
            if out is not None:
                _save(result, out, overwrite=overwrite)
        finally:
            output.result(result.to_dict(), str(result), as_json=as_json)


def _save(result: "Evaluation", path: Path, *, overwrite: bool) -> None:
    """Write `result` as HTML or JSON, by the suffix of `path`. Only its owner can read one with a void guarantee."""
    if path.suffix.lower() == ".html":
        result.save_html(path, overwrite=overwrite)
    else:
        mode = None if result.guarantee.void is None else 0o600
        replace_text(path, json.dumps(result.to_dict(), indent=2) + "\n", mode=mode)
