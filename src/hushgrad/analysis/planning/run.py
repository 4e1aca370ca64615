"""`hg.plan`. Without a task it needs no torch."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hushgrad import checks
from hushgrad.accounting import Plan, limits
from hushgrad.analysis.planning.changes import REMEDIES, changes_for
from hushgrad.analysis.planning.report import Forecast
from hushgrad.analysis.planning.results import Outlook
from hushgrad.errors import SettingError
from hushgrad.mechanism.prospects import clipping_of

if TYPE_CHECKING:
    from hushgrad.analysis.planning.task_inputs import Reading
    from hushgrad.gradients.bounds import ClipPolicy
    from hushgrad.tasks import Task

MOST_EPSILONS = 8
MOST_REPEATS = 20
FEDERATED = (
    *("clients", "protect", "trust", "partition", "column", "rounds", "cohort_size", "participations", "noise"),
    *("local_epochs", "local_steps", "client_learning_rate", "sites_per_person"),
    *("secure_sum", "tolerate_corrupt", "tolerate_dropout"),
)
_NOT_FEDERATED = {
    "epochs": "Give rounds, and local_epochs for each client.",
    "steps": "Give rounds, and local_steps for each client.",
    "sampling": "Its trust model says how cohorts are drawn.",
}
_FROM_NUMBERS = "Only the numbers given were used."
_LARGEST_COUNT = 10**15
_CLIPPINGS = {"flat": "fixed", "per-layer": "fixed", "adaptive": "adaptive", "automatic": "automatic"}


def plan(
    task: "Task | None" = None,
    *,
    epsilon: float | Iterable[float] | None = None,
    noise_multiplier: float | None = None,
    delta: float | None = None,
    dataset_size: int | None = None,
    epochs: float | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    clip: "float | ClipPolicy | None" = None,
    clipping: str | None = None,
    learning_rate: float | None = None,
    adjacency: str | None = None,
    sampling: str | None = None,
    parameters: int | None = None,
    optimizer: str | None = None,
    momentum: float | None = None,
    decays: bool | None = None,
    weight_scale: float | None = None,
    stand_in: "Task | None" = None,
    repeats: int = 1,
    progress: bool = True,
    **federation: Any,
) -> Forecast:
    """Forecast a run from public quantities, and spend nothing. Settings are as for `PrivateTraining`.

    Args:
        task: Gives the model, optimizer, recipe and size. None of its records is scored or trained on.
        epsilon: One budget, or several to set side by side.
        clipping: Names a policy, as `--clipping` does, which `clip` then gives its threshold.
        parameters: Without a task, the number of trained weights. `dataset_size` is then needed too.
        optimizer, momentum, decays: Without a task: "sgd" (the default) or "adam", the momentum of SGD, and
            whether the learning rate falls to zero over the run.
        weight_scale: Without a task, the root mean square of the initial weights in a typical layer.
        stand_in: A task whose data you declare public or synthetic. The planned model, or without `task` the
            stand-in's own, is trained on it at each level of noise, `repeats` times, and scored on its test data.
        federation: `clients` makes the run federated. It takes `protect`, `trust`, `rounds`, `cohort_size`,
            `partition` and the other settings of `hushgrad federate` that bear on the noise. `trust` may list several
            models. Without it, all are compared at one epsilon.
    """
    settings = {
        **{"delta": delta, "dataset_size": dataset_size, "epochs": epochs, "steps": steps, "batch_size": batch_size},
        **{"clip": clip, "clipping": clipping, "learning_rate": learning_rate},
        **{"adjacency": adjacency, "sampling": sampling},
    }
    described = {"parameters": parameters, "optimizer": optimizer, "momentum": momentum, "decays": decays}
    described["weight_scale"] = weight_scale
    budgets = [{"epsilon": each, "noise_multiplier": noise_multiplier} for each in _epsilons(epsilon)]
    repeats = limits.at_most("repeats", checks.count("repeats", repeats), MOST_REPEATS)
    if dataset_size is not None:
        _bounded("dataset_size", dataset_size)

    federation = {checks.choice("a setting's name", name, FEDERATED): value for name, value in federation.items()}
    federated = any(value is not None for value in federation.values())

    if task is None and stand_in is None:
        if parameters is None or (dataset_size is None and not federated):
            raise SettingError(
                "Give a task (SOURCE on the command line), or else both the number of trained parameters and "
                "dataset_size (--parameters and --dataset-size). For a federation, clients replaces the latter."
            )
        quantities = _quantities(settings, **described)
        if federated:
            return _federated(None, quantities, {**settings, **federation}, budgets)
        outlooks = [_from_numbers({**settings, **budget}, quantities) for budget in budgets]
        return Forecast(outlooks, changes_for(outlooks[0], "unit", REMEDIES), "unit", _FROM_NUMBERS)
    if given := [name for name, value in described.items() if value is not None]:
        raise SettingError(f"{given[0]} is read from the task's own model and recipe. Leave out one or the other.")

    from hushgrad.analysis.planning.dry_run import rehearse
    from hushgrad.analysis.planning.task_inputs import Reading
    from hushgrad.tasks.settling import for_federation

    reading = Reading.of(task, stand_in, settings)
    if federated:
        reading, stand_in = replace(reading, task=for_federation(reading.task)), stand_in and for_federation(stand_in)
        forecast = _federated(reading, {}, {**settings, **federation}, budgets)
    else:
        outlooks, unit = [reading.outlook(**budget) for budget in budgets], reading.population.unit
        forecast = Forecast(outlooks, changes_for(outlooks[0], unit, REMEDIES), unit, reading.basis)
        forecast = replace(forecast, assumption=reading.assumption(outlooks[0].plan))
    forecast = replace(forecast, public=tuple(reading.task.provenance.public))
    if stand_in is None:
        return forecast
    return replace(forecast, rehearsal=rehearse(reading, stand_in, forecast.outlooks, repeats, progress=progress))


def _federated(
    reading: "Reading | None", described: Mapping[str, Any], given: Mapping[str, Any], budgets: list[dict[str, Any]]
) -> Forecast:
    from hushgrad.analysis.planning import federated, federated_changes, trusts

    asked = {"protect": None, "trust": None, **given}
    for name, instead in _NOT_FEDERATED.items():
        if asked.pop(name) is not None:
            raise SettingError(f"{name} is not a setting of a federated run. {instead}")
    if reading is None:
        if asked.get("partition") is not None:
            raise SettingError("partition deals out a task's data. Without a task, silos are taken to be equal.")
        source, unit, basis = federated.Federations(None, described, asked["dataset_size"]), "record", _FROM_NUMBERS
    else:
        source, unit = federated.Federations(reading.task, {}, len(reading.population)), reading.population.unit
        basis = f"{reading.basis} The data was dealt to the clients as in training, for the sizes of silos."

    def central(**budget: Any) -> Outlook:
        """A federation's batch and learning rate mean something else there."""
        if reading is None:
            shared = {name: asked[name] for name in ("dataset_size", "delta", "adjacency")}
            unstepped = {name: value for name, value in described.items() if name != "learning_rate"}
            return _from_numbers({**shared, **budget}, unstepped)
        own = replace(reading.settings, batch_size=None, learning_rate=None)
        return replace(reading, settings=own).outlook(**budget)

    outlooks, notes = trusts.compare_trust(source, asked, budgets, central)
    limits.at_most("the number of budgets times that of trust models", len(outlooks), MOST_EPSILONS + 1)
    changes = changes_for(outlooks[0], unit, federated_changes.REMEDIES)
    return Forecast(outlooks, changes, unit, " ".join([basis, *notes]))


def _epsilons(epsilon: float | Iterable[float] | None) -> list[float | None]:
    if epsilon is None:
        return [None]
    values = list(epsilon) if isinstance(epsilon, Iterable) and not isinstance(epsilon, str) else [epsilon]
    if not 1 <= len(values) <= MOST_EPSILONS:
        raise SettingError(f"epsilon must hold 1 to {MOST_EPSILONS} budgets, but holds {len(values):,}.")
    return list(dict.fromkeys(checks.positive("epsilon", value) for value in values))


def _quantities(
    settings: Mapping[str, Any], *, parameters: Any, optimizer: Any, momentum: Any, decays: Any, weight_scale: Any
) -> dict[str, Any]:
    adam = checks.choice("optimizer", "sgd" if optimizer is None else optimizer, ("sgd", "adam")) == "adam"
    if adam and momentum is not None:
        raise SettingError("momentum is for optimizer 'sgd'. Adam's only averages, so leave it out.")
    quantities = {
        "parameters": _bounded("parameters", parameters),
        "adaptive_optimizer": adam,
        "momentum": checks.number("momentum", momentum or 0, "at least 0 and below 1", lambda x: 0 <= x < 1),
        "decays": bool(decays),
        **clipping_of(1.0 if settings["clip"] is None else settings["clip"]),
    }
    if settings["clipping"] is not None:
        quantities["clipping"] = _CLIPPINGS[checks.choice("clipping", settings["clipping"], _CLIPPINGS)]
    for name, value in (("learning_rate", settings["learning_rate"]), ("weight_scale", weight_scale)):
        if value is not None:
            quantities[name] = checks.number(name, value, "a number from 1e-30 to 1e30", lambda x: 1e-30 <= x <= 1e30)
    return quantities


def _from_numbers(settings: Mapping[str, Any], quantities: Mapping[str, Any]) -> Outlook:
    not_accounted = ("clip", "clipping", "learning_rate")
    budget = {name: value for name, value in settings.items() if value is not None and name not in not_accounted}
    return Outlook(Plan.resolve(settings["dataset_size"], **budget), quantities, settings["epsilon"])


def _bounded(name: str, value: object) -> int:
    return limits.at_most(name, checks.count(name, value), _LARGEST_COUNT)
