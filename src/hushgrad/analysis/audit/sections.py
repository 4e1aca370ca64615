"""The sections of an audit's report."""

import math
from collections.abc import Iterator

from hushgrad.analysis.audit.canaries import shown_from_below
from hushgrad.analysis.audit.class_mix import PROTECTIONS
from hushgrad.analysis.audit.results import ClassMix, Membership, Reconstruction, Results
from hushgrad.report import Chart, Pictures, Section, Series, Table
from hushgrad.report.blocks import Block

_TITLES = {"reconstruction": "Rebuilding an input from a client's update", "class_mix": "Inferring a silo's class mix"}
_CLASSES_SHOWN = 3
_CLASS_MIX = (
    "Record-level privacy does not hide a silo's class mix, nor anything else that many of its records share. Only "
    "client-level privacy covers that."
)


def at_most(share: float) -> str:
    return f"{math.ceil(1e4 * share) / 100:g}%"


def checks(results: Results) -> Section:
    verdicts = [(check.name, f"{'passed' if check.passed else 'FAILED'}: {check.found}") for check in results.checks]
    canaries = [
        (
            kind,
            found.canaries,
            f"{found.right:,} of {found.guesses:,}",
            shown_from_below(found.epsilon_lower_bound),
            f"{found.gaussian_estimate:.2f}",
        )
        for kind, found in results.canaries.items()
    ]
    note = (
        "Each canary joined one run by the toss of a coin. Gradient canaries are guessed from what the optimizer was "
        "handed, and input canaries from the final model. The last column presumes a Gaussian trade-off curve, which "
        "sampled training need not have: it is not a lower bound, and no check uses it."
    )
    columns = ("Canaries", "Number", "Guessed right", "Lower bound on epsilon", "Gaussian-curve estimate")
    return Section("Checks", [Table(("Check", "Result"), verdicts), Table(columns, canaries, note=note)])


def demonstrations(results: Results) -> Iterator[Section]:
    if results.membership is not None:
        yield Section("Telling who was in the data", _membership(results.membership, results.ceiling))
    if results.reconstruction is not None:
        yield Section(_TITLES["reconstruction"], _reconstruction(results.reconstruction))
    if results.class_mix is not None:
        yield Section(_TITLES["class_mix"], _class_mix(results.class_mix))
    for name, reason in results.left_out.items():
        yield Section(_TITLES[name], [f"No result: {reason}.", *([_CLASS_MIX] if name == "class_mix" else [])])


def _membership(found: Membership, ceiling: dict[float, float]) -> list[Block]:
    rates = found.false_positive_rates
    arms = {"without noise": found.noiseless, "with privacy": found.private}

    def cells(values: tuple[float, ...]) -> list[str | None]:
        known = dict(zip(rates, values, strict=True))
        return [f"{known[rate]:.2%}" if rate in known else None for rate in ceiling]

    rows = [(name, *cells(roc.true_positive_rates), f"{roc.auc:.3f}") for name, roc in arms.items()]
    others = "of the test data" if found.from_test_data else "that were held out"
    series = [
        *(Series(name, rates, roc.true_positive_rates) for name, roc in arms.items()),
        Series("ceiling of the guarantee", rates, found.ceiling, style="dashed"),
        Series("chance", rates, rates, style="dashed", colour=6),
    ]
    return [
        f"A low loss is taken as a sign of membership, among {found.members:,} training units and {found.others:,} "
        f"{others}. The run without noise keeps its clipping and all other settings, and has no guarantee.",
        Table(
            ("Model", "Found at 1% false positives", "At 0.1%", "AUC"),
            [*rows, ("ceiling for any attack", *map(at_most, ceiling.values()), None)],
            note="An AUC of 0.5 is chance. This attack is simple, and its failure proves nothing. A rate is left out "
            "if there are too few outsiders to measure it.",
        ),
        Chart(
            "Members found against false positives",
            series,
            x_label="False-positive rate",
            y_label="True-positive rate",
            log_x=True,
            log_y=True,
            note="The left end rests on a few units. There, or if the outsiders differ in kind from the training data, "
            "a curve can cross the ceiling without any fault.",
        ),
    ]


def _reconstruction(found: Reconstruction) -> list[Block]:
    blocks: list[Block] = [
        f"{found.examples} clients with one example each send an update from the initial weights. By {found.method}, "
        f"the rebuilt inputs correlate with the true ones by {found.unprotected:.2f} without privacy, and by "
        f"{found.private:.2f} when the client clips its update and spends the whole epsilon on it. A server that is "
        "trusted to add the noise sees the first kind."
    ]
    if found.pictures is not None:
        names = ("True input", "Rebuilt without privacy", "Rebuilt with privacy")
        blocks.append(Pictures(dict(zip(names, found.pictures, strict=True)), note="The first row is real data."))
    return blocks


def _class_mix(found: ClassMix) -> list[Block]:
    shown = [("truth", found.truth), *((name, found.inferred[name]) for name in PROTECTIONS)]
    largest = sorted(range(len(found.classes)), key=lambda place: -found.truth[place])[:_CLASSES_SHOWN]
    names = [f"class {found.classes[place]}" for place in largest]
    bars = [Series(name, names, [shares[place] for place in largest]) for name, shares in shown]
    return [
        f"{_CLASS_MIX} Here {found.silos} silos of {found.size:,} examples, with uneven shares of "
        f"{len(found.classes)} classes, each spend the whole epsilon on one update. The server knows other examples "
        "of each class.",
        Table(
            ("Protection", "Share put in the wrong class"),
            [(name, f"{error:.1%}") for name, error in found.errors.items()],
        ),
        Chart("One silo's largest classes, true and inferred", bars, kind="bars", percent=True),
    ]
