"""`hg.plan`: from a user's settings to a forecast. Without a task or a federation it imports no torch."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hushgrad import checks
from hushgrad.accounting import Plan, limits
from hushgrad.aliases import KeywordArguments
from hushgrad.analysis.plan.changes import REMEDIES, changes_for
from hushgrad.analysis.plan.report import Forecast
from hushgrad.analysis.plan.results import Outlook
from hushgrad.errors import SettingError
from hushgrad.feasibility import clipping_of
from hushgrad.tasks.run_kinds import is_federated

if TYPE_CHECKING:
    from hushgrad.analysis.plan.task_inputs import TaskInputs
    from hushgrad.gradients.bounds import ClipPolicy
    from hushgrad.tasks import Task

MAX_EPSILONS = 8
MAX_REPEATS = 20
_FEDERATED_SETTINGS = (
    "clients",
    "protect",
    "trust",
    "partition",
    "column",
    "rounds",
    "cohort_size",
    "traffic",
    "participations",
    "local_epochs",
    "local_steps",
    "client_learning_rate",
    "sites_per_person",
    "secure_sum",
    "tolerate_corrupt",
    "tolerate_dropout",
)
_NOT_FEDERATED = {
    "epochs": "Give rounds, and local_epochs for each client.",
    "steps": "Give rounds, and local_steps for each client.",
    "sampling": "Its trust model says how cohorts are drawn.",
}
_FROM_NUMBERS = "Only the numbers given were used."
_MAX_COUNT = 10**15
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
    noise: str | None = None,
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
    """Forecast a run from public quantities: its noise, whether it can learn, and what would help. Nothing is spent.

    Give a task, or else `parameters` and `dataset_size`. A setting that is left out takes its default from the task's
    recipe, or without a task from `PrivateTraining`.

    Args:
        task: Gives the model, optimizer, recipe and size. None of its records is scored or trained on.
        epsilon: One budget, or up to eight to set side by side. The first gets the advice.
        noise_multiplier: The noise, in place of `epsilon`.
        delta: The delta at which epsilon is stated.
        dataset_size: A declared number of units. For a federation without a task, the units of all silos together,
            which are taken to be equal; only the record level needs it.
        epochs: The expected number of passes over the data. Give this or `steps`.
        steps: The number of steps.
        batch_size: The expected number of units in a step; in a federation, a client's batch.
        clip: The clipping norm, or a clipping policy.
        clipping: The name of a policy for that norm: "flat", "per-layer", "adaptive" or "automatic".
        learning_rate: The optimizer's rate; in a federation, the server's.
        adjacency: "add-remove", "zero-out" or "replace".
        sampling: "poisson" or "fixed".
        noise: "gaussian" or "correlated"; in a federation also "laplace".
        parameters: Without a task, the number of trained weights.
        optimizer: Without a task, "sgd" (the default) or "adam".
        momentum: Without a task, the momentum of SGD.
        decays: Without a task, whether the learning rate falls to zero over the run.
        weight_scale: Without a task, the root mean square of the initial weights in a typical layer.
        stand_in: A task with proxy data, which you declare public or synthetic, for a dry run. The planned model, or
            without `task` the stand-in's own, is trained on it at each level of noise and scored on its test data.
            Never give private data: the figures are exact.
        repeats: The dry runs at each level of noise, at most 20.
        progress: Whether dry runs report their progress on standard error.
        **federation: `clients` makes the run federated. The others are `protect`, `trust`, `rounds`, `cohort_size`,
            `partition`, `column`, `participations`, `sites_per_person`, `local_epochs`, `local_steps`,
            `client_learning_rate`, `traffic`, `secure_sum`, `tolerate_corrupt` and `tolerate_dropout`, as for
            `hushgrad federate`.
            `trust` may list several models. Without it, all are compared at one epsilon. With several epsilons or a
            multiplier, the default is the level's usual trust, or without `protect` all but "distributed". Budgets
            times models may come to nine.

    Returns:
        The forecast. Print it, call `save_html`, or read its `verdict` and `changes`.

    Raises:
        SettingError: A setting is out of range or contradicts another, or `stand_in` holds the task's own data.
        DataError: `stand_in` has no test data, or does not suit the planned model.
        ModelError: The task's optimizer holds none of its model's trainable parameters.
    """
    settings = {
        "delta": delta,
        "dataset_size": dataset_size,
        "epochs": epochs,
        "steps": steps,
        "batch_size": batch_size,
        "clip": clip,
        "clipping": clipping,
        "learning_rate": learning_rate,
        "adjacency": adjacency,
        "sampling": sampling,
        "noise": noise,
    }
    described = {
        "parameters": parameters,
        "optimizer": optimizer,
        "momentum": momentum,
        "decays": decays,
        "weight_scale": weight_scale,
    }
    budgets = [{"epsilon": each, "noise_multiplier": noise_multiplier} for each in _epsilons(epsilon)]
    repeats = limits.at_most("repeats", checks.count("repeats", repeats), MAX_REPEATS)
    if dataset_size is not None:
        _bounded("dataset_size", dataset_size)

    federation = {
        checks.choice("a setting's name", name, _FEDERATED_SETTINGS): value for name, value in federation.items()
    }
    federated = is_federated(federation)

    if task is None and stand_in is None:
        if parameters is None or (dataset_size is None and not federated):
            raise SettingError(
                "Give a task (SOURCE on the command line), or else both the number of trained parameters and "
                "dataset_size (--parameters and --dataset-size). For a federation, clients replaces the latter."
            )
        quantities = _quantities(
            settings,
            parameters=parameters,
            optimizer=optimizer,
            momentum=momentum,
            decays=decays,
            weight_scale=weight_scale,
        )
        if federated:
            return _federated(None, quantities, {**settings, **federation}, budgets)
        outlooks = [_from_numbers({**settings, **budget}, quantities) for budget in budgets]
        return Forecast(outlooks, changes_for(outlooks[0], "unit", REMEDIES), "unit", _FROM_NUMBERS)
    given = [name for name, value in described.items() if value is not None]
    if given:
        raise SettingError(f"{given[0]} is read from the task's own model and recipe. Leave out one or the other.")

    from hushgrad.analysis.plan.dry_run import dry_run
    from hushgrad.analysis.plan.task_inputs import TaskInputs

    inputs = TaskInputs.of(task, stand_in, settings)
    if federated:
        forecast = _federated(inputs, {}, {**settings, **federation}, budgets)
    else:
        outlooks = [inputs.outlook(**budget) for budget in budgets]
        unit = inputs.population.unit
        forecast = Forecast(outlooks, changes_for(outlooks[0], unit, REMEDIES), unit, inputs.basis)
        forecast = replace(forecast, assumption=inputs.assumption(outlooks[0].plan))
    forecast = replace(forecast, public=tuple(inputs.task.provenance.public))
    if stand_in is None:
        return forecast
    return replace(forecast, rehearsal=dry_run(inputs, stand_in, forecast.outlooks, repeats, progress=progress))


def _federated(
    inputs: "TaskInputs | None", described: KeywordArguments, given: KeywordArguments, budgets: list[KeywordArguments]
) -> Forecast:
    """Forecast a federation under each trust model and budget."""
    from hushgrad.analysis.plan import federated, federated_changes

    asked = {"protect": None, "trust": None, **given}
    for name, instead in _NOT_FEDERATED.items():
        if asked.pop(name) is not None:
            raise SettingError(f"{name} is not a setting of a federated run. {instead}")
    if inputs is None:
        if asked.get("partition") is not None:
            raise SettingError("partition divides a task's data. Without a task, silos are taken to be equal.")
        source = federated.FederationPlanner(None, described, asked["dataset_size"])
        unit = "record"
        basis = _FROM_NUMBERS
    else:
        source = federated.FederationPlanner(inputs.task, {}, len(inputs.population))
        unit = inputs.population.unit
        basis = f"{inputs.basis} The data was dealt to the clients as in training, for the sizes of silos."

    def central(**budget: Any) -> Outlook:
        """Plan central training, without the federation's batch and learning rate, which mean something else."""
        if inputs is None:
            shared = {name: asked[name] for name in ("dataset_size", "delta", "adjacency")}
            unstepped = {name: value for name, value in described.items() if name != "learning_rate"}
            return _from_numbers({**shared, **budget}, unstepped)
        own = replace(inputs.settings, batch_size=None, learning_rate=None)
        return replace(inputs, settings=own).outlook(**budget)

    outlooks, notes = federated.compare_trust(source, asked, budgets, central)
    limits.at_most("the number of budgets times that of trust models", len(outlooks), MAX_EPSILONS + 1)
    changes = changes_for(outlooks[0], unit, federated_changes.REMEDIES)
    return Forecast(outlooks, changes, unit, " ".join([basis, *notes]))


def _epsilons(epsilon: float | Iterable[float] | None) -> list[float | None]:
    if epsilon is None:
        return [None]
    values = list(epsilon) if isinstance(epsilon, Iterable) and not isinstance(epsilon, str) else [epsilon]
    if not 1 <= len(values) <= MAX_EPSILONS:
        raise SettingError(f"epsilon must hold 1 to {MAX_EPSILONS} budgets, but holds {len(values):,}.")
    return list(dict.fromkeys(checks.positive("epsilon", value) for value in values))


def _quantities(
    settings: KeywordArguments,
    *,
    parameters: int,
    optimizer: str | None,
    momentum: float | None,
    decays: bool | None,
    weight_scale: float | None,
) -> KeywordArguments:
    """Return the arguments of `assess` for a model and an optimizer that are given as numbers."""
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


def _from_numbers(settings: KeywordArguments, quantities: KeywordArguments) -> Outlook:
    not_accounted = ("clip", "clipping", "learning_rate")
    budget = {name: value for name, value in settings.items() if value is not None and name not in not_accounted}
    return Outlook(Plan.resolve(settings["dataset_size"], **budget), quantities, settings["epsilon"])


def _bounded(name: str, value: object) -> int:
    return limits.at_most(name, checks.count(name, value), _MAX_COUNT)
