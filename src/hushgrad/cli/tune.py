"""`hushgrad tune`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from hushgrad import checks
from hushgrad.aliases import KeywordArguments
from hushgrad.cli import options, output
from hushgrad.cli.advice import require_budget
from hushgrad.cli.bundles import Given, flag_of
from hushgrad.cli.opening import opened
from hushgrad.errors import SettingError
from hushgrad.files import check_new_file, check_run_folder

_SHARED_WITH_TRAIN = ("target", "unit", "drop", "schema", "model", "classes", "adjacency", "dataset_size")


def _values(flag: str, text: str) -> Any:
    return options.option(flag, "A,B,...", f"{text} to try, with commas between them.")


LearningRates = Annotated[str | None, _values("--learning-rate", "Learning rates")]
Clips = Annotated[str | None, _values("--clip", "Clipping thresholds")]
BatchSizes = Annotated[str | None, _values("--batch-size", "Batch sizes")]
Lengths = Annotated[str | None, _values("--epochs", "Numbers of epochs")]
Trials = Annotated[
    float | None,
    options.option(
        "--trials", "N", "The mean number of trials (10). With --public, how many to run (all).", checks.positive
    ),
]
Public = Annotated[
    bool, typer.Option("--public", help="Declare the data public: search for free, with exact scores and no release.")
]
Out = Annotated[
    Path | None,
    options.option("--out", "FOLDER", "Where to write the best run (run). With --public, where to write tuning.html."),
]


def tune(
    context: typer.Context,
    source: options.Source,
    privacy: Annotated[Given, options.PRIVACY.without("noise_multiplier", "combine", "cap")],
    data: Annotated[Given, options.DATA.without("group")],
    saved_as: Annotated[Given, options.FORMAT],
    training: Annotated[Given, options.TRAINING.only("microbatch_size", "device")],
    out: Out = None,
    resume: options.Resume = False,
    learning_rate: LearningRates = None,
    clip: Clips = None,
    batch_size: BatchSizes = None,
    epochs: Lengths = None,
    trials: Trials = None,
    public: Public = False,
    loss_limit: options.LossLimit = None,
    insecure_seed: options.InsecureSeed = None,
    force: options.Force = False,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Search for good settings, and release the best model. The search itself is charged.

    --epsilon is the cost of the whole search, of which a trial gets about half. Without settings to try, it
    searches learning rates and epochs around the defaults. Trials are scored by the task's metric, which is
    usually accuracy, or by their loss if --loss-limit is given.
    """
    require_budget(privacy, context.obj)
    lists = {"learning_rate": learning_rate, "clip": clip, "batch_size": batch_size, "epochs": epochs}
    space = {name: _numbers(name, text) for name, text in lists.items() if text is not None} or None
    shown = out or Path("run")
    # A task file may change the working directory.
    folder = shown.absolute()
    if out or not public:
        check_run_folder(folder, overwrite=overwrite or public or resume or os.path.exists(folder / "checkpoint"))

    from hushgrad.analysis import tuning
    from hushgrad.analysis.tuning import PrivateTuning, PublicTuning
    from hushgrad.cli.summaries import training_summary
    from hushgrad.evaluation.metrics import bounded_loss

    if public and out:
        check_new_file(folder / "tuning.html", overwrite=overwrite)
    kept: KeywordArguments = {"resume": resume} if public else {"out": folder, "resume": resume, "overwrite": overwrite}
    split_from = folder if resume and os.path.isdir(folder) else None
    with opened(source, data, saved_as, insecure_seed, split_from) as task:
        metric = None if loss_limit is None else bounded_loss(task.loss, loss_limit)
        found = tuning.tune(
            task,
            space,
            **privacy,
            **training,
            **kept,
            trials=trials,
            public=public,
            metric=metric,
            refuse_hopeless=not force,
            insecure_seed=insecure_seed,
        )

    if isinstance(found, PublicTuning):
        shared = {name: value for name, value in (data | privacy).items() if name in _SHARED_WITH_TRAIN}
        words = [word for name, value in shared.items() for one in _each(value) for word in (flag_of(name), str(one))]
        found = replace(found, shared_options=words)
        if out:
            found.save_html(folder / "tuning.html", overwrite=overwrite)
    figures = found.to_dict()
    text = str(found)
    if isinstance(found, PrivateTuning):
        trained, summary = training_summary(found.guarantee, found.internal["test"], shown, "trained")
        figures |= {name: trained[name] for name in ("test", "model", "paths") if name in trained}
        figures["internal"] = [*figures["internal"], "test"]
        text = f"{text}\n\n{summary}"
    output.result(figures, text, as_json=as_json)


def _each(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _numbers(name: str, text: str) -> list[float]:
    whole = name == "batch_size"
    flag = flag_of(name)
    try:
        values = [int(word) if whole else float(word) for word in text.split(",")]
    except ValueError:
        kind = "whole numbers" if whole else "numbers"
        raise SettingError(f"{flag} must be {kind} with commas between them, but is {text!r:.80}.") from None
    for value in values:
        checks.positive(f"each {flag}", value)
    return values
