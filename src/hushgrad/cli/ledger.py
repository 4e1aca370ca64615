"""`hushgrad ledger`: create a population's budget, or show what was spent."""

from pathlib import Path
from typing import Annotated

import typer

from hushgrad import checks
from hushgrad.aliases import JsonObject
from hushgrad.cli import options, output

File = Annotated[Path, typer.Argument(metavar="FILE", help="The ledger.")]
Epsilon = Annotated[float | None, options.option("--epsilon", "E", "The budget for all releases.", checks.positive)]
Delta = Annotated[
    float | None, options.option("--delta", "D", "Its delta: well below 1/N for the most units N to come.")
]
Unit = Annotated[
    str | None,
    options.option("--unit", "NAME", "What is protected: example, or the column that runs give as --unit."),
]
Composition = Annotated[
    str | None, options.option("--composition", "NAME", "renyi (the default), which fits more runs, or sum.")
]
Divide = Annotated[
    int | None, options.option("--divide", "N", "Show what each of N more releases may spend.", checks.count)
]


def ledger(
    file: File,
    epsilon: Epsilon = None,
    delta: Delta = None,
    unit: Unit = None,
    adjacency: options.Adjacency = None,
    composition: Composition = None,
    divide: Divide = None,
    as_json: options.Json = False,
) -> None:
    """Create a population's budget, or show what was spent on what.

    Give --epsilon and --delta to create FILE. The first run fixes the unit and adjacency if they are left out.
    """
    from hushgrad.accounting import Ledger

    unit = "example" if unit == "row" else unit
    opened = Ledger(file, epsilon=epsilon, delta=delta, unit=unit, adjacency=adjacency, composition=composition)
    data: JsonObject = {**opened.to_dict(), "divided": None, "internal": []}
    text = str(opened)
    if divide is not None:
        each = opened.divide(divide)
        data["divided"] = {"releases": divide, **each._asdict()}
        advice = (
            f"--epsilon {each.epsilon!r} --delta {each.delta!r}" if each.epsilon else "nothing, as too little is left"
        )
        subject = "One more release" if divide == 1 else f"Each of {divide:,} more releases"
        text += f"\n\n{subject} may spend: {advice}"
    output.result(data, text, as_json=as_json)
