"""What the guarantee of a central run says, beside its numbers."""

from dataclasses import dataclass

from hushgrad.accounting import ClippedSum, Event, Guarantee, Plan
from hushgrad.errors import SettingError

_TRUST = (
    "whoever runs the training, and the machine it runs on, since both see the records; "
    "readers of the released model need not be trusted"
)
_NOT_COVERED = (
    "a person with several examples, who is protected less than one example is",
    "state that the training code keeps in globals or closures, and random generators that it seeds there",
    "exact losses, test metrics and everything else marked internal",
)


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


def gradient_query(plan: Plan, clip: float, provenance: Provenance) -> ClippedSum:
    return ClippedSum(
        contribution="each example's gradient, over all trained parameters together",
        bound=clip,
        bound_choice=provenance.threshold_choice,
        normalisation=(
            "each example's loss is taken alone and unscaled; "
            f"the noised sum is divided by the expected batch size, {plan.batch_size}"
        ),
    )


def guarantee_of(event: Event, plan: Plan, provenance: Provenance, *, seeded: bool) -> Guarantee:
    return Guarantee(
        events=(event,),
        delta=plan.delta,
        unit="example",
        adjacency=plan.adjacency,
        dataset_size=plan.size,
        trust=_TRUST,
        initial_weights=provenance.initial_weights,
        public=("the model's architecture and the training settings", *provenance.public),
        not_covered=(*_NOT_COVERED, *provenance.not_covered),
        void="insecure_seed was set, so whoever guesses the seed can remove the noise" if seeded else None,
    )
