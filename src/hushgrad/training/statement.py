"""What the guarantee of a central run says, beside its numbers."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from hushgrad.accounting import ClippedSum, Event, Guarantee, Plan
from hushgrad.errors import SettingError
from hushgrad.gradients import Population
from hushgrad.gradients.units import EXAMPLE

_TRUST = (
    "whoever runs the training, and the machine it runs on, since both see the records; "
    "readers of the released model need not be trusted"
)
_TRUST_IN_RANKS = (
    "whoever runs the training, every machine that takes part and the network between them, since sums travel "
    "without noise; that no unit was given to two ranks as two; readers of the released model need not be trusted"
)
_SEVERAL_EXAMPLES = "a person with several examples, who is protected less than one example is"
_SEVERAL_IDS = "a person who appears under several ids, or in the examples of others"
_NOT_COVERED = (
    "state that the training code keeps in globals or closures, and random generators that it seeds there",
    "steps repeated in a copy of the process, or of a checkpoint on another machine, unless a ledger counts them",
    "exact losses, test metrics and everything else marked internal",
)
VOID_SEED = "insecure_seed was set, so whoever guesses the seed can remove the noise"


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """What the library cannot see for itself, and copies into the guarantee.

    Attributes:
        initial_weights: where the weights came from before training.
        threshold_choice: how the clipping threshold was chosen.
        public: what is taken as public, such as a label set or a pixel range.
        not_covered: anything more that the guarantee does not cover.
    """

    initial_weights: str = "supplied by the caller, and assumed not to depend on the protected records"
    threshold_choice: str = "fixed before training, and assumed not to depend on the protected records"
    public: tuple[str, ...] = ()
    not_covered: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in ("public", "not_covered"):
            if not isinstance(texts := getattr(self, name), tuple | list):
                raise SettingError(f"{name} must be a tuple of texts, but is {texts!r}.")


def gradient_query(plan: Plan, clip: float, provenance: Provenance, population: Population) -> ClippedSum:
    contribution = "each example's gradient"
    if population.views > 1:
        contribution += f" (the mean over {population.views} views of it)"
    if units := population.units:
        drawn = "all its examples" if units.cap is None else f"at most {units.cap} of its examples (drawn afresh)"
        contribution = f"for each unit, the {units.combine} over {drawn} of {contribution}"
    expected = "expected " if plan.sampling == "poisson" else ""
    return ClippedSum(
        contribution=f"{contribution}, over all trained parameters together",
        bound=clip,
        bound_choice=provenance.threshold_choice,
        normalisation=(
            "each example's loss is taken alone and unscaled; "
            f"the noised sum is divided by the {expected}batch size, {plan.batch_size}"
        ),
    )


def guarantee_of(
    events: Sequence[Event], plan: Plan, provenance: Provenance, *, unit: str, ranks: int, seed: str | None
) -> Guarantee:
    """`seed` is a hash of `insecure_seed` and the settings. It names such a run, so that its files repeat too."""
    return Guarantee(
        events=tuple(events),
        delta=plan.delta,
        unit=unit,
        adjacency=plan.adjacency,
        dataset_size=plan.size,
        trust=_TRUST if ranks == 1 else _TRUST_IN_RANKS,
        initial_weights=provenance.initial_weights,
        public=("the model's architecture and the training settings", *provenance.public),
        not_covered=(_SEVERAL_EXAMPLES if unit == EXAMPLE else _SEVERAL_IDS, *_NOT_COVERED, *provenance.not_covered),
        void=VOID_SEED if seed else None,
        run_id=seed or secrets.token_hex(16),
    )
