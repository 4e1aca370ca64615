"""`hushgrad plan`."""

import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from hushgrad import checks
from hushgrad.cli import federated_options as federated
from hushgrad.cli import options, output
from hushgrad.cli.advice import choose_epsilon
from hushgrad.cli.question import Sampling, changed
from hushgrad.errors import SettingError
from hushgrad.files import check_new_file

Source = Annotated[str | None, typer.Argument(metavar="[SOURCE]", help="As for train. No record is trained on.")]
Epsilons = Annotated[list[str] | None, options.option("--epsilon", "E", "The budget, or several to compare: 1,3,8.")]
Parameters = Annotated[
    int | None, options.option("--parameters", "N", "Without SOURCE: the number of trained weights.", checks.count)
]
Optimizer = Annotated[str | None, options.option("--optimizer", "NAME", "Without SOURCE: sgd (the default) or adam.")]
Momentum = Annotated[float | None, options.option("--momentum", "M", "Without SOURCE: the momentum of SGD.")]
Decays = Annotated[bool, typer.Option("--decays", help="Without SOURCE: the learning rate falls to zero.")]
WeightScale = Annotated[
    float | None,
    options.option("--weight-scale", "S", "Without SOURCE: the size of a typical initial weight.", checks.positive),
]
StandIn = Annotated[
    str | None, options.option("--stand-in", "SOURCE", "Rehearse on this data, which you declare public or synthetic.")
]
Trusts = Annotated[
    str | None,
    options.option("--trust", "NAMES", "Who adds the noise: central, local or distributed; several to compare."),
]
Repeats = Annotated[int, options.option("--repeats", "N", "Rehearsals at each level of noise.", checks.count)]
Out = Annotated[Path | None, options.option("--out", "FILE", "Also write the plan as a page, FILE.html.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace that file.")]


def plan(
    context: typer.Context,
    source: Source = None,
    epsilon: Epsilons = None,
    noise_multiplier: options.NoiseMultiplier = None,
    model: options.Model = None,
    classes: options.Classes = None,
    unit: options.Unit = None,
    delta: options.Delta = None,
    dataset_size: options.DatasetSize = None,
    epochs: options.Epochs = None,
    steps: options.Steps = None,
    batch_size: options.BatchSize = None,
    clip: options.Clip = None,
    clipping: options.Clipping = None,
    learning_rate: options.LearningRate = None,
    adjacency: options.Adjacency = None,
    sampling: Sampling = None,
    clients: federated.Clients = None,
    protect: federated.Protect = None,
    trust: Trusts = None,
    partition: federated.Partition = "iid",
    rounds: federated.Rounds = None,
    cohort_size: federated.CohortSize = None,
    participations: federated.Participations = None,
    local_epochs: federated.LocalEpochs = None,
    local_steps: federated.LocalSteps = None,
    client_learning_rate: federated.ClientLearningRate = None,
    noise: federated.Noise = "gaussian",
    sites_per_person: federated.SitesPerPerson = 1,
    tolerate_corrupt: federated.TolerateCorrupt = None,
    tolerate_dropout: federated.TolerateDropout = None,
    parameters: Parameters = None,
    optimizer: Optimizer = None,
    momentum: Momentum = None,
    decays: Decays = False,
    weight_scale: WeightScale = None,
    stand_in: StandIn = None,
    repeats: Repeats = 1,
    out: Out = None,
    overwrite: Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Say whether a run can learn, before any budget is spent.

    Give SOURCE, or --parameters with --dataset-size. Only public quantities are used. With --clients the run is
    federated, and without --protect the trust models are compared.
    """
    if not epsilon and noise_multiplier is None:
        raise SettingError(choose_epsilon(context.obj))
    epsilons = [_epsilon(word) for words in epsilon for word in words.split(",")] if epsilon else None
    if out is not None:
        if out.suffix.lower() != ".html":
            raise SettingError(f"--out must name an .html file, but is {str(out)!r}. For JSON, use --json.")
        check_new_file(out := out.absolute(), overwrite=overwrite)
    if source is None and stand_in is None and (model, classes, unit) != (None, None, None):
        raise SettingError("--model, --classes and --unit describe a source. Give SOURCE, or leave them out.")
    if source is not None and stand_in is not None and os.path.realpath(source) == os.path.realpath(stand_in):
        raise SettingError(
            "--stand-in is SOURCE itself, and a rehearsal's figures are not protected. "
            "If this data is public, leave out SOURCE."
        )

    from hushgrad.analysis import planning
    from hushgrad.analysis.planning.forecasting import FEDERATED

    federation = {name: value for name, value in changed(context).items() if name in FEDERATED}
    if trust is not None:
        federation["trust"] = [word.strip() for word in trust.split(",")]
    scheme, _, column = partition.partition(":")
    with output.prints_to_stderr(), ExitStack() as opened:
        task = public = None
        if source is not None or stand_in is not None:
            from hushgrad.tasks import open_task

            group = column if scheme == "column" and column else None
            open_as_told = partial(open_task, model=model, classes=classes, unit=unit, group=group)
            task, public = (
                None if name is None else opened.enter_context(open_as_told(name)) for name in (source, stand_in)
            )
            if group is not None:
                federation["partition"] = scheme
        forecast = planning.plan(
            task,
            epsilon=epsilons,
            noise_multiplier=noise_multiplier,
            delta=delta,
            dataset_size=dataset_size,
            epochs=epochs,
            steps=steps,
            batch_size=batch_size,
            clip=clip,
            clipping=clipping,
            learning_rate=learning_rate,
            adjacency=adjacency,
            sampling=sampling,
            parameters=parameters,
            optimizer=optimizer,
            momentum=momentum,
            decays=decays or None,
            weight_scale=weight_scale,
            stand_in=public,
            repeats=repeats,
            **federation,
        )
    if out is not None:
        forecast.save_html(out, overwrite=overwrite)
    output.result(forecast.to_dict(), str(forecast), as_json=as_json)


def _epsilon(word: str) -> float:
    try:
        value = float(word)
    except ValueError:
        raise SettingError(f"--epsilon takes numbers such as 3 or 1,3,8, but holds {word!r:.80}.") from None
    return checks.positive("--epsilon", value)
