"""`hg.audit`: runs every check and attack on a task, and returns their figures."""

import warnings
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, TypeVar

from hushgrad import checks
from hushgrad.accounting.tradeoff import DEFAULT_FALSE_POSITIVE_RATES, true_positive_rate
from hushgrad.aliases import KeywordArguments
from hushgrad.analysis.audit.attacks import NotApplicable, UpdateSender, infer_class_mix, infer_membership, reconstruct
from hushgrad.analysis.audit.canaries import canary_check, run_canaries
from hushgrad.analysis.audit.harness import CentralHarness, ClientHarness, Harness
from hushgrad.analysis.audit.mechanism_checks import noise_checks, sampling_check, sensitivity_check
from hushgrad.analysis.audit.report import Audit
from hushgrad.analysis.experiments.input_checks import check_task
from hushgrad.analysis.experiments.internals import seeded
from hushgrad.analysis.experiments.output import Progress, progress_printer
from hushgrad.analysis.experiments.release_guarantee import release_guarantee
from hushgrad.errors import ModelError, SettingError, UtilityWarning
from hushgrad.federated.trust.central import CentralDP
from hushgrad.tasks import Settings, Task
from hushgrad.tasks.federation import FederatedSettings, federated_draft
from hushgrad.tasks.fitting import steps_alone
from hushgrad.tasks.run_kinds import FEDERATED_ONLY, is_federated
from hushgrad.tasks.settings import usable_device

MIN_CANARIES = 20
MAX_CANARIES = 100_000
_VOID = "this is the plan that was audited, and nothing was released under it"

# An audit releases nothing, so it has nothing to charge, to inherit or to stop early for.
_NOT_AUDITED = ("validate", "ledger", "init_from", "parallel", "shard_model", "faulty", "fault", "dropout")

Figures = TypeVar("Figures")


def audit(
    task: Task,
    *,
    epsilon: float | None = None,
    canaries: int = 1000,
    confidence: float = 0.95,
    quick: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Audit:
    """Test from below whether training `task` protects as claimed, and show what the noise buys.

    It takes about three trainings.

    Args:
        task: What to train.
        epsilon: The budget whose claim is tested. Give this or `noise_multiplier`.
        canaries: How many of each kind to make. Each is included with probability 1/2. More can prove a larger
            epsilon.
        confidence: The confidence of the lower bound on epsilon.
        quick: Make only the checks, which take one training, and skip the attacks.
        progress: Name each stage on standard error.
        **settings: Those of `hushgrad train`, or with `protect="client"` and `clients` those of `hushgrad federate`.
            What is left out comes from the task's recipe. `insecure_seed` makes the audit repeatable; without it,
            the noise is keyed as in a real run.

    Returns:
        The figures and their report, which no guarantee covers. `passed` says whether every check held.

    Raises:
        SettingError: If a setting is unknown or out of range, or cannot be audited.
        DataError: If there are too few units, or no record has a finite gradient.
        ModelError: If the canaries' gradients cannot reach the optimizer.
    """
    check_task(task)
    if checks.count("canaries", canaries, least=MIN_CANARIES) > MAX_CANARIES:
        raise SettingError(f"canaries must be at most {MAX_CANARIES:,}, but is {canaries:,}.")
    confidence = checks.number("confidence", confidence, "at least 0.5 and below 1", lambda x: 0.5 <= x < 1)
    chosen = _checked_settings({**settings, "epsilon": epsilon, "device": usable_device(settings.get("device"))})
    tell = progress_printer("Audit", enabled=progress)

    with warnings.catch_warnings(), seeded(Settings(insecure_seed=chosen.insecure_seed, device=chosen.device)):
        # Whether the model learns is not the question, and some of these runs have no data at all.
        warnings.simplefilter("ignore", UtilityWarning)
        harness: Harness
        if isinstance(chosen, Settings):
            release = release_guarantee(task, chosen)
            task, chosen, caution = steps_alone(task, chosen)
            harness = CentralHarness(task, chosen, canaries)
        else:
            release = None
            caution = None
            harness = ClientHarness(federated_draft(task, chosen), chosen, canaries)
        tell("sensitivity")
        sensitivity = sensitivity_check(harness)
        tell("training with canaries")
        with harness.same_global_state():
            guesses, noise, batch_sizes, units = run_canaries(harness, canaries, 1 - confidence)
        by_canaries = [canary_check(kind, found, harness.guarantee.epsilon) for kind, found in guesses.items()]
        tell("sampling and noise")
        sampling = sampling_check(harness, batch_sizes, units)
        with harness.same_global_state():
            of_noise = noise_checks(harness, noise)
        promised = release or harness.guarantee
        result = Audit(
            planned_guarantee=replace(harness.guarantee, void=_VOID),
            confidence=confidence,
            caution=caution,
            release=release,
            checks=(*by_canaries, sensitivity, sampling, *of_noise),
            canaries=guesses,
            ceiling={rate: true_positive_rate(promised, rate) for rate in DEFAULT_FALSE_POSITIVE_RATES},
        )
        return result if quick else _with_attacks(result, harness, tell)


def _checked_settings(given: KeywordArguments) -> Settings | FederatedSettings:
    federated = is_federated(given)
    if federated and not given.keys() & {"clients", "protect"}:
        name = next(name for name in given if name in FEDERATED_ONLY)
        raise SettingError(f"The setting {name!r} is for a federation, with clients and protect. Leave it out.")
    settings_class = FederatedSettings if federated else Settings
    names = {field.name for field in fields(settings_class)}
    central_only = {field.name for field in fields(Settings)} - names
    for name in given:
        if name in _NOT_AUDITED:
            raise SettingError(f"{name} cannot be audited: an audit trains alone and releases nothing. Leave it out.")
        if name in central_only:
            raise SettingError(f"The setting {name!r} is for central training, not a federation. Leave it out.")
        checks.choice("a setting's name", name, sorted(names.difference(_NOT_AUDITED)))
    if given.get("insecure_seed") is not None:
        checks.count("insecure_seed", given["insecure_seed"], least=0)
    asked = given.get("protect"), given.get("trust") or CentralDP.trust
    if federated and asked != (CentralDP.protect, CentralDP.trust):
        raise SettingError(
            f"A federation can be audited with protect 'client' and trust 'central', but has protect "
            f"{given.get('protect')!r} and trust {given.get('trust')!r}. A silo that protects records takes steps of "
            "ordinary private training: audit those on its data, without clients."
        )
    if federated and given.get("noise") == "correlated":
        raise SettingError(
            "A federation with noise 'correlated' cannot be audited, since canaries would change the clients' turns. "
            "Its server adds the noise as central training does: audit that, without clients."
        )
    if given.get("secure_sum"):
        raise SettingError("An audit does not run secure aggregation, which changes no noise. Leave out secure_sum.")
    return settings_class(**given)


def _with_attacks(result: Audit, harness: Harness, tell: Progress) -> Audit:
    """Run the three attacks, and return `result` with their figures, or with the reason why one does not apply."""
    tell("membership, with and without noise")
    membership = infer_membership(harness)
    sender = UpdateSender(harness)
    left_out = {}

    def attempt(name: str, attack: Callable[[Harness, UpdateSender], Figures]) -> Figures | None:
        tell(name.replace("_", " "))
        try:
            return attack(harness, sender)
        except (NotApplicable, ModelError) as reason:
            left_out[name] = str(reason).rstrip(".")
            return None

    return replace(
        result,
        membership=membership,
        reconstruction=attempt("reconstruction", reconstruct),
        class_mix=attempt("class_mix", infer_class_mix),
        left_out=left_out,
    )
