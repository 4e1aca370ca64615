"""`hushgrad plan`: whether a run can learn, before any budget is spent."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from hushgrad import checks
from hushgrad.cli import federated_options as federated
from hushgrad.cli import options, output
from hushgrad.cli.advice import require_budget
from hushgrad.cli.bundles import Bundle, Given, flag_of
from hushgrad.cli.opening import opened
from hushgrad.errors import SettingError
from hushgrad.files import check_new_file

Source = Annotated[str | None, typer.Argument(metavar="[SOURCE]", help="As for train. No record is trained on.")]
Epsilons = Annotated[list[str] | None, options.option("--epsilon", "E", "The budget, or up to 8 to compare: 1,3,8.")]
Parameters = Annotated[int | None, options.option("--parameters", "N", "The number of trained weights.", checks.count)]
Optimizer = Annotated[str | None, options.option("--optimizer", "NAME", "sgd (the default) or adam.")]
Momentum = Annotated[float | None, options.option("--momentum", "M", "The momentum of SGD.")]
Decays = Annotated[bool, typer.Option("--decays", help="The learning rate falls to zero.")]
WeightScale = Annotated[
    float | None,
    options.option("--weight-scale", "S", "The size of a typical initial weight.", checks.positive),
]
StandIn = Annotated[
    str | None,
    options.option("--stand-in", "SOURCE", "Make a dry run on this proxy data, which you declare public or synthetic."),
]
Trusts = Annotated[
    str | None,
    options.option("--trust", "NAMES", "Who adds the noise: central, local or distributed; several to compare."),
]
Repeats = Annotated[int, options.option("--repeats", "N", "Dry runs at each level of noise, up to 20.", checks.count)]
Out = Annotated[Path | None, options.option("--out", "FILE", "Also write the plan as a page, FILE.html.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace that file.")]
_PRIVACY = Bundle(
    "Privacy",
    {"epsilon": Epsilons, **options.PRIVACY.only("delta", "noise_multiplier", "dataset_size", "adjacency").options},
)
_TRAINING = options.TRAINING.only("epochs", "steps", "batch_size", "clip", "clipping", "learning_rate", "sampling")
_FEDERATION = Bundle(
    "Federation", {**federated.FEDERATION.without("weight_cap", "aggregator").options, "trust": Trusts}
)
_DESCRIBED = Bundle(
    "Without SOURCE",
    {
        "parameters": Parameters,
        "optimizer": Optimizer,
        "momentum": Momentum,
        "decays": Decays,
        "weight_scale": WeightScale,
    },
)


def plan(
    context: typer.Context,
    privacy: Annotated[Given, _PRIVACY],
    data: Annotated[Given, options.DATA.without("group")],
    saved_as: Annotated[Given, options.FORMAT],
    training: Annotated[Given, _TRAINING],
    federation: Annotated[Given, _FEDERATION],
    described: Annotated[Given, _DESCRIBED],
    source: Source = None,
    stand_in: StandIn = None,
    repeats: Repeats = 1,
    out: Out = None,
    overwrite: Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Say whether a run can learn, before any budget is spent.

    Give SOURCE, or --parameters with --dataset-size. Only public quantities are used. With --clients the run is
    federated, and without --trust the trust models are compared.
    """
    require_budget(privacy, context.obj)
    if "epsilon" in privacy:
        privacy["epsilon"] = [_epsilon(word) for words in privacy["epsilon"] for word in words.split(",")]
    if out is not None:
        if out.suffix.lower() != ".html":
            raise SettingError(f"--out must name an .html file, but is {str(out)!r}. For JSON, use --json.")
        out = out.absolute()
        check_new_file(out, overwrite=overwrite)
    given = [*data, *saved_as]
    if source is None and stand_in is None and given:
        raise SettingError(f"{flag_of(given[0])} describes a source. Give SOURCE, or leave it out.")
    if source is not None and stand_in is not None and os.path.realpath(source) == os.path.realpath(stand_in):
        raise SettingError(
            "--stand-in is SOURCE itself, and a dry run's figures are not protected. "
            "If this data is public, leave out SOURCE."
        )

    from hushgrad.analysis.plan import plan as make_forecast

    if "trust" in federation:
        federation["trust"] = [word.strip() for word in federation["trust"].split(",")]
    scheme, _, column = federation.get("partition", "").partition(":")
    if scheme == "column" and column and (source or stand_in):
        data["group"] = column
        federation["partition"] = scheme
    with ExitStack() as stack:
        task = None if source is None else stack.enter_context(opened(source, data, saved_as))
        proxy = None if stand_in is None else stack.enter_context(opened(stand_in, data, saved_as))
        forecast = make_forecast(
            task, **privacy, **training, **federation, **described, stand_in=proxy, repeats=repeats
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
